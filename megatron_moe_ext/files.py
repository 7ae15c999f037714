"""Reading files by their suffix, and writing them so that a crash leaves no half of one."""

import gzip
import io
import json
import math
import os
import re
import tempfile
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.nodes import Node

from megatron_moe_ext.errors import MoeExtError, explaining_imports

PathLike = str | os.PathLike[str]

# Path turns s3://bucket into s3:/bucket, so one slash has to do.
_NOT_LOCAL = re.compile(r"~|[A-Za-z][\w+.:-]+:/|(.*/)?\$\{?[A-Za-z_]")
# docs/reference/settings.md states these limits.
_MAX_JSON_MB, _MAX_YAML_MB = 500, 16
_MAX_VALUES, _MAX_VALUES_PER_BYTE = 1_000_000, 20

# Wraps each file that is opened. The commands set it to show how far a read has come.
read_watcher: ContextVar[Callable[[io.BufferedReader], io.BufferedReader]] = ContextVar(
    "read_watcher", default=lambda file: file
)


def local_path(path: PathLike) -> Path:
    """The one rule for a path that a user gives. `~` is the home folder, and a URL is refused."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise MoeExtError(f"{path!r:.60} is no path. Give the name of a file or folder.")
    if re.search("[\ud800-\udbff]", text):
        raise MoeExtError(
            f"{text!r:.60} holds half a character, as YAML does not join JSON's pairs of escapes. "
            "End the name of a JSON file in .json."
        )
    text = os.path.expanduser(text)
    if _NOT_LOCAL.match(text):
        raise MoeExtError(
            f"{text}: a URL, a variable or an unknown user's ~ is no local path. Write out the "
            "path of a local or mounted file or folder."
        )
    # Path drops the ./ of ./~, which would then mean something else.
    return Path(text).absolute() if _NOT_LOCAL.match(str(Path(text))) else Path(text)


def format_suffix(path: PathLike) -> str:
    """The ending that says what a file holds: `.json` for `a.JSON` and for `a.json.gz`."""
    return Path(local_path(path).name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: PathLike) -> Iterator[TextIO]:
    """Open UTF-8 text, which is gzipped if the name ends in .gz."""
    local = local_path(path)
    try:
        with open(local, "rb") as file:
            raw = read_watcher.get()(file)
            stream = gzip.GzipFile(fileobj=raw) if local.suffix.lower() == ".gz" else raw
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
                yield text
    except UnicodeError as error:
        raise MoeExtError(
            f"{path}: not text in UTF-8 ({error}). Save it as UTF-8, not as UTF-16 or a code page. "
            "If it is gzipped or torch's, end its name in .gz or .pt."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MoeExtError(
            f"{path}: the gzip data is cut short or damaged ({error}). Copy it again."
        ) from None
    except OSError as error:
        raise MoeExtError(
            f"{path}: cannot be read ({error.strerror}). Give the path of a file that you may read."
        ) from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. The default would let a repeated key replace the first without a word."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r:.40} appears twice")
    return result


def read_text(path: PathLike, most_mb: int) -> str:
    pieces: list[str] = []
    with open_text(path) as text:
        while len(pieces) <= most_mb and (piece := text.read(1_000_000)):
            pieces.append(piece)
    if len(pieces) > most_mb:
        raise MoeExtError(
            f"{path}: holds more than the limit of {most_mb} MB. Check that it is the right file, "
            "and save large tables as .pt."
        )
    return "".join(pieces)


def _count_values(item: Any, known: dict[int, float]) -> float:
    """The values in loaded data or a YAML node once every shared part is written out."""
    parts = item.value if isinstance(item, Node) else item
    if isinstance(parts, str | bytes):
        return 1 + len(parts) // 16
    if not isinstance(parts, dict | list | tuple):
        return math.prod(getattr(item, "shape", ()))
    if id(parts) not in known:
        known[id(parts)] = math.inf  # If it turns up inside itself.
        children = [*parts, *parts.values()] if isinstance(parts, dict) else parts
        known[id(parts)] = 1 + sum(_count_values(child, known) for child in children)
    return known[id(parts)]


def _check_expansion(path: PathLike, root: object, num_bytes: int, cause: str) -> None:
    """Refuse a small file that stands for more data than anything could go through."""
    most = max(_MAX_VALUES, _MAX_VALUES_PER_BYTE * num_bytes)
    if _count_values(root, {}) > most:
        raise MoeExtError(
            f"{path}: its {cause} stand for more than the limit of {most:,} values. Write out the "
            "values that you need, without them."
        )


def read_json(path: PathLike) -> Any:
    content = read_text(path, _MAX_JSON_MB)
    try:
        return json.loads(content, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise MoeExtError(f"{path}: not valid JSON ({error}). Correct it there.") from None


def read_yaml(path: PathLike) -> Any:
    """YAML 1.2, in which `1e-6` is a number, `010` is ten, and `2:30` and `off` are text."""
    content = read_text(path, _MAX_YAML_MB)
    # The optional C parser is older, and rejects a colon inside a [list] of paths.
    yaml = YAML(typ="safe", pure=True)
    try:
        if (root := yaml.compose(content)) is None:
            return None
        _check_expansion(path, root, len(content), "aliases")  # Merging `<<` would expand them.
        return yaml.constructor.construct_document(root)
    except MoeExtError:
        raise
    except DuplicateKeyError as error:
        key, line = str(error.problem).split('"')[1], error.problem_mark.line + 1
        cause = f"the key {key!r} appears twice, again in line {line}"
    except Exception as error:  # Beside YAMLError, odd tags and keys raise built-in ones.
        cause = " ".join(str(error).split())
    raise MoeExtError(f"{path}: not valid YAML ({cause:.500}). Correct it there.")


@explaining_imports()
def read_torch(path: PathLike) -> Any:
    import torch

    path = local_path(path)
    try:
        content = torch.load(path, weights_only=True, map_location="cpu")
        _check_expansion(path, content, os.path.getsize(path), "shared lists and tensor views")
    except MoeExtError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise MoeExtError(
            f"{path}: it is damaged, or holds more than tensors and plain values, and objects are "
            f"never unpickled ({type(error).__name__}). Save it again without them."
        ) from None
    return content


def read_document(path: PathLike) -> dict[Any, Any]:
    """A dict from a JSON or torch file, if its name says so, and else from YAML."""
    readers = {".json": read_json, ".pt": read_torch, ".pth": read_torch}
    document = readers.get(format_suffix(path), read_yaml)(path)
    if not isinstance(document, dict):
        found = "nothing" if document is None else f"a {type(document).__name__}"
        raise MoeExtError(f"{path}: holds {found}. Give a JSON, YAML or .pt file with named keys.")
    return document


@contextmanager
def atomic_path(path: PathLike, failure: type[Exception] = OSError) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds.

    `failure` is what the block's library raises in place of OSError.
    """
    target = local_path(path)
    scratch = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        try:
            yield scratch
            with open(scratch, "rb") as written:
                os.fsync(written.fileno())
            os.replace(scratch, target)
        finally:
            scratch.unlink(missing_ok=True)
    except (OSError, failure) as error:
        cause = "it is a folder" if os.path.isdir(target) else getattr(error, "strerror", error)
        raise MoeExtError(
            f"Cannot write {target} ({cause}). Free some space or choose another path."
        ) from None


def require_writable(folder: PathLike) -> None:
    """Create `folder` and prove that it takes a file, so that a job fails at start-up."""
    folder = local_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MoeExtError(
            f"Cannot write to the folder {folder} ({error.strerror}). Choose another one."
        ) from None


@explaining_imports()
def write_document(path: Path, document: dict[str, Any]) -> None:
    """Write a dict of plain values and arrays: with torch if `path` ends in .pt, else as JSON."""
    if path.suffix == ".pt":
        import torch

        buffer = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError.
        torch.save({key: torch.tensor(value) for key, value in document.items()}, buffer)
        write_file(path, buffer.getvalue())
    else:
        text = json.dumps(document, default=lambda array: array.tolist())
        write_file(path, f"{text}\n".encode())


def write_file(path: Path, content: bytes) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
