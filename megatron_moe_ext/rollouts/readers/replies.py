"""Where each engine's reply keeps its tokens, log-probs and routes.

Replies are dicts, or objects with the same attributes, so no engine has to be installed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError

START_FIELDS = ("routed_experts_prompt_start", "routed_experts_start_len")
_FLAG = "--enable-return-routed-experts"
_VLLM_ROUTES = f"Start vLLM with {_FLAG}. A request aborted before its first token has none."
_SGLANG_ROUTES = (
    f"Start SGLang with {_FLAG} and send return_routed_experts: true. An aborted request has none."
)
_MEGATRON_ROUTES = "Set moe_enable_routing_replay, and neither stream nor offload the reply."


@dataclass
class Sample:
    """One sequence of a reply, unchecked. Each remedy applies if its part is None."""

    format: str
    prompt: Any
    tokens: Any
    logprobs: Any
    routes: Any
    routes_remedy: str
    tokens_remedy: str
    prompt_remedy: str = ""
    prompt_routes: Any = None  # vLLM 0.21 only
    start: Any = None
    reward: Any = None
    filled: bool = False  # NeMo-RL gives the last token a made-up row


def get(holder: object, *keys: str) -> Any:
    """The first of these fields or attributes that is not None."""
    for key in keys:
        value = holder.get(key) if isinstance(holder, Mapping) else getattr(holder, key, None)
        if value is not None:
            return value
    return None


def has(holder: object, key: str) -> bool:
    return key in holder if isinstance(holder, Mapping) else hasattr(holder, key)


def first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def listed(holder: object, key: str) -> list[Any]:
    value = first(get(holder, key), [])
    if not isinstance(value, list | tuple):
        raise MoeExtError(f"{key} is {value!r:.40}, not a list. Pass the engine's reply unchanged.")
    return list(value)


def raise_engine_error(reply: object) -> None:
    error = reply if get(reply, "object") == "error" else get(reply, "error")
    if error:
        message = first(get(error, "message"), error)
        raise MoeExtError(f"the engine answered with an error: {message!s:.400} Fix the request.")


def samples(reply: object) -> list[Sample]:
    """The sequences of one whole reply."""
    if has(reply, "choices"):
        found = list(_choices(reply))
    elif has(reply, "outputs"):
        found = list(_vllm_offline(reply))
    elif has(reply, "meta_info"):
        found = [_sglang_native(reply)]
    elif has(reply, "generated_tokens"):
        found = [_megatron_request(reply)]
    elif has(reply, "routed_experts") or has(reply, "prompt_token_ids"):
        found = [_record(reply)]
    else:
        raise MoeExtError(
            f"{reply!r:.60} is no reply of vLLM, SGLang or Megatron. Pass one, or a record with "
            "prompt_token_ids, token_ids and routed_experts."
        )
    if not found:
        raise MoeExtError("the reply holds no sequence. Pass a finished reply.")
    if len(found) > 1 and get(reply, "reward") is not None:
        raise MoeExtError(f"it has one reward for {len(found)} sequences. Put one in each choice.")
    for sample in found:
        if sample.prompt_routes is not None and not np.array_equal(sample.prompt, found[0].prompt):
            raise MoeExtError(
                "vLLM 0.21 sends prompt_routed_experts for only the first prompt of a batch. "
                "Send one prompt per request."
            )
        sample.start = first(sample.start, get(reply, *START_FIELDS))
        sample.reward = first(sample.reward, get(reply, "reward"))
    return found


def _record(record: object) -> Sample:
    return Sample(
        "rollout records",
        get(record, "prompt_token_ids"),
        get(record, "token_ids", "generation_token_ids"),
        get(record, "logprobs", "generation_log_probs"),
        get(record, "routed_experts"),
        f"Start the engine with {_FLAG}, and save its value as routed_experts.",
        "Save the generated ones as token_ids.",
        prompt_routes=get(record, "prompt_routed_experts"),
        filled=get(record, "token_ids") is None,  # so it has NeMo-RL's field
    )


def _vllm_offline(output: object) -> Iterator[Sample]:
    if get(output, "finished") is False:
        raise MoeExtError("the request is not finished. Pass only its final output.")
    for completion in listed(output, "outputs"):
        tokens, tables = get(completion, "token_ids"), get(completion, "logprobs")
        try:
            # Each table maps token ids to log-probs. Saved as JSON, its keys are strings.
            pairs = zip(tokens, tables, strict=True) if tokens is not None and tables else ()
            entries = [table[t] if t in table else table[str(t)] for t, table in pairs]
        except (ValueError, LookupError, TypeError):
            raise MoeExtError(
                "its logprobs lack a sampled token. Pass vLLM's output unchanged."
            ) from None
        yield Sample(
            "vLLM offline output",
            get(output, "prompt_token_ids"),
            tokens,
            [first(get(entry, "logprob"), entry) for entry in entries] or None,
            get(completion, "routed_experts"),
            "Create the engine with enable_return_routed_experts=True. Before vLLM 0.22, a "
            "request that ends on a stop string or is aborted has none.",
            "Pass vLLM's RequestOutput whole.",
            prompt_routes=get(output, "prompt_routed_experts"),
            reward=get(completion, "reward"),
        )


def choice_logprobs(choice: object) -> list[Any] | None:
    """From the chat form or the completions form of the OpenAI API."""
    block = get(choice, "logprobs")
    if block is None:
        return None
    if get(block, "token_logprobs") is not None:
        return listed(block, "token_logprobs")
    if has(block, "content"):
        return [get(entry, "logprob") for entry in listed(block, "content")] or None
    return listed(choice, "logprobs")


def _choices(reply: object) -> Iterator[Sample]:
    choices = listed(reply, "choices")
    for choice in choices:
        if get(get(choice, "message"), "routed_experts") is not None:
            sample = replace(_record(get(choice, "message")), format="NeMo-RL chat reply")
        elif _megatron_part(choice) is not None:
            sample = _megatron_choice(choice)
        elif has(reply, "sglext") or has(choice, "meta_info") or has(choice, "matched_stop"):
            sample = _sglang_choice(reply, choice, alone=len(choices) == 1)
        else:
            sample = _vllm_choice(reply, choice)
        sample.prompt = first(sample.prompt, get(reply, "prompt_token_ids"))
        sample.start, sample.reward = get(choice, *START_FIELDS), get(choice, "reward")
        sample.logprobs = _without_echo(sample)
        yield sample


def _without_echo(sample: Sample) -> Any:
    """With `echo`, log-probs start with the prompt's, the first of which is null."""
    logprobs, prompt, tokens = sample.logprobs, sample.prompt, sample.tokens
    if all(isinstance(x, list) for x in (logprobs, prompt, tokens)) and logprobs[:1] == [None]:
        if len(logprobs) == len(prompt):  # max_tokens: 0 scores the prompt alone
            return None
        if len(logprobs) == len(prompt) + len(tokens):
            return logprobs[len(prompt) :]
    return logprobs


def _vllm_choice(reply: object, choice: object) -> Sample:
    endpoint = "chat" if has(choice, "message") or has(choice, "delta") else "completions"
    endpoint = "token" if has(reply, "request_id") else endpoint
    remedy = _VLLM_ROUTES
    if get(reply, "streamed") and endpoint != "token":
        remedy = (
            "vLLM's completions and chat streams never carry them: send stream: false, or "
            "stream from /inference/v1/generate."
        )
    return Sample(
        f"vLLM {endpoint} {'stream' if get(reply, 'streamed') else 'reply'}",
        get(choice, "prompt_token_ids"),
        get(choice, "token_ids"),
        choice_logprobs(choice),
        get(choice, "routed_experts"),
        remedy,
        "Send return_token_ids: true.",
        prompt_routes=get(reply, "prompt_routed_experts"),
    )


def _sglang_choice(reply: object, choice: object, alone: bool) -> Sample:
    shared, meta = get(reply, "sglext"), get(choice, "meta_info")
    routes, remedy = get(meta, "routed_experts"), _SGLANG_ROUTES
    if alone:
        routes = first(routes, get(shared, "routed_experts"))
    elif get(shared, "routed_experts") is not None:
        remedy = (
            "SGLang's sglext holds them for only one of several choices: send n: 1 and one "
            "prompt, or use chat with return_meta_info: true and stream: false."
        )
    by_index = dict(enumerate(listed(shared, "output_ids")))
    index = get(choice, "index")
    tokens = first(
        get(choice, "token_ids", "response_token_ids"),
        by_index.get(index) if isinstance(index, int) else None,
    )
    tokens, logprobs = _sglang_tokens(meta, tokens)
    return Sample(
        f"SGLang OpenAI {'stream' if get(reply, 'streamed') else 'reply'}",
        first(get(choice, "prompt_token_ids"), get(shared, "input_ids")),
        tokens,
        first(logprobs, choice_logprobs(choice)),
        routes,
        remedy,
        "Send return_token_ids: true, or for a chat stream return_input_ids_in_sglext and "
        "return_output_ids_in_sglext.",
        "SGLang's chat sends them for return_input_ids_in_sglext: true. ",
    )


def _sglang_native(reply: object) -> Sample:
    meta = get(reply, "meta_info")
    tokens, logprobs = _sglang_tokens(meta, get(reply, "output_ids"))
    return Sample(
        f"SGLang native {'stream' if get(reply, 'streamed') else 'reply'}",
        get(reply, "prompt_token_ids"),
        tokens,
        logprobs,
        get(meta, "routed_experts"),
        _SGLANG_ROUTES,
        "Send return_logprob: true, or keep the reply's output_ids.",
        "SGLang 1.0 sends them for return_prompt_token_ids: true. ",
    )


def _sglang_tokens(meta: object, tokens: Any) -> tuple[Any, list[Any] | None]:
    """The generated tokens and their log-probs, which come as (log-prob, token id, text)."""
    entries = listed(meta, "output_token_logprobs")
    if not entries:
        return tokens, None
    if all(isinstance(entry, list | tuple) and len(entry) > 1 for entry in entries):
        scored = [entry[1] for entry in entries]
        if not isinstance(tokens, list) or tokens == scored:
            return first(tokens, scored), [entry[0] for entry in entries]
    raise MoeExtError(
        "output_token_logprobs is not about the tokens in output_ids. Pass the reply unchanged."
    )


def _megatron_part(choice: object) -> Any:
    """The part of a choice in which Megatron's server puts the tokens, if it is Megatron's."""
    for part in (get(choice, "message"), choice):
        if has(part, "generation_token_ids") or has(part, "moe_topk_indices"):
            return part
    return None


def _megatron_choice(choice: object) -> Sample:
    part = _megatron_part(choice)
    return Sample(
        "Megatron server reply",
        get(part, "prompt_token_ids"),
        get(part, "generation_token_ids"),
        listed(part, "generation_log_probs") or None,
        get(choice, "moe_topk_indices"),  # the whole sequence; the prompt's field only repeats it
        f"{_MEGATRON_ROUTES} If it is NeMo-RL's, turn on policy.router_replay.enabled.",
        "Send return_tokenized_data: true.",
    )


def _megatron_request(request: object) -> Sample:
    logprobs = get(request, "generated_log_probs")
    return Sample(
        "Megatron inference request",
        get(request, "prompt_tokens", "prompt_token_ids"),
        get(request, "generated_tokens"),
        None if isinstance(logprobs, list) and not logprobs else logprobs,
        get(request, "routing_indices"),
        _MEGATRON_ROUTES,
        "Pass the finished request.",
        "Megatron keeps them if the sampling parameters set return_prompt_tokens. ",
    )
