"""Writing a model's weights as a Hugging Face folder, or in Megatron's own format.

The former is the source checkpoint with new values: the same files, names, shapes and dtypes.
Rank 0 writes it, and holds one tensor at a time.
"""

import itertools
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.utils import unwrap_model
from torch.distributed.checkpoint import CheckpointException

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.folders import whole_folder
from megatron_moe_ext.launcher.names import Piece, list_pieces
from megatron_moe_ext.launcher.tensors import DTYPES, INDEX, Stored
from megatron_moe_ext.launcher.world import failing_together, from_every_rank

# The config, the tokenizer, and a model's own code.
_COPIED = (
    INDEX, "config.json", "generation_config.json", "*token*.json", "vocab.*", "merges.txt",
    "*.model", "*.tiktoken", "chat_template.*", "additional_chat_templates/*", "*.py",
)  # fmt: skip

_Part = tuple[tuple[slice, ...], torch.Tensor]  # an index into a tensor, and the values there


def export_weights(chunks: Sequence[Any], checkpoint: Checkpoint, folder: Path) -> None:
    """Write the chunks' weights to `folder`, which must be new or empty. Collective.

    `checkpoint` is the one that the chunks were built from, and its files must still be there:
    tensors that the model does not hold, such as MTP layers, are copied from them. On return the
    folder is complete. On failure it is as it was, and all ranks raise the same `MoeExtError`.
    """
    with failing_together():
        pieces = list_pieces(chunks, checkpoint)
    tensors = _send_to_rank_0(pieces, checkpoint.tensors)
    with whole_folder(folder) as scratch:
        try:
            if dist.get_rank() == 0:
                _write_folder(checkpoint, tensors, scratch)
        finally:
            for _ in tensors:  # the other ranks send all, even if rank 0 has stopped writing
                pass


def export_for_megatron(chunks: Sequence[Any], folder: Path) -> None:
    """The same as a Megatron distributed checkpoint, of which every rank writes its part."""
    state = {
        f"model{i}": unwrap_model(chunk).sharded_state_dict() for i, chunk in enumerate(chunks)
    }
    with whole_folder(folder) as scratch:
        try:
            dist_checkpointing.save(state, str(scratch))
        except CheckpointException as error:
            # Every rank gets one, but only the first rank's has the cause.
            causes = re.findall(r"\[Errno \d+\] [\w ]+", str(error))
            raise OSError(causes[0] if causes else str(error).strip().splitlines()[-1]) from None


def _send_to_rank_0(pieces: list[Piece], names: Iterable[str]) -> Iterator[list[_Part]]:
    """For each name, the tensor's parts on rank 0. There are none if no rank holds it."""
    me, device = dist.get_rank(), pieces[0].view.device
    plan: dict[str, dict[str, Any]] = defaultdict(dict)
    held = from_every_rank([(piece.name, piece.where, piece.view.dtype) for piece in pieces])
    for rank, theirs in enumerate(held):
        for number, (name, index, dtype) in enumerate(theirs):
            # Of the ranks that hold the same part, the first sends it.
            plan[name].setdefault(str(index), (rank, number, index, dtype))
    for name in names:
        parts = []
        for rank, number, index, dtype in plan[name].values():
            if me == rank == 0:
                parts.append((index, pieces[number].view))
            elif me == rank:
                dist.send(pieces[number].view.contiguous().flatten(), 0)
            elif me == 0:
                size = math.prod(axis.stop - axis.start for axis in index)
                dist.recv(values := torch.empty(size, dtype=dtype, device=device), rank)
                parts.append((index, values.cpu()))
        yield parts


def _write_folder(checkpoint: Checkpoint, tensors: Iterator[list[_Part]], folder: Path) -> None:
    def target(path: Path) -> Path:
        path = folder / path.relative_to(checkpoint.folder)
        path.parent.mkdir(exist_ok=True, parents=True)
        return path

    for path, group in itertools.groupby(checkpoint.tensors.values(), lambda t: t.path):
        if not os.access(path, os.R_OK):
            raise MoeExtError(f"Keep {path} readable: an export copies from it.")
        with open(path, "rb") as old, open(target(path), "wb") as new:
            _write_file(old, new, list(group), tensors)
    for path in {path for pattern in _COPIED for path in checkpoint.folder.glob(pattern)}:
        shutil.copyfile(path, target(path))


def _write_file(
    old: BinaryIO, new: BinaryIO, content: list[Stored], tensors: Iterator[list[_Part]]
) -> None:
    if os.fstat(old.fileno()).st_size != content[-1].start + content[-1].size:
        raise MoeExtError(f"{old.name} has changed since it was loaded. Put the original back.")
    new.write(old.read(content[0].start))  # the header
    for stored in content:
        if parts := next(tensors):
            whole = torch.empty(stored.shape, dtype=getattr(torch, DTYPES[stored.dtype]))
            for index, values in parts:
                whole[index] = values.reshape(whole[index].shape)
            new.write(whole.view(torch.uint8).numpy().data)
        else:
            old.seek(stored.start)
            new.write(old.read(stored.size))
