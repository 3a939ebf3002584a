"""Turns each file call that the job is about to make into entries of the journal.

The calls come as Python's audit events, or as the same events from the runner's listener.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..protocol.debug_log import FILE_NAME, tolerated
from ..protocol.late_nan import STEP_PREFIX
from ..protocol.records import CAPSULE_PREFIX, RECORDS_FOLDER
from .areas import files_under
from .caches import is_regenerated
from .journal import Action, Journal

_STREAMS = ("/dev/std", "/dev/fd/")  # where they lead is the shell's doing
_thread = threading.local()


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the probe's own file calls."""
    before, _thread.unwatched = is_unwatched(), True
    try:
        yield
    finally:
        _thread.unwatched = before


def stop_watching() -> None:
    """For a thread that can change no file."""
    _thread.unwatched = True


def is_unwatched() -> bool:
    return getattr(_thread, "unwatched", False)


class FileInterceptor:
    def __init__(
        self,
        journal: Journal,
        spare_dir: str | None = None,
        touch: Callable[[str, Action], None] | None = None,
    ) -> None:
        """`touch` is told of each path in place of the journal."""
        self.journal, self._touch = journal, touch or journal.touch
        names = (FILE_NAME, CAPSULE_PREFIX, STEP_PREFIX, RECORDS_FOLDER + os.sep, "probe" + os.sep)
        self._own = tuple(os.path.join(os.path.realpath(journal.run_dir), name) for name in names)
        self._own += (os.path.join(os.path.realpath(spare_dir), ""),) if spare_dir else ()
        self.listeners: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.truncate": lambda path, length: self.write(path, Action.EDIT),
            "os.chmod": lambda path, mode, at: self.write(path, Action.STAMP, at),
            "os.utime": lambda path, times, ns, at: self.write(path, Action.STAMP, at),
            "os.remove": functools.partial(self._remove, False),
            "os.rmdir": functools.partial(self._remove, True),
            "os.mkdir": lambda path, mode, at: self._create(path, at),
            "os.symlink": lambda _, path, at: self._create(path, at),
            "os.link": lambda _, path, __, at: self._create(path, at),
            "os.rename": self._rename,
            "shutil.rmtree": self._remove_tree,
        }

    def note_finished(self) -> None:
        if not is_unwatched():
            with unwatched(), tolerated("note which files are finished"):
                self.journal.note_finished()

    def write(self, name: object, action: Action, at: int | None = None) -> None:
        with self._intercepting(name, at, follow=True) as path:
            if path and (action is Action.STAMP or not os.path.isdir(path)):
                self._touch(path, action)

    def _open(self, path: object, mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not isinstance(path, int):
            if flags & os.O_EXCL:
                self._create(path, None)
            elif flags & os.O_TRUNC:
                self.write(path, Action.OVERWRITE)
            else:
                self.write(path, Action.APPEND if flags & os.O_APPEND else Action.EDIT)

    def _create(self, name: object, at: int | None) -> None:
        with self._intercepting(name, at) as path:
            if path and not os.path.lexists(path):
                self._touch(path, Action.REPLACE)

    def _remove(self, folder: bool, name: object, at: int | None) -> None:
        with self._intercepting(name, at, takes_away=True) as path:
            if path and os.path.lexists(path) and _is_folder(path) == folder:
                self._touch(path, Action.REPLACE)

    def _remove_tree(self, name: object, at: int | None = None) -> None:
        with self._intercepting(name, at) as top:
            if top and not os.path.islink(top):
                # Where /proc tells of an open folder, each removal is met by itself.
                for path in () if os.path.isdir("/proc/self/fd") else _tree(top):
                    self._touch(path, Action.REPLACE)
                self._refuse_if_it_holds_originals(top)

    def _rename(self, old: object, new: object, old_at: int | None, new_at: int | None) -> None:
        source, endings = None, []  # a folder's contents move with it
        with self._intercepting(old, old_at, takes_away=True) as path:
            source = located(old, old_at, follow=False) if path is not None else None
            if source and os.path.lexists(source):
                endings = [inside[len(source) :] for inside in _tree(source)]
            if path:
                self._refuse_if_it_holds_originals(path)
                for ending in endings:
                    self._touch(path + ending, Action.MOVE)
        with self._intercepting(new, new_at, settle=False) as path:
            if path and source and path != source:
                # A folder takes no file's place, so for one the file must stay where it is.
                action = Action.MOVE if _is_folder(source) else Action.REPLACE
                for ending in endings:
                    self._touch(path + ending, action)

    def _refuse_if_it_holds_originals(self, path: str) -> None:
        if os.path.isdir(path) and self.journal.areas.lie_inside(path):
            raise OSError(errno.EBUSY, "it holds the originals of your files")

    @contextlib.contextmanager
    def _intercepting(
        self,
        name: object,
        at: int | None,
        follow: bool = False,
        settle: bool = True,
        takes_away: bool = False,
    ) -> Iterator[str | None]:
        """Gives the true path, "" for one that is left out, or None for a call of our own.

        Only the refusal to cost a file reaches the job.
        """
        if is_unwatched():
            yield None
            return
        if settle:
            self.note_finished()
        path = None
        with unwatched():
            with tolerated("journal a file call"):  # the job's own call will say what is wrong
                path = located(name, at, follow)
            if path and takes_away and self.journal.holds(path):
                raise self.journal.refuse(path, "it holds the originals of your files")
            try:
                yield path if path and not self._is_left_out(path) else ""
            except (FileNotFoundError, ValueError):
                pass  # another rank has just removed it, and kept it first
            except OSError as error:
                if path and os.path.lexists(path) and _may_be_changed(path):
                    raise self.journal.refuse(path, str(error.strerror)) from None

    def _is_left_out(self, path: str) -> bool:
        is_ours = (path + os.sep).startswith(self._own) or self.journal.holds(path)
        return is_ours or is_regenerated(path)


def _may_be_changed(path: str) -> bool:
    return os.access(os.path.dirname(path), os.W_OK) or os.access(path, os.W_OK)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _tree(top: str) -> list[str]:
    return [top, *files_under(top, folders_too=True)] if _is_folder(top) else [top]


def located(name: Any, at: int | None, follow: bool) -> str | None:
    """The true path behind a name or a descriptor. Unless `follow`, it may itself be a link."""
    if isinstance(name, int):
        name, follow = f"/proc/self/fd/{name}", True
    elif not isinstance(name, (str, bytes, os.PathLike)) or str(name).startswith(_STREAMS):
        return None
    path = os.fsdecode(name)
    if at is not None and at >= 0:
        path = os.path.join(f"/proc/self/fd/{at}", path)
    folder, last = os.path.split(path.rstrip(os.sep))
    if follow or last in (os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(folder), last)
