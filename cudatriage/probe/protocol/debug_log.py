"""Writes down each error that the probe survives, in a log in the run folder.

Most are the job's own: its dataset raised when it was asked for a sample again, say. A slip in the
probe's own code is marked UNEXPECTED, and the tests fail on any such line.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import traceback
from typing import Callable, Iterator

FILE_NAME, UNEXPECTED = "cudatriage-debug.log", "UNEXPECTED"
_PROBE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SLIPS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
_written: set[tuple[object, ...]] = set()
_sink: list[Callable[[str], object]] = []


def write_to(folder: str) -> None:
    def append(line: str) -> None:
        with open(os.path.join(folder, FILE_NAME), "ab") as log:
            log.write(f"{line}\n".encode(errors="backslashreplace"))

    send_to(append)


def send_to(sink: Callable[[str], object]) -> None:
    """Give each line to `sink` from now on, as a process that may change no file must."""
    _sink[:] = [sink]


def write(line: str) -> None:
    for sink in _sink:
        with contextlib.suppress(OSError):
            sink(line)


def record(purpose: str, error: BaseException) -> None:
    """Write a line, unless this process has already had this error at this place."""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    file, line = frames[-1] if frames else ("", 0)
    if (purpose, type(error), file, line) not in _written:
        _written.add((purpose, type(error), file, line))
        is_meant = linecache.getline(file, line).lstrip().startswith("raise ")
        is_slip = isinstance(error, _SLIPS) and file.startswith(_PROBE) and not is_meant
        text = "".join(traceback.format_exception_only(type(error), error)).split("\n")[0][:300]
        mark = UNEXPECTED if is_slip else "survived"
        write(f"{mark} in process {os.getpid()}: could not {purpose}: {text} ({file}:{line})")


@contextlib.contextmanager
def tolerated(purpose: str) -> Iterator[None]:
    """Go on after any error in the block. `purpose` ends the words "could not"."""
    try:
        yield
    except Exception as error:
        record(purpose, error)
