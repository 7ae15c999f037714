"""Turning rollouts into this rank's micro-batches, padded or packed.

Shapes: b sequences, s tokens after the CP slice; a packed batch has b = 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams

from megatron_moe_ext import Rollout, Routes, Sample, token_index
from megatron_moe_ext.launcher.settings import Setup
from megatron_moe_ext.layout import Shard, cp_positions


@dataclass(eq=False)
class Tensors:
    """One micro-batch as the model and the loss take it."""

    inputs: dict[str, Any]  # for GPTModel.forward
    members: list[int]  # the rollouts in it; fillers come after them
    samples: list[Sample]
    # [b, s]: the place of each predicted token among all generated tokens, or -1.
    target: torch.Tensor
    labels: torch.Tensor  # [b, s]: each next token
    token_index: np.ndarray  # [b, s]

    @property
    def places(self) -> torch.Tensor:
        """The places among all generated tokens of those that this rank predicts."""
        return self.target[self.target >= 0]


class Dataset:
    """Per-token values, such as log-probs, are flat: all rollouts' generated tokens in order."""

    def __init__(
        self, rollouts: Sequence[Rollout], setup: Setup, routes: Sequence[Routes] | None = None
    ) -> None:
        """`routes` take the place of the rollouts' own."""
        self._layout, self._size = setup.parallel, setup.micro_batch_size
        # The loss is on log-probs, so nothing reads a rollout's last output.
        pairs = zip(rollouts, routes or [item.routes for item in rollouts], strict=True)
        self.rollouts = [replace(r, routes=own, last_loss=len(r.token_ids) - 1) for r, own in pairs]
        generated = [len(item.token_ids) - item.prompt_length for item in rollouts]
        self.owners = np.arange(len(rollouts)).repeat(generated)  # each token's rollout
        self._starts = np.cumsum([0, *generated])
        self._multiple = self._layout.tp * (2 * self._layout.cp if self._layout.cp > 1 else 1)

    def micro_batches(self) -> list[Tensors]:
        """This DP rank's share of the rollouts. Empty sequences even out the ranks."""
        layout, dp = self._layout, mpu.get_data_parallel_world_size()
        members = range(len(self.rollouts))
        groups = [list(members[i : i + self._size]) for i in range(0, len(members), self._size)]
        groups += [[]] * (-len(groups) % (dp * (layout.pp if layout.vpp > 1 else 1)))
        spans = [self._spans(group) for group in groups]
        if layout.pp > 1:  # pipeline stages exchange tensors of one shape
            widest = max(map(sum, spans))
            spans = [self._widen(sizes, widest) for sizes in spans]
        mine = slice(mpu.get_data_parallel_rank(), None, dp)
        return [self._build(*pair) for pair in zip(groups[mine], spans[mine], strict=True)]

    def _spans(self, group: list[int]) -> list[int]:
        lengths = [len(self.rollouts[i].token_ids) for i in group] or [1]
        sizes = [length + -length % self._multiple for length in lengths]
        return sizes if self._layout.packed else [max(sizes)] * self._size

    def _widen(self, sizes: list[int], total: int) -> list[int]:
        if self._layout.packed:
            return [*sizes[:-1], total - sum(sizes[:-1])]
        return [total // len(sizes)] * len(sizes)

    def _row(self, member: int | None, size: int) -> np.ndarray:
        """`[4, size / cp]`: the tokens, next tokens, positions and targets of one span."""
        row = np.zeros((4, size), dtype=np.int64)
        row[2], row[3] = np.arange(size), -1
        if member is not None:
            tokens, prompt = self.rollouts[member].token_ids, self.rollouts[member].prompt_length
            row[0, : len(tokens)], row[1, : len(tokens) - 1] = tokens, tokens[1:]
            row[3, prompt - 1 : len(tokens) - 1] = np.arange(*self._starts[member : member + 2])
        return row[:, cp_positions([size], Shard(self._layout.cp, mpu.get_context_parallel_rank()))]

    def _build(self, group: list[int], spans: list[int]) -> Tensors:
        device, fillers = torch.cuda.current_device(), len(spans) - len(group)
        rows = list(map(self._row, [*group, *[None] * fillers], spans))
        batch = np.hstack(rows)[:, None] if self._layout.packed else np.stack(rows, axis=1)
        tokens, labels, positions, target = torch.from_numpy(batch).to(device)
        inputs = dict(input_ids=tokens, position_ids=positions, attention_mask=None)
        if self._layout.packed:
            bounds = torch.tensor([0, *spans], device=device).cumsum(0, dtype=torch.int32)
            inputs["packed_seq_params"] = PackedSeqParams(
                qkv_format="thd",
                cu_seqlens_q=bounds,
                cu_seqlens_kv=bounds,
                cu_seqlens_q_padded=bounds,
                cu_seqlens_kv_padded=bounds,
                max_seqlen_q=max(spans),
                max_seqlen_kv=max(spans),
            )
        samples = [*(self.rollouts[i] for i in group), *[Sample(np.empty(0, int))] * fillers]
        packing, peers = inputs.get("packed_seq_params"), mpu.get_context_parallel_group()
        index = token_index(samples, batch[0], packing, cp_group=peers)
        return Tensors(inputs, group, samples, target, labels, index)
