import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from megatron_moe_ext.cli import main
from tests.support.data import DATA, MODELS, ROOT, rollouts_file
from tests.support.replies import decoded, records, sglang_payload, vllm_payload, write_lines

MODEL, CLEAN, HTTP = MODELS["glm4moe"], rollouts_file("glm4moe", "bf16"), DATA / "http"
RECORDS = records(CLEAN)[:3]


def run(*arguments):
    return CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)


def report(*arguments):
    result = run(*arguments, "--json")
    [found] = json.loads(result.stdout)["files"]
    assert result.exit_code == (2 if "error" in found else bool(found["faults"]))
    return found


@pytest.fixture
def changed(tmp_path):
    def write(change, only=range(3), encode=vllm_payload):
        lines = []
        for number, record in enumerate(RECORDS):
            ids = decoded(record["routed_experts"]).astype(np.int16)
            lines.append(
                record | {"routed_experts": encode(change(ids) if number in only else ids)}
            )
        return write_lines(tmp_path / "changed.jsonl", lines)

    return write


def setting(place, value):
    def change(ids):
        ids[place] = value
        return ids

    return change


def test_a_clean_file():
    tokens = sum(len(r["prompt_token_ids"]) + len(r["token_ids"]) for r in records(CLEAN))
    assert report(CLEAN, "--model", MODEL) == {
        "file": str(CLEAN),
        "format": "rollout records",
        "rollouts": 23,
        "tokens": tokens,
        "layer_rows": 4,
        "topk": 4,
        "max_id": 15,
        "layer_convention": "all layers",
        "missing": 0,
        "repeated": 0,
        "out_of_range": 0,
        "faults": [],
    }
    assert f"23 rollouts, {tokens} tokens" in run(CLEAN).stdout
    assert "range not checked without --model" in run(CLEAN).stdout


@pytest.mark.parametrize("model", [[], ["--model", MODEL]])
@pytest.mark.parametrize(
    ("change", "convention", "faults"),
    [
        (lambda ids: ids, "all layers", 0),
        (lambda ids: ids[:, 1:], "MoE layers only", 0),
        (lambda ids: np.roll(ids, -1, axis=1), "MoE first", 1),
    ],
)
def test_layer_conventions(changed, change, convention, faults, model):
    found = report(changed(change), *model)
    assert (found["layer_convention"], len(found["faults"])) == (convention, faults)


@pytest.mark.parametrize(
    ("kind", "change", "count", "place"),
    [
        ("missing", setting(np.s_[2:4], -1), 6, "token 2, layer row 1"),
        ("repeated", setting(np.s_[:2], 0), 6, "token 0, layer row 1"),
        ("repeated", setting(np.s_[5, 3], [1, 2, 3, 1]), 1, "token 5, layer row 3"),
        ("out_of_range", setting(np.s_[4, 2, 0], 16), 1, "token 4, layer row 2"),
    ],
)
def test_faulty_cells_are_counted_and_located(changed, kind, change, count, place):
    found = report(changed(change, only=[1]), "--model", MODEL)
    [fault] = found["faults"]
    assert found[kind] == count and f"record 2 (line 2) at {place}" in fault


@pytest.mark.parametrize(
    ("change", "only", "message"),
    [
        (lambda ids: ids[:, 2:], range(3), "2 layer rows, but the model has 4 layers, 3 of them"),
        (lambda ids: ids[..., :2], range(3), "top-2 and the model top-4"),
        (lambda ids: ids[:, 1:], [2], "differ from the first in layer rows"),
        (lambda ids: np.roll(ids, 1, axis=1), range(3), "Layer 0 is dense"),
        (lambda ids: ids * 0, range(3), "No layer has a route"),
        (setting(np.s_[:, 2], 0), range(3), "did not capture them"),
    ],
)
def test_axes_against_the_model(changed, change, only, message):
    assert message in report(changed(change, only), "--model", MODEL)["faults"][0]


def test_sglangs_encoding_needs_the_model(changed):
    path = changed(lambda ids: ids, encode=sglang_payload)
    assert "--model" in report(path)["error"]
    assert report(path, "--model", MODEL / "config.json")["faults"] == []


@pytest.mark.parametrize(
    ("name", "rollouts", "missing"),
    [
        ("chat", 1, 0),
        ("generate_n2", 2, 0),
        ("generate_start", 1, 18),
        ("completions_turn2", 1, 243),
    ],
)
def test_a_request_supplies_the_prompt_and_offset(name, rollouts, missing):
    found = report(HTTP / f"{name}.response.json", "--request", HTTP / f"{name}.request.json")
    assert (found["rollouts"], found["missing"]) == (rollouts, missing)


@pytest.mark.parametrize("body", [[], {"prompt": [[1], [[2], 3]]}, {"token_ids": [[[1], 2]]}])
def test_a_bad_request(tmp_path, body):
    request = write_lines(tmp_path / "request.json", [body])
    assert run(HTTP / "generate_n2.response.json", "--request", request).exit_code == 2


def test_each_file_is_reported_and_the_worst_sets_the_status(tmp_path):
    turns, cut = rollouts_file("qwen3moe_dense0", "multi_turn"), tmp_path / "cut.jsonl"
    cut.write_bytes(CLEAN.read_bytes()[:-9])
    assert run(turns, CLEAN).exit_code == 1
    result = run(cut, turns, DATA / "rollouts_v1.safetensors", CLEAN, "--json")
    files = json.loads(result.stdout)["files"]
    assert result.exit_code == 2 and "cut.jsonl record 23 (line 23)" in result.stderr
    assert [f.get("format") for f in files[:3]] == [None, "rollout records", "saved rollouts"]
    assert files[1]["missing"] == 3 * (69 + 70)


def test_text_from_a_file_stays_text(tmp_path):
    error = write_lines(tmp_path / "error.json", [{"error": {"message": "\x1b[2J[red]{0}\r"}}])
    assert r"\x1b[2J[red]{0}\r" in run(error).stderr


def test_it_imports_neither_megatron_nor_torch():
    code = "import sys; sys.modules.update(torch=None, megatron=None); import runpy; "
    code += "runpy.run_module('megatron_moe_ext', run_name='__main__')"
    command = [sys.executable, "-c", code, "check", CLEAN, ROOT / "setup.py", "--model", MODEL]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 2 and f"{CLEAN}: ok" in result.stdout
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
