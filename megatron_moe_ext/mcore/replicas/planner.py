"""Planning a micro-batch's replicas before its forward runs.

The layers are dealt out to the ranks that pool their tokens (EP and expert TP). Each rank gets
everyone's counts for its own layers, plans them, and tells every rank its part.

Shapes: L layers, E experts, S spare slots per rank, G ranks that plan together.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch

from megatron_moe_ext.config import Config
from megatron_moe_ext.mcore.replicas.host import HostGroup
from megatron_moe_ext.replica_plan.replicas import as_slots, plan_replicas, share_out, slot_tables
from megatron_moe_ext.replica_plan.timed import Choice, Costs, plan_for_time, stock_time, time_of

# What each rank says of each layer, beside its counts. The answer is the OR over the ranks.
CHANGED, WRITTEN, INDIRECT = 1, 2, 4
TRAINABLE_SHIFT = 3  # one bit for each of an expert's parameters


@dataclass(frozen=True)
class Question:
    """What all ranks know of one layer before they have heard from each other."""

    costs: Costs | None  # None leaves the layer alone
    window_per_row: float = 0
    held: np.ndarray | None = None  # [ranks, S]: its kept replicas
    has_room: bool = False  # whether new replicas will stay until they are no longer needed


@dataclass(frozen=True)
class Answer:
    flags: list[int]  # [L]
    experts: np.ndarray  # [L, ranks, S]
    tables: np.ndarray  # [L, 4, P], for this rank
    # Of the layers that this rank planned, in their experts' token-forwards.
    stock_time: int
    saving: int


class Planner:
    def __init__(self, hosts: HostGroup, config: Config, ranks: int, topk: int) -> None:
        self._hosts, self._config, self._ranks, self._topk = hosts, config, ranks, topk

    def _deal(self, by_layer: np.ndarray, device: torch.device) -> np.ndarray:
        """From this rank's `[L, ...]` to `[own layers, G, ...]`. Layer l goes to rank l mod G."""
        size = self._hosts.size
        padded = np.zeros((len(by_layer) + -len(by_layer) % size, *by_layer.shape[1:]), np.int64)
        padded[: len(by_layer)] = by_layer
        by_rank = padded.reshape(-1, size, *by_layer.shape[1:]).swapaxes(0, 1)
        return self._hosts.swap(by_rank, device).swapaxes(0, 1)

    def plan(
        self,
        questions: list[Question],
        counts: np.ndarray,
        flags: list[int],
        ahead: tuple[np.ndarray, int] | None,
        device: torch.device,
    ) -> Answer:
        """Collective. `counts` `[L, E]` are this rank's.

        `ahead` holds samples `[L, samples, E]` of the schedule's micro-batches, and their number.
        """
        size, spares = self._hosts.size, self._config.spare_experts_per_rank
        heard = self._deal(np.column_stack([counts, flags]), device)
        samples = None if ahead is None else self._deal(ahead[0], device).sum(axis=1)
        # For each rank and own layer: the flags, and each slot's expert, start and stop.
        told = np.zeros((size, len(heard), 1 + 3 * self._ranks * spares), dtype=np.int64)
        stock = saving = 0
        for own, question in enumerate(questions[self._hosts.rank :: size]):
            by_source, flag = heard[own, :, :-1], int(np.bitwise_or.reduce(heard[own, :, -1]))
            load, later = by_source.sum(axis=0), None
            if ahead is not None and samples is not None and samples[own].any():
                later = samples[own][np.arange(ahead[1]) * samples.shape[1] // ahead[1]]
                later[0] = load
            choice = self._choose(question, flag, load, later)
            if question.costs is not None:
                stock += int(stock_time(load, question.costs))
                saving += choice.saving
            ranges = share_out(choice.experts, choice.tokens, by_source).reshape(size, -1)
            told[:, own, 0] = flag
            told[:, own, 1 : 1 + choice.experts.size] = choice.experts.ravel()
            told[:, own, 1 + choice.experts.size :] = ranges
        mine = self._hosts.swap(told, device).swapaxes(0, 1).reshape(-1, told.shape[2])
        slots = mine[: len(counts), 1:].reshape(len(counts), 3, self._ranks, spares)
        tables = slot_tables(slots[:, 0], slots[:, 1:], counts)
        return Answer(mine[: len(counts), 0].tolist(), slots[:, 0], tables, stock, saving)

    def _choose(
        self, question: Question, flag: int, load: np.ndarray, ahead: np.ndarray | None
    ) -> Choice:
        spares, min_gain = self._config.spare_experts_per_rank, self._config.min_balancing_gain
        if question.costs is None:
            return Choice(*as_slots([], self._ranks, spares), 0)
        if self._config.balance_for == "tokens":
            return self._for_tokens(question.costs, load)
        rows = load.sum() / self._topk / self._hosts.size
        trains = question.costs.passes > 1
        returns = trains and flag >> TRAINABLE_SHIFT != 0
        costs = dataclasses.replace(
            question.costs,
            window=int(question.window_per_row * rows),
            back=returns + (trains and not question.has_room),
        )
        held = None if flag & WRITTEN else question.held
        ahead = ahead if question.has_room and not (returns and flag & INDIRECT) else None
        return plan_for_time(load, spares, costs, min_gain=min_gain, held=held, ahead=ahead)

    def _for_tokens(self, costs: Costs, load: np.ndarray) -> Choice:
        spares, min_gain = self._config.spare_experts_per_rank, self._config.min_balancing_gain
        replicas = plan_replicas(load, self._ranks, spares, min_gain)
        owners = [replica.expert * self._ranks // len(load) for replica in replicas]
        if owners and np.bincount(owners).max() > costs.max_sent:  # too much for the budget
            return plan_for_time(load, spares, costs, min_gain=min_gain)
        slots = as_slots(replicas, self._ranks, spares)
        return Choice(*slots, int(stock_time(load, costs)) - time_of(load, *slots, costs))
