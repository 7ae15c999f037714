"""Balancing one model: giving each micro-batch its plans, and each schedule its kept replicas.

Shapes: L MoE layers of one chunk, K experts per token, R router rows.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Run
from megatron_moe_ext.mcore.model import Chunk, Topology
from megatron_moe_ext.mcore.replicas import planner, speeds, survey
from megatron_moe_ext.mcore.replicas.dispatch import changed_message, widen_hybridep
from megatron_moe_ext.mcore.replicas.forecast import Forecast
from megatron_moe_ext.mcore.replicas.host import HostGroup
from megatron_moe_ext.mcore.replicas.plans import Plans
from megatron_moe_ext.mcore.replicas.pool import Plan, Pool
from megatron_moe_ext.mcore.replicas.transfer import Replicas
from megatron_moe_ext.mcore.step import Step
from megatron_moe_ext.overrides import Overrides

_SAMPLES = 16  # of a schedule's micro-batches, enough to choose the replicas to keep
_STALE = (
    "An expert's weights were written through .data inside a forward-backward, while a replica of "
    "it was kept. Write them between schedules, or in place under torch.no_grad()."
)


class Balancer:
    """Making it is collective, and raises on all ranks if any has a setting that cannot work."""

    def __init__(self, chunks: Sequence[Chunk], topology: Topology, config: Config) -> None:
        self._topology, self._config, groups = topology, config, topology.groups
        self.forecast = Forecast(topology.shape)
        nodes = speeds.find_nodes(groups.ep, config.ranks_per_node)
        self._layers = survey.balanced_layers(
            chunks, topology, config.spare_experts_per_rank, nodes
        )
        self._questions, room = survey.price(self._layers, chunks, topology, config, nodes)
        self._pool = Pool(room)
        # Expert-TP ranks pool their tokens, so they need one plan.
        self._hosts = HostGroup(groups.tp_ep)
        self._planner = planner.Planner(self._hosts, config, len(nodes), topology.shape.topk)
        self._run: Run | None = None
        self._started: set[int] = set()  # chunks that have had a forward in this run

    def install(
        self, overrides: Overrides, chunk: Chunk, current: Callable[[], MicroBatch | None]
    ) -> None:
        for layer in chunk.layers:
            if balanced := self._layers.get(layer.place.ordinal):
                balanced.install(overrides, current, self._pool)
        widen_hybridep(overrides, chunk.decoder.config, self._config.spare_experts_per_rank)

    def part(self) -> Plans:
        return Plans(self)

    def close(self) -> None:
        self._hosts.close()

    def open_step(self) -> None:
        self._pool.bytes_sent = 0
        if self._run is None:
            self._pool.clear()  # what forwards without a backward have left

    def close_step(self, step: Step) -> None:
        step.add(bytes_sent=self._pool.bytes_sent)
        self._pool.bytes_sent = 0

    def send(self, micro_batch: MicroBatch, index: int) -> None:
        if layer := self._layers.get(micro_batch.ordinals[index]):
            layer.experts.send(micro_batch)

    def _join(self, run: Run, step: Step | None) -> None:
        """Replicas are kept within a schedule and no longer, as nothing writes weights in one."""

        def end(failed: bool) -> None:
            self._run, self._started, self._pool.defers = None, set(), False
            if not failed:
                self._pool.settle()
            if self._pool.clear(failed):
                if step is None:
                    raise MoeExtError(_STALE)
                step.error = step.error or _STALE

        self._run, self._pool.defers = run, True
        run.before_reduce.append(self._pool.settle)
        run.at_end.append(end)

    def plan(self, micro_batch: MicroBatch, ids: np.ndarray | None) -> None:
        """Fill its plans from its host `ids` `[L, K, R]`. Collective, with routes or without."""
        if self._layers.keys().isdisjoint(micro_batch.ordinals):
            return
        with internals.profiled("plan_replicas"):
            run = micro_batch.run
            if run is not None and run is not self._run:
                self._join(run, micro_batch.step)
            answer = self._ask(micro_batch, ids)
            for place, flag in zip(micro_batch.places, answer.flags, strict=True):
                if flag & planner.CHANGED:
                    return micro_batch.fail(changed_message(place.number))
            if micro_batch.tally is not None:
                micro_batch.tally.add(stock_time=answer.stock_time, saving=answer.saving)
            self._carry_out(micro_batch, answer)

    def _ask(self, micro_batch: MicroBatch, ids: np.ndarray | None) -> planner.Answer:
        run, pool, questions, flags = micro_batch.run, self._pool, [], []
        free, reduced = pool.free, run is not None and run.ddp and not run.forward_only
        for ordinal in micro_batch.ordinals:
            if (layer := self._layers.get(ordinal)) is None:
                questions.append(planner.Question(None))
                flags.append(0)
                continue
            question, kept = self._questions[ordinal], pool.kept(ordinal) if run else None
            costs = question.costs
            if costs is not None and not micro_batch.has_backward:
                costs = dataclasses.replace(costs, passes=1)
            held = None if kept is None else kept.experts
            questions.append(planner.Question(costs, question.window_per_row, held, free > 0))
            free -= kept is None
            direct = reduced and layer.experts.has_plain_gradients()
            flags.append(
                planner.CHANGED * layer.has_changed()
                | planner.WRITTEN * pool.was_written(ordinal)
                | planner.INDIRECT * (not direct)
                | layer.experts.trainable_bits() * micro_batch.training << planner.TRAINABLE_SHIFT
            )
        ahead, first = None, micro_batch.ordinals[0]
        if run is not None and first not in self._started:
            self._started.add(first)
            if run.size > 1 and self._config.balance_for == "time":
                ahead = self.forecast.ahead(micro_batch, min(run.size, _SAMPLES)), run.size
        counts = self.forecast.now(micro_batch, ids)
        return self._planner.plan(questions, counts, flags, ahead, micro_batch.batch.device)

    def _carry_out(self, micro_batch: MicroBatch, answer: planner.Answer) -> None:
        pool, used = self._pool, answer.experts.max(axis=(1, 2)) >= 0
        tables = to_device(answer.tables, micro_batch.batch.device) if used.any() else None
        for index, ordinal in enumerate(micro_batch.ordinals):
            if (layer := self._layers.get(ordinal)) is None:
                continue
            home, experts, flag = layer.experts.home, answer.experts[index], answer.flags[index]
            direct, bits = not flag & planner.INDIRECT, flag >> planner.TRAINABLE_SHIFT
            trainable = [place for place in range(len(home[0])) if bits >> place & 1]
            if flag & planner.WRITTEN:
                pool.retire(ordinal)
            if tables is None or not used[index]:
                micro_batch[Plans].by_layer[index] = Plan(ordinal, trainable, direct)
                continue
            kept = pool.kept(ordinal) if micro_batch.run else None
            if kept is not None:
                pool.verify(ordinal)
            if kept is not None and np.array_equal(kept.experts, experts):
                replicas = kept
            else:
                replicas = Replicas(experts, home, self._topology.groups.ep, kept)
                if pool.free > 0 and kept is None and micro_batch.run and not micro_batch.last:
                    pool.keep(ordinal, replicas, trainable)
                elif pool.free > 0 and micro_batch.has_backward:
                    pool.park(replicas)
            micro_batch[Plans].by_layer[index] = Plan(
                ordinal, trainable, direct, replicas, tables[index]
            )
