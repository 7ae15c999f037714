"""`plan_placement` beside the planners of vLLM and SGLang, and warm beside cold."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.peers import only_modules, unpacked
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.planner import plan_placement
from megatron_moe_ext.stats.reader import read_statistics


class Sizes(NamedTuple):
    ranks: int
    slots: int
    nodes: int = 1
    groups: int = 1


R1, R1_ON_NODES, WIDE = Sizes(32, 288), Sizes(32, 288, 4, 8), Sizes(320, 1280)

# Load [layers, experts], the previous table or None, and the sizes, to a table [layers, slots].
Planner = Callable[[np.ndarray, np.ndarray | None, Sizes], np.ndarray]


def run(loads: Path, peers: Path) -> list[tuple[str, str]]:
    short, long = (read_statistics(loads / f"r1_{name}.pt").counts[0] for name in ("1k1k", "8k1k"))
    policy = "vllm.distributed.eplb.policy"
    with (
        only_modules(
            unpacked("vllm", "0.35.0", peers), f"{policy}.abstract", f"{policy}.default"
        ) as (abstract, default),
        only_modules(
            unpacked("sglang", "1.0.1", peers), "sglang.srt.eplb.eplb_algorithms.deepseek"
        ) as (deepseek,),
    ):
        planners = {"ours": _ours, "vLLM": _vllm(abstract, default), "SGLang": _sglang(deepseek)}
        # On a busy machine torch's threads wait for each other, which would slow only the peers.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return _figures(planners, short, long)
        finally:
            torch.set_num_threads(threads)


def _ours(load: np.ndarray, old: np.ndarray | None, sizes: Sizes) -> np.ndarray:
    previous = None if old is None else Placement(old, num_ranks=sizes.ranks)
    return plan_placement(
        load,
        num_ranks=sizes.ranks,
        num_slots=sizes.slots,
        num_nodes=sizes.nodes,
        num_groups=sizes.groups,
        previous=previous,
    ).slot_to_expert


def _vllm(abstract: Any, default: Any) -> Planner:
    def plan(load: np.ndarray, old: np.ndarray | None, sizes: Sizes) -> np.ndarray:
        ranks, slots, nodes, groups = sizes
        stats = abstract.EplbStats(torch.from_numpy(load), slots, groups, nodes, ranks)
        previous = None if old is None else torch.from_numpy(old)
        return default.DefaultEplbPolicy().rebalance_experts(stats, previous).numpy()

    return plan


def _sglang(deepseek: Any) -> Planner:
    def plan(load: np.ndarray, old: np.ndarray | None, sizes: Sizes) -> np.ndarray:
        ranks, slots, nodes, groups = sizes
        tables = deepseek.rebalance_experts(
            torch.from_numpy(load), slots, groups, nodes, ranks, nodes > 1
        )
        return tables[0].numpy()

    return plan


def _figures(
    planners: dict[str, Planner], short: np.ndarray, long: np.ndarray
) -> list[tuple[str, str]]:
    wide = np.random.default_rng(1).lognormal(0, 1, (60, 384))
    # The sizes, the load of the previous plan if there is one, and the load.
    cases = {
        "r1_1k1k": (R1, None, short),
        "r1_1k1k, 4 nodes and 8 groups": (R1_ON_NODES, None, short),
        "r1_1k1k after 5% noise": (R1, short, _noisy(short, 0.05)),
        "r1_1k1k after 30% noise": (R1, short, _noisy(short, 0.3)),
        "r1_1k1k to r1_8k1k": (R1, short, long),
        "the same on 4 nodes": (R1_ON_NODES, short, long),
        "30% noise on 4 nodes": (R1_ON_NODES, short, _noisy(short, 0.3)),
        "1,280 slots after 30% noise": (WIDE, wide, _noisy(wide, 0.3)),
    }
    return [
        (f"Placement, {case}: {name}", figure)
        for case, arguments in cases.items()
        for name, figure in _case(planners, *arguments)
    ]


def _noisy(load: np.ndarray, sigma: float) -> np.ndarray:
    return load * np.random.default_rng(0).lognormal(0, sigma, load.shape)


def _case(
    planners: dict[str, Planner], sizes: Sizes, before: np.ndarray | None, load: np.ndarray
) -> Iterator[tuple[str, str]]:
    runs = {
        name: (plan, None if before is None else plan(before, None, sizes))
        for name, plan in planners.items()
    }
    if before is not None:
        runs["cold"] = _ours, None
    tables, seconds = {}, dict.fromkeys(runs, np.inf)
    # In turns, so that a busy moment on the machine slows all planners alike.
    for _ in range(5 if sizes == WIDE else 30):
        for name, (plan, old) in runs.items():
            start = time.process_time()
            tables[name] = plan(load, old, sizes)
            seconds[name] = min(seconds[name], time.process_time() - start)
    for name in planners:
        table, old = tables[name], runs[name][1]
        parts = [
            f"imbalance {_imbalance(table, load, sizes.ranks):.4f}",
            f"{_duplicates(table, sizes.ranks)} duplicates",
            *([] if old is None else [f"{(table != old).mean():.1%} of slots moved"]),
            f"{seconds[name] * 1000:.1f} ms",
        ]
        if name == "ours":
            other, label = ("SGLang", "SGLang's") if old is None else ("cold", "a cold plan's")
            parts.append(f"{seconds[name] / seconds[other]:.2f} times {label} time")
        yield name, ", ".join(parts)


def _imbalance(table: np.ndarray, load: np.ndarray, ranks: int) -> float:
    """Computed here, so that a fault in the package cannot flatter it."""
    ratios = []
    for slots, tokens in zip(table, load, strict=True):
        by_rank = (tokens / np.bincount(slots))[slots].reshape(ranks, -1).sum(1)
        ratios.append(by_rank.max() / by_rank.mean())
    return float(np.mean(ratios))


def _duplicates(table: np.ndarray, ranks: int) -> int:
    return sum(
        len(held) - len(set(held)) for held in table.reshape(len(table) * ranks, -1).tolist()
    )
