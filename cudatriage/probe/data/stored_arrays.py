"""Finds a tensor that no loader delivered: in a mapped file, or in one of the user's arrays."""

from __future__ import annotations

import mmap
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..context.job_objects import JobObjects, is_a
from ..context.stack import is_user, walk
from ..hooks.events import MappedFile
from ..protocol.pinpoint import SampleSource
from ..tensors import Index, is_dense, on_host
from . import syntax
from .contents import MOST_ELEMENTS, arrays_in, comparable

MOST_SECONDS = 20.0
CHUNK_BYTES = 2**28
WINDOW = 64
FEWEST_ELEMENTS = 8
MOST_FIELDS = 16  # of a batch


def in_mapped_files(
    tensor: Tensor, index: Index, files: Iterable[MappedFile]
) -> SampleSource | None:
    """Searches for the element with its neighbours. `files` has the likeliest first.

    A flattened batch joins rows from different places, so the run may end at either side of it.
    """
    row = on_host(tensor)[index[:-1]].reshape(-1)
    at, files, deadline = index[-1] if index else 0, list(files), time.monotonic() + MOST_SECONDS
    short = FEWEST_ELEMENTS - 1
    for left, right in ((WINDOW, WINDOW), (short, short), (short, 0), (0, short)):
        start = max(0, at - left)
        run = row[start : at + right + 1]
        if len(run) < FEWEST_ELEMENTS or len(run.unique()) < 3:
            continue
        for file in files:
            places = _places(file, run, deadline)
            if len(places) > 1:
                return SampleSource((file.path,), True)
            for offset in (place + at - start for place in places):
                size = sys.modules["numpy"].dtype(file.dtype).itemsize
                return SampleSource((file.path,), True, None, offset, file.start + offset * size)
    return None


def _places(file: MappedFile, run: Tensor, deadline: float) -> list[int]:
    """The first two offsets at which the file holds these values."""
    numpy: Any = sys.modules["numpy"]
    wanted = run.double().numpy()
    with numpy.errstate(all="ignore"):
        stored = wanted.astype(file.dtype)
    if not numpy.array_equal(stored, wanted, equal_nan=True):
        return []
    needle, size, places = stored.tobytes(), stored.itemsize, list[int]()
    try:
        with (
            open(file.path, "rb") as raw,
            mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            start = file.start
            while start < len(data) and len(places) < 2 and time.monotonic() < deadline:
                found = data.find(needle, start, start + CHUNK_BYTES + len(needle))
                start = start + CHUNK_BYTES + 1 if found < 0 else found + 1
                if found >= 0 and (found - file.start) % size == 0:
                    places.append((found - file.start) // size)
    except (OSError, ValueError):  # it is gone, or empty
        return []
    return places


def in_arrays(tensor: Tensor, index: Index, job: JobObjects) -> list[tuple[str, int]]:
    """The variable and its row, for a batch such as `labels[start:stop]` or `labels[order]`."""
    tensor = on_host(tensor)
    arrays = dict(_arrays(job))
    entries = []
    for name, array in arrays.items() if index else ():
        is_larger = array.shape[1:] == tensor.shape[1:] and len(array) > len(tensor)
        rows = _rows_of(tensor, array, arrays.values()) if is_larger else []
        if len({each[index[0]] for each in rows}) == 1:
            entries.append((name, rows[0][index[0]]))
    return entries[:3]


def case_ids(tensor: Tensor, index: Index, job: JobObjects) -> dict[str, str]:
    """For a generator's batch such as `{"target": masks, "keys": ["case_3", "case_17"]}`.

    A batch counts where one of its arrays has all of the tensor's values, row for row.
    """
    tensor, found = on_host(tensor), []
    for batch in _batches(job) if index else ():
        arrays = (each for each in arrays_in(list(batch.values())) if each.dim())
        rows = (each for each in arrays if len(each) == len(tensor))
        if any(
            torch.equal(comparable(each).flatten(), comparable(tensor).flatten()) for each in rows
        ):
            columns = {key: _items(each, len(tensor)) for key, each in batch.items()}
            found.append({str(key): str(each[index[0]]) for key, each in columns.items() if each})
    named = [ids for ids in found if ids]
    return named[0] if named and all(ids == named[0] for ids in named) else {}


def _batches(job: JobObjects) -> Iterator[dict[Any, Any]]:
    """The small containers in the job's frames, and the variables that one line has unpacked."""
    library_values = (value for scope in job.scopes for value in scope.names.values())
    for value in (*job.variables.values(), *library_values):
        if isinstance(value, (dict, tuple)) and 1 < len(value) <= MOST_FIELDS:
            yield value if isinstance(value, dict) else dict(enumerate(value))
    frames = (frame for top in sys._current_frames().values() for frame in walk(top))
    for frame in filter(is_user, frames):
        for names in syntax.unpacked_names(frame.f_code):
            yield {name: frame.f_locals.get(name) for name in names}


def _items(value: Any, count: int) -> list[Any]:
    """The names in a list that has one for each row of the batch."""
    items = value.tolist() if is_a(value, "ndarray") and value.ndim == 1 else value
    is_list = isinstance(items, (list, tuple)) and len(items) == count
    return list(items) if is_list and all(isinstance(i, (str, os.PathLike)) for i in items) else []


def _arrays(job: JobObjects) -> Iterator[tuple[str, Tensor]]:
    for name, value in job.variables.items():
        if is_a(value, "ndarray") and value.dtype.kind in "iuf" and value.size <= MOST_ELEMENTS:
            value = torch.from_numpy(
                value.astype("float64" if value.dtype.kind == "f" else "int64")
            )
        if (
            isinstance(value, Tensor)
            and is_dense(value)
            and value.dim()
            and not value.requires_grad
        ):
            yield name, on_host(value)


def _rows_of(batch: Tensor, array: Tensor, others: Iterable[Tensor]) -> list[list[int]]:
    """Each way to get the batch from the array: as a slice, or by an index that the job holds."""
    count = len(batch)
    orders = [
        order
        for order in others
        if order.dim() == 1 and order.dtype is torch.int64 and count <= len(order) <= len(array)
        if int(order.min()) >= 0 and int(order.max()) < len(array)
        if len(order) == count or len(order.unique()) == len(array)
    ]
    found = []
    for order in (torch.arange(len(array), device="cpu"), *orders):
        starts = torch.arange(len(order) - count + 1, device="cpu")
        for row in range(count):
            if len(starts) > 0:
                same = array[order[starts + row]].to(batch.dtype).isclose(batch[row], 0, 0, True)
                starts = starts[same.reshape(len(starts), -1).all(1)]
        found += [order[start : start + count].tolist() for start in starts[:4].tolist()]
    return found
