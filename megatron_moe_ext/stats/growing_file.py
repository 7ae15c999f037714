"""A safetensors file that gains tensors atomically, at a constant cost.

The format is an 8-byte length, a JSON header that may end in spaces, and the data with nothing
after it. So a file cannot grow in place and stay valid. There are two copies instead: the hidden
one catches up with the visible one, takes the new tensors, and the two swap names. Before a
copy's header is full, another thread makes one with more room.
"""

import json
import os
import struct
from concurrent.futures import Executor, Future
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
    """Call `stage`, `publish` and `plan_ahead`. The first two may raise OSError, and be retried."""

    def __init__(self, path: Path, metadata: dict[str, str], background: Executor) -> None:
        self._path, self._background = path, background
        self._spare_path = path.with_name(f".{path.name}.next")
        self._link_path = path.with_name(f".{path.name}.last")
        self._larger_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        self._opening = json.dumps({"__metadata__": metadata})[:-1].encode()
        self._visible = self._staged = _Extent(0, 0, 0)
        self._spare: _Extent | None = None
        self._larger: Future[_Extent] | None = None

    def has_room(self, names: list[str], size: int) -> bool:
        return self._visible.header + len(self._entries(names, size)) < MAX_HEADER

    def stage(self, names: list[str], rows: np.ndarray) -> None:
        """Prepare a version with one more int64 tensor per name and row of `rows`.

        A second call before `publish` replaces the first, and must have the same names and shape.
        """
        visible, entries = self._visible, self._entries(names, rows.shape[1])
        header = visible.header + len(entries)
        is_smaller = self._spare is not None and self._spare.room <= visible.room
        if self._larger and ((is_smaller and self._larger.done()) or not self._fits(header)):
            larger, self._larger = self._larger, None
            with suppress(OSError):
                self._take(larger.result())
        if not self._fits(header):  # The first step, or the one after a failure.
            self._take(self._copy(visible, max(_GROWTH * header, _FIRST_ROOM * len(entries))))
        spare = self._spare
        assert spare is not None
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
        # has no hard links the old copy is lost, and `plan_ahead` makes another.
        self._link_path.unlink(missing_ok=True)
        with suppress(OSError):
            os.link(self._path, self._link_path)
        os.replace(self._spare_path, self._path)
        old, self._visible, self._spare = self._visible, self._staged, None
        with suppress(OSError):
            os.replace(self._link_path, self._spare_path)
            self._spare = old

    def plan_ahead(self) -> None:
        """Begin a new hidden copy if there is none, or if its header is half full."""
        visible, room = self._visible, self._spare.room if self._spare else 0
        if self._larger is None and room < min(2 * visible.header, MAX_HEADER):
            roomy = visible.room >= 2 * visible.header
            room = visible.room if roomy else _GROWTH * visible.header
            self._larger = self._background.submit(self._copy, visible, room)

    def remove_spare(self) -> None:
        if self._larger and not self._larger.cancel():
            self._larger.exception()  # waits
        self._spare = self._larger = None
        for path in self._spare_path, self._link_path, self._larger_path:
            path.unlink(missing_ok=True)

    def _fits(self, header: int) -> bool:
        return self._spare is not None and header < self._spare.room and self._spare_path.exists()

    def _take(self, larger: _Extent) -> None:
        os.replace(self._larger_path, self._spare_path)
        self._spare = larger

    def _copy(self, visible: _Extent, room: int) -> _Extent:
        """Safe beside `stage` and `publish`, since no copy ever changes what it once showed."""
        room = min(room + -room % 8, MAX_HEADER)
        try:
            with open(self._larger_path, "wb") as file:
                file.write(struct.pack("<Q", room) + b" " * room)
                self._catch_up(file, _Extent(room, 0, 0), visible)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self._larger_path.unlink(missing_ok=True)
            raise
        return visible._replace(room=room)

    def _catch_up(self, file: BinaryIO, has: _Extent, wanted: _Extent) -> None:
        if not wanted.header:
            return
        with open(self._path, "rb") as source:
            room = int.from_bytes(source.read(8), "little")  # of whichever copy has the name now
            for start, to, size in (
                (has.header, has.header, wanted.header - has.header),
                (room + has.data, has.room + has.data, wanted.data - has.data),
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
