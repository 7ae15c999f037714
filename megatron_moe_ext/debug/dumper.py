"""Saves tensors during a run, in files that `moe-ext compare` and SGLang's comparator read."""

import itertools
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.debug.names import escape, format_name
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, atomic_path, local_path, require_writable

# The readers of the files give these keys their own meaning.
_RESERVED = ("step", "rank", "dump_index", "filename", "duplicate_index", "tokens", "dims")

# The n-th dumper that each rank makes for a folder belongs to one run.
_dumpers_made: Counter[str] = Counter()


class Dumper:
    """Writes one file per dump to `folder/run_name`. With no arguments it is off.

    The files are those of SGLang's dumper, and `moe-ext compare` finds where two runs diverge.

    Args:
        folder: Where runs go. None writes no files.
        run_name: By default, the ranks agree on one through `torch.distributed`, which must be
            initialised by the first dump. A run that already has dumps is refused.
        echo: Print a line per dump to stderr, with or without a folder.
    """

    def __init__(
        self, folder: PathLike | None = None, *, run_name: str | None = None, echo: bool = False
    ) -> None:
        self._on = bool(folder) or echo
        self._folder = local_path(folder) if folder else None
        self._run_name = run_name
        self._echo = echo
        self._run_folder: Path | None = None
        self._step = 0
        self._indices = itertools.count(1)
        _dumpers_made[str(folder)] += 1
        self._run_key = f"{folder}/{_dumpers_made[str(folder)]}"

    def start(self) -> Path | None:
        """Create this run's folder and return it. The first dump does so otherwise."""
        if self._folder is not None and self._run_folder is None:
            folder = self._folder / escape(self._run_name or _shared_name(self._run_key))
            require_writable(folder)
            if any(folder.glob(f"step=*___rank={_rank()}___dump_index=*")):
                raise MoeExtError(
                    f"{folder} already holds a run's dumps, which would mix with this one's. "
                    "Remove them or choose another run name."
                )
            self._run_folder = folder
        return self._run_folder

    def on_forward_pass_start(self) -> None:
        """Begin the next step. The first is 1."""
        if self._on:
            self.start()
            self._step += 1

    def dump(self, name: str, value: object, **tags: object) -> None:
        """Save a tensor, an array, or numbers and strings, also in lists and dicts.

        Tag the layer as `layer_id`. A tag that the files use, such as `rank`, becomes `user_rank`.
        """
        if self._on:
            tags = {f"user_{key}" if key in _RESERVED else key: tag for key, tag in tags.items()}
            self._write(self._step, name, value, tags, {})

    def dump_tokens(
        self, name: str, value: torch.Tensor, *, tokens: Any, step: int, layer: int
    ) -> None:
        """Save this rank's rows of a tensor, so that runs split in other ways can be compared.

        Args:
            name: What the tensor is.
            value: `[rows, ...]`, real tokens only.
            tokens: `[rows, 2]`, each row's sequence in the micro-batch and position in it.
            step: A number for the micro-batch that does not depend on the parallel sizes.
            layer: The layer's number in the whole model, from 0.
        """
        if not self._on:
            return
        tokens = torch.as_tensor(tokens)
        if value.ndim == 0 or tokens.shape != (len(value), 2) or tokens.is_floating_point():
            raise MoeExtError(
                f"The dump {name!r} has shape {list(value.shape)} and tokens of shape "
                f"{list(tokens.shape)}. Pass one integer (sequence, position) per row."
            )
        if len(value):
            self._write(step, name, value, {"layer_id": layer}, {"tokens": tokens.tolist()})
        else:  # SGLang's comparator fails on an empty tensor
            next(self._indices)

    def _write(
        self, step: int, name: str, value: object, tags: dict[str, object], extra: dict[str, object]
    ) -> None:
        folder = self.start()
        fields = {"step": int(step), "rank": _rank(), "dump_index": next(self._indices)}
        meta: dict[str, object] = {**fields, "name": str(name)}
        for key, tag in tags.items():
            tag = tag.item() if getattr(tag, "ndim", None) == 0 else tag  # type: ignore[attr-defined]
            meta[key] = tag if type(tag) in (bool, int, float) else str(tag)
        value = _portable(value, name)
        if self._echo:
            print(f"[dump] {meta} {_describe(value)}", file=sys.stderr)
        if folder is not None:
            with atomic_path(folder / format_name(meta), RuntimeError) as scratch:
                torch.save({"value": value, "meta": meta | extra}, scratch)


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def _shared_name(key: str) -> str:
    """The name that the first rank to get here proposed.

    It goes through the rendezvous store. A broadcast would deadlock, since a pipeline stage
    reaches its first forward only after the one before it has finished its own.
    """
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    if dist.is_initialized():
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = dist.distributed_c10d._get_default_store()
        return bytes(store.compare_set(f"moe_ext/dump/{restart}/{key}", "", name)).decode()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise MoeExtError(
            "The ranks cannot agree on a run name for their dumps before torch.distributed is "
            "initialised. Dump later, or set run_name (MOE_EXT_DUMP_RUN)."
        )
    return name


def _portable(value: object, name: str) -> object:
    """A copy that loads without unpickling classes."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    if isinstance(value, torch.Tensor):
        # Saving a view would save all of the storage behind it.
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {str(key): _portable(item, name) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item, name) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise MoeExtError(
        f"The dump {name!r} holds a {type(value).__name__}, which could only be read back by "
        "unpickling. Pass tensors, arrays, numbers or strings."
    )


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"shape={list(value.shape)} {value.dtype} {value.flatten()[:5].tolist()}"
    return f"{value!r:.100}"


dumper = Dumper(
    os.environ.get("MOE_EXT_DUMP_DIR"),
    run_name=os.environ.get("MOE_EXT_DUMP_RUN"),
    echo=os.environ.get("MOE_EXT_DUMP_ECHO", "").lower() in ("1", "true", "yes", "on"),
)
"""A ready-made `Dumper`, whose calls return at once unless the environment turns it on.

`MOE_EXT_DUMP_DIR` is its `folder`, `MOE_EXT_DUMP_RUN` its `run_name`, and `MOE_EXT_DUMP_ECHO=1` its
`echo`.
"""
