"""One generated sequence with its routes, and the joining of the turns of a conversation.

Shapes: T tokens, G of them generated; L layers, K experts per token.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning, naming
from megatron_moe_ext.rollouts.payload import as_array
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, has_route, partial_routes


def _vector(value: object, kinds: str, what: str, remedy: str) -> np.ndarray:
    try:
        array = as_array(value)
    except (ValueError, TypeError, MemoryError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise MoeExtError(f"{what} is {value!r:.40}. {remedy}")
    return array


def as_tokens(value: object, what: str) -> np.ndarray:
    """`[tokens]` int64."""
    tokens = _vector(value, "iu", what, "Pass a flat list of integer token ids.")
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < 2**31:
        wrong = tokens.min() if tokens.min() < 0 else tokens.max()
        raise MoeExtError(f"{what} holds {wrong}, which is no token id. Leave padding out.")
    return tokens.astype(np.int64)


@dataclass(frozen=True, eq=False, repr=False)
class Rollout:
    """One sequence as an engine generated it.

    Attributes:
        token_ids: `[T]` int64, the prompt and then the generated tokens.
        prompt_length: T - G.
        logprobs: `[G]` float64, the engine's log-prob of each generated token, or None.
        routes: The routes of all T tokens.
        reward: The record's `reward`, if it has one.
        name: Where it came from, for messages.
    """

    token_ids: np.ndarray
    prompt_length: int
    logprobs: np.ndarray | None
    routes: Routes
    reward: float | None = None
    name: str = "rollout"

    def __post_init__(self) -> None:
        with naming(self.name):
            self._check()

    def _check(self) -> None:
        tokens = as_tokens(self.token_ids, "token_ids")
        prompt_length = whole_number("prompt_length", self.prompt_length, 0)
        if not 0 < prompt_length <= len(tokens):
            raise MoeExtError(
                f"the prompt has {prompt_length} of {len(tokens)} tokens. Pass the whole "
                "sequence, with at least one prompt token."
            )
        if not isinstance(self.routes, Routes) or self.routes.num_tokens != len(tokens):
            raise MoeExtError(
                f"it has {len(tokens)} tokens and {self.routes!r:.60}. Pass the Routes of these "
                "tokens. If the tokens were cut, call truncate() on the routes."
            )
        logprobs, reward = self.logprobs, self.reward
        if logprobs is not None:
            logprobs = _vector(logprobs, "fiu", "logprobs", "Pass one number per generated token.")
            logprobs = logprobs.astype(np.float64)
            if len(logprobs) != len(tokens) - prompt_length:
                raise MoeExtError(
                    f"it has {len(logprobs)} logprobs for {len(tokens) - prompt_length} generated "
                    "tokens. Pass one per generated token."
                )
            if not np.isfinite(logprobs).all():
                raise MoeExtError(
                    f"logprob {np.isfinite(logprobs).argmin()} is not finite. The engine cannot "
                    "have sampled that token: drop the rollout."
                )
        if reward is not None:
            reward = float(_vector([reward], "fiub", "reward", "Pass one number.")[0])
            if not np.isfinite(reward):
                raise MoeExtError(f"reward is {reward}. Pass a finite number, or none.")
        # The class is frozen, so plain assignment would raise.
        vars(self).update(
            token_ids=tokens, prompt_length=prompt_length, logprobs=logprobs, reward=reward
        )

    def next_start(self, prompt_token_ids: ArrayLike) -> int:
        """The start offset to send with the next turn's prompt, so that no route is missing later.

        It is the number of leading rows that this rollout holds for that prompt.
        """
        prompt = as_tokens(prompt_token_ids, "prompt_token_ids")
        missing = self.routes.holes()
        held = missing[0].start if missing else len(self.token_ids) - 1
        # vLLM before 0.30 stops on an assertion when the offset is the whole prompt.
        return min(held, _shared_prefix(self.token_ids, prompt[:-1]))

    def __repr__(self) -> str:
        return f"Rollout({self.name!r}, prompt_length={self.prompt_length}, {self.routes!r})"


def _shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def stitch(turns: Iterable[Rollout]) -> Rollout:
    """The last of `turns`, with each position's route taken from the earliest turn that has it.

    The earliest route is the one that sampled the next token. A turn counts only as far as its
    tokens equal the last turn's, since a route depends on every token before it. Warns of
    missing routes.
    """
    turns = list(turns)
    if not turns:
        raise MoeExtError("stitch() got no turns. Pass the rollouts of one conversation, in order.")
    last = turns[-1]
    ids = last.routes.expert_ids.astype(np.result_type(*(t.routes.expert_ids for t in turns)))
    for turn in reversed(turns[:-1]):
        rows = turn.routes.expert_ids[: _shared_prefix(turn.token_ids, last.token_ids)]
        if rows.shape[1:] != ids.shape[1:]:
            raise MoeExtError(
                f"{turn.name} has {turn.routes!r}, but {last.name} has {last.routes!r}. "
                "Stitch turns from one engine and model."
            )
        if len(last.token_ids) == len(rows) < len(turn.token_ids):
            raise MoeExtError(
                f"{turn.name} continues {last.name}, but comes before it. Pass the oldest first."
            )
        # Dense layers' zeros replace -1 too, so that the result equals a capture in one piece.
        taken = has_route(rows) | (ids[: len(rows), :, 0] < 0)
        np.copyto(ids[: len(rows)], rows, where=taken[..., None])
    routes = partial_routes(ids, (n for turn in turns for n in absent_layers(turn.routes)))
    if missing := routes.holes():
        warnings.warn(
            f"{last.name}: no turn has routes for {sum(map(len, missing))} of its tokens, first at "
            f"position {missing[0].start}. They will take the router's own top-k. Send "
            "next_start() as the offset.",
            MoeExtWarning,
            stacklevel=2,
        )
    return replace(last, routes=routes)
