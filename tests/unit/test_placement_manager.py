import errno
import json
import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest

from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.placement.placement import Placement

SIZES = {"layers": [1, 2], "num_model_layers": 3, "num_experts": 4, "num_ranks": 2, "num_slots": 6}
FIRST, SECOND = np.array([[90, 0, 5, 1], [1, 2, 3, 80]]), np.array([[0, 70, 1, 1], [1, 2, 60, 1]])


@pytest.mark.parametrize("format", ["trtllm", "sglang", "ascend", "fastdeploy"])
def test_plans_from_the_whole_interval_and_writes(tmp_path, format):
    path = tmp_path / ("p.yaml" if format == "trtllm" else "p.json")
    path.write_text("an earlier run's plan")
    manager = PlacementManager(**SIZES, interval=2, path=path, format=format)
    other_rank = PlacementManager(**SIZES, interval=2)
    assert not manager.update(FIRST)
    assert path.read_text() == "an earlier run's plan"
    assert manager.update(SECOND)
    assert [other_rank.update(counts) for counts in (FIRST, SECOND)] == [False, True]
    written = Placement.load(path, num_ranks=2, layers=[1, 2], num_model_layers=3)
    assert written == manager.placement == other_rank.placement
    assert written.imbalance(FIRST + SECOND).max() < 1.03
    assert not manager.counts().any()
    if format == "fastdeploy":
        counts = json.loads(path.read_text())["tokens_per_expert_stats_list"]
        assert counts == [[0] * 4, *(FIRST + SECOND).tolist()]


def test_counts_pass_int32_and_reset_on_request():
    manager = PlacementManager(**SIZES, interval=9)
    for _ in range(2):
        manager.update(np.full((2, 4), 2**31 - 1, np.int32))
    assert manager.counts().max() == manager.counts(reset=True).min() == 2**32 - 2
    assert not manager.counts().any()


def test_tables_follow_an_adopted_plan_in_place():
    manager = PlacementManager(**SIZES, interval=9)
    experts, slots, copies = manager.tables(2)
    manager.update(FIRST)
    manager.adopt(
        Placement([[0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 2, 3]], num_ranks=2), reset_counts=False
    )
    assert experts.tolist() == [3, 2, 1, 0, 2, 3]
    assert slots.tolist() == [[3, -1, -1], [2, -1, -1], [1, 4, -1], [0, 5, -1]]
    assert copies.tolist() == [1, 1, 2, 2]
    assert {(len(table), table.dtype.name) for table in manager.tables()} == {(3, "int32")}
    assert manager.counts().tolist() == FIRST.tolist()
    with pytest.raises(MoeExtError, match="is for layers"):
        manager.adopt(manager.placement.with_layers([0, 1]))


def test_a_failed_write_is_an_error_and_keeps_the_old_file(tmp_path):
    manager = PlacementManager(**SIZES, path=tmp_path / "p.pt")
    manager.update(FIRST)
    before = (tmp_path / "p.pt").read_bytes()
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch.object(os, "fsync", side_effect=full), pytest.raises(MoeExtError, match="No space"):
        manager.update(SECOND)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_slots": 7}, "do not divide"),
        ({"interval": 0}, "interval is 0"),
        ({"format": "vllm"}, "no format"),
        ({"layers": [1, 3]}, "the model has 3 layers"),
        ({"layers": [2, 1]}, "rising order"),
        ({"path": "p.yaml"}, "must end in"),
        ({"path": "file/p.json"}, "Cannot write to the folder"),
    ],
)
def test_bad_settings_fail_at_start(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(MoeExtError, match=message):
        PlacementManager(**{**SIZES, **change})


def test_a_config_with_groups_needs_nodes():
    with pytest.raises(MoeExtError, match="placement: num_groups does nothing without num_nodes"):
        resolve_config({"placement": {"num_ranks": 4, "num_slots": 8, "num_groups": 2}})


def test_counts_are_not_broadcast():
    with pytest.raises(MoeExtError, match="2 layers, 4 experts"):
        PlacementManager(**SIZES).update(FIRST[0])


def test_planning_and_statistics_import_neither_torch_nor_megatron():
    code = (
        "import sys, megatron_moe_ext.placement.manager, megatron_moe_ext.stats.report;"
        "print({'torch', 'megatron'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
