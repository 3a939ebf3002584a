"""Adds to an attempt's result the facts in what the job printed, and in how it died."""

import contextlib
import dataclasses
import linecache
from collections.abc import Sequence
from pathlib import Path

from cudatriage.api.read_logs import gather
from cudatriage.diagnosis.database import Database
from cudatriage.errors import TriageError
from cudatriage.facts.log_facts import LogFacts, SavedReport
from cudatriage.facts.run_facts import AttemptResult, first_to_fail
from cudatriage.logs.input.sources import Source, open_log
from cudatriage.probe.protocol.pinpoint import Frame


def with_output(
    attempt: AttemptResult, files: Sequence[Path], database: Database, unsaved: bytes = b""
) -> AttemptResult:
    """`unsaved` is output that is in none of the `files`."""
    printed = _read([open_log(path) for path in files if path.is_file()], database)
    # Hydra and pytest, say, catch the error, print it, and exit with a status of their own.
    stacks = (stack for log in printed for stack in log.stacks)
    if not (attempt.ending and attempt.ending.status == 0) and any(
        "DeviceAssertError" in (s.exception or "") for s in stacks
    ):
        for process in (process for process in attempt.processes if not process.exception):
            process.died_of_host_finding()
    culprit = first_to_fail(attempt.processes)
    dump = culprit.crash_dump.encode() if culprit else b""
    printed += _read([Source("recorded", iter([t])) for t in (unsaved, dump) if t], database)
    error = culprit.exception if culprit and not culprit.finding else None
    texts = [Source("recorded", iter([error.text.encode(errors="replace")]))] if error else []
    uncaught = next(iter(_read(texts, database)), None)
    return dataclasses.replace(attempt, output=tuple(printed), uncaught=uncaught)


def _read(sources: list[Source], database: Database) -> list[LogFacts]:
    """Never fails for a bad log: the probe's records stand without it."""
    with contextlib.suppress(TriageError, OSError):
        logs = gather(sources, database, any_may_lead=True)
        return [] if isinstance(logs, SavedReport) else [log for log in logs if not log.empty]
    return []


def quote_source_lines(attempt: AttemptResult) -> None:
    """A crash dump names lines but does not quote them. The job has just run, so they are there."""

    def quoted(frame: Frame) -> Frame:
        line = linecache.getline(frame.file, frame.line).strip() if frame.user else None
        return dataclasses.replace(frame, code=frame.code or line or None)

    for stack in (stack for log in attempt.output for stack in log.stacks):
        stack.frames = list(map(quoted, stack.frames))
