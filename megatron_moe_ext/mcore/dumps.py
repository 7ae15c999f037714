"""Dumps of each MoE layer's input, router logits, experts and output, by layer and token."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_moe_ext.debug.dumper import Dumper
from megatron_moe_ext.mcore.experts.router import Pair
from megatron_moe_ext.mcore.micro_batch import MicroBatch
from megatron_moe_ext.mcore.model import Chunk, Topology
from megatron_moe_ext.overrides import Overrides


class LayerDumps:
    """The dumps of one chunk."""

    def __init__(
        self, dumper: Dumper, topology: Topology, current: Callable[[], MicroBatch | None]
    ) -> None:
        self._dumper, self._topology, self._current = dumper, topology, current
        self._last: MicroBatch | None = None
        # Micro-batches are numbered as if dealt to the DP ranks in turn, whatever the layout.
        self._number = topology.groups.dp.rank() - topology.groups.dp.size()

    def install(self, overrides: Overrides, chunk: Chunk) -> None:
        for layer in chunk.layers:
            number = self._topology.engine_shape.moe_layers[layer.place.ordinal]
            overrides.wrap(layer.module, "forward", functools.partial(self._layer, number))
            for router in layer.routers:
                overrides.wrap(router, "routing", functools.partial(self._routing, number))

    def _dump(self, layer: int, name: str, value: Tensor) -> None:
        micro_batch = self._current()
        if micro_batch is None or micro_batch.finished or not micro_batch.batch.counted:
            return
        if micro_batch is not self._last:
            self._last, batch = micro_batch, micro_batch.batch
            self._number += self._topology.groups.dp.size()
            self._rows = micro_batch.rows or batch.own_rows()
        real = value.detach().reshape(len(self._rows.real), -1).cpu()[self._rows.real]
        tokens = torch.from_numpy(self._rows.tokens())
        self._dumper.dump_tokens(name, real, tokens=tokens, step=self._number, layer=layer)

    def _layer(
        self, layer: int, call: Callable[..., Pair], hidden: Tensor, *args: object, **kw: object
    ) -> Pair:
        self._dump(layer, "moe_input", hidden)
        result = call(hidden, *args, **kw)
        self._dump(layer, "moe_output", result[0])
        return result

    def _routing(
        self, layer: int, call: Callable[..., Pair], logits: Tensor, *args: object, **kw: object
    ) -> Pair:
        self._dump(layer, "router_logits", logits)
        result = _, experts = call(logits, *args, **kw)
        if experts.dtype == torch.bool:
            experts = experts.int().topk(self._topology.shape.topk).indices
        self._dump(layer, "experts", experts.long().sort().values)
        return result
