"""The experts that one sequence used.

Shapes: T tokens, L layers (all decoder layers, or the MoE layers only), K experts per token.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import whole_number
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.compact import compress, restore_missing
from megatron_moe_ext.rollouts.payload import as_array, as_ids, check_size, decode_raw, decode_rows


def has_route(ids: np.ndarray, axis: int = -1) -> np.ndarray:
    """Which cells hold K distinct experts along `axis`. Engines leave unwritten cells zero."""
    choices = np.moveaxis(ids, axis, 0)
    routed = choices[0] >= 0
    for k in range(1, len(choices)):
        routed &= choices[k] >= 0
        for earlier in choices[:k]:
            routed &= choices[k] != earlier
    return routed


def written_layers(ids: np.ndarray) -> np.ndarray:
    """`[L]`: which layer rows of `ids` `[T, L, K]` hold anything but zeros and -1."""
    return np.asarray(ids.max(axis=0, initial=0).max(axis=1) > 0)


def spans(mask: np.ndarray) -> list[range]:
    """The runs of True in a 1-D mask."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [range(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


class Routes:
    """The experts that each token of one sequence used in each layer. Immutable.

    Args:
        expert_ids: `[rows, L, K]` of any integer type, with -1 where there is no route. Row i
            holds the experts used when token i was the input. Takes T or T-1 rows.
        num_tokens: T. Defaults to the number of rows.
    """

    def __init__(self, expert_ids: ArrayLike, *, num_tokens: int | None = None) -> None:
        ids = as_ids(expert_ids, "expert_ids")
        rows = len(ids)
        tokens = rows if num_tokens is None else whole_number("num_tokens", num_tokens, 0)
        if rows not in (tokens, tokens - 1):
            raise MoeExtError(
                f"expert_ids has {rows} rows for {tokens} tokens, where {tokens} or {tokens - 1} "
                "are needed. If the tokens were cut, call truncate() on the whole routes."
            )
        self._fill(ids, tokens, start=0)

    def _fill(self, ids: np.ndarray, tokens: int, start: int) -> None:
        check_size(tokens, *ids.shape[1:])
        low, high = (int(ids.min()), int(ids.max())) if len(ids) else (-1, -1)
        if low < -1 or high > np.iinfo(np.int32).max:
            raise MoeExtError(
                f"the routes hold {low if low < -1 else high}, which is no expert id. "
                "Use -1 where there is no route."
            )
        dtype = np.int16 if high <= np.iinfo(np.int16).max else np.int32
        self._ids: np.ndarray = np.empty((tokens, *ids.shape[1:]), dtype)
        self._ids[:start] = -1
        self._ids[start : start + len(ids)] = ids
        self._ids[start + len(ids) :] = -1
        self._ids.flags.writeable = False
        self._max_id = high
        self._absent_layers: frozenset[int] = frozenset()

    @classmethod
    def from_vllm(cls, payload: object, *, num_tokens: int, start: int = 0) -> "Routes":
        """Read vLLM's `routed_experts`: an array, nested lists or the base64 of a `.npy` file.

        Args:
            payload: `[T - 1 - start, L, K]`. Megatron's `routing_indices`, prime-rl's object and
                NeMo-RL's string are read too.
            num_tokens: T, prompt and generated tokens together.
            start: The request's `routed_experts_prompt_start`. Earlier tokens get no route.
        """
        tokens, start = whole_number("num_tokens", num_tokens, 0), whole_number("start", start, 0)
        ids, start = decode_rows(payload, tokens, start)
        routes = cls.__new__(cls)
        routes._fill(ids, tokens, start)
        return routes

    @classmethod
    def from_sglang(
        cls, payload: object, *, num_tokens: int, num_layers: int, topk: int, start: int = 0
    ) -> "Routes":
        """Read SGLang's `routed_experts`: base64 of int32 bytes, or the array decoded from it.

        Args:
            payload: `(T - 1 - start) * num_layers * topk` ids.
            num_tokens: T, prompt and generated tokens together.
            num_layers: All decoder layers, dense ones too.
            topk: Routed experts per token.
            start: The request's `routed_experts_start_len`. For its -1, pass the prompt's
                length minus one.
        """
        ids = decode_raw(
            payload, whole_number("num_layers", num_layers), whole_number("topk", topk)
        )
        # Once decoded, the rows follow the same rules as vLLM's.
        return cls.from_vllm(ids, num_tokens=num_tokens, start=start)

    @property
    def expert_ids(self) -> np.ndarray:
        """`[T, L, K]`, read-only, with -1 where there is no route."""
        return self._ids

    @property
    def num_tokens(self) -> int:
        return len(self._ids)

    def holes(self) -> list[range]:
        """The positions that lack a route in a layer where other positions have one.

        The last token is left out, as no engine gives it a row.
        """
        routed = has_route(self._ids[:-1])
        used = routed.any(axis=0)
        return spans(np.asarray(~routed[:, used].all(axis=1) | ~used.any()))

    def truncate(self, num_tokens: int) -> "Routes":
        """The routes of the first `num_tokens` tokens."""
        if whole_number("num_tokens", num_tokens, 0) > self.num_tokens:
            raise MoeExtError(
                f"Cannot truncate routes of {self.num_tokens} tokens to {num_tokens}. "
                "Pass the number of tokens to keep, without padding."
            )
        return partial_routes(self._ids[:num_tokens], self._absent_layers)

    def with_live(self, mask: ArrayLike) -> "Routes":
        """A copy that takes the router's own top-k where the boolean `mask` `[T]` is set."""
        own = as_array(mask)
        if own.shape != (self.num_tokens,) or own.dtype != bool:
            raise MoeExtError(
                f"The mask is {own.dtype.name} of shape {own.shape}. Pass {self.num_tokens} "
                "booleans, one per token, True where it should take the router's own top-k."
            )
        return partial_routes(np.where(own[:, None, None], -1, self._ids), self._absent_layers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Routes):
            return NotImplemented
        return self._absent_layers == other._absent_layers and np.array_equal(self._ids, other._ids)

    def __hash__(self) -> int:
        return hash((self._ids.shape, self._max_id))

    def __getstate__(self) -> tuple[np.ndarray, bytes, list[int]]:
        return *compress(self._ids), sorted(self._absent_layers)

    def __setstate__(self, state: tuple[np.ndarray, bytes, list[int]]) -> None:
        narrow, missing, absent = state
        ids = narrow.astype(np.promote_types(narrow.dtype, np.int16))
        restore_missing(ids, missing)
        self._fill(ids, len(ids), start=0)
        self._absent_layers = frozenset(absent)

    def __repr__(self) -> str:
        return "Routes(tokens={}, layers={}, topk={})".format(*self._ids.shape)


# These are functions, so that they stay out of the public class.


def partial_routes(ids: np.ndarray, absent: Iterable[int]) -> Routes:
    """Routes whose layer columns `absent` belong to another pipeline stage or were not loaded.

    Replay raises on such a column, where a plain -1 would take the router's own top-k.
    """
    routes = Routes(ids)
    routes._absent_layers = frozenset(absent)
    return routes


def absent_layers(routes: Routes) -> frozenset[int]:
    return routes._absent_layers


def max_id(routes: Routes) -> int:
    return routes._max_id
