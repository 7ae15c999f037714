"""Faults of Megatron's own that replay runs into. Each fix says when it can go."""

from collections.abc import Callable

import torch
from megatron.core import __version__
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.overrides import Overrides

# Permuting is the first step that needs the token count on the host.
_SYNC_POINT = "before_permutation_1"


def _count_routed_tokens(
    preprocess: Callable[..., Tensor], self: MoEAlltoAllTokenDispatcher, routing_map: Tensor
) -> Tensor:
    """The dispatcher assumes top-k distinct experts per token.

    Under Megatron's own `RouterReplay` a repeated id collapses in the routing map, and the
    all-to-all sizes no longer add up. This fixes the sizes, not the routing weights.
    `moe.replay` does not need it.
    """
    result = preprocess(self, routing_map)
    # The batch-invariant permutation needs an int, and exactly top-k experts in every row.
    invariant = getattr(self.config, "batch_invariant_mode", False)
    replays = self.config.moe_enable_routing_replay and not invariant
    # Under CUDA graphs the copy to the host comes later, and no replay hook runs anyway.
    if replays and not self.drop_and_pad and self.cuda_dtoh_point == _SYNC_POINT:
        self.num_out_tokens = routing_map.sum()
        internals.sync_at(self, _SYNC_POINT)
    return result


def fix_token_count(overrides: Overrides) -> str:
    """Needed in every release up to 0.21. It can go when Megatron counts from the routing map."""
    overrides.wrap(MoEAlltoAllTokenDispatcher, "preprocess", _count_routed_tokens)
    return "the alltoall dispatcher, to count a repeated id once under RouterReplay"


def _count_unpadded(
    count: Callable[..., None],
    self: TopKRouter,
    routing_map: Tensor,
    padding_mask: Tensor | None = None,
) -> None:
    """Megatron broadcasts the mask along the expert axis, which raises or miscounts."""
    counted = self.enable_expert_bias and torch.is_grad_enabled()
    if counted and padding_mask is not None and routing_map.dtype == torch.bool:
        routing_map, padding_mask = routing_map & ~padding_mask.reshape(-1, 1), None
    count(self, routing_map, padding_mask)


def fix_expert_bias(overrides: Overrides) -> str | None:
    """Fixed in megatron-core 0.20, but checkouts from before the fix have that number too."""
    if not __version__.startswith(("0.16.", "0.17.", "0.18.", "0.19.", "0.20.")):
        return None
    overrides.wrap(TopKRouter, internals.COUNT_FOR_EXPERT_BIAS, _count_unpadded)
    return "the expert bias, to leave out masked padding"
