"""`moe-ext replay`: the trainer's log-probs against the engine's, routed live and replayed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state as mpu

import megatron_moe_ext as ext
from megatron_moe_ext.launcher.batches import Dataset, MicroBatch
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.model import build_model
from megatron_moe_ext.launcher.passes import Routing, score
from megatron_moe_ext.launcher.settings import Job
from megatron_moe_ext.routes.diagnosis import diagnose


def _by_rollout(recorded: dict[MicroBatch, list[ext.Routes]]) -> list[ext.Routes]:
    mine: dict[int, ext.Routes] = {}
    for batch, routes in recorded.items():
        mine.update(zip(batch.members, routes, strict=False))
    shares: list[Any] = [None] * mpu.get_data_parallel_world_size()
    dist.all_gather_object(shares, mine, group=mpu.get_data_parallel_group())
    return [routes for _, routes in sorted(item for share in shares for item in share.items())]


def run(job: Job, emit: Callable[..., None]) -> None:
    checkpoint = Checkpoint(job.model)
    data = Dataset(job.load_rollouts(checkpoint), job)
    ext.apply_patches(job.plugin)
    model = build_model(job, checkpoint)
    moe = ext.attach(model)
    batches = data.micro_batches(range(len(data.rollouts)))

    def scored(text: str, routing: Routing) -> Any:
        progress = partial(emit, "progress", text=text)
        return score(model, moe, data, batches, routing, job.temperature, progress)

    live, live_routes = scored("Scoring without replay", lambda batch: moe.record(batch.lengths))
    with moe.step() as report:
        replayed, own_routes = scored(
            "Scoring with replay", lambda batch: moe.replay(batch.routes, observe=True)
        )

    engine = np.concatenate([item.logprobs for item in data.rollouts if item.logprobs is not None])
    own, unreplayed = _by_rollout(own_routes), _by_rollout(live_routes)
    if dist.get_rank() == 0:
        emit(
            "replay",
            rollouts=len(data.rollouts),
            generated_tokens=len(engine),
            live=ext.mismatch_metrics(live, engine),
            replay=ext.mismatch_metrics(replayed, engine),
            **{key.removeprefix("moe/"): value for key, value in report.metrics().items()},
            diagnosis=diagnose(data.rollouts, checkpoint.shape, own=own, live=unreplayed),
        )
    moe.detach()
