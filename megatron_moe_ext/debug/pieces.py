"""Finds and loads the files of one dumped run."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from megatron_moe_ext.debug.names import parse_name
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, local_path, read_torch


@dataclass(frozen=True)
class Key:
    """What a file holds, apart from the rank that wrote it."""

    step: int
    layer: int | None
    name: str
    tags: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Piece:
    path: Path
    rank: int
    index: int

    def load(self) -> tuple[Any, np.ndarray | None]:
        """The value, and its `[rows, 2]` token positions if it has them."""
        content = read_torch(self.path)
        if not isinstance(content, dict) or "value" not in content:
            return content, None
        value, meta = content["value"], content.get("meta")
        if not isinstance(meta, dict) or not isinstance(meta.get("tokens"), list):
            return value, None
        try:
            return value, np.array(meta["tokens"], np.int64).reshape(value.shape[0], 2)
        except (ValueError, TypeError, AttributeError, IndexError, OverflowError):
            raise MoeExtError(
                f"{self.path}: its token positions do not match its rows. Dump it again."
            ) from None


def find_pieces(folder: PathLike) -> dict[Key, list[Piece]]:
    """A run's files by what they hold, each list ordered by rank and then by time."""
    pieces = defaultdict(list)
    for path in _run_files(local_path(folder)):
        tags = parse_name(path.stem)
        try:
            step, rank, index = (int(tags.pop(key)) for key in ("step", "rank", "dump_index"))
            name = tags.pop("name")
        except (KeyError, ValueError):
            raise MoeExtError(
                f"{path}: a dump's file name needs step, rank, dump_index and name. Move it away."
            ) from None
        spellings = (key for key in ("layer_id", "layer") if tags.get(key, "").isdecimal())
        layer = int(tags.pop(key)) if (key := next(spellings, None)) else None
        pieces[Key(step, layer, name, tuple(sorted(tags.items())))].append(Piece(path, rank, index))
    return {key: sorted(found, key=lambda p: (p.rank, p.index)) for key, found in pieces.items()}


def _run_files(folder: Path) -> list[Path]:
    """The dumps in `folder`, or in the one run below it."""

    def dumps(run: Path) -> list[Path]:
        visible = (path for path in run.iterdir() if not path.name.startswith("."))
        return sorted(path for path in visible if path.suffix.lower() == ".pt")

    try:
        if files := dumps(folder):
            return files
        runs = [run for run in sorted(folder.iterdir()) if run.is_dir() and dumps(run)]
    except OSError as error:
        raise MoeExtError(f"{folder}: cannot be read ({error.strerror}). Pass a folder.") from None
    if not runs:
        raise MoeExtError(f"{folder}: holds no dumps. Pass the folder that the dumper wrote to.")
    if len(runs) > 1:
        raise MoeExtError(f"{folder}: holds {len(runs)} runs. Pass one, such as {runs[-1]}.")
    return dumps(runs[0])
