"""Running a function on several ranks, on loopback and with a timeout.

Importing this module turns on the no-GPU backend in the test process. CPU ranks are then forked
from it, which saves each of them Megatron's import. GPU ranks start afresh.
"""

import datetime
import gc
import importlib.metadata
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_moe_ext import cpu
from tests.support import deep_ep, transport

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
GPUS = torch.cuda.device_count()
HAS_TE = any(importlib.metadata.distributions(name="transformer-engine"))
STRICT = True  # holds CPU ranks to NCCL's rules, at the cost of several copies of each transfer
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS))))

if multiprocessing.current_process().name == "MainProcess":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    deep_ep.stand_in()
    cpu.enable()
    importlib.import_module("megatron_moe_ext.mcore.plugin")


def run(world, function, *args, gpu=False, timeout=240):
    """Each rank's result of `function(*args)`. The first rank to fail fails the test."""
    context = multiprocessing.get_context("spawn" if gpu else "fork")
    gc.freeze()  # or each rank's collector copies every page of this process
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            context.Process(target=_rank, args=(rank, world, folder, gpu, timeout, function, args))
            for rank in range(world)
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE if gpu else "")
            for process in ranks:
                process.start()
        running, deadline = list(ranks), time.monotonic() + timeout
        while running and time.monotonic() < deadline and not any(p.exitcode for p in ranks):
            wait([process.sentinel for process in running], deadline - time.monotonic())
            running = [process for process in running if process.exitcode is None]
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        for path in sorted(folder.glob("*.error")):
            pytest.fail(path.read_text(), pytrace=False)
        assert codes == [0] * world, f"exit codes {codes}, where None is a timeout"
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world)]


def _rank(rank, world, folder, gpu, timeout, function, args):
    try:
        os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
        if gpu:
            os.environ.update(NVIDIA_TF32_OVERRIDE="0", CUDA_DEVICE_MAX_CONNECTIONS="1")
            if world > GPUS:  # NCCL lets ranks share a GPU if it takes them for separate hosts
                os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
            torch.cuda.set_device(rank % GPUS)
        elif STRICT:
            transport.enforce()
        dist.init_process_group(
            "nccl" if gpu else "gloo",
            store=dist.FileStore(str(folder / "store"), world),
            rank=rank,
            world_size=world,
            timeout=datetime.timedelta(seconds=timeout),
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*args)))
        if gpu:
            torch.cuda.synchronize()
        # Not a barrier: NCCL aborts a rank whose peer exits while it is still in one.
        while len(list(folder.glob("*.done"))) < world:
            (folder / f"{rank}.done").touch()
            time.sleep(0.01)
    except BaseException:
        lines = traceback.format_exc().split("  File ")
        text = "  File ".join(line for line in lines if "/torch/nn/modules/" not in line)
        (folder / f"{time.time_ns()}.error").write_text(f"Rank {rank}: {text}")
        _leave(1)
    sys.stdout.flush()
    _leave(0)


def _leave(code):
    """Clean-up can hang and is skipped, so end the helper that Megatron's checkpoints start."""
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(code)
