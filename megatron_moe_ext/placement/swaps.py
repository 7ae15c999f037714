"""Evening out full bins by swapping experts between them. Shapes are those of bins.py.

Inside, the bins of all problems are numbered through and come last, as in `[K, N * B]`, because
numpy gathers much faster by one index than by several and is slow over a short last axis. P counts
pairs of a `full` and an `empty` bin, and a pair's swaps are `[K of full, K of empty, P]`.
"""

import numpy as np

from megatron_moe_ext.placement.rows import pick, rising

TOTAL = 1 << 26  # The most that a problem's load may add up to. It leaves int32 room for _BLOCKED.
_BLOCKED = np.int32(2 * TOTAL)


class Swapper:
    """Full bins that improve by swaps. A swap always brings its two bins closer, so they end."""

    def __init__(self, share: np.ndarray, bins: np.ndarray, target: np.ndarray) -> None:
        """`share` `[N, E]` is the load of one copy, and `target` `[N]` is low enough for a bin."""
        self._ids: np.ndarray = np.arange(bins[..., 0].size).reshape(len(bins), -1)  # [N, B]
        self._experts = _by_slot(bins, np.int16)
        self._weights = _by_slot(pick(share, bins), np.int32)
        self._excess = (self._weights.sum(0) - target.repeat(bins.shape[1])).astype(np.int32)

    @property
    def bins(self) -> np.ndarray:
        return self._experts.T.astype(np.int64, order="C").reshape(*self._ids.shape, -1)

    def swap_in_pairs(self, rounds: int) -> None:
        """Pair each full bin with an empty one and make every pair's best swap, all at once."""
        excess, half = self._excess.reshape(self._ids.shape), self._ids.shape[1] // 2
        rows = np.flatnonzero(excess.max(1) > 0)
        for turn in range(rounds if rows.size else 0):
            order = self._ids[rows, :1] + rising(excess[rows])
            full = order[:, ::-1][:, :half].ravel()
            empty = order[:, (np.arange(half) - turn) % half].ravel()  # New partners, new swaps.
            self._swap_best(full, empty, self._scores(full, empty))

    def relieve_fullest(self) -> None:
        """Swap out of the fullest bin until it is down to the target or no swap helps."""
        count, num_bins = self._ids.shape
        excess, rows = self._excess.reshape(count, num_bins), np.arange(count)
        while (rows := rows[excess[rows].max(1) > 0]).size:
            fullest, empty = self._ids[rows, excess[rows].argmax(1)], self._ids[rows].ravel()
            scores = self._scores(fullest.repeat(num_bins), empty)
            best = scores.max((0, 1)).reshape(-1, num_bins).argmax(1)
            best += np.arange(len(rows)) * num_bins
            rows = rows[self._swap_best(fullest, empty[best], scores.take(best, 2))]

    def _scores(self, full: np.ndarray, empty: np.ndarray) -> np.ndarray:
        """How far each swap lowers the fuller of its two bins."""
        return _gains(*self._overshoots(full, empty))

    def _overshoots(self, full: np.ndarray, empty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How much more each swap shifts than half of its pair's gap, and that half `[P]`.

        It is far below zero for a swap that would put an expert twice in a bin.
        """
        half = (self._excess[full] - self._excess[empty]) >> 1
        same = self._experts.take(full, 1)[:, None] == self._experts.take(empty, 1)
        leaving = self._weights.take(full, 1) - same.any(1) * _BLOCKED
        coming = self._weights.take(empty, 1) + same.any(0) * _BLOCKED
        return (leaving - half)[:, None] - coming, half

    def _swap_best(self, full: np.ndarray, empty: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Make each pair's best swap if its score is above zero. Returns where it was, `[P]`."""
        scores = scores.reshape(-1, len(full))
        useful = scores.max(0) > 0
        a, b = full[useful], empty[useful]
        in_a, in_b = np.divmod(scores.argmax(0)[useful], len(self._experts))
        self._swap(a, b, in_a * self._ids.size + a, in_b * self._ids.size + b)
        return useful

    def _swap(self, a: np.ndarray, b: np.ndarray, here: np.ndarray, there: np.ndarray) -> None:
        """Swap the slots `here`, which are in the bins `a`, with `there` in `b`."""
        experts, weights = self._experts.ravel(), self._weights.ravel()
        shift = weights[here] - weights[there]
        self._excess[a] -= shift
        self._excess[b] += shift
        for table in experts, weights:
            table[here], table[there] = table[there], table[here]


class ThriftySwapper(Swapper):
    """A swapper that moves few of the experts that an engine has already loaded."""

    def __init__(
        self, share: np.ndarray, bins: np.ndarray, target: np.ndarray, loaded: np.ndarray
    ) -> None:
        """`loaded` `[N, B, K]` marks the slots that cost a move. The others have to load anyway."""
        super().__init__(share, bins, target)
        self._prices = _by_slot(loaded, np.int8)

    def relieve_many(self, at_once: int, partners: int) -> None:
        """Let the `at_once` fullest bins choose among the `partners` emptiest, while that helps."""
        excess, rows = self._excess.reshape(self._ids.shape), np.arange(len(self._ids))
        _, bits = np.frexp(self._weights.sum(0)[self._ids].max(1))
        unit = np.maximum(bits - 14, 0).repeat(excess.shape[1])
        while (rows := rows[excess[rows].max(1) > 0]).size:
            order = self._ids[rows, :1] + rising(excess[rows])
            fullest = order[:, : -at_once - 1 : -1]
            row, turn = np.nonzero(self._excess[fullest] > 0)
            full = fullest[row, turn]
            offers = np.zeros((at_once, len(rows), partners), np.int16)
            offers[turn, row] = self._offers(full[None], order.T[:partners].take(row, 1), unit).T
            empty = order[row, _choose_in_turn(offers)[turn, row]]
            useful = self._swap_best(full, empty, self._scores(full, empty))
            rows = rows[np.bincount(row, useful) > 0]

    def _offers(self, full: np.ndarray, empty: np.ndarray, unit: np.ndarray) -> np.ndarray:
        """Roughly each pair's best score, which is enough to choose a partner and much faster.

        It drops each bin's lowest `unit` bits to fit in int16, and overlooks that a few swaps
        would put an expert twice in a bin. `full` is `[1, A]` and `empty` is `[partners, A]`.
        """
        weights, excess = ((x >> unit).astype(np.int16) for x in (self._weights, self._excess))
        half = (excess[full] - excess[empty]) >> 1
        overshoot = (weights.take(full, 1) - half)[:, None] - weights.take(empty, 1)
        return self._worth(full, empty, overshoot, half, excess[full] + 1).max((0, 1))

    def _scores(self, full: np.ndarray, empty: np.ndarray) -> np.ndarray:
        overshoot, half = self._overshoots(full, empty)
        # Of the swaps that bring the full bin down to the target, take the most even one.
        ties = (half - np.abs(overshoot)) >> 10
        return self._worth(full, empty, overshoot, half, self._excess[full]) + ties

    def _worth(
        self,
        full: np.ndarray,
        empty: np.ndarray,
        overshoot: np.ndarray,
        half: np.ndarray,
        excess: np.ndarray,
    ) -> np.ndarray:
        """Each swap's gain up to `excess`, halved for each move and twice more if it falls short.

        Preferring swaps that finish a bin takes half as many of them, and fewer moves too.
        """
        halvings = (overshoot < excess - half).view(np.int8)
        halvings += halvings
        halvings += self._prices.take(full, 1)[:, None]
        halvings += self._prices.take(empty, 1)
        gains = _gains(overshoot, half)
        np.minimum(gains, excess, out=gains)
        return np.right_shift(gains, halvings, out=gains)

    def _swap(self, a: np.ndarray, b: np.ndarray, here: np.ndarray, there: np.ndarray) -> None:
        super()._swap(a, b, here, there)
        self._prices.put([here, there], 0)


def _gains(overshoot: np.ndarray, half: np.ndarray) -> np.ndarray:
    """The gains of swaps that shift `overshoot` more than `half` of the gap between two bins.

    It works in place, because a second array of this size costs more than the arithmetic.
    """
    return np.subtract(half, np.abs(overshoot, out=overshoot), out=overshoot)


def _choose_in_turn(offers: np.ndarray) -> np.ndarray:
    """The best partner `[turns, N]` left at each turn, by int16 `offers` `[turns, N, partners]`."""
    choices, rows = [], np.arange(offers.shape[1])
    for offer in offers:
        choices.append(offer.argmax(1))
        offers[:, rows, choices[-1]] = -(1 << 15)
    return np.array(choices)


def _by_slot(bins: np.ndarray, dtype: type) -> np.ndarray:
    return bins.transpose(2, 0, 1).astype(dtype, order="C").reshape(bins.shape[2], -1)
