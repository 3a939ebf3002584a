"""The state of the random generators that a job draws from, as plain data."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

RandomState = dict[str, Any]
ALL_AT_FIRST, ALL_EVERY = 8, 64  # times that the state is taken


class RandomStates:
    """Takes the state again and again.

    Python's and NumPy's are slow to take, so one that stood still is only looked at now and then.
    """

    def __init__(self) -> None:
        self._latest: RandomState = {}
        self._in_use: set[str] = set()
        self._count = 0

    def current(self) -> RandomState:
        """CUDA's generator is a seed and a count on the host, so this waits for nothing."""
        self._count += 1
        takes_all = self._count <= ALL_AT_FIRST or self._count % ALL_EVERY == 0
        state = {**self._latest, "torch": torch.get_rng_state()}
        if takes_all or self._in_use:
            for name, take in _slow_states().items():
                if takes_all or name in self._in_use:
                    state[name] = take()
        if takes_all:
            before, now = storable(self._latest), storable(state)
            self._in_use.update(
                n for n in _slow_states() if n in before and before[n] != now.get(n)
            )
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        self._latest = state
        return state


def _slow_states() -> dict[str, Callable[[], Any]]:
    numpy_random = sys.modules.get("numpy.random")
    return {
        "python": random.getstate,
        **({"numpy": numpy_random.get_state} if numpy_random else {}),
    }


def storable(state: RandomState) -> RandomState:
    """Without the NumPy array, which `torch.load` would refuse."""
    plain = {name: value for name, value in state.items() if name != "numpy"}
    if isinstance(state.get("numpy"), tuple):  # or else the job has put in a generator of its own
        kind, keys, *rest = state["numpy"]
        plain["numpy"] = (kind, keys.tolist(), *rest)
    return plain


def restore(state: RandomState) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "numpy" in state and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
