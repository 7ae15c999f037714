"""Faults of stock Megatron that `apply_patches` mends."""

from tests.support import checks, models, ranks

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
