"""What only a GPU shows, and `verify` does not look at."""

from tests.support import checks, layouts, ranks

# isort: split
import pytest
import torch

from megatron_moe_ext.layout import Shard, packed_index
from tests.support.models import Setup


def test_the_dispatcher_counts_repeated_ids_once():
    setup = Setup(ep=2, run={"moe_enable_routing_replay": True})
    assert ranks.run(2, checks.repeated_ids, setup, gpu=True) == [(4, 3)] * 2


@pytest.mark.parametrize("spares", [0, 1])
def test_no_host_sync_is_added(spares):
    setup = Setup(ep=2, run=layouts.FULL)
    assert ranks.run(2, checks.added_host_reads, setup, spares, gpu=True) == [{}, {}]


def _partition(slots, cp_size):
    import transformer_engine.pytorch  # noqa: F401  Loads the next one.
    import transformer_engine_torch as tex

    bounds = torch.tensor([0, *slots], device="cuda").cumsum(0).int()
    return [
        tex.thd_get_partitioned_indices(bounds, sum(slots), cp_size, rank).tolist()
        for rank in range(cp_size)
    ]


@pytest.mark.skipif(not ranks.HAS_TE, reason="needs Transformer Engine")
def test_packed_cp_order_is_transformer_engines():
    slots = [16, 8, 40, 24]
    [theirs] = ranks.run(1, _partition, slots, 4, gpu=True)
    assert [packed_index(slots, slots, Shard(4, rank))[0].tolist() for rank in range(4)] == theirs
