"""Writes and reads a bad step: its batches, those before it, their random state and the weights.

Like a capsule, the files hold only tensors and plain data.
"""

from __future__ import annotations

import functools
import glob
import os
import random
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import datasets
from ..history.batches import Batch
from ..protocol.late_nan import STEP_PREFIX, WEIGHTS_SUFFIX
from ..tensors import Path
from .store import write_whole

FORMAT_VERSION = 1
DISK_SHARE = 0.1  # of what is free, for the weights of all the ranks on this machine
RandomState = dict[str, Any]
ALL_AT_FIRST, ALL_EVERY = 8, 64  # times that the state is taken


class Moment(NamedTuple):
    """The delivery of a batch or, in a job that has no loader, the start of a step."""

    step: int
    random: RandomState
    batch: Batch | None


@dataclass
class SavedMoment:
    step: int
    random: RandomState
    loader: str | None  # as `loader_kind` gives it
    indices: list[int] | None
    fields: dict[Path, Tensor]  # those that were kept
    is_whole: bool  # these are all of its tensors, and its samples can be fetched again


@dataclass
class SavedStep:
    step: int
    rank: int | None
    moments: list[SavedMoment]
    weights_step: int | None  # the step that used the weights, where any were kept
    weights_file: str


def loader_kind(dataset: Any) -> str:
    """Tells a loader from the job's others, in the same way at each start of the job."""
    return f"{type(dataset).__qualname__} of {datasets.size_of(dataset)}"


def new_path(folder: str, key: str) -> str:
    return os.path.join(folder, f"{STEP_PREFIX}{key}-{os.urandom(3).hex()}")


def save_weights(path: str, weights: list[list[Tensor]]) -> bool:
    """Write each optimizer's weights if there is room. torch fetches one tensor at a time."""
    size = sum(each.untyped_storage().nbytes() for group in weights for each in group)
    if size * local_ranks() > DISK_SHARE * shutil.disk_usage(os.path.dirname(path)).free:
        return False
    detached = [[each.detach() for each in group] for group in weights]
    write_whole(path + WEIGHTS_SUFFIX, functools.partial(torch.save, detached))
    return True


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def save_step(
    path: str, step: int, rank: int | None, moments: list[Moment], weights_step: int | None
) -> None:
    saved = [vars(_saved(each)) for each in moments]
    about = {"format": FORMAT_VERSION, "step": step, "rank": rank, "weights_step": weights_step}
    write_whole(f"{path}.pt", functools.partial(torch.save, {**about, "moments": saved}))


def remove(path: str) -> None:
    for file in glob.glob(f"{glob.escape(path)}.*"):
        os.remove(file)


def _saved(moment: Moment) -> SavedMoment:
    step, state, batch = moment.step, _storable(moment.random), moment.batch
    if batch is None:
        return SavedMoment(step, state, None, None, {}, is_whole=False)
    fields = {each.path: values.clone() for each, values in batch.kept() if values.is_cpu}
    is_whole = len(fields) == len(batch.fields) and bool(batch.indices) and not batch.is_stream
    return SavedMoment(step, state, loader_kind(batch.dataset), batch.indices, fields, is_whole)


def load_steps(prefix: str) -> list[SavedStep]:
    """The step that each process saved, the earliest first. `prefix` starts their paths."""
    steps = []
    for file in sorted(glob.glob(f"{glob.escape(prefix)}*.pt")):
        content = torch.load(file, map_location="cpu", weights_only=True)
        if content.pop("format") > FORMAT_VERSION:
            raise ValueError(f"{file} was written by a later cudatriage")
        content["moments"] = [SavedMoment(**each) for each in content["moments"]]
        steps.append(SavedStep(**content, weights_file=file.removesuffix(".pt") + WEIGHTS_SUFFIX))
    return sorted(steps, key=lambda each: each.step)


def load_weights(step: SavedStep) -> list[list[Tensor]]:
    return list(torch.load(step.weights_file, map_location="cpu", weights_only=True, mmap=True))


class RandomStates:
    """Takes the state of the job's random generators again and again, as plain data.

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
            before, now = _storable(self._latest), _storable(state)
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


def _storable(state: RandomState) -> RandomState:
    """Without the NumPy array, which `torch.load` would refuse."""
    plain = {name: value for name, value in state.items() if name != "numpy"}
    if isinstance(state.get("numpy"), tuple):  # or else the job has put in a generator of its own
        kind, keys, *rest = state["numpy"]
        plain["numpy"] = (kind, keys.tolist(), *rest)
    return plain


def restore_random_state(state: RandomState) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "numpy" in state and (numpy_random := sys.modules.get("numpy.random")):
        numpy_random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
