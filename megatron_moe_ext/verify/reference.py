"""Megatron's own `RouterReplay`, on a model that the plugin has never touched."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor, nn

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.overrides import Overrides
from megatron_moe_ext.verify.batches import MicroBatch


class _InOrder(RouterReplay):
    """Gives a router its micro-batches' routes in turn, and its own top-k for a missing one."""

    def __init__(self, routes: list[Tensor]) -> None:
        super().__init__()
        self.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        # A layer that is recomputed meets them twice: without gradients, and then with them.
        self.waiting = {False: list(routes), True: list(routes)}

    def get_replay_topk(self, scores: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        *sizes, own_topk = arguments
        routes = self.waiting[torch.is_grad_enabled()].pop(0)
        self.set_target_indices(routes.where(routes >= 0, own_topk(scores.detach(), *sizes)[1]))
        return super().get_replay_topk(scores, *arguments)


def _ask_in_miles(overrides: Overrides, router: Any, manager: object) -> None:
    """The routers of miles' Megatron never ask `RouterReplay`, but miles' `manager`."""

    def get_topk(_: object, own: object, **__: object) -> object:
        return lambda *arguments: router.router_replay.get_replay_topk(*arguments, own)

    def routing(stock: Any, *args: object, **kwargs: object) -> object:
        (asking := Overrides()).wrap(manager, "get_topk_fn", get_topk)
        try:
            return stock(*args, **kwargs)
        finally:
            asking.undo()

    overrides.wrap(router, "routing", routing)


@contextmanager
def replaying(model: Sequence[nn.Module], batches: Sequence[MicroBatch]) -> Iterator[None]:
    """Around one forward-backward. MTP's routers are outside the decoder, and left alone."""
    replays, overrides, miles = [], Overrides(), sys.modules.get("miles.utils.replay_base")
    for name, layer in (item for chunk in model for item in chunk.named_modules()):
        if isinstance(layer, MoELayer) and ".decoder." in name:
            replays.append(_InOrder([batch.routes[layer.layer_number - 1] for batch in batches]))
            layer.router.router_replay = replays[-1]
            if miles:
                _ask_in_miles(overrides, layer.router, miles.routing_replay_manager)
    yield
    overrides.undo()
    RouterReplay.clear_global_router_replay_instances()
    if any(all(replay.waiting.values()) for replay in replays):
        raise MoeExtError(
            "This Megatron's routers do not ask its RouterReplay, so there is nothing to compare "
            "with. Run verify with a release of megatron-core."
        )
