"""What one Python process of the job tells the file journal.

Under the runner's listener that is only which files are downloads, since the listener hears of
every call. Otherwise it is all that can be seen from inside: Python's own file calls, the common
writers in native code, and the commands that the job starts.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from ..files import advance_copies
from ..files.caches import is_downloading
from ..files.interception import FileInterceptor, is_unwatched, located, unwatched
from ..files.journal import Action, Journal
from ..libraries.native_writers import NativeWriters
from ..protocol.settings import Settings
from ..replacing import Function, replace_function


class FileHooks:
    def __init__(self, journal: Journal, settings: Settings) -> None:
        self.journal, self._is_disposable = journal, settings.disposable
        self._has_listener = journal.has_listener()
        self._calls = FileInterceptor(journal, settings.spare_dir, self._touch)
        self.note_finished = self._calls.note_finished
        self.listeners: dict[str, Callable[..., None]] = {
            **self._calls.listeners,
            "sqlite3.connect": self._connect,
            "tempfile.mkstemp": self._make_temporary,
            "tempfile.mkdtemp": self._make_temporary,
        }
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=journal.start_afresh)

    def covers(self) -> list[tuple[str, Callable[[Any], Any]]]:
        """What to do to each module once it is imported."""
        if self._has_listener:
            return []
        return [*NativeWriters(self._calls.write).covers(), ("io", self._cover_open)]

    def before_command(self, words: Any, folder: Any, variables: Any) -> None:
        """Copy what another program is about to change, or refuse to start it."""
        if self._has_listener and not self._is_disposable:
            return
        command = ["sh", "-c", words] if isinstance(words, (str, bytes)) else words
        changes = advance_copies.changes_by(
            list(map(os.fsdecode, command)),
            os.fsdecode(folder or os.getcwd()),
            variables or os.environ,
        )
        if changes.uploads and self._is_disposable:
            raise self.journal.refuse(
                f"what {changes.uploads[0]} reaches", "an upload cannot be undone"
            )
        try:
            with unwatched():
                advance_copies.copy_targets(
                    self.journal, () if self._has_listener else changes.paths
                )
        except OSError as error:
            raise self.journal.refuse(error.filename, str(error.strerror)) from None

    def _touch(self, path: str, action: Action) -> None:
        if is_downloading():
            self.journal.spare(path)
        if not self._has_listener:
            self.journal.touch(path, action)

    def _make_temporary(self, name: object) -> None:
        """What a library makes in the system's temporary folder is none of the user's files."""
        path, folder = located(name, None, follow=False), sys.modules["tempfile"].tempdir
        if path and folder and os.path.dirname(path) == os.path.realpath(folder):
            with unwatched():
                self.journal.spare(os.path.join(path, ""))

    def _connect(self, database: Any) -> None:
        name, _, options = os.fsdecode(database).partition("?")
        if not self._has_listener and name not in ("", ":memory:") and "mode=ro" not in options:
            database = os.path.realpath(name[len("file:") :] if name.startswith("file:") else name)
            for path in (database, f"{database}-wal", f"{database}-journal"):
                self._calls.write(path, Action.EDIT)
                with unwatched():  # sqlite opens and closes them as it pleases
                    self.journal.note_unseen_writer(path)

    def _cover_open(self, _: Any) -> None:
        vars(builtins)["open"] = replace_function(io, "open", self._open_and_follow)

    def _open_and_follow(self, _open: Function, *args: Any, **options: Any) -> Any:
        """Note each write to a file that is open for appending, as others may add to it too."""
        file = _open(*args, **options)
        mode = args[1] if len(args) > 1 else options.get("mode", "")
        path = "a" in mode and not is_unwatched() and located(file.name, None, follow=True)
        if path:
            raw: Any = getattr(file, "buffer", file)
            raw = getattr(raw, "raw", raw)
            with unwatched():
                if self.journal.follow_appends(path):
                    raw.write = functools.partial(self._append, path, raw.write)
        return file

    def _append(self, path: str, write: Function, data: Any) -> Any:
        with unwatched(), contextlib.suppress(OSError):
            whole = bytes(data)
            self.journal.note_append(path, whole, len(whole))
        return write(data)
