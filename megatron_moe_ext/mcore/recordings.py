"""Turning the routers' choices into `Routes`: across TP and CP, then across the pipeline.

Shapes: L MoE layers of a chunk, K experts per token, R router rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import gather_objects
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, make_routes, max_id

# Collectives have no int16, so ids travel as int32, and about this many at a time.
_PIECE = 1 << 20


def collect(
    ids: torch.Tensor,
    rows: Rows,
    groups: Sequence[dist.ProcessGroup],
    ordinals: Sequence[int],
    num_layers: int,
) -> list[Routes]:
    """One `Routes` per sequence, from the `ids` `[L, K, R]` of every rank in `groups`. Collective.

    `ordinals` are the L layers' places among the model's `num_layers` MoE layers.
    """
    sequences = [np.full((n, num_layers, ids.shape[1]), -1, np.int16) for n in rows.lengths]
    if ordinals:
        with internals.profiled("record"):
            _fill(sequences, ids, rows, groups, list(ordinals))
    absent = set(range(num_layers)).difference(ordinals)
    # `Routes` copies its ids, so let go of each sequence in turn.
    return [make_routes(sequences.pop(0), absent) for _ in rows.lengths]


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


def gather(
    by_chunk: Sequence[Sequence[Routes]], pipeline: dist.ProcessGroup, device: torch.device
) -> list[Routes]:
    """Merge every stage's and chunk's recording of the same sequences. Collective."""
    shapes = [[item.expert_ids.shape for item in part] for part in by_chunk]
    absent = [
        frozenset.intersection(*map(absent_layers, items)) for items in zip(*by_chunk, strict=False)
    ]
    highest = max((max_id(item) for part in by_chunk for item in part), default=0)
    stages = gather_objects((shapes, absent, highest), pipeline)
    same_kind = len({shape[1:] for shape in shapes[0]}) == 1
    if not same_kind or any(part != shapes[0] for stage, _, _ in stages for part in stage):
        raise MoeExtError(
            "gather() got different sequences from different stages or chunks. Pass the "
            "recordings of the same micro-batches, in the same order, everywhere."
        )
    wide = any(highest > np.iinfo(np.int16).max for _, _, highest in stages)
    return [
        make_routes(
            _merge(items, np.int32 if wide else np.int16, pipeline, device),
            frozenset.intersection(*(lacks[i] for _, lacks, _ in stages)),
        )
        for i, items in enumerate(zip(*by_chunk, strict=True))
    ]


def _merge(
    items: Sequence[Routes], dtype: type, pipeline: dist.ProcessGroup, device: torch.device
) -> np.ndarray:
    """One sequence's ids from every chunk and stage, which have -1 in each other's layers."""
    merged: np.ndarray = items[0].expert_ids.astype(dtype)
    for item in items[1:]:
        np.maximum(merged, item.expert_ids, out=merged)
    if pipeline.size() > 1:
        for part in np.split(merged.reshape(-1), range(_PIECE, merged.size, _PIECE)):
            piece = to_device(part.astype(np.int32), device)
            dist.all_reduce(piece, dist.ReduceOp.MAX, group=pipeline)
            part[...] = piece.cpu().numpy()
    return merged
