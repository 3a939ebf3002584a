"""Follows an op's limit from the tensor or argument that has that size, back to its setting."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...checks.requirement import Requirement
from ...context.job_objects import MOST_COPIED_ITEMS, StackCopy, copy_stack
from ...context.stack import LiveFrames
from ...data.syntax import called_name
from ...history.constructions import WeightSize, sized_by
from ...history.op_log import OpLog
from .flow_search import FlowSearch
from .flows import LOST, Flow, Goal, SizeOf, only_one
from .scopes import CodeMoment, calls_at, running_scope

# Where the op takes its limit as a number: that argument's position and name.
_LIMIT_ARGUMENTS = {"one_hot": (1, "num_classes")}
# Where the op's first argument has the limit's size: in which dimension.
_SIZED_DIMS = {"cross_entropy": 1, "nll_loss": 1, "embedding": 0}
_INDEXING = ("gather", "scatter", "index_", "take", "put")


@dataclass(frozen=True)
class LimitStart:
    """What only the moment of the call can tell of its limit. It keeps no tensor alive."""

    size: int
    weight: WeightSize | None
    stack: StackCopy

    @classmethod
    def of(
        cls, need: Requirement, operand: Any, stack: LiveFrames, log: OpLog | None
    ) -> LimitStart:
        """`operand` is the op's first argument: its logits, its table or what it indexes."""
        size, weight = need.limit or 0, None
        if isinstance(operand, Tensor) and operand is not need.tensor:
            is_table = need.family == "index-select" and need.argument == "input"
            is_loss = need.family == "class-target"
            weight = sized_by(operand, size, log, 0 if is_table else 1 if is_loss else None)
        return cls(size, weight, copy_stack(stack, MOST_COPIED_ITEMS))


def follow_limit(start: LimitStart, log: OpLog | None) -> Flow:
    search = FlowSearch(log)
    if start.weight is not None:
        return search.start_at(start.weight, start.size) or LOST
    scope = running_scope(start.stack)
    if scope is None or scope.at is None:
        return LOST
    sources = _sources(scope, start.size)
    return only_one(search.follow(node, scope, goal) for node, goal in sources) or LOST


def _sources(scope: CodeMoment, size: int) -> list[tuple[ast.expr, Goal]]:
    """The expressions, in the failing call, that can have given it its limit."""
    a_size = Goal(size, (SizeOf(),))
    if isinstance(scope.at, ast.Subscript):
        return [(scope.at.value, a_size)]
    found = []
    for call in calls_at(scope, None):
        name, receiver = called_name(call), getattr(call.func, "value", None)
        if name in _LIMIT_ARGUMENTS:
            position, keyword = _LIMIT_ARGUMENTS[name]
            given = [each.value for each in call.keywords if each.arg == keyword]
            found += [(node, Goal(size)) for node in given + call.args[position : position + 1]]
        elif dims := [dim for op, dim in _SIZED_DIMS.items() if name.startswith(op)]:
            found += [(node, Goal(size, (SizeOf(dims[0]),))) for node in call.args[:1]]
        elif name.startswith(_INDEXING) and receiver is not None and call.args:
            is_function = ast.unparse(receiver) == "torch"
            found.append((call.args[0] if is_function else receiver, a_size))
    return found
