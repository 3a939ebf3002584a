"""Loads and checks one batch. It runs in the loader's workers, and sends back only its verdict."""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ..checks.checker import broken
from ..checks.requirement import Requirement
from ..data.contents import snapshot
from ..data.fetcher import CannotFetch, fetch, fetch_all
from ..data.sample_reads import source_to_list
from ..history.field_ranges import MARKERS, ValueCounts, as_integers, field_kind, notable_values
from ..libraries.adapters import ask
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Number, SampleSource
from ..protocol.scan_results import BadSample, FieldCheck
from ..tensors import Path, first_true, leaves, number, on_host
from .recipe import Fields, Recipe
from .recordings import MetCheck, words_in

LONGEST_ERROR = 300
MOST_OF_A_KIND = 8  # of a stream's bad samples, kept to be tried on a real step
MOST_SOURCELESS = 50  # after so many in a row, only one in so many is loaded again to look
Kind = tuple[int, Any]  # a check, and the sort of value that fails it


def kind_of(row: BadSample) -> Kind:
    """Sort a bad sample by its value: a job may skip the rows that hold -1, yet die of a 9."""
    if row.value is None or isinstance(row.value, str) or row.value in MARKERS:
        return row.check or 0, row.value
    return row.check or 0, "low" if row.value < 0 else "high"


class Example(NamedTuple):
    """A batch that fails a check, made of one bad sample wherever one is to blame."""

    indices: list[Any]
    fields: Fields
    samples: list[Any] | None  # only a stream's, or a graph, which cannot be fetched again
    culprit: int | None = None  # its place, where it needs the whole batch to give the job's sum


@dataclass
class BatchVerdict:
    count: int
    bad: list[BadSample] = field(default_factory=list)
    skipped: int = 0  # samples to which some check could not be applied
    loaded_bytes: int = 0
    notable: dict[Path, set[int]] = field(default_factory=dict)
    widths: dict[Path, int] = field(default_factory=dict)
    words: set[tuple[Path, str]] = field(default_factory=set)
    counts: dict[int, ValueCounts] = field(default_factory=dict)  # for each check of an index
    has_long_rows: set[int] = field(default_factory=set)  # checks with several elements a sample
    examples: dict[Kind, Example] = field(default_factory=dict)
    suspects: dict[int, Any] = field(default_factory=dict)  # a stream's bad samples, by position
    lengths: list[tuple[int, Any]] = field(default_factory=list)  # of each sample, with its index
    sample_check: FieldCheck | None = None  # a library's own, which each sample was given
    drew_at_random: bool = False
    first_fields: Fields | None = None  # of a stream's first batch
    is_last: bool = False  # the stream raised an error here

    @classmethod
    def counting(
        cls,
        count: int,
        batches: int,
        fields: Fields,
        needs: list[Requirement | None],
        failed: Container[int],
    ) -> BatchVerdict:
        """Begin a verdict with the values of a batch's fields and of its checked indices."""
        verdict = cls(count)
        for path, tensor in fields.items():
            verdict.loaded_bytes += tensor.nbytes
            if (values := as_integers(tensor)) is not None:
                verdict.notable.setdefault(field_kind(path), set()).update(notable_values(values))
                verdict.widths[field_kind(path)] = tensor.size(-1) if tensor.dim() > 1 else 0
        for position, need in enumerate(needs):
            if need is not None and need.limit:
                verdict.counts[position] = ValueCounts.of(
                    need, may_be_bad=position in failed, batches=batches
                )
                if need.tensor.numel() != count:
                    verdict.has_long_rows.add(position)
        return verdict

    @classmethod
    def joined(cls, parts: Iterable[BatchVerdict]) -> BatchVerdict:
        whole = cls(0)
        for part in parts:
            whole.count += part.count
            whole.bad += part.bad
            whole.skipped += part.skipped
            whole.loaded_bytes += part.loaded_bytes
            for path, values in part.notable.items():
                whole.notable.setdefault(path, set()).update(values)
                whole.widths[path] = max(whole.widths.get(path, 0), part.widths[path])
            for check, counts in part.counts.items():
                whole.counts.setdefault(check, ValueCounts()).update(counts)
            whole.has_long_rows |= part.has_long_rows
            whole.words |= part.words
            whole.examples |= part.examples
            whole.suspects |= part.suspects
            whole.sample_check = whole.sample_check or part.sample_check
        return whole


@dataclass
class BatchChecker:
    dataset: Any
    collate: Any
    batch_size: int
    checks: list[MetCheck]
    recipe: Recipe  # with an argument for each of those
    is_stream: bool = False
    keeps_rows_apart: bool = False  # so `check` may be given several batches at once
    measures_lengths: bool = False
    reads_words: bool = False  # the job's batches hold some
    found: collections.Counter[Kind] = field(default_factory=collections.Counter)
    sourceless: int = 0  # bad samples since the last that had a file or a row to name

    @property
    def sample_check(self) -> int:
        """The number of a library's own check of each sample, which follows the recipe's."""
        return len(self.checks)

    def load_and_check(self, indices: list[int]) -> BatchVerdict:
        try:
            samples = fetch_all(self.dataset, indices)
        except CannotFetch:
            raise
        except Exception:
            return self._load_one_by_one(indices)
        return self.check(samples, indices)

    def _load_one_by_one(self, indices: list[int]) -> BatchVerdict:
        loaded, errors = {}, []
        for index in indices:
            try:
                loaded[index] = fetch(self.dataset, index)
            except CannotFetch:
                raise
            except Exception as error:
                errors.append(self._sourced(BadSample(_number(index), error=described(error))))
        verdict = self.check(list(loaded.values()), list(loaded)) if loaded else BatchVerdict(0)
        return dataclasses.replace(verdict, count=len(indices), bad=errors + verdict.bad)

    def check(self, samples: list[Any], indices: list[int]) -> BatchVerdict:
        is_wide = self.keeps_rows_apart and len(samples) > self.batch_size
        try:
            fields, needs = self.requirements(samples)
        except CannotFetch:
            raise
        except Exception as error:
            if is_wide:
                return self._in_parts(samples, indices, self.batch_size)
            return self._uncollated(samples, indices, error)
        failed = {at: need for at, need in enumerate(needs) if need and broken([need])}
        is_by_row = self.keeps_rows_apart and None not in needs
        is_by_row &= all(self.checks[at].reads for at in failed)
        if is_wide and not is_by_row:
            return self._in_parts(samples, indices, self.batch_size)
        batches = math.ceil(len(indices) / self.batch_size) if is_wide else 1
        verdict = BatchVerdict.counting(len(indices), batches, fields, needs, failed)
        is_partial = (None in needs and not failed) or self.recipe.missed_a_part
        verdict.skipped = len(indices) if is_partial else 0
        if is_by_row:
            for at, position, value, count in _bad_rows(failed, len(samples)):
                row = BadSample(_number(indices[at]), position, value, count)
                self._add(verdict, row, [indices[at]], [samples[at]])
        elif failed:
            self._blame(verdict, samples, indices, failed, is_whole=None not in needs)
        self._check_samples(verdict, samples, indices)
        if self.measures_lengths:
            verdict.lengths = list(zip(map(_length, samples), indices))
        if self.reads_words:
            verdict.words = {pair for sample in samples for pair in words_in(sample)}
        return verdict

    def _in_parts(self, samples: list[Any], indices: list[int], size: int) -> BatchVerdict:
        parts = (slice(at, at + size) for at in range(0, len(samples), size))
        return BatchVerdict.joined(self.check(samples[each], indices[each]) for each in parts)

    def collated(self, samples: list[Any]) -> Any:
        if self.collate is default_collate:
            return default_collate(samples)
        return self.collate([snapshot(sample) for sample in samples])  # it may change them

    def fields(self, samples: list[Any]) -> Fields:
        return {path: on_host(tensor) for path, tensor in leaves(self.collated(samples))}

    def filled(self, samples: list[Any]) -> list[Any]:
        return samples + samples[-1:] * (self.batch_size - len(samples))

    def requirements(self, samples: list[Any]) -> tuple[Fields, list[Requirement | None]]:
        """Run the recipe on these samples, and if need be again with the batch filled up."""
        fields = self.fields(samples)
        needs = self.recipe.run(fields)
        if None in needs and len(samples) < self.batch_size:
            fuller = self.recipe.run(self.fields(self.filled(samples)))
            needs = [need or other for need, other in zip(needs, fuller)]
        return fields, needs

    def _blame(
        self,
        verdict: BatchVerdict,
        samples: list[Any],
        indices: list[int],
        failed: dict[int, Requirement],
        is_whole: bool,
    ) -> None:
        """Try each sample alone. What none of them shows is the collate function's doing."""
        unexplained = dict(failed)
        for at, failures in self._tried_alone(samples, failed, is_whole).items():
            index, sample = indices[at], samples[at]
            for position, need in failures.items():
                if position in failed or not is_whole:
                    unexplained.pop(position, None)
                    row = _row(index, position, need)
                    self._add(verdict, row, [index], [sample])
                    is_sum = need.total is not None and position in failed
                    if is_sum and self.found[kind_of(row)] == 1:
                        whole = self._example(position, indices, samples)
                        verdict.examples[kind_of(row)] = whole._replace(culprit=at)
        for position, need in unexplained.items():
            self._add(verdict, _row(None, position, need), indices, samples)

    def _tried_alone(
        self, samples: list[Any], failed: dict[int, Requirement], is_whole: bool
    ) -> dict[int, dict[int, Requirement]]:
        """Find what each sample fails alone, by its place in the batch.

        A checked tensor mostly has a row for each sample. So the samples of the bad rows are tried
        first, and the others are spared if each of those fails just as its row did.
        """
        by_row = {at: _bad_in_each_row(need, len(samples)) for at, need in failed.items()}
        tried: dict[int, dict[int, Requirement]] = {}
        if is_whole and all(by_row.values()):
            for at in (at for at, counts in enumerate(zip(*by_row.values())) if any(counts)):
                tried[at] = dict(self._failures_alone(samples[at]))
            counted = {(at, n): _count(need) for at in tried for n, need in tried[at].items()}
            if all(counted.get((at, n), 0) == by_row[n][at] for at in tried for n in by_row):
                return tried
        return {
            at: tried[at] if at in tried else dict(self._failures_alone(sample))
            for at, sample in enumerate(samples)
        }

    def _failures_alone(self, sample: Any) -> Iterator[tuple[int, Requirement]]:
        with tolerated("check a sample alone"):  # such as a collate function that needs pairs
            for position, need in enumerate(self.requirements([sample])[1]):
                if need is not None and broken([need]):
                    yield position, need.marking(need.bad)  # which is then worked out only once

    def _check_samples(self, verdict: BatchVerdict, samples: list[Any], indices: list[int]) -> None:
        for index, sample in zip(indices, samples):
            check = ask(operator.methodcaller("sample_check", sample))
            if check is None:
                return
            verdict.sample_check = check.listed_as
            if check.need.bad.any():
                verdict.bad = [row for row in verdict.bad if row.sample != index]
                self._add(verdict, _row(index, self.sample_check, check.need), [index], [sample])

    def _uncollated(self, samples: list[Any], indices: list[int], error: Exception) -> BatchVerdict:
        """Check the samples one by one, where their batch cannot be made."""
        if len(samples) == 1:
            return BatchVerdict(
                1, [self._sourced(BadSample(_number(indices[0]), error=described(error)))]
            )
        verdict = self._in_parts(samples, indices, 1)
        if not any(row.error for row in verdict.bad):
            text = f"The batch that starts at sample {indices[0]} raised {described(error)}"
            verdict.bad.append(BadSample(None, error=text))
        return verdict

    def _add(self, verdict: BatchVerdict, row: BadSample, indices: list[int], samples: Any) -> None:
        assert row.check is not None
        verdict.bad.append(self._sourced(row))
        kind = kind_of(row)
        self.found[kind] += 1
        if self.is_stream and row.sample is not None and self.found[kind] <= MOST_OF_A_KIND:
            verdict.suspects[row.sample] = samples[0]
        if self.found[kind] == 1:
            verdict.examples[kind] = self._example(row.check, indices, samples)

    def _example(self, check: int, indices: list[int], samples: list[Any]) -> Example:
        is_own = check == self.sample_check
        if not is_own and self.recipe.run(self.fields(samples))[check] is None:
            indices, samples = self.filled(indices), self.filled(samples)
        return Example(indices, self.fields(samples), samples if self.is_stream or is_own else None)

    def _sourced(self, row: BadSample) -> BadSample:
        if row.sample is None or self.is_stream:
            return row
        self.sourceless += 1
        if self.sourceless > MOST_SOURCELESS and self.sourceless % MOST_SOURCELESS:
            return row
        checks = self.checks
        family = next((c.need.family for at, c in enumerate(checks) if at == row.check), "")
        with tolerated("find a bad sample's file"):  # the job's own code
            source = source_to_list(self.dataset, row.sample, family)
            if source != SampleSource():
                self.sourceless = 0
                return dataclasses.replace(row, source=source)
        return row


def described(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"[:LONGEST_ERROR]


def _row(index: int | None, position: int, need: Requirement) -> BadSample:
    value = number((need.tensor[first_true(need.bad)] if need.total is None else need.total).item())
    return BadSample(_number(index), position, value, _count(need))


def _bad_rows(failed: dict[int, Requirement], rows: int) -> list[tuple[int, int, Number, int]]:
    """For each row and check that it fails: both positions, the first bad value and their count."""
    found = []
    for position, need in failed.items():
        bad = need.bad.reshape(rows, -1)
        at = bad.any(1).nonzero()[:, 0]
        values = need.tensor.reshape(rows, -1)[at, bad[at].byte().argmax(1)].tolist()
        counts = bad[at].count_nonzero(1).tolist()
        found += [(n, position, number(v), c) for n, v, c in zip(at.tolist(), values, counts)]
    return sorted(found, key=operator.itemgetter(0))


def _count(need: Requirement) -> int:
    return int(need.bad.count_nonzero())


def _bad_in_each_row(need: Requirement, rows: int) -> list[int]:
    """Empty where the elements cannot be shared out evenly."""
    bad = need.bad
    is_even = need.total is None and bad.numel() % rows == 0
    return bad.reshape(rows, -1).count_nonzero(1).tolist() if is_even else []


def _number(key: Any) -> int | None:
    """A sample's key as a number, if it is one. A sampler may give keys of any type."""
    return operator.index(key) if hasattr(key, "__index__") else None


def _length(sample: Any) -> int:
    """How much room a sample takes in a batch that packs or pads, for comparing it with others."""
    parts = sample.values() if hasattr(sample, "keys") and hasattr(sample, "values") else sample
    if not isinstance(sample, tuple) and parts is sample:
        parts = [sample]
    sized = [p for p in parts if isinstance(p, (list, str)) or int(getattr(p, "ndim", 0)) > 0]
    return sum(map(len, sized))
