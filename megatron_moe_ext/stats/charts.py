"""Line charts and heat maps as inline SVG, whose size does not grow with the steps."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_LEFT, _TOP, _WIDTH, _HEIGHT = 66, 10, 954, 170
_Axis = tuple[str, Sequence[tuple[float, object]]]  # Its name, and each tick's offset and label.


class Line(NamedTuple):
    name: str
    style: str  # a class in report.html
    values: np.ndarray  # [steps], NaN for a gap


class Bins:
    """Runs of rows, at most `most`. `worst` is np.fmin or np.fmax, so one bad step still shows."""

    def __init__(self, steps: Sequence[int], most: int, worst: np.ufunc) -> None:
        self._steps, self._worst = steps, worst
        self._size = math.ceil(len(steps) / most)
        self.starts = np.arange(0, len(steps), self._size)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return self._worst.reduceat(values, self.starts)

    def name(self, number: int) -> str:
        covered = self._steps[self.starts[number] :][: self._size]
        first, last = covered[0], covered[-1]
        return f"step {first}" if first == last else f"steps {first} to {last}"

    @property
    def axis(self) -> _Axis:
        # Steps are drawn in the order written, since their numbers may repeat or jump.
        count, steps = len(self._steps), self._steps
        width = _WIDTH / (len(self.starts) * self._size)
        rows = range(0, count, max(1, int(_round(count / 12))))
        kind = "lowest" if self._worst is np.fmin else "highest"
        name = "Step" if self._size == 1 else f"Step (the {kind} of every {self._size} updates)"
        return name, [((row + 0.5) * width, steps[row]) for row in rows]


def line_chart(name: str, bins: Bins, lines: Sequence[Line], floor: float, unit: str = "") -> str:
    """The axis covers `floor` and all values. With the unit %, they are given as shares."""
    scale = 100 if unit == "%" else 1
    lines = [line._replace(values=bins(line.values) * scale) for line in lines]
    lines = [line for line in lines if np.isfinite(line.values).any()]
    if not lines:
        return ""
    *others, top = lines  # A line that the last one hides is left out of the legend too.
    lines = [line for line in others if not np.array_equal(line.values, top.values, True)] + [top]
    low = min(floor * scale, *(np.nanmin(line.values) for line in lines))
    high = max(floor * scale, *(np.nanmax(line.values) for line in lines))
    tick = _round(max(high - low, 0.04 * scale) / 5)
    first = math.floor(low / tick + 1e-6)
    last = max(math.ceil(high / tick - 1e-6), first + 1)
    if unit == "%" and last * tick > 100:
        first, last = first - 1, last - 1

    def y_of(value: float) -> float:
        return _HEIGHT * (last - value / tick) / (last - first)

    y_ticks = [(y_of(n * tick), f"{n * tick:.4g}{unit}") for n in range(first, last + 1)]
    parts = [f'<path class="grid" d="M0 {y:.1f}h{_WIDTH}"/>' for y, _ in y_ticks]
    for line in lines:
        path, move = [], "M"
        for place, value in enumerate(line.values):
            if not np.isnan(value):
                point = f"{(place + 0.5) * _WIDTH / len(line.values):.1f},{y_of(value):.1f}"
                path.append(f"M{point}h0" if move == "M" else f"L{point}")  # h0 shows a lone point
            move = "M" if np.isnan(value) else "L"
        parts.append(f'<path class="line {line.style}" d="{"".join(path)}"/>')
    key = legend([(line.style, line.name) for line in lines])
    return key + _figure(parts, _HEIGHT, bins.axis, (name, y_ticks))


def heat_map(
    styles: np.ndarray, layers: Sequence[int], x_axis: _Axis, tip: Callable[[int, int], str]
) -> str:
    """`styles` `[layers, columns]` holds each cell's class."""
    rows, columns = styles.shape
    height = min(24, max(6, 300 // rows))
    cells = "".join(
        f'<rect x="{column}" y="{row}" width="1" height="1" class="{style}">'
        f"<title>Layer {layers[row]}, {tip(row, column)}</title></rect>"
        for (row, column), style in np.ndenumerate(styles)
    )
    part = f'<g transform="scale({_WIDTH / columns} {height})" class="cells">{cells}</g>'
    ticks = [((row + 0.5) * height, layers[row]) for row in range(0, rows, math.ceil(20 / height))]
    return _figure([part], rows * height, x_axis, ("Layer", ticks))


def expert_axis(count: int) -> _Axis:
    stride = 2 ** max(0, math.ceil(math.log2(count / 16)))
    return "Expert", [((e + 0.5) * _WIDTH / count, e) for e in range(0, count, stride)]


def legend(items: Sequence[tuple[str, str]]) -> str:
    entries = "".join(f'<li><i class="{style}"></i>{name}</li>' for style, name in items)
    return f'<ul class="legend">{entries}</ul>'


def _round(least: float) -> float:
    """The next 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _figure(parts: list[str], height: int, x_axis: _Axis, y_axis: _Axis) -> str:
    def text(x: float, y: float, label: object, extra: str = "") -> str:
        return f'<text x="{x:.1f}" y="{y:.1f}" {extra}>{label}</text>'

    labels = [text(x, height + 14, label) for x, label in x_axis[1]]
    labels += [text(-6, y, label, 'class="end"') for y, label in y_axis[1]]
    labels.append(text(_WIDTH / 2, height + 32, x_axis[0]))
    labels.append(text(-height / 2, 10 - _LEFT, y_axis[0], 'transform="rotate(-90)"'))
    return (
        f'<div class="figure"><svg viewBox="{-_LEFT} {-_TOP} {_LEFT + _WIDTH + 24} '
        f'{_TOP + height + 42}" role="img" aria-label="{y_axis[0]} by {x_axis[0].lower()}">'
        f"{''.join(parts + labels)}</svg></div>"
    )
