"""The verdict on a policy's log-probs against those of the engine.

Shapes: N generated tokens in all rollouts, n some of those, t temperatures.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import megatron_moe_ext as ext

_FEWEST_TOKENS = 30  # Some temperature fits fewer by chance.


def judge(
    rollouts: Sequence[ext.Rollout],
    logprobs: np.ndarray,
    score: Callable[..., Any],
    own_logprobs: np.ndarray | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """`diagnose_logprobs` for `logprobs` `[N]`, with `Policy.score` to try other temperatures.

    Collective. Every rank judges the same log-probs, so all of them score again or none does.
    """
    engine = [np.asarray(item.logprobs) for item in rollouts]
    generated = [len(row) for row in engine]
    owners, cuts = np.arange(len(rollouts)).repeat(generated), np.cumsum(generated)[:-1]

    def rescore(tokens: np.ndarray, temperatures: list[float]) -> np.ndarray:
        members = np.unique(owners[tokens])
        mask = tokens[np.isin(owners, members)]
        scores = score([rollouts[i] for i in members], temperatures=temperatures, mask=mask)
        return np.asarray(scores.logprobs[mask])

    own = None if own_logprobs is None else np.split(own_logprobs, cuts)
    return ext.diagnose_logprobs(
        np.split(logprobs, cuts), engine, own_logprobs=own, rescore=rescore, **settings
    )


def is_proved(finding: Any, rollouts: Sequence[ext.Rollout]) -> bool:
    """Whether older or quantized weights in the engine cannot explain this finding."""
    if finding["cause"] == "temperature":
        wrong = [rollouts[i] for i in finding["rollouts"]]
        return sum(len(item.token_ids) - item.prompt_length for item in wrong) >= _FEWEST_TOKENS
    return finding["cause"] in ("logprob_shift", "not_logprobs")


def describe(finding: Any, rollouts: Sequence[ext.Rollout]) -> str:
    remedy = finding["remedy"]
    if finding["cause"] == "temperature":
        remedy = (
            f"If they were sampled at {finding['temperature']:g}, set temperature to that. If not, "
            "take the logprobs out of saved rollouts, or have the engine include the temperature: "
            "vLLM with --logprobs-mode processed_logprobs, and SGLang without "
            "SGLANG_RETURN_ORIGINAL_LOGPROB."
        )
    return (
        f"the engine's log-probs are not the trainer's in {len(finding['rollouts'])} of "
        f"{len(rollouts)} rollouts, first in {rollouts[finding['rollouts'][0]].name}. "
        f"Likely cause: {finding['cause']}. {finding['evidence']} {remedy}"
    )
