"""Hears of every file call in the job's whole process tree, and feeds the journal before it runs.

Native code, a subprocess and a wrapper script are all covered, since the kernel is what asks. An
open for reading is never trapped. Writes are, so that the job's rows can be told from another
job's in a file that both append to.
"""

import contextlib
import ctypes
import errno
import functools
import os
import queue
import select
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import psutil

from cudatriage.probe.files.caches import is_regenerated
from cudatriage.probe.files.interception import FileInterceptor
from cudatriage.probe.files.journal import (
    LISTENER_ANSWER,
    LISTENER_QUESTION,
    START_BYTES,
    Action,
    Journal,
)

if TYPE_CHECKING or sys.platform == "linux":
    from cudatriage.runner.seccomp import Notifications, SystemCall, read_memory

T = TypeVar("T")
SWITCH = "CUDATRIAGE_FILE_LISTENER"  # 0 turns it off
SETTLE_SECONDS = 0.02
IDLE_SECONDS = 0.2  # the longest that an idle thread takes to see that the job is over
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_LONGEST_PATH, _IN_WORKING_FOLDER, _REMOVE_FOLDER, _EXCHANGE = 4096, -100, 0x200, 2

# For each call: what it does, then for each path that it changes the positions of its folder's
# descriptor and of its name. A call on a descriptor has no name.
_Place = tuple[int | None, int | None]
_CALLS: dict[str, tuple[str, *tuple[_Place, ...]]] = {
    **dict.fromkeys(("open", "creat"), ("open", (None, 0))),
    **dict.fromkeys(("openat", "openat2"), ("open", (0, 1))),
    "truncate": ("truncate", (None, 0)),
    "ftruncate": ("truncate", (0, None)),
    **dict.fromkeys(("chmod", "utime", "utimes"), ("stamp", (None, 0))),
    **dict.fromkeys(("fchmodat", "fchmodat2", "utimensat"), ("stamp", (0, 1))),
    "fchmod": ("stamp", (0, None)),
    **dict.fromkeys(("unlink", "rmdir"), ("remove", (None, 0))),
    "unlinkat": ("remove", (0, 1)),
    "mkdir": ("create", (None, 0)),
    "mkdirat": ("create", (0, 1)),
    **dict.fromkeys(("link", "symlink"), ("create", (None, 1))),
    "symlinkat": ("create", (1, 2)),
    "linkat": ("create", (2, 3)),
    "rename": ("rename", (None, 0), (None, 1)),
    **dict.fromkeys(("renameat", "renameat2"), ("rename", (0, 1), (2, 3))),
    **dict.fromkeys(("write", "writev"), ("write", (0, None))),
}
_TRAPPED = {**dict.fromkeys(_CALLS), "open": (1, _WRITING), "openat": (2, _WRITING)}


@functools.cache
def is_available() -> bool:
    """Tries it: the kernel may lack it or forbid reading a child's memory, as gVisor does."""
    if sys.platform != "linux" or os.environ.get(SWITCH) == "0":
        return False
    command = ["/bin/sh", "-c", ": > /dev/null"]
    launch = functools.partial(
        subprocess.Popen, command, stderr=subprocess.DEVNULL, close_fds=False
    )
    try:
        with FileListener(Journal(os.devnull, "")) as listener, listener.start(launch) as shell:
            try:
                return shell.wait(5) == 0
            finally:
                shell.kill()
    except (OSError, subprocess.TimeoutExpired):
        return False


class FileListener:
    """A context that lasts as long as the job. Once it ends, a trapped call fails."""

    def __init__(self, journal: Journal, spare_dir: str | None = None) -> None:
        self._journal, self._calls = journal, FileInterceptor(journal, spare_dir)
        self._waiting: queue.SimpleQueue[tuple[SystemCall, list[str]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_over, self._caller, self._began = False, 0, time.time() - 1
        self._followed: set[str] = set()
        journal.hear_from_listener(lambda: self._caller, _job_processes)

    def __enter__(self) -> "FileListener":
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over = True
        for thread in self._threads:
            thread.join()
        if self._threads:
            os.close(self._notifications.descriptor)

    def start(self, launch: Callable[[], T]) -> T:
        """Call `launch` on a thread of its own, since a filter can never be taken off a thread."""
        ready = threading.Event()

        def filtered() -> T:
            try:
                self._notifications = Notifications(_TRAPPED, absent=["io_uring_setup"])
                self._threads += map(_daemon, (self._receive, self._keep_journal))
            finally:
                ready.set()
            return launch()

        with ThreadPoolExecutor(1) as pool:
            launched = pool.submit(filtered)
            ready.wait()
            for thread in self._threads:  # from here, or they would inherit the filter
                thread.start()
            return launched.result()

    def _receive(self) -> None:
        """Answers at once what needs no journal, even while a large file is being copied."""
        events = select.poll()
        events.register(self._notifications.descriptor, select.POLLIN)
        while not self._is_over:
            for _, event in events.poll(1000 * IDLE_SECONDS):
                self._is_over |= not event & select.POLLIN  # no process is left
                with contextlib.suppress(OSError):  # the caller has died
                    if not self._is_over:
                        self._sort(self._notifications.receive())
        self._waiting.put(None)

    def _sort(self, call: "SystemCall") -> None:
        kind, error = _CALLS[call.name][0], 0
        try:
            paths = [] if kind == "write" and not self._followed else list(_paths(call))
        except PermissionError:  # a program that hides its memory
            paths, error = [], 0 if kind == "write" else errno.EPERM
        except (OSError, OverflowError):  # a bad descriptor or address, which the call will report
            paths = []
        if paths == [LISTENER_QUESTION]:
            error = LISTENER_ANSWER
        elif any(p in self._followed if kind == "write" else _is_a_file(p) for p in paths):
            return self._waiting.put((call, paths))
        self._notifications.answer(call, error)

    def _keep_journal(self) -> None:
        while True:
            try:
                item = self._waiting.get(timeout=SETTLE_SECONDS)
            except queue.Empty:
                self._caller = 0
                self._calls.note_finished()
                continue
            if item is None:
                return
            error = self._journalled(*item)
            with contextlib.suppress(OSError):  # the caller has died
                self._notifications.answer(item[0], error)

    def _journalled(self, call: "SystemCall", paths: list[str]) -> int:
        """Gives the error with which the call must fail, or 0."""
        self._caller, kind = call.thread, _CALLS[call.name][0]
        try:
            if kind == "write":
                with contextlib.suppress(OSError):  # its rows then count as another job's
                    self._journal.note_append(paths[0], *_written(call))
            elif all(self._is_same_here(call.thread, path, kind) for path in paths):
                self._announce(call, kind, paths)
        except PermissionError:
            return errno.EPERM
        except Exception as error:
            self._journal.refuse(paths[0], repr(error))
            return errno.EPERM
        return 0

    def _announce(self, call: "SystemCall", kind: str, paths: list[str]) -> None:
        events, path = self._calls.listeners, paths[0]
        if kind == "open":
            flags = _open_flags(call)
            events["open"](path, None, flags)
            if flags & os.O_APPEND and self._journal.follow_appends(os.path.realpath(path)):
                self._followed.add(os.path.realpath(path))
        elif kind == "remove":
            is_folder = call.name == "unlinkat" and call.arguments[2] & _REMOVE_FOLDER
            events["os.rmdir" if is_folder or call.name == "rmdir" else "os.remove"](path, None)
        elif kind == "create":
            events["os.mkdir"](path, None, None)
        elif kind == "rename":
            if call.name == "renameat2" and call.arguments[4] & _EXCHANGE:
                events["os.rename"](*paths[::-1], None, None)
            events["os.rename"](*paths, None, None)
        else:
            self._calls.write(path, Action.EDIT if kind == "truncate" else Action.STAMP)

    def _is_same_here(self, thread: int, path: str, kind: str) -> bool:
        """Whether the path names the same file for us. Refuses to change one in a container."""
        theirs = f"/proc/{thread}/root{path}"
        with contextlib.suppress(OSError):
            folders = os.path.dirname(path), os.path.dirname(theirs)
            if _mounts(thread) == _mounts("self") or os.path.samefile(*folders):
                return True
        is_older = os.path.isfile(theirs) and os.path.getmtime(theirs) < self._began
        if kind != "create" and is_older:
            raise self._journal.refuse(path, "it is in a container, so run cudatriage in there")
        return False


def _daemon(work: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=work, daemon=True)


def _mounts(process: object) -> str:
    return os.readlink(f"/proc/{process}/ns/mnt")


def _job_processes() -> Iterator[int]:
    yield from (process.pid for process in psutil.Process().children(recursive=True))


def _is_a_file(path: str) -> bool:
    """Whether it is a file to keep, and no pipe, device, cache or file without a name."""
    return path.startswith("/") and not path.endswith(" (deleted)") and not is_regenerated(path)


def _paths(call: "SystemCall") -> Iterator[str]:
    for folder_at, name_at in _CALLS[call.name][1:]:
        name, folder = "", _IN_WORKING_FOLDER
        if name_at is not None and call.arguments[name_at]:
            text = read_memory(call.thread, call.arguments[name_at], _LONGEST_PATH)
            name = os.fsdecode(text.partition(b"\0")[0])
        if folder_at is not None:
            folder = ctypes.c_int(call.arguments[folder_at]).value
        if name.startswith("/proc/self/fd/") and name[14:].isdecimal():
            name, folder = "", int(name[14:])
        if not name.startswith("/"):
            link = "cwd" if folder == _IN_WORKING_FOLDER else f"fd/{folder}"
            start = os.readlink(f"/proc/{call.thread}/{link}")
            name = os.path.join(start, name) if name else start
        yield name


def _open_flags(call: "SystemCall") -> int:
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    if call.name == "openat2":
        return int.from_bytes(read_memory(call.thread, call.arguments[2], 8), sys.byteorder)
    return call.arguments[1 if call.name == "open" else 2]


def _written(call: "SystemCall") -> tuple[bytes, int]:
    """The start of what a call writes, and its length."""
    _, address, count, *_ = call.arguments
    parts = [(address, count)]
    if call.name == "writev":
        parts = list(struct.iter_unpack("QQ", read_memory(call.thread, address, 16 * count)))
    start = b"".join(read_memory(call.thread, at, min(n, START_BYTES)) for at, n in parts if n)
    return start, sum(size for _, size in parts)
