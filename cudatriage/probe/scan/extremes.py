"""The most unusual values of each integer field over a whole pass, and where they were."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..history.field_ranges import MARKERS
from ..tensors import Path
from .batch_check import BatchVerdict

KEPT_AT_EACH_END = 3
MOST_BATCHES = 2000  # remembered for one value


class Unusual(NamedTuple):
    path: Path
    value: int
    batches: list[int]
    is_width: bool = False


class Extremes:
    def __init__(self) -> None:
        self.values: dict[Path, dict[int, list[int]]] = {}  # the batches that hold each value
        self.valid: dict[int, set[int]] = {}  # for each check, the ends of what passed it
        self._widest: dict[Path, tuple[int, int]] = {}

    def add(self, batch: int, verdict: BatchVerdict) -> None:
        for path, notable in verdict.notable.items():
            kept = self.values.setdefault(path, {})
            for value in notable:
                batches = kept.setdefault(value, [])
                batches += [batch] * (len(batches) < MOST_BATCHES)
            if len(kept) > 2 * KEPT_AT_EACH_END:
                plain = sorted(kept.keys() - {*MARKERS, 0})
                for value in plain[KEPT_AT_EACH_END:-KEPT_AT_EACH_END]:
                    del kept[value]
        for check, ends in verdict.valid_ends.items():
            seen = sorted({*ends, *self.valid.get(check, ())})
            self.valid[check] = {*seen[:1], *seen[-1:]}
        for path, width in verdict.widths.items():
            self._widest[path] = max(self._widest.get(path, (0, 0)), (width, -batch))

    def beyond(self, path: Path, usual: set[int], usual_width: int) -> Iterator[Unusual]:
        """Those outside what the job's real steps have already passed, the furthest first."""
        plain = usual - set(MARKERS)
        low, high = min(plain, default=1), max(plain, default=0)
        kept = self.values.get(path, {})
        for value in sorted(kept.keys() - usual, key=lambda value: -abs(value)):
            if value in MARKERS or not low <= value <= high:
                yield Unusual(path, value, kept[value])
        width, batch = self._widest.get(path, (0, 0))
        if width > usual_width:
            yield Unusual(path, width, [-batch], is_width=True)
