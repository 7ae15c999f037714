"""Arithmetic on token counts that statistics and placements share."""

from collections.abc import Sequence

import numpy as np


def peak_over_mean(load: np.ndarray) -> np.ndarray:
    """The imbalance along the last axis: 1 where it is even or all zero."""
    mean = load.mean(-1, dtype=np.float64)
    return np.divide(load.max(-1), mean, out=np.ones_like(mean), where=mean > 0)


def partial_load(load: np.ndarray) -> str:
    """Why `load` `[layers, experts]` seems to lack some ranks' experts, or nothing."""
    load = load[load.any(1)]
    if not load.size:
        return ""
    (layers, experts), idle = load.shape, load == 0
    never, fewest, mean = idle.all(0), idle.sum(1).min(), load[~idle].mean()
    # With experts in order, the same ones are idle in every layer. Chance seldom does that.
    share = (idle[:, ~never].sum() + 1) / (idle[:, ~never].size + 1)
    same = min(experts * share**layers, 1) ** never.sum() < 1e-4
    # Under another placement they differ by layer, but every layer has some, however many tokens.
    many = fewest >= max(experts / 2, 8) and mean >= 10
    some = fewest >= 2 and layers >= 8 and mean >= 1000
    if not (same or many or some):
        return ""
    return (
        f"The counts look partial: in every layer, at least {fewest} of {experts} experts have no "
        "token. Check that the recording sums the counts of all ranks."
    )


def model_load(load: np.ndarray, layers: Sequence[int], num_model_layers: int) -> np.ndarray:
    """`load` `[MoE layers, experts]` with a row for every model layer: zeros for the dense ones."""
    rows = np.zeros((num_model_layers, load.shape[1]), load.dtype)
    rows[list(layers)] = load
    return rows
