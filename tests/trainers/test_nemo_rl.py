"""NeMo-RL's policy and its Megatron worker, on the Megatron that it pins."""

import importlib.util
import subprocess
import sys

import pytest

if importlib.util.find_spec("nemo_rl") is None:
    pytest.skip("NeMo-RL is not on the path: run scripts/test_trainers.sh", allow_module_level=True)

from tests.trainers import nemo_rl_on_cpu as trainer

# isort: split
import numpy as np
import torch

import megatron_moe_ext as ext
from tests.support import layouts, oracle, ranks, training
from tests.support.models import Setup
from tests.trainers import checks


def check_r3(setup, folder, spares=0, **changes):
    wanted = oracle.reference(setup)

    def rank():
        checks.configure(folder, spares)
        policy = trainer.policy(setup, steps_done=4, **changes)
        data = trainer.batch(training.samples(setup))
        loss = trainer.mean_loss(policy.get_logprobs(data)["logprobs"], data)
        reference = policy.get_reference_policy_logprobs(data)["reference_logprobs"]
        assert trainer.mean_loss(reference, data) != pytest.approx(loss, rel=1e-4)
        evaluated = policy.train(data, trainer.LOSS, eval_mode=True)
        assert float(evaluated["loss"]) == pytest.approx(wanted.loss, rel=1e-5)
        results = [policy.train(data, trainer.LOSS) for _ in range(2)]
        oracle.assert_equal(wanted, loss, [policy.model], setup)
        assert not policy.model.config.moe_enable_routing_replay
        checks.assert_a_wrong_token_stops([policy.model], lambda: policy.train(data, trainer.LOSS))
        return {f"moe/{key}": value for key, value in results[-1]["moe_metrics"].items()}

    checks.assert_metrics(ranks.run(setup.world, rank, timeout=120)[0], wanted, spares)
    statistics = ext.read_statistics(folder / "statistics")
    assert statistics.steps == (5, 6)
    wanted.assert_counts(statistics.counts[1])


@pytest.mark.parametrize("spares", [0, 1])
def test_r3_equals_one_rank(spares, tmp_path, capfd):
    check_r3(checks.SPLIT, tmp_path, spares)
    assert capfd.readouterr().err.count(f"{checks.ACTIVE} NeMo-RL. It replays the engine's") == 1


@layouts.parametrize(
    {
        "padded-ep2": Setup(ep=2, model=layouts.DEEPSEEK),
        "tp2-cp2": Setup(tp=2, cp=2, ep=2, batching="packed"),
    }
)
def test_r3_equals_one_rank_in_other_layouts(setup, tmp_path):
    check_r3(setup, tmp_path)


def test_r3_equals_one_rank_with_dynamic_batches(tmp_path):
    sizes = {"train_mb_tokens": 32, "logprob_mb_tokens": 32, "sequence_length_round": 4}
    check_r3(Setup(), tmp_path, dynamic_batching={"enabled": True, **sizes})


def prompts_are_told_apart(hook):
    samples, prompts = checks.right_only_in_prompts(Setup())

    def rank():
        ext.apply_patches(training.UNCHECKED)
        data = trainer.batch(samples, prompts=prompts)
        return trainer.policy(Setup(), hook=hook).train(data, trainer.LOSS)["moe_metrics"]

    [metrics] = ranks.run(1, rank, timeout=120)
    checks.assert_prompts_told_apart({f"moe/{k}": v for k, v in metrics.items()}, samples, prompts)


def test_moe_ext_run_reaches_the_stock_worker_and_tells_prompts_apart():
    program = f"import {__name__} as tests; tests.prompts_are_told_apart(hook=False)"
    run = ["-c", "from megatron_moe_ext.cli import main; main()", "run", "--"]
    command = [sys.executable, *run, sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(checks.ACTIVE) == 1


def test_a_step_in_parts_equals_one_rank(tmp_path):
    """The asynchronous controller feeds a step to the worker as the rollouts arrive."""
    setup = Setup(ep=2)
    wanted = oracle.reference(setup)

    def rank():
        checks.configure(tmp_path, spares=1)
        policy, samples = trainer.policy(setup), training.samples(setup)
        worker = policy.worker_group.worker
        worker.begin_train_step(trainer.LOSS)
        for part in (samples[:4], samples[4:]):
            shards = policy._shard_for_train(trainer.batch(part), 4)
            worker.train_microbatch(shards[trainer.mpu.get_data_parallel_rank()])
        result = worker.finish_train_step()
        oracle.assert_equal(wanted, float(result["global_loss"]), [policy.model], setup)
        assert result["moe_metrics"]["balancing_bytes_sent"] > 0

    ranks.run(2, rank, timeout=120)
    statistics = ext.read_statistics(tmp_path / "statistics")
    assert set(statistics.steps) == {1}
    wanted.assert_counts(statistics.counts.sum(0))


@pytest.mark.parametrize("replay", [True, False])
def test_it_equals_nemo_rl_on_its_own(replay, tmp_path):
    """NeMo-RL has no R2. Its own R3 takes no repeated ids, so these samples have none."""
    setup = Setup(cp=2, ep=2, batching="packed")

    def rank(hook):
        checks.configure(tmp_path)
        policy = trainer.policy(setup, replay, hook)
        policy.train(trainer.batch(training.samples(setup, gaps=False), replay), trainer.LOSS)
        return training.gradients([policy.model], setup)

    found, wanted = (ranks.run(2, rank, hook, timeout=120) for hook in (True, False))
    training.assert_close(found[0], wanted[0])


@pytest.mark.parametrize("on_policy", [False, True])
def test_the_verdict_on_logprobs(on_policy):
    def start():
        from nemo_rl.algorithms.loss.loss_functions import ClippedPGLossConfig, ClippedPGLossFn

        settings = dict(reference_policy_kl_penalty=0, force_on_policy_ratio=on_policy)
        policy, loss = (
            trainer.policy(checks.SPLIT),
            ClippedPGLossFn(ClippedPGLossConfig(**settings)),
        )

        def step(samples):
            data = trainer.batch(samples)
            rows = [np.pad(s.logprobs, (1, training.WIDTH - len(s.tokens))) for s in samples]
            data["generation_logprobs"] = torch.tensor(np.stack(rows))
            data["prev_logprobs"] = policy.get_logprobs(data)["logprobs"] * (not on_policy)
            data["advantages"] = torch.ones_like(data["token_mask"])
            return {f"moe/{k}": v for k, v in policy.train(data, loss)["moe_metrics"].items()}

        return step

    checks.assert_verdicts(checks.SPLIT, start)


def test_missing_routes_name_the_flag():
    def rank():
        policy = trainer.policy(Setup())
        with pytest.raises(RuntimeError, match=r"policy\.router_replay\.enabled"):
            policy.get_logprobs(trainer.batch(training.samples(Setup()), routes=False))

    ranks.run(1, rank, timeout=120)
