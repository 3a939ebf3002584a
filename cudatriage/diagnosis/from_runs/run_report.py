"""One report from all the attempts on a job."""

import dataclasses
from collections.abc import Callable, Sequence

from cudatriage.diagnosis.causes.cause_facts import short_place
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.audit_totals import audit_totals
from cudatriage.diagnosis.from_runs.crashes import Crash, crashes_in, read_output
from cudatriage.diagnosis.from_runs.outcome import (
    advice,
    attempt_row,
    halt_of,
    outcome,
    rank_table,
    unique,
)
from cudatriage.facts.run_facts import AttemptResult, OpenCrash, first_to_fail
from cudatriage.report import Event, NextStep, Report

UNUSABLE_WEIGHTS = (
    "With --keep-going, bad values are replaced so that the job can go on. Do not use the weights "
    "from this run."
)
NOT_PROBED = "No process was probed, so nothing was checked. This does not mean there is no bug."
NOT_CHECKED = "The job ran without checks. This does not mean there is no bug."
HOW_TO_REACH = (
    "The probe reaches a Python that inherits PYTHONPATH and imports torch. It does not survive "
    "`env -i`, `python -I` or `-S`, ssh or a container. Run the python command itself under "
    "`cudatriage run`; for a job that starts elsewhere, use `cudatriage env`."
)
NEEDS = "Python 3.9 and torch 2.1"
CHECKED = (
    "That checks only the class losses, binary_cross_entropy, embedding, one_hot, gather, scatter "
    "and index_select, where Python calls them. It does not check indexing such as x[i], and gives "
    "no origin, source file or capsule."
)
UNCHECKED = {
    "scan": f"`cudatriage scan` needs {NEEDS}.",
    "watch": "That cannot check an op without waiting for the GPU, so `watch` checked nothing.",
    "run": "That had no checks, step count or CPU fallback here. They need torch 1.7.",
}


@dataclasses.dataclass(frozen=True)
class Judgement:
    attempts: tuple[AttemptResult, ...]
    outputs: tuple[Report, ...]  # the diagnosis of what each attempt printed
    own: tuple[Crash | None, ...]  # what each attempt showed, standing alone
    best: Crash | None  # the fullest account of the first attempt's failure
    notes: tuple[str, ...] = ()

    @property
    def open_crash(self) -> OpenCrash | None:
        """What the planner needs of the crash, if the latest attempt gave its fullest account."""
        best = self.best
        if best is None or best.attempt is not self.attempts[-1]:
            return None
        out_of_memory = any(event.family == "out-of-memory" for event in self.outputs[-1].events)
        caught, attempt = best.finding is not None, best.attempt
        if attempt.is_old and not any(process.checking for process in attempt.workers):
            return None  # it has no CPU fallback either
        trace_from = None if attempt.is_old else best.trace_from
        return OpenCrash(best.step, caught, best.is_device_fault, trace_from, out_of_memory)


def judge(attempts: Sequence[AttemptResult], database: Database) -> Judgement:
    """Finds each attempt's crash. A later one replaces the first only if they failed alike."""
    outputs = tuple(read_output(attempt, database) for attempt in attempts)
    found = [crashes_in(*pair, database) for pair in zip(attempts, outputs, strict=True)]
    own = tuple(candidates[0] if candidates else None for candidates in found)
    best, notes = own[0], []
    for attempt, candidates in zip(attempts[1:], found[1:], strict=True):
        match = next((other for other in candidates if best and _bears_out(best, other)), None)
        if match is None:
            kind = "trace" if attempt.conditions.traced else "CPU"
            timed_out = attempt.ending and attempt.ending.stopped_for == "timeout"
            why = "was stopped at its time limit" if timed_out else "did not fail in the same way"
            notes.append(f"The {kind} attempt {why}, so it adds nothing.")
        best = match or best
    return Judgement(tuple(attempts), outputs, own, best, tuple(notes))


def _bears_out(first: Crash, later: Crash) -> bool:
    return first.is_like(later) if later.attempt.conditions.traced else later.explains(first)


def summarize(judgement: Judgement, rerun_with: Callable[[str], str]) -> Report:
    """Makes the report. `rerun_with` gives the line that reruns the job with some options."""
    attempts, best = judgement.attempts, judgement.best
    first, told = attempts[0], judgement.own[0]
    report = _crash_report(best, judgement.outputs[0]) if best else _quiet_report(first, rerun_with)
    root = told.process if told else first_to_fail(first.processes)
    if best is not None and best.process and root and best.process.rank != root.rank:
        first, root = best.attempt, best.process
    printed = next(o for a, o in zip(attempts, judgement.outputs, strict=True) if a is first)
    representative = root or next(iter(first.workers), None)
    report = dataclasses.replace(
        report,
        source="watch" if first.conditions.mode == "watch" else "run",
        inputs=(),
        attempts=tuple(map(attempt_row, attempts, judgement.own)),
        ranks=rank_table(first, root),
        metrics=report.metrics or printed.metrics,
        excerpt=printed.excerpt if root or best else (),
        environment=representative.environment if representative else {},
        variables=representative.variables if representative else {},
        warnings=unique([*_warnings(attempts, best is not None), *report.warnings]),
        notes=unique([*report.notes, *judgement.notes, *_notes(attempts)]),
    )
    return _with_audit(report, first)


def _with_audit(report: Report, attempt: AttemptResult) -> Report:
    records = [record for process in attempt.processes for record in process.audits]
    if not records:
        return report
    audit, (word, sentence) = audit_totals(records), outcome(attempt, None, crash_free=False)
    if not audit.complete or word == "finished":
        return dataclasses.replace(report, audit=audit)
    warning = f"The audit covers only the samples that the job reached. {sentence}"
    audit = dataclasses.replace(audit, complete=False)
    return dataclasses.replace(report, audit=audit, warnings=(*report.warnings, warning))


def _crash_report(failure: Crash, printed: Report) -> Report:
    report = failure.report
    root, *others = report.events
    if failure.process and failure.process.rank is not None and not root.ranks:
        root = dataclasses.replace(root, ranks=(failure.process.rank,))
    if failure.finding is not None:
        others += _after_effects(printed)
    fatal = failure.process.fatal if failure.process else None
    if fatal is not None and fatal is not failure.finding:
        warning = f"The run stopped early, where going on meant nothing: {fatal.message}"
        report = dataclasses.replace(report, warnings=(*report.warnings, warning))
    return dataclasses.replace(report, events=(root, *others))


def _after_effects(printed: Report) -> list[Event]:
    """Picks what followed the finding from the log, which also holds the probe's own error."""
    return [
        dataclasses.replace(event, role="after-effect", causes=())
        for event in printed.events
        if event.role == "after-effect" or event.family == "collective-timeout"
    ]


def _quiet_report(attempt: AttemptResult, rerun_with: Callable[[str], str]) -> Report:
    word, verdict = outcome(attempt, None)
    if attempt.conditions.mode == "watch" and any(process.checking for process in attempt.workers):
        return Report(verdict=verdict)
    if word == "no-gpu" or any(process.checking for process in attempt.workers):
        return Report(verdict=verdict, next_step=advice(attempt, word, rerun_with))
    notes = () if word == "finished" else (verdict,)
    if attempt.workers or word == "too-old":
        return Report(
            verdict=NOT_CHECKED, notes=notes, next_step=way_to_checks(attempt, rerun_with)
        )
    return Report(verdict=NOT_PROBED, next_step=NextStep(HOW_TO_REACH), notes=notes)


def _warnings(attempts: Sequence[AttemptResult], crashed: bool) -> list[str]:
    first = attempts[0]
    found = [UNUSABLE_WEIGHTS] if first.conditions.keep_going and not first.is_old else []
    found += what_is_missing(first)
    if not first.workers and crashed:  # otherwise it is the verdict
        found.append(NOT_PROBED)
    found += _about_the_device(first)
    for attempt in attempts:
        found += [*attempt.warnings, *(text for p in attempt.processes for text in p.warnings)]
    return found


def _about_the_device(attempt: AttemptResult) -> list[str]:
    """For a fault that the job caught, on tensors that may or may not stand for the GPU's."""
    found = []
    for process in attempt.processes:
        finding = process.finding or process.host_finding
        has_died = process.exception is not None and process.exception.stopped_op
        if finding is not None and finding.facts.device_unsure and not has_died:
            site = finding.pinpoint.site
            found.append(
                f"The job caught an error{f' at {short_place(site)}' if site else ''}: "
                f"{finding.message}. On a GPU that is fatal, whatever catches it. This run was on "
                "the CPU, and could not tell whether those tensors would be on the GPU. If they "
                "stay on the host, it is an ordinary error."
            )
    return found


def _notes(attempts: Sequence[AttemptResult]) -> list[str]:
    found = []
    for attempt in attempts:
        found += [*attempt.notes, *(text for p in attempt.processes for text in p.notes)]
        halt = halt_of(attempt)
        if halt is not None and halt.stacks:
            found.append(f"Stacks at the stall:\n{halt.stacks}")
    return found


def what_is_missing(attempt: AttemptResult) -> list[str]:
    """Warnings, where any of the job's processes had only the basic checks."""
    processes = attempt.processes if attempt.is_old else attempt.workers
    old, conditions = [process for process in processes if process.is_old], attempt.conditions
    if not old:
        return []
    python, torch = (old[0].environment.get(name, "unknown") for name in ("python", "torch"))
    is_checked = any(process.checking for process in old)
    warnings = [
        f"With Python {python} and torch {torch}, the job got only the basic checks. "
        f"{CHECKED if is_checked else UNCHECKED.get(conditions.mode, '')}"
    ]
    if conditions.keep_going:
        warnings.append(
            f"--keep-going needs {NEEDS}. No value was replaced, and no bad sample after the "
            "first can be listed."
        )
    if conditions.resume:
        warnings.append(f"--resume needs {NEEDS}, so no checkpoint was looked for.")
    return warnings


def way_to_checks(attempt: AttemptResult, rerun_with: Callable[[str], str]) -> NextStep | None:
    """Advises a rerun, where that would check an old job and this attempt did not."""
    if not attempt.is_old or attempt.conditions.mode == "run":
        return None
    return NextStep("From torch 1.7 on, a rerun finds the first bad value:", rerun_with(""))
