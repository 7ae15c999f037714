"""The commands' help is whole, and doing what an error says makes the error go away."""

import dataclasses
import json
import re
from pathlib import Path

import click
import pytest

from megatron_moe_ext.cli import main
from megatron_moe_ext.config import Config, PlacementConfig
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.settings import EngineSettings, Parallel, TrainJob
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.settings import load_settings
from tests.support.data import MODELS
from tests.unit.test_cli_stats_plan import recording, run

LOAD = [[0] * 8, [9, 1, 1, 1, 5, 1, 1, 1], [1, 1, 7, 1, 1, 1, 1, 3]]
ROW = list(range(8))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording(tmp_path / "load.json", LOAD)
    recording(tmp_path / "zero.json", [[0] * 8] * 3)
    Path("old.json").write_text(json.dumps({"physical_to_logical_map": [ROW] * 3}))


def test_no_summary_is_cut_off():
    listed = run("--help").stdout.split("Commands:\n")[1].splitlines()
    summaries = dict(line.split(maxsplit=1) for line in listed)
    commands = {name: main.get_command(None, name) for name in main.list_commands(None)}
    assert summaries == {name: item.help.splitlines()[0] for name, item in commands.items()}


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_option_is_explained(name):
    options = [p for p in main.get_command(None, name).params if isinstance(p, click.Option)]
    assert options and not [option.name for option in options if not option.help]


def test_the_help_of_train_lists_every_key():
    printed = run("train", "--help").stdout
    sections = {"": TrainJob, "parallel.": Parallel, "plugin.": Config}
    sections |= {"plugin.placement.": PlacementConfig, "engine.": EngineSettings}
    keys = {at + key.name for at, kind in sections.items() for key in dataclasses.fields(kind)}
    listed = re.findall(r"^  ([a-z][\w.]*)  ", printed, re.MULTILINE)
    assert set(listed) == keys - {at[:-1] for at in sections}
    assert re.search(r"mode +r3 \| r2 \| off +\[default: r3\]", printed)
    assert re.search(r"model +path +\[required\]", printed)


@pytest.mark.parametrize(
    ("flags", "wrong"),
    [
        ("--ranks 3 --slots 4", "--slots"),
        ("--ranks 3 --slots 8", "--slots"),
        ("--ranks 3 --slots 23", "--slots"),
        ("--ranks 3 --slots 25", "--slots"),
        ("--ranks 4 --nodes 2 --groups 2 --slots 20", "--slots"),
        ("--ranks 4 --groups 2 --nodes 6", "--nodes"),
        ("--ranks 4 --nodes 2 --groups 6", "--groups"),
    ],
)
def test_the_number_that_an_error_offers_works(flags, wrong):
    plan = "plan", "load.json", *flags.split()
    error = run(*plan).stderr
    offered = re.search(r"(?:such as|at least|at most) (\d+)", error)[1]
    assert wrong in error and run(*plan, wrong, offered).exit_code == 0


PLAN = "plan load.json --ranks 2"


@pytest.mark.parametrize(
    ("command", "message", "remedies"),
    [
        (f"{PLAN} -o p.yaml", "p.yaml: .* name or the format", ["-o p.pt", "--format trtllm"]),
        (f"{PLAN} -o .", "is a folder. Give the name", ["-o p.json"]),
        (f"{PLAN} -o load.json", "Choose another name", ["-o p.json"]),
        (f"{PLAN} -o old.json/p.json", "old.json/p.json .* another path", ["-o new/p.json"]),
        (f"{PLAN} --layers 3", "--layers: .* Write start-stop", ["--layers 1-3"]),
        (f"{PLAN} --layers 1-2", "--layers .* Give all MoE layers", ["--layers 1-3"]),
        (f"{PLAN} --layers 1-4", "--layers .* Count from 0", ["--layers 0-3"]),
        (f"{PLAN} --steps 0", "--steps: .* Write start-stop", ["--steps 0-1"]),
        (f"{PLAN} --previous no.json", "no.json: .* Give the path", ["--previous old.json"]),
        (f"{PLAN} --previous zero.json", "zero.json: .* physical_to", ["--previous old.json"]),
        (f"{PLAN} --previous old.json --slots 10", "old.json has 8 slots", ["--slots 8"]),
        (f"{PLAN} --previous old.json --ranks 3", "old.json: .* was made for", ["--ranks 4"]),
        (f"{PLAN} --groups 2", "--groups does nothing without --nodes", ["--nodes 2"]),
        ("stats load.json --ranks 3", "--ranks: .* Give a divisor", ["--ranks 4"]),
        ("stats load.json --ranks 2 --topk 2", "--topk .* Give --expert-mb", ["--expert-mb 9"]),
        ("stats load.json --expert-mb 9", "load.json .* Give --ranks", ["--ranks 2"]),
    ],
)
def test_flags_that_an_error_asks_for_work(command, message, remedies):
    failed = run(*command.split())
    assert failed.exit_code == 2 and re.search(message, failed.stderr)
    for remedy in remedies:  # The last of a repeated flag counts.
        assert run(*command.split(), *remedy.split()).exit_code == 0


def test_a_plan_without_previous_suits_ascend():
    Path("old.yaml").write_text(
        json.dumps(
            {"num_slots": 10, "initial_global_assignments": dict.fromkeys("123", (0, *ROW, 1))}
        )
    )
    plan = *PLAN.split(), "--slots", 10, "--format", "ascend", "-o", "p.json"
    assert "a plan without a previous placement" in run(*plan, "--previous", "old.yaml").stderr
    assert run(*plan).exit_code == 0


@pytest.mark.parametrize(
    ("bad", "message", "good"),
    [
        (b"", "Write {} to take the defaults", b"{}"),
        (b"- strict", "as key: value", b"strict: true"),
        (b"strict: [true", "line 1.* Correct it there", b"strict: true"),
        (b"strict: true\nstrict: true", "line 2.* Correct it there", b"strict: true"),
        (b"strikt: true", "Did you mean 'strict'", b"strict: true"),
        (
            b"placement: {num_ranks: 2}",
            "num_slots' is missing. Add",
            b"placement: {num_ranks: 2, num_slots: 2}",
        ),
        ("dump_path: é".encode("latin-1"), "Save it as UTF-8", "dump_path: é".encode()),
        ("{}".encode("utf-16"), "not as UTF-16", b"{}"),
    ],
    ids=range(8),
)
def test_edits_that_an_error_asks_for_work(bad, message, good):
    Path("c.yaml").write_bytes(bad)
    with pytest.raises(MoeExtError, match=f"^c.yaml.*{message}"):
        load_settings(Config, "c.yaml")
    Path("c.yaml").write_bytes(good)
    assert isinstance(load_settings(Config, "c.yaml"), Config)


@pytest.mark.parametrize(
    ("bad", "message", "good"),
    [
        ({"num_ranks": 3}, "num_redundant .* such as 2", {"num_redundant": 2}),
        ({"num_redundant": 6}, "Lower num_redundant", {"num_redundant": 4}),
        ({"num_shared_experts": 4}, "at most 2", {"num_shared_experts": 2}),
    ],
)
def test_remedies_for_a_default_placement(bad, message, good):
    sizes = {"num_layers": 1, "num_experts": 4, "num_ranks": 2} | bad
    with pytest.raises(MoeExtError, match=message):
        Placement.default(**sizes)
    assert Placement.default(**sizes | good).num_ranks == (sizes | good)["num_ranks"]


def test_remedies_for_a_layout(monkeypatch):
    checkpoint = Checkpoint(MODELS["glm4moe"])
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(MoeExtError, match="Raise pp, or leave them out"):
        Parallel(vpp=2).check(checkpoint, 2)
    Parallel(vpp=2, pp=2).check(checkpoint, 2)
    with pytest.raises(MoeExtError, match=r"256\. Lower ranks .* under torchrun"):
        Parallel().check(checkpoint, 257)
    Parallel().check(checkpoint, 256)
    monkeypatch.setenv("LOCAL_RANK", "0")
    Parallel().check(checkpoint, 257)
