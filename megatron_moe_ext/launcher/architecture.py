"""A `GPTModel` that computes what the checkpoint's model does, where settings alone cannot."""

import functools
from typing import Any

from megatron.core import parallel_state as mpu
from megatron.core.extensions.transformer_engine import TENorm
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import TransformerConfig

from megatron_moe_ext.launcher.checkpoint import Checkpoint

_LATENT_EPSILON = 1e-6  # in transformers, whatever rms_norm_eps says


def build_chunk(config: TransformerConfig, checkpoint: Checkpoint, stage: int | None) -> GPTModel:
    """This rank's layers of one virtual pipeline stage, without their weights."""
    use_te = config.transformer_impl == "transformer_engine"
    yarn = {} if checkpoint.family.latent else checkpoint.yarn
    if yarn:  # attention scales cos and sin by these, which are not fields of the config
        config.yarn_rotary_scaling_factor = yarn["scaling_factor"]
        config.yarn_mscale, config.yarn_mscale_all_dim = yarn["mscale"], yarn["mscale_all_dim"]
    chunk = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, use_te, normalization="RMSNorm", vp_stage=stage),
        pre_process=mpu.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=mpu.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        vp_stage=stage,
        **checkpoint.gpt,
    )
    if yarn:  # GPTModel's own would ignore rotary_percent
        chunk.position_embedding_type = "yarn"
        chunk.rotary_pos_emb = YarnRotaryEmbedding(
            int(config.kv_channels * checkpoint.gpt["rotary_percent"]),
            rotary_base=checkpoint.gpt["rotary_base"],
            cp_group=mpu.get_context_parallel_group(),
            **yarn,
        )
    if checkpoint.family.latent:
        _add_latent_norms(chunk, use_te)
    _add_multipliers(chunk, checkpoint)
    return chunk


def _add_latent_norms(chunk: GPTModel, use_te: bool) -> None:
    """Megatron's `qk_layernorm` has another epsilon, and from 0.21 it needs a `q_lora_rank`."""
    norm, config = TENorm if use_te else LocalSpecProvider().layer_norm(rms_norm=True), chunk.config
    for layer in chunk.decoder.layers:
        for name, size in (
            ("q_layernorm", config.q_lora_rank),
            ("kv_layernorm", config.kv_lora_rank),
        ):
            if size is not None:
                module = norm(config=config, hidden_size=size, eps=_LATENT_EPSILON)
                setattr(layer.self_attention, name, module)


def _add_multipliers(chunk: GPTModel, checkpoint: Checkpoint) -> None:
    """Granite's. Folded into the weights, they would untie the embeddings."""
    config = checkpoint.config
    branches = [
        part for layer in chunk.decoder.layers for part in (layer.self_attention, layer.mlp)
    ]
    last_norm = [chunk.decoder.final_layernorm] if chunk.post_process else []
    for modules, factor in [
        ([chunk.embedding] if chunk.pre_process else [], config.get("embedding_multiplier", 1)),
        (branches, config.get("residual_multiplier", 1)),
        (last_norm, 1 / config.get("logits_scaling", 1)),
    ]:
        for module in modules if factor != 1 else []:
            module.register_forward_hook(functools.partial(_multiply, factor))


def _multiply(factor: float, module: object, inputs: object, output: Any) -> Any:
    """A module's output is a tensor, or a tensor and a bias that these models do not have."""
    return (output[0] * factor, *output[1:]) if isinstance(output, tuple) else output * factor
