"""The host's work before a forward of 58 layers of 256 experts, on the rank that takes longest.

One process plays each rank in turn, so the two exchanges between the hosts are not in the figure.
"""

import time
from pathlib import Path
from types import SimpleNamespace

from tests.support import ranks  # noqa: F401  Before Megatron.

# isort: split
import numpy as np

from benchmarks.clusters import FAR, NEAR, RANKS_PER_NODE, SPREAD, TOPK, costs_of
from megatron_moe_ext import Config, read_statistics
from megatron_moe_ext.mcore.replicas.plan import (
    TRAINABLE_SHIFT,
    LayerState,
    count_routes,
    plan_layers,
)

TOKENS, FLAG = 4096, 1 << TRAINABLE_SHIFT


def _best_ms(work, *args) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work(*args)
        times.append(time.perf_counter() - start)
    return min(times) * 1000


def _rank_ms(counts: np.ndarray, rank: int) -> float:
    """`counts` is `[ranks, layers, experts]`."""
    size, layers, _ = counts.shape
    own = np.arange(rank, layers + -layers % size, size) % layers
    heard = np.pad(counts[:, own], [(0, 0), (0, 0), (0, 2)], constant_values=FLAG)
    group = SimpleNamespace(size=lambda: size, rank=lambda: rank)
    layer = LayerState(costs_of(size, RANKS_PER_NODE, NEAR, FAR, 0), 0.75 / size, None, True, FLAG)
    arguments = [layer] * layers, counts[rank], None, Config(spare_experts_per_rank=1), group
    return _best_ms(
        plan_layers, *arguments, lambda mine: heard if mine.shape == heard.shape else mine
    )


def run(loads: Path) -> list[tuple[str, str]]:
    real, rng = read_statistics(loads / "r1_1k1k.pt").counts[0], np.random.default_rng(0)
    real, figures = real[real.any(axis=1)], []
    for size in (32, 64, 128, 256):
        shares = real * rng.lognormal(0, SPREAD, (size, *real.shape))
        counts = rng.multinomial(TOKENS * TOPK, shares / shares.sum(axis=2, keepdims=True))
        times = [_rank_ms(counts, rank) for rank in range(min(size, len(real)))]
        figure = f"{max(times):.1f} ms on the slowest rank, {np.mean(times):.1f} on average"
        figures.append((f"Planning at EP {size}", figure))
    ids = rng.integers(256, size=(len(real), TOPK, TOKENS), dtype=np.int16)
    return [*figures, ("Counting a rank's routes", f"{_best_ms(count_routes, ids, 256):.1f} ms")]
