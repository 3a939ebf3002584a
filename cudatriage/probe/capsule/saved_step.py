"""Writes and reads a bad step: its batches, those before it, their random state and the weights.

Like a capsule, the files hold only tensors and plain data.
"""

from __future__ import annotations

import glob
import os
import shutil
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import datasets
from ..history import random_state
from ..history.batches import Batch
from ..history.random_state import RandomState
from ..protocol.late_nan import STEP_PREFIX, WEIGHTS_SUFFIX
from ..tensors import Path

FORMAT_VERSION = 1
DISK_SHARE = 0.1  # of what is free, for the weights of all the ranks on this machine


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
    _write(path + WEIGHTS_SUFFIX, [[each.detach() for each in group] for group in weights])
    return True


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def save_step(
    path: str, step: int, rank: int | None, moments: list[Moment], weights_step: int | None
) -> None:
    saved = [vars(_saved(each)) for each in moments]
    about = {"step": step, "rank": rank, "weights_step": weights_step}
    _write(f"{path}.pt", {"format": FORMAT_VERSION, **about, "moments": saved})


def remove(path: str) -> None:
    for file in glob.glob(f"{glob.escape(path)}.*"):
        os.remove(file)


def _saved(moment: Moment) -> SavedMoment:
    step, state, batch = moment.step, random_state.storable(moment.random), moment.batch
    if batch is None:
        return SavedMoment(step, state, None, None, {}, is_whole=False)
    fields = {each.path: values.clone() for each, values in batch.kept() if values.is_cpu}
    is_whole = len(fields) == len(batch.fields) and bool(batch.indices) and not batch.is_stream
    return SavedMoment(step, state, loader_kind(batch.dataset), batch.indices, fields, is_whole)


def _write(file: str, content: Any) -> None:
    """A process that is ended meanwhile leaves no half of a file under that name."""
    with open(f"{file}.part", "wb") as out:
        torch.save(content, out)
    os.replace(f"{file}.part", file)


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
