"""A user's own records. NeMo-RL's server puts one into each choice's message."""

from megatron_moe_ext.rollouts.readers.fields import FLAG, Completion, get, has


def read(reply: object, part: object) -> Completion | None:
    if get(message := get(part, "message"), "routed_experts") is not None:
        return _record("NeMo-RL chat reply", message)
    if part is not reply or has(reply, "meta_info") or has(reply, "generated_tokens"):
        return None
    is_record = has(reply, "routed_experts") or has(reply, "prompt_token_ids")
    return _record("rollout records", reply) if is_record else None


def _record(format: str, record: object) -> Completion:
    return Completion(
        format,
        get(record, "prompt_token_ids"),
        get(record, "token_ids", "generation_token_ids"),
        get(record, "logprobs", "generation_log_probs"),
        get(record, "routed_experts"),
        f"Start the engine with {FLAG}, and save its value as routed_experts.",
        "Save the generated ones as token_ids.",
        prompt_routes=get(record, "prompt_routed_experts"),
        filled=get(record, "token_ids") is None,  # so it has NeMo-RL's field
        dtype=get(record, "routed_experts_dtype"),
    )
