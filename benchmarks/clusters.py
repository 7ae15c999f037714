"""The modelled time of a layer's experts with and without replicas, over that of even routes.

The loads are DeepSeek-R1's. The speeds are assumed: 600 TFLOP/s, 300 GB/s within a node of 8 ranks
and 45 GB/s between nodes. Only the time to plan is measured.
"""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megatron_moe_ext import read_statistics
from megatron_moe_ext.replica_plan.timed import Costs, plan_for_time, time_of

NEAR, FAR, RANKS_PER_NODE, TOPK, MICRO_BATCHES = 2000, 13333, 8, 8, 8
# Experts, ranks, tokens per rank, and attention's time over the experts'.
SHAPES = [
    (256, 32, 4096, 0.75),
    (256, 64, 4096, 0.75),
    (128, 16, 4096, 0.75),
    (128, 8, 4096, 0.75),
    (256, 32, 1024, 0.6),
]
SKEWS = {"heavy": 1.0, "medium": 0.45, "light": 0.1}  # powers of the real load
SPREAD = 0.51  # of the log of an expert's share, between Granite's sequences


def costs_of(ranks: int, ranks_per_node: int, near: float, far: float, window: float) -> Costs:
    nodes = tuple(rank // ranks_per_node for rank in range(ranks))
    return Costs(nodes, round(near), round(far), round(window))


def _steps(real: np.ndarray, experts: int, ranks: int, tokens: int) -> Iterator[np.ndarray]:
    """A step `[micro-batches, experts]` for each layer of `real`, with one sequence per rank."""
    rng = np.random.default_rng(0)
    for layer in real:
        shares = rng.choice(layer, experts, replace=False)
        shares = shares * rng.lognormal(0, SPREAD, (MICRO_BATCHES, ranks, experts))
        yield rng.multinomial(tokens * TOPK, shares / shares.sum(2, keepdims=True)).sum(1)


def _times(step: np.ndarray, costs: Costs, seconds: dict[str, list[float]]) -> list[int]:
    """The time of `step` with no replicas, for tokens, for time, and with kept replicas."""

    def timed(call: str, load: np.ndarray, **known):
        start = time.process_time()
        choice = plan_for_time(load, 1, costs, **known)
        seconds[call].append(time.process_time() - start)
        return choice

    ranks, held, times = len(costs.nodes), None, np.zeros(4, dtype=np.int64)
    for number, load in enumerate(step):
        experts, tokens = np.full((ranks, 1), -1), np.zeros((ranks, 1), dtype=np.int64)
        times[0] += time_of(load, experts, tokens, costs)
        experts, tokens, _ = plan_for_time(load, 1, costs_of(ranks, ranks, 0, 0, 0))
        times[1] += time_of(load, experts, tokens, costs)
        experts, tokens, _ = timed("alone", load)
        times[2] += time_of(load, experts, tokens, costs)
        if held is None:
            experts, tokens, _ = timed("for the step", load, ahead=step[number:])
        else:
            experts, tokens, _ = timed("with kept replicas", load, held=held)
        times[3] += time_of(load, experts, tokens, costs, sends=not np.array_equal(experts, held))
        if held is None and (experts >= 0).any():
            held = experts
    return times.tolist()


def run(loads: Path | None) -> list[tuple[str, str]]:
    if loads is None:
        return [("Modelled time", "needs --loads")]
    real = read_statistics(loads / "r1_1k1k.pt").counts[0].astype(float)
    figures, planning = [], []
    for experts, ranks, tokens, attention in SHAPES:
        costs = costs_of(ranks, RANKS_PER_NODE, NEAR, FAR, attention * tokens * TOPK)
        shape = f"{experts} experts, EP {ranks}, {tokens // 1024}k tokens"
        even = costs.passes * tokens * TOPK * MICRO_BATCHES
        seconds: dict[str, list[float]] = {
            "alone": [],
            "with kept replicas": [],
            "for the step": [],
        }
        for skew, power in SKEWS.items():
            steps = _steps(real**power, experts, ranks, tokens)
            stock, by_tokens, by_time, kept = (
                np.mean([_times(step, costs, seconds) for step in steps], axis=0) / even
            )
            figure = (
                f"stock {stock:.2f}, for tokens {by_tokens:.2f}, for time {by_time:.3f}, "
                f"kept over {MICRO_BATCHES} micro-batches {kept:.3f}"
            )
            figures.append((f"Modelled, {shape}, {skew}", figure))
        spent = (f"{np.mean(each) * 1000:.2f} ms {call}" for call, each in seconds.items())
        planning.append((f"Planning a layer, {shape}", ", ".join(spent)))
    return figures + planning
