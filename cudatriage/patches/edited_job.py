"""A job with some edits, and the way to find what to edit in one of its Python files.

The edits are held in memory until the user asks for them to be applied.
"""

import ast
import dataclasses
import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from cudatriage.errors import TriageError
from cudatriage.files import write_atomically
from cudatriage.probe.protocol.code_owner import is_installed
from cudatriage.report import Report

_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BOM = "\ufeff"

T = TypeVar("T")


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


class PythonSource:
    def __init__(self, job: EditedJob, file: str) -> None:
        self.job, self.file, self._lines = job, file, job.lines(file)
        try:
            self.tree = ast.parse("".join(self._lines))
        except (SyntaxError, ValueError):
            raise CannotEdit(f"{file} cannot be read as Python.") from None
        self.nodes: list[Any] = list(ast.walk(self.tree))
        self.parents: dict[ast.AST, Any] = {
            child: node for node in self.nodes for child in ast.iter_child_nodes(node)
        }

    def start(self, node: Any) -> Cursor:
        return self._place(node.lineno, node.col_offset)

    def end(self, node: Any) -> Cursor:
        return self._place(node.end_lineno, node.end_col_offset)

    def _place(self, line: int, offset: int) -> Cursor:
        return Cursor(line, len(self._lines[line - 1].encode()[:offset].decode()))

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment("".join(self._lines), node) or ast.unparse(node)

    def on_line(self, line: int, kind: type[T]) -> list[T]:
        """The nodes of a kind that cover this line, outermost first."""
        nodes: list[Any] = [node for node in self.nodes if isinstance(node, kind)]
        return [node for node in nodes if node.lineno <= line <= node.end_lineno]

    def calls(self, *names: str, line: int | None = None) -> list[ast.Call]:
        calls = self.on_line(line, ast.Call) if line else self.nodes
        return [call for call in calls if isinstance(call, ast.Call) and name_of(call) in names]

    def statement_of(self, node: Any) -> Any:
        return node if isinstance(node, ast.stmt) else self.statement_of(self.parents[node])

    def replacing(self, node: ast.AST, new: str) -> EditedJob:
        return self.job.replacing(self.file, self.start(node), self.end(node), new)

    def with_keywords(self, call: ast.Call, **values: str) -> EditedJob:
        """Set these keywords of a call, adding those that it lacks."""
        given = [each for each in call.keywords if each.arg in values]
        lacking = [f"{name}={text}" for name, text in values.items() if not keyword(call, name)]
        job, arguments = self.job, [*call.args, *call.keywords]
        closing = self.end(call)._replace(column=self.end(call).column - 1)
        at = max(map(self.end, arguments), default=closing)
        if (
            arguments
            and self._lines[at.line - 1][at.column :].lstrip()[:1] == ")"
            and at != closing
        ):
            at = closing  # the last argument stands in brackets
        if lacking:
            job = job.replacing(self.file, at, at, ", ".join([""][: len(arguments)] + lacking))
        for each in reversed(given):  # the last first, so that the others keep their places
            start, end = self.start(each.value), self.end(each.value)
            job = job.replacing(self.file, start, end, values[str(each.arg)])
        return job

    def without(self, statement: ast.stmt) -> EditedJob:
        """Delete a statement, with its lines if it has them to itself."""
        start, end = self.start(statement), self.end(statement)
        before, after = (
            self._lines[start.line - 1][: start.column],
            self._lines[end.line - 1][end.column :],
        )
        if before.strip() or after.strip() or len(self.block_of(statement)) == 1:
            return self.replacing(statement, "pass")
        return self.job.replacing(self.file, Cursor(start.line, 0), Cursor(end.line + 1, 0), "")

    def with_line_after(self, statement: ast.stmt, code: str) -> EditedJob:
        start, last = self.start(statement), self._lines[self.end(statement).line - 1]
        indent, text = self._lines[start.line - 1][: start.column], last.rstrip("\r\n")
        at = Cursor(self.end(statement).line, len(text))
        if indent.strip():
            raise CannotEdit(f"Line {start.line} holds several statements.")
        return self.job.replacing(
            self.file, at, at, f"{last[len(text) :] or chr(10)}{indent}{code}"
        )

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        parts = (part for _, part in ast.iter_fields(self.parents[statement]))
        return next(part for part in parts if isinstance(part, list) and statement in part)


def name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def keyword(call: ast.Call, name: str) -> ast.keyword | None:
    return next((each for each in call.keywords if each.arg == name), None)


def the_one(found: Iterable[T], what: str) -> T:
    """The only place that fits. Choosing between two would be a guess."""
    places = list(found)
    if len(places) != 1:
        raise CannotEdit(
            f"{'Several places could be' if places else 'No place was found for'} {what}."
        )
    return places[0]
