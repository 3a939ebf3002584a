"""Numbers, places and lists in words, the same in every view."""

import re
from collections.abc import Iterable, Sequence

from cudatriage import shell
from cudatriage.probe.protocol.pinpoint import Dataset, Frame, Link
from cudatriage.report import Event, Report

NO_EVIDENCE = "Common for this failure, but nothing here shows it."
INFERRED = (
    "This pinpoint is inferred: no op was caught in the act. It joins the line where the process "
    "died to the last non-finite tensor seen before that, which may not be what killed it."
)
ONLY_THE_LINE = "No op was caught in the act, so only the line where the process died is known."


class Code(str):
    """Text that is shown as it is, in a fixed-width font."""


class Place(Code):
    """A path, usually with a line number."""


class Aside(str):
    """Prose of second importance."""


# One fact or table cell: plain strings are prose.
Phrase = tuple[str, ...]


def phrase(*parts: str | None) -> Phrase:
    return tuple(part for part in parts if part)


def code(text: str | None) -> Code | None:
    return Code(text) if text else None


def place(where: Frame | Link | Dataset | Event | None) -> Place | None:
    if where is None or not where.file:
        return None
    return Place(where.file if where.line is None else f"{where.file}:{where.line}")


def library_place(frame: Frame) -> Place:
    """From the package's name on."""
    file = re.split(r"-packages[/\\]", frame.file)[-1]
    return Place(f"{file}:{frame.line}")


def inline_code(prose: str) -> list[str]:
    """Splits prose at its `quoted code`."""
    pieces = re.split(r"`([^`\n]++)`", prose)
    return [Code(piece) if i % 2 else piece for i, piece in enumerate(pieces) if piece]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(items: Sequence[object], most: int) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def bracketed(numbers: Sequence[int]) -> str:
    return f"[{listed(numbers, 12)}]"


def ranges(numbers: Iterable[int], most: int = 8, through: str = "-") -> str:
    """Such as "0-3, 5, 6 and 40 more"."""
    runs: list[list[int]] = []
    for value in sorted(set(numbers)):
        if runs and value == runs[-1][1] + 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    shown = ", ".join(
        str(low) if low == high else f"{low}{', ' if high == low + 1 else through}{high}"
        for low, high in runs[:most]
    )
    left = sum(high - low + 1 for low, high in runs[most:])
    return f"{shown} and {left:,} more" if left else shown


def numbered(noun: str, numbers: Sequence[int]) -> str:
    """Such as "rank 5" or "samples 0-3"."""
    return f"{noun}{'' if len(numbers) == 1 else 's'} {ranges(numbers)}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds // 360 / 10:.1f} h"


def change(link: Link, crash_step: int | None = None) -> str:
    """What an op did to the value, and when, if that was before the step of the crash."""
    earlier = crash_step is not None and link.step not in (None, crash_step)
    when = f"at step {link.step}" if earlier else None
    if link.after is None:
        return " ".join(phrase("in the backward pass" if link.backward else None, when))
    return " ".join(phrase("its gradient" if link.backward else None, link.effect, when))


def command_line(report: Report, most: int) -> str:
    left = len(report.command) - most
    return shell.join(report.command[:most]) + (f" [{left:,} arguments cut]" if left > 0 else "")


def first(texts: Sequence[str], most: int) -> list[str]:
    """The start of a list, and a last item that counts the rest."""
    left = len(texts) - most
    return [*texts[:most], *([Aside(f"and {left:,} more")] if left > 0 else [])]


def event_name(event: Event) -> str:
    return event.title or event.message or event.family
