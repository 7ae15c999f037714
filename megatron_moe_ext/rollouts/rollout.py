"""One generated sequence with its routes, and the joining of the turns of a conversation.

Shapes: T tokens, G of them generated; L layers, K experts per token.
"""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.rollouts.payload import as_tokens
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, declared, has_route, make_routes
from megatron_moe_ext.rollouts.sample import Sample, shared_prefix


@dataclass(frozen=True, eq=False, repr=False)
class Rollout(Sample):
    """A `Sample` as an engine generated it, so it has a prompt and routes.

    A reader sets `name` to the file and record, and `logprobs`, `reward` and `sampling_mask` to
    None where the reply has none.
    """

    routes: Routes = None  # type: ignore[assignment]
    name: str = "rollout"

    def _check(self) -> None:
        super()._check()
        if not self.prompt_length or self.routes is None:
            raise MoeExtError("a rollout has routes, and at least one prompt token. Pass both.")

    def next_start(self, prompt_token_ids: ArrayLike) -> int:
        """The start offset to send with the next turn's prompt, so that no route is missing later.

        It is the number of leading rows that this rollout holds for that prompt.
        """
        prompt = as_tokens(prompt_token_ids, "prompt_token_ids")
        missing = self.routes.holes()
        held = missing[0].start if missing else len(self.token_ids) - 1
        # vLLM before 0.30 stops on an assertion when the offset is the whole prompt.
        return min(held, shared_prefix(self.token_ids, prompt[:-1]))


# A `Sample` in the rare case that it has no routes. With Any, callers need not narrow each one.
Read = Rollout | Any


def stitch(turns: Iterable[Read]) -> Read:
    """The last of `turns`, with each position's route taken from the earliest turn that has it.

    The earliest route is the one that sampled the next token. A turn counts only as far as its
    tokens equal the last turn's, since a route depends on every token before it. The prompt length,
    log-probs and sampling mask stay the last turn's. It warns of missing routes. An aborted turn
    adds nothing, and is returned as it is if it is the last.
    """
    turns = list(turns)
    if not turns:
        raise MoeExtError("stitch() got no turns. Pass the rollouts of one conversation, in order.")
    head, last = turns[0], turns[-1]
    if last.routes is None:
        return last
    turns = [turn for turn in turns if turn.routes is not None]
    ids = last.routes.expert_ids.astype(np.result_type(*(t.routes.expert_ids for t in turns)))
    for turn in reversed(turns[:-1]):
        rows = turn.routes.expert_ids[: shared_prefix(turn.token_ids, last.token_ids)]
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
    absent = (layer for turn in turns for layer in absent_layers(turn.routes))
    routes = make_routes(ids, absent, declared=_declared(turns, head))
    if missing := routes.holes():
        warnings.warn(
            f"{last.name}: no turn has routes for {sum(map(len, missing))} of its tokens, first at "
            f"position {missing[0].start}. A training step reports missing routes that are not "
            "declared, and stops if they are many. Send next_start() as the offset.",
            MoeExtWarning,
            stacklevel=2,
        )
    return replace(last, routes=routes)


def _declared(turns: list[Rollout], head: Sample) -> np.ndarray:
    """`[T]`. A later turn's start offset counts on the turns before it, so it excuses no gap."""
    tokens = turns[-1].token_ids
    mask = np.zeros(len(tokens), bool)
    for turn in turns:
        part = declared(turn.routes)[: shared_prefix(turn.token_ids, tokens)]
        mask[: len(part)] |= part if turn is head else part & ~np.logical_and.accumulate(part)
    return mask
