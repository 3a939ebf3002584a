"""Summaries of a batch's field, or of a checked argument, over many batches.

A FieldRange keeps only the ends, and is cheap enough for every batch of a healthy job. ValueCounts
keeps how often each value occurs, and gives the histograms of `scan` and `--keep-going`.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..tensors import Path

MARKERS = (-100, -1, 255)  # the usual values for "no label"
MOST_INTEGERS = 2**16  # of a larger field, such as a stack of masks, a spread of this many is read
MOST_FLOATS = 2**12  # boxes and coordinates become indices; images do not
MOST_COLUMNS = 6
KEPT_AT_EACH_END = 50
BINS = 32
_INTEGERS = frozenset([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
Span = tuple[int, int, bool]  # the lowest and highest value of a bin, and whether they are bad


@dataclass
class FieldRange:
    """The ends, the markers and the greatest width that a field has had so far."""

    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # by column
    width: int = 0
    markers: set[float] = field(default_factory=set)  # infinity stands for NaN too
    batches: int = 0

    def add(self, values: Tensor) -> list[float | None]:
        """Take in one batch, and give the values that are new in it, with None for a new width."""
        self.batches += 1
        news: list[float | None] = []
        for column, ends in enumerate(_ends(values)):
            for value in ends:
                if not self.is_new(value, column):
                    continue
                news.append(value)
                if value in MARKERS or not math.isfinite(value):
                    self.markers.add(math.inf if math.isnan(value) else value)
                else:
                    low, high = self.ranges.get(column, (value, value))
                    self.ranges[column] = min(low, value), max(high, value)
        if values.dim() > 1 and values.size(-1) > self.width and is_integer(values):
            self.width = values.size(-1)
            news.append(None)
        return news

    def is_new(self, value: float, column: int = 0) -> bool:
        if value in MARKERS or not math.isfinite(value):
            return (math.inf if math.isnan(value) else value) not in self.markers
        low, high = self.ranges.get(column, (math.inf, -math.inf))
        return not low <= value <= high


def _ends(values: Tensor) -> Iterable[Iterable[float]]:
    """Find a field's ends. A narrow table of floats has them by column, as for class and box."""
    count = values.numel()
    if is_integer(values):
        spread = (
            values if count <= MOST_INTEGERS else values.flatten()[:: count // MOST_INTEGERS | 1]
        )
        return [notable_values(spread)]
    if not values.is_floating_point() or count > MOST_FLOATS or values.element_size() == 1:
        return []
    is_narrow = values.dim() == 2 and values.size(1) <= MOST_COLUMNS
    lows, highs = torch.aminmax(values if is_narrow else values.reshape(-1, 1), dim=0)
    return zip(lows.tolist(), highs.tolist())


@dataclass
class ValueCounts:
    """How many elements of an index held each value.

    Of a tensor with very many values, such as token ids, only those at each end are counted one by
    one, and the rest by bin. The ends of all the data are still exact: each is an end of any
    tensor that holds it.
    """

    limit: int = 1
    good: dict[int, int] = field(default_factory=dict)
    bad: dict[int, int] = field(default_factory=dict)
    binned: dict[Span, int] = field(default_factory=dict)

    @classmethod
    def of(cls, need: Requirement, *, may_be_bad: bool = True, batches: int = 1) -> ValueCounts:
        """Count a tensor. One that joins several `batches` keeps as many values as they would."""
        kept = KEPT_AT_EACH_END * batches
        made, (values, counts) = cls(need.limit or 1), counted_values(need.tensor)
        if may_be_bad:
            refused = need.on(values).bad
            made.count(values[refused].tolist(), counts[refused].tolist(), kept, is_bad=True)
            values, counts = values[~refused], counts[~refused]
        made.count(values.tolist(), counts.tolist(), kept, is_bad=False)
        return made

    def count(self, values: list[int], counts: list[int], kept: int, *, is_bad: bool) -> None:
        """Add these sorted distinct values, of which `kept` at each end are counted singly."""
        start, stop = kept, len(values) - kept
        if start < stop:
            self._bin(values[start:stop], counts[start:stop], is_bad)
            values, counts = values[:start] + values[stop:], counts[:start] + counts[stop:]
        add_counts(self.bad if is_bad else self.good, zip(values, counts))

    def _bin(self, values: list[int], counts: list[int], is_bad: bool) -> None:
        at = 0
        while at < len(values):
            span = self._far_span(values[at]) if is_bad else self._span(values[at])
            end = bisect.bisect_right(values, max(span[1], values[at]), at)
            self.binned[span] = self.binned.get(span, 0) + sum(counts[at:end])
            at = end

    def _span(self, value: int) -> Span:
        width = -(-self.limit // BINS)
        low = value - value % width
        return low, min(self.limit, low + width) - 1, False

    def _far_span(self, value: int) -> Span:
        return (-(2**63), -1, True) if value < 0 else (self.limit, 2**63 - 1, True)

    def update(self, other: ValueCounts) -> None:
        self.limit = max(self.limit, other.limit)
        add_counts(self.good, other.good.items())
        add_counts(self.bad, other.bad.items())
        add_counts(self.binned, other.binned.items())

    def histogram(self) -> list[tuple[int, int, bool, int]]:
        """Each bin's span and count. The commonest values outside the limit have a bin each."""
        bins = Counter(self.binned)
        for value, count in self.good.items():
            bins[self._span(value) if 0 <= value < self.limit else (value, value, False)] += count
        for rank, (value, count) in enumerate(Counter(self.bad).most_common()):
            bins[(value, value, True) if rank < BINS else self._far_span(value)] += count
        return [(*span, count) for span, count in bins.items()]


def add_counts(table: dict[Any, int], counts: Iterable[tuple[Any, int]]) -> None:
    """Add to a plain dict, which is several times quicker than a Counter to make and to pickle."""
    if not table:
        table.update(counts)
        return
    for key, count in counts:
        table[key] = table.get(key, 0) + count


def is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in _INTEGERS


def as_integers(field: Tensor) -> Tensor | None:
    """A field that holds integers, or a flag for each sample as 0 and 1. None for any other."""
    values = field.byte() if field.dtype is torch.bool and field.dim() == 1 else field
    return values if is_integer(values) and values.numel() else None


def notable_values(tensor: Tensor) -> set[int]:
    """A tensor's markers, and its ends apart from those: 255 would hide a label of 19."""
    ends: Any = map(Tensor.item, tensor.aminmax())  # quicker than `int`
    low, high = ends
    if low not in MARKERS and high not in MARKERS:
        return {low, high}
    values = counted_values(tensor, (low, high))[0].tolist()
    plain = [value for value in (*values[:3], *values[-2:]) if value not in MARKERS]
    return {*(marker for marker in MARKERS if marker in values), *plain[:1], *plain[-1:]}


def counted_values(tensor: Tensor, ends: tuple[int, int] | None = None) -> tuple[Tensor, Tensor]:
    """An integer tensor's distinct values in order, and how often each occurs."""
    flat = tensor.flatten().long()
    low, high = ends or (map(int, torch.aminmax(flat)) if len(flat) else (0, 0))
    if high - low > 2**16:
        return flat.unique(return_counts=True)  # type: ignore[no-any-return]
    start = 0 if 0 <= low <= high <= 2**12 else low  # which spares a large mask a copy
    counts = torch.bincount(flat - start if start else flat)  # many times quicker than sorting
    present = counts.nonzero()[:, 0]
    return present + start, counts[present]


def field_name(path: Path) -> str:
    """Spell a field's path, such as `batch[1]["labels"]`."""
    return "batch" + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)


@functools.lru_cache(maxsize=4096)
def field_kind(path: Path) -> Path:
    """One name for a field that a batch keeps once for each sample, as in targets[3]["labels"]."""
    return (*path[:1], *(0 if isinstance(key, int) else key for key in path[1:]))
