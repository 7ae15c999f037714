"""`moe-ext train`: clipped GRPO steps on saved rollouts. Copy this loop into your own launcher."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core import dist_checkpointing

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import logprobs
from megatron_moe_ext.launcher.batches import Dataset, MicroBatch
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.grpo import advantages, clipped_loss
from megatron_moe_ext.launcher.model import build_model, build_optimizer
from megatron_moe_ext.launcher.passes import forward_backward, score, sum_over_ranks
from megatron_moe_ext.launcher.settings import TrainJob


def run(job: TrainJob, emit: Callable[..., None]) -> None:
    checkpoint = Checkpoint(job.model)
    data = Dataset(job.load_rollouts(checkpoint), job)
    ext.apply_patches(job.plugin)
    model, optimizer = build_optimizer(job, build_model(job, checkpoint))
    moe = ext.attach(model)

    def routing(batch: MicroBatch) -> Any:
        return moe.live(batch.lengths) if job.mode == "off" else moe.replay(batch.routes)

    # The old policy's log-probs. R3 replays the engine's routes here too; R2 records its own.
    emit("progress", text="Scoring the old policy", done=0, total=job.steps)
    members, size = range(len(data.rollouts)), job.batch_size or len(data.rollouts)
    minibatches = [data.micro_batches(members[i : i + size]) for i in members[::size]]
    first_pass = (lambda batch: moe.record(batch.lengths)) if job.mode == "r2" else routing
    advantage = advantages(data.rollouts).to(torch.cuda.current_device())
    old_logprobs = torch.zeros_like(advantage)
    for batches in minibatches[: job.steps]:
        with moe.step():  # checks the agreement before any weight changes
            scored, recorded = score(model, moe, data, batches, first_pass, job.temperature)
        old_logprobs += scored
        for batch, routes in recorded.items():
            batch.routes = routes

    def forward_step(batches: Iterator[MicroBatch], chunk: Any) -> Any:
        batch = next(batches)
        loss = functools.partial(clipped_loss, batch.places, old_logprobs, advantage, job.clip)
        with routing(batch):
            return logprobs.forward(chunk, batch, [job.temperature]), loss

    for step, batches in zip(range(job.steps), itertools.cycle(minibatches)):
        emit("progress", text="Training", done=step, total=job.steps)
        optimizer.zero_grad()
        for chunk in model:
            chunk.zero_grad_buffer()
        with moe.step() as report:
            results = forward_backward(forward_step, model, batches)
        _, grad_norm, _ = optimizer.step()

        totals = sum((result["totals"] for result in results), advantage.new_zeros(3))
        loss, clipped, tokens = sum_over_ranks(totals).tolist()
        log = {"loss": loss / max(tokens, 1), "clip_fraction": clipped / max(tokens, 1)}
        emit("step", step=step, **log, grad_norm=float(grad_norm), **report.metrics())

    if job.save is not None:
        state = {f"model{i}": c.module.sharded_state_dict() for i, c in enumerate(model)}
        dist_checkpointing.save(state, str(job.save))
    moe.detach()
