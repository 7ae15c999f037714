"""Placement and its files, against literal contents.

scripts/check_exports.py runs the engines' own loaders, which these tests do not.
"""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
import yaml

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import read_yaml
from megatron_moe_ext.placement.placement import Placement
from tests.support.data import public_file

ROWS = [[2, 0, 1, 2], [1, 2, 0, 1]]
DENSE = [0, 1, 2, 0]
PLACEMENT = Placement(ROWS, num_ranks=2, layers=[1, 3], num_model_layers=4)
FILES = [
    ("trtllm", "p.yaml"),
    ("sglang", "p.json"),
    ("sglang", "p.pt"),
    ("ascend", "p.json"),
    ("fastdeploy", "p.json"),
]


def ascend_map(*layers):
    return {
        "moe_layer_count": len(layers),
        "layer_list": [
            {
                "layer_id": number,
                "device_count": len(layer),
                "device_list": [{"device_id": n, "device_expert": d} for n, d in enumerate(layer)],
            }
            for number, layer in enumerate(layers)
        ],
    }


def saved(tmp_path, format, name=None):
    name = name or ("p.yaml" if format == "trtllm" else "p.json")
    PLACEMENT.save(tmp_path / name, format)
    return tmp_path / name


def load(tmp_path, document, **options):
    (tmp_path / "in").write_text(document if isinstance(document, str) else json.dumps(document))
    return Placement.load(tmp_path / "in", **options)


def test_trtllm_keys_are_model_layers(tmp_path):
    assert yaml.safe_load(saved(tmp_path, "trtllm").read_text()) == {
        "num_slots": 4,
        "layer_updates_per_iter": 0,
        "initial_global_assignments": {1: ROWS[0], 3: ROWS[1]},
    }


def test_sglang_has_valid_dense_rows_and_one_key(tmp_path):
    expected = {"physical_to_logical_map": [DENSE, ROWS[0], DENSE, ROWS[1]]}
    assert json.loads(saved(tmp_path, "sglang").read_text()) == expected
    tensors = torch.load(saved(tmp_path, "sglang", "p.pt"), weights_only=True)
    assert {key: value.tolist() for key, value in tensors.items()} == expected


def test_ascend_counts_moe_layers(tmp_path):
    expected = ascend_map([[2, 0], [1, 2]], [[1, 2], [0, 1]])
    assert json.loads(saved(tmp_path, "ascend").read_text()) == expected


def test_fastdeploy_tables(tmp_path):
    found = json.loads(saved(tmp_path, "fastdeploy").read_text())
    assert found["ep_rank_to_expert_id_list"] == [DENSE, ROWS[0], DENSE, ROWS[1]]
    assert found["expert_id_to_ep_rank_array"][1] == [[1, -1], [2, -1], [0, 3]]
    assert found["expert_in_rank_num_list"] == [[2, 1, 1], [1, 1, 2], [2, 1, 1], [1, 2, 1]]
    found["expert_id_to_ep_rank_array"][1][2] = [3, 0]
    assert load(tmp_path, found, num_ranks=2, layers=[1, 3]) == PLACEMENT
    found["expert_id_to_ep_rank_array"][1][2] = [3, 1]
    with pytest.raises(MoeExtError, match="expert_id_to_ep_rank_array does not agree"):
        load(tmp_path, found, num_ranks=2)


@pytest.mark.parametrize(("format", "name"), FILES)
def test_round_trip(tmp_path, format, name):
    path = saved(tmp_path, format, name)
    assert Placement.load(path, num_ranks=2, layers=[1, 3], num_model_layers=4) == PLACEMENT
    assert [file.name for file in tmp_path.iterdir()] == [name]
    with pytest.raises(MoeExtError, match=r"lacks expert 3|num_experts=3"):
        Placement.load(path, num_ranks=2, num_experts=4)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("ascend", "trtllm", "with_layers"),
        ("ascend", "sglang", "with_layers"),
        ("ascend", "fastdeploy", "with_layers"),
        ("trtllm", "sglang", "num_model_layers"),
        ("sglang", "ascend", "which of these rows are dense"),
        ("fastdeploy", "ascend", "which of these rows are dense"),
    ],
)
def test_layer_numbers_are_never_guessed(tmp_path, source, target, message):
    placement = Placement.load(saved(tmp_path, source), num_ranks=2)
    with pytest.raises(MoeExtError, match=message):
        placement.save(tmp_path / ("out.yaml" if target == "trtllm" else "out.json"), target)


def test_trtllm_layers_are_sorted_as_numbers(tmp_path):
    text = "num_slots: 2\ninitial_global_assignments: {10: [0, 1], '9': [1, 0]}"
    placement = load(tmp_path, text, num_ranks=1)
    assert (placement.layers, placement.slot_to_expert.tolist()) == ((9, 10), [[1, 0], [0, 1]])


def test_other_planners_repeats_load_but_never_reach_ascend(tmp_path):
    document = {"physical_to_logical_map": [[0, 0, 1, 2, 3, 1]]}
    placement = load(tmp_path, document, num_ranks=2, layers=[0])
    for use in (
        lambda: placement.save(tmp_path / "a.json", "ascend"),
        lambda: placement.expert_map(1),
        lambda: placement.log2phy(1),
    ):
        with pytest.raises(MoeExtError, match="expert 0 twice on rank 0"):
            use()


def test_ascend_layers_go_by_position_as_in_the_engine(tmp_path):
    document = ascend_map([[0], [1]], [[1], [0]])
    document["layer_list"].reverse()
    assert load(tmp_path, document).slot_to_expert.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("document", "options", "message"),
    [
        (ascend_map([[0, 0, 1], [2, 3, 1]]), {}, "expert 0 twice on rank 0"),
        (ascend_map([[0, 1], [3, 0]]), {}, "lacks expert 2"),
        (ascend_map([[0, 1], [2, -1]]), {}, "expert -1 in slot 3"),
        (ascend_map([[0, 1], [2, 3]]), {"num_experts": 3}, "expert 3 in slot 3"),
        (ascend_map([[0, 1], [2, 10**15]]), {}, "cannot hold"),
        (ascend_map([[0, 1], [2, 0.5]]), {}, "integers only"),
        (ascend_map([[0, 1], [2]]), {}, "equally long"),
        (ascend_map([[0], [1], [2]]), {"num_ranks": 2}, "num_ranks=3, not 2"),
        (ascend_map([[0], [1]]), {"layers": [1, 2]}, "1 rows for 2 layers"),
        ({**ascend_map([[0], [1]]), "moe_layer_count": 2}, {}, "moe_layer_count is 2"),
        ({"layer_list": [3]}, {}, "needs a device_list"),
        ({"physical_to_logical_map": ROWS}, {}, "Pass num_ranks"),
        ({"physical_to_logical_map": ROWS}, {"num_ranks": 3}, "do not divide"),
        ({"physical_to_logical_map": ROWS}, {"num_ranks": 2, "layers": [2]}, "no row for layer 2"),
        ({"physical_to_logical_map": ROWS}, {"num_ranks": 2, "num_model_layers": 3}, "=2, not 3"),
        ({"logical_count": ROWS}, {}, "not a placement"),
        ("num_slots: 3\ninitial_global_assignments: {0: [0, 1]}", {}, "num_slots is 3"),
        ("num_slots: 2\ninitial_global_assignments: {a: [0, 1]}", {}, "layer number is 'a'"),
        ("layer_list: !!python/name:os.getcwd", {}, "not valid YAML"),
        ('{"layer_list": [', {}, "not valid YAML"),
        ("", {}, "holds nothing"),
    ],
)
def test_bad_files(tmp_path, document, options, message):
    with pytest.raises(MoeExtError, match=message) as caught:
        load(tmp_path, document, **options)
    assert str(caught.value).startswith(str(tmp_path / "in"))


def test_pickled_objects_are_refused(tmp_path):
    torch.save({"physical_to_logical_map": ROWS, "note": Fraction(1, 2)}, tmp_path / "p.pt")
    with pytest.raises(MoeExtError, match="more than tensors"):
        Placement.load(tmp_path / "p.pt", num_ranks=2)


@pytest.mark.parametrize(
    ("format", "name", "message"),
    [
        ("vllm", "p.json", "no format 'vllm'"),
        ("sglang", "p.yaml", r"\.json or \.pt"),
        ("ascend", "p.pt", r"end in \.json"),
        ("trtllm", "p.json", r"\.yaml or \.yml"),
        ("trtllm", ".", "is a folder"),
        ("trtllm", "file/p.yaml", "Cannot write"),
    ],
)
def test_bad_targets(tmp_path, format, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(MoeExtError, match=message):
        saved(tmp_path, format, name)


@pytest.mark.slow
def test_real_files(tmp_path):
    path = public_file("placements/trtllm_ep8.yaml")
    Placement.load(path, num_ranks=8, num_experts=384).save(tmp_path / "p.yaml", "trtllm")
    assert read_yaml(tmp_path / "p.yaml") == read_yaml(path)
    path = public_file("placements/ascend_toy.json")
    Placement.load(path).save(tmp_path / "p.json", "ascend")
    assert json.loads((tmp_path / "p.json").read_text()) == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("experts", "ranks", "redundant", "shared", "expected"),
    [
        (4, 2, 0, 0, [0, 1, 2, 3]),
        (4, 2, 2, 0, [0, 1, 2, 2, 3, 0]),
        (5, 3, 1, 0, [0, 1, 2, 3, 4, 0]),
        (3, 3, 0, 2, [0, 3, 1, 4, 2, 3]),
        (2, 4, 2, 0, [0, 1, 0, 1]),  # vllm-ascend itself names an expert 2 here.
    ],
)
def test_default_placement(experts, ranks, redundant, shared, expected):
    placement = Placement.default(
        num_layers=2,
        num_experts=experts,
        num_ranks=ranks,
        num_redundant=redundant,
        num_shared_experts=shared,
    )
    assert placement.slot_to_expert.tolist() == [expected] * 2


def test_weights_reach_their_slots_and_come_back_in_order():
    placement, weights = Placement([[2, 0, 1]], num_ranks=1), np.array([1, 2, 3])
    in_slots = weights[placement.slot_to_expert[0]]
    assert in_slots.tolist() == [3, 1, 2]
    assert in_slots[placement.log2phy(0)[0]].tolist() == [1, 2, 3]


def test_expert_map_and_log2phy():
    placement = Placement([[0, 1, 2, 0, 1, 3, 3, 0]], num_ranks=4)
    assert placement.expert_map(1).tolist() == [[1, -1, 0, -1]]
    plain = [placement.log2phy(rank)[0].tolist() for rank in range(4)]
    assert plain == [[0, 1, 2, 5], [3, 4, 2, 6], [7, 1, 2, 5], [0, 4, 2, 6]]
    with_tp = [placement.log2phy(rank, tp_size=2)[0].tolist() for rank in range(4)]
    assert with_tp == [[0, 4, 2, 6], [3, 1, 2, 5], [3, 1, 2, 5], [7, 4, 2, 6]]
    with pytest.raises(MoeExtError, match="rank is 4"):
        placement.log2phy(4)
