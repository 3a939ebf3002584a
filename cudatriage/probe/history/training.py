"""Follows a training loop from outside: its steps, its losses and the health of its weights."""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..hooks.events import Loss
from ..protocol.divergence import divergence_start
from ..protocol.pinpoint import Series
from ..tensors import FINITE, is_dense, number, worst
from ..torch_compat import local_shard
from .step_readings import Readings, StepReading, largest_magnitude

HISTORY_STEPS = 200
SKIPPED = -1.0  # in place of the largest gradient, for a step that GradScaler calls off
HUGE = 1e19  # a gradient whose square overflows
_parameters_of = operator.itemgetter("params")
_is_sparse = operator.attrgetter("is_sparse")


class GradientReading(NamedTuple):
    reading: StepReading
    largest: Tensor | float  # reading a tensor waits for the device
    owner: int  # tells one optimizer from another


@dataclass
class _Tracked:
    count: int  # grows when a group is added
    parameters: frozenset[int]
    floats: list[Tensor]
    watched: list[Tensor]  # the weights that were finite to begin with
    is_sharded: bool


class Training:
    """What is known of the loop so far. Its memory does not grow with the number of steps."""

    def __init__(self) -> None:
        self.steps = 0
        self.non_finite_since: int | None = None  # the step whose update made a weight non-finite
        self.uses_scaler = False
        self.tests_weights = True  # each test waits for the device
        self.saw_start = False  # unlike a guard, which may open after any number of steps
        self._is_suspect = self._has_sparse_gradient = False
        self.readings = Readings()
        self.latest_gradient: GradientReading | None = None  # that of the latest update
        self._latest_loss: StepReading | None = None
        self._rates: deque[tuple[int, float]] = deque(maxlen=HISTORY_STEPS)
        self._tracked: weakref.WeakKeyDictionary[Optimizer, _Tracked] = weakref.WeakKeyDictionary()
        self._in_this_step: list[frozenset[int]] = []  # the weights of each optimizer

    def track(self, optimizer: Optimizer) -> _Tracked:
        groups = list(map(_parameters_of, optimizer.param_groups))
        tracked = self._tracked.get(optimizer)
        if tracked is None or tracked.count != sum(map(len, groups)):
            weights = [weight for group in groups for weight in group]
            floats = list(filter(_is_float, weights))
            tracked = self._tracked[optimizer] = _Tracked(
                len(weights),
                frozenset(map(id, weights)),
                floats,
                [w for w in floats if self.tests_weights and worst(local_shard(w)) == FINITE],
                any(local_shard(weight) is not weight for weight in floats),
            )
        return tracked

    @property
    def followed_weights(self) -> bool:
        """Whether every update so far was tested. A loop may also change its weights by hand."""
        return self.tests_weights and self.saw_start and (self.steps > 0 or not self._latest_loss)

    def weights(self) -> list[list[Tensor]]:
        """Those of each optimizer so far. There are none where ranks hold only their shards."""
        groups = list(filter(None, map(weights_of, list(self._tracked))))
        return groups if all(is_dense(each) for group in groups for each in group) else []

    def count_step(self, optimizer: Optimizer) -> bool:
        """Count a step, unless this optimizer only joins one, as a GAN's second does."""
        mine = (self._tracked.get(optimizer) or self.track(optimizer)).parameters
        joins = bool(self._in_this_step) and all(map(mine.isdisjoint, self._in_this_step))
        if not joins:
            self._in_this_step.clear()
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                self._rates.append((self.steps, float(rate)))
            self.steps += 1
        self._in_this_step.append(mine)
        return not joins

    def before_update(self, optimizer: Optimizer) -> list[Tensor]:
        """Read the gradients that the optimizer is about to use, and give the watched weights."""
        tracked = self.track(optimizer)
        self._read_gradients(optimizer, tracked)
        if self.tests_weights:
            self._test_gradients(tracked.watched)
        return tracked.watched

    def _read_gradients(self, optimizer: Optimizer, tracked: _Tracked) -> None:
        """Take the largest gradient, with no wait."""
        self.latest_gradient = None
        gradients = [gradient for each in tracked.floats if (gradient := each.grad) is not None]
        if tracked.is_sharded:
            gradients = list(map(local_shard, gradients))
        dense = list(itertools.filterfalse(_is_sparse, gradients))
        self._has_sparse_gradient = len(dense) < len(gradients)
        if not dense:
            return
        largest = largest_magnitude(dense)
        # A fused optimizer is handed scaled gradients, even on a step that GradScaler skips.
        if isinstance(scale := getattr(optimizer, "grad_scale", None), Tensor):
            largest = largest / scale.reshape(())
        if isinstance(found := getattr(optimizer, "found_inf", None), Tensor):
            largest = torch.where(found.reshape(()) > 0, SKIPPED, largest)
        reading = self.readings.add(self.steps, "largest_grad", largest)
        self.latest_gradient = GradientReading(reading, largest, id(optimizer))

    def _test_gradients(self, weights: list[Tensor]) -> None:
        """Note whether this update may be the first to make a weight non-finite."""
        latest = self.latest_gradient
        if latest is None or not weights:
            self._is_suspect = True
            return
        # In half precision a finite gradient is no promise: Adam's eps is 0 there.
        self._is_suspect = self._has_sparse_gradient or weights[0].element_size() < 4
        if self.non_finite_since is None and not (latest.reading.read() or 0) < HUGE:
            self._is_suspect = True
            self.test_all_weights()

    def test_all_weights(self) -> None:
        """For an update that overflowed, although its gradient was finite."""
        for optimizer in list(self._tracked):
            self.newly_non_finite(optimizer, always=self.steps > 0)

    def newly_non_finite(self, optimizer: Optimizer, always: bool) -> Tensor | None:
        """The first weight that this step made non-finite. Reported once."""
        weights = self._tracked[optimizer].watched
        if self.non_finite_since is not None or not weights or not (always or self._is_suspect):
            return None
        weights = [local_shard(weight) for weight in weights]
        if math.isfinite(largest_magnitude(weights)):
            return None
        weight = next((each for each in weights if worst(each) != FINITE), None)
        if weight is not None:
            self.non_finite_since = self.steps - 1
        return weight

    def add_loss(self, event: Loss) -> None:
        loss, scaled = event
        self.uses_scaler |= scaled
        self._latest_loss = self.readings.add(self.steps, "loss", loss)

    def has_bad_loss(self) -> bool:
        """Whether this step's loss is known to be non-finite."""
        loss = self._latest_loss
        return loss is not None and loss.step == self.steps and loss.is_bad

    def _by_step(self) -> dict[str, dict[int, float]]:
        """A step's last loss and its largest gradient. A non-finite one stands, unless skipped."""
        found: dict[str, dict[int, float]] = {"loss": {}, "largest_grad": {}}
        for step, name, value in self.readings.landed():
            earlier = found.get(name, {}).get(step, 0.0)
            if name == "loss" and (math.isfinite(earlier) or self.uses_scaler):
                found[name][step] = value
            elif name == "largest_grad" and value != SKIPPED and math.isfinite(earlier):
                found[name][step] = max(value, earlier)  # NaN, if `value` is
        return found

    def history(self) -> tuple[Series, ...]:
        """The recent loss, largest gradient and learning rate."""
        recent = {name: list(values.items()) for name, values in self._by_step().items()}
        recent["lr"] = list(self._rates)
        return tuple(_series(name, each[-HISTORY_STEPS:]) for name, each in recent.items() if each)

    def first_non_finite(self) -> tuple[int, Literal["loss", "largest_grad"]] | None:
        """The step since which the loss or the gradient has never again been finite, and which."""
        starts = []
        for name, values in self._by_step().items():
            bad = list(
                itertools.takewhile(lambda at: not math.isfinite(at[1]), [*values.items()][::-1])
            )
            starts += [(bad[-1][0], name != "loss")] if bad else []
        step, is_gradient = min(starts, default=(None, False))
        return None if step is None else (step, "largest_grad" if is_gradient else "loss")

    def first_trouble(self) -> int:
        """The earliest step at which a non-finite value that is still about may have arisen."""
        step = self.steps if self.non_finite_since is None else self.non_finite_since
        losses = [each for each in self.readings.landed() if each[1] == "loss"][-HISTORY_STEPS:]
        return min([step, *(at for at, _, loss in losses if not math.isfinite(loss))])


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """The weights that the optimizer trains."""
    weights = (weight for group in optimizer.param_groups for weight in _parameters_of(group))
    return [weight for weight in weights if weight.requires_grad and _is_float(weight)]


def _is_float(weight: Tensor) -> bool:
    shard = local_shard(weight)
    return is_dense(shard) and weight.is_floating_point() and shard.numel() > 0


def first_bad_gradient(weights: list[Tensor]) -> Tensor | None:
    gradients = filter(is_dense, gradients_of(weights))
    return next((each for each in gradients if worst(each) != FINITE), None)


def gradients_of(weights: list[Tensor]) -> list[Tensor]:
    return [local_shard(gradient) for weight in weights if (gradient := weight.grad) is not None]


def _series(name: str, points: list[tuple[int, float]]) -> Series:
    start = divergence_start(name, [value for _, value in points])
    shown = tuple((step, number(value)) for step, value in points)
    return Series(name, shown, diverged_at=None if start is None else points[start][0])
