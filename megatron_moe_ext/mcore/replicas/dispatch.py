"""Dispatching one layer's tokens to physical slots: each rank's n home experts, then S spare slots.

The router, its bias and its losses come before this, so they stay logical.

Shapes: R router rows, E experts, P = EP ranks * (n + S) slots.
"""

import functools
import inspect
import operator
import os
import weakref
from collections.abc import Callable
from typing import cast

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import fused_a2a
from torch import Tensor

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.experts.load import as_mask
from megatron_moe_ext.mcore.micro_batch import Current, MicroBatch
from megatron_moe_ext.mcore.model import ConfigView, Layer
from megatron_moe_ext.mcore.replicas.exactness import Original
from megatron_moe_ext.mcore.replicas.pool import Plan, Pool
from megatron_moe_ext.mcore.replicas.run import Experts, Output
from megatron_moe_ext.overrides import Overrides


def to_slots(probs: Tensor, routing_map: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """`probs` and `routing_map` from `[R, E]` to `[R, P]`, by a `slot_tables` row `[4, P]`.

    The table's ranges are scaled to the tokens that came, so every token lands in exactly one
    slot of its expert however wrong the forecast was.
    """
    expert, start, stop, total = table[:, :, None]
    wanted = routing_map.T.index_select(0, expert[:, 0])
    number = wanted.cumsum(1, dtype=torch.int32)
    came = number[:, -1:]
    low, high = (start * came // total).int(), (stop * came // total).int()
    taken = (wanted & (number > low) & (number <= high)).T.contiguous()
    return probs.index_select(1, expert[:, 0]) * taken, taken


def _backend(config: TransformerConfig) -> str:
    kind: str = config.moe_token_dispatcher_type
    return config.moe_flex_dispatcher_backend if kind == "flex" else kind


def _require_slots(config: TransformerConfig, slots: int, nodes: tuple[int, ...], etp: int) -> None:
    domain = os.environ.get("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN")
    sharing = min(int(domain), len(nodes) * etp) if domain else nodes.count(nodes[0]) * etp
    most = 128 if len(nodes) * etp <= 8 else 64  # its kernels between nodes take 512 for 8 ranks
    if _backend(config) == "hybridep" and slots * sharing % 4:
        problem = f"HybridEP needs a multiple of 4 on the {sharing} ranks of an NVLink domain"
    elif _backend(config) == "deepep" and slots > most:
        problem = f"DeepEP takes at most {most} on {len(nodes) * etp} ranks"
    else:
        return
    raise MoeExtError(f"spare_experts_per_rank makes {slots} slots per rank, but {problem}.")


def widen_hybridep(overrides: Overrides, config: TransformerConfig, spares: int) -> None:
    """The process has one HybridEP buffer, sized by its first user, which may be another model."""
    slots = config.num_moe_experts // config.expert_model_parallel_size + spares

    def init(call: Callable[..., None], *args: int) -> None:
        call(*args[:3], max(args[3], slots), *args[4:])

    if _backend(config) == "hybridep":
        overrides.wrap(fused_a2a, "init_hybrid_ep_buffer", init)
        fused_a2a.reset_hybrid_ep_buffer()


def _contents(tensor: Tensor) -> object:
    """Equal for a tensor and an alias of it, as long as neither is written to."""
    storage, view = weakref.ref(tensor.untyped_storage()), (tensor.shape, tensor.stride())
    return storage, view, tensor.storage_offset(), internals.times_written(tensor)


class Dispatch:
    """Gives a layer its own kind of dispatcher with P slots, while the model is attached."""

    def __init__(
        self, at: Layer, spares: int, groups: ProcessGroupCollection, nodes: tuple[int, ...]
    ) -> None:
        self._layer = layer = at.module
        self._ordinal, self._home, self._spares = at.place.ordinal, layer.num_local_experts, spares
        self.experts = Experts(layer, spares, groups)
        self.original = Original(layer, self.experts.spare, self.experts.adapted)
        slots, rank = self._home + spares, groups.ep.rank()
        _require_slots(layer.config, slots, nodes, groups.expt_tp.size())
        config = ConfigView(layer.config, num_moe_experts=slots * groups.ep.size())
        mine = list(range(slots * rank, slots * (rank + 1)))
        self._dispatcher = type(layer.token_dispatcher)(slots, mine, config, pg_collection=groups)
        if layer.shared_experts is not None and layer.shared_expert_overlap:
            self._dispatcher.set_shared_experts(layer.shared_experts)
        self._handed: list[object] = []  # what is on its way between dispatcher and experts

    def has_changed(self) -> bool:
        """A later wrapper may stand around one of ours, but not in its place."""
        replaced = any(
            inspect.unwrap(getattr(owner, name), stop=functools.partial(operator.is_, ours))
            is not ours
            for owner, name, ours in self._wrappers
        )
        swapped = self._layer.token_dispatcher is not self._dispatcher
        return replaced or swapped or self.original.has_changed()

    def install(
        self,
        overrides: Overrides,
        current: Current,
        plans: Callable[[MicroBatch], dict[int, Plan]],
        pool: Pool,
    ) -> None:
        self._current, self._plans, self.experts.pool = current, plans, pool
        overrides.set(self._layer, "token_dispatcher", self._dispatcher)
        self._wrappers = []
        for owner, name, wrapper in [
            (self._dispatcher, "dispatch_preprocess", self._before_dispatch),
            (self._dispatcher, "dispatch_postprocess", self._after_dispatch),
            (self.experts.module, "forward", self._compute),
            (self._dispatcher, "combine_preprocess", self._before_combine),
        ]:
            overrides.wrap(owner, name, cast(Callable[..., object], wrapper))
            self._wrappers.append((owner, name, getattr(owner, name)))

    def _replicated(self) -> MicroBatch | None:
        """The current micro-batch, if it has replicas in this layer."""
        now = self._current()
        return now if now and self._plans(now)[self._ordinal].replicas else None

    def _before_dispatch(
        self,
        call: Callable[..., object],
        hidden: Tensor,
        routing_map: Tensor,
        probs: Tensor,
        **kwargs: object,
    ) -> object:
        routing_map = as_mask(routing_map, probs.shape[1])
        if _backend(self._layer.config).startswith("deepep"):
            # It finds the slots again by top-k, where a weight of 0 would tie with an empty slot.
            probs = probs + (routing_map & (probs == 0)).to(probs) * torch.finfo(probs.dtype).tiny
        if micro_batch := self._replicated():
            self.experts.send(plan := self._plans(micro_batch)[self._ordinal])
            assert plan.table is not None
            probs, routing_map = to_slots(probs, routing_map, plan.table)
            if micro_batch.tally is not None:
                micro_batch.dispatched[self._ordinal - micro_batch.ordinals[0]] = routing_map.sum(0)
        else:
            probs, routing_map = (
                torch.nn.functional.pad(
                    by_expert.unflatten(1, (-1, self._home)), (0, self._spares)
                ).flatten(1)
                for by_expert in (probs, routing_map)
            )
        return call(hidden, routing_map, probs, **kwargs)

    def _after_dispatch(
        self, call: Callable[..., tuple[Tensor, Tensor, Tensor]], *args: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, counts, probs = call(*args)
        self._hand_over(tokens, counts, probs)
        return tokens, counts if self._replicated() else counts[: self._home], probs

    def _compute(self, compute: Callable[..., Output], *args: Tensor) -> Output:
        if (micro_batch := self._current()) is None:
            return compute(*args)
        self._take_over(*args)
        result = self.experts.run(plan := self._plans(micro_batch)[self._ordinal], compute, *args)
        if not (micro_batch.training or torch.is_grad_enabled()):
            self.experts.pool.release(plan)
        self._hand_over(result[0])
        return result

    def _before_combine(self, call: Callable[..., Tensor], output: Tensor) -> Tensor:
        self._take_over(output)
        return call(output)

    def _hand_over(self, *tensors: Tensor) -> None:
        self._handed = list(map(_contents, tensors))

    def _take_over(self, *tensors: Tensor) -> None:
        """A hook around the experts may watch, but it cannot know which expert a slot holds."""
        untouched = self._handed == list(map(_contents, tensors))
        if not untouched and (micro_batch := self._replicated()) and not micro_batch.finished:
            micro_batch.fail(self.original.changed_message)
