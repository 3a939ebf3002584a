"""The policy on a scan's real steps: note what failed, and put a harmless value in its place."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..checks.requirement import Requirement
from ..checks.violation import Violation
from ..context.stack import job_stack
from ..data import datasets, fetcher
from ..data.sample_reads import source_to_list
from ..explain.investigation import Investigation, investigate
from ..explain.lookup import JobHistory
from ..history.field_ranges import field_kind, field_name
from ..history.op_log import Lineage
from ..protocol.pinpoint import SampleSource
from ..protocol.records import Caution, Record, ScanFinding
from ..protocol.scan_results import BadSample, FieldCheck
from ..sessions.policies import ReplacePolicy
from ..tensors import first_true, number, whole_storage
from .hollow import made_up_values
from .no_weights import Weights
from .recordings import BatchFollower, Recording

MOST_FINDINGS = 6


class RealStepPolicy(ReplacePolicy):
    def __init__(
        self,
        follower: BatchFollower,
        weights: Weights,
        history: JobHistory,
        emit: Callable[[Record], None],
        note: Callable[[str], None],
    ) -> None:
        self._follower, self._history, self._emit, self._note = follower, history, emit, note
        self._weights = weights
        self._places: set[Any] = set()

    def handle(self, violation: Violation) -> Tensor:
        need = violation.requirement
        if self._is_made_up(violation):
            return made_up_values.add(need.tensor.masked_fill(need.bad, need.stand_in or 0))
        is_mask = violation.call.name.startswith("masked_scatter")
        if is_mask and self._follower.was_computed(need.tensor):
            self.note_violation(violation)
            # A mask with no places always fits. It is changed in place, as backward has saved it.
            whole_storage(need.tensor).data.zero_()
            return need.tensor
        return super().handle(violation)

    def _is_made_up(self, violation: Violation) -> bool:
        if not self._weights.are_dropped:
            return False
        batch = self._follower.lineage(violation.requirement.tensor).batch or self._follower.latest
        is_void = self._weights.voids(violation.call, violation.requirement, job_stack())
        return is_void or bool(batch and batch.owner.is_made_up)

    def investigates(self, requirement: Requirement) -> bool:
        return len(self._places) < MOST_FINDINGS

    def investigate_last(self, violation: Violation) -> Investigation:
        self.note_violation(violation)
        return investigate(violation, self._history, self._note, None)

    def note_violation(self, violation: Violation) -> None:
        need, site = violation.requirement, violation.site
        lineage = self._follower.lineage(need.tensor)
        recording = lineage.batch or self._follower.batch_in_use(job_stack())
        if recording and recording.trial and (recording.failed or recording.trial.kind):
            recording.failed = True
            return
        trial = recording.trial if recording else None
        if trial and trial.last_batch:
            size, trial = len(trial.last_batch), None
            self._emit(Caution(f"A step failed on a loader's short last batch, of size {size}."))
        check, source = -1, None
        if recording and trial:
            check, source = _add_trials_failure(recording, violation, lineage)
        if recording is not None:
            recording.failed = True
        place = (site.user_frame, violation.call.name, trial is None)
        # A NaN from the weights is what is left of a bad sample that we let through.
        is_after_effect = lineage.is_opaque and self._history.training.non_finite_since is not None
        if place in self._places or is_after_effect or not self.investigates(need):
            return
        self._places.add(place)
        finding = investigate(violation, self._history, self._note, None).finding()
        if recording and trial:
            found = datasets.with_sample(
                finding.pinpoint, recording.owner.parts.dataset, trial.index
            )
            finding = dataclasses.replace(
                finding, pinpoint=dataclasses.replace(found, source=source)
            )
        self._emit(
            ScanFinding(recording.owner.status.loader if recording else None, check, finding)
        )


def _add_trials_failure(
    recording: Recording, violation: Violation, lineage: Lineage
) -> tuple[int, SampleSource | None]:
    """Lists the sample that was tried, and the others with its value if that is what failed.

    Gives the check's number, and the source of the sample that was tried.
    """
    scan, trial, need = recording.owner, recording.trial, violation.requirement
    frame, op, checks = violation.site.user_frame, violation.call.name, scan.status.checks
    alike = (
        n for n, each in enumerate(checks) if (each.site, each.op, each.exact) == (frame, op, False)
    )
    position, unusual = next(alike, len(checks)), trial.unusual
    # The unusual value may only have chosen a branch, as a task's number does.
    read = {field_kind(path) for _, path in lineage.carried} or {unusual.path}
    is_its_value = unusual.path in read and not (unusual.is_width or type(unusual.value) is str)
    if position == len(checks):
        fields = tuple(sorted(map(field_name, read)))
        checks.append(FieldCheck(fields, op, frame, need.needs, False))
    value = None if need.total is not None else number(need.tensor[first_true(need.bad)].item())
    trials, dataset = trial.trials, scan.parts.dataset

    def listed() -> list[BadSample]:
        others = list(trials.holders(unusual)) if is_its_value else []
        return [
            BadSample(
                i, position, value, 1, None, i in others, source_to_list(dataset, i, need.family)
            )
            for i in (trial.index, *others)
        ]

    rows = [BadSample(trial.index, position, value, 1)]
    with contextlib.suppress(fetcher.CannotFetch):
        rows = fetcher.run(listed, needs_this_process=trials.needs_this_process)
    scan.add_rows(rows)
    scan.report()
    return int(position), rows[0].source
