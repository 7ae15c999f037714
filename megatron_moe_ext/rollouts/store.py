"""Rollouts in a safetensors file.

Shapes: N rollouts, T tokens in all of them, L layer rows, K experts per token.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from megatron_moe_ext.checks import whole_number
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike, atomic_path, local_path
from megatron_moe_ext.rollouts.compact import compress, restore_missing
from megatron_moe_ext.rollouts.payload import check_size
from megatron_moe_ext.rollouts.rollout import Read, Rollout
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, declared, make_routes
from megatron_moe_ext.rollouts.sample import Sample
from megatron_moe_ext.rollouts.sampling_mask import SamplingMask

_FORMAT, _VERSION = "megatron-moe-ext rollouts", "2"
_SIGNED = {"U8": np.int16, "U16": np.int32, "U32": np.int64}


def save_rollouts(path: PathLike, rollouts: Iterable[Sample]) -> None:
    """Write rollouts of one model to a safetensors file, which appears whole or not at all."""
    experts: dict[int, np.ndarray] = {}  # [T, L, K] by the place of their first token
    tokens, logprobs, masks, excused, index, rewards = [], [np.empty(0)], [], [], [], []
    total, axes, kept = 0, None, []
    for rollout in rollouts:
        routes, length, mask = rollout.routes, len(rollout.token_ids), b""
        if routes is not None:
            if absent_layers(routes):
                raise MoeExtError(f"{rollout.name} has only some layers. Gather or load them all.")
            if routes.expert_ids.shape[1:] != (axes := axes or routes.expert_ids.shape[1:]):
                raise MoeExtError(
                    f"{rollout.name} has {routes!r}, unlike the first rollout. Save each model and "
                    "layer convention to its own file."
                )
            experts[total], mask = compress(routes.expert_ids)
        total += length
        tokens.append(rollout.token_ids.astype(np.int32))
        masks.append(np.frombuffer(mask, np.uint8))
        excused.append(np.zeros(length, bool) if routes is None else declared(routes))
        if rollout.logprobs is not None:
            logprobs.append(rollout.logprobs)
        sets = rollout.sampling_mask
        parts = [np.diff(sets.offsets), sets.token_ids] if sets else [np.empty(0, int)]
        kept.append(np.concatenate(parts, dtype=np.int32))
        scored = rollout.logprobs is not None
        index.append((length, rollout.prompt_length, scored, len(mask), len(kept[-1])))
        rewards.append(np.nan if rollout.reward is None else rollout.reward)
    if axes is None:
        raise MoeExtError(f"{path}: there are no rollouts to save. Pass at least one with routes.")
    # Layers lead, so that a pipeline stage's share is contiguous. safetensors ignores strides.
    dtype = np.result_type(*{ids.dtype for ids in experts.values()})
    by_layer = np.zeros((axes[0], total, axes[1]), dtype)
    while experts:
        start, ids = experts.popitem()
        by_layer[:, start : start + len(ids)] = ids.swapaxes(0, 1)
    tensors = {
        "experts": by_layer,
        "token_ids": np.concatenate(tokens),
        "logprobs": _narrowed(np.concatenate(logprobs)),
        "gaps": np.concatenate(masks),
        "index": np.array(index, np.int64),
        "rewards": np.array(rewards, np.float64),
        "declared": np.concatenate(excused),
        "sampling_masks": np.concatenate(kept),
    }
    with atomic_path(path, SafetensorError) as scratch:
        mode = scratch.stat().st_mode  # safetensors would leave it readable by its owner only
        save_file(tensors, scratch, {"format": _FORMAT, "version": _VERSION})
        scratch.chmod(mode)


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values) else values


def load_rollouts(
    path: PathLike, *, samples: Iterable[int] | None = None, layers: Iterable[int] | None = None
) -> list[Read]:
    """Return some rollouts of a file from `save_rollouts`, without reading the other routes.

    Args:
        samples: Which rollouts, counted from 0, in the order wanted. Defaults to all.
        layers: Which rows of the stored layer axis. The axis keeps its length, and replay
            raises on the rows that were left out. Defaults to all.
    """
    return list(read_store(path, samples, layers))


def is_store(path: PathLike) -> bool:
    """Whether the file starts as safetensors do: with a 64-bit length, then a JSON object."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # a look would consume a pipe
        return False
    with open(path, "rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"


def read_store(
    path: PathLike, samples: Iterable[int] | None = None, layers: Iterable[int] | None = None
) -> Iterator[Sample]:
    try:
        with safe_open(local_path(path), "np") as file:
            with naming(path):
                index, offsets = _index(file)
                numbers = _chosen(samples, len(index), "samples")
                columns = _chosen(layers, file.get_slice("experts").get_shape()[0], "layers")
            rewards = file.get_tensor("rewards")
            for number in numbers:
                tokens, logprobs, masks, kept = map(slice, *offsets[number : number + 2].tolist())
                length, prompt, scored, mask_bytes, has_sets = index[number].tolist()
                routes = _routes(file, tokens, masks, columns, prompt) if mask_bytes else None
                name = f"{path} sample {number}"
                with naming(name):
                    sets = _sampling_mask(file, kept, length - prompt) if has_sets else None
                yield (Rollout if routes is not None and prompt else Sample)(
                    _part(file, "token_ids", tokens),
                    prompt,
                    _part(file, "logprobs", logprobs) if scored else None,
                    routes,  # type: ignore[arg-type]
                    None if np.isnan(rewards[number]) else rewards[number],
                    name,
                    sampling_mask=sets,
                )
    except MoeExtError:
        raise
    except (OSError, SafetensorError, zlib.error, ValueError, LookupError) as error:
        raise MoeExtError(
            f"{path}: is absent, cut or damaged ({error}). Pass a whole file from save_rollouts."
        ) from None


def _chosen(numbers: Iterable[int] | None, count: int, what: str) -> list[int]:
    if numbers is None:
        return list(range(count))
    chosen = [whole_number(f"one of the {what}", number, 0) for number in numbers]
    if max(chosen, default=0) >= count:
        raise MoeExtError(f"it has {count} {what}, so no number {max(chosen)}. Count from 0.")
    return chosen


def _index(file: Any) -> tuple[np.ndarray, np.ndarray]:
    """The index `[N, 5]`, and offsets `[N + 1, 4]` into the tokens, log-probs, gaps and sets."""
    metadata = file.metadata() or {}
    if metadata.get("format") != _FORMAT:
        raise MoeExtError("it holds no rollouts. Pass a file from save_rollouts.")
    if (version := metadata.get("version")) not in ("1", _VERSION):
        raise MoeExtError(
            f"it has format version {version}, and this release reads up to version {_VERSION}. "
            "Upgrade megatron-moe-ext."
        )
    index = file.get_tensor("index")
    if version == "1":  # It has no sampling masks.
        index = np.pad(index, [(0, 0), (0, 1)])
    tokens, prompts, scored, mask_bytes, kept = index.T
    layers, total, topk = file.get_slice("experts").get_shape()
    check_size(int(tokens.max()), layers, topk)
    sizes = np.stack([tokens, (tokens - prompts) * scored, mask_bytes, kept], axis=1)
    offsets = np.concatenate([[[0, 0, 0, 0]], sizes.cumsum(axis=0)])
    ends = [file.get_slice(name).get_shape()[0] for name in ("token_ids", "logprobs", "gaps")]
    ends.append(0 if version == "1" else file.get_slice("sampling_masks").get_shape()[0])
    if index.min() < 0 or offsets[-1].tolist() != ends or total != ends[0]:
        raise MoeExtError("its index does not match its tensors. Write the file again.")
    return index, offsets


def _part(file: Any, name: str, part: slice) -> np.ndarray:
    """safetensors refuses an empty slice at a tensor's end."""
    return file.get_slice(name)[part] if part.stop > part.start else np.empty(0, np.uint8)


def _sampling_mask(file: Any, part: slice, generated: int) -> SamplingMask:
    sizes, ids = np.split(_part(file, "sampling_masks", part), [generated])
    return SamplingMask(ids, np.append(0, sizes.cumsum()))


def _routes(file: Any, tokens: slice, masks: slice, columns: list[int], prompt: int) -> Routes:
    experts = file.get_slice("experts")
    layers, _, topk = experts.get_shape()
    ids = np.zeros((tokens.stop - tokens.start, layers, topk), _SIGNED[experts.get_dtype()])
    for column in columns:
        ids[:, column] = experts[column : column + 1, tokens][0]
    restore_missing(ids, _part(file, "gaps", masks).tobytes())
    if file.metadata()["version"] == "1":  # A start offset was only the prompt's leading -1s.
        excused = np.logical_and.accumulate((ids < 0).all(axis=(1, 2)))
        excused[prompt:] = False
    else:
        excused = _part(file, "declared", tokens).astype(bool).reshape(len(ids))
    absent = sorted(set(range(layers)).difference(columns))
    ids[:, absent] = -1
    return make_routes(ids, absent, declared=excused)
