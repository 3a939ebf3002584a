"""Tells a batch that is unlike all before it, on the host and at the cost of a few numbers.

It knows each field's ends and width so far. Labels of 0 to 9 raise an alarm on the first batch or
two, and then never again, until a 10 comes. A false alarm costs only a slower step.

Labels that are sorted by class look like a counter, so it backs off. It still raises one as they
reach the limit of some op, such as a loss's 1,000 classes.
"""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

from .batches import Batch, Field
from .field_ranges import FieldRange, field_kind

FREE_ALARMS = 8
MOST_FIELDS = 256
MOST_LIMITS = 16


class Alarm(NamedTuple):
    batch: Batch
    field: Field
    value: float | None  # None where the width is what is new


class Backoff:
    """Allows about 8 + 2 log2(n) alarms in n chances, since a counter is new in every batch."""

    def __init__(self) -> None:
        self._alarms = collections.Counter[Any]()

    def allows(self, key: Any, chances: int) -> bool:
        is_allowed = self._alarms[key] < FREE_ALARMS + 2 * math.log2(chances + 1)
        self._alarms[key] += is_allowed
        return is_allowed


class NewValueDetector:
    def __init__(self) -> None:
        self._known: dict[Any, FieldRange] = {}
        self._edges_reached = collections.Counter[Any]()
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
                known = self._known.get(key) or self._known.setdefault(key, FieldRange())
                news = known.add(values)
                if news and (
                    self._reaches_an_edge(key) or self._backoff.allows(key, known.batches)
                ):
                    alarm = Alarm(batch, each, news[0])
        return alarm

    def _reaches_an_edge(self, key: Any) -> bool:
        """Whether it is the first to get to 0, a marker, or within a shift of 1 of a limit."""
        known = self._known[key]
        low = min((low for low, _ in known.ranges.values()), default=math.inf)
        high = max((high for _, high in known.ranges.values()), default=0)
        edges = [limit + shift for limit in self._limits for shift in (-1, 0, 1)]
        reached = sum(size >= edge for size in (high, known.width) for edge in edges)
        reached += len(known.markers) + (low <= 0) + (low < 0)
        before, self._edges_reached[key] = self._edges_reached[key], reached
        return reached > before
