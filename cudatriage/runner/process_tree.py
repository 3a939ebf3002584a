"""Follows every process that the job has started, and the memory that is left for them.

That includes the processes that have left its group or lost their parent.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from cudatriage.probe.protocol.identity import LAUNCHERS, PARENT_VARIABLE

T = TypeVar("T")
PR_SET_CHILD_SUBREAPER = 36
BUSY_BYTES_PER_SECOND = 4 << 20
# The files that hold a group's limit and use, and the entry for its cache, by cgroup version.
VERSION_2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
VERSION_1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def adopt_orphans() -> None:
    """On Linux, have orphans become our children. Elsewhere only regular looks can find them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Tree:
    def __init__(self, members: Iterable[psutil.Process] = ()) -> None:
        self.members = set(members)
        self._written: dict[psutil.Process, int] = {}
        self._measured_at = time.monotonic()

    def look(self, ours: Collection[int | None], command_pid: int) -> None:
        """Take in all our descendants but `ours`, and let go of the dead."""
        found: set[psutil.Process] = set()
        with contextlib.suppress(psutil.Error, OSError):
            found = {p for p in psutil.Process().children(recursive=True) if p.pid not in ours}
            if sys.platform == "win32":  # where a venv's python starts the real one as a child
                found = {p for p in found if p.ppid() not in ours}
        self.members |= found
        dead = self.members - set(self.alive())
        self.members -= dead
        if sys.platform == "linux":
            for orphan in dead & found:
                with contextlib.suppress(OSError):
                    if orphan.pid != command_pid:
                        os.waitpid(orphan.pid, os.WNOHANG)

    def alive(self) -> list[psutil.Process]:
        def is_alive(process: psutil.Process) -> bool:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

        return [process for process, alive in self._ask(is_alive).items() if alive]

    def names(self) -> list[str]:
        return sorted(self._ask(psutil.Process.name).values())

    def has_background_job(self, probed: Collection[int], starting_seconds: float) -> bool:
        """Whether one is a Python that has imported torch, or is new enough that it still may.

        What such a Python has itself started, such as a server, is no job of its own.
        """

        def is_job(process: psutil.Process) -> bool:
            age = time.time() - process.create_time()
            is_python = process.name().lower().startswith(("python", *LAUNCHERS))
            may_become_one = is_python and age < starting_seconds
            is_helper = PARENT_VARIABLE in process.environ()
            return not is_helper and (process.pid in probed or may_become_one)

        return any(self._ask(is_job).values())

    def memory(self) -> int:
        """Bytes in use. Pages that forked workers share are counted once where the OS tells."""
        sizes = self._ask(psutil.Process.memory_info).values()
        shared = [getattr(size, "shared", 0) for size in sizes]
        return sum(size.rss for size in sizes) - sum(shared) + max(shared, default=0)

    def is_writing(self) -> bool:
        """Whether, since the last call, it wrote fast enough to be saving a checkpoint."""
        if not hasattr(psutil.Process, "io_counters"):
            return False
        earlier, since = self._written, self._measured_at
        self._written = self._ask(lambda process: process.io_counters().write_bytes)
        self._measured_at = time.monotonic()
        growth = sum(total - earlier.get(p, total) for p, total in self._written.items())
        return growth > BUSY_BYTES_PER_SECOND * (self._measured_at - since)

    def send(self, number: int, *, own_group_only: bool = False) -> None:
        def send(process: psutil.Process) -> None:
            if not own_group_only or os.getpgid(process.pid) == os.getpgrp():
                process.send_signal(number)

        self._ask(send)

    def terminate(self) -> None:
        """Parents first, so that no wrapper acts on the end of its child."""
        self.send(signal.SIGTERM)

    def kill(self) -> None:
        self._ask(psutil.Process.kill)

    def _ask(self, question: Callable[[psutil.Process], T]) -> dict[psutil.Process, T]:
        """Oldest first. A process may vanish, or be someone else's, at any moment."""
        answers = {}
        for process in sorted(self.members, key=_age):
            with contextlib.suppress(psutil.Error, OSError):
                answers[process] = question(process)
        return answers


def _age(process: psutil.Process) -> tuple[float, int]:
    try:
        return process.create_time(), process.pid
    except psutil.Error:
        return 0.0, process.pid


@dataclass(frozen=True)
class MemoryRoom:
    free: int
    total: int

    @property
    def reserve(self) -> int:
        """What a CPU attempt must leave to the rest of the machine."""
        return min(max(self.total // 16, 64 << 20), 4 << 30)


def memory_room(root: Path = Path("/")) -> MemoryRoom:
    """Returns the tightest limit, of the machine or a cgroup. `root` holds /proc and /sys."""
    machine = psutil.virtual_memory()
    rooms = [MemoryRoom(machine.available, machine.total)]
    with contextlib.suppress(OSError, ValueError):
        rooms.extend(_control_groups(root))
    return min(rooms, key=lambda room: room.free)


def _control_groups(root: Path) -> Iterator[MemoryRoom]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, caches = VERSION_1 if controllers else VERSION_2
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (mount / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such level, or a limit of "max"
                limit = int((folder / limit_file).read_text())
                entries = (folder / "memory.stat").read_text().split()
                counts = dict(zip(entries[::2], map(int, entries[1::2]), strict=True))
                cache = sum(counts.get(name, 0) for name in caches)
                yield MemoryRoom(limit - int((folder / use_file).read_text()) + cache, limit)
