"""Dynamo's replies, which keep the engine's data in `nvext`."""

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.readers.fields import (
    FLAG,
    Completion,
    choice_logprobs,
    first,
    get,
    listed,
)


def read(reply: object, choice: object) -> Completion | None:
    extension = get(reply, "nvext")
    if extension is None or get(choice, "routed_experts") is not None:
        return None
    if len(listed(reply, "choices")) > 1:
        raise MoeExtError("Dynamo's nvext describes only one of several choices. Send n: 1.")
    data = get(extension, "engine_data")
    remedy = 'Send nvext: {"extra_fields": ["engine_data"]}.'
    return Completion(
        f"Dynamo {'stream' if get(reply, 'streamed') else 'reply'}",
        first(get(data, "prompt_token_ids"), get(extension, "prompt_token_ids")),
        first(get(data, "completion_token_ids"), get(extension, "completion_token_ids")),
        first(get(data, "completion_logprobs"), choice_logprobs(choice)),
        first(get(data, "routed_experts"), get(extension, "routed_experts")),
        f"Start Dynamo's worker with {FLAG}. {remedy}",
        remedy,
    )
