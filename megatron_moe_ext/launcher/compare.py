"""`moe-ext replay`: the trainer's log-probs against the engine's, without and with replay."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy
from megatron_moe_ext.launcher.settings import Job


def run(job: Job, emit: Callable[..., None]) -> None:
    rollouts, policy = job.load_rollouts(), Policy(**job.policy_arguments())
    engine = np.concatenate([item.logprobs for item in rollouts if item.logprobs is not None])
    generated = [len(item.token_ids) - item.prompt_length for item in rollouts]
    owners = np.arange(len(rollouts)).repeat(generated)

    def showing(text: str) -> Callable[..., None]:
        return partial(emit, "progress", text=text)

    live = policy.score(rollouts, "off", observe=True, progress=showing("Scoring without replay"))
    replayed = policy.score(rollouts, "r3", observe=True, progress=showing("Scoring with replay"))
    metrics = {key.removeprefix("moe/"): value for key, value in replayed.report.metrics().items()}

    def rescore(tokens: np.ndarray, temperatures: list[float]) -> np.ndarray:
        members = np.unique(owners[tokens])
        mask = tokens[np.isin(owners, members)]
        policy.moe.detach()  # this pass must add nothing to the dumps
        ext.apply_patches(dataclasses.replace(job.plugin, dump_path=None, spare_experts_per_rank=0))
        some, progress = [rollouts[i] for i in members], showing("Trying other temperatures")
        scores = policy.score(some, temperatures=temperatures, mask=mask, progress=progress)
        return np.asarray(scores.logprobs[mask])

    # Every rank judges the same log-probs, so all of them score again or none does.
    cuts = np.cumsum(generated)[:-1]
    verdict = ext.diagnose_logprobs(
        np.split(replayed.logprobs, cuts),
        np.split(engine, cuts),
        own_logprobs=np.split(live.logprobs, cuts),
        agreement=metrics["agreement"],
        temperature=job.temperature,
        max_k3=job.max_k3,
        rescore=rescore,
    )
    policy.close()
    if dist.get_rank() == 0:
        own, unreplayed = replayed.own_routes or [], live.own_routes
        emit(
            "replay",
            rollouts=len(rollouts),
            generated_tokens=len(engine),
            live=ext.mismatch_metrics(live.logprobs, engine),
            replay=ext.mismatch_metrics(replayed.logprobs, engine),
            **metrics,
            diagnosis=ext.diagnose(rollouts, policy.shape, own=own, live=unreplayed),
            verdict=verdict,
        )
