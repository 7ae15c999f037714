"""The layouts and models that must equal the one-rank reference, on a CPU and on a GPU."""

import pytest
import torch

from tests.support.models import VERSION, Setup

FULL = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
SELECTIVE = dict(recompute_granularity="selective", recompute_modules=["moe", "core_attn"])
DEEPSEEK = dict(
    num_moe_experts=16,
    moe_router_topk=4,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    moe_router_num_groups=4,
    moe_router_group_topk=2,
    moe_router_topk_scaling_factor=2.5,
    moe_shared_expert_intermediate_size=16,
)
DEEP = dict(num_layers=8, moe_layer_freq=[0, 1, 1, 0, 1, 1, 1, 1])
DENSE = dict(num_moe_experts=None, moe_ffn_hidden_size=None, moe_layer_freq=1)
BF16 = dict(bf16=True, params_dtype=torch.bfloat16, pipeline_dtype=torch.bfloat16)
OVERLAP = dict(
    use_distributed_optimizer=True,
    overlap_grad_reduce=True,
    overlap_param_gather=True,
    bucket_size=2000,
)
ROUTER_LOSSES = dict(
    moe_router_load_balancing_type="aux_loss", moe_aux_loss_coeff=0.1, moe_z_loss_coeff=0.01
)
MANY_EXPERTS = dict(num_layers=2, moe_layer_freq=[0, 1], num_moe_experts=384, moe_router_topk=4)
# Megatron has no RoPE for contiguous CP.
NO_POSITIONS = dict(position_embedding_type="none")
CONTIGUOUS = dict(linear_cp_layout="contiguous", attention_cp_layout="contiguous")
# For the default planner. A test expert then takes as long to send as 1 token near, and 2 far.
SPEEDS = dict(near_link_mb_s=2000, far_link_mb_s=1000, expert_gflops=1, ranks_per_node=2)
EVERYTHING = Setup(tp=2, pp=2, vpp=2, cp=2, ep=2, batching="packed", model=DEEP, run=FULL)

REPLAY = {
    "one-rank": Setup(),
    "dp2": Setup(dp=2, moe_rows_only=True),
    "pp2-full-recompute": Setup(pp=2, run=FULL),
    "pp2-selective-recompute": Setup(pp=2, run=SELECTIVE, moe_rows_only=True),
    "pp2-dense-first-stage": Setup(pp=2, run={"num_layers_in_first_pipeline_stage": 1}),
    "pp2-custom-layout": Setup(pp=2, vpp=2, run={"pipeline_model_parallel_layout": "E|ttt|t|L"}),
    "pp2-deallocate": Setup(pp=2, run=FULL | {"deallocate_pipeline_outputs": True}),
    "pp4": Setup(pp=4, batching="packed"),
    "vpp2": Setup(pp=2, vpp=2, model=DEEP, run=FULL),
    "vpp2-moe-rows": Setup(pp=2, vpp=2, model=DEEP, moe_rows_only=True),
    "cp2-padded": Setup(cp=2),
    "cp2-packed": Setup(cp=2, batching="packed"),
    "tp2-sp": Setup(tp=2, etp=2),
    "tp2-sp-ep2": Setup(tp=2, ep=2),
    "tp2-no-sp": Setup(tp=2, sp=False, etp=2),
    "tp2-cp2-token-index": Setup(tp=2, cp=2, ep=4, batching="reversed"),
    "ep2": Setup(ep=2),
    "ep2-allgather": Setup(ep=2, run={"moe_token_dispatcher_type": "allgather"}),
    "ep2-etp2": Setup(tp=2, ep=2, etp=2, batching="packed"),
    "ep2-pre-softmax": Setup(ep=2, model={"moe_router_pre_softmax": True}),
    "ep2-sigmoid-bias-groups-shared": Setup(ep=2, model=DEEPSEEK, run=FULL),
    "ep2-384-experts": Setup(ep=2, model=MANY_EXPERTS),
    "fused-router": Setup(run=FULL | {"moe_router_fusion": True}),
    "megatron-replay-flag": Setup(ep=2, run={"moe_enable_routing_replay": True}),
    "mtp": Setup(model={"mtp_num_layers": 1}, batch_size=1),
    "mtp-pp2": Setup(pp=2, model={"mtp_num_layers": 1}, batch_size=1),
    "hybrid-model": Setup(hybrid=True, pp=2, ep=2),
    "contiguous-cp": Setup(hybrid=True, cp=2, ep=2, model=NO_POSITIONS, run=CONTIGUOUS),
    "contiguous-cp-packed-sp": Setup(
        hybrid=True, tp=2, cp=2, ep=2, batching="packed", model=NO_POSITIONS, run=CONTIGUOUS | FULL
    ),
    "everything": EVERYTHING,
}

OVERLAP_SCHEDULE = {
    "overlap-ep2": Setup(ep=2, overlap=True),
    "overlap-vpp2": Setup(pp=2, vpp=2, ep=2, overlap=True, model=DEEP),
    "overlap-full-recompute": Setup(ep=2, overlap=True, batching="packed", run=FULL),
    "overlap-vpp2-full-recompute": Setup(pp=2, vpp=2, ep=2, overlap=True, model=DEEPSEEK, run=FULL),
}

FLEX = dict(moe_token_dispatcher_type="flex", moe_router_dtype="fp32")
DISPATCHERS = {
    "allgather": Setup(ep=2, run={"moe_token_dispatcher_type": "allgather"}),
    "deepep": Setup(ep=2, dp=2, run=FLEX | FULL, ddp=OVERLAP),
    "deepep-expert-tp": Setup(tp=2, ep=2, etp=2, run=FLEX),
    "deepep-tp2-cp2": Setup(tp=2, cp=2, ep=4, batching="packed", run=FLEX),
    "hybridep": Setup(ep=4, run=FLEX | FULL | {"moe_flex_dispatcher_backend": "hybridep"}),
}

BALANCING = {
    "ep2": Setup(ep=2),
    "ep4": Setup(ep=4, batching="packed"),
    "expert-dp": Setup(ep=2, dp=2),
    "expert-tp": Setup(tp=2, ep=2, etp=2),
    "tp2-cp2": Setup(tp=2, cp=2, ep=4, batching="packed"),
    "bias-shared-selective": Setup(ep=2, model=DEEPSEEK, run=SELECTIVE),
    "shared-overlap": Setup(ep=2, model=DEEPSEEK, run={"moe_shared_expert_overlap": True}),
    "vpp-recompute": Setup(pp=2, vpp=2, ep=2, run=FULL),
    "mtp": Setup(ep=2, model={"mtp_num_layers": 1}, batch_size=1),
    "hybrid-model": Setup(hybrid=True, ep=2),
}

OPTIMIZED = {
    "ep2": Setup(ep=2),
    "expert-dp-overlap": Setup(ep=2, dp=2, ddp=OVERLAP),
    "expert-tp": Setup(tp=2, ep=2, etp=2, ddp={"use_distributed_optimizer": True}),
    "bias-shared-selective": Setup(ep=2, model=DEEPSEEK, run=SELECTIVE),
    "overlap-schedule": Setup(ep=2, dp=2, overlap=True, ddp={"overlap_grad_reduce": True}),
    "router-losses": Setup(ep=2, model=ROUTER_LOSSES),
    "pp2-cp2": Setup(pp=2, cp=2, ep=2, batching="packed"),
    "vpp-recompute-overlap": Setup(pp=2, vpp=2, ep=2, run=FULL, ddp=OVERLAP),
}


def since(*version):
    return pytest.mark.skipif(version > VERSION, reason=f"came with megatron-core {version}")


def _first_release(setup):
    if setup.overlap and setup.run.get("recompute_granularity") == "full":
        return 0, 21
    if "linear_cp_layout" in setup.run:
        return 0, 21
    return (0, 18) if setup.hybrid else (0, 16)


def quick(names, *chosen):
    """`names` as test parameters, with all but the chosen ones marked as slow."""
    return [pytest.param(name, marks=[] if name in chosen else pytest.mark.slow) for name in names]


def parametrize(setups):
    slow = {"everything": [pytest.mark.slow]}
    cases = [
        pytest.param(setup, id=name, marks=[since(*_first_release(setup)), *slow.get(name, [])])
        for name, setup in setups.items()
    ]
    return pytest.mark.parametrize("setup", cases)
