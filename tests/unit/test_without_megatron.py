"""The package as pip installs it, with neither torch nor Megatron."""

import json

import pytest

from tests.support import commands, data

# Each call's error, or None.
PROGRAM = """
import json, sys

class Absent:
    def find_spec(self, name, path=None, target=None):
        if name in sys.argv[1].split():
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, Absent())
import megatron_moe_ext as ext
from click.testing import CliRunner
from megatron_moe_ext.cli import main

def outcome(call):
    if isinstance(call, list):
        result = CliRunner().invoke(main, call, catch_exceptions=False)
        assert result.exit_code in (0, 2), result.output
        return result.stderr if result.exit_code else None
    try:
        eval(call)
    except ext.MoeExtError as error:
        assert isinstance(error, ImportError)
        return str(error)

print(json.dumps([outcome(call) for call in json.loads(sys.argv[2])]))
"""
MODEL, ROLLOUTS = data.DATA / "models" / "glm4moe", data.rollouts_file("glm4moe", "bf16")
STATISTICS = data.DATA / "statistics_v1"
NEED_MEGATRON = [
    ["demo"],
    ["replay", "--model", MODEL, "--rollouts", ROLLOUTS],
    ["train", data.ROOT / "configs" / "train.yaml"],
    *(f"ext.{name}" for name in ("apply_patches", "attach", "MoeHandle", "cpu.enable()")),
]
NEED_TORCH = [["compare", "a", "b"], "ext.Dumper", "ext.read_statistics('a.pt')"]
NEED_NEITHER = [
    ["--help"],
    ["demo", "--help"],
    ["check", ROLLOUTS, "--model", MODEL],
    ["stats", STATISTICS, "--report", "load.html"],
    ["plan", STATISTICS, "--ranks", "2", "-o", "placement.json"],
    f"ext.save_rollouts('saved', list(ext.read_rollouts({str(ROLLOUTS)!r})))",
    "ext.route_agreement(*[ext.load_rollouts('saved')[0].routes] * 2)",
    "ext.mismatch_metrics([-1.0], [-2.0]), ext.Config(), ext.PlacementManager, ext.Tables",
]


@pytest.mark.parametrize(
    ("absent", "named", "failing"),
    [
        ("torch megatron", "", NEED_MEGATRON + NEED_TORCH),
        ("megatron", "megatron-core", NEED_MEGATRON),
    ],
    ids=["neither", "torch-alone"],
)
def test_what_needs_them_says_how_to_install_them(absent, named, failing, tmp_path):
    (tmp_path / "a.pt").write_bytes(b"PK\x03\x04")
    calls = json.dumps([*NEED_NEITHER, *failing], default=str)
    out, _ = commands.python("-c", PROGRAM, absent, calls, cwd=tmp_path, PYTHONPATH=data.ROOT)
    errors = json.loads(out)
    assert errors[: len(NEED_NEITHER)] == [None] * len(NEED_NEITHER)
    for error in errors[len(NEED_NEITHER) :]:
        [line] = error.splitlines()
        assert f"This needs {named}" in line and 'pip install "megatron-core' in line
