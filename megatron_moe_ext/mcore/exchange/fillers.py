"""Experts for tokens that have no route and whose output nobody reads, such as a sample's last.

Their own top-k is known only on the device, so one such token would cost its layer the known sizes.
"""

import functools
import math
import weakref
from collections.abc import Callable

import numpy as np
from torch import Tensor

from megatron_moe_ext.mcore.micro_batch import Current, MicroBatch, Part
from megatron_moe_ext.mcore.model import Layer
from megatron_moe_ext.mcore.step import Step, require
from megatron_moe_ext.overrides import Overrides

_READ = (
    "A loss reads the output of a token from its sample's last_loss on, which got filler experts. "
    "Correct last_loss, or set fast_dispatch to false in the config."
)


class Fillers(Part):
    rows: Tensor | None = None  # those that it filled, if backward is to check them

    def begin(self, micro_batch: MicroBatch) -> None:
        block, rows, ids = micro_batch.block, micro_batch.rows, micro_batch.known_ids
        if not (block and rows and block.replays and micro_batch.spreads_padding) or ids is None:
            return
        if block.recorded is not None or micro_batch.step is None:
            return
        lasts = [math.inf if s.last_loss is None else s.last_loss for s in block.samples]
        unread = np.flatnonzero(rows.position >= rows.of_sequence(lasts))
        if not len(unread := unread[(ids[:, 0, unread] < 0).any(axis=0)]):
            return
        # By position, so that the counts are the same in every layout.
        topk, experts = ids.shape[1], micro_batch.topology.shape.num_experts
        fillers = (rows.position[unread] + np.arange(topk)[:, None] * (experts // topk)) % experts
        ids[:, :, unread] = np.where(ids[:, :, unread] < 0, fillers, ids[:, :, unread])
        if micro_batch.has_backward:
            self.rows, self._step = micro_batch.on_device(unread), weakref.ref(micro_batch.step)

    def watch(self, output: Tensor) -> None:
        """Require that no gradient reaches the filled rows of a layer's `output` `[s, b, h]`."""
        if self.rows is not None and output.requires_grad:
            output.register_hook(functools.partial(_require_unread, self._step, self.rows))


def _require_unread(step: Callable[[], Step | None], rows: Tensor, gradient: Tensor) -> None:
    # NaN, as from an overflow that a loss scaler will handle, compares false.
    require(step(), gradient.flatten(0, 1).index_select(0, rows).abs().amax() > 0, _READ)


def can_fill(layer: Layer) -> bool:
    """The expert bias learns from every real token's experts."""
    config = layer.module.config
    return not (config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate)


def install(overrides: Overrides, layer: Layer, current: Current) -> None:
    def combined(postprocess: Callable[..., Tensor], *args: Tensor) -> Tensor:
        output = postprocess(*args)
        if (micro_batch := current()) is not None:
            micro_batch[Fillers].watch(output)
        return output

    overrides.wrap(layer.module.token_dispatcher, "combine_postprocess", combined)
