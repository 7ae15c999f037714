"""The one description of a sequence in a batch."""

from dataclasses import dataclass

import numpy as np

from megatron_moe_ext.checks import finite_number, number_array, whole_number
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.rollouts.payload import as_tokens
from megatron_moe_ext.rollouts.routes import Routes, for_tokens
from megatron_moe_ext.rollouts.sampling_mask import SamplingMask, for_generated


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    """A sequence of T tokens, with all that is known about it.

    It is frozen, and takes lists, arrays and tensors.

    Attributes:
        token_ids: `[T]` int64, the prompt and then the generated tokens, without padding.
        prompt_length: The number of prompt tokens. With 0, all tokens count as generated.
        logprobs: The engine's float64 log-prob of each generated token, or None.
        routes: They may be given as expert ids `[T or T - 1, layers, topk]`. None declares that the
            sample failed and has none. Routes that know other tokens are refused.
        reward: Its reward, or None.
        name: What errors and findings call it. By default they give its place in the step.
        last_loss: The position of the last token whose log-prob is used, such as T - 1. It promises
            that nothing reads the model's output from there on, so those tokens need no route,
            which makes replay faster.
        sampling_mask: The tokens that the engine drew each generated token from, or None. It may
            be given as a list of ids for each, with None for the whole vocabulary.
    """

    token_ids: np.ndarray
    prompt_length: int = 0
    logprobs: np.ndarray | None = None
    routes: Routes | None = None
    reward: float | None = None
    name: str = ""
    last_loss: int | None = None
    sampling_mask: SamplingMask | None = None

    def __post_init__(self) -> None:
        with naming(self.name or "A sample"):
            self._check()

    def _check(self) -> None:
        tokens = as_tokens(self.token_ids, "token_ids")
        prompt_length = whole_number("prompt_length", self.prompt_length, 0)
        if prompt_length > len(tokens):
            raise MoeExtError(
                f"the prompt has {prompt_length} of {len(tokens)} tokens. Pass the whole sequence."
            )
        generated, last = len(tokens) - prompt_length, self.last_loss
        if (mask := self.sampling_mask) is not None:
            mask = for_generated(mask, tokens[prompt_length:])
        # The class is frozen, so plain assignment would raise.
        vars(self).update(
            token_ids=tokens,
            prompt_length=prompt_length,
            routes=None if self.routes is None else for_tokens(self.routes, tokens),
            logprobs=None if self.logprobs is None else _logprobs(self.logprobs, generated),
            reward=None if self.reward is None else finite_number("reward", self.reward),
            name=str(self.name),
            last_loss=None if last is None else whole_number("last_loss", last, 0),
            sampling_mask=mask,
        )

    def __repr__(self) -> str:
        facts = f"{self.name!r}, prompt_length={self.prompt_length}, {self.routes!r}"
        return f"{type(self).__name__}({facts})"


def partly_known(
    length: int, routes: Routes | None = None, prompt_length: int = 0, name: str = ""
) -> Sample:
    """For a caller who gave no token ids. They are those that the routes know, and otherwise -1."""
    known = routes.token_ids if routes else None
    tokens = np.broadcast_to(-1, length) if known is None else known
    sample = Sample.__new__(Sample)
    vars(sample).update(token_ids=tokens, prompt_length=prompt_length, routes=routes, name=name)
    return sample


def shared_prefix(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def _logprobs(given: object, generated: int) -> np.ndarray:
    logprobs = number_array("logprobs", given, "generated tokens", no_rows=True)
    if len(logprobs) != generated:
        raise MoeExtError(
            f"it has {len(logprobs)} logprobs for {generated} generated tokens. Pass one per "
            "generated token."
        )
    if not np.isfinite(logprobs).all():
        raise MoeExtError(
            f"logprob {np.isfinite(logprobs).argmin()} is not finite. The engine cannot have "
            "sampled that token: drop the rollout."
        )
    return logprobs.astype(np.float64)
