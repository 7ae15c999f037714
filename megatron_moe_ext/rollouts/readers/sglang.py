"""SGLang's replies, from /generate and from its OpenAI endpoints."""

from typing import Any

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers.fields import (
    FLAG,
    Completion,
    choice_logprobs,
    first,
    get,
    has,
    listed,
)

_ROUTES = f"Start SGLang with {FLAG} and send return_routed_experts: true."
_MASK, _MASK_LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"
PER_TOKEN = ("output_token_logprobs", _MASK, _MASK_LOGPROBS)  # the lists in meta_info


def read(reply: object, part: object) -> Completion | None:
    if part is reply:
        return _with_mask(_native(reply), reply) if has(reply, "meta_info") else None
    ours = has(reply, "sglext") or has(part, "meta_info") or has(part, "matched_stop")
    return _with_mask(_choice(reply, part), part) if ours else None


def _choice(reply: object, choice: object) -> Completion:
    shared, meta = get(reply, "sglext"), get(choice, "meta_info")
    routes, remedy = get(meta, "routed_experts"), _ROUTES
    if len(listed(reply, "choices")) == 1:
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
    tokens, logprobs = _tokens(meta, tokens)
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


def _native(reply: object) -> Completion:
    meta = get(reply, "meta_info")
    tokens, logprobs = _tokens(meta, get(reply, "output_ids"))
    return Completion(
        f"SGLang native {'stream' if get(reply, 'streamed') else 'reply'}",
        get(reply, "prompt_token_ids"),
        tokens,
        logprobs,
        get(meta, "routed_experts"),
        _ROUTES,
        "Send return_logprob: true, or keep the reply's output_ids.",
        "SGLang 1.0 sends them for return_prompt_token_ids: true. ",
        dtype=get(meta, "routed_experts_dtype"),
        finish_reason=get(meta, "finish_reason"),
    )


def _with_mask(found: Completion, part: object) -> Completion:
    """The usual log-probs ignore top-p and top-k, so those over the kept sets take their place."""
    meta = get(part, "meta_info")
    if get(meta, f"{_MASK}_flat", f"{_MASK}_flat_b64") is not None:
        raise MoeExtError("its sampling mask is flat. Send return_flat_raw_sampling_mask: false.")
    if get(meta, _MASK) is None:
        return found
    found.sampling_mask, found.logprobs = listed(meta, _MASK), listed(meta, _MASK_LOGPROBS) or None
    if found.logprobs and found.tokens and isinstance(found.logprobs[0], list):  # mode "support"
        rows = zip(found.tokens, found.sampling_mask, found.logprobs, strict=True)
        try:
            found.logprobs = [values[ids.index(token)] for token, ids, values in rows]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise MoeExtError(f"{_MASK} lacks a sampled token. Pass the reply unchanged.") from None
    return found


def _tokens(meta: object, tokens: Any) -> tuple[Any, list[Any] | None]:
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
