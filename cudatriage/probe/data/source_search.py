"""Adds the data itself to a pinpoint. Each part that cannot be shown is left out."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects
from ..explain import batch_layout
from ..explain.batch_layout import too_long
from ..explain.value_path import ValuePath, delivered_input
from ..history.batches import Batch
from ..hooks.events import MappedFile
from ..libraries import hugging_face
from ..libraries.adapters import ask
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import NAN_AS_INTEGER, Link, Pinpoint, SampleSource
from ..protocol.records import Measurements
from ..tensors import first_true, on_host
from . import datasets, preparation, row_search, sample_reads
from .contents import Wanted
from .data_origin import DataOrigin, data_origin
from .dataset_trials import BadElement
from .fetcher import CannotFetch
from .record_search import find_record, merged
from .statement_walk import KEEPS_THE_UNIT
from .table_cells import is_table

MOST_ENTRIES = 3
_FOUND_IN_FETCHER = ("pinpoint", "facts", "source", "row", "may_read_a_table")


@dataclasses.dataclass
class SourceSearch:
    pinpoint: Pinpoint
    facts: Measurements
    need: Requirement
    job: JobObjects
    batch: Batch | None
    path: ValuePath
    mapped_files: list[MappedFile]  # the latest first
    source: SampleSource = dataclasses.field(default_factory=SampleSource)
    passage: str | None = None  # decoded text that the user's own row must hold
    row: dict[Any, Tensor] = dataclasses.field(default_factory=dict)  # the sample's own tensors
    may_read_a_table: bool = True  # as the sample is fetched

    def run(self, note: Callable[[str], None]) -> Pinpoint:
        self._in_fetcher(note, self._long_sample, self._sample, self._row)
        _each_alone(self._stored_array, self._record, self._text, self._loader)
        has_files = (self.batch and self.batch.is_stream) or preparation.openings
        with tolerated("look for the job's tables"):
            if not self.source.files and (has_files or row_search.has_tables(self.job)):
                self._in_fetcher(note, self._own_row)
        file = next(iter(self.source.files), None)
        source = None if self.source == SampleSource() else self.source
        return dataclasses.replace(self.pinpoint, source=source, sample_path=file)

    def _in_fetcher(self, note: Callable[[str], None], *stages: Callable[[], None]) -> None:
        def found() -> dict[str, Any]:
            _each_alone(*stages)
            return {name: getattr(self, name) for name in _FOUND_IN_FETCHER}

        try:
            vars(self).update(self.batch.in_fetcher(found) if self.batch else found())
        except CannotFetch as error:
            note(f"The sample was not loaded again, so its file is not known: {error}.")

    def _add(self, **found: Any) -> None:
        self.source = dataclasses.replace(self.source, **found)

    def _long_sample(self) -> None:
        found, batch = self.pinpoint, self.batch
        counts_up = self.facts.consecutive or (found.origin and found.origin.op == "arange")
        if batch and found.limit and found.sample is None and counts_up and not found.arrived_bad:
            longest = too_long(batch, found.limit)
            if longest is not None:
                self.pinpoint = datasets.with_sample(found, batch.dataset, longest[0])
                self.facts.longest = longest[1]

    def _sample(self) -> None:
        batch, index, family = self.batch, self.pinpoint.sample, self.need.family
        made = DataOrigin()
        if self.path.arrival is not None and self.pinpoint.origin is None:
            with tolerated("follow the value into the data code"):
                made = data_origin(self.path.arrival, self.need.rejects)
        if origin := made.trail.origin:
            self._set_origin(origin, made.added_by)
            if batch and made.added_by == "collate" and origin.before is None:  # it is padding
                self.pinpoint, index = (
                    datasets.with_sample(self.pinpoint, batch.dataset, None),
                    None,
                )
        self._add(added_by=made.added_by)
        self.facts.stored = made.trail.read_as_it_is and not (batch and batch.is_stream)
        if batch is not None and index is None and self.pinpoint.arrived_bad:
            self._ask_for_source(batch)
        if batch is None or index is None or batch.is_stream:
            return
        sample = batch.sample(index)
        if (check := ask(lambda each: each.sample_check(sample))) and check.need.bad.any():
            own = check.need
            self.facts.graph_nodes, self.facts.graph_node = own.limit, int(own.tensor[own.bad][0])
        if made.reads is None and not (self.facts.graph_nodes or self._comes_again(batch, index)):
            return
        trail = None if made.reads is None else made.trail
        source = sample_reads.source_of(batch.dataset, index, family, made.reads, trail)
        self.source = dataclasses.replace(source, added_by=made.added_by, is_random=made.is_random)
        self._ask_for_source(batch)

    def _ask_for_source(self, batch: Batch) -> None:
        better = ask(lambda each: each.source(self.source, batch.dataset, self.pinpoint))
        self.source = better or self.source

    def _comes_again(self, batch: Batch, index: int) -> bool:
        """A dataset that ignores its index now gives another sample, whose file is innocent."""
        arrival = self.path.arrival
        if arrival is None:
            return True
        fields = list(batch_layout.alone(batch, batch.sample(index)).values())
        return Wanted(arrival.value, torch.tensor(arrival.value, device="cpu")).likeness(fields) > 0

    def _record(self) -> None:
        """The cell of a data file that the value, or the input that it was computed from, is."""
        arrival = self.path.arrival or delivered_input(self.path)
        if arrival is None or arrival.sample is None or self.source.added_by == "collate":
            return
        batch, index, values = arrival.batch, arrival.sample.index, arrival.field.values()
        is_placed = self.source.file_holds_value and not is_table(self.source.files[0])
        if is_placed or batch.dataset is None:
            return
        if values is None or index != self.pinpoint.sample or not batch.indices:
            return
        owned = batch_layout.rows(batch, arrival.field, values) == batch.indices.index(index)
        place = torch.zeros_like(owned)
        place[arrival.element] = True
        offset = int(place[owned].nonzero()[0])
        field = next(iter(arrival.field.path), None) if batch.collate is default_collate else None
        column = (arrival.element[-1], values.size(-1)) if values.dim() > 1 else None
        element = BadElement(index, arrival.value, on_host(values)[owned], offset, field, column)
        self._add_record(batch.dataset, element, is_the_value=arrival is self.path.arrival)

    def _add_record(self, dataset: Any, element: BadElement, *, is_the_value: bool) -> None:
        if not (self.may_read_a_table or preparation.openings):
            return
        record = find_record(dataset, element, self.job)
        found, origin = record.source, record.origin
        if found.cell is not None and not is_the_value:
            found, origin = dataclasses.replace(found, file_holds_value=False), None
        self.source = merged(self.source, found)
        if found.cell is None:
            return
        if math.isnan(element.value) and self.pinpoint.value in NAN_AS_INTEGER:
            self._add(was_missing=True)
        # Taking 1 from a label that was far out of range already is not what made it bad.
        before = origin.before if origin and origin.op in KEEPS_THE_UNIT else None
        was_bad = isinstance(before, (int, float)) and self.need.rejects(before)
        self.facts.stored = bool(found.file_holds_value or was_bad)
        if origin and not was_bad and self.pinpoint.origin is None:
            self._set_origin(origin, "dataset" if record.is_in_fetch else "preparation")

    def _set_origin(self, origin: Link, code: str | None) -> None:
        chain = (origin, *self.pinpoint.chain)
        self.pinpoint = dataclasses.replace(self.pinpoint, origin=origin, chain=chain)
        self.facts.origin_in = code

    def _stored_array(self) -> None:
        if self.batch is not None or self.need.total is not None:
            return
        start = self.path.start
        candidates = [(self.need.tensor, first_true(self.need.bad))]
        candidates += [(start.ref.tensor(), start.index)] if start and not start.ref.lost else []
        for tensor, index in candidates:
            if found := row_search.in_mapped_files(tensor, index, self.mapped_files):
                self.source = found
                return
            self._add(ids=self.source.ids or row_search.case_ids(tensor, index, self.job))
            rows = row_search.in_arrays(tensor, index, self.job)
            for name, row in rows[:1]:
                places = (", ".join(map(str, (at, *index[1:]))) for _, at in rows)
                self._add(entries=tuple(f"{each[0]}[{at}]" for each, at in zip(rows, places)))
                own = on_host(tensor)[index[0]]
                offset = int(torch.arange(own.numel(), device="cpu").view(own.shape)[index[1:]])
                element = BadElement(row, own[index[1:]].item(), own.flatten(), offset)
                is_the_value = self.pinpoint.origin is None
                return self._add_record(
                    self.job.variables[name], element, is_the_value=is_the_value
                )

    def _text(self) -> None:
        text = hugging_face.read_text(self.job, self.need, self.pinpoint, self.row)
        self.passage = text.passage
        self._add(
            token=text.token, excerpt=text.excerpt, input=text.input, generated=text.generated
        )

    def _row(self) -> None:
        batch, index, arrival = self.batch, self.pinpoint.sample, self.path.arrival
        if batch is not None and index is not None and (batch.samples or not batch.is_stream):
            with sample_reads.recording_reads() as reads:
                self.row = batch_layout.alone(batch, batch.sample(index))
            self.may_read_a_table = batch.is_stream or any(
                map(is_table, sample_reads.files_in(reads))
            )
            return
        if batch is None or not batch.is_stream or arrival is None or not arrival.element:
            return
        rows, row = arrival.field.values(), arrival.element[0]
        alike = (
            pair
            for pair in batch.kept()
            if rows is not None and pair[1].shape[:1] == rows.shape[:1]
        )
        self.row = {field.path: values[row : row + 1] for field, values in alike}

    def _own_row(self) -> None:
        batch, index = self.batch, self.pinpoint.sample
        content: Any = list(self.row.values())
        if batch is not None and index is not None and not batch.is_stream:
            content = batch.sample(index)
        value = float(self.pinpoint.value or 0)
        fingerprint = row_search.Fingerprint.of(content, self.passage, value)
        if fingerprint is None:
            return
        is_stream = batch is not None and batch.is_stream
        if batch and is_stream and (line := row_search.in_files(fingerprint, batch.dataset)):
            ids = sample_reads.id_columns(line.content)
            self.facts.stored = fingerprint.holds_value(line)
            self._add(files=(line.table,), line=line.row + 1, ids=ids)
            return
        # Tokenizing and packing may be too slow to try again, but the text shows its own line.
        if self.passage and (token := self.source.token):
            tables = [each.path for each in preparation.openings.values()]
            with_token = dataclasses.replace(fingerprint, texts=[*fingerprint.texts, token.lower()])
            if line := row_search.in_files(with_token, tables):
                ids = sample_reads.id_columns(line.content)
                self._add(files=(line.table,), line=line.row + 1, ids=ids)
        own, row = datasets.unwrap(batch.dataset, index) if batch else (None, None)
        matches = row_search.in_variables(fingerprint, self.job, own)[:MOST_ENTRIES]
        if matches:
            entries = (*(f"{each.table}[{each.row}]" for each in matches), *self.source.entries)
            ids = {
                k: v for each in matches for k, v in sample_reads.id_columns(each.content).items()
            }
            is_users = self.job.name_of(own) is not None or is_stream
            is_copy = row is not None and not is_users and all(each.row != row for each in matches)
            self._add(entries=entries, ids=ids | self.source.ids, is_copy=is_copy)

    def _loader(self) -> None:
        if self.batch is not None and self.batch.dataset is not None:
            self._add(loader=datasets.loader_name(self.batch.dataset, self.job))


def _each_alone(*stages: Callable[[], None]) -> None:
    for stage in stages:
        with tolerated("find a part of the source"):  # the job's code, run outside the job's loader
            stage()
