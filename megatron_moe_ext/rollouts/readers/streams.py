"""Joins the chunks of a streamed reply into the reply that would have come without streaming."""

from collections.abc import Iterable, Iterator
from typing import Any

from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.rollouts.readers.fields import START_FIELDS, choice_logprobs, get, has, listed
from megatron_moe_ext.rollouts.readers.records import END_OF_STREAM
from megatron_moe_ext.rollouts.readers.sglang import PER_TOKEN

# What a later chunk replaces, at whichever level it stands. Tokens and log-probs add up instead.
_FIELDS = (
    "request_id", "reward", "index", "delta", "finish_reason", "matched_stop", "engine_data",
    "routed_experts", "routed_experts_dtype", "prompt_routed_experts", "prompt_token_ids",
    "generation_token_ids", "completion_token_ids", "input_ids", *START_FIELDS,
)  # fmt: skip


def whole_replies(records: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Pass whole replies on, and join each run of chunks. Both come after their names."""
    stream: _Stream | None = None
    for name, record in records:
        done = isinstance(record, str) and record == END_OF_STREAM
        with naming(name):
            if error := record if get(record, "object") == "error" else get(record, "error"):
                text = get(error, "message") or error
                raise MoeExtError(f"the engine answered with an error: {text} Fix the request.")
            continues = stream is not None and not done and stream.takes(record)
        if stream is not None and not continues:
            yield from stream.replies()
            stream = None
        with naming(name):
            if stream is None and _is_chunk(record):
                stream = _Stream(name)
            if stream is not None:
                stream.add(record)
        if stream is None and not done:
            yield name, record
    if stream is not None:
        yield from stream.replies()


def _parts(record: object) -> dict[str, object]:
    """The part of a record that says whether a sequence has ended, by the sequence's index."""
    if has(record, "choices"):
        choices = [choice for choice in listed(record, "choices") if not _is_appendix(choice)]
        return {str(get(choice, "index")): choice for choice in choices}
    meta = get(record, "meta_info")
    return {} if meta is None else {str(get(record, "index")): meta}


def _is_appendix(choice: object) -> bool:
    """SGLang streams hidden states after the last token and before the routes."""
    states = get(get(choice, "delta") or choice, "hidden_states")
    return states is not None and get(choice, "finish_reason") is None


def _is_chunk(record: object) -> bool:
    """Whether more of this reply is to come. A lone chunk that has it all reads as a reply."""
    for part in _parts(record).values():
        if get(part, "routed_experts", "moe_topk_indices", "message") is None:
            running = has(part, "finish_reason") and get(part, "finish_reason") is None
            # SGLang's routes follow the last token in a chunk of their own. Chunks have no usage.
            trailing = has(record, "usage") and get(record, "usage") is None
            if running or has(part, "delta") or (trailing and get(record, "sglext") is None):
                return True
    return False


def _update(target: dict[str, Any], source: object, *more: str) -> None:
    for key in (*_FIELDS, *more):
        if has(source, key) and (get(source, key) is not None or key not in target):
            target[key] = get(source, key)


class _Stream:
    def __init__(self, name: str) -> None:
        self._name = name
        self._reply: dict[str, Any] = {"streamed": True}
        self._choices: dict[str, dict[str, Any]] = {}
        self._native: dict[str, dict[str, Any]] = {}  # SGLang's /generate
        self._ids: dict[str, str] = {}
        self._ended: set[str] = set()

    def takes(self, record: object) -> bool:
        """Ids are compared index by index, as SGLang gives each choice of a request its own."""
        if not has(record, "choices" if self._choices else "meta_info"):
            return False
        parts, request = _parts(record), _id(record)
        if not parts:  # usage, or SGLang's routes, which must not go to another request
            return request in self._ids.values()
        if len(parts) > 1 and not _is_chunk(record):
            return False
        return all(i not in self._ended and self._ids.get(i, request) == request for i in parts)

    def add(self, chunk: object) -> None:
        for index, part in _parts(chunk).items():
            self._ids[index] = _id(chunk)
            if get(part, "finish_reason") is not None:
                self._ended.add(index)
            if has(chunk, "choices"):
                self._add_choice(self._choices.setdefault(index, {}), part)
            else:
                self._add_native(self._native.setdefault(index, {"meta_info": {}}), chunk)
        _update(self._reply, chunk)
        for name in ("sglext", "nvext"):
            if (extension := get(chunk, name)) is not None:
                _update(self._reply.setdefault(name, {}), extension, "output_ids")

    def _add_choice(self, choice: dict[str, Any], part: object) -> None:
        _update(choice, part)
        for key in ("token_ids", "sampling_mask"):
            if get(part, key) is not None:
                choice.setdefault(key, []).extend(listed(part, key))
        if logprobs := choice_logprobs(part):
            choice.setdefault("logprobs", []).extend(logprobs)

    def _add_native(self, reply: dict[str, Any], chunk: object) -> None:
        meta = get(chunk, "meta_info")
        _update(reply, chunk)
        _update(reply["meta_info"], meta)
        fields = [(reply["meta_info"], meta, key) for key in PER_TOKEN]
        for target, source, key in [(reply, chunk, "output_ids"), *fields]:
            # A chunk repeats all that came before, unless the server streams increments.
            if len(values := listed(source, key)) == get(meta, "completion_tokens"):
                target[key] = values
            elif values:
                target.setdefault(key, []).extend(values)

    def replies(self) -> Iterator[tuple[str, object]]:
        if self._ids.keys() - self._ended:
            raise MoeExtError(
                f"{self._name}: the stream that starts here has no last chunk. Save each stream "
                "whole, one after the other."
            )
        for index in sorted(self._native, key=lambda index: (len(index), index)):
            suffix = f" index {index}" if len(self._native) > 1 else ""
            yield self._name + suffix, self._native[index] | {"streamed": True}
        if self._choices:
            order = sorted(self._choices, key=lambda index: (len(index), index))
            yield self._name, self._reply | {"choices": [self._choices[i] for i in order]}


def _id(record: object) -> str:
    return str(get(record, "id", "request_id", "meta_info.id"))
