"""Reads frames as each tool prints them, and gathers them into a stack for each process."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable

from cudatriage.facts.log_facts import PrintedStack, shorten
from cudatriage.logs.parse.lines import Line
from cudatriage.probe.protocol.code_owner import is_user_file
from cudatriage.probe.protocol.pinpoint import Frame

_NAME = r"[\w.<>]{1,200}"
_NUMBER = r"\d{1,7}"
# Every style names its groups file_N, line_N and function_N. These put the source on the next line.
_PLAIN_STYLES = (
    # Python and faulthandler. Markdown eats "<module>", and a paste may start inside the path.
    rf"""(?:File ?["']|^(?=[^\s"]+", line)|File (?=\S+\.py, line))(?P<file_0>[^"]{{0,500}}?)"""
    rf"""(?:["']|(?<=\.py)), ?line (?P<line_0>{_NUMBER})"""
    rf"(?:,? in\b ?(?P<function_0>{_NAME}(?![\w(=.]))?)?",
    # pytest's short form
    rf"^(?P<file_1>\S{{1,400}}\.py):(?P<line_1>{_NUMBER}): in (?P<function_1>{_NAME})",
)
# These show a listing, whose arrow gives the line where the frame does not.
_LISTING_STYLES = (
    # IPython 8 and later
    rf"File (?P<file_2>[^\s\"][^\"]{{0,500}}?\.pyx?|<[\w -]+>):(?P<line_2>{_NUMBER})"
    rf"(?:, in (?P<function_2>{_NAME}))?",
    rf"(?P<file_3>(?:Cell|Input) In ?\[\d+\])(?:, line (?P<line_3>{_NUMBER})|, in )",
    r"(?P<file_4>[^\s\\/]{1,200}\.ipynb Cell \d+)",
    # older IPython
    r"(?P<file_5><ipython-input-[\w-]{1,60}>|^(?:[A-Za-z]:|[/~])[^\"():]{1,400}?\.py"
    rf"|(?<!\S)(?:[A-Za-z]:|[/~.])\S{{1,400}}\.py) in\b ?(?P<function_5>{_NAME})?",
    # rich
    rf"^│ (?P<file_6>[^\s│][^│]{{0,900}}?):(?P<line_6>{_NUMBER})"
    rf"(?: in ?(?P<function_6>{_NAME})?|(?= +│))",
)
_STYLES = (*_PLAIN_STYLES, *_LISTING_STYLES)
FRAME = "|".join(f"(?P<style_{number}>{style})" for number, style in enumerate(_STYLES))

_ARROW = re.compile(rf"(?:(?<![\w-])-+>|❱) *({_NUMBER})(?: |$)[ │]*")
_NOT_CODE = re.compile(r"[A-Z][a-z']*(?: [a-z']+,?){3} |.*Assertion")

MAX_FRAMES = 120
_MAX_GAP = 40  # lines without a frame, after which a stack counts as cut off
_USUAL_LENGTH = 400
_TOKEN = re.compile(
    r"(?P<header>(?:Original )?Traceback \(most recent call last\))"
    r"|(?P<dump>(?:Current thread 0x\w+|Stack) [^(]{0,40}\(most recent call first\))"
    r"|(?P<thread>Thread 0x\w+ [^(]{0,40}\(most recent call first\))"
    r"|(?P<debugger>Exception has occurred: [\w.]{1,100})"
    r"|(?P<chain>During handling of the above|The above exception was the direct)"
    rf"|{FRAME}"
    r"|(?P<exception>(?<![\w.'\"(])(?<!except )(?<!raise )(?<!> )(?:[a-z_]\w{0,40}\.){0,8}"
    r"(?:(?:[A-Z]\w{0,60})?(?:Error|Exception)(?:\([\w.]+\))?:(?!:)|KeyboardInterrupt\b"
    r"|^[A-Z]\w{0,60}Error$))"
)
_WORTH_A_LOOK = re.compile(
    r"File |Error|Exception|most recent|line \d| in\b|\.py|In ?\[|Interr|above"
)
_OF_A_TRACEBACK = re.compile(r'File "|Error|Traceback')
_DUMPED_FRAME = re.compile(r'", line \d+ in ')  # only faulthandler leaves out the second comma
_SCRIPT_FOLLOWS = "operation failed in the TorchScript interpreter"
_RERAISED = re.compile(r"Caught \w+ in (?:replica|DataLoader worker|pin memory)")
# Where a message ends if its line breaks were lost.
_NEXT_OUTPUT = re.compile(r' (?:Traceback \(|File "|terminate called)')
_ASYNCHRONOUS = "might be asynchronously reported"
# PyTorch prints these after that notice, so one that comes first shows that it was left out.
_AFTER_THE_NOTICE = re.compile(r"Compile with .?TORCH_USE_|Device-side assertions were explicitly")


def frame_from(match: re.Match[str]) -> tuple[Frame, bool]:
    """The frame, and whether its source is shown as a listing with an arrow at the line."""
    number = str(match.lastgroup).removeprefix("style_")
    names = (f"{part}_{number}" for part in ("file", "line", "function"))
    parts = (match[name] if name in match.re.groupindex else None for name in names)
    return _frame(*parts), int(number) >= len(_PLAIN_STYLES)


@functools.lru_cache(maxsize=512)
def _frame(file: str, line: str | None, function: str | None) -> Frame:
    file = file.replace("**", "")
    return Frame(file, int(line or 0), function, user=is_user_file(file))


def arrow_line(text: str) -> tuple[int, str | None] | None:
    """The number and source of the line that IPython or rich points at."""
    if ("->" not in text and "❱" not in text) or not (arrow := _ARROW.search(text)):
        return None
    number = int(arrow[1])
    # In a listing that lost its line breaks, the next number ends the line.
    return number, source_line(text[arrow.end() :].split(f" {number + 1} ")[0])


def source_line(text: str) -> str | None:
    return _source_line(text[:1000])


@functools.lru_cache(maxsize=512)
def _source_line(text: str) -> str | None:
    code = re.sub(r"^(?:\*\*)?(.*)\*\*$|(?<!\s)\s+[~^]{3,}.*", r"\1", text.strip(" │`"))
    return shorten(code, 200) if re.search(r"\w", code) and not _NOT_CODE.match(code) else None


def read_stacks(lines: Iterable[Line]) -> list[PrintedStack]:
    stacks: list[PrintedStack] = []
    readers: dict[int | str | None, _StackReader] = {}
    for line in lines:
        if line.stream not in readers:
            readers[line.stream] = _StackReader(stacks)
        readers[line.stream].read(line)
    for stack in stacks:
        stack.frames = [frame for frame in stack.frames if frame.line]
        if _RERAISED.search(stack.exception or ""):
            stack.exception = None  # the error itself was to follow, and is cut off
        if stack.style != "traceback":
            stack.frames.reverse()
            stack.last_code = stack.frames[-1].code if stack.frames else None
    return [stack for stack in stacks if stack.frames or stack.exception]


class _StackReader:
    """Follows one process. A whole traceback may stand on one line, so it works by tokens."""

    def __init__(self, stacks: list[PrintedStack]) -> None:
        self._stacks = stacks
        self._open: PrintedStack | None = None
        self._raised: PrintedStack | None = None  # the stack whose message may still be going on
        self._gap = 0
        self._listing = False
        self._chained = False
        self._margin = ""  # a prefix that no rule knew, learnt from the last frame's line
        self._previous = ""

    def read(self, line: Line) -> None:
        if line.text.endswith("` failed.") and not _OF_A_TRACEBACK.search(line.text):
            return  # the flood is printed into the middle of tracebacks
        self._gap += 1
        if self._gap > _MAX_GAP:
            self._open = None
        text, done = line.text, 0
        if self._margin and _shape(text[: len(self._margin)]) == self._margin:
            text = text[len(self._margin) :].strip()
        for token in _usual_tokens(text) if len(text) < _USUAL_LENGTH else _tokens(text):
            if token.lastgroup == "exception" and done < 0:
                continue  # one message quoting another
            self._other_text(text[max(done, 0) : token.start()], line, glued=done == 0)
            self._token(token, text, line)
            done = -1 if token.lastgroup == "exception" else token.end()
        if done >= 0:
            self._other_text(text[done:], line, glued=False)

    def _token(self, token: re.Match[str], text: str, line: Line) -> None:
        kind, self._gap = token.lastgroup, 0
        if kind == "exception":
            self._exception(text[token.start() : token.start() + 1000], line)
        elif kind == "chain":
            self._chained = True
        elif kind == "header":
            self._header(line)
        elif kind == "dump":
            self._start(line).style = "dump"
        elif kind == "thread":
            self._start(line).style = "thread"
        elif kind == "debugger":
            stack = self._raised = self._start(line)
            stack.style, stack.exception = "debugger", token[0].rpartition(" ")[2] + ":"
        else:
            self._frame(token, line)

    def _start(self, line: Line) -> PrintedStack:
        self._open = PrintedStack(line.position, line.rank, chained=self._chained)
        self._chained, self._raised = False, None
        self._stacks.append(self._open)
        return self._open

    def _header(self, line: Line) -> None:
        outer = self._raised
        stack = self._start(line)
        # DataParallel and DataLoader print the worker's stack below the one that re-raised it.
        if outer and _RERAISED.search(outer.exception or ""):
            stack.frames, outer.frames, outer.exception = outer.frames, [], None

    def _frame(self, token: re.Match[str], line: Line) -> None:
        if self._open is None and _DUMPED_FRAME.search(token[0]):
            self._start(line).style = "thread"  # its heading is cut off
        stack = self._open or self._start(line)
        frame, self._listing = frame_from(token)
        if len(stack.frames) == MAX_FRAMES:
            del stack.frames[MAX_FRAMES // 2]
        stack.frames.append(frame)
        stack.last_code, self._raised = None, None
        if 0 < token.start() < 120 and token.string == line.text and len(stack.frames) == 1:
            self._margin = _shape(line.text[: token.start()].rstrip())

    def _exception(self, text: str, line: Line) -> None:
        if _SCRIPT_FOLLOWS in text[:100] and self._open:
            return  # the script's frames and the real error continue this stack
        if self._open is None or self._open.exception:
            # With its frame cut away, the line before counts only if it holds a call.
            call = re.search(r"\w\(", self._previous[:1000])
            self._start(line).last_code = source_line(self._previous) if call else None
        stack = self._raised = self._open
        assert stack is not None
        text = _NEXT_OUTPUT.split(text, 1)[0]
        message = text.partition(" CUDA kernel errors")[0]
        stack.exception, stack.exception_position = shorten(message.strip("*` ")), line.position
        self._open = None
        self._note_blocking(stack, text)

    def _other_text(self, text: str, line: Line, glued: bool) -> None:
        if not (text := text.strip()):
            return
        self._previous = pointed[1] or "" if (pointed := arrow_line(text)) else text
        if (raised := self._raised) and self._gap <= 4:
            if raised.exception and raised.exception.endswith(":"):
                raised.exception = shorten(f"{raised.exception} {text}")
                raised.exception_position = line.position
            self._note_blocking(raised, text)
        elif self._open and self._open.frames and self._open.style in ("traceback", "debugger"):
            self._source(self._open, text, pointed, next_line=self._gap <= 1 and not glued)

    def _source(
        self,
        stack: PrintedStack,
        text: str,
        pointed: tuple[int, str | None] | None,
        next_line: bool,
    ) -> None:
        frame = stack.frames[-1]
        if pointed and self._listing:
            if frame.code is None:
                frame = dataclasses.replace(frame, line=frame.line or pointed[0], code=pointed[1])
            stack.last_code = pointed[1]
        elif not self._listing and frame.code is None and (next_line or self._gap == 0):
            frame = dataclasses.replace(frame, code=source_line(text))
            stack.last_code = frame.code
        stack.frames[-1] = frame

    @staticmethod
    def _note_blocking(stack: PrintedStack, text: str) -> None:
        if stack.blocking is None and (_ASYNCHRONOUS in text or "consider passing" in text):
            stack.blocking = False
        elif stack.blocking is None and _AFTER_THE_NOTICE.search(text):
            stack.blocking = True


def _tokens(text: str) -> Iterable[re.Match[str]]:
    return _TOKEN.finditer(text) if _WORTH_A_LOOK.search(text) else ()


@functools.lru_cache(maxsize=512)
def _usual_tokens(text: str) -> tuple[re.Match[str], ...]:
    """Cached, since every rank of a job prints the same traceback."""
    return tuple(_tokens(text))


def _shape(text: str) -> str:
    return re.sub(r"\d", "0", text)
