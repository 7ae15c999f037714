"""The routing dimensions of a model."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from megatron_moe_ext.checks import MAX_LAYERS, whole_number
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike, local_path, read_json
from megatron_moe_ext.models import families
from megatron_moe_ext.models.hf_config import ModelConfig

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOPK = (
    "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k",
    "moe_k",
)  # fmt: skip
STATE_SHAPE = (
    "state the shape: model=ModelShape(num_layers, moe_layers, num_experts, topk) in Python, or "
    "--model-layers, --moe-layers, --experts and --topk to moe-ext check."
)
_CONFIG_REMEDY = f"Pass a MoE model's folder or its whole config.json, or {STATE_SHAPE}"


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, which the readers take as `model`. Layers are counted from 0.

    Attributes:
        num_layers: All decoder layers, with the dense ones and without MTP layers.
        moe_layers: The numbers of those that have a router.
        num_experts: The ids that a router can choose: no shared expert, but identity experts too.
        topk: The routed experts per token.
        hash_layers: The MoE layers that route by token id, which an engine need not capture.
    """

    num_layers: int
    moe_layers: tuple[int, ...]
    num_experts: int
    topk: int
    hash_layers: tuple[int, ...] = ()

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelShape":
        """Read the content of a Hugging Face `config.json` of a known family."""
        try:
            if not isinstance(config, Mapping):
                raise MoeExtError("the config is not a JSON object.")
            values = ModelConfig(config)
            experts = values.number(*_EXPERTS)
            experts += values.number("zero_expert_num", default=0, least=0)
            topk = values.number(*_TOPK)
            layers = range(_layer_count(families.count_layers(values)))
            moe, hashed = families.moe_layers(values, layers), families.hash_layers(values, layers)
            if not moe:
                raise MoeExtError("the config makes every layer dense.")
            return _checked(cls(len(layers), moe, experts, topk, hashed))
        except MoeExtError as error:
            raise MoeExtError(f"{error} {_CONFIG_REMEDY}") from None


def _layer_count(value: object) -> int:
    return whole_number("num_layers", value, most=MAX_LAYERS)


def _among(name: str, given: object, allowed: Iterable[int], what: str) -> tuple[int, ...]:
    """`given` in rising order, if it names members of `allowed`, each once."""
    if isinstance(given, Iterable):
        listed = [whole_number(f"one of {name}", n, 0) for n in islice(given, MAX_LAYERS + 1)]
        if len(set(listed).intersection(allowed)) == len(listed):
            return tuple(sorted(listed))
    raise MoeExtError(f"{name} is {given!r:.60}. List {what}, counted from 0 and each once.")


def _checked(shape: ModelShape) -> ModelShape:
    """The same shape in plain tuples and integers, since a user may have stated it."""
    count = _layer_count(shape.num_layers)
    moe = _among("moe_layers", shape.moe_layers, range(count), f"layers below {count}")
    hashed = _among("hash_layers", shape.hash_layers, moe, "MoE layers")
    experts, topk = whole_number("num_experts", shape.num_experts), whole_number("topk", shape.topk)
    if not moe or topk > experts:
        raise MoeExtError(
            f"it has {len(moe)} MoE layers and top-{topk!s:.20} of {experts!s:.20} experts. Give "
            "at least one MoE layer, and a top-k that fits the experts."
        )
    return ModelShape(count, moe, experts, topk, hashed)


def is_moe_first(shape: ModelShape, written: np.ndarray) -> bool:
    """Whether routes with ids in the layer rows `written` `[L]` lead with the MoE layers."""
    count = len(shape.moe_layers)
    if len(written) != shape.num_layers or shape.moe_layers == tuple(range(count)):
        return False
    return bool(np.delete(written, shape.moe_layers).any() and not written[count:].any())


Model = ModelShape | Mapping[str, Any] | PathLike


def as_shape(model: Model) -> ModelShape:
    """From a shape, a config's content, a `config.json` or the folder that holds one."""
    if isinstance(model, ModelShape):
        with naming("the model's shape"):
            return _checked(model)
    if isinstance(model, Mapping):
        return ModelShape.from_hf(model)
    if not isinstance(model, str | os.PathLike):
        raise MoeExtError(
            f"The model is a {type(model).__name__}. Pass its folder, or its config as a dict."
        )
    path = local_path(model)
    if os.path.isdir(path):
        path /= "config.json"
    try:
        config = read_json(path)
    except MoeExtError as error:
        raise MoeExtError(f"{error} {_CONFIG_REMEDY}") from None
    with naming(path):
        return ModelShape.from_hf(config)
