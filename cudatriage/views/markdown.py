"""The report as the body of a GitHub issue: the answer in view, the details folded."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.report import Report, Traceback
from cudatriage.views import summary
from cudatriage.views.phrases import Code, Entry, Phrase, first, inline_code, phrase
from cudatriage.views.sections import Table, sections
from cudatriage.views.sharing import Draft, Drafts, is_web_link
from cudatriage.views.strings import one_line

MAX_SIZE = 60_000
_GITHUB_THREAD = re.compile(r"github\.com/.*/(?:issues|pull|discussions)/", re.IGNORECASE)


def render_markdown(report: Report, redact: bool) -> str:
    return Drafts(report, redact).first_to_fit(markdown_of, MAX_SIZE)


def markdown_of(draft: Draft) -> str:
    report, most = draft.report, draft.rows
    blocks = [*_answer(report, most)]
    for title, content in sections(report, most).items():
        if body := "\n\n".join(_WRITERS[kind](each) for kind, each in content if kind in _WRITERS):
            blocks.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
    blocks.append(f"<sub>{prose(draft.footer)}</sub>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _answer(report: Report, most: int) -> Iterator[str]:
    yield f"### {prose(summary.headline(report))}"
    for caution in first(summary.cautions(report), most):
        yield f"> [!WARNING]\n> {prose(caution)}"
    trials = _facts(summary.trials(report, most))
    if report.fix and summary.held(report):
        diff = "\n".join(line for _, line in summary.diff_lines(report.fix.patch, most))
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


def _reference(text: str) -> str:
    # A link to a GitHub thread would leave a "mentioned this" in it for every report pasted.
    return f"<{text}>" if is_web_link(text) and not _GITHUB_THREAD.search(text) else span(text)


def _frames(traceback: Traceback) -> str:
    return fenced("\n".join([*map(_frame, traceback.frames), *phrase(traceback.exception)]))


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


def _list(mark: str, items: Iterable[str]) -> str:
    return "\n".join(f"{mark} {item}" for item in items)


def _table(table: Table) -> str:
    cells = ([joined(cell, "<br>").replace("|", "\\|") for cell in row] for row in table.rows)
    rows = [table.headings, ["---"] * len(table.headings), *cells]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(phrase(table.title and f"#### {prose(table.title)}", lines, table.omitted))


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


_WRITERS: dict[str, Callable[[Any], str]] = {
    "heading": lambda parts: f"#### {joined(parts)}",
    "remark": prose,
    "listing": fenced,
    "facts": _facts,
    "bullets": lambda texts: _list("-", map(prose, texts)),
    "references": lambda texts: _list("-", map(_reference, texts)),
    "steps": lambda steps: _list("1.", (joined(parts) for _, parts in steps)),
    "table": _table,
    "frames": _frames,
}
