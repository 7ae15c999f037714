"""Plans for replicas that share evenly, judged by plain loops that share nothing with them."""

import itertools
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.placement import planner
from megatron_moe_ext.placement.cluster import Cluster
from megatron_moe_ext.placement.placement import Placement
from tests.support.data import public_file

plan_placement = partial(planner.plan_placement, dispatch="even")


def ranks_of(row, num_ranks):
    size = len(row) // num_ranks
    return [list(row[start : start + size]) for start in range(0, len(row), size)]


def imbalances(placement, load):
    result = []
    for row, tokens in zip(placement.slot_to_expert.tolist(), load.tolist(), strict=True):
        copies = Counter(row)
        ranks = ranks_of(row, placement.num_ranks)
        totals = [sum(tokens[expert] / copies[expert] for expert in rank) for rank in ranks]
        result.append(max(totals) * len(totals) / sum(totals))
    return np.array(result)


def assert_valid(placement, num_experts, *, num_ranks, num_slots, num_nodes=1, num_groups=1):
    for row in placement.slot_to_expert.tolist():
        assert len(row) == num_slots
        assert set(row) == set(range(num_experts))
        assert all(len(set(rank)) == len(rank) for rank in ranks_of(row, num_ranks))
        nodes = [{e * num_groups // num_experts for e in node} for node in ranks_of(row, num_nodes)]
        assert [len(groups) for groups in nodes] == [num_groups // num_nodes] * num_nodes


def assert_stayers_keep_their_slots(new, old):
    for now, before in zip(new.slot_to_expert.tolist(), old.slot_to_expert.tolist(), strict=True):
        for a, b in zip(ranks_of(now, new.num_ranks), ranks_of(before, new.num_ranks), strict=True):
            assert all(b[slot] == expert for slot, expert in enumerate(a) if expert in b)


def random_case(seed):
    rng = np.random.default_rng(seed)
    nodes, groups_per_node, group_size, ranks_per_node = rng.integers(1, 5, 4).tolist()
    per_node = groups_per_node * group_size
    size = int(rng.integers(-(-per_node // ranks_per_node), per_node + 1))
    sizes = {
        "num_ranks": nodes * ranks_per_node,
        "num_slots": nodes * ranks_per_node * size,
        "num_nodes": nodes,
        "num_groups": nodes * groups_per_node,
    }
    # From ties and zeros to one expert that has nearly everything.
    loads = np.floor(rng.lognormal(1, rng.choice([0, 0.5, 2, 8]), (2, 3, nodes * per_node)))
    loads[..., 0] += 1
    return rng, loads, sizes


@pytest.mark.parametrize("seed", range(80))
def test_plans_are_valid_and_repeatable(seed):
    rng, (load, later), sizes = random_case(seed)
    experts = load.shape[1]
    cold = plan_placement(load, **sizes)
    assert_valid(cold, experts, **sizes)
    assert cold == plan_placement(load, **sizes) == plan_placement(load, **sizes, previous=cold)
    np.testing.assert_allclose(cold.imbalance(load, dispatch="even"), imbalances(cold, load))

    # Another planner's table may repeat experts on a rank and spread groups over nodes.
    extra = rng.integers(0, experts, (3, sizes["num_slots"] - experts))
    table = rng.permuted(np.hstack([np.tile(np.arange(experts), (3, 1)), extra]), axis=1)
    best = imbalances(plan_placement(later, **sizes), later)
    for previous in cold, Placement(table, num_ranks=sizes["num_ranks"]):
        warm = plan_placement(later, **sizes, previous=previous)
        assert_valid(warm, experts, **sizes)
        assert_stayers_keep_their_slots(warm, previous)
        assert (imbalances(warm, later) <= best * 1.00901).all()
        assert warm == plan_placement(later, **sizes, previous=previous)


@pytest.mark.parametrize("seed", range(12))
def test_warm_plans_on_many_ranks_are_valid(seed):
    rng = np.random.default_rng(seed)
    nodes, size = 1 + seed % 2, int(rng.integers(2, 8))
    sizes = {"num_ranks": 40, "num_slots": 40 * size, "num_nodes": nodes, "num_groups": 4}
    load = np.floor(rng.lognormal(2, [0.3, 1, 4][seed % 3], (3, 64))) + 1
    table = rng.permuted(np.tile(np.arange(40 * size) % 64, (3, 1)), axis=1)
    previous = Placement(table, num_ranks=40)
    warm = plan_placement(load, **sizes, previous=previous)
    assert_valid(warm, 64, **sizes)
    assert_stayers_keep_their_slots(warm, previous)
    best = imbalances(plan_placement(load, **sizes), load)
    assert (imbalances(warm, load) <= best * 1.00901).all()
    assert plan_placement(load, **sizes, previous=warm) == warm


@pytest.mark.parametrize(
    ("shape", "ranks", "slots", "most_moved"),
    [((16, 256), 32, 288, 0.125), ((3, 384), 320, 1280, 0.23)],
)
def test_large_drift_moves_about_one_slot_a_rank(shape, ranks, slots, most_moved):
    rng, sizes = np.random.default_rng(0), {"num_ranks": ranks, "num_slots": slots}
    load = rng.lognormal(0, 1, shape)
    later, cold = load * rng.lognormal(0, 0.3, shape), plan_placement(load, **sizes)
    warm = plan_placement(later, **sizes, previous=cold)
    assert_valid(warm, shape[1], **sizes)
    assert imbalances(warm, later).mean() < 1.016
    assert (warm.slot_to_expert != cold.slot_to_expert).mean() <= most_moved


def test_a_layer_is_planned_alike_whatever_is_planned_with_it(monkeypatch):
    load, later = np.random.default_rng(0).lognormal(0, 1, (2, 3, 64))
    later[1] = 0
    sizes = {"num_ranks": 16, "num_slots": 96}
    sizes["previous"] = plan_placement(load, **sizes)
    with pytest.warns(MoeExtWarning, match="all zero"):
        together = plan_placement(later, **sizes)
        monkeypatch.setattr(Cluster, "layers_at_once", 2)
        assert plan_placement(later, **sizes) == together


def test_a_hot_expert_gets_one_copy_per_rank():
    table = plan_placement([[90, 5, 5]], num_ranks=2, num_slots=6).slot_to_expert[0]
    assert sorted(table[:3]) == sorted(table[3:]) == [0, 1, 2]


def test_small_plans_are_near_the_best_possible():
    load = np.random.default_rng(0).integers(1, 100, (50, 8))
    halves = list(itertools.combinations(range(8), 4))
    best = [
        min(max(row[[*half]].sum(), row.sum() - row[[*half]].sum()) for half in halves)
        for row in load
    ]
    found = imbalances(plan_placement(load, num_ranks=2, num_slots=8), load)
    assert (found / (2 * np.array(best) / load.sum(1))).mean() < 1.003


def test_small_drift_moves_few_slots():
    rng = np.random.default_rng(0)
    load = rng.lognormal(0, 1, (8, 128))
    noisy = load * rng.lognormal(0, 0.05, load.shape)
    cold = plan_placement(load, num_ranks=16, num_slots=144).with_layers(range(2, 10), 10)
    warm = plan_placement(noisy, num_ranks=16, num_slots=144, previous=cold)
    assert imbalances(cold, load).mean() <= 1.001
    assert imbalances(warm, noisy).max() <= 1.01 < imbalances(cold, noisy).min()
    assert (warm.slot_to_expert != cold.slot_to_expert).mean() <= 0.08
    assert (warm.layers, warm.num_model_layers) == (tuple(range(2, 10)), 10)


def test_real_loads():
    short, long = (
        torch.load(public_file(f"loads/r1_{name}.pt"), weights_only=True)["logical_count"][3:]
        for name in ("1k1k", "8k1k")
    )
    sizes = {"num_ranks": 32, "num_slots": 288}
    cold = plan_placement(short, **sizes)
    assert_valid(cold, 256, **sizes)
    assert imbalances(cold, short).mean() <= 1.001
    noisy = short.numpy() * np.random.default_rng(0).lognormal(0, 0.05, short.shape)
    for load, most_moved in (noisy, 0.067), (long, 0.115):
        warm = plan_placement(load, **sizes, previous=cold)
        assert_valid(warm, 256, **sizes)
        assert imbalances(warm, load).mean() <= 1.01
        assert (warm.slot_to_expert != cold.slot_to_expert).mean() <= most_moved


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: np.array(rows, np.uint8),
        lambda rows: np.array(rows, np.float16),
        lambda rows: np.array(rows) * 2.0**1016,  # The sum overflows.
        lambda rows: np.array(rows) * 2.0**-1000,
        lambda rows: torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True),
        lambda rows: list(torch.tensor(rows)),
    ],
)
def test_the_type_and_scale_of_the_load_do_not_matter(convert):
    rows = [[200, 100, 30, 7, 90, 1], [3, 250, 60, 61, 0, 128]]
    sizes = {"num_ranks": 2, "num_slots": 8}
    assert plan_placement(convert(rows), **sizes) == plan_placement(rows, **sizes)


def test_zero_load_warns_and_changes_nothing():
    sizes = {"num_ranks": 4, "num_slots": 12}
    with pytest.warns(MoeExtWarning, match="all zero in every layer"):
        assert_valid(plan_placement(np.zeros((2, 8)), **sizes), 8, **sizes)
    previous = plan_placement([[50, 1, 1, 1, 1, 1, 1, 9]] * 2, **sizes)
    with pytest.warns(MoeExtWarning, match=r"rows \[0\]"):
        warm = plan_placement([[0] * 8, [1, 1, 70, 1, 1, 1, 1, 1]], **sizes, previous=previous)
    assert (warm.slot_to_expert == previous.slot_to_expert).all(1).tolist() == [True, False]


def test_groups_that_do_not_fit_the_nodes_warn():
    load, sizes = [range(1, 13)], {"num_ranks": 4, "num_slots": 16}
    with pytest.warns(MoeExtWarning, match="plan is global"):
        found = plan_placement(load, **sizes, num_nodes=2, num_groups=3)
    assert found == plan_placement(load, **sizes) == plan_placement(load, **sizes, num_nodes=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"load": [[1, -2, 3, 4]]}, r"-2 at \[0, 1\]"),
        ({"load": [[1, 2, float("nan"), 4]]}, "nan at"),
        ({"load": [[1, 2, float("inf"), 4]]}, "inf at"),
        ({"load": [1, 2, 3, 4]}, r"\[layers, experts\]"),
        ({"load": [[1, 2], [3]]}, "rectangular"),
        ({"load": [["1", "2"]]}, "numbers only"),
        ({"load": [[]]}, "empty"),
        ({"num_slots": 5}, "5 slots do not divide over 2 ranks"),
        ({"num_slots": 2}, "cannot hold 4 experts"),
        ({"num_slots": 10}, "at most 8 slots"),
        ({"num_nodes": 2, "num_groups": 2}, "at most 4 slots"),
        ({"dispatch": "vllm"}, "dispatch is 'vllm'"),
        ({"tp_size": 2}, "tp_size does nothing"),
        ({"num_ranks": 0}, "num_ranks is 0"),
        ({"num_ranks": 2.0}, "whole number"),
        ({"num_nodes": 3}, "num_nodes is 3, which does not divide 2 ranks"),
        ({"num_nodes": 1, "num_groups": 3}, "3 groups"),
        ({"num_groups": 2}, "num_groups does nothing without num_nodes"),
        ({"previous": Placement([[0, 1, 2, 3]], num_ranks=2)}, "previous has 4 slots"),
        ({"previous": Placement([[0, 1, 2, 3, 0, 1]], num_ranks=3)}, "previous has 3 ranks"),
        ({"previous": Placement([[0, 1, 2] * 2], num_ranks=2)}, "previous has 3 experts"),
        ({"previous": Placement([[0, 1, 2, 3, 4, 5]], num_ranks=2)}, "previous has 6 experts"),
        ({"previous": [[0, 1, 2, 3, 0, 1]]}, "previous is no Placement"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(MoeExtError, match=message):
        plan_placement(**{"load": [[1, 2, 3, 4]], "num_ranks": 2, "num_slots": 6, **change})
