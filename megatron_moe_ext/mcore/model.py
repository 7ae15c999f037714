"""A model's chunks, MoE layers, routers and process groups. Nothing here changes after `attach`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.moe.router import Router
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.unsupported import unknown_row_order
from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.columns import layer_columns
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, stored

T = TypeVar("T")

# With these, the hidden states of padding reach a loss, a scale or a statistic.
_SEE_PADDING = (
    "moe_z_loss_coeff moe_aux_loss_coeff mtp_num_layers qk_clip log_max_attention_logit "
    "fp8 fp4 quant_recipe"
)
# These have no loss of their own, unlike sparse attention with its indexer.
_PLAIN_VARIANTS = (None, "gated_delta_net", "gdn")
_PLAIN_PATTERN = set("MG*+-E|")


def language_models(model: nn.Module | Sequence[nn.Module]) -> list[GPTModel]:
    """For each VPP chunk, the module inside any wrappers that owns an MoE decoder.

    Empty for a dense model. MTP layers and vision towers are outside that decoder.
    """
    found = []
    for chunk in model if isinstance(model, Sequence | nn.ModuleList) else [model]:
        if not isinstance(chunk, nn.Module):
            raise MoeExtError(f"Expected a model or a list of its chunks, got {type(chunk)}.")
        owners = list(_owners(chunk))
        if len({owner.decoder for owner in owners}) > 1:
            raise MoeExtError("This module holds several MoE decoders. Attach each on its own.")
        found += owners[:1]
    return found


def _owners(module: nn.Module) -> Iterator[GPTModel]:
    children = dict(module.named_children())
    if getattr(getattr(children.get("decoder"), "config", None), "num_moe_experts", None):
        yield module
    else:
        for child in children.values():
            yield from _owners(child)


def ddp_settings(model: nn.Module | Sequence[nn.Module]) -> dict[str, object]:
    """The config of the DDP or FSDP around `model`. Empty if it has none."""
    chunk = model[0] if isinstance(model, Sequence) else model
    configs = (vars(module).get("ddp_config") for module in chunk.modules())
    return next((vars(config) for config in configs if config is not None), {})


def _inside(module: nn.Module, kind: type[T]) -> list[T]:
    """The innermost modules of this kind, whatever has been wrapped around them."""
    found = [inner for child in module.children() for inner in _inside(child, kind)]
    return list(dict.fromkeys(found)) or ([module] if isinstance(module, kind) else [])


def _alternates(decoder: TransformerBlock) -> bool:
    """Whether this is a `HybridModel` stack in which every second layer is a feed-forward one."""
    kinds = getattr(decoder, "layer_type_list", None)
    numbers = (
        next(part.layer_number for part in layer.modules() if hasattr(part, "layer_number"))
        for layer in decoder.layers
    )
    return kinds is not None and all(
        (kind in "E-") == (number % 2 == 0) for kind, number in zip(kinds, numbers, strict=True)
    )


def _is_nemotron(decoder: TransformerBlock) -> bool:
    """Nemotron-H counts each letter of its pattern as a layer, even where they alternate.

    The Mamba models that count pairs, Jamba and Granite, differ from it in having gated experts.
    """
    return "M" in getattr(decoder, "layer_type_list", ()) and not decoder.config.gated_linear_unit


def gather_objects(item: T, group: dist.ProcessGroup) -> list[T]:
    items = [None] * group.size()
    dist.all_gather_object(items, item, group=group)
    return cast(list[T], items)


class ConfigView:
    """Reads like `config`, also after it changes, except for the given settings."""

    def __init__(self, config: TransformerConfig, **settings: object) -> None:
        vars(self).update(settings, _config=config)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_config"), name)


@dataclass(frozen=True)
class Topology:
    """What all ranks of one model agree on, and this rank's groups."""

    shape: ModelShape
    # As an engine numbers the layers. `HybridModel` may split each of them in two.
    engine_shape: ModelShape
    groups: ProcessGroupCollection
    num_chunks: int  # over the whole pipeline
    # Without a step, a forward can be sure only of the ranks of its own pipeline stage.
    one_stage: bool = False

    @classmethod
    def gather(cls, owners: Sequence[GPTModel]) -> "Topology":
        """Collective over the pipeline."""
        groups = ProcessGroupCollection.use_mpu_process_groups()
        vars(groups).update(
            (name, group)
            for name, group in vars(getattr(owners[0], "pg_collection", None) or groups).items()
            if group is not None
        )
        layers = [layer for owner in owners for layer in _inside(owner.decoder, BaseMoELayer)]
        split = all(_alternates(owner.decoder) for owner in owners)
        split = split and not any(_is_nemotron(owner.decoder) for owner in owners)
        stages = gather_objects(([layer.layer_number - 1 for layer in layers], split), groups.pp)
        numbers = sorted(number for stage, _ in stages for number in stage)
        if not numbers:
            raise MoeExtError("The model has no MoE layer. Check moe_layer_freq.")
        config = owners[0].decoder.config
        sizes = config.num_moe_experts, config.moe_router_topk
        shape = engine_shape = ModelShape(config.num_layers, tuple(numbers), *sizes)
        if all(split for _, split in stages):
            halves = tuple(number // 2 for number in numbers)
            engine_shape = ModelShape((config.num_layers + 1) // 2, halves, *sizes)
        return cls(shape, engine_shape, groups, groups.pp.size() * len(owners))

    @property
    def is_first_rank(self) -> bool:
        return all(group.rank() == 0 for group in self.all_ranks)

    @property
    def all_ranks(self) -> list[dist.ProcessGroup]:
        """A reduction over each of these in turn covers the whole model."""
        groups = [self.groups.tp_dp_cp] + [self.groups.pp] * (not self.one_stage)
        return [group for group in groups if group.size() > 1]

    def everyones(self, item: T) -> list[T]:
        """Each rank's item. Collective."""
        items = [item]
        for group in self.all_ranks:
            items = [item for some in gather_objects(items, group) for item in some]
        return items

    def first_error(self, message: str | None) -> str | None:
        """The first of all ranks' messages. Collective."""
        for group in self.all_ranks:
            message = next(filter(None, gather_objects(message, group)), None)
        return message

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise one rank's error on all of them, where the others would hang. Collective."""
        try:
            yield
        except Exception as error:
            self.first_error(str(error) if isinstance(error, MoeExtError) else repr(error))
            raise
        if message := self.first_error(None):
            raise MoeExtError(message)


def route_columns(
    routes: Sequence[Routes | None], topology: Topology, ordinals: list[int] | None = None
) -> list[list[int]]:
    """Check the routes, and give for each the places of the MoE layers on its layer axis.

    With `ordinals` it gives those layers alone, which the routes must not lack.
    """
    columns: list[list[int]] = []
    for i, item in enumerate(routes):
        if item is None:
            columns.append(list(ordinals or ()))
            continue
        by_megatron = stored(item).shape[1] == topology.shape.num_layers
        shape = topology.shape if by_megatron else topology.engine_shape
        every = layer_columns(shape, item, f"Sequence {i}")
        columns.append(list(every) if ordinals is None else [every[m] for m in ordinals])
        if ordinals and (lacking := absent_layers(item).intersection(columns[-1])):
            layer = topology.engine_shape.moe_layers[every.index(min(lacking))]
            raise MoeExtError(
                f"Sequence {i} lacks layer {layer}: its routes were recorded or loaded for "
                "another pipeline stage or chunk. Complete them with moe.gather(), passing the "
                "recording of every chunk."
            )
    return columns


@dataclass(frozen=True)
class Place:
    """Where an MoE layer stands in the whole model. All count from 0."""

    number: int  # among all layers
    ordinal: int  # among the MoE layers
    # Hash routing is a function of the token id, and the engines return nothing for it.
    hashed: bool
    position: int  # of the entry of `decoder.layers` that holds it
    sends_at: int  # the position of its attention, which in a `HybridModel` is the one before


def _is_hashed(router: Router) -> bool:
    """miles' fork has no `is_hash_layer`, only the table from token ids to experts."""
    return getattr(router, "is_hash_layer", getattr(router, "tid2eid", None) is not None)


@dataclass(frozen=True)
class Layer:
    place: Place
    module: BaseMoELayer
    # An adapter library may keep a second copy of the router, and call one of the two.
    routers: list[Router]


@dataclass(frozen=True)
class Chunk:
    """One VPP chunk on this rank. Its MoE layers are indexed from 0."""

    number: int  # in the order in which a micro-batch passes the pipeline's chunks
    owner: GPTModel
    decoder: TransformerBlock
    layers: list[Layer]
    configs: list[TransformerConfig]  # a `HybridModel` has one for each layer
    causal: bool
    # By a micro-batch's first sample, this chunk's share of its routes, for as long as that lives.
    cuts: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def find(cls, number: int, owner: GPTModel, shape: ModelShape) -> "Chunk":
        decoder, layers = owner.decoder, []
        for position, block in enumerate(decoder.layers):
            for module in _inside(block, BaseMoELayer):
                at, routers = module.layer_number - 1, _inside(module.router, Router)
                if not routers:
                    raise MoeExtError(
                        f"Layer {at} has a {type(module.router).__name__}, which neither is "
                        "nor holds one of Megatron's routers. Derive it from Router."
                    )
                hashed = _is_hashed(routers[0])
                sends_at = max(position - hasattr(decoder, "layer_type_list"), 0)
                place = Place(at, shape.moe_layers.index(at), hashed, position, sends_at)
                layers.append(Layer(place, module, routers))
        parts = [decoder, *(layer.module for layer in layers)]
        configs = list({id(part.config): part.config for part in parts}.values())
        masks = {getattr(part, "attn_mask_type", None) for part in decoder.modules()} - {None}
        causal = all("causal" in str(mask) for mask in masks)
        return cls(number, owner, decoder, layers, configs, causal)

    def unsupported(self, shape: ModelShape) -> Iterator[str]:
        """What the plugin cannot run with, and no single config shows."""
        sizes = {(config.num_moe_experts, config.moe_router_topk) for config in self.configs}
        if sizes != {(shape.num_experts, shape.topk)}:
            yield (
                "megatron-moe-ext cannot run with a num_moe_experts or moe_router_topk that "
                "differs between layers."
            )
        yield from unknown_row_order(self.decoder, [layer.place.position for layer in self.layers])

    @property
    def ignores_padding(self) -> bool:
        """Whether the experts of the padding behind a sequence can change only the expert bias."""
        names = _SEE_PADDING.split()
        if not self.causal or any(getattr(c, n, None) for c in self.configs for n in names):
            return False
        if any(c.experimental_attention_variant not in _PLAIN_VARIANTS for c in self.configs):
            return False
        # The whole model's pattern, since a later stage gets this one's padding.
        for name in ("hybrid_layer_pattern", "hybrid_override_pattern"):
            if pattern := getattr(self.owner, name, None):
                return set(pattern) <= _PLAIN_PATTERN
        return not any(config.is_hybrid_model for config in self.configs)
