"""Follows a training loop from outside: its steps, its losses and the health of its weights."""

from __future__ import annotations

import math
import operator
import weakref
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import torch_compat
from ..hooks.events import Loss
from ..protocol.divergence import divergence_start
from ..protocol.pinpoint import Series
from ..tensors import FINITE, is_dense, number, worst
from ..torch_compat import local_shard

HISTORY_STEPS = 200
_weights_of = operator.itemgetter("params")


@dataclass
class _Tracked:
    count: int  # grows when a group is added
    parameters: frozenset[int]
    watched: list[Tensor]  # the weights that were finite to begin with


class Training:
    """What is known of the loop so far. Its memory does not grow with the number of steps."""

    def __init__(self) -> None:
        self.steps = 0
        self.non_finite_since: int | None = None  # the step whose update made a weight non-finite
        self.uses_scaler = False
        self.tests_weights = True  # each test waits for the device
        self.saw_start = False  # unlike a guard, which may open after any number of steps
        self._is_suspect = False
        self._losses: deque[tuple[int, Tensor | float]] = deque(maxlen=HISTORY_STEPS)
        self._rates: deque[tuple[int, float]] = deque(maxlen=HISTORY_STEPS)
        self._tracked: weakref.WeakKeyDictionary[Optimizer, _Tracked] = weakref.WeakKeyDictionary()
        self._in_this_step: list[frozenset[int]] = []  # the weights of each optimizer

    def track(self, optimizer: Optimizer) -> _Tracked:
        groups = list(map(_weights_of, optimizer.param_groups))
        tracked = self._tracked.get(optimizer)
        if tracked is None or tracked.count != sum(map(len, groups)):
            weights = [weight for group in groups for weight in group]
            floats = [w for w in weights if is_dense(local_shard(w)) and w.is_floating_point()]
            tracked = self._tracked[optimizer] = _Tracked(
                len(weights),
                frozenset(map(id, weights)),
                [w for w in floats if self.tests_weights and worst(local_shard(w)) == FINITE],
            )
        return tracked

    @property
    def followed_weights(self) -> bool:
        """Whether every update so far was tested. A loop may also change its weights by hand."""
        return self.tests_weights and self.saw_start and (self.steps > 0 or not self._losses)

    def watched_by(self, optimizer: Optimizer) -> list[Tensor]:
        return self._tracked[optimizer].watched

    def count_step(self, optimizer: Optimizer) -> bool:
        """Count a step, unless this optimizer only joins one, as a GAN's second does."""
        mine = self.track(optimizer).parameters
        joins = bool(self._in_this_step) and all(map(mine.isdisjoint, self._in_this_step))
        if not joins:
            self._in_this_step.clear()
            rate = optimizer.param_groups[0].get("lr")
            if isinstance(rate, (int, float)):
                self._rates.append((self.steps, float(rate)))
            self.steps += 1
        self._in_this_step.append(mine)
        return not joins

    def test_gradients(self, optimizer: Optimizer) -> None:
        """Note whether this update may be the first to make a weight non-finite."""
        weights = self._tracked[optimizer].watched
        gradients = gradients_of(weights)
        # In half precision a finite gradient is no promise: Adam's eps is 0 there.
        self._is_suspect = not gradients or weights[0].element_size() < 4
        if self.non_finite_since is not None or not gradients:
            return
        try:
            is_spoiled = not math.isfinite(_largest_norm(gradients))
        except (RuntimeError, TypeError):  # a sparse gradient
            is_spoiled, self._is_suspect = False, True
        if is_spoiled:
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
        if math.isfinite(_largest_norm(weights)):
            return None
        # A norm can overflow while every element is finite.
        weight = next((each for each in weights if worst(each) != FINITE), None)
        if weight is not None:
            self.non_finite_since = self.steps - 1
        return weight

    def add_loss(self, event: Loss) -> None:
        loss, scaled = event
        self.uses_scaler |= scaled
        if self._losses and self._losses[-1][0] == self.steps:
            self._losses.pop()
        # One on a device stays there: reading it now would make the job wait.
        self._losses.append((self.steps, loss.item() if loss.is_cpu else loss.detach().clone()))

    def history(self) -> tuple[Series, ...]:
        """The recent loss and learning rate."""
        losses = [(step, float(loss)) for step, loss in list(self._losses)]
        recent = (("loss", losses), ("lr", list(self._rates)))
        return tuple(_series(name, points) for name, points in recent if points)

    def first_trouble(self) -> int:
        """The earliest step at which a non-finite value that is still about may have arisen."""
        step = self.steps if self.non_finite_since is None else self.non_finite_since
        bad_losses = [at for at, loss in list(self._losses) if not math.isfinite(float(loss))]
        return min([step, *bad_losses])


def gradients_of(weights: list[Tensor]) -> list[Tensor]:
    return [local_shard(gradient) for weight in weights if (gradient := weight.grad) is not None]


def _largest_norm(weights: list[Tensor]) -> float:
    """NaN if any is. One fused pass and one read, however many tensors there are."""
    with torch.no_grad():
        norms = torch_compat.foreach_norm(weights)
    try:
        return float(torch.stack(norms).max())
    except RuntimeError:  # the model is spread over several devices
        return float(torch.stack([norm.to(norms[0].device) for norm in norms]).max())


def _series(name: str, points: list[tuple[int, float]]) -> Series:
    start = divergence_start(name, [value for _, value in points])
    shown = tuple((step, number(value)) for step, value in points)
    return Series(name, shown, diverged_at=None if start is None else points[start][0])
