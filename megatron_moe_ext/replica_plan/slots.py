"""Which of each source's tokens go to which slot, once the replicas and their quotas are chosen.

Shapes: L layers, E experts, n home experts and S spare slots per rank, P slots in all.
"""

from collections import Counter

import numpy as np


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


def slot_sizes(tables: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`[L, P]`: the tokens that each slot takes, if the source has exactly these `counts`."""
    expert, start, stop, _ = tables.swapaxes(0, 1)
    return np.asarray((stop - start) * (np.take_along_axis(counts, expert, axis=1) > 0))
