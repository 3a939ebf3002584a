"""The three things that can be done about a violation: raise, record or replace.

`guard()` raises. `run` records and then raises. `run --keep-going` and `scan` note each bad
element, and replace all that they can. `FindingWriter` chooses the policy for `run` and `watch`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from .. import torch_compat
from ..checks.checker import Policy
from ..checks.requirement import Requirement
from ..checks.violation import Call, Violation
from ..context.stack import LiveFrames, is_user, may_catch_index_error
from ..data import fetcher
from ..device_assert import DeviceAssertError, IndexDeviceAssertError, stopped_op
from ..explain.investigation import Investigation, investigate
from ..explain.job_errors import JobErrors
from ..explain.lookup import JobHistory
from ..protocol.debug_log import tolerated
from ..protocol.records import Finding, HostFinding, SurveyedFinding, to_json
from ..replacing import Function, NativeReplacement, replace_function
from .session import JobProcess, Session
from .step_keeper import StepKeeper

_RAISE_INDEX_ERROR = ("class-target", "index-select", "tensor-index")
HOST_ERRORS_PER_LINE = 3  # after that the job is clearly handling them, and they are slow to study


class RaisePolicy:
    def __init__(
        self, investigate: Callable[[Violation], Investigation], host_errors: bool = False
    ) -> None:
        """With `host_errors`, a bad index into host tensors is an IndexError too, as in torch."""
        self._investigate, self._host_errors = investigate, host_errors

    def investigates(self, requirement: Requirement) -> bool:
        return True

    def handle(self, violation: Violation) -> NoReturn:
        work = self._investigate(violation)
        finding = work.finding()
        is_index = (
            self._host_errors and violation.call.on_host and finding.family in _RAISE_INDEX_ERROR
        )
        kind = IndexDeviceAssertError if is_index else DeviceAssertError
        raise kind(finding.message, json.loads(to_json(finding)), work)


class RecordPolicy:
    """Writes down the first violation, with a capsule, and lets the op through.

    Only the first, because a job that swallows the error meets it again and again.
    """

    def __init__(
        self,
        investigate: Callable[[Violation, str | None], Investigation],
        write: Callable[[Finding], None],
        capsules: str | None,
    ) -> None:
        self._investigate, self._write, self._capsules = investigate, write, capsules
        self.investigates_next = True  # until a finding is written
        self.takes_census = True

    def investigates(self, requirement: Requirement) -> bool:
        return self.investigates_next

    def handle(self, violation: Violation) -> None:
        if self.investigates(violation.requirement):
            self.record(violation)

    def record(self, violation: Violation, fatal: bool = False) -> Investigation:
        """Investigate, and write the finding if it is the first or is `fatal` to an audit."""
        is_first, self.investigates_next = self.investigates_next, False
        work = self._investigate(violation, self._capsules if is_first else None)
        work.facts.fatal = fatal
        if is_first:
            self.write_in_stages(work)
        elif fatal:
            self._write(work.finding())
        return work

    def write_in_stages(self, work: Investigation) -> None:
        """Write the finding, and again once the job's data code, which may hang, has been run."""
        self.investigates_next = False
        self._write(dataclasses.replace(work.finding(), unfinished=True))
        work.find_source()
        if self.takes_census:
            work.take_census()
        self._write(SurveyedFinding(**vars(work.finding())))


class ReplacePolicy:
    """Notes the bad elements and puts harmless ones in their place, while that means anything."""

    def note_violation(self, violation: Violation) -> None:
        raise NotImplementedError

    def investigate_last(self, violation: Violation) -> Investigation:
        """Look into a violation past which the job cannot go on."""
        raise NotImplementedError

    def obstacle(self, requirement: Requirement) -> str | None:
        """Why going on would mean nothing, if it would."""
        has_stand_in = requirement.stand_in is not None
        return None if has_stand_in else "no harmless value can stand in for this one"

    def handle(self, violation: Violation) -> Tensor:
        need = violation.requirement
        if self.obstacle(need) or need.stand_in is None:
            RaisePolicy(self.investigate_last).handle(violation)
        # In backward the forward op's bad index comes round again.
        if torch_compat.backward_pass_id() == -1:
            self.note_violation(violation)
        return need.tensor.masked_fill(need.bad, need.stand_in)


def is_on_device(call: Call, seems_on_device: Callable[[Tensor], bool | None]) -> bool | None:
    """Whether a GPU would have run the call. None where the CPU fallback cannot tell."""
    answers = [seems_on_device(tensor) for tensor in call.tensors] if call.on_host else [True]
    # An index on the host may go with a tensor on the device, but not the other way round.
    is_on_host = False in (answers[:1] if call.name.startswith(("__", "index_put")) else answers)
    return True if True in answers else False if is_on_host else None


def may_be_handled(call: Call, stack: LiveFrames, process: JobProcess) -> bool:
    """Whether the job may be expecting torch's error, which a stand-in value would keep from it."""
    return not is_on_device(call, process.seems_on_device) and may_catch_index_error(stack)


class FindingWriter:
    """What `run` and `watch` both do about a violation: write it down, and stop the op."""

    def __init__(self, session: Session, history: JobHistory) -> None:
        self._process, self._history, self._note = session.process, history, session.note
        self._capsules, self._emit = self._process.settings.run_dir or None, self._process.emit
        self.steps = StepKeeper(self._process, history, self._note)
        self.recording = RecordPolicy(self._investigate, self._write, self._capsules)
        self._errors = JobErrors(history, self._note)
        self._policy = RaisePolicy(self._record_last_finding)
        self._host_policy = RaisePolicy(self._record_host_finding, host_errors=True)
        self._host_errors: collections.Counter[object] = collections.Counter()
        self._host_capsule: list[str] = []
        self._is_unsure = False  # of the device, for the latest violation

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        """For host tensors torch raises an ordinary error, which a healthy job may be handling."""
        on_device = is_on_device(call, self._process.seems_on_device)
        self._is_unsure = on_device is None
        if on_device or (self._is_unsure and not may_catch_index_error(stack)):
            return self._policy
        frame = next(filter(is_user, stack), None)
        line = frame and (frame.f_code, frame.f_lineno)
        self._host_errors[line] += 1
        return self._host_policy if self._host_errors[line] <= HOST_ERRORS_PER_LINE else None

    def explain(self, error: BaseException, is_over: bool = True) -> None:
        """An error has ended the job, or a notebook's cell.

        That makes a finding about host tensors its crash.
        """
        fetcher.process.is_expendable |= is_over
        ours = stopped_op(error)
        if ours and is_over and fetcher.process.was_spared:  # its samples can now be loaded
            ours.investigation.run()
        elif not self.recording.investigates_next:
            return
        work = ours.investigation if ours else self._errors.investigate(error)
        if work is not None:
            self.recording.write_in_stages(work)

    def _write(self, finding: Finding) -> None:
        self._emit(self.steps.complete(finding))

    def _record_last_finding(self, violation: Violation) -> Investigation:
        fetcher.process.is_expendable |= self._process.settings.stops_at_finding
        return self.recording.record(violation)

    def _investigate(self, violation: Violation, capsules: str | None) -> Investigation:
        while capsules and self._host_capsule:  # the job went on, so that was not its crash
            with contextlib.suppress(OSError):
                os.remove(self._host_capsule.pop())
        work = investigate(violation, self._history, self._note, capsules)
        work.facts.device_unsure = self._is_unsure
        return work

    def _record_host_finding(self, violation: Violation) -> Investigation:
        work = self._investigate(violation, self._capsules)
        finding = work.finding()
        self._host_capsule = list(filter(None, (finding.pinpoint.capsule, finding.pinpoint.repro)))
        self._emit(HostFinding(**vars(finding)))
        if not isinstance(sys.exit, NativeReplacement):
            replace_function(sys, "exit", self._exit)
        return work

    def _exit(self, exit: Function, status: Any = None) -> Any:
        """A job that catches our error only to exit with a failure, as hydra does, died of it."""
        error = sys.exc_info()[1]
        if status not in (None, 0) and error is not None and stopped_op(error):
            with tolerated("look at the error that the job exits for"):
                self.explain(error)
        return exit(status)
