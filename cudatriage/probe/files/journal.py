"""Writes down each path before the job changes it, and keeps what was there.

Each path has one entry, `kept/KEY/journal/HASH`, to which any process can add a line of JSON:

    ["before", "/job/last.pt", STATE]    the first line; it is written before any change
    ["opened", "node1-4711"]             that process is about to change it
    ["left", "node1-4711", STATE]        and has finished, leaving it like this
    ["edited"]                           some change was more than an append
    ["followed"]                         each of the job's appends is written down, as
    ["appended", 120, 9, "scan,0.3\\n"]   the file's length before, the bytes added, and their start
    ["in-use"]                           another process is still writing to the original
    ["claimed"]                          whatever appears beneath this path is the job's

A file that is in no state that the job left it in has been changed by someone else since.
undo.py adds lines of its own.
"""

from __future__ import annotations

import contextlib
import enum
import errno
import json
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .areas import ELSEWHERE, Areas

SMALL = 1 << 20  # copied before a write, so that the file in place stays the very same one
START_BYTES = 64  # of an append, by which it is found again
OPENING_SECONDS, SLOWEST_OPENING_SECONDS = 0.1, 2.0
# No kernel gives that error for that folder, so a process that gets it is under the listener.
LISTENER_QUESTION, LISTENER_ANSWER = "/proc/cudatriage-listener", errno.EALREADY
UNDO_WANTED, REDO_WANTED, ENDED, SETTLED = "undo-wanted", "redo-wanted", "ended", "settled"  # flags
HAS_PROC = os.path.isdir("/proc/self/fd")  # only then can we tell who has a file open


class Action(enum.Enum):
    """What the job is about to do to a path."""

    REPLACE = "create it, remove it, or put something else in its place"
    MOVE = "give it another name"
    OVERWRITE = "empty it and write"
    EDIT = "change it in place"
    APPEND = "add to its end"
    STAMP = "change its mode or times"


class PathState(NamedTuple):
    kind: str = "absent"  # or "file", "link", "folder", or "other" for a device or a pipe
    size: int = 0
    mtime: int = 0
    mode: int = 0
    inode: int = 0

    def matches(self, other: PathState) -> bool:
        """A copy matches its original, and a folder any folder."""
        return self.kind == other.kind and (self.kind == "folder" or self[:4] == other[:4])


def state_of(path: str) -> PathState:
    try:
        facts = os.lstat(path)
    except OSError:
        return PathState()
    if os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
        return PathState()  # a link has taken its folder's place, and leads to another file
    kinds = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}
    kind, mode = kinds.get(stat.S_IFMT(facts.st_mode), "other"), stat.S_IMODE(facts.st_mode)
    return PathState(kind, facts.st_size, facts.st_mtime_ns, mode, facts.st_ino)


class _Opened(NamedTuple):
    thread: int
    time: float
    state: PathState


class Journal:
    def __init__(self, run_dir: str, key: str, disposable: bool = False) -> None:
        """The changes of a `disposable` attempt are sure to be undone."""
        self.run_dir, self.key, self.areas = run_dir, key, Areas(run_dir, key)
        self._disposable, self._hears_all = disposable, False
        self._caller: Callable[[], int] = threading.get_ident
        self._processes: Callable[[], Iterable[int]] = lambda: [os.getpid()]
        self._edited: set[str] = set()
        self._left: dict[str, PathState] = {}
        self.start_afresh()

    def hear_from_listener(
        self, caller: Callable[[], int], processes: Callable[[], Iterable[int]]
    ) -> None:
        """This one journal is told of all the job's `processes`, and of the thread that calls."""
        self._caller, self._processes, self._hears_all = caller, processes, True

    @staticmethod
    def has_listener() -> bool:
        """Whether the runner hears of this process's calls, as it does not where srun began it."""
        try:
            if HAS_PROC:
                os.mkdir(LISTENER_QUESTION)
        except OSError as error:
            return error.errno == LISTENER_ANSWER
        return False

    def holds(self, path: str) -> bool:
        """Whether the path is part of this run's journals, or of what they keep."""
        kept = os.path.join(os.path.dirname(self.areas.root), "")
        return (path + os.sep).startswith(kept) or ELSEWHERE in path.split(os.sep)

    def start_afresh(self) -> None:
        """For a forked child: what its parent has open is the parent's to close."""
        self._process: str = os.urandom(4).hex()
        self._opened: dict[str, _Opened] = {}
        self._descriptors: dict[str, str] = {}  # where each open file was last seen

    def add_line(self, path: str, *line: Any) -> None:
        _add_json(self.areas.named_for("journal", path), line)

    def adopt(self, found: dict[str, PathState]) -> bool:
        """Adds entries for paths that the job changed unseen. Returns whether any were added."""
        with contextlib.suppress(OSError):
            for path, before in found.items():
                self.add_line(path, "before", path, before)
                self.add_line(path, "opened", "")
            return bool(found)
        return False

    def spare(self, path: str) -> None:
        """If the job has made this path, let it stay. With a closing slash, all beneath it too."""
        with contextlib.suppress(OSError):
            _add_json(os.path.join(self.areas.root, "spared"), path)

    def refuse(self, path: str, reason: str) -> PermissionError:
        """Write down that a call was refused, and give the error for the job."""
        with contextlib.suppress(OSError):
            _add_json(os.path.join(self.areas.root, "refused"), [path, reason])
        message = f"cudatriage could not keep this safe ({reason}), so it stays"
        return PermissionError(errno.EPERM, message, path)

    def listed(self, name: str) -> Iterator[Any]:
        """What was "spared", or "refused"."""
        return json_lines(os.path.join(self.areas.root, name))

    def note_unseen_writer(self, path: str) -> None:
        """Any change to it from now on is the job's, since nothing tells when that is over."""
        if os.path.exists(self.areas.named_for("journal", path)):
            self.add_line(path, "opened", "unseen")

    def claim(self, path: str) -> None:
        self.add_line(path, "claimed")

    def is_claimed(self, path: str) -> bool:
        return ["claimed"] in json_lines(self.areas.named_for("journal", path))

    def follow_appends(self, path: str) -> bool:
        """Promise to note each append to a file that was just touched. False if it is left out."""
        if path in self._opened:
            self.add_line(path, "followed")
        return path in self._opened

    def note_append(self, path: str, start: bytes, length: int) -> None:
        if path not in self._edited:
            text = start[:START_BYTES].decode("latin-1")
            self.add_line(path, "appended", os.path.getsize(path), length, text)

    def before(self, path: str) -> PathState:
        """How the attempt found `path`. If two ranks both write this down, the first stands."""
        entry = self.areas.named_for("journal", path)
        if not (os.path.exists(entry) and os.path.getsize(entry)):
            self.add_line(path, "before", path, state_of(path))
        with open(entry, "rb") as lines:
            return PathState(*json.loads(lines.readline())[2])

    def touch(self, path: str, action: Action) -> None:
        """Call before the job acts. Raises OSError where that would cost an original."""
        is_edit = action not in (Action.APPEND, Action.STAMP)
        if self._hears_all and (is_edit or path in self._edited):
            self._adopt_anothers_version(path)
        before, is_in_use = self.before(path), self._is_anothers(path, action)
        if is_in_use and action is Action.EDIT and self._disposable:
            raise OSError(errno.EBUSY, "another process has it open for writing")
        if is_in_use and action is not Action.EDIT and self.areas.link(path, may_move=False):
            self.add_line(path, "in-use")
        self.keep(path, before, action)
        if action not in (Action.REPLACE, Action.MOVE) and os.path.isfile(path):
            facts = os.lstat(path)
            # The original's length undoes an append to it, under all of its names.
            if facts.st_nlink > 1 and (is_edit or facts.st_ino != before.inode):
                self.areas.unshare(path, with_content=action is not Action.OVERWRITE)
        if is_edit and path not in self._edited:
            self._edited.add(path)
            self.add_line(path, "edited")
        if path not in self._opened:
            self.add_line(path, "opened", self._process)
        self._opened[path] = _Opened(self._caller(), time.monotonic(), state_of(path))

    def _is_anothers(self, path: str, action: Action) -> bool:
        """Whether the job's first write to it would land under a process that is not the job's."""
        is_write = action in (Action.OVERWRITE, Action.EDIT)
        if not (self._hears_all and is_write and os.path.isfile(path)) or path in self._edited:
            return False
        writer = writing_descriptor(path, all_processes())
        return bool(writer) and not self._is_open(path)

    def _adopt_anothers_version(self, path: str) -> None:
        """What another process has saved since the job's last write is now the one to keep."""
        now, left = state_of(path), self._left.get(path)
        if left is None or path in self._opened or now.kind != "file" or now.matches(left):
            return
        if os.lstat(path).st_nlink == 1:  # or else the job may have used another of its names
            kept = self.areas.place("before", path)
            if os.path.lexists(kept):
                self.areas.set_aside(kept, "earlier", path)
            os.unlink(self.areas.named_for("journal", path))
            self._edited.discard(path)

    def keep(self, path: str, before: PathState, action: Action) -> None:
        """Give the original a second name or a copy, where it needs one."""
        if before.kind not in ("file", "link") or os.path.lexists(self.areas.place("before", path)):
            return
        facts, is_edit = os.lstat(path), action not in (Action.APPEND, Action.STAMP)
        in_place = before.kind == "file" and action not in (Action.REPLACE, Action.MOVE)
        is_copied = facts.st_size <= SMALL or action is Action.EDIT
        if not (in_place and facts.st_nlink == 1 and is_copied):
            may_move = action in (Action.REPLACE, Action.OVERWRITE)
            if not is_edit or self.areas.link(path, may_move):
                return
        try:
            self.areas.copy(path, self.areas.make_place("before", path))
        except OSError:
            if is_edit:
                raise

    def keep_copy(self, path: str) -> None:
        """Keep the original against any change, with no word of what is about to be done."""
        before = self.before(path)
        if before.kind != "file":
            self.keep(path, before, Action.REPLACE)
        elif not os.path.lexists(self.areas.place("before", path)):
            self.areas.copy(path, self.areas.make_place("before", path))

    def note_finished(self) -> None:
        """Write down how the job left each file that it has closed. Nothing announces a close."""
        caller, now = self._caller(), time.monotonic()
        for path, opened in list(self._opened.items()):
            # Another thread's call may not have reached the file yet.
            age = SLOWEST_OPENING_SECONDS if opened.thread == caller else now - opened.time
            if age < OPENING_SECONDS and (not self._hears_all or _is_alive(opened.thread)):
                continue
            if age < SLOWEST_OPENING_SECONDS and state_of(path) == opened.state:
                continue
            if not self._is_open(path) and self._opened.get(path) is opened:
                self._left[path] = state_of(path)
                self.add_line(path, "left", self._process, self._left[path])
                self._opened.pop(path, None)

    def _is_open(self, path: str) -> bool:
        """Where the system does not tell, a file counts as open, and so as the job's."""
        if not os.path.isfile(path):
            return False
        with contextlib.suppress(OSError, KeyError):
            if os.readlink(self._descriptors[path]) == path:
                return True
        descriptor = writing_descriptor(path, self._processes())
        if descriptor is not None:
            self._descriptors[path] = descriptor
        return descriptor is not None or not HAS_PROC

    def sign_in(self, process: str) -> None:
        os.makedirs(os.path.join(self.areas.root, "present", process))

    def sign_out(self, process: str) -> bool:
        """True for the last process to leave, and for that one only."""
        try:
            os.rmdir(os.path.join(self.areas.root, "present", process))
            os.rmdir(os.path.join(self.areas.root, "present"))
        except OSError:
            return False
        self.mark(ENDED)
        return True

    def mark(self, name: str, present: bool = True) -> None:
        """Set or clear a flag that holds for the whole journal."""
        with contextlib.suppress(OSError):
            if not present:
                os.unlink(os.path.join(self.areas.root, name))
            elif os.path.isdir(self.areas.root):
                open(os.path.join(self.areas.root, name), "w").close()

    def is_marked(self, name: str) -> bool:
        return os.path.exists(os.path.join(self.areas.root, name))


def _is_alive(thread: int) -> bool:
    return os.path.exists(f"/proc/{thread}")


def _add_json(file: str, value: Any) -> None:
    os.makedirs(os.path.dirname(file), exist_ok=True)
    with open(file, "ab") as out:
        out.write(json.dumps(value).encode() + b"\n")


def json_lines(file: str) -> Iterator[Any]:
    with contextlib.suppress(OSError), open(file, "rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # cut off by a kill
                yield json.loads(line)


def writing_descriptor(path: str, processes: Iterable[object]) -> str | None:
    """A name under /proc by which one of these processes can write to the file, if any can."""
    if not HAS_PROC or _has_no_writer(path):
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
