"""Filling equally large bins with weighted experts, never one expert twice in a bin.

The bins are ranks, or nodes when the "experts" are whole groups. Every function works on N
independent problems at once. Loads are integers, so ties break alike on every machine.

Shapes: N = problems, E = experts, B = bins, K = slots per bin, S = B * K.
`load` and `copies` are `[N, E]`, and `bins` is `[N, B, K]` expert ids, or -1 in an empty slot.
"""

import numpy as np

from megatron_moe_ext.placement.copies import pass_copies, replicate
from megatron_moe_ext.placement.rows import count_copies, pick, repeated

TOTAL = 1 << 26  # The most that a problem's load may add up to. Sums of a few then fit in int32.


def fill(load: np.ndarray, old: np.ndarray, target: np.ndarray, margin: float = 0) -> np.ndarray:
    """Complete the bins `old`, and swap until none is above `target` `[N]`, if swaps get there.

    `old` may have empty slots, repeats and missing experts, and few of its experts move. With a
    `margin`, an expert gets another's copy only if it is new or in an overfull bin, and that gains
    this share of the target. Without one, the copies are those of filling empty bins.
    """
    _, num_bins, size = old.shape
    if num_bins == 1 and (old < 0).all():
        return np.tile(np.arange(size), (len(load), 1, 1))
    bins = np.where(repeated(old), -1, old)
    held = _copies_in(bins, load.shape[1])
    copies = replicate(load, held, num_bins * size, num_bins)
    overfull = _totals(bins, load // copies) > target[:, None]
    needy = _copies_in(np.where(overfull[..., None], bins, -1), load.shape[1]) > 0
    pass_copies(load, copies, needy | (held == 0) | (margin == 0), num_bins, target, margin)
    share = load // copies
    _drop(bins, share, held - copies)
    _add(bins, share, copies)
    _separate(bins, share, bins != old)
    _level(bins, pick(share, bins), bins == old, target)
    return bins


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


def _add(bins: np.ndarray, share: np.ndarray, copies: np.ndarray) -> None:
    """Put the copies that are lacking, heaviest first, in the emptiest bins that have room."""
    lacking, totals = copies - _copies_in(bins, share.shape[1]), _totals(bins, share)
    waiting, room = np.where(lacking > 0, share, -1), (bins < 0).sum(2)
    holds = np.zeros((len(bins), share.shape[1] + 1, bins.shape[1]), bool)  # The last is for -1.
    np.put_along_axis(holds, bins.transpose(0, 2, 1), True, axis=1)
    while (rows := np.flatnonzero(room.any(1))).size:
        expert = waiting.argmax(1)[rows]
        cost = totals[rows] + holds[rows, expert] * TOTAL
        to = np.where(room[rows] > 0, cost, np.inf).argmin(1)
        bins[rows, to, bins[rows, to].argmin(1)] = expert
        holds[rows, expert, to] = True
        totals[rows, to] += share[rows, expert]
        room[rows, to] -= 1
        lacking[rows, expert] -= 1
        waiting[rows, expert] = np.where(lacking[rows, expert], share[rows, expert], -1)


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


def _level(bins: np.ndarray, weights: np.ndarray, loaded: np.ndarray, target: np.ndarray) -> None:
    """Swap out of the fullest bin until it is down to `target` or no swap helps.

    `weights` is each slot's load, and `loaded` marks the slots that cost the engine a move. Both
    are `[N, B, K]`. A swap always brings its two bins closer, so the swaps end.
    """
    # As [N, K, B], because numpy is slow over a short last axis.
    experts, weights, prices = (
        table.transpose(0, 2, 1).astype(dtype, order="C")
        for table, dtype in [(bins, np.int16), (weights, np.int32), (loaded, np.int8)]
    )
    excess, rows = (weights.sum(1) - target[:, None]).astype(np.int32), np.arange(len(bins))
    while (rows := rows[excess[rows].max(1) > 0]).size:
        a = excess[rows].argmax(1)
        # A swap is [N, K of the fullest bin, K of another, B].
        mine, theirs = np.s_[rows, :, a, None, None], np.s_[rows, None]
        same = experts[mine] == experts[theirs]
        leaving = weights[mine] - same.any(2, keepdims=True) * np.int32(TOTAL)
        shift = leaving - (weights[theirs] + same.any(1, keepdims=True) * np.int32(TOTAL))
        over = excess[rows, a, None, None, None]
        gain = np.minimum(shift, over - excess[rows, None, None] - shift)
        # Gain counts up to the target. It is halved for each move, and twice if it falls short,
        # since swaps that finish a bin take fewer moves in all. Of equals, take the most even.
        halvings = prices[mine] + prices[theirs] + (gain < over) * np.int8(2)
        worth = ((np.minimum(gain, over) >> halvings) + (gain >> 6)).reshape(len(rows), -1)
        useful = worth.max(1) > 0
        in_a, in_b, b = np.unravel_index(worth.argmax(1)[useful], gain.shape[1:])
        rows, a = rows[useful], a[useful]
        here, there = (rows, in_a, a), (rows, in_b, b)
        excess[rows, a] -= weights[here] - weights[there]
        excess[rows, b] += weights[here] - weights[there]
        for table in experts, weights:
            table[here], table[there] = table[there], table[here]
        prices[here] = prices[there] = 0
    bins[...] = experts.transpose(0, 2, 1)
