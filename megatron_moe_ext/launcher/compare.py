"""`moe-ext replay`: the trainer's log-probs against the engine's, without and with replay."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy
from megatron_moe_ext.launcher.settings import Job
from megatron_moe_ext.launcher.verdict import judge


def run(job: Job, emit: Callable[..., None]) -> None:
    rollouts, policy = job.load_rollouts(), Policy(**job.policy_arguments())
    engine = np.concatenate([item.logprobs for item in rollouts if item.logprobs is not None])

    def showing(text: str) -> Callable[..., None]:
        return partial(emit, "progress", text=text)

    own = policy.score(rollouts, "off", observe=True, progress=showing("Scoring without replay"))
    replayed = policy.score(rollouts, "r3", observe=True, progress=showing("Scoring with replay"))
    metrics = {key.removeprefix("moe/"): value for key, value in replayed.report.metrics().items()}

    def rescore(*args: Any, **kwargs: Any) -> Any:
        policy.moe.detach()  # this pass must add nothing to the dumps
        ext.apply_patches(dataclasses.replace(job.plugin, dump_path=None, spare_experts_per_rank=0))
        return policy.score(*args, **kwargs, progress=showing("Trying other temperatures"))

    verdict = judge(
        rollouts,
        replayed.logprobs,
        rescore,
        own.logprobs,
        agreement=metrics["agreement"],
        temperature=job.temperature,
        max_k3=job.max_k3,
    )
    policy.close()
    if dist.get_rank() == 0:
        observed = replayed.own_routes or []
        emit(
            "replay",
            rollouts=len(rollouts),
            generated_tokens=len(engine),
            live=ext.mismatch_metrics(own.logprobs, engine),
            replay=ext.mismatch_metrics(replayed.logprobs, engine),
            **metrics,
            diagnosis=ext.diagnose(rollouts, policy.shape, own=observed, live=own.own_routes),
            verdict=verdict,
        )
