"""The values in a model's `config.json`, which families nest and spell in different ways."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_moe_ext.checks import whole_number
from megatron_moe_ext.errors import MoeExtError

_LANGUAGE_MODEL = ("thinker_config", "text_config", "llm_config", "language_config")
_MOE_SECTIONS = ("ffn_config", "moe")  # DBRX's, and that of Mistral's params.json


class ModelConfig:
    """The language model's part of a config. A null counts as absent.

    Attributes:
        names: What the config says its family is, the most specific first.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        levels = [config]
        for key in _LANGUAGE_MODEL:
            if isinstance(levels[0].get(key), Mapping):
                levels.insert(0, levels[0][key])
        # Engines choose a model's code by its architecture, whatever the type is called.
        names = [level.get("model_type") for level in levels]
        names += [name for level in levels for name in _entries(level.get("architectures"))]
        self.names = [name for name in names if name and isinstance(name, str)]
        self._values = dict(levels[0])
        for key in _MOE_SECTIONS:
            if isinstance(self._values.get(key), Mapping):
                self._values |= self._values[key]
        if not self.names and self.has("moe") and self.has("dim"):
            self.names = ["params.json"]

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self._values.get(key)

    def number(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        """One whole number, on which all of `keys` and all layers must agree."""
        parts = [self._values]
        parts += _entries(self.get("block_configs")) + _entries(self.get("per_layer_config"))
        found = {
            whole_number(f"the config's {key}", value, least): key
            for part in parts
            if isinstance(part, Mapping)
            for key in keys
            for value in _entries(part.get(key))
        }
        if len(found) > 1:
            where = " and ".join(dict.fromkeys(found.values()))
            raise MoeExtError(f"the config gives {list(found)!s:.60} for {where}, not one number.")
        if not found and default is None:
            raise MoeExtError(f"the config has no {' or '.join(keys)}.")
        return next(iter(found), default or 0)

    def numbers(self, key: str, default: Sequence[int] | None = None) -> Sequence[int]:
        """A list of integers, also if it is written as one of them or as `"3,4,5"`."""
        value = self.get(key)
        if value is None and default is not None:
            return default
        if isinstance(value, str):
            words = value.replace(",", " ").split()
            value = [int(word) if word.isdecimal() and len(word) < 9 else word for word in words]
        if value is None:
            raise MoeExtError(f"the config has no {key}.")
        return [whole_number(f"the config's {key}", item, -1) for item in _entries(value)]

    def marked(self, key: str, layers: range, moe: Collection, other: Collection) -> list[int]:
        """The layers whose entry in the list or string `key` is one of `moe`."""
        kinds, known = self.get(key), [*moe, *other]
        if kinds is None:
            raise MoeExtError(f"the config has no {key}.")
        # MTP layers may follow.
        listed = kinds[: len(layers)] if isinstance(kinds, list | tuple | str) else []
        if sum(kind in known for kind in listed) < len(layers):
            raise MoeExtError(
                f"the config's {key} is {kinds!r:.60}. It needs one of {known} for each of the "
                f"{len(layers)} layers."
            )
        return [n for n in layers if listed[n] in moe]


def _entries(value: object) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value] * (value is not None)
