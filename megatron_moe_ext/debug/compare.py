"""Aligns two dumped runs and finds where they first diverge.

A row is one token's values, or one vector along the last axis of a plain dump. Its error is
|a - b| / max(|a|, |b|) in the Euclidean norm. Rows are judged one by one because a fault in one
token vanishes in the norm of a whole tensor.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from megatron_moe_ext.debug.pieces import Key, Piece, find_pieces
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike

_FINE, _COARSE = 1e-4, 3e-2  # tolerances for runs in 32 bits, and in 16 or fewer
_TOKENS_LISTED = 16

_Loaded = tuple[Any, np.ndarray | None]  # what `Piece.load` returns


@dataclass
class _Diff:
    """How two values differ. An infinite error is one that no tolerance excuses."""

    kind: str  # values, nan, shape or missing
    detail: str = ""
    errors: np.ndarray = field(default_factory=lambda: np.array([np.inf]))  # [rows]
    tokens: np.ndarray | None = None  # [rows, 2]
    coarse: bool = False


def compare_dumps(a: PathLike, b: PathLike, tolerance: float | None = None) -> dict[str, Any]:
    """The differences between two runs, earliest first, ready for JSON."""
    if tolerance is not None and not 0 <= tolerance < 1:
        raise MoeExtError(f"The tolerance is {tolerance}. Pass a relative error from 0 to below 1.")
    runs = find_pieces(a), find_pieces(b)
    order = _order(runs[1]) | _order(runs[0])
    suspects, coarse = [], False
    for key in sorted(order, key=order.__getitem__):
        for diff in _diffs(runs[0].get(key, []), runs[1].get(key, [])):
            coarse |= diff.coarse
            if (diff.errors > (_FINE if tolerance is None else tolerance)).any():
                suspects.append((key, diff))
    # One 16-bit tensor sets the tolerance for all: float32 logits inherit its rounding.
    if tolerance is None:
        tolerance = _COARSE if coarse else _FINE
    differences = [
        _report(*pair, tolerance) for pair in suspects if pair[1].errors.max() > tolerance
    ]
    return {
        "equal": not differences,
        "compared": len(runs[0].keys() & runs[1].keys()),
        "tolerance": tolerance,
        "first": differences[0] if differences else None,
        "differences": differences,
    }


def _order(run: dict[Key, list[Piece]]) -> dict[Key, tuple[int, ...]]:
    """Sort keys by step, layer and time. A dump with no layer goes with its rank's neighbours."""
    keys = sorted(run, key=lambda key: (key.step, run[key][0].rank, run[key][0].index))
    layer_of = {(k.step, run[k][0].rank): k.layer for k in reversed(keys) if k.layer is not None}
    order: dict[Key, tuple[int, ...]] = {}
    for key in keys:
        piece = run[key][0]
        if key.layer is not None:
            layer_of[key.step, piece.rank] = key.layer
        layer = layer_of.get((key.step, piece.rank), -1)
        order[key] = (key.step, layer, piece.rank, piece.index)
    return order


def _report(key: Key, diff: _Diff, tolerance: float) -> dict[str, Any]:
    wrong = diff.errors > tolerance
    tokens = [] if diff.tokens is None else np.unique(diff.tokens[wrong], axis=0).tolist()
    worst = float(diff.errors.max())
    return {
        "step": key.step,
        "layer": key.layer,
        "name": key.name,
        "tags": dict(key.tags),
        "kind": diff.kind,
        "detail": diff.detail,
        "max_error": worst if math.isfinite(worst) else None,
        "rows": len(tokens) or int(wrong.sum()),
        "tokens": tokens[:_TOKENS_LISTED],
    }


def _diffs(a: list[Piece], b: list[Piece]) -> Iterator[_Diff]:
    """Compare the files of both runs that hold one step, layer, name and set of tags."""
    if not a or not b:
        yield _Diff("missing", f"only in {'A' if a else 'B'}")
        return
    loaded = [[piece.load() for piece in side] for side in (a, b)]
    by_token = {tokens is not None for side in loaded for _, tokens in side}
    if by_token == {True}:
        yield from _token_diffs(*loaded)
    elif True in by_token:
        yield _Diff("shape", "only some files have token positions")
    else:
        # What one rank wrote in each run is the same thing, whichever stage that rank was.
        by_rank = any(side[0].rank != side[-1].rank for side in (a, b))
        yield from _plain_diffs(_leaves(a, loaded[0], by_rank), _leaves(b, loaded[1], by_rank))


def _token_diffs(a: list[_Loaded], b: list[_Loaded]) -> Iterator[_Diff]:
    shapes = {tuple(value.shape[1:]) for value, _ in a + b}
    if len(shapes) > 1:
        yield _Diff("shape", f"rows of shapes {' and '.join(str(list(s)) for s in sorted(shapes))}")
        return
    width = math.prod(shapes.pop())
    x, y = (torch.cat([v.reshape(len(v), width) for v, _ in side]) for side in (a, b))
    tokens, ids = np.unique(np.concatenate([t for _, t in a + b]), axis=0, return_inverse=True)
    ids_x, ids_y = np.split(ids.ravel(), [len(x)])
    row_x, row_y = np.full((2, len(tokens)), -1)
    row_x[ids_x], row_y[ids_y] = np.arange(len(x)), np.arange(len(y))
    for side, absent in (("B", row_x < 0), ("A", row_y < 0)):
        yield _Diff("missing", f"tokens only in {side}", np.where(absent, np.inf, 0), tokens)
    # Tensor-parallel ranks may each hold a token. Pair every copy with one from the other run.
    pairs = np.concatenate(
        [[np.arange(len(x)), row_y[ids_x]], [row_x[ids_y], np.arange(len(y))]], 1
    )
    rows_x, rows_y = np.unique(pairs[:, (pairs >= 0).all(axis=0)], axis=1)
    diff = _row_diff(x[torch.from_numpy(rows_x)], y[torch.from_numpy(rows_y)])
    diff.tokens = tokens[ids_x[rows_x]]
    yield diff


def _leaves(pieces: list[Piece], loaded: list[_Loaded], by_rank: bool) -> dict[str, object]:
    """Every tensor and plain value, by a label for its rank, repeat and place in a container."""
    leaves: dict[str, object] = {}
    repeats = Counter[int]()
    for piece, (value, _) in zip(pieces, loaded, strict=True):
        repeats[piece.rank] += 1
        label = f"rank {piece.rank} " * by_rank
        label += f"repeat {repeats[piece.rank]} " * (repeats[piece.rank] > 1)
        leaves.update(_parts(label, value))
    return leaves


def _parts(label: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list | tuple) and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(f"{label}[{key!r}]", part)
    else:
        yield label.strip(), value


def _plain_diffs(a: dict[str, object], b: dict[str, object]) -> Iterator[_Diff]:
    for label in a | b:
        if label in a and label in b:
            diff = _value_diff(a[label], b[label])
        else:
            diff = _Diff("missing", f"only in {'A' if label in a else 'B'}")
        diff.detail = ": ".join(filter(None, (label, diff.detail)))
        yield diff


def _value_diff(*values: Any) -> _Diff:
    x, y = (torch.tensor(v, dtype=torch.float64) if isinstance(v, float) else v for v in values)
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
        same = type(x) is type(y) and x == y
        return _Diff("values", f"{x!r:.40} and {y!r:.40}", np.array([0 if same else np.inf]))
    shapes = f"shapes {list(x.shape)} and {list(y.shape)}"
    x, y = (torch.atleast_1d(value.to_dense().squeeze()) for value in (x, y))
    if x.shape != y.shape:
        return _Diff("shape", shapes)
    rows = math.prod(x.shape[:-1]), x.shape[-1]
    return _row_diff(x.reshape(rows), y.reshape(rows))


def _row_diff(x: torch.Tensor, y: torch.Tensor) -> _Diff:
    """Compare `[rows, width]` with the same. Integers must be equal."""
    if not any(v.is_floating_point() or v.is_complex() for v in (x, y)):
        return _Diff("values", "", np.where((x.long() != y.long()).any(dim=1).numpy(), np.inf, 0))
    coarse = any(v.is_floating_point() and v.element_size() < 4 for v in (x, y))
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    x, y = x.detach().to(wide), y.detach().to(wide)
    nan = {side: v.isnan().any(dim=1).numpy() for side, v in (("A", x), ("B", y))}
    if sides := [side for side in nan if nan[side].any()]:
        errors = np.where(nan["A"] | nan["B"], np.inf, 0)
        return _Diff("nan", f"NaN in {' and '.join(sides)}", errors, coarse=coarse)
    # Equal infinities, and the huge numbers that masks use for them, would hide the other values.
    masked = (x == y) & (x.abs() > 1e30)
    x, y = x.masked_fill(masked, 0), y.masked_fill(masked, 0)
    scale = torch.maximum(x.norm(dim=1), y.norm(dim=1)).clamp(min=1e-300)
    errors = ((x - y).norm(dim=1) / scale).nan_to_num(nan=math.inf, posinf=math.inf).numpy()
    return _Diff("values", "", errors, coarse=coarse)
