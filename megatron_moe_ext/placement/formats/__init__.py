"""Placement files of the serving engines.

Each engine's module has `KEY`, which marks its files, `SUFFIXES`, the endings that they may
have, `read(document) -> FileContents` and `write(placement, path)`. `DISPATCH` is the rule by which
the engine picks a replica. `launch(placement, path, dispatch)` gives the flags that start it with
that file, and a note on what else it needs.
"""

import os
from pathlib import Path
from types import ModuleType

from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike, read_document
from megatron_moe_ext.placement.dispatch import Rule
from megatron_moe_ext.placement.formats import ascend, fastdeploy, sglang, trtllm
from megatron_moe_ext.placement.table import FileContents

FORMATS = {"trtllm": trtllm, "sglang": sglang, "ascend": ascend, "fastdeploy": fastdeploy}


def writer_for(path: Path | None, format: str) -> ModuleType:
    """The module of `format`, once it is known that `path` suits it."""
    if format not in FORMATS:
        raise MoeExtError(f"There is no format {format!r}. Use one of {', '.join(FORMATS)}.")
    module = FORMATS[format]
    if path is not None and os.path.isdir(path):
        raise MoeExtError(f"{path} is a folder. Give the name of the placement file.")
    if path is not None and path.suffix not in module.SUFFIXES:
        raise MoeExtError(
            f"{path}: a file in the {format} format must end in {' or '.join(module.SUFFIXES)}. "
            "Change the name or the format."
        )
    return module


def rule_for(format: str, dispatch: Rule | None) -> Rule:
    """The rule to plan for: that of the format's engine, unless the user says that it is even."""
    own: Rule = writer_for(None, format).DISPATCH
    if dispatch not in (None, own, "even"):
        raise MoeExtError(
            f"The engine of the {format} format has no {dispatch} dispatch. Leave the dispatch "
            "out, or give the format of your engine."
        )
    return dispatch or own


def read_contents(path: PathLike) -> FileContents:
    """Read a placement file in the format whose key it has."""
    document = read_document(path)
    with naming(path):
        for module in FORMATS.values():
            if module.KEY in document:
                return module.read(document)
        keys = ", ".join(module.KEY for module in FORMATS.values())
        raise MoeExtError(f"not a placement. Give a file with one of the keys {keys}.")
