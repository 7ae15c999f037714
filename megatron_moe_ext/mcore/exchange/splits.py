"""The alltoall dispatcher's sizes, from one exchange between the hosts for a whole micro-batch.

Megatron gathers the counts on the device and waits for them, in every layer and its recompute. It
still does in a layer for which any rank lacks a route.

Shapes: L MoE layers of the chunk, R router rows, G ranks that pool their tokens (EP and expert TP),
n slots on each EP rank, P slots in all.
"""

from collections.abc import Callable

import numpy as np
import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.hosts import Hosts
from megatron_moe_ext.mcore.micro_batch import UNKNOWN_SIZES, Current, MicroBatch, Part, Traffic
from megatron_moe_ext.mcore.model import Layer
from megatron_moe_ext.mcore.step import require
from megatron_moe_ext.overrides import Overrides

_CHANGED = (
    "The dispatcher got other experts than were replayed, so something changes the routing after "
    "the router's top-k. Turn that off, or set fast_dispatch to false in the config."
)


class Splits(Part):
    """It exchanges the counts and the vetoes, unless an earlier part has carried them along."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self.traffic: dict[int, Traffic] = {}
        self._found: dict[int, Tensor] = {}  # [P]: what the dispatcher really got

    def begin(self, micro_batch: MicroBatch) -> None:
        if micro_batch.step is None or not micro_batch.places:
            return
        if micro_batch.traffic is None:
            self._exchange(micro_batch)
        known = (micro_batch.traffic or {}).items()
        self.traffic = {n: part for n, part in known if not micro_batch.vetoes[n] & UNKNOWN_SIZES}

    def _exchange(self, micro_batch: MicroBatch) -> None:
        sent, groups = micro_batch.known_counts()[:, 1:], micro_batch.topology.groups
        by_rank = sent.reshape(len(sent), groups.ep.size(), -1).repeat(groups.expt_tp.size(), 1)
        vetoes = np.broadcast_to(micro_batch.vetoes[:, None, None], (*by_rank.shape[:2], 1))
        told = np.concatenate([by_rank, vetoes], axis=2).swapaxes(0, 1)
        heard = self._hosts.exchange(told, micro_batch.batch.device).swapaxes(0, 1)  # [L, G, n + 1]
        micro_batch.vetoes = np.bitwise_or.reduce(heard[:, :, -1], axis=1)
        micro_batch.traffic = dict(enumerate(map(Traffic, sent, heard[:, :, :-1])))

    def check(self, layer: int, routing_map: Tensor) -> None:
        self._found[layer] = routing_map.sum(0)

    def finish(self, micro_batch: MicroBatch) -> None:
        if found := self._found:
            sent = micro_batch.on_device(np.concatenate([self.traffic[n].sent for n in found]))
            require(micro_batch.step, (torch.cat(list(found.values())) != sent).any(), _CHANGED)
        self._found = {}
        if micro_batch.tally is not None:
            micro_batch.tally.add(known_sizes=len(self.traffic))


def can_split(layer: Layer) -> bool:
    dispatcher, config = layer.module.token_dispatcher, layer.module.config
    padded = getattr(config, "moe_router_padding_for_quantization", False)
    return type(dispatcher) is MoEAlltoAllTokenDispatcher and not padded


def install(overrides: Overrides, layer: Layer, index: int, current: Current) -> None:
    dispatcher, known = layer.module.token_dispatcher, False

    def preprocess(stock: Callable[[Tensor], Tensor], routing_map: Tensor) -> Tensor:
        """Returns the rows `[n]` of each local slot, on the host."""
        nonlocal known
        micro_batch = current()
        traffic = micro_batch[Splits].traffic.get(index) if micro_batch else None
        known = traffic is not None
        if micro_batch is None or traffic is None:
            return stock(routing_map)
        if not micro_batch.finished:
            micro_batch[Splits].check(index, routing_map)
        ep, tp = dispatcher.ep_size, dispatcher.tp_size
        received = traffic.received.reshape(ep, tp, -1).swapaxes(0, 1)  # [expert TP, EP, n]
        by_slot = np.ascontiguousarray(received).reshape(ep * tp, -1)
        dispatcher.num_out_tokens = int(traffic.sent.sum())
        dispatcher.input_splits = traffic.sent.reshape(ep, -1).sum(1)
        dispatcher.output_splits = received[dispatcher.tp_rank].sum(1)
        dispatcher.output_splits_tp = received.sum((1, 2))
        fused = dispatcher.config.moe_permute_fusion  # its kernel reads these on the device
        chunks = micro_batch.on_device(by_slot) if fused else torch.from_numpy(by_slot)
        dispatcher.num_global_tokens_per_local_expert = chunks
        return torch.from_numpy(by_slot.sum(0))

    def copy_and_wait(stock: Callable[..., Tensor], point: str, rows: Tensor) -> Tensor:
        return rows if known else stock(point, rows)

    overrides.wrap(dispatcher, "preprocess", preprocess)
    overrides.wrap(dispatcher, internals.COPY_AND_WAIT, copy_and_wait)
