"""A safetensors file that gains tensors atomically, at a constant cost on average.

Saving it anew in every step would cost more with each, and TensorRT-LLM allows one file a rank.

The format is an 8-byte length, a JSON header that may end in spaces, and the data with nothing
after it. So a file cannot grow in place and stay valid. There are two copies instead: the hidden
one catches up with the visible one, takes the new tensors, and the two swap names.
"""

import json
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

MAX_HEADER = 100_000_000  # safetensors cannot open a file with a longer one.
_FIRST_ROOM = 64  # Appends that the first header has room for.
_GROWTH = 8  # A full header means copying the whole file. Room is cheap beside the data.
_CHUNK = 2**20


class _Extent(NamedTuple):
    """Bytes of one copy: reserved for the header, used of that before its last brace, and data."""

    room: int
    header: int
    data: int


class GrowingFile:
    """Call `stage` and then `publish`. Both may raise OSError, and be retried."""

    def __init__(self, path: Path, metadata: dict[str, str]) -> None:
        self._path = path
        self._spare_path = path.with_name(f".{path.name}.next")
        self._link_path = path.with_name(f".{path.name}.last")
        self._opening = json.dumps({"__metadata__": metadata})[:-1].encode()
        self._visible = self._staged = _Extent(0, 0, 0)
        self._spare: _Extent | None = None

    def has_room(self, names: list[str], size: int) -> bool:
        return self._visible.header + len(self._entries(names, size)) < MAX_HEADER

    def stage(self, names: list[str], rows: np.ndarray) -> None:
        """Prepare a version with one more int64 tensor per name and row of `rows`.

        A second call before `publish` replaces the first, and must have the same names and shape.
        """
        visible, entries = self._visible, self._entries(names, rows.shape[1])
        header = visible.header + len(entries)
        spare = self._spare
        if spare is None or header >= spare.room or not self._spare_path.exists():
            wanted = max(_GROWTH * header, _FIRST_ROOM * len(entries))
            room = visible.room if header < visible.room else min(wanted + -wanted % 8, MAX_HEADER)
            self.remove_spare()
            self._spare_path.write_bytes(struct.pack("<Q", room) + b" " * room)
            spare = self._spare = _Extent(room, 0, 0)
        with open(self._spare_path, "r+b") as file:
            self._catch_up(file, spare, visible)
            file.seek(8 + visible.header)
            file.write(entries + b"}")
            file.seek(8 + spare.room + visible.data)
            file.write(rows.astype("<i8").tobytes())
            file.flush()
            os.fsync(file.fileno())
        self._staged = _Extent(spare.room, header, visible.data + 8 * rows.size)

    def publish(self) -> None:
        # The link keeps the old copy while its name goes to the new one. Where the file system
        # has no hard links the old copy is lost, and `stage` makes another.
        self._link_path.unlink(missing_ok=True)
        with suppress(OSError):
            os.link(self._path, self._link_path)
        os.replace(self._spare_path, self._path)
        old, self._visible, self._spare = self._visible, self._staged, None
        with suppress(OSError):
            os.replace(self._link_path, self._spare_path)
            self._spare = old

    def remove_spare(self) -> None:
        self._spare = None
        for path in self._spare_path, self._link_path:
            path.unlink(missing_ok=True)

    def _catch_up(self, file: BinaryIO, has: _Extent, wanted: _Extent) -> None:
        if not wanted.header:
            return
        with open(self._path, "rb") as source:
            for start, to, size in (
                (has.header, has.header, wanted.header - has.header),
                (wanted.room + has.data, has.room + has.data, wanted.data - has.data),
            ):
                source.seek(8 + start)
                file.seek(8 + to)
                for done in range(0, size, _CHUNK):
                    file.write(source.read(min(_CHUNK, size - done)))

    def _entries(self, names: list[str], size: int) -> bytes:
        starts = range(self._visible.data, self._visible.data + 8 * size * len(names), 8 * size)
        text = "".join(
            f',"{name}":{{"dtype":"I64","shape":[{size}],"data_offsets":[{at},{at + 8 * size}]}}'
            for name, at in zip(names, starts, strict=True)
        )
        return (b"" if self._visible.header else self._opening) + text.encode()
