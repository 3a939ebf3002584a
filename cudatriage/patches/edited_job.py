"""A job with some edits, which are held in memory until the user asks for them to be applied."""

import dataclasses
import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from cudatriage.errors import TriageError
from cudatriage.files import write_atomically
from cudatriage.probe.protocol.code_owner import is_installed
from cudatriage.report import Report

_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BOM = "\ufeff"


class CannotEdit(Exception):
    """The change cannot be written down safely. The message says why, as a sentence."""


class Cursor(NamedTuple):
    line: int  # from 1
    column: int  # from 0, in characters


class Texts(NamedTuple):
    original: str
    edited: str


@dataclass(frozen=True)
class EditedJob:
    command: tuple[str, ...]
    files: Mapping[str, Texts] = field(default_factory=dict)  # by real path
    made_by_job: frozenset[str] = frozenset()  # an edit to one of these would be overwritten

    @classmethod
    def of(cls, report: Report) -> Self:
        """The job of a report, with no edit yet."""
        return cls(report.command, made_by_job=frozenset(each.path for each in report.files))

    def lines(self, file: str) -> list[str]:
        """The file's lines as they now stand, with their line ends."""
        return _LINES.findall(self._texts(file).edited.removeprefix(_BOM))

    def _texts(self, file: str) -> Texts:
        path, name = os.path.realpath(file), os.path.basename(file)
        if path in self.files:
            return self.files[path]
        if is_installed(file):
            raise CannotEdit(f"{name} belongs to an installed package.")
        if path in self.made_by_job:
            raise CannotEdit(f"The job writes {name} itself, so an edit to it would be lost.")
        try:
            text = Path(path).read_bytes().decode()
        except (OSError, UnicodeDecodeError):
            raise CannotEdit(f"{name} cannot be read as UTF-8 text.") from None
        return Texts(text, text)

    def replacing(self, file: str, start: Cursor, end: Cursor, new: str) -> Self:
        """The job with one stretch of a file replaced. All else stays, byte for byte."""
        texts, lines = self._texts(file), self.lines(file)
        skipped = int(texts.edited.startswith(_BOM))
        first, last = (
            skipped + sum(map(len, lines[: at.line - 1])) + at.column for at in (start, end)
        )
        edited = texts.edited[:first] + new + texts.edited[last:]
        files = {**self.files, os.path.realpath(file): Texts(texts.original, edited)}
        return dataclasses.replace(self, files=files)

    def patch(self, since: "EditedJob | None" = None) -> str | None:
        """A unified diff for `git apply` in the working folder, or None if no file is edited."""
        earlier = since.files if since else {}
        diffs = (
            _diff(path, earlier[path].edited if path in earlier else texts.original, texts.edited)
            for path, texts in sorted(self.files.items())
        )
        return "".join(line for diff in diffs for line in diff) or None

    def write_copies(self, folder: Path) -> dict[str, str]:
        """Save each edited text in the folder. Returns the copies' paths, by their originals'."""
        copies = {}
        for number, (path, texts) in enumerate(self.files.items()):
            copy = folder / f"{number}-{os.path.basename(path)}.edited"
            copy.write_bytes(texts.edited.encode())
            copies[path] = str(copy)
        return copies

    def apply(self) -> None:
        """Write the edits to the user's files: all of them or, as far as it can, none."""
        for path, texts in self.files.items():
            if Path(path).read_bytes() != texts.original.encode():
                raise TriageError(f"{path} changed while the fix was tried, so nothing was applied")
        written: list[str] = []
        try:
            for path, texts in self.files.items():
                write_atomically(Path(path), texts.edited)
                written.append(path)
        except OSError as error:
            for done in written:
                write_atomically(Path(done), self.files[done].original)
            raise TriageError(
                f"cannot write {path} ({error.strerror}), so nothing was applied"
            ) from None


def _diff(path: str, before: str, after: str) -> Iterator[str]:
    name = Path(os.path.relpath(path, os.path.realpath(os.curdir))).as_posix()
    end = "\t" if " " in name else ""  # which tells `patch` where such a name ends
    sides = [re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after)]
    for line in difflib.unified_diff(sides[0], sides[1], f"a/{name}{end}", f"b/{name}{end}"):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
