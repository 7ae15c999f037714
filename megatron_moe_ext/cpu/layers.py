"""What Megatron's local layers lack without Transformer Engine.

That is norms under SP, and attention that is packed, under CP or multi-latent. It is plain torch,
so it also serves a GPU that has no Transformer Engine. Plain causal attention builds no
scores or mask of a long sequence's length squared. CP gives the right result, and saves no work.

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

_SHORT = 512  # tokens up to which Megatron's own attention runs wherever it can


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
    attention_mask: torch.Tensor | None,
    *args: Any,
    packed_seq_params: PackedSeqParams | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    """Causal attention, `[s, b, h * d]`. Query `[s, b, h, d]`, key and value `[s, b, g, d]`.

    None of them has b when packed.
    """
    packed, cp_size = packed_seq_params, self.config.context_parallel_size
    settings = ("window_size", "attn_logit_softcapping", "apply_query_key_layer_scaling")
    special = next((name for name in settings if getattr(self.config, name, None)), None)
    causal = self.softmax_offset is None and "causal" in self.attn_mask_type.name
    dropout = self.attention_dropout.p if self.training else 0.0
    if packed is None and cp_size == 1:
        given = attention_mask is not None or kwargs.get("attention_bias") is not None
        if special or not causal or given or dropout or not _SHORT < len(query) == len(key):
            return attend(self, query, key, value, attention_mask, *args, **kwargs)
    if special:
        raise MoeExtError(f"{special} with CP or packing needs Transformer Engine.")
    if not causal:
        raise MoeExtError("Only plain causal attention runs with CP or packing on local layers.")

    parts, lengths = [query, key, value], [len(query) * cp_size]
    if packed is not None:
        parts, bounds = [part[:, None] for part in parts], packed.cu_seqlens_q_padded
        lengths = (packed.cu_seqlens_q if bounds is None else bounds).diff().tolist()
    if cp_size > 1:
        contiguous = getattr(self.config, "attention_cp_layout", None) == "contiguous"
        shards = [Shard(cp_size, rank, contiguous_cp=contiguous) for rank in range(cp_size)]
        # [cp_size, s]: each rank's tokens by their place in the whole stream.
        places = np.stack([cp_positions(lengths, shard) for shard in shards])
        order = torch.from_numpy(places).to(query.device)
        whole = tensor_parallel.gather_from_sequence_parallel_region(
            torch.cat([part.flatten(2) for part in parts], dim=2),
            group=parallel_state.get_context_parallel_group(),
        )[order.flatten().argsort()]
        flat = whole.split([part.shape[2] * part.shape[3] for part in parts], dim=2)
        parts = [new.unflatten(2, old.shape[2:]) for new, old in zip(flat, parts, strict=True)]
    sequences = zip(*(part.split(lengths) for part in parts), strict=True)
    context = torch.cat([_causal(q, k, v, self.softmax_scale, dropout) for q, k, v in sequences])
    if cp_size > 1:
        context = context[order[parallel_state.get_context_parallel_rank()]]
    return context.flatten(2 if packed is None else 1)


def _causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, dropout: float
) -> torch.Tensor:
    """`[s, b, h, d]` for whole sequences."""
    # Torch builds all the scores unless the three have one number of heads, and one head size.
    heads, size = query.shape[2], max(key.shape[3], value.shape[3])
    q, k, v = (
        torch.nn.functional.pad(part, (0, size - part.shape[3]))
        .repeat_interleave(heads // part.shape[2], dim=2)
        .permute(1, 2, 0, 3)
        for part in (query, key, value)
    )
    context = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=True, scale=scale
    )
    return context.permute(2, 0, 1, 3)[..., : value.shape[3]]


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
