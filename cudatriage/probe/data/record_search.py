"""Finds the cell of a data file that a bad element came from, by experiment.

A forked copy builds the dataset again (see preparation.py) from the file with some cells changed,
and looks whether the element changes. So it needs to know nothing of what the job's code does.

1. Whole groups of cells are changed, the likeliest first, until one text of one column is left:
   'Pro' in `plan`.
2. If several cells hold that text, each is changed in a different half of a few runs. The runs in
   which the element changes spell out its cell, for any number of bad samples at once.
3. That cell alone is changed, and then swapped with another, and then put back. The element must
   follow each time, while the dataset keeps its length and other samples keep their values. That
   clears a cell that only moves rows about, or only renumbers the classes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import gc
import heapq
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from ..context.job_objects import JobObjects
from ..context.stack import source_line, walk
from ..libraries.adapters import ask
from ..protocol.pinpoint import NAN_AS_INTEGER, Link, SampleSource, as_number
from ..protocol.records import Finding
from ..protocol.scan_results import BadSample
from . import fetcher, preparation, syntax
from .dataset_trials import BadElement, DatasetTrials
from .datasets import unwrap
from .statement_walk import KEEPS_THE_UNIT
from .table_cells import Changes, Column, FileStandIns, TableCells, number_in, read_tables
from .value_count import Execution, making_statement

CPU_SECONDS, SCAN_CPU_SECONDS = 2.5, 15.0
MOST_DONORS = 3


@dataclass(frozen=True)
class RawRecord:
    source: SampleSource
    origin: Link | None = None
    is_in_fetch: bool = False  # the file is read as a sample is fetched, and not before


def find_record(dataset: Any, element: BadElement, job: JobObjects) -> RawRecord:
    """The source is empty where no cell is proved."""
    found, timed_out = _search(dataset, [element], job, CPU_SECONDS)
    record = found.get(element.index, RawRecord(SampleSource()))
    return dataclasses.replace(
        record, source=dataclasses.replace(record.source, timed_out=timed_out)
    )


def scan_records(
    dataset: Any, rows: dict[int, BadSample], example: Finding, job: JobObjects
) -> dict[int, SampleSource]:
    """The sources of a scan's rows that fail one check, each with its cell where that is proved.

    `example` is one of them, fully investigated. The others' cells must be in its cell's column.
    """
    pinpoint, delivered = example.pinpoint, example.facts.arrived_value
    known, origin = pinpoint.source or SampleSource(), pinpoint.origin
    if not pinpoint.arrived_bad:
        delivered = origin.before if origin and origin.op in KEEPS_THE_UNIT else None
    if delivered is None or pinpoint.value is None or known.column is None:
        return {}
    # What the training step adds to the value that the loader delivers.
    shift = 0 if delivered == pinpoint.value else float(pinpoint.value) - float(delivered)
    elements = {
        number: BadElement(row.sample, _whole(float(row.value) - shift))
        for number, row in rows.items()
        if row.sample is not None and row.value is not None
    }
    if not elements:
        return {}
    found, _ = _search(dataset, list(elements.values()), job, SCAN_CPU_SECONDS, known.column)
    sources = {n: found[each.index].source for n, each in elements.items() if each.index in found}
    if not pinpoint.arrived_bad:
        sources = {n: dataclasses.replace(s, file_holds_value=False) for n, s in sources.items()}
    return {n: merged(rows[n].source or SampleSource(), each) for n, each in sources.items()}


def merged(known: SampleSource, record: SampleSource) -> SampleSource:
    """The record leads, and the files that were read with it follow."""
    if record.cell is None:
        return dataclasses.replace(known, timed_out=record.timed_out)
    own = {"line", "row", "column", "cell", "cell_count", "file_holds_value", "was_missing"}
    return dataclasses.replace(
        known,
        **{name: getattr(record, name) for name in (*own, "timed_out")},
        files=tuple(dict.fromkeys((*record.files, *known.files))),
        ids=known.ids | record.ids,
    )


def _search(
    dataset: Any,
    elements: list[BadElement],
    job: JobObjects,
    seconds: float,
    column: str | None = None,
) -> tuple[dict[int, RawRecord], bool]:
    """The records by their sample's index, and whether the time ran out."""
    running = {frame.f_code for top in sys._current_frames().values() for frame in walk(top)}

    def records() -> Iterator[dict[int, RawRecord]]:
        gc.set_threshold(100_000)  # a table is many small objects, and none is garbage
        ask(lambda each: each.prepare_replay())
        files = FileStandIns()
        by_dataset: dict[int, tuple[Any, dict[int, BadElement]]] = {}
        for element in elements:
            inner, row = unwrap(dataset, element.index)
            by_dataset.setdefault(id(inner), (inner, {}))[1][row or 0] = element
        for inner, own in by_dataset.values():
            if (trials := DatasetTrials(inner, own, files)).watched:
                yield from _records_in(trials, running, job, column)

    found: dict[int, RawRecord] = {}
    began = time.monotonic()
    try:
        for each in fetcher.stream_sealed(records, seconds):
            found.update(each)
    except fetcher.CannotFetch:
        return found, time.monotonic() - began >= seconds
    return found, False


def _records_in(
    trials: DatasetTrials, running: set[CodeType], job: JobObjects, column: str | None
) -> Iterator[dict[int, RawRecord]]:
    """First in the files that a sample reads itself, then in those read to build the dataset."""
    yield from _CellSearch(trials, trials.own_files, column).records()
    searched: set[str] = set()
    for opening in list(preparation.openings.values()):
        if not trials.watched or opening.path in searched or not read_tables([opening.path]):
            continue
        for frame in opening.frames:
            paths = trials.rebuild_with(preparation.Preparation(opening, frame, job.variables))
            if paths is not None:
                new = [path for path in paths if path not in searched]
                yield from _CellSearch(trials, new, column).records()
                searched.update(paths)
            if paths is not None or frame.code in running:  # its callers never had the dataset
                break


class _CellSearch:
    def __init__(self, trials: DatasetTrials, paths: Iterable[str], column: str | None) -> None:
        self._trials, self._cells = trials, TableCells(read_tables(paths), column)

    def _try(self, changes: Changes, *, is_alone: bool = False) -> set[int] | None:
        return self._trials.changed(self._cells.contents(changes), is_alone=is_alone)

    def records(self) -> Iterator[dict[int, RawRecord]]:
        """Halve each group that changes an element. One that spoils a trial waits until last."""
        values = {each.element.value for each in self._trials.watched.values()}
        queue = collections.deque(_groups(self._cells.columns, values))
        while queue and self._trials.watched:
            group = queue.popleft()
            if len(group.texts) == 1:
                yield from self._records_with_text(group.column, group.texts[0])
                continue
            changed = self._try(dict.fromkeys(group.cells(), _donors(group.column, group.texts)[0]))
            if changed is None:
                queue.extend(group.halves())
            elif changed:
                queue.extendleft(reversed(group.halves()))

    def _records_with_text(self, column: Column, text: str) -> Iterator[dict[int, RawRecord]]:
        for donor in _donors(column, [text]):
            if (rows := self._try(dict.fromkeys(column[text], donor))) is not None:
                break
        if not rows:
            return
        texts = self._alike(column, text, rows)
        if len(texts) > 1:  # a scan's ids above the limit may all differ, and are found at once
            donor, rows = _donors(column, texts)[0], set(self._trials.watched)
        cells = [cell for each in texts for cell in column[each]]
        proved = {}
        if len(rows) == 1:  # where nothing was shuffled or left out, this saves most of the runs
            in_order, (row,) = sorted(itertools.chain(*column.values())), rows
            guess = in_order[row : row + 1] if len(cells) > 1 else cells
            proved = self._proved({row: guess[0]} if set(guess) & set(cells) else {}, column, donor)
        if not proved and (len(cells) > 1 or len(rows) > 1):
            proved = self._proved(self._accused(cells, rows, donor), column, donor)
        text_of = {cell: each for each in texts for cell in column[each]}
        records = {
            row: self._record(row, cell, column[text_of[cell]]) for row, cell in proved.items()
        }
        yield {self._trials.watched[row].element.index: each for row, each in records.items()}
        for row, record in records.items():
            element = self._trials.watched[row].element
            if element.beside is not None and not record.source.file_holds_value:
                yield {element.index: self._with_origin(record, element.value, proved[row], donor)}
            del self._trials.watched[row]

    def _alike(self, column: Column, text: str, rows: set[int]) -> list[str]:
        """The texts that are as far from some bad value as this one is from its own."""
        watched, number = self._trials.watched, number_in(text)
        if number is None or len(watched) == len(rows):
            return [text]
        distance = number - watched[min(rows)].element.value
        numbers = {each.element.value + distance for each in watched.values()}
        return [each for each in column if each == text or number_in(each) in numbers]

    def _accused(self, cells: list[int], rows: set[int], donor: str) -> dict[int, int]:
        """Each cell is changed in half of the runs, and no two in the same ones.

        An element that depends on two of the cells changes in more than half, and accuses none.
        """
        runs = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= len(cells))
        cell_of = dict(zip(itertools.combinations(range(runs), (runs + 1) // 2), cells))
        changed_in: dict[int, tuple[int, ...]] = dict.fromkeys(rows, ())
        for run in range(runs):
            changed = self._try({cell: donor for code, cell in cell_of.items() if run in code})
            if changed is None:
                return {}
            changed_in.update({row: (*changed_in[row], run) for row in changed & rows})
        return {row: cell_of[code] for row, code in changed_in.items() if code in cell_of}

    def _proved(self, accused: dict[int, int], column: Column, donor: str) -> dict[int, int]:
        replaced = dict.fromkeys(accused.values(), donor)
        rows = accused and self._try(replaced, is_alone=True)
        # One NaN spoils a whole column through its mean, wherever it stands.
        if rows and self._trials.is_finite and donor in column:
            texts = (text for text, cells in column.items() for c in cells if c in replaced)
            swapped = dict(zip(column[donor][len(column[donor]) // 2 :], texts))
            rows = set(rows) & (self._try(replaced | swapped) or set())
        if not rows or self._try({}, is_alone=True) != set():
            return {}
        return {row: cell for row, cell in accused.items() if row in rows}

    def _record(self, row: int, cell: int, with_same_text: list[int]) -> RawRecord:
        source, value = self._cells.source(cell), self._trials.watched[row].element.value
        number = number_in(source.cell or "")
        is_missing = number is not None and math.isnan(number)
        was_cast = is_missing and value in NAN_AS_INTEGER
        holds = was_cast or (is_missing and math.isnan(value)) or _spells(number, value)
        return RawRecord(
            dataclasses.replace(
                source,
                cell_count=len(with_same_text),
                file_holds_value=holds,
                was_missing=was_cast or None,
            )
        )

    def _with_origin(self, record: RawRecord, value: float, cell: int, donor: str) -> RawRecord:
        """The integer that a NaN is cast to was made where the NaN was."""
        for sought in (math.nan, value) if value in NAN_AS_INTEGER else (value,):
            if made := self._making_statement(sought, cell, donor):
                number = number_in(record.source.cell or "")
                before = None if number is None else as_number(_whole(number))
                op, line = syntax.statement_op(made.node), made.node.lineno
                code = source_line(made.file, line)
                origin = Link(made.file, line, op, code, before, as_number(sought))
                was_missing = (math.isnan(sought) and not math.isnan(value)) or None
                source = dataclasses.replace(record.source, was_missing=was_missing)
                return RawRecord(source, origin, source.files[0] in self._trials.own_files)
        return record

    def _making_statement(self, value: float, cell: int, donor: str) -> Execution | None:
        """A loop over every row is slow to follow, so it is first given only the rows nearby."""

        def among(contents: Callable[[Changes], dict[str, bytes]]) -> Execution | None:
            as_it_is, changed = contents({}), contents({cell: donor})
            run = functools.partial(self._trials.changed, is_alone=False)
            return making_statement(lambda: run(as_it_is), lambda: run(changed), value)

        excerpt = functools.partial(self._cells.excerpt, cell)
        made = among(excerpt) if excerpt({}) else None
        return made if made and made.number > 0 else among(self._cells.contents)


def _whole(value: float) -> float:
    return int(value) if float(value).is_integer() else value


def _spells(number: float | None, value: float) -> bool:
    """A fraction may have been rounded to float32."""
    tolerance = 0 if float(value).is_integer() else 1e-6
    return number is not None and math.isclose(number, value, rel_tol=tolerance)


class _Group(NamedTuple):
    """Cells of one column that are changed together."""

    column: Column
    texts: list[str]
    spared: int = -1  # one cell of each text is left, so that an encoder still meets every class

    def cells(self) -> Iterator[int]:
        for cells in map(self.column.__getitem__, self.texts):
            yield from (cell for cell in cells if len(cells) == 1 or cell != cells[self.spared])

    def halves(self) -> list[_Group]:
        middle = len(self.texts) // 2
        return [self._replace(texts=half) for half in (self.texts[:middle], self.texts[middle:])]


def _groups(columns: list[Column], values: set[float]) -> list[_Group]:
    """Every text of every column, in the order in which they are worth a run."""
    near = {value + step for value in values for step in (-1, 1)}
    was_missing = any(math.isnan(value) or value in NAN_AS_INTEGER for value in values)
    fractions = [value for value in values if not float(value).is_integer()][:1]

    def kind(text: str) -> str:
        number = number_in(text)
        if number is not None and math.isnan(number):
            return "equal" if was_missing else "missing"  # filling one in may bring a row back
        if number in values or any(_spells(number, value) for value in fractions):
            return "equal"
        return "near" if number in near else "other"

    first, then, last = [], [], []
    for column in sorted(columns, key=len):
        *others, commonest = sorted(column, key=lambda text: len(column[text]))
        by_kind = collections.defaultdict(list)
        for text in others:
            by_kind[kind(text)].append(text)
        own = {name: _Group(column, texts) for name, texts in by_kind.items()}
        again = [group._replace(spared=0) for group in own.values() if len(group.texts) > 1]
        own["equal too" if kind(commonest) == "equal" else "commonest"] = _Group(
            column, [commonest]
        )
        first += [own[name] for name in ("equal", "equal too") if name in own]
        then += [own[name] for name in ("near", "other") if name in own]
        last += [own[name] for name in ("commonest", "missing") if name in own] + again
    return first + then + last


def _donors(column: Column, texts: list[str]) -> list[str]:
    """Texts to put in their place: the column's commonest others, which the job's code can use."""
    others = column.keys() - set(texts)
    common = heapq.nlargest(MOST_DONORS, others, key=lambda text: (len(column[text]), text))
    usable = [text for text in common if not math.isnan(number_in(text) or 0)]
    return usable or [text for text in ("0", "1", "2") if text not in texts] or ["-1"]
