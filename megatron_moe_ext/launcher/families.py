"""The model types that the launcher loads, and how they differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The launcher grows no further by hand.
OTHER_MODELS = (
    "The plugin itself has no such limit: attach it in your own trainer (docs/guide/loop.md), and "
    "diagnose the routes there (docs/guide/stops.md)."
)


@dataclass(frozen=True)
class Family:
    """Tensor names are below `model.layers.N`. Of several, a checkpoint has one."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    expert: str = "mlp.experts.{}"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # All experts in two tensors: gate stacked on up, and down.
    fused: tuple[tuple[str, str], ...] = (("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),)
    shared: str = "mlp.shared_experts"
    sigmoid: bool = False  # DeepSeek-V3's router, with a bias and groups
    latent: bool = False  # multi-latent attention
    defaults: Mapping[str, Any] = field(default_factory=dict)  # those of transformers


_NORMALIZED = {"norm_topk_prob": True}
_DEEPSEEK = Family(
    sigmoid=True, latent=True, defaults=_NORMALIZED | {"n_group": 8, "topk_group": 4}
)
FAMILIES = {
    "qwen3_moe": Family(),
    "qwen2_moe": Family(shared="mlp.shared_expert"),
    "glm4_moe": Family(sigmoid=True, defaults=_NORMALIZED | {"partial_rotary_factor": 0.5}),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "mixtral": Family(
        router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
        expert="block_sparse_moe.experts.{}",
        projections=("w1", "w3", "w2"),
        defaults=_NORMALIZED | {"use_sliding_window": True},
    ),
    "granitemoe": Family(
        router=("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
        fused=(
            ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
            ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
        ),
        defaults=_NORMALIZED | {"attention_multiplier": 1.0},
    ),
}
