"""A drop-in for ms-swift's `swift.megatron.utils.router_replay_utils`.

It drives Megatron's own `RouterReplay`. Build the model with `moe_enable_routing_replay`, before
any other model in the process, and without `moe_router_fusion`. As in ms-swift, the caller switches
to `REPLAY_BACKWARD` after each forward and clears the indices after each pass. MTP routers get no
routes, so leave their action unset. It gets no token ids, so it makes none of a step's checks.

`tf_config` is the model's `TransformerConfig`, and `vp_rank` selects a VPP chunk.

Shapes: b batch, S tokens, s tokens after the CP and SP slices, R = s * b router rows (sequence
first), L this rank's MoE layers over all its VPP chunks, K experts per token, E experts.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows, Shard, packed_index
from megatron_moe_ext.mcore.plugin import apply_patches
from megatron_moe_ext.mcore.unsupported import require_supported

__all__ = [
    "RouterReplayHelper",
    "apply_router_replay_patch",
    "get_local_layer_range",
    "get_local_topk_idx_for_current_rank",
    "get_moe_num_layers_to_build",
    "get_router_replay_data",
    "is_moe_layer",
    "set_router_replay_data",
]


def is_moe_layer(tf_config: TransformerConfig, layer_idx: int) -> bool:
    """Whether the decoder layer `layer_idx`, counted from 0 over the whole model, has experts."""
    match getattr(tf_config, "moe_layer_freq", None):
        case int(step) if step > 0:
            return layer_idx % step == 0
        case [*pattern]:
            return bool(pattern[layer_idx] == 1)
        case other:
            raise MoeExtError(
                f"moe_layer_freq is {other!r}. Set a whole number from 1, or a list with 0 or 1 "
                "for each layer."
            )


def _stages(config: TransformerConfig) -> range:
    return range(config.virtual_pipeline_model_parallel_size or 1)


def _layers(config: TransformerConfig, stage: int, pp_rank: int | None = None) -> range:
    """The decoder layers of one chunk."""
    if stage not in _stages(config):
        raise MoeExtError(
            f"There is no VPP chunk {stage}: a rank has {len(_stages(config))}. "
            "Pass the chunk's vp_stage."
        )
    vp_stage = stage if config.virtual_pipeline_model_parallel_size else None
    if layout := config.pipeline_model_parallel_layout:  # Megatron's functions drop pp_rank here
        first = layout.get_layer_offset(vp_stage=vp_stage, pp_rank=pp_rank)
        count = layout.get_num_layers_to_build(vp_stage=vp_stage, pp_rank=pp_rank)
    else:
        first = get_transformer_layer_offset(config, vp_stage, pp_rank)
        count = get_num_layers_to_build(config, vp_stage, pp_rank)
    return range(first, first + count)


def _local_moe_layers(config: TransformerConfig) -> list[int]:
    layers = [number for stage in _stages(config) for number in _layers(config, stage)]
    return [number for number in layers if is_moe_layer(config, number)]


def get_moe_num_layers_to_build(
    tf_config: TransformerConfig, vp_stage: int | None = None, pp_rank: int | None = None
) -> int:
    """The number of MoE layers in one chunk: by default the first one of this rank."""
    return sum(is_moe_layer(tf_config, n) for n in _layers(tf_config, vp_stage or 0, pp_rank))


def get_local_layer_range(
    tf_config: TransformerConfig, vp_rank: int | None = None, only_moe_layer: bool = True
) -> tuple[int, int]:
    """How many layers this rank has before one chunk (by default its first), and in it."""

    def count(stage: int) -> int:
        if only_moe_layer:
            return get_moe_num_layers_to_build(tf_config, stage)
        return len(_layers(tf_config, stage))

    return sum(map(count, range(vp_rank or 0))), count(vp_rank or 0)


def _checked_ids(ids: object, config: TransformerConfig, name: str) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor) or ids.ndim != 4 or ids.shape[3] != config.moe_router_topk:
        raise MoeExtError(
            f"{name} is {getattr(ids, 'shape', type(ids).__name__)}. Pass a tensor of shape "
            f"[batch, tokens, layers, {config.moe_router_topk}]."
        )
    numeric = not (ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool)
    if not numeric or torch.iinfo(ids.dtype).max < config.num_moe_experts - 1:
        raise MoeExtError(
            f"{name} is {ids.dtype}, which does not hold the ids of {config.num_moe_experts} "
            "experts. Keep them in int16 or wider from the engine on."
        )
    # Torch has few kernels for the wider unsigned types.
    return ids if ids.is_signed() or ids.dtype == torch.uint8 else ids.long()


def get_local_topk_idx_for_current_rank(
    global_topk_idx: torch.Tensor | None,
    tf_config: TransformerConfig,
    packed_seq_params: PackedSeqParams | None = None,
    cp_partition_mode: str = "zigzag",
) -> torch.Tensor | None:
    """This rank's part `[b, s, L, K]` of `[b, S, layers, K]`.

    `global_topk_idx` is laid out like the batch before its CP slice. It has a row for every layer,
    or for the MoE layers only. Without SP, every TP rank keeps all tokens. `cp_partition_mode` is
    `zigzag` or `contiguous`.
    """
    if global_topk_idx is None:
        return None
    ids = _checked_ids(global_topk_idx, tf_config, "global_topk_idx")
    moe_layers = [n for n in range(tf_config.num_layers) if is_moe_layer(tf_config, n)]
    columns = _local_moe_layers(tf_config)
    if ids.shape[2] == len(moe_layers):
        columns = [moe_layers.index(number) for number in columns]
    elif ids.shape[2] != tf_config.num_layers:
        raise MoeExtError(
            f"global_topk_idx has {ids.shape[2]} layers, but the model has {tf_config.num_layers}, "
            f"{len(moe_layers)} of them MoE. Pass one row per layer or one per MoE layer."
        )
    tokens = _local_tokens(ids.shape[1], tf_config, packed_seq_params, cp_partition_mode)
    return ids[:, tokens.to(ids.device)[:, None], tokens.new_tensor(columns, device=ids.device)]


def _local_tokens(
    width: int, config: TransformerConfig, packed: PackedSeqParams | None, cp_mode: str
) -> torch.Tensor:
    """`[s]`: the places in a row of `width` tokens that reach this rank's routers."""
    if cp_mode not in ("zigzag", "contiguous"):
        raise MoeExtError(f"cp_partition_mode is {cp_mode!r}. Pass 'zigzag' or 'contiguous'.")
    cp, tp = mpu.get_context_parallel_group(), mpu.get_tensor_model_parallel_group()
    sp_size, sp_rank = (tp.size(), tp.rank()) if config.sequence_parallel else (1, 0)
    shard = Shard(cp.size(), cp.rank(), sp_size, sp_rank, cp_mode == "contiguous")
    spans = [width]
    if shard.cp_size > 1 and packed is not None and packed.cu_seqlens_q is not None:
        padded = packed.cu_seqlens_q_padded
        spans = (packed.cu_seqlens_q if padded is None else padded).diff().tolist()
    if sum(spans) != width or width % (shard.cp_size * shard.sp_size):
        raise MoeExtError(
            f"global_topk_idx has {width} tokens in a row, which does not fit a batch of "
            f"{sum(spans)} cut by CP {shard.cp_size} and SP {shard.sp_size}. Pad it like input_ids."
        )
    return torch.from_numpy(Rows(packed_index(spans, spans, shard), spans, shard).offset)


def _span(config: TransformerConfig, vp_rank: int | None) -> slice:
    """One chunk's place among this rank's MoE layers. None stands for all chunks."""
    if vp_rank is None:
        return slice(0, len(_local_moe_layers(config)))
    offset, count = get_local_layer_range(config, vp_rank)
    return slice(offset, offset + count)


def _replays(config: TransformerConfig, vp_rank: int | None) -> list[RouterReplay]:
    """The `RouterReplay` of each router in the span, where they can do their work."""
    require_supported(config, replay=True)
    if config.moe_router_fusion:
        raise MoeExtError(
            "The fused router skips Megatron's RouterReplay. Turn moe_router_fusion off, or use "
            "moe.replay."
        )
    span = _span(config, vp_rank)
    replays = list(RouterReplay.global_router_replay_instances[span])
    numbers = [number + 1 for number in _local_moe_layers(config)[span]]
    # They know their layer from megatron-core 0.19 on.
    found = [getattr(r, "layer_number", None) or n for r, n in zip(replays, numbers, strict=False)]
    if found != numbers:
        raise MoeExtError(
            "Megatron's RouterReplay objects are not those of the layers in moe_layer_freq. Build "
            "this model first, with moe_enable_routing_replay, or use moe.replay."
        )
    return replays


def get_router_replay_data(
    tf_config: TransformerConfig, vp_rank: int | None = None
) -> torch.Tensor:
    """What one chunk recorded last: `[1, R, layers, K]`, uint8 up to 256 experts and else int32.

    Under VPP it needs `vp_rank`.
    """
    if vp_rank is None and len(_stages(tf_config)) > 1:
        raise MoeExtError(
            "VPP chunks last recorded different micro-batches. Pass a chunk's vp_stage as vp_rank."
        )
    recorded = [replay.recorded_topk_idx for replay in _replays(tf_config, vp_rank)]
    if any(ids is None for ids in recorded):
        raise MoeExtError("A router has recorded nothing. Run a forward with the RECORD action.")
    dtype = torch.uint8 if tf_config.num_moe_experts <= 256 else torch.int32
    if not recorded:  # a chunk of dense layers
        return torch.empty((1, 0, 0, tf_config.moe_router_topk), dtype=dtype)
    return torch.stack([ids.to(dtype) for ids in recorded], dim=1)[None]


def set_router_replay_data(
    layers_topk_idx: torch.Tensor, tf_config: TransformerConfig, vp_rank: int | None = None
) -> None:
    """Give the routers `[b, s, L, K]` for their next forward.

    Without `vp_rank`, whichever chunk runs next gets its layers. With it, a tensor of just that
    chunk's layers is taken too. Rows with -1 or a repeated id, such as padding, take the
    router's own top-k, and recompute repeats that choice. Too few rows raise an error, as does a
    type that cannot hold every expert's id.
    """
    ids = _checked_ids(layers_topk_idx, tf_config, "layers_topk_idx")
    replays, local = _replays(tf_config, vp_rank), len(_local_moe_layers(tf_config))
    if ids.shape[2] == local:
        ids = ids[:, :, _span(tf_config, vp_rank)]
    elif ids.shape[2] != len(replays):
        raise MoeExtError(
            f"layers_topk_idx has {ids.shape[2]} layers, but this rank has {local} MoE layers. "
            "Pass the result of get_local_topk_idx_for_current_rank or get_router_replay_data."
        )
    if ids.numel() and (highest := int(ids.max())) >= tf_config.num_moe_experts:
        raise MoeExtError(
            f"layers_topk_idx holds expert {highest}, but the model has "
            f"{tf_config.num_moe_experts}. Pass logical expert ids from this model."
        )
    by_layer = ids.to(torch.cuda.current_device()).permute(2, 1, 0, 3).flatten(1, 2).long()
    for replay, target in zip(replays, by_layer, strict=True):
        replay.target_topk_idx = target
        replay.get_replay_topk = _FirstUse(replay, target)


@dataclass(eq=False)
class _FirstUse:
    """Stands in for one call of `get_replay_topk`, to complete a new target with the own top-k.

    Only then does the target join the queue for recompute, so a chunk that does not run gets no
    entry, and recompute cannot fill a missing route differently.
    """

    replay: RouterReplay
    target: torch.Tensor  # [R, K]

    def __call__(
        self,
        scores: torch.Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        default_compute_topk: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`scores` is `[R, E]`. Returns the chosen scores and experts, both `[R, K]`."""
        replay, ids = self.replay, self.target
        if replay.target_topk_idx is not ids:  # cleared, or set by Megatron's own call since
            del replay.get_replay_topk
        elif replay.router_replay_action == RouterReplayAction.REPLAY_FORWARD:
            if len(ids) != len(scores):
                raise MoeExtError(
                    f"The router got {len(scores)} tokens, but routes for {len(ids)}. Pad them "
                    "like input_ids, and slice them with get_local_topk_idx_for_current_rank."
                )
            ordered = ids.sort(dim=1).values
            routed = (ordered[:, :1] >= 0) & (ordered.diff(dim=1) != 0).all(dim=1, keepdim=True)
            _, own = default_compute_topk(scores.detach(), topk, num_groups, group_topk)
            replay.set_target_indices(torch.where(routed, ids, own).contiguous())
            del replay.get_replay_topk
        stock = type(replay).get_replay_topk
        return stock(replay, scores, topk, num_groups, group_topk, default_compute_topk)


def _has_action(config: TransformerConfig, vp_rank: int | None, action: RouterReplayAction) -> bool:
    replays = RouterReplayHelper.get_micro_batch_router_list(config, vp_rank)
    return bool(replays) and replays[0].router_replay_action == action


class RouterReplayHelper:
    """The routers of the VPP chunk `vp_rank`, or without it of all chunks on this rank."""

    @staticmethod
    def get_micro_batch_router_list(
        tf_config: TransformerConfig, vp_rank: int | None = None
    ) -> list[RouterReplay]:
        """Their `RouterReplay` objects, in layer order."""
        return list(RouterReplay.global_router_replay_instances[_span(tf_config, vp_rank)])

    @staticmethod
    def is_r2_record_action(tf_config: TransformerConfig, vp_rank: int | None = None) -> bool:
        """Whether their action is `RECORD`."""
        return _has_action(tf_config, vp_rank, RouterReplayAction.RECORD)

    @staticmethod
    def is_replay_forward_action(tf_config: TransformerConfig, vp_rank: int | None = None) -> bool:
        """Whether their action is `REPLAY_FORWARD`."""
        return _has_action(tf_config, vp_rank, RouterReplayAction.REPLAY_FORWARD)

    @staticmethod
    def is_replay_backward_action(tf_config: TransformerConfig, vp_rank: int | None = None) -> bool:
        """Whether their action is `REPLAY_BACKWARD`."""
        return _has_action(tf_config, vp_rank, RouterReplayAction.REPLAY_BACKWARD)


def apply_router_replay_patch() -> None:
    """Call `apply_patches()`, which also fixes the dispatcher's token count under replay."""
    apply_patches()
