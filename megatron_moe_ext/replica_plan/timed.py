"""The replicas that make one layer's experts fastest, counting the time to send them.

Times are in units of one token's forward through one expert. Integers and stable ties only, so
that a run can be repeated.

Shapes: E experts, S spare slots per rank, n micro-batches.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from megatron_moe_ext.replica_plan.levelling import Bounds, Layer, Levelling, Replicas
from megatron_moe_ext.replica_plan.quotas import best_quotas

# A guess for a node of H100s, for where nothing is measured.
ASSUMED_SPEEDS = {"near_link_mb_s": 300_000, "far_link_mb_s": 45_000, "expert_gflops": 600_000}
# The search stops within 1 / 200 of the busiest rank's load, and closer where few ranks make a
# try cheap.
_PRECISION, _FEW_RANKS = 200, 32
# The forward waits for the slowest layer's plan, so a search that has found one stops after so
# many tries, times the ranks.
_EFFORT = 7 * 64


@dataclass(frozen=True)
class Costs:
    """What a cluster charges for one layer."""

    nodes: tuple[int, ...]  # the node of each rank
    near: int  # sending one expert within a node
    far: int  # and between nodes
    window: int  # the attention forward that hides the way out; its backward hides twice that
    passes: int = 3  # the experts' work in forwards: 1 without gradients, 4 with recompute
    back: int = 1  # transfers in backward: 1 for the gradient, 2 with the weights again
    max_sent: int = 2**30  # the most replicas that one owner may have out

    def exposed(self, transfer: int) -> int:
        """The time that attention cannot hide, both ways, if the way out takes `transfer`."""
        return max(0, transfer - self.window) + max(0, self.back * transfer - 2 * self.window)


class Choice(NamedTuple):
    """A plan for one layer and one micro-batch."""

    experts: np.ndarray  # [ranks, S]: each slot's expert, rising in a row, then -1 for empty slots
    tokens: np.ndarray  # [ranks, S]: the tokens that each slot takes
    saving: int  # against no replicas; negative if it pays for later micro-batches


def time_of(
    load: np.ndarray, experts: np.ndarray, tokens: np.ndarray, costs: Costs, *, sends: bool = True
) -> int:
    """The modelled time of `load` `[E]` under `experts` and `tokens` `[ranks, S]`."""
    nodes, ranks = np.array(costs.nodes), len(costs.nodes)
    holder, slot = np.nonzero(experts >= 0)
    owner = experts[holder, slot] // (len(load) // ranks)
    work = load.reshape(ranks, -1).sum(axis=1)
    np.subtract.at(work, owner, tokens[holder, slot])
    np.add.at(work, holder, tokens[holder, slot])
    time = costs.passes * int(work.max())
    if not sends:
        return time
    far = nodes[owner] != nodes[holder]
    transfer = max(
        each * int(np.bincount(end[link], minlength=1).max())
        for each, link in ((costs.near, ~far), (costs.far, far))
        for end in (owner, holder)
    )
    return time + costs.exposed(transfer)


def plan_for_time(
    load: np.ndarray,
    spares: int,
    costs: Costs,
    *,
    min_gain: float = 0.0,
    held: np.ndarray | None = None,
    ahead: np.ndarray | None = None,
) -> Choice:
    """The cheapest plan for one layer's `load` `[E]`, summed over all sources.

    New replicas pay their transfer, and must save `min_gain` of the time without any. `held`
    `[ranks, S]` are in place already, so they are free, and they win a tie. Without them, `ahead`
    `[n, E]` may give the loads of the step's remaining micro-batches, this one first: if one set
    of replicas for all of them beats a plan for each, the result is that set.
    """
    if held is not None:
        kept = _choose(load, held, costs, sends=False)
        fresh = _fresh(load, spares, costs, min_gain, beat=kept.saving)
        return fresh if fresh.saving > kept.saving else kept
    fresh = _fresh(load, spares, costs, min_gain)
    if ahead is None or len(ahead) < 2:
        return fresh
    return _for_step(load, ahead, fresh, costs, min_gain) or fresh


def stock_time(load: np.ndarray, costs: Costs) -> np.ndarray:
    """The time of `load` `[E]` or `[n, E]` without replicas."""
    by_rank = load.reshape(*load.shape[:-1], len(costs.nodes), -1).sum(axis=-1)
    return costs.passes * by_rank.max(axis=-1)


def _choose(load: np.ndarray, experts: np.ndarray, costs: Costs, *, sends: bool) -> Choice:
    tokens = best_quotas(load, experts)
    time = time_of(load, experts, tokens, costs, sends=sends)
    return Choice(experts, tokens, int(stock_time(load, costs)) - time)


def _fresh(load: np.ndarray, spares: int, costs: Costs, min_gain: float, beat: int = 0) -> Choice:
    """Replicas for `load` alone that save more than `beat`, or none."""
    layer = Layer(load, costs.nodes, spares, costs.max_sent)
    stock = costs.passes * layer.peak
    replicas, most = _search(layer, costs, stock - max(beat + 1, math.ceil(min_gain * stock)))
    if most >= costs.passes * layer.mean and 1 < len(layer.members) < len(costs.nodes):
        # Where even the slower link is cheap, ranks level best with no regard for nodes.
        flat = replace(costs, nodes=(0,) * len(costs.nodes), near=max(costs.near, costs.far))
        layer = Layer(load, flat.nodes, spares, costs.max_sent)
        replicas = _search(layer, flat, most)[0] or replicas
    experts, tokens = _tables(replicas, len(costs.nodes), spares)
    saving = stock - time_of(load, experts, tokens, costs) if replicas else 0
    return Choice(experts, tokens, saving)


def _for_step(
    load: np.ndarray, ahead: np.ndarray, fresh: Choice, costs: Costs, min_gain: float
) -> Choice | None:
    """One set of replicas for all of `ahead`, if that beats plans like `fresh` for each."""
    spares = fresh.experts.shape[1]
    # The step as one large micro-batch pays its transfer once, as kept replicas do.
    whole = _fresh(ahead.sum(axis=0), spares, costs, 0.0)
    if not whole.saving:
        return None
    first = _choose(load, whole.experts, costs, sends=True)
    # One typical micro-batch stands for the rest.
    rest = ahead[1:]
    stocks = stock_time(rest, costs)
    order = np.argsort(stocks, kind="stable")
    typical = order[np.searchsorted(2 * stocks[order].cumsum(), stocks.sum())]
    kept = _choose(rest[typical], whole.experts, costs, sends=False).saving
    later, sampled = int(stocks.sum()), max(1, int(stocks[typical]))
    saving = first.saving + kept * later // sampled
    if saving <= max(fresh.saving, min_gain * (int(stock_time(load, costs)) + later)):
        return None
    if first.saving + kept <= 0:
        # The others must win the transfer back for certain. A long step repeats a few samples.
        loads, repeats = np.unique(rest, axis=0, return_counts=True)
        savings = [_choose(each, whole.experts, costs, sends=False).saving for each in loads]
        if first.saving + repeats @ savings <= 0:
            return None
    # Only a plan that would tip the scale needs to be found, which prunes most of the search.
    beat = ((saving - fresh.saving) * sampled - 1) // max(1, later)
    return None if _fresh(rest[typical], spares, costs, min_gain, beat).saving else first


def _tables(replicas: Replicas, ranks: int, spares: int) -> tuple[np.ndarray, np.ndarray]:
    experts, tokens = [-1] * (ranks * spares), [0] * (ranks * spares)
    slot = -1
    for (holder, expert), count in sorted(replicas.items()):
        slot = max(slot + 1, holder * spares)
        experts[slot], tokens[slot] = expert, count
    tables = np.array([experts, tokens], dtype=np.int64).reshape(2, ranks, spares)
    return tables[0], tables[1]


def _budgets(layer: Layer, costs: Costs, most: int) -> dict[Bounds, int]:
    """The bounds worth a try, each with its exposed time, which is at most `most`."""
    sizes = [len(members) for members in layer.members]
    near = min(costs.max_sent, (max(sizes) - 1) * layer.spares)
    far = min(costs.max_sent, (sum(sizes) - min(sizes)) * layer.spares)
    hidden = min(costs.window, 2 * costs.window // max(costs.back, 1))
    transfers = {hidden}
    for each, limit in ((costs.near, near), (costs.far, far)):
        count = 1  # in ever larger strides, since one more transfer matters less and less
        while count < limit:
            transfers.add(count * each)
            count += 1 + count // 4
        transfers.add(limit * each)
    budgets: dict[Bounds, int] = {}
    for transfer in sorted(transfers):
        exposed = costs.exposed(transfer)
        if exposed > most:
            break
        bounds = Bounds(
            min(near, transfer // costs.near) if costs.near else near,
            min(far, transfer // costs.far) if costs.far else far,
        )
        if transfer >= hidden and any(bounds):
            budgets.setdefault(bounds, exposed)
    return budgets


def _search(layer: Layer, costs: Costs, most: int) -> tuple[Replicas, int]:
    """The fastest replicas found that take `most` or less, and what better ones may take."""
    best: Replicas = {}
    budgets = _budgets(layer, costs, most - costs.passes * layer.mean)
    floors = {bounds: layer.floor(bounds) for bounds in budgets}
    tries = max(_EFFORT // len(layer.work), 4)
    # With the most promising first, the floors of the others mostly rule them out untried.
    for bounds in sorted(budgets, key=lambda b: costs.passes * floors[b] + budgets[b]):
        exposed, limit = budgets[bounds], floors[bounds]
        step = limit * min(len(layer.work), _FEW_RANKS) // (_PRECISION * _FEW_RANKS)
        spread = 2 * layer.sharers(bounds)
        while limit <= (high := (most - exposed) // costs.passes):
            if best and tries <= 0:
                return best, most
            limit, tries = min(limit + step, high), tries - 1
            found = Levelling(layer, bounds, limit)
            if found.peak <= high:
                best, most = found.replicas, costs.passes * (found.peak - step - 1) + exposed
            if found.peak <= limit:
                break
            # Rise by half of what would spread the excess, and faster if that falls short.
            limit += 1 + (found.peak - limit) // spread
            spread = max(2, spread * 3 // 4)
    return best, most
