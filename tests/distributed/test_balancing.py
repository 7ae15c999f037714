"""Balancing changes where tokens are computed, and nothing else."""

from tests.support import checks, layouts, models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
from megatron.core import dist_checkpointing

import megatron_moe_ext as ext
from tests.support.checks import assert_balanced
from tests.support.models import Setup


@layouts.parametrize(layouts.OPTIMIZED)
def test_three_optimizer_steps(setup):
    """No route names the last expert, and at EP=2 the busier rank's spare slot stays empty."""
    assert_balanced(ranks.run(setup.world, checks.balancing_changes_nothing, setup)[0])


def test_more_spare_slots_than_replicas():
    assert_balanced(ranks.run(4, checks.balancing_changes_nothing, Setup(ep=4), 3)[0])


def test_without_routes_the_last_step_is_the_forecast():
    setup = Setup(ep=4, run=layouts.FULL)
    assert_balanced(ranks.run(4, checks.balancing_changes_nothing, setup, 1, False)[0], gain=0.02)


def test_bf16():
    setup = Setup(ep=2, run=layouts.BF16, ddp=layouts.OVERLAP)
    assert_balanced(ranks.run(2, checks.balancing_changes_nothing, setup, 1, True, 0.1)[0])


@pytest.mark.parametrize("spares", [0, 1])
def test_the_reported_imbalance_is_the_delivered_one(spares):
    measured, reported = ranks.run(4, checks.delivered_imbalance, Setup(ep=4), spares)[0]
    assert measured == pytest.approx(reported)
    assert measured < 1.05 if spares else measured > 1.3


def test_a_rank_whose_experts_get_no_token():
    setup = Setup(ep=2, run=layouts.FULL)

    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        model, found = models.with_ddp(models.build(setup), setup), []
        sample = training.Sample(np.arange(16), np.tile([0, 1], (16, 4, 1)))
        batches = [training.micro_batch([sample, sample], setup)]
        for spares in (0, 1):
            moe = ext.attach(model, spare_experts_per_rank=spares)
            training.forward_backward(model, batches, training.replaying(moe))
            found.append(training.gradients(model, setup))
            assert moe.last_report.metrics()["moe/rank_imbalance"] == 2 - spares
            moe.detach()
        training.assert_close(*found)

    ranks.run(2, rank)


def test_a_checkpoint_saved_with_balancing_loads_in_stock_megatron(tmp_path):
    def whole_weights(model, setup):
        return {name: t.detach().clone() for name, t in models.tensors(model, setup).items()}

    def train_and_save():
        setup = Setup(ep=2)
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        model = models.with_ddp(models.build(setup), setup)
        optimizer, moe = models.adam(model, setup), ext.attach(model, spare_experts_per_rank=1)
        batches = training.micro_batches(training.samples(setup), setup)
        training.forward_backward(model, batches, training.replaying(moe))
        optimizer.step()
        assert_balanced(moe.last_report.metrics())
        dist_checkpointing.save(model[0].module.sharded_state_dict(), str(tmp_path))
        return whole_weights(model[0], setup)

    def load():
        [model] = models.build(Setup())
        model.load_state_dict(dist_checkpointing.load(model.sharded_state_dict(), str(tmp_path)))
        return whole_weights(model, Setup())

    first, second = ranks.run(2, train_and_save)
    [loaded] = ranks.run(1, load)
    assert loaded.keys() == (first | second).keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in (first | second).items())
