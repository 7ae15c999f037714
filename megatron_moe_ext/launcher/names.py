"""Which part of which Hugging Face tensor each Megatron weight holds, for loading and export."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.utils import unwrap_model

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.families import OTHER_MODELS

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

# Megatron's name: the checkpoint's name, and the axis that TP cuts.
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": (EMBEDDING, 0),
    "decoder.final_layernorm.weight": ("model.norm.weight", None),
    "output_layer.weight": (HEAD, 0),
}
_IN_LAYER = {
    "input_layernorm.weight": ("input_layernorm.weight", None),
    "pre_mlp_layernorm.weight": ("post_attention_layernorm.weight", None),
    # Transformer Engine keeps a norm in the linear after it.
    "self_attention.linear_qkv.layer_norm_weight": ("input_layernorm.weight", None),
    "mlp.linear_fc1.layer_norm_weight": ("post_attention_layernorm.weight", None),
    "self_attention.q_layernorm.weight": ("self_attn.q_norm.weight", None),
    "self_attention.k_layernorm.weight": ("self_attn.k_norm.weight", None),
    "self_attention.linear_proj.weight": ("self_attn.o_proj.weight", 1),
    "mlp.router.expert_bias": ("mlp.gate.e_score_correction_bias", None),
    "mlp.shared_experts.gate_weight": ("mlp.shared_expert_gate.weight", None),
}
_IN_LATENT_LAYER = _IN_LAYER | {
    "self_attention.linear_q_proj.weight": ("self_attn.q_proj.weight", 0),
    "self_attention.linear_q_down_proj.weight": ("self_attn.q_a_proj.weight", 0),
    "self_attention.q_layernorm.weight": ("self_attn.q_a_layernorm.weight", None),
    "self_attention.linear_q_up_proj.weight": ("self_attn.q_b_proj.weight", 0),
    "self_attention.linear_kv_down_proj.weight": ("self_attn.kv_a_proj_with_mqa.weight", 0),
    "self_attention.kv_layernorm.weight": ("self_attn.kv_a_layernorm.weight", None),
    "self_attention.linear_kv_up_proj.weight": ("self_attn.kv_b_proj.weight", 0),
}
_MLP = re.compile(
    r"mlp\.(?P<owner>shared_experts\.|experts\.(?:local_experts\.(?P<local>\d+)\.)?)?"
    r"linear_fc(?P<fc>[12])\.weight(?P<grouped>\d*)"
)


class Piece(NamedTuple):
    """`tensor[where]` of the checkpoint's tensor `name` has the elements of `view`, in order."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    where: tuple[slice, ...]
    view: torch.Tensor  # shares the model's memory


def list_pieces(chunks: Sequence[Any], checkpoint: Checkpoint) -> list[Piece]:
    """This rank's pieces, checked against the checkpoint. The chunks may be wrapped."""
    pieces: list[Piece] = []
    for chunk in map(unwrap_model, chunks):
        biases = [item for item in chunk.named_buffers() if item[0].endswith(".expert_bias")]
        for name, weight in [*chunk.named_parameters(), *biases]:
            pieces += _pieces(chunk, checkpoint, name, weight.detach())
    for name, shape, *_ in pieces:
        if name not in checkpoint.tensors:
            raise MoeExtError(
                f"{checkpoint.folder} has no tensor {name}. Pass a complete checkpoint."
            )
        if (stored := checkpoint.tensors[name].shape) != shape:
            raise MoeExtError(
                f"{checkpoint.folder}: the weights for {name} have shape {stored} where the config "
                f"gives {shape}. Pass their own config."
            )
    return pieces


def _cut(
    name: str, view: torch.Tensor, axis: int | None, group: dist.ProcessGroup | None = None
) -> Piece:
    """`view` as this rank's share of a tensor that `group`, by default TP, cuts along `axis`."""
    shape, index = list(view.shape), [slice(0, size) for size in view.shape]
    if axis is not None:
        group, size = group or mpu.get_tensor_model_parallel_group(), shape[axis]
        shape[axis] *= group.size()
        index[axis] = slice(size * group.rank(), size * (group.rank() + 1))
    return Piece(name, tuple(shape), tuple(index), view)


def _pieces(
    chunk: GPTModel, checkpoint: Checkpoint, name: str, weight: torch.Tensor
) -> Iterator[Piece]:
    if name in _OUTSIDE_LAYERS:
        stored, axis = _OUTSIDE_LAYERS[name]
        if stored in (EMBEDDING, HEAD) and chunk.share_embeddings_and_output_weights:
            if HEAD in checkpoint.tensors:  # a tied checkpoint may hold both copies
                yield _cut(HEAD, weight, axis)
            stored = EMBEDDING
        yield _cut(stored, weight, axis)
        return
    _, _, local, name = name.split(".", 3)
    layer = chunk.decoder.layers[int(local)]
    prefix = f"model.layers.{layer.layer_number - 1}."
    table = _IN_LATENT_LAYER if checkpoint.family.latent else _IN_LAYER
    if name in table:
        stored, axis = table[name]
        owner = layer.get_submodule(name.rpartition(".")[0])
        if "_down_proj" in name and not isinstance(owner, ColumnParallelLinear):
            axis = None  # Transformer Engine's is whole on every rank
        yield _cut(prefix + stored, weight, axis)
    elif name == "mlp.router.weight":
        names = [prefix + stored for stored in checkpoint.family.router]
        yield _cut(next((n for n in names if n in checkpoint.tensors), names[0]), weight, None)
    elif name.startswith("self_attention.linear_qkv."):
        yield from _qkv(chunk, f"{prefix}self_attn.{{}}_proj.{name.rpartition('.')[2]}", weight)
    elif match := _MLP.fullmatch(name):
        yield from _mlp(checkpoint, prefix, match, weight)
    else:
        raise MoeExtError(f"The checkpoint has no name for Megatron's {name}. {OTHER_MODELS}")


def _qkv(chunk: GPTModel, pattern: str, weight: torch.Tensor) -> Iterator[Piece]:
    """Megatron stacks q, k and v within each query group."""
    config = chunk.config
    heads = config.num_attention_heads // config.num_query_groups
    rows = [heads * config.kv_channels, config.kv_channels, config.kv_channels]
    # Each is [groups, rows, ...], which no view can flatten.
    for letter, view in zip(
        "qkv", weight.unflatten(0, (-1, sum(rows))).split(rows, 1), strict=True
    ):
        yield _cut(pattern.format(letter), view.to("meta").flatten(0, 1), 0)._replace(view=view)


def _mlp(
    checkpoint: Checkpoint, prefix: str, match: re.Match[str], weight: torch.Tensor
) -> Iterator[Piece]:
    family, experts, first = checkpoint.family, checkpoint.shape.num_experts, match["fc"] == "1"
    # The first linear holds gate on up, and TP cuts each on its own.
    views, axis, which = (weight.chunk(2), 0, slice(2)) if first else ([weight], 1, slice(2, 3))
    if not (local := match["local"] or match["grouped"]):
        owner = family.shared if match["owner"] else "mlp"
        for view, name in zip(views, ("gate_proj", "up_proj", "down_proj")[which], strict=True):
            yield _cut(f"{prefix}{owner}.{name}.weight", view, axis)
        return
    ep, etp = mpu.get_expert_model_parallel_group(), mpu.get_expert_tensor_parallel_group()
    expert = ep.rank() * experts // ep.size() + int(local)
    fused = [prefix + pair[0 if first else 1] for pair in family.fused]
    stored = next((name for name in fused if name in checkpoint.tensors), None)
    for half, (view, name) in enumerate(zip(views, family.projections[which], strict=True)):
        piece = _cut(f"{prefix}{family.expert.format(expert)}.{name}.weight", view, axis, etp)
        if stored is not None:  # [experts, rows of gate and up or of down, columns]
            (height, width), (rows, columns) = piece.shape, piece.where
            rows = slice(half * height + rows.start, half * height + rows.stop)
            index = (slice(expert, expert + 1), rows, columns)
            piece = Piece(stored, (experts, len(views) * height, width), index, view)
        yield piece
