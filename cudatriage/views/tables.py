"""The details that Markdown and HTML both show, as rows of phrases."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from cudatriage.probe.protocol.census import CensusSample, CensusValue, Split
from cudatriage.probe.protocol.pinpoint import (
    FileChange,
    Frame,
    Link,
    Pinpoint,
    Series,
    format_number,
)
from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import Attempt, Audit, AuditGroup, AuditLoader, Cause, Event, Rank, Report
from cudatriage.views import coverage, phrases, range_facts, summary
from cudatriage.views.phrases import Aside, Code, Phrase, Place, code, counted, phrase
from cudatriage.views.summary import Entry

T = TypeVar("T")
Row = tuple[Phrase, ...]

# Maintainers ask for these every time, so a gap in them is worth showing.
ASKED_FOR = {"torch": "torch", "cuda": "CUDA", "driver": "driver", "gpu": "GPU"}
MOST_CENSUSES = 4


@dataclass(frozen=True)
class Table:
    headings: tuple[str, ...]
    rows: list[Row]
    omitted: int


def _table(
    headings: tuple[str, ...], items: Sequence[T], row: Callable[[T], Row], most: int
) -> Table:
    rows = [row(item) for item in items[:most]]
    filled = [i for i in range(len(headings)) if any(cells[i] for cells in rows)]
    return Table(
        tuple(headings[i] for i in filled),
        [tuple(cells[i] for i in filled) for cells in rows],
        len(items) - len(rows),
    )


def _known(*facts: tuple[str, str | None]) -> list[Entry]:
    return [Entry(label, (text,)) for label, text in facts if text]


def tensor(pinpoint: Pinpoint) -> list[Entry]:
    dataset = pinpoint.dataset
    return [
        *_known(
            ("op", code(pinpoint.op)),
            ("argument", code(pinpoint.argument)),
            ("valid", valid_range(pinpoint)),
            ("host", code(pinpoint.host)),
            ("batch", f"samples {phrases.listed(pinpoint.batch, 64)}" if pinpoint.batch else None),
        ),
        *(
            [Entry("dataset", phrase(Code(dataset.name), phrases.place(dataset)))]
            if dataset
            else []
        ),
        *_known(("capsule", Place(pinpoint.capsule or "")), ("repro", Place(pinpoint.repro or ""))),
    ]


def valid_range(pinpoint: Pinpoint) -> str | None:
    low, high = pinpoint.valid_min, pinpoint.valid_max
    if pinpoint.requirement:
        return pinpoint.requirement
    if low is not None and high is not None:
        return f"{format_number(low)} to {format_number(high)}"
    return None if pinpoint.limit is None else f"below {pinpoint.limit}"


class CountedSplit(NamedTuple):
    title: str
    split: Split
    limit: int | None


def censuses(report: Report) -> list[CountedSplit]:
    """The pinpoint's splits or, where a scan found no crash, the argument of each check."""
    if found := report.pinpoint:
        splits = (found.census, *found.census.splits) if found.census else ()
        every = [CountedSplit(each.name or "The dataset", each, found.limit) for each in splits]
    else:
        every = [
            CountedSplit(f"{loader.name}, at {check.op}", check.census, check.limit)
            for loader in (report.audit.loaders if report.audit else ())
            for check in loader.checks
            if check.census
        ]
    return [each for each in every if each.split.values][:MOST_CENSUSES]


def census_values(split: Split, most: int) -> Table:
    """In order, unless some must be cut: then the bad ones come first."""

    def row(each: CensusValue) -> Row:
        return (
            (Code(str(each.value)),),
            phrase(None if each.samples is None else f"{each.samples:,}"),
            (f"{each.elements:,}",),
            phrase("bad" if each.bad else None),
        )

    values = list(split.values)
    if len(values) > most:
        values.sort(key=lambda each: not each.bad)
    return _table(("Value", "Samples", "Elements", "Check"), values, row, most)


def census_caption(split: Split) -> str:
    read = range_facts.how_much_was_read(split)
    if range_facts.lists_every_value(split):
        return read
    return f"{read}: of {split.distinct:,} different values, only those at each end"


def first_bad_samples(split: Split, most: int) -> Table:
    def row(each: CensusSample) -> Row:
        held = phrases.ranges(each.values, 20, through=" to ")
        return (str(each.sample),), phrase(Place(each.file or "")), phrase(held)

    return _table(("First bad samples", "File", "Values"), split.first_bad, row, most)


def path_of_limit(pinpoint: Pinpoint, most: int) -> list[Phrase]:
    """Every line from the layer to the setting. Empty where the `limit` fact has them all."""
    rows = range_facts.limit(pinpoint, most)
    return [] if rows == range_facts.limit(pinpoint) else rows


def rejected_changes(cause: Cause, most: int) -> list[str]:
    rejected = [each for each in cause.changes if each.objections]
    return [" ".join((f"{each.text}.", *each.objections[:most])) for each in rejected]


def kernel(event: Event) -> list[Entry]:
    """Empty for a failure that the probe stopped, of which the pinpoint says everything."""
    if not (event.signature or event.condition or event.meaning):
        return []
    return _known(
        ("failure", event.title),
        ("means", event.meaning),
        ("source", phrases.place(event)),
        ("condition", code(event.condition)),
        ("message", code(event.message)),
        ("kernel", code(event.kernel)),
        ("reached by", code(phrases.listed(event.ops, 12))),
        ("family", code(event.family)),
        ("signature", code(event.signature)),
    )


def path_of_value(pinpoint: Pinpoint, most: int) -> tuple[list[Link], int]:
    """The links from the origin on, and how many were left out after the origin."""
    links = list(pinpoint.chain or ([pinpoint.origin] if pinpoint.origin else []))
    omitted = max(len(links) - most, 0)
    return links[:1] + links[1 + omitted :], omitted


def frames(report: Report, most: int) -> tuple[tuple[Frame, ...], int]:
    """The innermost frames, and how many outer ones were left out."""
    every = report.traceback.frames
    return every[-most:], max(len(every) - most, 0)


def histories(report: Report, most: int) -> Table:
    def row(series: Series) -> Row:
        last = [f"{step}: {format_number(value)}" for step, value in series.points[-6:]]
        diverged = "" if series.diverged_at is None else f"{series.axis} {series.diverged_at}"
        return (Code(series.name),), (f"{series.axis} {'; '.join(last)}",), phrase(diverged)

    return _table(("Metric", "Last values", "Diverged"), summary.metrics(report), row, most)


def audit_facts(audit: Audit, most: int) -> list[Entry]:
    total = f" of {audit.dataset_size:,}" if audit.dataset_size else ""
    samples = f"{len(audit.samples):,}{total}: {phrases.ranges(audit.samples, most * 5)}"
    untraced = f" ({audit.unattributed:,} of no known sample)" if audit.unattributed else ""
    return _known(
        ("bad samples", samples if audit.samples else None),
        ("bad elements", f"{audit.violations:,}{untraced}"),
        ("incomplete", "" if audit.complete else "The run stopped early: there may be more."),
    )


def audit_groups(audit: Audit, most: int) -> Table:
    def row(group: AuditGroup) -> Row:
        return (
            phrase(phrases.place(group.site), Code(group.op)),
            phrase(None if group.value is None else Code(format_number(group.value))),
            (f"{group.count:,}",),
            phrase(phrases.ranges(group.samples, 20), code(group.dataset)),
            phrase(*phrases.first([Place(path) for path in group.paths], 5)),
            phrase(group.cause.summary, group.cause.fix) if group.cause else (),
        )

    return _table(
        ("Where", "Value", "Elements", "Samples", "Files", "Advice"), audit.groups, row, most
    )


def bad_samples(audit: Audit, most: int) -> Table:
    def row(pair: tuple[AuditLoader, BadSample]) -> Row:
        loader, bad = pair
        sample = "a batch" if bad.sample is None else str(bad.sample)
        return (
            (Code(loader.name),),
            (sample,),
            coverage.what_is_wrong(bad),
            coverage.where_it_is(bad),
        )

    headings = ("Loader", "Sample", "Fault", "Source")
    return _table(headings, coverage.bad_samples(audit), row, most)


def covered(audit: Audit, most: int) -> list[Entry]:
    loaders = (coverage.of_loader(loader)[:most] for loader in audit.loaders[:most])
    return [entry for rows in loaders for entry in summary.labelled("covered", rows)]


def ranks(report: Report, most: int) -> Table:
    """In the order of failure, with neighbours that ended alike on one row."""

    def row(group: list[Rank]) -> Row:
        hosts = list(dict.fromkeys(rank.host for rank in group if rank.host))
        return (
            (phrases.ranges(rank.rank for rank in group),),
            (summary.RANK_STATES[group[0].state],),
            phrase(code(phrases.listed(hosts, 3))),
            phrase(group[0].detail),
        )

    alike = itertools.groupby(report.ranks, lambda rank: (rank.state, rank.detail))
    return _table(("Rank", "Outcome", "Host", "Detail"), [list(g) for _, g in alike], row, most)


def other_events(report: Report, most: int) -> Table:
    def row(event: Event) -> Row:
        name = event.title or event.family
        return (
            ("after-effect" if event.role == "after-effect" else "separate failure",),
            phrase(name, *summary.failure(event)),
            (f"{event.count:,}",),
            phrase(phrases.ranges(event.ranks)),
        )

    return _table(("Role", "Error", "Times", "Ranks"), report.events[1:], row, most)


def attempts(report: Report, most: int) -> Table:
    def row(attempt: Attempt) -> Row:
        device = f"on {attempt.device}" if attempt.device not in (None, attempt.kind) else ""
        detail = None if attempt.detail == report.verdict else attempt.detail
        measures = phrase(
            None if attempt.seconds is None else phrases.duration(attempt.seconds),
            None if attempt.steps is None else counted(attempt.steps, "step"),
            f"{attempt.processes_probed:,} process{'es' * (attempt.processes_probed != 1)} probed",
            None if attempt.exit_status is None else f"exit status {attempt.exit_status}",
            None if attempt.seed is None else f"seed {attempt.seed}",
        )
        return (
            phrase(attempt.kind, Aside(device)),
            phrase(attempt.outcome, detail, Aside(", ".join(measures))),
            phrase(*(f"• {change}" for change in phrases.first(attempt.changes, most))),
        )

    return _table(("Attempt", "Outcome", "Changes"), report.attempts, row, most)


def environment(report: Report, most: int) -> list[Entry]:
    unknown = Aside("not in the log" if report.source == "log" else "not known")
    facts = [
        Entry(label, (code(report.environment.get(key)) or unknown,))
        for key, label in ASKED_FOR.items()
    ]
    others = [(key, text) for key, text in report.environment.items() if key not in ASKED_FOR]
    variables = [Code(f"{name}={value}") for name, value in report.variables.items()]
    inputs = [Place(name) for name in report.inputs]
    facts += [
        *_known(("command", code(phrases.command_line(report, most)))),
        *_known(*((key, code(text)) for key, text in others[:most])),
        *_known(("more", Aside(f"{len(others) - most:,} cut" if len(others) > most else ""))),
        Entry("variables", phrase(*phrases.first(variables, most))),
        Entry("input", phrase(*phrases.first(inputs, min(most, 8)))),
        *_known(("run folder", Place(report.run_dir or ""))),
    ]
    return [fact for fact in facts if fact.phrase]


def files(report: Report, most: int) -> Table:
    def row(file: FileChange) -> Row:
        what = f"{file.change} by attempt {file.attempt}"
        return (Place(file.path),), (what,), phrase(file.outcome, Place(file.other_version or ""))

    return _table(("File", "Change", "Outcome, and the other version"), report.files, row, most)
