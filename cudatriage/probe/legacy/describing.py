"""Turns a bad call into a finding: its element, its line, its step and its batch."""

from __future__ import annotations

import dataclasses
import dis
import linecache
import os
import re
import sysconfig
import traceback
from types import FrameType
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ..protocol import code_owner, identity
from ..protocol.pinpoint import Family, Frame, Pinpoint, as_number
from ..protocol.rank import rank_and_world_size
from ..protocol.records import Finding, Measurements
from .bounds import Bounds
from .recent_batches import RecentBatches
from .step_count import StepCount

Stack = List[Tuple[FrameType, int]]  # innermost first, each with its line

_PROBE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARIES = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (_PROBE, torch.__path__[0], *map(sysconfig.get_path, ("stdlib", "scripts")))
)
_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
_BAD_SUBSCRIPT = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")
_SUBSCRIPTS = {"BINARY_SUBSCR": "__getitem__", "STORE_SUBSCR": "__setitem__"}


class Describer:
    def __init__(self, steps: StepCount, batches: RecentBatches) -> None:
        self._steps, self._batches = steps, batches

    def violation(self, name: str, bounds: Bounds, stack: Stack) -> Finding:
        public, shape = name, bounds.tensor.shape
        for frame, _ in _without_probe(stack):
            if frame.f_globals.get("__name__") != "torch.nn.functional":
                break
            public = frame.f_code.co_name
            if public == "nll_loss":  # up to torch 1.8 it reshapes its target, and notes the shape
                shape = frame.f_locals.get("out_size", shape)
        values = bounds.tensor.detach().cpu().reshape(shape)
        values = values.double() if values.is_floating_point() else values.long()
        bad = bounds.bad_in(values)
        index = tuple(bad.nonzero(as_tuple=False)[0].tolist())
        found = Pinpoint(
            op=public.rstrip("_"),
            argument=bounds.argument,
            variable=_name_of(bounds.tensor, shape, stack),
            shape=tuple(shape),
            dtype=str(bounds.tensor.dtype).replace("torch.", ""),
            index=index,
            value=as_number(values[index].item()),
            bad_count=int(bad.sum()),
            limit=bounds.limit,
            valid_min=0,
            valid_max=bounds.high,
            requirement=f"0 to {bounds.high}",
        )
        facts = _measured(values, bad, index)
        facts.ignored = bounds.ignored
        return self._finding(bounds.family, found, facts, stack, values)

    def subscript(self, error: BaseException) -> Finding | None:
        """`x[i]` cannot be wrapped, but the CPU's own error gives the value and the size."""
        numbers, last = _BAD_SUBSCRIPT.fullmatch(str(error)), error.__traceback__
        if not numbers or last is None:
            return None
        stack = list(traceback.walk_tb(last))[::-1]
        while last.tb_next is not None:
            last = last.tb_next
        op = _SUBSCRIPTS.get(dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]])
        if op is None:
            return None
        value, size = map(int, numbers.groups())
        found = Pinpoint(
            op=op,
            argument="indices",
            value=value,
            limit=size,
            valid_min=-size,
            valid_max=size - 1,
            requirement=f"{-size} to {size - 1}",
        )
        return self._finding("tensor-index", found, Measurements(raised="IndexError"), stack)

    def _finding(
        self,
        family: Family,
        found: Pinpoint,
        facts: Measurements,
        stack: Stack,
        values: Tensor | None = None,
    ) -> Finding:
        stack = _without_probe(stack)
        frames = [_described(*each) for each in stack]
        modules = [frame.f_locals.get("self") for frame, _ in reversed(stack)]
        modules = [m for m in modules if isinstance(m, torch.nn.Module)]
        modules = list(dict.fromkeys(m for m in modules if not isinstance(m, _WRAPPERS)))
        facts.small_probe = facts.fatal = True
        facts.classes = tuple(type(module).__name__ for module in modules)
        found = dataclasses.replace(
            found,
            site=next((frame for frame in frames if frame.user), None),
            module=_path_of(modules),
            step=self._steps.completed,
            rank=rank_and_world_size()[0],
            host=identity.host(),
        )
        held = [value for frame, _ in stack for value in _variables(frame).values()]
        found = self._batches.add_samples(found, values, held)
        facts.arrived_value = found.value if found.arrived_bad else None
        element = f"{found.variable or found.argument}{list(found.index) if found.index else ''}"
        message = f"{element} is {found.value}, but {found.op} needs {found.requirement}"
        return Finding(family, found, message, tuple(reversed(frames)), facts)


def _without_probe(stack: Stack) -> Stack:
    return [each for each in stack if not each[0].f_code.co_filename.startswith(_PROBE)]


def is_users(file: str) -> bool:
    return code_owner.is_user_file(file if file[:1] == "<" else os.path.realpath(file), _LIBRARIES)


def _described(frame: FrameType, line: int) -> Frame:
    file = frame.f_code.co_filename
    code = linecache.getline(file, line).strip() or None
    return Frame(file, line, frame.f_code.co_name, code, is_users(file))


def _variables(frame: FrameType) -> dict[str, Any]:
    return dict(frame.f_locals) if is_users(frame.f_code.co_filename) else {}


def _name_of(tensor: Tensor, shape: torch.Size, stack: Stack) -> str | None:
    """What the deepest line of the user's calls it, where that line names it."""
    for frame, line in stack:
        described = _described(frame, line)
        if described.user:
            words = re.findall(r"(?<![.\w])\w+", described.code or "")
            variables = {**frame.f_globals, **frame.f_locals}
            return next((w for w in words if _is_same(variables.get(w), tensor, shape)), None)
    return None


def _is_same(value: object, tensor: Tensor, shape: torch.Size) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.shape != shape:
        return False
    is_reshaped = tensor.shape != shape and value.is_contiguous()
    return value is tensor or (is_reshaped and value.data_ptr() == tensor.data_ptr())


def _path_of(modules: list[Any]) -> str | None:
    """The innermost running module that is a part of the outermost."""
    paths = {id(part): path for path, part in modules[0].named_modules()} if modules else {}
    return next(filter(None, (paths.get(id(module)) for module in reversed(modules))), None)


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
