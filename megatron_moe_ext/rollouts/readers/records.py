"""JSON values from files, one at a time: JSON Lines, server-sent events, or a .json file."""

import glob
import json
import os
import re
from collections.abc import Iterator

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import (
    PathLike,
    format_suffix,
    local_path,
    open_text,
    read_text,
    unique_keys,
)

END_OF_STREAM = "[DONE]"
MAX_MB = 17_000  # a million tokens x 128 layers x top-16 from SGLang is two thirds of it

_FORMATS = (
    "The name decides how text is read: .json as JSON of any layout, others as JSON Lines or an "
    "event stream, and .gz through gzip. Unpack zstd, xz, bzip2, zip and tar, and gunzip saved "
    "rollouts. Load parquet, .pt and .npz in Python, and give the records to parse_rollouts. To "
    "leave out a folder's other files, pass a pattern such as 'run/*.jsonl'."
)
_NOT_BLANK = re.compile(r"[^\s\ufeff]")  # joined files may each bring a byte order mark
_EVENT = re.compile(r"[\s\ufeff]*(data:|(event|id|retry|):.*)")
_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def find_files(path: PathLike) -> list[str]:
    """The file itself, or those below a folder or matching a pattern, but for hidden ones."""
    local, name = local_path(path), os.path.expanduser(path)  # reports spell it as it was given
    if os.path.isdir(local):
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
    """Yield each record after a name for it. Only a .json file is held in memory whole."""
    count = 0
    try:
        for place, text in _texts(path):
            try:
                for value in _values(text):
                    count += 1
                    yield f"{path} record {count}{place}", value
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 ", "") if place else error
                raise MoeExtError(
                    f"{path} record {count + 1}{place}: not valid JSON ({cause}). Save each record "
                    "or reply whole."
                ) from None
    except MoeExtError as error:
        # A file that fails at once may be of another format, or a stranger in a folder.
        raise MoeExtError(str(error) + f" {_FORMATS}" * (count == 0)) from None


def _texts(path: PathLike) -> Iterator[tuple[str, str]]:
    """A .json file whole, or else each line's JSON, after the words that say where it is."""
    if format_suffix(path) == ".json":
        yield "", read_text(path, MAX_MB)
        return
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_MB * 10**6), ""), 1):
            if len(line) == MAX_MB * 10**6:
                raise MoeExtError(f"{path}: line {number} passes the limit of {MAX_MB} MB.")
            event = _EVENT.match(line)
            yield f" (line {number})", line[event.end() if event else 0 :].rstrip()


def _values(text: str) -> Iterator[object]:
    """The JSON values that follow each other in `text`. An array stands for its items."""
    if text.lstrip() == END_OF_STREAM:
        yield END_OF_STREAM
        return
    end = 0
    while start := _NOT_BLANK.search(text, end):
        value, end = _DECODER.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]
