"""Counting agreement, and finding where it is lower than rounding and drift explain.

A *cell* is one token in one layer. A *count* is a last axis of 2: the cells whose replayed experts
are the router's own top-k, and the replayed cells. A *segment* is the prompt or the generation.

Shapes: N samples, M MoE layers, P parts of a segment, T tokens, C layer rows, K top-k, E experts.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# A segment's parts are its quarters, and then its tokens that repeat the route before them.
QUARTERS, PARTS = 4, 5
# How far agreement may lie below that of its peers, as a share of the range above chance.
_STEP_MARGIN = PROMPT_MARGIN = 0.15
_LAYER_MARGIN = _PART_MARGIN = 0.25
_SAMPLE_MARGIN = 0.35


def surprise(rate: Any, expected: Any, tokens: Any) -> Any:
    """-ln of a bound on the chance that `tokens` disagree at `rate` where `expected` is usual.

    This is Chernoff's bound. It counts tokens, since the layers of one token fail together.
    """
    p = np.clip(rate, expected, 1 - 1e-9)
    return tokens * (p * np.log(p / expected) + (1 - p) * np.log((1 - p) / (1 - expected)))


def bar(tests: int) -> float:
    """The evidence that one of so many tests needs, to keep false alarms to about 1 in 400."""
    return math.log(max(tests, 1)) + 6


def shares(counts: np.ndarray) -> np.ndarray:
    """The agreement of each count, NaN where nothing was replayed."""
    with np.errstate(invalid="ignore"):
        return np.asarray(counts[..., 0] / counts[..., 1])


def share(counts: np.ndarray) -> float:
    """The agreement of all these counts together."""
    return float(shares(counts.reshape(-1, 2).sum(axis=0)))


def repeats(ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The indices of those `positions` whose row of `ids` `[T, C, K]` equals the row before it."""
    rows, found = ids.reshape(len(ids), ids.shape[1] * ids.shape[2]), np.flatnonzero(positions)
    for columns in (slice(-1, None), slice(None)):  # one id rules out most rows
        at = positions[found]
        found = found[(rows[at, columns] == rows[at - 1, columns]).all(axis=1)]
    return found


def parts_of(ids: np.ndarray, prompt_length: int, positions: np.ndarray) -> np.ndarray:
    """`segment * P + part` for these `positions` of a sample with the routes `ids` `[T, C, K]`."""
    generated = positions >= prompt_length
    start = generated * prompt_length
    size = np.where(generated, len(ids) - prompt_length, prompt_length)
    parts = (positions - start) * QUARTERS // size
    parts[repeats(ids, positions)] = QUARTERS
    return np.asarray(generated * PARTS + parts)


def ends(parts: np.ndarray) -> np.ndarray:
    """From `[segments, P, 2]`: the two segments' counts, or the first and last quarter of one."""
    quarters = parts[:, :QUARTERS][parts[:, :QUARTERS, 1] > 0]
    both = parts.any(axis=(1, 2)).all()
    return np.asarray(parts.sum(axis=1) if both or not len(quarters) else quarters[[0, -1]])


def chance(load: np.ndarray, topk: int) -> np.ndarray:
    """`[M]`: about how often two unrelated tokens have the same experts, from `load` `[M, E]`."""
    squares = np.square(load, dtype=np.float64).sum(axis=1)
    used = np.maximum(np.square(load.sum(axis=1), dtype=np.float64) / np.maximum(squares, 1), topk)
    picks = np.arange(topk)
    # The cap keeps frozen routes, which use K experts, from passing as chance.
    return np.asarray(np.minimum(((topk - picks) / (used[:, None] - picks)).prod(axis=1), 0.5))


@dataclass(frozen=True)
class Counts:
    layers: np.ndarray  # [M, segments, 2]
    samples: np.ndarray  # [N, segments, P, 2]
    chance: np.ndarray  # [M]

    @property
    def by_layer(self) -> np.ndarray:
        return shares(self.layers.sum(axis=1))

    def layers_below(self, usual: np.ndarray | float, margin: float) -> np.ndarray:
        """`[M]`: whether each layer agrees less than `usual` by this margin."""
        return _below(self.layers.sum(axis=1), 1, usual, margin * (1 - self.chance))

    def below(self, counts: np.ndarray, usual: float, margin: float) -> np.ndarray:
        """The same for counts over all layers."""
        layers = int(self.layers.any(axis=(1, 2)).sum())
        return _below(counts, layers, usual, margin * (1 - self.chance.mean()))


def _below(counts: np.ndarray, layers: int, usual: Any, gap: Any) -> np.ndarray:
    """Lower by `gap`, on more tokens than bad luck explains even if half the gap were usual."""
    found = shares(counts)
    if (low := found < usual - gap).any():
        expected = np.clip(1 - usual + gap / 2, 0.01, 0.99)
        low &= surprise(1 - found, expected, counts[..., 1] / layers) > bar(found.size)
    return np.asarray(low)


@dataclass(frozen=True)
class Lows:
    """Where agreement is too low. False if it is nowhere."""

    overall: bool
    layer: int | None  # the first such among the M
    part: bool  # a segment or a part of one, over all samples
    samples: list[int]  # those that stand out from the others

    @property
    def widespread(self) -> bool:
        return self.overall or self.layer is not None or self.part

    def __bool__(self) -> bool:
        return self.widespread or bool(self.samples)


def usual_agreement(history: Sequence[np.ndarray]) -> np.ndarray | float:
    """`[M]`: each layer's lowest in the sound steps before, which allows for off-policy ones."""
    return np.fmin.reduce(np.array(history)) if history else math.nan


def find_lows(counts: Counts, floor: float, history: Sequence[np.ndarray] = ()) -> Lows:
    """`floor` is the least overall agreement. `history` holds `by_layer` of earlier steps."""
    by_layer = counts.by_layer
    seen = np.flatnonzero(~np.isnan(by_layer))
    if not len(seen) or not counts.samples.any():
        return Lows(False, None, False, [])
    # Rounding wears agreement down layer by layer, where a fault makes a cliff.
    before = np.full_like(by_layer, np.nan)
    before[seen] = statistics.median(by_layer[seen]), *by_layer[seen[:-1]]
    low = counts.layers_below(before, _LAYER_MARGIN)
    low |= counts.layers_below(1, 1 - floor / 2)
    low |= counts.layers_below(usual_agreement(history), _STEP_MARGIN)

    parts = counts.samples.sum(axis=0)
    segments, (head, tail) = parts.sum(axis=1), ends(parts)
    best = np.nanmax(shares(segments))
    part = counts.below(head, share(tail), PROMPT_MARGIN)
    part |= counts.below(np.concatenate([segments, *parts]), best, _PART_MARGIN).any()

    by_segment = counts.samples.sum(axis=2)
    whole = by_segment.sum(axis=1, keepdims=True)
    usual = float(np.quantile(shares(whole[whole[..., 1] > 0]), 0.75))
    pieces = np.concatenate([whole, by_segment, counts.samples.reshape(len(whole), -1, 2)], axis=1)
    samples = counts.below(pieces, usual, min(_SAMPLE_MARGIN, usual / 2)).any(axis=1)
    return Lows(
        overall=share(counts.layers) < floor,
        layer=int(low.argmax()) if low.any() else None,
        part=bool(part),
        samples=np.flatnonzero(samples).tolist(),
    )
