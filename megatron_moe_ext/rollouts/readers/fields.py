"""What the engines' modules share: the fields of a reply, and the `Completion` made from them.

Replies are dicts, or objects with the same attributes, so no engine has to be installed.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_moe_ext.errors import MoeExtError

START_FIELDS = ("routed_experts_prompt_start", "routed_experts_start_len")
_SIZED, _ABORTED = (str, bytes, list, tuple), ("abort", "cancelled")
_ROUTE_FIELD = re.compile(r".*(routed_experts|routing_indices|topk_indices|expert_ids)")
FLAG = "--enable-return-routed-experts"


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
    sampling_mask: Any = None

    @property
    def aborted(self) -> bool:
        """Whether the request ended before its first token, so that it can have no routes."""
        parts = self.tokens, self.routes, self.prompt_routes
        if not all(part is None or (isinstance(part, _SIZED) and not part) for part in parts):
            return False
        if self.finish_reason is None:
            return self.tokens is not None
        return str(get(self, "finish_reason.type", "finish_reason")) in _ABORTED


def get(holder: object, *keys: str) -> Any:
    """The first of these fields or attributes that is not None. `a.b` is the field b of a."""
    for key in keys:
        value = holder
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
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


def _route_fields(holder: object, path: str = "") -> Iterator[str]:
    """Every field that seems to hold routes, for the error about a reply that gave none."""
    if isinstance(holder, list | tuple):
        for number, item in enumerate(holder):
            yield from _route_fields(item, f"{path}[{number}]")
    elif isinstance(holder, Mapping):
        for key, value in holder.items():
            if value is not None and _ROUTE_FIELD.fullmatch(str(key)):
                yield f"{path}.{key}".removeprefix(".")
            else:
                yield from _route_fields(value, f"{path}.{key}")


def remedy_for(reply: object, usual: str) -> str:
    if (field := next(_route_fields(reply), None)) is None:
        return usual
    return (
        f"The reply has a field {field:.100}. If that holds this sequence's routes, pass it as the "
        f"routed_experts of a record with prompt_token_ids and token_ids. If not: {usual}"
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
