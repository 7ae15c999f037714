"""What a GPU needs, as far as a CPU can show it."""

from tests.support import checks, layouts, models, ranks, training

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.mcore.convention import Convention
from megatron_moe_ext.mcore.experts import load
from megatron_moe_ext.mcore.experts.load import Load
from megatron_moe_ext.mcore.replicas.dispatch import to_slots
from tests.support.models import Setup


@pytest.mark.parametrize("spares", [0, 1])
def test_no_host_sync_is_added(spares):
    setup = Setup(ep=2, run=layouts.FULL)
    assert ranks.run(2, checks.added_host_reads, setup, spares) == [{}, {}]


def test_a_schedule_with_kept_replicas_reads_one_flag():
    found = ranks.run(2, checks.added_host_reads, Setup(ep=2), 1, True)
    assert [counts for counts in found if counts] == [{"_local_scalar_dense": 1}]  # the sender


def test_planted_host_tensors_are_caught():
    def rank():
        planted = """
def count(self, micro_batch, layer, routing):
    routing.index_select(1, torch.arange(2) + 1)
    torch.from_numpy(np.ones(2)).to(routing.device)
    stock(self, micro_batch, layer, routing)
"""
        exec(planted, scope := vars(load) | {"stock": Load.count})  # as if the plugin had it
        Load.count = scope["count"]
        return checks.added_host_reads(Setup(), 0)

    assert ranks.run(1, rank) == [{"host tensor in index_select": 3, "blocking copy": 3}]


@pytest.mark.parametrize("read", ["tolist", "cpu", "numpy", "nonzero"])
def test_a_planted_host_sync_is_caught(read):
    def rank():
        def reading(self, micro_batch, layer, routing, count=Load.count):
            getattr(routing, read)()
            count(self, micro_batch, layer, routing)

        Load.count = reading  # runs in each layer and its recompute
        return checks.added_host_reads(Setup(ep=2, run=layouts.FULL), 1)

    assert ranks.run(2, rank) == [{read: 6}] * 2


def test_a_micro_batch_runs_on_the_meta_device_from_pinned_memory():
    """Reading a value, or mixing in a tensor from the host, raises there."""

    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def pin_memory(tensor):
        tensor.pinned = True
        return tensor

    def to(tensor, *args, **kwargs):
        if tensor.is_meta and args == ("cpu",):  # the routers' choices, kept for a diagnosis
            copies.append(kwargs["non_blocking"])
            return tensor
        result = move(tensor, *args, **kwargs)
        if result.is_meta and not tensor.is_meta:
            copies.append(hasattr(tensor, "pinned") and kwargs["non_blocking"])
        return result

    def only_the_routers(input_ids):
        return model.decoder(meta(16, 2, 32))

    def route(hidden):
        for layer in model.decoder.layers[1:]:
            probs, routing = to_slots(*layer.mlp.router(hidden), meta(4, 18, dtype=torch.int64))
            assert probs.is_meta and routing.shape == (32, 18)

    def rank():
        nonlocal model
        ext.apply_patches()
        setup = Setup(model=layouts.DEEPSEEK)
        [model] = models.build(setup)
        model.to("meta")
        model.forward, model.decoder.forward = only_the_routers, route
        moe = ext.attach(model)
        torch.Tensor.pin_memory, torch.Tensor.to = pin_memory, to
        ids = np.tile(np.arange(4), (5, 4, 1))
        routes = [ext.Sample(np.arange(n), routes=ids[:n]) for n in (2, 5)]
        Convention.learn = lambda *_: None  # which reads the first batch
        # The step's one read from the device, after everything else.
        with pytest.raises(NotImplementedError, match="meta tensor") as error, moe.step():  # noqa: SIM117
            with moe.replay(routes):
                model(meta(2, 16, dtype=torch.int64))
        assert any("flat.cpu()" in str(entry.statement) for entry in error.traceback)
        # Real rows, padding rows, tokens, ids, parts, replayed cells, own top-k and sums.
        assert copies == [True] * 8

    model, copies, move = None, [], torch.Tensor.to
    ranks.run(1, rank)


def test_the_plugins_work_has_profiler_ranges():
    def rank():
        setup = Setup(ep=2)
        ext.apply_patches(
            training.UNCHECKED | {"spare_experts_per_rank": 1, "balance_for": "tokens"}
        )
        model = models.with_ddp(models.build(setup), setup)
        batches, moe = training.micro_batches(training.samples(setup), setup), ext.attach(model)
        with torch.profiler.profile() as profile:
            training.forward_backward(
                model, batches[:1], lambda batch, _: moe.replay(batch.routes, observe=True)
            )
        return {event.name for event in profile.events() if event.name.startswith("moe_ext.")}

    names = "prepare_routes replay count record plan_replicas send_weights wait_for_weights"
    wanted = {
        f"moe_ext.{name}"
        for name in f"{names} return_gradients wait_for_gradients finish_step".split()
    }
    assert ranks.run(2, rank) == [wanted] * 2
