"""What a run log says about replay and about balancing, as figures and as sentences.

Shapes: T = steps, L = MoE layers.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from megatron_moe_ext.stats.log import ALARM
from megatron_moe_ext.stats.statistics import Statistics


def metric(statistics: Statistics, name: str) -> np.ndarray:
    """`[T]`, NaN where it was not logged."""
    return (statistics.metrics or {}).get(name, np.full(len(statistics.steps), np.nan))


def mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Over what is not NaN. Unlike numpy's, it does not warn where that is nothing."""
    count = (~np.isnan(values)).sum(axis)
    return np.nansum(values, axis, np.float64) / np.where(count, count, np.nan)


def while_replaying(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    """`values` `[T, ...]` with NaN in steps that replayed nothing, whose agreement reads 1."""
    return np.where(metric(statistics, "moe/replayed_fraction") > 0, values.T, np.nan).T


@dataclass(frozen=True)
class Health:
    """The `replay` object of `moe-ext stats --json`. Figures are means over replayed steps."""

    verdict: Literal["not recorded", "no replay", "alarms", "gaps", "alarms off", "no alarm"]
    text: str
    replayed_steps: int = 0
    alarm_steps: tuple[int, ...] = ()
    agreement: float | None = None
    missing: float | None = None
    agreement_by_layer: tuple[float, ...] = ()
    missing_by_layer: tuple[float, ...] = ()


def replay_health(statistics: Statistics) -> Health:
    if statistics.layer_agreement is None or statistics.layer_missing is None:
        text = "Not recorded: this source holds only counts. Set run_log_path to record replay."
        return Health("not recorded", text)
    steps, layers = np.array(statistics.steps), statistics.row_layers
    replayed, alarms = metric(statistics, "moe/replayed_fraction") > 0, metric(statistics, ALARM)
    alarm_steps = tuple(dict.fromkeys(steps[alarms > 0].tolist()))
    raised = {name: values > 0 for name, values in (statistics.metrics or {}).items()}
    causes = "".join(
        f" Cause {name.removeprefix(f'{ALARM}/')}: {_some(np.unique(steps[found]), steps)}."
        for name, found in raised.items()
        if name.startswith(f"{ALARM}/") and found.any()
    )
    if not replayed.any():
        text = "No replay: no step replayed a route, so the routers chose all experts themselves."
        text += causes
        return Health("no replay", text, alarm_steps=alarm_steps)

    agreement = float(mean(metric(statistics, "moe/agreement")[replayed]))
    missing = float(mean(metric(statistics, "moe/fallback_fraction")[replayed]))
    by_layer = while_replaying(statistics, statistics.layer_agreement)
    row, layer = np.unravel_index(np.nan_to_num(by_layer, nan=2).argmin(), by_layer.shape)
    facts = (
        f"In the replayed steps, {missing:.1%} of routes were missing and agreement was "
        f"{agreement:.1%} on average. It was lowest in layer {layers[layer]} at step {steps[row]}, "
        f"with {by_layer[row, layer]:.1%}."
    )
    gaps = np.unique(steps[~replayed])
    if gaps.size:
        facts = f"Nothing was replayed in {_some(gaps, steps)}. {facts}"
    verdict: Literal["alarms", "gaps", "alarms off", "no alarm"]
    if alarm_steps:
        verdict, lead = "alarms", f"Not healthy: an alarm fired in {_some(alarm_steps, steps)}."
        lead += causes
    elif gaps.size:
        verdict, lead = "gaps", "Only in part."
    elif np.isnan(alarms).any():
        verdict, lead = "alarms off", "Not judged: min_agreement was 0, so the alarms were off."
    else:
        verdict, lead = "no alarm", "Healthy: every step replayed, and none raised an alarm."
    return Health(
        verdict,
        f"{lead} {facts}",
        len(np.unique(steps[replayed])),
        alarm_steps,
        agreement,
        missing,
        tuple(mean(by_layer, 0).tolist()),
        tuple(mean(statistics.layer_missing[replayed], 0).tolist()),
    )


def _some(found: np.ndarray | tuple[int, ...], steps: np.ndarray) -> str:
    return f"{len(found):,} of {len(np.unique(steps)):,} steps, first in step {found[0]}"


def balancing_text(statistics: Statistics) -> str:
    if statistics.metrics is None:
        return "Not recorded: this source holds only counts. Set run_log_path to record balancing."
    before, after, sent, saving = (
        float(mean(metric(statistics, f"moe/{name}")))
        for name in (
            "rank_imbalance_unbalanced",
            "rank_imbalance",
            "balancing_bytes_sent",
            "balancing_predicted_saving",
        )
    )
    if not sent > 0:
        return (
            "No replicas were made: balancing was off, or found none worth its transfer. The "
            f"imbalance per micro-batch was {before:.3f} on average."
        )
    return (
        f"Replicas took the imbalance per micro-batch from {before:.3f} to {after:.3f} on average, "
        f"and {sent / 1e6:,.1f} MB were sent per update. The planner's model puts the saving at "
        f"{saving:.1%} of the experts' time (modelled, not measured)."
    )
