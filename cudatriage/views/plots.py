"""The geometry of the page's figures. templates/plots.html turns it into SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cudatriage.probe.protocol.census import Split
from cudatriage.probe.protocol.pinpoint import Bin, Number, Picture, Series, format_number
from cudatriage.report import Event, Launch, Report
from cudatriage.views import phrases, summary
from cudatriage.views.data_facts import lists_every_value
from cudatriage.wording import counted

# Any difference of two such values is still finite.
_LARGEST = 1e300

MOST_CURVES = 6
LOG_SCALE_RATIO = 100
GAP_BEFORE_CRASH = 0.04  # of the axis, where all that is known is that the crash came later
NAMES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "largest_grad": "Largest gradient",
    "loss_scale": "Loss scale",
    "lr": "Learning rate",
}


K = TypeVar("K", bound=Hashable)

LABELLED_ROWS, LABELLED_COLUMNS = 10, 6  # a grid up to this size has room for its values
SHADES = 6
MOST_COLOURS = 32  # a grid with more values is drawn in shades
MOST_BARS = 24
BARS_AT_EACH_END = 8

MOST_BLOCKS = 16
WARP = 32


def plottable(value: Number) -> float | None:
    """None for NaN, infinity and what is too large to scale."""
    return None if isinstance(value, str) or not abs(value) < _LARGEST else float(value)


def share(value: float, low: float, high: float) -> float:
    """How far `value` lies from `low` to `high`, in percent."""
    return round((value - low) / (high - low) * 100, 2) if high > low else 50.0


class Mark(NamedTuple):
    at: float  # percent, from the left or from the top
    label: str


class Curve(NamedTuple):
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
    """Draws the metrics that change, the loss first."""
    changing = [
        series
        for series in summary.metrics(report)
        if any(value != series.points[0][1] for _, value in series.points)
        and all(plottable(step) is not None for step, _ in series.points)
    ]
    changing.sort(key=lambda series: series.name != "loss")
    return [_curve(series, report) for series in changing[:MOST_CURVES]]


def _curve(series: Series, report: Report) -> Curve:
    points = series.points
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


class Cell(NamedTuple):
    position: str
    value: str
    bad: bool


class Region(NamedTuple):
    """All the cells of a mask that hold one value."""

    value: str
    bad: bool
    colour: str
    path: str


class Window:
    """The cells of a picture, which the probe has already cut down to a size that can be drawn."""

    def __init__(self, picture: Picture) -> None:
        self.picture, self.values, self.bad = picture, picture.values, set(picture.bad)
        self.top, self.left = picture.offset
        self.width = max(map(len, self.values), default=0)

    @property
    def labelled(self) -> bool:
        height = len(self.values)
        return height == 1 or (height <= LABELLED_ROWS and self.width <= LABELLED_COLUMNS)

    def cells(self) -> list[list[Cell]]:
        return [
            [self._cell(r, c, value) for c, value in enumerate(row)]
            for r, row in enumerate(self.values)
        ]

    def _cell(self, row: int, column: int, value: Number) -> Cell:
        bad = (row, column) in self.bad
        index = str(self.left + column)
        index = f"{self.top + row},{index}" if len(self.values) > 1 else index
        return Cell(index, format_number(value) if bad else _brief(value), bad)

    def good_range(self) -> tuple[float, float] | None:
        good = [
            size
            for r, row in enumerate(self.values)
            for c, value in enumerate(row)
            if (r, c) not in self.bad and (size := plottable(value)) is not None
        ]
        return (min(good), max(good)) if good else None

    def shade_paths(self) -> dict[str, str]:
        """For each CSS class, one SVG path that covers its cells, a unit square each."""
        low, high = self.good_range() or (0.0, 0.0)
        return self._paths(lambda value, bad: "bad" if bad else _shade(value, low, high))

    def is_mask(self) -> bool:
        """Whether it holds only whole numbers, and few enough for each to have a colour."""
        kinds = {value for row in self.values for value in row}
        are_whole = all(not isinstance(value, str) and value % 1 == 0 for value in kinds)
        return are_whole and len(kinds) <= MOST_COLOURS

    def regions(self) -> list[Region]:
        """The values of a mask in order, the good ones first."""
        paths = self._paths(lambda value, bad: (bad, value))
        return [
            Region(format_number(key[1]), bad, _colour(at, bad), paths[key])
            for bad, keys in itertools.groupby(sorted(paths), lambda key: key[0])
            for at, key in enumerate(keys)
        ]

    def _paths(self, kind_of: Callable[[Number, bool], K]) -> dict[K, str]:
        paths: dict[K, str] = {}
        for r, row in enumerate(self.values):
            kinds = [kind_of(value, (r, c) in self.bad) for c, value in enumerate(row)]
            column = 0
            for kind, run in itertools.groupby(kinds):
                length = len(list(run))
                paths[kind] = paths.get(kind, "") + f"M{column} {r}h{length}v1h-{length}z"
                column += length
        return paths


def _colour(position: int, bad: bool) -> str:
    """Bad values are vivid and warm, and good ones muted and cool. Neighbours lie far apart."""
    if bad:
        hue = (355, 28, 315)[position % 3] + position // 9 * 6
        return f"hsl({hue} 92% {(50, 72, 34)[position // 3 % 3]}%)"
    hue = (215, 140, 260, 62, 190)[position % 5] + position // 15 * 14
    return f"hsl({hue} 38% {(78, 54, 38)[position % 3]}%)"


def _brief(value: Number) -> str:
    return f"{value:.3g}" if isinstance(value, float) else format_number(value)


def _shade(value: Number, low: float, high: float) -> str:
    size = plottable(value)
    if size is None:
        return "blank"
    if low == high:
        return "shade0"
    return f"shade{min(int(share(size, low, high) * SHADES / 100), SHADES - 1)}"


class Bar(NamedTuple):
    label: str
    amount: int
    length: float  # percent of the longest
    bad: bool
    is_past_limit: bool


def bars(
    bins: Sequence[Bin], most: int = MOST_BARS, limit: int | None = None
) -> tuple[list[Bar], int]:
    """The histogram with neighbouring bins merged to fit, and how many bars still did not."""
    merged = list(_merged(bins, most // 3, limit))
    shown = merged[:most]
    longest = max((b.count for b in shown), default=0) or 1
    drawn = [
        Bar(_label(b), b.count, round(100 * b.count / longest, 1), b.bad, _is_past(b, limit))
        for b in shown
    ]
    return drawn, len(merged) - len(shown)


def census_bars(split: Split, limit: int | None) -> tuple[list[Bar], int, str]:
    """The bars of a census, how many did not fit, and whether they count samples or elements."""
    values = split.values
    if not lists_every_value(split) and len(values) > 2 * BARS_AT_EACH_END:
        values = values[:BARS_AT_EACH_END] + values[-BARS_AT_EACH_END:]
    # One sample can hold several values, so the samples of merged bars cannot be added up.
    by_sample = len(values) <= MOST_BARS and all(each.samples for each in values)
    bins = [
        Bin(each.value, each.value, (each.samples or 0) if by_sample else each.elements, each.bad)
        for each in values
    ]
    return *bars(bins, 2 * MOST_BARS, limit), "samples" if by_sample else "elements"


def _is_past(entry: Bin, limit: int | None) -> bool:
    return limit is not None and not isinstance(entry.low, str) and entry.low >= limit


def _merged(bins: Sequence[Bin], bars_per_run: int, limit: int | None) -> Iterator[Bin]:
    def kind(entry: Bin) -> tuple[bool, object]:
        # Values below and above the valid range, and each non-finite one, stay apart.
        if isinstance(entry.low, str):
            return entry.bad, entry.low
        is_below = entry.low < 0 and (entry.bad or limit is not None)
        return entry.bad, (is_below, _is_past(entry, limit))

    for (bad, _), group in itertools.groupby(bins, kind):
        run = list(group)
        size = math.ceil(len(run) / bars_per_run) if len(run) > 1.5 * bars_per_run else 1
        for start in range(0, len(run), size):
            part = run[start : start + size]
            yield Bin(part[0].low, part[-1].high, sum(entry.count for entry in part), bad)


def _label(entry: Bin) -> str:
    if entry.low == entry.high:
        return format_number(entry.low)
    return f"{_brief(entry.low)} to {_brief(entry.high)}"


class ThreadMap(NamedTuple):
    rows: list[tuple[str, str]]  # a block's label, and an SVG path with a unit square a thread
    width: int
    caption: str


def thread_map(event: Event) -> ThreadMap | None:
    launches = [launch for launch in event.launches if launch.threads]
    if not launches:
        return None
    shown = launches[:MOST_BLOCKS]
    highest = max(high for launch in shown for _, high in launch.threads)
    threads = sum(high - low + 1 for launch in launches for low, high in launch.threads)
    caption = f"{counted(threads, 'thread')} in {counted(len(launches), 'block')}"
    caption += "." if event.launches_complete else ", a sample of a larger flood."
    if len(shown) < len(launches):
        caption += f" The first {len(shown)} blocks are drawn."
    rows = [(phrases.bracketed(launch.block), _threads_path(launch)) for launch in shown]
    return ThreadMap(rows, (max(highest, 0) // WARP + 1) * WARP, caption)


def _threads_path(launch: Launch) -> str:
    return "".join(f"M{low} 0H{high + 1}v1H{low}z" for low, high in launch.threads)
