"""Tells whether a condition in the user's code may come out otherwise at a later step.

It may if it names a count of steps, the clock or chance, or if a number in it can be followed back
to a batch or to the model:

    classes = int(labels.max()) + 1
    for x, y in loader:
        level = quality(model(x))
        if level > 0.9: ...        # changes, as `level` comes from the model
        if classes > 2: ...        # does not, as `classes` was set before the loop
        if x.dim() == 4: ...       # does not, as it asks only for the batch's form

None of the job's code is run. Names are looked up among its live variables.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..context.job_objects import UNKNOWN, is_a
from ..data.syntax import called_name, root_name, targets_of, value_of, word
from ..explain.limit.scopes import (
    FUNCTIONS,
    CodeMoment,
    ancestors,
    callee_of,
    entered_by,
    module_of,
    own_nodes,
    parent_of,
    scope_of,
)

# What a few steps do not show the course of: their number, the clock, chance and the model's score.
_CHANGES_BY_ITSELF = re.compile(
    r"\w*(?:step|iter|iteration|iter_num|batch_(?:idx|index|nb))|time|monotonic|perf_counter"
    r"|rand|random|(?:\w+_)?(?:acc|accuracy|score|auc|f1)|best(?:_\w+)?|callback_metrics"
)
_STEP_NAMES = {"step", "global_step", "batch_idx", "iter_num"}
_HOLDS_SETTINGS = re.compile(r"args|opts?|cfg|conf(?:ig)?|hparams|FLAGS")
_ASKS_FOR_THE_FORM = re.compile(
    r"len|size|shape|dim|ndim|dtype|device|type|isinstance|(?:has|get)attr|callable|keys"
    r"|is_(?:cuda|tensor|sparse|floating_point|contiguous)|requires_grad"
)
_TRAINED = ("Module", "Optimizer", "LRScheduler", "ReduceLROnPlateau", "GradScaler")
_NAMES = (ast.Name, ast.Attribute)
_LONGEST_SETTING = 10  # characters; a float such as 0.6931471824645996 was computed

Write = tuple[CodeMoment, ast.AST, Any]  # where, by which statement, and from which expression


def may_change(test: ast.expr, scope: CodeMoment, since: int = 0) -> bool:
    """What the scope's code has set before the line `since` is taken to stay as it is."""
    return _Search(scope.owner, since).finds_in_condition(test, scope)


class _Search:
    """Follows the names in one condition back through all that writes them."""

    def __init__(self, owner: ast.AST, since: int) -> None:
        self._owner, self._since = owner, since
        self._seen: set[tuple[ast.AST, bool]] = set()

    def finds_in_condition(self, test: ast.expr, scope: CodeMoment) -> bool:
        return _counts(test, counters_of(scope.owner)) or self._finds(test, scope)

    def _finds(self, node: Any, scope: CodeMoment, reads_values: bool = True) -> bool:
        """Without `reads_values`, only the form of this expression matters, or if it is None."""
        if not isinstance(node, ast.expr) or (node, reads_values) in self._seen:
            return False
        self._seen.add((node, reads_values))
        reads_values &= not _asks_for_the_form(node)
        if isinstance(node, ast.Call) and reads_values:
            return self._finds_in_call(node, scope)
        is_variable = isinstance(node, _NAMES)
        if is_variable and self._finds_in_variable(node, scope, reads_values):
            return True
        if isinstance(node, ast.Attribute) and reads_values:
            whole = scope.peek(node.value)
            if is_a(whole, *_TRAINED[1:]):
                return True
            if scope.peek(node) is not UNKNOWN and not is_a(whole, "Tensor", "ndarray"):
                return False
        parts = (getattr(each, "iter", each) for each in ast.iter_child_nodes(node))
        return any(self._finds(each, scope, reads_values) for each in parts)

    def _finds_in_call(self, call: ast.Call, scope: CodeMoment) -> bool:
        # With no live variables at hand, that is the sign of a tensor.
        is_read_out = called_name(call) == "item" and scope.owner is not self._owner
        is_next = called_name(call) == "next" and isinstance(next(iter(call.args), None), _NAMES)
        if is_read_out or is_next or isinstance(callee_of(call, scope), nn.Module):
            return True
        given = [*call.args, *(each.value for each in call.keywords)]
        if inner := entered_by(call, scope):
            returns = (node for node in own_nodes(inner.owner) if isinstance(node, ast.Return))
            if any(self._finds_in_write((inner, each, each.value), True) for each in returns):
                return True
        else:
            given.append(getattr(call.func, "value", call.func))
            if any(is_a(scope.peek(each), *_TRAINED) for each in given):
                return True
        return any(self._finds(each, scope) for each in given)

    def _finds_in_variable(self, node: Any, scope: CodeMoment, reads_values: bool) -> bool:
        if "epoch" in word(node):  # a scan lets every epoch begin
            return False
        value, writes = scope.peek(node), list(self._writes(node, scope))
        is_computed = isinstance(value, float) and len(str(value)) > _LONGEST_SETTING
        is_fresh = writes and (is_computed or is_a(value, "Tensor", "ndarray"))
        if reads_values and (is_fresh or isinstance(value, nn.Parameter)):
            return True
        return any(self._finds_in_write(each, reads_values) for each in writes)

    def _finds_in_write(self, write: Write, reads_values: bool) -> bool:
        scope, statement, value = write
        if reads_values and value and self.finds_in_condition(value, scope):
            return True
        around = (each for each in ancestors(statement) if isinstance(each, (ast.If, ast.While)))
        return any(self.finds_in_condition(each.test, scope) for each in around)

    def _writes(self, node: Any, scope: CodeMoment) -> Iterator[Write]:
        """All that may give a variable or an attribute a new value while the job trains."""
        name, module = word(node), module_of(scope.owner)
        places = [(scope, each) for each in _writes_by_name(module).get(name, ())]
        whole = scope.peek(node.value) if isinstance(node, ast.Attribute) else UNKNOWN
        for kind in type(whole).__mro__[:-1] if whole is not UNKNOWN else ():
            if its_class := scope_of(kind, None):
                places += [(its_class, e) for e in _writes_by_name(its_class.owner).get(name, ())]
        for home, (statement, target, value) in places:
            owner = owner_of(statement)
            if isinstance(target, ast.Attribute) != isinstance(node, ast.Attribute):
                continue
            if isinstance(node, ast.Name) and not _is_shared(name, owner, scope.owner):
                continue
            if owner is self._owner:
                is_later = statement.lineno >= self._since
            elif isinstance(owner, FUNCTIONS):
                is_later = getattr(owner, "name", "") != "__init__"
            else:
                is_later = any(isinstance(n, (ast.For, ast.While)) for n in ancestors(statement))
            if is_later and isinstance(statement, ast.arg):
                yield from arguments_for(statement, owner, scope)
            if is_later:
                other = CodeMoment(home.file, owner, None, home.globals, names={"self": whole})
                yield scope if owner is scope.owner else other, statement, value


def arguments_for(parameter: ast.arg, function: Any, scope: CodeMoment) -> Iterator[Write]:
    """What the calls in the same file give to a function's parameter."""
    is_method = isinstance(parent_of(function), ast.ClassDef)
    names = [each.arg for each in function.args.args[is_method:]]
    for call in _calls_by_name(module_of(function)).get(getattr(function, "name", ""), ()):
        given = {**dict(zip(names, call.args)), **{k.arg: k.value for k in call.keywords}}
        if parameter.arg in given:
            caller = CodeMoment(scope.file, owner_of(call), None, scope.globals)
            yield caller, parameter, given[parameter.arg]


@functools.lru_cache(maxsize=256)
def _calls_by_name(tree: ast.AST) -> dict[str, list[ast.Call]]:
    found: dict[str, list[ast.Call]] = {}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        found.setdefault(called_name(call), []).append(call)
    return found


def _asks_for_the_form(node: ast.expr) -> bool:
    if isinstance(node, ast.Compare):
        is_key = isinstance(node.ops[0], (ast.In, ast.NotIn)) and type(node.left) is ast.Constant
        return is_key or isinstance(node.ops[0], (ast.Is, ast.IsNot))
    name = called_name(node) if isinstance(node, ast.Call) else getattr(node, "attr", "")
    return bool(_ASKS_FOR_THE_FORM.fullmatch(name))


def owner_of(node: ast.AST) -> Any:
    return next(n for n in ancestors(node) if isinstance(n, (*FUNCTIONS, ast.Module)))


def _is_shared(name: str, writer: ast.AST, reader: ast.AST) -> bool:
    """Whether a name means the same variable in the code that writes it and in that reading it."""
    if writer is reader:
        return True
    if name in _own_variables(reader):
        return False
    return writer in ancestors(reader) or name not in _own_variables(writer)


@functools.lru_cache(maxsize=256)
def _own_variables(owner: ast.AST) -> set[str]:
    nodes = own_nodes(owner) if isinstance(owner, FUNCTIONS) else []
    bound = {n.arg for n in nodes if isinstance(n, ast.arg)}
    bound |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return bound.difference(*(n.names for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal))))


@functools.lru_cache(maxsize=256)
def _writes_by_name(tree: ast.AST) -> dict[str, list[tuple[Any, Any, Any]]]:
    """Each write in this code: its statement, its target, and the expression that it stores."""
    found: dict[str, list[tuple[Any, Any, Any]]] = {}
    for node in ast.walk(tree):
        pairs: list[tuple[Any, Any]] = []
        if isinstance(node, ast.arg):
            found.setdefault(node.arg, []).append((node, node, None))
        elif isinstance(node, ast.For):
            pairs = [(node.target, None)]
        elif isinstance(node, ast.NamedExpr):
            pairs = [(node.target, node.value)]
        elif isinstance(node, ast.Call) and called_name(node) in ("append", "extend", "update"):
            pairs = [(getattr(node.func, "value", None), each) for each in node.args]
        elif isinstance(node, ast.stmt):
            pairs = [(each, value_of(node)) for each in targets_of(node)]
        for target, value in pairs:
            if isinstance(target, (ast.Tuple, ast.List)):
                pairs += [(each, value) for each in target.elts]
            elif isinstance(target, ast.Subscript):
                pairs.append((target.value, value))
            elif isinstance(target, (ast.Name, ast.Attribute)):
                found.setdefault(word(target), []).append((node, target, value))
    return found


@functools.lru_cache(maxsize=256)
def counters_of(owner: ast.AST) -> set[str]:
    """What this code enumerates, what its file counts up, and the lengths of growing lists."""
    module = module_of(owner)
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
    names = {*map(word, counted), *map(_enumerated, loops), *lengths, *parameters & _STEP_NAMES}
    names |= _STEP_NAMES - {"step"}  # a framework's own, as in `self.global_step`
    return computed_from(owner, {name for name in names if name and "epoch" not in name})


def _enumerated(loop: ast.For) -> str:
    is_numbered = isinstance(loop.target, ast.Tuple) and "enumerate" in ast.dump(loop.iter)
    return word(loop.target.elts[0]) if is_numbered else ""  # type: ignore[attr-defined]


def computed_from(owner: ast.AST, counters: set[str]) -> set[str]:
    """Add the variables that are plain arithmetic on these, as in `is_due = step % 50 == 0`."""
    counters = set(counters)
    for statement in (node for node in own_nodes(owner) if isinstance(node, ast.Assign)):
        value = value_of(statement)
        is_bound = isinstance(value, ast.Call) and called_name(value) in ("min", "max", "int")
        is_plain = is_bound or isinstance(value, (ast.BinOp, ast.BoolOp, ast.Compare))
        if value and is_plain and mentions(value, counters):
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


def mentions(expression: ast.AST, names: set[str]) -> bool:
    variables = (n for n in ast.walk(expression) if isinstance(n, (ast.Name, ast.Attribute)))
    return any(word(node) in names for node in variables)
