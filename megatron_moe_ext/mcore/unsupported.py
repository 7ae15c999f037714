"""Megatron settings under which the plugin would be wrong without an error."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, fields
from types import SimpleNamespace

from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_moe_ext.errors import MoeExtError

_Problems = Iterator[tuple[str, str]]


def _on(config: TransformerConfig, reasons: dict[str, str]) -> _Problems:
    return ((name, why) for name, why in reasons.items() if getattr(config, name, None))


def _graphs_cover_router(config: TransformerConfig) -> bool:
    legacy = getattr(config, "enable_cuda_graph", 0) or getattr(config, "external_cuda_graph", 0)
    if config.cuda_graph_impl == "none" and not legacy:
        return False
    scopes = getattr(config, "cuda_graph_modules", None) or config.cuda_graph_scope or ["all"]
    scopes = scopes.split(",") if isinstance(scopes, str) else scopes
    return not {getattr(scope, "name", scope) for scope in scopes} <= {"attn", "mlp", "mamba"}


def _any_use(config: TransformerConfig) -> _Problems:
    yield from _on(
        config,
        {
            "moe_training_matches_inference": "it takes another forward path",
            "moe_megakernel_backend": "it takes another forward path",
            "moe_shortcut_connection": "it takes another forward path",
        },
    )
    if getattr(config, "mlp_chunks_for_training", 1) > 1:
        yield "mlp_chunks_for_training", "it calls each router several times"
    if config.moe_expert_capacity_factor is not None:
        yield "moe_expert_capacity_factor", "it drops routed tokens before they can be counted"
    if _graphs_cover_router(config):
        yield "cuda_graph_impl", "a graph that covers the router skips Python (attention's is fine)"
    if (config.num_moe_experts or 0) > 2**15:
        yield "num_moe_experts", "expert ids are kept in 16 bits"


def _replay(config: TransformerConfig) -> _Problems:
    kinds = config.moe_router_load_balancing_type
    for kind in {"sinkhorn", "quantile_balancing"} & set(
        [kinds] if isinstance(kinds, str) else kinds
    ):
        yield f"moe_router_load_balancing_type={kind}", "that router ignores replayed routes"
    if getattr(config, "moe_expert_rank_capacity_factor", None) is not None:
        yield "moe_expert_rank_capacity_factor", "it drops routed tokens"


def _balancing(config: TransformerConfig) -> _Problems:
    backend = config.moe_flex_dispatcher_backend
    if config.moe_token_dispatcher_type == "flex" and backend not in ("deepep", "hybridep"):
        yield (
            f"moe_flex_dispatcher_backend={backend}",
            "its buffers are not known to take spare slots",
        )
    recipe = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    if config.fp8 and recipe not in ("blockwise", "tensorwise", "mxfp8"):
        yield f"fp8_recipe={recipe}", "its scaling history would belong to a slot, not to an expert"
    if (getattr(config, "expert_gtp_weight_remat_size", None) or 1) > 1:
        yield "expert_gtp_weight_remat_size", "each rank holds only a part of its experts"
    reasons = {
        "quantized weights cannot be replicated": "fp8_param fp4 quant_recipe use_kitchen",
        "it pads per home expert": "moe_router_padding_for_quantization moe_use_grouped_tensor",
        "experts are not separate parameters": "moe_single_grouped_weight moe_single_grouped_bias",
        "it drops routed tokens": "moe_expert_rank_capacity_factor",
        "it binds kernels to the home weights": "use_transformer_engine_op_fuser",
        "weight gradients come too late to be sent home": (
            "delay_wgrad_compute overlap_dispatch_backward_with_experts_wgrad"
        ),
        "it expects the same expert calls in every micro-batch": (
            "cpu_offloading fine_grained_activation_offloading moe_paged_stash"
        ),
        "the plan would make a token's sum depend on its batch": "batch_invariant_mode",
        "each rank holds only a part of its experts": "use_megatron_fsdp use_custom_fsdp",
        "it is a balancer itself": "moe_virtual_expert_load_balance",
    }
    yield from _on(config, {name: why for why, names in reasons.items() for name in names.split()})
    if getattr(config, "transformer_impl", None) == "inference_optimized":
        yield "transformer_impl=inference_optimized", "it switches dispatchers itself"


def _dumps(config: TransformerConfig) -> _Problems:
    yield from _on(config, {"overlap_moe_expert_parallel_comm": "it never calls a whole layer"})


def unknown_row_order(decoder: TransformerBlock, positions: Iterable[int]) -> Iterator[str]:
    """Under CP, the layers at these `positions` must get their tokens in `linear_cp_layout`.

    A `HybridModel` sees to that: it reorders them for attention, and back for an MoE layer.
    """
    config = decoder.config
    linear, attention = (
        getattr(config, f"{kind}_cp_layout", "zigzag") for kind in ("linear", "attention")
    )
    by_layer = getattr(decoder, "layer_cp_layouts", None)
    found = {attention} if by_layer is None else {by_layer[position] for position in positions}
    if config.context_parallel_size == 1:
        return
    if linear == "contiguous" and "G" in getattr(decoder, "layer_type_list", ()):
        yield (
            "megatron-moe-ext cannot run with linear_cp_layout=contiguous: Megatron's gated delta "
            "net takes its tokens to be in zigzag order, and computes a wrong result."
        )
    if found - {linear}:
        yield (
            "megatron-moe-ext cannot run with linear_cp_layout unlike attention_cp_layout: this "
            "model's routers may get their tokens in either order."
        )


def unsupported_settings(
    settings: TransformerConfig | Mapping[str, object],
    *,
    replay: bool = True,
    balancing: bool = False,
    dumps: bool = False,
) -> list[str]:
    """A sentence for each setting that rules out the wanted features. It needs no model.

    A mapping holds keys of `TransformerConfig` and of DDP's config, and may leave out defaults.
    """
    if isinstance(settings, Mapping):
        defaults = {f.name: f.default for f in fields(TransformerConfig) if f.default != MISSING}
        settings = SimpleNamespace(**defaults | dict(settings))
    return [
        f"{feature} cannot run with {setting}: {reason}."
        for feature, wanted, problems in [
            ("megatron-moe-ext", True, _any_use),
            ("Routing replay", replay, _replay),
            ("Balancing (spare_experts_per_rank)", balancing, _balancing),
            ("Dumping layers (dump_path)", dumps, _dumps),
        ]
        if wanted
        for setting, reason in problems(settings)
    ]


def refuse(problems: Iterable[str]) -> None:
    """Name them all at once, since each start of a job can cost an hour in a queue."""
    if lines := list(dict.fromkeys(problems)):
        remedy = "Change that setting." if len(lines) == 1 else "Change those settings."
        raise MoeExtError("\n".join([*lines, remedy]))


def require_supported(config: TransformerConfig, *, replay: bool) -> None:
    refuse(unsupported_settings(config, replay=replay))
