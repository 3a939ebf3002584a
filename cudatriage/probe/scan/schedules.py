"""Finds where a number that follows the step decides what a check gets.

A scan's few steps all see nearly the same number, so none of these would show:

    for step, batch in enumerate(loader):
        stage = step // 500
        target = batch["y"] * (0.9 + step / 1e4)   # arithmetic behind a check
        table(torch.tensor(stage))                 # an index that is made from it
        ids = batch["ids"][:, : 64 + stage]        # more columns
        loss(heads[stage](x), batch[keys[stage]])  # another layer, or another field

None of the job's code is run. Names are looked up among its live variables.
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..context.job_objects import is_a
from ..data.syntax import called_name, op_name, root_name, targets_of, value_of, word
from ..explain.limit.scopes import FUNCTIONS, CodeMoment, module_of, own_nodes, scope_of
from .changing_conditions import arguments_for, computed_from, counters_of, mentions, owner_of

_DRAWS = {"choice", "choices", "randint", "randrange", "random"}
_PLAIN = (int, float, str, bool)
_MAKES_A_TENSOR = re.compile(r"(?:\w*_)?tensor|\w*Tensor|from_numpy")
_SPELLINGS = re.compile(r"^new_|_like$|_$|^r(?=sub)")
ANY_OP = "*"


class Use(NamedTuple):
    """A place where such a number is used, and what must hold for that to matter."""

    node: Any
    op: str | None = None  # this op, or with ANY_OP any, leads to a range check
    columns_of: Any = None  # this tensor holds a batch's integers
    picked: Any = None  # this tensor holds a batch's integers that have met no check


def plain_op_name(name: str) -> str:
    """The same for an op in the log and for the call or operator that makes it."""
    return "lift_fresh" if _MAKES_A_TENSOR.fullmatch(name) else _SPELLINGS.sub("", name)


def uses(repeated: Any, scope: CodeMoment) -> Iterator[Use]:
    """In a loop over a loader, or a function that each step runs."""
    counts = _following_the_step(repeated, scope, set())
    drawn = _following_the_step(repeated, scope, _DRAWS)
    for node in own_nodes(repeated):
        if isinstance(node, ast.Call) and called_name(node) in ("arange", "full", "full_like"):
            if any(mentions(each, drawn) for each in node.args):
                yield Use(node)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
            yield from _choices(node, scope) if mentions(node.slice, drawn) else ()
        elif any(mentions(each, counts) for each in _numbers_of(node)):
            if _changes_a_dataset(node, scope):
                yield Use(node, ANY_OP)
            made = value_of(node) if isinstance(node, ast.AugAssign) else node
            is_write = isinstance(node, ast.Assign)
            yield Use(node, "lift_fresh" if is_write else plain_op_name(op_name(made or node)))


def _changes_a_dataset(node: ast.AST, scope: CodeMoment) -> bool:
    part = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "func", None)
    return is_part_of_a_dataset(part, scope)


def is_part_of_a_dataset(node: Any, scope: CodeMoment) -> bool:
    """Whether it is one of a dataset's attributes or methods, as `rows.level` is."""
    return isinstance(node, ast.Attribute) and is_a(scope.peek(node.value), "Dataset")


def _numbers_of(node: ast.AST) -> list[ast.expr]:
    """The operands that a tensor's op could be given as plain numbers."""
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.Call):
        return [*node.args, *(each.value for each in node.keywords)]
    is_write = isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name)
    return [node.value] if is_write or isinstance(node, ast.AugAssign) else []  # type: ignore[attr-defined]


def _choices(node: ast.Subscript, scope: CodeMoment) -> Iterator[Use]:
    whole = scope.peek(node.value)
    if isinstance(node.slice, ast.Tuple):
        is_output = isinstance(node.value, ast.Call) or getattr(whole, "grad_fn", None) is not None
        yield Use(node, ANY_OP) if is_output else Use(node, columns_of=whole)
        return
    parts = _parts(whole)
    yield from (Use(node, picked=each) for each in parts if isinstance(each, Tensor))
    layers = (each for each in parts if isinstance(each, nn.Module))
    if len({tuple(weight.shape for weight in each.parameters()) for each in layers}) > 1:
        yield Use(node, ANY_OP)


def _parts(whole: Any) -> list[Any]:
    if isinstance(whole, (nn.ModuleList, nn.ModuleDict)):
        return list(whole.children())
    if isinstance(whole, dict):
        return list(dict.values(whole))
    if isinstance(whole, Mapping):  # such as a tokenizer's batch
        return _parts(vars(whole).get("data"))
    return list(whole) if type(whole) in (list, tuple) else []


def counts_its_calls(function: FunctionType) -> bool:
    """Whether a function that loads data goes by a count that it keeps from call to call.

    A count that is only printed does not matter.
    """
    scope = scope_of(function, None)
    nodes = own_nodes(scope.owner) if scope else []
    shared = (each.names for each in nodes if isinstance(each, (ast.Global, ast.Nonlocal)))
    lasting = {"self"}.union(*shared)
    counts = {
        word(each.target)
        for each in nodes
        if isinstance(each, ast.AugAssign) and isinstance(each.value, ast.Constant)
        if not isinstance(each.target, ast.Subscript) and root_name(each.target) in lasting
    }
    return any(mentions(each, counts) for node in nodes for each in _deciding_parts(node))


def _deciding_parts(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.If):
        only_calls = all(isinstance(each, ast.Expr) for each in (*node.body, *node.orelse))
        return [] if only_calls else [node.test]
    stores = isinstance(node, (ast.Assign, ast.AugAssign, ast.Return))
    return [node.value] if stores and node.value else []  # type: ignore[attr-defined]


def dealt_by(loop: Any, scope: CodeMoment) -> set[str]:
    """The plain values that a loop takes beside its batch, as `key` from `zip(loader, plan)`."""
    calls = ast.walk(loop.iter) if isinstance(loop, ast.For) else ()
    if not any(isinstance(each, ast.Call) and called_name(each) == "zip" for each in calls):
        return set()
    return {word(each) for each in ast.walk(loop.target) if type(scope.peek(each)) in _PLAIN}


def _following_the_step(repeated: Any, scope: CodeMoment, drawing: set[str]) -> set[str]:
    """The variables that count steps or come from a `drawing` function, and those made of them.

    What counts the turns of a loop inside `repeated` is not among them.
    """
    owner = repeated if isinstance(repeated, FUNCTIONS) else owner_of(repeated)
    nodes = own_nodes(repeated)
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    turns = (node.target for node in nodes if isinstance(node, (ast.For, ast.comprehension)))
    inner = {word(each) for target in turns for each in ast.walk(target)}
    inner |= {word(each) for node in assignments for each in node.targets}
    names = (counters_of(owner) - inner) | drawing | dealt_by(repeated, scope)
    names |= _handed_over(repeated, scope) | _kept_in_objects(module_of(owner))
    for statement in sorted(assignments, key=lambda each: each.lineno):
        targets = [part for each in targets_of(statement) for part in getattr(each, "elts", [each])]
        plain = {word(each) for each in targets if type(scope.peek(each)) in _PLAIN}
        names |= plain if mentions(statement.value, names) else set()
    tensors = {word(node) for node in nodes if isinstance(scope.peek(node), Tensor)}
    return computed_from(repeated, names) - tensors - {""}


def _handed_over(function: Any, scope: CodeMoment) -> set[str]:
    """The parameters to which a call in the same file gives arithmetic on a count."""
    parameters = function.args.args if isinstance(function, FUNCTIONS) else ()
    return {
        each.arg
        for each in parameters
        for caller, _, given in arguments_for(each, function, scope)
        if type(scope.names.get(each.arg)) in _PLAIN and mentions(given, counters_of(caller.owner))
    }


@functools.lru_cache(maxsize=256)
def _kept_in_objects(module: ast.AST) -> set[str]:
    """The attributes that some function sets from a count, as in `self.stage = step // 500`."""
    return {
        target.attr
        for node in ast.walk(module)
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Attribute) and mentions(node.value, counters_of(owner_of(node)))
    }
