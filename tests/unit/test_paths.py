"""One rule for every path that a user gives."""

import json
import shutil
from pathlib import Path

import pytest

import megatron_moe_ext as ext
from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.debug.compare import compare_dumps
from megatron_moe_ext.debug.dumper import Dumper
from megatron_moe_ext.files import local_path

DATA = Path(__file__).parents[1] / "data"
ROLLOUTS = DATA / "rollouts/glm4moe.bf16.jsonl"
PLACEMENT = {"num_ranks": 2, "num_slots": 8}
TAKERS = [
    lambda path: ext.Config(run_log_path=path),
    lambda path: resolve_config({"statistics_path": path}),
    lambda path: resolve_config({"dump_path": path}),
    lambda path: resolve_config({"placement": {**PLACEMENT, "path": path}}),
    resolve_config,
    lambda path: list(ext.read_rollouts(path)),
    lambda path: list(ext.read_rollouts(ROLLOUTS, model=path)),
    lambda path: ext.save_rollouts(path, ext.read_rollouts(ROLLOUTS)),
    ext.load_rollouts,
    Dumper,
    lambda path: compare_dumps(path, path),
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    assert not list(Path().iterdir())


@pytest.mark.parametrize("path", ["s3://b/x", Path("gs://b/x"), "/scratch/$USER/x", "~no-one/x"])
def test_what_is_not_local_is_refused_everywhere(path):
    for take in TAKERS:
        with pytest.raises(ValueError, match="is no local path"):
            take(path)


def test_the_tilde_is_the_home_folder_in_settings_and_variables(home, monkeypatch):
    (home / "c.yaml").write_text("run_log_path: ~/log")
    monkeypatch.setenv("MOE_EXT_CONFIG", "~/c.yaml")
    monkeypatch.setenv("EXPERT_STATISTIC_ITER_RANGE", "0-2")
    monkeypatch.setenv("EXPERT_STATISTIC_PATH", "~/stats")
    config = resolve_config(None)
    assert (config.run_log_path, config.statistics_path) == (home / "log", home / "stats")


def test_the_tilde_is_the_home_folder_in_calls(home):
    shutil.copy(DATA / "models/glm4moe/config.json", home)
    ext.save_rollouts("~/r.safetensors", ext.read_rollouts(ROLLOUTS))
    assert len(list(ext.read_rollouts("~/r.safetensors", model="~"))) == 23
    assert len(ext.load_rollouts("~/r.safetensors")) == 23
    Dumper("~/dumps").dump("x", 1)
    assert compare_dumps("~/dumps", home / "dumps")["compared"] == 1


@pytest.mark.parametrize("name", ["run-12:30/x", "a~/b", "./~", "./s3:/x", "5$/x"])
def test_an_odd_local_name_keeps_its_meaning(name):
    assert local_path(local_path(name)).absolute() == Path.cwd() / name


def test_a_path_beyond_the_basic_plane_in_a_json_config(home):
    for name in ("c.json", "c.yaml"):
        (home / name).write_text(json.dumps({"run_log_path": "run 😀"}))
    assert resolve_config("~/c.json").run_log_path == Path("run 😀")
    with pytest.raises(ext.MoeExtError, match=r"run_log_path: .* YAML does not join"):
        resolve_config("~/c.yaml")
