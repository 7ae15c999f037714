"""What the dispatcher leaves out where the routes are known, and where it must not."""

import dataclasses
from collections import Counter

from tests.support import layouts, models, oracle, ranks, training

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.moe import token_dispatcher

import megatron_moe_ext as ext
from megatron_moe_ext.layout import Rows
from tests.support import deep_ep
from tests.support.models import Setup

LAYERS, HIDDEN = 3, 32


def counting(calls, owner, name, key):
    stock = getattr(owner, name)

    def counted(*args, **kwargs):
        calls[key(*args, **kwargs)] += 1
        return stock(*args, **kwargs)

    setattr(owner, name, counted)


def step(setup, config=None, prepare=lambda model, batch: None):
    """One micro-batch without gaps. Returns its exchanges and its gradients."""
    ext.remove_patches()
    ext.apply_patches(training.UNCHECKED | (config or {}))
    model, calls = models.with_ddp(models.build(setup), setup), Counter()
    moe = ext.attach(model)
    batch = training.micro_batches(training.samples(setup, gaps=False), setup)[0]
    prepare(model[0].module, batch)

    def rows(output, *_, **__):
        hidden = output.is_floating_point() and output.shape[1:] == (HIDDEN,)
        return "hidden" if hidden else "on the hosts" if output.dtype == torch.int64 else None

    counting(calls, dist, "all_to_all_single", rows)
    counting(calls, deep_ep.Buffer, "combine", lambda *_, **__: "hidden")
    counting(calls, deep_ep.Buffer, "dispatch", lambda *_, **__: "hidden")
    counting(calls, token_dispatcher, "maybe_move_tensor_to_cpu", lambda *_, **__: "to the host")
    counting(
        calls,
        token_dispatcher,
        "gather_from_sequence_parallel_region",
        lambda part, **_: None if part.is_floating_point() else "counts",
    )
    with moe.step([batch.samples]) as report:
        training.forward_backward(model, [batch])
    calls["known"], calls["skipped"] = (
        round(LAYERS * report.metrics()[f"moe/{key}_fraction"])
        for key in ("known_sizes", "skipped_combine")
    )
    calls["replicas"] = report.metrics()["moe/balancing_bytes_sent"] > 0
    return Counter(calls), training.gradients(model, setup)


def compare(setup, config=None, prepare=lambda model, batch: None):
    """The exchanges with the shortcuts, once the gradients equal those without them."""

    def rank():
        calls, found = step(setup, config, prepare)
        stock, wanted = step(setup, {"fast_dispatch": False}, prepare)
        training.assert_close(found, wanted)
        return calls, stock

    return ranks.run(setup.world, rank)[0]


@pytest.mark.parametrize("spares", [0, 1])
@layouts.parametrize(
    {
        "ep2": Setup(ep=2, run=layouts.FULL),
        "expert-tp": Setup(tp=2, ep=2, etp=2, batching="packed", run=layouts.FULL),
    }
)
def test_a_replayed_layer_exchanges_no_counts_and_combines_once(setup, spares):
    config = {"spare_experts_per_rank": spares, "balance_for": "tokens"}
    calls, stock = compare(setup, config)
    assert (stock["counts"], stock["hidden"]) == (2 * LAYERS, 6 * LAYERS)
    assert (calls["counts"], calls["to the host"], calls["hidden"]) == (0, 0, 5 * LAYERS)
    assert (calls["on the hosts"], calls["replicas"]) == (1 + spares, spares)


def test_deepep_combines_once():
    calls, stock = compare(Setup(ep=2, run=layouts.FLEX | layouts.FULL))
    assert (calls["hidden"], stock["hidden"]) == (5 * LAYERS, 6 * LAYERS)


def on_rank_1(change):
    return lambda model, batch: change(model, batch) if dist.get_rank() == 1 else None


def a_gap(model, batch):
    ids = batch.samples[0].routes.expert_ids.copy()
    ids[0, 2] = 0
    batch.samples[0] = dataclasses.replace(batch.samples[0], routes=ids)


def no_promise(model, batch):
    batch.samples[:] = [dataclasses.replace(item, last_loss=None) for item in batch.samples]
    batch.mask[:, : len(batch.samples[0].token_ids)] = 1


def a_hook(model, batch):
    model.decoder.layers[2].mlp.register_forward_hook(lambda _, __, out: (out[0].tanh(), out[1]))


def a_method(model, batch):
    layer = model.decoder.layers[2].mlp
    layer.postprocess = lambda *args, stock=layer.postprocess: stock(*args).tanh()


def a_norm(model, batch):
    model.decoder.layers[2].post_mlp_layernorm = torch.nn.Tanh()


def a_decoder(model, batch):
    """As a vision model's, which adds to a layer's output only where the batch has images."""

    def layer(number, get=model.decoder._get_layer):
        def run(*args, **kwargs):
            hidden, context = get(number)(*args, **kwargs)
            return hidden + 0, context

        return run

    model.decoder._get_layer = layer


PAIRS = layouts.FULL | {"recompute_num_layers": 2}
BIAS = layouts.DEEPSEEK | {"moe_router_bias_update_rate": 0.001}


@pytest.mark.parametrize(
    ("settings", "prepare", "gathering", "combining"),
    [
        pytest.param({}, on_rank_1(a_gap), 1, 0, id="a-missing-route"),
        pytest.param({}, on_rank_1(no_promise), 3, 0, id="a-loss-on-the-last-token"),
        pytest.param({"model": layouts.ROUTER_LOSSES}, None, 3, 0, id="an-aux-loss"),
        pytest.param({"model": BIAS}, None, 3, 0, id="an-expert-bias-that-learns"),
        pytest.param({"run": PAIRS}, None, 0, 1, id="two-layers-in-a-checkpoint"),
        pytest.param({}, on_rank_1(a_hook), 0, 1, id="a-hook"),
        pytest.param({}, on_rank_1(a_method), 0, 1, id="another-method"),
        pytest.param({}, on_rank_1(a_decoder), 0, LAYERS, id="another-decoder"),
        pytest.param({}, on_rank_1(a_norm), 0, 1, id="a-norm-after-it"),
    ],
)
def test_layers_fall_back_on_all_ranks(settings, prepare, gathering, combining):
    setup = Setup(**{"ep": 2, "run": layouts.FULL} | settings)
    calls, _ = compare(setup, prepare=prepare or (lambda model, batch: None))
    assert (calls["counts"], calls["hidden"]) == (2 * gathering, 5 * LAYERS + combining)
    assert (calls["known"], calls["skipped"]) == (LAYERS - gathering, LAYERS - combining)


def test_a_broken_promise_and_a_changed_routing_are_errors():
    def reads_the_last(model, batch):
        batch.mask[0, len(batch.samples[0].token_ids) - 1] = 1

    def reroutes(model, batch):
        rolled = lambda _, __, out: tuple(part.roll(1, 1) for part in out)  # noqa: E731
        model.decoder.layers[2].mlp.router.register_forward_hook(rolled)

    def rank():
        for prepare, message in [(reads_the_last, "last_loss"), (reroutes, "other experts")]:
            with pytest.raises(ext.MoeExtError, match=message):
                step(Setup(ep=2, run=layouts.FULL), prepare=on_rank_1(prepare))

    ranks.run(2, rank)


def test_routes_that_are_not_copied_are_cut_once_and_checked_by_their_share():
    setup = Setup(pp=2, cp=2, batching="packed")
    wanted = oracle.reference(setup)

    def rank():
        ext.apply_patches(training.UNCHECKED)
        model, calls = models.with_ddp(models.build(setup), setup), Counter()
        moe, data = ext.attach(model), training.samples(setup)
        batches = training.micro_batches(data, setup)

        def described():
            routes = (ext.Routes(s.ids, num_tokens=len(s.tokens), copy=False) for s in data)
            samples = [ext.Sample(s.tokens, routes=r) for s, r in zip(data, routes, strict=True)]
            return [samples[start : start + 2] for start in range(0, 8, 2)]

        counting(calls, Rows, "take", lambda *_: "cuts")
        counting(calls, ext.Routes, "_fill", lambda *_, **__: "copies")
        samples = described()
        for scoring in (True, False):
            with moe.step(samples) as report:
                loss = training.forward_backward(model, batches, forward_only=scoring)
        oracle.assert_equal(wanted, loss, model, setup)
        np.testing.assert_array_equal(report.expert_counts, wanted.counts)
        assert calls == {"cuts": len(batches)}

        data[3].ids[0, 3, 0] = 2**16 + 1  # which one rank sees, and 16 bits would take for 1
        with pytest.raises(ext.MoeExtError, match="65537 at token 0"), moe.step(described()):
            training.forward_backward(model, batches)

    ranks.run(4, rank)
