"""The hook on each router: it lets the current micro-batch choose the experts, and counts them.

Shapes: s tokens, b batch, R = s * b router rows, E experts, K experts per token.
"""

import functools
from collections.abc import Callable

from megatron.core.transformer.moe.router import Router
from torch import Tensor

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.experts.load import Load
from megatron_moe_ext.mcore.experts.replay import Replay
from megatron_moe_ext.mcore.micro_batch import Current
from megatron_moe_ext.mcore.model import ConfigView
from megatron_moe_ext.overrides import Overrides

Pair = tuple[Tensor, Tensor]
# The routers that are inside a steered call. Not a thread-local: backward has its own thread.
_steered: dict[Router, "RouterHook"] = {}


class RouterHook:
    """Stands around `routing`, which wrappers such as a LoRA call even if they skip `forward`."""

    def __init__(self, router: Router, layer: int, current: Current) -> None:
        self._router, self._layer, self._current = router, layer, current
        self._replay: Replay | None = None

    def install(self, overrides: Overrides) -> None:
        overrides.wrap(self._router, "routing", self._routing)

    def _routing(
        self, routing: Callable[..., Pair], logits: Tensor, *args: object, **kwargs: object
    ) -> Pair:
        """`logits` is `[s, b, E]`."""
        if (micro_batch := self._current()) is None:
            return routing(logits, *args, **kwargs)
        replay, real, shape = micro_batch[Replay], micro_batch.real, micro_batch.batch.shape
        if (replay.layers or real is not None) and logits.shape[:2] != shape:
            raise MoeExtError(
                f"The router of layer {micro_batch.places[self._layer].number} got "
                f"{tuple(logits.shape[:2])} tokens where the decoder got {shape}. Turn off what "
                "regroups them on the way."
            )
        biased = getattr(self._router, "enable_expert_bias", False)
        if biased and micro_batch.spreads_padding and real is not None:
            mask, given = ~real.view(shape), args[0] if args else kwargs.pop("padding_mask", None)
            args = (mask | given.reshape_as(mask) if isinstance(given, Tensor) else mask, *args[1:])
        if self._layer in replay.layers:
            _steered[self._router], self._replay = self, replay
        try:
            result = routing(logits, *args, **kwargs)
        finally:
            _steered.pop(self._router, None)
            self._replay = None
        micro_batch[Load].count(micro_batch, self._layer, result[1])
        return result

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        default_compute_topk: Callable[..., Pair],
    ) -> Pair:
        """Megatron's `RouterReplay` interface: from `scores` `[R, E]`, scores and ids `[R, K]`.

        Only the experts are replayed. Their scores are this forward's, so the router keeps its
        gradient.
        """
        assert self._replay is not None
        with internals.profiled("replay"):
            chosen = self._replay.choose(
                self._layer,
                lambda: default_compute_topk(scores.detach(), topk, num_groups, group_topk)[1],
            )
            return scores.gather(1, chosen), chosen


def _while_steered(name: str, instead: Callable[[Router], object]) -> property:
    """An attribute of all routers that is an ordinary one, except inside a steered call."""

    def get(router: Router) -> object:
        if router in _steered:
            return instead(router)
        if name not in vars(router):
            raise AttributeError(name)
        return vars(router)[name]

    return property(
        get,
        lambda router, value: vars(router).update({name: value}),
        lambda router: vars(router).pop(name),
    )


def patch_routers(overrides: Overrides) -> str:
    """A lasting `router_replay` would make an idle router take other kernels than a stock one."""

    def unfused(router: Router) -> ConfigView:
        # The fused router returns before it asks `router_replay`.
        return ConfigView(vars(router)["config"], moe_router_fusion=False)

    overrides.set(Router, "router_replay", _while_steered("router_replay", _steered.get))
    overrides.set(Router, "config", _while_steered("config", unfused))
    return "the routers, to take their top-k from the plugin while it replays or records"


def patch_miles_fork(overrides: Overrides) -> str | None:
    """Its routers never ask `router_replay`. They get their top-k function from miles."""
    if (manager := internals.miles_replay_manager()) is None:
        return None

    def get_topk(stock: Callable[..., object], own: Callable[..., Pair], **options: bool) -> object:
        if not _steered:
            return stock(own, **options)
        [hook] = _steered.values()
        return functools.partial(hook.get_replay_topk, default_compute_topk=own)

    overrides.wrap(manager, "get_topk_fn", get_topk)
    return "the routers of miles' Megatron, to take their top-k from the plugin"
