"""`plan_placement` beside the planners of vLLM and SGLang, and warm beside cold."""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.peers import only_modules, unpacked
from megatron_moe_ext.placement.dispatch import Rule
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
            unpacked("sglang", "1.0.1", peers),
            "sglang.srt.eplb.eplb_algorithms.deepseek",
            "sglang.srt.eplb.expert_location",
        ) as (deepseek, location),
    ):
        planners = {"ours": _ours, "vLLM": _vllm(abstract, default), "SGLang": _sglang(deepseek)}
        # On a busy machine torch's threads wait for each other, which would slow only the peers.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            dispatched = _dispatched(location, planners["SGLang"], long, short)
            return [*dispatched, *_figures(planners, short, long)]
        finally:
            torch.set_num_threads(threads)


def _ours(
    load: np.ndarray, old: np.ndarray | None, sizes: Sizes, dispatch: Rule = "even"
) -> np.ndarray:
    previous = None if old is None else Placement(old, num_ranks=sizes.ranks)
    return plan_placement(
        load,
        num_ranks=sizes.ranks,
        num_slots=sizes.slots,
        num_nodes=sizes.nodes if sizes.groups > 1 else None,
        num_groups=sizes.groups,
        previous=previous,
        dispatch=dispatch,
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


def _dispatched(
    location: Any, theirs: Planner, load: np.ndarray, unseen: np.ndarray
) -> Iterator[tuple[str, str]]:
    """Plans for `load` as SGLang dispatches them, under it and under the `unseen` one."""
    for sizes in R1, Sizes(64, 320):
        start = _ours(unseen, None, sizes, "sglang")
        planners = {
            "ours": partial(_ours, load, None, sizes, "sglang"),
            "ours, warm from r1_1k1k": partial(_ours, load, start, sizes, "sglang"),
            "SGLang": partial(theirs, load, None, sizes),
        }
        for name, plan in planners.items():
            seconds = min(timeit.repeat(plan, timer=time.process_time, repeat=3, number=1))
            table = plan()
            shares = _shares(location, table, sizes.ranks, load.shape[1])
            seen, other = (
                _busiest(np.take_along_axis(tokens, table, 1) * shares, sizes.ranks)
                for tokens in (load, unseen)
            )
            printed = Placement(table, num_ranks=sizes.ranks).imbalance(load).mean()
            yield (
                f"Dispatched, r1_8k1k at EP {sizes.ranks} with {sizes.slots} slots: {name}",
                f"imbalance {seen:.4f}, printed {printed:.4f}, under r1_1k1k {other:.4f}, "
                f"{(table != start).mean():.1%} of slots differ from our plan for r1_1k1k, "
                f"{seconds * 1000:.0f} ms",
            )


def _shares(location: Any, table: np.ndarray, ranks: int, experts: int) -> np.ndarray:
    """Each slot's share of its expert's tokens, by SGLang's own candidates for each rank.

    Its dynamic dispatch draws evenly among them.
    """
    location.get_parallel = lambda: SimpleNamespace(ep_size=ranks, nnodes=ranks // 8)
    location._prefer_same_node_experts = lambda: True  # False only under elastic EP.
    shares = np.zeros(table.shape)
    for rank in range(ranks):
        slots = location._compute_logical_to_all_physical_map(
            torch.from_numpy(table.copy()), experts, ranks, rank
        ).numpy()
        layer, expert, _ = found = np.nonzero(slots >= 0)
        shares[layer, slots[found]] += 1 / (slots >= 0).sum(2)[layer, expert] / ranks
    return shares


def _busiest(by_slot: np.ndarray, ranks: int) -> float:
    by_rank = by_slot.reshape(len(by_slot), ranks, -1).sum(2)
    return float(np.mean(by_rank.max(1) / by_rank.mean(1)))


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
    for _ in range(2 if sizes == WIDE else 5):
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
    shares = [
        (tokens / np.bincount(slots))[slots] for slots, tokens in zip(table, load, strict=True)
    ]
    return _busiest(np.array(shares), ranks)


def _duplicates(table: np.ndarray, ranks: int) -> int:
    return sum(
        len(held) - len(set(held)) for held in table.reshape(len(table) * ranks, -1).tolist()
    )
