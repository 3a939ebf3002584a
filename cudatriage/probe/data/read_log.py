"""Records what this thread reads: files, and rows of the tables that data libraries keep."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..context.stack import package_of
from ..hooks.events import file_opened
from ..hooks.file_reads import hook_opens
from ..libraries.adapter import Read
from ..libraries.table_libraries import NATIVE_READERS, TABLE_READERS
from ..protocol.code_owner import is_installed
from ..protocol.debug_log import tolerated
from ..replacing import Function, replace_function

_NO_DATA = re.compile(r"^/(?:proc|sys|dev|etc|usr/(?:lib|share))/|\.(?:pyc?|pyc\.\d+|so|lock)$")
# Such functions open their file in native code, which Python does not hear of.
_READS_A_PATH = re.compile(r"(?i)(?:im)?read|load|decode_")


class _Recording(threading.local):
    reads: list[Read] | None = None


_recording = _Recording()


@contextlib.contextmanager
def recording_reads() -> Iterator[list[Read]]:
    _listen()
    for module, name, parameter in NATIVE_READERS:
        if module in sys.modules:
            _cover(module, name, parameter)
    outer, profiler = _recording.reads, sys.getprofile()
    _recording.reads = reads = list[Read]()
    sys.setprofile(_on_call)
    try:
        yield reads
    finally:
        sys.setprofile(profiler)
        _recording.reads = outer


def files_in(reads: list[Read]) -> list[str]:
    return list(dict.fromkeys(read.file for read in reads if read.file))


def is_data_file(path: Any) -> bool:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        return False
    return not (_NO_DATA.search(str(path)) or is_installed(str(path))) and os.path.isfile(path)


@functools.cache
def _listen() -> None:
    hook_opens()
    file_opened.subscribe(_add_file)


@functools.cache
def _cover(module: str, name: str, parameter: str) -> None:
    def record_and_read(read: Function, *args: Any, **kwargs: Any) -> Any:
        _add_file(args[0] if args else kwargs.get(parameter))
        return read(*args, **kwargs)

    replace_function(sys.modules[module], name, record_and_read)


def _add_file(path: Any) -> None:
    if _recording.reads is not None and is_data_file(path):
        _recording.reads.append(Read(os.fspath(path)))


def _on_call(frame: FrameType, event: str, argument: Any) -> None:
    if event != "call" or _recording.reads is None:
        return
    code, package = frame.f_code, package_of(frame)
    with tolerated("note what a library read"):  # a library may have changed its insides
        if _READS_A_PATH.match(code.co_name) and is_installed(code.co_filename):
            for name in code.co_varnames[: min(2, code.co_argcount)]:
                _add_file(frame.f_locals[name])
        table = TABLE_READERS.get((package, code.co_name))
        if table and frame.f_back and package_of(frame.f_back) != package:
            _recording.reads += filter(None, [table(frame.f_locals)])
