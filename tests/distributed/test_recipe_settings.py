"""Balancing with the dispatchers, precisions and adapters of public RL recipes."""

import json
from collections import Counter

from tests.support import adapters, checks, layouts, models, ranks, training
from tests.support.data import DATA

# isort: split
import numpy as np
import pytest
import torch

import megatron_moe_ext as ext
from megatron_moe_ext.mcore.replicas import dispatch
from tests.support.models import Setup

TOKENS = training.UNCHECKED | {"balance_for": "tokens", "spare_experts_per_rank": 1}
HYBRIDEP = layouts.FLEX | {"moe_flex_dispatcher_backend": "hybridep"}
ADAPTERS = {
    "lora-per-expert": Setup(ep=2, dp=2, ddp=layouts.OVERLAP, change=adapters.per_expert),
    "lora-shared": Setup(ep=4, run=layouts.FULL, change=adapters.shared),
    "grouped": Setup(ep=2, change=adapters.grouped),
    "grouped-lora": Setup(ep=2, run=layouts.SELECTIVE, change=adapters.grouped_with_lora),
}


@pytest.fixture
def one_nvlink_domain(monkeypatch):
    """The tests' nodes have 2 ranks, and HybridEP needs a multiple of 4 slots in a domain."""
    monkeypatch.setenv("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "4")


@layouts.parametrize(layouts.DISPATCHERS | ADAPTERS)
@pytest.mark.slow
def test_three_optimizer_steps(setup, one_nvlink_domain):
    spares = 2 if setup.change else 1
    [metrics, *_] = ranks.run(setup.world, checks.balancing_changes_nothing, setup, spares)
    checks.assert_balanced(metrics)


def outcome(setup, spares, change=lambda model: None, sample=None):
    [model] = models.build(setup)
    moe = ext.attach(model, spare_experts_per_rank=spares)
    change(model)
    batch = training.micro_batch([sample] if sample else training.samples(setup)[:2], setup)
    with moe.step() as report, moe.replay(batch.routes):
        output = model(**batch.inputs)
    assert not spares or report.metrics()["moe/balancing_bytes_sent"]
    return {"output": output.detach()}


def test_replicas_follow_an_adapter_that_is_switched_off():
    def switch_off(model):
        for module in model.modules():
            module.enabled = False

    def rank():
        ext.apply_patches(TOKENS)
        stock = outcome(Setup(ep=2), 0)
        training.assert_close(
            outcome(Setup(ep=2, change=adapters.per_expert), 1, switch_off), stock
        )

    ranks.run(2, rank)


def test_an_adapter_that_is_switched_off_on_one_rank_stops_every_rank():
    def switch_off(model):
        expert = model.decoder.layers[2].mlp.experts.local_experts[0]
        expert.linear_fc1.enabled = torch.distributed.get_rank() > 0

    def rank():
        ext.apply_patches(TOKENS)
        with pytest.raises(ext.MoeExtError, match=r"layer 2: .* after attach"):
            outcome(Setup(ep=2, change=adapters.per_expert), 1, switch_off)

    ranks.run(2, rank)


@pytest.mark.parametrize(("ep", "etp", "most"), [(8, 1, 128), (16, 1, 64), (8, 2, 64)])
def test_deepeps_slots_are_fewer_between_nodes(ep, etp, most):
    config = models.TransformerConfig(**Setup(run=layouts.FLEX).settings)
    dispatch._require_slots(config, most, (0,) * ep, etp)
    with pytest.raises(ext.MoeExtError, match=f"at most {most} "):
        dispatch._require_slots(config, most + 1, (0,) * ep, etp)


def test_adapters_with_different_scales_get_no_replicas():
    def scale_one_experts(model):
        adapters.per_expert(model)
        for layer in model.decoder.layers[1:]:
            for expert in layer.mlp.experts.local_experts:
                expert.linear_fc1.alpha = 16
        model.decoder.layers[2].mlp.experts.local_experts[
            0
        ].linear_fc1.alpha += torch.distributed.get_rank()

    def rank():
        ext.apply_patches(TOKENS)
        with pytest.warns(
            ext.MoeExtWarning, match=r"Layers \[2\] .*linear_fc1 has its own class or scale"
        ):
            ext.attach(models.build(Setup(ep=2, change=scale_one_experts)))

    ranks.run(2, rank)


def test_deepep_with_a_replayed_weight_of_zero():
    def sharpen(model):
        for layer in model.decoder.layers[1:]:
            layer.mlp.router.weight.data *= 1e4
        manager = layer.mlp.token_dispatcher._comm_manager
        setup_metadata = manager.setup_metadata

        def checked(routing_map, probs, **more):
            setup_metadata(routing_map, probs, **more)
            routed.append(bool(routing_map.flatten(1).gather(1, manager.token_indices).all()))

        manager.setup_metadata = checked

    def rank():
        ext.apply_patches(TOKENS)
        setup = Setup(ep=2, run=layouts.FLEX)
        sample = training.Sample(np.arange(16), np.tile([0, 1], (16, 4, 1)))
        training.assert_close(*(outcome(setup, spares, sharpen, sample) for spares in (3, 0)))
        assert routed == [True, False]  # stock Megatron sends such a token to any expert

    routed = []
    ranks.run(2, rank)


def test_a_router_that_hands_over_ids():
    """As the fused one does for the flex dispatcher, from megatron-core 0.20."""

    def rank():
        ext.apply_patches(TOKENS)
        setup = Setup(ep=2, run=layouts.FLEX)
        wanted = outcome(setup, 0)

        def as_ids(model):
            for layer in model.decoder.layers[1:]:
                layer.mlp.router.register_forward_hook(
                    lambda _, __, out: (out[0], out[1].int().topk(2).indices)
                )

        training.assert_close(outcome(setup, 1, as_ids), wanted)

    ranks.run(2, rank)


@pytest.mark.slow
def test_hybrideps_buffer_fits_whichever_model_runs_first():
    def rank():
        setup = Setup(ep=4, run=HYBRIDEP)
        ext.apply_patches(TOKENS)
        wanted = outcome(setup, 0)  # makes a buffer without spare slots
        training.assert_close(outcome(setup, 1, lambda _: outcome(setup, 0)), wanted)

    ranks.run(4, rank)


def recipes():
    """How many public recipes have each combination of settings, with EP cut to 4."""
    counts = Counter()
    for recipe in json.loads((DATA / "recipes.json").read_text()):
        settings = recipe["config"] | {"lora": recipe["lora_on_experts"]}
        settings["ep"] = min(settings.pop("expert_model_parallel_size"), 4)
        counts[json.dumps(settings, sort_keys=True)] += recipe["count"]
    return [(json.loads(settings), count) for settings, count in counts.items()]


def setup_of(recipe):
    settings = {key: value for key, value in recipe.items() if not key.startswith("fp8")}
    ep, change = settings.pop("ep"), adapters.per_expert if settings.pop("lora") else None
    if settings.get("recompute_granularity") == "full":
        settings |= layouts.FULL
    shape = {"num_layers": 2, "moe_layer_freq": [0, 1]}
    return Setup(ep=ep, model=shape, run=settings, change=change)


CAPACITY = "moe_expert_capacity_factor"
WITH_FP8 = [pair for pair in recipes() if "fp8" in pair[0]]
ON_A_CPU = [pair for pair in recipes() if not pair[0].keys() & {"fp8", CAPACITY}]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [recipe for recipe, _ in ON_A_CPU])
def test_a_recipe_trains_as_it_does_without_balancing(recipe, one_nvlink_domain):
    setup = setup_of(recipe)
    checks.assert_balanced(ranks.run(setup.world, checks.balancing_changes_nothing, setup)[0])


def test_the_other_recipes_get_replicas_or_an_error_at_attach():
    """FP8 needs a GPU, so it is set after Megatron's check for its library, and nothing runs."""

    def rank():
        ext.apply_patches(TOKENS)
        for recipe, _ in WITH_FP8:
            [model] = models.build(setup_of(recipe))
            vars(model.config).update(fp8=recipe["fp8"], fp8_recipe=recipe["fp8_recipe"])
            ext.attach(model)
            assert model.decoder.layers[1].mlp.token_dispatcher.num_local_experts == 3
        with pytest.raises(ext.MoeExtError, match=CAPACITY):
            ext.attach(models.build(setup_of(dropping | {CAPACITY: float(dropping[CAPACITY])})))

    [(dropping, count)] = [pair for pair in recipes() if CAPACITY in pair[0]]
    assert [sum(n for _, n in part) for part in (ON_A_CPU, WITH_FP8)] + [count] == [190, 7, 1]
    ranks.run(4, rank)


def test_fp8_replicas_never_use_a_cached_weight():
    """Transformer Engine's layers read this from their config when they are built."""

    def rank():
        built_with, init = [], adapters.GroupedLinear.__init__

        def noting(self, count, *sizes, config, **settings):
            built_with.append((count, config.disable_parameter_transpose_cache))
            init(self, count, *sizes)

        ext.apply_patches(TOKENS)
        adapters.GroupedLinear.__init__ = noting
        ext.attach(models.build(Setup(ep=2, change=adapters.grouped)))
        return set(built_with)

    assert ranks.run(2, rank) == [{(4, False), (1, True)}] * 2


def test_what_cannot_be_balanced_is_named_at_attach():
    def rank():
        me = torch.distributed.get_rank()
        for config, settings, late, message in [
            ({"near_link_mb_s": 0}, {}, {}, "near_link_mb_s is 0"),
            ({"far_link_mb_s": -5}, {}, {}, "far_link_mb_s is -5"),
            ({"near_link_mb_s": 10 + me}, {}, {}, "near_link_mb_s differs between ranks"),
            ({"replica_memory_mb": 1}, {"moe_ffn_hidden_size": 512}, {}, "Give at least 2"),
            ({}, HYBRIDEP, {}, "5 slots per rank, but HybridEP"),
            ({"spare_experts_per_rank": 125}, layouts.FLEX, {}, "DeepEP takes at most 128"),
            ({}, {}, {"fp8": "hybrid", "fp8_recipe": "delayed"}, "fp8_recipe=delayed"),
            ({}, {}, {"fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param": True}, "fp8_param"),
            ({}, layouts.FLEX, {"moe_flex_dispatcher_backend": "ncclep"}, "ncclep"),
        ]:
            [model] = models.build(Setup(ep=2, run=settings))
            vars(model.config).update(late)
            with pytest.raises(ext.MoeExtError, match=message):
                ext.apply_patches(TOKENS | config)
                ext.attach(model)

    ranks.run(2, rank)
