"""The host's work on one rank's routes for a micro-batch, beside slime's and verl's own code.

slime comes from the checkout that scripts/test_trainers.sh makes.
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support import ranks  # noqa: F401  Before Megatron.

# isort: split
import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.peers import only_modules, unpacked
from megatron_moe_ext import layout
from megatron_moe_ext.integrations.session import sample
from megatron_moe_ext.mcore.model import Topology, route_columns
from megatron_moe_ext.models.shape import ModelShape

TOKENS, TOPK, CASES = 32768, 8, [(48, 128, 8), (58, 256, 8), (48, 128, 64)]
SIZES = dict(pipeline_model_parallel_size=4, context_parallel_size=2, tensor_model_parallel_size=4)
# Rank 9 of 32 is on the second pipeline stage, the first CP rank and the second TP rank.
RANK, SHARD = 9, layout.Shard(2, 0, 4, 1)


def _case(slime, verl, layers, experts, count):
    """Each side's function from the trainer's arrays to this rank's ids."""
    lengths, mine = [TOKENS // count] * count, range(layers // 4, layers // 4 * 2)
    shape = ModelShape(layers, tuple(range(layers)), experts, TOPK)
    rng, step = np.random.default_rng(0), experts // TOPK
    ids = rng.integers(step, size=(count, lengths[0] - 1, layers, TOPK)) + np.arange(
        0, experts, step
    )
    tokens, ids = (
        list(torch.ones(count, lengths[0], dtype=torch.int64)),
        list(torch.tensor(ids).int()),
    )
    jagged = lambda parts: torch.nested.as_nested_tensor(parts, layout=torch.jagged)  # noqa: E731
    # verl stores them in 16 bits.
    narrow, input_ids = jagged([part.short() for part in ids]), jagged(tokens)

    def ours():
        routes = [sample(*pair).routes for pair in zip(tokens, ids, strict=True)]
        rows = layout.Rows(layout.packed_index(lengths, lengths, SHARD), lengths, SHARD)
        columns = route_columns(routes, Topology(shape, shape, None, 4), list(mine))
        return torch.from_numpy(rows.take(routes, columns, TOPK, experts)[0]).transpose(1, 2)

    def slimes():
        options = dict(data_pad_size_multiplier=128, sequence_parallel=True, allgather_cp=False)
        cut = slime.prepare_routed_experts_for_routing_replay(
            ids, tokens, num_experts=experts, **options
        )
        return [cut[:, layer].contiguous() for layer in mine]

    def verls():
        found = []
        router = SimpleNamespace(set_target_indices=lambda ids, replay_mask: found.append(ids))
        verl.iter_model_routers = lambda model: [(layer + 1, router) for layer in mine]
        config = SimpleNamespace(fp8=None, num_layers=layers)
        aligned = verl.align_r3_router_replay_data(narrow, input_ids)
        verl.set_router_replay_data(aligned, None, config, model=True)
        return found

    for theirs in (slimes, verls):
        assert ((ours() == torch.stack(theirs())) | (ours() < 0)).all()
    return ours, slimes, verls


def run(peers: Path) -> list[tuple[str, str]]:
    checkout = Path(os.environ.get("CHECKOUTS", peers.parent / "checkouts"), "slime")
    names = "verl.utils.megatron.router_replay_utils", "verl.models.mcore.util"
    with (
        only_modules(checkout, "slime.backends.megatron_utils.cp_utils") as (slime,),
        only_modules(unpacked("verl", "0.9.1", peers), *names) as (verl, packing),
    ):
        verl.device_name, packing.is_npu_available = "cpu", False
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=32)  # nothing is sent
    parallel_state.initialize_model_parallel(**SIZES, create_gloo_process_groups=False)
    figures = []
    for case in CASES:
        sides, seconds = _case(slime, verl, *case), np.empty((30, 3))
        for turn in seconds:
            for place, prepare in enumerate(sides):
                start = time.perf_counter()
                prepare()
                turn[place] = time.perf_counter() - start
        ours, *theirs = np.median(seconds, axis=0) * 1000
        others = (
            f"{n} {t:.1f} ms ({t / ours:.1f}x)"
            for n, t in zip(("slime", "verl"), theirs, strict=True)
        )
        figures.append(
            (
                "{} layers, {} experts, {} samples".format(*case),
                ", ".join([f"{ours:.1f} ms", *others]),
            )
        )
    return figures
