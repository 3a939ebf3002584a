"""Builds a dataset again from changed files, and says which of its bad elements have changed."""

from __future__ import annotations

import collections
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..protocol.debug_log import tolerated
from .contents import Wanted, as_array, comparable, parts_of
from .datasets import size_of
from .fetcher import fetch
from .preparation import Preparation, openings
from .table_cells import FileStandIns, is_table

WITNESSES = 40
MOST_SEEDS = 40
FIRST_ROWS = 20
SCALER_SLACK = 0.1  # filling in a missing value moves the mean that scales its column
PartKey = tuple[Any, int]  # the key, in a sample that is a mapping, and the number of the part


@dataclass(frozen=True)
class BadElement:
    """A bad element of a sample. Of a scan's row, only the index and the value are known."""

    index: int
    value: float
    beside: Tensor | None = None  # the sample's elements in that field, flat, as delivered
    offset: int = 0  # of the element among those
    field: Any = None  # its key or position in the sample, where the collate function kept that
    column: tuple[int, int] | None = None  # its index in the last dimension, and that one's size


class Watched(NamedTuple):
    element: BadElement
    part: PartKey
    offset: int


class DatasetTrials:
    """For a forked copy only. A row is a sample's index beneath any Subset."""

    def __init__(self, dataset: Any, elements: dict[int, BadElement], files: FileStandIns) -> None:
        self._dataset, self._files = dataset, files
        self._is_stream = isinstance(dataset, IterableDataset)
        self._size = None if self._is_stream else size_of(dataset)
        self._rebuild: Callable[[], Any] = lambda: dataset
        self._rows = list(elements)
        self.is_finite = all(math.isfinite(each.value) for each in elements.values())
        for seed in range(MOST_SEEDS if len(elements) == 1 and not self._is_stream else 1):
            self._seed, files.contents, files.opened = seed, {}, []
            samples = self._fetch(dataset, self._rows)
            has_tables = openings or any(map(is_table, files.opened))
            is_random = _has_drawn_since(seed)
            self.watched = _all_watched(elements, samples, is_random) if has_tables else {}
            if self.watched or not (has_tables and is_random):
                break
        self.own_files = dict.fromkeys(files.opened)
        self._is_random = is_random
        self._parts = {row: each.part for row, each in self.watched.items()}
        if self.watched:
            row, self._first = next(iter(self.watched.items()))
            size = self._size or max(self._rows) + 4
            near = range(max(0, row - 2), min(size, row + 3))
            others = (*near, *random.Random(0).sample(range(size), min(size, WITNESSES)))
            self._witnesses = [each for each in dict.fromkeys(others) if each not in elements]
            self._before = self._observe(dataset, self._witnesses)
            self._bad = {self._before[row][each.offset] for row, each in self.watched.items()}

    def _fetch(self, dataset: Any, rows: list[int]) -> dict[int, Any]:
        """Each run draws the same random numbers, so that a mosaic has the same tiles."""
        _seed_all(self._seed)
        if not self._is_stream:
            return {row: fetch(dataset, row) for row in rows}
        wanted, samples = set(rows), itertools.islice(dataset, max(rows) + 1)
        return {row: sample for row, sample in enumerate(samples) if row in wanted}

    def _observe(self, dataset: Any, witnesses: list[int]) -> dict[int, list[float]]:
        """Of each sample, the numbers in the part that is watched."""
        rows = self._rows if self._is_random else list(self.watched)
        return {
            row: _numbers(dict(_parts(sample)).get(self._parts.get(row, self._first.part)))
            for row, sample in self._fetch(dataset, rows + witnesses).items()
        }

    def rebuild_with(self, statements: Preparation) -> list[str] | None:
        """Use them from now on, if they give the job's dataset again. Gives the files they read."""
        files, offers = self._files, 0

        def is_its_kind(value: Any) -> bool:
            """By name, as the statements may define the class again."""
            is_new = value is not self._dataset
            return is_new and type(value).__name__ == type(self._dataset).__name__

        def is_the_same(value: Any) -> bool:
            nonlocal offers
            offers += is_its_kind(value)
            with tolerated("compare a dataset that was built again"):  # it may be half built
                if is_its_kind(value) and (self._is_stream or size_of(value) == self._size):
                    files.opened = []
                    seen = self._observe(value, self._witnesses)
                    return bool(seen) and all(seen[row] == self._before[row] for row in seen)
            return False

        def rebuild() -> Any:
            """From changed files it is no longer the same, so it is known by when it turns up."""
            count = itertools.count(1)
            return statements.run(lambda value: is_its_kind(value) and next(count) == offers)

        def accepts(value: Any) -> bool:
            is_accepted, files.opened = is_the_same(value), opened
            return is_accepted

        opened: list[str] = []
        files.contents, files.opened, self._rebuild = {}, opened, rebuild
        return None if statements.run(accepts) is None else list(opened)

    def changed(self, contents: dict[str, bytes], *, is_alone: bool) -> set[int] | None:
        """The rows whose bad element is gone, when the files hold `contents`.

        None where more has happened than that: the job's code failed, rows came or went, or the
        sample read other files. Where the accused cells are changed alone, the element must not
        just have moved within its sample, and the witnesses must keep their good values.
        """
        self._files.contents, witnesses = contents, self._witnesses if is_alone else []
        try:
            dataset = self._rebuild()
            self._files.opened = []
            before, after = self._before, self._observe(dataset, witnesses)
            if not self._is_stream and size_of(dataset) != self._size:
                return None
        except Exception:
            return None
        if any(len(after.get(row, ())) != len(before[row]) for row in self.watched):
            return None
        if not self.own_files.keys() <= set(self._files.opened):
            return None
        place = slice(self._first.offset, self._first.offset + 1)
        slack = 0 if self.is_finite else SCALER_SLACK
        for row in witnesses:
            for was, now in zip(before.get(row, [])[place], after.get(row, [])[place]):
                if was not in self._bad and not math.isclose(
                    was, now, rel_tol=slack, abs_tol=slack
                ):
                    return None
        return {
            row
            for row, each in self.watched.items()
            if _is_gone(before[row], after[row], each.offset, may_move=not is_alone)
        }


def _seed_all(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def _has_drawn_since(seed: int) -> bool:
    def next_draws() -> tuple[float, ...]:
        numpy_random = sys.modules.get("numpy.random", random)
        return random.random(), numpy_random.random(), torch.rand(1, device="cpu").item()

    drawn = next_draws()
    _seed_all(seed)
    return drawn != next_draws()


def _is_gone(before: list[float], after: list[float], offset: int, *, may_move: bool) -> bool:
    value = before[offset]
    return after[offset] != value and (may_move or after.count(value) < before.count(value))


def _parts(sample: Any) -> Iterator[tuple[PartKey, Any]]:
    """By key where there are keys, since a trainer drops the columns that its model cannot use."""
    for key, item in sample.items() if isinstance(sample, Mapping) else [(None, sample)]:
        yield from (((key, number), part) for number, part in enumerate(parts_of(item)))


def _numbers(part: Any) -> list[float]:
    if isinstance(part, Tensor) and not part.is_floating_point():  # quick, for a scan's many rows
        return part.flatten().tolist()
    array = as_array(part)
    return [] if array is None else comparable(array.flatten()).tolist()


def _all_watched(
    elements: dict[int, BadElement], samples: dict[int, Any], is_random: bool
) -> dict[int, Watched]:
    """Most of a scan's rows have their bad element in one place, which the first ones show."""
    watched: dict[int, Watched] = {}
    first = (_watched(elements[row], samples[row], is_random) for row in list(samples)[:FIRST_ROWS])
    places = collections.Counter((each.part, each.offset) for each in first if each)
    for (part, offset), _ in places.most_common(1):
        for row, sample in samples.items():
            element = elements[row]
            is_there = _numbers(dict(_parts(sample)).get(part))[offset : offset + 1] == [
                element.value
            ]
            own = (
                Watched(element, part, offset) if is_there else _watched(element, sample, is_random)
            )
            watched.update({row: own} if own else {})
    return watched


def _watched(element: BadElement, sample: Any, is_random: bool) -> Watched | None:
    """Where the bad element lies in its sample, or None unless one place stands out.

    Other elements may equal it by chance, as a box's edge may equal its class.
    """
    beside = element.beside
    wanted = Wanted(element.value, torch.zeros(0, device="cpu") if beside is None else beside)
    found = []
    for key, part in _parts(sample):
        array = as_array(part)
        if array is not None and _offsets(wanted, array):
            is_its_type = _is_integer(part) == isinstance(element.value, int)
            is_its_field = element.field is not None and element.field == _field(key)
            found.append(((wanted.similarity(array), is_its_field, is_its_type), key, array))
    found.sort(key=lambda each: each[0], reverse=True)
    if not found or (len(found) > 1 and found[0][0] == found[1][0]):
        return None
    (likeness, *_), key, array = found[0]
    offsets, own = _offsets(wanted, array), [] if beside is None else _offsets(wanted, beside)
    if likeness == 1 and len(own) == len(offsets) and (not is_random or own == offsets):
        return Watched(element, key, offsets[own.index(element.offset)])
    if element.column and (len(offsets) > 1 or is_random) and array.dim() > is_random:
        column, width = element.column
        offsets = [at for at in offsets if width == array.size(-1) and at % width == column]
    is_sure = len(offsets) == 1 or (offsets and (beside is None or array.dim() > 1))
    return Watched(element, key, offsets[0]) if is_sure else None


def _offsets(wanted: Wanted, array: Tensor) -> list[int]:
    return wanted.places(array.double()).flatten().nonzero()[:, 0].tolist()


def _is_integer(part: Any) -> bool:
    first = part[0] if isinstance(part, list) else part
    return "int" in str(getattr(first, "dtype", type(first)))


def _field(key: PartKey) -> Any:
    return key[1] if key[0] is None else key[0]
