"""The state of the random generators that a job draws from, as plain data."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

RandomState = dict[str, Any]


def current() -> RandomState:
    """CUDA's generator is a seed and a count on the host, so this waits for nothing."""
    state: RandomState = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = numpy_random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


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
