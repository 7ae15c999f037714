"""Counting, gathering and comparing in every row of a table at once.

Shapes: N = rows, L = layers, E = experts, S = slots, K = slots per rank or node.
"""

import numpy as np


def count_copies(table: np.ndarray, num_experts: int) -> np.ndarray:
    """How often each id occurs in each row: `[N, S]` to `[N, E]`."""
    flat = table + num_experts * np.arange(len(table))[:, None]
    return np.bincount(flat.ravel(), minlength=len(table) * num_experts).reshape(-1, num_experts)


def rank_loads(table: np.ndarray, load: np.ndarray, num_ranks: int) -> np.ndarray:
    """The load `[L, ranks]` when the copies of an expert share its `load` `[L, E]` evenly."""
    share = load / count_copies(table, load.shape[1])
    return pick(share, table).reshape(len(table), num_ranks, -1).sum(2)


def pick(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row of `values` `[N, E]` at its `places` `[N, ...]`, faster than `take_along_axis`."""
    first = np.arange(len(values)) * values.shape[1]
    return values.take(places + first.reshape(-1, *[1] * (places.ndim - 1)))


def among(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which slots of the bins `a` `[..., K]` hold an expert that the same bin of `b` holds."""
    return np.asarray(np.any(a[..., None] == b[..., None, :], -1))


def repeated(bins: np.ndarray) -> np.ndarray:
    """The slots `[..., K]` whose expert is also in an earlier slot of the bin."""
    return np.asarray(np.tril(bins[..., None] == bins[..., None, :], -1).any(-1))
