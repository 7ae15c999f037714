"""What a step reports. Shapes: M MoE layers, E experts, N samples."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from megatron_moe_ext.diagnosis.agreement import Counts, share, shares
from megatron_moe_ext.diagnosis.finding import CAUSES, Finding
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.routes import Routes

_OF_LOGPROBS = [("k3", "k3"), ("logprob_ratio", "ratio")]


@dataclass(frozen=True)
class Totals:
    """A step's sums over all ranks, on the host."""

    trains: bool
    by_ep_rank: bool  # whether any rank wanted the counts so
    sums: dict[str, float]
    layouts: np.ndarray  # [chunks]: a digest of the rows that each replayed, or 0
    counts: np.ndarray  # int64 [EP ranks or 1, M, E], by the rank that held the tokens
    # Each last axis has the cells without a route, and all cells.
    missing: np.ndarray  # [M, 2, 2]: of all tokens, then of those that nobody excused
    gaps: np.ndarray  # [N, 2, 2]: of the latter, then of the generated ones among them
    agreement: Counts


class StepReport:
    """What one step routed. Filled when the step ends, and equal on all ranks.

    Attributes:
        findings: What its checks found, but for the `ignored_causes`.
        recorded: With `record=True`, the routers' own top-k for each micro-batch and sample, in
            this rank's layers.
    """

    def __init__(self) -> None:
        self._totals: Totals | None = None
        self.findings: list[Finding[str]] = []
        self.recorded: list[list[Routes]] = []

    def _finished(self) -> Totals:
        if self._totals is None:
            raise MoeExtError("This step has not finished. Read its report after the with block.")
        return self._totals

    @property
    def expert_counts(self) -> torch.Tensor:
        """int64 `[MoE layers, experts]` on the CPU: each real token once."""
        return torch.from_numpy(self._finished().counts.sum(0))

    @property
    def layer_agreement(self) -> np.ndarray:
        """`[MoE layers]`: each layer's `moe/agreement`, NaN where nothing was replayed."""
        return self._finished().agreement.by_layer

    @property
    def layer_missing(self) -> np.ndarray:
        """`[MoE layers]`: each layer's `moe/fallback_fraction`, NaN where it takes no routes."""
        return shares(self._finished().missing[:, 0])

    def metrics(self) -> dict[str, float]:
        """`moe/...` values for a logger. Only those of log-probs are absent unless measured."""
        totals = self._finished()
        sums, layers = totals.sums, totals.agreement.layers
        # What was not measured must not read as perfect.
        agreement, missing = _or(share(layers), 0.0), _or(share(totals.missing[:, 0]), 1.0)

        def ratio(part: str, whole: str) -> float:
            return sums[part] / sums[whole] if sums[whole] else 0.0

        counts = totals.counts.sum(0)
        counts = counts[counts.any(axis=1)]
        skew = (counts.max(1) / counts.mean(1)).sum() / max(len(counts), 1)
        causes = [found.cause for found in self.findings]
        return {
            "moe/agreement": agreement,
            "moe/fallback_fraction": missing,
            "moe/rank_imbalance": ratio("balanced", "layer_calls"),
            "moe/rank_imbalance_unbalanced": ratio("unbalanced", "layer_calls"),
            "moe/expert_imbalance": float(skew),
            "moe/balancing_bytes_sent": sums["bytes_sent"],
            "moe/balancing_predicted_saving": ratio("saving", "stock_time"),
            "moe/replayed_fraction": 1 - missing,
            "moe/proved_fraction": ratio("proved", "provable"),
            "moe/known_sizes_fraction": ratio("known_sizes", "layer_calls"),
            "moe/skipped_combine_fraction": ratio("skipped_combines", "layer_calls"),
            "moe/agreement_worst_layer": _or(np.fmin.reduce(self.layer_agreement), agreement),
            "moe/agreement_prompt": _or(share(layers[:, 0]), agreement),
            "moe/agreement_generated": _or(share(layers[:, 1]), agreement),
            **{f"moe/{key}": ratio(part, "scored") for key, part in _OF_LOGPROBS if sums["scored"]},
            "moe/findings": float(len(causes)),
            **{f"moe/findings/{cause}": float(cause in causes) for cause in CAUSES},
        }


def _or(value: float, otherwise: float) -> float:
    return otherwise if math.isnan(value) else float(value)
