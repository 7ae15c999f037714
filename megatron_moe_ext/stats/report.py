"""One HTML page about a run, with no script and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import pairwise
from string import Template

import numpy as np

from megatron_moe_ext.stats.charts import Bins, Line, expert_axis, heat_map, legend, line_chart
from megatron_moe_ext.stats.health import (
    Health,
    balancing_text,
    finding_texts,
    metric,
    replay_health,
    while_replaying,
)
from megatron_moe_ext.stats.statistics import Statistics
from megatron_moe_ext.stats.summary import HEADER, Summary

# report.html has a colour for each band: b0 to b8 for load, and b4 to b8 for faults.
_LOAD_EDGES = (0.125, 0.25, 0.5, 0.8, 1.25, 2, 4, 8)
_AGREEMENT_EDGES = (25, 50, 75, 90)
_MISSING_EDGES = (0.1, 1, 10, 50)
_POINTS, _COLUMNS = 500, 100
_VERDICT_STYLES = {"no alarm": "good", "not recorded": "none"}


def render_report(statistics: Statistics, summary: Summary, title: str, modelled: str) -> str:
    """`modelled` is HTML: what spare slots would save."""
    page = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    health, highest = replay_health(statistics), Bins(summary.steps, _POINTS, np.fmax)
    load_lines = [
        Line("worst layer", "worst", summary.imbalance.max(1)),
        Line("mean of layers", "mean", summary.imbalance.mean(1)),
    ]
    balancing_lines = [
        Line("without replicas", "worst", metric(statistics, "moe/rank_imbalance_unbalanced")),
        Line("as run", "mean", metric(statistics, "moe/rank_imbalance")),
    ]
    several = len(summary.steps) > 1
    return page.substitute(
        title=escape(title),
        scope=summary.scope,
        verdict_style="bad" if health.alarm_steps else _VERDICT_STYLES.get(health.verdict, "doubt"),
        verdict=health.text,
        findings="".join(
            f"<h3>{escape(headline)}</h3>{''.join(f'<p>{escape(line)}</p>' for line in lines)}"
            for headline, *lines in finding_texts(statistics)
        ),
        replay=_replay(statistics, health, highest) if health.replayed_steps else "",
        measure=summary.measure,
        load=summary.text,
        load_map=_load_map(summary),
        load_chart=line_chart("Imbalance", highest, load_lines, 1) if several else "",
        load_table=table(HEADER, (layer.cells() for layer in summary.layers)),
        balancing=balancing_text(statistics),
        balancing_chart=line_chart("Imbalance", highest, balancing_lines, 1) if several else "",
        modelled=modelled,
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row("td", cells) for cells in rows)
    return f'<div class="figure"><table><thead>{row("th", header)}</thead>{body}</table></div>'


def _replay(statistics: Statistics, health: Health, highest: Bins) -> str:
    assert statistics.layer_agreement is not None and statistics.layer_missing is not None
    agreement = [
        Line(name, style, while_replaying(statistics, metric(statistics, f"moe/agreement{key}")))
        for name, style, key in [
            ("worst layer", "worst", "_worst_layer"),
            ("prompt tokens", "prompt", "_prompt"),
            ("generated tokens", "generated", "_generated"),
            ("all", "mean", ""),
        ]
    ]
    missing = [
        Line("worst layer", "worst", np.fmax.reduce(statistics.layer_missing, 1)),
        Line("all", "mean", metric(statistics, "moe/fallback_fraction")),
    ]
    by_layer = zip(
        statistics.row_layers, health.agreement_by_layer, health.missing_by_layer, strict=True
    )
    parts = [
        "<h3>Agreement</h3><p>The share of replayed routes that equal the router's own top-k. "
        "Rounding and off-policy steps keep it below 100%.</p>",
        line_chart("Agreement", Bins(statistics.steps, _POINTS, np.fmin), agreement, 1, "%"),
        _share_map(statistics, while_replaying(statistics, statistics.layer_agreement), np.fmin),
    ]
    if np.isfinite(k3 := metric(statistics, "moe/k3")).any():
        parts += [
            "<h3>Log-probs</h3><p>The k3 between the trainer and the engine, in thousandths.</p>",
            line_chart("k3 x 1,000", highest, [Line("k3", "mean", 1000 * k3)], 0),
        ]
    parts.append("<h3>Missing routes</h3>")
    if any(np.any(line.values > 0) for line in missing):
        parts += [
            "<p>The share of routes for which the router's own top-k stood in.</p>",
            line_chart("Missing", highest, missing, 0, "%"),
            _share_map(statistics, statistics.layer_missing, np.fmax),
        ]
    else:
        parts.append("<p>None, in any step or layer.</p>")
    rows = ((layer, _percent(agreed), _percent(lacked)) for layer, agreed, lacked in by_layer)
    parts.append("<details><summary>Each layer's mean over the replayed steps</summary>")
    return "\n".join([*parts, table(("Layer", "Agreement", "Missing"), rows), "</details>"])


def _share_map(statistics: Statistics, shares: np.ndarray, worst: np.ufunc) -> str:
    """`shares` `[steps, layers]`. Worse is darker."""
    bins = Bins(statistics.steps, _COLUMNS, worst)
    cells, styles = bins(shares).T, ["b4", "b5", "b6", "b7", "b8"]
    edges, styles = (
        (_AGREEMENT_EDGES, styles[::-1]) if worst is np.fmin else (_MISSING_EDGES, styles)
    )
    names = list(zip(styles, _band_names(edges, "%"), strict=True))
    if np.isnan(cells).any():
        names.append(("none", "nothing replayed"))
    return legend(names) + heat_map(
        np.where(np.isnan(cells), "none", np.take(styles, np.digitize(100 * cells, edges))),
        statistics.row_layers,
        bins.axis,
        lambda row, column: f"{bins.name(column)}: {_percent(cells[row, column])}",
    )


def _load_map(summary: Summary) -> str:
    total = summary.total
    mean = total.mean(1, keepdims=True)
    ratios = total / np.where(mean > 0, mean, 1)
    styles = [f"b{band}" for band in range(len(_LOAD_EDGES) + 1)]
    return legend(list(zip(styles, _band_names(_LOAD_EDGES), strict=True))) + heat_map(
        np.take(styles, np.digitize(ratios, _LOAD_EDGES)),
        [layer.layer for layer in summary.layers],
        expert_axis(total.shape[1]),
        lambda row, e: f"expert {e}: {total[row, e]:,.0f} ({ratios[row, e]:.2f} of mean)",
    )


def _band_names(edges: Sequence[float], unit: str = "") -> list[str]:
    between = [f"{low} to {high}{unit}" for low, high in pairwise(edges)]
    return [f"under {edges[0]}{unit}", *between, f"{edges[-1]}{unit} and over"]


def _percent(share: float) -> str:
    return "not counted" if np.isnan(share) else f"{share:.1%}"
