"""Walks a bad value back through the statements of a `__getitem__` or a collate function.

Say that the loader delivered -1, after these lines:

    row = self.rows[i]
    label = int(row["gloss"]) - 1
    return pose, torch.tensor(label)

The walk asks of each expression which of its operands held -1 already, and goes on to that one:
from the tuple to `torch.tensor(label)`, to `label`, and to the line that assigned it. There
`int(row["gloss"])` is 0, so the subtraction made the -1, and is the origin. Had the walk ended at
`self.rows[i]` or at a call that read a file, the stored data would hold the value. Where it can
show neither, it claims nothing.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..context.job_objects import is_a
from ..context.stack import is_user, package_of, source_line
from ..libraries.adapter import Read
from ..protocol.pinpoint import Frame, Link
from ..tensors import number
from . import syntax
from .contents import Wanted, arrays_in, snapshot
from .sample_reads import Trail, files_in, recording_reads
from .syntax import statement_at

MOST_STATEMENTS = 4000  # in one outermost call
MOST_NESTED_STATEMENTS = 200  # in one call inside it, such as a loop over every landmark
MOST_CALLS = 500
MOST_LOGGED_ELEMENTS = 2**27
LONGEST_WALK = 200
KEEPS_THE_UNIT = ("add", "sub")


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
    """Runs data code once, and records each statement with its variables as they were before it.

    It follows the user's code, and that of `packages`.
    """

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
            call.complete = len(call.statements) < most and self._elements < MOST_LOGGED_ELEMENTS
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


class _At(NamedTuple):
    statement: Statement
    node: ast.expr


class _Operand(NamedTuple):
    node: ast.expr
    arrays: list[Tensor]
    likeness: float
    is_constant: bool  # a literal, or one number that the function is set up with


def walk_back(calls: list[LoggedCall], wanted: Wanted, rejects: Callable[[float], bool]) -> Trail:
    walk = _StatementWalk(wanted, rejects)
    at = walk.enter(calls)
    walk.trail.read_as_it_is = not calls  # no code ran that could have changed it
    for _ in range(LONGEST_WALK):
        at = walk.step(at) if at else None
    return walk.trail


class _StatementWalk:
    def __init__(self, wanted: Wanted, rejects: Callable[[float], bool]) -> None:
        self.trail = Trail()
        self._wanted, self._rejects = wanted, rejects

    def enter(self, calls: list[LoggedCall]) -> _At | None:
        """The last statement of the call that did most to bring the value in."""
        likeness = self._wanted.likeness
        gains = [
            (likeness(call.result) - likeness(call.arguments), call)
            for call in calls
            if call.complete
        ]
        gain, call = max(gains, key=lambda pair: pair[0], default=(0, None))
        returns = [s for s in call.statements if isinstance(s.node, ast.Return)] if call else []
        value = syntax.value_of(returns[-1].node) if returns and gain > 0 else None
        return _At(returns[-1], value) if value else None

    def step(self, at: _At) -> _At | None:
        """`at` holds the value. Gives the expression one step further back, or None at the end."""
        statement, node = at
        if isinstance(node, ast.Name) and node.id in statement.before:
            return self._definition(statement, node.id)
        if isinstance(node, ast.IfExp):
            return _At(statement, node.body if _evaluate(statement, node.test) else node.orelse)
        if syntax.is_literal(node):
            self._set_origin(at, None)
            return None
        if isinstance(node, ast.Subscript) and _is_kept_outside(statement, node):
            return self.enter(statement.callees) or self._end_at_table(at, node)
        return self._back_through(at)

    def _definition(self, statement: Statement, name: str) -> _At | None:
        held = self._wanted.likeness(statement.before[name])
        for earlier in _earlier(statement, name):
            if value := syntax.bound_to(earlier.node, name):
                return _At(earlier, value)
            if self._wanted.likeness(earlier.before.get(name)) < held:
                value = syntax.value_of(earlier.node)
                return (
                    _At(earlier, value) if value and syntax.may_change(earlier.node, name) else None
                )
        return None

    def _back_through(self, at: _At) -> _At | None:
        statement, node = at
        operands = [self._operand(statement, part) for part in syntax.operands(node)]
        data = [each for each in operands if each.arrays and not each.is_constant]
        holder = max(data, key=lambda each: each.likeness, default=None)
        changed = self._changed_operand(node, data, holder.likeness if holder else 0)
        if holder and holder.likeness and changed is None:
            return _At(statement, holder.node)
        reads = _own_reads(at)
        if inside := self.enter(_callees_within(statement, reads)):
            return inside
        is_arithmetic = isinstance(syntax.core(node), ast.BinOp)
        if not is_arithmetic and reads:
            self.trail.reads, self.trail.read_as_it_is = reads, True
        elif changed or any(each.is_constant and each.likeness for each in operands):
            self._set_origin(at, changed)
        else:
            self.trail.reads = _reads_behind(at)
            self.trail.read_as_it_is = not is_arithmetic
        return None

    def _operand(self, statement: Statement, node: ast.expr) -> _Operand:
        is_object = isinstance(node, ast.Name) and node.id == "self"
        value = None if is_object else _evaluate(statement, node)
        arrays = arrays_in(value)
        core = syntax.core(node)
        is_setting = isinstance(core, (ast.Name, ast.Attribute)) and _is_kept_outside(
            statement, core
        )
        is_one_number = (
            is_setting and not is_object and isinstance(_evaluate(statement, core), Real)
        )
        is_constant = syntax.is_literal(node) or is_one_number
        return _Operand(node, arrays, self._wanted.likeness(value), is_constant)

    def _changed_operand(
        self, node: ast.expr, data: list[_Operand], best: float
    ) -> _Operand | None:
        """One that lacks the value, yet is more like the result than any that holds it."""
        core = syntax.core(node)
        if isinstance(core, ast.BinOp) and not best:
            return next(iter(data), None)
        scored = [
            (self._wanted.similarity(array), each._replace(arrays=[array]))
            for each in (data if isinstance(core, ast.Call) else ())
            for array in each.arrays
            if array.dim() > 1 and not self._wanted.places(array).any()
        ]
        score, operand = max(scored, key=lambda pair: pair[0], default=(0.0, None))
        return operand if score > best or not best else None

    def _end_at_table(self, at: _At, node: ast.Subscript) -> _At | None:
        key = _evaluate(at.statement, node.slice)
        if (isinstance(key, Tensor) or hasattr(key, "ndim")) and key.ndim > 1:  # as in lut[mask]
            self._set_origin(at, self._operand(at.statement, node.slice))
        else:
            self.trail.reads = _own_reads(at)
            self.trail.read_as_it_is, self.trail.entry = True, _spelled(at.statement, node)
        return None

    def _set_origin(self, at: _At, changed: _Operand | None) -> None:
        statement, op = at.statement, syntax.op_name(at.node)
        before = self._before(at, changed)
        if changed is None and any(
            isinstance(t, ast.Subscript) for t in syntax.targets_of(statement.node)
        ):
            op = "index_put"
        if changed is not None:
            self._find_data(_At(statement, changed.node))
        if before is None or op not in KEEPS_THE_UNIT or not self._rejects(before):
            self.trail.origin = _link(statement, op, before, self._wanted.value)

    def _before(self, at: _At, changed: _Operand | None) -> float | None:
        """The value in the same place of the operand, where the two have one shape."""
        if changed is None or not isinstance(syntax.core(at.node), (ast.BinOp, ast.Subscript)):
            return None
        for result, operand in zip(arrays_in(_evaluate(*at)), changed.arrays):
            places = self._wanted.places(result)
            if result.shape == operand.shape and places.any():
                value = float(operand[places].flatten()[0])
                return int(value) if value.is_integer() else value
        return None

    def _find_data(self, at: _At) -> None:
        self.trail.reads = _reads_behind(at)
        tables = (
            _spelled(statement, node)
            for statement, expression in _expressions_behind(at)
            for node in ast.walk(expression)
            if isinstance(node, ast.Subscript) and _is_kept_outside(statement, node)
        )
        self.trail.entry = None if self.trail.reads else next(tables, None)


def _is_kept_outside(statement: Statement, node: ast.expr) -> bool:
    """It belongs to the dataset or is a global, as opposed to a local variable."""
    root = syntax.root_name(node)
    return root == "self" or (root not in statement.before and root in statement.call.globals)


def _earlier(statement: Statement, name: str) -> list[Statement]:
    """The statements before this one that name the variable, the latest first."""
    statements = statement.call.statements
    before = statements[: statements.index(statement)]
    return [each for each in reversed(before) if name in names_in(each.node)]


def _evaluate(statement: Statement, node: ast.expr) -> Any:
    """Its value with the variables as they were. None if it fails."""
    names = {**statement.call.globals, **{k: snapshot(v) for k, v in statement.before.items()}}
    try:
        source = ast.unparse(node.value if isinstance(node, ast.Starred) else node)
        value = eval(f"({source})", names)
        return list(value) if isinstance(node, ast.GeneratorExp) else value
    except Exception:
        return None


def _own_reads(at: _At) -> list[Read]:
    """A statement that reads two files may need only one of them for this expression."""
    if not at.statement.reads:
        return []
    with recording_reads() as reads:
        _evaluate(*at)
    return reads


def _callees_within(statement: Statement, reads: list[Read]) -> list[LoggedCall]:
    """In `x, y = load(a), other(b)`, a call that read `a` is no part of `y`, which reads `b`."""
    return [
        call
        for call in statement.callees
        if all(read in reads for each in call.statements for read in each.reads)
    ]


def _expressions_behind(at: _At) -> list[_At]:
    """This expression, and those that its variables were assigned from, the nearest first."""
    found = [at]
    for statement, node in found:
        names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
        for name in dict.fromkeys(names) if len(found) < LONGEST_WALK else ():
            bindings = ((s, syntax.bound_to(s.node, name)) for s in _earlier(statement, name))
            found += [_At(s, value) for s, value in bindings if value][:1]
    return found


def _reads_behind(at: _At) -> list[Read]:
    found = list(filter(None, map(_own_reads, _expressions_behind(at))))
    return next((reads for reads in found if files_in(reads)), found[0] if found else [])


def _spelled(statement: Statement, node: ast.expr) -> str:
    """`self.labels[20]`, for `self.labels[self.ids[i]]`."""
    if not isinstance(node, ast.Subscript):
        return ast.unparse(node)
    key = _evaluate(statement, node.slice)
    keys = key if isinstance(key, tuple) else (key,)
    try:
        shown = ", ".join(map(_spelled_key, keys))
    except (AttributeError, TypeError):
        shown = ast.unparse(node.slice)
    return f"{_spelled(statement, node.value)}[{shown}]"


def _spelled_key(key: Any) -> str:
    if isinstance(key, slice):
        return ":".join("" if end is None else _spelled_key(end) for end in (key.start, key.stop))
    return repr(key if isinstance(key, str) else key.__index__())


def _link(statement: Statement, op: str, before: float | None, after: float) -> Link:
    def frame(of: Statement) -> Frame:
        code, line = of.call.code, of.node.lineno
        text = source_line(code.co_filename, line)
        return Frame(code.co_filename, line, code.co_name, text, of.call.is_users)

    users: Statement | None = statement
    while users is not None and not users.call.is_users:
        users = users.call.caller
    place = frame(users or statement)
    link = Link(place.file, place.line, op, place.code, None, number(after))
    inner = None if statement.call.is_users else frame(statement)
    shown = None if before is None else number(before)
    return dataclasses.replace(link, before=shown, library_site=inner)
