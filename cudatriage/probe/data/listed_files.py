"""The file that a dataset lists for a sample, where fetching the sample opens none."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

from .fetcher import fetch

_FILE_NAME = re.compile(r"[^\n]*[^\s.]\.[A-Za-z][A-Za-z0-9]{1,4}")


class _Watched:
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

    def has_the_rows_of(self, other: _Watched) -> bool:
        if isinstance(self.rows, dict) and isinstance(other.rows, dict):
            return self.rows.keys() == other.rows.keys()
        return len(self) == len(other) and dict not in (type(self.rows), type(other.rows))

    def first_row(self) -> Any:
        return next(iter(self.rows)) if isinstance(self.rows, dict) else 0


def listed_files(dataset: Any, index: int) -> list[tuple[str, str]]:
    """Each file name that the dataset keeps for the sample, after the name that it is kept under.

    Sample 3 need not be `files[3]`: it may be `files[ids[3]]`. So the sample is fetched again, from
    a copy of the dataset, to see which row is read. A list that is not read at all counts only
    if all others with the same rows are read at one and the same row.
    """
    watched = {
        name: _Watched(value)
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
