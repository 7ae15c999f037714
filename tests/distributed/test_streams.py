"""The rules of NCCL and of CUDA's streams."""

from tests.support import models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from tests.support.models import Setup
from tests.support.streams import Streams


@pytest.mark.parametrize("batch_size", [1, 2], ids=["kept", "one-micro-batch"])
def test_no_buffer_or_gradient_is_raced_for_when_ddp_has_its_own_stream(batch_size):
    """With this load a rank both sends an expert and holds a replica."""
    setup = Setup(
        ep=3, model={"num_moe_experts": 6}, ddp={"overlap_grad_reduce": True, "bucket_size": 2000}
    )

    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        model = models.with_ddp(models.build(setup), setup)
        moe = ext.attach(model, spare_experts_per_rank=1)
        ids = np.tile([[[0, 2]]] * 7 + [[[0, 1]]], (2, 4, 1))
        group = [training.Sample(np.arange(16), ids)] * batch_size
        batches = [training.micro_batch(group, setup)] * (2 // batch_size)
        with pytest.MonkeyPatch.context() as patch, Streams(model[0], patch) as streams:
            for _ in range(2):  # DDP overlaps nothing in its first step
                training.forward_backward(model, batches, training.replaying(moe))
        assert moe.last_report.metrics()["moe/rank_imbalance"] < 1.05
        return streams.races

    assert set().union(*ranks.run(3, rank)) == set()


def test_the_tests_transport_has_nccls_rules():
    def rank():
        work = dist.all_reduce(total := torch.ones(2), async_op=True)
        assert total.isnan().all()
        work.wait()
        assert total.tolist() == [2, 2]
        work = dist.all_to_all_single(torch.empty(2), total, async_op=True)
        total += 1
        with pytest.raises(AssertionError, match="before the wait"):
            work.wait()
        for tensor, why in [(torch.ones(4)[::2], "strided"), (total.short(), "int16")]:
            with pytest.raises(AssertionError, match=why):
                dist.broadcast(tensor, 0)

    ranks.run(2, rank)
