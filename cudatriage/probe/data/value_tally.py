"""Counts an argument's values sample by sample, and sums that up as one split of a census."""

from __future__ import annotations

import operator
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..history.field_ranges import KEPT_AT_EACH_END, ValueCounts, add_counts, counted_values
from ..libraries.adapters import ask
from ..protocol.census import CensusSample, CensusValue, FileDifference, Split
from ..protocol.debug_log import tolerated
from .numbering import Numbering
from .sample_reads import source_to_list

MOST_LISTED, MOST_OF_A_SAMPLE = 10, 20
MOST_COMPARED = 200  # files, of the bad samples and of the good
FILE_SECONDS = 0.5
MOST_FILES = 3  # of a sample that reads more, as a mosaic does, the first may be innocent
_FEW = 32  # elements, which Python counts sooner than an op starts
_PNG_MODES = {0: "L", 2: "RGB", 3: "P", 4: "LA", 6: "RGBA"}


@dataclass
class ValueTally:
    rule: Requirement
    name: str | None = None
    size: int | None = None
    read: int = 0
    counts: ValueCounts = field(default_factory=ValueCounts)
    samples: Counter[int] = field(default_factory=Counter)  # that hold each value, where known
    bad_samples: int = 0
    bad: dict[int, tuple[int, ...]] = field(default_factory=dict)  # the first, with their values
    good: list[int] = field(default_factory=list)  # the first
    beside: dict[int, int] = field(default_factory=dict)  # each bad value's largest companion
    layout: set[Any] = field(default_factory=set)  # the fields of its batches, and their types
    padding: int | None = None  # what the collate function was seen to fill rows up with
    files: dict[int, str] = field(default_factory=dict)
    stored: dict[int, int | None] = field(default_factory=dict)  # the largest value in a file
    differences: tuple[FileDifference, ...] = ()

    def __post_init__(self) -> None:
        self.numbering = Numbering(self.rule.limit or 0)

    def add(self, key: int, counts: Mapping[int, int]) -> None:
        """Take in one sample's values."""
        self.read += 1
        self.samples.update(counts.keys())
        self.numbering.note(key, counts)
        is_in_range = not counts or (min(counts) >= 0 and max(counts) < (self.rule.limit or 0))
        bad = {} if is_in_range else {v: n for v, n in counts.items() if self.rule.rejects(v)}
        good = {v: n for v, n in counts.items() if v not in bad} if bad else counts
        add_counts(self.counts.good, good.items())
        add_counts(self.counts.bad, bad.items())
        if not bad:
            self._note_good([key])
            return
        self.bad_samples += 1
        values = sorted(counts.keys() - {self.rule.ignored})
        if len(self.bad) < MOST_COMPARED:
            self.bad[key] = tuple(_both_ends(sorted(counts), MOST_OF_A_SAMPLE // 2))
        for value in bad if len(values) > 1 else ():
            other = values[-1] if values[-1] != value else values[-2]
            self.beside[value] = max(other, self.beside.get(value, other))

    def add_rows(self, keys: Sequence[int], rows: Tensor) -> None:
        """Take in many samples at once, one a row. Most are good, and need no Python each."""
        is_bad = self.rule.on(rows).bad.any(1)
        for value in self.numbering.watched if self.rule.family == "class-target" else ():
            holders = [keys[at] for at in (rows == value).any(1).nonzero()[:, 0].tolist()]
            for key in (min(holders), max(holders)) if holders else ():
                self.numbering.note(key, [value])
        # What lies beside a bad value matters, so a bad row with several is taken by itself.
        singly = is_bad.nonzero()[: None if rows.size(1) > 1 else MOST_COMPARED, 0]
        for at in singly.tolist():
            self.add(keys[at], values_in(rows[at]))
        rest = torch.ones_like(is_bad).index_fill_(0, singly, False)
        self._note_good(keys[at] for at in (~is_bad).nonzero()[:MOST_COMPARED, 0].tolist())
        self.read += int(rest.sum())
        self.bad_samples += int(is_bad[rest].sum())
        rows = rows[rest].long()
        values, elements = counted_values(rows)
        refused = self.rule.on(values).bad
        for table, part in (self.counts.good, ~refused), (self.counts.bad, refused):
            add_counts(table, zip(values[part].tolist(), elements[part].tolist()))
        self.samples.update(dict(zip(values.tolist(), _rows_holding(values, rows).tolist())))

    def _note_good(self, keys: Iterable[int]) -> None:
        self.good += (key for key, _ in zip(keys, range(len(self.good), MOST_COMPARED)))

    def compare_files(self, dataset: Any) -> None:
        """From within the fetcher: find the bad samples' files, and what sets them apart."""
        deadline, good = time.monotonic() + FILE_SECONDS, list[str]()
        # In turn, so that some of each are known when the time is up.
        for at in range(max(len(self.bad), len(self.good)) if self.bad else 0):
            for key in list(self.bad)[at : at + 1]:
                if file := _file_of(dataset, key, self.rule.family):
                    self.files[key] = file
            for key in self.good[at : at + 1]:
                good += filter(None, [_file_of(dataset, key, self.rule.family)])
            if not self.files or time.monotonic() > deadline:
                break
        for key, file in list(self.files.items())[:1]:
            self.stored[key] = ask(operator.methodcaller("largest_pixel", file))
        if good and len(self.files) == self.bad_samples:
            self.differences = tuple(_differences(set(self.files.values()), set(good)))

    @property
    def values(self) -> set[int]:
        """All that were counted one by one, but for the op's `ignore_index`."""
        return {each for each in (*self.counts.good, *self.counts.bad) if each != self.rule.ignored}

    def split(self) -> Split:
        good, bad, values = Counter(self.counts.good), Counter(self.counts.bad), self.values
        listed = _both_ends(sorted({*good, *bad}), KEPT_AT_EACH_END)
        return Split(
            name=self.name,
            read=self.read,
            size=self.size,
            values=tuple(
                CensusValue(each, self.samples.get(each), good[each] + bad[each], each in bad)
                for each in listed
            ),
            min=min(values, default=None),
            max=max(values, default=None),
            distinct=None if self.counts.binned else len(values),
            max_valid=max(values - bad.keys(), default=None),
            bad_samples=self.bad_samples,
            first_bad=tuple(
                CensusSample(key, self.bad[key], self.files.get(key), self.stored.get(key))
                for key in sorted(list(self.bad)[:MOST_LISTED])
            ),
            differences=self.differences,
            mixes_numberings=self.rule.family == "class-target"
            and self.numbering.changes_part_way(good + bad),
        )


def values_in(tensor: Tensor) -> Counter[int]:
    if tensor.numel() <= _FEW:
        return Counter(tensor.long().flatten().tolist())
    values, counts = counted_values(tensor)
    return Counter(dict(zip(values.tolist(), counts.tolist())))


def _rows_holding(values: Tensor, rows: Tensor) -> Tensor:
    """For each of the sorted distinct values, the number of rows that hold it."""
    ranks = torch.searchsorted(values, rows.contiguous())
    offsets = torch.arange(len(rows), device="cpu")[:, None] * len(values)
    pairs = counted_values(ranks + offsets)[0]
    return torch.bincount(pairs % max(1, len(values)), minlength=len(values))


def _both_ends(values: list[int], each: int) -> list[int]:
    return values if len(values) <= 2 * each else values[:each] + values[-each:]


def _file_of(dataset: Any, key: int, family: str) -> str | None:
    with tolerated("find a sample's file"):  # the job's own code
        files = source_to_list(dataset, key, family).files
        return files[0] if 0 < len(files) <= MOST_FILES else None
    return None


def _differences(bad: set[str], good: set[str]) -> Iterable[FileDifference]:
    readers: dict[Any, Any] = {
        "image-mode": _png_mode,
        "folder": os.path.dirname,
        "suffix": lambda path: os.path.splitext(path)[1],
    }
    for trait, read in readers.items():
        of_bad, of_good = set(map(read, bad)), set(map(read, good))
        # Where each sample has a folder of its own, any one sample's differs from the rest.
        is_shared = len(of_bad) == 1 and 2 * len(of_good) <= len(good)
        if is_shared and of_bad.isdisjoint(of_good) and None not in of_bad | of_good:
            others = tuple(sorted(of_good)[:5])
            yield FileDifference(trait, of_bad.pop(), others, len(bad), len(good))


def _png_mode(path: str) -> str | None:
    """How a PNG file stores its pixels, by Pillow's name for that. None for any other file."""
    with tolerated("read an image's header"), open(path, "rb") as file:
        header = file.read(26)
        if len(header) == 26 and header.startswith(b"\x89PNG"):
            depth, colour = header[24:]
            return {1: "1", 16: "I;16"}.get(depth, "L") if colour == 0 else _PNG_MODES.get(colour)
    return None
