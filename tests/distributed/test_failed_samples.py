"""A failed trajectory has no routes, and the others in its micro-batch have."""

from tests.support import models, ranks, training

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from tests.support.models import Setup


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_it_takes_the_routers_own_topk_and_counts_as_missing(batching):
    def rank():
        setup = Setup(batching=batching)
        ext.apply_patches(training.UNCHECKED)
        [model] = models.build(setup)
        moe, ids = ext.attach(model), np.tile([0, 1], (12, 4, 1))
        lengths = [12, 6, 9]
        samples = [training.Sample(np.arange(1, n + 1), ids[: n - 1]) for n in lengths]
        batch = training.micro_batch(samples, setup)
        a, b, c = batch.routes

        def step(routes, **options):
            with torch.no_grad(), moe.step([routes]) as report, moe.replay(routes, **options):
                output = model(**batch.inputs)
            return output[batch.mask > 0], report

        wanted, _ = step([a, b.with_live(np.ones(6, bool)), c])
        assert not torch.allclose(wanted, step([a, b, c])[0])
        for options in ({}, {"lengths": lengths}):
            output, report = step([a, None, c], **options)
            assert torch.equal(output, wanted)
            assert report.metrics()["moe/fallback_fraction"] >= 5 / 24
        assert report.metrics()["moe/fallback_fraction"] == pytest.approx(5 / 24)
        assert report.expert_counts.sum(1).tolist() == [2 * sum(lengths)] * 3

        for options, message in [
            ({"lengths": [12, 6]}, "lengths is .* for 3 sequences"),
            ({"lengths": [12, 6, 8]}, "Sequence 2 has routes for 9 tokens"),
            ({"prompt_lengths": 3}, "prompt_lengths is 3"),
            ({"prompt_lengths": [1, -1, 2]}, "prompt length"),
            ({"names": ["a"]}, "names is"),
            ({"token_index": np.zeros(3, int)}, "pass lengths too"),
        ]:
            with pytest.raises(ext.MoeExtError, match=message):
                moe.replay([a, None, c], **options)

    ranks.run(1, rank)
