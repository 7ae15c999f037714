import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from megatron_moe_ext.replica_plan.levelling import Bounds, Layer
from megatron_moe_ext.replica_plan.timed import Costs, plan_for_time, time_of


def slow_time(load, costs, replicas=(), sends=True):
    """The model in plain loops. `replicas` are (rank, expert, tokens)."""
    home = len(load) // len(costs.nodes)
    work, queues = Counter(), Counter()
    for expert, count in enumerate(load):
        work[expert // home] += int(count)
    for rank, expert, count in replicas:
        owner = expert // home
        work[owner] -= count
        work[rank] += count
        same = costs.nodes[owner] == costs.nodes[rank]
        for queue in (("out", owner, same), ("in", rank, same)):
            queues[queue] += costs.near if same else costs.far
    transfer = max(queues.values(), default=0) if sends else 0
    waits = max(0, transfer - costs.window) + max(0, costs.back * transfer - 2 * costs.window)
    return costs.passes * max(work.values()) + waits


def checked(choice, load, spares, costs):
    """The replicas of `choice`, once it has kept every promise about its form."""
    ranks = len(costs.nodes)
    home, replicas = len(load) // ranks, []
    for table in choice[:2]:
        assert (table.shape, table.dtype) == ((ranks, spares), np.int64)
    for rank in range(ranks):
        row, counts = choice.experts[rank].tolist(), choice.tokens[rank].tolist()
        filled = sorted({expert for expert in row if expert >= 0})
        assert row == filled + [-1] * (spares - len(filled))
        assert min(counts) >= 0 and not any(counts[len(filled) :])
        replicas += [(rank, expert, count) for expert, count in zip(filled, counts, strict=False)]
    taken, sent = Counter(), Counter()
    for rank, expert, count in replicas:
        assert expert // home != rank
        taken[expert] += count
        sent[expert // home] += 1
    assert all(count <= load[expert] for expert, count in taken.items())
    assert max(sent.values(), default=0) <= costs.max_sent
    return replicas


def cases(seed, count, sizes=(2, 3, 4, 7, 16, 33)):
    """Yields a step's loads `[5, E]`, the spare slots and the costs."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    for _ in range(count):
        ranks, scale = pick(*sizes), pick(0, 2, 50, 50, 5000, 5000)
        shares = rng.lognormal(0, pick(0.2, 1, 2), ranks * pick(1, 2, 5))
        step = rng.poisson(scale * shares * rng.lognormal(0, pick(0.1, 1), (5, len(shares))))
        costs = Costs(
            tuple(rng.integers(0, pick(1, 2, 4, 99), ranks).tolist()),
            near=pick(0, scale // 4, scale, 9 * scale),
            far=pick(0, scale, 5 * scale, 99 * scale),
            window=pick(0, scale, 6 * scale),
            passes=pick(1, 3, 4),
            back=pick(0, 1, 2),
            max_sent=pick(0, 1, 2, 2**30, 2**30, 2**30),
        )
        yield step, pick(1, 1, 2, 3, 4), costs


@pytest.mark.parametrize("min_gain", [0, 0.2])
def test_fresh_replicas_are_valid_and_save_what_they_claim(min_gain):
    planned = 0
    for step, spares, costs in [*cases(0, 400), *cases(1, 8, sizes=(256,))]:
        load, stock = step[0].copy(), slow_time(step[0], costs)
        choice = plan_for_time(load, spares, costs, min_gain=min_gain)
        replicas = checked(choice, load, spares, costs)
        for sends in (True, False):
            wanted = slow_time(load, costs, replicas, sends)
            assert time_of(load, choice.experts, choice.tokens, costs, sends=sends) == wanted
        assert choice.saving == stock - slow_time(load, costs, replicas)
        assert choice.saving >= (max(1, min_gain * stock) if replicas else 0)
        assert all(count for _, _, count in replicas)
        again = plan_for_time(load, spares, costs, min_gain=min_gain)
        assert all(map(np.array_equal, choice, again)) and (load == step[0]).all()
        planned += bool(replicas)
    assert planned > 80


def every_plan(load, ranks, rows=None):
    """All plans with one slot per rank, or all quotas for the experts in `rows`."""
    home = len(load) // ranks
    others = [[[]] + [[e] for e in range(len(load)) if e // home != r] for r in range(ranks)]
    for table in [rows] if rows else itertools.product(*others):
        slots = [(rank, expert) for rank, row in enumerate(table) for expert in row]
        for counts in itertools.product(*(range(load[expert] + 1) for _, expert in slots)):
            plan = [(*slot, count) for slot, count in zip(slots, counts, strict=True)]
            if all(sum(n for _, e, n in plan if e == hot) <= load[hot] for _, hot in slots):
                yield plan


def test_tiny_cases_come_close_to_the_best_of_all_plans():
    rng = np.random.default_rng(2)
    found = possible = 0
    for _ in range(12):
        load = rng.permutation([rng.integers(5, 12), *rng.integers(0, 3, 5)])
        costs = Costs((0, 0, 1), *sorted(rng.integers(1, 7, 2).tolist()), int(rng.integers(5)))
        times = {tuple(plan): slow_time(load, costs, plan) for plan in every_plan(load, 3)}
        found += plan_for_time(load, 1, costs).saving
        possible += times[()] - min(times.values())
        # The floor that prunes the search must hold for every plan.
        peak = min(slow_time(load, replace(costs, passes=1), plan, False) for plan in times)
        assert Layer(load, costs.nodes, 1, 9).floor(Bounds(1, 2)) <= peak
    assert 0.95 * possible <= found <= possible


def test_held_replicas_get_the_best_of_all_quotas():
    rng = np.random.default_rng(3)
    costs = Costs((0, 0, 1, 1), near=10**6, far=10**6, window=0)
    for _ in range(150):
        load = rng.integers(0, 7, 8) * rng.integers(0, 2, 8)
        others = [[e for e in range(8) if e // 2 != rank] for rank in range(4)]
        rows = [sorted(rng.permutation(each)[: rng.integers(3)].tolist()) for each in others]
        held = np.array([row + [-1] * (2 - len(row)) for row in rows])
        choice = plan_for_time(load, 2, costs, held=held, min_gain=0.9)
        best = min(slow_time(load, costs, plan, False) for plan in every_plan(load, 4, rows))
        assert (choice.experts == held).all()
        assert slow_time(load, costs, checked(choice, load, 2, costs), False) == best
        assert choice.saving == slow_time(load, costs) - best


def test_a_step_is_never_slower_than_without_replicas():
    investments = 0
    for step, spares, costs in cases(4, 400):
        held, saved = None, 0
        for number, load in enumerate(step):
            choice = plan_for_time(load, spares, costs, held=held, ahead=step[number:])
            replicas = checked(choice, load, spares, costs)
            sends = not np.array_equal(choice.experts, held)
            assert choice.saving == slow_time(load, costs) - slow_time(load, costs, replicas, sends)
            assert choice.saving >= 0 or held is None
            investments += choice.saving < 0
            saved += choice.saving
            if held is None and replicas:
                held = choice.experts
        assert saved >= 0
    assert investments > 10


def test_a_slow_link_is_left_alone():
    load = np.array([900, 100, 0, 0, 0, 0, 0, 0])
    plans = [plan_for_time(load, 1, Costs((7, 3, 7, 3), 10, far, 20)) for far in (10, 10**4)]
    assert [np.flatnonzero(plan.tokens).tolist() for plan in plans] == [[1, 2, 3], [2]]
    assert [plan.saving for plan in plans] == pytest.approx([2240, 1500], rel=0.01)


def test_a_full_node_exports_from_every_rank():
    # One far transfer each is hidden, and the hot rank's alone would leave its node too full.
    load = np.array([1200, 400, 400, 400, 0, 0, 0, 0])
    choice = plan_for_time(load, 1, Costs((0,) * 4 + (1,) * 4, 100, 10**4, 10**4))
    assert choice.saving == pytest.approx(3 * (1200 - 300), rel=0.01)


def test_held_replicas_win_a_tie_and_lose_to_better_ones():
    costs, held = Costs((0, 0), 0, 0, 0), np.array([[-1], [1]])
    assert plan_for_time(np.array([60, 40, 10, 10]), 1, costs, held=held).experts[1, 0] == 1
    assert plan_for_time(np.array([90, 10, 10, 10]), 1, costs, held=held).experts[1, 0] == 0


def test_a_transfer_is_paid_once_if_the_step_wins_it_back():
    load, costs = np.array([100, 0]), Costs((0, 1), 1, 400, 0)
    savings = [plan_for_time(load, 1, costs, ahead=np.tile(load, (n, 1))).saving for n in (5, 256)]
    assert savings == [0, 150 - 800]
    assert not plan_for_time(load, 1, costs, min_gain=0.6, ahead=np.tile(load, (256, 1))).saving


def test_replicas_are_not_chosen_for_a_step_whose_hot_expert_moves():
    step = np.array([[80, 0, 0, 0, 0, 0], [0, 100, 0, 0, 0, 0], [0, 0, 90, 0, 0, 0]])
    choice = plan_for_time(step[0], 1, Costs((0, 0), 5, 5, 0), ahead=step)
    assert (choice.experts[1, 0], choice.saving) == (0, 110)


@pytest.mark.parametrize("ranks_per_node", [1, 2, 4, 16])
def test_hidden_transfers_level_the_ranks_whatever_the_nodes(ranks_per_node):
    costs = Costs(tuple(rank // ranks_per_node for rank in range(16)), 1, 2, 10**6)
    for load in np.random.default_rng(5).lognormal(8, 1, (20, 32)).astype(np.int64):
        replicas = checked(plan_for_time(load, 1, costs), load, 1, costs)
        assert slow_time(load, costs, replicas) <= 1.01 * 3 * load.sum() / 16


def test_a_lucky_sample_does_not_pay_for_a_transfer():
    # Expert 0 is hot in the first and the median micro-batch only, which win back 300 of 400.
    step = np.zeros((4, 6), dtype=np.int64)
    step[range(4), [0, 1, 0, 2]] = 100, 99, 100, 101
    assert not plan_for_time(step[0], 1, Costs((0, 0), 200, 200, 0), ahead=step).tokens.any()
