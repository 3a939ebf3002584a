"""`cudatriage.watch()`: as `cudatriage watch`, for a process that has already started."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import sys
from typing import Any

from cudatriage import views
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.probe.protocol.records import Caution, Record, SurveyedFinding
from cudatriage.probe.protocol.settings import Settings


@functools.cache
def watch() -> None:
    """From now on, explain a device-side assert when it ends the script or a notebook's cell.

    Call it once, before the job's loop. The report goes to standard error, and no file is written.
    """
    if "_cudatriage_probe" in sys.modules:  # the command has done this already
        return
    from cudatriage.probe.sessions.session import JobProcess
    from cudatriage.probe.sessions.watch_session import WatchSession
    from cudatriage.probe.startup import device

    records: list[Record] = []
    process = JobProcess(
        Settings.for_watching("auto"), records.append, device.accelerator() is None
    )
    session = WatchSession(process)
    atexit.register(_show, records)  # before the session's own, so that it runs after
    session.start()

    def after_cell(result: Any) -> None:
        if result.error_in_exec is not None:
            session.explain(result.error_in_exec, is_over=False)
        _show(records)
        session.findings.recording.investigates_next = True

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sys.excepthook":  # libraries replace the hook itself freely
            session.explain(arguments[2])

    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if shell:
        shell.events.register("post_run_cell", after_cell)
    else:
        sys.addaudithook(audit)


def _show(records: list[Record]) -> None:
    for record in records:
        if isinstance(record, SurveyedFinding):
            report = dataclasses.replace(explain(record, signature_files.load()), source="watch")
            views.show(report, "text", False, sys.stderr)
        elif isinstance(record, Caution):
            print(f"cudatriage: {views.printable(record.text)}", file=sys.stderr)
    records.clear()
