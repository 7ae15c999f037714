"""Starting a job's ranks with torchrun, and passing on what they report."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_moe_ext.errors import MoeExtError, naming, require_megatron
from megatron_moe_ext.files import require_writable
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.settings import Job, TrainJob

Event = dict[str, Any]


class RankFailure(RuntimeError):
    """A rank stopped for another reason than bad input."""


def launch(jobs: Sequence[Job], on_event: Callable[[Event], None], *, cpu_ok: bool = False) -> None:
    """Run `jobs`, which share one layout, in order. Under torchrun, act as one of its ranks.

    `cpu_ok` allows the CPU on a machine that has too few GPUs.
    """
    require_megatron()
    layout, is_rank = jobs[0].parallel, "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = int(os.environ["WORLD_SIZE"]) if is_rank else layout.ranks or layout.min_ranks
    for job in jobs:
        _preflight(job, ranks)
    if is_rank:
        from megatron_moe_ext.launcher.worker import run_rank

        return run_rank(jobs, on_event)

    on_event({"event": "progress", "text": "Loading the model", "done": 0, "total": None})
    import torch

    environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)), **os.environ}
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        if not cpu_ok:
            raise MoeExtError(
                f"This layout needs {ranks} GPUs, and there are {gpus}. Choose a smaller one, or "
                "set CUDA_VISIBLE_DEVICES= (empty) to run on the CPU."
            )
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="moe-ext-") as folder:
        (Path(folder) / "jobs.pickle").write_bytes(pickle.dumps(jobs))
        _torchrun(Path(folder), ranks, environment, on_event)


def _preflight(job: Job, ranks: int) -> None:
    job.parallel.check(checkpoint := Checkpoint(job.model), ranks)
    if not isinstance(job, TrainJob):
        job.load_rollouts()
        return
    (job.load_rollouts if job.engine is None else job.load_task)()
    if job.checkpoint_path is not None:
        require_writable(job.checkpoint_path)
    if job.export is not None:
        with naming("export"):
            _check_export(job, job.export, checkpoint)


def _check_export(job: TrainJob, folder: Path, checkpoint: Checkpoint) -> None:
    """It is written at the end, when a failure would cost the whole run."""
    from megatron_moe_ext.launcher.folders import require_empty

    plugin = job.plugin
    others = [job.checkpoint_path, plugin.run_log_path, plugin.statistics_path, plugin.dump_path]
    others.append(plugin.placement.path if plugin.placement else None)
    others.append(job.engine.weights_path if job.engine else None)
    if any(path and path.resolve().is_relative_to(folder.resolve()) for path in others):
        raise MoeExtError(f"another output goes to {folder}. Give each its own folder.")
    require_writable(folder)
    require_empty(folder)
    size = sum(tensor.size for tensor in checkpoint.tensors.values())
    if (free := shutil.disk_usage(folder).free) < size:
        raise MoeExtError(
            f"the weights need {size:,} bytes, and {folder} has room for {free:,}. Free some space."
        )


def _torchrun(
    folder: Path, ranks: int, environment: dict[str, str], on_event: Callable[[Event], None]
) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment["TMPDIR"] = str(folder)  # so that a killed rank leaves no weights behind
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [f"--log-dir={folder}", "-m", "megatron_moe_ext.launcher.worker", str(folder)]
    with open(folder / "log", "w") as log:
        torchrun = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log)
    # Being terminated must take the ranks down too.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for line in torchrun.stdout or ():
            if line.startswith(b'{"event"'):
                on_event(json.loads(line))
        torchrun.wait()
    finally:
        torchrun.terminate()
        torchrun.communicate()
        signal.signal(signal.SIGTERM, previous)
    if torchrun.returncode == 0:
        return
    # The first failure is the cause. The others lost their peer.
    for path in sorted(folder.glob("*.failure")):
        failure = json.loads(path.read_text())
        raise (MoeExtError if failure["bad_input"] else RankFailure)(failure["message"])
    tail = (folder / "log").read_text(errors="replace")[-3000:]
    raise RankFailure(f"A rank died without a message. Was it out of memory?\n{tail}")
