"""A digest of all that decides what a loader gives, to notice a dataset that was refilled.

It covers the attributes of the dataset and its collate function, the globals that their code
reads, and the files that any of those name. No code of the job's is run.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import dis
import functools
import os
import types
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .. import torch_compat
from ..context.job_objects import SCALARS, attributes, is_a
from ..context.stack import is_user_file
from ..libraries.adapters import ask
from ..tensors import is_dense, on_host

MOST_OBJECTS, MOST_ITEMS, MOST_FILES, DEPTH = 4000, 500, 200, 6
MOST_BYTES, SAMPLED_BYTES = 1 << 23, 1 << 16  # of a larger array, an even spread is read
_PLAIN = (int, float, bytes, bool, type(None), range)
_TEXTS = (str, os.PathLike)
_HOLD_NO_DATA = ("Module", "Logger", "PreTrainedTokenizerBase", "Optimizer", "DataLoader")
_DATA_METHODS = ("__getitem__", "__getitems__", "__iter__", "__len__", "__call__")


def digest(loader: Any, on_tensor: Callable[[Tensor], None] = lambda tensor: None) -> int:
    """`on_tensor` is shown each tensor that the dataset holds."""
    marks: list[Any] = []
    files = 0
    for value in _reachable(loader):
        if isinstance(value, _PLAIN):
            marks.append(repr(value))  # NaN would not hash alike
        elif isinstance(value, _TEXTS):
            files += 1
            marks.append((str(value), _file_state(value) if files <= MOST_FILES else None))
        else:
            if isinstance(value, Tensor):
                on_tensor(value)
            marks.append((type(value).__qualname__, _contents(value)))
    return hash(tuple(marks))


def functions_of(loader: Any) -> Iterator[types.FunctionType]:
    """Those of its datasets, transforms and collate function, and the global ones they call."""
    return (each for each in _reachable(loader) if isinstance(each, types.FunctionType))


def _reachable(loader: Any) -> Iterator[Any]:
    """What a loader's data depends on, the nearest first. An object comes only once."""
    waiting = collections.deque([(loader.dataset, DEPTH), (loader.collate_fn, DEPTH)])
    seen: dict[int, Any] = {}  # holding each, so that no id is used twice
    count = 0
    while waiting and count < MOST_OBJECTS:
        value, depth = waiting.popleft()
        if not isinstance(value, (*_PLAIN, *_TEXTS)):
            if id(value) in seen:
                continue
            seen[id(value)] = value
            waiting += ((each, depth - 1) for each in (_held_by(value) if depth else ()))
        count += 1
        yield value


def holdings(dataset: Any) -> list[Any]:
    """Name the objects that a dataset holds, without keeping them alive.

    They are equal for two datasets that wrap the very same data, as where a job builds
    `TensorDataset(x, y)` for each epoch. The digest still has to agree.
    """
    held = attributes(dataset).values()
    parts = (part for each in held for part in (each if type(each) is tuple else [each]))
    return [
        (id(each), weakref.ref(each) if type(each).__weakrefoffset__ else None)
        for each in parts
        if type(each) not in SCALARS
    ]


def _file_state(path: Any) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        facts = os.stat(path)
        if not os.path.samefile(path, os.curdir):  # which changes with every checkpoint
            return facts.st_size, facts.st_mtime_ns
    return None


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor) and is_dense(value):
        is_whole = value.nbytes <= MOST_BYTES
        rows = value if is_whole else value[:: value.nbytes // SAMPLED_BYTES]
        writes = 0 if is_whole or value.is_inference() else torch_compat.write_count(value)
        packed = on_host(rows).contiguous()
        return value.shape, writes, zlib.crc32(ctypes.string_at(packed.data_ptr(), packed.nbytes))
    if is_a(value, "ndarray") and not is_a(value, "memmap"):
        rows = value if value.nbytes <= MOST_BYTES else value[:: value.nbytes // SAMPLED_BYTES]
        return value.shape, zlib.crc32(rows.tobytes())
    if isinstance(value, (list, tuple, dict, set, collections.deque)):
        items = value.values() if isinstance(value, dict) else value
        return len(value), hash(tuple(map(id, items))) if len(value) > MOST_ITEMS else None
    return value.__code__ if isinstance(value, types.FunctionType) else None


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple, dict, set, collections.deque)):
        items = list(value.values() if isinstance(value, dict) else value)
        yield from items[:: len(items) // MOST_ITEMS + 1]
    elif isinstance(value, types.FunctionType):
        yield from _read_by(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif (contents := ask(lambda each: each.contents(value))) is not None:
        yield from contents
    elif not is_a(value, *_HOLD_NO_DATA, "Tensor", "type", "module"):
        yield from attributes(value).values()
        methods = (getattr(type(value), name, None) for name in _DATA_METHODS)
        yield from (each for each in methods if isinstance(each, types.FunctionType))


def _read_by(function: types.FunctionType) -> Iterator[Any]:
    if is_user_file(function.__code__.co_filename):
        names, texts = _globals_and_texts(function.__code__)
        yield from (function.__globals__.get(name) for name in names)
        yield from texts
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield cell.cell_contents


@functools.lru_cache(maxsize=256)
def _globals_and_texts(code: types.CodeType) -> tuple[list[str], list[str]]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    texts = [each for each in code.co_consts if isinstance(each, str)]
    for inner in (each for each in code.co_consts if isinstance(each, types.CodeType)):
        names += _globals_and_texts(inner)[0]
    return names, texts
