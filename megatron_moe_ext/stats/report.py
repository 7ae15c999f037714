"""One HTML page of a `Summary`, with no script and nothing to fetch."""

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from itertools import pairwise
from string import Template

import numpy as np

from megatron_moe_ext.stats.summary import HEADER, Summary

# An expert's load over its layer's mean. report.html has a colour for each of the nine bands.
_BAND_EDGES = (0.125, 0.25, 0.5, 0.8, 1.25, 2, 4, 8)
_BAND_NAMES = [
    f"under {_BAND_EDGES[0]}",
    *(f"{low} to {high}" for low, high in pairwise(_BAND_EDGES)),
    f"{_BAND_EDGES[-1]} and over",
]
_LEFT, _TOP, _WIDTH = 60, 10, 960


def render_report(summary: Summary, title: str) -> str:
    page = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    worst = max(summary.layers, key=lambda layer: layer.imbalance)
    return page.substitute(
        title=escape(title),
        scope=summary.scope,
        measure=summary.measure,
        mean=f"{summary.mean_imbalance:.3f}",
        worst=f"{worst.imbalance:.3f}, in layer {worst.layer}",
        legend="".join(
            f'<li><i class="b{band}"></i>{name}</li>' for band, name in enumerate(_BAND_NAMES)
        ),
        heat_map=_heat_map(summary),
        chart=_chart(summary),
        header=_row("th", HEADER),
        rows="\n".join(_row("td", layer.cells()) for layer in summary.layers),
    )


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _heat_map(summary: Summary) -> str:
    rows, columns = summary.total.shape
    width, height = _WIDTH / columns, min(28, max(8, 480 // rows))
    mean = summary.total.mean(1, keepdims=True)
    ratios = summary.total / np.where(mean > 0, mean, 1)
    bands = np.digitize(ratios, _BAND_EDGES)
    parts = [f'<g transform="translate({_LEFT} {_TOP}) scale({width} {height})" class="cells">']
    for row, layer in enumerate(summary.layers):
        parts += [
            f'<rect x="{expert}" y="{row}" width="1" height="1" class="b{band}"><title>Layer '
            f"{layer.layer}, expert {expert}: {count:,.0f} ({ratio:.2f} of mean)</title></rect>"
            for expert, (count, ratio, band) in enumerate(
                zip(summary.total[row], ratios[row], bands[row], strict=True)
            )
        ]
    parts.append("</g>")
    expert_step = 2 ** max(0, math.ceil(math.log2(columns / 16)))
    x_ticks = [((e + 0.5) * width, e) for e in range(0, columns, expert_step)]
    layer_step = math.ceil(20 / height)
    y_ticks = [((r + 0.5) * height, summary.layers[r].layer) for r in range(0, rows, layer_step)]
    return _figure(parts, rows * height, ("Expert", x_ticks), ("Layer", y_ticks))


def _chart(summary: Summary) -> str:
    count, height = len(summary.steps), 240
    if count == 1:
        return "<p>There is one step, so there is no curve. The table has its imbalance.</p>"
    span = max(float(summary.imbalance.max()) - 1, 0.04)
    power = 10.0 ** math.floor(math.log10(span / 5))
    tick = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span)
    ticks = math.ceil(span / tick)
    y_ticks = [(height * (1 - n / ticks), f"{1 + n * tick:.4g}") for n in range(ticks + 1)]
    # Steps are drawn in the order written, since a resumed run may repeat their numbers.
    xs = np.linspace(0, _WIDTH, count)
    x_ticks = [(xs[n], summary.steps[n]) for n in range(0, count, math.ceil(count / 12))]
    parts = [f'<g transform="translate({_LEFT} {_TOP})">']
    parts += [f'<path class="grid" d="M0 {y:.1f}h{_WIDTH}"/>' for y, _ in y_ticks]
    for name, values in ("worst", summary.imbalance.max(1)), ("mean", summary.imbalance.mean(1)):
        ys = height * (1 - (values - 1) / (ticks * tick))
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        parts.append(f'<polyline class="{name}" points="{points}"/>')
    parts.append("</g>")
    legend = '<li><i class="worst"></i>worst layer</li><li><i class="mean"></i>mean of layers</li>'
    figure = _figure(parts, height, ("Step", x_ticks), ("Imbalance", y_ticks))
    return f'<ul class="legend">{legend}</ul>{figure}'


_Axis = tuple[str, Sequence[tuple[float, object]]]  # Its name, and each tick's offset and label.


def _figure(parts: list[str], height: int, x_axis: _Axis, y_axis: _Axis) -> str:
    def text(x: float, y: float, label: object, extra: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" {extra}>{label}</text>'

    bottom = _TOP + height
    labels = [text(_LEFT + x, bottom + 14, label) for x, label in x_axis[1]]
    labels += [text(_LEFT - 6, _TOP + y, label, 'class="end"') for y, label in y_axis[1]]
    labels.append(text(_LEFT + _WIDTH / 2, bottom + 34, x_axis[0]))
    labels.append(text(-_TOP - height / 2, 10, y_axis[0], 'transform="rotate(-90)"'))
    return (
        f'<div class="figure"><svg viewBox="0 0 {_LEFT + _WIDTH + 24} {bottom + 46}" role="img" '
        f'aria-label="{y_axis[0]} by {x_axis[0].lower()}">{"".join(parts + labels)}</svg></div>'
    )
