"""Counts optimizer steps, in a torch that has no hook for them."""

from __future__ import annotations

from typing import Any, Callable

from torch.optim import Optimizer

from ..replacing import Function, replace_method

_IS_COUNTED = "cudatriage_counts"  # functools.wraps passes this on to torch's own wrappers


class StepCount:
    def __init__(self, on_step: Callable[[int], None]) -> None:
        self.completed = 0
        self._on_step = on_step
        self._is_stepping = False
        self._updated: set[int] = set()  # the weights that the latest step has reached

    def install(self) -> None:
        replace_method(Optimizer, "__init__", self._cover_class)

    def _cover_class(self, _init: Function, *args: Any, **options: Any) -> None:
        """On the class, as a scheduler needs `optimizer.step` to be a method."""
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
