"""Rollouts in a safetensors file. docs/rollouts.md describes the format.

Shapes: N rollouts, T tokens in all of them, L layer rows, K experts per token.
"""

import os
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

_FORMAT, _VERSION = "megatron-moe-ext rollouts", "2"
_TENSORS = {  # axes and types
    "experts": (3, ("U8", "U16", "U32")),
    "token_ids": (1, ("I32",)),
    "logprobs": (1, ("F32", "F64")),
    "gaps": (1, ("U8",)),  # the masks of missing routes
    "index": (2, ("I64",)),
    "rewards": (1, ("F64",)),
    "declared": (1, ("BOOL",)),  # from version 2
}


def save_rollouts(path: PathLike, rollouts: Iterable[Sample]) -> None:
    """Write rollouts of one model to a safetensors file, which appears whole or not at all."""
    path = local_path(path)
    experts: dict[int, np.ndarray] = {}  # [T, L, K] by the place of their first token
    tokens, logprobs, masks, excused, index, rewards = [], [np.empty(0)], [], [], [], []
    total, axes = 0, None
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
        index.append((length, rollout.prompt_length, rollout.logprobs is not None, len(mask)))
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
    }
    try:
        with atomic_path(path) as scratch:
            scratch.touch()
            mode = scratch.stat().st_mode  # safetensors would leave it readable by its owner only
            save_file(tensors, scratch, {"format": _FORMAT, "version": _VERSION})
            scratch.chmod(mode)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", error)
        raise MoeExtError(f"{path}: cannot be written ({cause}). Choose another path.") from None


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values) else values


def load_rollouts(
    path: PathLike, *, samples: Iterable[int] | None = None, layers: Iterable[int] | None = None
) -> list[Read]:
    """Read part of a file from `save_rollouts`, and none of the other routes.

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
                store = _Store(file)
                numbers = _chosen(samples, len(store.index), "samples")
                columns = _chosen(layers, store.layers, "layers")
            for number in numbers:
                yield store.rollout(number, columns, f"{path} sample {number}")
    except (OSError, SafetensorError) as error:
        raise MoeExtError(
            f"{path}: cannot be read as safetensors ({error}). Pass a whole file from "
            "save_rollouts."
        ) from None


def _chosen(numbers: Iterable[int] | None, count: int, what: str) -> list[int]:
    if numbers is None:
        return list(range(count))
    chosen = [whole_number(f"one of the {what}", number, 0) for number in numbers]
    if max(chosen, default=0) >= count:
        raise MoeExtError(f"it has {count} {what}, so no number {max(chosen)}. Count from 0.")
    return chosen


class _Store:
    """An open file whose index has been checked against the sizes of its tensors."""

    def __init__(self, file: Any) -> None:
        metadata = file.metadata() or {}
        if metadata.get("format") != _FORMAT:
            raise MoeExtError("it holds no rollouts. Pass a file from save_rollouts.")
        if (version := metadata.get("version")) not in ("1", _VERSION):
            raise MoeExtError(
                f"it has format version {version!s:.20}, and this release reads "
                f"up to version {_VERSION}. Upgrade megatron-moe-ext."
            )
        names = [name for name in _TENSORS if name != "declared" or version != "1"]
        self._slices = {name: file.get_slice(name) for name in names}
        shapes = {name: tensor.get_shape() for name, tensor in self._slices.items()}
        damaged = MoeExtError("its index does not match its tensors. Write the file again.")
        for name in names:
            axes, types = _TENSORS[name]
            if len(shapes[name]) != axes or self._slices[name].get_dtype() not in types:
                raise damaged
        self.layers, total, self.topk = shapes["experts"]
        self.index, self._rewards = file.get_tensor("index"), file.get_tensor("rewards")
        if self.index.shape != (len(self._rewards), 4) or not (self.index.size and self.topk):
            raise damaged
        tokens, prompts, scored, mask_bytes = self.index.T
        check_size(int(tokens.max()), self.layers, self.topk)
        sizes = np.stack([tokens, (tokens - prompts) * scored, mask_bytes], axis=1)
        self._offsets = np.concatenate([[[0, 0, 0]], sizes.cumsum(axis=0)])
        ends = [shapes[name][0] for name in ("token_ids", "logprobs", "gaps")]
        in_range = (
            (prompts >= 0) & (prompts <= tokens) & np.isin(scored, (0, 1)) & (mask_bytes >= 0)
        )
        if not in_range.all() or (sizes > ends).any() or not self.layers:
            raise damaged
        if self._offsets[-1].tolist() != ends or {total, *shapes.get("declared", ())} != {ends[0]}:
            raise damaged

    def rollout(self, number: int, columns: list[int], name: str) -> Sample:
        tokens, logprobs, masks = map(slice, *self._offsets[number : number + 2].tolist())
        _, prompt_length, scored, mask_bytes = self.index[number].tolist()
        with naming(name):
            routes = self._routes(tokens, masks, columns, prompt_length) if mask_bytes else None
        reward = self._rewards[number]
        kind: Any = Rollout if routes is not None and prompt_length else Sample
        sample: Sample = kind(
            self._part("token_ids", tokens),
            prompt_length,
            self._part("logprobs", logprobs) if scored else None,
            routes,
            None if np.isnan(reward) else reward,
            name,
        )
        return sample

    def _part(self, name: str, part: slice) -> np.ndarray:
        """safetensors refuses an empty slice at a tensor's end."""
        return self._slices[name][part] if part.stop > part.start else np.empty(0, np.uint8)

    def _routes(self, tokens: slice, masks: slice, columns: list[int], prompt: int) -> Routes:
        experts = self._slices["experts"]
        dtype = {"U8": np.int16, "U16": np.int32, "U32": np.int64}[experts.get_dtype()]
        ids = np.zeros((tokens.stop - tokens.start, self.layers, self.topk), dtype)
        for column in columns:
            ids[:, column] = experts[column : column + 1, tokens][0]
        restore_missing(ids, self._part("gaps", masks).tobytes())
        if "declared" in self._slices:
            excused = self._part("declared", tokens).astype(bool)
        else:  # Version 1 kept a start offset only as the prompt's leading rows without a route.
            excused = np.logical_and.accumulate((ids < 0).all(axis=(1, 2)))
            excused[prompt:] = False
        absent = sorted(set(range(self.layers)).difference(columns))
        ids[:, absent] = -1
        return make_routes(ids, absent, declared=excused)
