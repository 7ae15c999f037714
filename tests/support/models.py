"""Small real Megatron models that are the same function in every layout."""

import copy
import math
import re
import zlib
from dataclasses import dataclass, field

from tests.support import hybrids, ranks  # noqa: F401  Before Megatron.

# isort: split
import torch
from megatron.core import __version__, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_moe_ext.cpu.layers import complete_local_layers

VERSION = tuple(map(int, __version__.split(".")[:2]))
VOCABULARY = 64
_CUT_BY_ROW = (
    r"linear_(qkv|fc1|q_|kv_)|word_embeddings|output_layer|eh_proj"
    r"|\.mixer\.|in_proj|conv1d|dt_bias|A_log"
)
_BASE = dict(
    num_layers=4,
    hidden_size=32,
    num_attention_heads=4,
    num_query_groups=2,
    ffn_hidden_size=32,
    moe_ffn_hidden_size=16,
    num_moe_experts=8,
    moe_router_topk=2,
    moe_layer_freq=[0, 1, 1, 1],
    normalization="RMSNorm",
    gated_linear_unit=True,
    activation_func=torch.nn.functional.silu,
    add_bias_linear=False,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    calculate_per_token_loss=True,
    moe_token_dispatcher_type="alltoall",
    moe_router_load_balancing_type="none",
    pipeline_dtype=torch.float32,
    batch_p2p_comm=False,
    perform_initialization=False,
)


@dataclass(frozen=True)
class Setup:
    """`model` holds settings that change the function, and `run` those that must not."""

    tp: int = 1
    sp: bool = True
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    dp: int = 1  # copies of the smallest world
    batching: str = "padded"
    batch_size: int = 2
    moe_rows_only: bool = False
    hybrid: bool = False  # the GPT model again, with attention and feed-forward as two layers
    overlap: bool = False  # overlap_moe_expert_parallel_comm
    te: bool = False
    fused_accumulation: bool = False  # in Transformer Engine only: the output layer needs Apex
    model: dict = field(default_factory=dict)
    run: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    change: object = None  # called with each chunk once it has its weights

    @property
    def world(self):
        return self.dp * self.pp * math.lcm(self.tp * self.cp, self.ep * self.etp)

    @property
    def settings(self):
        return _BASE | self.model | self.run

    @property
    def moe_layers(self):
        return [n for n, moe in enumerate(self.settings["moe_layer_freq"]) if moe]


def build(setup):
    """This rank's chunks. Sets up Megatron's process groups on the first call."""
    vpp = setup.vpp if setup.vpp > 1 else None
    sizes = dict(
        tensor_model_parallel_size=setup.tp,
        pipeline_model_parallel_size=setup.pp,
        virtual_pipeline_model_parallel_size=vpp,
        context_parallel_size=setup.cp,
        expert_model_parallel_size=setup.ep,
        expert_tensor_parallel_size=setup.etp,
    )
    if not mpu.is_initialized():
        mpu.initialize_model_parallel(**sizes)
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    if not setup.te:
        complete_local_layers()
    settings = setup.settings | sizes | {"sequence_parallel": setup.sp and setup.tp > 1}
    settings.setdefault("moe_grouped_gemm", setup.te)
    settings["transformer_impl"] = "transformer_engine" if setup.te else "local"
    pattern = settings.pop("pattern", None)
    if setup.hybrid:
        pattern = "".join("*E" if moe else "*-" for moe in settings["moe_layer_freq"])
        settings.update(num_layers=2 * settings["num_layers"], moe_layer_freq=1)
    positions = settings.pop("position_embedding_type", "rope")
    latent = settings.get("multi_latent_attention")
    config = (MLATransformerConfig if latent else TransformerConfig)(**settings)
    config.overlap_moe_expert_parallel_comm = setup.overlap  # after its check for 16 bits
    chunks = []
    for stage in range(vpp) if vpp else [None]:
        common = dict(
            vocab_size=VOCABULARY,
            max_sequence_length=64,
            position_embedding_type=positions,
            pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            vp_stage=stage,
        )
        chunk = (
            hybrids.stack_model(pattern, config, common) if pattern else _gpt(setup, config, common)
        )
        chunk.to(torch.cuda.current_device())
        for name, tensor in tensors(chunk, setup).items():
            tensor.data.copy_(my_part(name, _weight(name, tensor, setup), setup))
        for module in chunk.modules() if setup.fused_accumulation else ():
            if hasattr(module, "fuse_wgrad_accumulation"):
                module.fuse_wgrad_accumulation = True
        if setup.change:
            setup.change(chunk)
        chunk.train(setup.sp)  # Megatron allows TP without SP only outside training mode
        chunks.append(Float16Module(config, chunk) if config.bf16 else chunk)
    return chunks


def _gpt(setup, config, common):
    stage, mtp, plain = common["vp_stage"], None, copy.copy(config)
    plain.experimental_attention_variant = None  # its own block spec needs Transformer Engine
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(
        plain, setup.te, normalization="RMSNorm", vp_stage=stage
    )
    if config.linear_attention_freq:
        hybrids.use_delta_nets(spec, config, get_transformer_layer_offset(config, stage))
    if config.mtp_num_layers:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, setup.te, vp_stage=stage)
    return GPTModel(config, spec, mtp_block_spec=mtp, **common)


def tensors(chunk, setup):
    """Parameters and expert biases, by names that depend on neither the layout nor the backend."""
    while hasattr(chunk, "module"):
        chunk = chunk.module
    per_rank = (setup.settings["num_moe_experts"] or 0) // setup.ep
    first = per_rank * mpu.get_expert_model_parallel_rank()

    def layer(match):
        number = chunk.decoder.layers[int(match[1])].layer_number - 1
        return f"layer{number // 2 if setup.hybrid else number}"

    found = {}
    biases = [item for item in chunk.named_buffers() if item[0].endswith(".expert_bias")]
    for name, tensor in [*chunk.named_parameters(), *biases]:
        name = re.sub(r"^decoder\.layers\.(\d+)", layer, name)
        name = re.sub(r"experts\.(linear_fc\d\.[a-z]+)(\d+)", r"experts.local_experts.\2.\1", name)
        name = re.sub(r"local_experts\.(\d+)", lambda m: f"expert{first + int(m[1])}", name)
        name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        found[name.replace("final_norm", "final_layernorm")] = tensor
    return found


def _split(name, setup):
    """The axis along which tensor parallelism cuts a tensor, the parts, and this rank's part."""
    if re.search(r"(linear_proj|linear_fc2|out_proj)\.weight", name):
        axis = 1
    elif re.search(_CUT_BY_ROW, name):
        axis = 0
    else:
        return 0, 1, 0
    if ".experts." in name:
        return axis, setup.etp, mpu.get_expert_tensor_parallel_rank()
    return axis, setup.tp, mpu.get_tensor_model_parallel_rank()


def _weight(name, part, setup):
    axis, parts, _ = _split(name, setup)
    shape = list(part.shape)
    shape[axis] *= parts
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        return noise / 10 + ("norm" in name or name.endswith(".D"))
    return noise / math.prod(shape[1:]) ** 0.5


def my_part(name, whole, setup):
    axis, parts, rank = _split(name, setup)
    sections = [whole]
    if "linear_fc1" in name and setup.settings["gated_linear_unit"]:
        sections = whole.chunk(2)  # gate and up
    elif re.search("in_proj|conv1d", name):
        sections = whole.split(hybrids.sections(name, setup.settings))
    return torch.cat([section.chunk(parts, axis)[rank] for section in sections])


def with_ddp(chunks, setup):
    config = chunks[0].config
    config.finalize_model_grads_func = finalize_model_grads
    ddp = DistributedDataParallelConfig(**setup.ddp)
    model = [DistributedDataParallel(config, ddp, chunk) for chunk in chunks]
    if ddp.overlap_grad_reduce:
        no_sync = [chunk.no_sync for chunk in model]
        config.no_sync_func = no_sync if len(model) > 1 else no_sync[0]
    return model


def adam(model, setup):
    config = model[0].config
    settings = OptimizerConfig(
        lr=1e-2,
        adam_eps=1e-3,  # or rounding in a gradient near zero becomes a whole step
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=setup.ddp.get("use_distributed_optimizer", False),
        overlap_param_gather=setup.ddp.get("overlap_param_gather", False),
    )
    return get_megatron_optimizer(settings, model)
