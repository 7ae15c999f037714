"""Joining the ranks, and keeping them in step when only some of them do a piece of work."""

import datetime
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megatron_moe_ext import cpu
from megatron_moe_ext.errors import MoeExtError

T = TypeVar("T")


def join(timeout: float, store: str = "env://") -> None:
    """Choose the device and start `torch.distributed`, unless the caller has done so."""
    if not (gpu := torch.cuda.is_available()):
        cpu.enable()
    if dist.is_initialized():
        return
    if "WORLD_SIZE" not in os.environ:
        raise MoeExtError("This process is not a rank. Start it with torchrun.")
    if gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # fp32 must mean fp32
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    wait = datetime.timedelta(seconds=timeout)
    dist.init_process_group("nccl" if gpu else "gloo", store, wait, size, rank)


def from_every_rank(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def failing_together() -> Iterator[None]:
    """Collective. If the block raises a `MoeExtError` on any rank, all raise the first one."""
    message = None
    try:
        yield
    except MoeExtError as error:
        message = str(error)
    if first := next(filter(None, from_every_rank(message)), None):
        raise MoeExtError(first)


def on_first_rank(function: Callable[[], T]) -> T:
    """Run `function` on rank 0, and give every rank its result or its `MoeExtError`."""
    result: list[Any] = [None]
    with failing_together():
        if dist.get_rank() == 0:
            result[0] = function()
    dist.broadcast_object_list(result)
    return result[0]
