"""The counts behind `--keep-going`: which samples were bad, at which line and with which value.

Records are increments, so nothing here grows with the number of violations, apart from one
bit for each sample of the dataset.
"""

from __future__ import annotations

import atexit
import collections
import dataclasses
import functools
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import Call, Violation
from ..data import datasets
from ..data.sample_reads import sample_file
from ..explain.attribution import NOBODY, SampleAttribution
from ..explain.lookup import JobHistory
from ..explain.matching import Sample
from ..history.batches import REMEMBERED_BATCHES
from ..history.training import gradients_of
from ..protocol.records import AuditEntry, AuditIncrement
from ..tensors import NAN, is_dense, number, on_host, worst
from ..thread_state import run_apart

MOST_GROUPS = 200
MOST_HISTOGRAMS = 32
MOST_BINS = 256
LISTED_PER_GROUP = 50
FLUSH_SECONDS = 2.0
PROMPT_FLUSHES = 200  # new samples are written at once, until they turn out to be a flood


class _Seen:
    """The bad samples of one dataset."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def add(self, index: int) -> bool:
        byte, bit = divmod(index, 8)
        self._bits.extend(bytes(max(0, byte + 1 - len(self._bits))))
        is_new = not self._bits[byte] >> bit & 1
        self._bits[byte] |= 1 << bit
        return is_new


class Auditor:
    def __init__(
        self,
        history: JobHistory,
        emit: Callable[[AuditIncrement], None],
        note: Callable[[str], None],
    ) -> None:
        self._history, self._emit, self._note = history, emit, note
        self._listed: dict[AuditEntry, set[int]] = {}  # the samples listed for each group
        self._new_entries: dict[AuditEntry, AuditEntry] = {}
        self._seen: dict[str, _Seen] = collections.defaultdict(_Seen)
        self._histograms: dict[str, collections.Counter[tuple[int, int, bool]]] = {}
        self._new = AuditIncrement()
        self._flushes = 0
        self._flushed_at = time.monotonic()
        self._spoiled_step = False
        self._step_marks: collections.deque[int] = collections.deque(maxlen=2)
        self._batch_marks: collections.deque[int] = collections.deque(maxlen=REMEMBERED_BATCHES)
        atexit.register(self.flush)

    def obstacle(self, requirement: Requirement) -> str | None:
        """Why going on would mean nothing, if it would."""
        if self._history.training.non_finite_since is not None:
            return "the weights are no longer finite"
        if requirement.stand_in is None:
            return "no harmless value can stand in for this one"
        tensor = requirement.tensor
        if tensor.numel() > 1 and worst(tensor) == NAN and bool(tensor.isnan().all()):
            return "every element is NaN, so the model is at fault and no one sample is"
        return None

    def count(self, checked: tuple[Call, list[Requirement]]) -> None:
        """Add the indices of a checked call, good and bad, to that op's histogram."""
        call, requirements = checked
        for need in requirements:
            key = _histogram_key(call, need)
            room = key in self._histograms or len(self._histograms) < MOST_HISTOGRAMS
            if need.limit and room and not _in_backward():
                _add_to(self._histograms.setdefault(key, collections.Counter()), need)

    def add(self, violation: Violation) -> None:
        # In backward the forward op's bad index comes round again.
        if not _in_backward():
            run_apart(functools.partial(self._record, violation), "audit a violation", self._note)
            self._spoiled_step |= violation.requirement.tensor.is_floating_point()

    def protect(self, weights: list[Tensor]) -> None:
        """A sample's NaN was replaced at the loss, but its gradient would still be NaN."""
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
        """Only the way from a batch to its own loss matters here."""
        log = self._history.log
        if log is not None:
            if len(marks) == marks.maxlen:
                log.forget(until=marks[0])
            marks.append(log.serial)

    def stop(self, reason: str | None) -> None:
        self._new.stopped = reason
        self.flush()

    def _record(self, violation: Violation) -> None:
        need = violation.requirement
        bad = on_host(need.bad)
        owners, samples = self._owners(need)
        values = on_host(need.tensor)[bad]
        # Computed floats all differ, so a group for each would say nothing.
        varied = values.is_floating_point() and len(values[values.isfinite()].unique()) > 4
        spelled = (str(v) if not (varied and math.isfinite(v)) else "" for v in values.tolist())
        kind = float if values.is_floating_point() else int
        for (owner, text), count in collections.Counter(zip(owners[bad].tolist(), spelled)).items():
            value = number(kind(text)) if text else None
            group = AuditEntry(violation.site.user_frame, violation.call.name, value)
            self._add(group, samples[owner] if owner >= 0 else None, count, need)
        is_urgent = self._new.samples and self._flushes < PROMPT_FLUSHES
        if is_urgent or time.monotonic() - self._flushed_at > FLUSH_SECONDS:
            self.flush()

    def _owners(self, need: Requirement) -> tuple[Tensor, list[Sample]]:
        log = self._history.log
        ref = log.ref(need.tensor) if log else None
        # A finite value that came through the weights belongs to no sample.
        if ref is None or (ref.version.through_weights and worst(need.tensor) != NAN):
            return torch.full(need.tensor.shape, NOBODY, device="cpu"), []
        owners = SampleAttribution()
        return owners.of(ref), owners.samples

    def _add(self, group: AuditEntry, sample: Sample | None, count: int, need: Requirement) -> None:
        name, is_new = self._add_sample(sample) if sample else (None, False)
        group = dataclasses.replace(group, dataset=name)
        if group not in self._listed and len(self._listed) >= MOST_GROUPS:
            group = dataclasses.replace(group, value=None)
        listed, entry = self._listed.setdefault(group, set()), self._new_entries.get(group, group)
        entry = dataclasses.replace(entry, count=entry.count + count)
        if sample is not None and is_new:
            entry = dataclasses.replace(entry, first_seen=(*entry.first_seen, sample.index))
        if sample is None:
            self._new.unattributed += count
        elif sample.index not in listed and len(listed) < LISTED_PER_GROUP:
            listed.add(sample.index)
            path = sample_file(sample.batch, sample.index, need.family)
            entry = dataclasses.replace(entry, listed=(*entry.listed, (sample.index, path)))
        self._new_entries[group] = entry

    def _add_sample(self, sample: Sample) -> tuple[str, bool]:
        """Gives its dataset's class and size, which every rank agrees on, and whether it is new."""
        size = datasets.size_of(sample.batch.dataset)
        name = f"{sample.batch.parts.kind.__name__} of {size}"
        self._new.sizes[name] = size
        is_new = sample.index >= 0 and self._seen[name].add(sample.index)
        if is_new:
            self._new.samples.setdefault(name, []).append(sample.index)
        return name, is_new

    def flush(self) -> None:
        new, self._new, self._flushed_at = self._new, AuditIncrement(), time.monotonic()
        new.groups, self._new_entries = list(self._new_entries.values()), {}
        new.histograms = {
            key: [(*span, count) for span, count in bins.items() if count]
            for key, bins in self._histograms.items()
            if any(bins.values())
        }
        for bins in self._histograms.values():
            bins.subtract(bins)  # the spans stay, so that their number stays capped
        if new.groups or new.stopped or new.histograms:
            self._flushes += 1
            self._emit(new)


def _in_backward() -> bool:
    return bool(torch_compat.backward_pass_id() != -1)


def _histogram_key(call: Call, need: Requirement) -> str:
    return f"{call.name.strip('_')} {need.argument} {need.limit}"


def _add_to(bins: collections.Counter[tuple[int, int, bool]], need: Requirement) -> None:
    assert need.limit is not None
    width = math.ceil(need.limit / MOST_BINS)
    values, counts = need.tensor.unique(return_counts=True)
    for value, count in zip(values.tolist(), counts.tolist()):
        bad = need.rejects(value)
        start = value - value % width
        span = (start, min(start + width, need.limit) - 1, False)
        if not 0 <= value < need.limit:
            span = (value, value, bad)
        if bad and span not in bins and len(bins) >= 2 * MOST_BINS:
            span = (need.limit, 2**63 - 1, True) if value > 0 else (-(2**63), -1, True)
        bins[span] += count
