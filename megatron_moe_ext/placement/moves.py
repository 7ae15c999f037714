"""Reaching even bins from old ones with few moves. Shapes are those of bins.py."""

import numpy as np

from megatron_moe_ext.placement.bins import replicate
from megatron_moe_ext.placement.rows import count_copies, pick
from megatron_moe_ext.placement.swaps import TOTAL, ThriftySwapper

_MOST_AT_ONCE = 8
_LEAST_SWAPS = 1000  # How many swaps a bin weighs up in a round, where there are that many.


def refill(load: np.ndarray, old: np.ndarray, target: np.ndarray, margin: float) -> np.ndarray:
    """Fix the bins `old`, then swap until no bin is above `target` `[N]`, if swaps get there.

    `old` may have empty slots (-1), repeats and missing experts. An expert gets another's copy
    only if it is new or in an overfull bin, and that lowers the heavier of the two by `margin` of
    the target. With a `margin` of 0, the copies are those of filling from nothing.
    """
    _, num_bins, size = old.shape
    bins = np.where(_repeated(old), -1, old)
    held = _copies_in(bins, load.shape[1])
    copies = replicate(load, np.maximum(held, 1), num_bins, size)
    overfull = _totals(bins, load // copies) > target[:, None]
    needy = _copies_in(np.where(overfull[..., None], bins, -1), load.shape[1]) > 0
    _pass_copies(load, copies, needy | (held == 0) | (margin == 0), num_bins, target, margin)
    share = load // copies
    if (rows := np.flatnonzero((held != copies).any(1))).size:
        bins[rows] = _set_copies(bins[rows], (copies - held)[rows], share[rows])
    swapper = ThriftySwapper(share, bins, target.astype(np.int64), loaded=bins == old)
    if (at_once := min(num_bins // 8, _MOST_AT_ONCE)) > 1:
        partners = max(num_bins // 2, _LEAST_SWAPS // size**2)
        swapper.relieve_many(at_once, min(partners, num_bins - at_once))
    swapper.relieve_fullest()
    return swapper.bins


def _copies_in(bins: np.ndarray, num_experts: int) -> np.ndarray:
    return count_copies(bins.reshape(len(bins), -1) + 1, num_experts + 1)[:, 1:]


def _totals(bins: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The load `[N, B]` of bins that may have empty slots."""
    return np.einsum("nbk,nbk->nb", pick(share, bins), bins >= 0)


def _pass_copies(
    load: np.ndarray,
    copies: np.ndarray,
    takers: np.ndarray,
    num_bins: int,
    target: np.ndarray,
    margin: float,
) -> None:
    """Edit `copies`: the hottest of `takers` `[N, E]` gets one from the coolest, while it pays."""

    def weights(load: np.ndarray, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A copy's load if the expert can take another, and its load after it has given one."""
        after = np.where(copies > 1, load / np.maximum(copies - 1, 1), np.inf)
        return load / copies * (copies < num_bins), after

    share, after = weights(load, copies)
    share *= takers
    first = np.arange(len(load)) * load.shape[1]
    while True:
        pairs = first + np.stack([share.argmax(1), after.argmin(1)])
        hottest = share.take(pairs[0])
        # No swap can make room for a copy that nearly fills a bin.
        least = np.where(hottest > 0.9 * target, 0, margin * target)
        if not (pairs := pairs[:, hottest - after.take(pairs[1]) > least]).size:
            return
        copies.ravel()[pairs] += [[1], [-1]]
        share.ravel()[pairs], after.ravel()[pairs] = weights(load.take(pairs), copies.take(pairs))


def _set_copies(bins: np.ndarray, lacking: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Drop and add copies until each expert has `lacking` `[N, E]` more, and no slot is empty.

    Slots, bins and experts are numbered through all problems here.
    """
    (_, num_bins, size), num_experts = bins.shape, share.shape[1]
    totals = _totals(bins, share).ravel()
    slots = np.flatnonzero((bins >= 0) & pick(lacking < 0, bins))
    lacking = lacking.flatten()
    # Surplus copies leave their fullest bins, and a bin loses only one in a round.
    while slots.size:
        experts = slots // (num_bins * size) * num_experts + bins.take(slots)
        order = np.lexsort((-totals[slots // size], experts))
        slots, experts = slots[order], experts[order]
        surplus = np.flatnonzero(_nth(experts) < -lacking[experts])
        losers, first = np.unique(slots[surplus] // size, return_index=True)
        leaving = surplus[first]
        bins.put(slots[leaving], -1)
        totals[losers] -= share.take(experts[leaving])
        np.add.at(lacking, experts[leaving], 1)
        slots = slots[(lacking[experts] < 0) & (bins.take(slots) >= 0)]
    # The heaviest new copies go to the emptiest bins, one to each in turn.
    free = bins < 0
    slots = np.flatnonzero(free)
    owners = slots // size
    slots = slots[np.lexsort((totals[owners], _nth(owners), owners // num_bins))]
    experts = np.repeat(np.arange(lacking.size), lacking)
    experts = experts[np.lexsort((-share.take(experts), experts // num_experts))]
    bins.put(slots, experts % num_experts)
    _separate(bins, share, free)
    return bins


def _nth(keys: np.ndarray) -> np.ndarray:
    """How many equal keys come before each of the sorted `keys`."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def _separate(bins: np.ndarray, share: np.ndarray, new: np.ndarray) -> None:
    """Swap each repeat in a bin for an expert of like weight, at best a `new` one `[N, B, K]`."""
    rows = np.arange(len(bins))
    while (found := (repeated := _repeated(bins[rows])).any((1, 2))).any():
        rows, repeated = rows[found], repeated[found]
        table, each = bins[rows], np.arange(len(rows))
        a, in_a = np.divmod(repeated.reshape(len(rows), -1).argmax(1), bins.shape[2])
        expert = table[each, a, in_a]
        # Some bin lacks the expert. That bin has one that `a` lacks, or a repeat of its own.
        fits = (pick(count_copies(table[each, a], share.shape[1]), table) == 0) | repeated
        fits &= (table != expert[:, None, None]).all(2, keepdims=True)
        unlike = np.abs(pick(share[rows], table) - share[rows, expert, None, None])
        best = (
            np.where(fits, unlike - new[rows] * TOTAL, 2 * TOTAL).reshape(len(rows), -1).argmin(1)
        )
        b, in_b = np.divmod(best, bins.shape[2])
        bins[rows, a, in_a], bins[rows, b, in_b] = table[each, b, in_b], expert


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which slots of two sets of bins hold the same expert: `[K of a, K of b, N, B]`."""
    a, b = (bins.transpose(2, 0, 1).astype(np.int16, order="C") for bins in (a, b))
    return a[:, None] == b


def _repeated(bins: np.ndarray) -> np.ndarray:
    """The slots `[N, B, K]` whose expert is also in an earlier slot of the bin."""
    earlier = np.tri(bins.shape[2], k=-1, dtype=bool)[..., None, None]
    return np.moveaxis(np.any(_equal(bins, bins) & earlier, 1), 0, 2)


def match(overlap: np.ndarray) -> np.ndarray:
    """Give each row of the squares `[N, B, B]` its own column, greedily by overlap: `[N, B]`."""
    problems = np.arange(len(overlap))
    columns = np.empty(overlap.shape[:2], np.int64)
    taken = np.zeros(overlap.shape[:2], bool)
    for row in np.argsort(-overlap.max(2), axis=1, kind="stable").T:
        column = np.where(taken, -1, overlap[problems, row]).argmax(1)
        columns[problems, row] = column
        taken[problems, column] = True
    return columns


def reorder_bins(new: np.ndarray, old: np.ndarray, num_experts: int) -> np.ndarray:
    """Put each bin of `new` in the place of the bin of `old` that it is most like."""
    rows = np.arange(len(new))[:, None]
    holds = np.zeros((*old.shape[:2], num_experts), bool)
    np.put_along_axis(holds, old, True, axis=2)
    held = holds[rows[..., None], :, new]  # [N, new B, K, old B]
    return new[rows, match(held.sum(2).transpose(0, 2, 1))]


def _arrivals(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """The slots `[N, B, K]` of `new` whose expert is not in that bin of `old`."""
    return ~np.moveaxis(np.any(_equal(new, old), 1), 0, 2)


def keep_slots(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Order each bin of `new` so that an expert that stays in it stays in its slot."""
    result = old.copy()
    result[_arrivals(old, new) | _repeated(old)] = new[_arrivals(new, old)]
    return result
