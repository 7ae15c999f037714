"""Turning the routers' choices into `Routes`: across TP and CP, then across the pipeline.

Shapes: L MoE layers of a chunk, K experts per token, R router rows.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.block import Block
from megatron_moe_ext.mcore.micro_batch import MicroBatch
from megatron_moe_ext.mcore.model import gather_objects
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, make_routes, max_id

# Collectives have no int16, so ids travel as int32, and about this many at a time.
_PIECE = 1 << 20


def fill(block: Block, ids: torch.Tensor, micro_batch: MicroBatch) -> None:
    """Give `block` one `Routes` per sequence, from all ranks' `ids` `[L, K, R]`. Collective."""
    rows, batch, ordinals = micro_batch.rows, micro_batch.batch, micro_batch.ordinals
    assert rows is not None and block.recorded is not None
    layers = len(micro_batch.topology.shape.moe_layers)
    with internals.profiled("record"):
        tokens = np.split(block.token_ids().astype(np.int32), np.cumsum(rows.lengths))[:-1]
        if any((part < 0).any() for part in tokens) and (fed := batch.tokens(rows)) is not None:
            _fill([part[:, None, None] for part in tokens], fed[None, :1], rows, batch.groups, [0])
        block.recorded.extend(collect(ids, rows, batch.groups, ordinals, layers, tokens))


def collect(
    ids: torch.Tensor,
    rows: Rows,
    groups: Sequence[dist.ProcessGroup],
    ordinals: Sequence[int],
    num_layers: int,
    tokens: Sequence[np.ndarray | None],
) -> list[Routes]:
    """`ordinals` are the L layers' places among the model's `num_layers` MoE layers."""
    sequences = [np.full((n, num_layers, ids.shape[1]), -1, np.int16) for n in rows.lengths]
    if ordinals:
        _fill(sequences, ids, rows, groups, list(ordinals))
    absent = set(range(num_layers)).difference(ordinals)
    # `Routes` copies its ids, so let go of each sequence in turn.
    return [make_routes(sequences.pop(0), absent, part) for part in tokens]


def _fill(
    sequences: list[np.ndarray],
    ids: torch.Tensor,
    rows: Rows,
    groups: Sequence[dist.ProcessGroup],
    ordinals: list[int],
) -> None:
    """Write the columns `ordinals` of each sequence, a few layers at a time."""
    ends, (_, topk, num_rows) = np.cumsum(rows.lengths), ids.shape
    tokens, offset = sum(rows.lengths) + 1, to_device(rows.offset, ids.device)  # One for padding.
    step = min(max(_PIECE // (tokens * topk), 1), len(ordinals))
    # New buffers for each piece would leave the host's heap in fragments.
    own, piece = (ids.new_empty((n, step, topk), dtype=torch.int32) for n in (num_rows, tokens))
    for start in range(0, len(ordinals), step):
        layers = ordinals[start : start + step]
        own[:, : len(layers)] = ids[start : start + step].permute(2, 0, 1)
        piece.fill_(-1)[offset] = own
        for group in groups:
            dist.all_reduce(piece, dist.ReduceOp.MAX, group=group)
        for sequence, part in zip(sequences, np.split(piece.cpu().numpy(), ends), strict=False):
            sequence[:, layers] = part[:, : len(layers)]


def join(by_chunk: Sequence[Sequence[Routes]]) -> list[Routes]:
    """Merge the recordings of this rank's chunks, which have -1 in each other's layers."""
    return [functools.reduce(_joined, items) for items in zip(*by_chunk, strict=True)]


def _joined(a: Routes, b: Routes) -> Routes:
    ids, absent = np.maximum(a.expert_ids, b.expert_ids), absent_layers(a) & absent_layers(b)
    return make_routes(ids, absent, b.token_ids if a.token_ids is None else a.token_ids)


def gather(
    by_chunk: Sequence[Sequence[Routes]], pipeline: dist.ProcessGroup, device: torch.device
) -> list[Routes]:
    """Merge every stage's and chunk's recording of the same sequences. Collective."""
    shapes = [[item.expert_ids.shape for item in part] for part in by_chunk]
    facts = [
        (
            frozenset.intersection(*map(absent_layers, items)),
            max(map(max_id, items)),
            items[0].token_ids,
        )
        for items in zip(*by_chunk, strict=False)
    ]
    stages = gather_objects((shapes, facts), pipeline)
    same_kind = len({shape[1:] for shape in shapes[0]}) == 1
    if not same_kind or any(part != shapes[0] for stage, _ in stages for part in stage):
        raise MoeExtError(
            "gather() got different sequences from different stages or chunks. Pass the "
            "recordings of the same micro-batches, in the same order, everywhere."
        )
    gathered = []
    for i, items in enumerate(zip(*by_chunk, strict=True)):
        absent, highest, tokens = zip(*(stage[i] for _, stage in stages), strict=True)
        dtype = np.int32 if max(highest) > np.iinfo(np.int16).max else np.int16
        ids = _merge(items, dtype, pipeline, device)
        gathered.append(make_routes(ids, frozenset.intersection(*absent), tokens[0]))
    return gathered


def _merge(
    items: Sequence[Routes], dtype: type, pipeline: dist.ProcessGroup, device: torch.device
) -> np.ndarray:
    """One sequence's ids from every chunk and stage."""
    merged: np.ndarray = items[0].expert_ids.astype(dtype)
    for item in items[1:]:
        np.maximum(merged, item.expert_ids, out=merged)
    if pipeline.size() > 1:
        for part in np.split(merged.reshape(-1), range(_PIECE, merged.size, _PIECE)):
            piece = to_device(part.astype(np.int32), device)
            dist.all_reduce(piece, dist.ReduceOp.MAX, group=pipeline)
            part[...] = piece.cpu().numpy()
    return merged
