"""Running one layer's home experts, and the replicas in its spare slots.

A replica gets its expert's parameters and nothing else. Plain experts run it in a second, stock
module. Experts with adapters run it themselves, in the place that it has at home.

Shapes: n home experts and S spare slots per rank.
"""

import copy
import re
from collections.abc import Callable, Iterator

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.micro_batch import MicroBatch
from megatron_moe_ext.mcore.model import ConfigView
from megatron_moe_ext.mcore.replicas.backward import Passage
from megatron_moe_ext.mcore.replicas.plans import Plans
from megatron_moe_ext.mcore.replicas.pool import Pool

Output = tuple[Tensor, Tensor | None]
# The expert's number in a parameter name of SequentialMLP, then of TEGroupedMLP.
_EXPERT = re.compile(r"(?<=^local_experts\.)\d+|(?:(?<=\.weight)|(?<=\.bias))\d+$")
# A replica's weights have no main_grad, and Transformer Engine must not keep their FP8 form.
_FOR_REPLICAS = {
    "gradient_accumulation_fusion": False,
    "fuse_wgrad_accumulation": False,
    "disable_parameter_transpose_cache": True,
}
_MOST_PARAMETERS = 60  # of one expert: ranks exchange a bit for each


def _by_expert(experts: nn.Module, count: int) -> list[dict[str, Tensor]]:
    """Each local expert's parameters by name. An adapter for all of them belongs to each."""
    found: list[dict[str, Tensor]] = [{} for _ in range(count)]
    for name, parameter in experts.named_parameters(remove_duplicate=False):
        if not name.startswith(("local_experts.", "linear_fc")):
            raise MoeExtError(
                f"Balancing cannot replicate {type(experts).__name__}.{name}, which belongs to no "
                "expert's linear layers. Use SequentialMLP or TEGroupedMLP, and put adapters on "
                "their linear_fc1 and linear_fc2."
            )
        if type(parameter) is not nn.Parameter or hasattr(parameter, "__fsdp_param__"):
            raise MoeExtError(
                f"Balancing cannot replicate {name}, which is sharded by FSDP or quantized "
                "(fp8_param). Use Megatron's DistributedDataParallel with bf16 parameters, or "
                "spare_experts_per_rank=0."
            )
        number = _EXPERT.search(name)
        for expert in found[int(number[0]) : int(number[0]) + 1] if number else found:
            expert[name] = parameter
    return found


def _kinds(expert: dict[str, Tensor]) -> list[str]:
    return [f"{_EXPERT.sub('', name, 1)} {p.dtype} {p.shape}" for name, p in expert.items()]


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


def own_functions(owner: object) -> Iterator[tuple[str, object]]:
    """The methods that this instance overrides, and its activation, each with its identity."""
    for key, value in vars(owner).items():
        if callable(value) and (key.endswith("_func") or hasattr(type(owner), key)):
            yield key, getattr(value, "__code__", None) or str(value)


def _behaviour(experts: nn.Module) -> Iterator[tuple[str, str, object]]:
    """What decides the result, weights aside: (module's name, kind, identity)."""
    for name, module in experts.named_modules(prefix="experts"):
        yield name, "another class", type(module)
        if vars(module).get("config", experts.config) is not experts.config:
            yield name, "a config of its own", None
        for key, identity in own_functions(module):
            yield name, f"its own {key}", identity
        for hook in internals.users_hooks(module):
            yield name, "a hook", getattr(hook, "__code__", type(hook))
        for key, _ in module.named_buffers(recurse=False):
            yield name, f"the buffer {key}", None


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
    """One layer's experts on this rank.

    Attributes:
        home: Each home expert's parameters.
        kinds: Their names, types and shapes, which all experts of the layer must share.
    """

    pool: Pool

    def __init__(
        self, layer: MoELayer, index: int, spares: int, groups: ProcessGroupCollection
    ) -> None:
        self._layer, self._index = layer, index
        self.module: nn.Module = layer.experts
        self._spare = _stock_experts(layer, spares, groups)
        home = _by_expert(self.module, layer.num_local_experts)
        spare = _by_expert(self._spare, spares)
        self.kinds = _kinds(home[0])
        if any(_kinds(expert) != self.kinds for expert in home) or len(home[0]) > _MOST_PARAMETERS:
            raise MoeExtError(
                f"Balancing cannot replicate the experts of layer {layer.layer_number - 1}: they "
                f"differ from each other, or have over {_MOST_PARAMETERS} parameters each. Give "
                "all the same adapters, or set spare_experts_per_rank=0."
            )
        self.home = [list(expert.values()) for expert in home]
        self._names = [list(expert) for expert in home]
        shapes = [{name: p.shape for name, p in part[0].items()} for part in (home, spare)]
        self._adapted = shapes[0] != shapes[1]
        self._holders = [m for m in self.module.modules() if list(m.parameters(recurse=False))]
        self._spare_names = [name for expert in spare for name in expert]
        for parameter in self._spare.parameters():
            parameter.data = parameter.new_empty(0)
        built_with = self._spare.config
        config = ConfigView(layer.experts.config, **_FOR_REPLICAS)
        for module in self._spare.modules():
            if vars(module).get("config") is built_with:
                vars(module)["config"] = config
        self._attached = self._inner_state()

    def addition(self) -> str | None:
        """Something on the home experts that a replica would lack."""

        def describe(experts: nn.Module) -> dict[tuple[str, str, object], str]:
            return {
                (re.sub(r"\.\d+", "", name), kind, identity): f"{name} has {kind}"
                for name, kind, identity in _behaviour(experts)
            }

        stock = describe(self._spare)
        # Adapters are compared by their traits. Hooks and buffers might differ unseen.
        allowed = ("another class", "a config of its own") if self._adapted else ()
        found = describe(self.module).items()
        return next(
            (text for key, text in found if key not in stock and key[1] not in allowed), None
        )

    def traits(self) -> set[tuple[str, str]]:
        """With adapters, each module's name and what must be alike in all experts of all ranks."""

        def describe(module: nn.Module) -> str:
            numbers = {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, float)
                or (isinstance(value, int | dict) and re.search("scal|alpha", key))
            }
            own_config = vars(module).get("config", self.module.config) is not self.module.config
            return repr((type(module).__qualname__, own_config, numbers))

        modules = self.module.named_modules(prefix="experts") if self._adapted else ()
        return {(re.sub(r"(?<=local_experts\.)\d+", "N", name), describe(m)) for name, m in modules}

    def _inner_state(self) -> list[object]:
        """What is around the whole module sees the replicas' tokens too, so it is left out."""
        around = [
            ("experts", kind) for kind in ("a hook", "its own forward", "its own __getstate__")
        ]
        inner = [item for item in _behaviour(self.module) if item[:2] not in around]
        return [id(self._layer.experts), *map(id, self.module.parameters()), *inner]

    def has_changed(self) -> bool:
        return self._inner_state() != self._attached

    def trainable_bits(self) -> int:
        columns = zip(*self.home, strict=True)
        return sum(any(p.requires_grad for p in ps) << place for place, ps in enumerate(columns))

    def has_plain_gradients(self) -> bool:
        """Whether each gradient goes into DDP's `main_grad`, with no hook to see it on the way."""
        trainable = (p for expert in self.home for p in expert if p.requires_grad)
        return all(
            hasattr(p, "main_grad") and not internals.has_gradient_hooks(p) for p in trainable
        )

    def send(self, micro_batch: MicroBatch) -> None:
        """Start the weights' way to this layer's replicas, unless they have left. Collective."""
        # Every rank waits here whatever its plan, which keeps DDP's collectives in one order.
        if self._index not in micro_batch[Plans].awaited:
            micro_batch[Plans].awaited.add(self._index)
            for module in self._holders:
                internals.await_parameters(module)
        if plan := micro_batch[Plans].by_layer.get(self._index):
            self.pool.fetch(plan)

    def run(
        self,
        micro_batch: MicroBatch | None,
        compute: Callable[..., Output],
        tokens: Tensor,
        counts: Tensor,
        probs: Tensor,
    ) -> Output:
        """`tokens` and `probs` come sorted by slot. `counts` is on the host.

        It is `[n + S]` if the layer has replicas, and `[n]` otherwise.
        """
        if micro_batch is None or (plan := micro_batch[Plans].by_layer.get(self._index)) is None:
            return compute(tokens, counts, probs)
        self.send(micro_batch)  # a recompute may start anywhere inside the layer
        passage = Passage(
            self.pool, plan, micro_batch[Plans].replicated_below(self._index), micro_batch.last
        )
        home_counts, spare_counts = counts.tensor_split([len(self.home)])
        mine = plan.replicas.mine if plan.replicas else []
        if mine:
            sizes = [sum(part.tolist()) for part in (home_counts, spare_counts)]
            (tokens, spare_tokens), (probs, spare_probs) = tokens.split(sizes), probs.split(sizes)
        output, bias = compute(passage.join(tokens, self.home), home_counts, probs)
        output, weights = passage.receive(output)
        if mine and self._adapted:
            parts = self._run_adapted(
                compute, mine, weights, spare_tokens, spare_counts, spare_probs
            )
            output = torch.cat([output, *parts])
        elif mine:
            output = torch.cat(
                [output, self._run_plain(weights, spare_tokens, spare_counts, spare_probs)]
            )
        if not (micro_batch.training or torch.is_grad_enabled()):
            self.pool.release(plan)
        return passage.leave(output), bias

    def _run_plain(self, weights: list[Tensor], *inputs: Tensor) -> Tensor:
        # An empty slot gets no token, so any weights of the right shape will do.
        named = {
            name: weights[place] if place < len(weights) else weights[place % len(weights)].detach()
            for place, name in enumerate(self._spare_names)
        }
        if self._spare.training != self.module.training:
            self._spare.train(self.module.training)
        return torch.func.functional_call(self._spare, named, inputs, tie_weights=False)[0]

    def _run_adapted(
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
