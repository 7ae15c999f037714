"""`moe-ext replay`: the trainer's log-probs against the engine's, without and with replay."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu

import megatron_moe_ext as ext
from megatron_moe_ext.launcher.batches import Dataset, MicroBatch
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.model import build_model
from megatron_moe_ext.launcher.passes import Routing, score
from megatron_moe_ext.launcher.settings import Job
from megatron_moe_ext.routes.diagnosis import diagnose
from megatron_moe_ext.routes.verdict import TEMPERATURES, Scores, judge

_RESCORED_ROLLOUTS, _RESCORED_TOKENS = 8, 512


def _by_rollout(recorded: dict[MicroBatch, list[ext.Routes]]) -> list[ext.Routes]:
    mine: dict[int, ext.Routes] = {}
    for batch, routes in recorded.items():
        mine.update(zip(batch.members, routes, strict=False))
    shares: list[Any] = [None] * mpu.get_data_parallel_world_size()
    dist.all_gather_object(shares, mine, group=mpu.get_data_parallel_group())
    return [routes for _, routes in sorted(item for share in shares for item in share.items())]


def _at_other_temperatures(
    job: Job, model: list[Any], data: Dataset, emit: Callable[..., None], wrong: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A sample `[n]` of the `wrong` tokens, and their replayed log-probs `[n, TEMPERATURES]`."""
    members, counts = np.unique(data.owners[wrong], return_counts=True)
    members = np.sort(members[counts.argsort()[-_RESCORED_ROLLOUTS:]])
    places = np.flatnonzero(np.isin(data.owners, members))  # of their tokens among all
    sample = np.flatnonzero(wrong[places])
    sample = sample[:: -(-len(sample) // _RESCORED_TOKENS)]
    few = Dataset([data.rollouts[member] for member in members], job)
    batches = few.micro_batches(range(len(members)))
    for batch in batches:
        batch.target[~torch.isin(batch.target, batch.target.new_tensor(sample))] = -1
    # This pass must add nothing to the dumps.
    ext.apply_patches(dataclasses.replace(job.plugin, dump_path=None, spare_experts_per_rank=0))
    moe, progress = ext.attach(model), partial(emit, "progress", text="Trying other temperatures")
    table, _ = score(
        model, moe, few, batches, lambda batch: moe.replay(batch.routes), TEMPERATURES, progress
    )
    moe.detach()
    return places[sample], table.cpu().numpy()[sample]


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
    metrics = {key.removeprefix("moe/"): value for key, value in report.metrics().items()}
    moe.detach()
    # Every rank judges the same log-probs, so all of them score again or none does.
    scores = Scores(
        trainer=replayed.cpu().numpy(),
        engine=engine,
        rollout=data.owners,
        own=live.cpu().numpy(),
        agreement=metrics["agreement"],
        temperature=job.temperature,
        rescore=partial(_at_other_temperatures, job, model, data, emit),
    )
    verdict = judge(scores, job.max_k3)
    if dist.get_rank() == 0:
        emit(
            "replay",
            rollouts=len(data.rollouts),
            generated_tokens=len(engine),
            live=ext.mismatch_metrics(live, engine),
            replay=ext.mismatch_metrics(replayed, engine),
            **metrics,
            diagnosis=diagnose(data.rollouts, checkpoint.shape, own=own, live=unreplayed),
            verdict=verdict,
        )
