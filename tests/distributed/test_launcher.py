"""Real checkpoints and vLLM's own rollouts through the launcher's jobs."""

import dataclasses
import json
import shutil

from tests.support import data, jobs, layouts, ranks

# isort: split
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from megatron.core import dist_checkpointing
from safetensors.torch import load_file, save_file

import megatron_moe_ext as ext
from megatron_moe_ext.cli import main
from megatron_moe_ext.launcher import Policy
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.model import build_model

QWEN = "qwen3moe_dense0"
QUIET = {"min_agreement": 0}


def changed_model(folder, change, name=QWEN):
    shutil.copytree(data.MODELS[name], folder, copy_function=shutil.copyfile)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def one_rank_step():
    return jobs.run(jobs.train_job())[0][0]


@pytest.mark.parametrize("layout", layouts.quick(jobs.LAYOUTS, "tp2", "cp2-packed", "pp2-vpp2-ep2"))
def test_every_layout_gives_vllms_logprobs_and_one_ranks_gradient(layout, one_rank_step):
    common = dict(parallel=jobs.LAYOUTS[layout], micro_batch_size=6)
    *results, [step] = jobs.run(
        *(jobs.replay_job(model, "fp32", **common) for model in data.MODELS),
        jobs.train_job(**common, plugin={"spare_experts_per_rank": 1, "balance_for": "tokens"}),
    )
    for result in results:
        assert result["replay"]["max_logprob_gap"] < 1e-4
        assert (result["agreement"], result["fallback_fraction"]) == (1, 0)
        assert result["verdict"]["findings"] == []
    for key in ("loss", "grad_norm", "moe/expert_imbalance", "moe/agreement"):
        assert step[key] == pytest.approx(one_rank_step[key], rel=1e-5)


@pytest.mark.parametrize("model", data.MODELS)
def test_replay_cuts_k3_tenfold_and_raises_no_alarm(model):
    [result] = jobs.run(jobs.replay_job(model, "bf16"))
    assert result["replay"]["k3_kl"] < result["live"]["k3_kl"] / 10
    assert result["diagnosis"]["findings"] == result["verdict"]["findings"] == []


def test_a_sharded_checkpoint(tmp_path):
    weights = load_file(data.MODELS[QWEN] / "model.safetensors")
    files = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({k: v for k, v in weights.items() if files[k] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    shutil.copy(data.MODELS[QWEN] / "config.json", tmp_path)
    [result] = jobs.run(dataclasses.replace(jobs.replay_job(QWEN, "fp32"), model=tmp_path))
    assert result["replay"]["max_logprob_gap"] < 1e-4


@pytest.mark.slow
def test_the_three_modes():
    settings = dict(steps=3, lr=1e-4, parallel={"pp": 2}, micro_batch_size=6)
    r3, r2, off = jobs.run(*(jobs.train_job(mode=m, **settings) for m in ("r3", "r2", "off")))
    for steps in (r3, r2, off):
        assert steps[0]["clip_fraction"] == 0 < steps[-1]["clip_fraction"]
        assert steps[-1]["loss"] < steps[0]["loss"]
    # Until the weights move, the trainer's recorded routes are its own top-k. Padding takes other
    # experts than in stock routing, so the sums round differently on some processors.
    assert r2[0]["grad_norm"] == pytest.approx(off[0]["grad_norm"], rel=1e-6) != r3[0]["grad_norm"]
    assert r2[0]["moe/agreement"] == 1 > r2[-1]["moe/agreement"]
    assert (r2[0]["moe/fallback_fraction"], off[0]["moe/fallback_fraction"]) == (0, 1)


@pytest.mark.slow
def test_trained_weights_load_in_another_layout(tmp_path):
    job = jobs.train_job(parallel={"ep": 2}, lr=1e-4, export=tmp_path / "hf")
    jobs.run(job)
    ranks.run(2, lambda: Policy(job.export, parallel={"ep": 2}).export(tmp_path / "mg", "megatron"))

    def largest_change():
        policy = Policy(job.model)
        [model] = policy.model
        before = [parameter.clone() for parameter in model.parameters()]
        state = dist_checkpointing.load({"model0": model.sharded_state_dict()}, f"{tmp_path}/mg")
        model.load_state_dict(state["model0"])
        return [(a - b).abs().max().item() for a, b in zip(model.parameters(), before, strict=True)]

    # Adam's first step moves a weight by the learning rate.
    assert np.array(ranks.run(1, largest_change)) == pytest.approx(1e-4, rel=0.02)


def _renamed(ids, rollout, older):
    return np.where(ids < 0, -1, (ids * 5 + 3) % 16)


def _stale(ids, rollout, older):
    prefix = rollout.prompt_length * 3 // 4
    ids[:prefix, 1:] = older[:prefix]
    return ids


@pytest.fixture(scope="module")
def older_routes(tmp_path_factory):
    """What the model chooses for the bf16 rollouts after its routers have changed."""

    def disturb(weights):
        torch.manual_seed(0)
        for name in (name for name in weights if name.endswith("mlp.gate.weight")):
            weights[name] += torch.randn_like(weights[name]) * weights[name].std() / 4

    folder = changed_model(tmp_path_factory.mktemp("older") / "model", disturb)

    def record():
        ext.apply_patches()
        [model], found = build_model(jobs.train_job(), Checkpoint(folder)), []
        for rollout in ext.read_rollouts(data.rollouts_file(QWEN, "bf16")):
            with torch.no_grad(), ext.attach(model).record([len(rollout.token_ids)]) as routes:
                model(torch.tensor(rollout.token_ids)[None].long(), None, None)
            found.append(routes[0].expert_ids)
        return found

    return ranks.run(1, record)[0]


@pytest.mark.parametrize(
    ("cause", "fault"),
    [
        ("token_shift", lambda ids, *_: np.roll(ids, 1, axis=0)),
        ("layer_shift", lambda ids, *_: ids[:, [0, 3, 1, 2]]),
        ("physical_ids", _renamed),
        ("stale_prefix", _stale),
    ],
)
def test_a_planted_cause_is_named(cause, fault, older_routes, tmp_path):
    faulty = []
    clean = ext.read_rollouts(data.rollouts_file(QWEN, "bf16"))
    for rollout, older in zip(clean, older_routes, strict=True):
        ids = fault(rollout.routes.expert_ids[:-1].copy(), rollout, older)
        faulty.append(dataclasses.replace(rollout, routes=ext.Routes(ids, num_tokens=len(ids) + 1)))
    ext.save_rollouts(tmp_path / "faulty", faulty)
    job = jobs.replay_job(QWEN, "bf16", rollouts=[tmp_path / "faulty"], plugin=QUIET)
    [result] = jobs.run(job)
    assert [found["cause"] for found in result["diagnosis"]["findings"]] == [cause]
    if cause != "stale_prefix":  # which leaves the generated tokens' log-probs within the limit
        assert [found["cause"] for found in result["verdict"]["findings"]] == ["routes"]


@pytest.mark.slow
def test_compare_finds_a_fault_in_one_layer_across_layouts(tmp_path):
    def spoil(weights):
        weights["model.layers.2.mlp.experts.5.down_proj.weight"] *= 1.05

    lines = data.rollouts_file(QWEN, "fp32").read_text().splitlines(keepends=True)
    (tmp_path / "few.jsonl").write_text("".join(lines[:4]))
    for name, model, layout in [
        ("one", data.MODELS[QWEN], {}),
        ("clean", data.MODELS[QWEN], {"pp": 2, "tp": 2}),
        ("faulty", changed_model(tmp_path / "model", spoil), {"pp": 2, "tp": 2}),
    ]:
        settings = dict(rollouts=[tmp_path / "few.jsonl"], plugin={"dump_path": tmp_path / name})
        job = jobs.replay_job(QWEN, "fp32", parallel=layout, **settings)
        jobs.run(dataclasses.replace(job, model=model))

    def compare(other):
        arguments = ["compare", str(tmp_path / "one"), str(tmp_path / other), "--json"]
        result = CliRunner().invoke(main, arguments)
        return result.exit_code, json.loads(result.stdout)

    assert compare("clean")[0] == 0
    code, report = compare("faulty")
    assert code == 1
    assert (report["first"]["layer"], report["first"]["name"]) == (2, "moe_output")
