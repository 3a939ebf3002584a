"""Numbers, places and lists in words, the same in every view."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from cudatriage import shell
from cudatriage.probe.protocol.pinpoint import Dataset, Frame, Link
from cudatriage.report import Event, Report
from cudatriage.wording import listed, ranges

T = TypeVar("T")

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
# A phrase, or its only part. Nothing is said of what is None or empty.
Said = Phrase | str | None


class Entry(NamedTuple):
    label: str  # empty for a row that continues the one before it
    phrase: Phrase


def entries(facts: Mapping[str, Said | Sequence[Said]]) -> list[Entry]:
    """Returns an entry for each fact that says something. A list gives rows under one label."""
    found = []
    for label, said in facts.items():
        rows = filter(None, [said] if isinstance(said, str | tuple | None) else said)
        found += [Entry("" if at else label, as_phrase(row)) for at, row in enumerate(rows)]
    return found


def as_phrase(said: Said) -> Phrase:
    return said if isinstance(said, tuple) else phrase(said)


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


def bracketed(numbers: Sequence[int]) -> str:
    return f"[{listed(numbers, 12)}]"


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


def first(items: Sequence[T], most: int, hint: str = "") -> list[T | Aside]:
    """Returns the start of a list, and a last item that counts the rest."""
    left = len(items) - most
    return [*items[:most], *([Aside(f"and {left:,} more{hint}")] if left > 0 else [])]


def omitted(count: int) -> str:
    return f"And {count:,} more, cut to fit." if count > 0 else ""


def event_name(event: Event) -> str:
    return event.title or event.message or event.family
