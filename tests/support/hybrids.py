"""Megatron's Mamba and gated delta net models on local layers.

Megatron's own specs for them name Transformer Engine's linear layers, which hold the norms too.
"""

import copy
import inspect

from tests.support import kernels, ranks  # noqa: F401  Before Megatron.

# isort: split
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)

from megatron_moe_ext.cpu.imports import _placeholder_triton

with _placeholder_triton():
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules

    try:
        from megatron.core.models.hybrid.hybrid_block import HybridStack as Stack
        from megatron.core.models.hybrid.hybrid_block import (
            HybridStackSubmodules as StackSubmodules,
        )
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model
    except ModuleNotFoundError:  # before 0.18
        from megatron.core.models.mamba import MambaModel as Model
        from megatron.core.ssm.mamba_block import MambaStack as Stack
        from megatron.core.ssm.mamba_block import MambaStackSubmodules as StackSubmodules

_PROJECTIONS = dict(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)


def _delta_net(norm):
    parts = GatedDeltaNetSubmodules(out_norm=norm, **_PROJECTIONS)
    return ModuleSpec(GatedDeltaNet, submodules=parts)


def use_delta_nets(block, config, first):
    """Put them where `linear_attention_freq` says, in a block that starts at layer `first`."""
    kernels.stand_in()
    for position, spec in enumerate(block.layer_specs):
        if config.linear_attention_freq[first + position]:
            spec = block.layer_specs[position] = copy.deepcopy(spec)
            spec.submodules.self_attention = _delta_net(spec.submodules.input_layernorm)


def stack_model(pattern, config, common):
    """A `HybridModel`, or a `MambaModel` before there was one, with a layer for each letter."""
    dense, sparse = (
        get_gpt_layer_local_spec(experts, normalization="RMSNorm").submodules
        for experts in (None, config.num_moe_experts)
    )

    def layer(kind, source, *names, **parts):
        parts |= {name: getattr(source, name) for name in names}
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**parts))

    norm, mixing = dense.input_layernorm, ("input_layernorm", "self_attn_bda")
    mixer = ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(**_PROJECTIONS))
    mamba = MambaLayerSubmodules(norm=norm, mixer=mixer, mamba_bda=dense.mlp_bda)
    feed_forward = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    layers = dict(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=layer(TransformerLayer, dense, *mixing, "self_attention"),
        mlp_layer=layer(TransformerLayer, dense, *feed_forward),
        moe_layer=layer(MoETransformerLayer, sparse, *feed_forward),
    )
    if "G" in pattern:
        layers["gdn_layer"] = layer(
            TransformerLayer, dense, *mixing, self_attention=_delta_net(norm)
        )
    if {"M", "G"} & set(pattern):
        kernels.stand_in()
    spec = ModuleSpec(Stack, submodules=StackSubmodules(**layers))
    if "hybrid_layer_pattern" not in inspect.signature(Model).parameters:  # 0.16
        common = {key: value for key, value in common.items() if key != "vp_stage"}
        return Model(config, spec, hybrid_override_pattern=pattern, **common)
    stages = config.pipeline_model_parallel_size * (
        config.virtual_pipeline_model_parallel_size or 1
    )
    size = len(pattern) // stages
    pattern = "|".join(pattern[i : i + size] for i in range(0, len(pattern), size))
    return Model(config, spec, hybrid_layer_pattern=pattern, **common)


def sections(name, settings):
    """The parts of a fused tensor of a Mamba or delta net layer, each of which TP cuts."""
    if ".mixer." in name:
        heads = settings["mamba_num_heads"]
        values = heads * settings["mamba_head_dim"]
        keys = settings["mamba_num_groups"] * settings["mamba_state_dim"]
        convolved = [values, keys, keys]
        projected = [values, *convolved, heads]
    else:
        heads = settings["linear_num_value_heads"]
        values = heads * settings["linear_value_head_dim"]
        keys = settings["linear_num_key_heads"] * settings["linear_key_head_dim"]
        convolved = [keys, keys, values]
        projected = [*convolved, values, heads, heads]
    return projected if "in_proj" in name else convolved
