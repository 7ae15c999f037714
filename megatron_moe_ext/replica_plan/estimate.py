"""What spare slots would save on a cluster, modelled from recorded counts.

An expert of W parameters takes 2 W FLOPs per token and 2 W bytes to send, so its size cancels in
the share that is saved. It only sets the seconds, the bytes and the memory.

Shapes: T steps, L MoE layers, E experts.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.replica_plan.memory import divide_budget
from megatron_moe_ext.replica_plan.timed import ASSUMED_SPEEDS, Costs, plan_for_time, stock_time

SPARES = (1, 2, 4)
# Attention's forward over that of evenly loaded experts.
ATTENTION = 0.6
_MOST_STEPS = 4
# Wide enough for any real job, and narrow enough that a step's tokens fit in int64.
_Speed = Annotated[float, Field(ge=0.01, le=10**9)]
_Few = Annotated[int, Field(ge=1, le=10**4)]
_Many = Annotated[int, Field(ge=1, le=10**6)]


@dataclass(frozen=True)
class Job:
    """A training job and its cluster. Each field is a flag of `moe-ext stats`."""

    expert_mb: Annotated[float, Field(ge=0.001, le=10**5)]  # as bf16
    near_link_mb_s: _Speed = ASSUMED_SPEEDS["near_link_mb_s"]
    far_link_mb_s: _Speed = ASSUMED_SPEEDS["far_link_mb_s"]
    expert_gflops: _Speed = ASSUMED_SPEEDS["expert_gflops"]
    ranks_per_node: _Few = 8
    tokens_per_rank: Annotated[int, Field(ge=1, le=10**7)] = 4096
    topk: Annotated[int, Field(ge=1, le=10**3)] = 8
    micro_batches: _Few = 8
    pp_size: _Few = 1
    replica_memory_mb: _Many | None = None

    def costs(self, num_ranks: int) -> Costs:
        return Costs(
            nodes=tuple(rank // self.ranks_per_node for rank in range(num_ranks)),
            near=round(1000 * self.expert_gflops / self.near_link_mb_s),
            far=round(1000 * self.expert_gflops / self.far_link_mb_s),
            window=round(ATTENTION * self.tokens_per_rank * self.topk),
        )


@dataclass(frozen=True)
class Estimate:
    """What `spare_slots` on each rank would save and cost, over all layers."""

    spare_slots: int
    share_saved: float  # of the experts' forward and backward, after transfers
    seconds_saved_per_step: float
    mb_sent_per_step: float  # by the whole EP group: weights out, and gradients of that size back
    memory_mb_per_rank: float  # of the replicas that are kept, with their fp32 gradients


def estimate(counts: np.ndarray, num_ranks: int, job: Job, min_gain: float = 0.0) -> list[Estimate]:
    """An estimate for each of `SPARES` that the budget allows, from `counts` `[T, L, E]`.

    Counts do not show how a step's micro-batches differ, so these are taken to be alike. With
    replicas kept over them, a step then costs what one large micro-batch would. The layers for
    which a pipeline stage has no room send theirs for each forward and backward.
    """
    _, layers, experts = counts.shape
    if job.topk > experts:
        raise MoeExtError(f"A token cannot choose {job.topk} of {experts} experts. Give --topk.")
    busy = np.flatnonzero(counts.any(axis=(1, 2)))
    steps = busy[np.linspace(0, len(busy) - 1, min(len(busy), _MOST_STEPS), dtype=int)]
    rows = counts[steps].astype(np.float64)
    rows /= np.maximum(rows.max(axis=2, keepdims=True), 1e-300)  # so that no sum overflows
    tokens = num_ranks * job.tokens_per_rank * job.topk
    loads = tokens * rows / np.maximum(rows.sum(axis=2, keepdims=True), 1)  # of one micro-batch

    costs, sampled, nbytes = job.costs(num_ranks), max(1, len(steps)), round(job.expert_mb * 1e6)
    stock = job.micro_batches * sum(float(stock_time(step, costs).sum()) for step in loads)
    token_seconds = job.expert_mb / job.expert_gflops / 1000
    estimates: list[Estimate] = []
    for spares in SPARES:
        try:
            most, room = divide_budget(
                job.replica_memory_mb, nbytes, nbytes // 2, spares, num_ranks
            )
        except MoeExtError:
            if estimates:
                break
            raise
        saving = trips = 0
        for stage in (part for step in loads for part in np.array_split(step, job.pp_size)):
            free = room
            for load in stage:
                size, times, back = (job.micro_batches, 1, 1) if free else (1, job.micro_batches, 2)
                priced, whole = replace(costs, back=back, max_sent=most), np.rint(load * size)
                choice = plan_for_time(whole.astype(np.int64), spares, priced, min_gain=min_gain)
                saving += times * choice.saving
                trips += times * (1 + back) * int((choice.experts >= 0).sum())
                free -= bool(free and choice.saving)
        kept = min(room, -(-layers // job.pp_size))
        estimates.append(
            Estimate(
                spare_slots=spares,
                share_saved=saving / max(1, stock),
                # The stages of a pipeline work side by side.
                seconds_saved_per_step=saving * token_seconds / sampled / job.pp_size,
                mb_sent_per_step=trips * job.expert_mb / sampled,
                memory_mb_per_rank=spares * kept * 3 * job.expert_mb,
            )
        )
    return estimates
