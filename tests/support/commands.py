"""Real child processes, with a timeout and on loopback."""

import os
import subprocess
import sys

from tests.support.data import ROOT

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def start(*arguments, cwd=ROOT, **variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, code=0, timeout=240):
    """Its stdout and stderr."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.terminate()  # which torchrun passes on to its ranks
    assert process.returncode == code, out + err
    return out, err


def python(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)
