"""Reading from a pipe whose writer is a running job, which must never wait for us or die of us."""

import contextlib
import os
import queue
import re
import select
import signal
import threading
import time
from collections.abc import Iterator

from cudatriage.facts.assertion_line import INTACT_LINE
from cudatriage.logs.input.unpack import BLOCK

_QUEUED_CHUNKS = 256
_POLL = 0.1

SHOWN = 3  # lines of each assertion that pass, in one unbroken flood
_MAX_KINDS = 64
_MAX_LINE = 2000
_DIGITS = b"0123456789"


class Interrupt:
    """Turns the first Ctrl-C into a request to stop reading. A second one acts as usual."""

    def __init__(self, grace: float) -> None:
        self._grace = grace  # seconds for the job's last words to arrive
        self._deadline: float | None = None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        def on_interrupt(*_: object) -> None:
            self._deadline = time.monotonic() + self._grace
            signal.signal(signal.SIGINT, usual)

        usual = signal.signal(signal.SIGINT, on_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    @property
    def happened(self) -> bool:
        return self._deadline is not None

    @property
    def due(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline


class Echo:
    """Passes output on with the flood folded. If its reader goes away, it drops the rest."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor
        self._folder = FloodFolder()

    def write(self, chunk: bytes) -> None:
        self._send(self._folder.feed(chunk))

    def flush(self) -> None:
        self._send(self._folder.finish())

    def _send(self, data: bytes) -> None:
        while data and self._descriptor is not None:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                self._descriptor = None


class Pump:
    """Empties a pipe on its own thread, to the very end, whatever becomes of the analysis."""

    def __init__(self, descriptor: int, echo: Echo | None) -> None:
        self._descriptor, self._echo = descriptor, echo
        self._queue: queue.Queue[bytes | OSError] = queue.Queue(_QUEUED_CHUNKS)
        self._wanted = True
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def chunks(self, interrupt: Interrupt) -> Iterator[bytes]:
        while not interrupt.due:
            try:
                chunk = self._queue.get(timeout=_POLL)
            except queue.Empty:
                continue
            if isinstance(chunk, OSError):
                raise chunk
            if not chunk:
                return
            yield chunk

    def release(self) -> bool:
        """Stop keeping what is read. Returns whether the writer is still there."""
        self._wanted = False
        self._thread.join(2 * _POLL)
        return self._thread.is_alive()

    def wait(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        ending: bytes | OSError = b""
        try:
            while chunk := self._read():
                if self._echo:
                    self._echo.write(chunk)
                self._hand_over(chunk)
        except OSError as error:
            ending = error
        finally:
            if self._echo:
                self._echo.flush()
            self._hand_over(ending)

    def _read(self) -> bytes:
        # Windows cannot wait on a pipe, so there a folded flood is summed up by the next output.
        if os.name == "posix" and not select.select([self._descriptor], [], [], 5 * _POLL)[0]:
            if self._echo:
                self._echo.flush()
            select.select([self._descriptor], [], [])
        return os.read(self._descriptor, BLOCK)

    def _hand_over(self, item: bytes | OSError) -> None:
        while self._wanted:
            with contextlib.suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL)


class FloodFolder:
    """Feed it chunks as they come, write what it returns, and write `finish()` at the end.

    The last folded line of each assertion is given back with a "[repeated Nx]" marker when the
    flood ends, so the folded output still reads as the same count.
    """

    def __init__(self) -> None:
        self._seen: dict[tuple[bytes, ...], tuple[int, re.Match[bytes]]] = {}
        self._held = b""
        self._mid_line = False  # the start of the current line has been passed on already

    def feed(self, chunk: bytes) -> bytes:
        data, self._held = self._held + chunk, b""
        if not self._seen and b"ssertion" not in data:
            self._mid_line = not data.endswith(b"\n") if data else self._mid_line
            return data
        *lines, unfinished = data.split(b"\n")
        passed = [self._line(line + b"\n") for line in lines]
        if self._may_join_flood(unfinished):
            self._held = unfinished
        elif unfinished:
            passed += [b"" if self._mid_line else self._end_flood(), unfinished]
            self._mid_line = True
        return b"".join(passed)

    def finish(self) -> bytes:
        """What is still held back. Also for a pause in the input: feeding may go on after it."""
        held, self._held = self._held, b""
        self._mid_line = self._mid_line or bool(held)
        return self._end_flood() + held

    def _line(self, line: bytes) -> bytes:
        mid_line, self._mid_line = self._mid_line, False
        possible = not mid_line and len(line) < _MAX_LINE and b"ssertion" in line
        match = INTACT_LINE.search(line) if possible and b"\r" not in line[:-2] else None
        if not match or line[match.end() :] not in (b"\n", b"\r\n"):
            return self._end_flood() + line
        key = line[: match.start()].translate(None, _DIGITS), match["head"], match["tail"]
        if key not in self._seen and len(self._seen) == _MAX_KINDS:
            return line
        count = self._seen[key][0] + 1 if key in self._seen else 1
        self._seen[key] = count, match
        return line if count <= SHOWN else b""

    def _may_join_flood(self, unfinished: bytes) -> bool:
        """Only the start of another flood line is ever held back."""
        start = unfinished.translate(None, _DIGITS)
        lines = (match.string.translate(None, _DIGITS) for _, match in self._seen.values())
        fits = len(unfinished) < _MAX_LINE and any(line.startswith(start) for line in lines)
        return fits and not self._mid_line

    def _end_flood(self) -> bytes:
        seen, self._seen = self._seen, {}
        return b"".join(
            _summary(match, count - SHOWN) for count, match in seen.values() if count > SHOWN
        )


def _summary(last: re.Match[bytes], folded: int) -> bytes:
    marker = b" [repeated %dx, folded by cudatriage]" % folded if folded > 1 else b""
    return last.string[: last.end()] + marker + last.string[last.end() :]
