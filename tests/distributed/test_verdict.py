"""The launcher's log-probs, and the verdict of `moe-ext replay` on them."""

import dataclasses
import warnings

from tests.support import data, jobs, ranks

# isort: split
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy, advantages, logprobs
from megatron_moe_ext.launcher.batches import Dataset
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.model import build_model
from tests.distributed.test_launcher import QUIET, QWEN, changed_model


def named(result):
    return [found["cause"] for found in result["verdict"]["findings"]]


@pytest.mark.slow
def test_a_temperature_under_tp_and_cp(tmp_path):
    """With its head scaled by 0.7, the model gives vLLM's log-probs at temperature 0.7."""
    model = changed_model(tmp_path / "model", lambda weights: weights["lm_head.weight"].mul_(0.7))
    common = dict(parallel={"tp": 2, "cp": 2, "packed": True}, micro_batch_size=12)
    job = dataclasses.replace(jobs.replay_job(QWEN, "fp32", **common), model=model)
    dumps = [{"dump_path": tmp_path / name} for name in ("wrong", "right")]
    training = dict(steps=2, lr=1e-4, **common)
    wrong, right, tempered, plain = jobs.run(
        dataclasses.replace(job, plugin=dumps[0]),
        dataclasses.replace(job, plugin=dumps[1], temperature=0.7),
        jobs.train_job(model=model, temperature=0.7, **training),
        jobs.train_job(**training),
    )
    assert named(wrong) == ["temperature"]
    assert wrong["verdict"]["findings"][0]["temperature"] == 0.7
    assert named(right) == [] and right["replay"]["max_logprob_gap"] < 1e-4
    assert len({len(list(dump["dump_path"].rglob("*.pt"))) for dump in dumps}) == 1
    assert tempered[0]["clip_fraction"] == 0
    assert tempered[1]["loss"] == pytest.approx(plain[1]["loss"], rel=0.03)


def test_wrong_weights_and_a_few_wrong_rollouts_are_named(tmp_path):
    def spoiled(name, layer, change):
        def spoil(weights):
            for key in weights:
                if f"layers.{layer}.mlp.experts" in key and "down_proj" in key:
                    weights[key] = change(weights[key]).contiguous()

        return dataclasses.replace(job, model=changed_model(tmp_path / name, spoil))

    job = jobs.replay_job(QWEN, "bf16", plugin=QUIET, micro_batch_size=12)
    rollouts = list(ext.read_rollouts(data.rollouts_file(QWEN, "bf16")))
    one, size = rollouts[0], rollouts[0].prompt_length
    empty = ext.Rollout(one.token_ids[:size], size, [], one.routes.truncate(size))
    odd = dataclasses.replace(one, logprobs=np.roll(one.logprobs, 5))
    ext.save_rollouts(tmp_path / "mixed", [empty, *rollouts, odd])
    first, last, nan, mixed, bf16 = jobs.run(
        spoiled("first", 1, lambda weight: weight.flip(0)),
        spoiled("last", 3, lambda weight: weight.flip(0)),
        spoiled("nan", 3, lambda weight: weight * torch.nan),
        dataclasses.replace(job, rollouts=[tmp_path / "mixed"]),
        dataclasses.replace(job, dtype="bf16"),
    )
    assert named(first) == named(last) == ["weights"]
    assert last["diagnosis"]["findings"] == [] and last["agreement"] > 0.95  # no router sees it
    assert named(nan) == ["not_logprobs"]
    assert [found["rollouts"] for found in mixed["verdict"]["findings"]] == [[24]]
    assert named(bf16) == []


@pytest.mark.parametrize(
    ("settings", "spoil", "message"),
    [
        ({"temperature": 0.5}, lambda x: x, "Temperature 1 would fit"),
        ({"temperature": 0.5, "mode": "off", "batch_size": 1, "steps": 8}, lambda x: x, "at 1,"),
        ({}, lambda x: np.roll(x, 1), "cause: logprob_shift"),
    ],
    ids=["temperature", "small-batches", "shift"],
)
def test_a_proved_mismatch_stops_before_the_first_update(settings, spoil, message, tmp_path):
    clean = ext.read_rollouts(data.rollouts_file(QWEN, "bf16"))
    first, *rest = [dataclasses.replace(item, logprobs=spoil(item.logprobs)) for item in clean]
    ext.save_rollouts(tmp_path / "all", [dataclasses.replace(first, logprobs=None), *rest])
    assert message in jobs.refusal(jobs.train_job(rollouts=[tmp_path / "all"], **settings))


def test_stale_rollouts_are_reported_and_stop_only_a_strict_job():
    rollouts = list(ext.read_rollouts(data.rollouts_file(QWEN, "bf16")))

    def run():
        policy = Policy(data.MODELS[QWEN], lr=1e-4, micro_batch_size=12)
        old, reports = policy.score(rollouts), []
        with pytest.raises(ext.MoeExtError, match="cause: not_logprobs"):
            policy.check(dataclasses.replace(old, logprobs=-old.logprobs))
        for _ in range(4):
            policy.train(old, advantages(rollouts))
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                policy.check(stale := policy.score(rollouts))
            reports.append(any("are not the trainer's" in str(x.message) for x in caught))
        policy.close()
        with pytest.raises(ext.MoeExtError, match="are not the trainer's"):
            Policy(data.MODELS[QWEN], plugin={"strict": True}).check(stale)
        return reports

    assert ranks.run(1, run)[0][-2:] == [True, True]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.add(tuple(getattr(result, "shape", ())))
        return result


def test_a_long_rollout_gives_stock_results_without_whole_logits_or_scores():
    length, piece = 601, 100

    def compare():
        job, ids = jobs.train_job(micro_batch_size=1), np.tile(np.arange(4), (length, 3, 1))
        tokens = np.random.default_rng(0).integers(256, size=length)
        [model] = build_model(job, Checkpoint(job.model))
        [batch] = Dataset([ext.Rollout(tokens, 9, None, ext.Routes(ids))], job).micro_batches()
        logprobs._LOGITS_PER_PIECE = piece * 256
        with Shapes() as ours:
            found = logprobs.forward(model, batch, [0.7])[:, 0]
            gradients = torch.autograd.grad(found.sum(), list(model.parameters()))
        # Given a mask, Megatron's own attention runs.
        future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        with Shapes() as stock:
            logits = model(**batch.inputs | {"attention_mask": future})[0, 8:-1]
        expected = (logits / 0.7).log_softmax(1).gather(1, torch.tensor(tokens[9:, None]))[:, 0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        wanted = torch.autograd.grad(expected.sum(), list(model.parameters()))
        for a, b in zip(gradients, wanted, strict=True):
            assert (a - b).norm() <= 1e-4 * b.norm()
        return ours.seen, stock.seen

    ours, stock = ranks.run(1, compare)[0]
    assert (length, length) in {shape[-2:] for shape in stock} - {shape[-2:] for shape in ours}
    assert (piece, 256) in ours and (length - 9, 256) not in ours
