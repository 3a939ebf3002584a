"""Finds a sample among the user's own rows by its content, where its number says nothing.

That is so for a stream, for a library's shuffled or packed copy, and for `encode` and `generate`.
"""

from __future__ import annotations

import gzip
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..context.job_objects import JobObjects, attributes, is_a
from ..protocol.debug_log import tolerated
from .contents import NUMBER, arrays_in, parts_of
from .read_log import is_data_file

MOST_SECONDS = 8.0
MOST_FILES = 2000
FEWEST_CHARACTERS = 12
FEWEST_NUMBERS = 4
MOST_NUMBERS = 64
_TEXT_FILE = re.compile(r"\.(?:jsonl?|ndjson|[ct]sv|txt)(?:\.gz)?$")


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
        missing = self.numbers - self._numbers_in(text) - {self.value, "0", "1"}
        return not missing and len(self.numbers - {self.value, "0", "1"}) >= FEWEST_NUMBERS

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
    files = list(dict.fromkeys(_named_files(holder, 8, set())))[:MOST_FILES]
    lines = (Match(file, row, content) for file in files for row, content in _lines(file))
    return fingerprint.the_one(lines, time.monotonic() + MOST_SECONDS)


def _named_files(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    if isinstance(value, (str, os.PathLike)):
        path = str(value)
        names = sorted(os.listdir(path)) if len(path) > 1 and os.path.isdir(path) else None
        files = [path] if names is None else [os.path.join(path, name) for name in names]
        yield from (file for file in files if _TEXT_FILE.search(file) and is_data_file(file))
    elif depth and id(value) not in seen and not is_a(value, "Module", "PreTrainedTokenizerBase"):
        seen.add(id(value))
        held = value if isinstance(value, dict) else attributes(value)
        items = value if isinstance(value, (list, tuple)) else list(held.values())
        for item in items[:MOST_FILES]:
            yield from _named_files(item, depth - 1, seen)


def _lines(file: str) -> Iterator[tuple[int, Any]]:
    read: Any = gzip.open if file.endswith(".gz") else open
    with read(file, "rt", encoding="utf-8", errors="replace", newline="\n") as lines:
        for row, line in enumerate(lines):
            try:
                yield row, json.loads(line) if line.startswith("{") else line
            except ValueError:
                yield row, line
