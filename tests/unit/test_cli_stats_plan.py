import json
import re

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import megatron_moe_ext as ext
from megatron_moe_ext.cli import main
from tests.support.data import DATA, public_file

# Over all steps, layer 1 is 48 60 72 84 and layer 3 is 96 108 120 132.
SAMPLE = DATA / "statistics_v1"


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


def result_of(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def recording(path, counts):
    path.write_text(json.dumps({"logical_count": counts}))
    return path


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_stats(tmp_path):
    found = result_of("stats", SAMPLE, "--logical-count", "c.json")
    assert (found["steps"], found["num_ranks"]) == ([5, 9, 7], 2)
    assert found["imbalance"] == pytest.approx((156 / 132 + 252 / 228) / 2)
    printed = run("stats", SAMPLE).stdout
    assert re.search(r"\n1 +264 +1.182 +1.182 +3 +1.27 +0\n", printed)
    assert "3 steps from 5 to 9" in printed
    exported = json.loads((tmp_path / "c.json").read_text())["logical_count"]
    assert exported == [[0] * 4, [48, 60, 72, 84], [0] * 4, [96, 108, 120, 132]]
    assert result_of("stats", "c.json", "--ranks", 2)["imbalance"] == found["imbalance"]
    assert result_of("stats", "c.json")["imbalance"] == pytest.approx((84 / 66 + 132 / 114) / 2)


def test_stats_and_plan_lead_with_the_imbalance_and_stats_lists_the_worst_layers(tmp_path):
    source = recording(tmp_path / "load.json", [[100 + n, 100 - n] for n in range(58)])

    def layers(*flags):
        printed = run("stats", source, "--ranks", 2, *flags).stdout
        assert printed.startswith("Imbalance 1.285: busiest rank")
        assert ("--all lists the other 53." in printed) == (not flags)
        return list(map(int, re.findall(r"^(\d+) ", printed, re.MULTILINE)))

    assert layers() == [57, 56, 55, 54, 53] and layers("--all") == list(range(58))[::-1]
    printed = run("plan", source, "--ranks", 2, "--slots", 4).stdout
    assert printed.startswith("The plan takes the imbalance from 1.285 to 1.000, and in the worst")
    assert "from 1.570 to 1.000" in printed and "Nothing was written" in printed


def test_the_report_is_self_contained_and_escapes_names(tmp_path):
    source = recording(tmp_path / "<i>$x.json", [[[0, 0], [9, 1]], [[0, 0], [5, 5]]])
    assert run("stats", source, "--report", "r.html").exit_code == 0
    page = (tmp_path / "r.html").read_text()
    assert "<h1>MoE report: &lt;i&gt;$x.json</h1>" in page
    assert "Layer 1, expert 0: 14 (1.40 of mean)" in page
    assert '<path class="line mean" d="M238.5,0.0h0L715.5,170.0"/>' in page
    assert "highest average, 1.400. The highest single value is 1.800, in layer 1 at step 0" in page
    assert "Not recorded" in page and "Healthy" not in page
    assert not re.search(r"<script|src=|href=|url\(", page)


def test_plan_cold_and_then_warm(tmp_path):
    cold = result_of("plan", SAMPLE, "--ranks", 2, "-o", "p.yaml", "--format", "trtllm")
    assert cold["imbalance_before"] == pytest.approx((156 / 132 + 252 / 228) / 2)
    assert (cold["imbalance_after"], cold["slots_moved"]) == (1, 4)
    rows = yaml.safe_load((tmp_path / "p.yaml").read_text())["initial_global_assignments"]
    assert list(rows) == [1, 3]
    warm = run("plan", SAMPLE, "--ranks", 2, "--previous", "p.yaml", "-o", "p.json")
    assert "Slots moved: 0 of 8" in warm.stdout
    table = json.loads((tmp_path / "p.json").read_text())["physical_to_logical_map"]
    assert table == [[0, 1, 2, 3], rows[1], [0, 1, 2, 3], rows[3]]


def granite_load():
    """`[24 layers, 32 experts]`, of 4,096 real tokens."""
    routes = np.load(DATA / "granite_routes.npz")["routes"]
    return np.array([np.bincount(routes[:, :, n].ravel(), minlength=32) for n in range(24)])


@pytest.mark.parametrize("missing", [slice(2, 32), slice(12, 14), slice(16, 32)])
@pytest.mark.parametrize("in_order", [True, False])
def test_counts_that_lack_ranks_are_refused(tmp_path, missing, in_order):
    load = granite_load() // 8 if in_order else granite_load() * 10  # It takes more to tell.
    random = np.random.default_rng(0)
    for row in load:
        row[(np.arange(32) if in_order else random.permutation(32))[missing]] = 0
    plan = "plan", recording(tmp_path / "load.json", load.tolist()), "--ranks", 4
    for refused in run(*plan), run("stats", "load.json", "--logical-count", "c.json"):
        assert refused.exit_code == 2 and "look partial" in refused.stderr
    assert "look partial" in run("stats", "load.json").stderr
    assert run(*plan, "--allow-partial").exit_code == 0
    with pytest.warns(ext.MoeExtWarning, match="look partial"):
        ext.plan_placement(load, num_ranks=4, num_slots=32)


@pytest.mark.parametrize("tokens", [16, 64, 512])
def test_experts_that_a_short_text_leaves_idle_are_not_taken_for_missing_ranks(tmp_path, tokens):
    for routes in np.load(DATA / "granite_routes.npz")["routes"][:, :tokens]:
        load = [np.bincount(routes[:, n].ravel(), minlength=32).tolist() for n in range(24)]
        assert run("stats", recording(tmp_path / "load.json", load)).stderr == ""


@pytest.mark.parametrize("shared", [1, 2])
def test_shared_experts_stay_in_their_slots(tmp_path, shared):
    load = granite_load()
    sizes = dict(num_layers=24, num_experts=32, num_ranks=4, num_redundant=4)
    old = ext.Placement.default(**sizes, num_shared_experts=shared)
    old.save("old.json", "ascend")
    source = recording(tmp_path / "load.json", load.tolist())
    plan = "plan", source, "--ranks", 4, "--previous", "old.json", "-o", "new.json"
    found = result_of(*plan, "--format", "ascend", "--mtp-layers", 1)
    layers = json.loads((tmp_path / "new.json").read_text())["layer_list"]
    table = np.array([[rank["device_expert"] for rank in row["device_list"]] for row in layers])
    assert table[:, :, -1].tolist() == [[32 + rank % shared for rank in range(4)]] * 25
    routed = ext.plan_placement(
        load, num_ranks=4, num_slots=36, previous=ext.Placement.default(**sizes), dispatch="ascend"
    )
    assert table[:24, :, :-1].reshape(24, 36).tolist() == routed.slot_to_expert.tolist()
    after = routed.imbalance(load, dispatch="ascend").mean()
    assert found["imbalance_after"] == after < found["imbalance_before"]
    assert "--format ascend" in run(*plan).stderr


def test_a_tilde_is_the_home_folder_and_a_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    run("stats", SAMPLE, "--report", "~/r.html", "--logical-count", "~/c.json")
    flags = result_of("plan", "~/c.json", "--ranks", 2, "-o", "~/p.json")["engine_flags"]
    assert str(home / "p.json") in flags
    assert "is the input" in run("plan", home / "c.json", "--ranks", 2, "-o", "~/c.json").stderr
    ext.read_statistics("~/c.json").save_logical_count("~/d.json")
    ext.Placement.load("~/p.json", num_ranks=2).save("~/q.json", "sglang")
    sizes = dict(layers=[0], num_model_layers=1, num_experts=2, num_ranks=1, num_slots=2)
    ext.PlacementManager(**sizes, path="~/m.json").update([[1, 2]])
    assert sorted(path.stem for path in home.iterdir()) == list("cdmpqr")
    assert "no local path" in run("plan", SAMPLE, "--ranks", 2, "-o", "s3://b/p.json").stderr
    assert list(tmp_path.iterdir()) == [home]


def test_an_idle_moe_layer_keeps_its_position_when_named(tmp_path):
    source = recording(tmp_path / "load.json", [[0] * 4, [0] * 4, [9, 9, 1, 1]])
    result = run(
        "plan", source, "--ranks", 2, "--layers", "1-3", "--format", "ascend", "-o", "p.json"
    )
    assert "all zero in rows [0]" in result.stderr
    _, busy = json.loads((tmp_path / "p.json").read_text())["layer_list"]
    assert [sum(e < 2 for e in rank["device_expert"]) for rank in busy["device_list"]] == [1, 1]


def test_real_recordings():
    found = result_of("plan", public_file("loads/r1_1k1k.pt"), "--ranks", 32, "--slots", 288)
    assert found["layers"] == list(range(3, 61))
    assert found["imbalance_before"] == pytest.approx(4.2, abs=0.01)
    assert run("plan", public_file("loads/all_zero.pt"), "--ranks", 32).exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats", "missing"], "cannot be read"),
        (["stats", "."], "needs meta_info.json"),
        (["stats", SAMPLE / "rank0.safetensors"], "Give the folder"),
        (["stats", SAMPLE, "--steps", "5"], "not a range"),
        (["stats", SAMPLE, "--steps", "0-5"], "steps 5 to 9"),
        (["stats", SAMPLE, "--ranks", 3], "do not divide"),
        (["stats", SAMPLE, "--report", "ok.json/r.html"], "Cannot write"),
        (["stats", SAMPLE, "--report", "."], "Cannot write"),
        (["stats", SAMPLE, "--logical-count", "c.csv"], "only .json and .pt"),
        (["stats", SAMPLE, "--model-layers", 5], "has 4 layers"),
        (["stats", "ok.json", "--report", "ok.json"], "is the input"),
        (["plan", "ok.json", "--ranks", 2, "-o", "ok.json"], "is the input"),
        (["stats", "zero.json"], "every count is zero"),
        (["plan", "zero.json", "--ranks", 2], "every count is zero"),
        (["stats", "x" * 300], "cannot be read"),
        (["plan", "negative.json", "--ranks", 2], "not negative"),
        (["plan", "nan.json", "--ranks", 2], "holds nan"),
        (["plan", SAMPLE, "--ranks", 2, "--slots", 5], "do not divide"),
        (["plan", SAMPLE, "--ranks", 2, "--layers", "1-3"], "leaves out layer 3"),
        (["plan", SAMPLE, "--ranks", 2, "--layers", "1-5"], "the model has 4 layers"),
        (["plan", "text.json", "--ranks", 2], "holds text"),
        (["plan", "null.json", "--ranks", 2], "holds a null"),
        (["plan", "comment.json", "--ranks", 2], "not valid JSON"),
        (["plan", SAMPLE, "--ranks", 2, "--previous", "ok.json"], "not a placement"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(tmp_path, arguments, message):
    values = {"ok": 1, "negative": -1, "nan": float("nan"), "text": "n/a", "null": None}
    for name, value in values.items():
        recording(tmp_path / f"{name}.json", [[1, value]])
    recording(tmp_path / "zero.json", [[0, 0]])
    (tmp_path / "comment.json").write_text('// load\n{"logical_count": [[1, 1]]}')
    result = run(*arguments, "--json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
