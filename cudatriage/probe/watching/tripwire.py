"""Tells a batch that is unlike all before it, on the host and at the cost of a few numbers.

It knows no limits, only each field's ends and width so far. Labels of 0 to 9 trip it on the first
batch or two and then never again, until a 10 comes. A false alarm costs only a slower step.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..field_ranges import MARKERS, field_kind, is_integer, notable_values
from ..provenance.batches import Batch, Field

MOST_INTEGERS = 2**16  # of a larger field, such as a stack of masks, a spread of this many is read
MOST_FLOATS = 2**12  # boxes and coordinates become indices; images do not
MOST_COLUMNS = 6
FREE_ALARMS = 8
MOST_FIELDS = 256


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


class Backoff:
    """A counter field is new in every batch. So n chances allow about 8 + 2 log2(n) alarms."""

    def __init__(self) -> None:
        self._alarms = collections.Counter[Any]()

    def allows(self, key: Any, chances: int) -> bool:
        is_allowed = self._alarms[key] < FREE_ALARMS + 2 * math.log2(chances + 1)
        self._alarms[key] += is_allowed
        return is_allowed


class Tripwire:
    def __init__(self) -> None:
        self._known: dict[Any, _Known] = {}
        self._backoff = Backoff()

    def look_at(self, batch: Batch) -> Alarm | None:
        alarm = None
        for each in batch.fields:
            key, values = (type(batch.dataset), field_kind(each.path)), each.values()
            known = self._known.get(key)
            if values is None or not values.is_cpu or not (count := values.numel()):
                continue
            if known is None and len(self._known) < MOST_FIELDS:
                known = self._known[key] = _Known()
            news = known and _news(known, values, count)
            if known and news and self._backoff.allows(key, known.batches):
                alarm = Alarm(batch, each, news[0])
        return alarm


def _news(known: _Known, values: Tensor, count: int) -> list[float | None]:
    """What is new in this field, which is then known too."""
    known.batches += 1
    news: list[float | None] = []
    for column, ends in enumerate(_ends(values, count)):
        low, high = known.ranges.get(column, (math.inf, -math.inf))
        for value in ends:
            if value in MARKERS or not math.isfinite(value):
                marker = math.inf if math.isnan(value) else value
                news += [value] * (marker not in known.markers)
                known.markers.add(marker)
            elif not low <= value <= high:
                low, high = known.ranges[column] = min(low, value), max(high, value)
                news.append(value)
    shape = values.shape
    if len(shape) > 1 and shape[-1] > known.width and is_integer(values):
        known.width = shape[-1]
        news.append(None)
    return news


def _ends(values: Tensor, count: int) -> Iterable[Iterable[float]]:
    """A narrow table of floats has its ends by column: a class number would hide a coordinate."""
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
