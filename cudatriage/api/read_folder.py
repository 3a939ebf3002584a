"""Makes one report from attempts, whether just made or read back from anyone's run folder."""

import contextlib
import dataclasses
import linecache
import os
from collections.abc import Sequence
from pathlib import Path

from cudatriage import shell, views
from cudatriage.api.read_logs import gather
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.file_notes import with_files
from cudatriage.diagnosis.from_runs.outcome import attempt_row
from cudatriage.diagnosis.from_runs.run_report import Judgement, judge, summarize
from cudatriage.diagnosis.from_runs.scan_report import with_scan
from cudatriage.errors import TriageError
from cudatriage.facts.log_facts import LogFacts, SavedReport
from cudatriage.facts.run_facts import AttemptResult, Process, first_to_fail
from cudatriage.files import write_atomically
from cudatriage.logs.input.sources import Source, open_log
from cudatriage.probe.protocol import debug_log
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.probe.protocol.settings import Conditions
from cudatriage.report import NextStep, Report
from cudatriage.runner.attempt_files import touched_files
from cudatriage.runner.command import own_resume_option, rerun_line
from cudatriage.runner.folder import OWN_NAMES, RunFolder
from cudatriage.runner.record_reader import (
    JobStart,
    Records,
    job_starts,
    mark_running,
    reasons_unprobed,
)

LOG_SUFFIXES = {".log", ".out", ".err"}
LOG_DEPTH = 4  # torchrun's --log-dir goes three folders down
CLOCK_SKEW = 60
MAX_OTHER_STARTS = 20


def save_report(report: Report, folder: Path) -> Report:
    """Keep the report in its run folder. Returns it with a warning if that failed."""
    try:
        write_atomically(folder / "report.json", report.to_json())
        write_atomically(folder / "report.html", views.render(report, "html"))
    except OSError as error:
        warning = f"The report could not be saved in the run folder: {error.strerror}."
        return dataclasses.replace(report, warnings=(*report.warnings, warning), run_dir=None)
    return report


def report_of(judgement: Judgement, command: tuple[str, ...], database: Database) -> Report:
    """Put together the report of some attempts, just made or read back from their records."""
    rerun_with, first = rerun_line(command), judgement.attempts[0]
    report = summarize(judgement, rerun_with)
    if first.conditions.mode == "scan":
        report = with_scan(report, first, database, rerun_with, own_resume_option(command))
    report = dataclasses.replace(report, command=command)
    return dataclasses.replace(report, next_step=_offering_fix(report))


def offering_replay(report: Report, folder: Path) -> Report:
    """Make `replay` the next step, where the folder holds the step that made a NaN."""
    bad = report.pinpoint and report.pinpoint.bad_step
    if not bad or not bad.can_replay:
        return report
    cause = next((c for event in report.events[:1] for c in event.causes if c.evidence), None)
    fix = f"{cause.fix} " if cause and cause.fix and "cudatriage run" not in cause.fix else ""
    text = f"{fix}To find where the NaN was born, repeat just the bad step, from this directory:"
    job = [] if report.run_dir else ["--", *(report.command or ["COMMAND"])]
    line = shell.join(["cudatriage", "replay", str(folder), *job])
    return dataclasses.replace(report, next_step=NextStep(text, line, gives_fix=True))


def _offering_fix(report: Report) -> NextStep | None:
    """The next step, with the command for `fix` where there is a change that it can try."""
    step, cause = report.next_step, next((c for e in report.events[:1] for c in e.causes), None)
    changes = cause.changes if cause and not cause.open_question else ()
    if step is None or step.command or not report.command or not changes:
        return step
    from cudatriage.patches.writers import can_be_written  # late, as few reports get this far

    if not any(can_be_written(each, report) for each in changes):
        return step
    text = f"{step.text} To have a change tried on copies of your files, run:"
    return NextStep(text, shell.join(["cudatriage", "fix", "--", *report.command]), gives_fix=True)


def read_run_folder(path: Path, database: Database | None = None) -> Report:
    """Makes the report of a run folder, or of one job's folder among its records."""
    database = database or signature_files.load()
    folder = RunFolder.holding(path) or RunFolder(path)
    folder.check_format()
    whole = folder.path == Path(os.path.abspath(path))
    records = Records([folder.records if whole else path])
    records.refresh(final=True)
    processes = records.processes
    damage = []
    if whole and _saved_report_covers(folder, processes):
        try:
            return Report.from_json((folder.path / "report.json").read_bytes())
        except TriageError as error:
            damage.append(
                f"This report was rebuilt from the records, as report.json cannot be read: {error}."
            )
    mark_running(processes)
    everyone = job_starts(processes)
    chosen = max(everyone, key=_interest, default=None)
    logs = _logs(folder, chosen, alone=whole and len(everyone) < 2)
    attempts = _attempts(folder, chosen, logs, database)
    command = _command(attempts[0])
    report = report_of(judge(attempts, database), command, database)
    notes, warnings = damage + records.notes(), reasons_unprobed(folder.records)
    if chosen is not None and len(everyone) > 1:
        warnings.append(_which_start(chosen, everyone))
        notes += _other_starts(chosen, everyone, folder, database)
    report = dataclasses.replace(
        report,
        inputs=(str(path),),
        notes=(*report.notes, *notes),
        warnings=(*report.warnings, *warnings),
    )
    report = offering_replay(report, folder.path)
    return with_files(report, touched_files(folder.path), str(folder.path))


def _saved_report_covers(folder: RunFolder, processes: Sequence[Process]) -> bool:
    """Whether the saved report is of all the records. It then knows more than they do."""
    launches = {process.identity.launch for process in processes}
    launches |= {log.name.partition("-")[0] for log in folder.output.glob("*.log")}
    with contextlib.suppress(OSError):
        saved_at = (folder.path / "report.json").stat().st_mtime
        return len(launches) == 1 and all(process.started <= saved_at for process in processes)
    return False


def _interest(start: JobStart) -> tuple[bool, bool, float]:
    """The latest pinpoint, or else the latest failure, or else the latest of all."""
    found = any(process.finding or process.crash_dump for process in start.attempts[0])
    return found, first_to_fail(start.attempts[0]) is not None, start.started


def _logs(folder: RunFolder, start: JobStart | None, alone: bool) -> list[Path]:
    """The user's logs in the folder that can only be this start's."""
    found = []
    for parent, folders, names in os.walk(folder.path):
        depth = len(Path(parent).relative_to(folder.path).parts)
        folders[:] = [name for name in folders if name not in OWN_NAMES and depth < LOG_DEPTH]
        suffixes = LOG_SUFFIXES if depth else LOG_SUFFIXES | {".txt"}
        paths = (Path(parent, name) for name in sorted(names))
        paths = (path for path in paths if path != folder.path / debug_log.FILE_NAME)
        found += [path for path in paths if suffixes & set(path.suffixes) and path.is_file()]
    if start is None:
        return found
    since = start.started - CLOCK_SKEW
    return [p for p in found if p.stat().st_mtime >= since and (alone or start.owns_log(p.name))]


def _attempts(
    folder: RunFolder, start: JobStart | None, logs: list[Path], database: Database
) -> list[AttemptResult]:
    if start is None:
        return [with_output(AttemptResult((), Conditions()), logs, database)]
    attempts: list[AttemptResult] = []
    for processes in start.attempts:
        keys = {f"{process.identity.launch}-{process.identity.attempt}" for process in processes}
        saved = [path for path in sorted(folder.output.glob("*.log")) if path.stem in keys]
        texts = saved if attempts else [*saved, *logs]
        # Several launches are several nodes, and no one of their endings is the job's.
        ending = folder.saved_ending(keys.pop()) if len(keys) == 1 and start.only else None
        result = AttemptResult(processes, processes[0].identity.conditions, ending)
        attempts.append(with_output(result, texts, database))
    return attempts


def _command(attempt: AttemptResult) -> tuple[str, ...]:
    """Returns the command of a job of one process. A rank's own would not start the job."""
    return attempt.workers[0].identity.command if attempt.workers and attempt.world_size < 2 else ()


def _which_start(chosen: JobStart, everyone: Sequence[JobStart]) -> str:
    later = sum(start.started > chosen.started for start in everyone)
    after = f" {later} started after it." if later else ""
    return f"This folder holds {len(everyone)} runs, and this report is of {chosen.title}.{after}"


def _other_starts(
    chosen: JobStart, everyone: Sequence[JobStart], folder: RunFolder, database: Database
) -> list[str]:
    others = sorted(
        (start for start in everyone if start is not chosen), key=_interest, reverse=True
    )
    notes = []
    for start in others[:MAX_OTHER_STARTS]:
        first = _attempts(folder, start, [], database)[0]
        row = attempt_row(first, judge([first], database).best)
        notes.append(f"Also here, {start.title}: {row.detail}")
    if any(start.job != chosen.job for start in others):
        notes.append(f"To read one job alone, name its folder in {folder.records}.")
    return notes


def with_output(
    attempt: AttemptResult, files: Sequence[Path], database: Database, unsaved: bytes = b""
) -> AttemptResult:
    """Adds the facts in what the job printed. `unsaved` is output that no file holds."""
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
    """Reads the logs, or none if one is bad, as the probe's records stand without them."""
    with contextlib.suppress(TriageError, OSError):
        logs = gather(sources, database, any_may_lead=True)
        return [] if isinstance(logs, SavedReport) else [log for log in logs if not log.empty]
    return []


def quote_source_lines(attempt: AttemptResult) -> None:
    """Adds the source to the frames of a crash dump, which names lines but quotes none."""

    def quoted(frame: Frame) -> Frame:
        line = linecache.getline(frame.file, frame.line).strip() if frame.user else None
        return dataclasses.replace(frame, code=frame.code or line or None)

    for stack in (stack for log in attempt.output for stack in log.stacks):
        stack.frames = list(map(quoted, stack.frames))
