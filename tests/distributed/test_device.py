"""What a GPU needs, as far as a CPU can show it."""

from tests.support import checks, layouts, models, ranks

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.mcore.batch import Batch
from megatron_moe_ext.mcore.frame import Frame, Notes
from megatron_moe_ext.mcore.spare_slots import widen
from tests.support.models import Setup


@pytest.mark.parametrize("spares", [0, 1])
def test_no_host_sync_is_added(spares):
    setup = Setup(ep=2, run=layouts.FULL)
    assert ranks.run(2, checks.added_host_reads, setup, spares) == [{}, {}]


def test_the_per_layer_code_runs_on_the_meta_device():
    """Reading a value, or mixing in a tensor from the host, raises there."""

    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def rank():
        ext.apply_patches()
        [model] = models.build(Setup(model=layouts.DEEPSEEK))
        [chunk] = ext.attach(model)._chunks
        router = chunk.layers[0].router.to("meta")
        ids = meta(3, 4, 12, dtype=torch.int16)
        notes = Notes(counting=True, own=ids.clone(), replayed=np.ones((3, 12), bool))
        for pass_notes in (notes, None):  # the forward, then its recompute
            real = meta(12, dtype=torch.bool)
            chunk._forward_frame = Frame((6, 2), real=real, ids=ids, notes=pass_notes)
            probs, routing = widen(*router(meta(6, 2, 32)), meta(4, 18, dtype=torch.int64))
            assert probs.is_meta and routing.shape == (12, 18)
        assert notes.reached == [0]
        assert notes.real_counts[0].is_meta and notes.agreed(ids).is_meta
        batch = Batch(model.decoder, chunk.topology.groups, [meta(6, 2, 32)], {})
        assert batch.has_text_in_padding(meta(2, 6, dtype=torch.int64), batch.rows([2, 2])).is_meta

    ranks.run(1, rank)
