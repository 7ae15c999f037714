"""What a run log says about replay and about balancing, as figures and as sentences.

Shapes: T = steps, L = MoE layers.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.stats.log import ALARM, BALANCING
from megatron_moe_ext.stats.statistics import Statistics, step_findings

Verdict = Literal["not recorded", "no replay", "alarms", "gaps", "alarms off", "no alarm"]


def metric(statistics: Statistics, name: str) -> np.ndarray:
    """`[T]`, NaN where it was not logged."""
    return (statistics.metrics or {}).get(name, np.full(len(statistics.steps), np.nan))


def mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Over what is not NaN. Unlike numpy's, it does not warn where that is nothing."""
    count = (~np.isnan(values)).sum(axis)
    return np.nansum(values, axis, np.float64) / np.where(count, count, np.nan)


def while_replaying(statistics: Statistics, values: np.ndarray) -> np.ndarray:
    """`values` `[T, ...]` with NaN in steps that replayed nothing."""
    return np.where(metric(statistics, "moe/replayed_fraction") > 0, values.T, np.nan).T


@dataclass(frozen=True)
class Health:
    """The `replay` object of `moe-ext stats --json`. Figures are means over replayed steps."""

    verdict: Verdict
    text: str  # The verdict, and then a line for each figure.
    replayed_steps: int = 0
    alarm_steps: tuple[int, ...] = ()
    agreement: float | None = None
    missing: float | None = None
    proved: float | None = None
    k3: float | None = None  # over the steps that logged it, with or without replay
    agreement_by_layer: tuple[float, ...] = ()
    missing_by_layer: tuple[float, ...] = ()


def replay_health(statistics: Statistics) -> Health:
    if statistics.layer_agreement is None or statistics.layer_missing is None:
        text = "Not recorded: this source holds only counts. Set run_log_path to record replay."
        return Health("not recorded", text)
    steps, layers = np.array(statistics.steps), statistics.row_layers
    replayed = metric(statistics, "moe/replayed_fraction") > 0
    alarm_steps = tuple(dict.fromkeys(step for step, _ in step_findings(statistics)))
    k3, k3_lines = _k3(statistics)
    # The gravest comes first, and is the verdict.
    doubts: list[tuple[Verdict, str]] = []
    if alarm_steps:
        gravest = sorted((not found.stops, found.cause) for _, found in step_findings(statistics))
        causes = ", ".join(dict.fromkeys(cause for _, cause in gravest))
        doubts.append(("alarms", f"Not healthy: {causes} in {_some(alarm_steps, steps)}."))
    if lacking := lacking_text(statistics):
        doubts.append(("gaps", lacking))
    if not replayed.any():
        text = "No replay: no step replayed a route, so the routers chose all experts themselves."
        text = " ".join([*(doubt for _, doubt in doubts), text])
        return Health("no replay", "\n".join([text, *k3_lines]), alarm_steps=alarm_steps, k3=k3)
    if not replayed.all():
        doubts.append(("gaps", f"Nothing was replayed in {_some(steps[~replayed], steps)}."))
    if (unjudged := steps[np.isnan(metric(statistics, ALARM))]).size:
        doubts.append(
            ("alarms off", f"Not judged: the checks were off in {_some(unjudged, steps)}.")
        )
    doubts = doubts or [("no alarm", "Healthy: every step replayed, and none had a finding.")]

    agreement = float(mean(metric(statistics, "moe/agreement")[replayed]))
    missing = float(mean(metric(statistics, "moe/fallback_fraction")[replayed]))
    by_layer = while_replaying(statistics, statistics.layer_agreement)
    row, layer = np.unravel_index(np.nan_to_num(by_layer, nan=2).argmin(), by_layer.shape)
    facts = [
        f"Agreement: {agreement:.1%} on average, and lowest in layer {layers[layer]} at step "
        f"{steps[row]}, with {by_layer[row, layer]:.1%}.",
        *k3_lines,
        f"Missing routes: {missing:.1%} in the replayed steps.",
    ]
    proved = float(mean(metric(statistics, "moe/proved_fraction")[replayed]))
    if not np.isnan(proved):
        facts.append(f"Token ids: {proved:.1%} of replayed ones were compared with the input.")
    return Health(
        doubts[0][0],
        "\n".join([" ".join(doubt for _, doubt in doubts), *facts]),
        len(np.unique(steps[replayed])),
        alarm_steps,
        agreement,
        missing,
        proved,
        k3,
        tuple(mean(by_layer, 0).tolist()),
        tuple(mean(statistics.layer_missing[replayed], 0).tolist()),
    )


def _k3(statistics: Statistics) -> tuple[float | None, list[str]]:
    """Its mean and a line about it, if the log has it."""
    values = metric(statistics, "moe/k3")
    if np.isnan(k3 := float(mean(values))):
        return None, []
    worst = np.nanargmax(values)
    return k3, [
        f"k3 of the log-probs against the engine's: {k3:.1e} on average, and highest at step "
        f"{statistics.steps[worst]}, with {values[worst]:.1e}."
    ]


def _some(found: np.ndarray | Sequence[int], steps: np.ndarray | Sequence[int]) -> str:
    return f"{len(set(found)):,} of {len(set(steps)):,} steps, first in step {found[0]}"


def lacking_text(statistics: Statistics) -> str:
    """What should be in the log and is not, or nothing."""
    runs = statistics.absent_steps
    parts = [f"steps {run[0]} to {run[-1]}" if run[1:] else f"step {run[0]}" for run in runs[:5]]
    if runs[5:]:
        parts.append(f"{sum(map(len, runs[5:])):,} more steps")
    if count := statistics.damaged_records:
        parts.append(f"{count:,} damaged record{'s' * (count > 1)}")
    return f"Incomplete: the log lacks {', '.join(parts)}." if parts else ""


def finding_texts(statistics: Statistics) -> list[list[str]]:
    """For each cause, a headline and the lines of its latest finding. Those that stopped lead."""
    groups: dict[tuple[bool, str], list[tuple[int, Finding]]] = defaultdict(list)
    for step, found in step_findings(statistics):
        groups[not found.stops, found.cause].append((step, found))
    texts = []
    for _, group in sorted(groups.items()):
        step, found = group[-1]
        where = _some([number for number, _ in group], statistics.steps)
        # Quoted, so that no name can pass for a line or a sentence of ours.
        names = ", ".join(json.dumps(name, ensure_ascii=False) for name in found.samples)
        lines = [
            f"Cause {found.cause}: {where}." + " It stopped the step." * found.stops,
            found.evidence and f"Evidence in step {step}: {found.evidence}",
            "" if found.layer is None else f"First bad layer: {found.layer}",
            names and f"Samples: {names}",
            found.remedy and f"Remedy: {found.remedy}",
        ]
        texts.append([line for line in lines if line])
    return texts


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
        planned = metric(statistics, BALANCING)
        if (planned > 0).any():
            why = "was on, and found none worth its transfer"
        elif np.isnan(planned).any():  # format version 1
            why = "was off, or found none worth its transfer"
        else:
            why = "was off"
        counted = f" The imbalance per micro-batch was {before:.3f} on average." * (before > 0)
        return f"No replicas were made: balancing {why}.{counted}"
    return (
        f"Replicas took the imbalance per micro-batch from {before:.3f} to {after:.3f} on average, "
        f"and {sent / 1e6:,.1f} MB were sent per update. The planner's model puts the saving at "
        f"{saving:.1%} of the experts' time (modelled, not measured)."
    )
