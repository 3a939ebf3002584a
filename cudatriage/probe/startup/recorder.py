"""Writes this process's records, each at once, since a job that aborts runs no exit handlers."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import sys
import time
from collections.abc import Callable, Iterator

from ..protocol import identity, records
from ..protocol.debug_log import tolerated
from ..protocol.settings import Settings

_CREATE = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


class Recorder:
    """Nothing here raises: a record that cannot be written is lost, and the job goes on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folders = [folder for folder in (settings.run_dir, settings.spare_dir) if folder]
        self._parent = os.environ.get(identity.PARENT_VARIABLE)
        self._torn = False
        self._said: set[records.Note] = set()
        self.device: str | None = None
        self._take_name()
        self.job = identity.job(settings.launch if settings.supervised else self.name)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _take_name(self) -> None:
        self.name = file_name(f"{identity.host()}-{os.getpid()}-{os.urandom(3).hex()}")
        self.is_open = False
        self._heartbeat: int | None = None

    def _forked(self) -> None:
        """A child gets files of its own, but only if it has something to say."""
        if self.is_open:
            self._parent = self.name
        self._take_name()

    def open(self) -> None:
        """Write the first record, and make this process known to its children."""
        if self.is_open:
            return
        self.is_open = True
        os.environ[identity.JOB_VARIABLE] = self.job
        os.environ[identity.PARENT_VARIABLE] = self.name
        self._append(self._first_line())
        with contextlib.suppress(OSError):
            self._heartbeat = os.open(self._path(records.HEARTBEAT_SUFFIX), _CREATE, 0o666)
            os.write(self._heartbeat, records.HEARTBEAT % (0, time.time()))

    def catch_native_crashes(self) -> None:
        if self._heartbeat is not None and not faulthandler.is_enabled():
            faulthandler.enable(
                os.open(self._path(records.HEARTBEAT_SUFFIX), _CREATE | os.O_APPEND)
            )

    def emit(self, record: records.Record) -> None:
        with tolerated("write a record"):
            self.open()
            self._append(records.record_line(record))

    def say_once(self, note: records.Note) -> None:
        if note not in self._said:
            self._said.add(note)
            self.emit(note)

    def beat(self, steps: int) -> None:
        if self._heartbeat is None:
            return
        try:  # cheaper than contextlib.suppress, and this runs at every step
            _write_at(self._heartbeat, records.HEARTBEAT % (steps, time.time()), 0)
        except OSError:
            self._heartbeat = None

    @contextlib.contextmanager
    def surviving(self, part: str) -> Iterator[None]:
        """A part of the probe that fails is noted, and the job goes on without it."""
        try:
            yield
        except Exception as error:
            self.emit(records.Caution(f"The probe ran without {part}: {error!r}"))

    def _first_line(self) -> bytes:
        program = identity.program()
        return records.record_line(
            records.Identity(
                job=self.job,
                launch=self._settings.launch,
                attempt=self._settings.attempt,
                host=identity.host(),
                pid=os.getpid(),
                name=self.name,
                requeue=identity.requeues(),
                parent=self._parent,
                program=program,
                launcher=program in identity.LAUNCHERS,
                command=tuple(getattr(sys, "orig_argv", None) or [sys.executable, *sys.argv]),
                conditions=self._settings.conditions,
                device=self.device,
            )
        )

    def _path(self, extension: str) -> str:
        name = f"{self._settings.key}-{self.name}{extension}"
        return os.path.join(self._folders[0], records.RECORDS_FOLDER, file_name(self.job), name)

    def _append(self, line: bytes) -> None:
        # Opened afresh each time: closing is what makes a record visible across NFS.
        path = self._path(records.RECORDS_SUFFIX)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as out:
                out.write(b"\n" + line if self._torn else line)
            self._torn = False
        except OSError:
            self._torn = True
            if len(self._folders) > 1:
                del self._folders[0]
                self._append(self._first_line() + line)


def file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)[:120]


def _seek_and_write(descriptor: int, data: bytes, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


_write_at: Callable[[int, bytes, int], int] = getattr(os, "pwrite", _seek_and_write)
