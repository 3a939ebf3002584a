"""A tensor with its bad elements marked, and its values against the valid range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cudatriage.probe.protocol.pinpoint import Bin, Number, Picture, format_number
from cudatriage.views.plots import plottable, share

LARGEST_SIDE = 48
LABELLED_ROWS, LABELLED_COLUMNS = 10, 6  # a grid up to this size has room for its values
SHADES = 6
BARS_PER_RUN = 8
MOST_BARS = 24


@dataclass(frozen=True)
class Cell:
    index: str
    value: str
    bad: bool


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
        paths: dict[str, str] = {}
        for r, row in enumerate(self.values):
            shades = [
                "bad" if (r, c) in self.bad else _shade(value, low, high)
                for c, value in enumerate(row)
            ]
            column = 0
            for shade, run in itertools.groupby(shades):
                length = len(list(run))
                paths[shade] = paths.get(shade, "") + f"M{column} {r}h{length}v1h-{length}z"
                column += length
        return paths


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


def bars(bins: Sequence[Bin]) -> tuple[list[Bar], int]:
    """The histogram with neighbouring bins merged to fit, and how many bars still did not."""
    merged = list(_merged(bins))
    shown = merged[:MOST_BARS]
    most = max((b.count for b in shown), default=0)
    drawn = [Bar(_label(b), b.count, round(100 * b.count / (most or 1), 1), b.bad) for b in shown]
    return drawn, len(merged) - len(shown)


def _merged(bins: Sequence[Bin]) -> Iterator[Bin]:
    def kind(entry: Bin) -> tuple[bool, object]:
        # Bad values below and above the valid range, and each non-finite one, stay apart.
        return entry.bad, entry.low if isinstance(entry.low, str) else entry.bad and entry.low < 0

    for (bad, _), group in itertools.groupby(bins, kind):
        run = list(group)
        size = math.ceil(len(run) / BARS_PER_RUN) if len(run) > 1.5 * BARS_PER_RUN else 1
        for start in range(0, len(run), size):
            part = run[start : start + size]
            yield Bin(part[0].low, part[-1].high, sum(entry.count for entry in part), bad)


def _label(entry: Bin) -> str:
    if entry.low == entry.high:
        return format_number(entry.low)
    return f"{_brief(entry.low)} to {_brief(entry.high)}"
