"""Filling equally large bins with weighted experts, never one expert twice in a bin.

The bins are ranks, or nodes when the "experts" are whole groups. Every function works on N
independent problems at once. Loads are integers, so ties break alike on every machine.

Shapes: N = problems, E = experts, B = bins, K = slots per bin, S = B * K.
`load` and `copies` are `[N, E]`, and `bins` is `[N, B, K]` expert ids, or -1 in an empty slot.
"""

from collections.abc import Callable

import numpy as np

from megatron_moe_ext.placement.copies import pass_copies, replicate
from megatron_moe_ext.placement.rows import any_in_run, count_copies, nth_copy, pick, repeated
from megatron_moe_ext.placement.swaps import ANYWHERE, IN_BIN, ON_NODE, TOTAL, level


def fill(
    load: np.ndarray,
    old: np.ndarray,
    target: np.ndarray,
    margin: float = 0,
    weigh: Callable[[np.ndarray], np.ndarray] | None = None,
    near: int | None = None,
) -> np.ndarray:
    """Complete the bins `old`, and swap until none is above `target` `[N]`, if swaps get there.

    `old` may have empty slots, repeats and missing experts, and few of its experts move. With a
    `margin`, an expert gets another's copy only if it is new or in an overfull bin, and that gains
    this share of the target. Without one, the copies are those of filling empty bins.

    `weigh` gives each slot's load in full bins, where copies need not share evenly. With `near`,
    each run of so many bins is a node that prefers its own copies. They then share evenly only if
    they are all on one node or each on another.
    """
    _, num_bins, size = old.shape
    if num_bins == 1 and (old < 0).all():
        return np.tile(np.arange(size), (len(load), 1, 1))
    bins = np.where(repeated(old), -1, old)
    held, near = _copies_in(bins, load.shape[1]), near or num_bins
    most = max(near, num_bins // near, -(-num_bins * size // load.shape[1]))
    copies = replicate(load, held, num_bins * size, most)
    overfull = _totals(bins, load // copies) > target[:, None]
    needy = _copies_in(np.where(overfull[..., None], bins, -1), load.shape[1]) > 0
    pass_copies(load, copies, needy | (held == 0) | (margin == 0), most, target, margin)
    share = load // copies
    _drop(bins, share, held - copies)
    _add(bins, share, copies, near)
    _separate(bins, share, bins != old)
    # A swap takes a slot's load along, which may be wrong where copies share unevenly. So a second
    # round weighs them again, and leaves those where they are.
    for uneven_reach in ANYWHERE, IN_BIN:
        weights = pick(share, bins) if weigh is None else weigh(bins)
        uneven = _any_copy(bins, np.abs(weights - pick(share, bins)) > 2)  # More than rounding.
        together = _any_copy(bins, nth_copy(bins.reshape(-1, near * size)).reshape(bins.shape) > 0)
        reach = np.select([uneven, together], [uneven_reach, ON_NODE], ANYWHERE)
        level(bins, weights, reach, bins == old, target, near)
    return bins


def _any_copy(bins: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """The slots `[N, B, K]` of full bins whose expert has a `marked` copy."""
    return pick(_copies_in(np.where(marked, bins, -1), bins.max() + 1) > 0, bins)


def _copies_in(bins: np.ndarray, num_experts: int) -> np.ndarray:
    return count_copies(bins.reshape(len(bins), -1) + 1, num_experts + 1)[:, 1:]


def _totals(bins: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The load `[N, B]` of each bin, where `share` `[N, E]` is that of one copy."""
    return np.einsum("nbk,nbk->nb", pick(share, bins), bins >= 0)


def _drop(bins: np.ndarray, share: np.ndarray, surplus: np.ndarray) -> None:
    """Take each expert's `surplus` `[N, E]` copies out of its fullest bins."""
    slots = bins.reshape(len(bins), -1)
    while (rows := np.flatnonzero((surplus > 0).any(1))).size:
        spare = pick(surplus[rows] > 0, bins[rows]) & (bins[rows] >= 0)
        fullness = np.where(spare, _totals(bins[rows], share[rows])[..., None], -1)
        slot = fullness.reshape(len(rows), -1).argmax(1)
        surplus[rows, slots[rows, slot]] -= 1
        slots[rows, slot] = -1


def _add(bins: np.ndarray, share: np.ndarray, copies: np.ndarray, near: int) -> None:
    """Put the copies that are lacking, heaviest first, in the emptiest bins that suit them.

    Copies go to different nodes of `near` bins if there are enough, and else to the same. To get
    there, one may take the slot of an expert that has no other copy and can go anywhere.
    """
    lacking, totals = copies - _copies_in(bins, share.shape[1]), _totals(bins, share)
    holds = np.zeros((len(bins), share.shape[1] + 1, bins.shape[1]), bool)  # The last is for -1.
    np.put_along_axis(holds, bins.transpose(0, 2, 1), True, axis=1)
    # Each fault costs more than all lesser ones: a taken slot, the wrong node, and a repeat.
    eviction = np.where(copies > 1, np.inf, 2 * TOTAL)
    prices = np.where(bins < 0, 0, pick(eviction, bins))
    cheapest = prices.min(2)
    while (rows := np.flatnonzero(lacking.any(1))).size:
        expert = np.where(lacking, share, -1).argmax(1)[rows]
        has, apart = holds[rows, expert], copies[rows, expert, None] <= bins.shape[1] // near
        faults = 4 * (any_in_run(has, near) == apart) + 8 * has
        to = (totals[rows] + cheapest[rows] + faults * TOTAL).argmin(1)
        weights = share[rows[:, None], bins[rows, to]] * (bins[rows, to] >= 0)
        slot = (prices[rows, to] + np.abs(weights - share[rows, expert, None])).argmin(1)
        out = bins[rows, to, slot]
        bins[rows, to, slot], prices[rows, to, slot] = expert, eviction[rows, expert]
        holds[rows, out, to], holds[rows, expert, to] = False, True
        lacking[rows, out] += out >= 0
        lacking[rows, expert] -= 1
        totals[rows, to] += share[rows, expert] - share[rows, out] * (out >= 0)
        cheapest[rows, to] = prices[rows, to].min(1)


def _separate(bins: np.ndarray, share: np.ndarray, new: np.ndarray) -> None:
    """Swap each repeat in a bin for an expert of like weight, at best a `new` one `[N, B, K]`."""
    rows = np.arange(len(bins))
    while (found := (repeats := repeated(bins[rows])).any((1, 2))).any():
        rows, repeats = rows[found], repeats[found]
        table, each = bins[rows], np.arange(len(rows))
        a, in_a = np.divmod(repeats.reshape(len(rows), -1).argmax(1), bins.shape[2])
        expert = table[each, a, in_a]
        # Some bin lacks the expert. That bin has one that `a` lacks, or a repeat of its own.
        fits = (pick(count_copies(table[each, a], share.shape[1]), table) == 0) | repeats
        fits &= (table != expert[:, None, None]).all(2, keepdims=True)
        unlike = np.abs(pick(share[rows], table) - share[rows, expert, None, None])
        cost = np.where(fits, unlike - new[rows] * TOTAL, 2 * TOTAL)
        b, in_b = np.divmod(cost.reshape(len(rows), -1).argmin(1), bins.shape[2])
        bins[rows, a, in_a], bins[rows, b, in_b] = table[each, b, in_b], expert
