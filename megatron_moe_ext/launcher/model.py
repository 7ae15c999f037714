"""Building the Megatron model, its DDP wrappers and its optimizer."""

from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module

from megatron_moe_ext.cpu.layers import complete_local_layers
from megatron_moe_ext.launcher.architecture import build_chunk
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.settings import Setup
from megatron_moe_ext.launcher.weights import load_weights

_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
}


def _transformer_config(job: Setup, checkpoint: Checkpoint, use_te: bool) -> Any:
    layout = job.parallel
    dtype = torch.bfloat16 if job.dtype == "bf16" else torch.float32
    return (MLATransformerConfig if checkpoint.family.latent else TransformerConfig)(
        **checkpoint.transformer,
        **_RECOMPUTE[layout.recompute],
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        num_layers_in_first_pipeline_stage=layout.first_stage_layers,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        batch_p2p_comm=False,  # silently wrong with VPP at PP=2 before megatron-core 0.20
        bf16=job.dtype == "bf16",
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=True,  # or TP shards go unmarked, and the gradient norm is wrong
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        calculate_per_token_loss=True,
        moe_token_dispatcher_type="alltoall",
        moe_router_load_balancing_type="none",
        moe_router_dtype="fp32",
        moe_grouped_gemm=use_te,
        transformer_impl="transformer_engine" if use_te else "local",
    )


def build_model(job: Setup, checkpoint: Checkpoint) -> list[Any]:
    """This rank's chunks, with the checkpoint's weights. Sets up Megatron's process groups."""
    layout = job.parallel
    # Transformer Engine has no fp32 attention kernel for CP or for padding between sequences.
    needs_fused_attention = layout.cp > 1 or layout.packed
    use_te = HAVE_TE and torch.cuda.is_available()
    use_te = use_te and (job.dtype == "bf16" or not needs_fused_attention)
    if not use_te:
        complete_local_layers()
    config = _transformer_config(job, checkpoint, use_te)
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=config.virtual_pipeline_model_parallel_size,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        distributed_timeout_minutes=job.timeout / 60,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = []
    for stage in range(layout.vpp) if layout.vpp > 1 else [None]:
        chunk = build_chunk(config, checkpoint, stage).to(torch.cuda.current_device())
        chunks.append(Float16Module(config, chunk) if config.bf16 else chunk)
    load_weights(chunks, checkpoint)
    return chunks


def build_optimizer(chunks: list[Any], lr: float) -> tuple[list[Any], Any]:
    """The chunks in Megatron's DDP, and its distributed Adam."""
    config = chunks[0].config
    config.finalize_model_grads_func = finalize_model_grads
    for chunk in chunks:
        # At EP=1 older releases reduce expert gradients like dense ones, which is wrong unless
        # expert TP equals TP.
        for name, parameter in chunk.named_parameters():
            parameter.allreduce = ".experts." not in name
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    model = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
    adam = OptimizerConfig(
        lr=lr,
        weight_decay=0.0,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=True,
    )
    return model, get_megatron_optimizer(adam, model)
