"""Checks of the numbers that the package is given."""

import reprlib
from collections.abc import Iterable
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError

# Several times the largest models and engines. docs/reference/settings.md states them.
MAX_LAYERS, MAX_RANKS, MAX_SLOTS = 1024, 2048, 8192

_KINDS = {"U": "text", "O": "a null or another value that is no number", "f": "floats"}
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 60


def brief(value: object) -> str:
    """A `repr` for a message, short and quick however large the value is."""
    return _BRIEF.repr(value)


def whole_number(name: str, value: object, least: int = 1, *, most: int | None = None) -> int:
    """An integer or a 0-d array of one. Not a float or a bool, where `int()` would hide a fault."""
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < least:
        raise MoeExtError(f"{name} is {brief(value)}. Give a whole number of at least {least}.")
    if most is not None and int(value) > most:
        raise MoeExtError(
            f"{name} is {brief(value)}, which is past the limit. Give at most {most}."
        )
    return int(value)


def finite_number(name: str, value: object) -> float:
    number = number_array(name, value, kinds="iufb")
    if number.ndim or not np.isfinite(number):
        raise MoeExtError(f"{name} is {brief(value)}. Give one finite number.")
    return float(number)


def positive_number(name: str, value: object) -> float:
    if (number := finite_number(name, value)) <= 0:
        raise MoeExtError(f"{name} is {brief(value)}. Pass a number above 0.")
    return number


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_array(value: Any) -> np.ndarray:
    """An array, a tensor on any device, or nested lists of either, as a numpy array."""
    if isinstance(value, list | tuple) and value and hasattr(value[0], "detach"):
        value = [as_array(row) for row in value]
    elif hasattr(value, "detach"):
        narrow = value.is_floating_point() and value.element_size() < 4  # numpy has no bf16
        value = (value.float() if narrow else value).numpy(force=True)
    return np.asarray(value)


def number_array(
    name: str, value: object, *axes: str, kinds: str = "iuf", no_rows: bool = False
) -> np.ndarray:
    """An array of one of numpy's `kinds`, with any `axes` named. `no_rows` allows length 0."""
    try:
        array = as_array(value)
    except (ValueError, TypeError, RuntimeError):
        raise MoeExtError(
            f"{name} is not a rectangular array. Give rows of numbers, all equally long."
        ) from None
    if 0 in array.shape[no_rows:]:
        raise MoeExtError(f"{name} is empty. Give at least one layer.")
    if array.size and array.dtype.kind not in kinds:
        found = _KINDS.get(array.dtype.kind, f"{array.dtype.name} values")
        wanted = "numbers" if "f" in kinds else "integers"
        raise MoeExtError(f"{name} holds {found}. Give {wanted} only.")
    if axes and array.ndim != len(axes):
        raise MoeExtError(f"{name} has the shape {list(array.shape)}. Give [{', '.join(axes)}].")
    return array


id_array = partial(number_array, kinds="iu")


def load_array(name: str, value: object) -> np.ndarray:
    """Token counts of any shape: finite and not negative."""
    array = number_array(name, value)
    bad = ~(np.isfinite(array) & (array >= 0))
    if bad.any():
        place = np.argwhere(bad)[0].tolist()
        raise MoeExtError(
            f"{name} holds {array[tuple(place)]} at {place}. Give token counts, which are finite "
            "and not negative."
        )
    return array


def counts_array(value: object, **axes: int) -> np.ndarray:
    """One step's token counts as int64, with exactly the named axes."""
    counts = load_array("counts", id_array("counts", value))
    if counts.shape != tuple(axes.values()):
        wanted = ", ".join(f"{size} {name}" for name, size in axes.items())
        raise MoeExtError(f"counts has the shape {list(counts.shape)}. Give [{wanted}].")
    return counts.astype(np.int64, copy=False)


def layer_numbers(layers: object, num_model_layers: int | None) -> tuple[int, ...]:
    """The model's own numbers of its MoE layers: rising, and counted from 0."""
    if not isinstance(layers, Iterable):
        raise MoeExtError(
            f"layers is {brief(layers)}. Give each MoE layer's number, as range(3, 61)."
        )
    first = islice(layers, MAX_LAYERS + 1)  # Any more repeat one or pass the limit.
    numbers = tuple(whole_number("A layer number", n, 0, most=MAX_LAYERS - 1) for n in first)
    if not numbers or list(numbers) != sorted(set(numbers)):
        raise MoeExtError(f"layers is {list(numbers)}. List each MoE layer once, in rising order.")
    if num_model_layers is not None and numbers[-1] >= num_model_layers:
        raise MoeExtError(
            f"There is a layer {numbers[-1]}, but the model has {num_model_layers} layers. Count "
            "layers from 0, and leave MTP layers out."
        )
    return numbers
