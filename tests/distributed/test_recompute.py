"""Recompute finds its routes and replicas, whichever way backward takes."""

import gc
import weakref

from tests.support import layouts, models, ranks, training

# isort: split
import pytest
import torch
from megatron.core import tensor_parallel
from torch.utils.checkpoint import checkpoint

import megatron_moe_ext as ext
from tests.support.models import Setup


def checkpointed(module, reentrant):
    forward = module.forward

    def run(hidden_states, **kwargs):
        call = lambda hidden: forward(hidden, **kwargs)  # noqa: E731
        return checkpoint(call, hidden_states, use_reentrant=reentrant)

    module.forward = run


def around_layers(reentrant):
    return lambda model: [checkpointed(layer, reentrant) for layer in model.decoder.layers]


def freeze_all_but_the_last_experts(model):
    model.requires_grad_(False)
    model.decoder.layers[3].mlp.experts.requires_grad_(True)


def before_the_final_norm(model):
    return model.decoder.final_layernorm


def inside_the_last_layer(model):
    return model.decoder.layers[3].pre_mlp_layernorm


def gradients(run, spares, loss_at, changes):
    """Of a loss on the input of the module `loss_at`, for two micro-batches in flight."""
    setup = Setup(ep=2, run=run)
    [model], hidden = models.build(setup), []
    moe = ext.attach(model, spare_experts_per_rank=spares)
    for change in changes:
        change(model)
    with loss_at(model).register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
        for batch in training.micro_batches(training.samples(setup), setup):
            with moe.replay(batch.routes):
                model(**batch.inputs)
    gc.collect()
    for state in hidden:  # the older one first
        state.square().sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.parametrize(
    ("run", "loss_at", "frozen", "reentrant"),
    [
        pytest.param(layouts.FULL, before_the_final_norm, False, None, id="full"),
        pytest.param(layouts.SELECTIVE, inside_the_last_layer, False, None, id="selective"),
        pytest.param({}, inside_the_last_layer, False, False, id="from-inside-a-checkpoint"),
        pytest.param(layouts.SELECTIVE, before_the_final_norm, False, True, id="nested"),
        pytest.param({}, before_the_final_norm, True, False, id="frozen-input"),
    ],
)
def test_a_loss_inside_the_decoder(run, loss_at, frozen, reentrant, spares):
    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        common = [freeze_all_but_the_last_experts] * frozen
        wanted = gradients({}, 0, loss_at, common)
        own = [] if reentrant is None else [around_layers(reentrant)]
        found = gradients(run, spares, loss_at, common + own)
        assert found.keys() == wanted.keys() and found
        training.assert_close(found, wanted)

    ranks.run(2, rank)


def test_two_forwards_that_share_their_input():
    def outcome(run):
        setup = Setup(model={"moe_layer_freq": [1, 1, 1, 1]}, run=run)
        [model], losses = models.build(setup), []
        moe = ext.attach(model)
        embedded = torch.randn(16, 2, 32, generator=torch.Generator().manual_seed(0))
        embedded.requires_grad_()
        for batch in training.micro_batches(training.samples(setup), setup):
            with moe.replay(batch.routes):
                losses.append(model(**batch.inputs, decoder_input=embedded).sum())
        sum(losses).backward()
        return {"input": embedded.grad}

    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        training.assert_close(outcome(layouts.FULL), outcome({}))

    ranks.run(1, rank)


def test_a_recompute_that_no_forward_leads_to_is_an_error():
    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        [model] = models.build(Setup())
        moe, [batch, *_] = (
            ext.attach(model),
            training.micro_batches(training.samples(Setup()), Setup()),
        )
        with moe.replay(batch.routes):
            model(**batch.inputs)
        hidden = torch.randn(16, 2, 32, requires_grad=True)
        output, _ = tensor_parallel.checkpoint(model.decoder.layers[1].mlp, False, hidden)
        with pytest.raises(ext.MoeExtError, match="its routes are unknown"):
            output.sum().backward()

    ranks.run(1, rank)


@pytest.mark.parametrize("overlap", [False, True])
def test_routes_are_freed_with_their_graph(overlap):
    def rank():
        setup = Setup(ep=2, overlap=overlap, run={} if overlap else layouts.FULL)
        ext.apply_patches(
            training.UNCHECKED | {"spare_experts_per_rank": 1, "balance_for": "tokens"}
        )
        model, on_device = models.with_ddp(models.build(setup), setup), []
        routing, from_numpy = training.replaying(ext.attach(model)), torch.from_numpy
        batches = training.micro_batches(training.samples(setup), setup)

        def noting(array):
            on_device.extend([weakref.ref(array)] * (array.dtype == "int16"))
            return from_numpy(array)

        torch.from_numpy = noting
        gc.disable()
        training.forward_backward(model, batches, routing)
        assert len(on_device) == len(batches)
        assert [ids() for ids in on_device[:-1]] == [None] * (len(batches) - 1)

    ranks.run(2, rank)
