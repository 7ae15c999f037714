"""Counting, gathering and comparing in every row of a table at once.

Shapes: N = rows, E = experts, S = slots, K = slots per rank or node.
"""

import numpy as np


def count_copies(table: np.ndarray, num_experts: int) -> np.ndarray:
    """How often each id occurs in each row: `[N, S]` to `[N, E]`."""
    flat = table + num_experts * np.arange(len(table))[:, None]
    return np.bincount(flat.ravel(), minlength=len(table) * num_experts).reshape(-1, num_experts)


def nth_copy(table: np.ndarray) -> np.ndarray:
    """How many equal ids come before each one in its row: `[N, S]`."""
    order, places = np.argsort(table, axis=1, kind="stable"), np.arange(table.shape[1])
    starts = np.diff(pick(table, order), prepend=-1) != 0
    nth = np.empty_like(order)
    np.put_along_axis(nth, order, places - np.maximum.accumulate(starts * places, axis=1), axis=1)
    return nth


def pick(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each row of `values` `[N, E]` at its `places` `[N, ...]`, faster than `take_along_axis`."""
    first = np.arange(len(values)) * values.shape[1]
    return values.take(places + first.reshape(-1, *[1] * (places.ndim - 1)))


def any_in_run(flags: np.ndarray, size: int) -> np.ndarray:
    """Spread each flag over its run of `size` along the last axis."""
    return np.repeat(flags.reshape(*flags.shape[:-1], -1, size).any(-1), size, -1)


def among(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which slots of the bins `a` `[..., K]` hold an expert that the same bin of `b` holds."""
    return np.asarray(np.any(a[..., None] == b[..., None, :], -1))


def repeated(bins: np.ndarray) -> np.ndarray:
    """The slots `[..., K]` whose expert is also in an earlier slot of the bin."""
    return np.asarray(np.tril(bins[..., None] == bins[..., None, :], -1).any(-1))
