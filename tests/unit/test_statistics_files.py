"""The statistics folder under normal use, crashes and failing disks."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.stats import growing_file
from megatron_moe_ext.stats.files import StatisticsWriter, parse_step_range
from megatron_moe_ext.stats.reader import read_statistics
from tests.support.data import DATA
from tests.unit.test_cli_stats_plan import result_of

SIZES = {"layers": [1, 3], "num_model_layers": 4, "num_experts": 4, "topk": 2, "ep_size": 2}
COUNTS = np.random.default_rng(0).integers(0, 2**40, (300, 2, 2, 4))  # step, rank, layer, expert


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write(folder, steps, writer=None):
    """Step n always has the counts COUNTS[n]."""
    writer = writer or StatisticsWriter(folder, **SIZES)
    for step in steps:
        writer.write(step, COUNTS[step])
    return writer


def assert_holds(folder, steps, resumed=()):
    """Check by TensorRT-LLM's rules, and then with our reader."""
    steps = list(steps)
    meta = json.loads((folder / "meta_info.json").read_text())
    assert (meta["num_experts"], meta["num_experts_per_token"]) == (4, 2)
    files = sorted(folder.glob("rank*.safetensors"))
    assert [file.name for file in files] == ["rank0.safetensors", "rank1.safetensors"]
    for rank, file in enumerate(files):
        assert {name: row.tolist() for name, row in load_file(file).items()} == {
            f"{iteration}_{layer}": COUNTS[step, rank, row].tolist()
            for iteration, step in enumerate(steps, steps[0])
            for row, layer in enumerate([1, 3])
        }
    found, steps = read_statistics(folder), [*resumed, *steps]
    assert (found.steps, found.layers, found.num_model_layers) == (tuple(steps), (1, 3), 4)
    assert found.counts.tolist() == COUNTS[steps].sum(1).tolist()


def fail_on_call(monkeypatch, number, error):
    """Make the `number`-th operation on the file system raise. Returns a list of the failed."""
    calls, failed = itertools.count(), []

    def failing(real):
        def call(*args, **kwargs):
            if next(calls) == number:
                failed.append(real)
                raise error
            return real(*args, **kwargs)

        return call

    for owner, name in (os, "fsync"), (os, "link"), (os, "replace"), (Path, "write_bytes"):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    return failed


def refuse(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


def test_the_folder_is_whole_after_every_write(tmp_path, monkeypatch):
    monkeypatch.setattr(growing_file, "_FIRST_ROOM", 2)
    writer = StatisticsWriter(tmp_path, **SIZES)
    assert not list(tmp_path.iterdir())
    steps = [5, 6, 40, 8, 8, *range(9, 90)]  # A jump, a step back, and two new headers.
    for done, step in enumerate(steps, 1):
        write(tmp_path, [step], writer)
        assert_holds(tmp_path, steps[:done])
    writer.close()
    assert_holds(tmp_path, steps)
    assert not list(tmp_path.glob(".*"))
    first, second = COUNTS[steps].sum((0, 1)).tolist()
    exported = json.loads((tmp_path / "logical_count.json").read_text())
    assert exported == {"logical_count": [[0] * 4, first, [0] * 4, second]}


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O counters")
def test_bytes_moved_per_step_do_not_grow(tmp_path):
    def moved():
        return sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))

    # Rows longer than a read buffer, so that read-ahead does not count as growth.
    writer = StatisticsWriter(tmp_path, **{**SIZES, "num_experts": 1024})
    costs = []
    for step in range(200):
        before = moved()
        writer.write(step, np.ones((2, 2, 1024), int))
        costs.append(moved() - before)
    assert np.median(costs[-20:]) < 1.2 * np.median(costs[5:25])
    assert np.mean(costs) < 2 * np.median(costs)  # with the copies for a larger header


def test_a_range_leaves_the_other_tensors_unread(tmp_path):
    write(tmp_path, [5, 9, 7])
    rows = load_file(tmp_path / "rank0.safetensors")
    run = json.loads((tmp_path / "meta_info.json").read_text())["megatron_moe_ext"]["run"]
    save_file({**rows, "6_1": np.zeros(1)}, tmp_path / "rank0.safetensors", {"run": run})
    found = read_statistics(tmp_path, steps=range(9))
    assert (found.steps, found.counts.tolist()) == ((5, 7), COUNTS[[5, 7]].sum(1).tolist())
    with pytest.raises(MoeExtError, match="'6_1' is float64"):
        read_statistics(tmp_path, steps=range(9, 10))


def test_a_killed_process_keeps_its_steps(tmp_path):
    np.save(tmp_path / "counts.npy", COUNTS[:3])
    code = f"""
import os, numpy
from megatron_moe_ext.stats.files import StatisticsWriter
writer = StatisticsWriter(".", **{SIZES})
for step, counts in enumerate(numpy.load("counts.npy")):
    writer.write(step, counts)
os.kill(os.getpid(), {int(signal.SIGKILL)})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert_holds(tmp_path, range(3))


@pytest.mark.filterwarnings("ignore::megatron_moe_ext.errors.MoeExtWarning")
@pytest.mark.parametrize("finished", [0, 1, 3])
def test_a_crash_anywhere_in_a_write_leaves_no_partial_step(tmp_path, finished):
    for number in itertools.count():
        folder = tmp_path / str(number)
        writer = write(folder, range(finished))
        with pytest.MonkeyPatch.context() as monkeypatch:
            fail_on_call(monkeypatch, number, SystemExit())
            try:
                write(folder, [finished], writer)
                break
            except SystemExit:
                pass
        if finished or (folder / "meta_info.json").exists():
            found = read_statistics(folder)
            assert len(found.steps) in (finished, finished + 1)
            assert found.counts.tolist() == COUNTS[: len(found.steps)].sum(1).tolist()
        write(folder, [finished, 9])
        assert_holds(folder, [finished, 9], range(finished))
    assert number > 8


@pytest.mark.parametrize("finished", [0, 1, 3])
def test_a_disk_error_anywhere_costs_no_step(tmp_path, finished):
    for number in itertools.count():
        folder = tmp_path / str(number)
        writer = write(folder, range(finished))
        with pytest.MonkeyPatch.context() as patches, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*No space left")
            failed = fail_on_call(patches, number, OSError(errno.ENOSPC, "No space left"))
            write(folder, [finished], writer)
        if not failed:
            break
        write(folder, [20, 21, 22], writer)
        assert_holds(folder, [*range(finished + 1), 20, 21, 22])
    assert number > 8


def test_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    write(tmp_path, range(4))
    assert_holds(tmp_path, range(4))


def test_earlier_runs_move_aside_whole(tmp_path):
    (tmp_path / "notes.txt").touch()
    write(tmp_path, [0, 1])
    second = StatisticsWriter(tmp_path, **SIZES)
    assert_holds(tmp_path, [0, 1])
    write(tmp_path, [1, 2, 3], second)
    shutil.copy(tmp_path / "rank0.safetensors", tmp_path / "rank7.safetensors")
    write(tmp_path, [0])
    (tmp_path / "earlier-2" / "rank7.safetensors").unlink()
    for name, steps in ("earlier-1", [0, 1]), ("earlier-2", [1, 2, 3]), (".", [0]):
        assert_holds(tmp_path / name, steps)
    assert (tmp_path / "notes.txt").exists()


def test_a_resumed_run_is_read_whole(tmp_path):
    write(tmp_path, [0, 1, 2])
    write(tmp_path, [3])
    assert_holds(tmp_path, [3], [0, 1, 2])
    assert result_of("stats", tmp_path)["steps"] == [0, 1, 2, 3]
    assert read_statistics(tmp_path, steps=range(1, 3)).steps == (1, 2)
    # From an older checkpoint, and on one rank.
    StatisticsWriter(tmp_path, **{**SIZES, "ep_size": 1}).write(2, COUNTS[9, :1])
    found, wanted = read_statistics(tmp_path), [*COUNTS[:2].sum(1), COUNTS[9, 0]]
    assert (found.steps, found.ep_size) == ((0, 1, 2), 1)
    np.testing.assert_array_equal(found.counts, wanted)
    exported = json.loads((tmp_path / "logical_count.json").read_text())["logical_count"]
    assert exported[1::2] == sum(wanted).tolist()
    StatisticsWriter(tmp_path, **{**SIZES, "num_experts": 2}).write(5, COUNTS[5, ..., :2])
    assert read_statistics(tmp_path).steps == (5,)


def test_two_writers_at_once_do_not_mix(tmp_path):
    first, second = write(tmp_path, [0, 1]), write(tmp_path, [5, 6])
    with pytest.raises(MoeExtError, match="Another job"):
        write(tmp_path, [2], first)
    first.close()
    write(tmp_path, [7], second)
    assert_holds(tmp_path, [5, 6, 7], [0, 1])
    assert_holds(tmp_path / "earlier-1", [0, 1])


def test_a_deleted_folder_starts_again(tmp_path):
    writer = write(tmp_path / "run", [0, 1])
    shutil.rmtree(tmp_path / "run")
    write(tmp_path / "run", [2, 3], writer)
    assert_holds(tmp_path / "run", [2, 3])


def test_a_full_header_continues_in_new_files(tmp_path, monkeypatch):
    monkeypatch.setattr(growing_file, "MAX_HEADER", 512)
    with pytest.warns(MoeExtWarning, match="move to a subfolder"):
        write(tmp_path, range(5))
    assert_holds(tmp_path / "earlier-1", range(3))
    assert_holds(tmp_path, [3, 4], range(3))


def test_an_unwritable_folder_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MoeExtError, match="Cannot write to the folder"):
        StatisticsWriter(tmp_path / "file" / "run", **SIZES)


def test_step_ranges():
    assert parse_step_range("100-200") == parse_step_range(" 100 - 200\n") == range(100, 200)
    for text in "", "100", "5-5", "9-3", "-1-4", "1-2-3", "1:4", "1.5-4", "a-b", None:
        with pytest.raises(MoeExtError, match="start-stop"):
            parse_step_range(text)


def test_format_version_1_stays_readable():
    found = read_statistics(DATA / "statistics_v1")
    assert (found.steps, found.layers) == ((5, 9, 7), (1, 3))
    assert (found.num_model_layers, found.ep_size) == (4, 2)
    assert found.counts[2].tolist() == [[24, 30, 36, 42], [48, 54, 60, 66]]
    assert read_statistics(DATA / "statistics_v1", steps=range(6, 9)).steps == (7,)
    with pytest.raises(MoeExtError, match="Give a range"):
        read_statistics(DATA / "statistics_v1", steps=(6, 9))


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "rank1.safetensors").unlink(), "lacks some"),
        (lambda f: (f / "rank0.safetensors").unlink(), "lacks some"),
        (
            lambda f: shutil.copy(f / "rank0.safetensors", f / "rank0 copy.safetensors"),
            "other rank",
        ),
        (lambda f: shutil.copy(DATA / "statistics_v1/rank1.safetensors", f), "another run"),
        (lambda f: os.truncate(f / "rank1.safetensors", 99), "cannot be read as safetensors"),
        (lambda f: (f / "meta_info.json").unlink(), "needs meta_info.json"),
        (lambda f: (f / "steps.txt").write_text("0\n"), "needs 2 step numbers"),
        (lambda f: edit(f / "meta_info.json", b'"version": 1', b'"version": 2'), "version is 2"),
        (lambda f: edit(f / "meta_info.json", b'experts": 4', b'experts": 8'), "8 integers"),
    ],
)
def test_damaged_folders(tmp_path, damage, message):
    write(tmp_path, [0, 1])
    damage(tmp_path)
    with pytest.raises(MoeExtError, match=message):
        read_statistics(tmp_path)


def test_a_folder_that_trtllm_wrote(tmp_path):
    (tmp_path / "meta_info.json").write_text('{"num_experts": 2, "num_experts_per_token": 1}')
    for rank in range(2):
        rows = {f"{step}_1": np.array([step, rank]) for step in (9, 10)}
        save_file(rows, tmp_path / f"rank{rank}.safetensors")
    found = read_statistics(tmp_path)
    assert (found.steps, found.counts.tolist()) == ((9, 10), [[[18, 1]], [[20, 1]]])
    with pytest.raises(MoeExtError, match="num_model_layers"):
        found.save_logical_count(tmp_path / "c.json")
    read_statistics(tmp_path, num_model_layers=3).save_logical_count(tmp_path / "c.pt")
    exported = torch.load(tmp_path / "c.pt", weights_only=True)["logical_count"]
    assert exported.tolist() == [[0, 0], [38, 2], [0, 0]]
    (tmp_path / "rank0.safetensors").unlink()
    with pytest.raises(MoeExtError, match="lacks some"):
        read_statistics(tmp_path)


def test_sglang_buffers_lose_unused_steps_and_dense_rows(tmp_path):
    buffer = torch.zeros(4, 3, 2, dtype=torch.int32)
    buffer[::2, 1:] = 2**31 - 1
    torch.save({"rank": 0, "logical_count": buffer}, tmp_path / "recording.pt")
    found = read_statistics(tmp_path / "recording.pt")
    assert (found.steps, found.layers, found.num_model_layers) == ((0, 2), (1, 2), 3)
    assert found.counts.sum(0).tolist() == [[2**32 - 2] * 2] * 2
