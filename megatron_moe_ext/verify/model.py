"""A `GPTModel` with random weights, and its DDP and optimizer as trainers build them."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import get_expert_parallel_rng_tracker_name
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from megatron_moe_ext.cpu.layers import complete_local_layers
from megatron_moe_ext.verify.batches import VOCABULARY
from megatron_moe_ext.verify.configs import make
from megatron_moe_ext.verify.job import SIZES, VPP, Job

_OF_GROUPS = [*SIZES.values(), VPP, "pipeline_model_parallel_comm_backend"]
_OF_GROUPS += ["hierarchical_context_parallel_sizes", "num_distributed_optimizer_instances"]


class _Lora(nn.Module):
    """An expert's frozen linear layer with an adapter, or a grouped one with a slice for each."""

    def __init__(self, linear: nn.Module, rank: int) -> None:
        super().__init__()
        self.linear = linear.requires_grad_(False)
        weights = [p for name, p in linear.named_parameters() if name.startswith("weight")]
        outputs, inputs = weights[0].shape
        with tensor_parallel.get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
            self.down, self.up = (
                nn.Parameter(weights[0].new_empty(len(weights), n, m).normal_(std=0.25 / n**0.5))
                for n, m in ((inputs, rank), (rank, outputs))
            )
        for parameter in (self.down, self.up):
            vars(parameter)["allreduce"] = getattr(weights[0], "allreduce", True)

    def forward(self, hidden: Tensor, *counts: Any) -> tuple[Tensor, Tensor | None]:
        output, bias = self.linear(hidden, *counts)
        parts = hidden.split(list(map(int, counts[0]))) if counts else [hidden]
        added = [part @ self.down[n] @ self.up[n] for n, part in enumerate(parts)]
        return output + torch.cat(added), bias


def transformer_config(settings: Mapping[str, Any]) -> TransformerConfig:
    latent = settings.get("multi_latent_attention")
    return make(MLATransformerConfig if latent else TransformerConfig, settings)


def start_groups(job: Job, timeout: float) -> None:
    if job.megatron["transformer_impl"] == "local":
        complete_local_layers()
    sizes = {key: job.megatron[key] for key in _OF_GROUPS if key in job.megatron}
    mpu.initialize_model_parallel(**sizes, distributed_timeout_minutes=timeout / 60)


def _chunk(job: Job, config: TransformerConfig, stage: int | None) -> nn.Module:
    use_te, mtp = config.transformer_impl != "local", None
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        config, use_te, normalization=config.normalization, vp_stage=stage
    )
    last = mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
    if config.mtp_num_layers and last:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_te, vp_stage=stage)
    chunk = GPTModel(
        config,
        spec,
        vocab_size=VOCABULARY * config.tensor_model_parallel_size,
        max_sequence_length=job.tokens,
        position_embedding_type="rope",
        pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=last,
        mtp_block_spec=mtp,
        vp_stage=stage,
    ).to(torch.cuda.current_device())
    for name, module in list(chunk.named_modules()) if job.lora_rank else ():
        if ".experts." in name and name.endswith(("linear_fc1", "linear_fc2")):
            parent, _, key = name.rpartition(".")
            setattr(chunk.get_submodule(parent), key, _Lora(module, job.lora_rank))
    return Float16Module(config, chunk) if config.bf16 or config.fp16 else chunk


@torch.no_grad()
def _nudge(chunk: nn.Module) -> None:
    """Move each weight down, up or not at all, in its last bits."""
    for weight in chunk.parameters():
        sign = torch.randint(-1, 2, weight.shape, device=weight.device, dtype=torch.int8)
        weight.add_(weight * sign * torch.finfo(weight.dtype).eps)


def build(job: Job, nudged: bool, **changes: object) -> tuple[list[Any], Any]:
    """This rank's chunks in DDP, and their optimizer. Every call gives the same weights."""
    # Larger weights would amplify rounding, and so widen the tolerance.
    settings = (
        job.megatron | changes | {"init_method_std": 0.5 / job.megatron["hidden_size"] ** 0.5}
    )
    config, ddp = transformer_config(settings), make(DistributedDataParallelConfig, settings)
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(mpu.get_pipeline_model_parallel_rank())
    vpp = config.virtual_pipeline_model_parallel_size
    chunks = [_chunk(job, config, stage) for stage in (range(vpp) if vpp else [None])]
    for chunk in chunks if nudged else ():
        _nudge(chunk)

    # Trainers build DDP on a side stream, so that is where its gradient hooks run.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = [
            DistributedDataParallel(config, ddp, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(chunks)
        ]
    torch.cuda.current_stream().wait_stream(side)

    def of_chunks(name: str) -> object:
        return [getattr(chunk, name) for chunk in model] if vpp else getattr(model[0], name)

    config.finalize_model_grads_func = finalize_model_grads
    if ddp.overlap_grad_reduce:
        config.no_sync_func = of_chunks("no_sync")
        config.grad_sync_func = of_chunks("start_grad_sync")
    if ddp.overlap_param_gather and ddp.align_param_gather:
        config.param_sync_func = of_chunks("start_param_sync")
    # Each step moves the weights so far that a replica of the last step's would show.
    adam = dict(lr=config.init_method_std / 2, clip_grad=0.0, loss_scale=config.fp16 * 1.0 or None)
    return model, get_megatron_optimizer(make(OptimizerConfig, settings | adam), model)
