"""What Megatron's local layers lack without Transformer Engine.

That is norms under SP, and attention that is packed, under CP or multi-latent. It is plain torch,
so it also serves a GPU that has no Transformer Engine. Attention builds its whole mask: it is for
correctness, not for long sequences.

Shapes: s local tokens, b batch, h query heads, g key groups, d head size, c channels.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE, TENorm
from megatron.core.models import backends
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import (
    TransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Shard, cp_positions
from megatron_moe_ext.overrides import Overrides


def _without(config: TransformerConfig, **changes: object) -> TransformerConfig:
    config = copy.copy(config)
    vars(config).update(changes)
    return config


def _new_norm(
    new: Callable[..., Any], cls: type, config: TransformerConfig, *args: Any, **kwargs: Any
) -> Any:
    norm = new(cls, _without(config, sequence_parallel=False), *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel  # sums its gradient over TP
    return norm.to(config.params_dtype)


def _init_attention(
    init: Callable[..., None],
    self: DotProductAttention,
    config: TransformerConfig,
    *args: Any,
    k_channels: int | None = None,
    v_channels: int | None = None,
    **kwargs: Any,
) -> None:
    """Multi-latent attention gives its keys and its values a head size each."""
    # Megatron takes the default softmax scale from kv_channels, and the output's width too.
    plain = _without(config, context_parallel_size=1, kv_channels=k_channels or config.kv_channels)
    init(self, plain, *args, **kwargs)
    self.config = config
    if v_channels is not None:
        self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition


def _attend(
    attend: Callable[..., torch.Tensor],
    self: DotProductAttention,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    packed_seq_params: PackedSeqParams | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    """Causal attention, `[s, b, h * d]`. Query `[s, b, h, d]`, key and value `[s, b, g, d]`.

    None of them has b when packed.
    """
    packed, cp_size = packed_seq_params, self.config.context_parallel_size
    if packed is None and cp_size == 1:
        return attend(self, query, key, value, *args, **kwargs)
    for setting in ("window_size", "attn_logit_softcapping", "apply_query_key_layer_scaling"):
        if getattr(self.config, setting, None):
            raise MoeExtError(f"{setting} with CP or packing needs Transformer Engine.")
    if self.softmax_offset is not None or "causal" not in self.attn_mask_type.name:
        raise MoeExtError("Only plain causal attention runs with CP or packing on local layers.")

    bounds = [0, len(query) * cp_size]
    if packed is not None:
        query, key, value = query[:, None], key[:, None], value[:, None]
        spans = packed.cu_seqlens_q_padded
        bounds = (packed.cu_seqlens_q if spans is None else spans).tolist()
    contiguous = getattr(self.config, "attention_cp_layout", None) == "contiguous"
    shards = [Shard(cp_size, rank, contiguous_cp=contiguous) for rank in range(cp_size)]
    # [cp_size, s]: each rank's tokens by their place in the whole stream.
    places = np.stack([cp_positions(np.diff(bounds).tolist(), shard) for shard in shards])
    order = torch.from_numpy(places).to(query.device)
    sequence = torch.bucketize(order, order.new_tensor(bounds), right=True)
    rank = parallel_state.get_context_parallel_rank()
    visible = (order.flatten() <= order[rank, :, None]) & (
        sequence.flatten() == sequence[rank, :, None]
    )
    key, value = tensor_parallel.gather_from_sequence_parallel_region(
        torch.cat([key, value], dim=-1), group=parallel_state.get_context_parallel_group()
    ).split([key.shape[-1], value.shape[-1]], dim=-1)
    query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
    context = torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=visible,
        dropout_p=self.attention_dropout.p if self.training else 0.0,
        scale=self.softmax_scale,
        enable_gqa=True,
    )
    return context.permute(2, 0, 1, 3).flatten(2 if packed is None else 1)


def _init_latent_attention(
    init: Callable[..., None], self: MLASelfAttention, *args: Any, **kwargs: Any
) -> None:
    init(self, *args, **kwargs)
    down = getattr(self, "linear_kv_down_proj", None)
    if isinstance(down, ColumnParallelLinear) and down.sequence_parallel:
        down.register_forward_hook(_split_by_tokens)


def _split_by_tokens(
    down: ColumnParallelLinear, inputs: object, output: tuple[torch.Tensor, None]
) -> tuple[torch.Tensor, None]:
    """From `[s * tp, b, c / tp]` to `[s, b, c]`, which is what Transformer Engine's layer gives.

    All heads share the rotary key. Given c / tp channels, Megatron does not sum its gradient over
    TP, and so loses that of the other ranks' heads.
    """
    whole = tensor_parallel.gather_from_tensor_model_parallel_region(output[0], down.tp_group)
    return tensor_parallel.scatter_to_sequence_parallel_region(whole, down.tp_group), output[1]


@functools.cache
def complete_local_layers() -> None:
    overrides = Overrides()
    norm = backends.LocalSpecProvider().layer_norm(rms_norm=True)
    overrides.wrap(norm, "__new__", _new_norm)
    overrides.wrap(DotProductAttention, "__init__", _init_attention)
    overrides.wrap(DotProductAttention, "forward", _attend)
    overrides.wrap(MLASelfAttention, "__init__", _init_latent_attention)
    if HAVE_TE:
        return
    # Names that Megatron uses even where their import from Transformer Engine failed.
    vars(moe_utils).setdefault("te_general_gemm", None)
    vars(multi_latent_attention).update(HAVE_TE=False, QuantizedTensor=())  # for isinstance
    overrides.wrap(TENorm, "__new__", lambda _, cls, *args, **kw: norm(*args, **kw))
    mtp = vars(multi_token_prediction)
    if "is_inference_column_parallel_linear" in mtp:
        mtp["is_inference_column_parallel_linear"] = lambda module: False
