"""The encodings in which engines send expert ids, and the limits on their size."""

import base64
import io
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib import format as npy

from megatron_moe_ext.checks import MAX_LAYERS, id_array, whole_number
from megatron_moe_ext.errors import MoeExtError

MAX_TOKENS = 2**24
MAX_TOPK = 256
MAX_IDS = 2**32  # twice a million tokens x 128 layers x top-16

_NPY_MAGIC_BASE64 = base64.b64encode(npy.MAGIC_PREFIX).decode()
_NEMO_MAGIC = "nrlre"
_NEMO_HEADER = re.compile(r"nrlre1:(\w+):(\d{1,18})x(\d{1,18})x(\d{1,18}):", re.ASCII)
_UNCHANGED = "Pass the engine's value unchanged."


def as_tokens(value: object, what: str) -> np.ndarray:
    """`[tokens]` int64."""
    tokens = id_array(what, value, "tokens", no_rows=True)
    if tokens.size and not 0 <= np.bitwise_or.reduce(tokens) < 2**31:  # all in one pass
        wrong = tokens.min() if tokens.min() < 0 else tokens.max()
        raise MoeExtError(f"{what} holds {wrong}, which is no token id. Leave padding out.")
    return tokens.astype(np.int64)


def check_size(tokens: int, layers: int, topk: int) -> None:
    within = tokens <= MAX_TOKENS and layers <= MAX_LAYERS and topk <= MAX_TOPK
    if not within or tokens * layers * topk > MAX_IDS:
        raise MoeExtError(
            f"routes of {tokens} tokens x {layers} layers x top-{topk} exceed "
            f"the limits of {MAX_TOKENS} tokens, {MAX_LAYERS} layers, top-{MAX_TOPK} and {MAX_IDS} "
            "ids in one sequence. Check that the axes are [rows, layers, topk]."
        )


def as_ids(value: object, what: str) -> np.ndarray:
    """`[rows, layers, topk]` of an integer type, without a copy where `value` is an array."""
    ids = id_array(what, value, "rows", "layers", "topk", no_rows=True)
    check_size(*ids.shape)
    return ids


def is_raw(payload: object) -> bool:
    """Whether this is SGLang's encoding, which has no shape."""
    if isinstance(payload, bytes):
        return not payload.startswith((npy.MAGIC_PREFIX, _NPY_MAGIC_BASE64.encode()))
    return isinstance(payload, str) and not payload.startswith((_NPY_MAGIC_BASE64, _NEMO_MAGIC))


def is_nemo(payload: object) -> bool:
    return isinstance(payload, str) and payload.startswith(_NEMO_MAGIC)


def start_offset(payload: object, *given: int | None) -> int:
    """The offset on which those `given` and the one in prime-rl's payload agree."""
    stated = payload.get("start") if isinstance(payload, Mapping) else None
    known = [whole_number("the start offset", n, 0) for n in (stated, *given) if n is not None]
    if others := set(known) - set(known[:1]):
        raise MoeExtError(f"its start offset is {known[0]}, not {min(others)}. Pass no other.")
    return known[0] if known else 0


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
    if isinstance(payload, Mapping):
        payload = _from_described(payload)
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


def check_rows(rows: int, tokens: int, start: int) -> None:
    """The message names no offset that would fit: surplus rows would make it the wrong one."""
    needed = tokens - 1 - start
    if needed < 0:
        raise MoeExtError(
            f"the start offset {start} leaves no rows of {tokens} tokens. Count the prompt's "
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
            return _view(data, kind.removeprefix("torch."), shape)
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
        payload = _view(from_text(payload), dtype or "int32", [-1])
    ids = id_array("routed_experts", payload, no_rows=True)
    if ids.size % (layers * topk) or ids.shape[1:] not in ((), (layers, topk)):
        raise MoeExtError(
            f"routed_experts has shape {ids.shape}, which is no whole number of rows of {layers} "
            f"layers x top-{topk}. Pass the sizes of the model that generated it: SGLang counts "
            "all layers, dense ones too."
        )
    return ids.reshape(-1, layers, topk)


def from_text(text: str | bytes, base: int = 64) -> bytes:
    try:
        return base64.b85decode(text) if base == 85 else base64.b64decode(text, validate=True)
    except ValueError as error:
        raise MoeExtError(
            f"routed_experts is not valid base{base} ({error}). {_UNCHANGED}"
        ) from None


def _from_nemo(text: str) -> np.ndarray:
    header = _NEMO_HEADER.match(text)
    if not header:
        raise MoeExtError(
            f"routed_experts starts with {text[:40]!r}, not with NeMo-RL's nrlre1:TYPE:TxLxK:. "
            "Pass its value unchanged, or the array that NeMo-RL decodes from it."
        )
    dtype, *shape = header.groups()
    return _view(from_text(text[header.end() :]), dtype, list(map(int, shape)))


def _from_described(payload: Mapping[str, Any]) -> np.ndarray:
    """prime-rl's and Dynamo's: the bare bytes as text, with their type and shape beside them."""
    text, dtype, shape = map(payload.get, ("data", "dtype", "shape"))
    if not isinstance(text, str | bytes) or shape is None:
        raise MoeExtError(
            'routed_experts is an object, but not prime-rl\'s {"data": base64, "shape": [rows, '
            f'layers, topk], "dtype": name}}. {_UNCHANGED}'
        )
    shape = id_array("the shape of routed_experts", shape, "sizes").tolist()
    # Before it named the type, prime-rl sent int32 in base85, and then uint8 in base64. The first
    # has five characters for each id, and the second fewer.
    if dtype is None and len(text) >= 5 * math.prod(shape):
        return _view(from_text(text, 85), "int32", shape)
    return _view(from_text(text), dtype or "uint8", shape)


def _from_npy(data: bytes) -> np.ndarray:
    """A view of the file's bytes. `np.load` would first allocate what the header claims."""
    file = io.BytesIO(data)
    try:
        # Version 3 differs from 2 only in field names, which integers do not have.
        old, new = npy.read_array_header_1_0, npy.read_array_header_2_0
        shape, fortran, dtype = {1: old, 2: new, 3: new}[npy.read_magic(file)[0]](file)
    except Exception:  # numpy lets through whatever Python's parser raises
        raise MoeExtError(f"routed_experts has no valid .npy header. {_UNCHANGED}") from None
    return _view(memoryview(data)[file.tell() :], dtype, shape, fortran)


def _view(data: bytes | memoryview, dtype: Any, shape: Any, fortran: bool = False) -> np.ndarray:
    """It allocates nothing, whatever the shape claims, and never unpickles."""
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    except (ValueError, TypeError, SyntaxError) as error:
        raise MoeExtError(
            f"its {len(data)} bytes cannot be read as {dtype} ids ({error}). The value was cut "
            "or changed: save the reply again."
        ) from None
