"""Tells a batch that is unlike all before it, on the host and at the cost of a few numbers.

It knows each field's ends and width so far. Labels of 0 to 9 trip it on the first batch or two
and then never again, until a 10 comes. A false alarm costs only a slower step.

Labels that are sorted by class look like a counter, so it backs off. It trips all the same as they
reach the limit of some op, such as a loss's 1,000 classes.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import Batch, Field
from .field_ranges import MARKERS, field_kind, is_integer, notable_values

MOST_INTEGERS = 2**16  # of a larger field, such as a stack of masks, a spread of this many is read
MOST_FLOATS = 2**12  # boxes and coordinates become indices; images do not
MOST_COLUMNS = 6
FREE_ALARMS = 8
MOST_FIELDS = 256
MOST_LIMITS = 16


class Alarm(NamedTuple):
    batch: Batch
    field: Field
    value: float | None  # None where the width is what is new


@dataclass
class _Known:
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # by column
    width: int = 0
    markers: set[float] = field(default_factory=set)
    batches: int = 0
    edges_reached: int = 0


class Backoff:
    """A counter field is new in every batch. So n chances allow about 8 + 2 log2(n) alarms."""

    def __init__(self) -> None:
        self._alarms = collections.Counter[Any]()

    def allows(self, key: Any, chances: int) -> bool:
        is_allowed = self._alarms[key] < FREE_ALARMS + 2 * math.log2(chances + 1)
        self._alarms[key] += is_allowed
        return is_allowed


class NewValueDetector:
    def __init__(self) -> None:
        self._known: dict[Any, _Known] = {}
        self._backoff = Backoff()
        self._limits: set[int] = set()

    def add_limit(self, limit: int | None) -> None:
        if limit and len(self._limits) < MOST_LIMITS:
            self._limits.add(limit)

    def look_at(self, batch: Batch) -> Alarm | None:
        alarm = None
        for each, values in batch.kept():
            key = batch.parts.kind, field_kind(each.path)
            has_room = key in self._known or len(self._known) < MOST_FIELDS
            if has_room and values.is_cpu and values.numel():
                known = self._known.get(key) or self._known.setdefault(key, _Known())
                news = _news(known, values)
                if news and (
                    self._reaches_an_edge(known) or self._backoff.allows(key, known.batches)
                ):
                    alarm = Alarm(batch, each, news[0])
        return alarm

    def _reaches_an_edge(self, known: _Known) -> bool:
        """Whether it is the first to get to 0, a marker, or within a shift of 1 of a limit."""
        low = min((low for low, _ in known.ranges.values()), default=math.inf)
        high = max((high for _, high in known.ranges.values()), default=0)
        edges = [limit + shift for limit in self._limits for shift in (-1, 0, 1)]
        reached = sum(size >= edge for size in (high, known.width) for edge in edges)
        reached += len(known.markers) + (low <= 0) + (low < 0)
        before, known.edges_reached = known.edges_reached, reached
        return reached > before


def _news(known: _Known, values: Tensor) -> list[float | None]:
    """What is new in this field, which is then known too."""
    known.batches += 1
    news: list[float | None] = []
    for column, ends in enumerate(_ends(values)):
        low, high = known.ranges.get(column, (math.inf, -math.inf))
        for value in ends:
            if value in MARKERS or not math.isfinite(value):
                marker = math.inf if math.isnan(value) else value
                news += [value] * (marker not in known.markers)
                known.markers.add(marker)
            elif not low <= value <= high:
                low, high = known.ranges[column] = min(low, value), max(high, value)
                news.append(value)
    if values.dim() > 1 and values.size(-1) > known.width and is_integer(values):
        known.width = values.size(-1)
        news.append(None)
    return news


def _ends(values: Tensor) -> Iterable[Iterable[float]]:
    """A narrow table of floats has its ends by column: a class number would hide a coordinate."""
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
