"""How many slots each expert gets. Shapes are those of bins.py."""

import numpy as np


def replicate(load: np.ndarray, start: np.ndarray, slots: int, most: int) -> np.ndarray:
    """Add or drop copies, from `start`, until there are `slots`. Returns `copies`."""
    copies = np.maximum(start, 1)
    while (free := slots - copies.sum(1)).any():
        share, after = _shares(load, copies, most)
        expert = np.where(free > 0, share.argmax(1), after.argmin(1))
        copies[np.arange(len(load)), expert] += np.sign(free)
    return copies


def pass_copies(
    load: np.ndarray,
    copies: np.ndarray,
    takers: np.ndarray,
    most: int,
    target: np.ndarray,
    margin: float,
) -> None:
    """Edit `copies`: the hottest of `takers` `[N, E]` gets one from the coolest, while it pays.

    It pays if it lowers the heavier of the two by `margin` of `target` `[N]`.
    """
    while True:
        share, after = _shares(load, copies, most)
        share[~takers] = -1
        # No swap can make room for a copy that nearly fills a bin.
        least = np.where(share.max(1) > 0.9 * target, 0, margin * target)
        if not (rows := np.flatnonzero(share.max(1) - after.min(1) > least)).size:
            return
        copies[rows, share[rows].argmax(1)] += 1
        copies[rows, after[rows].argmin(1)] -= 1


def _shares(load: np.ndarray, copies: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """A copy's load if the expert can take another, and its load after it has given one."""
    after = np.where(copies > 1, load / np.maximum(copies - 1, 1), np.inf)
    return np.where(copies < most, load / copies, -1), after
