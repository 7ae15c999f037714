"""`moe-ext train`: GRPO on a live engine or on saved rollouts, with the public API alone."""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import VLLM, Policy, SGLang, advantages
from megatron_moe_ext.launcher.settings import TrainJob

Emit = Callable[..., None]
Log = dict[str, float]


def run(job: TrainJob, emit: Emit) -> None:
    policy = Policy(**job.policy_arguments())
    (_on_saved_rollouts if job.engine is None else _on_live_engine)(job, policy, emit)
    policy.close()


def _on_live_engine(job: TrainJob, policy: Policy, emit: Emit) -> None:
    assert job.engine is not None
    prompts, reward = job.load_task()
    settings, size = dict(vars(job.engine)), job.prompts_per_step
    settings |= {"top_p": job.top_p, "top_k": job.top_k}
    engine = {"vllm": VLLM, "sglang": SGLang}[settings.pop("kind")](policy=policy, **settings)

    def take_step(step: int) -> Log:
        batch = [prompts[i % len(prompts)] for i in range(step * size, (step + 1) * size)]
        rollouts = engine.generate(
            batch,
            reward,
            n=job.samples_per_prompt,
            max_tokens=job.max_tokens,
            seed=[job.seed, step],
        )
        old = policy.score(rollouts, job.mode, observe=True)
        log = policy.check(old, max_k3=job.max_k3)
        log |= policy.train(old, advantages(rollouts), clip=job.clip)

        log["reward"] = float(np.mean([item.reward or 0 for item in rollouts]))
        engines_routes = [item.routes for item in rollouts]
        log["engine_agreement"] = ext.route_agreement(old.own_routes or [], engines_routes)
        return log

    keys = ["prompts_per_step", "samples_per_prompt", "max_tokens", "seed", "top_p", "top_k"]
    experiment = {key: getattr(job, key) for key in keys}
    experiment["prompts"] = _digest([json.dumps(prompts, sort_keys=True, default=str).encode()])
    experiment["reward"] = Path(str(job.reward)).name
    with suppress(TypeError, OSError):  # a compiled function has no source
        experiment["reward_code"] = _digest([Path(inspect.getfile(reward)).read_bytes()])
    _train(job, policy, emit, take_step, experiment)
    engine.update_weights()  # after the export, which a failing server must not cost


def _on_saved_rollouts(job: TrainJob, policy: Policy, emit: Emit) -> None:
    rollouts = job.load_rollouts()
    size, advantage = job.batch_size or len(rollouts), advantages(rollouts)
    parts = [slice(start, start + size) for start in range(0, len(rollouts), size)][: job.steps]
    # The old policy is the model as it was loaded, so this comes before any resume.
    emit("progress", text="Scoring the old policy", done=0, total=job.steps)
    old = [policy.score(rollouts[part], job.mode) for part in parts]
    if any(item.logprobs is not None for scores in old for item in scores.rollouts):
        policy.check(old, max_k3=job.max_k3)

    def take_step(step: int) -> Log:
        turn = step % len(parts)
        return policy.train(old[turn], advantage[parts[turn]], clip=job.clip)

    content = (
        np.asarray(values, np.float64).tobytes()
        for item in rollouts
        for values in (item.token_ids, item.prompt_length, item.reward, item.routes.expert_ids)
        + (astuple(item.sampling_mask) if item.sampling_mask else ())
    )
    _train(job, policy, emit, take_step, {"rollouts": _digest(content), "batch_size": size})


def _train(
    job: TrainJob,
    policy: Policy,
    emit: Emit,
    take_step: Callable[[int], Log],
    experiment: dict[str, object],
) -> None:
    """A step's number decides its data and its seed, so a resumed run needs nothing else."""
    experiment, done = {"mode": job.mode, "clip": job.clip, **experiment}, 0
    if folder := job.checkpoint_path:
        first = job.plugin.first_step
        if done := policy.resume(folder, experiment, until=first + job.steps) - first:
            emit("note", text=f"Resuming from {folder}, after {done} steps.")
    for step in range(done, job.steps):
        emit("step", step=step, **take_step(step))
        emit("progress", text="Training", done=step + 1, total=job.steps)
        if folder and ((step + 1) % job.checkpoint_interval == 0 or step + 1 == job.steps):
            policy.save(folder, experiment)
    if job.export is not None:
        policy.export(job.export)


def _digest(pieces: Iterable[bytes]) -> str:
    """Inputs are known by their content, so that they may move."""
    return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in pieces)).hexdigest()[:16]
