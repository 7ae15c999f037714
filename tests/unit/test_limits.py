"""Input past the limits is refused at once, and in few words."""

import gzip

import numpy as np
import pytest
import torch

from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_document, read_yaml
from megatron_moe_ext.launcher.settings import TrainJob
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.planner import plan_placement
from megatron_moe_ext.settings import load_settings
from tests.unit.test_cli_stats_plan import SAMPLE, run

HUGE = 100_000_000


def aliases(levels, first="[x, x, x, x, x, x, x, x, x]", around="[{}]"):
    """A YAML list in which each entry is nine times the one before."""
    entries = [f"&a{n + 1} " + around.format(", ".join([f"*a{n}"] * 9)) for n in range(levels)]
    return f"[&a0 {first}, {', '.join(entries)}]"


@pytest.mark.parametrize(
    "value",
    [aliases(7), aliases(30, "{a: 1}", "{{<<: [{}]}}"), aliases(4, "x" * 9000), "&a [*a]"],
    ids=["lists", "merges", "long text", "itself"],
)
def test_yaml_aliases_have_a_limit(tmp_path, value):
    (tmp_path / "c.yaml").write_text(f"model: {value}")
    result = run("train", tmp_path / "c.yaml")
    assert result.exit_code == 2 and len(result.stderr) < 400
    assert "c.yaml: its aliases stand for more than the limit of 1,000,000" in result.stderr


def test_aliases_within_the_limit_work_and_are_quoted_briefly(tmp_path):
    (path := tmp_path / "c.yaml").write_text("a: &a {b: 1}\nc: {<<: *a, d: *a}")
    assert read_yaml(path)["c"] == {"b": 1, "d": {"b": 1}}
    path.write_text(f"strict: {aliases(4)}")
    with pytest.raises(MoeExtError, match=r"c.yaml: strict is .{9,400}valid boolean"):
        load_settings(Config, path)


def test_shared_parts_of_a_torch_file_have_a_limit(tmp_path):
    lists = [1] * 1000
    for value in [[[lists] * 1000] * 1000], torch.ones(1).expand(HUGE, 256):
        torch.save({"logical_count": value}, tmp_path / "load.pt")
        with pytest.raises(MoeExtError, match=r"load.pt: its shared .* without them"):
            read_document(tmp_path / "load.pt")
    torch.save({"logical_count": torch.ones(1).expand(61, 256)}, tmp_path / "load.pt")
    assert read_document(tmp_path / "load.pt")["logical_count"].shape == (61, 256)


def test_text_has_a_limit_after_unpacking(tmp_path):
    (tmp_path / "c.yaml.gz").write_bytes(gzip.compress(b"#" * 1_000_000) * 17)
    with pytest.raises(MoeExtError, match=r"c.yaml.gz: holds more than the limit of 16 MB"):
        read_yaml(tmp_path / "c.yaml.gz")


@pytest.mark.parametrize(
    "flag", ["ranks", "slots", "nodes", "groups", "model-layers", "mtp-layers"]
)
def test_huge_flags(flag):
    result = run("plan", SAMPLE, "--ranks", 2, f"--{flag}", HUGE)
    assert (result.exit_code, f"--{flag}" in result.stderr) == (2, True)


SIZES = {"num_ranks": 2, "num_slots": 4}
MODEL = {"layers": [0], "num_model_layers": 1, "num_experts": 4}
CALLS = {
    "plan": lambda **change: plan_placement([[1, 2, 3, 4]], **SIZES | change),
    "default": lambda **change: Placement.default(
        **{"num_layers": 1, "num_experts": 4, "num_ranks": 2} | change
    ),
    "manager": lambda **change: PlacementManager(**SIZES | MODEL | change),
    "table": lambda **change: Placement([[0, 1]], num_ranks=1, layers=[0], **change),
    "config": lambda **change: load_settings(Config, {"placement": SIZES | change}),
    "job": lambda **change: load_settings(TrainJob, {"model": "m", "rollouts": "r", **change}),
}


@pytest.mark.parametrize(
    ("call", "name", "limit"),
    [
        ("plan", "num_ranks", 2048),
        ("plan", "num_slots", 8192),
        ("plan", "num_mtp_layers", 1024),
        ("default", "num_layers", 1024),
        ("default", "num_experts", 8192),
        ("default", "num_ranks", 2048),
        ("default", "num_redundant", 8188),
        ("manager", "num_model_layers", 1024),
        ("manager", "num_experts", 8192),
        ("table", "num_model_layers", 1024),
        ("config", "num_ranks", 2048),
        ("config", "num_slots", 8192),
        ("job", "micro_batch_size", 4096),
        ("job", "timeout", 10**9),
    ],
)
def test_huge_arguments(call, name, limit):
    with pytest.raises(MoeExtError, match=rf"{name} is \d+\b.* {limit}\.$"):
        CALLS[call](**{name: HUGE**2})


def test_endless_layers():
    with pytest.raises(MoeExtError, match="at most 1023"):
        CALLS["manager"](layers=range(HUGE**2))
    with pytest.raises(MoeExtError, match="layers in load is 1025"):
        plan_placement(np.ones((1025, 4)), **SIZES)


def test_the_limits_themselves_are_allowed():
    table = plan_placement(np.ones((1, 8192)), num_ranks=2048, num_slots=8192).slot_to_expert
    assert sorted(table[0]) == list(range(8192))
    assert (
        len(plan_placement(np.ones((1024, 4)), **SIZES).with_layers(range(1024), 1024).layers)
        == 1024
    )


@pytest.mark.parametrize(
    ("arguments", "start", "end"),
    [
        (["stats", SAMPLE, "--steps", "x" * 9000], "--steps: 'xxx", "means 100 to 199."),
        (["train", "x" * 9000], "xxx", "may read."),
        (["plan", SAMPLE, "--ranks", 2, "-o", "x" * 9000], "xxx", "the name or the format."),
    ],
    ids=["value", "input", "output"],
)
def test_a_long_input_is_cut_in_the_middle(arguments, start, end):
    printed = run(*arguments).stderr.strip()
    assert len(printed) < 2000 and printed.startswith(f"Error: {start}") and printed.endswith(end)
