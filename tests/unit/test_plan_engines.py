"""What an engine needs to start from a plan: rows for its MTP layers, and its flags."""

import shlex

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.placement.placement import Placement
from tests.unit.test_cli_stats_plan import recording, result_of, run

# A dense layer 0, the MoE layers 1 to 3, and the MTP layer 4.
LOAD = [[0] * 4, [90, 1, 1, 9], [1, 80, 7, 1], [5, 5, 70, 1]]
ROW, MTP = [0, 1, 2, 3, 0, 1], [3, 2, 1, 0, 2, 3]
PLAN = "plan", "load.json", "--ranks", 2, "--slots", 6
TRTLLM, ASCEND = ("--format", "trtllm", "-o", "p.yaml"), ("--format", "ascend", "-o", "p.json")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recording(tmp_path / "load.json", LOAD)
    save_trtllm(tmp_path / "old.yaml", {1: ROW, 2: ROW, 3: ROW, 4: MTP})


def save_trtllm(path, rows):
    path.write_text(yaml.safe_dump({"num_slots": 6, "initial_global_assignments": rows}))


def trtllm_rows(name="p.yaml"):
    with open(name) as file:
        return yaml.safe_load(file)["initial_global_assignments"]


def ascend_rows():
    return Placement.load("p.json").slot_to_expert.tolist()


@pytest.mark.parametrize("last_rows", [[], [[0] * 4]], ids=["past the model", "without load"])
def test_a_warm_plan_keeps_the_layers_that_the_load_lacks(tmp_path, last_rows):
    recording(tmp_path / "load.json", LOAD + last_rows)
    assert result_of(*PLAN, "--previous", "old.yaml", *TRTLLM)["slots_moved"] > 0
    rows = trtllm_rows()
    assert (list(rows), rows[4]) == ([1, 2, 3, 4], MTP)


def test_mtp_rows_are_kept_with_statistics_that_lack_the_layer_count(tmp_path):
    (tmp_path / "meta_info.json").write_text('{"num_experts": 4, "num_experts_per_token": 1}')
    save_file({f"0_{n}": np.array(LOAD[n]) for n in (1, 2, 3)}, tmp_path / "rank0.safetensors")
    plan = "plan", ".", *PLAN[2:], *TRTLLM
    result_of(*plan, "--previous", "old.yaml")
    assert trtllm_rows()[4] == MTP
    assert "--model-layers" in run(*plan, "--mtp-layers", 1).stderr
    result_of(*plan, "--mtp-layers", 1, "--model-layers", 5)
    assert list(trtllm_rows()) == [1, 2, 3, 5]


def test_mtp_rows_are_added_after_those_that_are_kept():
    assert result_of(*PLAN, "--mtp-layers", 1, *TRTLLM)["num_mtp_layers"] == 1
    added = trtllm_rows()[4]
    assert set(added) == {0, 1, 2, 3} and len(set(added[:3])) == len(set(added[3:])) == 3
    printed = run(*PLAN, "--mtp-layers", 2, "--previous", "old.yaml", *TRTLLM).stdout
    assert "MTP layers: 1 kept as they were, 1 added" in printed
    assert list(trtllm_rows().items())[3:] == [(4, MTP), (5, added)]


def test_ascend_has_mtp_rows_last_and_they_are_never_guessed():
    result_of(*PLAN, "--previous", "old.yaml", *ASCEND)
    assert ascend_rows()[3:] == [MTP]
    warm = *PLAN, "--previous", "p.json", *ASCEND
    assert "--mtp-layers" in run(*warm).stderr
    result_of(*warm, "--mtp-layers", 1)
    assert ascend_rows()[3:] == [MTP]
    result_of(*warm, "--mtp-layers", 2)
    assert (len(ascend_rows()), ascend_rows()[3]) == (5, MTP)
    placement = Placement.load("p.json", layers=[1, 2, 3], num_mtp_layers=2)
    assert placement.expert_map(0).shape == placement.log2phy(0).shape == (3, 4)


@pytest.mark.parametrize("format", ["sglang", "fastdeploy"])
def test_formats_without_mtp_rows_say_so(format):
    result = run(*PLAN, "--previous", "old.yaml", "--format", format, "-o", "p.json")
    assert "p.json leaves the MTP layers out" in result.stderr
    assert Placement.load("p.json", num_ranks=2).num_model_layers == 4


def test_a_manager_adds_mtp_rows_and_keeps_adopted_ones():
    model = {"layers": [1, 2, 3], "num_model_layers": 4, "num_experts": 4, "num_ranks": 2}
    manager = PlacementManager(
        **model, num_slots=6, num_mtp_layers=1, path="p.yaml", format="trtllm"
    )
    manager.update(LOAD[1:])
    assert list(trtllm_rows()) == [1, 2, 3, 4]
    manager.adopt(Placement.load("old.yaml", **model))
    manager.update(LOAD[1:])
    assert trtllm_rows()[4] == MTP
    with pytest.warns(MoeExtWarning, match="give num_model_layers to keep them"):
        Placement.load("old.yaml", num_ranks=2, layers=[1, 2, 3])


@pytest.mark.parametrize(
    ("rows", "message"), [({5: MTP}, "without a gap"), ({4: [0] * 6}, "MTP layer 0 lacks expert 1")]
)
def test_bad_mtp_rows(tmp_path, rows, message):
    save_trtllm(tmp_path / "old.yaml", {3: ROW, **rows})
    with pytest.raises(MoeExtError, match=f"old.yaml: .*{message}"):
        Placement.load("old.yaml", num_ranks=2, num_model_layers=4)


FLAGS = {
    "sglang": """--ep-size 32 --ep-num-redundant-experts 32 --init-expert-location 'PATH'
        --ep-dispatch-algorithm dynamic --moe-a2a-backend deepep""",
    "trtllm": "--ep_size 32",
    "ascend": """--enable-expert-parallel
        --additional-config '{"eplb_config": {"expert_map_path": "PATH"}}'""",
    "fastdeploy": """--enable-expert-parallel --enable-eplb
        --eplb-config '{"redundant_experts_num": 32}'""",
}


@pytest.mark.parametrize("format", FLAGS)
def test_the_command_prints_the_engines_flags(tmp_path, format):
    recording(tmp_path / "load.json", [list(range(256))])
    name = "my plan: 1." + ("yaml" if format == "trtllm" else "json")
    plan = "plan", "load.json", "--ranks", 32, "--slots", 288, "--format", format
    expected = shlex.split(FLAGS[format].replace("PATH", str(tmp_path / name)))
    flags, note = run(*plan, "-o", name).stdout.split("Start the engine with:\n")[1].split("\n", 1)
    assert shlex.split(flags) == expected == result_of(*plan, "-o", name)["engine_flags"]
    assert "32" in note
    if format == "trtllm":
        options = yaml.safe_load(note.split("\n", 1)[1])
        assert options["moe_config"] == {"load_balancer": str(tmp_path / name)}
    assert result_of(*plan)["engine_flags"] is None
