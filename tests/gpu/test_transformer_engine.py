"""The same oracles on Transformer Engine's layers, grouped experts and fused kernels."""

import dataclasses

from tests.support import checks, layouts, models, oracle, ranks, training

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.layout import Shard, packed_index
from tests.support.layouts import BF16, DEEPSEEK, FULL, OVERLAP, SELECTIVE
from tests.support.models import Setup

FUSED = dict(moe_router_fusion=True, moe_permute_fusion=True, moe_router_dtype="fp32")


@pytest.fixture(autouse=True)
def transformer_engine(gpu):
    if not ranks.HAS_TE:
        pytest.skip("needs Transformer Engine")


def on_te(setups):
    return layouts.parametrize({k: dataclasses.replace(v, te=True) for k, v in setups.items()})


@on_te(
    {
        "one-rank": Setup(),
        "vpp-recompute": Setup(pp=2, vpp=2, run=FULL),
        "tp2-sp-token-index": Setup(tp=2, etp=2, batching="reversed"),
        "fused": Setup(ep=2, model=DEEPSEEK, run=FUSED | SELECTIVE),
    }
)
def test_replay_equals_one_rank(setup):
    oracle.check_replay(setup, gpu=True)


@on_te(
    {
        "grouped": Setup(ep=2),
        "sequential": Setup(ep=2, run={"moe_grouped_gemm": False}),
        "fused": Setup(ep=2, model=DEEPSEEK, run=FUSED | FULL, fused_accumulation=True),
        "expert-tp": Setup(tp=2, ep=2, etp=2),
        "shared-overlap": Setup(ep=2, model=DEEPSEEK, run={"moe_shared_expert_overlap": True}),
    }
)
def test_balanced_replay_equals_one_rank(setup):
    checks.assert_balanced(oracle.check_replay(setup, spares=1, gpu=True))


@on_te(
    {
        "biases": Setup(ep=2, model={"add_bias_linear": True}),
        "expert-dp-overlap": Setup(ep=2, dp=2, ddp=OVERLAP, fused_accumulation=True),
        "vpp-recompute": Setup(pp=2, vpp=2, ep=2, run=FULL, ddp=OVERLAP, fused_accumulation=True),
    }
)
def test_three_optimizer_steps(setup):
    [metrics, *_] = ranks.run(setup.world, checks.balancing_changes_nothing, setup, gpu=True)
    checks.assert_balanced(metrics)


def _gradient_error(setup, wanted):
    """Against the oracle, with the right routes and then with routes one token late."""
    ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
    model, errors = models.with_ddp(models.build(setup), setup), []
    moe = ext.attach(model, spare_experts_per_rank=1)
    for shift in (0, 1):
        data = training.samples(setup)
        data = [training.Sample(item.tokens, np.roll(item.ids, shift, 0)) for item in data]
        training.forward_backward(
            model, training.micro_batches(data, setup), training.replaying(moe)
        )
        found = {k: v for k, v in training.gradients(model, setup).items() if ".experts." in k}
        mine = torch.cat([gradient.flatten() for gradient in found.values()])
        exact = torch.cat([models.my_part(k, wanted.gradients[k], setup).flatten() for k in found])
        errors.append(float((mine - exact).norm() / exact.norm()))
    return errors


@on_te(
    {
        "cp2": Setup(cp=2, ep=2, run=BF16),
        "cp2-tp2-packed": Setup(cp=2, tp=2, ep=2, batching="packed", run=BF16 | FULL | FUSED),
        # With FP8, Megatron recomputes through Transformer Engine's own checkpoint.
        "fp8": Setup(ep=2, run=BF16 | FULL | {"fp8": "hybrid", "fp8_recipe": "tensorwise"}),
    }
)
def test_low_precision_kernels_are_near_the_oracle(setup):
    """These kernels have no fp32, so the yardstick is the error that misaligned routes make."""
    for right, late in ranks.run(
        setup.world, _gradient_error, setup, oracle.reference(setup), gpu=True
    ):
        assert right < late / 3


def _partition(slots, cp_size):
    import transformer_engine.pytorch  # noqa: F401  Loads the next one.
    import transformer_engine_torch as tex

    bounds = torch.tensor([0, *slots], device="cuda").cumsum(0).int()
    return [
        tex.thd_get_partitioned_indices(bounds, sum(slots), cp_size, rank).tolist()
        for rank in range(cp_size)
    ]


def test_packed_cp_order_is_transformer_engines():
    slots = [16, 8, 40, 24]
    [theirs] = ranks.run(1, _partition, slots, 4, gpu=True)
    assert [packed_index(slots, slots, Shard(4, rank))[0].tolist() for rank in range(4)] == theirs
