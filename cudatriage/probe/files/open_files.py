"""Finds out who has a file open for writing. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import signal
import stat
import sys
from collections.abc import Iterable, Iterator

CAN_TELL = os.path.isdir("/proc/self/fd")


def writing_descriptor(path: str, processes: Iterable[object]) -> str | None:
    """A name under /proc by which one of these processes can write to the file, if any can."""
    if not CAN_TELL or _has_no_writer(path):
        return None
    for descriptor in _descriptors(processes):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor) == path and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                return descriptor
    return None


def all_processes() -> Iterator[int]:
    yield from (int(name) for name in os.listdir("/proc") if name.isdecimal())


def _descriptors(processes: Iterable[object]) -> Iterator[str]:
    for process in processes:
        for folder in (f"/proc/{process}/fd", f"/proc/{process}/map_files"):
            with contextlib.suppress(OSError):
                yield from (f"{folder}/{name}" for name in os.listdir(folder))


def _has_no_writer(path: str) -> bool:
    """A quick proof: the kernel grants a read lease only on a file that nobody is writing."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end this process
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True
