"""Notices data that is joined from a part whose labels count from 0 and one that counts from 1.

Counts alone make that look like one class too few. The order gives it away. With a limit of 3:

    0 2 1 0 1 2 0 | 3 1 2 3 2 1 3

No 0 follows the first 3, and yet 1 occurs on both sides, so the data is not just sorted by class.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

_FEWEST = 10  # of each end's value, below which the order may be chance


@dataclass
class Numbering:
    limit: int
    _stretches: dict[int, tuple[int, int]] = field(default_factory=dict)  # first and last place

    @property
    def watched(self) -> tuple[int, int, int]:
        return 0, 1, self.limit

    def note(self, place: int, values: Container[int]) -> None:
        """Take in what one sample or batch holds. Places may come in any order."""
        for value in self.watched:
            if value in values:
                first, last = self._stretches.get(value, (place, place))
                self._stretches[value] = min(first, place), max(last, place)

    def changes_part_way(self, counts: Mapping[int, int]) -> bool:
        if len(self._stretches) < 3 or min(counts[0], counts[self.limit]) < _FEWEST:
            return False
        (_, end), (start, _) = sorted([self._stretches[0], self._stretches[self.limit]])
        first, last = self._stretches[1]
        return first < end <= start < last
