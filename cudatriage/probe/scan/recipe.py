"""A recipe: the ops that lead from a batch to some checked arguments, as plain data.

Say that a real step ran these lines on 8 rows of 20 tokens:

    labels = batch["stars"] - 1
    positions = torch.arange(batch["tokens"].size(1))
    cross_entropy(model(batch["tokens"], positions), labels)

The recipe keeps `sub` and `arange`, with the checks that their results met, and nothing that
touches a weight. The 20 given to `arange` was a plain number by then. It equals a size of the
batch, so it is kept as "the width of the tokens". That is a guess, and `learning.py` tests it.

`cutting.py` makes recipes from the op log. This module runs one on another batch, on the host.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Union

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..history.op_log import OpSite
from ..history.op_traits import as_call, outputs_of, traits
from ..tensors import Path, map_arguments
from ..torch_compat import Op

# Which sizes follow the batch. A slice's end may be a fixed truncation, so it is the least sure.
LITERAL, MOST_SIZES, ALL_SIZES = range(3)
Fields = dict[Path, Tensor]
_KEEP_THE_ORDER = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach")
RunOp = Callable[[Op, tuple[Any, ...], dict[str, Any], OpSite], Any]


@dataclass(frozen=True)
class Input:
    """A field of the batch."""

    path: Path


@dataclass(eq=False)
class Constant:
    """A tensor that is the same for every batch."""

    tensor: Tensor | None = None  # None while the log has not shown it as it first was


@dataclass(frozen=True)
class StepOutput:
    """What an earlier step made."""

    step: int
    position: int


Value = Union[Input, Constant, StepOutput]


@dataclass(frozen=True)
class Size:
    """A number that was a size of one of the batch's tensors, give or take `offset`."""

    literal: int
    of: Value
    dims: tuple[int, ...] | None  # whose product it is; None for the value, as in `int(x.max())`
    offset: int = 0
    level: int = MOST_SIZES


@dataclass(frozen=True, eq=False)
class Step:
    """One op."""

    serial: int
    op: str  # such as "aten.sub.Tensor"
    arguments: dict[str, Any]  # by name, with a Value for each tensor
    needs: frozenset[int]  # the steps that made its inputs, or last wrote to them
    writes: bool  # in place
    site: OpSite
    length: int | None = None  # for one that takes a piece: of the dimension that it was cut from


@dataclass(frozen=True)
class Supply:
    """The values that `masked_scatter` has for a mask's places, as a multiple of a field's size.

    They come from the weights, but an image always gives the same number of features. That is a
    guess too, and `learning.py` tests it.
    """

    path: Path
    values_for_an_element: Fraction
    places_for_an_element: int  # of the mask, which may be broadcast
    # The mask repeats along its last dimension. That is the model's width, so it is not replayed:
    # it may equal a size of the batch by chance.
    is_repeated: bool
    is_least: bool = False  # torch lets values go unused, but a library's own check may not

    def applied_to(self, mask: Tensor, fields: Fields) -> Requirement:
        values = int(fields[self.path].numel() * self.values_for_an_element)
        places = (mask[..., 0] if self.is_repeated else mask).sum() * self.places_for_an_element
        bad = places < values if self.is_least else places > values
        needs = f"at {'least' if self.is_least else 'most'} {values}, the number of values to place"
        return Requirement("mask", mask, bad, needs, "size-mismatch", 0, values, total=places)


@dataclass(frozen=True, eq=False)
class Argument:
    """How one checked argument is made, and what its op needs of it."""

    serial: int  # it is read once the steps up to this one have run
    value: Value
    needs: frozenset[int]
    steps: tuple[Step, ...]  # all that lead to it
    reads: frozenset[Path]  # the fields whose values, and not just whose sizes, play a part
    rule: Requirement | None = None  # a range, on an empty tensor; None for "finite values"
    limit: Size | None = None  # where the limit follows the batch, as a graph's node count does
    allows_a_mask: bool = False  # so -inf counts as finite
    supply: Supply | None = None  # in place of a `rule`, where two fields must agree

    def applied_to(self, tensor: Tensor, limit: int | None) -> Requirement:
        rule = self.rule
        if rule is None:
            return finite(tensor, self.allows_a_mask)
        if rule.limit is None:
            return Requirement.between(rule.argument, tensor, rule.low or 0, rule.high, rule.family)
        limit, wraps = rule.limit if limit is None else limit, (rule.low or 0) < 0
        return Requirement.index(
            rule.argument, tensor, limit, rule.family, wraps=wraps, ignored=rule.ignored
        )


def finite(tensor: Tensor, allows_a_mask: bool) -> Requirement:
    if tensor.sum().isfinite():  # many times quicker than testing each element
        bad = torch.zeros((), dtype=torch.bool, device=tensor.device).expand(tensor.shape)
    else:
        bad = tensor.isnan() | (tensor.isposinf() if allows_a_mask else tensor.isinf())
    return Requirement("input", tensor, bad, "finite values")


class Recipe:
    """Some arguments that were cut from one batch's ops. They may share steps."""

    def __init__(self, arguments: Sequence[Argument], level: int) -> None:
        self.arguments, self._level = arguments, level
        steps = {step for each in arguments for step in each.steps}
        self._writes = any(step.writes for step in steps)
        program: list[Step | Argument] = [*steps, *arguments]
        self._program = sorted(program, key=lambda each: each.serial)
        self._pieces = _pieces_of_loops(steps)
        self.missed_a_part = False  # of the latest batch, as the job's loop would have gone on

    def run(self, fields: Fields, run_op: RunOp | None = None) -> list[Requirement | None]:
        """Make each argument from this batch, with its requirement. None where an op failed.

        `fields` are left as they were, unless the ops are given to a `run_op`, such as a tracer's.
        """
        replay = _Replay(fields, self._level, self._writes, run_op)
        found: dict[Argument, Requirement] = {}
        for each in self._program:
            try:
                if not replay.outputs.keys() >= each.needs:
                    continue
                if isinstance(each, Step):
                    replay.take(each)
                else:
                    found[each] = replay.requirement(each)
            except (LookupError, RuntimeError):  # a bad index, or a batch of another shape
                continue
        self.missed_a_part = any(map(replay.is_longer, self._pieces))
        return [found.get(each) for each in self.arguments]

    def keeps_rows_apart(self, fields: Fields) -> bool:
        """Whether each sample of a stacked batch decides its own share of every checked value.

        `labels - 1` keeps them apart, and `labels - labels.min()` does not. Where this holds, many
        batches can be checked as one, and the place of a bad element names its sample.
        """
        arguments = self.arguments
        steps = (step for each in arguments if each.reads for step in each.steps)
        if any(each.limit or each.supply for each in arguments) or not all(map(_by_row, steps)):
            return False
        if not all(each.dim() for each in fields.values()):
            return False
        one, two = (
            self.run({path: torch.cat([each[:1]] * rows) for path, each in fields.items()})
            for rows in (1, 2)
        )
        for argument, single, double in zip(arguments, one, two):
            if single is None or double is None:
                return False
            if argument.reads and double.tensor.numel() != 2 * single.tensor.numel():
                return False
            if not argument.reads and not double.tensor.unique().equal(single.tensor.unique()):
                return False
        return True


def _pieces_of_loops(steps: set[Step]) -> list[Step]:
    """The steps by which the job goes through a tensor piece by piece, as in `ids[:, t]`.

    A recipe has only as many pieces as its real step had, which is too few for a longer batch.
    """
    by_place = collections.defaultdict(list)
    for step in (each for each in steps if each.length is not None):
        by_place[step.op, step.site.file, step.site.line, step.site.library].append(step)
    return [
        alike[0]
        for (op, *_), alike in by_place.items()
        if len(alike) > 2 or "split" in op or "unbind" in op
        if not any(each.arguments.get("end", 0) is None for each in alike)  # which takes the rest
    ]


def _by_row(step: Step) -> bool:
    """Whether an op leaves every element among those of its own row."""
    kind = traits(op_named(step.op))
    if kind.name in ("slice", "select"):
        return bool(step.arguments.get("dim", 0) > 0)
    return kind.elementwise or kind.name in _KEEP_THE_ORDER


class _Replay:
    def __init__(self, fields: Fields, level: int, writes: bool, run_op: RunOp | None) -> None:
        self.outputs: dict[int, list[Tensor]] = {}
        self._fields, self._level, self._writes, self._run_op = fields, level, writes, run_op
        self._inputs: dict[Value, Tensor] = {}

    def take(self, step: Step) -> None:
        op, given = op_named(step.op), map_arguments(self._value, (), step.arguments)[1]
        end = step.arguments.get("end")
        # Only the slice of a stored tensor has an end of this level.
        if step.op == "aten.slice.Tensor" and isinstance(end, Size) and end.level == MOST_SIZES:
            given["self"] = _lengthened(given["self"], given["end"])
        args, kwargs = as_call(op, given)
        result = self._run_op(op, args, kwargs, step.site) if self._run_op else op(*args, **kwargs)
        self.outputs[step.serial] = outputs_of(op, given, result)

    def is_longer(self, step: Step) -> bool:
        """Whether the step had more to cut its piece from than the real step had."""
        if step.serial not in self.outputs:
            return False
        whole = self._value(step.arguments["self"])
        return bool(whole.size(step.arguments.get("dim", 0)) > step.length)

    def requirement(self, argument: Argument) -> Requirement:
        tensor = self._value(argument.value)
        if self._writes and not self._run_op:
            tensor = tensor.clone()
        if argument.supply:
            return argument.supply.applied_to(tensor, self._fields)
        return argument.applied_to(tensor, self._value(argument.limit))

    def _value(self, value: Any) -> Any:
        if isinstance(value, StepOutput):
            return self.outputs[value.step][value.position]
        if isinstance(value, (Input, Constant)):
            return self._input(value)
        if not isinstance(value, Size):
            return value
        if value.level > self._level:
            return value.literal
        tensor = self._value(value.of)
        size = tensor if value.dims is None else math.prod(map(tensor.size, value.dims))
        return int(size) + value.offset

    def _input(self, value: Input | Constant) -> Tensor:
        if value not in self._inputs:
            tensor = self._fields[value.path] if isinstance(value, Input) else value.tensor
            assert tensor is not None
            must_copy = self._writes and (isinstance(value, Constant) or not self._run_op)
            self._inputs[value] = tensor.clone() if must_copy else tensor
        return self._inputs[value]


@functools.cache
def op_named(name: str) -> Op:
    return operator.attrgetter(name)(torch.ops)


def _lengthened(positions: Tensor, end: int) -> Tensor:
    """Continue a stored 0, 1, 2... up to `end`. Any other tensor is given back as it is.

    A model that slices such a table would get too few positions, which hides an overlong row.
    """
    size = positions.numel()
    if end <= size or positions.is_floating_point():
        return positions
    if not torch.equal(positions.flatten().long(), torch.arange(size, device="cpu")):
        return positions
    return torch.arange(end, device="cpu").view(*positions.shape[:-1], end)
