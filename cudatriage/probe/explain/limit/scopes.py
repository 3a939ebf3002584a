"""A moment in one call of a function: its syntax, its caller, and the values that are known."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import itertools
import linecache
import operator
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ... import torch_compat
from ...context.job_objects import SCALARS, UNKNOWN, FrameCopy, StackCopy, attributes, revived
from ...context.stack import first_line, is_user_file, nodes_around, source_line, tree_of
from ...data.syntax import called_name
from ...protocol.code_owner import is_installed
from ...protocol.pinpoint import Frame

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}


_parents: dict[ast.AST, ast.AST] = {}


@functools.lru_cache(maxsize=128)
def linked_tree(file: str) -> ast.Module:
    """The file's syntax, in which `parent_of` works."""
    tree = tree_of(file)
    _parents.update((child, n) for n in ast.walk(tree) for child in ast.iter_child_nodes(n))
    return tree


def parent_of(node: ast.AST) -> Any:
    return _parents.get(node)


def ancestors(node: Any) -> Iterator[Any]:
    while (node := parent_of(node)) is not None:
        yield node


def module_of(node: ast.AST) -> Any:
    return [node, *ancestors(node)][-1]


def span_of(file: str, node: Any) -> tuple[int, int] | None:
    """The node's columns in characters, if it is on one line."""
    text = linecache.getline(file, node.lineno).encode()
    start, end = (len(text[:at].decode()) for at in (node.col_offset, node.end_col_offset))
    return (start, end) if node.lineno == node.end_lineno else None


@dataclass(frozen=True, eq=False)
class CodeMoment:
    file: str
    owner: Any  # the function, class or module whose code this is
    at: Any  # the node that is running, or None for the end of the code
    globals: dict[str, Any]
    caller: CodeMoment | None = None
    names: dict[str, Any] = field(default_factory=dict)
    seen_at: int = sys.maxsize  # the line at which `names` were copied
    is_running: bool = False  # it was on the copied stack, as opposed to entered by reading

    @property
    def is_users(self) -> bool:
        return is_user_file(self.file)

    def moved_to(self, node: ast.AST | None) -> CodeMoment:
        return dataclasses.replace(self, at=node)

    def link(self, node: Any) -> Frame:
        function = getattr(self.owner, "name", None)
        return Frame(self.file, node.lineno, function, source_line(self.file, node.lineno))

    def callers(self) -> Iterator[CodeMoment]:
        scope = self.caller
        while scope is not None:
            yield scope
            scope = scope.caller

    def outer(self) -> CodeMoment | None:
        """Where this code's free names are bound: the function around it, or the module."""
        owners = (
            each for each in ancestors(self.owner) if isinstance(each, (*FUNCTIONS, ast.Module))
        )
        owner = next(owners, None)
        running = (each for each in self.callers() if each.owner is owner)
        return next(running, CodeMoment(self.file, owner, None, self.globals)) if owner else None

    def peek(self, node: ast.AST) -> Any:
        """An expression's value at this moment, or UNKNOWN. It runs none of the job's code."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript)):
            if ast.unparse(node) in self._changed_since:
                return UNKNOWN
            if isinstance(node, ast.Name):
                return self._named(node.id)
            key = node.attr if isinstance(node, ast.Attribute) else self.peek(node.slice)
            return part_of(self.peek(node.value), key)
        if isinstance(node, ast.Call) and called_name(node) == "len" and len(node.args) == 1:
            value = self.peek(node.args[0])
            return len(value) if type(value) in (list, tuple, dict, str) else UNKNOWN
        return self._computed(node)

    def _named(self, name: str) -> Any:
        if name in self.names:
            return revived(self.names[name])
        if not isinstance(self.owner, ast.Module) and name in _bound_in(self.owner):
            return UNKNOWN
        outer = self.outer()
        return outer.peek(ast.Name(name)) if outer else self.globals.get(name, UNKNOWN)

    def _computed(self, node: ast.AST) -> Any:
        kind: type
        if isinstance(node, ast.BinOp):
            kind, parts = type(node.op), [node.left, node.right]
        elif isinstance(node, ast.UnaryOp):
            kind, parts = type(node.op), [node.operand]
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            kind, parts = type(node.ops[0]), [node.left, *node.comparators]
        else:
            return UNKNOWN
        values = [self.peek(part) for part in parts]
        if kind not in _OPERATORS or not all(type(each) in SCALARS for each in values):
            return UNKNOWN
        try:
            return _OPERATORS[kind](*values)
        except TypeError:
            return UNKNOWN

    def truth_of(self, test: ast.expr) -> bool | None:
        value = self.peek(test)
        return bool(value) if type(value) in SCALARS else None

    @functools.cached_property
    def _changed_since(self) -> set[str]:
        """What is assigned between this moment and the copy of `names`, which is then stale."""
        start = next((n for n in (self.at, *ancestors(self.at)) if isinstance(n, ast.stmt)), None)
        return {
            ast.unparse(node)
            for node in (own_nodes(self.owner) if start is not None else ())
            if isinstance(getattr(node, "ctx", None), ast.Store)
            and start.lineno <= node.lineno < self.seen_at  # type: ignore[union-attr]
        }


def part_of(value: Any, key: Any) -> Any:
    """An attribute or an item, which config objects let one write either way, or UNKNOWN."""
    if value is UNKNOWN or type(key) not in SCALARS:
        return UNKNOWN
    if issubclass(type(value), dict) and dict.__contains__(value, key):
        return revived(dict.__getitem__(value, key))
    if type(value) in (list, tuple) and type(key) is int:
        return revived(value[key]) if -len(value) <= key < len(value) else UNKNOWN
    if issubclass(type(value), Tensor) and key == "shape":
        return list(value.shape)
    if issubclass(type(value), Module) and key in (parts := torch_compat.module_parts(value)):
        return parts[key]
    return inspect.getattr_static(value, key, UNKNOWN) if type(key) is str else UNKNOWN


@functools.lru_cache(maxsize=256)
def own_nodes(owner: ast.AST) -> list[Any]:
    """The nodes of this code, less those of the functions and classes that it defines."""
    nodes = list(ast.iter_child_nodes(owner))
    for node in nodes:
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            nodes += ast.iter_child_nodes(node)
    return nodes


@functools.lru_cache(maxsize=256)
def _bound_in(owner: ast.AST) -> set[str]:
    nodes = own_nodes(owner)
    stored = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return {*stored, *(node.arg for node in nodes if isinstance(node, ast.arg))}


def running_scope(stack: StackCopy) -> CodeMoment | None:
    """The innermost frame of a copied stack, with the others as its callers."""
    scope = None
    for frame in reversed(stack):
        file, names = frame.code.co_filename, frame.names
        linked_tree(file)
        at = running_node(frame)
        owners = (n for n in ancestors(at) if isinstance(n, (*FUNCTIONS, ast.ClassDef, ast.Module)))
        owner = next(owners, None)
        if frame.code.co_name in _COMPREHENSIONS and scope is not None:  # it is part of a caller
            home = next((each for each in (scope, *scope.callers()) if each.owner is owner), scope)
            scope, names = home.caller, {**home.names, **names}
        scope = CodeMoment(
            file, owner or ast.Pass(), at, frame.globals, scope, names, frame.line, True
        )
    return scope


def running_node(frame: FrameCopy) -> Any:
    """The expression that a frame is at. Before Python 3.11 that is its statement, if in doubt."""
    nodes = nodes_around(frame.code.co_filename, frame.line)
    if sys.version_info >= (3, 11):
        positions = frame.code.co_positions()
        first, line, start, column = next(itertools.islice(positions, frame.instruction // 2, None))
        if first is not None and start is not None:  # a line may hold several statements
            nodes = [n for n in nodes if not _is_statement_after(n, first, start)]
        for node in filter(_can_run_code, reversed(nodes)):
            if (node.end_lineno, node.end_col_offset) == (line, column):
                return node
    return next((node for node in reversed(nodes) if isinstance(node, ast.stmt)), None)


def _is_statement_after(node: Any, line: int, column: int) -> bool:
    """Whether the node is, or is in, a statement that begins later on this line."""
    statement = next((n for n in (node, *ancestors(node)) if isinstance(n, ast.stmt)), None)
    return statement is not None and statement.lineno == line and statement.col_offset > column


def _can_run_code(node: ast.AST) -> bool:
    is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return is_stored or isinstance(node, (ast.Call, ast.Subscript))


def calls_at(scope: CodeMoment, callee: CodeMoment | None) -> list[ast.Call]:
    """The calls that a scope may be making. There are several only where columns are unknown."""
    if not isinstance(scope.at, ast.stmt):
        return [scope.at] if isinstance(scope.at, ast.Call) else []
    heads = [part for part in ast.iter_child_nodes(scope.at) if not isinstance(part, ast.stmt)]
    calls = [node for head in heads for node in ast.walk(head) if isinstance(node, ast.Call)]
    if callee is None:
        return calls
    instance = revived(callee.names.get("self", UNKNOWN))
    names = {getattr(callee.owner, "name", ""), type(instance).__name__}
    return [call for call in calls if called_name(call) in names] or calls[:1] * (len(calls) == 1)


def scope_of(definition: Any, caller: CodeMoment | None) -> CodeMoment | None:
    """The end of a function, class or module of the user's, entered from `caller`."""
    if type(definition) in (staticmethod, classmethod):
        definition = definition.__func__
    definition = definition.fget if type(definition) is property else definition
    while type(definition) is FunctionType and "__wrapped__" in attributes(definition):
        definition = attributes(definition)["__wrapped__"]
    if type(definition) is FunctionType:
        file, names = definition.__code__.co_filename, definition.__globals__
    elif issubclass(type(definition), (type, ModuleType)):
        is_module = type(definition) is ModuleType
        module = definition if is_module else sys.modules.get(definition.__module__)
        names = getattr(module, "__dict__", {})
        file = names.get("__file__") or ""
    else:
        return None
    tree = linked_tree(file) if file and not is_installed(file) and is_user_file(file) else None
    owners = [node for node in _definitions(tree) if _defines(node, definition)] if tree else []
    return CodeMoment(file, owners[0], None, names, caller) if len(owners) == 1 else None


@functools.lru_cache(maxsize=128)
def _definitions(tree: ast.Module) -> list[ast.AST]:
    kinds = ast.Module, ast.ClassDef, ast.FunctionDef
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def _defines(node: Any, definition: Any) -> bool:
    if isinstance(node, ast.ClassDef):
        return issubclass(type(definition), type) and node.name == definition.__name__
    if isinstance(node, ast.FunctionDef) and type(definition) is FunctionType:
        return first_line(node) == definition.__code__.co_firstlineno
    return isinstance(node, ast.Module) and type(definition) is ModuleType


def lacks(container: Any, key: Any) -> bool:
    if type(container) in (list, tuple):
        return type(key) is int and key >= len(container)
    return type(container) is dict and key not in container


def binds(target: ast.AST, name: str) -> bool:
    return any(getattr(node, "id", None) == name for node in ast.walk(target))


def taken(truth: bool | None, yes: Any, no: Any) -> list[Any]:
    return [yes, no] if truth is None else [yes] if truth else [no]


def blocks_of(statement: Any, scope: CodeMoment) -> tuple[list[list[ast.stmt]], bool]:
    """The blocks inside a statement that may run, and whether one of them must."""
    if isinstance(statement, ast.If):
        return taken(scope.truth_of(statement.test), statement.body, statement.orelse), True
    blocks = [statement.body] if hasattr(statement, "body") else []
    blocks += [handler.body for handler in getattr(statement, "handlers", ())]
    return blocks, isinstance(statement, (ast.With, ast.Try))


def callee_of(call: ast.Call, scope: CodeMoment) -> Any:
    receiver = getattr(call.func, "value", None)
    if not (isinstance(receiver, ast.Call) and called_name(receiver) == "super"):
        return scope.peek(call.func)
    home = parent_of(scope.owner)
    kind = scope.globals.get(getattr(home, "name", ""))
    methods = (vars(base).get(called_name(call)) for base in getattr(kind, "__mro__", ())[1:])
    return next(filter(None, methods), UNKNOWN)


def entered_by(call: ast.Call, scope: CodeMoment) -> CodeMoment | None:
    """The function of the user's that a call runs, with the arguments whose values are known."""
    callee, given = callee_of(call, scope), list(map(scope.peek, call.args))
    owner = scope.peek(call.func.value) if isinstance(call.func, ast.Attribute) else UNKNOWN
    if isinstance(callee, Module):
        owner, callee = callee, type(callee).forward
    inner = scope_of(callee, scope) if isinstance(callee, FunctionType) else None
    if inner is None:
        return None
    is_method = isinstance(parent_of(inner.owner), ast.ClassDef)
    parameters = (each.arg for each in inner.owner.args.args)
    names = dict(zip(parameters, [owner, *given] if is_method else given))
    names.update((each.arg, scope.peek(each.value)) for each in call.keywords if each.arg)
    return dataclasses.replace(inner, names=names)
