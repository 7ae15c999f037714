"""Settings from a dict or a YAML or JSON file, with one clear error for a bad one."""

import dataclasses
import difflib
import functools
import json
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import pydantic

from megatron_moe_ext.checks import brief
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import format_suffix, local_path, read_json, read_yaml

T = TypeVar("T")

KNOWN_KEYS_ONLY = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
Count = Annotated[int, pydantic.Field(ge=0)]
Size = Annotated[int, pydantic.Field(ge=1)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
LocalPath = Annotated[Path, pydantic.BeforeValidator(local_path)]


def _section(kind: Any, name: str) -> Any:
    """The settings class that the key `name` holds, or None for a plain value."""
    hint = typing.get_type_hints(kind)[name]
    return next((k for k in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(k)), None)


def describe_keys(kind: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key of a settings class, with what it takes and its default."""
    schema = pydantic.TypeAdapter(kind).json_schema()
    for name, key in schema["properties"].items():
        if section := _section(kind, name):
            yield from describe_keys(section, f"{prefix}{name}.")
            continue
        if name in schema.get("required", ()):
            default = "required in its section" if prefix else "required"
        else:
            value = json.dumps(key.get("default")).strip('"')  # a factory's is not in the schema
            default = "optional" if value in ("null", "[]") else f"default: {value}"
        yield prefix + name, f"{_takes(key)}  [{default}]"


def _takes(key: Mapping[str, Any]) -> str:
    key = key.get("anyOf", [key])[0]  # The other choice is null.
    if "items" in key:
        return f"{_takes(key['items'])}, or a list of them"
    return " | ".join(key.get("enum", ())) or key.get("format", key["type"])


def _explain(kind: type, problem: Mapping[str, Any]) -> str:
    path = problem["loc"]
    key = ".".join(map(str, path))
    if problem["type"] == "unexpected_keyword_argument":
        section = functools.reduce(_section, path[:-1], kind)
        keys = [field.name for field in dataclasses.fields(section)]
        close = difflib.get_close_matches(str(path[-1]), keys, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(keys)}."
        return f"unknown key {brief(key)}. {hint}"
    if problem["type"] == "missing":
        return f"the key {key!r} is missing. Add it."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    return f"{key} is {brief(problem['input'])}. {problem['msg']}."


def load_settings(kind: type[T], source: object) -> T:
    if isinstance(source, kind):
        return source
    origin = "Config"
    if isinstance(source, str | os.PathLike):
        read = read_json if format_suffix(source) == ".json" else read_yaml
        origin, source = str(source), read(source)
        if source is None:
            raise MoeExtError(f"{origin} holds no settings. Write {{}} to take the defaults.")
    if not isinstance(source, Mapping):
        raise MoeExtError(
            f"{origin}: expected keys and values, not a {type(source).__name__}. Give each "
            "setting as key: value."
        )
    try:
        return pydantic.TypeAdapter(kind).validate_python(dict(source))
    except pydantic.ValidationError as error:
        # A misspelt key also shows as a missing one, and the spelling is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise MoeExtError(f"{origin}: {_explain(kind, problem)}") from None
