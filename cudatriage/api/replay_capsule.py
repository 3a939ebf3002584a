"""Replays a capsule under a Python that has torch, and reports what came of it."""

import dataclasses
import subprocess
import time
from pathlib import Path

from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.errors import TriageError
from cudatriage.probe.protocol.records import Finding, ReplayAnswer
from cudatriage.report import Attempt, Report, from_plain
from cudatriage.runner.probe_start import BLOCKING, answers_in, call_probe

TIMEOUT_SECONDS = 300


def replay(capsule: Path, device: str, python: str, database: Database) -> Report:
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
