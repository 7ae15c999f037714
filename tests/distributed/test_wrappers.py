"""What users put on or around the experts, routers and layers."""

import functools
import warnings

from tests.support import checks, layouts, models, oracle, ranks, training

# isort: split
import pytest
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from tests.support.models import Setup


def quantize(tensor):
    return tensor + ((tensor * 2).round() / 2 - tensor).detach()


def hook_on_each_linear(layer):
    for expert in layer.experts.local_experts:
        expert.linear_fc1.register_forward_pre_hook(lambda _, args: quantize(args[0]))


def hook_on_one_rank(layer):
    if dist.get_rank() == 0:
        layer.experts.local_experts[0].register_forward_hook(lambda *call: (call[2][0] * 2, None))


def backward_hook(layer):
    for expert in layer.experts.local_experts:
        expert.linear_fc2.register_full_backward_hook(lambda _, inputs, __: (inputs[0] / 2,))


def own_forward(layer):
    for expert in layer.experts.local_experts:
        forward = expert.linear_fc2.forward
        expert.linear_fc2.forward = lambda hidden, forward=forward: forward(quantize(hidden))


def other_activation(layer):
    for expert in layer.experts.local_experts:
        expert.config = models.TransformerConfig(
            **Setup().settings | {"activation_func": torch.tanh}
        )


def other_class(layer):
    class Halved(type(layer.experts.local_experts[0])):
        def forward(self, hidden, probs):
            return super().forward(hidden, probs / 2)

    for expert in layer.experts.local_experts:
        expert.__class__ = Halved


def scale_by_expert(layer):
    def hook(_, args):
        tokens, counts, _ = args
        return tokens * torch.arange(1, 1 + len(counts)).repeat_interleave(counts)[:, None], *args[
            1:
        ]

    layer.experts.register_forward_pre_hook(hook)


def normalize_in_place(layer):
    def hook(_, args, output):
        output[0].div_(output[0].detach().abs().sum() + 1)

    layer.experts.register_forward_hook(hook)


ON_THE_EXPERTS = [
    hook_on_each_linear,
    hook_on_one_rank,
    backward_hook,
    own_forward,
    other_activation,
    other_class,
    scale_by_expert,
    normalize_in_place,
]


def build(setup):
    ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
    model = models.with_ddp(models.build(setup), setup)
    return model, model[0].module.decoder.layers[2].mlp


def train(model, moe, setup):
    batches = training.micro_batches(training.samples(setup), setup)
    training.forward_backward(model, batches, training.replaying(moe))
    return training.gradients(model, setup)


def on_the_dispatcher(layer):
    combine = layer.token_dispatcher.combine_postprocess
    layer.token_dispatcher.combine_postprocess = lambda output: quantize(combine(output))


@pytest.mark.parametrize("change", [*ON_THE_EXPERTS, on_the_dispatcher])
def test_changed_experts_get_no_replicas(change):
    def rank():
        setup = Setup(ep=2)
        model, layer = build(setup)
        change(layer)
        moe = ext.attach(model)
        unbalanced = train(model, moe, setup)
        moe.detach()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            moe = ext.attach(model, spare_experts_per_rank=1)
        training.assert_close(train(model, moe, setup), unbalanced)
        assert any("Layers [2] are not balanced" in str(item.message) for item in caught)
        checks.assert_balanced(moe.last_report.metrics())  # in the other layers

    ranks.run(2, rank)


@pytest.mark.parametrize("change", ON_THE_EXPERTS)
def test_experts_changed_after_attach_stop_every_rank(change):
    def rank():
        setup = Setup(ep=2, dp=2 if change is hook_on_one_rank else 1)
        model, layer = build(setup)
        moe = ext.attach(model, spare_experts_per_rank=1)
        train(model, moe, setup)
        change(layer)
        with pytest.raises(ext.MoeExtError, match=r"layer 2: .* after attach"):
            train(model, moe, setup)

    ranks.run(4 if change is hook_on_one_rank else 2, rank, timeout=60)


def test_a_forward_that_replaces_ours_stops_every_rank():
    """As slime's DeepGEMM forward does."""

    def rank():
        setup = Setup(ep=2)
        model, layer = build(setup)
        moe = ext.attach(model, spare_experts_per_rank=1)
        ours = layer.experts.forward
        layer.experts.forward = functools.wraps(ours)(lambda *args: ours(*args))
        train(model, moe, setup)
        layer.experts.forward = functools.partial(type(layer.experts).forward, layer.experts)
        with pytest.raises(ext.MoeExtError, match=r"layer 2: .* after attach"):
            train(model, moe, setup)

    ranks.run(2, rank, timeout=60)


def test_hooks_around_the_experts_may_watch():
    def rank():
        setup, seen = Setup(ep=2), []
        model, layer = build(setup)
        moe = ext.attach(model, spare_experts_per_rank=1)
        before = train(model, moe, setup)
        layer.experts.register_full_backward_hook(lambda *_: seen.append("backward"))
        layer.experts.register_forward_hook(lambda *_: seen.append("forward"))
        training.assert_close(train(model, moe, setup), before)
        assert seen == ["forward", "backward"] * 2

    ranks.run(2, rank)


def test_replicas_follow_a_config_that_changes_after_attach():
    def rank():
        setup, found = Setup(ep=2), []
        for spares in (0, 1):
            model, layer = build(setup)
            moe = ext.attach(model, spare_experts_per_rank=spares)
            layer.experts.config.activation_func_clamp_value = 0.1
            found.append(train(model, moe, setup))
        training.assert_close(*found)

    ranks.run(2, rank)


class RouterLora(torch.nn.Module):
    """Like the adapters of PEFT libraries, it has no config and skips the router's forward."""

    def __init__(self, router):
        super().__init__()
        self.inner = router
        generator = torch.Generator().manual_seed(router.layer_number)
        self.down = torch.nn.Parameter(torch.randn(32, 2, generator=generator) / 6)
        self.up = torch.nn.Parameter(torch.randn(2, 8, generator=generator))

    def forward(self, hidden, *args, **kwargs):
        logits = self.inner.gating(hidden) + hidden @ self.down @ self.up
        return self.inner.routing(logits, *args, **kwargs)


class Passing(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def add_lora(model):
    for layer in model.decoder.layers:
        if hasattr(layer.mlp, "router"):
            layer.mlp.router = RouterLora(layer.mlp.router)


def add_lora_in_a_wrapper(model):
    add_lora(model)
    for layer in model.decoder.layers:
        if hasattr(layer.mlp, "router"):
            layer.mlp.router = Passing(layer.mlp.router)


@pytest.mark.parametrize(
    ("setup", "spares"),
    [
        (Setup(change=add_lora), 0),
        (Setup(pp=2, ep=2, run=layouts.FULL, change=add_lora_in_a_wrapper), 1),
    ],
    ids=["lora", "twice-wrapped"],
)
def test_a_router_inside_wrappers_equals_one_rank(setup, spares):
    assert any(name.endswith(".down") for name in oracle.reference(setup).gradients)
    oracle.check_replay(setup, spares)


def test_wrappers_around_layers_and_ones_added_after_attach():
    def rank():
        setup = Setup(ep=2, run=layouts.SELECTIVE)
        ext.apply_patches(training.UNCHECKED | {"balance_for": "tokens"})
        [plain], [model] = models.build(setup), models.build(setup)
        add_lora(plain)
        layers = model.decoder.layers
        layers[1].mlp, layers[2] = Passing(layers[1].mlp), Passing(layers[2])
        handles = [ext.attach(plain), ext.attach(model, spare_experts_per_rank=1)]
        for layer in (layers[1].mlp.inner, layers[2].inner.mlp, layers[3].mlp):
            layer.router = RouterLora(layer.router)
        batch, found = training.micro_batches(training.samples(setup), setup)[0], []
        for module, moe in zip([plain, model], handles, strict=True):
            with moe.step(), moe.replay(batch.routes):
                output = module(**batch.inputs)
            (output * batch.mask).sum().backward()
            found.append({n.replace("inner.", ""): p.grad for n, p in module.named_parameters()})
        training.assert_close(*found)

    ranks.run(2, rank)
