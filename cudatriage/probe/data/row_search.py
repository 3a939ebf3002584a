"""Finds data among the user's own rows by its content, where no sample's number leads to it.

That is so for a stream, for a library's shuffled or packed copy, for `encode` and `generate`, and
for a batch that the job cuts by hand from an array or a mapped file.
"""

from __future__ import annotations

import gzip
import json
import math
import mmap
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..context.job_objects import JobObjects, is_a, objects_in
from ..context.stack import is_user, walk
from ..hooks.events import MappedFile
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import SampleSource
from ..tensors import Index, is_dense, on_host
from . import syntax
from .contents import MOST_ELEMENTS, NUMBER, arrays_in, comparable, parts_of
from .sample_reads import is_data_file

MOST_SECONDS = 8.0
MOST_FILES, NAMED_DEPTH = 2000, 8
FEWEST_CHARACTERS = 12
FEWEST_NUMBERS = 4
MOST_NUMBERS = 64
_TEXT_FILE = re.compile(r"\.(?:jsonl?|ndjson|[ct]sv|txt)(?:\.gz)?$")
MAPPED_SECONDS = 20.0
CHUNK_BYTES = 2**28
WINDOW = 64
FEWEST_ELEMENTS = 8
MOST_FIELDS = 16  # of a batch


class Match(NamedTuple):
    table: str  # a variable's name, or a file
    row: int
    content: Any


@dataclass
class Fingerprint:
    """What a row must hold: all of the texts or, where there are none, the numbers."""

    texts: list[str]
    numbers: set[str]
    value: str

    @classmethod
    def of(cls, sample: Any, passage: str | None, value: float) -> Fingerprint | None:
        """`passage` is decoded text. None where there is too little to know a row by."""
        texts = [_squeezed(part) for part in parts_of(sample) if isinstance(part, str)]
        texts = [text for text in texts if len(text) >= FEWEST_CHARACTERS]
        if passage and len(_squeezed(passage)) >= FEWEST_CHARACTERS // 2:
            texts = [_squeezed(passage)]
        values = (each for array in arrays_in(sample) for each in array.flatten()[:MOST_NUMBERS])
        numbers = {_rounded(float(each)) for each in values}
        if not texts and len(numbers) < FEWEST_NUMBERS:
            return None
        return cls(texts, numbers, _rounded(value))

    def fits(self, text: str) -> bool:
        if self.texts:
            squeezed = _squeezed(text)
            return all(each in squeezed for each in self.texts)
        # Padding, a mask and a label that is stored as a word are in no row.
        wanted, held = self.numbers - {self.value, "0", "1"}, self._numbers_in(text)
        # A row that holds very many numbers holds any few by chance.
        is_telling = len(wanted) >= FEWEST_NUMBERS and len(held) <= 2 * len(wanted) ** 2
        return is_telling and wanted <= held

    def the_one(self, rows: Iterable[Match], deadline: float) -> Match | None:
        """The only row that fits or, of several that do, the only one that holds the value."""
        found = []
        for row in rows:
            if self.fits(_as_text(row.content)):
                found.append(row)
            if time.monotonic() > deadline or len(found) > 8:
                break
        if len(found) > 1:
            found = list(filter(self.holds_value, found))
        return found[0] if len(found) == 1 else None

    def holds_value(self, row: Match) -> bool:
        return self.value in self._numbers_in(_as_text(row.content))

    @staticmethod
    def _numbers_in(text: str) -> set[str]:
        return {_rounded(float(each)) for each in NUMBER.findall(text)}


def _squeezed(text: str) -> str:
    """A tokenizer may change case and spacing."""
    return "".join(text.lower().split())


def _rounded(value: float) -> str:
    return str(int(value)) if math.isfinite(value) and value == int(value) else f"{value:.4g}"


def _as_text(row: Any) -> str:
    return row if isinstance(row, str) else " ".join(map(str, parts_of(row)))


def in_variables(fingerprint: Fingerprint, job: JobObjects, own: Any) -> list[Match]:
    """A match in each of the user's tables that has one. `own` is the loader's dataset."""
    deadline = time.monotonic() + MOST_SECONDS
    tables = {id(v): (name, v) for name, v in reversed(job.variables.items()) if _is_table(v)}
    found: list[Match] = []
    for name, table in reversed(tables.values()):
        if table is not own and time.monotonic() < deadline:
            with tolerated("search a table"):  # such as a column that cannot be decoded
                rows = (Match(name, row, content) for row, content in enumerate(_rows(table)))
                found += filter(None, [fingerprint.the_one(rows, deadline)])
    return found


def has_tables(job: JobObjects) -> bool:
    return any(map(_is_table, job.variables.values()))


def _is_table(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) > 1 and any(isinstance(part, (str, list)) for part in parts_of(value[0]))
    return is_a(value, "DataFrame") or (is_a(value, "DatasetInfoMixin") and is_a(value, "Dataset"))


def _rows(table: Any) -> Iterator[Any]:
    if is_a(table, "DataFrame"):
        return (dict(zip(table.columns, row)) for row in table.itertuples(index=False))
    return iter(table if isinstance(table, list) else table.with_format(None))


def in_files(fingerprint: Fingerprint, holder: Any) -> Match | None:
    """The line, counted from 0, of one of the text files that a stream or a list names."""
    files = list(dict.fromkeys(_named_files(holder)))[:MOST_FILES]
    lines = (Match(file, row, content) for file in files for row, content in _lines(file))
    return fingerprint.the_one(lines, time.monotonic() + MOST_SECONDS)


def _named_files(holder: Any) -> Iterator[str]:
    held = objects_in(holder, NAMED_DEPTH, MOST_FILES, ("Module", "PreTrainedTokenizerBase"))
    for path in (str(each) for each in held if isinstance(each, (str, os.PathLike))):
        names = sorted(os.listdir(path)) if len(path) > 1 and os.path.isdir(path) else None
        files = [path] if names is None else [os.path.join(path, name) for name in names]
        yield from (file for file in files if _TEXT_FILE.search(file) and is_data_file(file))


def _lines(file: str) -> Iterator[tuple[int, Any]]:
    read: Any = gzip.open if file.endswith(".gz") else open
    with read(file, "rt", encoding="utf-8", errors="replace", newline="\n") as lines:
        for row, line in enumerate(lines):
            try:
                yield row, json.loads(line) if line.startswith("{") else line
            except ValueError:
                yield row, line


def in_mapped_files(
    tensor: Tensor, index: Index, files: Iterable[MappedFile]
) -> SampleSource | None:
    """Searches for the element with its neighbours. `files` has the likeliest first.

    A flattened batch joins rows from different places, so the run may end at either side of it.
    """
    row = on_host(tensor)[index[:-1]].reshape(-1)
    at, files, deadline = index[-1] if index else 0, list(files), time.monotonic() + MAPPED_SECONDS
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
