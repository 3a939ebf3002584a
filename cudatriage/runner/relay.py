"""Passes the job's output on as it comes, and saves a capped copy."""

import codecs
import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from cudatriage.facts.assertion_line import FROM_A_DEVICE
from cudatriage.runner.folder import is_nearly_full

HEAD_BYTES = 32 << 20
TAIL_BYTES = 32 << 20
MEASURED_EVERY = 1 << 18  # bytes of output, between two looks at the disk's free space
DRAIN_SECONDS = 2.0
_CARRY = """
import contextlib, os
while data := os.read(0, 4096):
    with contextlib.suppress(OSError):
        os.write(1, data)
"""


class SavedOutput:
    """The start and the end of the output. What the file cannot take stays in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.dropped = 0
        self.unsaved = b""  # once closed: the end of the output, if the file could not take it
        self.error: OSError | None = None
        self.asserted_at: float | None = None  # when a device assertion was last printed
        self._room, self._unmeasured = HEAD_BYTES, 0
        self._tail: deque[bytearray] = deque()
        self._tail_size = 0
        self._last = b""
        self._lock = threading.Lock()
        self._file: int | None = None
        try:
            path.parent.mkdir(exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            self._file = os.open(path, flags, 0o666)
        except OSError as error:
            self.error = error

    def add(self, data: bytes) -> None:
        with self._lock:
            recent = self._last + data
            if b"] Assertion " in recent and FROM_A_DEVICE.search(recent):
                self.asserted_at = time.time()
            self._last = recent[-100:]
            if self._room > 0 and self._leaves_room(len(data)):
                self._room -= len(data)
                data = self._write(data)
            if data:
                self._hold(data)

    def _leaves_room(self, size: int) -> bool:
        """Whether to write now. On a disk that is nearly full, the job's own files come first."""
        self._unmeasured -= size
        if self._unmeasured < 0:
            self._unmeasured = MEASURED_EVERY
            self._room = 0 if is_nearly_full(self.path.parent) else self._room
        return self._room > 0

    def close(self) -> None:
        with self._lock:
            gap = f"\n[cudatriage left out {self.dropped} bytes here]\n" if self.dropped else ""
            self.unsaved = self._write(b"".join([gap.encode(), *self._tail]))
            if self._file is not None:
                with contextlib.suppress(OSError):
                    os.close(self._file)
            self._file = None

    def _write(self, data: bytes) -> bytes:
        try:
            while data and self._file is not None and self.error is None:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self.error = error
        return data

    def _hold(self, data: bytes) -> None:
        if not self._tail or len(self._tail[-1]) >= 1 << 16:
            self._tail.append(bytearray())
        self._tail[-1] += data
        self._tail_size += len(data)
        while self._tail_size > TAIL_BYTES:
            size = len(self._tail.popleft())
            self._tail_size -= size
            self.dropped += size


class _Channel(threading.Thread):
    """Carries one of the job's streams to ours. It is a terminal if ours is."""

    def __init__(self, target: int, saved: SavedOutput) -> None:
        super().__init__(daemon=True)
        self._target_fd: int | None = target
        self._saved = saved
        self.passing_on = False
        self.is_console = _is_console(target)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._source, self.job_end = _terminal_like(target) or os.pipe()
        self.resize()

    def resize(self) -> None:
        if sys.platform != "win32" and self._target_fd is not None:
            import termios

            with contextlib.suppress(termios.error, OSError):
                termios.tcsetwinsize(self._source, termios.tcgetwinsize(self._target_fd))

    def run(self) -> None:
        with contextlib.suppress(OSError):  # a terminal ends with EIO
            while data := os.read(self._source, 1 << 16):
                self.passing_on = True
                self._saved.add(data)
                self._pass_on(data)
                self.passing_on = False
        self._target_fd = None
        os.close(self._source)

    def hand_over(self) -> None:
        """Leave the carrying to a process of its own, which ends when the stream does."""
        with contextlib.suppress(OSError):
            subprocess.Popen(
                [sys.executable, "-IS", "-c", _CARRY],
                stdin=self._source,
                stdout=self._target_fd or subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _pass_on(self, data: bytes) -> None:
        while data and self._target_fd is not None:
            try:
                if self.is_console:
                    return _write_to_console(self._target_fd, self._decoder.decode(data))
                data = data[os.write(self._target_fd, data) :]
            except BlockingIOError:
                select.select([], [self._target_fd], [])
            except OSError:
                self._target_fd = None  # a closed pipe or a full disk must not reach the job


def _is_console(target: int) -> bool:
    """Whether it is Windows' kind of terminal, which takes text. `isatty` says so of NUL too."""
    with contextlib.suppress(OSError):
        return sys.platform == "win32" and bool(os.get_terminal_size(target))
    return False


def _write_to_console(target: int, text: str) -> None:
    with open(target, "w", encoding="utf-8", newline="", closefd=False) as console:
        console.write(text)


def _terminal_like(target: int) -> tuple[int, int] | None:
    if sys.platform == "win32" or not os.isatty(target):
        return None
    import termios

    try:
        ours, theirs = os.openpty()
    except OSError:
        return None
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal will translate line ends
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    return ours, theirs


class Relay:
    def __init__(self, saved: SavedOutput) -> None:
        # Two streams that end in one place share a channel, which keeps their order.
        # Windows gives every pipe and console the inode 0, which shows nothing.
        output, errors = os.fstat(1), os.fstat(2)
        targets = [1] if output.st_ino and os.path.samestat(output, errors) else [1, 2]
        self._channels = [_Channel(target, saved) for target in targets]
        self.stdout, self.stderr = self._channels[0].job_end, self._channels[-1].job_end
        # Python writes Unicode to a console, and only the local code page to our pipe.
        is_console = any(channel.is_console for channel in self._channels)
        self.variables = {"PYTHONIOENCODING": "utf-8"} if is_console else {}

    def start(self) -> None:
        """Call once the job holds its ends."""
        for channel in self._channels:
            os.close(channel.job_end)
            channel.start()

    def resize(self) -> None:
        for channel in self._channels:
            channel.resize()

    def drain(self, hand_over: bool) -> None:
        """Wait for a slow reader, but not for a stray process that holds the stream open.

        With `hand_over`, such a process can go on printing once we have gone.
        """
        for channel in self._channels:
            idle = 0.0
            while channel.is_alive() and idle < DRAIN_SECONDS:
                channel.join(0.1)
                idle += 0.0 if channel.passing_on else 0.1
            if hand_over and channel.is_alive():
                channel.hand_over()
