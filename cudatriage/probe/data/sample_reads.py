"""What one sample of a map-style dataset is read from, found by fetching it again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.utils.data import Dataset

from ..context.stack import walk
from ..history.batches import Batch
from ..libraries.adapter import Read
from ..libraries.adapters import ask
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import SampleSource
from ..thread_state import in_loader, state
from . import preparation
from .datasets import unwrap
from .fetcher import CannotFetch, fetch
from .listed_files import listed_files
from .read_log import files_in, is_data_file, recording_reads
from .statement_walk import Trail

MOST_FILES = 8
MOST_TABLES = 3
CELL_SUFFIXES = tuple(".csv .tsv .txt .data .dat .lst .json .jsonl .ndjson .npy .parquet".split())
TABLE_SUFFIXES = (*CELL_SUFFIXES, ".pkl", ".npz", ".pt")
LABEL_FAMILIES = ("class-target", "bce-target", "gather-scatter")
_LABEL_FILES = re.compile("mask|label|target|annot|seg|gt", re.IGNORECASE)
_ID_COLUMN = re.compile(r"(?i)(?:.*[_ -])?(?:id|uid|uuid|guid|idx|key)|file_?name")
_tables: dict[int, list[str]] = {}  # by the id of the dataset that read them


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
            source = batch.in_fetcher(lambda: read_again(batch.dataset, index, family))
            return next(iter(source.files), None)
    return None


def read_again(dataset: Any, index: int, family: str) -> SampleSource:
    """Names no file that another fetch does not read too: a dataset may ignore its index."""
    first, second = _reads(dataset, index), _reads(dataset, index)
    if first.was_refused:
        return SampleSource()
    reads = [read for read in first.reads if read in second.reads or not second.reads]
    is_mosaic = _is_mosaic(dataset, index, first.reads)
    return SampleSource() if is_mosaic else source_of(dataset, index, family, reads, Trail())


def _is_mosaic(dataset: Any, index: int, reads: list[Read]) -> bool:
    """Whether the sample is put together from files that are drawn anew for each fetch."""
    files = set(files_in(reads))
    again = (set(files_in(_reads(dataset, index).reads)) for _ in range(2))
    share_a_folder = len(set(map(os.path.dirname, files))) < len(files)
    return share_a_folder and any(each - files for each in again)


class _Fetch(NamedTuple):
    reads: list[Read]
    was_refused: bool  # it tried to change a file, so it does not give the same sample twice


def _reads(dataset: Any, index: int) -> _Fetch:
    with recording_reads() as reads:
        try:
            fetch(dataset, index)
        except Exception as error:  # the job's own code
            return _Fetch(reads, isinstance(error, PermissionError))
    return _Fetch(reads, False)


def source_to_list(dataset: Any, index: int, family: str) -> SampleSource:
    """An index into a random split means nothing in the next run, so the one beneath is given."""
    source = source_of(dataset, index, family, _reads(dataset, index).reads, Trail())
    inner, row = unwrap(dataset, index)
    if inner is dataset or source.files or source.entries:
        return source
    return dataclasses.replace(source, entries=(f"{type(inner).__name__}[{row}]",))


def source_of(
    dataset: Any, index: int, family: str, reads: list[Read], trail: Trail
) -> SampleSource:
    """`reads` are those of one fetch, and `trail` is the bad value's way through it."""
    inner, row = unwrap(dataset, index)
    assert row is not None
    leading = files_in(trail.reads)
    if _is_mosaic(dataset, index, reads):  # all of its files but one are innocent
        is_proved = trail.read_as_it_is and len(leading) == 1
        return SampleSource(tuple(leading), True) if is_proved else SampleSource()
    opened = files_in(reads)
    shared = os.path.commonprefix(opened)  # noqa: RUF071 (what differs tells mask from image)
    named = [(file.removeprefix(shared), file) for file in opened] or listed_files(inner, row)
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
        file_holds_value=(trail.read_as_it_is and len(leading) == 1) or None,
        entries=tuple(filter(None, [entries[0] if entries else trail.entry])),
        ids=id_columns(stored),
        loaded_from=tuple(tables) if len(tables) <= MOST_TABLES else (),
    )


def id_columns(row: Any) -> dict[str, str]:
    columns = row.items() if isinstance(row, Mapping) else ()
    return {
        name: str(value)[:100]
        for name, value in columns
        if isinstance(value, (str, int)) and _ID_COLUMN.fullmatch(str(name))
    }
