"""What, if anything, an attempt failed of, and in which process."""

from __future__ import annotations

import functools
import re
import signal
from dataclasses import dataclass

from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_logs.failures import find_failures
from cudatriage.diagnosis.from_logs.log_report import diagnose
from cudatriage.diagnosis.from_runs.finding_report import (
    explain,
    explain_native_crash,
    failed_alike,
)
from cudatriage.facts.run_facts import AttemptResult, Process, first_to_fail
from cudatriage.probe.protocol.records import Finding
from cudatriage.report import Report

# After any other the device is unusable, and a CPU attempt might name the op.
NOT_DEVICE_FAULTS = ("segfault", "out-of-memory", "collective-timeout")
FROM_DEVICE = re.compile(r"CUDA|HIP|CUBLAS|CUDNN|cuDNN|device-side")
NAMES_NO_OP = (
    "other-assert",
    "assert-unknown",
    "illegal-access",
    "other-cuda-error",
    "compiled-index",
)


@dataclass(frozen=True)
class Crash:
    """A crash of one of our families."""

    attempt: AttemptResult
    report: Report
    process: Process | None = None
    finding: Finding | None = None

    @property
    def family(self) -> str:
        return self.report.events[0].family

    @property
    def is_device_fault(self) -> bool:
        """The GPU tripped, and no check saw it coming."""
        return self.finding is None and self.attempt.on_gpu and self.family not in NOT_DEVICE_FAULTS

    @property
    def step(self) -> int:
        if self.finding is not None and self.finding.pinpoint.step is not None:
            return self.finding.pinpoint.step
        return self.process.steps if self.process else self.attempt.steps

    @property
    def trace_from(self) -> int | None:
        """The step from which a trace attempt could add an origin or a sample."""
        if self.finding is not None:
            return self.finding.trace_from
        if self.family != "segfault" or self.process is None:
            return None
        suspect = self.process.suspect
        if suspect is not None and suspect.trace_from is not None:
            return suspect.trace_from
        return max(0, self.step - 1)

    def is_like(self, other: Crash) -> bool:
        if self.finding is not None and other.finding is not None:
            return failed_alike(self.finding, other.finding)
        places = (self.report.traceback.user_frame, other.report.traceback.user_frame)
        lines = {place and (place.file, place.line) for place in places}
        return self.family == other.family and self.step == other.step and len(lines) == 1

    def explains(self, fault: Crash) -> bool:
        """Whether this finding on the CPU is the one behind a fault on the device.

        The CPU draws other random numbers, so it may meet the same fault at another step.
        """
        if self.finding is None:
            return False
        place = fault.report.traceback.user_frame
        if place is not None and fault.report.traceback.misleading is False:
            return any((f.file, f.line) == (place.file, place.line) for f in self.finding.frames)
        is_near = 0 <= fault.step - self.step <= 1  # a late error can surface in the next step
        return self.family == fault.family or (fault.family in NAMES_NO_OP and is_near)


def read_output(attempt: AttemptResult, database: Database) -> Report:
    """The diagnosis of what the job printed."""
    status = attempt.ending.status if attempt.ending else 0
    killed_by = signal.Signals(status - 128) if status - 128 in set(signal.Signals) else None
    read = functools.partial(
        diagnose, database=database, blocked=attempt.launches_blocked, killed_by=killed_by
    )
    report = read(attempt.output)
    if attempt.uncaught and not (report.events and report.traceback.frames):
        return read([*attempt.output, attempt.uncaught])  # the job sent its errors somewhere else
    return report


def crashes_in(attempt: AttemptResult, output: Report, database: Database) -> list[Crash]:
    """Each process's finding, the root one first; failing that, the crash in the output."""
    audited = attempt.conditions.keep_going
    found = [
        Crash(attempt, explain(p.finding, database, attempt.output, audited), p, p.finding)
        for p in _root_first(attempt)[:64]
        if p.finding is not None
    ]
    crash = None if found else _crash_in_output(attempt, output, database)
    return [crash] if crash else found


def _root_first(attempt: AttemptResult) -> list[Process]:
    """Sorts those with a finding by time, but first the rank that traced a NaN that all met."""
    timed = sorted(
        ((p, p.finding.pinpoint) for p in attempt.processes if p.finding is not None),
        key=lambda pair: pair[0].failed_at or 0.0,
    )
    for place, (_, pinpoint) in enumerate(timed):
        traced = pinpoint.origin is not None or pinpoint.sample is not None
        if traced and pinpoint.step == timed[0][1].step:
            timed.insert(0, timed.pop(place))
            break
    return [process for process, _ in timed]


def fallbacks_fault(attempt: AttemptResult) -> str | None:
    process = first_to_fail(attempt.processes)
    return process.exception.fallback if process and process.exception else None


def _crash_in_output(attempt: AttemptResult, log: Report, database: Database) -> Crash | None:
    process = first_to_fail(attempt.processes)
    if not log.events or fallbacks_fault(attempt) or not _counts(attempt, log, process, database):
        return None
    if log.events[0].family == "segfault":
        suspect = process.suspect if process else None
        # Under `watch`, the count on record may be some seconds old.
        step = process.steps if process and attempt.conditions.mode != "watch" else None
        report = explain_native_crash(log, suspect, step, database)
        return Crash(attempt, report, process)
    return Crash(attempt, log, process)


def _counts(
    attempt: AttemptResult, log: Report, process: Process | None, database: Database
) -> bool:
    """Whether the printed error is a crash, and not one that the job handled or mentioned."""
    ending, event = attempt.ending, log.events[0]
    from_device = event.condition is not None or bool(FROM_DEVICE.search(event.message or ""))
    if ending is None:
        succeeded = (
            process is None and bool(attempt.workers) and all(p.exited for p in attempt.workers)
        )
    else:
        succeeded = process is None and (ending.status == 0 or ending.stopped_for is not None)
    died_of_crash = attempt.uncaught and find_failures([attempt.uncaught], database, None)
    died_otherwise = bool(
        process and process.exception and not died_of_crash and not process.lost_a_peer
    )
    if succeeded or died_otherwise:  # but a fault on the device cannot be handled, only hidden
        return from_device and attempt.device != "cpu" and event.family not in NOT_DEVICE_FAULTS
    if from_device or event.family in NOT_DEVICE_FAULTS:
        return True
    # What is left is torch's own error about a host tensor. It stands for a device assertion
    # only where the host stands for the device, and never in dataset code.
    return not attempt.on_gpu and not any(_in_loader(f.file) for f in log.traceback.frames)


def _in_loader(file: str) -> bool:
    return "torch/utils/data/" in file.replace("\\", "/")
