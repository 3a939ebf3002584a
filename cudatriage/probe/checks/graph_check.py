"""Checks a compiled graph on the host, by running only its integer ops.

Every float is replaced by a meta tensor, which has a shape and no values. In

    target = grade - 1                      run on a copy of `grade`
    logits = linear(scan, weight)           not run: the graph gives its shape, [12, 5]
    loss = cross_entropy(logits, target)    checked: `target` must be below 5

Integers that are made from floats, by chance or by code that is not torch's are meta tensors too.
A lookup by one of those cannot be checked, and is only listed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .. import torch_compat
from ..hooks.graphs import INTEGERS, Graph, GraphNode, Outline
from ..hooks.ops import overloads
from ..tensors import map_arguments, tensors_in
from ..torch_compat import Op
from .checker import OpRules, broken
from .op_rules import CHECKS
from .requirement import Requirement
from .violation import Call

RunOp = Callable[[GraphNode, Op, tuple[Any, ...], dict[str, Any]], Any]
_HOST, _META = torch.device("cpu"), torch.device("meta")
_PURE_PACKAGES = ("torch", "_operator", "builtins", "math")
_UNKNOWN = object()  # in place of a number that only the floats could tell


class BadLookup(Exception):
    def __init__(self, node: GraphNode, call: Call, need: Requirement) -> None:
        self.node, self.call, self.need = node, call, need


class Unchecked(NamedTuple):
    """A lookup whose index is not known."""

    node: GraphNode
    op: str
    needs: str


@functools.cache
def rules_by_op() -> dict[Op, OpRules]:
    """The built-in rules, for judging a call that does not go through the dispatcher."""
    named = ((check, name) for check in CHECKS for name in check.ops)
    return {op: OpRules(op, check) for check, name in named for op in overloads(name)}


class GraphCheck(torch_compat.DispatchMode):  # type: ignore[misc]
    """One run of one graph. `run_op` runs each op whose values are known, and may trace it."""

    def __init__(self, graph: Graph, run_op: RunOp | None = None) -> None:
        super().__init__()
        self.unchecked: list[Unchecked] = []
        self._graph, self._run_op, self._node = graph, run_op, graph.nodes[0]
        self._sizes: dict[Any, int] = {}  # by symbol
        self._overwritten: dict[int, Tensor] = {}  # with unknown values, by storage
        self._bad: BadLookup | None = None

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Give the known integer outputs, or raise BadLookup.

        An input is a number, a tensor on the host, or the shape of a tensor that was not kept.
        """
        values = []
        for node, value in zip(self._graph.inputs, inputs):
            is_tensor = isinstance(node.result, Outline)
            sizes = getattr(value, "shape", value) if is_tensor else [value]
            formulas = node.result.shape if is_tensor else [node.result]
            for formula, size in zip(formulas, sizes or ()):
                if getattr(formula, "is_Symbol", False) and isinstance(size, int):
                    self._sizes[formula] = size
            values.append(value if isinstance(value, (Tensor, int)) else _UNKNOWN)
        with torch.no_grad(), torch_compat.below_autograd():
            outputs = self._run_graph(self._graph, values)
        return list(filter(self._is_known, tensors_in(tuple(outputs or ()), {})))

    def _run_graph(self, graph: Graph, inputs: Sequence[Any]) -> Any:
        known = {node: value for node, value in zip(graph.inputs, inputs) if value is not _UNKNOWN}

        def value_of(item: Any) -> Any:
            if not isinstance(item, GraphNode):
                return item
            if item.kind == "get_attr" and item.target is not None:
                return item.target
            return known[item] if item in known else self._stand_in(item.result)

        for node in graph.nodes:
            is_call = node.kind.startswith("call_")
            if node.kind == "output" or (is_call and (node.reads_integers or node.has_integers)):
                args, kwargs = (map_aggregate(each, value_of) for each in (node.args, node.kwargs))
                if node.kind == "output":
                    return args[0]
                try:
                    known[node] = self._call(node, args, dict(kwargs))
                except Exception:  # it needs a float's value, or is not to be run here
                    map_aggregate((args, kwargs), self._forget)  # which it may have written to
                if self._bad is not None:
                    raise self._bad
        return None

    def _call(self, node: GraphNode, args: Any, kwargs: dict[str, Any]) -> Any:
        function, self._node = node.target, node
        if getattr(function, "__name__", "") == "tag_activation_checkpoint":
            return self._run_graph(args[0], args[1:])
        if node.kind == "call_method":
            function, args = getattr(args[0], function), args[1:]
        elif not _is_torch_own(function):
            raise NotImplementedError
        with self:
            return (function.forward if node.kind == "call_module" else function)(*args, **kwargs)

    def _stand_in(self, result: Any) -> Any:
        if isinstance(result, Outline):
            shape = [self._stand_in(size) for size in result.shape]
            return _UNKNOWN if _UNKNOWN in shape else _meta(shape, result.dtype)
        if isinstance(result, (list, tuple)):
            return tuple(map(self._stand_in, result))
        if hasattr(result, "free_symbols"):
            is_known = result.free_symbols <= self._sizes.keys()
            return int(result.subs(self._sizes)) if is_known else _UNKNOWN
        return _UNKNOWN if result is None else result

    def _forget(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_cpu:
            self._overwritten[_storage(value)] = value

    def _is_known(self, tensor: Tensor) -> bool:
        is_integer = tensor.is_cpu and tensor.dtype in INTEGERS
        return is_integer and _storage(tensor) not in self._overwritten

    def _masked(self, value: Any) -> Any:
        if isinstance(value, Tensor) and not self._is_known(value):
            return _hollow(value)
        return _HOST if isinstance(value, torch.device) and value != _META else value

    def __torch_dispatch__(
        self, op: Op, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_arguments(self._masked, args, kwargs or {})
        if op in rules_by_op() and not self._node.is_dead:
            self._check(rules_by_op()[op], args, kwargs)
        if op.namespace == "aten" and torch_compat.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        is_made_up = torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name()
        is_known = not any(tensor.is_meta for tensor in tensors_in(args, kwargs))
        if is_known and op.namespace == "aten" and not is_made_up:
            run = self._run_op
            return run(self._node, op, args, kwargs) if run else op(*args, **kwargs)
        parameters = torch_compat.schema(op).arguments
        given = {**dict(zip((each.name for each in parameters), args)), **kwargs}
        for each in parameters:
            if each.alias_info is not None and each.alias_info.is_write:
                map_aggregate(given.get(each.name), self._forget)
        if op.namespace != "aten" or is_made_up:
            raise NotImplementedError
        args, kwargs = map_arguments(_hollow, args, kwargs)
        return op(*args, **kwargs)

    def _check(self, rules: OpRules, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for need in rules.requirements(args, kwargs):
            if need.tensor.is_meta or (not need.is_plain_range and need.bad.is_meta):
                is_listed = any(each.node is self._node for each in self.unchecked)
                if need.limit is not None and not is_listed:
                    self.unchecked.append(Unchecked(self._node, rules.name, need.needs))
                continue
            wraps = self._graph.is_inductor and torch_compat.inductor_wraps(rules.name, need.family)
            if wraps and need.limit is not None and need.is_plain_range:
                need = need.marking(None, low=-need.limit)
            if broken([need]):
                self._bad = BadLookup(self._node, Call(rules.name, args, kwargs, rules.op), need)
                raise self._bad


def _is_torch_own(function: Any) -> bool:
    """Whether all that it does is to call ops, which the mode then sees."""
    if isinstance(function, torch_compat.HigherOrderOperator):
        return False
    module = getattr(function, "__module__", None) or ""
    return module.partition(".")[0] in _PURE_PACKAGES and "distributed" not in module


def _storage(tensor: Tensor) -> int:
    return int(torch_compat.storage_id(tensor.untyped_storage()))


def _meta(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=_META)


def _hollow(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_meta:
        return _meta(value.shape, value.dtype)
    return _META if isinstance(value, torch.device) else value
