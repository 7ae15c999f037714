"""Whether a replica computes what its expert does. It gets the parameters, and nothing else."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator

from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import Tensor, nn

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.model import Topology, gather_objects

# The expert's number in a parameter name of SequentialMLP, then of TEGroupedMLP.
_EXPERT = re.compile(r"(?<=^local_experts\.)\d+|(?:(?<=\.weight)|(?<=\.bias))\d+$")
_ADAPTER_SETTING = re.compile("scal|alpha|adapter|^enabled$")
_MOST_PARAMETERS = 57  # of one expert: ranks exchange a bit for each
# What is around the whole module sees the replicas' tokens too. `Dispatch` watches that.
_AROUND = [("experts", kind) for kind in ("a hook", "its own forward", "its own __getstate__")]


def by_expert(experts: nn.Module, count: int) -> list[dict[str, Tensor]]:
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


def _own_functions(owner: object) -> Iterator[tuple[str, object]]:
    """The methods that this instance overrides, and its activation, each with its identity."""
    for key, value in vars(owner).items():
        if callable(value) and (key.endswith("_func") or hasattr(type(owner), key)):
            yield f"its own {key}", getattr(value, "__code__", None) or str(value)


def _behaviour(experts: nn.Module) -> Iterator[tuple[str, str, object]]:
    """What decides the result, weights aside: (module's name, kind, identity)."""
    for name, module in experts.named_modules(prefix="experts"):
        yield name, "another class", type(module)
        if vars(module).get("config", experts.config) is not experts.config:
            yield name, "a config of its own", None
        for kind, identity in _own_functions(module):
            yield name, kind, identity
        for hook in internals.users_hooks(module):
            yield name, "a hook", getattr(hook, "__code__", type(hook))
        for key, _ in module.named_buffers(recurse=False):
            yield name, f"the buffer {key}", None


class Original:
    """A layer's experts as `attach` found them, beside a `stock` module of the same kind.

    Attributes:
        addition: Something that a user has put on the layer, and that a replica would lack.
        kinds: The names, types and shapes that an expert's parameters come with.
    """

    def __init__(self, layer: MoELayer, stock: nn.Module, adapted: bool) -> None:
        self._layer, self._adapted, self.number = layer, adapted, layer.layer_number - 1
        self.changed_message = (
            f"Balancing cannot replicate the experts of layer {self.number}: their parameters, "
            "modules, hooks, forward or dispatcher were changed after attach(). Attach last, or "
            "set spare_experts_per_rank=0."
        )
        self.kinds = {
            tuple(f"{_EXPERT.sub('', name, 1)} {p.dtype} {p.shape}" for name, p in expert.items())
            for expert in by_expert(layer.experts, layer.num_local_experts)
        }
        known = {(re.sub(r"\.\d+", "", name), *rest) for name, *rest in _behaviour(stock)}
        # Adapters are compared by their traits. Hooks and buffers might differ unseen.
        allowed = ("another class", "a config of its own") if adapted else ()
        found = [f"token_dispatcher has {k}" for k, _ in _own_functions(layer.token_dispatcher)] + [
            f"{name} has {kind}"
            for name, kind, identity in _behaviour(layer.experts)
            if (re.sub(r"\.\d+", "", name), kind, identity) not in known and kind not in allowed
        ]
        self.addition, self._attached = next(iter(found), None), self._state()

    def _state(self) -> list[object]:
        experts = self._layer.experts
        inner = [item for item in _behaviour(experts) if item[:2] not in _AROUND]
        return [id(experts), *map(id, experts.parameters()), *inner]

    def has_changed(self) -> bool:
        return self._state() != self._attached

    def traits(self) -> list[tuple[str, str]]:
        """With adapters, each module's name and what must be alike in all experts of all ranks."""
        experts = self._layer.experts

        def describe(module: nn.Module) -> str:
            numbers = {
                key: value
                for key, value in vars(module).items()
                if isinstance(value, float)
                or (isinstance(value, int | dict) and _ADAPTER_SETTING.search(key))
            }
            own_config = vars(module).get("config", experts.config) is not experts.config
            return repr((type(module).__qualname__, own_config, numbers))

        modules = experts.named_modules(prefix="experts") if self._adapted else ()
        return [(re.sub(r"(?<=local_experts\.)\d+", "N", name), describe(m)) for name, m in modules]


def exact_layers(layers: dict[int, Original], topology: Topology) -> list[int]:
    """The keys of the layers in which a replica is exact on every rank. Collective."""
    mine = {key: (layer.addition, layer.kinds, layer.traits()) for key, layer in layers.items()}
    everyones, reasons = gather_objects(mine, topology.groups.tp_dp_cp), {}
    with topology.failing_together():
        for key, layer in layers.items():
            additions, kinds, traits = zip(*(theirs[key] for theirs in everyones), strict=True)
            first, *others = set().union(*kinds)
            if others or len(first) > _MOST_PARAMETERS:
                raise MoeExtError(
                    f"Balancing cannot replicate the experts of layer {layer.number}: their "
                    f"parameters differ, or number over {_MOST_PARAMETERS} each. Give all experts "
                    "the same adapters, or set spare_experts_per_rank=0."
                )
            names = Counter(name for name, _ in sorted(set().union(*traits)))
            unlike = [
                f"some expert's {n} has its own class or scale" for n in names if names[n] > 1
            ]
            if reason := next(filter(None, [*additions, *unlike]), None):
                reasons[layer.number] = reason
    if reasons:
        warnings.warn(
            f"Layers {list(reasons)} are not balanced: {reasons[min(reasons)]}, which a replica on "
            "another rank would lack. Remove it, or set spare_experts_per_rank=0.",
            MoeExtWarning,
            stacklevel=2,
        )
    return [key for key, layer in layers.items() if layer.number not in reasons]
