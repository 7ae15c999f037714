"""Evening out full bins by swapping experts between them. Shapes are those of bins.py."""

import numpy as np

from megatron_moe_ext.placement.rows import any_in_run, count_copies, pick

TOTAL = 1 << 26  # The most that a problem's load may add up to. Sums of a few then fit in int32.
IN_BIN, ON_NODE, ANYWHERE = range(3)  # How far a copy may go.


def level(
    bins: np.ndarray,
    weights: np.ndarray,
    reach: np.ndarray,
    loaded: np.ndarray,
    target: np.ndarray,
    near: int,
) -> None:
    """Edit `bins`: swap out of the fullest until it is down to `target` `[N]` or no swap helps.

    Each slot `[N, B, K]` has its load in `weights`, and `loaded` marks those that cost the engine a
    move. No copy goes to a bin that holds its expert, or to another node of `near` bins that does.
    A swap always brings its two bins closer, so the swaps end.
    """
    # As [N, K, B], because numpy is slow over a short last axis.
    experts, weights, reach, prices = (
        table.transpose(0, 2, 1).astype(dtype, order="C")
        for table, dtype in [
            (bins, np.int16),
            (weights, np.int32),
            (reach, np.int8),
            (loaded, np.int8),
        ]
    )
    excess, rows = (weights.sum(1) - target[:, None]).astype(np.int32), np.arange(len(bins))
    node, num_experts = np.arange(bins.shape[1]) // near, bins.max() + 1
    while (rows := rows[excess[rows].max(1) > 0]).size:
        a = excess[rows].argmax(1)
        # A swap is [N, K of the fullest bin, K of another, B].
        mine, theirs = np.s_[rows, :, a, None, None], np.s_[rows, None]
        same = experts[mine] == experts[theirs]
        they_have, i_have = same.any(2, keepdims=True), same.any(1, keepdims=True)
        home = experts[rows[:, None], :, node[a, None] * near + np.arange(near)]
        at_home = pick(count_copies(home.reshape(len(rows), -1), num_experts) > 0, experts[theirs])
        far = node != node[a, None, None, None]
        stays = they_have | (reach[mine] <= far) | far & any_in_run(they_have, near)
        kept = i_have | (reach[theirs] <= far) | far & at_home
        shift = np.where(stays, 0, weights[mine]) - np.where(kept, TOTAL, weights[theirs])
        over = excess[rows, a, None, None, None]
        gain = np.minimum(shift, over - excess[rows, None, None] - shift)
        # Gain counts up to the target. It is halved for each move, and twice if it falls short,
        # since swaps that finish a bin take fewer moves in all. Of equals, take the most even.
        halvings = prices[mine] + prices[theirs] + (gain < over) * np.int8(2)
        worth = ((np.minimum(gain, over) >> halvings) + (gain >> 6)).reshape(len(rows), -1)
        useful = worth.max(1) > 0
        in_a, in_b, b = np.unravel_index(worth.argmax(1)[useful], gain.shape[1:])
        rows, a = rows[useful], a[useful]
        here, there = (rows, in_a, a), (rows, in_b, b)
        excess[rows, a] -= weights[here] - weights[there]
        excess[rows, b] += weights[here] - weights[there]
        for table in experts, weights, reach:
            table[here], table[there] = table[there], table[here]
        prices[here] = prices[there] = 0
    bins[...] = experts.transpose(0, 2, 1)
