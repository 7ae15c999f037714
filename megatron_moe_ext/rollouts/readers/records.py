"""JSON values from files, one at a time: JSON Lines, an array, or server-sent events."""

import glob
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import TextIO

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, local_path, open_text, unique_keys

END_OF_STREAM = "[DONE]"
MAX_RECORD_CHARS = 2**34  # a million tokens x 128 layers x top-16 from SGLang is two thirds of it

_FORMATS = (
    "The formats that are read are JSON Lines, a JSON array and an event stream, each plain or "
    "gzipped, and the safetensors of save_rollouts. Unpack zstd, xz, bzip2, zip and tar first. "
    "Load parquet, .pt and .npz in Python, and give the records to parse_rollouts. To leave out a "
    "folder's other files, pass a pattern such as 'run/*.jsonl'."
)
_BLOCK = 2**18
_BLANK = re.compile(r"[\s\ufeff]*")  # joined files may each bring a byte order mark
_EVENT = re.compile(r"[\s\ufeff]*(data|event|id|retry|):")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def find_files(path: PathLike) -> list[str]:
    """The file itself, or those below a folder or matching a pattern, but for hidden ones."""
    name = str(local_path(path))
    if os.path.isdir(name):
        pattern = os.path.join(glob.escape(name), "**")
    elif os.path.exists(name):
        return [name]
    else:
        pattern = name
    files = [file for file in glob.iglob(pattern, recursive=True) if not os.path.isdir(file)]
    if not files:
        raise MoeExtError(
            f"{name}: cannot be read (no file is there). Pass a file of rollouts, a folder of "
            "them, or a pattern that matches files, such as 'run/**/*.jsonl'."
        )
    # Numbers count by value, so that step_2 comes before step_10.
    files.sort(key=lambda file: (re.sub(r"\d+", lambda n: n[0].zfill(32), file), file))
    # A link such as `latest` must not make a step count twice.
    return list({os.path.realpath(file): file for file in files}.values())


def read_records(path: PathLike) -> Iterator[tuple[str, object]]:
    """Yield each record after a name for it. Holds about one record in memory."""
    with open_text(path) as text:
        try:
            yield from _scan(path, text)
        except UnicodeError:
            raise MoeExtError(f"{path}: not text in UTF-8 or UTF-16. {_FORMATS}") from None


def _scan(path: PathLike, text: TextIO) -> Iterator[tuple[str, object]]:
    head = text.read(_BLOCK)
    if _EVENT.match(head):
        scanner = _Scanner(path, "", _event_reader(head, text))
    else:
        scanner = _Scanner(path, head, text.read)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.record()
        elif not scanner.take("]"):
            yield scanner.record()
            while scanner.take(","):
                yield scanner.record()
            if not scanner.take("]"):
                raise scanner.fault("the array needs ',' or ']' here")


def _event_reader(head: str, text: TextIO) -> Callable[[int], str]:
    """Read an event stream as its JSON payloads, keeping the line numbers."""

    def payload(line: str) -> str:
        event = _EVENT.match(line)
        if not event:
            return line
        data = line[event.end() :].strip() if event[1] == "data" else ""
        return (f'"{data}"' if data == END_OF_STREAM else data) + "\n"

    def read(size: int) -> str:
        nonlocal head
        block, head = (head or text.read(size)) + text.readline(MAX_RECORD_CHARS), ""
        return "".join(map(payload, re.findall(r".*\n|.+", block)))

    return read


class _Scanner:
    """A window on the text that grows only while a record does not fit."""

    def __init__(self, path: PathLike, head: str, read: Callable[[int], str]) -> None:
        self._path, self._text, self._read = path, head, read
        self._at, self._line, self._count, self._last_size = 0, 1, 0, 0

    def _extend(self) -> bool:
        held = len(self._text) - self._at
        if held >= MAX_RECORD_CHARS:
            raise self.fault(f"it exceeds the limit of {MAX_RECORD_CHARS} characters")
        more = self._read(min(max(_BLOCK, held, 2 * self._last_size), MAX_RECORD_CHARS - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._advance(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def record(self) -> tuple[str, object]:
        self.peek()
        if len(self._text) - self._at <= self._last_size:  # or it is likely to be parsed twice
            self._extend()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # The window may end inside a string, or inside a short token such as -Infinity.
                open_ended = "Unterminated" in error.msg or error.pos > len(self._text) - 12
                if not open_ended or not self._extend():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    cut = ", where the file ends" if open_ended else ""
                    raise self.fault(f"{cause} in line {line}{cut}") from None
            except RecursionError:
                raise self.fault("it is nested too deeply") from None
            except ValueError as error:
                raise self.fault(str(error)) from None
        name, self._last_size = self._name(), end - self._at
        self._count += 1
        self._advance(end)
        return name, value

    def _name(self) -> str:
        return f"{self._path} record {self._count + 1} (line {self._line})"

    def fault(self, cause: str) -> MoeExtError:
        # A file that fails at once may be of another format, or a stranger in a folder.
        formats = f" {_FORMATS}" * (self._count == 0)
        return MoeExtError(
            f"{self._name()}: not valid JSON ({cause}). Save each record or reply whole.{formats}"
        )
