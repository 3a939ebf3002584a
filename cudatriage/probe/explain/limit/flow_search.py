"""Follows a number back through the job's source, to where it was written down or counted.

The question is always "where did this part of this expression get that value?". Take

    1  config = yaml.safe_load(file)
    2  def build(settings):
    3      return nn.Linear(8, settings["kinds"] + 1)
    4  model = build(config["model"])

and a limit of 6. The search starts inside Linear, with `out_features` and 6. That is a parameter,
so it goes to the call on line 3, where `+ 1` leaves `settings["kinds"]` and 5. That becomes
`settings` with the path ("kinds",), then `config` with ("model", "kinds"), and line 1 sends it to
that key of a file that the job read.

Each end is tested against the value, which rules out the branches that were not taken. Where two
ends pass, or the code cannot be read, the search stops and names no setting.
"""

from __future__ import annotations

import ast
import dataclasses
import inspect
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...context.job_objects import UNKNOWN, revived
from ...data.syntax import called_name
from ...history.constructions import WeightSize, sized_by
from ...history.op_log import OpLog
from . import outside_settings
from .flows import (
    ANY,
    LOST,
    MUTATORS,
    Flow,
    Found,
    Goal,
    SizeOf,
    counted,
    first_settled,
    is_distinct,
    named,
    only_one,
    written,
)
from .scopes import (
    FUNCTIONS,
    CodeMoment,
    ancestors,
    binds,
    blocks_of,
    callee_of,
    lacks,
    parent_of,
    part_of,
    running_scope,
    scope_of,
    taken,
)
from .variable_flow import VariableFlow

MOST_SECONDS, DEEPEST = 1.5, 60  # of this thread's work, and of expressions within one another
_SAME_NUMBER = frozenset("int item".split())
_SAME_OBJECT = frozenset(
    "Parameter Buffer copy deepcopy vars list tuple sorted keys values to cuda cpu float half long "
    "clone detach contiguous requires_grad_ tensor as_tensor array from_numpy".split()
)
_SAME_SIZES = frozenset("unsqueeze squeeze transpose permute t tril triu".split())
_FACTORIES = frozenset("empty zeros ones full rand randn eye arange range".split())


class FlowSearch:
    def __init__(self, log: OpLog | None) -> None:
        self._log, self._deadline = log, time.thread_time() + MOST_SECONDS
        self._open: set[object] = set()
        self._variables = VariableFlow(self)

    def start_at(self, weight: WeightSize, size: int) -> Flow | None:
        """Start at the statement that registered a weight."""
        self._open.add(id(weight.built))
        scope = running_scope(weight.built.stack)
        if scope is None or scope.at is None:
            return LOST
        statement = next(n for n in (scope.at, *ancestors(scope.at)) if isinstance(n, ast.stmt))
        made = getattr(statement, "value", None)
        if isinstance(made, ast.Call) and called_name(made).startswith("register_"):
            made = [*made.args, *(each.value for each in made.keywords)][1]
        flow = self.follow(made, scope, Goal(size, (SizeOf(weight.dim),))) if made else None
        if flow is not None and flow.links:
            return flow
        # Whatever else is unknown, the user's line that built it is not.
        user = next((each for each in (scope, *scope.callers()) if each.is_users), None)
        return (flow or LOST).through(user, user.at) if user and user.at else flow

    # Expressions

    def follow(self, node: ast.expr, scope: CodeMoment, goal: Goal) -> Flow | None:
        key = node, id(scope.caller), goal
        if time.thread_time() > self._deadline or len(self._open) > DEEPEST:
            return LOST
        if key in self._open:  # a recursion, which must end by one of its other ways
            return None
        self._open.add(key)
        try:
            method = getattr(self, f"_{type(node).__name__.lower()}", None)
            flow = self._by_weight(node, scope, goal) or (
                method(node, scope, goal) if method else LOST
            )
        finally:
            self._open.discard(key)
        return flow and flow.through(scope, node)

    def _by_weight(self, node: ast.expr, scope: CodeMoment, goal: Goal) -> Flow | None:
        tensor = scope.peek(node) if goal.is_size else None
        if not issubclass(type(tensor), Tensor) or tensor is None:
            return None
        found = sized_by(tensor, goal.value, self._log, goal.path[0].dim)
        if found is None or id(found.built) in self._open:
            return None
        return self.start_at(found, goal.value)

    def _constant(self, node: ast.Constant, scope: CodeMoment, goal: Goal) -> Flow | None:
        if goal.is_size and isinstance(node.value, str) and len(node.value) == goal.value:
            return written(scope, node, goal.value, is_list=True)
        is_it = not goal.path and type(node.value) is int and node.value == goal.value
        return written(scope, node, goal.value) if is_it else None

    def _name(self, node: ast.Name, scope: CodeMoment, goal: Goal) -> Flow | None:
        child: ast.AST = node
        for outer in ancestors(node):
            for loop in getattr(outer, "generators", ()):
                if child is not loop and binds(loop.target, node.id):
                    return self.loop_variable(node.id, loop, scope, goal)
            child = outer
        return self._variables.variable(node.id, scope, goal)

    def _attribute(self, node: ast.Attribute, scope: CodeMoment, goal: Goal) -> Flow | None:
        if node.attr == "shape" and len(goal.path) == 1 and type(goal.path[0]) is int:
            return self._size_of(node.value, parent_of(node), scope, goal.value, goal.path[0])
        if node.attr in ("__dict__", "data", "T"):
            return self.follow(node.value, scope, goal)
        if goal.is_size and is_distinct(node):
            return counted(scope, node, node, goal.value)
        owner = scope.peek(node.value)
        if node.attr == "vocab_size" and not goal.path and hasattr(type(owner), "add_tokens"):
            return counted(scope, node, node, goal.value)  # a tokenizer's, which no config decides
        getter = inspect.getattr_static(type(owner), node.attr, None)
        if type(getter) is property and (inner := scope_of(getter, scope.moved_to(node))):
            return self._returned(dataclasses.replace(inner, names={"self": owner}), goal)
        return self.follow(node.value, scope, goal.under(node.attr))

    def _subscript(self, node: ast.Subscript, scope: CodeMoment, goal: Goal) -> Flow | None:
        if isinstance(node.slice, (ast.Slice, ast.Tuple)):
            parts = getattr(node.slice, "elts", [node.slice])
            ends = (part.upper for part in parts if isinstance(part, ast.Slice) and not part.lower)
            if not goal.is_size or any(end and scope.peek(end) == goal.value for end in ends):
                return LOST
            return self.follow(node.value, scope, Goal(goal.value, (SizeOf(),)))
        key = scope.peek(node.slice)
        return self.follow(node.value, scope, goal.under(key if type(key) in (int, str) else ANY))

    def _binop(self, node: ast.BinOp, scope: CodeMoment, goal: Goal) -> Flow | None:
        """The setting is the larger term of a sum. The other is room that the code adds."""
        if goal.path or not isinstance(node.op, (ast.Add, ast.Sub)):
            return LOST
        left, right = scope.peek(node.left), scope.peek(node.right)
        if isinstance(node.op, ast.Sub):
            return (
                self.follow(node.left, scope, Goal(goal.value + right)) if _is_int(right) else LOST
            )
        if not _is_int(left) and not _is_int(right):
            return LOST
        left, right = (
            (left, goal.value - left) if not _is_int(right) else (goal.value - right, right)
        )
        is_left = isinstance(node.right, ast.Constant) or (
            left >= right and not isinstance(node.left, ast.Constant)
        )
        return self.follow(
            node.left if is_left else node.right, scope, Goal(left if is_left else right)
        )

    def _ifexp(self, node: ast.IfExp, scope: CodeMoment, goal: Goal) -> Flow | None:
        sides = taken(scope.truth_of(node.test), node.body, node.orelse)
        return only_one(self.follow(side, scope, goal) for side in sides)

    def _boolop(self, node: ast.BoolOp, scope: CodeMoment, goal: Goal) -> Flow | None:
        flows = (self.follow(part, scope, goal) for part in node.values)
        return next(filter(None, flows), None) if isinstance(node.op, ast.Or) else LOST

    def _list(self, node: ast.List, scope: CodeMoment, goal: Goal) -> Flow | None:
        if any(isinstance(item, ast.Starred) for item in node.elts):
            return LOST
        return self._in_literal(node, list(enumerate(node.elts)), scope, goal)

    _tuple = _set = _list

    def _dict(self, node: ast.Dict, scope: CodeMoment, goal: Goal) -> Flow | None:
        items = [(key and scope.peek(key), value) for key, value in zip(node.keys, node.values)]
        own = self._in_literal(node, [item for item in items if item[0] is not None], scope, goal)
        merged = (self.follow(value, scope, goal) for key, value in items[::-1] if key is None)
        return first_settled([own, *merged])

    def _in_literal(
        self, node: ast.expr, items: list[tuple[Any, ast.expr]], scope: CodeMoment, goal: Goal
    ) -> Flow | None:
        if not goal.path or goal.is_size:
            is_it = goal.is_size and len(items) == goal.value
            return written(scope, node, goal.value, is_list=True) if is_it else None
        key = goal.path[0]
        key = key % len(items) if type(key) is int and key < 0 and items else key
        chosen = (item for item in items if key is ANY or item[0] == key or item[0] is UNKNOWN)
        return only_one(named(self.follow(v, scope, goal.past_first()), k) for k, v in chosen)

    def _listcomp(self, node: Any, scope: CodeMoment, goal: Goal) -> Flow | None:
        loop = node.generators[0]
        if goal.is_size:
            if isinstance(node, ast.SetComp):
                return counted(scope, node, node, goal.value)
            is_plain = len(node.generators) == 1 and not loop.ifs
            return self.follow(loop.iter, scope, goal) if is_plain else LOST
        if isinstance(node, ast.DictComp) and isinstance(node.key, ast.Name) and goal.path:
            scope = dataclasses.replace(scope, names={**scope.names, node.key.id: goal.path[0]})
        item = node.value if isinstance(node, ast.DictComp) else node.elt
        return self.follow(item, scope, goal.past_first()) if goal.path else None

    _dictcomp = _setcomp = _generatorexp = _listcomp

    def loop_variable(self, name: str, loop: Any, scope: CodeMoment, goal: Goal) -> Flow | None:
        """Follow `n` in `for n in sizes`, in `for k, n in sizes.items()`, and their like."""
        source, parts = loop.iter, getattr(loop.target, "elts", None)
        if parts is None:
            return self.follow(source, scope, goal.under(ANY))
        at = next(at for at, part in enumerate(parts) if binds(part, name))
        how = called_name(source) if isinstance(source, ast.Call) else ""
        if how == "zip" and at < len(source.args):
            return self.follow(source.args[at], scope, goal.under(ANY))
        if how in ("items", "enumerate") and at == 1:
            key = revived(scope.names.get(getattr(parts[0], "id", ""), ANY))
            whole = source.func.value if how == "items" else source.args[0]
            return self.follow(whole, scope, goal.under(key if type(key) in (int, str) else ANY))
        return self.follow(source, scope, goal.under(at).under(ANY))

    # Calls

    def _call(self, node: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        callee, here = callee_of(node, scope), scope.moved_to(node)
        if goal.keys and issubclass(type(callee), type) and scope_of(callee, None):
            return self._new_instance(callee, node, here, goal)
        if type(callee) is not type and (inner := scope_of(callee, here)):
            return self._returned(inner, goal) if isinstance(inner.owner, FUNCTIONS) else LOST
        name, subject = called_name(node), _subject_of(node, scope)
        if subject is not None and name in (_SAME_OBJECT if goal.path else _SAME_NUMBER):
            return self.follow(subject, scope, goal)
        if name == "field" and (defaults := [k.value for k in node.keywords if k.arg == "default"]):
            return self.follow(defaults[0], scope, goal)
        if name in ("get", "pop", "getattr") and node.args:
            return self._looked_up(node, scope, goal)
        if goal.is_size:
            return self._made_with_size(node, name, scope, goal)
        if name == "size" and subject is not None and len(goal.path) == 1:
            return self._size_of(subject, node, scope, goal.value, goal.path[0])
        return (
            self.library_result(node, scope, goal)
            if goal.path
            else self._counting(node, scope, goal)
        )

    def _looked_up(self, node: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        """`settings.get(key, default)`, and its like."""
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        owner, *rest = [*receiver, *node.args]
        key = scope.peek(rest[0]) if rest else UNKNOWN
        if type(key) not in (int, str):
            return LOST
        own = None if lacks(scope.peek(owner), key) else self.follow(owner, scope, goal.under(key))
        if own is not None and (own.setting or part_of(scope.peek(owner), key) is not UNKNOWN):
            return own
        return first_settled([own, *(named(self.follow(d, scope, goal), key) for d in rest[1:2])])

    def _counting(self, node: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        name, subject = called_name(node), _subject_of(node, scope)
        if name in ("max", "min") and len(node.args) > 1 and isinstance(node.func, ast.Name):
            return only_one(self.follow(each, scope, goal) for each in node.args)
        if subject is None:
            return LOST
        if name in ("max", "nunique"):
            return counted(scope, node, subject, goal.value, largest=name == "max")
        if name in ("len", "size"):
            dim = scope.peek(node.args[0]) if name == "size" and node.args else 0
            return self._size_of(subject, node, scope, goal.value, dim)
        return LOST

    def _size_of(
        self, data: ast.expr, node: Any, scope: CodeMoment, size: int, dim: Any
    ) -> Flow | None:
        """The size is written down somewhere, or else `node` counts it."""
        dim = dim if type(dim) is int and dim >= 0 else None
        sized = scope.peek(data)
        length = scope_of(
            inspect.getattr_static(type(sized), "__len__", None), scope.moved_to(node)
        )
        if length is not None:
            flow = self._returned(dataclasses.replace(length, names={"self": sized}), Goal(size))
        else:
            flow = self.follow(data, scope, Goal(size, (SizeOf(dim),)))
        flow = flow or LOST
        is_here = flow.setting is not None and flow.setting.kind == "count" and is_distinct(node)
        return flow if flow.setting and not is_here else counted(scope, node, data, size)

    def _made_with_size(
        self, node: ast.Call, name: str, scope: CodeMoment, goal: Goal
    ) -> Flow | None:
        subject = _subject_of(node, scope)
        if name.removeprefix("new_") in _FACTORIES:
            sizes = node.args[:1] if name.endswith("full") else node.args
            dim, value = goal.path[0].dim, Goal(goal.value)
            if len(sizes) == 1 and name not in ("eye", "arange", "range"):
                if isinstance(sizes[0], (ast.Tuple, ast.List)):
                    sizes = sizes[0].elts
                elif type(scope.peek(sizes[0])) is not int:
                    return self.follow(sizes[0], scope, value.under(ANY if dim is None else dim))
            stars = [at for at, each in enumerate(sizes) if isinstance(each, ast.Starred)]
            if dim is not None and dim < min(stars, default=len(sizes)) and name != "arange":
                sizes = [sizes[dim]]
            possible = (each for each in sizes if scope.peek(each) in (UNKNOWN, goal.value))
            return only_one(self.follow(each, scope, value) for each in possible)
        if subject is not None and is_distinct(node):
            return counted(scope, node, node, goal.value)
        if subject is not None and (name.endswith("_like") or name in ("enumerate", "dict")):
            return self.follow(subject, scope, goal)
        if subject is not None and name in _SAME_SIZES:
            return self.follow(subject, scope, Goal(goal.value, (SizeOf(),)))
        return LOST

    def library_result(self, node: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        """A library made the object, from its arguments, the command line or a file."""
        name = called_name(node)
        if name == "cli" or (name.startswith("parse_") and "args" in name):
            return self._parsed(scope, goal)
        if "load" in name and len(node.args) < 3 and not node.keywords[1:]:
            return outside_settings.in_file(goal) or LOST
        for keyword in node.keywords:
            if keyword.arg == goal.path[0]:
                return named(self.follow(keyword.value, scope, goal.past_first()), keyword.arg)
        merged = (self.follow(each, scope, goal) for each in _may_hold(node, scope, goal))
        flow = first_settled(merged)
        if flow and flow.setting:
            return flow
        return (
            None if name == "dict" and flow is None else outside_settings.from_outside(scope, goal)
        )

    def _parsed(self, scope: CodeMoment, goal: Goal) -> Flow:
        """An option, which a call declares or which is a field of a dataclass."""
        goal = goal.past_first() if type(goal.path[0]) is int and goal.keys[1:] else goal
        kinds = (each for each in scope.globals.values() if inspect.isclass(each))
        homes = [
            each for each in kinds if goal.path[0] in getattr(each, "__dataclass_fields__", ())
        ]
        return (
            outside_settings.parsed(self, scope, goal)
            or outside_settings.in_file(goal)
            or only_one(self._variables.class_attribute(each, goal) for each in homes)
            or LOST
        )

    def _returned(self, inner: CodeMoment, goal: Goal) -> Flow | None:
        flows, _ = self._returns_in(inner.owner.body, inner, goal)
        return only_one(flows)

    def _returns_in(self, block: list[ast.stmt], scope: CodeMoment, goal: Goal) -> Found:
        flows: list[Flow | None] = []
        for statement in block:
            here = scope.moved_to(statement)
            if isinstance(statement, (ast.Return, ast.Raise)):
                value = getattr(statement, "value", None)
                return [*flows, value and self.follow(value, here, goal)], True
            if not isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
                blocks, one_runs = blocks_of(statement, here)
                found = [self._returns_in(each, scope, goal) for each in blocks]
                flows += [flow for each, _ in found for flow in each]
                if one_runs and all(is_over for _, is_over in found):
                    return flows, True
        return flows, False

    def _new_instance(
        self, kind: Any, node: ast.Call, scope: CodeMoment, goal: Goal
    ) -> Flow | None:
        """An attribute of a new object of the user's class."""
        flows: list[Flow | None] = []
        for method in ("__post_init__", "__init__"):
            inner = scope_of(inspect.getattr_static(kind, method, None), scope)
            if inner is not None and inner.owner.args.args:
                found, is_over = self._variables.stores(inner.owner.args.args[0].arg, inner, goal)
                flows += found
                if is_over:
                    return only_one(flows)
        fields = list(getattr(kind, "__dataclass_fields__", getattr(kind, "_fields", ())))
        key = goal.path[0]
        given = self._variables.given(
            node, scope, fields.index(key) if key in fields else None, key, goal.past_first()
        )
        if given is None or given.setting is None:
            default = self._variables.class_attribute(kind, goal)
            given = default if given is None else given
        return only_one([*flows, given])


def _is_int(value: Any) -> bool:
    return type(value) in (int, bool)


def _subject_of(call: ast.Call, scope: CodeMoment) -> ast.expr | None:
    """`x`, for `len(x)`, `x.max()` and `np.max(x)`."""
    receiver = getattr(call.func, "value", None)
    if receiver is not None and not inspect.ismodule(scope.peek(receiver)):
        return receiver  # type: ignore[no-any-return]
    return call.args[0] if call.args else None


def _may_hold(call: ast.Call, scope: CodeMoment, goal: Goal) -> Iterator[ast.expr]:
    """The operands of a call that could have the goal's key, the last first, as in a merge."""
    receiver = getattr(call.func, "value", None)
    is_update = called_name(call).startswith(MUTATORS)
    operands = [*filter(None, [None if is_update else receiver]), *call.args]
    for operand in reversed([*operands, *(keyword.value for keyword in call.keywords)]):
        value = scope.peek(operand)
        is_plain = isinstance(value, (int, float, str, type)) or value is None
        if not (is_plain or inspect.ismodule(value) or lacks(value, goal.path[0])):
            yield operand
