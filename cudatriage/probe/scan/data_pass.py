"""One pass over all of a loader's data with one recipe, and what it found."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from ..data import fetcher, row_search
from ..data.numbering import Numbering
from ..data.sample_reads import id_columns
from ..history.field_ranges import MARKERS, FieldRange, ValueCounts
from ..protocol.pinpoint import SampleSource
from ..protocol.scan_results import BadSample
from ..tensors import Path, equal
from . import data_state, reading, schedules
from .batch_check import BatchChecker, BatchVerdict, Example, Kind, described
from .draws import Draws
from .recipe import Fields

STREAM_BATCHES, STREAM_SECONDS = 10_000, 20.0  # a stream that outlasts both may have no end
MOST_STREAM_SEARCHES = 10
PROOF_SECONDS = 30.0
# Random loading is repeated for a fixed amount of work, so that a busy machine draws as often as an
# idle one. Work is counted in bytes loaded, with a charge for each batch and each sample.
REPEAT_WORK, VARYING_WORK = 2**26, 2**29  # the second once it is seen to change a checked value
WORK_OF_A_BATCH, WORK_OF_A_SAMPLE = 2**14, 2**10
MOST_REPEAT_SECONDS = 30.0  # for slow loading. Draws that this cuts off are listed as left out.
ENOUGH_DRAWS, MOST_DRAWS = 100, 200  # of each sample; 100 miss a fault of 1 in 20 once in 170
BATCHES_ASKED_OF_CHANCE = 64
TRIED_AT_EACH_END = 3
MOST_WORDS = 8  # a field with more holds names or texts, and no kinds of sample
MOST_BATCHES = 2000  # remembered for one value
JOINED_SAMPLES, JOINED_BYTES = 1024, 2**20  # at most, in the batches that are checked as one
JOINED_SHARE = 16  # of the batches before them, so that a scan that is stopped loses little


class Unusual(NamedTuple):
    """A value, a word or a width that the job's real steps have not met in a field."""

    path: Path
    value: int | str
    batches: list[int]  # that hold it
    is_width: bool = False


class Extremes:
    """Which batches of a pass hold each field's outermost integers, its words, and the widest."""

    def __init__(self) -> None:
        self.values: dict[Path, dict[int, list[int]]] = {}
        self._widest: dict[Path, tuple[int, int]] = {}
        self._words: dict[Path, dict[str, int]] = collections.defaultdict(dict)

    def add(self, batch: int, verdict: BatchVerdict) -> None:
        for path, notable in verdict.notable.items():
            kept = self.values.setdefault(path, {})
            for value in notable:
                if len(kept.setdefault(value, [])) < MOST_BATCHES:
                    kept[value].append(batch)
            if len(kept) > 2 * TRIED_AT_EACH_END:
                plain = sorted(kept.keys() - {*MARKERS, 0})
                for value in plain[TRIED_AT_EACH_END:-TRIED_AT_EACH_END]:
                    del kept[value]
        for path, width in verdict.widths.items():
            self._widest[path] = max(self._widest.get(path, (0, 0)), (width, -batch))
        for path, word in verdict.words:
            if len(self._words[path]) <= MOST_WORDS:
                self._words[path].setdefault(word, batch)

    def other_words(self, usual: set[str]) -> Iterator[Unusual]:
        """Those that the real steps have not met, in the fields that take only a few."""
        for path, firsts in self._words.items():
            for word in sorted(firsts.keys() - usual) if len(firsts) <= MOST_WORDS else ():
                yield Unusual(path, word, [firsts[word]])

    def beyond(self, path: Path, usual: FieldRange) -> Iterator[Unusual]:
        """Those outside what the job's real steps have already passed, the furthest first."""
        kept = self.values.get(path, {})
        for value in sorted(filter(usual.is_new, kept), key=lambda value: -abs(value)):
            yield Unusual(path, value, kept[value])
        width, batch = self._widest.get(path, (0, 0))
        if width > usual.width:
            yield Unusual(path, width, [-batch], is_width=True)


class DataPass:
    def __init__(
        self,
        loader: Any,
        checker: BatchChecker,
        draws: Draws | None,
        on_verdict: Callable[[DataPass, BatchVerdict], None],
    ) -> None:
        """A stream has no `draws`. `on_verdict` hears of each batch as it is checked."""
        self.checker, self.draws = checker, draws
        self._loader, self._on_verdict = loader, on_verdict
        self.checked = 0
        self.left_out: list[str] = []  # each has a {} for the loader's name
        self.remarks: list[str] = []  # on how it was checked
        self.extremes = Extremes()
        self.counts: dict[int, ValueCounts] = collections.defaultdict(ValueCounts)  # by check
        self.numberings: dict[int, Numbering] = {}  # by check
        self.has_long_rows: set[int] = set()  # the checks whose elements are not one a sample
        self.examples: dict[Kind, Example] = {}
        self.suspects: dict[int, Any] = {}  # a stream's bad samples, by position
        self.needs_this_process = False
        self.started_elsewhere = False  # a stream did not begin as it had for the job
        self._skipped = self._searches = 0
        self._most_joined, self._groups = 1, list[range]()  # the batches behind each verdict
        self._longest: list[tuple[int, Any]] = []
        is_packed = draws and draws.is_shuffled and draws.own_batches is None
        checker.measures_lengths = bool(is_packed) and checker.collate is not default_collate

    def learn_layout(self, shown: Fields) -> None:
        """Check many small batches as one, if a real step's batch shows that to be the same."""
        checker, draws = self.checker, self.draws
        is_stacked = checker.collate is default_collate and bool(shown)
        checker.keeps_rows_apart = is_stacked and checker.recipe.keeps_rows_apart(shown)
        if checker.keeps_rows_apart and draws is not None and draws.own_batches is None:
            size = 1 + sum(each.nbytes for each in shown.values())
            self._most_joined = min(JOINED_SAMPLES // checker.batch_size, JOINED_BYTES // size)

    def run(self, most_batches: int | None, loaded: list[Any], first: Fields | None) -> None:
        """Check all the data. The job itself has `loaded` some samples, and began with `first`."""
        try:
            if self.draws is None:
                self.needs_this_process = not getattr(self._loader.dataset, "is_on_host", True)
                self._over_stream(most_batches, first)
            else:
                self.needs_this_process = not self._loads_in_a_copy(loaded)
                self._over_dataset(self.draws, most_batches)
        except fetcher.CannotFetch as error:
            reason = str(error).strip().rpartition("CannotFetch: ")[2]  # a worker adds its stack
            reason = reason.replace("{", "{{").replace("}", "}}")
            self.left_out.append(f"all of {{}} after {self.checked:,} samples, as {reason}")
        if self._skipped:
            self.left_out.append(f"some checks on {self._skipped:,} samples of {{}}")

    def _loads_in_a_copy(self, keys: list[Any]) -> bool:
        """Whether a forked copy, with no GPU, thread or connection, can load these samples."""

        def verdicts() -> Iterator[BatchVerdict]:
            checker = dataclasses.replace(self.checker, found=collections.Counter())
            yield next(reading.over_dataset(self._loader, checker, [keys], 0))

        if not keys or self._loader.num_workers:  # the job itself loads them in copies
            return True
        try:
            (verdict,) = fetcher.stream(verdicts, seconds=PROOF_SECONDS)
        except fetcher.CannotFetch:
            return False
        return not any(row.error for row in verdict.bad)

    def _verdicts(self, read: Callable[[], Any]) -> contextlib.closing[Generator[Any, None, None]]:
        return contextlib.closing(fetcher.stream(read, self.needs_this_process))

    def _over_dataset(self, draws: Draws, most_batches: int | None) -> None:
        wanted = draws.batches[:most_batches]
        is_whole = len(wanted) == len(draws.batches)
        start = 0
        while start < len(wanted):
            size = max(1, min(self._most_joined, start // JOINED_SHARE))
            self._groups.append(wanted[start : (start := start + size)])
        numbers = range(len(self._groups))
        batches = map(self.keys, itertools.cycle(numbers))
        asked = min(len(numbers), BATCHES_ASKED_OF_CHANCE)
        read = functools.partial(reading.over_dataset, self._loader, self.checker, batches, asked)
        first_draws, is_random = [], False
        with self._verdicts(read) as verdicts:
            for number, verdict in zip(numbers, verdicts):
                self._add(number, verdict)
                first_draws.append(_values_in(verdict))
                is_random |= verdict.drew_at_random
            has_ranges = any(check.need.low is not None for check in self.checker.checks)
            loading = data_state.functions_of(self._loader)
            if has_ranges and any(map(schedules.counts_its_calls, loading)):
                self.left_out.append("later draws of {}, which go by a count of the earlier ones")
            elif is_whole and has_ranges:
                self._draw_again(
                    zip(itertools.cycle(first_draws), verdicts), len(numbers), is_random
                )
        if not is_whole:
            self.left_out.append(f"all of {{}} after {len(wanted):,} batches (see --max-batches)")
        if draws.has_more:
            self.left_out.append("samples of {} that its sampler draws only rarely")
        if self._longest and not self.examples:
            self._pack_the_longest()

    def keys(self, number: int) -> list[Any]:
        """The samples that a verdict was on: those of one batch, or of several that were joined."""
        assert self.draws is not None
        return [key for batch in self._groups[number] for key in self.draws.batch(batch)]

    def _draw_again(
        self, later: Iterator[tuple[int, BatchVerdict]], batches: int, is_random: bool
    ) -> None:
        """Check further draws, since a random transform may make a bad value only now and then."""
        deadline = time.monotonic() + MOST_REPEAT_SECONDS
        varies, is_late, count, work = False, False, 0, 0
        for count, (first, verdict) in enumerate(later, 1):
            varies |= _values_in(verdict) != first
            work += WORK_OF_A_BATCH + WORK_OF_A_SAMPLE * verdict.count + verdict.loaded_bytes
            self._add(None, dataclasses.replace(verdict, count=0, skipped=0))
            allowed = VARYING_WORK if varies else REPEAT_WORK if is_random else 0
            if (count >= 2 and work > allowed) or count >= MOST_DRAWS * batches:
                break
            if is_late := allowed > 0 and time.monotonic() > deadline:
                break
        if count >= ENOUGH_DRAWS * batches:
            return
        draws = f"{1 + count // batches:,} of each sample checked"
        if varies or is_late:
            why = "whose checked values change with each" if varies else "which loads slowly"
            self.left_out.append(f"other random draws of {{}}, {why} ({draws})")
        elif is_random:
            self.remarks.append(
                f"It loads at random, but no draw changed a checked value ({draws})."
            )

    def _pack_the_longest(self) -> None:
        """Try the longest samples in one batch, as a shuffle may put them together."""
        keys = [key for _, key in self._longest]
        check = functools.partial(self.checker.load_and_check, keys)
        verdict = fetcher.run(check, needs_this_process=self.needs_this_process)
        for row in [row for row in verdict.bad if row.check is not None][:1]:
            op = self.checker.checks[row.check or 0].op
            named = ", ".join(map(str, sorted(keys)[:8]))
            self.left_out.append(
                f"other shuffles of {{}}, which can fail {op}: its longest samples ({named}) do so "
                "in one batch"
            )

    def _over_stream(self, most_batches: int | None, first: Fields | None) -> None:
        dataset, began = self._loader.dataset, time.monotonic()
        has_end = hasattr(dataset, "__len__")
        with self._verdicts(self._read_stream) as verdicts:
            for count, verdict in enumerate(verdicts):
                if count == 0 and first:
                    self.started_elsewhere = not _alike(first, verdict.first_fields or {})
                is_endless = count >= STREAM_BATCHES and time.monotonic() - began > STREAM_SECONDS
                if count == most_batches or (is_endless and not most_batches and not has_end):
                    self.left_out.append(f"all of {{}} after {count:,} batches (see --max-batches)")
                    break
                self._add(count, self._placed_in_stream(verdict))

    def _read_stream(self) -> Iterator[BatchVerdict]:
        try:
            for verdict in reading.over_stream(self._loader, self.checker):
                verdict.bad = [self._with_line(row, verdict) for row in verdict.bad]
                yield verdict
        except fetcher.CannotFetch:
            raise
        except Exception as error:  # a generator that has raised is over
            yield BatchVerdict(0, [BadSample(None, error=described(error))], is_last=True)

    def _with_line(self, row: BadSample, verdict: BatchVerdict) -> BadSample:
        if row.sample not in verdict.suspects or self._searches >= MOST_STREAM_SEARCHES:
            return row
        self._searches += 1
        sample = verdict.suspects[row.sample or 0]
        fingerprint = row_search.Fingerprint.of(sample, None, float(row.value or 0))
        line = fingerprint and row_search.in_files(fingerprint, self._loader.dataset)
        if not line:
            return row
        source = SampleSource((line.table,), line=line.row + 1, ids=id_columns(line.content))
        return dataclasses.replace(row, source=source)

    def _placed_in_stream(self, verdict: BatchVerdict) -> BatchVerdict:
        """Give a batch's samples their positions in the stream."""
        start = self.checked
        if verdict.is_last:
            self.left_out.append(f"all of {{}} after {start:,} samples, where it raised an error")
        verdict.bad = [
            row if row.sample is None else dataclasses.replace(row, sample=start + row.sample)
            for row in verdict.bad
        ]
        for kind, example in verdict.examples.items():
            verdict.examples[kind] = example._replace(indices=[start + n for n in example.indices])
        self.suspects.update((start + n, sample) for n, sample in verdict.suspects.items())
        return verdict

    def _add(self, batch: int | None, verdict: BatchVerdict) -> None:
        """Take in a batch's verdict. `batch` is its number, or None if it was drawn again."""
        self.checked += verdict.count
        self._skipped += verdict.skipped
        self.examples = self.examples | verdict.examples | self.examples
        if batch is not None:
            self.extremes.add(batch, verdict)
            candidates = [*self._longest, *verdict.lengths]
            self._longest = heapq.nlargest(self.checker.batch_size, candidates, key=lambda c: c[0])
            self.has_long_rows |= verdict.has_long_rows
            for check, counts in verdict.counts.items():
                self.counts[check].update(counts)
                numbering = self.numberings.setdefault(check, Numbering(counts.limit))
                numbering.note(batch, collections.ChainMap(counts.good, counts.bad))
        self._on_verdict(self, verdict)


def _values_in(verdict: BatchVerdict) -> int:
    """Hash a batch's checked values in a way that ignores their order, which a flip changes."""
    tables = (table for c in verdict.counts.values() for table in (c.good, c.bad, c.binned))
    return hash(tuple(frozenset(table.items()) for table in tables))


def _alike(ours: Fields, theirs: Fields) -> bool:
    return ours.keys() == theirs.keys() and all(equal(ours[p], theirs[p]) for p in ours)
