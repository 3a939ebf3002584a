"""Keeps each step's loss and largest gradient, without ever waiting for the device.

A number on a device is read late. Under `watch` it is copied to host memory, which can be looked at
whenever it suits, even after the device has died.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import torch_compat
from .pinned_memory import ALIGNMENT, CopyRing, allocate

SLOTS = 1024
RING_BYTES = 2**20
_is_on_host = operator.attrgetter("is_cpu")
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
        self._ring = CopyRing(RING_BYTES)
        self._can_copy = True

    def add(self, step: int, name: Name, number: Tensor | float) -> StepReading:
        if isinstance(number, float) or number.is_cpu:
            value = number if isinstance(number, float) else number.item()
            reading = StepReading(step, name, lambda: value)
        elif self.outlast_device:
            reading = StepReading(step, name, self._copied(number.detach()))
        else:
            reading = StepReading(step, name, functools.cache(number.detach().clone().item))
        self.recent.append(reading)
        return reading

    def _copied(self, number: Tensor) -> Callable[[], float | None]:
        if not self._can_copy:
            return lambda: None
        self._can_copy = bool(self._ring.devices)  # for good, if the first copy raises
        copy = self._ring.add(number.float())
        self._can_copy = True
        return lambda: copy.tensor.item() if self._ring.holds(copy) else None

    def landed(self) -> list[tuple[int, Name, float]]:
        """The step, name and value of each reading that can be had, oldest first."""
        values = ((each.step, each.name, each.read()) for each in list(self.recent))
        return [(step, name, value) for step, name, value in values if value is not None]


def largest_magnitude(tensors: list[Tensor]) -> Tensor | float:
    """The largest absolute value in dense tensors, or NaN if any is. A 2-norm could overflow.

    It is a tensor where they are on a device, so that nothing waits for it.
    """
    if all(map(_is_on_host, tensors)):  # where the norm below takes thirty times as long
        ends = itertools.chain.from_iterable(map(Tensor.aminmax, tensors))
        sizes: list[float] = list(map(abs, map(Tensor.item, ends)))
        return math.nan if math.isnan(sum(sizes)) else max(sizes)
    with torch.no_grad():
        norms = torch_compat.foreach_norm(tensors, math.inf)
        try:
            return torch.stack(norms).max()
        except RuntimeError:  # the model is spread over several devices
            device = next(each.device for each in norms if not each.is_cpu)
            return torch.stack([each.to(device, non_blocking=True) for each in norms]).max()


class WeightsCopy(NamedTuple):
    step: int  # the one that used them
    tensors: list[Tensor]


class HostWeights:
    """Copies of a device's weights on the host, made with no wait, for `watch --keep-weights`.

    There are two. The newer one may hold the very update that went wrong, so the older one is not
    written over until the newer is seen to have landed, and to be finite. In a job that waits for
    the device at each step, that is so by the next update. In any other, some updates get no copy.
    """

    def __init__(self, weights: list[Tensor], readings: Readings) -> None:
        self._readings = readings
        self._next, self._spare = _host_tensors(weights), _host_tensors(weights)
        self._good: WeightsCopy | None = None
        self._pending: StepReading | None = None  # of the weights on their way to `_next`

    def fits(self, weights: list[Tensor]) -> bool:
        """False once another optimizer has taken its first step."""
        return len(weights) == len(self._next)

    def copy(self, step: int, weights: list[Tensor]) -> None:
        self.latest_good()
        if self._pending is None:
            for kept, weight in zip(self._next, weights):
                kept.copy_(weight.detach(), non_blocking=True)
            self._pending = self._readings.add(step, "largest_weight", largest_magnitude(weights))

    def latest_good(self) -> WeightsCopy | None:
        if self._pending is not None and (value := self._pending.read()) is not None:
            if math.isfinite(value):
                self._good = WeightsCopy(self._pending.step, self._next)
                self._next, self._spare = self._spare, self._next
            self._pending = None
        return self._good


def _host_tensors(weights: list[Tensor]) -> list[Tensor]:
    sizes = (-(-weight.nbytes // ALIGNMENT) * ALIGNMENT for weight in weights)
    starts = list(itertools.accumulate(sizes, initial=0))
    memory = torch.frombuffer(allocate(starts[-1], weights[0].device, None), dtype=torch.uint8)
    return [
        memory[start : start + weight.nbytes].view(weight.dtype).view(weight.shape)
        for start, weight in zip(starts, weights)
    ]
