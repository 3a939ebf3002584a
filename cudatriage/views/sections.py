"""The details below the answer, arranged once for both Markdown and HTML.

A section is a list of blocks, and a view needs only to know how to write each kind of block. The
kinds are the macros of templates/blocks.html, and those of plots.html, which Markdown leaves out.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from cudatriage.probe.protocol.census import CensusSample, CensusValue, Split
from cudatriage.probe.protocol.pinpoint import FileChange, Link, Pinpoint, Series, format_number
from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import Attempt, Audit, AuditGroup, AuditLoader, Event, Rank, Report
from cudatriage.views import data_facts, phrases, plots, summary
from cudatriage.views.phrases import Aside, Code, Phrase, Place, Said, code, entries, first, phrase
from cudatriage.wording import counted, listed, ranges

T = TypeVar("T")
Block = tuple[str, Any]  # its kind, and its content
Row = dict[str, Said]  # a cell for each heading
Step = tuple[str, Phrase]  # its part in a chain, if it is the "origin" or the "crash", and its text

# Maintainers ask for these every time, so a gap in them is worth showing.
ASKED_FOR = {"torch": "torch", "cuda": "CUDA", "driver": "driver", "gpu": "GPU"}
MOST_CENSUSES = 4
MOST_RANK_BOXES = 64
NO_EVIDENCE = Aside("Common for this failure, but nothing here shows it.")


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[Phrase]]
    omitted: str
    title: str  # a table that has one is of second importance, and HTML folds it


class CountedSplit(NamedTuple):
    title: str
    split: Split
    limit: int | None


def sections(report: Report, most: int) -> dict[str, list[Block]]:
    """Returns the blocks under each title that has any. No list is longer than `most`."""
    found, root = report.pinpoint, next(iter(report.events), None)
    tensor = "The last bad tensor seen" if found and found.inferred else "The tensor"
    arranged: dict[str, Iterable[Block]] = {
        "All the values": _censuses(report, most),
        "From the layer to its setting": _path_of_limit(found, most) if found else (),
        tensor: _tensor(found) if found else (),
        "From the origin to the crash": _path_of_value(found, most) if found else (),
        "Every bad sample": _audit(report.audit, most) if report.audit else (),
        "Training history": _history(report, most),
        "Ranks": _ranks(report.ranks, most),
        "Likely causes": _causes(root, most) if root else (),
        "The failure": _failure(root, most) if root else (),
        "Traceback": _traceback(report, most),
        "Other errors": [_table(report.events[1:], _event_row, most)],
        "Attempts": [_table(report.attempts, lambda a: _attempt_row(a, report, most), most)],
        "Files": [_table(report.files, _file_row, most)],
        "Environment": [("facts", _environment(report, most))],
        "Notes": [("bullets", first(report.notes, most))],
        "Log": [("listing", _without_middle(report.excerpt, most * 2))],
    }
    filled = {title: [each for each in blocks if each[1]] for title, blocks in arranged.items()}
    return {title: blocks for title, blocks in filled.items() if blocks}


def _table(items: Sequence[T], row: Callable[[T], Row], most: int, title: str = "") -> Block:
    """Makes a table of the first items, without the columns that are empty."""
    rows = [row(item) for item in items[:most]]
    if not rows:
        return "table", None
    headings = [heading for heading in rows[0] if any(each[heading] for each in rows)]
    cells = [[phrases.as_phrase(each[heading]) for heading in headings] for each in rows]
    return "table", Table(headings, cells, phrases.omitted(len(items) - most), title)


def _censuses(report: Report, most: int) -> Iterator[Block]:
    """Shows the pinpoint's splits or, where a scan found no crash, the argument of each check."""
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
    shown = [each for each in every if each.split.values][:MOST_CENSUSES]
    yield "censuses", shown
    for title, split, limit in shown:
        against = "" if limit is None else f", for a limit of {limit}"
        values = list(split.values)
        if len(values) > most:  # some must be cut, so the bad ones come first
            values.sort(key=lambda each: not each.bad)
        yield _table(values, _value_row, most, f"{title}{against} {data_facts.caption(split)}")
        yield _table(split.first_bad, _census_sample_row, most, f"{title}: the first bad samples")


def _value_row(each: CensusValue) -> Row:
    return {
        "Value": Code(each.value),
        "Samples": None if each.samples is None else f"{each.samples:,}",
        "Elements": f"{each.elements:,}",
        "Check": "bad" if each.bad else None,
    }


def _census_sample_row(each: CensusSample) -> Row:
    held = ranges(each.values, 20, through=" to ")
    return {"Sample": str(each.sample), "File": Place(each.file or ""), "Values": held}


def _path_of_limit(pinpoint: Pinpoint, most: int) -> Iterator[Block]:
    """Lists every line from the layer to the setting, unless the `limit` fact has them all."""
    if (rows := data_facts.limit(pinpoint, most)) != data_facts.limit(pinpoint):
        yield "steps", [("", row) for row in rows]


def _tensor(pinpoint: Pinpoint) -> Iterator[Block]:
    dataset, valid = pinpoint.dataset, _valid_range(pinpoint)
    if pinpoint.picture or pinpoint.histogram:
        yield "tensor", (pinpoint.picture, pinpoint.histogram, valid)
    facts: Row = {
        "op": code(pinpoint.op),
        "argument": code(pinpoint.argument),
        "valid": valid,
        "host": code(pinpoint.host),
        "batch": f"samples {listed(pinpoint.batch, 64)}" if pinpoint.batch else None,
        "dataset": phrase(Code(dataset.name), phrases.place(dataset)) if dataset else (),
        "capsule": Place(pinpoint.capsule or ""),
        "repro": Place(pinpoint.repro or ""),
    }
    yield "facts", entries(facts)


def _valid_range(pinpoint: Pinpoint) -> str | None:
    low, high = pinpoint.valid_min, pinpoint.valid_max
    if pinpoint.requirement:
        return pinpoint.requirement
    if low is not None and high is not None:
        return f"{format_number(low)} to {format_number(high)}"
    return None if pinpoint.limit is None else f"below {pinpoint.limit}"


def _path_of_value(pinpoint: Pinpoint, most: int) -> Iterator[Block]:
    """Lists the ops from the origin on. A long path loses those just after the origin."""
    links = pinpoint.chain or ((pinpoint.origin,) if pinpoint.origin else ())
    if not links:
        return
    omitted, site = max(len(links) - most, 0), pinpoint.site
    steps: list[Step] = [
        ("origin", () if pinpoint.origin else summary.origin(pinpoint)),
        ("origin" if links[0] == pinpoint.origin else "", _link(links[0], pinpoint.step)),
        ("", phrase(Aside(phrases.omitted(omitted)))),
        *(("", _link(link, pinpoint.step)) for link in links[1 + omitted :]),
        ("crash", phrase(phrases.place(site), code(site.code)) if site else ()),
    ]
    yield "steps", [(part, text) for part, text in steps if text]


def _link(link: Link, crash_step: int | None) -> Phrase:
    did = f"{link.op}: {phrases.change(link, crash_step)}".rstrip(": ")
    inner = summary.library_line(link.library_site)
    inside = phrase(Aside("inside"), *inner, code(link.module)) if inner else ()
    return phrase(phrases.place(link), code(link.code), Aside(f"({did})"), *inside)


def _audit(audit: Audit, most: int) -> Iterator[Block]:
    total = f" of {audit.dataset_size:,}" if audit.dataset_size else ""
    samples = f"{len(audit.samples):,}{total}: {ranges(audit.samples, most * 5)}"
    untraced = f" ({audit.unattributed:,} of no known sample)" if audit.unattributed else ""
    facts: Row = {
        "bad samples": samples if audit.samples else None,
        "bad elements": f"{audit.violations:,}{untraced}",
        "incomplete": "" if audit.complete else "Not all was checked, so there may be more.",
    }
    yield "facts", entries(facts) + data_facts.covered(audit, most)
    yield _table(audit.groups, _group_row, most)
    yield _table(data_facts.bad_samples(audit), _bad_sample_row, most)
    yield "whole_run", audit.histogram


def _group_row(group: AuditGroup) -> Row:
    return {
        "Where": phrase(phrases.place(group.site), Code(group.op)),
        "Value": None if group.value is None else Code(format_number(group.value)),
        "Elements": f"{group.count:,}",
        "Samples": phrase(ranges(group.samples, 20), code(group.dataset)),
        "Files": phrase(*first([Place(path) for path in group.paths], 5)),
        "Advice": phrase(group.cause.summary, group.cause.fix) if group.cause else (),
    }


def _bad_sample_row(pair: tuple[AuditLoader, BadSample]) -> Row:
    loader, bad = pair
    return {
        "Loader": Code(loader.name),
        "Sample": "a batch" if bad.sample is None else str(bad.sample),
        "Fault": data_facts.what_is_wrong(bad),
        "Source": data_facts.where_it_is(bad),
    }


def _history(report: Report, most: int) -> Iterator[Block]:
    yield "curves", plots.curves(report)
    yield _table(summary.metrics(report), _series_row, most, "The last values of each metric")


def _series_row(series: Series) -> Row:
    last = [f"{step}: {format_number(value)}" for step, value in series.points[-6:]]
    return {
        "Metric": Code(series.name),
        "Last values": f"{series.axis} {'; '.join(last)}",
        "Diverged": None if series.diverged_at is None else f"{series.axis} {series.diverged_at}",
    }


def _ranks(ranks: Sequence[Rank], most: int) -> Iterator[Block]:
    """Shows them in the order of failure, with neighbours that ended alike on one row."""
    shown = ranks[: min(most, MOST_RANK_BOXES)]
    yield "rank_boxes", (shown, len(ranks) - len(shown)) if ranks else None
    alike = itertools.groupby(ranks, lambda rank: (rank.state, rank.detail))
    yield _table([list(group) for _, group in alike], _rank_row, most)


def _rank_row(group: list[Rank]) -> Row:
    hosts = list(dict.fromkeys(rank.host for rank in group if rank.host))
    return {
        "Rank": ranges(rank.rank for rank in group),
        "Outcome": summary.RANK_STATES[group[0].state],
        "Host": code(listed(hosts, 3)),
        "Detail": group[0].detail,
    }


def _causes(event: Event, most: int) -> Iterator[Block]:
    for position, cause in enumerate(event.causes[:most], 1):
        rejected = [each for each in cause.changes if each.objections]
        facts = {
            "seen": first(cause.evidence, most) or NO_EVIDENCE,
            "fix": cause.fix,
            "open": cause.open_question and f"Only you can tell {cause.open_question}.",
            "rejected": [(f"{each.text}.", *each.objections[:most]) for each in rejected[:most]],
            "check": cause.check and Aside("Run this:"),
        }
        yield "heading", (f"{position}. {cause.summary}", Code(cause.id))
        yield "facts", entries(facts)
        yield "listing", cause.check
    yield "remark", phrases.omitted(len(event.causes) - most)
    if event.wont_help:
        yield "heading", ("What will not help",)
        yield "bullets", first(event.wont_help, most)


def _failure(event: Event, most: int) -> Iterator[Block]:
    facts = {
        "failure": event.title,
        "means": event.meaning,
        "source": phrases.place(event),
        "condition": code(event.condition),
        "message": code(event.message),
        "kernel": code(event.kernel),
        "reached by": code(listed(event.ops, 12)),
        "family": code(event.family),
        "signature": code(event.signature),
    }
    yield "threads", plots.thread_map(event)
    # Of a failure that the probe stopped, the pinpoint has said everything.
    yield "facts", entries(facts) if event.signature or event.condition or event.meaning else None
    yield "references", first(event.references, most)


def _traceback(report: Report, most: int) -> Iterator[Block]:
    whole = report.traceback
    if whole.frames or whole.exception:
        cut = len(whole.frames) - most
        yield "remark", whole.reason
        yield "remark", f"{cut:,} outer frames were cut to fit." if cut > 0 else None
        yield "frames", dataclasses.replace(whole, frames=whole.frames[-most:])


def _event_row(event: Event) -> Row:
    return {
        "Role": "after-effect" if event.role == "after-effect" else "separate failure",
        "Error": phrase(event.title or event.family, *summary.failure(event)),
        "Times": f"{event.count:,}",
        "Ranks": ranges(event.ranks),
    }


def _attempt_row(attempt: Attempt, report: Report, most: int) -> Row:
    device = f"on {attempt.device}" if attempt.device not in (None, attempt.kind) else ""
    detail = None if attempt.detail == report.verdict else attempt.detail
    measures = phrase(
        None if attempt.seconds is None else phrases.duration(attempt.seconds),
        None if attempt.steps is None else counted(attempt.steps, "step"),
        f"{counted(attempt.processes_probed, 'process')} probed",
        None if attempt.exit_status is None else f"exit status {attempt.exit_status}",
        None if attempt.seed is None else f"seed {attempt.seed}",
    )
    return {
        "Attempt": phrase(attempt.kind, Aside(device)),
        "Outcome": phrase(attempt.outcome, detail, Aside(", ".join(measures))),
        "Changes": phrase(*(f"• {change}" for change in first(attempt.changes, most))),
    }


def _file_row(file: FileChange) -> Row:
    return {
        "File": Place(file.path),
        "Change": f"{file.change} by attempt {file.attempt}",
        "Outcome, and the other version": phrase(file.outcome, Place(file.other_version or "")),
    }


def _environment(report: Report, most: int) -> list[phrases.Entry]:
    unknown = Aside("not in the log" if report.source == "log" else "not known")
    asked = {label: code(report.environment.get(k)) or unknown for k, label in ASKED_FOR.items()}
    others = [Code(f"{k} {text}") for k, text in report.environment.items() if k not in ASKED_FOR]
    variables = [Code(f"{name}={value}") for name, value in report.variables.items()]
    facts: Row = {
        "also": phrase(*first(others, most)),
        "command": code(phrases.command_line(report, most)),
        "variables": phrase(*first(variables, most)),
        "input": phrase(*first([Place(name) for name in report.inputs], min(most, 8))),
        "run folder": Place(report.run_dir or ""),
    }
    return entries({**asked, **facts})


def _without_middle(lines: tuple[str, ...], most: int) -> str:
    if len(lines) > most:
        head = most // 2
        lines = (*lines[:head], f"[{len(lines) - most:,} lines cut]", *lines[head - most :])
    return "\n".join(lines)
