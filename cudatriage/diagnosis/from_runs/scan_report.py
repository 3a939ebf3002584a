"""The report of a `scan`: what was covered, the bad samples by cause, and the advice."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.fixes.spoiled_training import counted_checks, harms, unreached_outputs
from cudatriage.diagnosis.from_runs.audit_totals import audit_of, group_of, merged_loader
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.diagnosis.from_runs.original_log import HOW_TO_RESUME
from cudatriage.diagnosis.from_runs.outcome import outcome, unique
from cudatriage.facts.run_facts import AttemptResult, Process
from cudatriage.probe.protocol.records import Finding, ScanFinding, ScanIncrement
from cudatriage.report import Audit, AuditGroup, AuditLoader, NextStep, Report

_Increments = list[list[ScanIncrement]]  # those of one loader, from each process that scanned it
_Key = tuple[str, int | None]  # a script, and a loader's number in it
MOST_IN_VERDICT, MOST_WARNINGS = 2, 8  # of the things that were left out
PARTLY_CHECKED = 3
NOTHING_CHECKED = "Nothing could be checked. This does not mean that the data is clean."


def with_scan(
    base: Report,
    attempt: AttemptResult,
    database: Database,
    rerun_with: Callable[[str], str],
    own_resume_option: str | None = None,
) -> Report:
    """Add a scan's results to `base`, which tells how the job itself ran."""
    parts = _by_loader(attempt.processes)
    loaders = {key: _loader(number, parts[key]) for number, key in enumerate(parts)}
    findings = [
        ((_script(process), each.loader), each)
        for process in attempt.processes
        for each in process.scan_findings
    ]
    chosen = {
        (key, each.check): each.finding
        for key, each in reversed(findings)
        if _is_worth_telling(each, loaders.get(key), loaders.values())
    }
    explained = {key: explain(each, database, audited=True) for key, each in chosen.items()}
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
    increments = map(itertools.chain.from_iterable, parts.values())
    left_out = unique(_left_out(attempt, word, parts.values()))
    audit = audit_of(list(loaders.values()), [groups[key] for key in keys], increments)
    is_real = not any(process.dropped_weights for process in attempt.processes)
    audit = dataclasses.replace(
        audit, complete=not left_out, left_out=left_out, real_weights=is_real
    )
    next_step = _next_step(audit, reports, rerun_with, own_resume_option)
    also = [f"The scan left out {text}." for text in left_out]
    is_in_verdict = has_checked(audit) and not (reports or audit.groups)
    also = also[MOST_IN_VERDICT:] if is_in_verdict else also
    if left_out and is_in_verdict:
        next_step = _step_after_part(word, rerun_with)
    counted = [] if reports or audit.groups else counted_checks(audit.loaders)
    spoiled = [*harms(counted), *unreached_outputs(counted)]
    report = dataclasses.replace(
        base,
        source="scan",
        audit=audit,
        verdict=_verdict(audit, reports, _by_data(parts, loaders)),
        next_step=(word == "too-old" and base.next_step) or next_step,
        events=(),
        pinpoint=None,
        warnings=(*spoiled, *base.warnings, *also[:MOST_WARNINGS], *_early_end(word, sentence)),
    )
    return _with_findings(report, reports)


def has_checked(audit: Audit) -> bool:
    return any(loader.checked and loader.checks for loader in audit.loaders)


def scan_status(report: Report) -> int | None:
    """1 for bad samples, 0 if all is clean, 3 if some was left out, None if nothing was read."""
    assert report.audit is not None
    if report.events or report.audit.groups:
        return 1
    if not has_checked(report.audit):
        return None
    return 0 if report.audit.complete else PARTLY_CHECKED


def _script(process: Process) -> str:
    """A name that the ranks of one script share, and two scripts run in turn do not."""
    is_rank = (process.world_size or 1) > 1
    return f"ranks of {process.identity.parent}" if is_rank else process.identity.name


def _by_loader(processes: Sequence[Process]) -> dict[_Key, _Increments]:
    parts: dict[_Key, _Increments] = {}
    for process in processes:
        own = collections.defaultdict(list)
        for each in process.scans:
            own[each.loader].append(each)
        for number in sorted(own):
            parts.setdefault((_script(process), number), []).append(own[number])
    return parts


def _left_out(attempt: AttemptResult, word: str, loaders: Iterable[_Increments]) -> Iterator[str]:
    for by_process in loaders:
        last, whole = by_process[0][-1], _loader(0, by_process)
        own = [text for increments in by_process for text in increments[-1].left_out]
        yield from own
        if not own and 0 < (whole.checked or 0) < (whole.size or 0):  # a rank did not do its share
            yield f"{last.name or 'a loader'} after {whole.checked:,} samples"
    yield from (text for process in attempt.processes for text in process.left_out)
    if any(not process.checking for process in attempt.workers):
        yield "a process of the job that could not be checked"
    if word == "scanned":
        yield "whatever the job does later, as it had not ended (see --max-idle)"
    elif word != "finished" or (attempt.ending and attempt.ending.outside_signal):
        yield "whatever the job does later, as it ended early"


def _is_worth_telling(
    found: ScanFinding, own: AuditLoader | None, loaders: Iterable[AuditLoader]
) -> bool:
    if found.check < 0:
        return not _is_listed(found.finding, loaders)
    pinpoint = found.finding.pinpoint
    return own is not None and any(
        row.check == found.check and (row.value == pinpoint.value or row.sample == pinpoint.sample)
        for row in own.bad
    )


def _is_listed(finding: Finding, loaders: Iterable[AuditLoader]) -> bool:
    """Whether a pass has found what a real step met, and so tells it better."""
    found = finding.pinpoint
    return any(
        row.check is not None
        and (row.value == found.value or loader.checks[row.check].site == found.site)
        for loader in loaders
        for row in loader.bad
    )


def _as_one(increments: Sequence[ScanIncrement]) -> ScanIncrement:
    """Join one process's records of a loader, without the rows that its trials have cleared."""
    last, rows = increments[-1], enumerate(row for each in increments for row in each.bad)
    cleared = set(last.cleared)
    sources = {int(at): source for each in increments for at, source in each.sources.items()}
    listed = [
        dataclasses.replace(row, source=sources[at]) if at in sources else row
        for at, row in rows
        if at not in cleared and row.check not in last.refuted
    ]
    return dataclasses.replace(last, bad=listed)


def _loader(number: int, by_process: _Increments) -> AuditLoader:
    parts = sorted(map(_as_one, by_process), key=lambda each: len(each.checks))
    last, counts = parts[-1], [each.checked for each in parts]
    checked = sum(counts) if last.is_share else max(counts)
    return dataclasses.replace(
        merged_loader(last.name or f"loader {number + 1}", parts)[0],
        size=last.size and max(last.size, checked),
        checked=checked,
        unchecked_fields=tuple(last.unchecked_fields),
        limits=tuple(dict.fromkeys(text for each in parts for text in each.limits)),
    )


def _group(loader: AuditLoader, check: int | None, explained: Report | None) -> AuditGroup:
    causes = explained.events[0].causes if explained and check is not None else ()
    group = group_of(loader, [row for row in loader.bad if row.check == check])
    return dataclasses.replace(group, cause=next(iter(causes), None))


def _by_data(
    parts: dict[_Key, _Increments], loaders: dict[_Key, AuditLoader]
) -> list[list[AuditLoader]]:
    """Group the loaders that read the very same rows, so that those are counted once."""
    groups = collections.defaultdict(list)
    for (script, number), loader in loaders.items():
        first = parts[script, number][0][-1].same_rows_as
        if loader.checks or loader.bad:
            groups[script, number if first is None else first].append(loader)
    return list(groups.values())


def _verdict(audit: Audit, reports: Sequence[Report], by_data: list[list[AuditLoader]]) -> str:
    checked = sum(max(loader.checked or 0 for loader in alike) for alike in by_data)
    unit = "tokens" if {loader.dataset for loader in audit.loaders} == {"token file"} else "samples"
    bad = sum(len({n for loader in alike for n in loader.samples}) for alike in by_data)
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
    if audit.left_out:
        listed = "; and ".join(audit.left_out[:MOST_IN_VERDICT])
        return (
            f"The scan left out {listed}. None of the {checked:,} {unit} that it checked is bad, "
            "but that does not show the data to be clean."
        )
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
        text = "The scan found no loader, sliced tensor, generator or token file to read. Try this:"
        return NextStep(text, rerun_with("--keep-going"))
    text = "If the job has crashed, the cause is likelier in the model or a random transform."
    if own_resume_option:
        way = f"Its script has `{own_resume_option}`: add that to start from a checkpoint."
        return NextStep(f"{text} Rerun it. {way}", rerun_with(""))
    return NextStep(f"{text} Rerun it. {HOW_TO_RESUME}", rerun_with("--resume"))


def _step_after_part(word: str, rerun_with: Callable[[str], str]) -> NextStep:
    if word not in ("finished", "scanned"):
        return NextStep("The job ended early, as told above. Once it can go on, scan it again.")
    return NextStep(
        "A bad sample may remain in what was left out. Where an option is named above, raise it "
        "and scan again. This runs the whole job, and lists each bad sample that it meets:",
        rerun_with("--keep-going"),
    )


def _early_end(word: str, sentence: str) -> list[str]:
    if word in ("finished", "scanned", "too-old"):
        return []
    return [sentence]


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
