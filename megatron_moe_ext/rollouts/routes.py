"""The experts that one sequence used.

Shapes: T tokens, L layers (all decoder layers, or the MoE layers only), K experts per token.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import as_array, whole_number
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts import payload as encoded
from megatron_moe_ext.rollouts.compact import compress, restore_missing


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
    """The experts that each of a sequence's T tokens used in each layer. It is immutable.

    Args:
        expert_ids: Integers `[T or T - 1, layers, topk]`, with -1 for a missing route. Row i holds
            the experts used when token i was the input. Give all layers or only the MoE layers.
        num_tokens: T. Defaults to the number of rows.
        copy: With False it keeps the array itself, which you must then leave unchanged. A rank
            then reads and checks only its own share of it.
    """

    _absent_layers: frozenset[int] = frozenset()
    _tokens: np.ndarray | None = None
    _declared: np.ndarray | None = None

    def __init__(
        self, expert_ids: ArrayLike, *, num_tokens: int | None = None, copy: bool = True
    ) -> None:
        ids = encoded.as_ids(expert_ids, "expert_ids")
        rows = len(ids)
        tokens = rows if num_tokens is None else whole_number("num_tokens", num_tokens, 0)
        if rows not in (tokens, tokens - 1):
            raise MoeExtError(
                f"expert_ids has {rows} rows for {tokens} tokens, where {tokens} or {tokens - 1} "
                "are needed. If the tokens were cut, call truncate() on the whole routes."
            )
        if copy:
            self._fill(ids, tokens, start=0)
        else:
            self._stored, self._length = ids, tokens

    def __getattr__(self, name: str) -> Any:
        """Routes that were not copied are so once somebody needs all of them."""
        if name not in ("_ids", "_max_id"):
            raise AttributeError(name)
        self._fill(self._stored, self._length, start=0)
        return vars(self)[name]

    def _fill(self, ids: np.ndarray, tokens: int, start: int) -> None:
        encoded.check_size(tokens, *ids.shape[1:])
        low, high = (int(ids.min()), int(ids.max())) if len(ids) else (-1, -1)
        if low < -1 or high > np.iinfo(np.int32).max:
            raise MoeExtError(
                f"the routes hold {low if low < -1 else high}, which is no expert id. "
                "Use -1 where there is no route."
            )
        dtype = np.int16 if high <= np.iinfo(np.int16).max else np.int32
        self._ids: np.ndarray = np.full((tokens, *ids.shape[1:]), -1, dtype)
        self._ids[start : start + len(ids)] = ids
        self._ids.flags.writeable = False
        self._stored, self._length, self._max_id = self._ids, tokens, high
        self._declared = np.arange(tokens) < start if start else None

    @classmethod
    def from_vllm(cls, payload: object, *, num_tokens: int, start: int = 0) -> "Routes":
        """Read vLLM's `routed_experts`: an array, nested lists or the base64 of a `.npy` file.

        Args:
            payload: `[T - 1 - start, layers, topk]`. Megatron's `routing_indices`, NeMo-RL's
                string and prime-rl's object, which states its own `start`, are read too.
            num_tokens: T, prompt and generated tokens together.
            start: The request's `routed_experts_prompt_start`. Earlier tokens get no route.
        """
        tokens, start = whole_number("num_tokens", num_tokens, 0), whole_number("start", start, 0)
        ids, start = encoded.decode(payload), encoded.start_offset(payload, start or None)
        if encoded.is_nemo(payload):
            ids = encoded.without_filler(ids, tokens)
        encoded.check_rows(len(ids), tokens, start)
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
        sizes = whole_number("num_layers", num_layers), whole_number("topk", topk)
        ids = encoded.decode_raw(payload, *sizes)
        # Once decoded, the rows follow the same rules as vLLM's.
        return cls.from_vllm(ids, num_tokens=num_tokens, start=start)

    @property
    def expert_ids(self) -> np.ndarray:
        """`[T, layers, topk]`, read-only, with -1 for a missing route."""
        return self._ids

    @property
    def num_tokens(self) -> int:
        """T, the prompt and the generated tokens together."""
        return self._length

    @property
    def token_ids(self) -> np.ndarray | None:
        """`[T]`, read-only: the tokens that these routes belong to, with -1 for an unknown one.

        Routes learn them from a reader, a `Sample` or `record`, and have None otherwise.
        """
        return self._tokens

    def holes(self) -> list[range]:
        """The ranges of positions that lack a route in a layer where other positions have one.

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
        return with_ids(self, self._ids[:num_tokens])

    def with_live(self, mask: ArrayLike) -> "Routes":
        """A copy that takes the router's own top-k where the boolean `mask` `[T]` is set."""
        own = as_array(mask)
        if own.shape != (self.num_tokens,) or own.dtype != bool:
            raise MoeExtError(
                f"The mask is {own.dtype.name} of shape {own.shape}. Pass {self.num_tokens} "
                "booleans, one per token, True where it should take the router's own top-k."
            )
        ids = np.where(own[:, None, None], -1, self._ids)
        return make_routes(ids, self._absent_layers, self._tokens, own | declared(self))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Routes):
            return NotImplemented
        return self._absent_layers == other._absent_layers and np.array_equal(self._ids, other._ids)

    def __hash__(self) -> int:
        return hash((self._ids.shape, self._max_id))

    def __getstate__(self) -> tuple[Any, ...]:
        return *compress(self._ids), sorted(self._absent_layers), self._tokens, self._declared

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        narrow, missing, *facts = state
        ids = narrow.astype(np.promote_types(narrow.dtype, np.int16))
        restore_missing(ids, missing)
        vars(self).update(vars(make_routes(ids, *facts)))

    def __repr__(self) -> str:
        return "Routes(tokens={}, layers={}, topk={})".format(self._length, *self._stored.shape[1:])


# These are functions, so that they stay out of the public class.


def make_routes(
    ids: np.ndarray,
    absent: Iterable[int] = (),
    tokens: np.ndarray | None = None,
    declared: np.ndarray | None = None,
) -> Routes:
    """Routes with the facts that the public constructor does not take.

    Args:
        absent: The layer columns that belong to another pipeline stage or were not loaded. Replay
            raises on such a column, where a plain -1 would take the router's own top-k.
        tokens: `[T]`, as `Routes.token_ids`.
        declared: `[T]` bool, where the caller has said that there is no route.
    """
    routes = Routes(ids)
    routes._absent_layers = frozenset(absent)
    routes._tokens = None if tokens is None or (tokens < 0).all() else _frozen(tokens)
    routes._declared = declared if declared is not None and declared.any() else None
    return routes


def with_ids(routes: Routes, ids: np.ndarray) -> Routes:
    """The same sequence, or its first tokens, with other `ids` `[T or fewer, L, K]`."""
    tokens = None if routes._tokens is None else routes._tokens[: len(ids)]
    return make_routes(ids, routes._absent_layers, tokens, declared(routes)[: len(ids)])


def for_tokens(routes: Routes | ArrayLike, tokens: np.ndarray) -> Routes:
    """`routes` as those of `tokens` `[T]`, unless they are known to belong to others."""
    if not isinstance(routes, Routes):
        routes = Routes(routes, num_tokens=len(tokens))
    if routes.num_tokens != len(tokens):
        raise MoeExtError(
            f"it has {len(tokens)} tokens and {routes!r}. Pass the Routes of these tokens. If the "
            "tokens were cut, call truncate() on the routes."
        )
    if (own := routes._tokens) is not None and (wrong := (own != tokens) & (own >= 0)).any():
        at = int(wrong.argmax())
        raise MoeExtError(
            f"its token {at} is {tokens[at]}, but its routes were taken with {own[at]} there. Pass "
            "each sequence's own routes, with the engine's token ids and not a new encoding."
        )
    bound = Routes.__new__(Routes)  # a copy would compress the ids, as pickling does
    vars(bound).update(vars(routes), _tokens=_frozen(tokens))
    return bound


def _frozen(tokens: np.ndarray) -> np.ndarray:
    tokens = tokens.astype(np.int32)
    tokens.flags.writeable = False
    return tokens


def declared(routes: Routes) -> np.ndarray:
    """`[T]` bool: the tokens before a start offset or given to `with_live`. They need no route."""
    return np.zeros(routes.num_tokens, bool) if routes._declared is None else routes._declared


def declares(routes: Routes) -> bool:
    return routes._declared is not None


def stored(routes: Routes) -> np.ndarray:
    """`[T or T - 1, L, K]` of any integer type, without making a copy."""
    return routes._stored


def is_copied(routes: Routes) -> bool:
    return "_ids" in vars(routes)


def absent_layers(routes: Routes) -> frozenset[int]:
    return routes._absent_layers


def max_id(routes: Routes) -> int:
    return routes._max_id
