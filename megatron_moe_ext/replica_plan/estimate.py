"""What spare slots would save on a cluster, modelled from recorded counts.

An expert of W parameters takes 2 W FLOPs per token and 2 W bytes to send, so its size cancels in
the share that is saved. It only sets the seconds, the bytes and the memory.

Shapes: T steps, L MoE layers, E experts.
"""

from dataclasses import dataclass, fields

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.replica_plan.timed import ASSUMED_SPEEDS, Costs, plan_for_time, stock_time

SPARES = (1, 2, 4)
# Attention's forward over that of evenly loaded experts.
ATTENTION = 0.6
_MOST_STEPS = 4
# Wide enough for any real job, and narrow enough that a step's tokens fit in int64.
_RANGES = {
    "expert_mb": (0.001, 10**5),
    "near_link_mb_s": (0.01, 10**8),
    "far_link_mb_s": (0.01, 10**8),
    "expert_gflops": (0.01, 10**9),
    "ranks_per_node": (1, 10**4),
    "tokens_per_rank": (1, 10**7),
    "topk": (1, 10**3),
    "micro_batches": (1, 10**4),
}


@dataclass(frozen=True)
class Job:
    """A training job and its cluster. Each field is a flag of `moe-ext stats`."""

    expert_mb: float  # as bf16
    near_link_mb_s: float = ASSUMED_SPEEDS["near_link_mb_s"]
    far_link_mb_s: float = ASSUMED_SPEEDS["far_link_mb_s"]
    expert_gflops: float = ASSUMED_SPEEDS["expert_gflops"]
    ranks_per_node: int = 8
    tokens_per_rank: int = 4096
    topk: int = 8
    micro_batches: int = 8

    def __post_init__(self) -> None:
        for field in fields(self):
            value, (least, most) = getattr(self, field.name), _RANGES[field.name]
            if not least <= value <= most:
                raise MoeExtError(
                    f"--{field.name.replace('_', '-')} is {value!r:.40}. Give a number from "
                    f"{least} to {most:,}."
                )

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
    memory_mb_per_rank: float  # if every slot keeps its bf16 weights and an fp32 gradient


def estimate(counts: np.ndarray, num_ranks: int, job: Job, min_gain: float = 0.0) -> list[Estimate]:
    """An estimate for each of `SPARES`, from a few evenly spaced steps of `counts` `[T, L, E]`.

    Counts do not show how a step's micro-batches differ, so these are taken to be alike. With
    replicas kept over them, a step then costs what one large micro-batch would.
    """
    _, layers, experts = counts.shape
    if job.topk > experts:
        raise MoeExtError(f"A token cannot choose {job.topk} of {experts} experts. Give --topk.")
    busy = np.flatnonzero(counts.any(axis=(1, 2)))
    steps = busy[np.linspace(0, len(busy) - 1, min(len(busy), _MOST_STEPS), dtype=int)]
    rows = counts[steps].reshape(-1, experts).astype(np.float64)
    rows = rows[rows.any(axis=1)]
    rows /= rows.max(axis=1, keepdims=True)  # so that no sum overflows
    tokens = job.micro_batches * num_ranks * job.tokens_per_rank * job.topk
    loads = np.rint(rows / rows.sum(axis=1, keepdims=True) * tokens).astype(np.int64)

    costs, sampled = job.costs(num_ranks), max(1, len(steps))
    stock = sum(int(stock_time(load, costs)) for load in loads)
    token_seconds = job.expert_mb / job.expert_gflops / 1000
    estimates = []
    for spares in SPARES:
        choices = [plan_for_time(load, spares, costs, min_gain=min_gain) for load in loads]
        saving = sum(choice.saving for choice in choices)
        replicas = sum(int((choice.experts >= 0).sum()) for choice in choices)
        estimates.append(
            Estimate(
                spare_slots=spares,
                share_saved=saving / max(1, stock),
                seconds_saved_per_step=saving * token_seconds / sampled,
                mb_sent_per_step=replicas * (1 + costs.back) * job.expert_mb / sampled,
                memory_mb_per_rank=spares * layers * 3 * job.expert_mb,
            )
        )
    return estimates
