"""Plans with free transfers, down to each source's tokens in each slot."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_moe_ext.replica_plan.slots import share_out, slot_tables
from megatron_moe_ext.replica_plan.timed import Costs, plan_for_time


def for_tokens(load, ranks, spares, min_gain=0):
    return plan_for_time(load, spares, Costs((0,) * ranks, 0, 0, 0), min_gain=min_gain)[:2]


def plan_replicas(*args, **kwargs):
    """Each replica's rank, expert and tokens."""
    experts, tokens = for_tokens(*args, **kwargs)
    return [(rank, experts[rank, s], tokens[rank, s]) for rank, s in np.argwhere(experts >= 0)]


def rank_loads(load, replicas, ranks):
    home = len(load) // ranks
    result = load.reshape(ranks, home).sum(axis=1)
    for rank, expert, tokens in replicas:
        result[rank] += tokens
        result[expert // home] -= tokens
    return result


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    ranks=st.integers(2, 8),
    home=st.integers(1, 5),
    spares=st.integers(1, 3),
    skew=st.floats(0, 3),
)
def test_plans_conserve_tokens_and_never_hurt(seed, ranks, home, spares, skew):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(0, skew, (ranks, ranks * home)))
    load = counts.sum(axis=0)
    replicas = plan_replicas(load, ranks, spares)
    planned = rank_loads(load, replicas, ranks)
    assert planned.max() <= rank_loads(load, [], ranks).max() - bool(replicas)

    delivered = np.zeros(ranks, dtype=int)
    experts, tokens = for_tokens(load, ranks, spares)
    for ranges, mine in zip(share_out(experts, tokens, counts), counts, strict=True):
        [(expert, start, stop, total)] = slot_tables(experts[None], ranges[None], mine[None])
        assert set(expert) == set(range(len(load)))
        for number, came in enumerate(mine):
            slots = np.flatnonzero(expert == number)
            # The ranges tile the expert's tokens, also when the forecast was wrong.
            for actual in (came, came + 7):
                bounds = (np.stack([start, stop])[:, slots] * actual // total[slots]).T
                assert sorted(n for pair in bounds for n in range(*pair)) == list(range(actual))
        delivered += ((stop - start) * mine[expert] // total).reshape(ranks, -1).sum(axis=1)
    np.testing.assert_array_equal(delivered, planned)


def test_one_hot_expert_is_shared_by_all_ranks():
    load = np.array([400, 0, 0, 0])
    assert rank_loads(load, plan_replicas(load, 4, 1), 4).tolist() == [100] * 4


def test_nothing_is_replicated_for_too_small_a_gain():
    assert plan_replicas(np.array([101, 99]), 2, 1) == [(1, 0, 1)]
    assert plan_replicas(np.array([101, 99]), 2, 1, min_gain=0.02) == []
    assert plan_replicas(np.zeros(4, dtype=int), 2, 1) == []
