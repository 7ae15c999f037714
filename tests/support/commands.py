"""Real child processes, with a timeout and on loopback."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.data import ROOT

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def start(*arguments, cwd=ROOT, stderr=subprocess.PIPE, **variables):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    )


def finish(process, code=0, timeout=240):
    """Its stdout and stderr."""
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.terminate()  # which torchrun passes on to its ranks
    assert process.returncode == code, out + (err or "")
    return out, err


def on_terminal(*arguments, code=0):
    """Its stdout, and all that it wrote to stderr, which is a terminal."""
    screen, terminal = os.openpty()

    def read():
        shown = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # at its end
            while more := file.read(4096):
                shown += more
        return shown.decode()

    process = start(*arguments, stderr=terminal, TERM="xterm")
    os.close(terminal)
    with ThreadPoolExecutor() as pool:
        shown = pool.submit(read)
        return finish(process, code)[0], shown.result()


def python(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)
