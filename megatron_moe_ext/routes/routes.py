"""The experts that one sequence used.

Shapes: T tokens, L layers (all decoder layers, or the MoE layers only), K experts per token.
"""

from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError


def as_array(value: Any) -> np.ndarray:
    """An array from an array, nested lists or a tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    return np.asarray(value)


def has_route(ids: np.ndarray, axis: int = -1) -> np.ndarray:
    """Which cells hold K distinct experts along `axis`. Engines leave unwritten cells zero."""
    choices = np.moveaxis(ids, axis, 0)
    routed = choices[0] >= 0
    for k in range(1, len(choices)):
        routed &= choices[k] >= 0
        for earlier in choices[:k]:
            routed &= choices[k] != earlier
    return routed


class Routes:
    """The experts that each token of one sequence used in each layer.

    Args:
        expert_ids: `[rows, L, K]` of any integer type, with -1 where there is no route. Row i
            holds the experts used when token i was the input. Takes T or T-1 rows.
        num_tokens: T. Defaults to the number of rows.
    """

    def __init__(self, expert_ids: Any, *, num_tokens: int | None = None) -> None:
        try:
            ids = as_array(expert_ids)
        except ValueError:
            raise MoeExtError("expert_ids is ragged. Pass [rows, layers, topk].") from None
        if ids.dtype.kind not in "iu":
            raise MoeExtError(f"expert_ids holds {ids.dtype} values. Pass integer expert ids.")
        if ids.ndim != 3 or 0 in ids.shape[1:]:
            raise MoeExtError(f"expert_ids has shape {ids.shape}. Pass [rows, layers, topk].")
        rows = len(ids)
        tokens = rows if num_tokens is None else int(num_tokens)
        if rows not in (tokens, tokens - 1):
            raise MoeExtError(
                f"expert_ids has {rows} rows for {tokens} tokens, where {tokens} or {tokens - 1} "
                "are needed. If the tokens were cut, call truncate() on the whole routes."
            )
        low, high = (int(ids.min()), int(ids.max())) if rows else (-1, -1)
        if low < -1 or high > np.iinfo(np.int32).max:
            raise MoeExtError(
                f"expert_ids holds {low if low < -1 else high}, which is no expert id. "
                "Use -1 where there is no route."
            )
        dtype = np.int16 if high <= np.iinfo(np.int16).max else np.int32
        self._ids: np.ndarray = np.empty((tokens, *ids.shape[1:]), dtype)
        self._ids[:rows] = ids
        self._ids[rows:] = -1
        self._ids.flags.writeable = False
        self._max_id = high
        # Layer columns that belong to another pipeline stage or were not loaded. Replay refuses
        # them, where a plain -1 would route live.
        self._absent_layers: frozenset[int] = frozenset()

    @property
    def expert_ids(self) -> np.ndarray:
        """`[T, L, K]`, read-only, with -1 where there is no route."""
        return self._ids

    @property
    def num_tokens(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return "Routes(tokens={}, layers={}, topk={})".format(*self._ids.shape)
