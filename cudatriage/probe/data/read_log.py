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
from typing import Any, NamedTuple

from ..context.job_objects import is_a
from ..context.stack import package_of
from ..hooks.events import file_opened
from ..hooks.file_reads import hook_opens
from ..protocol.code_owner import is_installed
from ..protocol.debug_log import tolerated

_NO_DATA = re.compile(r"^/(?:proc|sys|dev|etc|usr/(?:lib|share))/|\.(?:pyc?|pyc\.\d+|so|lock)$")
# Such functions open their file in native code, which Python does not hear of.
_READS_A_PATH = re.compile(r"(?i)(?:im)?read|load|decode_")


class Read(NamedTuple):
    file: str | None
    entry: str | None = None  # where in it, or in a table in memory


class _Recording(threading.local):
    reads: list[Read] | None = None


_recording = _Recording()


@contextlib.contextmanager
def recording_reads() -> Iterator[list[Read]]:
    _listen()
    if "cv2" in sys.modules:
        _cover_imread()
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
def _cover_imread() -> None:
    cv2: Any = sys.modules["cv2"]
    imread = cv2.imread

    @functools.wraps(imread)
    def record_and_read(*args: Any, **kwargs: Any) -> Any:
        _add_file(args[0] if args else kwargs.get("filename"))
        return imread(*args, **kwargs)

    cv2.imread = record_and_read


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
        table = _TABLES.get((package, code.co_name))
        if table and frame.f_back and package_of(frame.f_back) != package:
            _recording.reads += filter(None, [table(frame.f_locals)])


def _spelled(key: Any) -> str:
    if isinstance(key, tuple):
        return ", ".join(map(_spelled, key))
    if isinstance(key, slice):
        return f"{key.start or ''}:{key.stop or ''}"
    return str(key.__index__()) if hasattr(key, "__index__") else repr(key)


def _h5py(names: dict[str, Any]) -> Read | None:
    table = names["self"]
    if not is_a(table, "Dataset"):
        return None
    return Read(table.file.filename, f"{table.name}[{_spelled(names['args'])}]")


def _memmap(names: dict[str, Any]) -> Read | None:
    array = names["self"]
    if not is_a(array, "memmap") or not is_a(array.base, "mmap"):  # a part has offsets of its own
        return None
    return Read(os.fspath(array.filename), f"elements [{_spelled(names['index'])}]")


def _pandas(names: dict[str, Any]) -> Read | None:
    indexer, key = names["self"], names["key"]
    key = key[0] if isinstance(key, tuple) else key
    if not hasattr(key, "__index__"):  # a column's name, a slice or a mask
        return None
    key = key.__index__()
    if is_a(indexer, "_iLocIndexer", "_iAtIndexer"):
        key = indexer.obj.index[key]
    elif is_a(indexer, "DataFrame"):  # a column
        return None
    return Read(None, f"DataFrame row {_spelled(key)}")


def _coco(names: dict[str, Any]) -> Read:
    ids = names["imgIds"]
    (image,) = ids if isinstance(ids, (list, tuple)) else [ids]
    return Read(None, f"COCO annotations of image id {image}")


_TABLES = {
    ("h5py", "__getitem__"): _h5py,
    ("numpy", "__getitem__"): _memmap,
    ("pandas", "__getitem__"): _pandas,
    ("pycocotools", "getAnnIds"): _coco,
}
