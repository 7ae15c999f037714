import copy
import pickle

import numpy as np
import pytest
import torch

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import ModelShape, as_shape
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.rollouts.columns import layer_columns
from megatron_moe_ext.rollouts.physical import to_logical
from megatron_moe_ext.rollouts.routes import Routes, has_route
from tests.support.data import MODELS
from tests.support.replies import SHAPE, npy_bytes, random_ids, sglang_payload, vllm_payload

IDS = np.array([[[0, 0], [1, 2]], [[0, 0], [3, 0]]])  # two rows; the first layer is dense
GAP = [[-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    "ids", [IDS.tolist(), IDS.astype(np.uint8), IDS.astype(">u8"), torch.tensor(IDS).short()]
)
def test_takes_t_or_t_minus_one_rows_of_any_integer_type(ids):
    assert Routes(ids).expert_ids.tolist() == IDS.tolist()
    assert Routes(ids, num_tokens=3).expert_ids.tolist() == [*IDS.tolist(), GAP]


@pytest.mark.parametrize("high", [255, 300, 40_000])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_high_ids_survive(high, convert):
    routes = Routes(convert(np.array([[[high, 1]]], np.uint16)), num_tokens=2)
    assert pickle.loads(pickle.dumps(routes)).expert_ids.tolist() == [[[high, 1]], [[-1, -1]]]


def test_routes_own_their_ids():
    ids = IDS.astype(np.int16)
    routes = Routes(ids)
    ids[:] = 9
    assert routes == Routes(IDS) != Routes(ids)
    for kept in (routes, copy.deepcopy(routes)):
        with pytest.raises(ValueError, match="read-only"):
            kept.expert_ids[0] = 1


@pytest.mark.parametrize(
    ("ids", "tokens", "message"),
    [
        (IDS, 4, "2 rows for 4 tokens"),
        (IDS, 1, "call truncate"),
        (IDS, 3.0, "whole number"),
        (IDS[0], None, r"shape \[2, 2\]"),
        (IDS * 1.0, None, "holds floats"),
        (torch.ones(1, 1, 1).bfloat16(), None, "integers only"),
        (IDS > 0, None, "bool values"),
        ([[[1, 2]], [[1]]], None, "not a rectangular"),
        (IDS - 2, None, "hold -2"),
        (np.full((1, 1, 1), 2**63, np.uint64), None, "no expert id"),
    ],
)
def test_bad_ids_are_refused(ids, tokens, message):
    with pytest.raises(MoeExtError, match=message):
        Routes(ids, num_tokens=tokens)


@pytest.mark.parametrize(
    "payload",
    [
        IDS,
        IDS.tolist(),
        npy_bytes(IDS),
        vllm_payload(IDS.astype(np.uint8)),
        vllm_payload(IDS.astype(">u2")).encode(),
        vllm_payload(np.asfortranarray(IDS)),
    ],
    ids=["array", "lists", "file", "base64", "bytes", "fortran"],
)
def test_from_vllm(payload):
    routes = Routes.from_vllm(payload, num_tokens=4, start=1)
    assert routes.expert_ids.tolist() == [GAP, *IDS.tolist(), GAP]


@pytest.mark.parametrize("payload", [sglang_payload(IDS), IDS.ravel(), IDS.ravel().tolist(), IDS])
def test_from_sglang(payload):
    routes = Routes.from_sglang(payload, num_tokens=4, num_layers=2, topk=2, start=1)
    assert routes.expert_ids.tolist() == [GAP, *IDS.tolist(), GAP]


@pytest.mark.parametrize(
    ("payload", "layers", "message"),
    [
        (sglang_payload(IDS), 3, "no whole number of rows of 3 layers"),
        (sglang_payload(IDS), 1, "have 4 rows"),
        (sglang_payload(IDS)[:-4], 2, "30 bytes cannot be read as int32"),
        (IDS, 3, "rows of 3 layers"),
        (None, 2, "return_routed_experts: true"),
        ("", 0, "at least 1"),
    ],
)
def test_from_sglang_refuses(payload, layers, message):
    with pytest.raises(MoeExtError, match=message):
        Routes.from_sglang(payload, num_tokens=3, num_layers=layers, topk=2)


def test_an_engines_rows_are_never_padded_or_cut():
    with pytest.raises(MoeExtError, match=r"2 rows, .* need 4.*routed_experts_prompt_start"):
        Routes.from_vllm(IDS, num_tokens=5)
    with pytest.raises(MoeExtError, match="EOS included"):
        Routes.from_vllm(IDS, num_tokens=2)
    with pytest.raises(MoeExtError, match="from_sglang"):
        Routes.from_vllm(sglang_payload(IDS), num_tokens=3)


def test_zeros_that_the_engine_never_wrote_are_missing_routes():
    routes = Routes([[[0, 0]], [[0, 0]], [[1, 3]]], num_tokens=4)
    assert has_route(routes.expert_ids).ravel().tolist() == [False, False, True, False]
    assert routes.holes() == [range(2)]
    assert Routes(IDS, num_tokens=3).holes() == []
    assert Routes(IDS * 0, num_tokens=3).holes() == [range(2)]


def test_truncation_has_to_be_declared():
    ids = random_ids(np.random.default_rng(0), 7, 2, 2, 8)
    with pytest.raises(MoeExtError, match="7 rows for 5 tokens"):
        Routes(ids, num_tokens=5)
    assert Routes(ids, num_tokens=8).truncate(5).expert_ids.tolist() == ids[:5].tolist()
    with pytest.raises(MoeExtError, match="of 7 tokens to 9"):
        Routes(ids).truncate(9)


def test_the_mask_of_with_live():
    routes = Routes(IDS)
    assert routes.with_live(torch.tensor([True, False])).expert_ids.tolist()[0] == GAP
    assert routes.with_live([True, False]).expert_ids[1].tolist() == IDS[1].tolist()
    for mask in ([1, 0], [True]):  # integers could be positions
        with pytest.raises(MoeExtError, match="Pass 2 booleans"):
            routes.with_live(mask)


def test_a_pickle_takes_a_byte_per_id_with_256_experts_and_gaps():
    ids = random_ids(np.random.default_rng(0), 500, 12, 8, 256)
    ids[100:200] = -1
    routes = Routes(ids, num_tokens=501)
    routes._absent_layers = frozenset([3])
    data = pickle.dumps(routes)
    assert ids.max() == 255 and len(data) < 1.03 * ids.size
    assert pickle.loads(data) == routes != Routes(ids, num_tokens=501)


def test_physical_slots_map_to_experts():
    placement = Placement([[2, 0, 1, 2]], num_ranks=2)
    physical = Routes([[[0, 1]], [[3, 2]], [[0, 0]]], num_tokens=4)
    logical = to_logical(physical, placement).expert_ids
    assert logical.tolist() == [[[2, 0]], [[2, 1]], [[0, 0]], [[-1, -1]]]
    with pytest.raises(MoeExtError, match="slot 4, but the placement has 4 slots"):
        to_logical(Routes([[[4, 1]]]), placement)


@pytest.mark.parametrize("dense_in_routes", [False, True])
@pytest.mark.parametrize("placed", ["all layers", "MoE layers", "numbered"])
def test_placement_rows_meet_their_own_layers(dense_in_routes, placed):
    rng = np.random.default_rng(0)
    table = np.stack([rng.permutation(16) for _ in range(4)])
    slots = random_ids(rng, 5, 4, 4, 16)
    experts = table[np.arange(4)[:, None], slots]
    slots[:, 0] = experts[:, 0] = 0
    placement = Placement(
        table if placed == "all layers" else table[1:],
        num_ranks=2,
        layers=[1, 2, 3] if placed == "numbered" else None,
    )
    kept = slice(0 if dense_in_routes else 1, None)
    physical, logical = Routes(slots[:, kept]), Routes(experts[:, kept])
    assert to_logical(physical, placement, model=SHAPE) == logical
    if placed == "numbered" or dense_in_routes == (placed == "all layers"):
        assert to_logical(physical, placement) == logical
    else:
        with pytest.raises(MoeExtError, match="Pass the model too"):
            to_logical(physical, placement)


def config(family, **settings):
    sizes = {"num_hidden_layers": 6, "num_experts": 8, "num_experts_per_tok": 2}
    return {"model_type": family, **sizes, **settings}


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        (config("mixtral"), (0, 1, 2, 3, 4, 5)),
        (config("qwen3_moe", decoder_sparse_step=2, mlp_only_layers=[3]), (1, 5)),
        (config("deepseek_v3", first_k_dense_replace=1, moe_layer_freq=2), (2, 4)),
        (config("new", mlp_layer_types=["dense"] * 5 + ["sparse"]), (5,)),
        ({"text_config": config("glm4v_moe_text", first_k_dense_replace=4)}, (4, 5)),
    ],
)
def test_moe_layers_of_a_config(model, layers):
    assert as_shape(model) == ModelShape(6, layers, 8, 2)


@pytest.mark.parametrize("folder", MODELS.values(), ids=MODELS)
def test_shape_of_a_checkpoint(folder):
    assert as_shape(folder) == as_shape(str(folder / "config.json")) == SHAPE


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (config("new"), "state the shape"),
        (config("deepseek_v3"), "no first_k_dense_replace"),
        (config("mixtral", num_local_experts=4), r"gives \[8, 4\]"),
        (config("mixtral", num_hidden_layers=10**12), "num_layers is .* at most 1024"),
        ({"model_type": "llama"}, "Pass a MoE model"),
        (object(), "Pass its folder"),
    ],
)
def test_a_config_is_never_guessed_at(model, message):
    with pytest.raises(MoeExtError, match=message):
        as_shape(model)


def test_routes_against_a_model():
    ids = random_ids(np.random.default_rng(0), 3, 4, 4, 16)
    assert layer_columns(SHAPE, Routes(ids), "x") == (1, 2, 3)
    assert layer_columns(SHAPE, Routes(ids[:, 1:]), "x") == (0, 1, 2)
    ids[2, 1, 3] = 16
    faults = {"2 layers": ids[:, 2:], "3 experts per": ids[..., :3], "expert 16 at token 2": ids}
    for message, wrong in faults.items():
        with pytest.raises(MoeExtError, match=f"sample 7 .*{message}"):
            layer_columns(SHAPE, Routes(wrong), "sample 7")
