"""The report of a `scan`: what was covered, the bad samples by cause, and the advice."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence

from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_runs.audit_totals import worst_histogram
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.diagnosis.from_runs.original_log import HOW_TO_RESUME
from cudatriage.diagnosis.from_runs.outcome import outcome
from cudatriage.facts.run_facts import AttemptResult
from cudatriage.probe.protocol.records import Finding, ScanIncrement
from cudatriage.report import Audit, AuditGroup, AuditLoader, BadSample, NextStep, Report

LISTED_PER_GROUP = 50
LOADING = "loading"
NOTHING_CHECKED = "Nothing could be checked. This does not mean that the data is clean."


def with_scan(
    base: Report,
    attempt: AttemptResult,
    database: Database,
    rerun_with: Callable[[str], str],
    own_resume_option: str | None = None,
) -> Report:
    """`base` tells how the job itself ran."""
    parts: dict[int, list[list[ScanIncrement]]] = collections.defaultdict(list)
    for process in attempt.processes:
        for number in {each.loader for each in process.scans}:
            parts[number].append([each for each in process.scans if each.loader == number])
    loaders = {number: _loader(number, parts[number]) for number in sorted(parts)}
    explained = {
        (each.loader, each.check): explain(each.finding, database, audited=True)
        for process in reversed(attempt.processes)
        for each in process.scan_findings
        if each.check >= 0 or not _is_listed(each.finding, loaders.values())
    }
    groups = {
        (number, check): _group(
            loader, check, explained.get((number, -1 if check is None else check))
        )
        for number, loader in loaders.items()
        for check in dict.fromkeys(row.check for row in loader.bad)
    }
    keys = sorted(groups, key=lambda key: -len(groups[key].samples))
    reports = [explained.pop((n, c)) for n, c in keys if c is not None and (n, c) in explained]
    reports += [each for (_, check), each in explained.items() if check < 0]
    word, sentence = outcome(attempt, None)
    every = [increment for process in attempt.processes for increment in process.scans]
    audit = _audit(list(loaders.values()), [groups[key] for key in keys], every)
    audit = dataclasses.replace(audit, complete=audit.complete and word in ("finished", "scanned"))
    next_step = _next_step(audit, reports, rerun_with, own_resume_option)
    report = dataclasses.replace(
        base,
        source="scan",
        audit=audit,
        verdict=_verdict(audit, reports),
        next_step=(word == "too-old" and base.next_step) or next_step,
        events=(),
        pinpoint=None,
        warnings=(*base.warnings, *_early_end(word, sentence)),
        notes=(*[sentence] * (word == "scanned"), *base.notes),
    )
    return _with_findings(report, reports)


def has_checked(audit: Audit) -> bool:
    return any(loader.checked and loader.checks for loader in audit.loaders)


def _is_listed(finding: Finding, loaders: Iterable[AuditLoader]) -> bool:
    """Whether a pass has found what a real step met, and so tells it better."""
    found = finding.pinpoint
    return any(
        row.check is not None
        and (row.value == found.value or loader.checks[row.check].site == found.site)
        for loader in loaders
        for row in loader.bad
    )


def _loader(number: int, by_process: Sequence[Sequence[ScanIncrement]]) -> AuditLoader:
    latest = [increments[-1] for increments in by_process]
    last, counts = max(latest, key=lambda each: len(each.checks)), [each.checked for each in latest]
    rows = [row for increments in by_process for each in increments for row in each.bad]
    rows = [row for row in rows if row.check not in last.refuted]
    if len(by_process) > 1:  # ranks that do not share the work each find every sample
        rows = list(
            {(r.sample, r.check, r.error, r.sample is None and id(r)): r for r in rows}.values()
        )
    rows.sort(key=lambda row: (row.sample is None, row.sample))
    return AuditLoader(
        name=last.name or f"loader {number + 1}",
        dataset=last.dataset,
        samples=tuple(sorted({row.sample for row in rows if row.sample is not None})),
        size=last.size,
        checked=sum(counts) if last.is_share else max(counts),
        checks=tuple(last.checks),
        unchecked_fields=tuple(last.unchecked_fields),
        limits=tuple(dict.fromkeys(text for each in latest for text in each.limits)),
        bad=tuple(rows),
    )


def _group(loader: AuditLoader, check: int | None, explained: Report | None) -> AuditGroup:
    rows: list[BadSample] = [row for row in loader.bad if row.check == check]
    values, listed = {row.value for row in rows}, rows[:LISTED_PER_GROUP]
    return AuditGroup(
        site=None if check is None else loader.checks[check].site,
        op=LOADING if check is None else loader.checks[check].op,
        value=values.pop() if len(values) == 1 else None,
        count=sum(row.count or 1 for row in rows),
        samples=tuple(row.sample for row in listed if row.sample is not None),
        paths=tuple(row.source.files[0] for row in listed if row.source and row.source.files),
        dataset=loader.name,
        cause=next(iter(explained.events[0].causes), None)
        if explained and check is not None
        else None,
    )


def _audit(
    loaders: list[AuditLoader], groups: list[AuditGroup], increments: list[ScanIncrement]
) -> Audit:
    rows = [row for loader in loaders for row in loader.bad]
    histograms = (
        {f"{each.loader} {check}": bins for check, bins in each.histograms.items()}
        for each in increments
    )
    return Audit(
        samples=tuple(sorted({sample for loader in loaders for sample in loader.samples})),
        dataset_size=loaders[0].size if len(loaders) == 1 else None,
        violations=sum(row.count for row in rows),
        unattributed=sum(row.count for row in rows if row.sample is None),
        groups=tuple(groups),
        histogram=worst_histogram(histograms),
        complete=all(loader.checked == loader.size for loader in loaders),
        loaders=tuple(loaders),
    )


def _verdict(audit: Audit, reports: Sequence[Report]) -> str:
    checked = sum(loader.checked or 0 for loader in audit.loaders if loader.checks or loader.bad)
    unit = "tokens" if {loader.dataset for loader in audit.loaders} == {"token file"} else "samples"
    bad = sum(len(loader.samples) for loader in audit.loaders)
    first = f" {reports[0].verdict}" if reports else ""
    if bad:
        return (
            f"{bad:,} of the {checked:,} {unit} checked {'is' if bad == 1 else 'are'} bad.{first}"
        )
    if audit.groups:
        return f"Some batches are bad, and no one sample could be named.{first}"
    if reports:
        return f"A real step failed, and no sample could be shown to cause it.{first}"
    if not has_checked(audit):
        return NOTHING_CHECKED
    return f"None of the {checked:,} {unit} checked is bad, by the checks listed here."


def _next_step(
    audit: Audit,
    reports: Sequence[Report],
    rerun_with: Callable[[str], str],
    own_resume_option: str | None,
) -> NextStep:
    if reports and reports[0].next_step:
        return reports[0].next_step
    if audit.groups:
        return NextStep("Repair or drop those samples. `-o bad.csv` lists each with its error.")
    if not has_checked(audit):
        text = "A scan needs a DataLoader or a token file whose data reaches the model. Try this:"
        return NextStep(text, rerun_with("--keep-going"))
    if not audit.complete:
        return NextStep(
            "The scan did not reach all of the data, so a bad sample may remain. Let it run to its "
            "end, with a larger --max-batches if that stopped it."
        )
    text = "If the job has crashed, the cause is likelier in the model or a random transform."
    if own_resume_option:
        way = f"Its script has `{own_resume_option}`: add that to start from a checkpoint."
        return NextStep(f"{text} Rerun it. {way}", rerun_with(""))
    return NextStep(f"{text} Rerun it. {HOW_TO_RESUME}", rerun_with("--resume"))


def _early_end(word: str, sentence: str) -> list[str]:
    if word in ("finished", "scanned", "too-old"):
        return []
    return [f"The scan covers only the loaders that the job had built when it ended. {sentence}"]


def _with_findings(report: Report, reports: Sequence[Report]) -> Report:
    if not reports:
        return report
    first, *others = reports
    later = (dataclasses.replace(each.events[0], role="other") for each in others)
    events = {(each.title, each.family): each for each in later if each.title != first.verdict}
    return dataclasses.replace(
        report,
        events=(first.events[0], *events.values()),
        pinpoint=first.pinpoint,
        traceback=dataclasses.replace(first.traceback, reason=None),
    )
