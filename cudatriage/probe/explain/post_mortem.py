"""Finds the bad value in the copies of recent arguments, once the device has died.

Failing that, it describes the last batches. Nothing here may touch the device. If the process was
aborted first, the supervisor runs `main` in the job's own Python to read what it left.
"""

from __future__ import annotations

import dataclasses
import json
import math
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator

import torch

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects, Scope
from ..context.names import path_in_models
from ..context.stack import LiveFrames, is_user
from ..history.field_ranges import field_name
from ..history.op_log import OpSite
from ..history.recent_arguments import TOTAL_BYTES, RecentArguments, Slot, Summary
from ..history.trace_window import Alarm
from ..protocol.pinpoint import format_number
from ..protocol.records import ANSWER_PREFIX, Caution, Note, Record, record_line
from ..tensors import equal, first_true, number, whole_storage
from . import batch_layout
from .batch_layout import sample_at
from .call_site import call_site_at
from .investigation import Investigation
from .lookup import JobHistory

RECENT_BATCHES = 8  # the host runs a few steps ahead of the device
NOT_IN_THE_COPIES = "None of the copies of recent ops' arguments holds a bad value, or can be read."


def first_bad(slots: Iterable[Slot]) -> Slot | None:
    for slot in slots:
        if slot.summary.bad_count if slot.summary else slot.need.without_repeats().bad.any():
            return slot
    return None


def investigate_slot(
    entry: Slot, history: JobHistory, stack: LiveFrames, note: Callable[[str], None]
) -> Investigation:
    history, summary = history.as_of(entry.last_batch), entry.summary
    whole = _delivered(entry, summary, history) if summary else entry.need
    need = _one_element(entry, summary) if summary and not whole else whole or entry.need
    site = _site(entry, stack)
    if summary is None and _is_in_last_batch(need, history):
        site.batch = entry.last_batch
    work = Investigation(entry.site.op, need, site, history, note)
    work.facts.from_copy = True
    work.run()
    if summary is not None and whole is None:
        place = (None, None) if entry.is_total else (summary.first, summary.bad_count)
        work.place_element(entry.shape, *place)
    return work


def _is_in_last_batch(need: Requirement, history: JobHistory) -> bool:
    """Whether the latest batch has these values. It may only have been read ahead."""
    storage = whole_storage(need.tensor)
    fields = (values for batch in list(history.batches.recent)[-1:] for _, values in batch.kept())
    return any(values.is_cpu and equal(values.reshape(-1), storage) for values in fields)


def _one_element(entry: Slot, summary: Summary) -> Requirement:
    value = torch.tensor([summary.value], dtype=torch.float64, device="cpu")
    return entry.need.marking(
        torch.ones(1, dtype=torch.bool, device="cpu"),
        tensor=value.to(entry.need.tensor.dtype),
        total=value.long()[0] if entry.is_total else None,
    )


def _delivered(entry: Slot, summary: Summary, history: JobHistory) -> Requirement | None:
    """The field of a recent batch that the summary fits, as a stack of masks would."""
    for batch in list(history.batches.recent)[-RECENT_BATCHES:] if not entry.is_total else ():
        for _, values in batch.kept():
            if values.is_cpu and values.numel() == math.prod(entry.shape):
                need = entry.need.on(values.reshape(entry.shape).to(entry.need.tensor.dtype))
                found = int(need.bad.sum()), first_true(need.bad), need.tensor[summary.first].item()
                if found == summary:
                    return need
    return None


def _site(entry: Slot, stack: LiveFrames) -> CallSite:
    place, job = entry.site, JobObjects.of(stack, [])
    job.scopes = _call_from(place, stack, job.scopes)
    site = call_site_at(place, job)
    site.frames = tuple(filter(None, (site.user_frame, site.library_frame)))
    if isinstance(place.module, torch.nn.Module):
        site.module = path_in_models(place.module, job.variables.values())
        job.modules, site.module_classes = [place.module], (type(place.module).__name__,)
    return site


def _call_from(place: OpSite, stack: LiveFrames, scopes: list[Scope]) -> list[Scope]:
    """The library's method, such as `generate`, that is still running on the op's own line.

    Calls further in belong to the op that heard of the error, which is another.
    """
    at = next((at for at, frame in enumerate(stack) if is_user(frame)), None)
    if at is None or (stack[at].f_code.co_filename, stack[at].f_lineno) != (place.file, place.line):
        return []
    calls = [each for each in scopes[:at] if "self" in each.names]
    return [
        each._replace(names={k: v for k, v in each.names.items() if not torch.is_tensor(v)})
        for each in calls[-1:]
    ]


def about_last_batches(history: JobHistory, alarms: Iterable[Alarm]) -> str:
    recent = list(history.batches.recent)[-RECENT_BATCHES:]
    if not recent:
        return ""
    listed = [str(index) for batch in recent[-2:] for index in batch.indices or ()]
    text = f" The last batches held samples {', '.join(listed[-32:])}." if listed else ""
    for alarm in [alarm for alarm in alarms if alarm.batch in recent and alarm.batch.serial][-1:]:
        text += (
            f" The last thing unlike any before it, which may be innocent, was {_unusual(alarm)}."
        )
    return text


def _unusual(alarm: Alarm) -> str:
    name, values = field_name(alarm.field.path), alarm.field.values()
    if alarm.value is None:
        return f"the width of {name}"
    found = f"{format_number(number(alarm.value))} in {name}"
    if values is None or not (holds := values == alarm.value).any():
        return found
    row = int(batch_layout.rows(alarm.batch, alarm.field, values)[first_true(holds)])
    sample = sample_at(alarm.batch, row)
    return found if sample is None else f"{found} of sample {sample.index}"


def main(*descriptors: str) -> None:
    """Prints the records that each process would have written."""
    for descriptor in descriptors:
        copies = RecentArguments(mmap.mmap(int(descriptor), TOTAL_BYTES))
        lines = [] if copies.was_read else [record_line(each).decode() for each in _records(copies)]
        sys.stdout.write(f"\n{ANSWER_PREFIX}{json.dumps([int(descriptor), lines])}\n")


def _records(copies: RecentArguments) -> Iterator[Record]:
    slots = list(copies.landed())
    bad, notes = first_bad(slots), list[str]()
    if bad is None:
        yield Caution(NOT_IN_THE_COPIES)
    else:
        finding = investigate_slot(bad, JobHistory(), [], notes.append).finding()
        # This process has none of the job's batches, so it has not looked in them.
        facts = dataclasses.replace(finding.facts, in_no_batch=False)
        yield dataclasses.replace(finding, facts=facts)
    yield from map(Note, notes)
    if samples := slots and (bad or slots[-1]).last_samples:
        yield Caution(
            "The process was aborted, so no sample could be named. The batch that it had loaded "
            f"last by then held samples {', '.join(map(str, samples))}."
        )
