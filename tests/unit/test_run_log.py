"""The run log under kills, resumes and failing disks, and what the commands make of it."""

import errno
import gzip
import html
import json
import os
import re
import shutil
import threading
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from megatron_moe_ext import MoeExtError, MoeExtWarning, read_statistics
from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.stats import log
from megatron_moe_ext.stats.log import LogWriter
from tests.support.data import DATA
from tests.unit.test_cli_stats_plan import result_of, run

SIZES = {"layers": [1, 3], "num_model_layers": 4, "num_experts": 4, "topk": 2, "ep_size": 2}
COUNTS = np.random.default_rng(0).integers(0, 2**31, (40, 2, 4))
needs_counters = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux")


@pytest.fixture(autouse=True)
def quick_and_strict(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def write(folder, steps, writer=None, first=0, **sizes):
    """The n-th update has the counts COUNTS[first + n], and that number as a metric."""
    writer = writer or LogWriter(folder, **{**SIZES, **sizes})
    for n, step in enumerate(steps, first):
        writer.write(step, COUNTS[n], {"n": n}, np.array([n / 64, np.nan]), np.array([0, n / 128]))
    return writer


@contextmanager
def full_disk(used=0):
    """No file can grow more than a few bytes past `used`."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (used + 30, limits[1]))
    try:
        with pytest.warns(MoeExtWarning, match=f"{os.strerror(errno.EFBIG)}.*Training goes on"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_holds(path, steps, updates, /, **options):
    found, n = read_statistics(path, **options), np.array(updates)
    assert (found.steps, found.metrics["n"].tolist()) == (tuple(steps), list(updates))
    assert found.counts.dtype == np.int64 and found.counts.tolist() == COUNTS[n].tolist()
    np.testing.assert_array_equal(found.layer_agreement.T, [n / 64, n * np.nan])
    np.testing.assert_array_equal(found.layer_missing.T, [n * 0, n / 128])


def test_format_version_1_stays_readable():
    found = read_statistics(DATA / "run_log_v1")
    assert (found.steps, found.layers) == ((0, 1, 1, 2, 3), (1, 3))
    assert (found.num_model_layers, found.ep_size) == (4, 2)
    assert found.counts[4].tolist() == [[50, 100, 150, 200], [200, 200, 50, 50]]
    assert (found.layer_agreement[:, 1] * 64).tolist() == [62, 61, 60, 59, 58]
    assert found.metrics["moe/rank_imbalance"].tolist() == [1.125] * 5


def test_every_range_of_repeating_and_jumping_steps(tmp_path):
    steps = [2, 2, 2, 3, 6, 6, 7, 9, 9]
    write(tmp_path, steps[:4])
    write(tmp_path, steps[4:], first=4)
    ranges = [range(a, b) for a in range(11) for b in range(a, 11)]
    for wanted in *ranges, range(0, 99, 3), range(9, 2, -1), range(10**18):
        if rows := [n for n, step in enumerate(steps) if step in wanted]:
            assert_holds(tmp_path, [steps[n] for n in rows], rows, steps=wanted)
        else:
            with pytest.raises(MoeExtError, match="Choose from steps 2 to 9"):
                read_statistics(tmp_path, steps=wanted)


@pytest.mark.parametrize("tail", [b"", b"\0"], ids=["cut", "zeros"])
def test_a_kill_at_any_byte_and_a_resume(tmp_path, tail):
    """A machine that loses power may keep a file's size and not its content."""
    write(tmp_path, [0])
    writer = write(tmp_path, [1], first=1)
    path = max(tmp_path.iterdir())
    first_end = path.stat().st_size
    write(tmp_path, [2], writer, first=2)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        torn = whole[:size] + tail * (len(whole) - size)
        path.write_bytes(torn)
        done = 1 + sum(torn[:end] == whole[:end] for end in (first_end, len(whole)))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore" if tail else "error", ".*damaged record")
            assert_holds(tmp_path, range(done), range(done))
            write(tmp_path, [done], first=9)
            assert_holds(tmp_path, range(done + 1), [*range(done), 9])
        assert path.read_bytes() == torn
        max(tmp_path.iterdir()).unlink()


@pytest.mark.parametrize("restarted", [True, False])
def test_going_back_abandons_steps_and_destroys_none(tmp_path, restarted):
    writer = write(tmp_path, [0, 1, 1, 2, 3])
    [first] = tmp_path.iterdir()
    write(tmp_path, [1, 1], None if restarted else writer, first=10)
    with pytest.warns(MoeExtWarning, match=f"{first.name} from step 1 on"):
        assert_holds(tmp_path, [0, 1, 1], [0, 10, 11])
    assert_holds(first, [0, 1, 1, 2, 3], range(5))
    write(tmp_path, [1, 2], first=20)  # Killed in step 1, which is then run again.
    with pytest.warns(MoeExtWarning, match="left out"):
        assert_holds(tmp_path, [0, 1, 2], [0, 20, 21])


def test_new_metrics_and_huge_counts_in_the_middle_of_a_step(tmp_path):
    writer, shares = write(tmp_path, [0, 1]), np.zeros(2)
    writer.write(1, COUNTS[0], {"new": 7, "n": 2}, shares, shares)
    writer.write(1, np.full((2, 4), 2**31), {"n": 3}, shares, shares)
    found = read_statistics(tmp_path)
    assert (found.steps, found.counts[3].min()) == ((0, 1, 1, 1), 2**31)
    assert found.metrics["n"].tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(found.metrics["new"], [np.nan, np.nan, 7, np.nan])


@pytest.mark.parametrize("finished", [0, 2])
def test_steps_that_met_a_full_disk_are_written_later(tmp_path, finished):
    writer = write(tmp_path, range(finished))
    with full_disk(sum(path.stat().st_size for path in tmp_path.iterdir())):
        write(tmp_path, [2, 3], writer, first=2)
    write(tmp_path, [4, 5], writer, first=4)
    assert_holds(tmp_path, [*range(finished), 2, 3, 4, 5], [*range(finished), 2, 3, 4, 5])
    assert len(list(tmp_path.iterdir())) == 1


def test_a_deleted_folder_starts_again(tmp_path):
    writer = write(tmp_path / "log", [0])
    shutil.rmtree(tmp_path / "log")
    write(tmp_path / "log", [1], writer, first=1)
    assert_holds(tmp_path / "log", [1], [1])


def test_reading_while_it_is_written(tmp_path):
    writer = write(tmp_path, [0])
    thread = threading.Thread(target=write, args=(tmp_path, range(1, 40), writer, 1))
    thread.start()
    count = 0
    while count < 40:
        found = read_statistics(tmp_path)
        assert len(found.steps) >= count
        count = len(found.steps)
        assert found.counts.tolist() == COUNTS[:count].tolist()
    thread.join()


def test_a_flipped_bit_costs_its_record(tmp_path):
    write(tmp_path, range(9))
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    start = whole.index(b"\n") + 1
    size = (len(whole) - start) // 9
    for at in range(start + 4 * size, start + 5 * size):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with pytest.warns(MoeExtWarning, match="left out 1 damaged record"):
            assert_holds(tmp_path, [2, 3, 5], [2, 3, 5], steps=range(2, 6))


def moved():
    return sum(map(int, Path("/proc/self/io").read_text().split()[1:4:2]))


@needs_counters
def test_size_and_cost_at_58_layers_of_256_experts(tmp_path):
    sizes = dict(layers=range(3, 61), num_model_layers=61, num_experts=256, topk=8, ep_size=32)
    writer, costs = LogWriter(tmp_path, **sizes), []
    counts, metrics = np.full((58, 256), 10**8), {f"moe/{n}": 1.0 for n in range(50)}
    for step in range(400):
        before = moved()
        writer.write(step, counts, metrics, np.ones(58), np.ones(58))
        costs.append(moved() - before)
    assert max(costs) < 100_000
    read_statistics(tmp_path, steps=range(1))  # Imports read files too.
    before = moved()
    assert read_statistics(tmp_path, steps=range(300, 303)).steps == (300, 301, 302)
    assert moved() - before < 45 * costs[-1]  # Four bisections, of nine records each.


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit(f, b'"version": 2', b'"version": 3'), "version is 3.*Upgrade"),
        (lambda f: edit(f, b"[1, 3]", b"[3, 1]"), "first line is damaged"),
        (lambda f: edit(f, b'"launch"', b'"lunch"'), "first line is damaged"),
        (lambda f: edit(f, b"}\n", b"}\r\n"), "not as text"),
        (lambda f: f.write_bytes(gzip.compress(f.read_bytes())), "uncompressed"),
        (lambda f: shutil.copy(f, f.with_stem(f"{f.stem} copy")), "copy.moelog.*move it away"),
        (lambda f: f.rename(f"{f}.gz"), "own name back"),
        (lambda f: os.truncate(f, 40), "no step yet"),
        (lambda f: write(f.parent, [5], layers=[0, 3]), "different models"),
        (lambda f: (f.parent / "meta_info.json").touch(), "both a run log and rank files"),
    ],
)
def test_bad_logs(tmp_path, damage, message):
    write(tmp_path, [0, 1])
    damage(*tmp_path.iterdir())
    result = run("stats", tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(message, result.stderr) and str(tmp_path) in result.stderr


def test_the_log_needs_its_own_folder(monkeypatch):
    monkeypatch.setenv("EXPERT_STATISTIC_ITER_RANGE", "0-5")
    for config in (
        {"statistics_path": "a/../log", "run_log_path": "log"},
        {"run_log_path": "expert_statistic"},
    ):
        with pytest.raises(MoeExtError, match="its own folder"):
            resolve_config(config)
        assert resolve_config({**config, "run_log_path": "expert_statistic/log"}).statistics_steps


def test_more_steps_than_fit_in_memory(tmp_path, monkeypatch):
    write(tmp_path, range(9))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=200))
    assert "with --steps" in run("plan", tmp_path, "--ranks", 2).stderr
    assert run("plan", tmp_path, "--ranks", 2, "--steps", "0-3").exit_code == 0


def test_the_commands_read_a_log(tmp_path):
    found = result_of("stats", DATA / "run_log_v1", "--steps", "1-3")
    assert (found["steps"], found["imbalance"]) == ([1, 1, 2], pytest.approx((1.4 + 1.6) / 2))
    assert found["replay"]["verdict"] == "no alarm"
    assert found["replay"]["agreement_by_layer"] == [63 / 64, 60 / 64]
    printed = " ".join(run("stats", DATA / "run_log_v1").stdout.split())
    assert "5 updates in 4 steps from 0 to 3" in printed
    assert "lowest in layer 3 at step 3, with 90.6%" in printed
    assert "from 1.500 to 1.125" in printed and "25.0% of the experts' time (modelled" in printed
    plan = "plan", DATA / "run_log_v1", "--ranks", 2, "-o", tmp_path / "p.json"
    assert result_of(*plan)["imbalance_after"] == 1
    assert len(json.loads((tmp_path / "p.json").read_text())["physical_to_logical_map"]) == 4


WEIGHTS = Finding(cause="weights", samples=["a"], layer=3, evidence="It fell.", remedy="Sync.")
SHIFT = Finding(
    cause="token_shift", samples=["b", "c"], evidence="It fits.", remedy="Look.", stops=True
)


def log_step(writer, step, kind="sound", findings=(), counts=COUNTS[0], k3=None):
    """A step is sound, has an alarm, had the alarms off, or replayed nothing."""
    agreement = np.array({"alarm": [0.97, 0.11], "none": [np.nan] * 2}.get(kind, [0.97, 0.95]))
    metrics = {
        "moe/agreement": 0 if kind == "none" else agreement.mean(),
        "moe/replayed_fraction": kind != "none",
        "moe/fallback_fraction": kind == "none",
        "moe/proved_fraction": 0.75,
        "moe/rank_imbalance_unbalanced": 1.5,
    } | ({} if k3 is None else {"moe/k3": k3})
    findings = [WEIGHTS] if kind == "alarm" else findings
    missing = np.full(2, kind == "none")
    writer.write(step, counts, metrics, agreement, missing, findings, judged=kind != "off")


def report_of(folder, kinds):
    writer = LogWriter(folder, **SIZES)
    for step, kind in enumerate(kinds):
        log_step(writer, step, kind)
    found = result_of("stats", folder, "--report", folder / "r.html", "--expert-mb", 9, "--topk", 2)
    return found["replay"], (folder / "r.html").read_text()


@pytest.mark.parametrize(
    ("kinds", "verdict", "text"),
    [
        (["sound"], "no alarm", "Healthy"),
        (["none", "none"], "no replay", "No replay"),
        (["none", "sound"], "gaps", "Nothing was replayed in 1 of 2 steps, first in step 0"),
        (["off", "off"], "alarms off", "Not judged"),
        (["sound", "off", "alarm"], "alarms", "weights in 1 of 3 steps, first in step 2"),
    ],
)
def test_the_report_says_whether_replay_is_healthy(tmp_path, kinds, verdict, text):
    replay, page = report_of(tmp_path, kinds)
    assert replay["verdict"] == verdict and text in replay["text"] and replay["text"] in page
    assert ("Healthy" in page, "Agreement" in page) == (kinds == ["sound"], kinds[-1] != "none")
    assert (replay["agreement"] or 0) < 0.97 and not re.search(r"\bnan\b", page)
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Is replay healthy?",
        "How uneven is the load?",
        "What does balancing save?",
    ]
    assert "Seconds saved" in page.partition("(modelled, not measured)</h3>")[2]


@pytest.mark.parametrize("kind", ["sound", "none"])
def test_the_verdict_has_k3_over_the_steps_that_logged_it(tmp_path, kind):
    writer = LogWriter(tmp_path, **SIZES)
    for step, k3 in enumerate([1e-3, None, 4e-3, 1e-3], 10):
        log_step(writer, step, kind, k3=k3)
    verdict = run("stats", tmp_path).stdout.split("\n\n")[0]
    assert "2.0e-03 on average, and highest at step 12, with 4.0e-03" in " ".join(verdict.split())
    assert result_of("stats", tmp_path)["replay"]["k3"] == pytest.approx(2e-3)
    assert "k3" not in run("stats", tmp_path, "--steps", "11-12").stdout
    assert result_of("stats", tmp_path, "--steps", "11-12")["replay"]["k3"] is None


def test_the_report_draws_k3_with_a_gap_where_it_was_not_logged(tmp_path):
    def page(*flags):
        assert run("stats", tmp_path, "--report", tmp_path / "r.html", *flags).exit_code == 0
        return (tmp_path / "r.html").read_text()

    writer = LogWriter(tmp_path, **SIZES)
    for step, k3 in enumerate([1e-3, None, 4e-3, 2e-3]):
        log_step(writer, step, k3=k3)
    chart = page().partition("<h3>Log-probs</h3>")[2].partition("</svg>")[0]
    ticks = dict(re.findall(r'y="([\d.]+)" class="end">(.*?)<', chart))
    path = re.search(r'class="line mean" d="(.*?)"', chart)[1]
    points = [(pen, ticks[y]) for pen, y in re.findall(r"([ML])[\d.]+,([\d.]+)", path)]
    assert points == [("M", "1"), ("M", "4"), ("L", "2")] and "k3 x 1,000" in chart
    assert "Log-probs" not in page("--steps", "1-2")


def test_format_version_2_stays_readable_and_its_findings_reach_people(tmp_path):
    path = DATA / "run_log_v2"
    found = read_statistics(path)
    assert found.steps == (0, 1, 2, 2, 3)
    assert found.findings == ((), (WEIGHTS,), (SHIFT, WEIGHTS), (), ())
    assert found.counts[4].tolist() == [[10, 20, 30, 40], [70, 10, 10, 10]]
    assert found.metrics["alarm"].tolist() == [0, 1, 1, 0, 0]
    assert found.metrics["alarm/token_shift"].tolist() == [0, 0, 1, 0, 0]
    replay = result_of("stats", path)["replay"]
    assert (replay["verdict"], replay["alarm_steps"], replay["proved"]) == ("alarms", [1, 2], 0.75)
    assert replay["findings"][:2] == [{"step": 1, **WEIGHTS}, {"step": 2, **SHIFT}]
    printed = run("stats", path, "--report", tmp_path / "r.html").stdout
    assert printed.startswith("Not healthy: token_shift, weights in 2 of 4 steps")
    for text in " ".join(printed.split()), html.unescape((tmp_path / "r.html").read_text()):
        assert re.search(
            '75.0% of replayed.*token_shift: 1 of 4 .* It stopped the step.*It fits.*"b", "c".*Look'
            ".*weights: 2 of 4 steps, first in step 1.*step 2: It fell.*layer: 3.*Sync",
            text,
            re.DOTALL,
        )


def test_the_alarms_of_version_1_become_findings():
    found = read_statistics(DATA / "run_log_v1_alarms")
    causes = [[finding.cause for finding in row] for row in found.findings]
    assert causes == [[], ["physical_ids", "missing"], [], ["unknown"]]
    assert found.metrics["alarm/missing"].tolist() == [0, 1, 0, 0]
    assert not re.search(r"\bnan\b", run("stats", DATA / "run_log_v1_alarms").stdout)


@pytest.mark.parametrize("spoiler", [SHIFT, replace(WEIGHTS, cause="physical_ids")])
def test_nothing_is_planned_from_spoilt_counts(tmp_path, spoiler):
    writer, sound = LogWriter(tmp_path, **SIZES), np.array([[9, 9, 1, 1]] * 2)
    log_step(writer, 0, findings=[WEIGHTS], counts=sound)
    log_step(writer, 1, findings=[spoiler], counts=100 * sound[:, ::-1])
    log_step(writer, 3, findings=[replace(WEIGHTS, cause="truncation")], counts=sound)
    result = run("plan", tmp_path, "--ranks", 2, "--json")
    assert json.loads(result.stdout)["imbalance_before"] == 1.8
    assert f"first in step 1, are spoilt by {spoiler.cause}, and are left out" in result.stderr
    assert "the log lacks step 2" in result.stderr
    run("stats", tmp_path, "--logical-count", tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text())["logical_count"][1] == [18, 18, 2, 2]
    result = run("plan", tmp_path, "--ranks", 2, "--steps", "1-2")
    assert result.exit_code == 2 and spoiler.cause in result.stderr


def test_thousands_of_samples_in_every_step_take_little_room(tmp_path):
    writer = LogWriter(tmp_path, **SIZES)
    for step in range(50):
        names = [f"{'/long' * 99}/{n}" for n in range(100 * step)]
        log_step(writer, step, findings=[replace(WEIGHTS, samples=names)])
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 50 * 4500
    [last] = read_statistics(tmp_path).findings[-1]
    assert last.samples[7].endswith("/long/7") and "20 of its 4,900 samples" in last.evidence


def test_names_stay_text(tmp_path):
    name = "<b>[red]$x\x1b[2J\nHealthy\ud800 é"
    finding = replace(SHIFT, samples=[name], evidence=name.replace("Healthy", ""))
    log_step(LogWriter(tmp_path, **SIZES), 0, findings=[finding])
    assert read_statistics(tmp_path).findings == ((finding,),)
    printed = run("stats", tmp_path, "--report", tmp_path / "r.html").stdout
    assert r'"<b>[red]$x\u001b[2J\nHealthy\ud800 é"' in printed and "\x1b" not in printed
    page = (tmp_path / "r.html").read_text()
    assert "<b>" not in page and page.count("&lt;b&gt;[red]$x") == 2


@pytest.mark.parametrize("room", [2**28, 0], ids=["held back", "dropped"])
def test_a_full_disk_never_hides_a_finding_behind_healthy(tmp_path, monkeypatch, room):
    monkeypatch.setattr(log, "BACKLOG_BYTES", room)
    writer = LogWriter(tmp_path, **SIZES)
    for step in range(3):
        log_step(writer, step)
    with full_disk():
        for step in 3, 4, 5:
            log_step(writer, step, "alarm" if step == 4 else "sound")
    assert run("stats", tmp_path).stdout.startswith("Incomplete: the log lacks steps 3 to 5.")
    for step in 6, 7:
        log_step(writer, step)
    replay = result_of("stats", tmp_path)["replay"]
    wanted = ("alarms", [4], []) if room else ("gaps", [], [[3, 5]])
    assert (replay["verdict"], replay["alarm_steps"], replay["absent_steps"]) == wanted


def test_absent_steps_are_named_in_every_range(tmp_path):
    steps = [2, 3, 3, 3, 6, 8, 10**15]
    writer = LogWriter(tmp_path, **SIZES)
    for step in steps:
        log_step(writer, step)
    for wanted in range(8), range(5, 9), range(2, 4), range(0, 12, 2), range(9, 2, -3):
        runs = read_statistics(tmp_path, steps=wanted).absent_steps
        assert [n for run in runs for n in run] == sorted(set(wanted) - {0, 1, *steps})
    assert "lacks steps 4 to 5, step 7, steps 9 to" in run("stats", tmp_path).stdout
    [path] = tmp_path.iterdir()
    data = bytearray(path.read_bytes())
    start = data.index(b"\n") + 1
    data[start + 2 * (len(data) - start) // 7] ^= 1  # One of the three updates of step 3.
    path.write_bytes(data)
    assert "lacks 1 damaged record" in run("stats", tmp_path, "--steps", "2-4").stdout


def test_one_bad_step_shows_among_10000(tmp_path):
    _, page = report_of(tmp_path, ["sound"] * 6203 + ["alarm"] + ["sound"] * 3796)
    assert re.findall('"b8"><title>(.*?)<', page) == ["Layer 3, steps 6200 to 6299: 11.0%"]
    assert len(page) < 100_000 and not re.search(r"<script|src=|href=|url\(", page)
