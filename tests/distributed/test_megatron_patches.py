"""Faults of stock Megatron that `apply_patches` fixes."""

from tests.support import checks, layouts, models, oracle, ranks, training

# isort: split
import pytest
import torch

import megatron_moe_ext as ext
from tests.support.layouts import DEEPSEEK
from tests.support.models import Setup


@pytest.mark.parametrize("ep", [1, 2])
def test_the_dispatcher_counts_repeated_ids_once(ep):
    setup = Setup(ep=ep, run={"moe_enable_routing_replay": True})
    assert ranks.run(ep, checks.repeated_ids, setup) == [(4, 3)] * ep


def test_expert_bias_leaves_out_masked_padding():
    def rank():
        ext.apply_patches()
        [model] = models.build(Setup(model=DEEPSEEK))
        router = model.decoder.layers[1].mlp.router
        # As many tokens as experts, where a mask along the wrong axis raises no error.
        mask = torch.arange(16)[:, None] >= 5
        _, routing = router(torch.randn(16, 1, 32), mask)
        assert router.local_tokens_per_expert.tolist() == routing[:5].sum(0).tolist()

    ranks.run(1, rank)


@layouts.since(0, 21)
@pytest.mark.parametrize("ep", [1, 2])
def test_batch_invariant_mode_keeps_its_token_count_an_int(ep):
    def rank():
        setup = Setup(ep=ep, run={"moe_enable_routing_replay": True})
        ext.apply_patches(training.UNCHECKED)
        model = models.with_ddp(models.build(setup), setup)
        model[0].config.batch_invariant_mode = True  # after its checks for GPU kernels
        batches = training.micro_batches(training.samples(setup), setup)
        loss = training.forward_backward(model, batches, training.replaying(ext.attach(model)))
        oracle.assert_equal(wanted, loss, model, setup)

    wanted = oracle.reference(Setup())
    ranks.run(ep, rank)


def test_each_patch_is_logged_once(caplog):
    def rank():
        with caplog.at_level("INFO", "megatron_moe_ext"):
            ext.apply_patches()
            ext.apply_patches()
        return [message.split(",")[0] for message in caplog.messages]

    wanted = [
        "the routers",
        "the dispatchers' transports",
        "the schedules",
        "the alltoall dispatcher",
    ]
    wanted += ["the expert bias"] * (models.VERSION < (0, 20))
    assert ranks.run(1, rank) == [[f"Patched {name}" for name in wanted]]
