"""Replay of routes that the router would not choose, against the one-rank reference."""

from tests.support import checks, layouts, oracle


@layouts.parametrize(layouts.REPLAY | layouts.OVERLAP_SCHEDULE)
def test_replay_equals_one_rank(setup):
    metrics = oracle.check_replay(setup)
    assert metrics["moe/agreement"] < 0.2
    assert metrics["moe/rank_imbalance"] == metrics["moe/rank_imbalance_unbalanced"]


@layouts.parametrize(
    layouts.BALANCING
    | layouts.OVERLAP_SCHEDULE
    | {name: layouts.DISPATCHERS[name] for name in ("deepep-tp2-cp2", "deepep-expert-tp")}
    | {"everything": layouts.EVERYTHING}
)
def test_balanced_replay_equals_one_rank(setup):
    checks.assert_balanced(oracle.check_replay(setup, spares=1))
