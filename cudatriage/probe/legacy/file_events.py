"""Announces file calls to the journal, in a Python that has no audit events for them."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
from typing import Any, Callable, Mapping

from ..replacing import Function, NativeReplacement, after_import, replace_function

Listeners = Mapping[str, Callable[..., None]]

# The functions of `os`, their event, and the parameters that the event passes on.
_OS_CALLS = (
    ("open", "open", "path - flags"),
    ("truncate ftruncate", "os.truncate", "path length"),
    ("chmod", "os.chmod", "path mode dir_fd"),
    ("utime", "os.utime", "path times ns dir_fd"),
    ("remove unlink", "os.remove", "path dir_fd"),
    ("rmdir", "os.rmdir", "path dir_fd"),
    ("mkdir", "os.mkdir", "path mode dir_fd"),
    ("symlink", "os.symlink", "src dst dir_fd"),
    ("link", "os.link", "src dst src_dir_fd dst_dir_fd"),
    ("rename replace", "os.rename", "src dst src_dir_fd dst_dir_fd"),
)
_MODE_FLAGS = {"w": os.O_TRUNC, "a": os.O_APPEND, "x": os.O_EXCL, "+": 0}


def announce_file_calls(listeners: Listeners) -> None:
    """Call it early: a module that has already taken `open` for itself keeps the real one."""
    opener = replace_function(io, "open", functools.partial(_open, listeners))
    vars(builtins)["open"] = opener
    for names, event, parameters in _OS_CALLS:
        for name in filter(functools.partial(hasattr, os), names.split()):
            around = functools.partial(_call, listeners, event, parameters.split())
            _keep_up_copies(replace_function(os, name, around))
    for module, name, parameter in (
        ("shutil", "rmtree", "path"),
        ("sqlite3", "connect", "database"),
    ):
        around = functools.partial(_call, listeners, f"{module}.{name}", [parameter])
        after_import(module, functools.partial(_replace_in, name, around))


def _replace_in(name: str, around: Function, module: Any) -> None:
    replacement = replace_function(module, name, around)
    vars(replacement).update(getattr(replacement.__wrapped__, "__dict__", {}))


def _keep_up_copies(replacement: NativeReplacement) -> None:
    """shutil looks a function up in these sets, and pathlib may have been imported before us."""
    original = replacement.__wrapped__
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in able:
            able.add(replacement)
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    if getattr(accessor, replacement.__name__, None) is original:
        setattr(accessor, replacement.__name__, replacement)


def _open(listeners: Listeners, original: Function, *args: Any, **options: Any) -> Any:
    given = {**dict(zip(("file", "mode"), args)), **options}
    mode = given.get("mode")
    for letter, flag in _MODE_FLAGS.items() if isinstance(mode, str) else ():
        if letter in str(mode):
            listeners["open"](given.get("file"), mode, os.O_WRONLY | flag)
            break
    return original(*args, **options)


def _call(
    listeners: Listeners,
    event: str,
    parameters: list[str],
    original: Function,
    *args: Any,
    **options: Any,
) -> Any:
    by_position = [name for name in parameters if name != "-" and not name.endswith("dir_fd")]
    given = {**dict(zip(by_position, args)), **options}
    # Two frames up, past the replacement, is whoever made the call.
    if event in ("open", "os.mkdir") and sys._getframe(2).f_globals.get("__name__") == "tempfile":
        listeners["tempfile.mkstemp"](given.get("path"))
    with contextlib.suppress(TypeError):  # the call itself will say what is wrong with it
        listeners[event](*map(given.get, parameters))
    return original(*args, **options)
