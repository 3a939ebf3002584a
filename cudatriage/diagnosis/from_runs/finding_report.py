"""From a finding to a report."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from cudatriage.diagnosis.causes.cause_facts import CauseFacts, facts_of, short_place
from cudatriage.diagnosis.causes.engine import CauseEngine
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.fixes.readings import read_cause
from cudatriage.facts.log_facts import LogFacts
from cudatriage.probe.protocol.pinpoint import Family, Pinpoint
from cudatriage.probe.protocol.records import Finding
from cudatriage.report import Cause, Event, NextStep, Report, Traceback

_SUBJECTS: dict[Family, str] = {
    "class-target": "A label",
    "index-select": "An index",
    "gather-scatter": "An index",
    "tensor-index": "An index",
    "bce-input": "A prediction",
    "bce-target": "A target",
}
_STOPPED = "The op was stopped before its kernel launched, so this is the guilty line."
_FROM_A_COPY = "A copy of this op's argument, made just before its kernel, holds the bad value."
_RAISED = "torch raised this error on the host, so this is the guilty line."
_COARSE = (
    "Part of the trace was over its memory budget or could not be rerun, so any origin is judged "
    "by whole tensors. CUDATRIAGE_TRACE_MB raises the budget."
)
_UNSEEN_WRITE = (
    "Something that the trace cannot see, such as NumPy or another rank, wrote this value, so its "
    "origin and sample are unknown."
)


def explain(
    finding: Finding, database: Database, logs: Sequence[LogFacts] = (), audited: bool = False
) -> Report:
    facts, pin = facts_of(finding, audited), finding.pinpoint
    causes, problems = _causes(finding, facts, database, logs)
    verdict = f"{finding.message}." if pin.kernel else _verdict(facts, finding.family)
    event = Event(
        family=finding.family,
        title=verdict,
        ops=(pin.op,) if pin.op else (),
        message=finding.message or None,
        ranks=() if pin.rank is None else (pin.rank,),
        causes=causes,
    )
    remarks = {_COARSE: facts.coarse, _UNSEEN_WRITE: facts.unseen_write and not facts.bad_weight}
    return Report(
        source="run",
        verdict=verdict,
        next_step=_fix_of(causes),
        events=(event,),
        traceback=Traceback(
            user_frame=pin.site,
            misleading=False,
            reason=_RAISED if facts.raised else _FROM_A_COPY if facts.from_copy else _STOPPED,
            frames=finding.frames,
        ),
        pinpoint=pin,
        warnings=problems,
        notes=tuple(text for text, applies in remarks.items() if applies),
    )


def _causes(
    finding: Finding, facts: CauseFacts, database: Database, logs: Sequence[LogFacts] = ()
) -> tuple[tuple[Cause, ...], tuple[str, ...]]:
    """The causes, and what went wrong with any rule."""
    if not any(facts.family in rule.families for rule in database.rules if "run" in rule.sources):
        facts = dataclasses.replace(facts, family="other-assert")  # a custom check's own choice
    read = functools.partial(read_cause, finding.pinpoint)
    engine = CauseEngine(
        database, "run", facts, finding.message, finding.frames, logs=logs, read=read
    )
    causes = [ranked.cause for ranked in engine.ranked()]
    if causes and causes[0].evidence:
        # The merely common ones would only distract, as would other readings of a traced origin.
        explained = set(causes[0].evidence if facts.origin_op else ())
        causes[1:] = [cause for cause in causes[1:] if set(cause.evidence) - explained]
    return tuple(causes), tuple(engine.problems)


def _fix_of(causes: Sequence[Cause]) -> NextStep | None:
    return NextStep(causes[0].fix, gives_fix=True) if causes and causes[0].fix else None


def _verdict(facts: CauseFacts, family: Family) -> str:
    op = "indexing" if facts.op in ("__getitem__", "__setitem__") else facts.op
    subject, verb = _SUBJECTS.get(family, facts.element), "adds up to" if facts.total else "is"
    return f"{subject} {verb} {facts.shown_value}, but {op} needs {facts.requirement}."


def failed_alike(first: Finding, second: Finding) -> bool:
    """Whether two attempts met the same element at the same moment, so that one explains both."""
    a, b = first.pinpoint, second.pinpoint
    if isinstance(a.value, float) and isinstance(b.value, float):
        same_value = math.isclose(a.value, b.value, rel_tol=1e-2)  # tracing can reorder sums
    else:
        same_value = a.value == b.value
    moments = [(p.op, p.site and (p.site.file, p.site.line), p.step, p.index) for p in (a, b)]
    return first.family == second.family and same_value and moments[0] == moments[1]


def explain_native_crash(
    log_report: Report, suspect: Finding | None, step: int | None, database: Database
) -> Report:
    """Add what the probe saw before a segfault to the reading of the job's output."""
    site = log_report.traceback.user_frame
    if suspect is None or not _still_about(suspect, step):
        return dataclasses.replace(
            log_report, pinpoint=Pinpoint(site=site, step=step, inferred=True)
        )
    pin, facts = suspect.pinpoint, facts_of(suspect, audited=False)
    seen = f"{facts.shown_value} was in {_holder(pin)} before the crash"
    causes = [
        dataclasses.replace(
            cause,
            evidence=(f"{seen}.", *cause.evidence),
            restating=(0, *(at + 1 for at in cause.restating)),
        )
        for cause in _causes(suspect, facts, database)[0]
    ]
    root, *others = log_report.events
    causes += [c for c in root.causes if c.evidence and c.id not in {own.id for own in causes}]
    where = f" at {short_place(site)}" if site else ""
    return dataclasses.replace(
        log_report,
        verdict=f"The job died in native code{where}, probably because {seen}.",
        next_step=_fix_of(causes),
        events=(dataclasses.replace(root, causes=tuple(causes)), *others),
        pinpoint=dataclasses.replace(
            pin, site=site, step=step, variable=None, module=None, inferred=True
        ),
    )


def _still_about(suspect: Finding, step: int | None) -> bool:
    """Whether the bad tensor was still there at the crash. Only weights last beyond a step."""
    seen_at = suspect.pinpoint.step
    is_recent = step is None or seen_at is None or step - seen_at <= 1
    return is_recent or suspect.pinpoint.op is None


def _holder(pin: Pinpoint) -> str:
    if pin.op is None:
        return "the weights"
    where = f" at {short_place(pin.site)}" if pin.site else ""
    return f"the output of {pin.op}{where}"
