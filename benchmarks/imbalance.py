"""The imbalance that one spare slot per rank leaves on real loads, and the time to plan it."""

import time
from pathlib import Path

import numpy as np

from megatron_moe_ext import Config, read_statistics
from megatron_moe_ext.replica_plan.slots import share_out, slot_tables
from megatron_moe_ext.replica_plan.timed import Costs, plan_for_time

GRANITE = Path(__file__).parents[1] / "tests" / "data" / "granite_routes.npz"


def _measure(layers: np.ndarray) -> str:
    """`layers` is `[layers, ranks, experts]`: the tokens that each rank sends to each expert."""
    ranks, before, after, seconds = layers.shape[1], [], [], []
    free, gain = Costs((0,) * ranks, 0, 0, 0), Config().min_balancing_gain
    for counts in layers:
        start = time.perf_counter()
        experts, tokens, _ = plan_for_time(counts.sum(0), 1, free, min_gain=gain)
        ranges = share_out(experts, tokens, counts)
        seconds.append(time.perf_counter() - start)
        tables = slot_tables(np.stack([experts] * ranks), ranges, counts)
        delivered = sum(
            (stop - begin) * mine[expert] // total
            for (expert, begin, stop, total), mine in zip(tables, counts, strict=True)
        )
        assert delivered.sum() == counts.sum()
        for ratios, load in ((before, counts.sum(0)), (after, delivered)):
            by_rank = load.reshape(ranks, -1).sum(1)
            ratios.append(by_rank.max() / by_rank.mean())
    return (
        f"imbalance {np.mean(before):.2f} to {np.mean(after):.4f}, "
        f"{np.mean(seconds) * 1000:.2f} ms per layer"
    )


def run(loads: Path | None) -> list[tuple[str, str]]:
    routes = np.load(GRANITE)["routes"]  # [sequences, tokens, layers, topk]
    counts = (routes[..., None] == np.arange(32)).sum((1, 3))
    alone = np.zeros((counts[..., 0].size, 8, 32), dtype=np.int64)
    alone[:, 0] = counts.reshape(-1, 32)
    figures = [
        ("For tokens, Granite at EP 8, one sequence", _measure(alone)),
        ("For tokens, Granite at EP 8, one sequence per rank", _measure(counts.swapaxes(0, 1))),
    ]
    rng = np.random.default_rng(0)
    for name in ("r1_1k1k", "r1_8k1k") if loads else ():
        load = read_statistics(loads / f"{name}.pt").counts[0]
        # Micro-batches of 4,096 tokens per rank, drawn from each layer's load.
        drawn = [rng.multinomial(4096 * 8, row / row.sum(), 32) for row in load if row.any()]
        figures.append((f"For tokens, {name} at EP 32", _measure(np.array(drawn))))
    return figures
