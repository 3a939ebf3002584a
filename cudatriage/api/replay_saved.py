"""`replay`: gives a fresh start of the job its saved step, or runs the op in a capsule again."""

import dataclasses
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from cudatriage import shell
from cudatriage.api.read_folder import read_run_folder, save_report
from cudatriage.api.run_job import Request, rerun
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.diagnosis.from_runs.replay_verdict import in_words, judged
from cudatriage.errors import TriageError
from cudatriage.facts.run_facts import Process
from cudatriage.probe.protocol.late_nan import STEP_PREFIX, Replay
from cudatriage.probe.protocol.records import Finding, ReplayAnswer
from cudatriage.probe.protocol.settings import Settings
from cudatriage.report import Attempt, NextStep, Report, from_plain
from cudatriage.runner.command import check_command
from cudatriage.runner.folder import RunFolder
from cudatriage.runner.probe_start import BLOCKING, answers_in, call_probe
from cudatriage.runner.record_reader import Records
from cudatriage.runner.supervisor import Limits

MOST_STEPS = 100  # for a job that never reads the loader whose batches were saved
TIMEOUT_SECONDS = 300


def replay_run(
    path: Path,
    command: tuple[str, ...],
    settings: Settings,
    database: Database,
    say: Callable[[str], None],
) -> Report:
    """With no `command`, the one that the folder records is run, in the working folder."""
    folder = RunFolder.holding(path)
    if folder is None:
        raise TriageError(f"cannot replay {path}: it is no run folder")
    saved = max(folder.path.glob(f"{STEP_PREFIX}*.pt"), key=_modified, default=None)
    if saved is None:
        raise TriageError(
            f"cannot replay {path}: it holds no saved step. One is saved only for a NaN whose "
            "origin is not known"
        )
    command = command or _recorded_command(folder, database)
    check_command(command)
    prefix = saved.name.rpartition("-")[0]  # which all the ranks of one attempt share
    first_run = _processes(folder, f"{prefix.removeprefix(STEP_PREFIX)}-")
    seeds = (process.identity.conditions.seed for process in first_run)
    settings = dataclasses.replace(
        settings,
        mode="replay",
        replay_of=str(folder.path / prefix),
        trace_from=0,
        max_steps=MOST_STEPS,
        seed=next(seeds, None),
    )
    say(f"Starting the job again, and undoing what it writes: {shell.join(command)}")
    *_, (report, _) = rerun(Request(command, settings, Limits(), database), say)
    if report.run_dir is None:
        return report
    own = RunFolder(Path(report.run_dir))
    finding, outcome = judged(_crash(first_run), _processes(own))
    return save_report(_report(report, finding, outcome, database), own.path)


def _modified(file: Path) -> float:
    return file.stat().st_mtime


def _recorded_command(folder: RunFolder, database: Database) -> tuple[str, ...]:
    """A folder that has moved may be a stranger's, and so may its command."""
    report = read_run_folder(folder.path, database)
    if report.command and report.run_dir == str(folder.path):
        return report.command
    line = f"cudatriage replay {shell.join([str(folder.path)])} -- COMMAND"
    raise TriageError(f"this folder was moved, or `env` made it, so name the job's command: {line}")


def _processes(folder: RunFolder, prefix: str = "") -> list[Process]:
    records = Records([folder.records], prefix)
    records.refresh(final=True)
    return records.processes


def _crash(processes: list[Process]) -> Finding | None:
    failed = (each for each in processes if each.finding and each.finding.pinpoint.bad_step)
    first = min(failed, key=lambda process: process.failed_at or 0.0, default=None)
    return first.finding if first else None


def _report(
    own: Report, finding: Finding | None, outcome: Replay | None, database: Database
) -> Report:
    """`own` tells of the replay as if it were any run."""
    words = in_words(outcome)
    attempts = tuple(
        dataclasses.replace(each, kind="replay", detail=words if outcome else each.detail)
        for each in own.attempts
    )
    own = dataclasses.replace(own, source="replay", attempts=attempts)
    if outcome is None:
        return dataclasses.replace(own, warnings=(words, *own.warnings))
    if finding is None:
        return dataclasses.replace(own, verdict=words, events=(), pinpoint=None, next_step=None)
    told = explain(finding, database)
    is_explained = finding.pinpoint.origin or finding.pinpoint.arrived_bad
    return dataclasses.replace(
        own,
        verdict=f"{told.verdict} {words}",
        next_step=told.next_step if is_explained else _further(outcome, own.command),
        events=told.events,
        traceback=told.traceback,
        pinpoint=told.pinpoint,
        notes=(*told.notes, *own.notes),
    )


def _further(outcome: Replay, command: tuple[str, ...]) -> NextStep:
    if outcome.verdict == "not-repeated":
        return NextStep("Run the job on another GPU. If it fails at the same step, use `run`.")
    if outcome.weights == "own":
        text = "Try `replay --resume`, for the newest checkpoint. Or keep the weights next time:"
        return NextStep(text, shell.join(["cudatriage", "watch", "--keep-weights", "--", *command]))
    line = shell.join(["cudatriage", "run", "--trace", "always", "--", *command])
    return NextStep("Only a whole rerun can tell more:", line)


def replay_capsule(capsule: Path, device: str, python: str, database: Database) -> Report:
    """Replay it under a Python that has torch, and report what came of it."""
    if not capsule.is_file():
        raise TriageError(f"cannot replay {capsule}: there is no such file")
    started = time.monotonic()
    done = _run(python, capsule, device)
    answer = _answer(done.stdout)
    if answer.element is None:
        raise TriageError(f"cannot replay {capsule}: {answer.error or _why(done, python)}")
    finding = from_plain(Finding, answer.finding)
    saved, now = ((p.value, p.bad_count, p.limit) for p in (finding.pinpoint, answer.element))
    if saved != now:
        raise TriageError(f"cannot replay {capsule}: its tensors do not match its own description")
    attempt = Attempt(
        kind="replay",
        device=answer.device,
        changes=("CUDA_LAUNCH_BLOCKING=1",) if answer.device == "cuda" else (),
        outcome="the same element failed the check",
        detail=_unchecked_result(answer, done.returncode),
        processes_probed=1,
        seconds=round(time.monotonic() - started, 1),
    )
    report = explain(finding, database)
    return dataclasses.replace(
        report,
        source="replay",
        inputs=(str(capsule),),
        pinpoint=dataclasses.replace(finding.pinpoint, capsule=str(capsule)),
        attempts=(attempt,),
        environment={"torch": answer.torch},
    )


def _run(python: str, capsule: Path, device: str) -> subprocess.CompletedProcess[str]:
    try:
        return call_probe(
            python, "capsule.replayer", [str(capsule), device], BLOCKING, TIMEOUT_SECONDS
        )
    except OSError as error:
        raise TriageError(f"cannot start {python}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise TriageError(f"the replay did not end within {TIMEOUT_SECONDS} s") from None


def _answer(output: str) -> ReplayAnswer:
    return from_plain(ReplayAnswer, next(reversed(answers_in(output)), {}))


def _why(done: subprocess.CompletedProcess[str], python: str) -> str:
    if "No module named 'torch'" in done.stderr:
        return f"{python} has no torch. Name an interpreter that has it with --python"
    last_line = done.stderr.strip().rpartition("\n")[2]
    return f"{python} ended with status {done.returncode}: {last_line or 'it printed nothing'}"


def _unchecked_result(answer: ReplayAnswer, status: int) -> str:
    if not answer.launched:
        return (
            "Unchecked, the op killed the process." if status else "The op was too large to launch."
        )
    if answer.launch_error is None:
        return f"Unchecked, torch lets this input pass in silence on {answer.device}."
    return f"Unchecked, torch itself says: {answer.launch_error}"
