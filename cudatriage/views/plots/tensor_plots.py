"""A tensor with its bad elements marked, and its values against the valid range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cudatriage.probe.protocol.census import Split
from cudatriage.probe.protocol.pinpoint import Bin, Number, Picture, format_number
from cudatriage.views.plots import plottable, share
from cudatriage.views.range_facts import lists_every_value

K = TypeVar("K", bound=Hashable)

LARGEST_SIDE = 64
LABELLED_ROWS, LABELLED_COLUMNS = 10, 6  # a grid up to this size has room for its values
SHADES = 6
MOST_COLOURS = 32  # a grid with more values is drawn in shades
MOST_BARS = 24
BARS_AT_EACH_END = 8


@dataclass(frozen=True)
class Cell:
    index: str
    value: str
    bad: bool


@dataclass(frozen=True)
class Region:
    """All the cells of a mask that hold one value."""

    value: str
    bad: bool
    colour: str
    path: str


@dataclass(frozen=True)
class Window:
    """The part of a picture that is drawn."""

    values: list[tuple[Number, ...]]
    bad: set[tuple[int, int]]
    top: int
    left: int
    cropped: bool

    @classmethod
    def on(cls, picture: Picture) -> Window:
        row, column = picture.bad[0] if picture.bad else (0, 0)
        width = max(map(len, picture.values), default=0)
        top, left = _start(row, len(picture.values)), _start(column, width)
        rows = picture.values[top : top + LARGEST_SIDE]
        return cls(
            [values[left : left + LARGEST_SIDE] for values in rows],
            {(r - top, c - left) for r, c in picture.bad},
            picture.offset[0] + top,
            picture.offset[1] + left,
            max(width, len(picture.values)) > LARGEST_SIDE,
        )

    @property
    def width(self) -> int:
        return max(map(len, self.values), default=0)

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
        index = f"{self.top + row}," * (len(self.values) > 1) + str(self.left + column)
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


def _start(centre: int, size: int) -> int:
    return max(min(centre - LARGEST_SIDE // 2, size - LARGEST_SIDE), 0)


def _brief(value: Number) -> str:
    return f"{value:.3g}" if isinstance(value, float) else format_number(value)


def _shade(value: Number, low: float, high: float) -> str:
    size = plottable(value)
    if size is None:
        return "blank"
    if low == high:
        return "shade0"
    return f"shade{min(int(share(size, low, high) * SHADES / 100), SHADES - 1)}"


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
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
