"""Copies of a device's weights on the host, made with no wait, for `watch --keep-weights`.

There are two. The newer one may hold the very update that went wrong, so the older one is not
written over until the newer is seen to have landed, and to be finite. In a job that waits for the
device at each step, that is so by the next update. In any other, some updates get no copy.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .pinned_memory import ALIGNMENT, allocate
from .step_readings import Readings, StepReading, largest_magnitude


class WeightsCopy(NamedTuple):
    step: int  # the one that used them
    tensors: list[Tensor]


class HostWeights:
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
