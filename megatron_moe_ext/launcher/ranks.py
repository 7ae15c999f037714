"""Starting a job's ranks, and passing on what they report."""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import write_file
from megatron_moe_ext.launcher import compare, train, world
from megatron_moe_ext.launcher.settings import Job, TrainJob

OnEvent = Callable[[dict[str, Any]], None]
# What each rank does once it has joined. It gets a function of an event's name and fields.
Work = Callable[[Callable[..., None]], None]


def torchrun_ranks() -> int | None:
    """The number of ranks, if this process is one of torchrun's."""
    is_rank = "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
    return int(os.environ["WORLD_SIZE"]) if is_rank else None


def launch(jobs: Sequence[Job], on_event: OnEvent, *, cpu_ok: bool = False) -> None:
    """Run `jobs`, which share one layout, in order. Under torchrun, act as one of its ranks.

    `cpu_ok` allows the CPU on a machine that has too few GPUs.
    """
    ranks = torchrun_ranks() or jobs[0].parallel.ranks or jobs[0].parallel.min_ranks
    for job in jobs:
        job.check(ranks)
    on_event({"event": "progress", "text": "Loading the model", "done": 0, "total": None})
    run_ranks(functools.partial(_run_jobs, jobs), ranks, jobs[0].timeout, on_event, cpu_ok=cpu_ok)


def _run_jobs(jobs: Sequence[Job], emit: Callable[..., None]) -> None:
    for job in jobs:
        if isinstance(job, TrainJob):
            train.run(job, emit)
        else:
            compare.run(job, emit)


def run_ranks(
    work: Work, ranks: int, timeout: float, on_event: OnEvent, *, cpu_ok: bool = False
) -> None:
    """Do `work` as one of torchrun's ranks, or else on new ones."""
    if torchrun_ranks():
        return _run(work, timeout, on_event, "env://")

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    # The ranks meet in files, because torch's TCP store listens on all interfaces.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        if not cpu_ok:
            raise MoeExtError(
                f"This layout needs {ranks} GPUs, and there are {gpus}. Choose a smaller one, or "
                "set CUDA_VISIBLE_DEVICES= (empty) to run on the CPU."
            )
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="moe-ext-") as folder:
        _start(work, timeout, on_event, ranks, Path(folder))


def _start(work: Work, timeout: float, on_event: OnEvent, ranks: int, folder: Path) -> None:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        max_restarts=0,
        run_id="moe-ext",
        rdzv_backend="c10d",
        rdzv_endpoint=str(folder / "agent"),
        rdzv_configs={"store_type": "file"},
        local_addr="127.0.0.1",
        logs_specs=DefaultLogsSpecs(str(folder)),
    )
    (folder / "log").touch()
    events, sender = multiprocessing.Pipe(duplex=False)

    def listen() -> None:
        with events, contextlib.suppress(EOFError, OSError):
            for event in iter(events.recv, None):
                on_event(event)

    (listener := threading.Thread(target=listen, daemon=True)).start()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    logging.disable()  # or torch would report a failure again, at length
    try:
        elastic_launch(config, _spawned)(work, timeout, sender, folder)
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError:
        # The first failure is the cause. The others lost their peer.
        for path in sorted(folder.glob("failure-*")):
            kind = MoeExtError if path.suffix == ".input" else click.ClickException
            raise kind(path.read_text()) from None
        tail = (folder / "log").read_text(errors="replace")[-3000:]
        message = f"A rank died without a message. Was it out of memory?\n{tail}"
        raise click.ClickException(message) from None
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with sender, contextlib.suppress(OSError):
            sender.send(None)
        listener.join()


def _spawned(work: Work, timeout: float, events: Connection, folder: Path) -> None:
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND), 2)
    tempfile.tempdir = str(folder)  # so that a killed rank leaves no weights behind
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own would wait for a collective
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["WORLD_SIZE"])))
    try:
        _run(work, timeout, events.send, f"file://{folder}/store")
    except Exception as error:
        kind, message = "input", str(error)
        if not isinstance(error, MoeExtError):
            kind, message = "crash", f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}"
        write_file(folder / f"failure-{time.time_ns()}.{kind}", message.encode(errors="replace"))
        os._exit(1)  # a normal exit would wait for collectives that never finish


def _run(work: Work, timeout: float, on_event: OnEvent, store: str) -> None:
    """One rank. Only rank 0 sees events, and whatever libraries print goes to stderr."""
    stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def emit(event: str, **fields: Any) -> None:
        if os.environ["RANK"] == "0":
            with contextlib.redirect_stdout(stdout):
                on_event({"event": event, **fields})

    warnings.simplefilter("ignore")
    warnings.simplefilter("default", MoeExtWarning)
    warnings.showwarning = lambda message, category, *_, **__: (
        emit("note", text=f"Warning: {message}") if category is MoeExtWarning else None
    )
    if not torch.cuda.is_available():
        emit("note", text="Not using a GPU: running Megatron on the CPU, over gloo.")
    world.join(timeout, store)
    work(emit)
    dist.destroy_process_group()
    sys.stdout = stdout
