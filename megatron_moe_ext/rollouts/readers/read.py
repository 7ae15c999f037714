"""Rollouts from whatever an engine returned, in a file or in memory.

Shapes: P prompt tokens, G generated tokens, T = P + G; L layer rows, K experts per token.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import is_sequence
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike
from megatron_moe_ext.models.shape import STATE_SHAPE, Model, as_shape, is_moe_first
from megatron_moe_ext.rollouts import payload
from megatron_moe_ext.rollouts.columns import layer_columns
from megatron_moe_ext.rollouts.payload import as_tokens, decode, untag
from megatron_moe_ext.rollouts.physical import to_logical
from megatron_moe_ext.rollouts.readers.engines import completions
from megatron_moe_ext.rollouts.readers.fields import Completion, first, remedy_for
from megatron_moe_ext.rollouts.readers.records import find_files, read_records
from megatron_moe_ext.rollouts.readers.streams import whole_replies
from megatron_moe_ext.rollouts.rollout import Read, Rollout
from megatron_moe_ext.rollouts.routes import Routes, written_layers
from megatron_moe_ext.rollouts.sample import Sample
from megatron_moe_ext.rollouts.store import is_store, read_store

if TYPE_CHECKING:
    from megatron_moe_ext.placement.placement import Placement

MOE_FIRST = (
    "the MoE layers come first and the empty rows last, as vLLM 0.21 writes them, so every layer "
    "would replay another's routes. Drop the empty layer rows, or pass vLLM's two fields unjoined."
)


def read_rollouts(
    path: PathLike,
    *,
    model: Model | None = None,
    prompt_token_ids: ArrayLike | None = None,
    start: int | None = None,
    placement: "Placement | None" = None,
) -> Iterator[Read]:
    """Yield the `Rollout`s of a file of engine replies, rollout records or saved rollouts.

    The engine is recognised from the content. Nothing is padded or cut to fit. A request that was
    aborted before its first token keeps its place, as a `Sample` without routes.

    Args:
        path: A file, a folder or a glob pattern.
        model: A checkpoint folder, a `config.json`, its content or a `ModelShape`. The routes are
            checked against it. SGLang's need it, as they carry no shape.
        prompt_token_ids: For replies without the prompt: one reply's prompt, or a list with a
            prompt for each rollout.
        start: The request's start offset, which replies do not echo. Any other value would shift
            every row. -1 means the prompt's last token.
        placement: The engine's during generation, if it returned physical slots. Pass `model` too
            if only one of the routes and the placement has rows for dense layers.
    """
    reader = Reader(model, prompt_token_ids, start)
    return reader.finish(reader.read(path), placement)


def parse_rollouts(
    reply: Any,
    *,
    model: Model | None = None,
    prompt_token_ids: ArrayLike | None = None,
    start: int | None = None,
    placement: "Placement | None" = None,
) -> list[Read]:
    """The `Rollout`s of a reply in memory, of a list of replies, or of a stream's chunks.

    A reply is a decoded JSON body or the engine's own object. The keywords are `read_rollouts`'.
    """
    many = isinstance(reply, list | tuple | Iterator)
    records = ((f"reply {n}", r) for n, r in enumerate(reply)) if many else [("reply", reply)]
    reader = Reader(model, prompt_token_ids, start)
    return list(reader.finish(reader.parse(records), placement))


class Reader:
    """Makes rollouts from replies and from what the caller knows about their requests."""

    def __init__(self, model: Model | None, prompts: Any, start: int | None) -> None:
        self.shape = None if model is None else as_shape(model)
        self.formats: set[str] = set()
        self._start = start
        several = is_sequence(prompts) and len(prompts) > 0 and is_sequence(prompts[0])
        self._prompt = None if several else prompts
        self._prompts: Any = prompts if several else None

    def read(self, path: PathLike) -> Iterator[Sample]:
        files = find_files(path)
        if len(files) > 1 and (self._prompt is not None or self._prompts is not None):
            raise MoeExtError(
                f"{path}: names {len(files)} files. Read them one by one, each with its prompts."
            )
        for file in files:
            rollouts = self._read_file(file)
            if (head := next(rollouts, None)) is None:
                raise MoeExtError(
                    f"{file}: holds no rollouts. Pass a file of the engine's replies."
                )
            yield head
            yield from rollouts

    def _read_file(self, path: PathLike) -> Iterator[Sample]:
        if is_store(path):
            if any(given is not None for given in (self._start, self._prompt, self._prompts)):
                raise MoeExtError(f"{path}: saved rollouts are whole. Pass no prompt or start.")
            self.formats.add("saved rollouts")
            yield from read_store(path)
        else:
            yield from self.parse(read_records(path))

    def parse(self, records: Iterable[tuple[str, object]]) -> Iterator[Sample]:
        count = 0
        for name, reply in whole_replies(records):
            with naming(name):
                found = completions(reply)
                if count and self._prompt is not None and found[0].prompt is None:
                    raise MoeExtError(
                        "one prompt was passed for several replies. Pass a list of prompts, one "
                        "for each rollout."
                    )
            for number, item in enumerate(found):
                choice = name + f" choice {number}" * (len(found) > 1)
                yield self._sample(reply, item, count, choice)
                count += 1
        if self._prompts is not None and count < len(self._prompts):
            raise MoeExtError(
                f"{len(self._prompts)} prompts were passed for {count} rollouts. Pass one for each."
            )

    def finish(self, rollouts: Iterable[Sample], placement: "Placement | None") -> Iterator[Sample]:
        """Map physical slots to experts, then check the routes against the model."""
        for sample in rollouts:
            if sample.routes is not None and placement is not None:
                with naming(sample.name):
                    routes = to_logical(sample.routes, placement, model=self.shape)
                sample = replace(sample, routes=routes)
            if sample.routes is not None and self.shape is not None:
                layer_columns(self.shape, sample.routes, sample.name)
                if is_moe_first(self.shape, written_layers(sample.routes.expert_ids)):
                    raise MoeExtError(f"{sample.name}: {MOE_FIRST}")
            yield sample

    def _sample(self, reply: object, item: Completion, number: int, name: str) -> Sample:
        split = item.prompt_routes is not None
        self.formats.add(item.format + " with split fields" * split)
        with naming(name):
            if item.aborted:
                prompt = self._prompt_of(item, number)
                return Sample(prompt, len(prompt), np.empty(0), None, item.reward, name)
            if item.routes is None and not split:
                remedy = remedy_for(reply, item.routes_remedy)
                raise MoeExtError(f"it has no routes. {remedy}")
            if item.tokens is None:
                raise MoeExtError(f"it has no token ids. {item.tokens_remedy}")
            prompt = self._prompt_of(item, number)
            generated = as_tokens(untag(item.tokens), "token_ids")
            tokens = np.concatenate([prompt, generated])
            start = self._start_of(item, len(prompt))
            if split:
                routes = self._split_routes(item, len(prompt), len(generated), start)
            else:
                ids = self._ids(item)
                if item.filled or payload.is_nemo(item.routes):
                    ids = payload.without_filler(ids, len(tokens))
                # A start offset of P would seem to fix this row count, and misplace every row.
                doubled = np.array_equal(generated[: len(prompt)], prompt) and len(prompt) > 1
                if doubled and len(ids) == len(generated) - 1 and not start:
                    raise MoeExtError("token_ids repeats the prompt. Keep the generated ids only.")
                routes = Routes.from_vllm(ids, num_tokens=len(tokens), start=start)
            logprobs = untag(item.logprobs)
        mask = item.sampling_mask
        return Rollout(tokens, len(prompt), logprobs, routes, item.reward, name, sampling_mask=mask)

    def _prompt_of(self, item: Completion, number: int) -> np.ndarray:
        given = self._prompt
        if self._prompts is not None:
            if number >= len(self._prompts):
                raise MoeExtError(f"only {number} prompts were passed. Pass one for each rollout.")
            given = self._prompts[number]
        given = None if given is None else as_tokens(given, "the prompt that was passed")
        if item.prompt is None:
            if given is None and item.aborted:  # SGLang then leaves the prompt out
                return np.empty(0, np.int64)
            if given is None:
                raise MoeExtError(
                    f"it lacks the prompt's tokens. {item.prompt_remedy}Add the request's to the "
                    "reply as prompt_token_ids, or pass them: prompt_token_ids= in Python, "
                    "--request to moe-ext check."
                )
            return given
        prompt = as_tokens(untag(item.prompt), "prompt_token_ids")
        if given is not None and not np.array_equal(given, prompt):
            raise MoeExtError("its prompt differs from the one passed. Pass this request's.")
        return prompt

    def _start_of(self, item: Completion, prompt_length: int) -> int:
        given = (prompt_length - 1 if n == -1 else n for n in (item.start, self._start))
        if (start := payload.start_offset(item.routes, *given)) > prompt_length:
            raise MoeExtError(
                f"the start offset is {start}. Pass the request's routed_experts_prompt_start, "
                f"from 0 to the prompt's length, {prompt_length}."
            )
        return start

    def _ids(self, item: Completion) -> np.ndarray:
        raw = payload.is_raw(item.routes)
        if not (item.flat and (raw or getattr(item.routes, "ndim", None) == 1)):
            return decode(item.routes)
        if self.shape is None:
            if raw:
                payload.from_text(item.routes)  # no model would help with other text
            raise MoeExtError(
                "routed_experts is not vLLM's base64 of a .npy file. If it is SGLang's, which has "
                "no shape, pass the model: model= in Python, --model on the command line. Or "
                f"{STATE_SHAPE}"
            )
        return payload.decode_raw(item.routes, self.shape.num_layers, self.shape.topk, item.dtype)

    def _split_routes(self, item: Completion, prompt: int, generated: int, start: int) -> Routes:
        """Join vLLM 0.21's two fields, and keep only the MoE layers, which it puts first."""
        head = decode(item.prompt_routes)
        tail = decode(first(item.routes, head[:0]))
        # With MTP, the last token may have a row too.
        fits = len(head) == prompt and len(tail) in (generated - 1, generated) and not start
        if not fits or head.shape[1:] != tail.shape[1:]:
            raise MoeExtError(
                f"prompt_routed_experts has shape {head.shape} and routed_experts {tail.shape}, "
                f"for {prompt} prompt and {generated} generated tokens. vLLM 0.21 takes no start "
                "offset, and loses the routes of a request that a stop string or abort ends."
            )
        ids = np.concatenate([head, tail])
        written = np.flatnonzero(written_layers(ids))
        layers = written[-1] + 1 if len(written) else ids.shape[1]
        if self.shape is not None and len(written):
            layers = max(layers, len(self.shape.moe_layers))
        return Routes(ids[:, :layers], num_tokens=prompt + generated)
