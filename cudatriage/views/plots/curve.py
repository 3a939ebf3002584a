"""A metric over time, with its divergence and the crash marked."""

import itertools
import math
from dataclasses import dataclass

from cudatriage.probe.protocol.pinpoint import Number, Series, format_number
from cudatriage.report import Report
from cudatriage.views import summary
from cudatriage.views.plots import plottable, share

MOST_CURVES = 6
STRETCHES = 120  # each keeps its lowest, its highest and its first non-finite point
LOG_SCALE_RATIO = 100
GAP_BEFORE_CRASH = 0.04  # of the axis, where all that is known is that the crash came later
NAMES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "largest_grad": "Largest gradient",
    "loss_scale": "Loss scale",
    "lr": "Learning rate",
}

Point = tuple[int, Number]


@dataclass(frozen=True)
class Mark:
    at: float  # percent, from the left or from the top
    label: str


@dataclass(frozen=True)
class Curve:
    title: str
    last: str
    path: str  # in a box of 100 by 100
    non_finite: list[float]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    divergence: Mark | None
    crash: Mark | None
    logarithmic: bool


def curves(report: Report) -> list[Curve]:
    return [_curve(series, report) for series in _worth_drawing(report)]


def undrawn(report: Report) -> list[str]:
    """Each of the other metrics, with its last value."""
    drawn = _worth_drawing(report)
    return [
        f"{series.name} (last {format_number(series.points[-1][1])})"
        for series in summary.metrics(report)
        if series not in drawn
    ]


def _worth_drawing(report: Report) -> list[Series]:
    """The metrics that change, the loss first."""
    changing = [
        series
        for series in summary.metrics(report)
        if any(value != series.points[0][1] for _, value in series.points)
        and all(plottable(step) is not None for step, _ in series.points)
    ]
    return sorted(changing, key=lambda series: series.name != "loss")[:MOST_CURVES]


def _curve(series: Series, report: Report) -> Curve:
    points = _thinned(series.points)
    first, last = min(step for step, _ in points), max(step for step, _ in points)
    end, crash_label = _ending(series, report, first, last)
    scale = _Scale([size for _, value in points if (size := plottable(value)) is not None])
    placed = [(share(step, first, end), plottable(value)) for step, value in points]
    ticks = sorted({first, (first + last) // 2, last})
    divergence = None
    if (diverged := series.diverged_at) is not None and first <= diverged <= end:
        divergence = Mark(share(diverged, first, end), f"diverged at {diverged:,}")
    return Curve(
        title=NAMES.get(series.name, series.name),
        last=f"{format_number(points[-1][1])} at {series.axis} {points[-1][0]:,}",
        path=_path([(x, None if size is None else scale.y(size)) for x, size in placed]),
        non_finite=sorted({x for x, size in placed if size is None}),
        x_ticks=[Mark(share(step, first, end), f"{step:,}") for step in ticks],
        y_ticks=scale.ticks(),
        divergence=divergence,
        crash=Mark(100, crash_label) if crash_label else None,
        logarithmic=scale.logarithmic,
    )


def _ending(series: Series, report: Report, first: int, last: int) -> tuple[float, str | None]:
    """Where the axis ends, and the label of the crash there, if there was one."""
    pinpoint = report.pinpoint
    if report.audit or not (report.events or pinpoint):  # an audited job went on
        return last, None
    # Only the probe's own series are sure to count steps as the pinpoint does.
    step = pinpoint.step if pinpoint and series in pinpoint.history else None
    if step is not None and step >= last:
        return step, f"crash at {step:,}"
    return last + (last - first or 1) * GAP_BEFORE_CRASH, "crash"


def _thinned(points: tuple[Point, ...]) -> list[Point]:
    """Fewer points with the same outline: no spike and no stretch of NaN is lost."""
    size = math.ceil(len(points) / STRETCHES)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        values = list(enumerate((plottable(v) for _, v in points[start : start + size]), start))
        finite = [(value, i) for i, value in values if value is not None]
        kept.update([min(finite)[1], max(finite)[1]] if finite else [])
        kept.update([i for i, value in values if value is None][:1])
    return [points[i] for i in sorted(kept)]


def _path(points: list[tuple[float, float | None]]) -> str:
    """The line breaks at each non-finite value. "h0" makes a lone point visible."""
    runs = itertools.groupby(points, lambda point: point[1] is not None)
    return "".join(
        "M" + " ".join(f"{x:g},{y:g}" for x, y in run) + "h0" for finite, run in runs if finite
    )


class _Scale:
    """The vertical axis: logarithmic where a spike would flatten everything before it."""

    def __init__(self, values: list[float]) -> None:
        self._empty = not values
        low, high = min(values, default=0.0), max(values, default=0.0)
        self.logarithmic = low > 0 and high > low * LOG_SCALE_RATIO
        self._low, self._high = self._scaled(low), self._scaled(high)

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self.logarithmic else value

    def y(self, value: float) -> float:
        return round(100 - share(self._scaled(value), self._low, self._high), 1)

    def ticks(self) -> list[Mark]:
        if self._empty:
            return []
        levels = sorted({self._low, (self._low + self._high) / 2, self._high})
        values = [10**level if self.logarithmic else level for level in levels]
        return [Mark(self.y(value), _tick(value)) for value in values]


def _tick(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e5 else f"{value:.3g}"
