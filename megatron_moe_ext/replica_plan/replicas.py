"""Which hot experts get a replica for one micro-batch, and how many tokens each replica takes.

`plan_replicas` evens out tokens, whatever the transfers cost.

Shapes: L layers, E experts, n home experts and S spare slots per rank, P slots in all.
"""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

# The search for the lowest reachable peak stops within this share of the mean load.
_PRECISION = 1000


class Replica(NamedTuple):
    """Rank `rank` runs `tokens` of the tokens of another rank's `expert`."""

    rank: int
    expert: int
    tokens: int


def _level(
    homes: list[list[int]], loads: list[int], spares: int, limit: int
) -> list[Replica] | None:
    """Replicas that bring every rank to `limit` tokens or fewer, or None if this finds none.

    The emptiest rank fills up from the fullest, even if that takes that one below the limit: it
    then fills up in turn, as in the alias method. So one slot per rank usually levels all of them.
    """
    over = [(-load, rank) for rank, load in enumerate(loads) if load > limit]
    under = [(load, rank, spares) for rank, load in enumerate(loads) if load < limit]
    heapq.heapify(over)
    heapq.heapify(under)
    left = {rank: homes[rank].copy() for _, rank in over}
    replicas = []
    while over:
        if not under:
            return None
        negative, owner = heapq.heappop(over)
        load, holder, free = heapq.heappop(under)
        experts = left[owner]
        hottest = experts.index(max(experts))
        tokens = min(limit - load, experts[hottest])
        experts[hottest] -= tokens
        replicas.append(Replica(holder, owner * len(experts) + hottest, tokens))
        if free > 1 and load + tokens < limit:
            heapq.heappush(under, (load + tokens, holder, free - 1))
        remaining = -negative - tokens
        if remaining > limit:
            heapq.heappush(over, (-remaining, owner))
        elif remaining < limit:
            heapq.heappush(under, (remaining, owner, spares))
    return sorted(replicas)


def plan_replicas(
    load: np.ndarray, num_ranks: int, spares: int, min_gain: float = 0.0
) -> list[Replica]:
    """The replicas for one layer's `load` `[E]`, ordered by rank and then by expert.

    There are none unless they lower the busiest rank's load by `min_gain` of it.
    """
    by_rank = load.reshape(num_ranks, -1)
    homes, loads = by_rank.tolist(), by_rank.sum(axis=1).tolist()
    low = mean = -(-sum(loads) // num_ranks)
    high = min(max(loads) - 1, int(max(loads) * (1 - min_gain)))
    best: list[Replica] = []
    limit = low
    while spares and low <= high:
        replicas = _level(homes, loads, spares, limit)
        if replicas is None:
            low = limit + 1 + mean // _PRECISION
        else:
            best, high = replicas, limit - 1 - mean // _PRECISION
        limit = (low + high) // 2
    return best


def as_slots(replicas: list[Replica], num_ranks: int, spares: int) -> tuple[np.ndarray, np.ndarray]:
    """Each spare slot's expert, or -1, and its tokens. Both are `[ranks, S]`."""
    experts = np.full((num_ranks, spares), -1)
    tokens, filled = np.zeros_like(experts), [0] * num_ranks
    for rank, expert, count in replicas:
        experts[rank, filled[rank]], tokens[rank, filled[rank]] = expert, count
        filled[rank] += 1
    return experts, tokens


def share_out(experts: np.ndarray, tokens: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which of each source's tokens the slots `[ranks, S]` take, given `counts` `[sources, E]`.

    Returns `[sources, 2, ranks, S]`: a slot takes the source's tokens for its expert that are
    numbered from the first value up to the second. Each replica draws on all sources in proportion,
    to the token, which evens out the errors of their forecasts.
    """
    expert, wanted, seen, turns = experts.ravel(), tokens.ravel(), Counter[int](), []
    for number in expert.tolist():
        seen[number] += 1
        turns.append(seen[number])
    turn = np.where(wanted > 0, turns, 0)
    ranges, given = np.zeros((len(counts), 2, len(expert)), np.int64), np.zeros_like(counts)
    for now in range(1, turn.max() + 1):  # the first replica of each expert, then the second
        slots = np.flatnonzero(turn == now)
        start = given[:, expert[slots]]
        left = (counts[:, expert[slots]] - start).cumsum(axis=0)
        cuts = wanted[slots] * left // left[-1]
        cuts[1:] -= cuts[:-1].copy()
        ranges[:, 0, slots] = start
        ranges[:, 1, slots] = given[:, expert[slots]] = start + cuts
    return ranges.reshape(len(counts), 2, *experts.shape)


def slot_tables(experts: np.ndarray, ranges: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A source's routing to slots, from its `share_out` `[L, 2, ranks, S]` and `counts` `[L, E]`.

    Returns int64 `[L, 4, P]`: each slot's expert, and `start`, `stop` and `total`. Of this source's
    `total` tokens for that expert, the slot takes those numbered from `start` up to `stop`.
    """
    layers, ranks, spares = experts.shape
    layer, held = np.arange(layers)[:, None, None], np.maximum(experts, 0)
    given, total = np.zeros_like(counts), np.maximum(counts, 1)
    np.add.at(given, (layer, held), ranges[:, 1] - ranges[:, 0])
    table = np.empty((layers, 4, ranks, counts.shape[1] // ranks + spares), dtype=np.int64)
    home, spare = table[..., :-spares], table[..., -spares:]
    for row, values in enumerate([np.arange(counts.shape[1]), given, total, total]):
        home[:, row] = values.reshape(-1, *home.shape[2:])
    spare[:, 0], spare[:, 1:3], spare[:, 3] = held, ranges, total[layer, held]
    return table.reshape(layers, 4, -1)
