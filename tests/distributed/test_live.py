"""The loop over HTTP, against a stand-in for vLLM that is checked against real captures."""

import dataclasses
import http.client
import json
import math
import os
import shutil
import socket
import warnings

from tests.support import commands, data, jobs, ranks, server

# isort: split
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import megatron_moe_ext as ext
from megatron_moe_ext.cli import main
from megatron_moe_ext.launcher import VLLM, Policy, advantages
from megatron_moe_ext.launcher.settings import EngineSettings, read_train_job
from megatron_moe_ext.launcher.task import read_prompts
from tests.distributed.test_launcher import changed_model

MODEL, EXAMPLE = data.MODELS["qwen3moe_dense0"], data.ROOT / "examples" / "live"
PROMPTS = list(map(json.loads, (EXAMPLE / "prompts.jsonl").read_text().splitlines()[:2]))
SESSION = json.loads((data.DATA / "vllm_session.json").read_text())


@pytest.fixture(scope="module")
def url():
    with server.serving(MODEL) as address:
        yield address


def ask(url, path, body=None):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)
    connection.request("POST", path, json.dumps(body))
    return json.load(connection.getresponse())


def assert_part_of(ours, real):
    """Each of our fields is in the real message, with the same type."""
    assert type(ours) is type(real)
    if isinstance(ours, dict):
        for key in ours:
            assert_part_of(ours[key], real[key])
    elif isinstance(ours, list):
        for pair in zip(ours, real, strict=False):
            assert_part_of(*pair)


def test_the_stand_in_answers_as_vllm_did(url):
    for call in SESSION:
        body = call["body"]
        if call["path"] == "/collective_rpc":
            body = body | {"kwargs": {"weights_path": str(MODEL)}}
        reply = ask(url, call["path"], body)
        assert_part_of(reply, call["reply"])
        if "usage" in reply:
            hits = [x["usage"]["prompt_tokens_details"] for x in (reply, call["reply"])]
            assert hits[0]["cached_tokens"] == hits[1]["cached_tokens"]
    for name in ("completions", "completions_prefix_hit", "completions_n2"):
        request, real = (
            json.loads((data.DATA / "http" / f"{name}.{kind}.json").read_text())
            for kind in ("request", "response")
        )
        reply = ask(url, request["path"], request["body"])
        assert_part_of(reply, real)
        for ours, theirs in zip(ext.parse_rollouts(reply), ext.parse_rollouts(real), strict=True):
            assert ours.routes.expert_ids.shape == theirs.routes.expert_ids.shape
            prompts = (item.routes.truncate(item.prompt_length) for item in (ours, theirs))
            assert ext.route_agreement(*prompts) == 1


def live_job(url, **changes):
    job = read_train_job(data.ROOT / "configs" / "live.yaml")
    small = dict(steps=3, prompts_per_step=2, samples_per_prompt=4, max_tokens=6, dtype="fp32")
    return dataclasses.replace(job, engine=EngineSettings(url=url), **small | changes)


@pytest.mark.slow
def test_the_shipped_config_follows_the_weights_and_resumes(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    placement = {"num_ranks": 2, "num_slots": 18, "interval": 3, "path": "placement.json"}
    plugin = ext.Config(strict=True, run_log_path="log", placement=placement)
    before = len(ask(url, "/requests"))
    whole, first, rest = jobs.run(
        live_job(url, checkpoint_path=None, plugin=ext.Config(strict=True)),
        live_job(url, steps=1, plugin=plugin),
        live_job(url, plugin=dataclasses.replace(plugin, placement=placement | {"interval": 1})),
    )
    assert first + rest == whole and len(whole) == 3
    for step in whole:  # both sides are in fp32, so one stale step would show
        assert step["max_logprob_gap"] < 1e-4 and step["engine_agreement"] > 0.999
        assert step["grad_norm"] > 0 and 0 < step["reward"] < 1
    assert list(ext.read_statistics("log").steps) == [0, 1, 2]
    assert ext.Placement.load("placement.json", num_ranks=2).slot_to_expert.shape[1] == 18

    real = {call["path"]: call["body"] for call in SESSION}
    requests = ask(url, "/requests")[before:]
    assert {call["path"] for call in requests} == real.keys()
    for call in requests:
        assert_part_of(call["body"], real[call["path"]])
        assert_part_of(real[call["path"]], call["body"])


@pytest.mark.slow
def test_the_example_loop_runs(url, tmp_path):
    command = [*commands.TORCHRUN, "--nproc-per-node=2", EXAMPLE / "loop.py", url, 2]
    out, err = commands.python(*command, cwd=tmp_path)
    assert [float(line.split()[-1]) < 1e-9 for line in out.splitlines()] == [True, True]
    assert "MoeExtWarning" not in err and (tmp_path / "trained" / "config.json").exists()


def first_token(record, token_ids, text):
    return token_ids[0] / 256


def one_step(policy, engine, reward=first_token):
    rollouts = engine.generate(PROMPTS, reward, n=4, max_tokens=6, seed=policy.moe.step_number)
    old = policy.score(rollouts)
    gap = policy.check(old)["max_logprob_gap"]
    policy.train(old, advantages(rollouts))
    return gap


def error_of(function, *args):
    with pytest.raises(ext.MoeExtError) as caught:
        function(*args)
    return str(caught.value)


@pytest.mark.slow
def test_each_fault_gives_every_rank_the_same_error(url):
    closed = socket.create_server(("127.0.0.1", 0))
    down = f"http://127.0.0.1:{closed.getsockname()[1]}"
    closed.close()
    expected = {
        down: "cannot be reached",
        f"{url}/slow": "did not answer /v1/models within 0.5 s",
        f"{url}/elsewhere": "HTTP 404",
        f"{url}/moved": "HTTP 307",
        f"{url}/no-routes": "--enable-return-routed-experts",
        f"{url}/no-details": "--enable-prompt-tokens-details",
        f"{url}/no-dev-mode": "VLLM_SERVER_DEV_MODE=1",
        f"{url}/other-model": "seems to be another model",
        f"{url}/busy": "requests are running",
        f"{url}/no-reset": "did not reset its prefix cache: it served 128 tokens",
        f"{url}/no-reload": "did not take the weight update",
        f"{url}/spoilt-reload": "computes another model after the weight update",
    }
    rewards = {
        "raised ZeroDivisionError": lambda *_: 1 / 0,
        "returned nan": lambda *_: math.nan,
        "returned None": lambda *_: None,
        "returned '1'": lambda *_: "1",
    }

    def errors():
        os.environ.update(http_proxy=down, all_proxy=down, no_proxy="")  # which it must not use
        policy = Policy(MODEL, parallel={"ep": 2}, lr=1e-5)

        def run(address):
            engine = VLLM(address, policy, timeout=0.5 if "slow" in address else 120)
            engine.update_weights()
            one_step(policy, engine)
            engine.update_weights()

        found = [error_of(run, address) for address in expected]
        engine = VLLM(url, policy)
        engine.update_weights()
        found += [error_of(one_step, policy, engine, reward) for reward in rewards.values()]
        assert one_step(policy, engine) < 1e-4  # none of that has done any harm
        assert one_step(policy, engine) < 1e-4  # generate() makes up for a skipped update
        return found

    first, second = ranks.run(2, errors)
    assert first == second
    for message, part in zip(first, [*expected.values(), *rewards], strict=True):
        assert part in message


@pytest.mark.slow
def test_a_server_of_another_model_keeps_its_weights(tmp_path):
    def draw_anew(weights):
        torch.manual_seed(0)
        weights.update({name: x[torch.randperm(len(x))] for name, x in weights.items()})

    def tune(weights):
        weights["model.layers.1.mlp.gate.weight"] *= 1.01

    def round_to_8_bits(weights):
        for name, x in weights.items():
            step = x.abs().amax(-1, keepdim=True) / 127
            weights[name] = (x / step).round() * step

    def update(address, change):
        policy = Policy(changed_model(tmp_path / change.__name__, change))
        try:
            VLLM(address, policy).update_weights()
        finally:
            policy.close()

    def run(url):
        assert "which holds other files" in error_of(update, url, tune)
        assert "of its routes are the trainer's" in error_of(update, f"{url}/remote", draw_anew)
        assert "/collective_rpc" not in {call["path"] for call in ask(url, "/requests")}
        update(f"{url}/remote", round_to_8_bits)
        ask(url, "/collective_rpc", reload | {"kwargs": {"weights_path": f"{tmp_path}/draw_anew"}})
        VLLM(url, Policy(shutil.copytree(MODEL, tmp_path / "moved"))).update_weights()

    reload = {"method": "reload_weights"}  # as an earlier run that went far would leave it
    with server.serving(MODEL) as address:
        ranks.run(1, run, address)


def test_a_coarsely_quantized_engine_takes_updates(monkeypatch):
    class Quantized(server.Engine):
        def load(self, folder):
            super().load(folder)
            for weight in self.model.parameters():
                step = weight.data.abs().amax(-1, keepdim=True) / 7
                weight.data = (weight.data / step).round() * step

    monkeypatch.setattr(server, "Engine", Quantized)
    with server.serving(MODEL) as url:
        ranks.run(1, lambda: VLLM(url, Policy(MODEL)).update_weights())
        assert "/collective_rpc" in {call["path"] for call in ask(url, "/requests")}


@pytest.mark.slow
def test_a_temperature_and_a_step_that_moves_nothing(url):
    def run():
        warnings.simplefilter("error", ext.MoeExtWarning)
        policy = Policy(MODEL, lr=1e-4, temperature=0.5)
        assert "--logprobs-mode processed_logprobs" in error_of(one_step, policy, VLLM(url, policy))
        engine = VLLM(f"{url}/processed/v1/", policy)
        engine.update_weights()
        gap = one_step(policy, engine, lambda *_: np.float32(1))  # equal rewards teach nothing
        engine.update_weights()
        return gap

    assert ranks.run(1, run)[0] < 1e-4


def test_prompts_as_people_save_them(tmp_path):
    records = [*PROMPTS, {"prompt": "Grüße", "answer": "é"}]
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    for content in [
        ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
        text.rstrip().encode(),
        json.dumps(records, indent=2).encode(),
    ]:
        (tmp_path / "prompts.json").write_bytes(content)
        assert read_prompts(tmp_path / "prompts.json", 256) == records


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": "task.py:absent"}, "cannot import"),
        ({"reward": "absent_module:reward"}, "No module named 'absent_module'"),
        ({"reward": "math:pi"}, "not a function"),
        ({"reward": None}, "all of engine, prompts and reward"),
        ({"rollouts": "a.jsonl"}, "either rollouts"),
        ({"prompts": "none.jsonl"}, "has no prompt"),
        ({"prompts": "large.jsonl"}, "the vocabulary has 256"),
        ({"prompts": "absent.jsonl"}, "absent.jsonl"),
        ({"engine": {"url": "localhost"}}, "is no address"),
        ({"engine": {"url": "http://127.0.0.1:99999"}}, "out of range"),
        ({"export": "out", "plugin": {"run_log_path": "out/log"}}, "Give each its own folder"),
        ({"timeout": 60}, "lower engine.timeout"),
        ({"batch_size": 4}, "prompts_per_step"),
        ({"samples_per_prompt": 1}, "samples_per_prompt"),
        ({"export": "s3://bucket/out"}, "no local path"),
        ({"checkpoint_path": "s3://bucket/ck"}, "no local path"),
        ({"engine": {"url": "http://127.0.0.1:1", "weights_path": "gs://w"}}, "no local path"),
        ({"export": "."}, "is not empty"),
        ({"export": "out", "checkpoint_path": "out"}, "Give each its own folder"),
    ],
)
def test_a_bad_live_config_is_refused_before_any_rank_starts(
    change, message, url, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = {"model": str(MODEL), "engine": {"url": url}, "reward": "task.py:reward"}
    config["prompts"] = str(EXAMPLE / "prompts.jsonl")
    (tmp_path / "task.py").write_text((EXAMPLE / "task.py").read_text())
    (tmp_path / "none.jsonl").write_text('{"question": "Why?"}\n')
    (tmp_path / "large.jsonl").write_text('{"prompt_token_ids": [1, 256]}\n')
    (tmp_path / "live.json").write_text(json.dumps(config | change))
    result = CliRunner().invoke(main, ["train", "live.json"])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 2 and message in line
