"""Chooses the one next step after a crash that is known only from its log."""

import re
from collections.abc import Sequence

from cudatriage import shell
from cudatriage.diagnosis.causes.engine import RankedCause
from cudatriage.diagnosis.database import Job
from cudatriage.diagnosis.from_logs.failures import Failure
from cudatriage.facts.log_facts import LogFacts
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.probe.protocol.versions import OLDEST_CHECKED_TORCH, OLDEST_PYTHON
from cudatriage.report import NextStep, Traceback

_RUN = ("cudatriage", "run", "--")
_NOTEBOOK = ("<ipython-input", "Cell In", "Input In", "ipykernel_", ".ipynb")
LATE_SECONDS, LATE_STEP = 600, 2000
_UNREACHED = ", which `cudatriage run` cannot look inside"
_IN_THE_DATA = ("label-range", "vocab-mismatch", "sequence-too-long", "bad-data")
_TEST_FILE = re.compile(r"(?:^|[/\\])(?:test_?\w*|\w+_test)\.py$")


def next_step_for(
    root: Failure,
    causes: Sequence[RankedCause],
    job: Job,
    traceback: Traceback,
    environment: dict[str, str],
    command: tuple[str, ...],
    log: LogFacts,
) -> NextStep:
    """Returns the surest way to the answer for a job of this kind, length and age."""
    best = causes[0].cause if causes else None
    if best and root.signature and not root.signature.rerun:
        return NextStep(f"{best.fix} To confirm the cause, run this:", best.check, gives_fix=True)
    if best and best.fix and causes[0].rule and not causes[0].rule.rerun:
        return NextStep(best.fix, gives_fix=True)
    if best and (stack := _out_of_reach(environment)):
        return NextStep(
            f"This job runs on {stack}. Check the likeliest cause yourself with this:",
            best.check,
        )
    goal = "the tensor, the element and the line" if root.is_assert else "the line that fails"
    if any(mark in frame.file for frame in traceback.frames for mark in _NOTEBOOK):
        return NextStep(
            f"To find {goal}, restart the kernel and run the failing code under a guard:",
            "import cudatriage\nwith cudatriage.guard():\n    ...  # the code that failed",
        )
    if chosen := _first_dead_test(log, traceback):
        return NextStep(
            f"To find {goal}, run the first test that died by itself:",
            shell.join((*_RUN, "python", "-m", "pytest", *chosen)),
        )
    if job.kind == "app":
        return NextStep(
            f"To find {goal}, start the app like this, and repeat what you did:",
            shell.join((*_RUN, *(command or ["YOUR_COMMAND"]))),
        )
    if job.kind == "server":
        graphs = job.switches.get("graphs", "Switch off any CUDA graphs of the server's own")
        return NextStep(
            f"{graphs}. To find {goal}, put this before its command, and send the same request:",
            shell.join((*_RUN, *(command or ["YOUR_SERVER_COMMAND"]))),
        )
    script = _script_of(traceback.frames)
    usual = command or (("python", script) if script else ("YOUR_COMMAND",))
    if root.is_assert and (quicker := _quicker_step(log, causes, usual)):
        return quicker
    if command:
        return NextStep(f"To find {goal}, rerun the job:", shell.join((*_RUN, *command)))
    return NextStep(
        f"To find {goal}, put `cudatriage run --` before your usual command, such as:",
        shell.join((*_RUN, *usual)),
    )


def _out_of_reach(environment: dict[str, str]) -> str | None:
    torch, python = environment.get("torch", ""), environment.get("python", "")
    if "framework" in environment and not torch:
        return f"{environment['framework']}{_UNREACHED}"
    if len(_version(torch)) == 1:  # only old file names show its age
        return f"torch {torch}, and `cudatriage run` needs 1.7 or later"
    if torch and _version(torch) < OLDEST_CHECKED_TORCH:
        return f"torch {torch}{_UNREACHED}"
    if python and _version(python) < OLDEST_PYTHON:
        return f"Python {python}{_UNREACHED}"
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _first_dead_test(log: LogFacts, traceback: Traceback) -> list[str]:
    """pytest's arguments for it. Empty where the job is no test suite."""
    if log.dead_tests:
        test = log.dead_tests[0]
        return [test] if "::" in test else ["-k", re.sub(r"\[.*", "", test).rpartition(".")[2]]
    found = _failing_test(traceback.frames)
    return [found[0], "-k", found[1]] if found else []


def _quicker_step(
    log: LogFacts, causes: Sequence[RankedCause], command: tuple[str, ...]
) -> NextStep | None:
    """Returns a way that is quicker than a plain rerun, if the crash came late and there is one."""
    step, seconds = log.progress and log.progress.step, log.seconds_run or 0
    if seconds < LATE_SECONDS and (seconds or (step or 0) < LATE_STEP):
        return None
    time = f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{seconds // 60} minutes"
    reached = [f"at step {step:,}"] if step else []
    if seconds:
        reached.append(f"after at least {time}")
    cost = f"The job died {', '.join(reached)}, and a plain rerun would take as long again."
    resume = (
        f"start from a checkpoint such as {log.checkpoint}. `cudatriage run --resume` does that "
        "for a Hugging Face Trainer or Lightning job. For another, add its own option."
    )
    if any(each.cause.id in _IN_THE_DATA for each in causes[:2]):
        otherwise = f" If that finds nothing, {resume}" if log.checkpoint else ""
        text = f"{cost} Check all of the data first, without training.{otherwise}"
        return NextStep(text, shell.join(("cudatriage", "scan", "--", *command)))
    if log.checkpoint is None:
        return None
    text = f"{cost} To save time, {resume}"
    return NextStep(text, shell.join(("cudatriage", "run", "--resume", "--", *command)))


def _script_of(frames: Sequence[Frame]) -> str | None:
    """The file that Python was given, where the traceback starts in it."""
    if any(frame.function == "_run_module_as_main" for frame in frames):
        return None  # a module of a package may not run as a file
    outermost = next((frame for frame in frames if frame.user), None)
    if outermost is None or outermost.function != "<module>":
        return None
    return outermost.file if outermost.file.endswith(".py") and outermost.file[0] != "-" else None


def _failing_test(frames: Sequence[Frame]) -> tuple[str, str] | None:
    """The file and function of the test that a runner called."""
    outermost = next((frame for frame in frames if frame.user), None)
    if outermost and outermost.function and outermost.function.startswith("test"):
        return (outermost.file, outermost.function) if _TEST_FILE.search(outermost.file) else None
    return None
