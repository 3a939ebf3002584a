"""What came of `fix`, in words: the evidence for a change, and why the others were not kept."""

from collections.abc import Iterator

from cudatriage.report import Report
from cudatriage.views import phrases, summary
from cudatriage.views.phrases import Aside, Phrase
from cudatriage.views.summary import Entry, labelled


def held(report: Report) -> bool:
    return report.fix is not None and report.fix.outcome == "held"


def evidence(report: Report, most: int) -> list[Entry]:
    """Everything but the outcome, the diff and the next step, which come before it."""
    if (fix := report.fix) is None:
        return []
    groups: dict[str, list[Phrase]] = {
        "trial": [(each.why,) for each in fix.changes if each.kept],
        "effect": [(text,) for text in fix.effects],
        "not kept": list(_not_kept(report)),
        "beware": [(text,) for text in fix.consequences],
        "next fault": [(fix.next_cause.summary,)] if fix.next_cause else [],
    }
    entries = []
    for label, rows in groups.items():
        rows = list(dict.fromkeys(rows))
        more = [(Aside(f"and {len(rows) - most:,} more"),)] if len(rows) > most else []
        entries += labelled(label, [*rows[:most], *more])
    return entries


def _not_kept(report: Report) -> Iterator[Phrase]:
    """A change that only waits for the user's answer is in the next step already."""
    cause = summary.cause_to_mend(report)
    waiting = cause.changes if cause and cause.open_question else ()
    for each in report.fix.changes if report.fix else ():
        if not each.kept and (each.change.objections or each.change not in waiting):
            yield f"{each.change.text}.", Aside(each.why)


def diff_lines(patch: str | None, most: int) -> list[tuple[str, str]]:
    """Each line of a diff, after its kind: "added", "removed", "heading" or "context"."""
    lines = phrases.first((patch or "").splitlines(), most)
    return [(_kind(line), line) for line in lines]


def _kind(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/", "@@")):
        return "heading"
    return {"+": "added", "-": "removed"}.get(line[:1], "context")
