"""The tokens that top-p or top-k left the engine to sample from.

Shapes: G generated tokens.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_moe_ext.checks import id_array, is_sequence
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.payload import as_tokens


@dataclass(frozen=True, eq=False)
class SamplingMask:
    """The tokens that top-p or top-k kept, for each generated token.

    Token g was drawn from `token_ids[offsets[g] : offsets[g + 1]]`, or from the whole vocabulary if
    that is empty.

    Attributes:
        token_ids: The int32 ids of all sets, one set after the other.
        offsets: int64 `[generated tokens + 1]`.
    """

    token_ids: np.ndarray
    offsets: np.ndarray

    def __post_init__(self) -> None:
        ids = as_tokens(self.token_ids, "sampling_mask").astype(np.int32)
        offsets = id_array("offsets", self.offsets, "tokens + 1", no_rows=True).astype(np.int64)
        if [*offsets[:1], *offsets[-1:]] != [0, len(ids)] or (np.diff(offsets) < 0).any():
            raise MoeExtError(f"sampling_mask's offsets must rise from 0 to its {len(ids)} ids.")
        vars(self).update(token_ids=ids, offsets=offsets)


def for_generated(given: Any, tokens: np.ndarray) -> SamplingMask:
    """The checked mask of `tokens` `[G]`, from a mask or from a list of ids or None for each."""
    mask = given if isinstance(given, SamplingMask) else _from_lists(given)
    sizes = np.diff(mask.offsets)
    if len(sizes) != len(tokens):
        raise MoeExtError(
            f"sampling_mask has {len(sizes)} sets for {len(tokens)} generated tokens. Pass one per "
            "generated token."
        )
    owners = np.arange(len(tokens)).repeat(sizes)
    lacking = sizes > 0
    lacking[owners[mask.token_ids == tokens[owners]]] = False
    if lacking.any():
        raise MoeExtError(
            f"the sampling_mask of generated token {lacking.argmax()} lacks the sampled token, "
            f"{tokens[lacking.argmax()]}. It is another token's or another rollout's: pass this "
            "one's, in order."
        )
    pairs = np.sort(owners << 32 | mask.token_ids)
    if len(twice := pairs[1:][pairs[1:] == pairs[:-1]]):
        raise MoeExtError(
            f"the sampling_mask of generated token {twice[0] >> 32} holds an id twice. Leave "
            "padding out."
        )
    return mask


def _from_lists(sets: Any) -> SamplingMask:
    if not is_sequence(sets) or not all(s is None or (is_sequence(s) and len(s)) for s in sets):
        raise MoeExtError(
            "sampling_mask is not a list of ids for each generated token. Each list holds at least "
            "the sampled token, and None stands for the whole vocabulary."
        )
    rows = [id_array("sampling_mask", ids, "kept ids") for ids in sets if ids is not None]
    offsets = np.cumsum([0, *(0 if ids is None else len(ids) for ids in sets)])
    return SamplingMask(np.concatenate(rows or [offsets[:0]]), offsets)
