import math

import numpy as np
import pytest
import torch

from megatron_moe_ext.diagnosis.mismatch import mismatch_metrics, route_agreement
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.routes import Routes

pytestmark = pytest.mark.filterwarnings("error")


def test_metrics_follow_their_definitions():
    ratios = np.array([1, 3, 1 / 6, 20])  # trainer's probability over the engine's
    assert mismatch_metrics(np.log(ratios) - 5, [-5] * 4) == pytest.approx(
        {
            "k3_kl": np.mean(ratios - 1 - np.log(ratios)),
            "max_logprob_gap": math.log(20),
            "extreme_share_2": 0.75,
            "extreme_share_5": 0.5,
            "extreme_share_10": 0.25,
        }
    )


def test_tiny_gaps_do_not_round_to_zero():
    assert mismatch_metrics([1e-9], [0])["k3_kl"] == pytest.approx(5e-19, rel=1e-3, abs=0)


def test_padded_tensors_with_a_mask():
    trainer = torch.tensor([[-1, math.nan], [-2, -4]], dtype=torch.bfloat16, requires_grad=True)
    found = mismatch_metrics(trainer, torch.full((2, 2), -2.0), torch.tensor([[1.0, 0], [1, 1]]))
    assert found == mismatch_metrics([-1, -2, -4], [-2, -2, -2])


@pytest.mark.parametrize("values", [[], [0, math.nan]])
def test_nan_is_not_hidden(values):
    assert all(map(math.isnan, mismatch_metrics(values, np.zeros(len(values))).values()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0], [0]], [0, 0]), "Pass one shape"),
        (([0, 0], [0, 0], [1]), r"\(1,\) in the mask"),
        (([[0], [0, 0]], [[0, 0], [0]]), r"Sequence 0 has the shapes \(1,\) in the trainer's"),
        (([[0], [0]], [[0]]), "Sequence 1 .* None in the rollout's"),
        ((np.zeros((1, 2, 3)), np.zeros((1, 3, 2))), "Pass one shape"),
        (([0, [0]], [0, [0]]), "not a rectangular array"),
        (([0], [0], [0.5]), "other than 0 and 1"),
    ],
)
def test_nothing_is_broadcast(arguments, message):
    with pytest.raises(MoeExtError, match=message):
        mismatch_metrics(*arguments)


def test_agreement_compares_sets_where_both_sides_have_one():
    a = Routes([[[1, 2]], [[1, 2]], [[1, 2]], [[0, 0]], [[1, 2]], [[1, 2]]])
    b = Routes([[[2, 1]], [[1, 3]], [[0, 3]], [[1, 2]], [[-1, -1]], [[1, 2]]])
    assert route_agreement(a, b) == 1 / 3
    assert route_agreement([a, a], [b, a]) == 5 / 7
    assert math.isnan(route_agreement(a, a.with_live(np.ones(6, bool))))


def test_agreement_between_layer_conventions():
    engine = Routes([[[0, 0], [1, 2], [3, 0]]], num_tokens=2)
    trainer = Routes([[[2, 1], [3, 1]]], num_tokens=2)
    assert route_agreement(engine, trainer) == route_agreement(trainer, engine) == 0.5
    with pytest.raises(MoeExtError, match="Sequence 0"):
        route_agreement(engine, Routes(np.tile(trainer.expert_ids, (2, 1, 1))))
    with pytest.raises(MoeExtError, match="1 and 2 sequences"):
        route_agreement(engine, [trainer, trainer])
