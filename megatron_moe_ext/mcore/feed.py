"""The micro-batches that a step was given, dealt to its forwards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from numpy.typing import ArrayLike

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.block import Block, checked
from megatron_moe_ext.mcore.experts import recordings
from megatron_moe_ext.rollouts.routes import Routes
from megatron_moe_ext.rollouts.sample import Sample


class Feed:
    """Each chunk meets the micro-batches in order, and begins again after the last.

    Scoring and training keep their own places. A wrong guess here cannot go unseen, because every
    forward's tokens are proved.
    """

    def __init__(
        self,
        micro_batches: Sequence[Sequence[object]],
        token_index: Sequence[ArrayLike | None] | None,
        replay: bool,
        record: bool,
    ) -> None:
        indices = [None] * len(micro_batches) if token_index is None else token_index
        if len(indices) != len(micro_batches):
            raise MoeExtError("Pass step() a list with one token_index for each micro-batch.")
        pairs = zip(micro_batches, indices, strict=True)
        self._blocks = [Block(checked(part, Sample), index, replay) for part, index in pairs]
        self._record, self._taken = record, Counter[tuple[int, bool]]()
        self._calls: dict[int, tuple[object, int]] = {}
        self._recorded: list[dict[int, list[Routes]]] = [{} for _ in micro_batches]

    def block(self, chunk: int, call: object) -> Block:
        """All of a chunk's forwards in one `call` of `forward_step` get the same micro-batch."""
        if call is None or self._calls.get(chunk, (None,))[0] is not call:
            key = chunk, call is None and torch.is_grad_enabled()
            self._calls[chunk] = call, self._taken[key] % len(self._blocks)
            self._taken[key] += 1
        number = self._calls[chunk][1]
        block = replace(self._blocks[number], closed=True)
        if self._record:
            block.recorded = self._recorded[number][chunk] = []
        return block

    def recorded(self) -> list[list[Routes]]:
        """For each micro-batch, what this rank's chunks recorded. Call it when the step ends."""
        if not self._record:
            return []
        if not all(self._recorded):
            raise MoeExtError("The step ran fewer forwards than it has micro-batches to record.")
        return [recordings.join(list(by_chunk.values())) for by_chunk in self._recorded]
