"""One forward of one model chunk and its recompute: what it holds, and the parts that work on it.

Nothing that runs per layer may read a device tensor on the host.

Shapes: L MoE layers of the chunk, K experts per token, R router rows.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows, count_routes, padding_experts
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import Batch, to_device
from megatron_moe_ext.mcore.block import Block
from megatron_moe_ext.mcore.model import Chunk, Topology, route_columns
from megatron_moe_ext.mcore.step import Forward, Step, Tally
from megatron_moe_ext.rollouts.routes import stored

# What a rank may have against a shortcut in a layer. All ranks then leave it out.
UNKNOWN_SIZES, OUTPUT_IS_READ = 1, 2


class Traffic(NamedTuple):
    """The rows that one layer's dispatcher will move, if no route is missing."""

    sent: np.ndarray  # [slots of all EP ranks]
    received: np.ndarray  # [ranks that pool their tokens, this rank's slots]


@dataclass(eq=False)
class Run:
    """One call of a Megatron schedule."""

    size: int  # its number of micro-batches
    forward_only: bool
    ddp: bool  # whether Megatron's DDP reduces its gradients
    # Called with the parameters whose gradients DDP is about to reduce.
    before_reduce: list[Callable[[set[Tensor]], None]] = field(default_factory=list)
    # Called with whether the schedule failed.
    at_end: list[Callable[[bool], None]] = field(default_factory=list)


class Part:
    """One job's share of a micro-batch. Parts read the micro-batch, and never each other.

    The autograd graph keeps a part alive, so it must not hold the model's modules: the collector
    cannot free a cycle that passes through the graph.
    """

    def begin(self, micro_batch: "MicroBatch") -> None:
        """Before the first router, while the device is busy with what comes before that."""

    def before_layer(self, micro_batch: "MicroBatch", position: int) -> None:
        """Before this entry of `decoder.layers`, once it has begun, and in its recompute."""

    def finish(self, micro_batch: "MicroBatch") -> None:
        """After the last layer. Hand results to the step, and free what recompute does not need."""


P = TypeVar("P", bound=Part)
Current = Callable[[], "MicroBatch | None"]


class MicroBatch:
    """Call `open`, run the layers, then `finish`. Whoever needs it first calls `begin`.

    Attributes:
        block: What the caller asked of this forward, if anything.
        run: The schedule that it is an ordinary part of. `last` says whether it ends that.
        finished: A layer that runs once this is set is being recomputed.
        rows: The token in each router row, if there is a block.
        real: bool `[R]` on the device: the rows that are no padding, or None if all are.
        known_ids: int16 `[L, K, R]` on the host: the experts that are settled before the forward,
            and -1 elsewhere. None leaves the routers alone.
        replayed: bool `[L, R]` on the host: the cells that came with a route, if it replays.
        spreads_padding: Whether its padding's experts were picked for an even load.
        vetoes: `[L]`: this rank's, and once `traffic` is set those of all that pool their tokens.
        traffic: By layer, set by the first part that exchanges counts with those ranks.
        dispatched: By layer, the rows `[slots]` sent to each slot where these are not the experts.
    """

    batch: Batch

    def __init__(
        self,
        chunk: Chunk,
        topology: Topology,
        block: Block | None,
        step: Step | None,
        parts: Sequence[Part],
    ) -> None:
        self.topology, self.block, self.step = topology, block, step
        self.chunk_number, self.places = chunk.number, [layer.place for layer in chunk.layers]
        self.ordinals = [place.ordinal for place in self.places]
        self.parts = {type(part): part for part in parts}
        self.training = self.has_backward = torch.is_grad_enabled()
        self.run: Run | None = None
        self.last = self.finished = self._begun = False
        self._cuts = chunk.cuts
        self.vetoes = np.full(len(self.places), UNKNOWN_SIZES)
        self.traffic: dict[int, Traffic] | None = None
        self.rows: Rows | None = None
        self.real: Tensor | None = None
        self.known_ids: np.ndarray | None = None
        self.replayed: np.ndarray | None = None
        self.spreads_padding = block is not None and block.steers and chunk.ignores_padding
        self.dispatched: dict[int, Tensor] = {}
        self.tally: Tally | None = None
        self.forward: Forward | None = None

    def __getitem__(self, kind: type[P]) -> P:
        return cast(P, self.parts[kind])

    def join(self, run: Run, last: bool) -> None:
        # A forward without gradients inside a training schedule may be using other weights.
        if run.forward_only or self.training:
            self.run, self.last, self.has_backward = run, last, not run.forward_only

    def open(self, batch: Batch) -> None:
        self.batch = batch
        self.tally = None if self.step is None else self.step.tally(self.has_backward)
        if self.block is not None and self.block.token_index is None:
            batch.fetch_sizes()

    def begin(self) -> None:
        if self._begun:
            return
        self._begun = True
        with internals.profiled("prepare_routes"):
            if self.block is not None:
                self._lay_out(self.block)
            elif self.step is not None:
                self.real = self.batch.real_rows(None)
        for part in self.parts.values():
            part.begin(self)

    def _lay_out(self, block: Block) -> None:
        batch, shape = self.batch, self.topology.shape
        block.fill_room(batch)
        self.rows = rows = batch.rows(block.samples, block.token_index)
        self.real = batch.real_rows(rows)
        if self.tally is not None:
            self.forward = self.tally.enter(self.chunk_number, self.ordinals, block, rows)
        # Left alone, padding crowds onto a few experts. But real tokens may attend to it.
        self.spreads_padding &= rows.padding_is_behind
        if not block.steers:
            return
        ids = self.known_ids = self._cut(block, rows)
        self.replayed = ids[:, 0] >= 0 if block.replays else None
        if self.spreads_padding:
            padding, ranks = np.flatnonzero(~rows.real), self.topology.groups.ep.size()
            ids[:, :, padding] = padding_experts(len(padding), shape.topk, shape.num_experts, ranks)

    def _cut(self, block: Block, rows: Rows) -> np.ndarray:
        """This rank's share of the routes. A scoring pass keeps it for the training pass."""
        routes = [sample.routes if block.replays else None for sample in block.samples]
        offset, kept, ids = self._cuts.pop(block.samples[0], (None, [], None))
        same = len(kept) == len(routes) and all(map(operator.is_, kept, routes))
        if not (same and np.array_equal(offset, rows.offset)):
            shape, columns = (
                self.topology.shape,
                route_columns(routes, self.topology, self.ordinals),
            )
            ids, sound = rows.take(routes, columns, shape.topk, shape.num_experts)
            ids[[place.hashed for place in self.places]] = -1
            if not sound:  # only this rank may have seen it
                self.fail(_out_of_range(block, shape.num_experts))
                return ids
        if block.replays and not self.has_backward:
            self._cuts[block.samples[0]] = rows.offset, routes, ids.copy()
        return ids

    def known_counts(self) -> np.ndarray:
        """`[L, 1 + E]` from `known_ids`, with missing routes first. It settles `UNKNOWN_SIZES`."""
        counts = np.zeros((len(self.places), 1 + self.topology.shape.num_experts), np.int64)
        if self.known_ids is None:
            counts[:, 0] = np.prod(self.batch.shape) * self.topology.shape.topk
            return counts
        counts = count_routes(self.known_ids, self.topology.shape.num_experts)
        hashed = np.array([place.hashed for place in self.places])
        self.vetoes[(counts[:, 0] == 0) & ~hashed] &= ~UNKNOWN_SIZES
        return counts

    def before_layer(self, position: int) -> None:
        if position:
            self.begin()
        for part in self.parts.values() if self._begun else ():
            part.before_layer(self, position)

    def finish(self) -> None:
        self.begin()
        with internals.profiled("count"):
            for part in self.parts.values():
                part.finish(self)
        if self.block is not None:
            self.block.used = True
        self.finished, self.dispatched = True, {}
        self.block = self.step = self.tally = self.forward = self.run = None
        self.known_ids = self.replayed = self.traffic = None

    def on_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.batch.device)

    def fail(self, message: str) -> None:
        """Raise on every rank when the step ends, or here and now outside a step."""
        if self.step is None:
            raise MoeExtError(message)
        self.step.error = self.step.error or message

    def require_once(self, hook: str, calls: list[int], layers: Sequence[int]) -> None:
        """Raise unless `calls` holds each of these layers exactly once."""
        for layer in layers:
            if (count := calls.count(layer)) != 1:
                raise MoeExtError(
                    f"The {hook} in layer {self.places[layer].number} ran {count} times in one "
                    "forward instead of once. Remove the custom router, patch or setting that goes "
                    "around it."
                )


def _out_of_range(block: Block, experts: int) -> str:
    """For routes that were not copied, and so not checked before."""
    ids = [stored(sample.routes) if sample.routes else np.empty(0) for sample in block.samples]
    wrong = (np.argwhere((part < -1) | (part >= experts)) for part in ids)
    i, place = next((i, tuple(places[0])) for i, places in enumerate(wrong) if len(places))
    return (
        f"{block.names()[i]} uses expert {ids[i][place]} at token {place[0]}, but the model has "
        f"{experts} experts. If the engine ran EPLB, these are physical slots: turn that off."
    )
