"""Where each engine's reply keeps its tokens, log-probs and routes.

Replies are dicts, or objects with the same attributes, so no engine has to be installed.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError

START_FIELDS = ("routed_experts_prompt_start", "routed_experts_start_len")
_SIZED, _ABORTED = (str, bytes, list, tuple), ("abort", "cancelled")
_ROUTE_FIELD = re.compile(r".*(routed_experts|routing_indices|topk_indices|expert_ids)")
_FLAG = "--enable-return-routed-experts"
_VLLM_ROUTES = f"Start vLLM with {_FLAG}."
_SGLANG_ROUTES = f"Start SGLang with {_FLAG} and send return_routed_experts: true."
_MEGATRON_ROUTES = "Set moe_enable_routing_replay, and neither stream nor offload the reply."


@dataclass
class Completion:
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
    flat: bool = True  # the routes may be SGLang's, which come without a shape
    dtype: Any = None  # of flat routes
    finish_reason: Any = None

    @property
    def aborted(self) -> bool:
        """Whether the request ended before its first token, so that it can have no routes."""
        parts = self.tokens, self.routes, self.prompt_routes
        if not all(part is None or (isinstance(part, _SIZED) and not part) for part in parts):
            return False
        if self.finish_reason is None:
            return self.tokens is not None
        return str(first(get(self.finish_reason, "type"), self.finish_reason)) in _ABORTED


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


def route_fields(holder: object, path: str = "") -> Iterator[str]:
    """Every field that seems to hold routes, for the error about a reply that gave none."""
    if isinstance(holder, list | tuple):
        for number, item in enumerate(holder):
            yield from route_fields(item, f"{path}[{number}]")
    elif isinstance(holder, Mapping):
        for key, value in holder.items():
            if value is not None and _ROUTE_FIELD.fullmatch(str(key)):
                yield f"{path}.{key}".removeprefix(".")
            else:
                yield from route_fields(value, f"{path}.{key}")


def remedy_for(reply: object, usual: str) -> str:
    if (field := next(route_fields(reply), None)) is None:
        return usual
    return (
        f"The reply has a field {field:.100}. If that holds this sequence's routes, pass it as the "
        f"routed_experts of a record with prompt_token_ids and token_ids. If not: {usual}"
    )


def raise_engine_error(reply: object) -> None:
    error = reply if get(reply, "object") == "error" else get(reply, "error")
    if error:
        message = first(get(error, "message"), error)
        raise MoeExtError(f"the engine answered with an error: {message!s:.400} Fix the request.")


def completions(reply: object) -> list[Completion]:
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
        usual = "Pass one, or a record with prompt_token_ids, token_ids and routed_experts."
        raise MoeExtError(
            f"{reply!r:.60} is no reply of a known engine. {remedy_for(reply, usual)}"
        )
    if not found:
        raise MoeExtError("the reply holds no sequence. Pass a finished reply.")
    if len(found) > 1 and get(reply, "reward") is not None:
        raise MoeExtError(f"it has one reward for {len(found)} sequences. Put one in each choice.")
    for completion in found:
        if completion.prompt_routes is not None and not np.array_equal(
            completion.prompt, found[0].prompt
        ):
            raise MoeExtError(
                "vLLM 0.21 sends prompt_routed_experts for only the first prompt of a batch. "
                "Send one prompt per request."
            )
        completion.start = first(completion.start, get(reply, *START_FIELDS))
        completion.reward = first(completion.reward, get(reply, "reward"))
    return found


def _record(record: object) -> Completion:
    return Completion(
        "rollout records",
        get(record, "prompt_token_ids"),
        get(record, "token_ids", "generation_token_ids"),
        get(record, "logprobs", "generation_log_probs"),
        get(record, "routed_experts"),
        f"Start the engine with {_FLAG}, and save its value as routed_experts.",
        "Save the generated ones as token_ids.",
        prompt_routes=get(record, "prompt_routed_experts"),
        filled=get(record, "token_ids") is None,  # so it has NeMo-RL's field
        dtype=get(record, "routed_experts_dtype"),
        finish_reason=get(record, "finish_reason"),
    )


def _vllm_offline(output: object) -> Iterator[Completion]:
    if get(output, "finished") is False:
        raise MoeExtError("the request is not finished. Pass only its final output.")
    for completion in listed(output, "outputs"):
        tokens, tables = get(completion, "token_ids"), get(completion, "logprobs")
        try:
            pairs = zip(tokens, tables, strict=True) if tokens is not None and tables else ()
            entries = [_entry(table, token) for token, table in pairs]
        except (ValueError, LookupError, TypeError):
            raise MoeExtError(
                "its logprobs lack a sampled token. Pass vLLM's output unchanged."
            ) from None
        yield Completion(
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
            finish_reason=get(completion, "finish_reason"),
            flat=False,
        )


def _entry(table: Any, token: Any) -> Any:
    """A table maps token ids, in JSON as strings, to log-probs. TensorRT-LLM may send just one."""
    if not isinstance(table, Mapping):
        return table
    return table[token] if token in table else table[str(token)]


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


def _choices(reply: object) -> Iterator[Completion]:
    choices = listed(reply, "choices")
    for choice in choices:
        if get(get(choice, "message"), "routed_experts") is not None:
            completion = replace(_record(get(choice, "message")), format="NeMo-RL chat reply")
        elif get(reply, "nvext") is not None and get(choice, "routed_experts") is None:
            completion = _dynamo_choice(reply, choice)
        elif _megatron_part(choice) is not None:
            completion = _megatron_choice(choice)
        elif has(reply, "sglext") or has(choice, "meta_info") or has(choice, "matched_stop"):
            completion = _sglang_choice(reply, choice, alone=len(choices) == 1)
        else:
            completion = _vllm_choice(reply, choice)
        completion.prompt = first(completion.prompt, get(reply, "prompt_token_ids"))
        completion.start, completion.reward = get(choice, *START_FIELDS), get(choice, "reward")
        completion.finish_reason = get(choice, "finish_reason")
        completion.logprobs = _without_echo(completion)
        yield completion


def _without_echo(completion: Completion) -> Any:
    """With `echo`, log-probs start with the prompt's, the first of which is null."""
    logprobs, prompt, tokens = completion.logprobs, completion.prompt, completion.tokens
    if all(isinstance(x, list) for x in (logprobs, prompt, tokens)) and logprobs[:1] == [None]:
        if len(logprobs) == len(prompt):  # max_tokens: 0 scores the prompt alone
            return None
        if len(logprobs) == len(prompt) + len(tokens):
            return logprobs[len(prompt) :]
    return logprobs


def _vllm_choice(reply: object, choice: object) -> Completion:
    endpoint = "chat" if has(choice, "message") or has(choice, "delta") else "completions"
    endpoint = "token" if has(reply, "request_id") else endpoint
    remedy = _VLLM_ROUTES
    if get(reply, "streamed") and endpoint != "token":
        remedy = (
            "vLLM's completions and chat streams never carry them: send stream: false, or "
            "stream from /inference/v1/generate."
        )
    return Completion(
        f"vLLM {endpoint} {'stream' if get(reply, 'streamed') else 'reply'}",
        get(choice, "prompt_token_ids"),
        get(choice, "token_ids"),
        choice_logprobs(choice),
        get(choice, "routed_experts"),
        remedy,
        "Send return_token_ids: true.",
        prompt_routes=get(reply, "prompt_routed_experts"),
        flat=False,
    )


def _dynamo_choice(reply: object, choice: object) -> Completion:
    if len(listed(reply, "choices")) > 1:
        raise MoeExtError("Dynamo's nvext describes only one of several choices. Send n: 1.")
    extension = get(reply, "nvext")
    data = get(extension, "engine_data")
    remedy = 'Send nvext: {"extra_fields": ["engine_data"]}.'
    return Completion(
        f"Dynamo {'stream' if get(reply, 'streamed') else 'reply'}",
        first(get(data, "prompt_token_ids"), get(extension, "prompt_token_ids")),
        first(get(data, "completion_token_ids"), get(extension, "completion_token_ids")),
        first(get(data, "completion_logprobs"), choice_logprobs(choice)),
        first(get(data, "routed_experts"), get(extension, "routed_experts")),
        f"Start Dynamo's worker with {_FLAG}. {remedy}",
        remedy,
    )


def _sglang_choice(reply: object, choice: object, alone: bool) -> Completion:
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
    return Completion(
        f"SGLang OpenAI {'stream' if get(reply, 'streamed') else 'reply'}",
        first(get(choice, "prompt_token_ids"), get(shared, "input_ids")),
        tokens,
        first(logprobs, choice_logprobs(choice)),
        routes,
        remedy,
        "Send return_token_ids: true, or for a chat stream return_input_ids_in_sglext and "
        "return_output_ids_in_sglext.",
        "SGLang's chat sends them for return_input_ids_in_sglext: true. ",
        dtype=first(get(meta, "routed_experts_dtype"), get(shared, "routed_experts_dtype")),
    )


def _sglang_native(reply: object) -> Completion:
    meta = get(reply, "meta_info")
    tokens, logprobs = _sglang_tokens(meta, get(reply, "output_ids"))
    return Completion(
        f"SGLang native {'stream' if get(reply, 'streamed') else 'reply'}",
        get(reply, "prompt_token_ids"),
        tokens,
        logprobs,
        get(meta, "routed_experts"),
        _SGLANG_ROUTES,
        "Send return_logprob: true, or keep the reply's output_ids.",
        "SGLang 1.0 sends them for return_prompt_token_ids: true. ",
        dtype=get(meta, "routed_experts_dtype"),
        finish_reason=get(meta, "finish_reason"),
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


def _megatron_choice(choice: object) -> Completion:
    part = _megatron_part(choice)
    return Completion(
        "Megatron server reply",
        get(part, "prompt_token_ids"),
        get(part, "generation_token_ids"),
        listed(part, "generation_log_probs") or None,
        get(choice, "moe_topk_indices"),  # the whole sequence; the prompt's field only repeats it
        f"{_MEGATRON_ROUTES} If it is NeMo-RL's, turn on policy.router_replay.enabled.",
        "Send return_tokenized_data: true.",
        flat=False,
    )


def _megatron_request(request: object) -> Completion:
    logprobs = get(request, "generated_log_probs")
    return Completion(
        "Megatron inference request",
        get(request, "prompt_tokens", "prompt_token_ids"),
        get(request, "generated_tokens"),
        None if isinstance(logprobs, list) and not logprobs else logprobs,
        get(request, "routing_indices"),
        _MEGATRON_ROUTES,
        "Pass the finished request.",
        "Megatron keeps them if the sampling parameters set return_prompt_tokens. ",
        flat=False,
    )
