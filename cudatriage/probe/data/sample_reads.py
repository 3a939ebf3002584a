"""What one sample of a map-style dataset is read from, found by fetching it again.

That is the files that the fetch opens and the rows that it takes from a library's tables. Where it
opens none, it is the file that the dataset lists for that sample.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.utils.data import Dataset

from ..context.stack import package_of, walk
from ..history.batches import Batch
from ..hooks.events import file_opened
from ..hooks.file_reads import hook_opens
from ..libraries.adapter import Read
from ..libraries.adapters import ask
from ..libraries.table_libraries import NATIVE_READERS, TABLE_READERS
from ..protocol.code_owner import is_installed
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Link, SampleSource
from ..replacing import Function, replace_function
from ..thread_state import in_loader, state
from . import preparation
from .datasets import unwrap
from .fetcher import CannotFetch, fetch

MOST_FILES = 8
MOST_TABLES = 3
CELL_SUFFIXES = tuple(".csv .tsv .txt .data .dat .lst .json .jsonl .ndjson .npy .parquet".split())
TABLE_SUFFIXES = (*CELL_SUFFIXES, ".pkl", ".npz", ".pt")
LABEL_FAMILIES = ("class-target", "bce-target", "gather-scatter")
_LABEL_FILES = re.compile("mask|label|target|annot|seg|gt", re.IGNORECASE)
_ID_COLUMN = re.compile(r"(?i)(?:.*[_ -])?(?:id|uid|uuid|guid|idx|key)|file_?name")
_tables: dict[int, list[str]] = {}  # by the id of the dataset that read them
_NO_DATA = re.compile(
    r"^/(?:proc|sys|dev(?!/shm/)|etc|usr/(?:lib|share))/|\.(?:pyc?|pyc\.\d+|so|lock)$"
)
# Such functions open their file in native code, which Python does not hear of.
_READS_A_PATH = re.compile(r"(?i)(?:im)?read|load|decode_")
_FILE_NAME = re.compile(r"[^\n]*[^\s.]\.[A-Za-z][A-Za-z0-9]{1,4}")


def note_opened(path: str) -> None:
    """Remember the tables that a dataset reads as it is built. Its samples open nothing."""
    if not path.endswith(TABLE_SUFFIXES) or in_loader() or state.ours or not is_data_file(path):
        return
    stack = list(walk(sys._getframe(1)))
    if path.endswith(CELL_SUFFIXES):
        with tolerated("note where a table was opened"):
            preparation.note_opened(path, stack)
    for frame in stack:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, Dataset):
            if id(owner) not in _tables:
                weakref.finalize(owner, _tables.pop, id(owner), None)
            known = _tables.setdefault(id(owner), [])
            if path not in known and len(known) <= MOST_TABLES:
                known.append(path)


def sample_file(batch: Batch, index: int, family: str) -> str | None:
    with contextlib.suppress(CannotFetch):
        if not batch.is_stream:
            source = batch.in_fetcher(lambda: source_of(batch.dataset, index, family))
            return next(iter(source.files), None)
    return None


@dataclass
class Trail:
    """What a bad value's way back through one fetch showed. See statement_walk.py."""

    origin: Link | None = None
    reads: list[Read] = field(default_factory=list)  # those that the value depends on
    read_as_it_is: bool = False  # the reads gave the bad value itself
    entry: str | None = None  # such as "self.labels[20]"


def source_to_list(dataset: Any, index: int, family: str) -> SampleSource:
    """An index into a random split means nothing in the next run, so the one beneath is given."""
    source = source_of(dataset, index, family)
    inner, row = unwrap(dataset, index)
    if inner is dataset or source.files or source.entries:
        return source
    return dataclasses.replace(source, entries=(f"{type(inner).__name__}[{row}]",))


def source_of(
    dataset: Any,
    index: int,
    family: str,
    reads: list[Read] | None = None,
    trail: Trail | None = None,
) -> SampleSource:
    """`reads` are those of a fetch that gave the bad value, and `trail` is its way through it.

    Without them, only what two fetches both read is named: a dataset may ignore its index.
    """
    first, trail = _reads(dataset, index) if reads is None else reads, trail or Trail()
    if first is None:
        return SampleSource()
    leading = files_in(trail.reads)
    is_proved = trail.read_as_it_is and len(leading) == 1
    if _is_mosaic(dataset, index, first):  # all of its files but one are innocent
        return SampleSource(tuple(leading), True) if is_proved else SampleSource()
    if reads is None:
        reads = first and _in_both(first, _reads(dataset, index))
    inner, row = unwrap(dataset, index)
    assert row is not None
    opened = files_in(reads)
    shared = os.path.commonprefix(opened)  # noqa: RUF071 (what differs tells mask from image)
    named = [(file.removeprefix(shared), file) for file in opened] or _listed_files(inner, row)
    is_label = family in LABEL_FAMILIES
    named.sort(
        key=lambda pair: (pair[1] not in leading, bool(_LABEL_FILES.search(pair[0])) != is_label)
    )
    entries = [read.entry for read in (trail.reads if trail.entry else [*trail.reads, *reads])]
    entries = list(filter(None, entries))
    tables = _tables.get(id(inner), [])
    stored = inner[row] if isinstance(inner, list) else ask(lambda each: each.plain_row(inner, row))
    return SampleSource(
        files=tuple(dict.fromkeys(file for _, file in named))[:MOST_FILES],
        file_holds_value=is_proved or None,
        entries=tuple(filter(None, [entries[0] if entries else trail.entry])),
        ids=id_columns(stored),
        loaded_from=tuple(tables) if len(tables) <= MOST_TABLES else (),
    )


def _reads(dataset: Any, index: int) -> list[Read] | None:
    """None where the fetch tried to change a file, and so does not give the same sample twice."""
    with recording_reads() as reads:
        try:
            fetch(dataset, index)
        except Exception as error:  # the job's own code
            return None if isinstance(error, PermissionError) else reads
    return reads


def _in_both(first: list[Read], second: list[Read] | None) -> list[Read]:
    """Of a file that is read at another place each time, as by a random crop, only the name."""
    if not second:
        return first
    files = files_in(second)
    return [r if r in second else Read(r.file) for r in first if r in second or r.file in files]


def _is_mosaic(dataset: Any, index: int, reads: list[Read]) -> bool:
    """Whether the sample is put together from files that are drawn anew for each fetch."""
    files = set(files_in(reads))
    again = (set(files_in(_reads(dataset, index) or [])) for _ in range(2))
    share_a_folder = len(set(map(os.path.dirname, files))) < len(files)
    return share_a_folder and any(each - files for each in again)


def id_columns(row: Any) -> dict[str, str]:
    columns = row.items() if isinstance(row, Mapping) else ()
    return {
        name: str(value)[:100]
        for name, value in columns
        if isinstance(value, (str, int)) and _ID_COLUMN.fullmatch(str(name))
    }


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


class _WatchedRows:
    """Stands in for one of a dataset's lists, dicts or arrays, and notes which rows are read."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.read = rows, set[Any]()

    def __getitem__(self, key: Any) -> Any:
        with contextlib.suppress(TypeError):  # a slice
            first = key[0] if isinstance(key, tuple) else key
            self.read.add(key if isinstance(self.rows, dict) else operator.index(first))
        return self.rows[key]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        yield from self.rows

    def __contains__(self, key: Any) -> bool:
        return key in self.rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rows, name)

    def has_the_rows_of(self, other: _WatchedRows) -> bool:
        if isinstance(self.rows, dict) and isinstance(other.rows, dict):
            return self.rows.keys() == other.rows.keys()
        return len(self) == len(other) and dict not in (type(self.rows), type(other.rows))

    def first_row(self) -> Any:
        return next(iter(self.rows)) if isinstance(self.rows, dict) else 0


def _listed_files(dataset: Any, index: int) -> list[tuple[str, str]]:
    """Each file name that the dataset keeps for the sample, after the name that it is kept under.

    Sample 3 need not be `files[3]`: it may be `files[ids[3]]`. So the sample is fetched again, from
    a copy of the dataset, to see which row is read. A list that is not read at all counts only
    if all others with the same rows are read at one and the same row.
    """
    watched = {
        name: _WatchedRows(value)
        for name, value in getattr(dataset, "__dict__", {}).items()
        if (isinstance(value, (list, tuple, dict)) or int(getattr(value, "ndim", 0)) > 0)
        and len(value) > 0
    }
    lists = {name: each for name, each in watched.items() if _names(each.rows, each.first_row())}
    if not lists:
        return []
    try:
        stand_in = copy.copy(dataset)
        vars(stand_in).update(watched)
        fetch(stand_in, index)
    except Exception:  # it is the job's code, run outside the job's loader
        return []
    files = []
    for name, each in lists.items():
        alike = (other.read for other in watched.values() if other.has_the_rows_of(each))
        rows = each.read or set().union(*alike)
        for key, file in _names(each.rows, *rows) if len(rows) == 1 else ():
            files.append((f"{name} {key}", file))
    return files


def _names(rows: Any, row: Any) -> list[tuple[Any, str]]:
    """The file names in one row, each after its key."""
    if not isinstance(rows, (list, tuple, dict)):
        return []
    entry = rows[row]
    if not isinstance(entry, dict):
        entry = dict(enumerate(entry[:4] if isinstance(entry, (list, tuple)) else [entry]))
    return [
        (key, os.fspath(item))
        for key, item in entry.items()
        if isinstance(item, (str, os.PathLike)) and _FILE_NAME.fullmatch(str(item))
    ]
