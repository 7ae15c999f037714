"""The counts by which replayed routes are compared with the router's own top-k.

A *cell* is one token in one layer. It *agrees* if both sides have the same experts, and its
*overlap* is the share of experts that they have in common. A *count* is a last axis of 3: the cells
that agree, all cells, and the sum of their overlaps. A *segment* is the prompt or the generation.

Shapes: N samples, M MoE layers, P parts of a segment, T tokens, C layer rows, K top-k, E experts.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# A segment's parts are its quarters, and then its tokens that repeat the route before them.
QUARTERS, PARTS = 4, 5
PROMPT_MARGIN = 0.15
# The evidence that a stop needs, as -ln of a chance. docs/background/checks.md derives it.
PROOF = 28
# Overlap, as a share of the way from chance to 1: what sound routes keep at least, on average, and
# what is taken for those of other tokens.
_SOUND, _FOREIGN = 0.9, 0.4


def surprise(rate: Any, expected: Any, tokens: Any) -> Any:
    """-ln of a bound on the chance that `tokens` disagree at `rate` where `expected` is usual.

    This is Chernoff's bound. It counts tokens, since the layers of one token fail together.
    """
    p = np.clip(rate, expected, 1 - 1e-9)
    return tokens * (p * np.log(p / expected) + (1 - p) * np.log((1 - p) / (1 - expected)))


def bar(tests: int) -> float:
    """The evidence that one of so many tests needs, to keep false alarms to about 1 in 400."""
    return math.log(max(tests, 1)) + 6


def foreign_line(by_chance: Any) -> Any:
    """The overlap below which routes are nearer to chance than to the router's own."""
    return by_chance + _FOREIGN * (1 - by_chance)


def against_sound(overlap: Any, by_chance: Any, tokens: Any) -> Any:
    """The `surprise` of so low an overlap in sound routes."""
    return surprise(1 - overlap, np.maximum((1 - _SOUND) * (1 - by_chance), 1e-9), tokens)


def shares(counts: np.ndarray) -> np.ndarray:
    """The agreement of each count, NaN where nothing was replayed."""
    with np.errstate(invalid="ignore"):
        return np.asarray(counts[..., 0] / counts[..., 1])


def share(counts: np.ndarray) -> float:
    """The agreement of all these counts together."""
    return float(shares(counts.reshape(-1, counts.shape[-1]).sum(axis=0)))


def repeats(ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The indices of those `positions` whose row of `ids` `[T, C, K]` equals the row before it."""
    rows, found = ids.reshape(len(ids), ids.shape[1] * ids.shape[2]), np.flatnonzero(positions)
    for columns in (slice(-1, None), slice(None)):  # one id rules out most rows
        at = positions[found]
        found = found[(rows[at, columns] == rows[at - 1, columns]).all(axis=1)]
    return found


def quarters_of(positions: np.ndarray, prompt_length: Any, length: Any) -> np.ndarray:
    """`segment * P + quarter` for these `positions` of samples of these lengths."""
    generated = positions >= prompt_length
    size = np.maximum(np.where(generated, length - prompt_length, prompt_length), 1)
    return np.asarray(
        generated * PARTS + (positions - generated * prompt_length) * QUARTERS // size
    )


def parts_of(ids: np.ndarray, prompt_length: int, positions: np.ndarray) -> np.ndarray:
    """`segment * P + part` for these `positions` of a sample with the routes `ids` `[T, C, K]`."""
    parts, repeating = quarters_of(positions, prompt_length, len(ids)), repeats(ids, positions)
    parts[repeating] += QUARTERS - parts[repeating] % PARTS
    return parts


def ends(parts: np.ndarray) -> np.ndarray:
    """From `[segments, P, 3]`: the two segments' counts, or the first and last quarter of one."""
    quarters = parts[:, :QUARTERS][parts[:, :QUARTERS, 1] > 0]
    both = parts.any(axis=(1, 2)).all()
    return np.asarray(parts.sum(axis=1) if both or not len(quarters) else quarters[[0, -1]])


def chance(load: np.ndarray, topk: int) -> tuple[np.ndarray, np.ndarray]:
    """`[M]` each: about the agreement and the overlap of unrelated tokens, from `load` `[M, E]`."""
    squares = np.square(load, dtype=np.float64).sum(axis=1)
    used = np.maximum(np.square(load.sum(axis=1), dtype=np.float64) / np.maximum(squares, 1), topk)
    picks = np.arange(topk)
    agreement = ((topk - picks) / (used[:, None] - picks)).prod(axis=1)
    # The caps keep frozen routes, which use K experts, from passing as chance.
    return np.minimum(agreement, 0.5), np.minimum(topk / used, max(0.5, topk / load.shape[1]))


@dataclass(frozen=True)
class Counts:
    layers: np.ndarray  # [M, segments, 3]
    samples: np.ndarray  # [N, segments, P, 3]
    chance: np.ndarray  # [M]
    overlap_by_chance: np.ndarray  # [M]

    @classmethod
    def of(cls, layers: np.ndarray, samples: np.ndarray, load: np.ndarray, topk: int) -> "Counts":
        """From counts whose last column holds the experts in common, and the `load` `[M, E]`."""
        unit = np.array([1, 1, topk])
        return cls(layers / unit, samples.reshape(-1, 2, PARTS, 3) / unit, *chance(load, topk))

    @functools.cached_property
    def pieces(self) -> np.ndarray:
        """`[N, 3 + segments * P, 3]`: each sample's whole, its segments and their parts."""
        segments, parts = self.samples.sum(axis=2), self.samples.reshape(-1, 2 * PARTS, 3)
        return np.concatenate([segments.sum(axis=1, keepdims=True), segments, parts], axis=1)

    @property
    def wrong(self) -> np.ndarray:
        """`[N, segments * P]`: the cells that disagree."""
        return np.asarray(self.pieces[:, 3:, 1] - self.pieces[:, 3:, 0])

    @property
    def seen(self) -> np.ndarray:
        """The layers that replayed anything."""
        return np.flatnonzero(self.layers.any(axis=(1, 2)))

    @property
    def replayed_samples(self) -> np.ndarray:
        return np.flatnonzero(self.pieces[:, 0, 1])

    @property
    def by_layer(self) -> np.ndarray:
        return shares(self.layers.sum(axis=1))

    def layers_below(self, usual: np.ndarray | float, margin: float) -> np.ndarray:
        """`[M]`: whether each layer agrees less than `usual` by this margin."""
        return _below(self.layers.sum(axis=1), 1, usual, margin * (1 - self.chance))

    def below(self, counts: np.ndarray, usual: float, margin: float) -> np.ndarray:
        """The same for counts over all layers."""
        return _below(counts, len(self.seen), usual, margin * (1 - self.chance[self.seen].mean()))

    def is_foreign(
        self, counts: np.ndarray, by_chance: Any, layers: int | None = None, proof: float = PROOF
    ) -> np.ndarray:
        """Whether the overlap of each count, over so many layers, is that of other tokens."""
        overlap = shares(counts[..., :0:-1])
        if (low := overlap < foreign_line(by_chance)).any():
            low &= (
                against_sound(overlap, by_chance, counts[..., 1] / (layers or len(self.seen)))
                > proof
            )
        return np.asarray(low)


def _below(counts: np.ndarray, layers: int, usual: Any, gap: Any) -> np.ndarray:
    """Lower by `gap`, on more tokens than bad luck explains even if half the gap were usual."""
    found = shares(counts)
    if (low := found < usual - gap).any():
        expected = np.clip(1 - usual + gap / 2, 0.01, 0.99)
        low &= surprise(1 - found, expected, counts[..., 1] / layers) > bar(found.size)
    return np.asarray(low)
