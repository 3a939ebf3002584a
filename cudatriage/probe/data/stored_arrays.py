"""Finds a tensor that no loader delivered: in a mapped file, or in one of the user's arrays."""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..context.job_objects import JobObjects, is_a
from ..hooks.events import MappedFile
from ..protocol.pinpoint import SampleSource
from ..tensors import Index, is_dense, on_host
from .contents import MOST_ELEMENTS

MOST_SECONDS = 20.0
CHUNK_BYTES = 2**28
WINDOW = 64
FEWEST_ELEMENTS = 8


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


def in_arrays(tensor: Tensor, index: Index, job: JobObjects) -> SampleSource | None:
    """For a batch such as `labels[start:stop]` or `labels[order]`, moved and cast at most."""
    tensor = on_host(tensor)
    arrays = dict(_arrays(job))
    entries = []
    for name, array in arrays.items() if index else ():
        is_larger = array.shape[1:] == tensor.shape[1:] and len(array) > len(tensor)
        rows = _rows_of(tensor, array, arrays.values()) if is_larger else []
        if len({each[index[0]] for each in rows}) == 1:
            entries.append(f"{name}[{', '.join(map(str, (rows[0][index[0]], *index[1:])))}]")
    return SampleSource(entries=tuple(entries[:3])) if entries else None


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
