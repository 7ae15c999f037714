"""Filling equally large bins with weighted experts, never one expert twice in a bin.

The bins are ranks, or nodes when the "experts" are whole groups. Every function works on N
independent problems at once. Loads are integers, so ties break alike on every machine.

Shapes: N = problems, E = experts, B = bins, K = slots per bin.
`load` is `[N, E]`, `copies` is `[N, E]`, and `bins` is `[N, B, K]` expert ids.
"""

import numpy as np

from megatron_moe_ext.placement.rows import pick, rising
from megatron_moe_ext.placement.swaps import Swapper

_PAIRING_ROUNDS = 5
_GOOD_ENOUGH = 1.0008  # Far below the noise in any measured load.


def fill(load: np.ndarray, num_bins: int, size: int, together: int = 1) -> np.ndarray:
    """Fill `num_bins` bins of `size` slots from nothing. Returns `bins`.

    Each `together` consecutive problems are the nodes of one layer. Only their fullest bin counts,
    so the lighter ones stop early.
    """
    if num_bins == 1:
        return np.tile(np.arange(size), (len(load), 1, 1))
    copies = replicate(load, np.ones_like(load), num_bins, size)
    share = load // copies
    mean = load.sum(1).reshape(-1, together).max(1).repeat(together) / num_bins
    swapper = Swapper(share, _deal(share, copies, num_bins), (mean * _GOOD_ENOUGH).astype(int))
    # Dealing two rounds already joins the heaviest with the lightest.
    swapper.swap_in_pairs(_PAIRING_ROUNDS if size > 2 else 0)
    swapper.relieve_fullest()
    return swapper.bins


def replicate(load: np.ndarray, start: np.ndarray, num_bins: int, size: int) -> np.ndarray:
    """Add or drop copies, from `start`, until they fill the bins. Returns `copies`."""
    copies = start.copy()
    while (rows := np.flatnonzero(copies.sum(1) > num_bins * size)).size:
        after = np.where(copies > 1, load / np.maximum(copies - 1, 1), np.inf)
        copies[rows, after[rows].argmin(1)] -= 1
    share = np.where(copies < num_bins, load / copies, -1)
    free = num_bins * size - copies.sum(1)
    first = np.arange(len(load)) * load.shape[1]
    for taken in range(free.max()):
        hottest = (first + share.argmax(1))[free > taken]
        count = copies.take(hottest) + 1
        copies.put(hottest, count)
        share.put(hottest, np.where(count < num_bins, load.take(hottest) / count, -1))
    return copies


def _deal(share: np.ndarray, copies: np.ndarray, num_bins: int) -> np.ndarray:
    """Deal the copies, heaviest first, in rounds of one per bin, emptiest bin first."""
    order = rising(-share)
    queue = np.repeat(order, pick(copies, order).ravel()).reshape(len(share), -1)
    hands, weights = (
        table.reshape(len(share), -1, num_bins).transpose(1, 0, 2)
        for table in (queue, pick(share, queue))
    )
    bins, totals = hands.copy(), weights[0].copy()
    first = np.arange(len(share))[:, None] * num_bins
    for turn in range(1, len(hands)):
        hand, takers = hands[turn], first + rising(totals)
        # Only the first expert of a round can have copies in the round before. Its other
        # copies go to the emptiest bins that lack it.
        if (rows := np.flatnonzero(hand[:, 0] == hands[turn - 1, :, -1])).size:
            split = hand[rows, :1]
            lacks = bins[turn - 1].take(takers[rows]) != split
            early = lacks & (lacks.cumsum(1) <= (hand[rows] == split).sum(1, keepdims=True))
            takers[rows] = pick(takers[rows], rising(~early))
        bins[turn].reshape(-1)[takers] = hand
        totals.reshape(-1)[takers] += weights[turn]
    return bins.transpose(1, 2, 0)
