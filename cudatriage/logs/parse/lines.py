"""Splits text into lines, and tells the job's own words from a launcher's prefix and from prose.

Prose is an error that is only talked about, or that stands in source code.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudatriage.facts.log_facts import Printing

_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_LEVEL = "(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_ZONE = r"(?:Z|[+-]\d\d:?\d\d)"
_SHARDS = r"(?: [DEPT]P\d+){0,4}"  # SGLang
_PREFIXES = (
    r">(?![\w=])|\|(?= )|E(?=   )|={9}(?= )|^[*_`]{1,2}(?=[A-Z(\[])",  # quotes, tools, emphasis
    rf"\[?\d{{4}}[-/]\d\d[-/]\d\d[T _]{_CLOCK}{_ZONE}?(?:{_SHARDS}\])?(?: -(?= )|:)?",
    rf"\[{_CLOCK}\]|\[std(?:out|err)\]|\d+\.\ds\s+\d+(?=\s)",  # the last is Kaggle's
    rf"(?:[\w.]{{1,64}} - )?{_LEVEL} -(?: std(?:out|err) -)?|{_LEVEL} +\|(?: std(?:out|err) \|)?",
    rf"[A-Z][a-z][a-z] [ \d]\d {_CLOCK}",  # syslog
    r"[\w.-]{1,64} [\w.@-]{1,64}\[\d+\]:",  # journald's host and unit
    r"std(?:out|err) [FP](?= |$)|\[pod/[^\]]{1,200}\]",  # Kubernetes
    r"[a-z][\w.-]{0,64}(?:[-_]\d+ +(?:\||>>)|  +\|)",  # Compose
    r"\[[\w.:,-]{0,64}\d\](?:<std(?:out|err)>)?:|\[\d+\](?= )",  # torchrun, mpirun, line numbers
    r"\([^()]{0,80}pid=\d+[^()]{0,60}\)",  # Ray, vLLM
    rf"(?:[A-Z]{{4,8}} \d\d-\d\d|[EWI]\d{{4}}) {_CLOCK} [^\]]{{1,120}}\]",  # vLLM, glog
    r"(?:\d{1,5}|[a-z][\w.-]{0,40}[-.]\d+|\d+(?:\.\d+){3}):(?= |$)",  # srun -l, pdsh
)
_PREFIX = re.compile(rf"(?:\s{{0,8}}(?:{'|'.join(_PREFIXES)})){{0,8}}")
# Most telling first: under srun, a task's label may stand for a whole node of ranks.
_RANK_LABELS = (
    re.compile(r"\[rank(\d{1,6})\]|\brank=(\d{1,6})\b|(?:Worker_|\d )TP(\d{1,6})\b"),
    re.compile(r"\[(?:default|[\w.-]+:)(\d{1,6})\]:|\[\d+,(\d{1,6})\]<std|^ {0,4}(\d{1,4}): "),
)
_RANK_IN_MESSAGE = re.compile(r"\b(?:Rank|RANK) (\d{1,6})\]|^(?:-- )?Process (\d{1,6}) terminated")
_PROCESS = re.compile(r"pid=\d+|\[pod/[^\]]+|^[\w.-]+(?= +\|)|^[\w.-]+\d(?=: )")
_HOST = re.compile(r"\[([\w.-]+):\d+\]:|\bip=([\d.]+)|([\w.-]+) [\w.@-]+\[\d+\]:")
_FAILURE_TABLE = re.compile(r"(host|rank) +: ([\w.-]+)(?: \(local_rank|$)")
_TIME = re.compile(
    rf"(?:\b[EWIF](\d\d?)(\d\d)|(?<![\d:])(\d\d)[-/](\d\d)|\b({'|'.join(_MONTHS)}) +(\d\d?))"
    r"[T _](\d\d:\d\d:\d\d)(?:[.,](\d{1,6}))?"
)
_ERROR_NAME = r"[\w.]{0,60}(?:Error|Exception): ?"
_LEAD_IN = re.compile(
    rf"(?:\b{_ERROR_NAME}|\b(?:CUDA|HIP|cuda) (?:runtime )?error[ :(\d)]{{1,10}}"
    r"|(?<=: )an |[\"'`*(]){1,6}$"
)
_PRINTED_START = re.compile(
    rf"[*_`]*{_ERROR_NAME}|[\[(]?(?:ERROR|WARNING|CRITICAL|FATAL)\b|Program hit "
)
_SPEAKER = re.compile(
    r"(?i)\b(?:I|we|you|my|our|your|who|how|why|anyone|people|users|please|if|except|fix\w*"
    r"|avoids?|prevents?|solved?|may|might|can|could|would|will|should|about|sometimes|no more)\s"
    r"|\b(?:the|an?|this|that|of|into|causes?|hits?|gets?|getting|gives?|see|seeing|like|no|grep"
    r"|here,) $"
)
_GOES_ON = re.compile(
    r"[\"'`*]* (?:is(?! detected)|are|means|usually|often|happens|occurs|errors?|issues?|bug"
    r"|problem|(?:when(?:ever)?|if|after|while|but|and|so) (?:I|we|you)|(?:not )?in str)\b"
    r"|[\"'`*]*\?"
)
# Four words that lead up to a quotation. A logger's words would end in "error" or "failure".
_SENTENCE = re.compile(r"(?:(?<!\S)(?!(?i:error|fail|exception))[A-Za-z][a-z']*[,.]? ){4}$")
_SOURCE_CODE = re.compile(r"(?:raise |assert |(?:el)?if |with |self\.assert).*[\"']")
_HEADING = re.compile(r"(?:#{1,6}|//) ")
_FRAME = re.compile(r'", line \d|Traceback \(most|-> \d')
_GOES_ON_AS_PRINTED = re.compile(r"\W{0,4}(?:CUDA kernel errors|Search for|Tried to allocate \d)")


class Line(NamedTuple):
    position: int
    text: str  # without prefix, box borders or outer space
    whole: str
    rank: int | None
    stream: int | str | None  # tells one process's lines from another's
    host: str | None

    def printing(self) -> Printing:
        return Printing(self.position, self.host, time_of(self.whole))


def prefix_length(line: str) -> int:
    return found.end() if (found := _PREFIX.match(line)) else 0


def rank_label(prefix: str) -> re.Match[str] | None:
    return _RANK_LABELS[0].search(prefix) or _RANK_LABELS[1].search(prefix)


@functools.lru_cache(maxsize=1024)
def rank_of(prefix: str) -> int | None:
    label = rank_label(prefix)
    return int(_captured(label)) if label else None


def host_of(prefix: str) -> str | None:
    host = _HOST.search(prefix[:200]) if "]:" in prefix or "ip=" in prefix else None
    return _captured(host) if host else None


def time_of(line: str) -> str | None:
    if not (stamp := _TIME.search(line, 0, 200)):
        return None
    month, day = (part for part in stamp.groups()[:6] if part)
    number = _MONTHS.index(month) + 1 if month in _MONTHS else int(month)
    return f"{number:02}{int(day):02} {stamp[7]}.{stamp[8] or '':0<6}"


def _captured(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


def split_lines(text: str, position: int, file_rank: int | None) -> Iterator[Line]:
    """The lines that hold anything. `file_rank` is that of a file with one rank's output."""
    table: dict[str, str] = {}
    rows = text.split("\n")
    for whole in _join_box_rows(rows) if "│" in text else rows:
        line = _line(whole.rstrip(), position, file_rank)
        position += len(whole) + 1
        # torchrun's closing table names a rank and host, then says how that process ended.
        if entry := _FAILURE_TABLE.match(line.text):
            table[entry[1]] = entry[2]
        elif (
            line.text.startswith(("exitcode ", "traceback :")) and table.get("rank", "").isdecimal()
        ):
            line = line._replace(rank=int(table["rank"][:6]), host=table.get("host"))
        if line.text:
            yield line


def _line(whole: str, position: int, file_rank: int | None) -> Line:
    end = prefix_length(whole)
    text = whole[end:].strip()
    rank, stream, host = None, None, None
    if end:
        prefix = whole[: end + 1]
        text = text.rstrip("| ") if "|" in prefix else text
        rank, stream, host = _sender(prefix)
    may_name_rank = rank is None and ("Rank " in text or "RANK " in text or "Process " in text)
    if may_name_rank and (named := _RANK_IN_MESSAGE.search(text, 0, 200)):
        rank = int(_captured(named))
    return Line(position, text, whole, file_rank if rank is None else rank, stream, host)


@functools.lru_cache(maxsize=256)
def _sender(prefix: str) -> tuple[int | None, int | str | None, str | None]:
    """The rank, stream and host that a prefix gives."""
    rank = rank_of(prefix)
    process = _PROCESS.search(prefix) if rank is None else None
    return rank, process[0] if process else rank, host_of(prefix)


def _join_box_rows(lines: list[str]) -> Iterator[str]:
    """Rejoins a long path that rich has folded over several rows of its box."""
    held = ""
    for line in lines:
        row = line.rstrip()
        if held:
            row = line = held + row.partition("│ ")[2]
        folded = row.endswith(" │") and not row.endswith("  │") and row.count("│") == 2
        is_path = folded and len(row) < 1000 and not re.search(r"│ [ ❱\d]|:\d+ in\b", row)
        held = row[:-2] if is_path else ""
        if not held:
            yield line
    yield held


def is_prose(before: str, after: str) -> bool:
    """Whether a match is part of a sentence, given the start of its line and what follows it."""
    if _FRAME.search(before[-600:]) or _GOES_ON_AS_PRINTED.match(after):
        return False
    if _HEADING.match(before) or _SOURCE_CODE.match(before) or _GOES_ON.match(after):
        return True
    recent = before[-160:]
    lead = _LEAD_IN.sub("", recent)
    # "I get this: ..." and "[worker] failed: ..." both introduce real output.
    if _PRINTED_START.match(before) or lead.rstrip().endswith((":", "]")):
        return False
    quoted = recent[len(lead) :].startswith(("`", '"'))
    return bool(_SPEAKER.search(lead) or (quoted and _SENTENCE.search(lead)))
