"""Replicas that bring every rank under a limit, with a bound on each link's transfers.

Shapes: E experts.
"""

from bisect import insort
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

# The tokens of each (holder, expert).
Replicas = dict[tuple[int, int], int]


class Bounds(NamedTuple):
    """The most replicas that a rank may send, and receive, within its node and between nodes."""

    near: int
    far: int


class Layer:
    """One layer's `load` `[E]` on ranks that lie in `nodes` `[ranks]`."""

    def __init__(
        self, load: np.ndarray, nodes: tuple[int, ...], spares: int, max_sent: int
    ) -> None:
        numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes))}
        self.nodes = [numbers[node] for node in nodes]
        self.members: list[list[int]] = [[] for _ in numbers]
        for rank, node in enumerate(self.nodes):
            self.members[node].append(rank)
        self.spares, self.max_sent = spares, max_sent
        by_rank = load.reshape(len(nodes), -1)
        self.homes: list[list[int]] = by_rank.tolist()
        self.work: list[int] = by_rank.sum(axis=1).tolist()
        self.hottest: list[int] = by_rank.max(axis=1).tolist()
        self.totals = [sum(self.work[rank] for rank in ranks) for ranks in self.members]
        self.mean, self.peak = -(-sum(self.work) // len(nodes)), max(self.work)
        # What stays on each rank, and on each node, when every rank sends its i hottest experts.
        kept = np.sort(by_rank, axis=1).cumsum(axis=1)[:, ::-1]
        sizes = np.bincount(self.nodes)
        by_node = np.add.reduceat(kept[np.concatenate(self.members)], sizes.cumsum() - sizes)
        self._rank_keeps: list[int] = [*kept.max(axis=0).tolist(), 0]
        self._node_keeps: list[int] = [*(-(-by_node // sizes[:, None])).max(axis=0).tolist(), 0]
        self._neighbours = int(sizes.max()) - 1

    def sharers(self, bounds: Bounds) -> int:
        """The most ranks that can share one rank's tokens, itself included."""
        return 1 + min(min(bounds.near, self._neighbours) + bounds.far, self.max_sent)

    def floor(self, bounds: Bounds) -> int:
        """No replicas within `bounds` can take the busiest rank below this."""
        home, sent = len(self.homes[0]), min(sum(bounds), self.max_sent)
        return max(
            self.mean,
            -(-self.peak // self.sharers(bounds)),
            self._rank_keeps[min(sent, home)],
            self._node_keeps[min(bounds.far, home)],
        )


class Levelling:
    """A greedy try at `limit`. It may leave `peak` above that, but always keeps to `bounds`."""

    def __init__(self, layer: Layer, bounds: Bounds, limit: int) -> None:
        ranks = len(layer.work)
        self.replicas: Replicas = {}
        self._layer, self._limit, self._bounds = layer, limit, bounds
        self._left = [home.copy() for home in layer.homes]
        self._work, self._hottest = layer.work.copy(), layer.hottest.copy()
        self._slots, self._sends = [layer.spares] * ranks, [layer.max_sent] * ranks
        self._far_in, self._far_out = [bounds.far] * ranks, [bounds.far] * ranks
        if bounds.far and bounds.near:  # a holder needs its neighbours
            self._level_nodes()
        if bounds.near:
            for members in layer.members:
                self._level_ranks(members)
        if bounds.far:
            self._spill()
        self.peak = max(self._work)

    def _send(self, owner: int, holder: int, most: int) -> int:
        """Gives `holder` up to `most` tokens of `owner`'s hottest expert, and says how many."""
        left, hottest = self._left[owner], self._hottest[owner]
        index, tokens = left.index(hottest), most if most < hottest else hottest
        if tokens:
            left[index] -= tokens
            self._hottest[owner] = max(left)
            self._work[owner] -= tokens
            self._work[holder] += tokens
            self._sends[owner] -= 1
            self._slots[holder] -= 1
            key = holder, owner * len(left) + index
            self.replicas[key] = self.replicas.get(key, 0) + tokens
        return tokens

    def _level_nodes(self) -> None:
        """Exports from the nodes that hold more than their ranks can take."""
        layer, limit, work, hottest = self._layer, self._limit, self._work, self._hottest
        far_in, far_out = self._far_in, self._far_out
        rooms = [
            limit * len(members) - total
            for members, total in zip(layer.members, layer.totals, strict=True)
        ]
        full = sorted((room, node) for node, room in enumerate(rooms) if room < 0)
        if not full:
            return
        # Far transfers are few, so a holder takes more than fits: a neighbour can then relieve it
        # of its own hottest expert. Each node lists its ranks by that room, the roomiest last.
        holders: list[list[tuple[int, int]]] = [[] for _ in rooms]
        offers: list[tuple[int, int]] = []

        def offer(node: int, ranks: Iterable[int]) -> None:
            for rank in ranks:
                room = limit - work[rank] + hottest[rank]
                if room > 0 and self._slots[rank] and far_in[rank]:
                    insort(holders[node], (room, rank))
            if holders[node] and rooms[node] > 0:
                heappush(offers, (-min(holders[node][-1][0], rooms[node]), node))

        for node, room in enumerate(rooms):
            if room > 0:
                offer(node, layer.members[node])
        for _, node in full:
            owners = sorted((hottest[rank], rank) for rank in layer.members[node])
            while rooms[node] < 0 and offers and owners and owners[-1][0]:
                negative, other = heappop(offers)
                (_, owner), (_, holder) = owners.pop(), holders[other].pop()
                tokens = self._send(owner, holder, -negative)
                far_out[owner] -= 1
                far_in[holder] -= 1
                rooms[node] += tokens
                rooms[other] -= tokens
                if far_out[owner] and self._sends[owner]:
                    insort(owners, (hottest[owner], owner))
                offer(other, (holder,))
            if rooms[node] > 0:
                offer(node, layer.members[node])

    def _level_ranks(self, members: list[int]) -> None:
        """Fills a node's emptiest rank from its fullest, which may then fill up in turn."""
        limit, work, slots, sends = self._limit, self._work, self._slots, self._sends
        over = [(-work[rank], rank, 0) for rank in members if work[rank] > limit and sends[rank]]
        if not over:
            return
        under = [(work[rank], rank, 0) for rank in members if work[rank] < limit and slots[rank]]
        heapify(over)
        heapify(under)
        near = self._bounds.near
        while over and under:
            _, owner, sent = heappop(over)
            _, holder, received = heappop(under)
            self._send(owner, holder, limit - work[holder])
            if work[holder] < limit and slots[holder] and received + 1 < near:
                heappush(under, (work[holder], holder, received + 1))
            if work[owner] > limit:
                if sends[owner] and sent + 1 < near:
                    heappush(over, (-work[owner], owner, sent + 1))
            elif work[owner] < limit and slots[owner]:
                heappush(under, (work[owner], owner, 0))

    def _spill(self) -> None:
        """Sends what is still over the limit to the emptiest ranks of other nodes."""
        limit, work, nodes = self._limit, self._work, self._layer.nodes
        far_in, far_out, slots, sends = self._far_in, self._far_out, self._slots, self._sends
        over = [(-n, r) for r, n in enumerate(work) if n > limit and far_out[r] and sends[r]]
        if not over:
            return
        under = [(n, r) for r, n in enumerate(work) if n < limit and far_in[r] and slots[r]]
        heapify(over)
        under.sort()
        while over:
            _, owner = heappop(over)
            place = next((i for i, (_, r) in enumerate(under) if nodes[r] != nodes[owner]), None)
            if place is None:
                continue
            _, holder = under.pop(place)
            self._send(owner, holder, limit - work[holder])
            far_out[owner] -= 1
            far_in[holder] -= 1
            if work[owner] > limit and far_out[owner] and sends[owner]:
                heappush(over, (-work[owner], owner))
            for rank in (owner, holder):
                if work[rank] < limit and far_in[rank] and slots[rank]:
                    insort(under, (work[rank], rank))
