"""One micro-batch on one model chunk: its routes, its replicas, and what its routers did.

The methods that run per layer never read a device tensor on the host.

Shapes: L MoE layers of the chunk, K experts per token, R router rows, E experts, P slots.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.diagnosis.agreement import PARTS, parts_of
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows, padding_experts
from megatron_moe_ext.mcore import internals, recordings
from megatron_moe_ext.mcore.batch import Batch, to_device
from megatron_moe_ext.mcore.block import Block
from megatron_moe_ext.mcore.model import Chunk, Topology, route_columns
from megatron_moe_ext.mcore.step import Step, require_covered
from megatron_moe_ext.rollouts.routes import Routes

if TYPE_CHECKING:
    from megatron_moe_ext.mcore.replicas.pool import Plan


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


class MicroBatch:
    """All state of one forward and its recompute. Call `begin`, run the layers, then `finish`.

    The autograd graph keeps it alive, so it must not refer to the model's modules: the collector
    cannot free a cycle that passes through the graph.
    """

    batch: Batch

    def __init__(
        self, chunk: Chunk, topology: Topology, block: Block | None, step: Step | None
    ) -> None:
        self.topology, self.block, self.step = topology, block, step
        self.places = [layer.place for layer in chunk.layers]
        self.ordinals = [place.ordinal for place in self.places]
        self.training = torch.is_grad_enabled()
        # A layer that runs after this is being recomputed, and decides and counts nothing.
        self.finished = False
        self.rows: Rows | None = None
        # int16 [L, K, R]. -1 until the router has chosen. None leaves the routers alone.
        self._ids: Tensor | None = None
        self._real: Tensor | None = None  # bool [R]; None if every row is real
        # Left alone, padding crowds onto a few experts. But with a token_index it may stand in
        # front of real tokens, which then attend to it.
        steered = block is not None and block.steers and block.token_index is None
        self._spreads_padding = steered and chunk.ignores_padding
        # The schedule that it is an ordinary part of, until `finish`, and whether it is the last.
        self.run: Run | None = None
        self.last, self.has_backward = False, self.training
        # For balancing: the plans by layer, and the layers whose weights DDP has gathered.
        self.plans: dict[int, Plan] = {}
        self.awaited: set[int] = set()
        self.announced: list[list[Routes]] = []  # the routes of all the step's micro-batches
        # What the forward observes, until `finish`.
        self._reached: list[int] = []
        self._own: Tensor | None = None  # int16 [L, K, R]: each router's own top-k
        self._replayed: np.ndarray | None = None  # bool [L, R]: real rows that came with a route
        self._uncovered: Tensor | bool = False  # whether text lies outside the caller's sequences
        self._counts: dict[int, tuple[Tensor, Tensor]] = {}  # [E]: without and with padding
        self._slot_counts: dict[int, Tensor] = {}  # [P]

    def join(self, run: Run, last: bool) -> None:
        # A forward without gradients inside a training schedule may be using other weights.
        if run.forward_only or self.training:
            self.run, self.last, self.has_backward = run, last, not run.forward_only

    def begin(self, batch: Batch) -> np.ndarray | None:
        """Put the routes on the device. Returns them as the host knows them, `[L, K, R]`."""
        self.batch, block = batch, self.block
        if block is None:
            self._real = None if self.step is None else batch.own_real_rows()
            return None
        with internals.profiled("prepare_routes"):
            if block.unsized:
                block.fill_room(batch.own_lengths(), self.topology)
            self.rows = rows = batch.rows(block.lengths, block.token_index)
            if not rows.real.all():
                self._real = to_device(rows.real, batch.device)
            if not block.steers:
                return None
            if block.token_index is None:
                self._uncovered = batch.has_text_in_padding(rows)
            ids = self._host_ids(block, rows)
            self._ids = to_device(ids, batch.device)
            if self.step is not None or block.recorded is not None:
                self._own = torch.full_like(self._ids, -1)
            return ids

    def _host_ids(self, block: Block, rows: Rows) -> np.ndarray:
        shape = self.topology.shape
        if block.routes is None or not self.places:
            ids = np.full((len(self.places), shape.topk, len(rows.real)), -1, dtype=np.int16)
        else:
            ids = rows.take(block.routes, route_columns(block.routes, self.topology, self.ordinals))
            ids[[place.hashed for place in self.places]] = -1
            self._replayed = ids[:, 0] >= 0
        if self._spreads_padding:
            padding, ranks = np.flatnonzero(~rows.real), self.topology.groups.ep.size()
            ids[:, :, padding] = padding_experts(len(padding), shape.topk, shape.num_experts, ranks)
        return ids

    def steers(self, layer: int) -> bool:
        return self._ids is not None and not self.places[layer].hashed

    def replicated_below(self, layer: int) -> "Plan | None":
        """The plan of the nearest earlier layer that has replicas."""
        below = (self.plans.get(index) for index in reversed(range(layer)))
        return next((plan for plan in below if plan and plan.replicas), None)

    def spread_padding(self) -> Tensor | None:
        """bool `[s, b]`: the rows whose experts were picked for an even load, if there are any."""
        if self._spreads_padding and self._real is not None:
            return ~self._real.view(self.batch.shape)
        return None

    def check_rows(self, layer: int, logits: Tensor) -> None:
        by_row = self._ids is not None or self._real is not None
        if by_row and logits.shape[:2] != self.batch.shape:
            raise MoeExtError(
                f"The router of layer {self.places[layer].number} got {tuple(logits.shape[:2])} "
                f"tokens where the decoder got {self.batch.shape}. Turn off what regroups them on "
                "the way."
            )

    def choose(self, layer: int, own_topk: Callable[[], Tensor]) -> Tensor:
        """int64 `[R, K]`: the replayed experts, and `own_topk()` where a route is missing."""
        assert self._ids is not None
        ids = self._ids[layer]
        if not self.finished:  # decided once: a near tie cannot flip in recompute
            own = torch.empty_like(ids) if self._own is None else self._own[layer]
            torch.where(ids < 0, own.copy_(own_topk().T), ids, out=ids)
            self._reached.append(layer)
        return ids.T.to(torch.int64, memory_format=torch.contiguous_format)

    def count(self, layer: int, routing: Tensor) -> None:
        """`routing` is a mask `[R, E]`, or for some dispatchers expert ids `[R, K]`."""
        if self.finished:
            return
        if not self.steers(layer):
            self._reached.append(layer)
        if self.step is None:
            return
        routing = as_mask(routing, self.topology.shape.num_experts)
        routed = routing.sum(0)
        real = routed if self._real is None else (routing & self._real[:, None]).sum(0)
        self._counts[layer] = real, routed

    def count_slots(self, layer: int, routing: Tensor) -> None:
        """`routing` is a mask `[R, P]`."""
        if self.step is not None:
            self._slot_counts[layer] = routing.sum(0)

    def fail(self, message: str) -> None:
        """Raise on every rank when the step ends, or here and now outside a step."""
        if self.step is None:
            raise MoeExtError(message)
        self.step.error = self.step.error or message

    def finish(self) -> None:
        """Hand what the routers did to the block and the step, and free it."""
        block, step = self.block, self.step
        if block is not None or step is not None:
            self._check_reached()
        if block is not None:
            block.used = True
            self._record(block)
        if step is None:
            require_covered(self._uncovered)  # a step does so later, without waiting for the device
        else:
            with internals.profiled("count"):
                self._add_to(step)
        self.finished = True
        self.block = self.step = self.run = self._own = self._replayed = None
        self._counts, self._slot_counts, self.announced = {}, {}, []

    def _check_reached(self) -> None:
        for layer, place in enumerate(self.places):
            if (calls := self._reached.count(layer)) != 1:
                hook = "router's replay hook" if self.steers(layer) else "router"
                raise MoeExtError(
                    f"The {hook} in layer {place.number} ran {calls} times in one forward instead "
                    "of once. Remove the custom router, patch or setting that goes around it."
                )

    def _record(self, block: Block) -> None:
        own, rows, recorded = self._own, self.rows, block.recorded
        if own is None or rows is None or recorded is None:
            return

        def fill() -> None:
            layers = len(self.topology.shape.moe_layers)
            recorded.extend(recordings.collect(own, rows, self.batch.groups, self.ordinals, layers))

        # Once the block is over, nobody needs a wait for the device in the middle of the schedule.
        if block.closed and self.step is not None:
            self.step.at_end.append(fill)
        else:
            fill()

    def _add_to(self, step: Step) -> None:
        step.add(trainings=self.training, uncovered=self._uncovered)
        if not self.places:
            return
        by_layer = [self._counts[layer] for layer in range(len(self.places))]
        real, routed = map(torch.stack, zip(*by_layer, strict=True))
        step.add_loads(routed, self._slot_counts)
        if not self.batch.counted:
            return
        step.add_rows("counts", self.ordinals[0], real)
        routers = np.array([not place.hashed for place in self.places])
        if self.rows is None:
            pairs = real[0].sum() // self.topology.shape.topk * to_device(routers, real.device)
            return step.add_rows("missing", self.ordinals[0], torch.stack([pairs, pairs], 1))
        expected, shard = self.rows.expects_route(), self.batch.shard
        tokens = int(expected.sum())
        declared = sum(max(length - 1, 0) for length in self.rows.lengths)
        step.add(found=tokens, declared=declared / (shard.cp_size * shard.sp_size))
        missing = np.stack([tokens * routers] * 2, 1)
        if self._replayed is not None:
            missing[:, 0] -= np.count_nonzero(self._replayed & expected, axis=1)
            self._add_agreement(step, self.rows)
        step.add_rows("missing", self.ordinals[0], missing)

    def _add_agreement(self, step: Step, rows: Rows) -> None:
        """Count the cells that hold the router's own top-k, by layer and by part of a sample."""
        block, ids, own = self.block, self._ids, self._own
        assert block and block.routes and ids is not None and own is not None
        assert self._replayed is not None
        prompts = block.prompt_lengths or [0] * len(block.routes)
        parts = np.zeros(len(rows.real), dtype=np.int64)  # padding is never replayed
        for i, mine, positions in rows.sequences:
            whole = block.routes[i].expert_ids
            parts[mine] = 2 * PARTS * i + parts_of(whole, prompts[i], positions)
        part, replayed = to_device(parts, ids.device), to_device(self._replayed, ids.device)

        found, agreed = ids == own[:, :1], replayed
        for k in range(1, ids.shape[1]):
            found |= ids == own[:, k : k + 1]
        for column in found.unbind(1):
            agreed = agreed & column
        cells = torch.stack([agreed, replayed], 1)  # [L, 2, R]
        generated = (cells & (part % (2 * PARTS) >= PARTS)).sum(2)
        by_part = part.new_zeros((len(prompts) * 2 * PARTS, 2)).index_add_(0, part, cells.sum(0).T)
        by_layer = torch.stack([cells.sum(2) - generated, generated], 1)
        step.add_rows("layers", self.ordinals[0], by_layer)
        step.add_replay(self.ordinals, block.routes, prompts, block.names, rows, own, by_part)


def as_mask(routing: Tensor, num_experts: int) -> Tensor:
    """bool `[R, E]`, from itself or from ids `[R, K]` with -1 for none."""
    if routing.dtype == torch.bool:
        return routing
    mask = routing.new_zeros((len(routing), num_experts + 1), dtype=torch.bool)
    return mask.scatter_(1, routing.long() + 1, True)[:, 1:]
