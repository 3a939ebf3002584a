"""Runs data code once, and records each statement with its variables as they were before it."""

from __future__ import annotations

import ast
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ..context.job_objects import is_a
from ..context.stack import is_user, package_of
from ..libraries.adapter import Read
from .contents import snapshot
from .read_log import recording_reads
from .syntax import statement_at

MOST_STATEMENTS = 4000  # in one outermost call
MOST_NESTED_STATEMENTS = 200  # in one call inside it, such as a loop over every landmark
MOST_CALLS = 500
MOST_ELEMENTS = 2**27


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    call: LoggedCall
    before: dict[str, Any]  # the local variables that it names
    first_read: int
    reads: list[Read] = field(default_factory=list)  # its callees' too
    callees: list[LoggedCall] = field(default_factory=list)


@dataclass(eq=False)
class LoggedCall:
    code: CodeType
    globals: dict[str, Any]
    is_users: bool
    caller: Statement | None
    arguments: Any
    statements: list[Statement] = field(default_factory=list)
    result: Any = None
    complete: bool = True  # False where it was too long to follow


class StatementLog:
    """Follows the user's code, and that of `packages`."""

    def __init__(self, packages: set[str]) -> None:
        self.calls: list[LoggedCall] = []  # the outermost
        self.reads: list[Read] = []
        self._packages = packages
        self._open: list[LoggedCall] = []
        self._calls = self._elements = 0

    def run(self, work: Callable[[], Any]) -> Any:
        with recording_reads() as self.reads:
            earlier = sys.gettrace()
            sys.settrace(self._on_call)
            try:
                return work()
            finally:
                sys.settrace(earlier)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        is_part_of_a_statement = code.co_name.startswith("<") and code.co_name != "<lambda>"
        followed = is_user(frame) or package_of(frame) in self._packages
        is_full = self._open and (not self._open[-1].complete or self._calls >= MOST_CALLS)
        if is_full or is_part_of_a_statement or not followed:
            return None
        if statement_at(code, code.co_firstlineno) is None:  # generated, as a namedtuple's is
            return None
        caller = self._open[-1].statements[-1] if self._open and self._open[-1].statements else None
        given = [value for name, value in frame.f_locals.items() if name != "self"]
        call = LoggedCall(code, frame.f_globals, is_user(frame), caller, self._kept(given))
        (caller.callees if caller else self.calls).append(call)
        self._open.append(call)
        self._calls += 1
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        call = self._open[-1]
        last = call.statements[-1] if call.statements else None
        if last is not None:
            last.reads = self.reads[last.first_read :]
        if event == "return":
            self._open.pop().result = self._kept(argument)
        elif event == "line" and call.complete:
            node = statement_at(call.code, frame.f_lineno)
            most = MOST_NESTED_STATEMENTS if call.caller else MOST_STATEMENTS
            call.complete = len(call.statements) < most and self._elements < MOST_ELEMENTS
            if node is not None and (last is None or last.node is not node):
                names = names_in(node) & frame.f_locals.keys()
                before = {name: self._kept(frame.f_locals[name]) for name in names}
                call.statements.append(Statement(node, call, before, len(self.reads)))
        return self._on_line

    def _kept(self, value: Any) -> Any:
        kept = snapshot(value)
        self._elements += 0 if kept is value else _size(kept)
        return kept


def _size(value: Any, depth: int = 3) -> int:
    if depth and isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return sum(_size(item, depth - 1) for item in items)
    shape = (
        getattr(value, "shape", ()) if isinstance(value, Tensor) or is_a(value, "ndarray") else ()
    )
    return math.prod(shape)


def expressions_of(node: ast.stmt) -> list[ast.AST]:
    """A statement's own parts, without those of the block that it opens."""
    blocks = (ast.stmt, ast.ExceptHandler)
    return [part for part in ast.iter_child_nodes(node) if not isinstance(part, blocks)]


@functools.lru_cache(maxsize=4096)
def names_in(node: ast.stmt) -> frozenset[str]:
    nodes = (each for part in expressions_of(node) for each in ast.walk(part))
    return frozenset(each.id for each in nodes if isinstance(each, ast.Name))
