"""Finds data code in a loop that its first few steps have not reached.

A scan cuts this loop after three steps, and so would never see either branch:

    for step, (x, y, extra) in enumerate(loader):
        train(x, y)
        if step > 50:
            train(x, extra)           # a field that has reached no check so far
        if step % 500 == 499:
            validate(DataLoader(...))  # a loader that has not been built so far

A loss in such a branch counts too, until it has run. The source is only read.
While it shows such code, the loop is given more steps.
"""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ..context.stack import LiveFrames, is_user, is_user_file, tree_of

DEEPEST_CALL = 4
_ONLY_REPORTS = re.compile(
    r"print|len|str|format|join|info|debug|append|extend|update|zip|list|set|tolist|item"
    r"|(?:warn|log|write|save|add_).*"
)
_TAKES_LABELS = re.compile(r"cross_entropy$|^(?:nll_loss|criterion|loss_fn|loss_func(?:tion)?)$")
_NAMES_A_STEP = re.compile(r"(?:step|iter|iteration)s?$")


class LateCode:
    def __init__(self) -> None:
        self._builders: set[CodeType] = set()  # the functions that have built a loader
        self._lines: set[tuple[str, int]] = set()  # the lines that did, or that reached a check

    def note_loader_built(self, stack: LiveFrames) -> None:
        self._builders.update(frame.f_code for frame in stack)
        self.note_reached(stack)

    def note_reached(self, stack: LiveFrames) -> None:
        self._lines.update((each.f_code.co_filename, each.f_lineno) for each in stack)

    def place_in(self, frame: FrameType, unchecked: set[str]) -> str | None:
        """The first such line in the loop that `frame` is running, as "train.py:14".

        `unchecked` names the variables and keys that hold integers which no check has read.
        """
        file = frame.f_code.co_filename
        loop = _loops(file)[frame.f_lineno]
        variables = {**frame.f_globals, **frame.f_locals}
        calls = (
            node for part in loop.body for node in ast.walk(part) if isinstance(node, ast.Call)
        )
        lines = [call.lineno for call in calls if self._would_build(call, file, variables)]
        for node in _in_late_branches(loop):
            word = node.value if isinstance(node, ast.Constant) else _word(node)
            is_loss = isinstance(node, ast.Call) and _TAKES_LABELS.search(_word(node.func))
            if word in unchecked or (is_loss and not self._has_run(file, node)):
                lines.append(node.lineno)
        return f"{os.path.basename(file)}:{min(lines)}" if lines else None

    def _has_run(self, file: str, call: ast.expr) -> bool:
        lines = range(call.lineno, (call.end_lineno or call.lineno) + 1)
        return any((file, line) in self._lines for line in lines)

    def _would_build(self, call: ast.Call, file: str, variables: dict[str, Any]) -> bool:
        name = _word(call.func)
        if name.endswith("DataLoader"):
            return not self._has_run(file, call)
        is_method = isinstance(call.func, ast.Attribute)
        owner = variables.get(getattr(call.func.value, "id", "")) if is_method else None  # type: ignore[attr-defined]
        return self._leads_to_loader(name, variables, owner, DEEPEST_CALL)

    def _leads_to_loader(
        self, name: str, variables: dict[str, Any], owner: Any, depth: int
    ) -> bool:
        """Whether a function of the user's, or one that it calls, has yet to build its loader."""
        function = inspect.getattr_static(owner, name, None) or variables.get(name)
        function = inspect.unwrap(function) if inspect.isfunction(function) else None
        if not depth or not inspect.isfunction(function):
            return False
        code = function.__code__
        if not is_user_file(code.co_filename):
            return False
        if code not in self._builders and any(n.endswith("DataLoader") for n in code.co_names):
            return True
        inner = function.__globals__
        return any(self._leads_to_loader(each, inner, owner, depth - 1) for each in code.co_names)


def loop_frame(stack: LiveFrames) -> FrameType | None:
    """The user's frame whose `for` is asking for a batch."""
    frame = next(filter(is_user, stack), None)
    return frame if frame and frame.f_lineno in _loops(frame.f_code.co_filename) else None


@functools.cache
def _loops(file: str) -> dict[int, ast.For]:
    """By each line of the loop's header."""
    tree = tree_of(file)
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
    return {
        line: loop
        for loop in loops
        for line in range(loop.lineno, (loop.iter.end_lineno or loop.lineno) + 1)
    }


def _in_late_branches(loop: ast.For) -> Iterator[ast.expr]:
    """The expressions under a condition on the step, but for what is merely reported.

    An inner loop is left out too: one over a loader is scanned whether or not it runs.
    """
    counters = {_word(node.target) for node in ast.walk(loop) if isinstance(node, ast.AugAssign)}
    if isinstance(loop.target, ast.Tuple) and "enumerate" in ast.dump(loop.iter):
        counters.add(_word(loop.target.elts[0]))

    def counts(test: ast.expr) -> bool:
        words = filter(None, map(_word, ast.walk(test)))
        return any(word in counters or _NAMES_A_STEP.search(word) for word in words)

    def visit(node: ast.AST, is_late: bool) -> Iterator[ast.expr]:
        name = _word(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.For) or (is_late and _is_report(node, name)):
            return
        if is_late and isinstance(node, ast.expr):
            yield node
        test = node.test if isinstance(node, (ast.If, ast.IfExp)) and counts(node.test) else None
        for child in ast.iter_child_nodes(node):
            yield from visit(child, is_late or (test is not None and child is not test))

    for statement in loop.body:
        yield from visit(statement, False)


def _is_report(node: ast.AST, called: str) -> bool:
    """Whether it only shows or collects values, and calls no loss to make them."""
    is_report = isinstance(node, ast.JoinedStr) or bool(_ONLY_REPORTS.fullmatch(called))
    return is_report and not any(_TAKES_LABELS.search(_word(each)) for each in _called_in(node))


def _called_in(node: ast.AST) -> Iterator[ast.expr]:
    return (each.func for each in ast.walk(node) if isinstance(each, ast.Call))


def _word(node: ast.AST) -> str:
    """A variable's name, or the last name in `self.step`. Other nodes have none."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))
