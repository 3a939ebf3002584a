"""Reads from the source which code waits for a later step, and whether it could meet a check.

    for step, (x, y) in enumerate(loader):
        train(x, y)
        if step % 100 == 99:
            print(loss)        # waits, but can meet no check
        if step < 500:
            continue
        validate(model)        # waits too, and `validate` calls a loss

None of the job's code is run. Names are looked up among its live variables.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..context.job_objects import UNKNOWN, is_a
from ..data.syntax import called_name, word
from ..explain.limit.scopes import CodeMoment, callee_of, entered_by, own_nodes, parent_of
from .changing_conditions import may_change, mentions

Branch = tuple[ast.AST, ...]
DEEPEST_CALL = 4
_ONLY_REPORTS = re.compile(
    r"print|len|str|format|join|info|debug|append|extend|update|zip|list|set|tolist|item"
    r"|(?:warn|log|write|save|add_).*"
)
_TAKES_LABELS = re.compile(r"\w*cross_entropy|nll_loss|one_hot|embedding|criterion|loss_f\w+")
_CHECKED_MODULES = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss)


def late_branches(scope: CodeMoment, since: int, dealt: set[str]) -> list[Branch]:
    """The parts of a function or module that wait for some step.

    See `may_change` for `since`. The `dealt` variables are known to change with each step.
    """

    def changes(test: ast.expr) -> bool:
        return mentions(test, dealt) or may_change(test, scope, since)

    branches: list[Any] = []
    for node in own_nodes(scope.owner):
        is_statement = isinstance(parent_of(node), ast.Expr)  # as in `is_due and validate()`
        if isinstance(node, ast.BoolOp) and is_statement and changes(node.values[0]):
            branches.append(node.values[1:])
        elif isinstance(node, ast.IfExp) and changes(node.test):
            branches += [[node.body], [node.orelse]]
        elif _ends_an_iterator(node) or (isinstance(node, ast.While) and changes(node.test)):
            branches.append(node.body)
        elif hasattr(node, "cases") and changes(node.subject):  # a `match`, from Python 3.10 on
            branches += (each.body for each in node.cases)
        elif isinstance(node, ast.If) and changes(node.test):
            branches += [node.body, node.orelse]
            block = getattr(parent_of(node), "body", ())
            if isinstance(node.body[-1], (ast.Continue, ast.Return)) and node in block:
                branches.append(block[block.index(node) + 1 :])
    return [tuple(each) for each in branches if each and not isinstance(each[-1], ast.Raise)]


def _ends_an_iterator(node: ast.AST) -> bool:
    return isinstance(node, ast.ExceptHandler) and word(node.type or node) == "StopIteration"


def written_variables(branch: Branch) -> Iterator[ast.expr]:
    """What a branch assigns to or changes in place, as `y` in `y[mask] = 0` and in `y.add_(1)`."""
    for node in expressions(branch):
        if isinstance(node, ast.Call) and called_name(node).endswith("_"):
            yield getattr(node.func, "value", node)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and not _is_set_to_none(node):
            yield from (node, node.value) if isinstance(node, ast.Subscript) else (node,)


def _is_set_to_none(target: ast.expr) -> bool:
    value = getattr(parent_of(target), "value", None)
    return isinstance(value, ast.Constant) and value.value is None


def expressions(nodes: Iterable[ast.AST], scope: CodeMoment | None = None) -> Iterator[ast.expr]:
    """The expressions in these nodes, but for the values that are merely reported.

    Given a `scope`, a loop over a loader is left out too: it is scanned whether or not it runs.
    """
    for node in nodes:
        if scope and isinstance(node, ast.For) and _is_over_a_loader(node, scope):
            continue
        if isinstance(node, ast.expr):
            yield node
        is_report = isinstance(node, ast.JoinedStr) or _only_reports(node)
        inner = expressions(ast.iter_child_nodes(node), scope)
        yield from (each for each in inner if not is_report or isinstance(each, ast.Call))


def _only_reports(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_ONLY_REPORTS.fullmatch(called_name(node)))


def _is_over_a_loader(loop: ast.For, scope: CodeMoment) -> bool:
    return any(
        is_a(value, "DataLoader") or (value is UNKNOWN and "loader" in word(node).lower())
        for node in ast.walk(loop.iter)
        if (value := scope.peek(node)) is not None
    )


def may_meet_a_check(call: ast.Call, scope: CodeMoment, depth: int = DEEPEST_CALL) -> bool:
    """Whether a call leads to a loss that takes labels, a module with a table or a new layer."""
    callee, inner = callee_of(call, scope), entered_by(call, scope)
    if callee is nn.Linear or callee is nn.Embedding:
        return True
    is_module = isinstance(callee, nn.Module)
    if is_module and any(isinstance(each, _CHECKED_MODULES) for each in callee.modules()):
        return True
    if inner is None or not depth:
        return not is_module and bool(_TAKES_LABELS.fullmatch(called_name(call)))
    calls = (node for node in expressions(inner.owner.body, inner) if isinstance(node, ast.Call))
    return any(may_meet_a_check(each, inner, depth - 1) for each in calls)


def loader_builders(
    call: ast.Call, scope: CodeMoment, depth: int = DEEPEST_CALL
) -> Iterator[ast.Call]:
    """The calls of `DataLoader` that a call leads to, which may be itself."""
    if called_name(call).endswith("DataLoader"):
        yield call
    elif depth and (inner := entered_by(call, scope)):
        for each in (node for node in own_nodes(inner.owner) if isinstance(node, ast.Call)):
            yield from loader_builders(each, inner, depth - 1)
