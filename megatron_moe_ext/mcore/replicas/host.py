"""Exchanging small arrays between the hosts of the ranks that plan together."""

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import gather_objects


class HostGroup:
    """Over gloo, so that planning never waits for the GPU. Making it is collective over the job.

    Where the job has turned gloo off, it goes through the device, at one host sync per forward.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.size, self.rank, self._group = group.size(), group.rank(), group
        self._on_host = dist.get_backend(group) == "gloo"
        self._own = not self._on_host and internals.job_uses_gloo()
        if self._own:
            assert dist.group.WORLD is not None
            ranks = gather_objects(tuple(dist.get_process_group_ranks(group)), dist.group.WORLD)
            timeout = internals.timeout_of(group)
            # By this name: slime replaces it, to rebuild the groups after it has offloaded.
            made = {
                part: dist.new_group(list(part), timeout, "gloo") for part in sorted(set(ranks))
            }
            self._group = made[ranks[dist.get_rank()]]

    def swap(self, by_rank: np.ndarray, device: torch.device) -> np.ndarray:
        """Send `by_rank[r]` to rank r. Returns what each rank sent here, in the same shape."""
        by_rank = np.ascontiguousarray(by_rank)
        if self._on_host or self._own:
            arrived = np.empty_like(by_rank)
            incoming, outgoing = torch.from_numpy(arrived), torch.from_numpy(by_rank)
            dist.all_to_all_single(incoming, outgoing, group=self._group)
            return arrived
        outgoing = to_device(by_rank, device)
        dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing, group=self._group)
        return incoming.cpu().numpy()

    def close(self) -> None:
        if self._own and internals.is_alive(self._group):
            dist.destroy_process_group(self._group)
