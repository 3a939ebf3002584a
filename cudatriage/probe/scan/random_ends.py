"""Has a real step draw the ends of its random numbers, which a few steps would seldom meet.

    t = torch.randint(1, T + 1, (batch,))
    noise_levels[t]                        # fails once in T draws

At each line of the user's, the first draw begins with its highest value and the second with its
lowest. The job could have drawn either, so whatever they make fail is a true fault. Later draws
are left alone, since a loop may go on drawing until it gets another value.
"""

from __future__ import annotations

import collections
import functools
import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..context.stack import is_user, job_stack
from ..replacing import Function, after_import, replace_function
from ..thread_state import in_loader, state, unobserved

NEAR_THE_END = 1e-4  # of `rand`; an exact 0 is so rare that many a sound job takes its log


class RandomEnds:
    def __init__(self, is_in_step: Callable[[], bool]) -> None:
        self._is_in_step = is_in_step
        self._draws = collections.Counter[Any]()

    def cover_python(self) -> None:
        """Replace the `randint` of Python and NumPy, unless Numba already knows the originals."""

        def cover(beyond: int, module: Any) -> None:
            if "numba" not in sys.modules:
                replace_function(module, "randint", functools.partial(self.draw, beyond))

        cover(0, random)
        after_import("numpy.random", functools.partial(cover, 1))

    def draw(self, beyond: int, function: Function, /, *args: Any, **options: Any) -> Any:
        """Call `rand`, or a `randint` whose upper bound lies `beyond` past its highest value."""
        drawn = function(*args, **options)
        if state.ours or in_loader() or not self._is_in_step():
            return drawn
        caller = job_stack()[0]
        ends: tuple[float, float] | None = None
        if function.__name__ != "randint":
            is_precise = drawn.dtype in (torch.float32, torch.float64)
            ends = (1 - NEAR_THE_END, NEAR_THE_END) if is_precise else None
        elif bounds := _bounds(args, options):
            ends = bounds[1] - beyond, bounds[0]
        place = caller.f_code, caller.f_lasti
        self._draws[place] += 1
        if self._draws[place] > 2 or ends is None or not is_user(caller):
            return drawn
        return _beginning_with(drawn, ends[self._draws[place] - 1])


def _bounds(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[int, int] | None:
    """The two bounds of a call. The lower one may be left out, and a size may follow."""
    given = [*args[:2], *(options[name] for name in ("low", "high", "a", "b") if name in options)]
    numbers = [each for each in given if not isinstance(each, (tuple, list)) and each is not None]
    if not all(type(each) is int for each in numbers) or len(numbers) not in (1, 2):
        return None
    return (0, numbers[0]) if len(numbers) == 1 else (numbers[0], numbers[1])


def _beginning_with(drawn: Any, end: float) -> Any:
    if not hasattr(drawn, "shape") or not hasattr(drawn, "__setitem__"):
        return type(drawn)(end)
    if all(drawn.shape):
        with unobserved(), torch.no_grad():
            drawn[(0,) * len(drawn.shape)] = end
    return drawn
