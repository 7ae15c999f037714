"""What a replica costs in this job, from speeds that are pinned, or measured at `attach`."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_moe_ext.config import Config
from megatron_moe_ext.mcore.model import Chunk, Topology, gather_objects
from megatron_moe_ext.replica_plan.memory import divide_budget
from megatron_moe_ext.replica_plan.timed import ASSUMED_SPEEDS, Costs

_log = logging.getLogger("megatron_moe_ext")
_ENOUGH_SECONDS = 0.05  # a slow link is not made to carry a whole expert


def find_nodes(group: dist.ProcessGroup, ranks_per_node: int | None) -> tuple[int, ...]:
    """The node of each of the group's ranks. Collective."""
    if ranks_per_node is not None:
        return tuple(rank // ranks_per_node for rank in dist.get_process_group_ranks(group))
    hosts = gather_objects(socket.gethostname(), group)
    return tuple(map(hosts.index, hosts))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of three, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _link(
    group: dist.ProcessGroup, rings: list[list[int]], expert_bytes: int, device: torch.device
) -> int | None:
    """MB/s while each rank sends to the next one in its ring. None if no ring has two."""
    if all(len(ring) == 1 for ring in rings):
        return None
    [ring] = [ring for ring in rings if group.rank() in ring]
    place, size = ring.index(group.rank()), min(2**18, expert_bytes)
    sent, received = [0] * group.size(), [0] * group.size()
    sent[ring[(place + 1) % len(ring)]] = received[ring[place - 1]] = 1
    while True:
        outgoing = torch.zeros(1, size, dtype=torch.uint8, device=device)
        send = partial(dist.all_to_all_single, outgoing.clone(), outgoing, received, sent, group)
        seconds = max(gather_objects(_seconds(send, device), group))
        if size == expert_bytes or seconds > _ENOUGH_SECONDS:
            return max(int(size / seconds / 1e6), 1)
        size = min(4 * size, expert_bytes)


def _experts(expert: Sequence[Tensor], device: torch.device) -> int:
    """GFLOP/s of the expert's largest matrix, on as many tokens as a hot expert gets."""
    like, rows = max(expert, key=Tensor.numel), 4096 if device.type == "cuda" else 256
    weight = torch.ones(like.shape, dtype=like.dtype, device=device).flatten(0, -2)
    tokens = weight.new_ones(rows, weight.shape[1])
    seconds = _seconds(lambda: tokens @ weight.T, device)
    return max(int(2 * rows * weight.numel() / seconds / 1e9), 1)


def _measure(
    missing: set[str],
    expert: list[Tensor],
    nodes: tuple[int, ...],
    links: dist.ProcessGroup,
    device: torch.device,
    fp8: bool,
) -> dict[str, int | None]:
    near = [[rank for rank, at in enumerate(nodes) if at == node] for node in set(nodes)]
    # The n-th ranks of all nodes form a ring.
    far = [[ring[n] for ring in near if n < len(ring)] for n in range(max(map(len, near)))]
    size = sum(parameter.nbytes for parameter in expert)
    timers: dict[str, Callable[[], int | None]] = {
        "near_link_mb_s": lambda: _link(links, near, size, device),
        "far_link_mb_s": lambda: _link(links, far, size, device),
        "expert_gflops": lambda: _experts(expert, device) * (2 if fp8 else 1),
    }
    return {key: timer() for key, timer in timers.items() if key in missing}


def price(
    experts: dict[int, list[Tensor]],
    chunks: Sequence[Chunk],
    topology: Topology,
    config: Config,
    nodes: tuple[int, ...],
    links: dist.ProcessGroup,
) -> tuple[dict[int, tuple[Costs, float]], int]:
    """From one expert of each layer: its costs and window per token, and the pool's room.

    Collective over the model.
    """
    sizes = {n: (sum(p.nbytes for p in e), sum(p.numel() for p in e)) for n, e in experts.items()}
    largest, most, room = max(sizes, key=sizes.__getitem__, default=None), 0, 0
    with topology.failing_together():
        if largest is not None:
            megabytes, spares = config.replica_memory_mb, config.spare_experts_per_rank
            most, room = divide_budget(megabytes, *sizes[largest], spares, len(nodes))
    settings, groups = chunks[0].decoder.config, topology.groups
    # The weights may still be on the host, or offloaded.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if for_time := config.balance_for == "time":
        mine: dict[str, int | None] = {key: getattr(config, key) for key in ASSUMED_SPEEDS}
        exact = settings.deterministic_mode or torch.are_deterministic_algorithms_enabled()
        if largest is not None and not exact:
            missing = {key for key in mine if mine[key] is None}
            mine |= _measure(missing, experts[largest], nodes, links, device, bool(settings.fp8))
        everyones, speeds = topology.everyones(mine), {}
        for key, assumed in ASSUMED_SPEEDS.items():
            # The cautious choice: the slowest link, and the fastest experts.
            cautious = max if key == "expert_gflops" else min
            speeds[key] = cautious(filter(None, (item[key] for item in everyones)), default=assumed)
        if topology.is_first_rank:
            _log.info("Balancing for time. To repeat its plans, add to the config: %s", speeds)
    granularity, modules = settings.recompute_granularity, set(settings.recompute_modules or ())
    recomputes = granularity == "full" or (granularity == "selective" and modules & {"moe", "mlp"})
    shards = groups.tp.size() if settings.sequence_parallel else 1
    prices = {}
    for decoder, layer in ((chunk.decoder, layer) for chunk in chunks for layer in chunk.layers):
        if (place := layer.place).ordinal not in sizes:
            continue
        nbytes, numel = sizes[place.ordinal]
        near, far = (
            -(-nbytes * speeds["expert_gflops"] * 1000 // (2 * numel * speeds[key]))
            if for_time
            else 0
            for key in ("near_link_mb_s", "far_link_mb_s")
        )
        # Only attention's projections are counted. On a CPU a transfer takes the same cores as the
        # layers do, so nothing hides it.
        blocks = decoder.layers[place.sends_at : place.position + 1]
        mixing = sum(p.numel() for block in blocks for p in block.parameters())
        mixing -= sum(p.numel() for p in layer.module.parameters())
        window = mixing * shards / numel / topology.shape.topk / groups.tp_ep.size()
        at = nodes if for_time else (0,) * len(nodes)  # free transfers know no nodes
        costs = Costs(at, near, far, 0, passes=4 if recomputes else 3, max_sent=most)
        prices[place.ordinal] = costs, window * (device.type != "cpu")
    return prices, room
