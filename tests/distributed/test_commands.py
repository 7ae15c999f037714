"""`moe-ext demo`, `replay` and `train` as a user starts them, with ranks of their own."""

import dataclasses
import gzip
import json
import shutil
import signal

import psutil
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

import megatron_moe_ext as ext
from megatron_moe_ext.cli import main
from megatron_moe_ext.launcher.settings import read_train_job
from tests.support import commands, data, jobs

MOE_EXT = ["-m", "megatron_moe_ext"]
MODEL, ROLLOUTS = data.MODELS["qwen3moe_dense0"], data.rollouts_file("qwen3moe_dense0", "bf16")
CONFIG = f"model: {MODEL}\nrollouts: {ROLLOUTS}\n"
# The released keys of `StepReport.metrics()`, after `moe/`.
METRICS = {"agreement", "fallback_fraction", "expert_imbalance"}
METRICS |= {"rank_imbalance", "rank_imbalance_unbalanced"}


def test_the_demo_prints_nothing_but_its_results(tmp_path):
    out, err = commands.python(*MOE_EXT, "demo", cwd=tmp_path)
    assert err == "Not using a GPU: running Megatron on the CPU, over gloo.\n"
    assert "Agreement 98.2%, fallback 0.0%" in out
    assert out.splitlines()[-1].startswith("step 3") and len(out.splitlines()) < 25
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_replay_acts_as_a_rank_under_torchrun_and_prints_one_json_object():
    command = [*MOE_EXT, "replay", "--model", MODEL, "--rollouts", ROLLOUTS, ROLLOUTS, "--json"]
    out, _ = commands.python(*commands.TORCHRUN, "--nproc-per-node=2", *command)
    result = json.loads(out)
    assert result["rollouts"] == 46 and result["fallback_fraction"] == 0
    assert result["replay"]["k3_kl"] < result["live"]["k3_kl"] / 10
    assert METRICS | {"generated_tokens"} <= result.keys()
    mismatch = {"k3_kl", "max_logprob_gap", *(f"extreme_share_{ratio}" for ratio in (2, 5, 10))}
    assert mismatch <= result["live"].keys() & result["replay"].keys()
    diagnosis = result["diagnosis"]
    assert result["verdict"].keys() >= {"tokens", "capped_k3", "max_k3", "findings"}
    agreements = {"agreement", "prompt_agreement", "generation_agreement"}
    assert agreements | {"findings"} <= diagnosis.keys()
    assert agreements | {"name"} <= diagnosis["rollouts"][0].keys()
    assert {"layer", "agreement"} <= diagnosis["layers"][0].keys()


@pytest.mark.slow
def test_replay_exits_1_and_names_the_fault(tmp_path):
    rollouts = list(ext.read_rollouts(ROLLOUTS))
    shifted = [
        vars(r) | {"routes": ext.Routes(r.routes.expert_ids[:, [0, 2, 3, 1]])} for r in rollouts
    ]
    ext.save_rollouts(tmp_path / "shifted", [ext.Rollout(**fields) for fields in shifted])
    arguments = ["--model", MODEL, "--rollouts", tmp_path / "shifted"]
    out, _ = commands.python(*MOE_EXT, "replay", *arguments, code=1)
    assert "Fault in 23 of 23 rollouts: layer shift." in out and "rollouts: routes." in out


@pytest.mark.slow
def test_replay_names_a_temperature_with_progress_on_a_terminal_and_then_takes_it(tmp_path):
    """With its head scaled by 0.7, the model gives vLLM's log-probs at temperature 0.7."""
    weights = load_file(MODEL / "model.safetensors")
    weights["lm_head.weight"] *= 0.7
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(MODEL / "config.json", tmp_path)
    arguments = [*MOE_EXT, "replay", "--model", tmp_path, "--rollouts", ROLLOUTS]
    out, screen = commands.on_terminal(*arguments, code=1)
    assert "The routes agree and the log-probs do not" in out and "No fault" not in out
    assert "Temperature 0.7 would fit" in out and "--temperature 0.7 " in out
    assert "Scoring with replay" in screen and "Scoring" not in out
    out, err = commands.python(*arguments, "--temperature", 0.7, FORCE_COLOR=1)
    assert "No fault found" in out and len(err.splitlines()) == 1


def test_a_long_read_shows_its_progress_on_a_terminal(tmp_path):
    (tmp_path / "[b]ig.jsonl").write_text(ROLLOUTS.read_text() * 20)
    out, screen = commands.on_terminal(*MOE_EXT, "check", tmp_path / "[b]ig.jsonl", "--json")
    assert json.loads(out)["files"][0]["rollouts"] == 460
    assert "Reading [b]ig.jsonl" in screen and "100%" in screen


@pytest.mark.slow
def test_the_example_config_trains_and_leaves_statistics(tmp_path):
    config = data.ROOT / "configs" / "train.yaml"
    out, _ = commands.python(*MOE_EXT, "train", config, "--json", cwd=tmp_path)
    for step in json.loads(out)["steps"]:
        assert step["moe/rank_imbalance"] < step["moe/rank_imbalance_unbalanced"]
        assert {"step", "loss", "clip_fraction", "grad_norm"} <= step.keys()
        assert {f"moe/{name}" for name in METRICS} <= step.keys()
    counts = ext.read_statistics(tmp_path / "expert_statistic").counts
    log = ext.read_statistics(tmp_path / "moe_log")
    assert log.counts.tolist() == counts.tolist()
    assert not any(log.metrics.pop(name).any() for name in [*log.metrics] if "alarm" in name)
    assert log.metrics.pop("balancing").all()
    for name, values in log.metrics.items():
        assert values.tolist() == [step[name] for step in json.loads(out)["steps"]]
    tokens = sum(len(rollout.token_ids) for rollout in ext.read_rollouts(ROLLOUTS))
    assert counts.sum(axis=2).tolist() == [[tokens * 4] * 3] * 4


@pytest.mark.slow
def test_one_ranks_error_ends_the_launch_with_its_message(tmp_path):
    """Only the second rank owns that expert. The first would wait for ten minutes."""
    weights, name = load_file(MODEL / "model.safetensors"), "model.layers.3.mlp.experts.15"
    del weights[f"{name}.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(MODEL / "config.json", tmp_path)
    arguments = ["--model", tmp_path, "--rollouts", ROLLOUTS, "--ep", 2]
    out, err = commands.python(*MOE_EXT, "replay", *arguments, code=2)
    assert out == "" and "Traceback" not in err
    assert f"has no tensor {name}.up_proj.weight" in err.splitlines()[-1]


def ranks_of(process):
    children = psutil.Process(process.pid).children()
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_launch_listens_on_loopback_and_a_signal_leaves_nothing_behind(stop, tmp_path):
    (tmp_path / "long.yaml").write_text(CONFIG + "batch_size: 2\nsteps: 99999\nparallel: {ep: 2}")
    process = commands.start(*MOE_EXT, "train", tmp_path / "long.yaml", TMPDIR=tmp_path)
    assert process.stdout.readline().startswith("step 0")
    workers = ranks_of(process)
    sockets = [x for one in [psutil.Process(process.pid), *workers] for x in one.net_connections()]
    process.send_signal(stop)
    _, err = commands.finish(process, code=128 + stop)
    assert {x.laddr.ip for x in sockets if x.status == "LISTEN"} == {"127.0.0.1"}
    assert len(workers) == 2 and not psutil.wait_procs(workers, timeout=10)[1]
    assert "Traceback" not in err and not list(tmp_path.glob("moe-ext-*"))


@pytest.mark.slow
def test_a_killed_rank_ends_the_launch_and_the_run_resumes(tmp_path):
    settings = f"lr: 1e-3\nbatch_size: 8\ncheckpoint_path: {tmp_path}\ncheckpoint_interval: 1\n"
    (tmp_path / "long.yaml").write_text(CONFIG + settings + "steps: 100000\nparallel: {ep: 2}")
    process = commands.start(*MOE_EXT, "train", tmp_path / "long.yaml")
    assert [process.stdout.readline()[:6] for _ in range(2)] == ["step 0", "step 1"]
    workers = ranks_of(process)
    workers[-1].kill()
    _, err = commands.finish(process, code=1)
    assert "Error: Rank" in err or "Error: A rank died" in err
    assert not psutil.wait_procs(workers, timeout=10)[1]
    done = max(int(path.name.removeprefix("step-")) for path in tmp_path.glob("step-*"))
    job = dataclasses.replace(read_train_job(tmp_path / "long.yaml"), steps=max(done + 2, 3))
    resumed, whole = jobs.run(job, dataclasses.replace(job, checkpoint_path=None))
    assert resumed == whole[done:]


def refusal(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 2 and result.stdout == ""
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("learning_rate: 1", "learning_rate"),
        ("plugin: {spare_experts: 1}", "spare_experts_per_rank"),
        ("mode: r4", "mode"),
        ("mode: false", "'off'"),
        ("temperature: 0", "temperature"),
        ("max_k3: 0", "max_k3"),
        ("lr: fast", "lr"),
        ("parallel: {ep: 3}", "ep = 3 does not divide the 16 experts"),
        ("parallel: {pp: 3}", "does not divide the 4 layers"),
        ("parallel: {vpp: 2}", "need pp above 1"),
        ("parallel: {tp: 2, ranks: 3}", "does not divide the 3 ranks"),
        ("plugin: {statistics_steps: 5-x}", "is not a range"),
        (f"export: {data.DATA / 'README.md'}", "README.md"),
        ("model: again", "model"),
        ("steps: [", "train.yaml"),
    ],
)
def test_a_bad_config_is_refused_before_any_rank_starts(settings, message, tmp_path):
    (tmp_path / "train.yaml").write_text(CONFIG + settings)
    assert message in refusal("train", tmp_path / "train.yaml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type 'llama' is not supported"),
        ({"hidden_act": "gelu"}, 'cannot reproduce hidden_act="gelu"'),
        ({"num_experts_per_tok": 2}, "the model's top-k is 2"),
        ({"vocab_size": 100}, "the vocabulary has 100"),
    ],
)
def test_a_checkpoint_that_does_not_fit(change, message, tmp_path):
    config = json.loads((MODEL / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "model.safetensors").symlink_to(MODEL / "model.safetensors")
    assert message in refusal("replay", "--model", tmp_path, "--rollouts", ROLLOUTS)


def test_missing_inputs(tmp_path):
    (tmp_path / "empty.yaml").touch()
    assert "holds no settings" in refusal("train", tmp_path / "empty.yaml")
    assert "has no config.json" in refusal("replay", "--model", tmp_path, "--rollouts", ROLLOUTS)
    assert "absent" in refusal("replay", "--model", MODEL, "--rollouts", tmp_path / "absent")
    shutil.copy(MODEL / "config.json", tmp_path)
    assert "model.safetensors" in refusal("replay", "--model", tmp_path, "--rollouts", ROLLOUTS)
    (tmp_path / "train.yaml").write_text(
        CONFIG.replace(str(ROLLOUTS), str(data.rollouts_file("glm4moe", "bf16")))
    )
    assert "has no reward" in refusal("train", tmp_path / "train.yaml")


def test_configs_as_people_save_them(tmp_path):
    text = CONFIG + "lr: 1e-6\nmode: off\nparallel:\n  ep: 2\n"
    settings = dict(model=str(MODEL), rollouts=[str(ROLLOUTS)], lr=1e-6, mode="off")
    read = []
    for name, content in {
        "plain.yaml": text.encode(),
        "a b é.YML": ("\ufeff\n" + text.replace("\n", "\r\n\r\n")).encode(),
        "packed.yaml.gz": gzip.compress(text.encode()),
        "pretty.JSON": json.dumps(settings | {"parallel": {"ep": 2}}, indent="\t").encode(),
    }.items():
        (tmp_path / name).write_bytes(content)
        read.append(read_train_job(tmp_path / name))
    assert all(job == read[0] for job in read)
    assert (read[0].lr, read[0].mode, read[0].parallel.ep) == (1e-6, "off", 2)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    keys = ["model", "prompts", "export", "checkpoint_path"]
    config = {key: f"~/{key}" for key in keys} | {"reward": "~/task.py:reward"}
    config["engine"] = {"url": "http://127.0.0.1:1", "weights_path": "~/weights"}
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "live.json").write_text(json.dumps(config))
    job = read_train_job("~/configs/live.json")
    assert [getattr(job, key) for key in keys] == [tmp_path / key for key in keys]
    assert job.reward == f"{tmp_path}/task.py:reward"
    assert job.engine.weights_path == tmp_path / "weights"


def test_an_export_that_cannot_fit_is_refused_at_the_start(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    (tmp_path / "train.yaml").write_text(CONFIG + f"export: {tmp_path / 'out'}")
    assert "has room for 1,000" in refusal("train", tmp_path / "train.yaml")


def test_the_released_train_config(tmp_path):
    def read(**settings):
        settings |= dict(model=str(MODEL), rollouts=str(ROLLOUTS))
        (tmp_path / "train.json").write_text(json.dumps(settings))
        return read_train_job(tmp_path / "train.json")

    parallel = dict(tp=1, pp=1, vpp=1, cp=1, ep=1, etp=1, ranks=None, first_stage_layers=None)
    parallel |= dict(packed=False, recompute="none")
    defaults = dict(mode="r3", steps=1, batch_size=None, micro_batch_size=2, lr=1e-6, clip=0.2)
    defaults |= dict(dtype="fp32", timeout=600, plugin={}, parallel=parallel)
    assert read(**defaults) == read()
    read(mode="r2", dtype="bf16", parallel={"recompute": "selective"})
    read(mode="off", parallel={"recompute": "full"})
