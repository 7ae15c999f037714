"""The replies of Megatron's inference server, and its finished requests."""

from megatron_moe_ext.rollouts.readers.fields import Completion, get, has, listed

_ROUTES = "Set moe_enable_routing_replay, and neither stream nor offload the reply."


def read(reply: object, part: object) -> Completion | None:
    if part is reply:
        return _request(reply) if has(reply, "generated_tokens") else None
    for fields in (get(part, "message"), part):
        if has(fields, "generation_token_ids") or has(fields, "moe_topk_indices"):
            return _choice(part, fields)
    return None


def _choice(choice: object, fields: object) -> Completion:
    return Completion(
        "Megatron server reply",
        get(fields, "prompt_token_ids"),
        get(fields, "generation_token_ids"),
        listed(fields, "generation_log_probs") or None,
        get(choice, "moe_topk_indices"),  # the whole sequence; the prompt's field only repeats it
        f"{_ROUTES} If it is NeMo-RL's, turn on policy.router_replay.enabled.",
        "Send return_tokenized_data: true.",
        flat=False,
    )


def _request(request: object) -> Completion:
    logprobs = get(request, "generated_log_probs")
    return Completion(
        "Megatron inference request",
        get(request, "prompt_tokens", "prompt_token_ids"),
        get(request, "generated_tokens"),
        None if isinstance(logprobs, list) and not logprobs else logprobs,
        get(request, "routing_indices"),
        _ROUTES,
        "Pass the finished request.",
        "Megatron keeps them if the sampling parameters set return_prompt_tokens. ",
        flat=False,
    )
