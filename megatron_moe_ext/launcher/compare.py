"""`moe-ext replay`: the trainer's log-probs against the engine's, without and with replay."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher.policy import Policy
from megatron_moe_ext.launcher.settings import Job
from megatron_moe_ext.routes import verdict

_RESCORED_ROLLOUTS, _RESCORED_TOKENS = 8, 512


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

    def at_other_temperatures(wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A sample `[n]` of the `wrong` tokens, and their log-probs `[n, TEMPERATURES]`."""
        members, counts = np.unique(owners[wrong], return_counts=True)
        members = np.sort(members[counts.argsort()[-_RESCORED_ROLLOUTS:]])
        places = np.flatnonzero(np.isin(owners, members))  # of their tokens among all
        sample = places[wrong[places]]
        sample = sample[:: -(-len(sample) // _RESCORED_TOKENS)]
        mask = np.isin(places, sample)
        policy.moe.detach()  # this pass must add nothing to the dumps
        ext.apply_patches(dataclasses.replace(job.plugin, dump_path=None, spare_experts_per_rank=0))
        table = policy.score(
            [rollouts[member] for member in members],
            temperatures=verdict.TEMPERATURES,
            mask=mask,
            progress=showing("Trying other temperatures"),
        )
        return sample, table.logprobs[mask]

    # Every rank judges the same log-probs, so all of them score again or none does.
    scores = verdict.Scores(
        trainer=replayed.logprobs,
        engine=engine,
        rollout=owners,
        own=live.logprobs,
        agreement=metrics["agreement"],
        temperature=job.temperature,
        rescore=at_other_temperatures,
    )
    judged = verdict.judge(scores, job.max_k3)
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
            verdict=judged,
        )
