"""Running one layer's home experts, and the replicas in its spare slots.

Plain experts run a replica in a second, stock module. Experts with adapters run it themselves, in
the place that it has at home.

In the forward, `_Join` stands before the home experts and `_Receive` between them and the replicas.
So in backward, the replicas' gradient leaves before the home experts' backward begins. All ranks
pass these nodes at the same places between the dispatcher's collectives, replica or not.

Shapes: n home experts and S spare slots per rank.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.model import ConfigView
from megatron_moe_ext.mcore.replicas.exactness import by_expert
from megatron_moe_ext.mcore.replicas.pool import Plan, Pool
from megatron_moe_ext.mcore.replicas.transfer import add_to_main_grad, watch_accumulation

Output = tuple[Tensor, Tensor | None]
# A replica's weights have no main_grad, and Transformer Engine must not keep their FP8 form.
_FOR_REPLICAS = {
    "gradient_accumulation_fusion": False,
    "fuse_wgrad_accumulation": False,
    "disable_parameter_transpose_cache": True,
}


def _stock_experts(layer: MoELayer, spares: int, groups: ProcessGroupCollection) -> nn.Module:
    """The layer's kind of experts, S of them."""
    config = copy.copy(layer.config)
    config.perform_initialization = False
    vars(config).update(_FOR_REPLICAS)
    config.ffn_hidden_size = config.moe_ffn_hidden_size  # or SequentialMLP deep-copies the config
    spec = layer.submodules.experts
    if isinstance(spec, ModuleSpec):
        return build_module(spec, spares, config, pg_collection=groups)
    return spec(spares, config, pg_collection=groups)


class _Again(nn.Module):
    """Calls the home experts below their hooks, for `functional_call` to swap their weights."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, compute: Callable[..., Output], *inputs: Tensor) -> Tensor:
        settings = [
            (vars(module), key, vars(module)[key])
            for module in self.experts.modules()
            for key in _FOR_REPLICAS.keys() & vars(module).keys()
        ]
        try:
            for attributes, key, _ in settings:
                attributes[key] = _FOR_REPLICAS[key]
            return compute(*inputs)[0]
        finally:
            for attributes, key, value in settings:
                attributes[key] = value


class Experts:
    """One layer's experts on this rank. `home` holds each home expert's parameters."""

    pool: Pool

    def __init__(self, layer: MoELayer, spares: int, groups: ProcessGroupCollection) -> None:
        self.module: nn.Module = layer.experts
        self.spare = _stock_experts(layer, spares, groups)
        home, spare = by_expert(self.module, layer.num_local_experts), by_expert(self.spare, spares)
        self.home = [list(expert.values()) for expert in home]
        self._names = [list(expert) for expert in home]
        shapes = [{name: p.shape for name, p in part[0].items()} for part in (home, spare)]
        self.adapted = shapes[0] != shapes[1]
        self._holders = [m for m in self.module.modules() if list(m.parameters(recurse=False))]
        self._spare_names = [name for expert in spare for name in expert]
        for parameter in self.spare.parameters():
            parameter.data = parameter.new_empty(0)
        built_with, config = self.spare.config, ConfigView(layer.experts.config, **_FOR_REPLICAS)
        for module in self.spare.modules():
            if vars(module).get("config") is built_with:
                vars(module)["config"] = config

    def trainable_bits(self) -> int:
        columns = zip(*self.home, strict=True)
        return sum(any(p.requires_grad for p in ps) << place for place, ps in enumerate(columns))

    def has_plain_gradients(self) -> bool:
        """Whether each gradient goes into DDP's `main_grad`, with no hook to see it on the way."""
        trainable = (p for expert in self.home for p in expert if p.requires_grad)
        return all(
            hasattr(p, "main_grad") and not internals.has_gradient_hooks(p) for p in trainable
        )

    def send(self, plan: Plan) -> None:
        """Start the weights' way to this layer's replicas, unless they have left. Collective."""
        # Every rank waits here whatever its plan, which keeps DDP's collectives in one order.
        for module in () if plan.started else self._holders:
            internals.await_parameters(module)
        plan.started = True
        self.pool.fetch(plan)

    def run(
        self,
        plan: Plan,
        compute: Callable[..., Output],
        tokens: Tensor,
        counts: Tensor,
        probs: Tensor,
    ) -> Output:
        """`tokens` and `probs` come sorted by slot. `counts` is on the host.

        It is `[n + S]` if the layer has replicas, and `[n]` otherwise.
        """
        self.send(plan)  # a recompute may start anywhere inside the layer
        pool, replicas = self.pool, plan.replicas
        home_counts, spare_counts = counts.tensor_split([len(self.home)])
        if mine := replicas.mine if replicas else []:
            sizes = [sum(part.tolist()) for part in (home_counts, spare_counts)]
            (tokens, spare_tokens), (probs, spare_probs) = tokens.split(sizes), probs.split(sizes)
        trains = bool(plan.trainable) and torch.is_grad_enabled()
        # It puts the nodes on the backward path of a rank whose own experts are all frozen.
        anchor = tokens.new_empty(0).requires_grad_(trains)
        if trains:
            # DDP reduces a bucket once its gradients are complete, and expert-DP peers have other
            # plans. So every home gradient waits for this node, and views release them in order.
            own = list(dict.fromkeys(p for expert in self.home for p in expert if p.requires_grad))
            for parameter in own[:1]:
                watch_accumulation(parameter)
            tokens = _Join.apply(plan, own, anchor, tokens, *(p.view_as(p) for p in own))
        output, bias = compute(tokens, home_counts, probs)
        if replicas or (plan.last and plan.layer in pool.kept):
            output, *weights = _Receive.apply(pool, plan, anchor, output)
        if mine:
            inputs = weights, spare_tokens, spare_counts, spare_probs
            parts = self._adapted(compute, mine, *inputs) if self.adapted else self._plain(*inputs)
            output = torch.cat([output, *parts])

        def before_backward(_: Tensor) -> None:
            assert replicas is not None
            pool.fetch(plan)
            replicas.wait()

        if replicas and output.requires_grad:
            output.register_hook(before_backward)
        return output, bias

    def _plain(self, weights: list[Tensor], *inputs: Tensor) -> Iterator[Tensor]:
        # An empty slot gets no token, so any weights of the right shape will do.
        named = {
            name: weights[place] if place < len(weights) else weights[place % len(weights)].detach()
            for place, name in enumerate(self._spare_names)
        }
        if self.spare.training != self.module.training:
            self.spare.train(self.module.training)
        yield torch.func.functional_call(self.spare, named, inputs, tie_weights=False)[0]

    def _adapted(
        self,
        compute: Callable[..., Output],
        experts: list[int],
        weights: list[Tensor],
        tokens: Tensor,
        counts: Tensor,
        probs: Tensor,
    ) -> Iterator[Tensor]:
        """One call for each replica, since each brings its owner's copy of a shared adapter."""
        sizes, again, each = counts.tolist(), _Again(self.module), iter(weights)
        slots = zip(experts, tokens.split(sizes), probs.split(sizes), strict=False)
        for expert, its_tokens, its_probs in slots:
            place = expert % len(self.home)
            its_counts = counts.new_zeros(len(self.home))
            its_counts[place] = len(its_tokens)
            named = {f"experts.{name}": next(each) for name in self._names[place]}
            inputs = compute, its_tokens, its_counts, its_probs
            yield torch.func.functional_call(again, named, inputs, tie_weights=False)


class _Join(torch.autograd.Function):
    """Returned gradients that do not go into `main_grad` reach the parameters from here."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, own: list[Tensor], anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.plan, ctx.own = plan, own
        return inputs[0].detach()

    @staticmethod
    def backward(ctx: Any, for_tokens: Tensor) -> tuple[Tensor | None, ...]:
        sums: dict[Tensor, Tensor] = {}
        for parameter, gradient in ctx.plan.returning.take() if ctx.plan.returning else ():
            # With gradient accumulation fusion, DDP throws `.grad` away.
            if getattr(parameter, "grad_added_to_main_grad", False):
                add_to_main_grad(parameter, gradient)
            else:
                sums[parameter] = sums[parameter] + gradient if parameter in sums else gradient
        return None, None, None, for_tokens, *map(sums.get, ctx.own)


class _Receive(torch.autograd.Function):
    """Gives the home experts' `output`, and the parameters of this rank's replicas in turn."""

    @staticmethod
    def forward(ctx: Any, pool: Pool, plan: Plan, anchor: Tensor, output: Tensor) -> Any:
        ctx.pool, ctx.plan = pool, plan
        ctx.set_materialize_grads(False)  # a frozen weight's would be an expert's worth of zeros
        if plan.replicas is None:
            return (output.detach(),)
        pool.fetch(plan)
        weights, size = plan.replicas.weights(), len(plan.replicas.home[0])
        frozen = (w for place, w in enumerate(weights) if place % size not in plan.trainable)
        ctx.mark_non_differentiable(*frozen)
        return output.detach(), *weights

    @staticmethod
    def backward(ctx: Any, for_output: Tensor, *found: Tensor | None) -> tuple[Tensor | None, ...]:
        pool, plan = ctx.pool, ctx.plan
        pool.release(plan)
        # The weights go first: the layer below needs them sooner than DDP needs the gradients.
        if plan.below is not None:
            pool.fetch(plan.below)
        if plan.replicas is not None and plan.trainable:
            like = plan.replicas.home[0]
            gradients = [
                torch.zeros_like(like[place % len(like)]) if gradient is None else gradient
                for place, gradient in enumerate(found)
                if place % len(like) in plan.trainable
            ]
            pool.take_gradients(plan, gradients)
        if plan.last:
            pool.return_sums(plan.layer)
        return None, None, None, for_output
