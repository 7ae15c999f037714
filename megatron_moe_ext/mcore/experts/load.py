"""Counting the rows that a micro-batch sends to each expert and to each rank.

Shapes: L MoE layers of the chunk, K experts per token, R router rows, E experts.
"""

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part


def as_mask(routing: Tensor, num_experts: int) -> Tensor:
    """bool `[R, E]`, from itself or from ids `[R, K]` with -1 for none."""
    if routing.dtype == torch.bool:
        return routing
    mask = routing.new_zeros((len(routing), num_experts + 1), dtype=torch.bool)
    return mask.scatter_(1, routing.long() + 1, True)[:, 1:]


class Load(Part):
    def begin(self, micro_batch: MicroBatch) -> None:
        self._calls: list[int] = []
        self._counts: dict[int, tuple[Tensor, Tensor]] = {}  # [E]: without and with padding

    def count(self, micro_batch: MicroBatch, layer: int, routing: Tensor) -> None:
        """`routing` is a mask `[R, E]`, or for some dispatchers expert ids `[R, K]`."""
        if micro_batch.tally is None:  # outside a step, or in a recompute
            return
        self._calls.append(layer)
        routing, real = as_mask(routing, micro_batch.topology.shape.num_experts), micro_batch.real
        routed = routing.sum(0)
        self._counts[layer] = routed if real is None else (routing & real[:, None]).sum(0), routed

    def finish(self, micro_batch: MicroBatch) -> None:
        counts, self._counts = self._counts, {}
        tally, layers = micro_batch.tally, range(len(micro_batch.places))
        if tally is None or not layers:
            return
        micro_batch.require_once("router", self._calls, layers)
        real, routed = map(torch.stack, zip(*(counts[layer] for layer in layers), strict=True))
        ranks = micro_batch.topology.groups.ep.size()
        before = routed.view(len(layers), ranks, -1).sum(2)
        after = before.clone()
        for layer, slots in micro_batch.dispatched.items():
            after[layer] = slots.view(ranks, -1).sum(1)
        tally.loads.append(torch.stack([before, after]))
        if not micro_batch.batch.counted:
            return
        tally.add_rows("counts", micro_batch.ordinals[0], real)
        if micro_batch.block is None:  # so every route is missing, and nobody has declared that
            routers = np.array([[not place.hashed] * 4 for place in micro_batch.places])
            tokens = real[0].sum() // micro_batch.topology.shape.topk
            missing = tokens * micro_batch.on_device(routers)
            tally.add_rows("missing", micro_batch.ordinals[0], missing)
