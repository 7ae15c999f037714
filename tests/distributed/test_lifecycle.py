"""Recording, idling, several models, several forwards, and failures."""

import gc
import weakref
from contextlib import contextmanager, nullcontext

from tests.support import layouts, models, oracle, ranks, training

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from tests.support.models import Setup


def start(setup, config=None):
    ext.apply_patches(config or training.UNCHECKED)
    model = models.with_ddp(models.build(setup), setup)
    return model, ext.attach(model), training.micro_batches(training.samples(setup), setup)


def outcome(model, batches, setup, routing=None):
    loss = training.forward_backward(model, batches, routing)
    return {"loss": torch.tensor(loss), **training.gradients(model, setup)}


def assert_identical(found, wanted):
    training.assert_close(found, wanted, tolerance=0)


@layouts.parametrize(
    {
        # The bias would change between the two passes, and the router's own top-k with it.
        "one-rank": Setup(model=layouts.DEEPSEEK, run={"moe_router_bias_update_rate": 0}),
        "vpp-cp": Setup(pp=2, vpp=2, cp=2, batching="packed", run=layouts.FULL),
        "sp-token-index": Setup(tp=2, ep=2, batching="reversed"),
        "overlap-schedule": Setup(pp=2, vpp=2, tp=2, ep=2, overlap=True),
    }
)
@pytest.mark.slow
def test_record_then_replay_is_bit_identical(setup):
    def rank():
        model, moe, batches = start(setup)
        recorded = {batch: [] for batch in batches}

        def recording(batch, chunk):
            context = moe.record(batch.lengths, **batch.extra)
            return training.noting(context, recorded[batch].append)

        first = outcome(model, batches, setup, recording)
        for batch in batches:
            batch.routes = moe.gather(*recorded[batch])
        assert_identical(outcome(model, batches, setup, training.replaying(moe)), first)
        metrics = moe.last_report.metrics()
        assert (metrics["moe/agreement"], metrics["moe/fallback_fraction"]) == (1, 0)
        return [routes for batch in batches for routes in batch.routes]

    def stock():
        [model], found = models.build(Setup(model=setup.model)), []
        for layer in model.decoder.layers[1:]:
            layer.mlp.router.register_forward_hook(lambda _, __, out: found.append(out[1]))
        for sample in training.samples(setup):
            ids = torch.from_numpy(sample.tokens)[None]
            model(ids, torch.arange(ids.shape[1])[None], None)
        return [torch.stack(found[i : i + 3], dim=1) for i in range(0, len(found), 3)]

    [masks] = ranks.run(1, stock)
    for recording in ranks.run(setup.world, rank):
        for routes, mask in zip(recording, masks, strict=True):
            assert mask.gather(2, torch.tensor(routes.expert_ids).long()).all()


def test_idle_and_removed_are_bit_identical_to_stock():
    setup = Setup(pp=2, ep=2, run=layouts.FULL | {"num_layers_in_first_pipeline_stage": 1})

    def rank():
        model = models.with_ddp(models.build(setup), setup)
        batches = training.micro_batches(training.samples(setup), setup)
        stock = outcome(model, batches, setup)
        attributes = [set(vars(module)) for module in model[0].modules()]
        schedule = training.get_forward_backward_func()

        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        ext.apply_patches()
        assert_identical(outcome(model, batches, setup), stock)
        moe = ext.attach(model)
        assert ext.attach(model) is moe
        assert outcome(model, batches, setup, training.replaying(moe))["loss"] != stock["loss"]
        assert_identical(outcome(model, batches, setup), stock)
        moe.detach()
        ext.attach(model, spare_experts_per_rank=1)
        ext.remove_patches()
        ext.remove_patches()
        assert_identical(outcome(model, batches, setup), stock)
        assert [set(vars(module)) for module in model[0].modules()] == attributes
        assert training.get_forward_backward_func() is schedule

    ranks.run(setup.world, rank)


@pytest.mark.parametrize("recompute", [layouts.FULL, layouts.SELECTIVE], ids=["full", "selective"])
@pytest.mark.parametrize("spares", [0, 1])
@pytest.mark.slow
def test_forwards_that_feed_one_backward(recompute, spares):
    setup = Setup(ep=2, run=recompute)

    def rank():
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        [model] = models.build(setup)
        moe = ext.attach(model, spare_experts_per_rank=spares)
        batches = training.micro_batches(training.samples(setup), setup)

        def losses():
            for batch, replayed in [(batches[0], True), (batches[1], False), (batches[1], True)]:
                with moe.replay(batch.routes) if replayed else nullcontext():
                    loss = (model(**batch.inputs) * batch.mask).sum()
                yield loss

        def gradients():
            found = {name: tensor.grad for name, tensor in model.named_parameters()}
            model.zero_grad()
            return found

        for loss in losses():
            loss.backward()
        one_by_one = gradients()
        sum(losses()).backward()
        training.assert_close(gradients(), one_by_one)

    ranks.run(setup.world, rank)


def test_models_in_one_process_keep_their_own_routes():
    setup = Setup(run=layouts.FULL)
    wanted = oracle.reference(setup)

    def rank():
        model, moe, batches = start(setup)
        [other], [unattached] = models.build(setup), models.build(setup)
        other_moe = ext.attach(other)
        other_batch = training.micro_batches(training.samples(setup, seed=1), setup)[0]
        stock = unattached(**other_batch.inputs)

        @contextmanager
        def routing(batch, chunk):
            with moe.replay(batch.routes):
                assert torch.equal(other(**other_batch.inputs), stock)
                yield
                with other_moe.replay(other_batch.routes):
                    output = other(**other_batch.inputs)
                assert not torch.equal(output, stock)
                output.sum().backward()

        loss = training.forward_backward(model, batches, routing)
        oracle.assert_equal(wanted, loss, model, setup)
        np.testing.assert_array_equal(moe.last_report.expert_counts, wanted.counts)

    ranks.run(1, rank)


def test_a_wrapped_language_model_is_found_and_a_vision_tower_is_left_alone():
    def rank():
        setup, wrapper = Setup(), torch.nn.Module()
        [wrapper.vision_model] = models.build(Setup(model=layouts.DENSE))
        [wrapper.language_model] = models.build(setup)
        ext.apply_patches(training.UNCHECKED)
        moe = ext.attach(wrapper)
        model = models.with_ddp([wrapper.language_model], setup)
        batches = training.micro_batches(training.samples(setup), setup)
        loss = training.forward_backward(model, batches, training.replaying(moe))
        oracle.assert_equal(wanted, loss, model, setup)

    wanted = oracle.reference(Setup())
    ranks.run(1, rank)


def test_recompute_keeps_the_first_choice_on_a_near_tie():
    def rank():
        setup = Setup(run=layouts.FULL)
        model, moe, batches = start(setup)
        router, maps = model[0].module.decoder.layers[1].mlp.router, []
        gating = router.gating

        def tied(hidden):
            logits = gating(hidden) * 0
            logits[..., :3] = torch.tensor([1, 0.5, 0.5 + (1e-7 if maps else -1e-7)])
            return logits

        router.gating = tied
        router.register_forward_hook(lambda _, __, output: maps.append(output[1]))
        training.forward_backward(model, batches[:1], lambda batch, _: moe.record(batch.lengths))
        assert len(maps) == 2 and torch.equal(*maps) and maps[1][0, 1]

    ranks.run(1, rank)


def test_weights_come_from_the_live_scores_of_the_replayed_experts():
    def rank():
        setup = Setup()
        model, moe, [batch, *_] = start(setup)
        router, outputs = model[0].module.decoder.layers[1].mlp.router, []
        logits = torch.tensor([3.0, 2, 1, 0, 0, 0, 0, 0], requires_grad=True)
        router.gating = lambda hidden: logits.repeat(*hidden.shape[:2], 1)
        router.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
        with moe.replay([ext.Routes(np.tile([2, 3], (n, 4, 1))) for n in batch.lengths]):
            model[0](**batch.inputs)
        assert outputs[0][0, :4].tolist() == pytest.approx([0, 0, 0.731, 0.269], abs=1e-3)
        outputs[0][0, 2].backward()
        assert logits.grad[2] > 0 > logits.grad[3]

    ranks.run(1, rank)


def test_a_failed_forward_leaves_nothing_behind():
    setup = Setup(ep=2, run=layouts.FULL)
    wanted = oracle.reference(setup)

    def fail(*_):
        raise MemoryError

    def rank():
        model, moe, batches = start(
            setup, training.UNCHECKED | {"spare_experts_per_rank": 1, "balance_for": "tokens"}
        )
        layer = model[0].module.decoder.layers[2]
        for module in (layer.self_attention, layer.mlp.router, layer.mlp.experts):
            with module.register_forward_hook(fail), pytest.raises(MemoryError), moe.step():
                training.forward_backward(model, batches[::-1], training.replaying(moe))
            loss = training.forward_backward(model, batches, training.replaying(moe))
            oracle.assert_equal(wanted, loss, model, setup)
            np.testing.assert_array_equal(moe.last_report.expert_counts, wanted.counts)

    ranks.run(setup.world, rank)


def test_a_dropped_model_is_freed():
    def rank():
        ext.apply_patches()
        [model] = models.build(Setup())
        handle, alive = weakref.ref(ext.attach(model)), weakref.ref(model.decoder)
        del model
        gc.collect()
        assert handle() is None and alive() is None

    ranks.run(1, rank)


def test_a_batch_that_turns_cp_off_for_itself():
    """Megatron's hybrid CP. Only the rows are checked, as the local attention has no such mode."""

    def rank():
        [model], moe, _ = start(Setup(cp=2))
        for layer in model.module.decoder.layers:
            layer.self_attention.forward = lambda hidden, *args, **kwargs: (hidden, None)
        alone = Setup(batching="packed")
        sample = training.samples(alone, seed=torch.distributed.get_rank(), gaps=False)[0]
        batch, found = training.micro_batch([sample], alone), []
        batch.inputs["packed_seq_params"].local_cp_size = 1
        router = model.module.decoder.layers[1].mlp.router
        router.register_forward_hook(lambda _, __, output: found.append(output[1]))
        with moe.step(), moe.replay(batch.routes, observe=True) as own:
            model(**batch.inputs)
        assert found[0].gather(1, torch.from_numpy(sample.ids[:, 1])).all()
        assert len(own[0].holes()) == 0 and moe.last_report.metrics()["moe/fallback_fraction"] == 0

    ranks.run(2, rank)
