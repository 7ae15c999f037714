"""What cannot work gets one error that names it, before any weight changes."""

from contextlib import nullcontext

from tests.support import models, ranks, training

# isort: split
import numpy as np
import pytest
import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from torch.utils.checkpoint import checkpoint

import megatron_moe_ext as ext
from megatron_moe_ext import Routes
from tests.support.layouts import DENSE
from tests.support.models import Setup


def refused(message):
    return pytest.raises(ext.MoeExtError, match=message)


def start(config=None, setup=None):
    setup = setup or Setup()
    ext.apply_patches(training.UNCHECKED | (config or {}))
    [model] = models.build(setup)
    return model, ext.attach(model), training.micro_batches(training.samples(setup), setup)[0]


def test_routes_that_do_not_fit():
    def rank():
        model, moe, batch = start()
        good, ids = batch.routes[0], batch.routes[1].expert_ids
        with moe.replay(batch.routes):
            before = model(**batch.inputs)
        for routes, message in [
            ([good, Routes(ids[:, :2])], "Sequence 1 has routes for 2 layers"),
            ([good, Routes(ids[..., :1])], "Sequence 1 has 1 experts per token"),
            ([good, Routes(ids + 8)], "Sequence 1 uses expert"),
            ([good, Routes(np.tile(ids, (9, 1, 1)))], "Sequence 1 has .* tokens"),
            ([good, ids], "Sequence 1 is a ndarray"),
            ([good], "Got 1 sequences for a batch of 2"),
            ([good] * 3, "Got 3 sequences for a batch of 2"),
            (good, "one Routes per sequence"),
        ]:
            with refused(message), moe.replay(routes):
                model(**batch.inputs)
        with refused("Shape it like"), moe.replay(batch.routes, token_index=np.arange(3)):
            model(**batch.inputs)
        with refused("number of tokens"), moe.record([1.5, 2]):
            pass
        with moe.replay(batch.routes):
            assert torch.equal(model(**batch.inputs), before)

    ranks.run(1, rank)


def test_misuse_of_the_blocks():
    def rank():
        with refused("apply_patches"):
            ext.attach(torch.nn.Linear(1, 1))
        model, moe, batch = start()
        with refused("no decoder with experts"):
            ext.attach(models.build(Setup(model=DENSE)))
        with refused("whole number"):
            ext.attach(model, spare_experts_per_rank=-1)
        with refused("No forward"), moe.replay(batch.routes):
            pass
        with refused("second forward"), moe.replay(batch.routes):
            model(**batch.inputs)
            model(**batch.inputs)
        with refused("do not nest"), moe.replay(batch.routes), moe.record(batch.lengths):
            pass
        with refused("for each micro-batch"), moe.step(batch.routes):
            pass
        with refused("has not finished"), moe.step() as report:
            report.metrics()
        with moe.replay(batch.routes):
            output = checkpoint(model, **batch.inputs, use_reentrant=False)
        with refused("ran again in backward"):
            output.sum().backward()
        moe.detach()
        with refused("detached"), moe.replay(batch.routes):
            pass

    ranks.run(1, rank)


def test_a_router_that_goes_around_the_hook_is_noticed():
    def rank():
        model, moe, batch = start()
        router = model.decoder.layers[2].mlp.router

        def own_routing(logits, **kwargs):
            return topk_routing_with_score_function(logits.flatten(0, 1), 2)

        router.routing = own_routing
        with refused("in layer 2 ran 0 times"), moe.replay(batch.routes):
            model(**batch.inputs)

    ranks.run(1, rank)


def test_settings_are_refused_by_name():
    def rank():
        ext.apply_patches()
        [model] = models.build(Setup(ep=2))
        for spares, name, value in [
            (0, "moe_router_load_balancing_type", "sinkhorn"),
            (0, "moe_router_load_balancing_type", ["aux_loss", "quantile_balancing"]),
            (0, "moe_expert_capacity_factor", 1.0),
            (0, "mlp_chunks_for_training", 2),
            (0, "cuda_graph_impl", "transformer_engine"),
            (0, "moe_training_matches_inference", True),
            (1, "fp8_param", True),
            (1, "fp8", "hybrid"),
            (1, "delay_wgrad_compute", True),
            (1, "moe_single_grouped_weight", True),
            (1, "batch_invariant_mode", True),
        ]:
            # A misspelt name must fail, so a setting may be absent from older releases only.
            assert hasattr(model.config, name) or models.VERSION < (0, 21)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(model.config, name, value, raising=False)
                with refused(name):
                    ext.attach(model, spare_experts_per_rank=spares)
                if spares:
                    ext.attach(model).detach()
        if torch.distributed.get_rank() == 1:
            model.decoder.layers[1].mlp.experts.adapter = torch.nn.Linear(1, 1)
        with refused("adapter"):
            ext.attach(model, spare_experts_per_rank=1)
        assert "forward" not in vars(model.decoder)

    ranks.run(2, rank)


def test_an_unknown_megatron_is_named_before_anything_is_patched():
    def rank():
        schedule = models.build(Setup()) and training.get_forward_backward_func()
        MoELayer.preprocess = lambda self, hidden_states: None
        with refused(r"MoELayer.preprocess takes \(self, hidden_states\)"):
            ext.apply_patches()
        assert training.get_forward_backward_func() is schedule

    ranks.run(1, rank)


def test_a_recording_of_one_stage_cannot_stand_in_for_another():
    def rank():
        setup = Setup(pp=2)
        model, moe, batch = start(setup=setup)
        recorded = []

        def recording(batch, chunk):
            return training.noting(moe.record(batch.lengths), recorded.append)

        training.forward_backward([model], [batch], recording, forward_only=True)
        stages = [None, None]
        torch.distributed.all_gather_object(stages, recorded[0])
        model.set_input_tensor(torch.zeros(training.WIDTH, 2, 32))
        with refused("moe.gather"), moe.replay(stages[1 - torch.distributed.get_rank()]):
            model(**batch.inputs)

    ranks.run(2, rank)


def test_a_token_index_that_loses_tokens_between_cp_ranks_is_noticed():
    def rank():
        model, moe, batch = start(setup=Setup(cp=2, batching="reversed"))
        index = batch.extra["token_index"]
        index[index == 1] = -1
        with refused("routers got .*% of the tokens"), moe.step():  # noqa: SIM117
            with moe.replay(batch.routes, token_index=index):
                model(**batch.inputs)

    ranks.run(2, rank)


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_tokens_that_no_routes_cover_are_not_taken_for_padding(batching):
    def rank():
        setup = Setup(batching=batching)
        model, moe, _ = start(setup=setup)
        sample = training.Sample(np.arange(1, 16), np.tile([0, 1], (14, 4, 1)))
        batch = training.micro_batch([sample, sample], setup)
        whole, short = batch.routes[0], batch.routes[0].truncate(7)
        for routes in [[whole, short], [short, whole]] + [[whole]] * (batching == "packed"):
            for step in (moe.step, nullcontext):
                with refused("holds text where"), step(), moe.replay(routes):
                    model(**batch.inputs)
        with moe.step(), moe.replay([Routes(sample.ids)] * 2):  # without their last tokens
            model(**batch.inputs)

    ranks.run(1, rank)


def test_a_step_cannot_start_inside_a_block():
    def rank():
        _, moe, batch = start()
        with refused("started inside a replay"), moe.replay(batch.routes), moe.step():
            pass

    ranks.run(1, rank)


def test_experts_that_are_replaced_after_attach_are_not_lent():
    def rank():
        model, _, batch = start({"spare_experts_per_rank": 1}, Setup(ep=2))
        state = {k: v if v is None else v.clone() for k, v in model.state_dict().items()}
        model.load_state_dict(state, assign=True)
        with refused("after attach"), ext.attach(model).replay(batch.routes):
            model(**batch.inputs)

    ranks.run(2, rank)
