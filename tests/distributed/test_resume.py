"""Checkpoints: a resumed run equals an unbroken one, and the last good one is never lost."""

import dataclasses
import json
import os
import resource
import shutil

from tests.support import data, jobs, ranks

# isort: split
import pytest
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import Policy, advantages
from tests.distributed.test_launcher import changed_model

MODEL, SAMPLE = data.MODELS["qwen3moe_dense0"], data.DATA / "checkpoint_v1"
ROLLOUTS = list(ext.read_rollouts(data.rollouts_file("qwen3moe_dense0", "bf16")))[:4]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(dict(parallel={"tp": 2, "ep": 2}, dtype="bf16"), marks=pytest.mark.slow),
        dict(parallel={"pp": 2, "vpp": 2}, mode="r2"),
    ],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path):
    job = jobs.train_job(steps=4, lr=1e-3, batch_size=6, micro_batch_size=6, **settings)
    saving = dataclasses.replace(job, checkpoint_path=tmp_path)
    whole, first, rest = jobs.run(job, dataclasses.replace(saving, steps=2), saving)
    assert len(rest) == 2
    for found, wanted in zip(first + rest, whole, strict=True):
        # Findings compare a step with the earlier ones of its launch.
        assert [key for key in wanted if found[key] != wanted[key] and "findings" not in key] == []
    assert [path.name for path in tmp_path.iterdir()] == ["step-4"]


def test_a_checkpoint_resumes_only_its_own_experiment(tmp_path):
    def tune(weights):
        weights["model.layers.1.mlp.gate.weight"] *= 1.01

    ext.save_rollouts(tmp_path / "a", ROLLOUTS)
    ext.save_rollouts(tmp_path / "b", [dataclasses.replace(x, reward=-x.reward) for x in ROLLOUTS])
    job = jobs.train_job(rollouts=[tmp_path / "a"], checkpoint_path=tmp_path / "checkpoints")
    jobs.run(job)
    job = dataclasses.replace(job, export=tmp_path / "export")
    for named, change in {
        "mode=r3, and this run has off; rollouts=": dict(mode="off", rollouts=[tmp_path / "b"]),
        "lr=1e-06, and this run has 0.001": dict(lr=1e-3),  # no step is left that could use it
        "batch_size=4, and this run has 2": dict(batch_size=2, steps=3),
        "holds another model": dict(model=changed_model(tmp_path / "tuned", tune)),
    }.items():
        assert named in jobs.refusal(dataclasses.replace(job, **change))
    assert not job.export.exists()
    moved = dict(model=shutil.copytree(MODEL, tmp_path / "moved"))
    moved["rollouts"] = [shutil.move(tmp_path / "a", tmp_path / "c")]
    further = dict(steps=2, lr=1e-5, export=tmp_path / "further")
    again, [step] = jobs.run(*(dataclasses.replace(job, **moved, **more) for more in ({}, further)))
    assert again == [] and step["step"] == 1 and (job.export / "config.json").exists()
    assert "Raise steps" in jobs.refusal(dataclasses.replace(job, **moved))


def test_an_export_fills_a_folder_that_cannot_be_replaced(tmp_path):
    """A mount point cannot. A new disk's has lost+found in it."""
    folders = {"huggingface": tmp_path / "empty", "megatron": tmp_path / "disk"}
    folders["huggingface"].mkdir()
    (folders["megatron"] / "lost+found").mkdir(parents=True)
    before = [folder.stat().st_ino for folder in folders.values()]

    def run():
        os.environ["HOME"] = str(tmp_path)
        policy = Policy(MODEL)
        for format, folder in folders.items():
            policy.export(f"~/{folder.name}", format)

    ranks.run(1, run)
    assert [folder.stat().st_ino for folder in folders.values()] == before
    assert sorted(os.listdir(tmp_path / "empty")) == sorted(os.listdir(MODEL))
    assert {"metadata.json", "lost+found"} < set(os.listdir(tmp_path / "disk"))


def train(policy, rollouts=ROLLOUTS):
    return policy.train(policy.score(rollouts), advantages(rollouts))


def refusal(function, *args):
    with pytest.raises(ext.MoeExtError) as caught:
        function(*args)
    return str(caught.value)


def test_a_full_disk_loses_nothing(tmp_path):
    folder = tmp_path / "checkpoints"

    def run():
        policy = Policy(MODEL, parallel={"ep": 2}, lr=1e-3)
        train(policy)
        policy.save(folder)
        assert "never overwritten" in refusal(policy.save, folder)
        expected = train(policy)
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        if dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, usual[1]))
        messages = [refusal(policy.save, folder)]
        messages.append(refusal(policy.export, tmp_path / "save", "megatron"))
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        dist.barrier()
        assert os.listdir(folder) == ["step-1"] and os.listdir(tmp_path) == ["checkpoints"]
        assert policy.resume(folder) == 1 and train(policy) == expected
        policy.save(folder)
        return messages

    first, second = ranks.run(2, run)
    assert first == second and "File too large" in first[0] and "Free some space" in first[1]


def test_what_cannot_be_resumed_or_trained_on(tmp_path):
    def run():
        policy = Policy(MODEL, lr=1e-3)
        assert policy.resume(tmp_path / "absent") == 0
        assert "holds another model" in refusal(policy.resume, SAMPLE)
        train(policy)
        policy.save(tmp_path / "good")

        def changed(name, change):
            shutil.rmtree(tmp_path / "bad", ignore_errors=True)
            change(shutil.copytree(tmp_path / "good", tmp_path / "bad") / "step-1" / name)
            return refusal(policy.resume, tmp_path / "bad")

        def replaced(old, new):
            return changed(
                "checkpoint.json", lambda p: p.write_text(p.read_text().replace(old, new))
            )

        def reorder(path):
            content = torch.load(path)
            content["main_weights"].reverse()
            torch.save(content, path)

        assert "saved with ep=2, and this run has 1" in replaced('"ep": 1', '"ep": 2')
        assert "format version 3" in replaced('"version": 2', '"version": 3')
        assert "is damaged" in replaced('"layout"', '"other"')
        assert "is damaged" in changed("rank0.pt", lambda path: os.truncate(path, 1000))
        assert "does not fit the weights" in changed("rank0.pt", reorder)

        assert "folder that holds it" in refusal(policy.resume, tmp_path / "good" / "step-1")
        assert "holds another model" in replaced('"origin": "', '"origin": "0')
        assert "has a model already" in refusal(Policy, MODEL)
        assert "never overwritten" in refusal(policy.export, tmp_path / "good", "megatron")
        assert "'huggingface' or 'megatron'" in refusal(policy.export, tmp_path / "new", "gguf")

        old = policy.score(ROLLOUTS)
        masked = policy.score(ROLLOUTS, mask=old.logprobs < -3)
        assert "no mask" in refusal(policy.check, masked)
        assert "no mask" in refusal(policy.train, masked, advantages(iter(ROLLOUTS)))
        assert "4 finite values" in refusal(policy.train, old, [1, 2])
        assert "result of score" in refusal(policy.train, ROLLOUTS, [0] * 4)
        assert "'r3', 'r2' or 'off'" in refusal(policy.score, ROLLOUTS, "r4")
        assert "no rollouts" in refusal(policy.score, [])
        assert "weights are spoilt" in refusal(policy.train, old, [-3e38] * 4)
        assert "not finite" in refusal(policy.save, tmp_path / "good")
        assert "not finite" in refusal(policy.export, tmp_path / "export")
        assert policy.resume(tmp_path / "good") == 1 and train(policy)["grad_norm"] > 0
        policy.close()
        policy.close()
        assert "is closed" in refusal(policy.score, ROLLOUTS)

    ranks.run(1, run)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_resumes(version):
    """The samples' model has two experts and 16 tokens. Its run went on with these losses."""
    folder = data.DATA / f"checkpoint_v{version}"
    torch.load(folder / "step-1" / "rank0.pt", weights_only=True)  # it names no class of ours
    expected = json.loads((SAMPLE / "losses.json").read_text())
    assert ranks.run(1, go_on, folder)[0] == pytest.approx(expected, rel=1e-4)


def go_on(folder):
    policy = Policy(SAMPLE / "model", lr=1e-2)
    routes = ext.Routes([[[0, 1]]] * 8)
    rollouts = [ext.Rollout(range(i, i + 8), 2, None, routes, reward=i) for i in range(2)]
    old = policy.score(rollouts)
    assert policy.resume(folder) == 1
    return [policy.train(old, advantages(rollouts), clip=9)["loss"] for _ in range(3)]
