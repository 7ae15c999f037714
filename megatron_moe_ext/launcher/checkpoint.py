"""A Hugging Face MoE checkpoint, read in Megatron's terms. Needs neither Megatron nor a rank."""

import json
import math
import re
from pathlib import Path
from typing import Any

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_json
from megatron_moe_ext.launcher.families import FAMILIES, OTHER_MODELS
from megatron_moe_ext.launcher.tensors import DTYPES, list_tensors
from megatron_moe_ext.models.shape import as_shape


class _Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MoeExtError(f"config.json has no {key}. Pass the model's complete config.")


def _without_nulls(values: dict[str, Any]) -> _Config:
    return _Config((key, value) for key, value in values.items() if value is not None)


class Checkpoint:
    """Opening one checks its config and lists its tensors.

    Attributes:
        tensors: Where each tensor is stored.
        needed: The names of those that play a part in the log-probs.
        transformer: Arguments for `TransformerConfig`, or for `MLATransformerConfig`.
        gpt: Arguments for `GPTModel`.
        yarn: Arguments for `YarnRotaryEmbedding`, or none for plain RoPE.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise MoeExtError(f"{folder} has no config.json. Pass a Hugging Face model folder.")
        self.folder, config = folder, read_json(folder / "config.json")
        kind = config.get("model_type") if isinstance(config, dict) else None
        if not isinstance(kind, str) or kind not in FAMILIES:
            raise MoeExtError(
                f"{folder}: model_type {kind!r:.60} is not supported by the launcher, which loads "
                f"{', '.join(FAMILIES)}. {OTHER_MODELS}"
            )
        self.family, self.shape = FAMILIES[kind], as_shape(folder)
        self.config = _Config({**self.family.defaults, **_without_nulls(config)})
        self.tensors = list_tensors(folder)
        self.needed = {name for name in self.tensors if not self._is_extra(name)}
        try:
            self._require_unquantized()
            self._require_supported()
            self.yarn = self._yarn() if self._rope_type == "yarn" else {}
            self.transformer = self._attention() | self._experts()
            self.gpt = self._embeddings()
        except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise MoeExtError(f"{folder}: {error}") from None

    def _is_extra(self, name: str) -> bool:
        """Draft (MTP) layers and cached RoPE tables play no part in the log-probs."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return name.endswith("inv_freq") or bool(layer and int(layer[1]) >= self.shape.num_layers)

    @property
    def _rope(self) -> _Config:
        """With the precedence that transformers gives to each place."""
        nested = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        return _Config(self.config | _without_nulls(nested))

    @property
    def _rope_type(self) -> Any:
        return self._rope.get("rope_type", self._rope.get("type", "default"))

    def _require_unquantized(self) -> None:
        packed = any(self.tensors[name].dtype not in DTYPES for name in self.needed)
        if packed or "quantization_config" in self.config:
            raise MoeExtError(
                "the launcher cannot reproduce quantized weights. Pass a bf16 copy. For block FP8, "
                "install accelerate, load the model in transformers with "
                "quantization_config=FineGrainedFP8Config(dequantize=True), and save it with "
                "save_pretrained."
            )

    def _require_supported(self) -> None:
        config, rope, topk = self.config, self._rope, self.shape.topk
        groups, picked = config.get("n_group", 1), config.get("topk_group", 1)
        sigmoid, latent = self.family.sigmoid, self.family.latent
        normalized, yarn = config.get("norm_topk_prob", False), self._rope_type == "yarn"
        values = rope | {
            "rope_type": self._rope_type,
            "num_experts_per_tok": topk,
            "topk_group": picked,
        }
        for setting, unsupported in {
            "hidden_act": config["hidden_act"] != "silu",
            "rope_type": self._rope_type not in ("default", "yarn"),
            "sliding_window": config.get("use_sliding_window") and "sliding_window" in config,
            # Megatron normalizes sigmoid scores unless there is only one, never normalizes a
            # single score, and ranks groups by their best topk / topk_group.
            "norm_topk_prob": sigmoid and not normalized,
            "num_experts_per_tok": topk == 1 and normalized,
            "topk_group": picked < groups and topk // picked != 2,
            "scoring_func": sigmoid and config.get("scoring_func", "sigmoid") != "sigmoid",
            "topk_method": sigmoid and config.get("topk_method", "noaux_tc") != "noaux_tc",
            # Megatron's latent attention has no setting for these.
            "rope_interleave": latent and not config.get("rope_interleave", True),
            "truncate": latent and yarn and not rope.get("truncate", True),
            "partial_rotary_factor": latent and rope.get("partial_rotary_factor", 1) != 1,
        }.items():
            if unsupported:
                value = json.dumps(values[setting])
                raise MoeExtError(
                    f"the launcher cannot reproduce {setting}={value:.60}. {OTHER_MODELS}"
                )

    def _yarn(self) -> dict[str, Any]:
        """Megatron scales cos and sin by `gain(mscale) / gain(mscale_all_dim)`, and latent
        attention's scores by `gain(mscale_all_dim) ** 2`."""
        config, rope, key = self.config, self._rope, "original_max_position_embeddings"
        original = config.get(key) or rope.get(key) or config["max_position_embeddings"]
        factor = rope.get("factor") or config["max_position_embeddings"] / original
        slope = 0.1 * math.log(max(factor, 1))

        def gain(mscale: float) -> float:
            return float(1 + slope * mscale)

        mscale, all_dim = rope.get("mscale", 0), rope.get("mscale_all_dim", 0)
        implied = gain(mscale) / gain(all_dim) if mscale and all_dim else gain(1)
        rotary_gain = rope.get("attention_factor", implied)
        if not slope and (factor < 1 or rotary_gain != 1):
            raise MoeExtError(
                f"the launcher cannot reproduce YaRN with factor={factor}. {OTHER_MODELS}"
            )
        return {
            "scaling_factor": factor,
            key: original,
            "beta_fast": rope.get("beta_fast") or 32,
            "beta_slow": rope.get("beta_slow") or 1,
            "mscale": (rotary_gain * gain(all_dim) - 1) / slope if slope else 1.0,
            "mscale_all_dim": all_dim,
            "correction_range_round_to_int": rope.get("truncate", True),
        }

    def _attention(self) -> dict[str, Any]:
        config, heads = self.config, self.config["num_attention_heads"]
        settings = {
            "num_layers": self.shape.num_layers,
            "hidden_size": config["hidden_size"],
            "num_attention_heads": heads,
            "layernorm_epsilon": config["rms_norm_eps"],
        }
        if not self.family.latent:
            return settings | {
                "num_query_groups": config.get("num_key_value_heads", heads),
                "kv_channels": config.get("head_dim", config["hidden_size"] // heads),
                "softmax_scale": config.get("attention_multiplier"),
                "qk_layernorm": "model.layers.0.self_attn.q_norm.weight" in self.tensors,
                "add_qkv_bias": "model.layers.0.self_attn.q_proj.bias" in self.tensors,
            }
        yarn = dict(self.yarn)
        yarn.pop("correction_range_round_to_int", None)
        return settings | {
            "num_query_groups": heads,
            "kv_channels": config["v_head_dim"],
            "q_lora_rank": config.get("q_lora_rank"),
            "kv_lora_rank": config["kv_lora_rank"],
            "qk_head_dim": config["qk_nope_head_dim"],
            "qk_pos_emb_head_dim": config["qk_rope_head_dim"],
            "v_head_dim": config["v_head_dim"],
            "rope_type": "yarn" if yarn else "rope",
            "rotary_base": self._rope["rope_theta"],
            "rotary_scaling_factor": yarn.pop("scaling_factor", 1.0),
            **yarn,
        }

    def _experts(self) -> dict[str, Any]:
        config, shape = self.config, self.shape
        width = config.get("moe_intermediate_size", config["intermediate_size"])
        settings = {
            "ffn_hidden_size": config["intermediate_size"],
            "moe_ffn_hidden_size": width,
            "num_moe_experts": shape.num_experts,
            "moe_router_topk": shape.topk,
            "moe_layer_freq": [int(n in shape.moe_layers) for n in range(shape.num_layers)],
            "moe_router_pre_softmax": not config.get("norm_topk_prob", False),
        }
        if config["model_type"] == "qwen2_moe":
            shared = config["shared_expert_intermediate_size"]
            settings.update(moe_shared_expert_intermediate_size=shared, moe_shared_expert_gate=True)
        if self.family.sigmoid:
            settings.update(
                moe_shared_expert_intermediate_size=width * config["n_shared_experts"] or None,
                moe_router_score_function="sigmoid",
                moe_router_topk_scaling_factor=config["routed_scaling_factor"],
                moe_router_enable_expert_bias=True,
                moe_router_bias_update_rate=0.0,  # frozen, as is usual in RL
            )
            if config.get("topk_group", 1) < config.get("n_group", 1):
                settings["moe_router_num_groups"] = config["n_group"]
                settings["moe_router_group_topk"] = config.get("topk_group", 1)
        return settings

    def _embeddings(self) -> dict[str, Any]:
        config = self.config
        return {
            "vocab_size": config["vocab_size"],
            "max_sequence_length": config["max_position_embeddings"],
            "position_embedding_type": "rope",
            "rotary_base": self._rope["rope_theta"],
            "rotary_percent": self._rope.get("partial_rotary_factor", 1.0),
            "share_embeddings_and_output_weights": config.get("tie_word_embeddings", False),
        }
