import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from megatron_moe_ext.cli import main
from tests.support.data import DATA, MODELS, ROOT, rollouts_file
from tests.support.replies import (
    decoded,
    random_ids,
    records,
    sglang_payload,
    vllm_payload,
    write_lines,
)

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
        "aborted": 0,
        "tokens": tokens,
        "declared": 0,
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
        (lambda ids: ids[:, 2:], range(3), "2 layers, but the model has 4 layers, 3 of them"),
        (lambda ids: ids[..., :2], range(3), "2 experts per token, but the model's top-k is 4"),
        (lambda ids: ids[:, 1:], [2], "differ from the first in layer rows"),
        (lambda ids: np.roll(ids, 1, axis=1), range(3), "Layer 0 is dense"),
        (lambda ids: ids * 0, range(3), "No layer has a route"),
        (setting(np.s_[:, 2], 0), range(3), "did not capture them"),
    ],
)
def test_axes_against_the_model(changed, change, only, message):
    assert message in report(changed(change, only), "--model", MODEL)["faults"][0]


@pytest.mark.parametrize("tokens_vary", [True, False])
def test_frozen_rows_need_no_prompt_length(tmp_path, tokens_vary):
    """192 sound rows, then one route for 63 tokens. That is sound too if they are one token."""
    ids = np.load(DATA / "granite_routes.npz")["routes"][0, :255].copy()
    ids[192:] = ids[191]
    tokens = [*range(192), *(range(64) if tokens_vary else [191] * 64)]
    record = dict(
        prompt_token_ids=tokens[:1], token_ids=tokens[1:], routed_experts=vllm_payload(ids)
    )
    faults = report(write_lines(tmp_path / "a.jsonl", [record]))["faults"]
    assert ["frozen rows" in f and "tokens 192 to 254" in f for f in faults] == [True] * tokens_vary


@pytest.mark.parametrize("model", [*MODELS, "granite"])
def test_real_rollouts_have_no_frozen_rows(model):
    assert report(rollouts_file(model, "bf16"))["faults"] == []


def test_rows_that_only_look_like_a_start_offset_are_missing(changed):
    found = report(changed(setting(np.s_[:2], -1), only=[0]))
    assert (found["missing"], found["declared"], len(found["faults"])) == (6, 0, 1)


def test_aborted_requests_are_counted(tmp_path):
    aborted = RECORDS[0] | {"token_ids": [], "logprobs": [], "routed_experts": None}
    path = write_lines(tmp_path / "a.jsonl", [aborted, *RECORDS[1:]])
    found = report(path, "--model", MODEL)
    assert (found["rollouts"], found["aborted"], found["faults"]) == (2, 1, [])
    assert "1 requests were aborted" in run(path).stdout
    assert "Every request was aborted" in report(write_lines(path, [aborted]))["faults"][0]


def test_sglangs_encoding_needs_the_model(changed):
    path = changed(lambda ids: ids, encode=sglang_payload)
    assert "--model" in report(path)["error"]
    assert report(path, "--model", MODEL / "config.json")["faults"] == []


@pytest.mark.parametrize(
    ("name", "rollouts", "start"),
    [
        ("chat", 1, 0),
        ("generate_n2", 2, 0),
        ("generate_start", 1, 6),
        ("completions_turn2", 1, 81),
    ],
)
def test_a_request_supplies_the_prompt_and_offset(name, rollouts, start):
    found = report(HTTP / f"{name}.response.json", "--request", HTTP / f"{name}.request.json")
    assert (found["rollouts"], found["declared"], found["faults"]) == (rollouts, start, [])


@pytest.mark.parametrize("body", [[], {"prompt": [[1], [[2], 3]]}, {"token_ids": [[[1], 2]]}])
def test_a_bad_request(tmp_path, body):
    request = write_lines(tmp_path / "request.json", [body])
    assert run(HTTP / "generate_n2.response.json", "--request", request).exit_code == 2


def test_each_file_is_reported_and_the_worst_sets_the_status(tmp_path, changed):
    turns, cut = rollouts_file("qwen3moe_dense0", "multi_turn"), tmp_path / "cut.jsonl"
    cut.write_bytes(CLEAN.read_bytes()[:-9])
    assert run(changed(setting(2, -1)), CLEAN).exit_code == 1
    result = run(cut, turns, DATA / "rollouts_v1.safetensors", CLEAN, "--json")
    files = json.loads(result.stdout)["files"]
    assert result.exit_code == 2 and "cut.jsonl record 23 (line 23)" in result.stderr
    assert [f.get("format") for f in files[:3]] == [None, "rollout records", "saved rollouts"]
    assert (files[1]["missing"], files[1]["declared"]) == (0, 69 + 70)


SIZES = ["--model-layers", 4, "--experts", 16, "--topk", 4]


@pytest.mark.parametrize("layers", ["1-4", "3, 1,2", "1,2-4"])
def test_flags_state_the_shape(changed, layers):
    path = changed(setting(np.s_[4, 2, 0], 16), only=[1], encode=sglang_payload)
    found = report(path, *SIZES, "--moe-layers", layers)
    assert found == report(path, "--model", MODEL) and found["out_of_range"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SIZES, "Add --moe-layers."),
        (["--hash-layers", "0"], "--model-layers and --moe-layers and --experts and --topk"),
        (["--model", MODEL, "--topk", 4], "exclude each other"),
        ([*SIZES, "--moe-layers", "3-1"], "--moe-layers is '3-1'"),
        ([*SIZES, "--moe-layers", "1-99999999999"], "such as 1,3,5-8"),
        ([*SIZES, "--moe-layers", "1-5"], "List layers below 4"),
        ([*SIZES, "--moe-layers", "1-4", "--hash-layers", "0"], "List MoE layers"),
    ],
)
def test_a_shape_that_is_stated_wrongly(flags, message):
    result = run(CLEAN, *flags)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("zeros", "repeated"),
    [(np.s_[:, :3], 0), (np.s_[:0], 0), (np.s_[:, :4], 7), (np.s_[2:, :3], 15)],
    ids=["as SGLang sends it", "as vLLM sends it", "a learned layer too", "captured in part"],
)
def test_deepseek_v4s_hash_layers_may_be_empty(tmp_path, zeros, repeated):
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 43, "num_hash_layers": 3}
    config |= {"n_routed_experts": 256, "num_experts_per_tok": 6}
    ids = random_ids(np.random.default_rng(0), 7, 43, 6, 256)
    ids[zeros] = 0
    reply = {"prompt_token_ids": [5] * 5, "output_ids": [6] * 3}
    reply["meta_info"] = {"routed_experts": sglang_payload(ids)}
    path = write_lines(tmp_path / "reply.json", [reply])
    found = report(path, "--model", write_lines(tmp_path / "config.json", [config]))
    assert (found["repeated"], bool(found["faults"])) == (repeated, bool(repeated))
    sizes = ["--model-layers", 43, "--moe-layers", "0-43", "--experts", 256, "--topk", 6]
    assert report(path, *sizes, "--hash-layers", "0-3") == found


def test_hash_layers_among_rows_for_moe_layers_only(changed):
    path = changed(lambda ids: setting(np.s_[:, 1], 0)(ids)[:, 1:])
    assert report(path, *SIZES, "--moe-layers", "1-4", "--hash-layers", "1")["faults"] == []
    assert report(path, *SIZES, "--moe-layers", "1-4", "--hash-layers", "2")["faults"]


def test_a_folder_or_a_pattern_gives_a_report_for_each_file(tmp_path):
    paths = [write_lines(tmp_path / f"step{n}.jsonl", RECORDS) for n in (2, 10)]
    for name in (tmp_path, tmp_path / "step*"):
        result = run(name, tmp_path / "*.gz", "--json")
        *found, absent = json.loads(result.stdout)["files"]
        assert [(f["file"], f["rollouts"]) for f in found] == [(str(p), 3) for p in paths]
        assert result.exit_code == 2 and "*.gz: cannot be read" in absent["error"]


def test_the_count_of_verdicts_leads_and_faulty_files_hide_sound_ones(tmp_path, changed):
    files = CLEAN, tmp_path / "absent", (faulty := changed(setting(2, -1))), CLEAN
    printed = run(*files).stdout
    assert printed.startswith(f"4 files: 1 unreadable, 1 FAULTY, 2 ok\n\n{faulty}: FAULTY\n  fault")
    assert ": ok" not in printed and printed.endswith("--all lists the other 2.\n")
    assert run(*files, "--all").stdout.count(f"{CLEAN}: ok") == 2
    assert run(*[faulty] * 7).stdout.count(": FAULTY") == 5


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
