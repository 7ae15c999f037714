"""vllm-ascend's shared experts: ids after the routed ones, in the last slot of every rank.

Shapes: R = the rows of the MoE layers and then of the MTP layers, S = slots.
"""

import numpy as np

from megatron_moe_ext.placement.table import SlotTable, all_rows


def split_shared(placement: SlotTable, num_routed: int) -> tuple[np.ndarray, np.ndarray]:
    """The routed experts' slots `[R, S']`, and the shared experts' `[R, ranks, 0 or 1]`."""
    table = all_rows(placement)
    by_rank = table.reshape(len(table), placement.num_ranks, -1)
    routed, last = by_rank[..., :-1], by_rank[..., -1:]
    if routed.max(initial=-1) == num_routed - 1 and last.min() >= num_routed:
        return routed.reshape(len(table), -1), last
    return table, last[..., :0]


def join_shared(routed: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """The inverse of `split_shared`. Further rows of `routed` get the last row of `shared`."""
    shared = shared[np.minimum(np.arange(len(routed)), len(shared) - 1)]
    return np.dstack([routed.reshape(*shared.shape[:2], -1), shared]).reshape(len(routed), -1)
