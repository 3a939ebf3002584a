"""Where an expression's value can come from, judged by its syntax alone."""

from __future__ import annotations

import ast
from typing import Any

_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
_OPERATORS = {"mult": "mul", "floordiv": "floor_divide", "mod": "remainder"}


def core(node: ast.expr) -> ast.expr:
    """What a comprehension computes for each item. Any other expression is its own core."""
    if isinstance(node, ast.DictComp):
        return core(node.value)
    return core(node.elt) if isinstance(node, _COMPREHENSIONS) else node


def operands(node: ast.expr) -> list[ast.expr]:
    """The parts that can supply its value. An index only chooses, so it is none of them.

    Those of `[b[1] - 1 for b in batch]` are `[b[1] for b in batch]` and `[1 for b in batch]`.
    """
    if isinstance(node, (*_COMPREHENSIONS, ast.DictComp)):
        item = node.value if isinstance(node, ast.DictComp) else node.elt
        if isinstance(item, ast.Name):
            return [node.generators[-1].iter] if len(node.generators) == 1 else []
        return [ast.ListComp(part, node.generators) for part in operands(item)]
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        return [*receiver, *node.args, *(keyword.value for keyword in node.keywords)]
    if isinstance(node, (ast.Subscript, ast.Attribute, ast.Starred, ast.NamedExpr)):
        return [node.value]
    if isinstance(node, (ast.Dict, ast.BoolOp)):
        return list(node.values)
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, (ast.Tuple, ast.List, ast.BinOp, ast.UnaryOp)):
        return [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
    return []


def is_literal(node: ast.expr) -> bool:
    node = core(node)
    if isinstance(node, (ast.List, ast.Tuple)):
        return all(map(is_literal, node.elts))
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def root_name(node: ast.expr) -> str | None:
    """`self`, for `self.rows[i]["label"]`."""
    while isinstance(node, (ast.Subscript, ast.Attribute)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def op_name(node: ast.expr) -> str:
    """As torch would name it."""
    node = core(node)
    if isinstance(node, ast.BinOp):
        name = type(node.op).__name__.lower()
        return _OPERATORS.get(name, name)
    if isinstance(node, ast.Call):
        return str(getattr(node.func, "attr", getattr(node.func, "id", "a call")))
    return "indexing" if isinstance(node, ast.Subscript) else "fill"


def value_of(statement: ast.stmt) -> ast.expr | None:
    if isinstance(statement, ast.AugAssign):
        return ast.BinOp(statement.target, statement.op, statement.value)
    if isinstance(statement, (ast.Assign, ast.AnnAssign, ast.Return, ast.Expr)):
        return statement.value
    return None


def bound_to(statement: ast.stmt, name: str) -> ast.expr | None:
    """The expression that the statement gives this variable its value from, if it does."""
    for target, value in _bindings(statement):
        pairs: list[tuple[Any, Any]] = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(target.elts, value.elts))
        for part, supplier in pairs:
            stored = (each for each in ast.walk(part) if isinstance(each, ast.Name))
            if any(each.id == name and isinstance(each.ctx, ast.Store) for each in stored):
                return supplier  # type: ignore[no-any-return]
    return None


def _bindings(statement: ast.stmt) -> list[tuple[ast.expr, ast.expr | None]]:
    if isinstance(statement, ast.For):
        return [(statement.target, statement.iter)]
    if isinstance(statement, ast.With):
        items = statement.items
        return [(item.optional_vars, item.context_expr) for item in items if item.optional_vars]
    return [(target, value_of(statement)) for target in targets_of(statement)]


def targets_of(statement: ast.stmt) -> list[ast.expr]:
    if isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def may_change(statement: ast.stmt, name: str) -> bool:
    """Whether it writes into the variable's object, or is a call that is made for its effect."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Call)
    return any(root_name(target) == name for target in targets_of(statement))
