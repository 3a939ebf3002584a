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
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..context.job_objects import UNKNOWN, is_a
from ..data.syntax import called_name, root_name, targets_of, value_of
from ..explain.limit.scopes import CodeMoment, callee_of, own_nodes, parent_of, scope_of

Branch = tuple[ast.AST, ...]
DEEPEST_CALL = 4
_ONLY_REPORTS = re.compile(
    r"print|len|str|format|join|info|debug|append|extend|update|zip|list|set|tolist|item"
    r"|(?:warn|log|write|save|add_).*"
)
_TAKES_LABELS = re.compile(r"\w*cross_entropy|nll_loss|one_hot|embedding|criterion|loss_f\w+")
# What a few steps do not show the course of: their number, the clock, chance and the model's score.
_CHANGES_BY_ITSELF = re.compile(
    r"\w*(?:step|iter|iteration|iter_num|batch_(?:idx|index|nb))|time|monotonic|perf_counter"
    r"|rand|random|(?:\w+_)?(?:acc|accuracy|score|auc|f1)|best(?:_\w+)?"
)
_HOLDS_SETTINGS = re.compile(r"args|opts?|cfg|conf(?:ig)?|hparams|FLAGS")
_CHECKED_MODULES = (nn.Embedding, nn.EmbeddingBag, nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss)


def word(node: ast.AST) -> str:
    """A variable's name, the last name in `self.step`, or a text. Other nodes have none."""
    text = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", "")
    return text if isinstance(text, str) else ""


@functools.lru_cache(maxsize=256)
def late_branches(owner: ast.AST) -> list[Branch]:
    """The parts of a function or module that wait for some step, by its number or by chance."""
    counters = _computed_from(owner, _counters(owner))
    branches: list[Any] = []
    for node in own_nodes(owner):
        if isinstance(node, ast.IfExp) and _counts(node.test, counters):
            branches += [[node.body], [node.orelse]]
        elif isinstance(node, ast.If) and _counts(node.test, counters):
            branches += [node.body, node.orelse]
            block = getattr(parent_of(node), "body", ())
            if isinstance(node.body[-1], (ast.Continue, ast.Return)) and node in block:
                branches.append(block[block.index(node) + 1 :])
    return [tuple(each) for each in branches if each]


def _counters(owner: ast.AST) -> set[str]:
    """What this code enumerates, what its file counts up, and the lengths of growing lists."""
    module = owner
    while parent_of(module) is not None:
        module = parent_of(module)
    counted = (
        node.target
        for node in ast.walk(module)
        if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add)
        if isinstance(node.value, ast.Constant) or ast.unparse(node.value).startswith("len(")
    )
    # A parameter that is named like a count elsewhere in the file is taken to be given that count.
    parameters = {node.arg for node in own_nodes(owner) if isinstance(node, ast.arg)}
    loops = (
        node
        for node in ast.walk(module)
        if isinstance(node, ast.For)
        if _enumerated(node) in parameters or node in own_nodes(owner)
    )
    appends = (node for node in own_nodes(owner) if getattr(node, "attr", None) == "append")
    lengths = (f"len({ast.unparse(node.value)})" for node in appends)
    names = {*map(word, counted), *map(_enumerated, loops), *lengths}
    return {name for name in names if name and "epoch" not in name}


def _enumerated(loop: ast.For) -> str:
    is_numbered = isinstance(loop.target, ast.Tuple) and "enumerate" in ast.dump(loop.iter)
    return word(loop.target.elts[0]) if is_numbered else ""  # type: ignore[attr-defined]


def _computed_from(owner: ast.AST, counters: set[str]) -> set[str]:
    """Add the variables that are plain arithmetic on these, as in `is_due = step % 50 == 0`."""
    counters = set(counters)
    for statement in (node for node in own_nodes(owner) if isinstance(node, ast.Assign)):
        value = value_of(statement)
        is_bound = isinstance(value, ast.Call) and called_name(value) in ("min", "max", "int")
        is_plain = is_bound or isinstance(value, (ast.BinOp, ast.BoolOp, ast.Compare))
        if value and is_plain and _mentions(value, counters):
            counters.update(filter(None, map(word, targets_of(statement))))
    return counters


def _counts(test: ast.expr, counters: set[str]) -> bool:
    """Whether a condition is on the step: it names a counter, or takes a remainder."""
    for node in ast.walk(test):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
            return "epoch" not in ast.unparse(node.left)
        if isinstance(node, ast.Call) and ast.unparse(node) in counters:
            return True
        if isinstance(node, (ast.Name, ast.Attribute)):
            is_setting = _HOLDS_SETTINGS.fullmatch(root_name(node) or "")
            changes = _CHANGES_BY_ITSELF.fullmatch(word(node)) and not is_setting
            if changes or word(node) in counters:
                return True
    return False


def _mentions(expression: ast.AST, names: set[str]) -> bool:
    variables = (n for n in ast.walk(expression) if isinstance(n, (ast.Name, ast.Attribute)))
    return any(word(node) in names for node in variables)


def growing_sizes(loop: ast.For) -> Iterator[tuple[ast.expr, ast.expr | None]]:
    """Each `arange(n)` and `x[:, :n]` whose `n` follows the loop's count, with that `x`."""
    counters = _computed_from(loop, {_enumerated(loop)})
    for node in expressions(loop.body):
        if isinstance(node, ast.Call) and called_name(node) == "arange":
            if any(_mentions(each, counters) for each in node.args):
                yield node, None
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            slices = (each for each in ast.walk(node.slice) if isinstance(each, ast.Slice))
            if any(each.upper and _mentions(each.upper, counters) for each in slices):
                yield node, node.value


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
    """Whether a call leads to a loss that takes labels, or to a module with a table."""
    callee, inner = callee_of(call, scope), _entered(call, scope)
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
    elif depth and (inner := _entered(call, scope)):
        for each in (node for node in own_nodes(inner.owner) if isinstance(node, ast.Call)):
            yield from loader_builders(each, inner, depth - 1)


def _entered(call: ast.Call, scope: CodeMoment) -> CodeMoment | None:
    """The function of the user's that a call runs, with the arguments whose values are known."""
    callee, given = callee_of(call, scope), list(map(scope.peek, call.args))
    owner = scope.peek(call.func.value) if isinstance(call.func, ast.Attribute) else UNKNOWN
    if isinstance(callee, nn.Module):
        owner, callee = callee, type(callee).forward
    inner = scope_of(callee, scope) if isinstance(callee, FunctionType) else None
    if inner is None:
        return None
    is_method = isinstance(parent_of(inner.owner), ast.ClassDef)
    parameters = (each.arg for each in inner.owner.args.args)
    names = dict(zip(parameters, [owner, *given] if is_method else given))
    names.update((each.arg, scope.peek(each.value)) for each in call.keywords if each.arg)
    return dataclasses.replace(inner, names=names)
