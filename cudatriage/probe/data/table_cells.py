"""Splits data files into cells, and lets the job's code read them with some cells changed."""

from __future__ import annotations

import bisect
import builtins
import collections
import io
import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any

from ..libraries.adapters import ask
from ..protocol.pinpoint import SampleSource
from ..replacing import replace_function
from .sample_reads import CELL_SUFFIXES, id_columns, is_data_file

MOST_BYTES = 1 << 25  # in all the files of one search
MOST_CELLS_FOR_IDS = 2000
LONG_FILE_ROWS, EXCERPT_ROWS = 2000, 100
_MISSING = frozenset(("", "na", "n/a", "nan", "null", "none", "<na>", "#n/a"))
_JSON_CELL = re.compile(r'("(?:[^"\\]|\\.)*"|[-+.\w]+)')
_WORD = re.compile(r"([^\s,;]+)")
Changes = dict[int, str]  # the new text of each cell, by its number
Column = dict[str, list[int]]  # the numbers of the cells that hold each text


def unquoted(text: str) -> str:
    return text[1:-1].replace('""', '"') if len(text) > 1 and text[0] == text[-1] == '"' else text


def number_in(text: str) -> float | None:
    """NaN for a cell that is empty or says so, and None for a word."""
    text = unquoted(text).strip()
    try:
        return float(text)
    except ValueError:
        return math.nan if text.lower() in _MISSING else None


class _SplitFile:
    """One file as `parts`: a cell at each odd position, and the text between cells at the even."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self._binary = path, ask(lambda each: each.table_as_text(path, data))
        text = self._binary.text if self._binary else data.decode(errors="surrogateescape")
        suffix = self._binary.suffix if self._binary else os.path.splitext(path)[1]
        self._is_json = "json" in suffix
        self.parts: list[str] = _cell_pattern(suffix, text).split(text)
        self.column_of: dict[int, str] = {}  # by position; a header, key or comment has none
        gaps = range(2, len(self.parts) - 1, 2)
        self._starts = [1, *(at + 1 for at in gaps if "\n" in self.parts[at])]  # of the lines
        self._rows = self._name_keys() if self._is_json else self._name_columns()
        self._lines: list[int] = []  # on which each of `_starts` stands

    def _name_keys(self) -> list[int]:
        key = "1"
        for at in range(1, len(self.parts), 2):
            if ":" in self.parts[at + 1]:
                key = unquoted(self.parts[at])
            else:
                self.column_of[at] = key
        try:
            json.loads("".join(self.parts[: self._starts[1]]).partition("\n")[0])
        except (IndexError, ValueError):
            return []  # a line is no record
        return self._starts

    def _name_columns(self) -> list[int]:
        parts = self.parts
        spans = zip(self._starts, [*self._starts[1:], len(parts)])
        rows = [range(start, stop, 2) for start, stop in spans if start < stop]
        rows = [row for row in rows if len(row) > 1 or parts[row[0]].strip()]
        rows = [row for row in rows if not parts[row[0]].startswith("#")]
        names = [str(n + 1) for n in range(max(map(len, rows), default=0))]
        is_a_list = len(names) == 1 and self.path.endswith(".txt")  # such as one word a line
        first = [parts[at] for at in rows[0]] if len(rows) > 1 and not is_a_list else []
        below = {parts[at] for row in rows[1:200] for at in row} - {""}
        if first and not any(re.fullmatch(r"[-+.\de]*\d", text) or text in below for text in first):
            names[: len(first)] = [unquoted(text).strip("\ufeff ") for text in first]
            del rows[0]
        for row in rows:
            self.column_of.update(zip(row, names))
        return [row[0] for row in rows]

    def far_from(self, at: int) -> list[slice]:
        """The parts that make up the rows after and before an excerpt, in a long text file."""
        if self._binary or len(self._rows) < LONG_FILE_ROWS:
            return []
        row = bisect.bisect_right(self._rows, at)
        near = self._rows[max(0, row - EXCERPT_ROWS) : row + EXCERPT_ROWS]
        return [slice(near[-1], self._rows[-1]), slice(self._rows[0], near[0])]

    def content(self, changes: Changes, without: Iterable[slice] = ()) -> bytes:
        parts = self.parts.copy()
        for at, text in changes.items():
            parts[at] = text
        for span in without:
            del parts[span]
        whole = "".join(parts)
        return (
            self._binary.encode(whole) if self._binary else whole.encode(errors="surrogateescape")
        )

    def source(self, at: int) -> SampleSource:
        parts, starts = self.parts, self._starts
        if not self._lines:
            self._lines = [1 + parts[0].count("\n")]
            for start, stop in zip(starts, starts[1:]):
                self._lines.append(self._lines[-1] + "".join(parts[start:stop]).count("\n"))
        n = bisect.bisect_right(starts, at) - 1
        line = self._lines[n] + "".join(parts[starts[n] : at]).count("\n")
        stop = starts[n + 1] if n + 1 < len(starts) else len(parts)
        row = range(starts[n], stop, 2)[:MOST_CELLS_FOR_IDS] if self._rows else ()
        cells = {self.column_of.get(each, ""): unquoted(parts[each]) for each in reversed(row)}
        return SampleSource(
            files=(self.path,),
            line=None if self._binary else line,
            row=bisect.bisect_right(self._rows, at) - 1 if self._rows else None,
            column=self.column_of[at],
            cell=unquoted(parts[at]).encode(errors="replace").decode()[:200],
            ids=id_columns(cells),
        )


def _cell_pattern(suffix: str, text: str) -> re.Pattern[str]:
    first = text[:10_000].lstrip().partition("\n")[0]
    mark = max(",\t;|", key=first.count)
    if "json" in suffix:
        return _JSON_CELL
    if mark == "," and suffix != ".csv" and re.search(r"[^,] ", first):
        return _WORD  # as in "street.jpg 48,240,195,371,11 8,12,352,498,14"
    if mark not in first and suffix not in (".csv", ".tsv"):
        return _WORD
    return re.compile(rf'(?:^|(?<=[{mark}\n]))("[^"]*(?:""[^"]*)*"|[^{mark}\r\n]*)')


class TableCells:
    """The cells of several files, numbered in one series. Files of a kind share their columns."""

    def __init__(self, files: dict[str, bytes], only_column: str | None) -> None:
        self._files = [_SplitFile(path, data) for path, data in files.items()]
        self._offsets = [0]
        columns: dict[Any, Column] = collections.defaultdict(lambda: collections.defaultdict(list))
        for file in self._files:
            kind = re.sub(r"\d+", "", file.path) if len(files) < 8 else os.path.dirname(file.path)
            for at, name in file.column_of.items():
                if only_column in (None, name):
                    columns[kind, name][file.parts[at]].append(self._offsets[-1] + at)
            self._offsets.append(self._offsets[-1] + len(file.parts))
        self.columns = list(columns.values())

    def _locate(self, cell: int) -> tuple[_SplitFile, int]:
        n = bisect.bisect_right(self._offsets, cell) - 1
        return self._files[n], cell - self._offsets[n]

    def contents(self, changes: Changes) -> dict[str, bytes]:
        """Of the files that the changes touch."""
        by_file: dict[_SplitFile, Changes] = collections.defaultdict(dict)
        for cell, text in changes.items():
            file, at = self._locate(cell)
            by_file[file][at] = text
        return {file.path: file.content(own) for file, own in by_file.items()}

    def excerpt(self, cell: int, changes: Changes) -> dict[str, bytes]:
        """Its file cut down to the rows around this cell, or nothing if the file is short."""
        file, at = self._locate(cell)
        cut = file.far_from(at)
        own = {at: changes[cell]} if changes else {}
        return {file.path: file.content(own, cut)} if cut else {}

    def source(self, cell: int) -> SampleSource:
        file, at = self._locate(cell)
        return file.source(at)


class FileStandIns:
    """Replaces `open` in a forked copy, so that it gives `contents` for the paths among them."""

    def __init__(self) -> None:
        self.contents: dict[str, bytes] = {}
        self.opened: list[str] = []
        replace_function(builtins, "open", self._stand_in)
        replace_function(io, "open", self._stand_in)

    def _stand_in(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        if isinstance(path, str):
            self.opened.append(path)
        if path not in self.contents or not set(mode) <= set("rbt"):
            return real(file, mode, *args, **options)
        raw = io.BytesIO(self.contents[path])
        raw.name = path
        options.update(zip(("buffering", "encoding", "errors", "newline"), args))
        text_options = map(options.get, ("encoding", "errors", "newline"))
        return raw if "b" in mode else io.TextIOWrapper(raw, *text_options)  # type: ignore[arg-type]


def read_tables(paths: Iterable[str]) -> dict[str, bytes]:
    """What the tables among these files hold, as far as they fit in MOST_BYTES."""
    found, room = {}, MOST_BYTES
    for path in filter(is_table, dict.fromkeys(paths)):
        if (size := os.path.getsize(path)) <= room:
            room -= size
            with io.FileIO(path) as file:  # `open` may give a stand-in
                found[path] = file.readall()
    return found


def is_table(path: str) -> bool:
    """Whether its cells can be changed."""
    return path.endswith(CELL_SUFFIXES) and is_data_file(path)
