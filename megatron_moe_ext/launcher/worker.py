"""One rank of a launch."""

import contextlib
import json
import os
import pickle
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
import torch.distributed as dist

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import atomic_path
from megatron_moe_ext.launcher import compare, train, world
from megatron_moe_ext.launcher.settings import Job, TrainJob


def _take_stdout() -> TextIO:
    """The real stdout. Whatever libraries print goes to stderr from now on."""
    sys.stdout.flush()
    real = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return real


def run_rank(jobs: Sequence[Job], on_event: Callable[[dict[str, Any]], None]) -> None:
    """Run the jobs under torchrun. Only rank 0 sees events, and only they reach stdout."""
    library_output, sys.stdout = sys.stderr, _take_stdout()
    stdout = sys.stdout

    def emit(event: str, **fields: Any) -> None:
        if os.environ["RANK"] == "0":
            with contextlib.redirect_stdout(stdout):
                on_event({"event": event, **fields})

    warnings.simplefilter("ignore")
    warnings.simplefilter("default", MoeExtWarning)
    warnings.showwarning = lambda message, category, *_, **__: (
        emit("note", text=f"Warning: {message}") if category is MoeExtWarning else None
    )
    with contextlib.redirect_stdout(library_output):
        if not torch.cuda.is_available():
            emit("note", text="Not using a GPU: running Megatron on the CPU, over gloo.")
        world.join(jobs[0].timeout)
        for job in jobs:
            if isinstance(job, TrainJob):
                train.run(job, emit)
            else:
                compare.run(job, emit)
        dist.destroy_process_group()


def _main(folder: Path) -> None:
    try:
        jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
        run_rank(jobs, lambda event: print(json.dumps(event)))
    except Exception as error:
        bad_input, rank = isinstance(error, MoeExtError), os.environ["RANK"]
        message = str(error) if bad_input else f"Rank {rank} failed.\n{traceback.format_exc()}"
        with atomic_path(folder / f"{time.time_ns()}-{rank}.failure") as path:
            path.write_text(json.dumps({"bad_input": bad_input, "message": message}))
        os._exit(1)  # a normal exit would wait for collectives that never finish


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
