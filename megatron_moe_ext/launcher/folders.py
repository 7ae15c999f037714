"""Writing a folder from all ranks, so that it is whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.world import failing_together, on_first_rank

SCRATCH = ".unfinished.tmp"


def require_empty(folder: Path) -> None:
    # A new disk comes with lost+found, and a killed run leaves its scratch folder.
    if folder.exists() and (
        not folder.is_dir() or set(os.listdir(folder)) - {"lost+found", SCRATCH}
    ):
        raise MoeExtError(f"{folder} is not empty, and is never overwritten. Choose a new folder.")


@contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """Collective. Yields a scratch folder, whose files are in `folder` once all ranks are done.

    On failure `folder` is as it was, and all ranks raise the same `MoeExtError`.
    """
    scratch = on_first_rank(lambda: _begin(folder))
    try:
        with failing_together(), _writing(folder):
            yield scratch
        on_first_rank(lambda: _publish(scratch, folder))
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _begin(folder: Path) -> Path:
    with _writing(folder):
        require_empty(folder)
        # A folder that exists is filled and never replaced, because it may be a mount point.
        scratch = folder / SCRATCH if folder.exists() else Path(f"{folder}{SCRATCH}")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
    return scratch


def _publish(scratch: Path, folder: Path) -> None:
    with _writing(folder):
        for path in [*scratch.rglob("*"), scratch]:
            _sync(path)
        if scratch.name != SCRATCH:
            scratch.rename(folder)
        else:  # Readers know a model by its JSON files, so those appear last.
            for path in sorted(scratch.iterdir(), key=lambda path: path.suffix == ".json"):
                path.rename(folder / path.name)
        _sync(scratch.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # as torch wraps it
        if not isinstance(cause, OSError):
            raise
        raise MoeExtError(
            f"Cannot write {folder} ({cause}). Free some space or choose another folder."
        ) from None
