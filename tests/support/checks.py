"""Checks that run in a rank, on a CPU and on a GPU."""

import sys
import weakref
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
from torch.utils._pytree import tree_leaves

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


class _FakeDevice(torch.utils._python_dispatch.TorchDispatchMode):
    """Counts the operations that wait for a GPU, and those that mix in a tensor from the host.

    Without a GPU, every tensor is taken to be on one, but for the dispatcher's host copies and what
    the plugin makes from numpy or without naming a device.
    """

    _WAITING = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "_unique2")
    _FACTORIES = ("from_numpy", "as_tensor", "tensor", "arange", "empty", "full", "ones", "zeros")

    def __init__(self):
        super().__init__()
        self.counts, self._patch = Counter(), pytest.MonkeyPatch()
        self._copies, self._made = weakref.WeakSet(), weakref.WeakSet()  # storages on the host

    def _count(self, name, tensor):
        on_host = any(tensor.untyped_storage() in host for host in (self._copies, self._made))
        self.counts[name] += tensor.is_cuda if torch.cuda.is_available() else not on_host

    def _wrap(self, owner, name, after):
        stock = getattr(owner, name)

        def wrapped(*args, **kwargs):
            result = stock(*args, **kwargs)
            caller = sys._getframe(1).f_globals["__name__"]
            after(name, result, caller.startswith("megatron_moe_ext.mcore"), args, kwargs)
            return result

        self._patch.setattr(owner, name, wrapped)

    def _make(self, name, result, ours, args, kwargs):
        if ours and "device" not in kwargs:
            self._made.add(result.untyped_storage())
        elif ours and "tensor" in name:
            self.counts["blocking copy"] += 1

    def _move(self, name, result, ours, args, kwargs):
        devices = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.device)]
        if devices and args[0].untyped_storage() in self._made:
            self.counts["blocking copy"] += not kwargs.get("non_blocking")
            self._made.discard(result.untyped_storage())

    def _copy(self, name, result, *_):
        if isinstance(result, torch.Tensor):
            self._copies.add(result.untyped_storage())

    def __enter__(self):
        # These reach no operator when the tensor is on the CPU.
        for name in ("tolist", "cpu", "numpy"):
            self._wrap(
                torch.Tensor, name, lambda name, _, __, args, ___: self._count(name, args[0])
            )
        if not torch.cuda.is_available():
            for name in self._FACTORIES:
                self._wrap(torch, name, self._make)
            self._wrap(torch.Tensor, "to", self._move)
            self._wrap(token_dispatcher, "maybe_move_tensor_to_cpu", self._copy)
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
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        places = {tensor.untyped_storage() in self._made for tensor in tensors}
        self.counts[f"host tensor in {name}"] += len(places) > 1
        if places == {True} and isinstance(result, torch.Tensor):
            self._made.add(result.untyped_storage())
        return result


def added_host_reads(setup, spares, scheduled=False):
    """How many more waits and strays a replayed, counted step has than a stock one."""
    model = models.with_ddp(models.build(setup), setup)
    batches = training.micro_batches(training.samples(setup), setup)

    def train(routing):
        if scheduled:
            return training.forward_backward(model, batches, routing)
        with routing(batches[0], None):
            output = model[0](**batches[0].inputs)
        return output.sum().backward()

    with _FakeDevice() as stock:
        train(lambda *_: nullcontext())
    ext.apply_patches(layouts.SPEEDS)
    moe = ext.attach(model, spare_experts_per_rank=spares)
    with (
        torch.no_grad(),
        moe.live(batches[0].samples),
    ):  # the first batch settles the padding's side
        model[0](**batches[0].inputs)
    with pytest.raises(ext.FindingError), moe.step() as report, _FakeDevice() as plugin:
        train(training.replaying(moe))
    assert bool(report.metrics()["moe/balancing_bytes_sent"]) == bool(spares)
    return dict(plugin.counts - stock.counts)
