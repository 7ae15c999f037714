"""Preparing one rank's routes, beside ms-swift's own functions on the whole int64 tensor."""

import time
from pathlib import Path

from tests.support import ranks  # noqa: F401  Before Megatron.

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.peers import only_modules, unpacked
from megatron_moe_ext import Routes, layout
from megatron_moe_ext.mcore.model import Topology, route_columns
from megatron_moe_ext.models.shape import ModelShape

LENGTHS = [4096] * 8
SHAPE = ModelShape(num_layers=48, moe_layers=tuple(range(48)), num_experts=128, topk=8)
SIZES = dict(pipeline_model_parallel_size=4, context_parallel_size=2, tensor_model_parallel_size=2)
# Rank 5 of 16 is on the second pipeline stage, the first CP rank and the second TP rank.
RANK, LAYERS, SHARD = 5, range(12, 24), layout.Shard(2, 0, 2, 1)


def _ours(routes: list[Routes]) -> torch.Tensor:
    rows = layout.Rows(layout.packed_index(LENGTHS, LENGTHS, SHARD), LENGTHS, SHARD)
    columns = route_columns(routes, Topology(SHAPE, SHAPE, None, 4), list(LAYERS))
    return torch.from_numpy(rows.take(routes, columns, SHAPE.topk))


def run(peers: Path) -> list[tuple[str, str]]:
    rng = np.random.default_rng(0)
    ids = rng.integers(16, size=(sum(LENGTHS), 48, 8)) + np.arange(0, 128, 16)
    routes = [Routes(part) for part in np.split(ids, len(LENGTHS))]
    packed = PackedSeqParams(cu_seqlens_q=torch.tensor([0, *LENGTHS]).cumsum(0))
    config = TransformerConfig(
        num_layers=48, num_attention_heads=2, hidden_size=8, pipeline_dtype=torch.float32, **SIZES
    )
    bridge = unpacked("mcore-bridge", "1.6.5", peers), "mcore_bridge.utils.megatron_utils"
    swift = unpacked("ms-swift", "4.6.0", peers), "swift.megatron.utils.router_replay_utils"
    with (
        only_modules(*bridge, mocked=("transformers",)) as (slicing,),
        only_modules(*swift, mocked=("mcore_bridge",)) as (helpers,),
    ):
        helpers.split_cp_inputs = slicing.split_cp_inputs

    def theirs() -> torch.Tensor:
        whole = torch.from_numpy(ids)[None]
        return helpers.get_local_topk_idx_for_current_rank(whole, config, packed)

    dist.init_process_group(
        "fake", store=FakeStore(), rank=RANK, world_size=16
    )  # no collective runs
    parallel_state.initialize_model_parallel(**SIZES, create_gloo_process_groups=False)
    assert torch.equal(_ours(routes).permute(2, 0, 1).long(), theirs()[0])
    seconds = np.empty((30, 2))
    for turn in seconds:
        for place, prepare in enumerate([lambda: _ours(routes), theirs]):
            start = time.perf_counter()
            prepare()
            turn[place] = time.perf_counter() - start
    sizes = _ours(routes).element_size(), theirs().element_size()
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    ours, peer = np.median(seconds, axis=0) * 1000
    return [
        ("Preparing one rank's routes: ours", f"{ours:.1f} ms, {sizes[0]} bytes per id"),
        ("Preparing one rank's routes: ms-swift", f"{peer:.1f} ms, {sizes[1]} bytes per id"),
        ("Preparing one rank's routes: ratio", f"{peer / ours:.1f}x"),
    ]
