"""One forward of one model chunk: its routes, and what its routers did.

The methods that run per layer never read a device tensor on the host.

Shapes: L MoE layers of the chunk, K experts per token, R router rows, E experts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from megatron_moe_ext.layout import Rows


@dataclass(eq=False)
class Frame:
    shape: tuple[int, int]  # (s, b) of every router's input
    rows: Rows | None = None
    real: torch.Tensor | None = None  # bool [R]; None if every row is real
    # int16 [L, K, R]. -1 until the router has filled the gap. None leaves the routers alone.
    ids: torch.Tensor | None = None
    # Balancing, by layer: the loans, and this rank's slot table on the device.
    plans: dict[int, Any] = field(default_factory=dict)
    exchanges: dict[int, Any] = field(default_factory=dict)
    # Set for the forward itself. Recompute finds None, so it decides and counts nothing.
    notes: "Notes | None" = None


@dataclass(eq=False)
class Notes:
    """What a forward observes. Freed when it ends, unlike its frame."""

    counting: bool = False
    reached: list[int] = field(default_factory=list)
    own: torch.Tensor | None = None  # int16 [L, K, R]: each router's own choice
    replayed: np.ndarray | None = None  # bool [L, R]: real rows that came with a route
    uncovered: torch.Tensor | bool = False  # whether text lies outside the caller's sequences
    real_counts: dict[int, torch.Tensor] = field(default_factory=dict)  # [E]
    routed_counts: dict[int, torch.Tensor] = field(default_factory=dict)  # [E], with padding
    slot_counts: dict[int, torch.Tensor] = field(default_factory=dict)  # [slots], if borrowing

    def count(
        self, layer: int, routing: torch.Tensor, real: torch.Tensor | None, size: int
    ) -> None:
        """`routing` is a mask `[R, E]`, or for some dispatchers expert ids `[R, K]`."""
        if routing.dtype != torch.bool:
            mask = torch.zeros(len(routing), size + 1, dtype=torch.bool, device=routing.device)
            routing = mask.scatter_(1, routing.long() + 1, True)[:, 1:]
        self.routed_counts[layer] = routed = routing.sum(0)
        self.real_counts[layer] = routed if real is None else (routing & real[:, None]).sum(0)

    def agreed(self, ids: torch.Tensor) -> torch.Tensor:
        """How many replayed cells hold the set that the router would have chosen."""
        assert self.own is not None and self.replayed is not None
        found = ids == self.own[:, :1]
        for k in range(1, ids.shape[1]):
            found |= ids == self.own[:, k : k + 1]
        same = torch.from_numpy(self.replayed).to(ids.device, non_blocking=True)
        for column in found.unbind(1):
            same = same & column
        return same.count_nonzero()


@dataclass
class Seam:
    """Stands in for Megatron's `RouterReplay` during one call of one router.

    It picks the experts only. Megatron weights them from the live scores, so the router keeps its
    gradient.
    """

    frame: Frame
    layer: int

    def get_replay_topk(
        self,
        scores: torch.Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        default_compute_topk: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`scores` is `[R, E]`. Returns the chosen scores and experts, both `[R, K]`."""
        notes = self.frame.notes
        assert self.frame.ids is not None
        ids = self.frame.ids[self.layer].T
        if notes is None:
            chosen = ids.to(torch.int64, memory_format=torch.contiguous_format)
        else:
            _, own = default_compute_topk(scores.detach(), topk, num_groups, group_topk)
            chosen = torch.where(ids >= 0, ids, own).contiguous()
            ids.copy_(chosen)  # decided once: a near tie cannot flip in recompute
            if notes.own is not None:
                notes.own[self.layer].T.copy_(own)
            notes.reached.append(self.layer)
        return scores.gather(1, chosen), chosen
