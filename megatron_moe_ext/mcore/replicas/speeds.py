"""How fast the links and the experts are: pinned, or measured briefly and agreed by all ranks."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_moe_ext.config import Config
from megatron_moe_ext.mcore.model import Topology, gather_objects
from megatron_moe_ext.replica_plan.timed import EXPERT_GFLOPS, FAR_LINK_MB_S, NEAR_LINK_MB_S

_log = logging.getLogger("megatron_moe_ext")
_ENOUGH_SECONDS = 0.05  # a slow link is not made to carry a whole expert


@dataclass(frozen=True)
class Speeds:
    """The defaults are used where a timing must not decide."""

    near_link_mb_s: int = NEAR_LINK_MB_S
    far_link_mb_s: int = FAR_LINK_MB_S
    expert_gflops: int = EXPERT_GFLOPS

    def transfer_times(self, expert: Sequence[Tensor]) -> tuple[int, int]:
        """Sending an expert near and far, in units of one token's forward through it."""
        flops = 2 * sum(parameter.numel() for parameter in expert)
        scaled = sum(parameter.nbytes for parameter in expert) * self.expert_gflops * 1000
        near, far = flops * self.near_link_mb_s, flops * self.far_link_mb_s
        return -(-scaled // near), -(-scaled // far)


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


def agree_on_speeds(
    config: Config,
    topology: Topology,
    nodes: tuple[int, ...],
    expert: Sequence[Tensor] | None,
    device: torch.device,
    timed: bool,
    fp8: bool,
) -> Speeds:
    """Collective over the model. `expert` is None on a stage that balances no layer."""
    pinned = {key: value for key in asdict(Speeds()) if (value := getattr(config, key))}
    mine: dict[str, int | None] = {}
    if timed and expert is not None:
        size, group = sum(parameter.nbytes for parameter in expert), topology.groups.ep
        near = [[rank for rank, at in enumerate(nodes) if at == node] for node in set(nodes)]
        # The n-th ranks of all nodes form a ring.
        far = [[ring[n] for ring in near if n < len(ring)] for n in range(max(map(len, near)))]
        for key, rings in [("near_link_mb_s", near), ("far_link_mb_s", far)]:
            mine[key] = None if key in pinned else _link(group, rings, size, device)
        if "expert_gflops" not in pinned:
            mine["expert_gflops"] = _experts(expert, device) * (2 if fp8 else 1)
    everyones = [mine]
    for group in topology.all_ranks:
        everyones = [item for part in gather_objects(everyones, group) for item in part]
    # The cautious choice: the slowest link, and the fastest experts.
    measured = {
        key: (max if key == "expert_gflops" else min)(values)
        for key in asdict(Speeds())
        if (values := [value for item in everyones if (value := item.get(key))])
    }
    speeds = Speeds(**measured | pinned)
    if topology.is_first_rank:
        _log.info("Balancing for time. To repeat its plans, add to the config: %s", asdict(speeds))
    return speeds
