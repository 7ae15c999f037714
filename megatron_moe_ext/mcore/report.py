"""What a step reports. Shapes: M MoE layers, E experts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from megatron_moe_ext.diagnosis.agreement import Counts, share, shares
from megatron_moe_ext.errors import MoeExtError


@dataclass(frozen=True)
class Totals:
    """A step's sums over all ranks, on the host."""

    counts: Tensor  # int64 [EP ranks or 1, M, E], by the rank that held the tokens
    sums: dict[str, float]
    agreement: Counts
    missing: np.ndarray  # [M, 2]: the tokens without a route, and those that should have one


class StepReport:
    """What one step routed. Filled when the step ends, and equal on all ranks.

    Attributes:
        findings: The faults behind this step's agreement alarms. Each has `cause`, `samples`
            (their names), `layer` (the first bad one, or None), `evidence` and `remedy`.
    """

    def __init__(self) -> None:
        self._totals: Totals | None = None
        self.findings: list[dict[str, Any]] = []

    def _finished(self) -> Totals:
        if self._totals is None:
            raise MoeExtError("This step has not finished. Read its report after the with block.")
        return self._totals

    @property
    def expert_counts(self) -> Tensor:
        """int64 `[MoE layers, experts]` on the CPU: each real token once."""
        return self._finished().counts.sum(0)

    @property
    def layer_agreement(self) -> np.ndarray:
        """`[MoE layers]`: each layer's `moe/agreement`, NaN where nothing was replayed."""
        return self._finished().agreement.by_layer

    @property
    def layer_missing(self) -> np.ndarray:
        """`[MoE layers]`: each layer's `moe/fallback_fraction`, NaN where it takes no routes."""
        return shares(self._finished().missing)

    def metrics(self) -> dict[str, float]:
        """A fixed set of `moe/...` values, ready for a logger."""
        totals = self._finished()
        sums, layers = totals.sums, totals.agreement.layers
        agreement, missing = share(layers), share(totals.missing)

        def ratio(part: str, whole: str, otherwise: float) -> float:
            return sums[part] / sums[whole] if sums[whole] else otherwise

        def of_replay(value: float) -> float:
            """An empty segment repeats the whole, and no replay is no agreement."""
            return _or(value, _or(agreement, 0.0))

        counts = totals.counts.numpy().sum(0)
        mean = counts.mean(1)
        skew = np.divide(counts.max(1), mean, out=np.ones_like(mean), where=mean > 0)
        return {
            "moe/agreement": _or(agreement, 1.0),
            "moe/fallback_fraction": _or(missing, 0.0),
            "moe/rank_imbalance": ratio("balanced", "layer_calls", 1.0),
            "moe/rank_imbalance_unbalanced": ratio("unbalanced", "layer_calls", 1.0),
            "moe/expert_imbalance": float(skew.mean()),
            "moe/balancing_bytes_sent": sums["bytes_sent"],
            "moe/balancing_predicted_saving": ratio("saving", "stock_time", 0.0),
            "moe/replayed_fraction": _or(1 - missing, 0.0),
            "moe/agreement_worst_layer": of_replay(np.fmin.reduce(self.layer_agreement)),
            "moe/agreement_prompt": of_replay(share(layers[:, 0])),
            "moe/agreement_generated": of_replay(share(layers[:, 1])),
        }


def _or(value: float, otherwise: float) -> float:
    return otherwise if math.isnan(value) else float(value)
