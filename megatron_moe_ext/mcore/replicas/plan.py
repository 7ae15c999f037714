"""Choosing a micro-batch's replicas on the host, before its forward runs.

The layers are dealt out to the ranks that pool their tokens (EP and expert TP). Each rank gets
everyone's counts for its own layers, plans them, and tells every rank its part.

Shapes: M MoE layers of the model, L of one chunk, E experts, K experts per token, R router rows,
S spare slots per rank, P slots in all, G ranks that plan together.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import count_routes
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Traffic
from megatron_moe_ext.mcore.model import route_columns
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.replica_plan.slots import share_out, slot_sizes, slot_tables
from megatron_moe_ext.replica_plan.timed import Choice, Costs, plan_for_time, stock_time
from megatron_moe_ext.rollouts.routes import stored

# What each rank says of each layer, beside its counts. A plan has the OR over the ranks.
VETOES, CHANGED, WRITTEN, INDIRECT = 3, 4, 8, 16  # the first two bits are the micro-batch's
TRAINABLE_SHIFT = 5  # one bit for each of an expert's parameters


class Forecast:
    """This rank's tokens for each expert. Those without routes route as the last step's did."""

    def __init__(self, shape: ModelShape) -> None:
        self._shape = shape
        # Each expert's share of its layer's load, [M, E], in the last step and the one before.
        self._shares = self._earlier = np.zeros((len(shape.moe_layers), shape.num_experts))

    def learn(self, counts: np.ndarray) -> None:
        """From a step's `counts` `[M, E]`."""
        self._earlier = self._shares
        if counts.any():
            self._shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    def of(self, micro_batch: MicroBatch, known: np.ndarray) -> np.ndarray:
        """`[L, E]`, from the counts `[L, 1 + E]` that have the missing routes first."""
        # A rerun is compared bit by bit with the first run, so it must have that run's plans.
        rerun = micro_batch.step is not None and micro_batch.step.rerun
        shares = (self._earlier if rerun else self._shares)[micro_batch.ordinals]
        return known[:, 1:] + np.rint(known[:, :1] * shares).astype(np.int64)

    def ahead(self, micro_batch: MicroBatch, samples: int) -> np.ndarray:
        """`[L, samples, E]`: micro-batches from all over the step, by its announced routes."""
        given = micro_batch.step.announced if micro_batch.step else []
        announced = [some for part in given if (some := [s.routes for s in part if s.routes])]
        shard = micro_batch.batch.shard
        # Any equal share of the tokens will do, as the ranks' counts are only ever added up.
        first, every = shard.cp_rank * shard.sp_size + shard.sp_rank, shard.cp_size * shard.sp_size

        def counts(sample: int) -> np.ndarray:
            routes = announced[sample * len(announced) // samples] if announced else []
            with suppress(MoeExtError, ValueError):  # a hint: `replay` reports what does not fit
                columns = route_columns(routes, micro_batch.topology, micro_batch.ordinals)
                parts = [stored(r)[first::every, at] for r, at in zip(routes, columns, strict=True)]
                ids = np.concatenate(parts).swapaxes(0, 1).clip(-1, self._shape.num_experts - 1)
                return count_routes(ids, self._shape.num_experts)
            unknown = np.zeros((len(micro_batch.places), 1 + self._shape.num_experts), np.int64)
            unknown[:, 0] = np.prod(micro_batch.batch.shape) * self._shape.topk
            return unknown

        return np.stack([self.of(micro_batch, counts(n)) for n in range(samples)], axis=1)


class LayerState(NamedTuple):
    """One layer before it is planned. Ranks share what they differ in: `flags` and `traits`."""

    costs: Costs
    window_per_token: float  # what attention hides, for each token of the layer's load
    kept: np.ndarray | None  # [ranks, S]: the experts of its kept replicas
    has_room: bool  # whether new replicas will stay until they are no longer needed
    flags: int
    traits: int = 0  # a checksum of what must be alike on all ranks


def plan_layers(
    layers: list[LayerState],
    counts: np.ndarray,
    ahead: tuple[np.ndarray, int] | None,
    config: Config,
    group: dist.ProcessGroup,
    exchange: Callable[[np.ndarray], np.ndarray],
) -> tuple[list[int], np.ndarray, np.ndarray, list[Traffic], dict[str, int]]:
    """Collective: `exchange` is an all-to-all over `group`. `counts` `[L, E]` are this rank's.

    `ahead` holds samples `[L, samples, E]` of the schedule's micro-batches, and their number.

    Returns:
        The layers' flags, each spare slot's expert `[L, ranks, S]`, this rank's `slot_tables`
        `[L, 4, P]` and traffic, and the modelled times of the layers that this rank planned.
    """
    size, slots = group.size(), (len(layers[0].costs.nodes), config.spare_experts_per_rank)

    def deal(by_layer: np.ndarray) -> np.ndarray:
        """From this rank's `[L, ...]` to `[own layers, G, ...]`. Layer l goes to rank l mod G."""
        padded = np.zeros((len(layers) + -len(layers) % size, *by_layer.shape[1:]), np.int64)
        padded[: len(layers)] = by_layer
        return exchange(padded.reshape(-1, size, *padded.shape[1:]).swapaxes(0, 1)).swapaxes(0, 1)

    heard = deal(np.column_stack([counts, [(layer.flags, layer.traits) for layer in layers]]))
    if ahead is not None:
        samples = deal(ahead[0]).sum(axis=1)[:, np.arange(ahead[1]) * ahead[0].shape[1] // ahead[1]]
    # For each rank and own layer: the flags, each spare slot's expert, start and stop, and what
    # each rank will send to its slots.
    head, local = 1 + 3 * slots[0] * slots[1], counts.shape[1] // slots[0] + slots[1]
    told = np.zeros((size, len(heard), head + size * local), dtype=np.int64)
    times = dict(stock_time=0, saving=0)
    for own, layer in enumerate(layers[group.rank() :: size]):
        by_source, (said, traits) = heard[own, :, :-2], heard[own, :, -2:].T
        flags = int(np.bitwise_or.reduce(said)) | CHANGED * (len(set(traits)) > 1)
        load, later = by_source.sum(axis=0), None
        if ahead is not None and samples[own].any():
            later = np.vstack([load, samples[own, 1:]])
        choice = _choose(layer._replace(flags=flags), load, later, config)
        times["stock_time"] += int(stock_time(load, layer.costs))
        times["saving"] += choice.saving
        ranges, experts = (
            share_out(choice.experts, choice.tokens, by_source),
            np.tile(choice.experts, (size, 1, 1)),
        )
        sent = slot_sizes(slot_tables(experts, ranges, by_source), by_source)  # [G, P]
        arriving = sent.reshape(size, slots[0], local).swapaxes(0, 1).repeat(size // slots[0], 0)
        parts = np.full(size, flags), experts, ranges, arriving
        told[:, own] = np.hstack([part.reshape(size, -1) for part in parts])
    mine = exchange(told).swapaxes(0, 1).reshape(-1, told.shape[2])[: len(layers)]
    by_slot = mine[:, 1:head].reshape(len(layers), 3, *slots)
    tables = slot_tables(by_slot[:, 0], by_slot[:, 1:], counts)
    traffic = map(Traffic, slot_sizes(tables, counts), mine[:, head:].reshape(-1, size, local))
    return mine[:, 0].tolist(), by_slot[:, 0], tables, list(traffic), times


def _choose(
    layer: LayerState, load: np.ndarray, ahead: np.ndarray | None, config: Config
) -> Choice:
    trains = layer.costs.passes > 1
    returns = trains and layer.flags >> TRAINABLE_SHIFT != 0
    costs = dataclasses.replace(
        layer.costs,
        window=int(layer.window_per_token * load.sum()),
        back=returns + (trains and not layer.has_room),
    )
    return plan_for_time(
        load,
        config.spare_experts_per_rank,
        costs,
        min_gain=config.min_balancing_gain,
        held=None if layer.flags & WRITTEN else layer.kept,
        ahead=ahead if layer.has_room and not (returns and layer.flags & INDIRECT) else None,
    )
