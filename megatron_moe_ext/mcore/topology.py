"""Finding a model's decoders, MoE layers and process groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import BaseMoELayer

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.routes.model_shape import ModelShape
from megatron_moe_ext.routes.routes import Routes


def language_models(model: Any) -> list[Any]:
    """For each VPP chunk, the module inside any wrappers that owns an MoE decoder.

    Empty for a dense model. MTP layers and vision towers are outside that decoder.
    """
    found = []
    for chunk in model if isinstance(model, Sequence | torch.nn.ModuleList) else [model]:
        if not isinstance(chunk, torch.nn.Module):
            raise MoeExtError(f"Expected a model or a list of its chunks, got {type(chunk)}.")
        owners = list(_owners(chunk))
        if len({owner.decoder for owner in owners}) > 1:
            raise MoeExtError("This module holds several MoE decoders. Attach each on its own.")
        found += owners[:1]
    return found


def _owners(module: torch.nn.Module) -> Iterator[Any]:
    decoder = module._modules.get("decoder")
    if getattr(getattr(decoder, "config", None), "num_moe_experts", None):
        yield module
    else:
        for child in module.children():
            yield from _owners(child)


def moe_layers(decoder: Any) -> dict[int, Any]:
    """The decoder's MoE layers, by their place in the whole model, counted from 0."""
    layers = [module for module in decoder.modules() if isinstance(module, BaseMoELayer)]
    return {layer.layer_number - 1: layer for layer in layers}


def _alternates(decoder: Any) -> bool:
    """Whether this is a `HybridModel` stack in which every second layer is a feed-forward one."""
    kinds = getattr(decoder, "layer_type_list", None)
    return kinds is not None and all(
        (kind in "E-") == (layer.layer_number % 2 == 0)
        for kind, layer in zip(kinds, decoder.layers, strict=True)
    )


@dataclass(frozen=True)
class Topology:
    """What all ranks of one model agree on, and this rank's groups."""

    shape: ModelShape
    # As an engine numbers the layers. `HybridModel` splits each transformer layer in two.
    engine_shape: ModelShape
    groups: Any  # ProcessGroupCollection

    @classmethod
    def gather(cls, owners: Sequence[Any]) -> "Topology":
        """Collective over the pipeline."""
        groups = ProcessGroupCollection.use_mpu_process_groups()
        vars(groups).update(
            (name, group)
            for name, group in vars(getattr(owners[0], "pg_collection", None) or groups).items()
            if group is not None
        )
        stages: list[Any] = [None] * groups.pp.size()
        mine = [number for owner in owners for number in moe_layers(owner.decoder)]
        split = all(_alternates(owner.decoder) for owner in owners)
        dist.all_gather_object(stages, (mine, split), group=groups.pp)
        numbers = sorted(number for stage, _ in stages for number in stage)
        config = owners[0].decoder.config
        chunks = config.virtual_pipeline_model_parallel_size or 1
        if len(owners) != chunks:
            raise MoeExtError(
                f"Got {len(owners)} model chunks where virtual_pipeline_model_parallel_size "
                f"makes {chunks}. Attach all chunks of one model together, and each model apart."
            )
        if not numbers:
            raise MoeExtError("The model has no MoE layer. Check moe_layer_freq.")
        sizes = config.num_moe_experts, config.moe_router_topk
        shape = engine_shape = ModelShape(config.num_layers, tuple(numbers), *sizes)
        if all(split for _, split in stages):
            halves = tuple(number // 2 for number in numbers)
            engine_shape = ModelShape((config.num_layers + 1) // 2, halves, *sizes)
        return cls(shape, engine_shape, groups)

    def columns(self, routes: Routes, name: str) -> tuple[int, ...]:
        """Check `routes` and give each MoE layer's place on their layer axis."""
        by_megatron = routes.expert_ids.shape[1] == self.shape.num_layers
        return (self.shape if by_megatron else self.engine_shape).columns(routes, name)

    @property
    def device(self) -> torch.device:
        """Where tensors must be for a collective."""
        if "nccl" in dist.get_backend(self.groups.pp):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @property
    def is_first_rank(self) -> bool:
        return bool(self.groups.pp.rank() == 0 and self.groups.tp_dp_cp.rank() == 0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise one rank's bad-input error on all of them, where the others would hang."""
        message = None
        try:
            yield
        except MoeExtError as error:
            message = str(error)
        for group in (self.groups.tp_dp_cp, self.groups.pp):
            messages: list[Any] = [None] * group.size()
            dist.all_gather_object(messages, message, group=group)
            message = next(filter(None, messages), None)
        if message is not None:
            raise MoeExtError(message)
