"""What a log shows, before anything is judged.

A `position` orders things within one file. It is close to the byte offset, but not equal to it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import regex

from cudatriage.errors import TriageError
from cudatriage.probe.protocol.pinpoint import Frame

PATTERN_TIMEOUT = 2.0


def shorten(text: str, limit: int = 300) -> str:
    """Cut at whitespace, so that no half of a secret is left for redaction to miss."""
    if len(text) <= limit:
        return text
    return f"{text[: limit + 1].rpartition(' ')[0].rstrip()} ...".lstrip()


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    """A look-up in regex's own cache costs more than most searches."""
    return regex.compile(pattern, regex.MULTILINE)


def find_all(pattern: str, text: str) -> Iterator[regex.Match[str]]:
    """Run a signature's pattern. Users write these, so none may hang the tool."""
    try:
        yield from _compiled(pattern).finditer(text, timeout=PATTERN_TIMEOUT)
    except TimeoutError:
        raise TriageError(f"a signature's pattern is too slow: {pattern}") from None


def find(pattern: str | None, text: str) -> regex.Match[str] | None:
    return next(find_all(pattern, text), None) if pattern else None


@dataclass(frozen=True)
class SearchPhrase:
    """Something to look for. `pattern` is tried only near one of `words`."""

    id: str
    pattern: str
    words: tuple[str, ...]
    failure: bool  # an error message, as opposed to a clue
    anywhere: bool = True  # worth searching the whole of a large log for
    in_settings: bool = True  # it counts even on a line that lists the job's settings


class Printing(NamedTuple):
    """Where and when something was printed."""

    position: int
    host: str | None = None
    time: str | None = None  # "MMDD HH:MM:SS.ffffff", which sorts


@dataclass
class Sighting:
    """Every match of one phrase."""

    text: str
    count: int = 0
    printings: dict[int | None, Printing] = field(default_factory=dict)  # the first, by rank


@dataclass
class Assertion:
    """Every printing of one assertion."""

    file: str | None
    line: int | None
    condition: str | None  # None where it was cut off or translated away
    kernel: str | None = None
    detail: str | None = None  # printed values, or what is left of a cut condition
    form: Literal["device", "host", "quoted"] = "device"  # quoted: nothing shows who printed it
    count: int = 0
    printings: dict[int | None, Printing] = field(default_factory=dict)
    threads: set[tuple[tuple[int, ...], int]] = field(default_factory=set)  # (block, thread x)
    threads_complete: bool = True


@dataclass
class PrintedStack:
    """One Python traceback, or as much of it as was pasted."""

    position: int
    rank: int | None = None
    # "dump" is the thread that faulthandler names as current; "thread" is any other.
    style: Literal["traceback", "debugger", "dump", "thread"] = "traceback"
    frames: list[Frame] = field(default_factory=list)  # outermost first
    last_code: str | None = None  # the deepest source line, even where its frame is lost
    exception: str | None = None
    exception_position: int | None = None
    failures: set[str] = field(default_factory=set)  # phrases that the exception holds
    blocking: bool | None = None  # what the text after the exception says about launches
    chained: bool = False  # raised while handling the one before


class Reading(NamedTuple):
    position: int
    step: int | None
    value: float


class Progress(NamedTuple):
    """The last line that says how far the job got."""

    epoch: int | None
    step: int | None
    text: str


@dataclass
class LogFacts:
    """All that was taken from one file."""

    name: str
    empty: bool = False
    assertions: list[Assertion] = field(default_factory=list)
    sightings: dict[str, Sighting] = field(default_factory=dict)
    mention: str | None = None  # a sentence that only talks about an error
    stacks: list[PrintedStack] = field(default_factory=list)
    metrics: dict[str, list[Reading]] = field(default_factory=dict)
    progress: Progress | None = None
    seconds_run: int | None = None
    checkpoint: str | None = None
    ranks: dict[int, str | None] = field(default_factory=dict)  # each rank seen, and its host
    environment: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    first_lines: str = ""
    last_lines: str = ""  # what the job said just before its first failure, then that line
    dead_tests: list[str] = field(default_factory=list)  # pytest's names, for the first two
    excerpt: tuple[str, ...] = ()
    warnings: list[str] = field(default_factory=list)


class SavedReport(NamedTuple):
    """An input that is no log, but the JSON of an earlier report."""

    name: str
    data: bytes
