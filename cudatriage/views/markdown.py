"""The report as the body of a GitHub issue: the answer in view, the details folded."""

import re
from collections.abc import Iterable, Iterator, Sequence

from cudatriage.probe.protocol.pinpoint import Frame, Link, Pinpoint
from cudatriage.report import Audit, Cause, Event, Report
from cudatriage.views import fix_facts, phrases, summary, tables
from cudatriage.views.phrases import Code, Phrase, first, inline_code, phrase
from cudatriage.views.sharing import Draft, Drafts, folded_log, is_web_link
from cudatriage.views.strings import one_line
from cudatriage.views.summary import Entry
from cudatriage.views.tables import Table

MAX_SIZE = 60_000
_GITHUB_THREAD = re.compile(r"github\.com/.*/(?:issues|pull|discussions)/", re.IGNORECASE)


def render_markdown(report: Report, redact: bool) -> str:
    return Drafts(report, redact).first_to_fit(markdown_of, MAX_SIZE)


def markdown_of(draft: Draft) -> str:
    report, most = draft.report, draft.rows
    blocks = [*_answer(report, most)]
    for title, content in _details(report, most):
        if body := "\n\n".join(filter(None, content)):
            blocks.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
    footer = [f"Made by cudatriage {report.tool_version}.", *draft.footnotes]
    blocks.append(f"<sub>{prose(' '.join(footer))}</sub>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _answer(report: Report, most: int) -> Iterator[str]:
    yield f"### {prose(summary.headline(report))}"
    for caution in first(summary.cautions(report), most):
        yield f"> [!WARNING]\n> {prose(caution)}"
    trials = _facts(fix_facts.evidence(report, most))
    if report.fix and fix_facts.held(report):
        diff = "\n".join(line for _, line in fix_facts.diff_lines(report.fix.patch, most))
        yield from (diff and fenced(diff, "diff"), *_next_step(report), trials, *_crash(report))
    else:
        yield from (*_crash(report), trials, *_next_step(report))


def _crash(report: Report) -> Iterator[str]:
    if report.fix:
        yield f"**The crash:** {prose(summary.verdict(report))}"
    yield _facts(summary.facts(report))
    if cause := summary.leading_cause(report):
        title = "Likely cause" if cause.evidence else "Common cause, not shown here"
        yield f"**{title}:** {joined(phrase(cause.summary, cause.fix))}"


def _next_step(report: Report) -> Iterator[str]:
    if step := summary.next_step(report):
        yield f"**{summary.step_heading(report).title}:** {prose(step.text)}"
        yield fenced(step.command) if step.command else ""


def _details(report: Report, most: int) -> Iterator[tuple[str, Iterable[str]]]:
    if report.events:
        yield "Likely causes", _causes(report.events[0], most)
    yield "All the values", _censuses(report, most)
    if report.pinpoint:
        path = tables.path_of_limit(report.pinpoint, most)
        yield "From the layer to its setting", ["\n".join(f"1. {joined(row)}" for row in path)]
        yield "The tensor", _tensor(report.pinpoint, most)
    if report.audit:
        yield "Every bad sample", _audit(report.audit, most)
    yield "Training history", [_table(tables.histories(report, most))]
    yield "Ranks", [_table(tables.ranks(report, most))]
    if report.events:
        yield "The failure", _failure(report.events[0], most)
    yield "Other errors", [_table(tables.other_events(report, most))]
    yield "Traceback", _traceback(report, most)
    yield "Attempts", [_table(tables.attempts(report, most))]
    yield "Files", [_table(tables.files(report, most))]
    yield "Environment", [_facts(tables.environment(report, most))]
    yield "Notes", [_bullets(report.notes, most)]
    yield "Log", [fenced(folded_log(report.excerpt, most * 2))] if report.excerpt else []


def _causes(event: Event, most: int) -> Iterator[str]:
    for position, cause in enumerate(event.causes[:most], 1):
        yield from _cause(position, cause, most)
    yield _omitted(len(event.causes) - most)
    if event.wont_help:
        yield "#### What will not help"
        yield _bullets(event.wont_help, most)


def _cause(position: int, cause: Cause, most: int) -> Iterator[str]:
    yield f"#### {position}. {prose(cause.summary)}"
    yield _bullets(cause.evidence or [phrases.NO_EVIDENCE], most)
    if cause.check:
        yield f"**Check:**\n\n{fenced(cause.check)}"
    if cause.fix:
        yield f"**Fix:** {prose(cause.fix)}"
    if cause.open_question:
        yield f"**Only you can tell** {prose(cause.open_question)}."
    if rejected := tables.rejected_changes(cause, most):
        yield f"**Rejected:**\n\n{_bullets(rejected, most)}"


def _censuses(report: Report, most: int) -> Iterator[str]:
    for title, split, limit in tables.censuses(report):
        against = "" if limit is None else f", for a limit of {limit}"
        yield f"#### {prose(title)}{against} {prose(tables.census_caption(split))}"
        yield _table(tables.census_values(split, most))
        yield _table(tables.first_bad_samples(split, most))


def _tensor(pinpoint: Pinpoint, most: int) -> Iterator[str]:
    yield _facts(tables.tensor(pinpoint))
    links, omitted = tables.path_of_value(pinpoint, most)
    if links:
        yield "The path of the value to the crash:"
        yield "\n".join(f"1. {_link(link, pinpoint.step)}" for link in links)
        yield _omitted(omitted)


def _link(link: Link, crash_step: int | None) -> str:
    did = f"{link.op}: {phrases.change(link, crash_step)}".rstrip(": ")
    return joined(phrase(phrases.place(link), phrases.code(link.code), f"({did})"))


def _audit(audit: Audit, most: int) -> Iterator[str]:
    yield _facts(tables.audit_facts(audit, most))
    yield _facts(tables.covered(audit, most))
    yield _table(tables.audit_groups(audit, most))
    yield _table(tables.bad_samples(audit, most))


def _failure(event: Event, most: int) -> Iterator[str]:
    yield _facts(tables.kernel(event))
    yield "\n".join(f"- {_reference(text)}" for text in event.references[:most])
    yield _omitted(len(event.references) - most)


def _reference(text: str) -> str:
    # A link to a GitHub thread would leave a "mentioned this" in it for every report pasted.
    return f"<{text}>" if is_web_link(text) and not _GITHUB_THREAD.search(text) else span(text)


def _traceback(report: Report, most: int) -> Iterator[str]:
    frames, omitted = tables.frames(report, most)
    lines = [f"[{omitted:,} outer frames cut]"] if omitted else []
    lines += [_frame(frame) for frame in frames]
    lines += phrase(report.traceback.exception)
    if lines:
        yield prose(report.traceback.reason or "")
        yield fenced("\n".join(lines))


def _frame(frame: Frame) -> str:
    function = f", in {frame.function}" if frame.function else ""
    mark = "  <- bystander" if frame.bystander else "  <- your code" if frame.user else ""
    source = f"\n  {frame.code}" if frame.code else ""
    return f'File "{frame.file}", line {frame.line}{function}{mark}{source}'


def _facts(facts: list[Entry]) -> str:
    """A row with no label continues the one before it."""
    return "\n".join(
        f"- **{prose(label) or '?'}:** {joined(parts)}" if label else f"  - {joined(parts)}"
        for label, parts in facts
    )


def _bullets(texts: Sequence[str], most: int) -> str:
    return "\n".join(f"- {prose(text)}" for text in first(texts, most))


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    rows = [table.headings, ["---"] * len(table.headings), *(map(cell, r) for r in table.rows)]
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    return f"{lines}\n\n{_omitted(table.omitted)}".rstrip()


def _omitted(count: int) -> str:
    return f"And {count:,} more, cut to fit." if count > 0 else ""


# A backslash does not stop GitHub from making a mention, a reference or a link of a word.
# A code span does, and reads better unrendered.
_ACTIVE = re.compile(r"[\\`*<>|~&@#$]|://|www\.|(?<![^\W_])_|_(?![^\W_])|:[\w+-]++:|(?i:gh-)\d")
_STARTS_A_BLOCK = re.compile(r"^(\d{1,9}(?=[.)]\s)|(?=[-+=]))")
# GitHub's parser gives up on counting very long runs of backticks.
_LONG_RUN = re.compile(r"`{33,}")


def prose(text: str) -> str:
    pieces = [
        span(piece) if isinstance(piece, Code) else re.sub(r"\S+", _word, piece)
        for piece in _separated(inline_code(one_line(text)))
    ]
    return _STARTS_A_BLOCK.sub(r"\1\\", "".join(pieces))


def _separated(pieces: list[str]) -> list[str]:
    """Two code spans that touched would read as one longer run of backticks."""
    apart: list[str] = []
    for piece in pieces:
        if apart and _is_code_at(apart[-1], -1) and _is_code_at(piece, 0):
            apart.append(" ")
        apart.append(piece)
    return apart


def _is_code_at(piece: str, end: int) -> bool:
    if isinstance(piece, Code):
        return True
    return not piece[end].isspace() and bool(_ACTIVE.search(piece.split()[end]))


def _word(match: re.Match[str]) -> str:
    word = match[0]
    if not _ACTIVE.search(word):
        return word.replace("[", "\\[")
    core = word.rstrip(".,;")
    return span(core) + word[len(core) :]


def span(text: str) -> str:
    text, ticks = _delimited(one_line(text) or " ", 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def fenced(text: str, language: str = "text") -> str:
    text, ticks = _delimited(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _delimited(text: str, fewest: int) -> tuple[str, str]:
    text = _LONG_RUN.sub(lambda run: f"[{len(run[0]):,} backticks]", text)
    longest = max(map(len, re.findall(r"`+", text)), default=0)
    return text, "`" * max(fewest, longest + 1)


def joined(parts: Phrase, separator: str = " ") -> str:
    return separator.join(span(p) if isinstance(p, Code) else prose(p) for p in parts)


def cell(parts: Phrase) -> str:
    return joined(parts, "<br>").replace("|", "\\|")
