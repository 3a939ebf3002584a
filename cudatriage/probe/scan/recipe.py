"""The ops that lead from a batch to a checked argument, and running them on another batch.

Say that a real step ran these lines on 8 rows of 20 tokens:

    labels = batch["stars"] - 1
    positions = torch.arange(batch["tokens"].size(1))
    cross_entropy(model(batch["tokens"], positions), labels)

The recipe keeps `sub` and `arange`, with the checks that their results met, and nothing that
touches a weight. The 20 given to `arange` was a plain number by then. It equals a size of the
batch, so it is kept as "the width of the tokens". That is a guess, and `learning.py` tests it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..history.field_ranges import field_kind
from ..history.op_log import OpSite
from ..tensors import Path
from ..torch_compat import Op

# Which sizes follow the batch. A slice's end may be a fixed truncation, so it is the least sure.
LITERAL, MOST_SIZES, ALL_SIZES = range(3)
Fields = dict[Path, Tensor]


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    batch: Any = None  # the recording whose fields it comes from, if any
    fields: frozenset[Path] = frozenset()
    last_write: Step | None = None
    # The fields whose own values it holds, each with its recording, even if weights chose them.
    carried: frozenset[tuple[Any, Path]] = frozenset()
    is_opaque: bool = False  # it depends on weights or on chance, so it cannot be replayed


@dataclass(eq=False)
class Node:
    """A tensor: a field of the batch, a constant, or a step's output."""

    memory: Memory
    path: Path | None = None
    constant: Tensor | None = None
    step: Step | None = None
    position: int = 0


class Size(NamedTuple):
    """A number that was a size of one of the batch's tensors, give or take `offset`."""

    literal: int
    node: Node
    dims: tuple[int, ...] | None  # whose product it is; None for the value, as in `int(x.max())`
    offset: int = 0
    level: int = MOST_SIZES


@dataclass(eq=False)
class Step:
    serial: int
    op: Op
    args: Any  # with a Node for each tensor
    kwargs: dict[str, Any]
    needs: list[Step]  # those that made its inputs, or last wrote to them
    site: OpSite


@dataclass(eq=False)
class LearnedCheck:
    serial: int
    key: tuple[Any, ...]  # the same in every step
    op: str
    need: Requirement  # as it was in the recorded step
    site: CallSite
    node: Node | None = None  # None where it cannot be replayed
    fields: frozenset[Path] = frozenset()
    limit: Size | None = None
    needs: list[Step] = field(default_factory=list)
    is_soft: bool = False  # a NaN here may be masked further on
    carried: frozenset[Path] = frozenset()
    is_from_python: bool = False  # no recorded op leads to it from a batch or from weights

    @property
    def signature(self) -> tuple[Any, ...]:
        """Tells a check that the scan knows from a new one: its place, and the fields it gets."""
        place = None if self.need.low is None else self.key[:-1]
        return place, frozenset(map(field_kind, self.fields if self.node else self.carried))

    def applied_to(self, tensor: Tensor, limit: int | None) -> Requirement:
        need = self.need
        if limit is not None:
            wraps = (need.low or 0) < 0
            return Requirement.index(
                need.argument, tensor, limit, need.family, wraps=wraps, ignored=need.ignored
            )
        if need.low is not None:
            return Requirement.between(need.argument, tensor, need.low, need.high, need.family)
        return finite(tensor, self.is_soft)


def finite(tensor: Tensor, allows_a_mask: bool) -> Requirement:
    if tensor.sum().isfinite():  # many times quicker than testing each element
        bad = torch.zeros((), dtype=torch.bool, device=tensor.device).expand(tensor.shape)
    else:
        bad = tensor.isnan() | (tensor.isposinf() if allows_a_mask else tensor.isinf())
    return Requirement("input", tensor, bad, "finite values")


def steps_behind(*nodes: Node) -> list[Step]:
    return [step for node in nodes for step in (node.step, node.memory.last_write) if step]


def fields_read(*checks: LearnedCheck) -> set[Path]:
    """Those whose values, and not just whose sizes, play a part in these checks."""
    seen: set[Node] = set()
    pending: list[Any] = [[check.node, check.limit] for check in checks]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, Size) and value.dims is None:
            pending.append(value.node)
        elif isinstance(value, Node) and value not in seen:
            seen.add(value)
            pending += ([*step.args, *step.kwargs.values()] for step in steps_behind(value))
    return {node.path for node in seen if node.path is not None}


class Recipe:
    def __init__(self, checks: list[LearnedCheck], level: int) -> None:
        self.checks, self._level = checks, level
        steps, pending = set(), [step for check in checks for step in check.needs]
        while pending:
            step = pending.pop()
            if step not in steps:
                steps.add(step)
                pending += step.needs
        program: list[Step | LearnedCheck] = [*steps, *checks]
        self._program = sorted(program, key=lambda each: each.serial)

    def run(
        self, fields: Fields, call: Callable[[Step, Any, Any], Any] | None = None
    ) -> list[Requirement | None]:
        """For each check, what it needs of this batch. None where an op on the way failed."""
        replay = _Replay(fields, self._level, copies=call is None)
        found: dict[LearnedCheck, Requirement] = {}
        for each in self._program:
            try:
                if isinstance(each, Step):
                    replay.take(each, call)
                else:
                    found[each] = replay.requirement(each)
            except (LookupError, RuntimeError):  # a bad index, or a batch of another shape
                continue
        return [found.get(check) for check in self.checks]


class _Replay:
    def __init__(self, fields: Fields, level: int, copies: bool) -> None:
        self._fields, self._level, self._copies = fields, level, copies
        self._inputs: dict[Node, Tensor] = {}
        self._outputs: dict[Step, Any] = {}

    def take(self, step: Step, call: Callable[[Step, Any, Any], Any] | None) -> None:
        self._require(step.needs)
        args = self._value(step.args)
        kwargs = {name: self._value(value) for name, value in step.kwargs.items()}
        if step.op is torch.ops.aten.slice.Tensor and isinstance(step.args[-1], Size):
            args[0] = _lengthened(step.args[0], args[0], args[-1])
        result = call(step, args, kwargs) if call else step.op(*args, **kwargs)
        self._outputs[step] = result if isinstance(result, (list, tuple)) else (result,)

    def requirement(self, check: LearnedCheck) -> Requirement:
        assert check.node is not None
        self._require(check.needs)
        tensor = self._value(check.node)
        if check.node.memory.last_write and self._copies:
            tensor = tensor.clone()
        return check.applied_to(tensor, self._value(check.limit or check.need.limit))

    def _require(self, steps: list[Step]) -> None:
        if not all(step in self._outputs for step in steps):
            raise LookupError("an earlier step failed")

    def _value(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self._outputs[value.step][value.position] if value.step else self._input(value)
        if isinstance(value, Size):
            if value.level > self._level:
                return value.literal
            tensor = self._value(value.node)
            size = tensor if value.dims is None else math.prod(map(tensor.size, value.dims))
            return int(size) + value.offset
        return [self._value(item) for item in value] if isinstance(value, list) else value

    def _input(self, node: Node) -> Tensor:
        if node not in self._inputs:
            tensor = node.constant if node.path is None else self._fields[node.path]
            assert tensor is not None
            must_copy = node.memory.last_write and (self._copies or node.path is None)
            self._inputs[node] = tensor.clone() if must_copy else tensor
        return self._inputs[node]


def _lengthened(node: Node, positions: Tensor, end: int) -> Tensor:
    """BERT slices a stored 0, 1, 2... which would stop short, and hide a row that is too long."""
    size = positions.numel()
    if node.memory.batch is not None or end <= size or positions.is_floating_point():
        return positions
    if not torch.equal(positions.flatten().long(), torch.arange(size, device="cpu")):
        return positions
    return torch.arange(end, device="cpu").view(*positions.shape[:-1], end)
