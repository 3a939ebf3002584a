"""The policy of `--keep-going`: lists the bad samples that the job's own steps meet."""

from __future__ import annotations

import atexit
import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Optional

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import Call, Violation
from ..data import datasets
from ..data.sample_reads import sample_file
from ..explain.attribution import NOBODY, SampleAttribution
from ..explain.batch_layout import Sample
from ..explain.investigation import Investigation
from ..explain.lookup import JobHistory
from ..history.batches import REMEMBERED_BATCHES
from ..history.field_ranges import ValueCounts
from ..history.training import gradients_of
from ..protocol.pinpoint import Number, SampleSource
from ..protocol.records import AuditIncrement
from ..protocol.scan_results import BadSample, FieldCheck
from ..tensors import NAN, is_dense, number, on_host, worst
from ..thread_state import run_apart
from .policies import RecordPolicy, ReplacePolicy

MOST_GROUPS = 200
MOST_HISTOGRAMS = 32
LISTED_PER_GROUP = 50
FLUSH_SECONDS = 2.0
PROMPT_FLUSHES = 200  # new samples are written at once, until they turn out to be a flood


class _Listing:
    """The rows of one dataset, or of the elements that belong to no known sample."""

    def __init__(self, record: AuditIncrement) -> None:
        self.record = record  # with the rows that are yet to be written
        self._seen: set[tuple[int, int]] = set()  # each check, with a sample that has a row for it
        self._groups: dict[tuple[int, Number | None], set[int]] = {}  # the first samples of each
        self._counted = collections.Counter[tuple[int, Optional[Number]]]()  # with no new row

    def add(
        self,
        check: FieldCheck,
        value: Number | None,
        count: int,
        sample: Sample | None,
        family: str,
    ) -> None:
        """Give a sample a row for each check, and for each value while that has few samples."""
        if check not in self.record.checks:
            self.record.checks.append(check)
        position = self.record.checks.index(check)
        if (position, value) not in self._groups and len(self._groups) >= MOST_GROUPS:
            value = None
        first = self._groups.setdefault((position, value), set())
        has_room = len(first) < LISTED_PER_GROUP
        if (
            not sample
            or sample.index in first
            or (not has_room and (position, sample.index) in self._seen)
        ):
            self._counted[position, value] += count
            return
        self._seen.add((position, sample.index))
        source = None
        if has_room:  # finding its file takes a forked copy of the job
            first.add(sample.index)
            path = sample_file(sample.batch, sample.index, family)
            source = SampleSource((path,)) if path else None
        self.record.bad.append(BadSample(sample.index, position, value, count, source=source))

    def take_record(self) -> AuditIncrement:
        record = self.record
        self.record = dataclasses.replace(record, bad=[], repeats=[], histograms={})
        rows = record.repeats if record.name else record.bad
        rows += (BadSample(None, *key, count) for key, count in self._counted.items())
        self._counted.clear()
        return record


class Auditor(ReplacePolicy):
    def __init__(
        self,
        history: JobHistory,
        recording: RecordPolicy,
        emit: Callable[[AuditIncrement], None],
        note: Callable[[str], None],
    ) -> None:
        self._history, self._recording, self._emit, self._note = history, recording, emit, note
        self._unowned = _Listing(AuditIncrement(0, ""))
        self._listings: dict[str, _Listing] = {}
        self._counts: dict[str, ValueCounts] = {}  # since the last record
        self._flushes = 0
        self._flushed_at = time.monotonic()
        self._spoiled_step = False
        self._step_marks: collections.deque[int] = collections.deque(maxlen=2)
        self._batch_marks: collections.deque[int] = collections.deque(maxlen=REMEMBERED_BATCHES)
        atexit.register(self.flush)

    def investigates(self, requirement: Requirement) -> bool:
        return self._recording.investigates(requirement) or bool(self.obstacle(requirement))

    def obstacle(self, requirement: Requirement) -> str | None:
        if self._history.training.non_finite_since is not None:
            return "the weights are no longer finite"
        tensor = requirement.tensor
        if tensor.numel() > 1 and worst(tensor) == NAN and bool(tensor.isnan().all()):
            return "every element is NaN, so the model is at fault and no one sample is"
        return super().obstacle(requirement)

    def investigate_last(self, violation: Violation) -> Investigation:
        self._unowned.record.left_out = [self.obstacle(violation.requirement) or ""]
        self.flush()
        return self._recording.record(violation, fatal=True)

    def note_violation(self, violation: Violation) -> None:
        self._recording.handle(violation)
        run_apart(functools.partial(self._record, violation), "audit a violation", self._note)
        self._spoiled_step |= violation.requirement.tensor.is_floating_point()

    def count(self, checked: tuple[Call, list[Requirement]]) -> None:
        """Add the indices of a checked call, good and bad, to that op's histogram."""
        call, requirements = checked
        for need in requirements if torch_compat.backward_pass_id() == -1 else ():
            key = f"{call.name.strip('_')} {need.argument} {need.limit}"
            if need.limit and (key in self._counts or len(self._counts) < MOST_HISTOGRAMS):
                self._counts.setdefault(key, ValueCounts()).update(ValueCounts.of(need))

    def protect(self, weights: list[Tensor]) -> None:
        """Clear the NaN that a sample leaves in the gradients, though the loss got a stand-in."""
        for gradient in filter(is_dense, gradients_of(weights) if self._spoiled_step else ()):
            gradient.detach().nan_to_num_(0, 0, 0)

    def step_done(self, *, is_last: bool) -> None:
        self._spoiled_step = False
        self._forget_old_ops(self._step_marks)
        if is_last or time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self.flush()

    def batch_delivered(self, _: object) -> None:
        self._forget_old_ops(self._batch_marks)

    def _forget_old_ops(self, marks: collections.deque[int]) -> None:
        """Drop the ops before the oldest mark. Only the way from a batch to its loss matters."""
        log = self._history.log
        if log is not None:
            if len(marks) == marks.maxlen:
                log.forget(until=marks[0])
            marks.append(log.serial)

    def _record(self, violation: Violation) -> None:
        need = violation.requirement
        bad = on_host(need.bad)
        owners, samples = self._owners(need)
        values = on_host(need.tensor)[bad]
        # Computed floats all differ, so a group for each would say nothing.
        varied = values.is_floating_point() and len(values[values.isfinite()].unique()) > 4
        spelled = (str(v) if not (varied and math.isfinite(v)) else "" for v in values.tolist())
        kind = float if values.is_floating_point() else int
        check = FieldCheck((), violation.call.name, violation.site.user_frame)
        for (owner, text), count in collections.Counter(zip(owners[bad].tolist(), spelled)).items():
            sample, value = (
                samples[owner] if owner >= 0 else None,
                number(kind(text)) if text else None,
            )
            self._listing_of(sample).add(check, value, count, sample, need.family)
        has_news = any(each.record.bad for each in self._listings.values())
        is_urgent = has_news and self._flushes < PROMPT_FLUSHES
        if is_urgent or time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self._flushes += 1
            self.flush()

    def _owners(self, need: Requirement) -> tuple[Tensor, list[Sample]]:
        log = self._history.log
        ref = log.ref(need.tensor) if log else None
        # A finite value that came through the weights belongs to no sample.
        if ref is None or (ref.version.through_weights and worst(need.tensor) != NAN):
            return torch.full(need.tensor.shape, NOBODY, device="cpu"), []
        owners = SampleAttribution()
        return owners.of(ref), owners.samples

    def _listing_of(self, sample: Sample | None) -> _Listing:
        """Find a sample's dataset by its class and size, which every rank agrees on."""
        if sample is None:
            return self._unowned
        size, kind = datasets.size_of(sample.batch.dataset), sample.batch.parts.kind.__name__
        name = f"{kind} of {size}"
        if name not in self._listings:
            self._listings[name] = _Listing(AuditIncrement(len(self._listings), kind, name, size))
        return self._listings[name]

    def flush(self) -> None:
        """Write down what has been met since the last call."""
        counted, self._counts = self._counts, {key: ValueCounts() for key in self._counts}
        histograms = {key: bins for key, each in counted.items() if (bins := each.histogram())}
        self._unowned.record.histograms = histograms
        self._flushed_at = time.monotonic()
        for listing in (*self._listings.values(), self._unowned):
            record = listing.take_record()
            if record.bad or record.repeats or record.histograms or record.left_out:
                self._emit(record)
