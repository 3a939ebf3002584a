"""Keeps each step's loss and largest gradient, without ever waiting for the device.

A number on a device is read late. Under `watch` it is copied to a marked slot of host memory, which
can be looked at whenever it suits, even after the device has died. A slot that still has its mark
has not been reached yet.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from .pinned_memory import allocate

SLOTS = 1024
FEW_ELEMENTS = 2**17  # joining these takes less time than starting an op for each tensor
_FLOAT = struct.Struct("f")
_MARK = b"\xa5\x5a\xc3\xfc"  # a huge negative number, which no job will happen on
Name = Literal["loss", "largest_grad", "largest_weight"]


class StepReading(NamedTuple):
    step: int
    name: Name
    read: Callable[[], float | None]  # None until the device has got that far

    @property
    def is_bad(self) -> bool:
        value = self.read()
        return value is not None and not math.isfinite(value)


class Readings:
    def __init__(self) -> None:
        self.outlast_device = False  # or else a number stays on the device until it is read
        self.recent: collections.deque[StepReading] = collections.deque(maxlen=SLOTS)
        self._numbers = itertools.count()
        self._memory: Any = None
        self._slots: Tensor | None = None
        self._has_asked_for_memory = False

    def add(self, step: int, name: Name, number: Tensor) -> StepReading:
        if number.is_cpu:
            value = number.item()
            reading = StepReading(step, name, lambda: value)
        elif self.outlast_device:
            reading = StepReading(step, name, self._copied(number.detach()))
        else:
            reading = StepReading(step, name, functools.cache(number.detach().clone().item))
        self.recent.append(reading)
        return reading

    def _copied(self, number: Tensor) -> Callable[[], float | None]:
        if not self._has_asked_for_memory:
            self._has_asked_for_memory = True
            self._memory = allocate(SLOTS * _FLOAT.size, number.device, None)
            self._slots = torch.frombuffer(self._memory, dtype=torch.float32)
        if self._slots is None:
            return lambda: None
        slot = next(self._numbers) % SLOTS
        place = slice(slot * _FLOAT.size, (slot + 1) * _FLOAT.size)
        self._memory[place] = _MARK
        self._slots[slot].copy_(number.reshape(()).float(), non_blocking=True)

        def read() -> float | None:
            content = self._memory[place]
            return None if content == _MARK else float(_FLOAT.unpack(content)[0])

        return read

    def landed(self) -> list[tuple[int, Name, float]]:
        """The step, name and value of each reading that can be had, oldest first."""
        values = ((each.step, each.name, each.read()) for each in list(self.recent))
        return [(step, name, value) for step, name, value in values if value is not None]


def largest_magnitude(tensors: list[Tensor]) -> Tensor:
    """The largest absolute value in dense tensors, or NaN if any is. A 2-norm could overflow."""
    with torch.no_grad():
        if all(each.is_cpu for each in tensors) and sum(map(Tensor.numel, tensors)) <= FEW_ELEMENTS:
            return Tensor.max(torch_compat.flatten_tensors(tensors).abs())
        if tensors[0].is_cpu:  # where this norm takes thirty times as long
            ends = [end for each in tensors for end in torch.aminmax(each)]
        else:
            ends = torch_compat.foreach_norm(tensors, math.inf)
        try:
            return torch.stack(ends).abs().max()
        except RuntimeError:  # the model is spread over several devices
            device = next(end.device for end in ends if not end.is_cpu)
            return torch.stack([end.to(device, non_blocking=True) for end in ends]).abs().max()
