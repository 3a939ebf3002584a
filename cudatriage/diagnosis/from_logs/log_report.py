"""The diagnosis of a job from its logs alone."""

import dataclasses
import re
import signal
from collections.abc import Iterator, Sequence

from cudatriage.diagnosis.causes.cause_facts import CauseFacts
from cudatriage.diagnosis.causes.engine import TELLING_WEIGHT, CauseEngine, RankedCause
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_logs.failures import (
    MAX_FAILURES,
    Failure,
    build_event,
    build_ranks,
    find_failures,
)
from cudatriage.diagnosis.from_logs.next_step import LATE_STEP, next_step_for
from cudatriage.diagnosis.from_logs.traceback_trust import choose_stack, describe, is_ordinary
from cudatriage.diagnosis.from_logs.trends import Trend, trends
from cudatriage.facts.log_facts import LogFacts, PrintedStack, Progress, shorten
from cudatriage.report import Cause, Event, NextStep, Rank, Report, Traceback

MAX_WARNINGS = 20
CAPTURE = "set -o pipefail; python -u train.py 2>&1 | cudatriage --tee"
_RANKS_NAMED = 4


def diagnose(
    logs: Sequence[LogFacts],
    database: Database,
    *,
    blocked: bool = False,
    killed_by: signal.Signals | None = None,
) -> Report:
    """Makes the report of some logs. A supervisor may add what they do not say, by keyword."""
    logs = logs or [LogFacts("nothing", empty=True)]
    failures = find_failures(logs, database, killed_by)
    # The file of the first failure speaks first, then the others as they were given.
    main = logs[failures[0].printings[0].log] if failures else logs[0]
    by_relevance = [main, *(log for log in logs if log is not main)]
    stack = choose_stack(logs, failures)
    traceback = describe(stack, logs, failures, blocked)
    history = trends(next((log.metrics for log in by_relevance if log.metrics), {}))
    progress = next((log.progress for log in by_relevance if log.progress), None)
    command = next((log.command for log in by_relevance if log.command), ())
    environment = {k: v for log in reversed(by_relevance) for k, v in log.environment.items()}

    # An ordinary exception in one process leaves the others waiting in a collective.
    peer_error = next((s for log in logs for s in log.stacks if is_ordinary(s)), None)
    facts = _cause_facts(history, progress, peer_error)
    facts.first_dead_test = main.dead_tests[0] if len(main.dead_tests) > 1 else None
    frames, last_code = (stack.frames, stack.last_code) if stack else ([], None)
    problems: list[str] = []

    def judged(failure: Failure) -> tuple[CauseEngine, list[RankedCause]]:
        own = dataclasses.replace(facts, family=failure.family)
        engine = CauseEngine(
            database, "log", own, failure.text, frames, last_code, by_relevance, problems
        )
        engine.trust_source = not traceback.misleading
        return engine, [] if failure.role == "after-effect" else engine.ranked(failure.signature)

    def event_of(failure: Failure, ranked: list[RankedCause]) -> Event:
        causes = [each.cause for each in ranked]
        if failure.role == "root" and ranked and ranked[0].weight >= TELLING_WEIGHT:
            causes[0] = dataclasses.replace(causes[0], in_verdict=True)
        return build_event(failure, failures[0], tuple(causes))

    judgements = [judged(failure) for failure in failures[:MAX_FAILURES]]
    events = tuple(map(event_of, failures, (ranked for _, ranked in judgements)))
    ranks = build_ranks(logs, failures, peer_error)
    notes = () if failures else tuple(_echoes(logs, database))
    if failures:
        verdict = _verdict(failures[0], next(iter(events[0].causes), None), ranks)
        engine, ranked = judgements[0]
        next_step = next_step_for(
            failures[0], ranked, engine.job, traceback, environment, command, main
        )
    else:
        verdict, next_step = _no_crash(logs, traceback, died=bool(notes))
    return Report(
        inputs=tuple(log.name for log in logs),
        command=command,
        verdict=verdict,
        next_step=next_step,
        events=events,
        traceback=traceback,
        metrics=tuple(trend.series for trend in history),
        ranks=ranks,
        environment=environment,
        variables={k: v for log in reversed(by_relevance) for k, v in log.variables.items()},
        warnings=_bounded([*_warnings(logs, failures), *dict.fromkeys(problems)]),
        notes=notes,
        excerpt=main.excerpt,
    )


def _cause_facts(
    history: Sequence[Trend], progress: Progress | None, peer_error: PrintedStack | None
) -> CauseFacts:
    facts = CauseFacts(
        diverged=next((trend.divergence for trend in history if trend.divergence), None),
        overflowed=next((trend.overflow for trend in history if trend.overflow), None),
    )
    if peer_error is not None:
        who = "" if peer_error.rank is None else f"rank {peer_error.rank}: "
        facts.peer_raised = f"{who}{peer_error.exception}"
    epoch, step, line = progress or (None, None, None)
    # Some trainers count epochs from 0 and some from 1, so only epoch 2 proves a full pass.
    if (epoch or 0) >= 2 or (step or 0) >= LATE_STEP:
        facts.late = line
    elif step is not None and step <= 1:
        facts.first_steps = line
    elif step is not None and not facts.diverged:  # which needs no rare sample to explain it
        facts.first_epoch = line
    return facts


def _warnings(logs: Sequence[LogFacts], failures: Sequence[Failure]) -> Iterator[str]:
    if len(failures) > MAX_FAILURES:
        yield f"Of {len(failures):,} distinct failures, the first {MAX_FAILURES} are shown."
    if failures:
        root = failures[0]
        if root.assertion and root.assertion.condition is None:
            yield "The assertion's condition is missing or cut, so it was told from what is left."
        rivals = [p for f in failures if f.role != "after-effect" for p in f.printings]
        if len({p.log for p in rivals}) > 1 and not all(p.first.time for p in rivals):
            yield (
                "Several files show a failure and not all give its time, so which came first is "
                "not known. They are listed in the order of the files."
            )
    for log in logs:
        yield from log.warnings


def _bounded(warnings: list[str]) -> tuple[str, ...]:
    left_out = len(warnings) - MAX_WARNINGS
    rest = [f"{left_out} more warnings are not shown."] if left_out > 0 else []
    return (*warnings[:MAX_WARNINGS], *rest)


def _echoes(logs: Sequence[LogFacts], database: Database) -> Iterator[str]:
    """Signs that a job died, where nothing says of what."""
    for signature in database.signatures:
        seen = next(
            (log.sightings[signature.id] for log in logs if signature.id in log.sightings), None
        )
        if seen:
            yield f"{signature.title}. {signature.meaning} The log says: {seen.text}"


def _verdict(root: Failure, cause: Cause | None, ranks: Sequence[Rank]) -> str:
    """What was observed, then what is inferred, and that only where clues support it."""
    first = next((rank for rank in ranks if rank.state == "root"), None)
    observed = root.title
    if first and len(ranks) > 1:
        observed += f" (rank {first.rank} failed first)"
    if cause and cause.in_verdict:
        summary = re.sub(r"^[A-Z](?=[a-z]* )", lambda initial: initial[0].lower(), cause.summary)
        return f"{observed}; the log suggests that {summary}"
    silent = [str(rank.rank) for rank in ranks if rank.state == "silent"]
    if root.priority == "collective" and 0 < len(silent) <= _RANKS_NAMED:
        return f"{observed}; look first at rank {', '.join(silent)}, which reported nothing."
    return f"{observed}."


def _no_crash(logs: Sequence[LogFacts], traceback: Traceback, died: bool) -> tuple[str, NextStep]:
    """The verdict and next step where no failure of ours was found."""
    capture = NextStep(
        "Errors go to standard error, and Python buffers its output. If the job did crash, "
        "capture both streams as they come:",
        CAPTURE,
    )
    if all(log.empty for log in logs):
        return "The input is empty, which says nothing about the job.", capture
    if traceback.exception:
        frame = traceback.user_frame
        start = f"Start at {frame.file}:{frame.line}." if frame else "Start at its last frame."
        error = shorten(traceback.exception, 160)
        return (
            f"No GPU crash was found, but there is a Python error: {error}",
            NextStep(f"Unlike a CUDA error, it is raised where its traceback says. {start}"),
        )
    if died:
        return "The job ended early, but this log shows no GPU crash and no other cause.", capture
    if any(log.mention for log in logs):
        return "No crash was found: the text mentions an error, but holds no log of it.", capture
    return "No crash was found in this log.", capture
