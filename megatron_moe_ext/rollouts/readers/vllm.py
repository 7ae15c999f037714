"""vLLM's replies. Those of prime-rl and TensorRT-LLM have the same fields."""

from collections.abc import Mapping
from typing import Any

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers.fields import FLAG, Completion, choice_logprobs, get, has


def read(reply: object, part: object) -> Completion | None:
    if has(reply, "choices"):
        return _choice(reply, part)
    return _offline(reply, part) if has(reply, "outputs") else None


def _choice(reply: object, choice: object) -> Completion:
    endpoint = "chat" if has(choice, "message") or has(choice, "delta") else "completions"
    endpoint = "token" if has(reply, "request_id") else endpoint
    remedy = f"Start vLLM with {FLAG}."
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


def _offline(request: object, output: object) -> Completion:
    if get(request, "finished") is False:
        raise MoeExtError("the request is not finished. Pass only its final output.")
    tokens, tables = get(output, "token_ids"), get(output, "logprobs")
    try:
        pairs = zip(tokens, tables, strict=True) if tokens is not None and tables else ()
        logprobs = [_logprob(table, token) for token, table in pairs]
    except (ValueError, LookupError, TypeError):
        raise MoeExtError("its logprobs lack a sampled token. Pass the output unchanged.") from None
    return Completion(
        "vLLM offline output",
        get(request, "prompt_token_ids"),
        tokens,
        logprobs or None,
        get(output, "routed_experts"),
        "Create the engine with enable_return_routed_experts=True. Before vLLM 0.22, a request "
        "that ends on a stop string or is aborted has none.",
        "Pass vLLM's RequestOutput whole.",
        prompt_routes=get(request, "prompt_routed_experts"),
        flat=False,
    )


def _logprob(table: Any, token: Any) -> Any:
    """A table maps token ids, in JSON as strings, to log-probs. TensorRT-LLM may send just one."""
    if isinstance(table, Mapping):
        table = table[token] if token in table else table[str(token)]
    return table if get(table, "logprob") is None else get(table, "logprob")
