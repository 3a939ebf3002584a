"""Reads single assertions out of cleaned text, however little of each survived."""

import functools
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cudatriage.facts.assertion_line import COORDINATE_LABEL, NO_FILE, TRIPLE
from cudatriage.facts.log_facts import shorten
from cudatriage.logs.parse.lines import is_prose, prefix_length

_MAX_CONDITION = 500
_MARKER_REACH = 160  # how far after an assertion its repeat marker may stand
# A condition never runs into the next assertion, though interleaved output can make it seem to.
_SAME_LINE = r"(?!Assertion |side assertion |\.(?:cu|hip):\d|block: \[|thread: \[)[^\n]"
_UNQUOTED = rf"(?:(?!`){_SAME_LINE})"
_QUOTED = rf"(?:{_SAME_LINE}|\n(?!\n))"
_PLAIN = rf"[^`'\n:]{{1,{_MAX_CONDITION}}}+(?<!ssertion )"  # most conditions, in one quick step
_BARE = rf"(?:{_SAME_LINE}|\n(?![\nA-Z\[]))"  # with no quotes, a new record must end it
# It opens with a literal, for speed. Then come the form that prints values, the usual one, the
# usual one without its backticks, and one that was cut just after its condition.
_ASSERTION = re.compile(
    r"ssertion(?<=[Aa]ssertion)(?!Error|Fail|s\b)[\s*:]{0,12}+(?:"
    rf"failed: (?:`|(?<=\]: Assertion failed: ))(?P<tagged>{_UNQUOTED}{{1,400}}?)(?:`|(?=: [A-Z]))"
    r"(?:: (?P<values>(?:(?!\[CUDA_KERNEL)[^\n]){1,400}))?"
    rf"|`(?P<quoted>{_PLAIN}|{_QUOTED}{{0,{_MAX_CONDITION}}}?)(?P<close>[`'])[\s*]{{0,12}}failed"
    rf"|(?P<bare>{_BARE}{{1,{_MAX_CONDITION}}}?)[\s*]{{0,12}}failed(?![a-z:]| \(| to )"
    rf"|`(?P<unfinished>{_UNQUOTED}{{1,400}})`(?!\w))"
)
# Old CPU checks give their place after the condition.
_HOST_PLACE = re.compile(r"\.?[^\n]{0,120}?\sat [^\n]{0,300}?(\w+\.c(?:pp)?):(\d{1,7})")
_FILE = rf"(?<![\w.+-])([\w.+-]{{1,120}}\.(?:cuh?|hip|hpp|h|cpp|cc|c|py)|{NO_FILE})"
_LOCATION = re.compile(rf"{_FILE}: ?(\d{{1,7}}):", re.ASCII)
_COORDINATES = re.compile(rf"block:\s*{TRIPLE},\s*thread:\s*{TRIPLE}[\s:*]*$")
_ANY_COORDINATES = re.compile(rf"{COORDINATE_LABEL}|\d, ?\d+, ?\d+\]")
_FROM_A_KERNEL = re.compile(rf"{_ANY_COORDINATES.pattern}|^ (?:operator\(\)|lambda \[)")
_KERNEL_END = re.compile(r":?\s*(?:block|global id):|:?\s*Device-side|[:\s*]*$")
# What is left when a terminal cuts the line short or a translator rewrites it.
_CUT_CONDITION = re.compile(r"(?:[Aa]ssertion `?|`)([^\n]{1,400}?)(?:`.*|[$>.…]*)$")
_TAIL_ONLY = re.compile(r"`([^`\n]{5,300})` failed")
# A marker such as "[repeated 31x across cluster]", on the same line or the next.
_REPEATS = re.compile(
    r"[^\n]{0,12}?(?:\n[^\n]{0,120}?)??(?P<earlier>(?:[Pp]revious|[Ll]ast) \w+ )?"
    r"[Rr]epeated (?P<times>\d[\d,]{0,11}) ?(?:x\b|(?P<more>more )?times(?!: \[))"
)
_REPEATS_BEFORE = re.compile(r"message repeated (\d{1,9}) times: \[")
_MARKDOWN_ESCAPE = re.compile(r"\\(?=[_*<>\[\]&`])")
# The line that stands for a flood in our own text report.
_IN_OUR_REPORT = re.compile(
    r"^  what    (?:(\S+):(\d{1,7})\s+)?(\S[^\n]{0,500}?)\s+\(assertion failed(?: ([\d,]+) times)?",
    re.M,
)
_MAX_HEAD, _MAX_PREFIX = 900, 300

Thread = tuple[tuple[int, ...], int]  # the block, and the thread's x


class Printed(NamedTuple):
    """One assertion as it stands in the text."""

    start: int
    prefix: str  # what precedes it on its line
    file: str | None
    line: int | None
    kernel: str | None
    condition: str | None
    detail: str | None = None
    form: Literal["device", "host", "quoted"] = "device"
    thread: Thread | None = None
    times: int = 1
    garbled: bool = False  # another process wrote into it, so its location may be wrong


class _Head(NamedTuple):
    offset: int
    file: str | None = None
    line: int | None = None
    kernel: str | None = None


def read_assertions(text: str) -> Iterator[Printed]:
    """Yields every assertion in the text, whole or in part, and those that our own report names."""
    for ours in _IN_OUR_REPORT.finditer(text) if "(assertion failed" in text else ():
        line, times = (int(n.replace(",", "")) if n else None for n in ours.group(2, 4))
        yield Printed(ours.start(), "", ours[1], line, None, ours[3], times=times or 1)
    done = 0
    for match in _ASSERTION.finditer(text):
        if printed := _whole(text, max(done, match.start() - _MAX_HEAD), match):
            if printed.start - done > 12:
                yield from _fragments(text, done, printed.start)
            done = match.end()
            yield printed
    yield from _fragments(text, done, len(text))


def _whole(text: str, earliest: int, match: re.Match[str]) -> Printed | None:
    before = text[earliest : max(earliest, match.start() - 1)]
    coordinates = _COORDINATES.match(before, max(0, before.rfind("block:")))
    rocm = before.rstrip().endswith("Device-side")
    on_device = bool(coordinates or rocm or _ANY_COORDINATES.search(before[-40:]))
    head = _head(before[: coordinates.start()] if coordinates else before, on_device)
    start = earliest + head.offset
    prefix = _prefix_before(before, head.offset)
    raw = next(
        match[name]
        for name in ("tagged", "quoted", "bare", "unfinished")
        if match[name] is not None
    )
    condition = _tidy_condition(raw)
    if not on_device:
        return _off_device(Printed(start, prefix, *head[1:], condition), text, match)
    intact = coordinates or rocm or "local id" in before
    thread = None
    if coordinates:
        x, y, z, thread_x = map(int, coordinates.groups()[:4])
        thread = (x, y, z), thread_x
    return Printed(
        start,
        prefix,
        *head[1:],
        condition,
        detail=match["values"] and shorten(match["values"].strip()),
        thread=thread,
        times=_times(text, prefix, match.end()),
        garbled=not intact or "\n" in before[head.offset :],
    )


def _off_device(printed: Printed, text: str, match: re.Match[str]) -> Printed | None:
    """Tells whether one with no thread is a host check, was shortened by hand, or is prose."""
    if place := _HOST_PLACE.match(text, match.end()):
        return printed._replace(file=place[1], line=int(place[2]), kernel=None, form="host")
    if printed.file and match["close"] == "'":
        return None  # the C library's assert(), in host code
    if printed.file and printed.file.endswith((".cu", ".cuh", ".hip")):
        return printed._replace(times=_times(text, printed.prefix, match.end()))
    after = text[match.end() : match.end() + 200].partition("\n")[0]
    if not printed.condition or is_prose(printed.prefix, after):
        return None
    return printed._replace(form="quoted", times=_times(text, printed.prefix, match.end()))


def _prefix_before(text: str, end: int) -> str:
    """The line up to `end`. A cut start is marked, or a number there could pass for a rank."""
    line = text[max(0, end - _MAX_PREFIX) : end].rpartition("\n")[2]
    return f"...{line}" if len(line) == _MAX_PREFIX else line


def _head(before: str, on_device: bool) -> _Head:
    """Finds an assertion's location, first on its own line, which repeats and so is cached."""
    skipped = before.rfind("\n") + 1
    head = _last_location(before[skipped:], on_device)
    if head.file or not skipped:
        return _Head(skipped + head.offset, *head[1:])
    return _last_location(before, on_device)


@functools.lru_cache(maxsize=256)
def _last_location(before: str, on_device: bool) -> _Head:
    """The last location in the text, if it can belong to the assertion that follows."""
    locations = list(_LOCATION.finditer(before))
    if not locations:
        return _Head(len(before))
    location = locations[-1]
    rest = before[location.end() :]
    if rest.count("\n") > (6 if on_device else 2) or "Warning" in rest:
        return _Head(len(before))
    if location[1] == "unknown" or location[1].startswith("<"):
        return _Head(location.start())
    return _Head(location.start(), location[1], int(location[2]), _kernel_name(rest))


@functools.lru_cache(maxsize=256)
def _kernel_name(rest: str) -> str | None:
    """The function's bare name. Old builds print its whole C++ signature."""
    end = _KERNEL_END.search(rest)
    signature = rest[: end.start() if end else None].strip()
    if signature.startswith("lambda"):
        return "operator()"
    name = re.match(
        r"(?:void )?((?:\w+::)*operator\(\)|[A-Za-z_][\w:]{0,120}\w)", signature, re.ASCII
    )
    return name[1] if name and name[1] != "unknown" else None


@functools.lru_cache(maxsize=256)
def _tidy_condition(raw: str) -> str:
    """Without the line breaks, prefixes and Markdown that were added on the way."""
    first, *wrapped = raw.split("\n")
    text = " ".join([first, *(line[prefix_length(line) :] for line in wrapped)])
    text = _MARKDOWN_ESCAPE.sub("", text)
    text = " ".join(text.split()).strip("`' ").removeprefix("**").removesuffix("**").strip("` ")
    return text[1:-1] if text.count('"') == 2 and text[0] == text[-1] == '"' else text


def _times(text: str, prefix: str, end: int) -> int:
    """How many printings this one stands for, by the markers of Ray, syslog and `--tee`."""
    if "repeated" in prefix and (marker := _REPEATS_BEFORE.search(prefix)):
        return int(marker[1])
    if text.find("epeated ", end, end + _MARKER_REACH) < 0 or not (
        marker := _REPEATS.match(text, end)
    ):
        return 1
    if "ssertion" in marker[0] or (marker[0].endswith("x") and "\n" in marker[0]):
        return 1  # the marker belongs to the next line
    return int(marker["times"].replace(",", "")) + bool(marker["more"] or marker["earlier"])


def _fragments(text: str, start: int, end: int) -> Iterator[Printed]:
    """Assertions that lack their end or their beginning, between the whole ones."""
    gap = text[start:end]
    if not (".cu" in gap or ".hip" in gap or "` failed" in gap):
        return
    found = False
    for location in _LOCATION.finditer(gap):
        rest = gap[location.end() : location.end() + _MAX_HEAD].partition("\n")[0]
        rest = _LOCATION.split(rest, 1)[0]
        if location[1].endswith((".cu", ".cuh", ".hip")) and not re.search("(?i)error|warn", rest):
            found = True
            remnant = _CUT_CONDITION.search(rest)
            yield Printed(
                start + location.start(),
                _prefix_before(gap, location.start()),
                location[1],
                int(location[2]),
                _kernel_name(rest),
                None,
                detail=remnant and remnant[1],
                form="device" if _FROM_A_KERNEL.search(rest) else "quoted",
            )
    if not found and (tail := _TAIL_ONLY.search(gap)):
        prefix = _prefix_before(gap, tail.start())
        if not is_prose(prefix, gap[tail.end() :]) and "ssertion" not in prefix:
            yield Printed(start + tail.start(), "", None, None, None, None, tail[1], "quoted")
