"""`moe-ext train`: GRPO on a live engine or on saved rollouts, with the public API alone."""

from collections.abc import Callable, Iterator

import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import VLLM, Policy, SGLang, advantages
from megatron_moe_ext.launcher.settings import TrainJob

Logs = Iterator[dict[str, float]]


def run(job: TrainJob, emit: Callable[..., None]) -> None:
    policy = Policy(**job.policy_arguments(), lr=job.lr)
    for log in (_on_saved_rollouts if job.engine is None else _on_live_engine)(job, policy, emit):
        done = policy.moe.step_number - job.plugin.first_step
        emit("step", step=done - 1, **log)
        emit("progress", text="Training", done=done, total=job.steps)
        if job.checkpoint_path and (done % job.checkpoint_interval == 0 or done == job.steps):
            policy.save(job.checkpoint_path)
    if job.export is not None:
        policy.export(job.export)
    if job.save is not None:
        policy.export(job.save, format="megatron")
    policy.close()


def _on_live_engine(job: TrainJob, policy: Policy, emit: Callable[..., None]) -> Logs:
    assert job.engine is not None
    prompts, reward = job.load_task()
    settings = dict(vars(job.engine))
    engine = {"vllm": VLLM, "sglang": SGLang}[settings.pop("kind")](policy=policy, **settings)
    steps, size = _steps_left(job, policy, emit), job.prompts_per_step
    engine.update_weights()
    for step in steps:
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
        yield log
        engine.update_weights()


def _on_saved_rollouts(job: TrainJob, policy: Policy, emit: Callable[..., None]) -> Logs:
    rollouts = job.load_rollouts()
    size, advantage = job.batch_size or len(rollouts), advantages(rollouts)
    parts = [slice(start, start + size) for start in range(0, len(rollouts), size)][: job.steps]
    # The old policy is the model as it was loaded, so this comes before any resume.
    emit("progress", text="Scoring the old policy", done=0, total=job.steps)
    old = [policy.score(rollouts[part], job.mode) for part in parts]
    for step in _steps_left(job, policy, emit):
        turn = step % len(parts)
        yield policy.train(old[turn], advantage[parts[turn]], clip=job.clip)


def _steps_left(job: TrainJob, policy: Policy, emit: Callable[..., None]) -> range:
    """A step's number decides its data and its seed, so a resumed run needs nothing else."""
    done = policy.resume(job.checkpoint_path) - job.plugin.first_step if job.checkpoint_path else 0
    if done > job.steps:
        raise ext.MoeExtError(f"{job.checkpoint_path} is {done} steps in already. Raise steps.")
    if done:
        emit("note", text=f"Resuming from {job.checkpoint_path}, after {done} steps.")
    return range(done, job.steps)
