"""Follows a training loop on an old torch, and describes a bad call by its step and its batch."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import operator
import re
import traceback
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from .. import torch_compat
from ..checks.requirement import Requirement
from ..context.names import module_path, running_modules, variable_name
from ..context.stack import LiveFrames, describe, failed_stack, is_user
from ..explain.value_summary import measure
from ..hooks.events import Delivery, batch_delivered, pass_ended
from ..hooks.loaders import hook_loaders
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Dataset, Family, Frame, Pinpoint
from ..protocol.records import Finding, Measurements
from ..replacing import Function, replace_method
from ..tensors import dtype_name, equal, first_true, leaves, number, on_host

KEPT_BATCHES = 4
_IS_COUNTED = "cudatriage_counts"  # functools.wraps passes this on to torch's own wrappers
_BAD_SUBSCRIPT = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")
_SUBSCRIPTS = {"BINARY_SUBSCR": "__getitem__", "STORE_SUBSCR": "__setitem__"}


class StepCount:
    """Counts optimizer steps, in a torch that has no hook for them."""

    def __init__(self, on_step: Callable[[int], None]) -> None:
        self.completed = 0
        self._on_step = on_step
        self._is_stepping = False
        self._updated: set[int] = set()  # the weights that the latest step has reached

    def install(self) -> None:
        replace_method(Optimizer, "__init__", self._cover_class)

    def _cover_class(self, _init: Function, *args: Any, **options: Any) -> None:
        """Wrap `step` on the class, as a scheduler needs `optimizer.step` to be a method."""
        kind = type(args[0])
        if not hasattr(kind.step, _IS_COUNTED):
            setattr(replace_method(kind, "step", self._step), _IS_COUNTED, True)
        _init(*args, **options)

    def _step(self, _update: Function, *args: Any, **options: Any) -> Any:
        if self._is_stepping:  # one optimizer inside another
            return _update(*args, **options)
        self._is_stepping = True
        try:
            result = _update(*args, **options)
        finally:
            self._is_stepping = False
        groups = getattr(args[0], "param_groups", ())
        weights = {id(weight) for group in groups for weight in group["params"]}
        if self._updated and self._updated.isdisjoint(weights):
            self._updated |= weights  # a GAN's second optimizer joins the step of its first
        else:
            self._updated = weights
            self.completed += 1
            self._on_step(self.completed)
        return result


class KeptBatch(NamedTuple):
    dataset: type
    indices: tuple[int, ...] | None
    has_sample_rows: bool  # torch's own collate function made it
    fields: list[tuple[Tensor, int]]  # each with its count of writes when it was delivered

    def holds(self, values: Tensor) -> list[Tensor]:
        """Its fields that were delivered with these values."""
        intact = (field for field, n in self.fields if torch_compat.write_count(field) == n)
        return [field for field in intact if _have_same_values(field, values)]


class RecentBatches:
    """Tells which batch a failing call was working on.

    The latest need not be it: a prefetcher reads ahead, and a job may have two loaders. So a batch
    is named only where the job holds values that this batch had and no other.
    """

    def __init__(self) -> None:
        self._kept: collections.deque[KeptBatch] = collections.deque(maxlen=KEPT_BATCHES)

    def install(self) -> None:
        hook_loaders()
        batch_delivered.subscribe(self._keep)
        pass_ended.subscribe(lambda _: self._kept.clear())  # the loop's variables outlast the loop

    @tolerated("keep a batch")  # the job's own kinds of batch can raise anything
    def _keep(self, delivery: Delivery) -> None:
        loader, _, keys, data = delivery
        dataset, collate, is_batched = torch_compat.loader_parts(loader)
        indices = None
        if not isinstance(dataset, IterableDataset):
            with contextlib.suppress(TypeError):  # a sampler's keys need not be numbers
                indices = tuple(map(operator.index, keys if is_batched else [keys]))
        # To hold on to a tensor on the GPU would cost the job memory there.
        fields = [(t, torch_compat.write_count(t)) for _, t in leaves(data) if not t.is_cuda]
        is_stacked = is_batched and collate is torch_compat.default_collate
        self._kept.append(KeptBatch(type(dataset), indices, is_stacked, fields))

    def add_samples(self, found: Pinpoint, values: Tensor | None, held: list[Any]) -> Pinpoint:
        """`values` is the bad tensor, and `held` the variables of the job's frames."""
        own = self._only_holder(values) if values is not None else None
        plain = [value for value in held if isinstance(value, (Tensor, Mapping, list, tuple))]
        holders = (self._only_holder(t) for value in plain for _, t in leaves(value, depth=2))
        batches = [own] if own else list({id(b): b for b in holders if b}.values())
        if len(batches) != 1 or batches[0].indices is None:
            return found
        indices = batches[0].indices
        found = dataclasses.replace(found, batch=indices, dataset=_definition(batches[0].dataset))
        if own is None or values is None:
            return found
        sample = indices[0] if len(indices) == 1 else None
        if own.has_sample_rows and all(len(field) == len(indices) for field in own.holds(values)):
            position = 0
            for at, size in zip(found.index or (), values.shape):
                position = position * size + at
            sample = indices[position * len(indices) // values.numel()]
        return dataclasses.replace(found, arrived_bad=True, sample=sample)

    def _only_holder(self, values: Tensor) -> KeptBatch | None:
        holders = [batch for batch in list(self._kept) if batch.holds(values)]
        return holders[0] if len(holders) == 1 else None


def _definition(kind: type) -> Dataset:
    code = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    return Dataset(kind.__name__, code and code.co_filename, code and code.co_firstlineno)


def _have_same_values(field: Tensor, values: Tensor) -> bool:
    """Whether they hold the same numbers in the same order, whatever the dtype or the shape."""
    with tolerated("compare a batch's values"):  # such as a tensor that has no data
        if field.numel() == values.numel() > 0:
            return equal(field.reshape(-1), values.reshape(-1).double())
    return False


class Describer:
    """Turns a bad call into a finding: its element, its line, its step and its batch."""

    def __init__(self, steps: StepCount, batches: RecentBatches) -> None:
        self._steps, self._batches = steps, batches

    def violation(self, name: str, need: Requirement, stack: LiveFrames) -> Finding:
        public, shape = name, need.tensor.shape
        for frame in stack:
            if frame.f_globals.get("__name__") != "torch.nn.functional":
                break
            public = frame.f_code.co_name
            if public == "nll_loss":  # up to torch 1.8 it reshapes its target, and notes the shape
                shape = frame.f_locals.get("out_size", shape)
        tensor, user_frame = need.tensor.reshape(shape), next(filter(is_user, stack), None)
        values, bad = on_host(tensor), on_host(need.bad).reshape(shape)
        values = values.double() if values.is_floating_point() else values.long()
        index = first_true(bad)
        found = need.pinpoint(
            public.rstrip("_"),
            variable=variable_name(tensor, user_frame) if user_frame else None,
            shape=tuple(shape),
            dtype=dtype_name(tensor.dtype),
            index=index,
            value=number(values[index].item()),
            bad_count=int(bad.sum()),
        )
        facts = Measurements(ignored=need.ignored)
        measure(facts, values, bad, index)
        return self._finding(need, found, facts, stack, list(map(describe, stack)), values)

    def subscript(self, error: BaseException) -> Finding | None:
        """Describe a bad `x[i]`, which cannot be wrapped, from the CPU's own error message."""
        numbers, last = _BAD_SUBSCRIPT.fullmatch(str(error)), error.__traceback__
        if not numbers or last is None:
            return None
        stack, lines = failed_stack(error), dict(traceback.walk_tb(last))
        while last.tb_next is not None:
            last = last.tb_next
        op = _SUBSCRIPTS.get(dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]])
        if op is None:
            return None
        value, size = map(int, numbers.groups())
        need = Requirement.index("indices", torch.tensor(value), size, "tensor-index", wraps=True)
        frames = [describe(frame, lines[frame]) for frame in stack]
        facts = Measurements(raised="IndexError")
        return self._finding(need, need.pinpoint(op, value=value), facts, stack, frames)

    def _finding(
        self,
        need: Requirement,
        found: Pinpoint,
        facts: Measurements,
        stack: LiveFrames,
        frames: list[Frame],
        values: Tensor | None = None,
    ) -> Finding:
        facts.small_probe = facts.fatal = True
        facts.classes = tuple(type(module).__name__ for module in running_modules(stack))
        found = dataclasses.replace(
            found,
            site=next((frame for frame in frames if frame.user), None),
            module=module_path(stack),
            step=self._steps.completed,
        )
        held = [value for frame in filter(is_user, stack) for value in frame.f_locals.values()]
        found = self._batches.add_samples(found, values, held)
        facts.arrived_value = found.value if found.arrived_bad else None
        return Finding(
            cast(Family, need.family), found, need.describe(found), tuple(reversed(frames)), facts
        )
