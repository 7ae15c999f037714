"""Balancing one model: giving each micro-batch its plans, and each schedule its kept replicas."""

import dataclasses
import functools
import weakref
import zlib
from collections.abc import Sequence

import numpy as np
import torch

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.hosts import Hosts, own_group
from megatron_moe_ext.mcore.micro_batch import Current, MicroBatch, Part, Run
from megatron_moe_ext.mcore.model import Chunk, Topology
from megatron_moe_ext.mcore.replicas import costs, exactness, plan, transfer
from megatron_moe_ext.mcore.replicas.dispatch import Dispatch, widen_hybridep
from megatron_moe_ext.mcore.replicas.pool import Kept, Plan, Pool
from megatron_moe_ext.mcore.step import Step
from megatron_moe_ext.overrides import Overrides

_SAMPLES = 16  # of a schedule's micro-batches, enough to choose the replicas to keep
_STALE = (
    "An expert's weights were written through .data inside a forward-backward, while a replica of "
    "it was kept. Write them between schedules, or in place under torch.no_grad()."
)


class Plans(Part):
    """A micro-batch's plan for each balanced layer, by ordinal."""

    def __init__(self, balancer: "Balancer") -> None:
        self._balancer = weakref.proxy(balancer)  # which holds the model's modules
        self._early: set[int] = set()

    def begin(self, micro_batch: MicroBatch) -> None:
        with internals.profiled("plan_replicas"):
            self.by_layer: dict[int, Plan] = self._balancer.plans_for(micro_batch)

    def before_layer(self, micro_batch: MicroBatch, position: int) -> None:
        """Weights leave before a layer's attention, so that they travel while it runs."""
        for place in micro_batch.places:
            # A recompute goes through the layers backwards.
            if early := place.sends_at == position and not micro_batch.finished:
                self._early.add(place.ordinal)
            if (early or place.position == position) and place.ordinal in self.by_layer:
                self._balancer.layers[place.ordinal].experts.send(self.by_layer[place.ordinal])

    def finish(self, micro_batch: MicroBatch) -> None:
        for ordinal in self.by_layer:
            self._balancer.late[ordinal, micro_batch.training] = ordinal not in self._early


class Balancer:
    """Making it is collective, and raises on all ranks if any has a setting that cannot work."""

    def __init__(
        self, chunks: Sequence[Chunk], topology: Topology, config: Config, hosts: Hosts
    ) -> None:
        self._config, groups = config, topology.groups
        self.forecast = plan.Forecast(topology.shape)
        # NCCL runs a group's operations in order, so the dispatcher's would wait for a transfer.
        self._links = own_group(groups.ep)
        self._hosts = hosts  # expert-TP ranks pool their tokens, so they need one plan
        nodes = costs.find_nodes(groups.ep, config.ranks_per_node)
        with topology.failing_together():
            layers = {
                layer.place.ordinal: Dispatch(layer, config.spare_experts_per_rank, groups, nodes)
                for chunk in chunks
                for layer in chunk.layers
            }
        exact = exactness.exact_layers({n: at.original for n, at in layers.items()}, topology)
        self.layers = {ordinal: layers[ordinal] for ordinal in exact}
        experts = {ordinal: layer.experts.home[0] for ordinal, layer in self.layers.items()}
        self._prices, room = costs.price(experts, chunks, topology, config, nodes, self._links)
        self._pool = Pool(room)
        # By layer and training: whether the last forward went around `before_layer`, as a CUDA
        # graph may. Attention then hides nothing.
        self.late: dict[tuple[int, bool], bool] = {}
        self._run: Run | None = None
        self._started: set[int] = set()  # chunks that have had a forward in this run

    def install(self, overrides: Overrides, chunk: Chunk, current: Current) -> None:
        for layer in chunk.layers:
            if balanced := self.layers.get(layer.place.ordinal):
                balanced.install(overrides, current, lambda at: at[Plans].by_layer, self._pool)
        widen_hybridep(overrides, chunk.decoder.config, self._config.spare_experts_per_rank)

    def part(self) -> Plans:
        return Plans(self)

    def open_step(self) -> None:
        self._pool.bytes_sent = 0
        if self._run is None:
            self._pool.clear()  # what forwards without a backward have left

    def close_step(self, step: Step) -> None:
        step.add(bytes_sent=self._pool.bytes_sent)
        self._pool.bytes_sent = 0

    def _join(self, run: Run, step: Step | None) -> None:
        """Replicas are kept within a schedule and no longer, as nothing writes weights in one."""
        complete = functools.partial(self._pool.complete, torch.cuda.current_stream())

        def end(failed: bool) -> None:
            self._run, self._started, self._pool.defers = None, set(), False
            if failed:
                return self._pool.reset()
            complete()
            if self._pool.clear():
                if step is None:
                    raise MoeExtError(_STALE)
                step.error = step.error or _STALE

        self._run, self._pool.defers = run, True
        run.before_reduce.append(complete)
        run.at_end.append(end)

    def plans_for(self, micro_batch: MicroBatch) -> dict[int, Plan]:
        """Collective, with routes or without."""
        rows = [row for row, ordinal in enumerate(micro_batch.ordinals) if ordinal in self.layers]
        if not rows:
            return {}
        run, ordinals, ahead = micro_batch.run, [micro_batch.ordinals[row] for row in rows], None
        if run is not None and run is not self._run:
            self._join(run, micro_batch.step)
        if run is not None and micro_batch.chunk_number not in self._started:
            self._started.add(micro_batch.chunk_number)
            if run.size > 1 and self._config.balance_for == "time":
                ahead = self.forecast.ahead(micro_batch, min(run.size, _SAMPLES))[rows], run.size
        counts = self.forecast.of(micro_batch, micro_batch.known_counts())[rows]
        flags, experts, tables, traffic, times = plan.plan_layers(
            self._states(micro_batch, ordinals),
            counts,
            ahead,
            self._config,
            self._hosts.group,
            functools.partial(self._hosts.exchange, device=micro_batch.batch.device),
        )
        # Nothing is known of the other ranks in a layer that is not balanced.
        micro_batch.vetoes[:], micro_batch.traffic = plan.VETOES, {}
        for ordinal, flag in zip(ordinals, flags, strict=True):
            if flag & plan.CHANGED:
                micro_batch.fail(self.layers[ordinal].original.changed_message)
                return {ordinal: Plan(ordinal) for ordinal in ordinals}
        micro_batch.vetoes[rows] = np.array(flags) & plan.VETOES
        micro_batch.traffic = dict(zip(rows, traffic, strict=True))
        if micro_batch.tally is not None:
            micro_batch.tally.add(planned=1, **times)
        on_device = micro_batch.on_device(tables) if experts.max() >= 0 else None
        plans, below = {}, None
        for row, (ordinal, flag) in enumerate(zip(ordinals, flags, strict=True)):
            bits = flag >> plan.TRAINABLE_SHIFT
            trainable = [place for place in range(bits.bit_length()) if bits >> place & 1]
            direct = not flag & plan.INDIRECT
            plans[ordinal] = new = Plan(ordinal, trainable, direct, micro_batch.last, below)
            if flag & plan.WRITTEN:
                self._pool.return_sums(ordinal)
                self._pool.kept.pop(ordinal).replicas.drop()
            if on_device is not None and experts[row].max() >= 0:
                new.replicas = self._replicas(micro_batch, new, experts[row])
                new.table, below = on_device[row], new
        return plans

    def _states(self, micro_batch: MicroBatch, ordinals: list[int]) -> list[plan.LayerState]:
        run, free, states = micro_batch.run, self._pool.free, []
        reduced = run is not None and run.ddp and not run.forward_only
        for ordinal in ordinals:
            layer, (price, window) = self.layers[ordinal], self._prices[ordinal]
            kept = self._pool.kept.get(ordinal)
            written = kept is not None and kept.sent_versions not in (None, kept.versions())
            flags = (
                int(micro_batch.vetoes[micro_batch.ordinals.index(ordinal)])
                | plan.CHANGED * layer.has_changed()
                | plan.WRITTEN * written
                | plan.INDIRECT * (not (reduced and layer.experts.has_plain_gradients()))
                | layer.experts.trainable_bits() * micro_batch.training << plan.TRAINABLE_SHIFT
            )
            if not micro_batch.has_backward:
                price = dataclasses.replace(price, passes=1)
            held = kept.replicas.experts if kept and run else None
            window *= not self.late.get((ordinal, micro_batch.training))
            traits = zlib.crc32(repr(layer.original.traits()).encode())
            states.append(plan.LayerState(price, window, held, free > 0, flags, traits))
            free -= held is None
        return states

    def _replicas(
        self, micro_batch: MicroBatch, new: Plan, experts: np.ndarray
    ) -> transfer.Replicas:
        """The kept ones if they are these, or else new ones, held as long as there is room for."""
        pool, home = self._pool, self.layers[new.layer].experts.home
        if kept := pool.kept.get(new.layer) if micro_batch.run else None:
            pool.verify(kept)
            if np.array_equal(kept.replicas.experts, experts):
                return kept.replicas
        replicas = transfer.Replicas(experts, home, self._links, kept.replicas if kept else None)
        if pool.free > 0 and not kept and micro_batch.run and not micro_batch.last:
            pool.kept[new.layer] = Kept(replicas, new.trainable)
        elif pool.free > 0 and micro_batch.has_backward:
            pool.saved.append(replicas)
        return replicas
