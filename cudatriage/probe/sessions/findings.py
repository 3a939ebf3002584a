"""What `run` and `watch` both do about a violation: write it down, and stop the op."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..checks.checker import Policy
from ..checks.violation import Call, Violation
from ..context.stack import LiveFrames, is_user, may_catch_index_error
from ..data import fetcher
from ..device_assert import stopped_op
from ..explain.investigation import Investigation, investigate
from ..explain.job_errors import JobErrors
from ..explain.lookup import JobHistory
from ..protocol.debug_log import tolerated
from ..protocol.records import Finding, HostFinding
from ..replacing import Function, NativeReplacement, replace_function
from .policies import RaisePolicy, RecordPolicy
from .session import JobProcess, Session
from .step_keeper import StepKeeper

HOST_ERRORS_PER_LINE = 3  # after that the job is clearly handling them, and they are slow to study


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
