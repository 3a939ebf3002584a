"""Where a bad element came from: its sample, its origin, and the chain from there to the op."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects
from ..context.names import path_in_models
from ..context.stack import source_line
from ..data import datasets
from ..history.batches import BORROWED_BATCHES, Batch, Batches
from ..history.job_constants import JobConstants
from ..history.op_log import OpLog
from ..history.training import Training, first_bad_gradient
from ..hooks.events import MappedFile
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Frame, Link, Pinpoint
from ..protocol.records import Measurements
from ..tensors import Path, first_true, non_finite, number, on_host
from ..thread_state import run_apart
from .batch_layout import Arrival, find_arrival
from .value_path import Hop, ValuePath, trace_back

LONGEST_CHAIN = 8
MOST_MAPPED_FILES = 64


@dataclass
class JobHistory:
    """What the probe has gathered about the job before anything went wrong."""

    training: Training = field(default_factory=Training)
    batches: Batches = field(default_factory=Batches)
    log: OpLog | None = None  # while tracing
    traced_since: int | None = None  # a window's first step; -1 for the one that opens the job
    path_into_weights: ValuePath | None = None
    mapped_files: dict[str, MappedFile] = field(default_factory=dict)  # the latest last
    constants: JobConstants = field(default_factory=JobConstants)

    @property
    def log_with_values(self) -> OpLog | None:
        """The log, unless it is a scan's, which keeps too little to follow an element."""
        return None if self.log is None or self.log.only_constants else self.log

    def as_of(self, last_batch: int) -> JobHistory:
        """The history as it was at that batch, less the weights, which are on the device."""
        earlier = JobHistory(mapped_files=self.mapped_files)
        earlier.batches.recent += (b for b in list(self.batches.recent) if b.serial <= last_batch)
        return earlier

    def drop_log(self) -> None:
        """Let go of the op log, but for the constants that it shows."""
        log, self.log = self.log, None
        if log is not None:
            with tolerated("read a traced step's constants"):
                self.constants.read(log)

    def trace_gradients(self, weights: list[Tensor], note: Callable[[str], None]) -> None:
        """Trace a non-finite gradient before the update, whose ops would crowd out its own."""
        self.path_into_weights = None
        if (spoiled := first_bad_gradient(weights)) is not None:
            self.trace_into_weights(spoiled, note)

    def trace_into_weights(self, tensor: Tensor, note: Callable[[str], None]) -> None:
        """Trace a NaN now, since the ops that explain it will have left the log by the crash."""

        def remember() -> None:
            if self.log is not None:
                index = first_true(non_finite(tensor))
                self.path_into_weights = trace_back(self.log, tensor, index)

        run_apart(remember, "trace the weights", note)

    def add_mapped_file(self, file: MappedFile) -> None:
        self.mapped_files.pop(file.path, None)
        self.mapped_files[file.path] = file
        if len(self.mapped_files) > MOST_MAPPED_FILES:
            del self.mapped_files[next(iter(self.mapped_files))]


def add_provenance(
    pinpoint: Pinpoint, facts: Measurements, need: Requirement, history: JobHistory, site: CallSite
) -> tuple[Pinpoint, Batch | None, ValuePath]:
    """Gives the fuller pinpoint, the element's batch and its path, and fills in `facts`."""
    path = _value_path(need, history, site.batch)
    pinpoint = dataclasses.replace(pinpoint, chain=_chain(path, site.objects))
    for name, value in vars(path.facts).items():
        if value != getattr(Measurements, name):
            setattr(facts, name, value)
    facts.traced = history.log_with_values is not None and history.traced_since is None
    if path.arrival is not None:
        pinpoint = dataclasses.replace(pinpoint, arrived_bad=True)
        facts.arrived_value, facts.field = number(path.arrival.value), path.arrival.field.path
    if path.origin is not None and path.origin.site.file is not None:
        pinpoint = dataclasses.replace(
            pinpoint, origin=_link(path.origin, site.objects), arrived_bad=False
        )
    facts.in_no_batch = path.arrival is None and _is_in_no_batch(need, history.batches)
    source = path.sample or path.arrival
    batch = source.batch if source else None
    if batch is None and history.training.non_finite_since is None:  # or else any batch would fail
        batch = next((b for b in list(history.batches.recent) if b.serial == site.batch), None)
    if batch is not None:
        index = path.sample.index if path.sample else None
        pinpoint = datasets.with_sample(pinpoint, batch.dataset, index)
        indices = None if batch.indices is None else tuple(batch.indices)
        pinpoint = dataclasses.replace(pinpoint, batch=indices)
        datasets.add_class_facts(facts, batch.dataset, site.objects)
        _add_recent_range(
            facts, history.batches, batch, _field_of(need.tensor, batch, path.arrival)
        )
    return pinpoint, batch, path


def _value_path(need: Requirement, history: JobHistory, in_use: int | None) -> ValuePath:
    if need.total is not None:
        return ValuePath()
    index = first_true(need.bad)
    if (log := history.log_with_values) is not None:
        path = trace_back(log, need.tensor, index, need.rejects, history.path_into_weights)
        if history.traced_since is None or path.origin or path.arrival or path.sample:
            return path
    else:
        path = ValuePath()
    if history.path_into_weights and not math.isfinite(need.tensor[index].item()):
        return history.path_into_weights
    arrival = find_arrival(need.tensor, index, history.batches, in_use)
    if arrival is None:
        return path if history.traced_since == -1 else ValuePath()
    # The copy may have been a cast that made the value bad.
    was_bad = arrival.value == need.tensor[index].item() or need.rejects(arrival.value)
    return ValuePath(sample=arrival.sample, arrival=arrival) if was_bad else ValuePath()


def _is_in_no_batch(need: Requirement, batches: Batches) -> bool:
    """Whether the latest batches, of which one is in use, are known not to hold the bad value."""
    if need.total is not None:
        return True
    value = need.tensor[first_true(need.bad)].item()
    fields = [
        each.values() for batch in list(batches.recent)[-BORROWED_BATCHES:] for each in batch.fields
    ]
    return not any(
        values is None or bool((values.isnan() if math.isnan(value) else values == value).any())
        for values in fields
    )


def _field_of(tensor: Tensor, batch: Batch, arrival: Arrival | None) -> Path | None:
    """The batch's field that an integer tensor came from, or the only one that is like it."""
    if tensor.is_floating_point():
        return None
    if arrival is not None:
        return arrival.field.path
    alike = [
        each.path
        for each, values in batch.kept()
        if values.numel() == tensor.numel() and not values.is_floating_point()
    ]
    return alike[0] if len(alike) == 1 else None


def _add_recent_range(
    facts: Measurements, batches: Batches, batch: Batch, path: Path | None
) -> None:
    """The range of one field over the batches remembered from this dataset."""
    seen = [
        on_host(values)
        for other in list(batches.recent)
        for each, values in other.kept()
        if other.dataset is batch.dataset is not None and each.path == path and values.numel()
    ]
    if seen:
        facts.seen_max = number(max(values.max().item() for values in seen))


def _link(hop: Hop, job: JobObjects) -> Link:
    site, file = hop.site, hop.site.file or ""
    before, after = (None if each is None else number(each) for each in (hop.before, hop.after))
    code = source_line(file, site.line)
    link = Link(file, site.line, site.op, code, before, after, site.step, site.backward)
    if site.library is not None:
        inner = Frame(*site.library, source_line(*site.library[:2]), user=False)
        link = dataclasses.replace(link, library_site=inner)
    if isinstance(site.module, Module):
        module = path_in_models(site.module, [*job.modules[:1], *job.variables.values()])
        link = dataclasses.replace(link, module=module)
    return link


def _chain(path: ValuePath, job: JobObjects) -> tuple[Link, ...]:
    """From the origin on: a link for each new line, and for each change to the value."""
    hops = [hop for hop in reversed(path.hops) if hop.site.file is not None]
    alike = itertools.groupby(hops, _line_and_value)
    hops, half = [next(run) for _, run in alike], LONGEST_CHAIN // 2
    shown = hops if len(hops) <= LONGEST_CHAIN else hops[:half] + hops[-half:]
    return tuple(_link(hop, job) for hop in shown)


def _line_and_value(hop: Hop) -> tuple[object, ...]:
    value = None if hop.after is None else number(hop.after)
    return hop.site.file, hop.site.line, hop.site.backward, value
