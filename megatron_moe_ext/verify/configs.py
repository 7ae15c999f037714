"""From a job file's keys and text to Megatron's configs."""

import dataclasses
import difflib
import enum
import typing
from collections.abc import Mapping
from typing import Any

import pydantic
import torch
from megatron.core import activations
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.fusions import fused_bias_geglu
from megatron.core.transformer import MLATransformerConfig

from megatron_moe_ext.checks import brief
from megatron_moe_ext.errors import MoeExtError

_FIELDS = {
    field.name: field
    for kind in (DistributedDataParallelConfig, MLATransformerConfig)
    for field in dataclasses.fields(kind)
}
_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
_ACTIVATIONS = {
    name: function
    for module in (fused_bias_geglu, activations, torch.nn.functional)
    for name, function in vars(module).items()
    if name in ("gelu", "silu", "relu", "quick_gelu", "fast_gelu", "squared_relu")
}


def _choices(field: dataclasses.Field) -> Mapping[str, object]:
    """The objects that a key takes by their names. Empty if it takes a plain value."""
    if isinstance(field.default, enum.Enum) and not isinstance(field.default, str):
        return type(field.default).__members__
    if torch.dtype in (field.type, *typing.get_args(field.type)):
        return _DTYPES
    return _ACTIVATIONS if field.name == "activation_func" else {}


def _checked(key: str, value: object) -> object:
    if key not in _FIELDS:
        close = difflib.get_close_matches(key, _FIELDS, n=1)
        raise MoeExtError(
            f"megatron: unknown key {brief(key)}. "
            + (f"Did you mean {close[0]!r}?" if close else "Give keys of TransformerConfig or DDP.")
        )
    kind: Any = _FIELDS[key].type
    if choices := _choices(_FIELDS[key]):
        kind = typing.Literal[tuple(choices)]
    elif not set(typing.get_args(kind) or [kind]) <= {bool, int, float, type(None)}:
        return value  # Megatron's other annotations are too loose to trust, and it checks them
    try:
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise MoeExtError(f"megatron.{key} is {brief(value)}. {problem}.") from None


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron checks few types itself, and would take the text `off` for true."""
    return {key: _checked(key, value) for key, value in settings.items() if value is not None}


def make(kind: Any, settings: Mapping[str, Any]) -> Any:
    """The config class `kind`, with those of the `settings` that it has."""
    names = settings.keys() & {field.name for field in dataclasses.fields(kind)}
    choices = {name: _choices(_FIELDS[name]) for name in names & _FIELDS.keys()}
    return kind(**{n: choices[n][settings[n]] if choices.get(n) else settings[n] for n in names})
