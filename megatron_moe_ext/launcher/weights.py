"""Copying Hugging Face weights into this rank's part of a Megatron model."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.families import OTHER_MODELS
from megatron_moe_ext.launcher.names import EMBEDDING, HEAD, list_pieces
from megatron_moe_ext.launcher.world import failing_together, from_every_rank


def load_weights(chunks: Sequence[Any], checkpoint: Checkpoint) -> None:
    """Fill the chunks. Collective, to prove that no tensor was left out."""
    for module in (module for chunk in chunks for module in chunk.modules()):
        if getattr(module, "expert_bias", None) is not None:
            module.expert_bias.data = module.expert_bias.float()  # even in a bf16 model
    file = functools.cache(lambda path: safe_open(path, "pt"))

    def read(name: str, index: tuple[slice, ...]) -> torch.Tensor:
        return file(checkpoint.tensors[name].path).get_slice(name)[index]

    tied = checkpoint.gpt["share_embeddings_and_output_weights"]
    with failing_together():
        pieces = list_pieces(chunks, checkpoint)
        for name, _, index, view in pieces:
            part = read(name, index)
            if tied and name == HEAD and not (part == read(EMBEDDING, index)).all():
                raise MoeExtError(
                    f"{checkpoint.folder}: config.json ties {HEAD} to {EMBEDDING}, but they "
                    "differ. Set tie_word_embeddings to false."
                )
            view.copy_(part.reshape(view.shape))
    if unused := checkpoint.needed.difference(*from_every_rank({piece.name for piece in pieces})):
        raise MoeExtError(
            f"{checkpoint.folder}: the launcher has no place for the tensor {min(unused)}, so it "
            f"cannot reproduce this model. {OTHER_MODELS}"
        )
