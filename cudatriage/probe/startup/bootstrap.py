"""Runs as each Python process of the job starts. It imports nothing heavy, and waits for torch."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..device_assert import stopped_op
from ..files.journal import ENDED, Journal
from ..libraries import uploads
from ..protocol import debug_log, identity
from ..protocol.debug_log import tolerated
from ..protocol.settings import STARTUP_VARIABLE, Settings
from ..protocol.versions import WHOLE_PROBE_PYTHON, WHOLE_PROBE_TORCH
from ..replacing import ModuleAction, after_import, hurry_imports
from . import seeds
from .file_hooks import FileHooks
from .recorder import Recorder, file_name

if TYPE_CHECKING:
    from .probed_process import ProbedProcess

HAS_AUDIT_EVENTS = sys.version_info[:3] >= (3, 8, 3)  # the first 3.8 had none for os.remove


def start() -> None:
    settings = Settings.inherited()
    if settings is not None and identity.program().partition(".")[0] != "cudatriage":
        debug_log.write_to(settings.run_dir)
        _Hooks(settings).install()
        if settings.edited_files and HAS_AUDIT_EVENTS:
            from . import overlay

            overlay.install(settings.edited_files)


def _lead_path(variables: Any) -> None:
    """Put the probe first on a child's PYTHONPATH, which a wrapper may have overwritten."""
    variables = os.environ if variables is None else variables
    # The mapping may be read-only, or of the job's own class.
    with tolerated("put the probe on a child's PYTHONPATH"):
        startup, path = variables.get(STARTUP_VARIABLE), variables.get("PYTHONPATH", "")
        if startup and path.split(os.pathsep)[0] != startup:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, path]))


def _journal(settings: Settings, job: str) -> Journal:
    """The job's journal. With no supervisor, many jobs share the settings and each has its own."""
    if settings.supervised:
        return Journal(settings.run_dir, settings.key)
    keys = (f"{settings.key}-{file_name(job)}-{number}" for number in itertools.count())
    return next(
        j for j in (Journal(settings.run_dir, key) for key in keys) if not j.is_marked(ENDED)
    )


class _Hooks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recorder = Recorder(settings)
        self._files: FileHooks | None = None
        if not settings.is_hands_off:
            journal = _journal(settings, self._recorder.job)
            self._files = FileHooks(journal, settings)
        self._process: ProbedProcess | None = None

    def install(self) -> None:
        for module, pin in seeds.PINS.items() if self._settings.seed is not None else ():
            self._after(module, "a pinned seed", functools.partial(pin, self._settings))
        if self._settings.disposable:  # the script that uploads may never import torch
            uploads.switch_off(self._recorder, stores_too=True)
        if not self._settings.is_hands_off:
            hurry_imports("torch", "torch._dynamo")
        files = self._files
        if HAS_AUDIT_EVENTS:
            self._listen()
        elif files:
            from ..legacy.file_events import announce_file_calls

            announce_file_calls(files.listeners)
        if files:
            for module, cover in files.covers():
                self._after(module, f"a journal of {module}", cover)
            atexit.register(files.note_finished)
        self._after("torch", "its checks", self._torch_imported)

    def _listen(self) -> None:
        listeners: dict[str, Callable[..., None]] = {
            **(self._files.listeners if self._files else {}),
            "sys.excepthook": self._uncaught,
            "subprocess.Popen": lambda program, *rest: self._before_command(*rest),
            "os.exec": lambda program, words, env: self._before_command(words, None, env),
            "os.system": lambda command: self._before_command(command, None, None),
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in listeners:
                with contextlib.suppress(TypeError):  # a later Python may add arguments
                    listeners[event](*arguments)

        sys.addaudithook(audit)

    def _before_command(self, words: Any, folder: Any, variables: Any) -> None:
        _lead_path(variables)
        if self._files:
            self._files.before_command(words, folder, variables)

    def _after(self, module_name: str, part: str, action: ModuleAction) -> None:
        def act(module: Any) -> None:
            with self._recorder.surviving(part):
                action(module)

        after_import(module_name, act)

    def _torch_imported(self, torch: Any) -> None:
        from .. import torch_compat
        from ..legacy.legacy_process import LegacyProcess
        from .probed_process import ProbedProcess

        is_old = sys.version_info < WHOLE_PROBE_PYTHON or torch_compat.VERSION < WHOLE_PROBE_TORCH
        kind = LegacyProcess if is_old else ProbedProcess
        self._process = kind(self._settings, self._recorder, self._files)
        self._process.start()
        if not HAS_AUDIT_EVENTS:
            atexit.register(self._note_last_error)  # the last to be registered runs first

    def _note_last_error(self) -> None:
        """Python keeps an uncaught error here, whatever has replaced `sys.excepthook`."""
        error = getattr(sys, "last_value", None)
        if self._process is not None and error is not None:
            self._process.uncaught(error)

    def _uncaught(self, hook: object, kind: object, error: BaseException, stack: object) -> None:
        """Record an uncaught error. It comes as an audit event, as libraries replace the hook."""
        if self._process is not None:
            self._process.uncaught(error)
        if stopped_op(error) and self._settings.attempt > 1:
            raise RuntimeError  # which is how an audit hook keeps Python from printing it again
