"""Finds the data code that a loop's first few steps have not reached.

A scan cuts this loop after three steps, and so would never see any of these:

    for step, (x, y, extra) in enumerate(loader):
        if random() < 0.1:
            y = no_class(y)            # other values for a check that is known
        train(x, y)
        if step > 50:
            train(x, extra)            # a field that has reached no check so far
        if step % 500 == 499:
            validate(DataLoader(...))  # a loader that has not been built so far
        callback(step)                 # a loss in its own `if step % 1000 == 999`

During a pass's first step, Python's trace function shows which of the user's functions it runs,
and which calls those have made. `step_branches.py` and `schedules.py` read the rest from their
source.
"""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ..context.job_objects import FrameCopy
from ..context.stack import LiveFrames, copy_of_locals, is_user, is_user_file
from ..data.syntax import word
from ..explain.limit.scopes import (
    CodeMoment,
    ancestors,
    linked_tree,
    own_nodes,
    running_node,
    running_scope,
)
from ..history.field_ranges import is_integer
from ..tensors import Path
from ..thread_state import in_loader, state, unobserved
from . import schedules, step_branches
from .field_coverage import Coverage
from .step_branches import Branch, expressions


class Unreached(NamedTuple):
    """A place in the user's code that a step may get to later."""

    file: str
    line: int
    branch: Branch  # it has been reached once a call in here has been made
    fields: frozenset[Path | str] = frozenset()  # or their keys; it matters only while unchecked
    is_in_the_loop: bool = True  # so that more steps may reach it
    op: str | None = None  # it matters only if this op, on its line, leads to a range check


@dataclass(eq=False)
class CodeOfPass:
    """What has been read of the code that runs during one pass."""

    functions: set[CodeType] = field(default_factory=set)
    has_loops: bool = False
    places: set[Unreached] = field(default_factory=set)


class LateCode:
    def __init__(
        self, carried: Callable[[Tensor], set[Path]], on_failure: Callable[[Exception], None]
    ) -> None:
        """`carried` gives the fields of a batch whose values a tensor holds."""
        self._carried, self._on_failure = carried, on_failure
        self._calls: set[tuple[CodeType, int, int]] = set()  # each made, by instruction and line
        self._open: list[CodeOfPass] = []
        self._missed: set[Unreached] = set()
        self._earlier_trace: Any = None

    def note_calls(self, stack: LiveFrames) -> None:
        """Hear of calls that have led to a loader or a check, which may be between two passes."""
        self._calls.update((f.f_code, f.f_lasti, f.f_lineno) for f in filter(is_user, stack))

    def follow(self, passes: Iterable[CodeOfPass]) -> None:
        """Trace this thread for these passes from now on, or stop if there are none."""
        self._open, is_on = list(passes), sys.gettrace() == self._trace
        if self._open and not is_on:
            self._earlier_trace = sys.gettrace()
            sys.settrace(self._trace)
        elif is_on and not self._open:
            sys.settrace(self._earlier_trace)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        caller, code = frame.f_back, frame.f_code
        if caller is not None and is_user_file(caller.f_code.co_filename):
            self._calls.add((caller.f_code, caller.f_lasti, caller.f_lineno))
        if self._earlier_trace and (theirs := self._earlier_trace(frame, event, argument)):
            return theirs
        if not is_user_file(code.co_filename) or state.ours or in_loader():
            return None
        if all(code in each.functions for each in self._open):
            return None
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        try:
            if event == "return":
                with unobserved():
                    self._read_function(frame)
        except Exception as error:
            self._on_failure(error)
        return self._on_return

    def _read_function(self, frame: FrameType) -> None:
        # Not by `copy_of_locals`: after a trace function, Python writes that emptied dict back.
        scope = _scope(frame, dict(frame.f_locals))
        is_named = getattr(scope.owner, "name", None) == frame.f_code.co_name
        places = set(self._unreached_in(scope, scope.owner, 0) if is_named else ())
        for each in self._open:
            each.functions.add(frame.f_code)
            each.places |= places

    def _in_running_loops(self, stack: LiveFrames) -> Iterator[Unreached]:
        """What the loops that are asking for a batch hold, and the code around and after them."""
        for frame in filter(is_user, stack):
            names = copy_of_locals(frame) or dict(frame.f_locals)
            scope, line = _scope(frame, names), frame.f_lineno
            loops = [node for node in own_nodes(scope.owner) if _is_loop_at(node, line)]
            asking = next((each for each in loops if _asks_at(each, line)), None)
            since = loops[0].lineno if loops else line
            for each in self._unreached_in(scope, asking, since):
                if each.line >= since:
                    is_inside = not each.branch or asking in ancestors(each.branch[0])
                    yield each._replace(is_in_the_loop=is_inside)

    def _unreached_in(
        self, scope: CodeMoment, repeated: ast.AST | None, since: int
    ) -> Iterator[Unreached]:
        """In the code that is `repeated` at each step, any loader that is not yet built counts."""
        dealt = schedules.dealt_by(repeated, scope)
        for branch in step_branches.late_branches(scope, since, dealt):
            for node in step_branches.written_variables(branch):
                holds_ids = self._fields_in(value := scope.peek(node)) and is_integer(value)
                if holds_ids or schedules.is_part_of_a_dataset(node, scope):
                    yield Unreached(scope.file, node.lineno, branch)
            for node in expressions(branch, scope):
                place = Unreached(scope.file, node.lineno, branch)
                if isinstance(node, ast.Call) and step_branches.may_meet_a_check(node, scope):
                    yield place
                elif isinstance(node, ast.Call):
                    yield from _builders(node, scope)
                elif fields := self._fields_in(scope.peek(node)):
                    yield place._replace(fields=frozenset(fields))
                elif word(node):
                    yield place._replace(fields=frozenset([word(node)]))
        for use in schedules.uses(repeated, scope) if repeated else ():
            yield from self._places_of(use, scope.file)
        for node in own_nodes(repeated) if repeated else ():
            yield from _builders(node, scope) if isinstance(node, ast.Call) else ()

    def _places_of(self, use: schedules.Use, file: str) -> Iterator[Unreached]:
        """No step counts as reaching these, as the number goes on changing."""
        tensor = use.picked if use.columns_of is None else use.columns_of
        fields = self._fields_in(tensor)
        if tensor is None or (fields and is_integer(tensor)):
            unchecked = frozenset(() if use.picked is None else fields)
            for line in range(use.node.lineno, use.node.end_lineno + 1):
                yield Unreached(file, line, (), unchecked, op=use.op)

    def _fields_in(self, value: Any) -> set[Path]:
        return self._carried(value) if isinstance(value, Tensor) else set()

    def waiting(self, code: CodeOfPass, stack: LiveFrames, coverage: Coverage) -> list[Unreached]:
        """The places that no step has reached, as a pass is asked for a batch."""
        if not code.has_loops:
            code.has_loops = True
            code.places.update(self._in_running_loops(stack))
        unread = coverage.unread_integers
        names = {*unread, *(path[-1] for path in unread if path and isinstance(path[-1], str))}
        ops = {(*place, schedules.plain_op_name(op)) for *place, op in coverage.ops_behind_checks}
        return self._not_reached(
            each
            for each in code.places
            if each.fields <= names
            if each.op is None
            or (ops and each.op == schedules.ANY_OP)
            or (each.file, each.line, each.op) in ops
        )

    def give_up(self, waiting: Iterable[Unreached]) -> None:
        self._missed.update(waiting)

    def missed(self) -> list[str]:
        """The places that were given up on and have not been reached since, as "train.py:14"."""
        firsts: dict[Branch, tuple[str, int]] = {}
        for each in sorted(self._not_reached(self._missed), key=lambda each: each[:2]):
            firsts.setdefault(each.branch, each[:2])
        return [f"{os.path.basename(file)}:{line}" for file, line in dict.fromkeys(firsts.values())]

    def _not_reached(self, places: Iterable[Unreached]) -> list[Unreached]:
        places = list(places)
        calls = list(self._calls) if places else []
        reached = {node for call in calls for node in _nodes_around(*call)}
        return [each for each in places if reached.isdisjoint(each.branch)]


def _builders(call: ast.Call, scope: CodeMoment) -> Iterator[Unreached]:
    for builder in step_branches.loader_builders(call, scope):
        yield Unreached(scope.file, call.lineno, (call, builder))


def _scope(frame: FrameType, names: dict[str, Any]) -> CodeMoment:
    copy = FrameCopy(frame.f_code, frame.f_lasti, frame.f_lineno, names, frame.f_globals)
    scope = running_scope([copy])
    assert scope is not None
    return scope.moved_to(None)


@functools.cache
def _nodes_around(code: CodeType, instruction: int, line: int) -> list[ast.AST]:
    """The call that this instruction makes, and all that holds it."""
    linked_tree(code.co_filename)
    node = running_node(FrameCopy(code, instruction, line, {}, {}))
    return [node, *ancestors(node)]


def _is_loop_at(node: Any, line: int) -> bool:
    return isinstance(node, (ast.For, ast.While)) and node.lineno <= line <= (node.end_lineno or 0)


def _asks_at(loop: Any, line: int) -> bool:
    return isinstance(loop, ast.For) and line <= (loop.iter.end_lineno or 0)
