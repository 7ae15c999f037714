"""Checks that run in a rank, on a CPU and on a GPU."""

from collections import Counter
from contextlib import nullcontext

from tests.support import layouts, models, training

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.moe.router_replay import RouterReplayAction

import megatron_moe_ext as ext


def assert_balanced(metrics, gain=0.1):
    assert metrics["moe/balancing_bytes_sent"] > 0
    assert metrics["moe/rank_imbalance"] < metrics["moe/rank_imbalance_unbalanced"] - gain


def repeated_ids(setup):
    """The dispatcher's token count for rows [1, 2] and [0, 0]: stock, then patched."""
    [model] = models.build(setup)
    layer, device = model.decoder.layers[1].mlp, torch.cuda.current_device()
    layer.router.router_replay.set_target_indices(torch.tensor([[1, 2], [0, 0]], device=device))
    layer.router.router_replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
    hidden = torch.randn(2, 1, 32, device=device)
    layer.token_dispatcher.preprocess(layer.router(hidden)[1])
    stock = int(layer.token_dispatcher.num_out_tokens)
    ext.apply_patches()
    layer(hidden)[0].sum().backward()
    return stock, int(layer.token_dispatcher.num_out_tokens)


def _train(setup, spares, replay, announce):
    model = models.with_ddp(models.build(setup), setup)
    optimizer = models.adam(model, setup)
    keys = [list(chunk.state_dict()) for chunk in model]
    moe = ext.attach(model, spare_experts_per_rank=spares)
    history = []
    for step in range(3):
        batches = training.micro_batches(training.samples(setup, seed=step), setup)
        optimizer.zero_grad()
        with moe.step([batch.routes for batch in batches]) if announce else nullcontext():
            loss = training.forward_backward(
                model, batches, training.replaying(moe) if replay else None
            )
        gradients = training.gradients(model, setup)
        _, norm, _ = optimizer.step()
        history.append((loss, float(norm), gradients, moe.last_report))
    assert [list(chunk.state_dict()) for chunk in model] == keys
    return history


def balancing_changes_nothing(setup, spares=1, replay=True, tolerance=1e-5, config=None):
    """Three optimizer steps with and without balancing. Returns the last balanced metrics.

    With a `config`, the routes are also announced to each step.
    """
    common = {"min_agreement": 0, "max_fallback_fraction": 1, "min_balancing_gain": 0}
    ext.apply_patches(common | (config or layouts.SPEEDS))
    runs = [_train(setup, slots, replay, announce=config is not None) for slots in (spares, 0)]
    for on, off in zip(*runs, strict=True):
        assert on[:2] == pytest.approx(off[:2], rel=tolerance)
        training.assert_close(on[2], off[2], tolerance)
        if tolerance <= 1e-5:
            assert torch.equal(on[3].expert_counts, off[3].expert_counts)
    return on[3].metrics()


def delivered_imbalance(setup, spares):
    """Busiest rank over mean, from the rows that reached the experts, and as reported."""
    ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
    model = models.with_ddp(models.build(setup), setup)
    moe, rows = ext.attach(model, spare_experts_per_rank=spares), []
    for layer in model[0].module.decoder.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    batches = training.micro_batches(training.samples(setup), setup)
    training.forward_backward(model, batches, training.replaying(moe))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, rows)
    measured = np.mean(np.max(everyone, axis=0) / np.mean(everyone, axis=0))
    return measured, moe.last_report.metrics()["moe/rank_imbalance"]


class _HostReads(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the operations that wait for a GPU.

    Without a GPU, every tensor is taken to be on one, except for the dispatcher's host copies.
    """

    _WAITING = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "_unique2")

    def __init__(self):
        super().__init__()
        self.counts, self._host, self._patch = Counter(), {}, pytest.MonkeyPatch()

    def _count(self, name, tensor):
        on_host = tensor.untyped_storage().data_ptr() in self._host
        self.counts[name] += tensor.is_cuda if torch.cuda.is_available() else not on_host

    def __enter__(self):
        # These reach no operator when the tensor is on the CPU.
        for name in ("tolist", "cpu", "numpy"):
            stock = getattr(torch.Tensor, name)

            def read(tensor, *args, name=name, stock=stock, **kwargs):
                self._count(name, tensor)
                return stock(tensor, *args, **kwargs)

            self._patch.setattr(torch.Tensor, name, read)

        def to_host(tensor, stock=token_dispatcher.maybe_move_tensor_to_cpu, **kwargs):
            if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
                self._host[tensor.untyped_storage().data_ptr()] = tensor
            return stock(tensor, **kwargs)

        self._patch.setattr(token_dispatcher, "maybe_move_tensor_to_cpu", to_host)
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.undo()
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        masks = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        to_host = name == "_to_copy" and args[0].is_cuda and not result.is_cuda
        if name in self._WAITING or masks or to_host:
            self._count(name, args[0])
        return result


def added_host_reads(setup, spares):
    """How many more reads a replayed, counted forward and backward makes than a stock one."""
    [model] = models.build(setup)
    batch = training.micro_batches(training.samples(setup), setup)[0]
    with _HostReads() as stock:
        model(**batch.inputs).sum().backward()
    ext.apply_patches(layouts.SPEEDS)
    moe = ext.attach(model, spare_experts_per_rank=spares)
    with torch.no_grad(), moe.live(batch.samples):  # the first batch settles the side of padding
        model(**batch.inputs)
    with pytest.raises(ext.FindingError), moe.step(), _HostReads() as plugin:
        with moe.replay(batch.routes):
            output = model(**batch.inputs)
        output.sum().backward()
    return dict(plugin.counts - stock.counts)
