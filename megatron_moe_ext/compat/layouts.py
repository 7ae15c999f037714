"""A `token_index` for batches that `packed_seq_params` does not describe."""

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import as_array
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Shard, cp_positions

__all__ = ["index_from_mask"]


def index_from_mask(
    mask: ArrayLike, *, cp_size: int = 1, cp_rank: int = 0, contiguous_cp: bool = False
) -> np.ndarray:
    """This rank's `token_index`, from a mask of the real tokens before the CP slice.

    Args:
        mask: `[batch, tokens]`, or `[tokens]` for one packed row. Read row by row, its set places
            are the sequences' tokens in order. Padding may be anywhere.
        cp_size: The ranks that share each row.
        cp_rank: This rank's place among them.
        contiguous_cp: Each rank keeps one slice of a row, instead of two in zigzag order.
    """
    real = np.atleast_2d(as_array(mask))
    if real.ndim != 2 or not ((real == 0) | (real == 1)).all():
        raise MoeExtError(
            f"The mask, of shape {real.shape}, is not [batch, tokens] of 0 and 1. Pass 1 or True "
            "for real tokens, not a causal or additive attention mask."
        )
    if not 0 <= cp_rank < cp_size:
        raise MoeExtError(f"cp_rank is {cp_rank} of {cp_size}. Pass the rank within the CP group.")
    real = real.astype(bool)
    mine = cp_positions([real.shape[1]], Shard(cp_size, cp_rank, contiguous_cp=contiguous_cp))
    return np.where(real, real.cumsum().reshape(real.shape) - 1, -1)[:, mine]
