"""Starting the checks on torchrun's ranks, or else on CPU ranks. It imports no Megatron itself."""

import functools
import os
from collections.abc import Callable

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.ranks import OnEvent, run_ranks, torchrun_ranks
from megatron_moe_ext.verify.job import GRACE, SIZES, Job, ranks_needed

_CPU_RANKS = 4  # the most, unless the user asks for more


def launch(job: Job, load: np.ndarray | None, ranks: int | None, on_event: OnEvent) -> None:
    if not torchrun_ranks():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif ranks:
        raise MoeExtError("Under torchrun, verify runs on all its ranks. Leave out --ranks.")
    os.environ.pop("EXPERT_STATISTIC_ITER_RANGE", None)  # or it would write to the job's files
    ranks = ranks or min(ranks_needed({SIZES["ep"]: 2} | job.megatron), _CPU_RANKS)
    run_ranks(functools.partial(_on_rank, job, load), ranks, job.timeout + 2 * GRACE, on_event)


def _on_rank(job: Job, load: np.ndarray | None, emit: Callable[..., None]) -> None:
    from megatron_moe_ext.verify.checks import Verification, plan_for

    plan = plan_for(job)
    if load is not None and load.shape[1] != (experts := plan.job.megatron["num_moe_experts"]):
        raise MoeExtError(
            f"The run log counts {load.shape[1]} experts, and the job has {experts}. Give the "
            "job's own log, or set num_moe_experts."
        )
    Verification(plan, load, emit).run()
