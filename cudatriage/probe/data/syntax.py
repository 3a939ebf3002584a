"""Where an expression's value can come from, judged by its syntax alone."""

from __future__ import annotations

import ast
import functools
from types import CodeType
from typing import Any

from ..context.stack import nodes_around

_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp)
_ONLY_CONVERTS = frozenset(
    """append array as_tensor asarray astype float from_numpy int list long LongTensor tensor Tensor
    to to_numpy tolist""".split()
)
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


def called_name(call: ast.Call) -> str:
    """`unique`, for both `unique(x)` and `x.unique()`."""
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def word(node: ast.AST) -> str:
    """A variable's name, the last name in `self.step`, or a text. Other nodes have none."""
    text = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", "")
    return text if isinstance(text, str) else ""


def op_name(node: ast.expr) -> str:
    """As torch would name it."""
    node = core(node)
    if isinstance(node, ast.BinOp):
        name = type(node.op).__name__.lower()
        return _OPERATORS.get(name, name)
    if isinstance(node, ast.Call):
        return called_name(node) or "a call"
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


def changed_by(statement: ast.stmt) -> set[str]:
    """The variables that it binds, or whose objects it may write into, in its blocks too."""
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    written: list[ast.expr] = []
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            written += [node.value.func, *node.value.args]
        elif isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", None), ast.Store):
            written.append(node)
    return names.union(filter(None, map(root_name, written)))


def unpacked_names(code: CodeType) -> list[list[str]]:
    """The variables that a function binds together, as in `for x, y, names in batches()`."""
    bindings = (
        pair
        for top in statements_from(code, 0)
        for n in ast.walk(top)
        if isinstance(n, ast.stmt)
        for pair in _bindings(n)
    )
    return [
        [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
        for target, value in bindings
        if isinstance(target, ast.Tuple) and not isinstance(value, ast.Tuple)
    ]


def statement_op(statement: ast.stmt) -> str:
    """The outermost operation that does more than convert: `map`, in `y = s.map(f).values`."""
    node = value_of(statement)
    while isinstance(node, ast.Attribute) or (node and op_name(node) in _ONLY_CONVERTS):
        parts = operands(core(node))
        is_function = isinstance(parts[0], ast.Name) if parts else False
        if not parts or isinstance(inner := parts[is_function and len(parts) > 1], ast.Name):
            break
        node = inner
    return op_name(node) if node else "fill"


def statements_from(code: CodeType, line: int) -> list[ast.stmt]:
    """Those of a function or module from the one at this line on. A loop around it counts whole."""
    module, *inner = nodes_around(code.co_filename, code.co_firstlineno)
    bodies = (node.body for node in reversed(inner) if getattr(node, "name", None) == code.co_name)
    return _rest(module.body if code.co_name == "<module>" else next(bodies, []), line)


def _rest(block: list[ast.stmt], line: int) -> list[ast.stmt]:
    rest: list[ast.stmt] = []
    for node in (each for each in block if (each.end_lineno or 0) >= line):
        is_entered = isinstance(node, (ast.If, ast.With, ast.Try)) and node.body[0].lineno <= line
        if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test):
            rest += _rest(node.body, line)
        elif is_entered and node.lineno < line:
            rest += _rest(node.body, line) or _rest(getattr(node, "orelse", []), line)  # type: ignore[attr-defined]
        else:
            rest.append(node)
    return rest


@functools.lru_cache(maxsize=4096)
def statement_at(code: CodeType, line: int) -> ast.stmt | None:
    """The innermost one. A lambda counts as the return of its body."""
    kind = ast.Lambda if code.co_name == "<lambda>" else ast.stmt
    around: list[Any] = [n for n in nodes_around(code.co_filename, line) if isinstance(n, kind)]
    if kind is ast.stmt:
        return max(around, key=lambda node: (node.lineno, node.col_offset), default=None)
    parameters = list(code.co_varnames[: code.co_argcount])
    around = [node for node in around if [each.arg for each in node.args.args] == parameters]
    return ast.copy_location(ast.Return(around[0].body), around[0]) if len(around) == 1 else None
