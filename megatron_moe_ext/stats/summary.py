"""The figures that `moe-ext stats` prints and its report draws.

Shapes: T = steps, L = MoE layers, E = experts.
"""

from dataclasses import dataclass

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.loads import peak_over_mean
from megatron_moe_ext.stats.statistics import Statistics


@dataclass(frozen=True)
class LayerSummary:
    layer: int
    assignments: float
    imbalance: float
    worst_imbalance: float
    hottest_expert: int
    hottest_over_mean: float
    idle_experts: int

    def cells(self) -> list[str]:
        return [
            str(self.layer),
            f"{self.assignments:,.0f}",
            f"{self.imbalance:.3f}",
            f"{self.worst_imbalance:.3f}",
            str(self.hottest_expert),
            f"{self.hottest_over_mean:.2f}",
            str(self.idle_experts),
        ]


HEADER = (
    "Layer",
    "Tokens\nx top-k",
    "Mean\nimbalance",
    "Highest\nin a step",
    "Busiest\nexpert",
    "Its load\nover mean",
    "Idle\nexperts",
)


class Summary:
    """Imbalance is over `num_ranks` equal blocks of experts, or over experts where that is None."""

    def __init__(self, statistics: Statistics, num_ranks: int | None) -> None:
        counts = statistics.counts
        num_experts = counts.shape[2]
        if num_ranks is None and statistics.ep_size and num_experts % statistics.ep_size == 0:
            num_ranks = statistics.ep_size
        if num_ranks is not None and num_experts % num_ranks:
            raise MoeExtError(
                f"{num_experts} experts do not divide over {num_ranks} ranks. Give a divisor."
            )
        self.steps, self.num_ranks, self.num_experts = statistics.steps, num_ranks, num_experts
        self.total = counts.sum(0)  # [L, E]
        by_rank = counts.reshape(*counts.shape[:2], num_ranks, -1).sum(3) if num_ranks else counts
        self.imbalance = peak_over_mean(by_rank)  # [T, L]
        # A step without tokens would count as perfectly balanced.
        busy = counts.any(2) | ~self.total.any(1)
        means = self.imbalance.mean(0, where=busy)
        self.mean_imbalance = float(means.mean())
        self.layers = [
            LayerSummary(
                layer,
                total.sum().item(),
                float(mean),
                float(steps.max()),
                int(total.argmax()),
                float(peak_over_mean(total[None])[0]),
                int(np.count_nonzero(total == 0)),
            )
            for layer, total, mean, steps in zip(
                statistics.row_layers, self.total, means, self.imbalance.T, strict=True
            )
        ]

    @property
    def measure(self) -> str:
        if self.num_ranks is None:
            return "busiest expert over mean expert"
        return f"busiest rank over mean rank at EP {self.num_ranks}, with experts in order"

    @property
    def scope(self) -> str:
        size = f"{len(self.layers)} layers, {self.num_experts} experts"
        count = len(set(self.steps))
        updates = f"{len(self.steps):,} updates in " if count < len(self.steps) else ""
        if count == 1:
            return f"{size}, {updates}1 step"
        return f"{size}, {updates}{count:,} steps from {min(self.steps)} to {max(self.steps)}"

    @property
    def text(self) -> str:
        worst = max(self.layers, key=lambda layer: layer.imbalance)
        row, column = np.unravel_index(self.imbalance.argmax(), self.imbalance.shape)
        return (
            f"The imbalance is {self.mean_imbalance:.3f} on average over layers and steps. Layer "
            f"{worst.layer} has the highest average, {worst.imbalance:.3f}. The highest single "
            f"value is {self.imbalance[row, column]:.3f}, in layer {self.layers[column].layer} at "
            f"step {self.steps[row]}."
        )
