"""Small questions about a statement or a call, for the search for a limit's setting."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from ...history.constructions import UNKNOWN
from .flows import (
    ANY,
    Goal,
)
from .scopes import (
    FUNCTIONS,
    CodeMoment,
    ancestors,
    called_name,
    calls_at,
    parent_of,
)

MUTATORS = ("update", "merge", "load", "read", "setattr", "append", "extend", "add")


def is_int(value: Any) -> bool:
    return type(value) in (int, bool)


def lacks(container: Any, key: Any) -> bool:
    if type(container) is list:
        return type(key) is int and key >= len(container)
    return type(container) is dict and key not in container


def binds(target: ast.AST, name: str) -> bool:
    return any(getattr(node, "id", None) == name for node in ast.walk(target))


def mentions(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, (ast.Import, ast.ImportFrom, *FUNCTIONS, ast.ClassDef)):
        return True
    return binds(statement, name) or binds(statement, "super") or hasattr(statement, "body")


def taken(truth: bool | None, yes: Any, no: Any) -> list[Any]:
    return [yes, no] if truth is None else [yes] if truth else [no]


def blocks_of(statement: Any, scope: CodeMoment) -> tuple[list[list[ast.stmt]], bool]:
    """The blocks inside a statement that may run, and whether one of them must."""
    if isinstance(statement, ast.If):
        return taken(scope.truth_of(statement.test), statement.body, statement.orelse), True
    blocks = [statement.body] if hasattr(statement, "body") else []
    blocks += [handler.body for handler in getattr(statement, "handlers", ())]
    return blocks, isinstance(statement, (ast.With, ast.Try))


def keys_under(target: Any, name: str, scope: CodeMoment) -> tuple[Any, ...] | None:
    """("model", "kinds"), for the target `config["model"].kinds` and the name "config"."""
    if not isinstance(target, (ast.Attribute, ast.Subscript)):
        return () if getattr(target, "id", None) == name else None
    keys = keys_under(target.value, name, scope)
    key = target.attr if isinstance(target, ast.Attribute) else key_at(target.slice, scope)
    return keys if keys is None or key == "__dict__" else (*keys, key)


def key_at(node: ast.expr, scope: CodeMoment) -> Any:
    """The key that a statement stores under. One that a loop varies can be any."""
    loops = (each for each in ancestors(node) if isinstance(each, ast.For))
    is_varied = any(binds(loop.target, getattr(node, "id", "")) for loop in loops)
    key = scope.peek(node)
    return key if type(key) in (int, str) and not is_varied else ANY


def subject_of(call: ast.Call, scope: CodeMoment) -> ast.expr | None:
    """`x`, for `len(x)`, `x.max()` and `np.max(x)`."""
    receiver = getattr(call.func, "value", None)
    if receiver is not None and not inspect.ismodule(scope.peek(receiver)):
        return receiver  # type: ignore[no-any-return]
    return call.args[0] if call.args else None


def callee_of(call: ast.Call, scope: CodeMoment) -> Any:
    receiver = getattr(call.func, "value", None)
    if not (isinstance(receiver, ast.Call) and called_name(receiver) == "super"):
        return scope.peek(call.func)
    home = parent_of(scope.owner)
    kind = scope.globals.get(getattr(home, "name", ""))
    methods = (vars(base).get(called_name(call)) for base in getattr(kind, "__mro__", ())[1:])
    return next(filter(None, methods), UNKNOWN)


def is_bound(call: ast.Call, caller: CodeMoment, callee: CodeMoment) -> bool:
    """Whether the call supplies the callee's first parameter without writing it out."""
    decorators = {getattr(each, "id", "") for each in getattr(callee.owner, "decorator_list", ())}
    if not isinstance(parent_of(callee.owner), ast.ClassDef) or "staticmethod" in decorators:
        return False
    if isinstance(call.func, ast.Attribute) and not inspect.isclass(caller.peek(call.func.value)):
        return True
    return type(caller.peek(call.func)) is not FunctionType


def is_given(call: ast.Call, position: int | None, name: str) -> bool:
    plain = [each for each in call.args if not isinstance(each, ast.Starred)]
    is_placed = position is not None and position < len(plain)
    return is_placed or any(keyword.arg == name for keyword in call.keywords)


def may_hold(call: ast.Call, scope: CodeMoment, goal: Goal) -> Iterator[ast.expr]:
    """The operands of a call that could have the goal's key, the last first, as in a merge."""
    receiver = getattr(call.func, "value", None)
    is_update = called_name(call).startswith(MUTATORS)
    operands = [*filter(None, [None if is_update else receiver]), *call.args]
    for operand in reversed([*operands, *(keyword.value for keyword in call.keywords)]):
        value = scope.peek(operand)
        is_plain = isinstance(value, (int, float, str, type)) or value is None
        if not (is_plain or inspect.ismodule(value) or lacks(value, goal.path[0])):
            yield operand


def holder_of(instance: Any, caller: CodeMoment, is_direct: bool) -> ast.expr | None:
    """The expression for this object in what the caller is running."""
    for node in calls_at(caller, None) or filter(None, [caller.at]):
        function = getattr(node, "func", node)
        receiver = getattr(function, "value", None)
        is_method = receiver is not None and not inspect.ismodule(caller.peek(receiver))
        if is_direct and is_method and (instance is UNKNOWN or isinstance(receiver, ast.Call)):
            return receiver
        for each in filter(None, (function, receiver, *getattr(node, "args", ()))):
            if instance is not UNKNOWN and caller.peek(each) is instance:
                return each
    return None
