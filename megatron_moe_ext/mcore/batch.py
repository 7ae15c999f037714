"""Reading the layout of a batch from the arguments that reach a decoder.

Shapes: b batch, s tokens after the CP and SP slices, R = s * b router rows.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megatron_moe_ext import layout
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.convention import Convention
from megatron_moe_ext.rollouts.sample import Sample


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory: a copy from pageable memory can block the stream."""
    tensor = torch.from_numpy(array)
    if device.type != "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class Inputs(NamedTuple):
    """What the model was called with."""

    input_ids: Tensor | None = None
    position_ids: Tensor | None = None
    packed: PackedSeqParams | None = None
    padding_mask: Tensor | None = None


class Batch:
    """One call of a decoder.

    Attributes:
        shape: `(s, b)` of the hidden states that its routers see.
        groups: Those whose other ranks hold the rest of these sequences.
        counted: Without SP all TP ranks route the same tokens, and only the first counts them.
        masked: Whether it came with a `padding_mask`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        groups: ProcessGroupCollection,
        hidden: Tensor,
        inputs: Inputs,
        convention: Convention,
    ) -> None:
        self.shape: tuple[int, int] = (hidden.shape[0], hidden.shape[1])
        self.device: torch.device = hidden.device
        self._inputs, self._convention, packed = inputs, convention, inputs.packed
        self._sizes: Tensor | None = None
        self.masked = inputs.padding_mask is not None
        if getattr(packed, "tokens_per_sample", None) is not None:
            raise MoeExtError(
                "megatron-moe-ext cannot run with PackedSeqParams.tokens_per_sample: it reorders "
                "the router's rows. Leave it unset."
            )
        self._packed = packed if packed is not None and packed.cu_seqlens_q is not None else None
        cp = getattr(packed, "cp_group", None) or groups.cp
        alone = getattr(packed, "local_cp_size", None) == 1  # hybrid CP then names no group
        cp_mode = getattr(packed, "cp_partition_mode", getattr(config, "cp_partition_mode", None))
        self.shard = layout.Shard(
            cp_size=1 if alone else cp.size(),
            cp_rank=0 if alone else cp.rank(),
            sp_size=groups.tp.size() if config.sequence_parallel else 1,
            sp_rank=groups.tp.rank() if config.sequence_parallel else 0,
            contiguous_cp="contiguous" in (cp_mode, getattr(config, "linear_cp_layout", None)),
        )
        self.groups = [groups.tp] * (self.shard.sp_size > 1) + [cp] * (self.shard.cp_size > 1)
        self.counted: bool = config.sequence_parallel or groups.tp.rank() == 0
        self._input_shape = (self.shape[1], self.shape[0] * self.shard.sp_size)

    def rows(self, samples: Sequence[Sample], token_index: np.ndarray | None = None) -> layout.Rows:
        lengths = [len(sample.token_ids) for sample in samples]
        if token_index is None:
            self._convention.learn(self, samples)
            settled = self._convention.settled
            behind = self._packed is not None or not settled.get("left_padded")
            return layout.Rows(self.index(lengths, **settled), lengths, self.shard, behind)
        index = token_index[None] if token_index.ndim == 1 else token_index
        if index.shape != self._input_shape:
            raise MoeExtError(
                f"token_index has shape {token_index.shape}. Shape it like this rank's "
                f"input_ids, {self._input_shape}: after the CP slice, before the SP slice."
            )
        layout.check_index(index, [sample.token_ids for sample in samples], self.shard)
        return layout.Rows(index, lengths, self.shard, padding_is_behind=False)

    def own_rows(self) -> layout.Rows:
        """As far as the batch itself tells its sequences."""
        return layout.Rows(self.index(lengths := self.own_lengths()), lengths, self.shard)

    def index(
        self, lengths: Sequence[int], contiguous_cp: bool = False, left_padded: str | None = None
    ) -> np.ndarray:
        """The token index of sequences of these lengths, shaped like `input_ids`."""
        shard = replace(self.shard, contiguous_cp=True) if contiguous_cp else self.shard
        if self._packed is None:
            return layout.padded_index(lengths, self._input_shape, shard, left_padded)
        fed, slots = self._packed_sizes
        index = layout.packed_index(lengths, slots, shard, fed)
        tail = self._input_shape[1] - index.shape[1]
        if self._input_shape[0] != 1 or tail < 0 or (tail and shard.cp_size > 1):
            raise MoeExtError(
                f"packed_seq_params describes input_ids of shape {index.shape} on this rank, "
                f"but they have {self._input_shape}. Correct it, or pass token_index."
            )
        return np.pad(index, ((0, 0), (0, tail)), constant_values=-1)

    def leaves_open(self, question: str, lengths: Sequence[int]) -> bool:
        """Whether this argument of `index` makes a difference, and nothing declares it."""
        if question == "contiguous_cp":
            return self.shard.cp_size > 1 and not self.shard.contiguous_cp
        width = self._input_shape[1] * self.shard.cp_size
        return self._packed is None and any(0 < length < width for length in lengths)

    def read(self) -> list[np.ndarray | None]:
        """`input_ids`, `position_ids` and `padding_mask`, if they have this rank's shape. Waits."""
        ids, positions, _, mask = self._inputs
        found = (self._local(given) for given in (ids, positions, mask))
        return [None if given is None else given.cpu().numpy() for given in found]

    def _local(self, given: Tensor | None) -> Tensor | None:
        return given if getattr(given, "shape", None) == self._input_shape else None

    def _by_row(self, values: Tensor) -> Tensor:
        """`[R]` from `[b, s]`, or from the same before its SP slice."""
        if values.shape[1] != self.shape[0]:
            values = values.chunk(self.shard.sp_size, dim=1)[self.shard.sp_rank]
        return values.T.flatten()

    def tokens(self, rows: layout.Rows) -> Tensor | None:
        """`[n, R]`: a copy of each row's token, in each way to read `input_ids` of their shape.

        Later pipeline stages and vision models may get them before the CP slice, or unpacked.
        """
        if not isinstance(ids := self._inputs.input_ids, Tensor) or ids.is_nested or ids.ndim != 2:
            return None
        readings = [] if self._local(ids) is None else [self._by_row(ids)]
        spans = self._packed_sizes[1] if self._packed and rows.padding_is_behind else None
        if rows.padding_is_behind and (not readings or self.shard.cp_size > 1):
            for places in rows.uncut_places((ids.shape[0], ids.shape[1]), spans):
                readings.append(ids.flatten().index_select(0, to_device(places, ids.device)))
        return torch.stack(readings).to(self.device, non_blocking=True) if readings else None

    def has_text_in_padding(self, rows: layout.Rows) -> Tensor | bool:
        """Whether the rows outside the caller's sequences hold too many different tokens.

        Nothing else tells a missing or short sequence from padding. A trainer may well use two pad
        tokens, and leave each sequence's last token out of its routes.
        """
        padding, allowed = np.flatnonzero(~rows.real), len(rows.lengths) + 2
        if len(padding) <= allowed or (ids := self._local(self._inputs.input_ids)) is None:
            return False
        tokens = self._by_row(ids).index_select(0, to_device(padding, ids.device))
        return (tokens.sort().values.diff().count_nonzero() >= allowed).to(self.device)

    def fetch_sizes(self) -> None:
        """Start to copy a packed batch's sizes, so that their reader waits for no later work."""
        if self._packed is None or self._sizes is not None:
            return
        fed, slots = self._packed.cu_seqlens_q, self._packed.cu_seqlens_q_padded
        sizes = torch.stack([fed, fed if slots is None else slots]).diff()
        self._sizes = sizes.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if sizes.is_cuda else None

    @functools.cached_property
    def _packed_sizes(self) -> tuple[list[int], list[int]]:
        """The tokens in each slot and its size."""
        self.fetch_sizes()
        assert self._sizes is not None
        if self._arrived is not None:
            self._arrived.synchronize()
        fed, slots = self._sizes.tolist()
        return fed, slots

    def own_lengths(self) -> list[int]:
        if self._packed is not None:
            return self._packed_sizes[0]
        return [self._input_shape[1] * self.shard.cp_size] * self._input_shape[0]

    def real_rows(self, rows: layout.Rows | None) -> Tensor | None:
        """bool `[R]`: what neither `rows` nor the batch marks as padding, or None if all is."""
        slots = getattr(self._packed, "cu_seqlens_q_padded", None)
        gappy = self._packed and slots is not None and slots is not self._packed.cu_seqlens_q
        if rows is None and gappy and not self.masked:
            rows = self.own_rows()
        real = None if rows is None or rows.real.all() else to_device(rows.real, self.device)
        if (mask := self._inputs.padding_mask) is None:
            return real
        unmasked = self._by_row(mask).logical_not()
        return unmasked if real is None else real & unmasked
