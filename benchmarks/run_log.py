"""The run log of 10,000 steps at EP 32, with 58 layers of 256 experts. It takes 600 MB of disk."""

import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_moe_ext import read_statistics
from megatron_moe_ext.stats.log import LogWriter

STEPS, PAIRS = 10_000, 300
SIZES = dict(layers=range(3, 61), num_model_layers=61, num_experts=256, topk=8, ep_size=32)
COUNTS = np.random.default_rng(0).integers(10**6, size=(58, 256))
CONTENT = COUNTS, {f"moe/{number}": 1.0 for number in range(12)}, np.ones(58), np.zeros(58)


def _seconds(work, *args, **options) -> float:
    start = time.perf_counter()
    work(*args, **options)
    return time.perf_counter() - start


def run() -> list[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "long"
        long, short = LogWriter(folder, **SIZES), LogWriter(Path(scratch) / "short", **SIZES)
        for step in range(STEPS):
            long.write(step, *CONTENT)
        size = sum(path.stat().st_size for path in folder.iterdir())
        whole = _seconds(read_statistics, folder)
        part = _seconds(read_statistics, folder, steps=range(9000, 9010))
        ratios = [  # in turns, so that both meet the same disk
            _seconds(long.write, STEPS + step, *CONTENT) / _seconds(short.write, step, *CONTENT)
            for step in range(PAIRS)
        ]
    return [
        ("Size of a step", f"{size / STEPS / 1000:.1f} KB"),
        ("A write after step 10,000, over one in a new log", f"{np.median(ratios):.2f}"),
        ("Reading 10 steps, over reading all", f"{part / whole:.4f}"),
    ]
