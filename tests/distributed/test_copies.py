"""A copy of an attached model is an independent model that is not attached."""

import copy
import io
import pickle

from tests.support import models, ranks, training

# isort: split
import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import parametrize

import megatron_moe_ext as ext
from tests.support.models import Setup


def process_groups():
    return {id(group): group for group in dist.distributed_c10d._world.pg_map}


def deep_copy(model):
    return copy.deepcopy(model, process_groups())


def pickled(model):
    class Writer(pickle.Pickler):
        def persistent_id(self, item):
            # Stock Megatron cannot pickle these.
            local = "<locals>" in getattr(item, "__qualname__", "") and "megatron.core" in getattr(
                item, "__module__", ""
            )
            if isinstance(item, dist.ProcessGroup) or local:
                kept.append(item)
                return len(kept) - 1
            return None

    class Reader(pickle.Unpickler):
        def persistent_load(self, number):
            return kept[number]

    kept, file = [], io.BytesIO()
    Writer(file).dump(model)
    assert b"megatron_moe_ext.mcore" not in file.getvalue()
    return Reader(io.BytesIO(file.getvalue())).load()


def with_a_parametrized_router(model):
    """Torch gives such a module a `__deepcopy__` of its own."""
    router = model.decoder.layers[1].mlp.router
    parametrize.register_parametrization(router, "weight", torch.nn.Identity())
    return deep_copy(model)


@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize("make_copy", [deep_copy, pickled, with_a_parametrized_router])
def test_a_copy_is_independent_and_not_attached(make_copy, spares):
    @torch.no_grad()  # Megatron's dispatcher keeps tensors that deepcopy would refuse
    def rank():
        setup = Setup(ep=2)
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        [model] = models.build(setup)
        batch = training.micro_batches(training.samples(setup), setup)[0]
        stock, moe = model(**batch.inputs), ext.attach(model, spare_experts_per_rank=spares)
        with moe.replay(batch.routes):
            replayed = model(**batch.inputs)
        twin = make_copy(model)
        for parameter in model.parameters():
            parameter.data.mul_(2)
        with moe.replay(batch.routes):
            assert torch.equal(twin(**batch.inputs), stock)
            assert not torch.equal(model(**batch.inputs), replayed)
        twins = ext.attach(twin, spare_experts_per_rank=spares)
        assert twins is not moe
        moe.detach()
        with twins.replay(batch.routes):
            assert torch.equal(twin(**batch.inputs), replayed)
        ext.remove_patches()
        assert torch.equal(twin(**batch.inputs), stock)

    ranks.run(2, rank)


def test_a_shallow_copy_runs_with_its_own_attributes():
    def rank():
        ext.apply_patches({"balance_for": "tokens"})
        [model] = models.build(Setup())
        ext.attach(model)
        batch = training.micro_batches(training.samples(Setup()), Setup())[0]
        headless = copy.copy(model)
        headless.post_process = False
        assert headless(**batch.inputs).shape == (16, 2, 32)

    ranks.run(1, rank)
