"""Plans for an engine's own choice of a replica, judged by sending each rank's tokens in turn."""

import numpy as np
import pytest

import megatron_moe_ext as ext
from tests.support.data import public_file
from tests.unit.test_cli_stats_plan import recording, result_of, run
from tests.unit.test_placement_planner import assert_stayers_keep_their_slots, assert_valid

LOAD = np.random.default_rng(0).lognormal(0, 1, (3, 64))


def candidates(holders, sender, expert, per_node, dispatch, tp_size):
    """The ranks among which `sender` draws. `holders` has one for each slot of the expert."""
    if dispatch == "ascend":
        data_rank, tensor_rank = divmod(sender, tp_size)
        return [
            holders[(data_rank + tensor_rank + expert if tp_size > 1 else sender) % len(holders)]
        ]
    if dispatch == "sglang":
        if sender in holders:
            return [sender]
        beside = [rank for rank in holders if rank // per_node == sender // per_node]
        if beside and beside != holders:
            return beside[:1]
    return holders


def dispatched(placement, load, dispatch="sglang", num_nodes=None, tp_size=1):
    ranks, result = placement.num_ranks, []
    per_node = ranks // num_nodes if num_nodes else 8
    for row, tokens in zip(placement.slot_to_expert.tolist(), load.tolist(), strict=True):
        holders, totals = [[] for _ in tokens], [0] * ranks
        for slot, expert in enumerate(row):
            holders[expert].append(slot * ranks // len(row))
        for expert, count in enumerate(tokens):
            for sender in range(ranks):
                chosen = candidates(holders[expert], sender, expert, per_node, dispatch, tp_size)
                for rank in chosen:
                    totals[rank] += count / len(chosen)
        result.append(max(totals) * ranks / sum(totals))
    return np.array(result)


@pytest.mark.parametrize("seed", range(60))
def test_plans_are_valid_and_their_figure_is_the_engines(seed):
    rng = np.random.default_rng(seed)
    nodes, per_node, group_size = rng.integers(1, 5, 3).tolist()
    ranks, experts, groups = (
        nodes * per_node,
        2 * nodes * group_size,
        int(rng.choice([1, 2 * nodes])),
    )
    choice = experts // nodes if groups > 1 else experts
    slots = ranks * int(rng.integers(-(-experts // ranks), choice + 1))
    engine = [
        {"dispatch": "sglang"},
        {"dispatch": "ascend", "tp_size": per_node if seed % 2 else 1},
    ]
    engine = {**engine[seed % 3 == 0], "num_nodes": nodes}
    sizes = {"num_ranks": ranks, "num_slots": slots, "num_groups": groups}
    load, later = rng.lognormal(1, rng.choice([0.5, 2]), (2, 3, experts))
    cold = ext.plan_placement(load, **sizes, **engine)
    assert cold == ext.plan_placement(load, **sizes, **engine, previous=cold)
    # Another planner's table may repeat experts on a rank.
    extra = rng.integers(0, experts, (3, slots - experts))
    table = rng.permuted(np.hstack([np.tile(np.arange(experts), (3, 1)), extra]), axis=1)
    best = dispatched(ext.plan_placement(later, **sizes, **engine), later, **engine)
    for previous in cold, ext.Placement(table, num_ranks=ranks):
        figure = previous.imbalance(load, **engine)
        np.testing.assert_allclose(figure, dispatched(previous, load, **engine))
        warm = ext.plan_placement(later, **sizes, **engine, previous=previous)
        for plan in cold, warm:
            assert_valid(plan, experts, **sizes, num_nodes=nodes if groups > 1 else 1)
        assert_stayers_keep_their_slots(warm, previous)
        assert (dispatched(warm, later, **engine) <= best * 1.00901).all()


@pytest.mark.parametrize("engine", [{}, {"dispatch": "ascend", "tp_size": 8}])
def test_a_plan_for_the_rule_beats_one_for_even_shares(engine):
    sizes = {"num_ranks": 32, "num_slots": 160}
    plan = ext.plan_placement(LOAD, **sizes, **engine)
    unaware = ext.plan_placement(LOAD, **sizes, dispatch="even")
    assert dispatched(plan, LOAD, **engine).mean() < 1.03
    assert dispatched(unaware, LOAD, **engine).mean() > 1.06


@pytest.mark.parametrize(("ranks", "slots", "most_moved"), [(32, 288, 0.18), (64, 320, 0.22)])
def test_the_defaults_on_real_loads(ranks, slots, most_moved):
    short, long = (
        ext.read_statistics(public_file(f"loads/r1_{name}.pt")).counts[0]
        for name in ("1k1k", "8k1k")
    )
    cold = ext.plan_placement(long, num_ranks=ranks, num_slots=slots)
    assert dispatched(cold, long).mean() <= 1.02
    warm = ext.plan_placement(short, num_ranks=ranks, num_slots=slots, previous=cold)
    assert warm.imbalance(short).mean() <= 1.02
    assert (warm.slot_to_expert != cold.slot_to_expert).mean() <= most_moved


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        ({}, {"dispatch": "sglang"}),
        ({"num_nodes": 8}, {"dispatch": "sglang", "num_nodes": 8}),
        ({"dispatch": "even"}, {"dispatch": "even"}),
        ({"format": "fastdeploy"}, {"dispatch": "even"}),
        ({"format": "ascend", "tp_size": 4}, {"dispatch": "ascend", "tp_size": 4}),
    ],
)
def test_the_command_and_the_manager_plan_for_the_formats_engine(tmp_path, options, engine):
    load, path = (1000 * LOAD).astype(int), tmp_path / "p.json"
    recording(tmp_path / "load.json", load.tolist())
    flags = [f"--{key.removeprefix('num_').replace('_', '-')}={v}" for key, v in options.items()]
    found = result_of(
        "plan", tmp_path / "load.json", "--ranks=32", "--slots=160", "-o", path, *flags
    )
    figure = dispatched(ext.Placement.load(path, num_ranks=32), load, **engine).mean()
    assert found["imbalance_after"] == pytest.approx(figure) and figure < 1.03
    assert found["dispatch"] == engine["dispatch"]
    assert ("deepep" in found["engine_flags"]) == (engine["dispatch"] == "sglang")

    model = {"layers": range(3), "num_model_layers": 3, "num_experts": 64}
    manager = ext.PlacementManager(**model, num_ranks=32, num_slots=160, **options)
    manager.update(load)
    assert dispatched(manager.placement, load, **engine).mean() < 1.04


def test_the_command_says_what_it_assumes_and_where_the_file_is_safe(tmp_path):
    recording(tmp_path / "load.json", LOAD.tolist())
    plan = "plan", tmp_path / "load.json", "--ranks=32", "-o", tmp_path / "p.json"
    printed = run(*plan).stdout
    assert all(text in printed for text in ["8 ranks a node", "--nnodes 4", "safe in SGLang 1.0.1"])
    assert "0.5.15.post1 it gives wrong rollouts" in run(*plan, "--dispatch=even").stdout
    assert "has no ascend dispatch" in run(*plan, "--dispatch=ascend").stderr
    assert "--tp-size does nothing" in run(*plan, "--tp-size=2").stderr
