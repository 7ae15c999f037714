"""The encodings in which engines send expert ids, and the limits on their size."""

import base64
import io
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from megatron_moe_ext.checks import MAX_LAYERS, on_host, whole_number
from megatron_moe_ext.errors import MoeExtError

MAX_TOKENS = 2**24
MAX_TOPK = 256
MAX_IDS = 2**32  # twice a million tokens x 128 layers x top-16

_NPY_MAGIC_BASE64 = base64.b64encode(npy.MAGIC_PREFIX).decode()
_NEMO_MAGIC = "nrlre"
_NEMO_HEADER = re.compile(r"nrlre1:(\w+):(\d{1,18})x(\d{1,18})x(\d{1,18}):", re.ASCII)
_INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]


def as_array(value: object) -> np.ndarray:
    """An array from an array, nested lists or a tensor on any device."""
    return np.asarray(on_host(value))


def as_vector(value: object, kinds: str, what: str, remedy: str) -> np.ndarray:
    try:
        array = as_array(value)
    except (ValueError, TypeError, MemoryError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise MoeExtError(f"{what} is {value!r:.40}. {remedy}")
    return array


def as_tokens(value: object, what: str) -> np.ndarray:
    """`[tokens]` int64."""
    tokens = as_vector(value, "iu", what, "Pass a flat list of integer token ids.")
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < 2**31:
        wrong = tokens.min() if tokens.min() < 0 else tokens.max()
        raise MoeExtError(f"{what} holds {wrong}, which is no token id. Leave padding out.")
    return tokens.astype(np.int64)


def check_size(tokens: int, layers: int, topk: int) -> None:
    within = tokens <= MAX_TOKENS and layers <= MAX_LAYERS and topk <= MAX_TOPK
    if not within or tokens * layers * topk > MAX_IDS:
        raise MoeExtError(
            f"routes of {tokens!s:.20} tokens x {layers!s:.20} layers x top-{topk!s:.20} exceed "
            f"the limits of {MAX_TOKENS} tokens, {MAX_LAYERS} layers, top-{MAX_TOPK} and {MAX_IDS} "
            "ids in one sequence. Check that the axes are [rows, layers, topk]."
        )


def as_ids(value: object, what: str) -> np.ndarray:
    """`[rows, layers, topk]` of an integer type, without a copy where `value` is an array."""
    try:
        ids = as_array(value)
    except (ValueError, TypeError, MemoryError):
        raise MoeExtError(f"{what} is ragged. Pass [rows, layers, topk].") from None
    if ids.ndim != 3 or 0 in ids.shape[1:]:
        raise MoeExtError(f"{what} has shape {ids.shape}. Pass [rows, layers, topk].")
    if ids.dtype.kind not in "iu":
        raise MoeExtError(f"{what} holds {ids.dtype.name} values. Pass integer expert ids.")
    check_size(*ids.shape)
    return ids


def is_raw(payload: object) -> bool:
    """Whether this is SGLang's encoding, which has no shape."""
    if isinstance(payload, bytes):
        return not payload.startswith((npy.MAGIC_PREFIX, _NPY_MAGIC_BASE64.encode()))
    return isinstance(payload, str) and not payload.startswith((_NPY_MAGIC_BASE64, _NEMO_MAGIC))


def is_nemo(payload: object) -> bool:
    return isinstance(payload, str) and payload.startswith(_NEMO_MAGIC)


def stated_start(payload: object) -> Any:
    """The start offset, which only prime-rl's payload repeats."""
    return payload.get("start") if isinstance(payload, Mapping) else None


def decode(payload: Any) -> np.ndarray:
    """`[rows, layers, topk]` from any encoding that carries its shape."""
    if payload is None:
        raise MoeExtError(
            "routed_experts is null. Start the engine with --enable-return-routed-experts."
        )
    if is_raw(payload):
        from_text(payload)
        raise MoeExtError(
            "routed_experts is not the base64 of a .npy file that vLLM sends. If it is from "
            "SGLang, which sends no shape, call Routes.from_sglang."
        )
    if isinstance(payload, Mapping):  # prime-rl's and Dynamo's
        payload = _from_described(payload.get("data"), payload.get("dtype"), payload.get("shape"))
    elif is_nemo(payload):
        payload = _from_nemo(payload)
    elif isinstance(payload, bytes) and payload.startswith(npy.MAGIC_PREFIX):
        payload = _from_npy(payload)
    elif isinstance(payload, str | bytes):
        payload = _from_npy(from_text(payload))
    return as_ids(untag(payload), "routed_experts")


def without_filler(ids: np.ndarray, tokens: int) -> np.ndarray:
    """NeMo-RL's rows `[T, L, K]` without the last, where it makes up the route 0, 1, ... K-1."""
    # Going by the count alone would replay that route if a token had been added.
    made_up = len(ids) and (ids[-1] == np.arange(ids.shape[2])).all()
    return ids[:-1] if made_up or len(ids) == tokens else ids


def decode_rows(payload: object, tokens: int, start: int) -> tuple[np.ndarray, int]:
    """The rows `[T - 1 - start, L, K]` of T tokens, and the start offset, which it may state."""
    ids = without_filler(decode(payload), tokens) if is_nemo(payload) else decode(payload)
    if stated_start(payload) is not None:
        stated = whole_number("the start offset", stated_start(payload), 0)
        if start not in (0, stated):
            raise MoeExtError(f"its start offset is {stated!s:.20}, not {start}. Pass no other.")
        start = stated
    _check_rows(len(ids), tokens, start)
    return ids, start


def _check_rows(rows: int, tokens: int, start: int) -> None:
    """The message names no offset that would fit: surplus rows would make it the wrong one."""
    needed = tokens - 1 - start
    if needed < 0:
        raise MoeExtError(
            f"the start offset {start!s:.20} leaves no rows of {tokens} tokens. Count the prompt's "
            "tokens and the generated ones."
        )
    count = f"the routes have {rows} rows, but {tokens} tokens with start offset {start} need"
    if rows > needed:
        raise MoeExtError(
            f"{count} {needed}, so {rows - needed} are surplus. Speculative decoding can leave "
            "rows past the stop token: upgrade the engine, or turn that off. If tokens were cut, "
            "read the routes with all the engine's tokens, EOS included, then truncate(). Use no "
            "offset but the request's, since any other shifts every row."
        )
    if rows < needed:
        raise MoeExtError(
            f"{count} {needed}. Replies do not echo the start offset: if the request had one "
            "(vLLM's routed_experts_prompt_start, SGLang's routed_experts_start_len), add that "
            "field to the reply, or pass it as start= in Python or --start to moe-ext check. Use "
            "no other, since it would shift every row. If it had none, pass only the engine's own "
            "tokens, without padding."
        )


def untag(value: Any) -> Any:
    """Megatron serialises as `["tensor", data]` or `["ndarray", {"data": data, "dtype": _}]`."""
    match value:
        case [str("tensor"), {"data": bytes(data), "dtype": str(kind), "shape": [*shape]}]:
            try:
                return np.frombuffer(data, kind.removeprefix("torch.")).reshape(shape)
            except (ValueError, TypeError):
                raise MoeExtError(
                    f"a serialised tensor is no {kind:.20} array of its shape. Pass it unchanged."
                ) from None
        case [str("ndarray"), {"data": data}] | [str("tensor"), data]:
            return data
    return value


def decode_raw(payload: Any, layers: int, topk: int, dtype: object = None) -> np.ndarray:
    """`[rows, layers, topk]` from base64 of `dtype` or int32, or from the array decoded from it."""
    check_size(0, layers, topk)
    if payload is None:
        raise MoeExtError(
            "routed_experts is missing. Start SGLang with --enable-return-routed-experts and "
            "send return_routed_experts: true."
        )
    if is_raw(payload):
        data, kind = from_text(payload), _integer_type("int32" if dtype is None else dtype)
        if len(data) % kind.itemsize:
            raise MoeExtError(
                f"routed_experts has {len(data)} bytes, which is no whole number of {kind} ids. "
                "It was cut or changed: save the reply again."
            )
        payload = np.frombuffer(data, kind)
    elif isinstance(payload, list) and all(type(item) is int for item in payload):
        payload = np.array(payload) if payload else np.empty(0, np.int32)
    if getattr(payload, "ndim", None) == 1:
        if len(payload) % (layers * topk):
            raise MoeExtError(
                f"routed_experts has {len(payload)} ids, which is no whole number of rows of "
                f"{layers} layers x top-{topk}. Pass the sizes of the model that generated it: "
                "SGLang counts all layers, dense ones too."
            )
        payload = payload.reshape(len(payload) // (layers * topk), layers, topk)
    ids = decode(payload)
    if ids.shape[1:] != (layers, topk):
        raise MoeExtError(
            f"routed_experts has shape {ids.shape}, not {layers} layers x top-{topk}. "
            "Pass the sizes of the model that generated it."
        )
    return ids


def from_text(text: str | bytes, base: int = 64) -> bytes:
    try:
        return base64.b85decode(text) if base == 85 else base64.b64decode(text, validate=True)
    except ValueError as error:
        raise MoeExtError(
            f"routed_experts is not valid base{base} ({error}). Pass the engine's value unchanged."
        ) from None


def _from_nemo(text: str) -> np.ndarray:
    header = _NEMO_HEADER.match(text)
    if not header:
        raise MoeExtError(
            f"routed_experts starts with {text[:40]!r}, not with NeMo-RL's nrlre1:TYPE:TxLxK:. "
            "Pass its value unchanged, or the array that NeMo-RL decodes from it."
        )
    dtype, *shape = header.groups()
    return _from_described(text[header.end() :], dtype, list(map(int, shape)))


def _from_described(text: object, dtype: object, shape: object) -> np.ndarray:
    """From base64 of the bare bytes, whose type and shape came beside them."""
    if not isinstance(text, str | bytes) or not isinstance(shape, list | tuple) or len(shape) != 3:
        raise MoeExtError(
            'routed_experts is an object, but not prime-rl\'s {"data": base64, "shape": [rows, '
            'layers, topk], "dtype": name}. Pass the engine\'s value unchanged.'
        )
    rows, layers, topk = (whole_number("an axis of routed_experts", size, 0) for size in shape)
    # Before it named the type, prime-rl sent int32 in base85, and then uint8 in base64. The first
    # has five characters for each id, and the second fewer.
    if dtype is None and len(text) >= 5 * rows * layers * topk:
        return _view(from_text(text, 85), _integer_type("int32"), (rows, layers, topk))
    kind = _integer_type("uint8" if dtype is None else dtype)
    return _view(from_text(text), kind, (rows, layers, topk))


def _integer_type(name: object) -> np.dtype:
    if not isinstance(name, str) or name not in _INTEGER_TYPES:
        raise MoeExtError(
            f"routed_experts has the dtype {name!r:.40}, which is none of "
            f"{', '.join(_INTEGER_TYPES)}. Pass the engine's value unchanged."
        )
    return np.dtype(name).newbyteorder("<")


def _from_npy(data: bytes) -> np.ndarray:
    """A view of the file's bytes. `np.load` would first allocate what the header claims."""
    file = io.BytesIO(data)
    try:
        # Version 3 differs from 2 only in field names, which integers do not have.
        old, new = npy.read_array_header_1_0, npy.read_array_header_2_0
        shape, fortran, dtype = {1: old, 2: new, 3: new}[npy.read_magic(file)[0]](file)
        rows, layers, topk = (whole_number("An axis", size, 0) for size in shape)
    except Exception:  # numpy lets through whatever Python's parser raises
        raise MoeExtError(
            "routed_experts has no valid .npy header for [rows, layers, topk]. "
            "Pass the engine's value unchanged."
        ) from None
    if dtype.kind not in "iu":
        raise MoeExtError(
            f"routed_experts is a .npy of type {dtype.str!r}. Pass integer expert ids: "
            "objects are never unpickled."
        )
    return _view(memoryview(data)[file.tell() :], dtype, (rows, layers, topk), fortran)


def _view(
    data: bytes | memoryview, dtype: np.dtype, shape: tuple[int, int, int], fortran: bool = False
) -> np.ndarray:
    check_size(*shape)
    claimed = math.prod(shape) * dtype.itemsize
    if claimed != len(data):
        raise MoeExtError(
            f"routed_experts claims shape {shape} of {dtype.name}, {claimed} bytes, but holds "
            f"{len(data)} bytes. It was cut or changed: save the reply again."
        )
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
