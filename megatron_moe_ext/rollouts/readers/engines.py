"""The registry of engines, and what their replies have in common.

Each engine's module has `read(reply, part)`, which returns None for another engine's reply. `part`
is one of the reply's `choices` or `outputs`, or else the reply itself.
"""

from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers import dynamo, megatron, plain, sglang, vllm
from megatron_moe_ext.rollouts.readers.fields import (
    START_FIELDS,
    Completion,
    first,
    get,
    has,
    listed,
    remedy_for,
)

# The first that knows a reply reads it. The others extend vLLM's fields, so it comes last.
ENGINES = (plain.read, dynamo.read, megatron.read, sglang.read, vllm.read)


def completions(reply: object) -> list[Completion]:
    """The sequences of one whole reply."""
    key = next((key for key in ("choices", "outputs") if has(reply, key)), None)
    found = [_completion(reply, part) for part in (listed(reply, key) if key else [reply])]
    if not found:
        raise MoeExtError("the reply holds no sequence. Pass a finished reply.")
    if len(found) > 1 and get(reply, "reward") is not None:
        raise MoeExtError(f"it has one reward for {len(found)} sequences. Put one in each choice.")
    split = [item for item in found if item.prompt_routes is not None]
    if not all(np.array_equal(item.prompt, found[0].prompt) for item in split):
        raise MoeExtError(
            "vLLM 0.21 sends prompt_routed_experts for only the first prompt of a batch. "
            "Send one prompt per request."
        )
    return found


def _completion(reply: object, part: object) -> Completion:
    found = next(filter(None, (read(reply, part) for read in ENGINES)), None)
    if found is None:
        usual = "Pass one, or a record with prompt_token_ids, token_ids and routed_experts."
        raise MoeExtError(
            f"{reply!r:.60} is no reply of a known engine. {remedy_for(reply, usual)}"
        )
    found.prompt = first(found.prompt, get(reply, "prompt_token_ids"))
    found.start = first(get(part, *START_FIELDS), get(reply, *START_FIELDS))
    found.reward = first(get(part, "reward"), get(reply, "reward"))
    found.finish_reason = first(found.finish_reason, get(part, "finish_reason"))
    mask = get(part, "sampling_mask.token_ids", "sampling_mask")  # vLLM's own object, or lists
    found.sampling_mask = first(found.sampling_mask, mask)
    found.logprobs = _without_echo(found)
    return found


def _without_echo(completion: Completion) -> Any:
    """With `echo`, log-probs start with the prompt's, the first of which is null."""
    logprobs, prompt, tokens = completion.logprobs, completion.prompt, completion.tokens
    if all(isinstance(x, list) for x in (logprobs, prompt, tokens)) and logprobs[:1] == [None]:
        if len(logprobs) == len(prompt):  # max_tokens: 0 scores the prompt alone
            return None
        if len(logprobs) == len(prompt) + len(tokens):
            return logprobs[len(prompt) :]
    return logprobs
