"""The part of a micro-batch that holds its replicas."""

import weakref
from typing import TYPE_CHECKING

from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.replicas.pool import Plan

if TYPE_CHECKING:
    from megatron_moe_ext.mcore.replicas.balancer import Balancer


class Plans(Part):
    def __init__(self, balancer: "Balancer") -> None:
        self._balancer = weakref.proxy(balancer)  # which holds the model's modules
        self.by_layer: dict[int, Plan] = {}
        self.awaited: set[int] = set()  # the layers whose weights DDP has gathered

    def begin(self, micro_batch: MicroBatch) -> None:
        self._balancer.plan(micro_batch, micro_batch.known_ids)

    def before_layer(self, micro_batch: MicroBatch, position: int) -> None:
        """Weights leave before a layer's attention, so that they travel while it runs."""
        for index, place in enumerate(micro_batch.places):
            # A recompute goes through the layers backwards.
            early = place.sends_at == position and not micro_batch.finished
            if early or place.position == position:
                self._balancer.send(micro_batch, index)

    def replicated_below(self, layer: int) -> Plan | None:
        """The plan of the nearest earlier layer that has replicas."""
        below = (self.by_layer.get(index) for index in reversed(range(layer)))
        return next((plan for plan in below if plan and plan.replicas), None)
