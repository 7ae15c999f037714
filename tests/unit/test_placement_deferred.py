"""A manager that training feeds, against one that plans in each call."""

import subprocess
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.planner import plan_placement

SIZES = dict(layers=[0, 1], num_model_layers=2, num_experts=16, num_ranks=4, num_slots=24)
COUNTS = np.arange(32).reshape(2, 16) ** 2
PLANNER = "megatron_moe_ext.placement.manager.plan_placement"


@pytest.mark.parametrize("seed", range(6))
def test_any_calls_give_what_update_gives(seed):
    random = np.random.default_rng(seed)
    pair = fed, plain = [PlacementManager(**SIZES, interval=1 + seed % 3) for _ in range(2)]

    def load():
        return random.integers(1, 30, (2, 16)) ** 2

    views = []
    for _ in range(20):
        fed.feed(counts := load())
        plain.update(counts)
        for ours, theirs in views:
            np.testing.assert_array_equal(ours, theirs)
        counts = load()
        match random.integers(12):
            case 0:
                for manager in pair:
                    manager.adopt(plan_placement(counts, num_ranks=4, num_slots=24))
            case 1:
                assert pair[0].update(counts) == pair[1].update(counts)
            case 2:
                np.testing.assert_array_equal(*(manager.counts(reset=True) for manager in pair))
            case 3:
                views.append([manager.tables()[0] for manager in pair])
            case 4 | 5:
                assert pair[0].placement == pair[1].placement
    assert fed.placement == plain.placement


def test_the_step_does_not_wait_and_a_reader_does(tmp_path):
    manager, go = PlacementManager(**SIZES, path=tmp_path / "p.json"), threading.Event()

    def held(*args, **kwargs):
        assert go.wait(30)
        return plan_placement(*args, **kwargs)

    with patch(PLANNER, held):
        manager.feed(COUNTS)
        assert not (tmp_path / "p.json").exists()
        go.set()
        assert manager.placement == Placement.load(tmp_path / "p.json", num_ranks=4, layers=[0, 1])


def test_an_error_is_shown_at_once_and_raised_by_the_next_plan():
    manager = PlacementManager(**SIZES)
    with patch(PLANNER, side_effect=MemoryError), patch("threading.excepthook") as shown:
        manager.feed(COUNTS)
        manager.wait()
        assert shown.call_args.args[0].exc_type is MemoryError
        with pytest.raises(MemoryError):
            manager.feed(COUNTS)


def test_a_failed_write_lets_training_go_on_and_nobody_read_a_plan_that_the_file_lacks(tmp_path):
    manager = PlacementManager(**SIZES, path=tmp_path / "p.json")
    (tmp_path / "p.json").mkdir()
    with pytest.warns(MoeExtWarning, match="keeps its old plan"):
        for _ in range(2):
            manager.feed(COUNTS)
        manager.wait()
    with pytest.raises(MoeExtError, match="Cannot write"):
        _ = manager.placement
    (tmp_path / "p.json").rmdir()
    assert manager.placement == Placement.load(tmp_path / "p.json", num_ranks=4, layers=[0, 1])


def test_a_job_that_ends_at_once_still_writes_its_plan(tmp_path):
    """It trains in a daemon thread, whose own threads Python would not wait for by default."""
    code = f"""
import sys, threading
from megatron_moe_ext.placement import manager
ours, plan = manager.PlacementManager(**{SIZES}, path=sys.argv[1]), manager.plan_placement
def late(*args, **kwargs):
    threading.main_thread().join()
    return plan(*args, **kwargs)
manager.plan_placement = late
job = threading.Thread(target=ours.feed, args=[{COUNTS.tolist()}], daemon=True)
job.start()
job.join()
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "p.json"], check=True, timeout=60)
    plain = PlacementManager(**SIZES)
    plain.update(COUNTS)
    assert Placement.load(tmp_path / "p.json", num_ranks=4, layers=[0, 1]) == plain.placement
