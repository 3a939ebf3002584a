"""Turns a bad call into a finding: its element, its line, its step and its batch."""

from __future__ import annotations

import dataclasses
import dis
import re
import traceback
from typing import Any

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..context.names import module_path, running_modules, variable_name
from ..context.stack import LiveFrames, describe, failed_stack, is_user
from ..protocol import identity
from ..protocol.identity import rank_and_world_size
from ..protocol.pinpoint import Frame, Pinpoint
from ..protocol.records import Finding, Measurements
from ..tensors import dtype_name, first_true, number, on_host
from .steps_and_batches import RecentBatches, StepCount

_BAD_SUBSCRIPT = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")
_SUBSCRIPTS = {"BINARY_SUBSCR": "__getitem__", "STORE_SUBSCR": "__setitem__"}


class Describer:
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
        found = _pinpoint(
            public.rstrip("_"),
            need,
            variable=variable_name(tensor, user_frame) if user_frame else None,
            shape=tuple(shape),
            dtype=dtype_name(tensor.dtype),
            index=index,
            value=number(values[index].item()),
            bad_count=int(bad.sum()),
        )
        facts = _measured(values, bad, index)
        facts.ignored = need.ignored
        return self._finding(need.family, found, facts, stack, list(map(describe, stack)), values)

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
        return self._finding(need.family, _pinpoint(op, need, value=value), facts, stack, frames)

    def _finding(
        self,
        family: Any,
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
            rank=rank_and_world_size()[0],
            host=identity.host(),
        )
        held = [value for frame in filter(is_user, stack) for value in frame.f_locals.values()]
        found = self._batches.add_samples(found, values, held)
        facts.arrived_value = found.value if found.arrived_bad else None
        element = f"{found.variable or found.argument}{list(found.index) if found.index else ''}"
        message = f"{element} is {found.value}, but {found.op} needs {found.requirement}"
        return Finding(family, found, message, tuple(reversed(frames)), facts)


def _pinpoint(op: str, need: Requirement, **element: Any) -> Pinpoint:
    return Pinpoint(
        op=op,
        argument=need.argument,
        limit=need.limit,
        valid_min=need.low,
        valid_max=need.high,
        requirement=need.needs,
        **element,
    )


def _measured(values: Tensor, bad: Tensor, index: tuple[int, ...]) -> Measurements:
    is_finite = torch.isfinite(values)
    finite, wrong = (values[mask].unique().tolist() for mask in (is_finite, is_finite & bad))
    facts = Measurements(distinct=len(finite), distinct_bad=len(wrong))
    facts.min, facts.max = min(finite, default=None), max(finite, default=None)
    facts.bad_max = max(wrong, default=None)
    for dim, at in enumerate(index if not values.is_floating_point() else ()):
        along: Any = (*index[:dim], slice(max(0, at - 4), at + 5), *index[dim + 1 :])
        run = values[along].tolist()
        facts.consecutive |= len(run) > 4 and run == list(range(run[0], run[0] + len(run)))
    return facts
