"""The terminal view: the answer, then the evidence, then one next step."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator

from cudatriage.probe.protocol.pinpoint import format_number
from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import Attempt, Audit, AuditLoader, Cause, NextStep, Report
from cudatriage.views import data_facts, phrases, summary
from cudatriage.views.phrases import Aside, Code, Entry, Phrase, Place, Said, entries, phrase
from cudatriage.views.strings import clip, map_text, one_line, printable
from cudatriage.views.terminal import Terminal
from cudatriage.wording import counted

SCREEN_LINES = 30
FEWEST_CAUSES = 2
MOST_EVIDENCE = 3
MOST_ROWS = 6
MOST_LINES_OF_A_LIST = 60
DIFF_COLOURS = {"added": "green", "removed": "red", "heading": "dim"}
LONGEST_TEXT = 600
GAP = "   "
LABEL_WIDTH = 8
CAUSE_INDENT = 5
SEE_BELOW = (Aside("see below"),)


def render_text(report: Report, terminal: Terminal) -> str:
    report = map_text(report, printable)
    page = _Page(terminal)
    failed = bool(report.events or report.pinpoint or (report.audit and report.audit.groups))
    verdict = page.prose(summary.verdict(report), "red" if failed else None, bold=True)
    warnings = page.remarks("Warning: ", summary.cautions(report), "yellow")
    facts = page.facts([*summary.facts(report), *_further_facts(report)])
    step = _next_step(page, report)
    ending = [page.remarks("Note: ", report.notes, "dim"), _saved(terminal, report)]
    if report.fix is None:
        taken = sum(len(block) + 1 for block in (verdict, warnings, facts, step, *ending) if block)
        causes = [] if report.pinpoint else _causes(page, report, SCREEN_LINES - taken)
        blocks = [verdict, warnings, facts, causes, step]
    else:
        held = summary.held(report)
        outcome = page.prose(report.fix.summary, "green" if held else "yellow", bold=True)
        trials = page.facts(summary.trials(report, MOST_ROWS))
        crash = [page.prose(f"The crash: {summary.verdict(report)}", bold=True), facts]
        if held:
            blocks = [outcome, warnings, page.diff(report.fix.patch), step, trials, *crash]
        else:
            blocks = [outcome, warnings, *crash, trials, step]
    return "\n\n".join("\n".join(block) for block in (*blocks, *ending) if block) + "\n"


def _further_facts(report: Report) -> Iterator[Entry]:
    scan = report.audit if report.source == "scan" else None
    if report.audit and not scan:
        yield from entries({"": _groups(report.audit)})
    if report.pinpoint:
        yield from entries({"why": _reasons(report)})
    if scan:
        yield from entries({"bad": _bad_samples(scan)})
        yield from data_facts.covered(scan, MOST_LINES_OF_A_LIST)
    elif not report.pinpoint:
        yield from entries({"ran": [_attempt(each) for each in report.attempts[-MOST_ROWS:]]})


def _reasons(report: Report) -> list[str]:
    """The leading cause and what speaks for it, less what the lines above have said."""
    cause = summary.leading_cause(report)
    if cause is None or not cause.evidence:
        return []
    fresh = summary.fresh_evidence(cause)
    return [cause.summary, *map(Aside, fresh[:MOST_EVIDENCE])]


def _groups(audit: Audit) -> list[Said]:
    several = len({group.dataset for group in audit.groups}) > 1
    rows = []
    for group in audit.groups:
        value = "a bad value" if group.value is None else format_number(group.value)
        samples = f" in {phrases.numbered('sample', group.samples)}" if group.samples else ""
        dataset = f" of {group.dataset}" if several and group.dataset and samples else ""
        count = Aside(f"({counted(group.count, 'element')})")
        rows.append(phrase(phrases.place(group.site), value + samples + dataset, count))
    return [*phrases.first(rows, MOST_ROWS, " in the JSON report")]


def _bad_samples(audit: Audit) -> list[Phrase]:
    # A sample that fails several checks is shown once. A row with no sample is a batch of its own.
    by_sample: dict[object, tuple[AuditLoader, BadSample]] = {}
    for loader, row in data_facts.bad_samples(audit):
        by_sample.setdefault(
            id(row) if row.sample is None else (id(loader), row.sample), (loader, row)
        )
    every = list(by_sample.values())
    rows = [
        phrase(
            f"{'a batch' if row.sample is None else row.sample} of {loader.name}",
            *data_facts.what_is_wrong(row),
            *data_facts.where_it_is(row),
        )
        for loader, row in every[:MOST_ROWS]
    ]
    more = f"and {len(every) - len(rows):,} more: `-o bad.csv` lists them all"
    return [*rows, (Aside(more),)] if len(every) > len(rows) else rows


def _attempt(attempt: Attempt) -> Phrase:
    took = "" if attempt.seconds is None else Aside(f"({phrases.duration(attempt.seconds)})")
    return phrase(f"{attempt.kind} attempt: {attempt.outcome}", took)


def _causes(page: _Page, report: Report, room: int) -> list[str]:
    """The likeliest causes, and as many more as fit in `room` lines."""
    causes, step = summary.causes(report), summary.next_step(report) or NextStep("")
    lines: list[str] = []
    heading = None
    for shown, cause in enumerate(causes):
        supported = any(later.evidence for later in causes[shown:])
        title = "Likely causes" if supported else "Common causes that nothing here shows"
        block = [] if title == heading else page.prose(title, "dim")
        block += page.prose(cause.summary, bold=True, lead=f"  {shown + 1}. ")
        block += _advice(page, cause, step if shown == 0 else NextStep(""))
        left = len(causes) - shown
        if shown >= FEWEST_CAUSES and len(lines + block) + (left > 1) > room:
            more = f"And {counted(left, 'less likely cause')}: see -o report.html."
            return lines + page.prose(more, "dim", lead="  ")
        lines, heading = lines + block, title
    return lines


def _advice(page: _Page, cause: Cause, step: NextStep) -> list[str]:
    """What the next step is about to say is not said twice."""
    lines = page.facts(entries({"seen": list(cause.evidence[:MOST_EVIDENCE])}), CAUSE_INDENT)
    if cause.check and cause.check == step.command:
        lines += page.facts([Entry("check", SEE_BELOW)], CAUSE_INDENT)
    elif cause.check:
        lines += page.pasteable(cause.check, " " * CAUSE_INDENT + "check".ljust(LABEL_WIDTH))
    if cause.fix:
        fix = SEE_BELOW if step.gives_fix else (cause.fix,)
        lines += page.facts([Entry("fix", fix)], CAUSE_INDENT)
    return lines


def _next_step(page: _Page, report: Report) -> list[str]:
    step = summary.next_step(report)
    if step is None:
        return []
    return page.prose(step.text, bold=True) + page.pasteable(step.command or "", "  ")


def _saved(terminal: Terminal, report: Report) -> list[str]:
    if not report.run_dir:
        return []
    return [f"Report: {one_line(terminal.path(os.path.join(report.run_dir, 'report.html')))}"]


class _Page:
    """Wraps and colours lines for one terminal."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def prose(
        self, text: str, colour: str | None = None, *, bold: bool = False, lead: str = ""
    ) -> list[str]:
        lines = _wrap(lead, text, self._terminal.width)
        return [self._terminal.paint(line, colour, bold=bold) for line in lines]

    def remarks(self, lead: str, texts: tuple[str, ...], colour: str) -> list[str]:
        shown = phrases.first(texts, MOST_ROWS, " in the JSON report.")
        return [line for text in shown for line in self.prose(text, colour, lead=lead)]

    def pasteable(self, text: str, lead: str) -> list[str]:
        """Never wrapped or cut, as either would change what it does."""
        leads = self._terminal.paint(lead, "dim"), " " * len(lead)
        lines = enumerate(text.strip("\n").splitlines())
        return [leads[i > 0] + self._terminal.paint(line, "green") for i, line in lines]

    def diff(self, patch: str | None) -> list[str]:
        return [
            self._terminal.paint(clip(line, LONGEST_TEXT), DIFF_COLOURS.get(kind))
            for kind, line in summary.diff_lines(patch, MOST_LINES_OF_A_LIST)
        ]

    def facts(self, facts: list[Entry], indent: int = 2) -> list[str]:
        lines = []
        label_width = max([LABEL_WIDTH, *(len(label) + 1 for label, _ in facts)])
        width = self._terminal.width - indent - label_width
        for label, parts in facts:
            for i, line in enumerate(self._flow(parts, width)):
                lead = self._terminal.paint(("" if i else label).ljust(label_width), "dim")
                lines.append(" " * indent + lead + line)
        return lines

    def _flow(self, parts: Phrase, width: int) -> list[str]:
        """Parts share a line while they fit. A path stays whole, so that it can be clicked."""
        lines: list[str] = []
        room = 0
        for part in parts:
            if isinstance(part, Place):
                pieces = [clip(one_line(self._terminal.path(part)), LONGEST_TEXT)]
            else:
                pieces = _wrap("", part, width)
            for piece in pieces:
                painted = self._paint(piece, part)
                if len(pieces) == 1 and len(GAP + piece) <= room:
                    lines[-1] += GAP + painted
                    room -= len(GAP + piece)
                else:
                    lines.append(painted)
                    room = width - len(piece)
        return lines

    def _paint(self, piece: str, part: str) -> str:
        if isinstance(part, Place):
            return self._terminal.paint(piece, "cyan")
        colour = "dim" if isinstance(part, Aside) else None
        return self._terminal.paint(piece, colour, bold=isinstance(part, Code))


def _wrap(lead: str, text: str, width: int) -> list[str]:
    return textwrap.wrap(
        one_line(clip(text, LONGEST_TEXT)),
        width,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )
