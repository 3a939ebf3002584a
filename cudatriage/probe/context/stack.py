"""Reading the call stack, and telling the user's code from libraries."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, List

import torch
from torch.utils.data import Dataset, Sampler

from .. import torch_compat
from ..protocol import code_owner
from ..protocol.pinpoint import Frame

PROBE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARY_FOLDERS = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        PROBE_FOLDER,
        os.path.dirname(torch.__file__),
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
    )
)
_TORCH_AND_OURS = (os.path.join(os.path.dirname(torch.__file__), ""), PROBE_FOLDER)
_WAITS_FOR_THREADS = ("_engine_run_backward", "backward", "grad", "parallel_apply")
_DATASET_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__init__")

LiveFrames = List[FrameType]  # innermost first


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    path = filename if filename.startswith("<") else os.path.realpath(filename)
    return code_owner.is_user_file(path, _LIBRARY_FOLDERS)


def is_user(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename)


def walk(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def is_library_file(filename: str) -> bool:
    """Whether the file belongs to an installed package other than torch."""
    return code_owner.is_installed(filename) and not filename.startswith(_TORCH_AND_OURS)


def is_compiled(inner: Iterable[FrameType]) -> bool:
    """Whether an op runs in a graph of torch.compile's, whose caller is at no line of its own."""
    if not torch_compat.has_compiled():
        return False
    files = (frame.f_code.co_filename for frame in inner)
    return any(file.startswith("<eval_with_key") or "torchinductor_" in file for file in files)


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def library_frame(stack: Iterable[FrameType]) -> FrameType | None:
    """The deepest frame outside torch, unless that is the user's."""
    for frame in stack:
        file = frame.f_code.co_filename
        if is_user_file(file):
            return None
        if is_library_file(file):
            return frame
    return None


def failed_stack(error: BaseException) -> LiveFrames:
    """The frames that an error came through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _without_ours(reversed(frames))


def job_stack() -> LiveFrames:
    """The job's frames. Autograd's own threads have none: they borrow the waiting thread's."""
    stack = _without_ours(walk(sys._getframe(1)))
    if any(map(is_user, stack)):
        return stack
    others = [_without_ours(walk(frame)) for frame in sys._current_frames().values()]
    waiting = [
        other
        for other in others
        if any(f.f_code.co_name in _WAITS_FOR_THREADS and not is_user(f) for f in other[:4])
    ]
    return stack + waiting[0] if len(waiting) == 1 else stack


def _without_ours(frames: Iterable[FrameType]) -> LiveFrames:
    """Leave out the probe's frames, and those of torch that only lead to them or from them."""
    stack, called_ours = [], False
    for frame in frames:
        module = frame.f_globals.get("__name__")
        is_ours = frame.f_code.co_filename.startswith(PROBE_FOLDER)
        called_ours = is_ours or (called_ours and module in torch_compat.MODE_WRAPPERS)
        if not called_ours and module != torch_compat.OPS_MODULE:
            stack.append(frame)
    return stack


def source_line(filename: str, line: int) -> str | None:
    return linecache.getline(filename, line).strip() or None


def tree_of(filename: str) -> ast.Module:
    """The file's syntax. It is empty where the source is gone, or no longer parses."""
    return _parsed("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=128)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.parse("")


def nodes_around(filename: str, line: int) -> list[Any]:
    """The module, statements and expressions that take in this line, outermost first."""
    found: list[Any] = [tree_of(filename)]
    for node in found:
        found += (each for each in ast.iter_child_nodes(node) if _takes_in(each, line))
    return found


def _takes_in(node: Any, line: int) -> bool:
    if not hasattr(node, "lineno"):  # such as a function's parameters, whose defaults have lines
        return True
    lines = (getattr(each, "lineno", 0) for each in ast.walk(node))
    last = getattr(node, "end_lineno", None) or max(lines)  # Python 3.7 does not record the end
    return first_line(node) <= line <= last


def first_line(node: Any) -> int:
    """As a code object counts it, so that of the first decorator."""
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


@functools.lru_cache(maxsize=1024)
def _may_use_its_locals(code: CodeType) -> bool:
    """Whether it names one of these builtins. A method such as `model.eval` is none of them."""
    named = {"locals", "exec", "eval"}.intersection(code.co_names)
    steps = dis.get_instructions(code) if named else ()
    return any(each.opname == "LOAD_GLOBAL" and each.argval in named for each in steps)


def copy_of_locals(frame: FrameType) -> dict[str, Any]:
    """The frame's variables, without keeping any of them alive past a later `del`.

    Before Python 3.13 a function's frame keeps the dict that `f_locals` fills. That is also the
    dict that `locals()` gives the job, so the frame of a function that may use it is not read.
    """
    is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)
    if is_function and _may_use_its_locals(frame.f_code):
        return {}
    live = frame.f_locals
    names = dict(live)
    # A fourth reference would be the job's own, as from `vars()`.
    if is_function and type(live) is dict and sys.getrefcount(live) <= 3:
        live.clear()
    return names


def describe(frame: FrameType, line: int | None = None) -> Frame:
    """The frame as plain data, at the line that it is running unless another is given."""
    file, line = frame.f_code.co_filename, line or frame.f_lineno
    return Frame(file, line, frame.f_code.co_name, source_line(file, line), is_user(frame))


def in_dataset_code(stack: LiveFrames) -> bool:
    return any(
        frame.f_code.co_name in _DATASET_METHODS
        and isinstance(frame.f_locals.get("self"), (Dataset, Sampler))
        for frame in stack
    )


def may_catch_index_error(stack: LiveFrames) -> bool:
    """Whether the user's code names IndexError, or is a `__getitem__`, which ends loops by it."""
    codes = (frame.f_code for frame in filter(is_user, stack))
    return any("IndexError" in code.co_names or code.co_name == "__getitem__" for code in codes)
