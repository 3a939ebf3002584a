"""Finds nodes in one of the job's Python files, and edits just their text."""

import ast
from collections.abc import Iterable
from typing import Any, TypeVar

from cudatriage.patches.edited_job import CannotEdit, Cursor, EditedJob

T = TypeVar("T")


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
