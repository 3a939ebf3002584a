"""`run`, `scan` and `watch`: attempt after attempt, with the report saved after each."""

import contextlib
import dataclasses
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cudatriage.api.read_folder import (
    offering_replay,
    quote_source_lines,
    report_of,
    save_report,
    with_output,
)
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.file_notes import with_files
from cudatriage.diagnosis.from_runs.original_log import compared, lateness, not_resumed
from cudatriage.diagnosis.from_runs.run_report import UNUSABLE_WEIGHTS, Judgement, judge
from cudatriage.diagnosis.from_runs.scan_report import scan_status
from cudatriage.facts.run_facts import AttemptResult, Ending
from cudatriage.probe.protocol.settings import Settings
from cudatriage.report import NextStep, Report
from cudatriage.runner.attempt import RunContext, run_attempt
from cudatriage.runner.attempt_files import touched_files, upload_in
from cudatriage.runner.cleanup import CleanupProcess
from cudatriage.runner.command import own_resume_option, rerun_line
from cudatriage.runner.folder import DEFAULT_PARENT, RunFolder
from cudatriage.runner.planning import AttemptPlan, JobInput, plan_next_attempt
from cudatriage.runner.record_reader import Records
from cudatriage.runner.signals import Signals
from cudatriage.runner.supervisor import TICK_SECONDS, Limits, exit_status, launch

TIMED_OUT, OWN_FAILURE = 124, 125


@dataclass(frozen=True)
class Request:
    command: tuple[str, ...]
    settings: Settings  # the user's choices; where and when is filled in here
    limits: Limits
    database: Database
    trace: str = "auto"
    run_dir: Path | None = None
    original: Report | None = None  # the reading of --log
    crash_logs: Sequence[Path] = ()


def launched(settings: Settings, folder: RunFolder) -> Settings:
    """The user's choices, made ready for one launch."""
    needs_seed = settings.seed is None and not settings.is_hands_off
    return dataclasses.replace(
        settings,
        run_dir=str(folder.path),
        launch=secrets.token_hex(4),
        seed=secrets.randbelow(1_000_000) if needs_seed else settings.seed,
    )


def rerun(request: Request, say: Callable[[str], None]) -> Iterator[tuple[Report, int]]:
    """The report and exit status so far, after each attempt."""
    late = lateness(request.original) if request.original and not request.settings.resume else None
    unusable = UNUSABLE_WEIGHTS if request.settings.keep_going else None
    with (
        CleanupProcess("cudatriage.api.after_kill") as cleanup,
        Signals() as signals,
        _spare_folder() as spare,
    ):
        folder, startup, troubles = _prepare_folder(request.run_dir, spare)
        for text in filter(None, [unusable, *troubles, late]):
            say(text)
        limits = asked = dataclasses.replace(request.limits, keep_going=request.settings.keep_going)
        context = RunContext(request.command, folder, startup, signals, cleanup, request.crash_logs)
        settings = dataclasses.replace(
            launched(request.settings, folder), supervised=True, spare_dir=spare
        )
        attempts: list[AttemptResult] = []
        job_input = JobInput()
        while True:
            result, output = run_attempt(context, settings, limits)
            attempts.append(with_output(result, [output.path], request.database, output.unsaved))
            quote_source_lines(attempts[-1])
            judgement = judge(attempts, request.database)
            plan = (
                None
                if settings.mode != "run"
                else plan_next_attempt(
                    result, judgement.open_crash, settings, request.trace, job_input.was_used_up()
                )
            )
            if plan and (upload := upload_in(request.command)):
                plan = dataclasses.replace(plan, obstacle=f"{upload}, so leave out the wrapper")
            report = _report(request, judgement, plan, folder, troubles)
            report = offering_replay(report, folder.path)
            report = with_files(
                report, touched_files(folder.path, settings.launch), str(folder.path)
            )
            status = _scan_status(report) if settings.mode == "scan" else _status(judgement)
            yield save_report(report, folder.path), status
            if plan is None or plan.obstacle or signals.last:
                return
            say(report.verdict)
            say(
                f"Starting a {plan.kind} attempt to {plan.purpose}. Ctrl-C keeps the result so far."
            )
            settings = plan.settings
            limits = asked.within(plan.seconds)
            job_input.rewind()


def _prepare_folder(
    wanted: Path | None, spare: str | None
) -> tuple[RunFolder, Path | None, list[str]]:
    """The run folder, the probe's place in it, and what went wrong on the way."""
    try:
        folder = RunFolder.at(wanted) if wanted else RunFolder.fresh(Path(DEFAULT_PARENT))
        return folder, folder.install_probe(spare), []
    except OSError as error:
        trouble = f"Cannot write {wanted or DEFAULT_PARENT}: {error.strerror}."
    try:
        folder = RunFolder.at(Path(tempfile.mkdtemp(prefix="cudatriage-")))
        return folder, folder.install_probe(), [f"{trouble} The run folder is {folder.path}."]
    except OSError:
        return RunFolder(Path(os.devnull)), None, [f"{trouble} The job runs without the probe."]


@contextlib.contextmanager
def _spare_folder() -> Iterator[str | None]:
    """Somewhere for the records if the disk fills up: in memory, where the system offers that."""
    with contextlib.ExitStack() as stack:
        for parent in ("/dev/shm", None):
            with contextlib.suppress(OSError):
                spare = tempfile.TemporaryDirectory("", "cudatriage-", parent, True)
                folder = stack.enter_context(spare)
                break
        else:
            folder = None
        yield folder


def _report(
    request: Request,
    judgement: Judgement,
    plan: AttemptPlan | None,
    folder: RunFolder,
    troubles: list[str],
) -> Report:
    rerun_with = rerun_line(request.command)
    report = report_of(judgement, request.command, request.database)
    if request.settings.resume and not any(p.resumed for p in judgement.attempts[0].processes):
        troubles = [*troubles, not_resumed(own_resume_option(request.command))]
    if request.original is not None:
        report = compared(
            report,
            request.original,
            judgement.best,
            judgement.attempts[0],
            rerun_with,
            request.database,
        )
    if plan is not None and plan.obstacle:
        text = f"A {plan.kind} attempt could {plan.purpose}. None was started: {plan.obstacle}."
        command = rerun_with(plan.options)
        if report.pinpoint is None:
            report = dataclasses.replace(report, next_step=NextStep(text, command))
        else:
            report = dataclasses.replace(report, notes=(f"{text} Run: {command}", *report.notes))
    return dataclasses.replace(
        report,
        run_dir=str(folder.path) if folder.path.is_dir() else None,
        warnings=(*report.warnings, *troubles),
    )


def _scan_status(report: Report) -> int:
    status = scan_status(report)
    return OWN_FAILURE if status is None else status


def _status(judgement: Judgement) -> int:
    """That of the first attempt, which is the run that the user asked for."""
    ending = judgement.attempts[0].ending
    assert ending is not None
    found = judgement.best is not None
    if ending.stopped_for is None:
        return ending.status or int(found)
    if ending.stopped_for in ("finding", "max-steps"):
        return int(found or ending.stopped_for == "finding")
    return TIMED_OUT if ending.stopped_for in ("timeout", "stall") else OWN_FAILURE


def join(command: tuple[str, ...], outer: Settings, database: Database) -> tuple[Report, int]:
    """A `run` inside a `run`, whose probe and supervisor already cover the command.

    The report covers the processes that started meanwhile.
    """
    began = time.time()
    with Signals() as signals:
        job = launch(command)
        while job.poll() is None:
            time.sleep(TICK_SECONDS)
            for number in signals.for_us_alone():
                job.send_signal(number)
    records = Records.of(outer)
    records.refresh(final=True)
    processes = tuple(process for process in records.processes if process.started >= began)
    ending = Ending(exit_status(job.returncode), round(time.time() - began, 2))
    result = with_output(AttemptResult(processes, outer.conditions, ending), [], database)
    report = report_of(judge([result], database), command, database)
    return report, ending.status or int(bool(report.events))
