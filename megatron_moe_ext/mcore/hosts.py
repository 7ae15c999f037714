"""Small exchanges between the hosts of the ranks that pool their tokens (EP and expert TP)."""

import functools

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import gather_objects


class Hosts:
    """Over gloo, so as not to wait for the GPU. Making it is collective over the job.

    Where the job has turned gloo off, it goes through the device, at one wait for each exchange.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self._on_host = group, dist.get_backend(group) == "gloo"
        if not self._on_host and group.size() > 1 and internals.job_uses_gloo():
            self.group, self._on_host = own_group(group, "gloo"), True

    def exchange(self, by_rank: np.ndarray, device: torch.device) -> np.ndarray:
        """Send `by_rank[r]` to rank r, and return what each rank sent here."""
        if len(by_rank) == 1:
            return by_rank
        arrived, device = (
            np.empty(by_rank.shape, by_rank.dtype),
            torch.device("cpu") if self._on_host else device,
        )
        incoming, outgoing = (
            to_device(a, device) for a in (arrived, np.ascontiguousarray(by_rank))
        )
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return arrived if incoming.is_cpu else incoming.cpu().numpy()


@functools.cache
def own_group(like: dist.ProcessGroup, backend: str | None = None) -> dist.ProcessGroup:
    """Another group of the same ranks, for all models. Making it is collective over the job."""
    assert dist.group.WORLD is not None
    ranks = gather_objects(tuple(dist.get_process_group_ranks(like)), dist.group.WORLD)
    timeout = internals.timeout_of(like)
    # By this name: slime replaces it, to rebuild the groups after it has offloaded.
    made = {part: dist.new_group(list(part), timeout, backend) for part in sorted(set(ranks))}
    return made[ranks[dist.get_rank()]]
