"""Finds the lines of the user's code that a made-up number steers, once Python has read it.

    score = model(x).max().item()     # a read, so `score` is made up
    if score > 0.5:                   # a made-up branch
        loss = rare(y)                # steered: a real model may never come here, or always
    table(ids + int(score))           # steered: it is given that number
    total += criterion(out, y).item() # a read, but `criterion` is not steered

It goes by names within one file, whatever their scope, so it errs towards "steered".
"""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from ..context.stack import LiveFrames, is_user, tree_of

_COLLECTS = frozenset("append extend add".split())
# Calls that use no data, so that a branch that holds only these hides no check.
_IDLE = re.compile(r".*(print|save|log|write|state_dict|copy|Error|exit).*|info|warn.*|format|join")


class _Steering(NamedTuple):
    lines: set[int]
    branches: list[int]  # where a made-up test decides whether code that may use data is run


class SteeredCode:
    def __init__(self) -> None:
        self._reads: dict[str, set[int]] = collections.defaultdict(set)  # lines, by file
        self._first_read: dict[tuple[CodeType, int], int] = {}  # the instruction, by line
        self._steering: dict[str, _Steering] = {}

    def note_read(self, stack: LiveFrames) -> list[tuple[str, int]]:
        """Take in a read by the innermost frame, and give the made-up branches that are known."""
        branches = []
        for frame in filter(is_user, stack):  # a caller may be handed the number
            file, line = frame.f_code.co_filename, frame.f_lineno
            if frame is stack[0]:
                self._first_read.setdefault((frame.f_code, line), frame.f_lasti)
            if line not in self._reads[file]:
                self._reads[file].add(line)
                self._steering[file] = _steering(file, self._reads[file])
                branches += [(file, each) for each in self._steering[file].branches]
        return branches

    def steered_frame(self, stack: LiveFrames) -> FrameType | None:
        """The innermost frame that is running a steered line, if there is one."""
        for frame in stack if self._steering else ():
            steering, line = self._steering.get(frame.f_code.co_filename), frame.f_lineno
            follows_a_read = frame.f_lasti > self._first_read.get((frame.f_code, line), 1 << 30)
            if follows_a_read or (steering and line in steering.lines):
                return frame
        return None


def _steering(file: str, reads: set[int]) -> _Steering:
    tree = tree_of(file)
    names: set[str] = set()
    while True:
        known = len(names)
        steering = _steered_by(tree, reads, names)
        doubtful = reads | steering.lines
        for node in ast.walk(tree):
            for target, value in _assignments(node):
                if _lines(value) & doubtful or _uses(value, names):
                    names.update(_names_bound(target))
        if len(names) == known:
            return steering


def _steered_by(tree: ast.AST, reads: set[int], names: set[str]) -> _Steering:
    lines, branches = set[int](), []
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if any(_uses(each, names) for each in _operands(node)):
                lines.update(_lines(node))
            if any(reads & _lines(each) or _uses(each, names) for each in _tests(node)):
                decided = _decided_by(node, parent)
                lines.update(*map(_lines, decided))
                calls = (
                    each for part in decided for each in ast.walk(part) if type(each) is ast.Call
                )
                if not all(_IDLE.fullmatch(_name_called(each)) for each in calls):
                    branches.append(min(_lines(node)))
    return _Steering(lines, branches)


def _operands(node: ast.AST) -> list[ast.AST]:
    """What a call is given, or a subscript is indexed by."""
    if isinstance(node, ast.Call):
        return [] if _IDLE.fullmatch(_name_called(node)) else [*node.args, *node.keywords]
    return [node.slice] if isinstance(node, ast.Subscript) else []


def _tests(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, (ast.If, ast.IfExp, ast.While)):
        return [node.test]
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
        return node.iter.args if _name_called(node.iter) == "range" else []
    return [test for each in getattr(node, "generators", ()) for test in each.ifs]


def _decided_by(node: ast.AST, parent: ast.AST) -> list[ast.AST]:
    """The code that runs or not as a test says. After a `continue`, that is the block's rest."""
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if not isinstance(node, (ast.If, ast.While, ast.For)):
        return [node]
    decided: list[ast.AST] = [*node.body, *node.orelse]
    if any(isinstance(each, (ast.Continue, ast.Break, ast.Return)) for each in ast.walk(node)):
        blocks = (block for _, block in ast.iter_fields(parent) if isinstance(block, list))
        decided += next(block[block.index(node) + 1 :] for block in blocks if node in block)
    return decided


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.Assign):
        yield from ((target, node.value) for target in node.targets)
    elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        yield from ((node.func.value, each) for each in node.args if node.func.attr in _COLLECTS)


def _names_bound(target: ast.expr) -> list[str]:
    if isinstance(target, (ast.Tuple, ast.List)):
        return [name for each in target.elts for name in _names_bound(each)]
    is_part = isinstance(target, (ast.Subscript, ast.Starred))
    return _names_bound(target.value) if is_part else [ast.unparse(target)]  # type: ignore[attr-defined]


def _uses(node: ast.AST, names: set[str]) -> bool:
    used = (each for each in ast.walk(node) if isinstance(each, (ast.Name, ast.Attribute)))
    return bool(names) and any(ast.unparse(each) in names for each in used)


def _name_called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _lines(node: ast.AST) -> set[int]:
    return set(range(node.lineno, node.end_lineno + 1))  # type: ignore[attr-defined]
