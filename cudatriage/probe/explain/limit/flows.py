"""What the search for a limit's setting looks for, and what it finds."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Optional, Protocol

from ...protocol.pinpoint import Frame, LimitSetting
from .scopes import CodeMoment, span_of

ANY = ...  # a key that is not known
MUTATORS = ("update", "merge", "load", "read", "setattr", "append", "extend", "add")
_DISTINCT = re.compile(r"\b(?:set|unique|nunique|classes_|categories|value_counts|Counter)\b")


class SizeOf(NamedTuple):
    """Ends a path to the length of a list, or to one size of a tensor."""

    dim: Optional[int] = None  # noqa: UP045 (a NamedTuple's annotations are evaluated)


class Goal(NamedTuple):
    value: int
    path: tuple[Any, ...] = ()  # the attributes and items that lead to the value

    def under(self, key: Any) -> Goal:
        return Goal(self.value, (key, *self.path))

    def past_first(self) -> Goal:
        return Goal(self.value, self.path[1:])

    @property
    def keys(self) -> tuple[Any, ...]:
        return tuple(key for key in self.path if not isinstance(key, SizeOf))

    @property
    def is_size(self) -> bool:
        """Whether the value is a size of the expression itself."""
        return bool(self.path) and isinstance(self.path[0], SizeOf)


class Flow(NamedTuple):
    """The lines that the value came through, latest first. None stands for "it is not this"."""

    links: tuple[Frame, ...] = ()
    setting: LimitSetting | None = None

    def through(self, scope: CodeMoment, node: Any) -> Flow:
        link = scope.link(node)
        is_new = not self.links or (self.links[0].file, self.links[0].line) != (
            link.file,
            link.line,
        )
        return self._replace(links=(link, *self.links)) if is_new and scope.is_users else self


LOST = Flow()


def only_one(flows: Iterable[Flow | None]) -> Flow | None:
    """Of several ways that the value may have come, the one that is not ruled out."""
    left = [flow for flow in flows if flow is not None]
    if len({flow.setting or flow for flow in left}) > 1:
        return LOST
    return left[0] if left else None


def first_settled(flows: Iterable[Flow | None]) -> Flow | None:
    """Of ways in order of precedence, the first that reaches a setting."""
    best = None
    for flow in flows:
        if flow is not None and flow.setting is not None:
            return flow
        best = best or flow
    return best


def named(flow: Flow | None, name: Any) -> Flow | None:
    """Give a bare number the name of the variable, keyword or key that it is written for."""
    if flow is None or flow.setting is None or flow.setting.name or not isinstance(name, str):
        return flow
    return flow._replace(setting=dataclasses.replace(flow.setting, name=name))


def written(scope: CodeMoment, node: Any, value: int, is_list: bool = False) -> Flow:
    """The end at a number or a list in the source."""
    if not scope.is_users:
        return Flow((), LimitSetting("default", value, is_list=is_list))
    span = None if is_list else span_of(scope.file, node)
    return Flow((), LimitSetting("constant", value, None, scope.file, node.lineno, span, is_list))


def counted(
    scope: CodeMoment, node: Any, data: ast.expr, value: int, largest: bool = False
) -> Flow:
    """The end at a count of data. `node` is the whole count, such as `len(set(labels))`."""
    if not scope.is_users:
        return LOST
    setting = LimitSetting(
        "count",
        value,
        file=scope.file,
        line=node.lineno,
        span=span_of(scope.file, node),
        counts="largest" if largest else "distinct" if is_distinct(node) else "items",
        counted=ast.unparse(_beneath_distinct(data)),
    )
    return Flow((), setting)


def is_distinct(node: ast.expr) -> bool:
    return isinstance(node, ast.SetComp) or bool(_DISTINCT.search(ast.unparse(node)))


def _beneath_distinct(node: ast.expr) -> ast.expr:
    """`y`, for `sorted(set(y))`, `np.unique(y)` and `y.unique()`."""
    while isinstance(node, ast.Call) and is_distinct(node):
        inner = node.args[0] if node.args else getattr(node.func, "value", None)
        if inner is None:
            break
        node = inner
    return node


Found = tuple[list[Optional[Flow]], bool]  # the ways, and whether no other statement matters


class Follower(Protocol):
    """The part of the search that reads expressions."""

    def follow(self, node: ast.expr, scope: CodeMoment, goal: Goal) -> Flow | None:
        """Find where the expression got the goal's value."""

    def loop_variable(self, name: str, loop: Any, scope: CodeMoment, goal: Goal) -> Flow | None:
        """Find where a variable of a loop or a comprehension got it."""

    def library_result(self, node: ast.Call, scope: CodeMoment, goal: Goal) -> Flow | None:
        """Find where the object that a library's function gave got it."""
