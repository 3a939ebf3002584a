"""Which samples a loader draws, and in which batches.

torch's own samplers are read off their attributes. Any other is run in the fetcher, until it has
stopped bringing new samples.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils import data

from .. import torch_compat
from ..context.job_objects import JobObjects
from ..context.stack import is_user, job_stack
from ..data import fetcher
from ..data.datasets import size_of
from ..libraries.adapters import WRAP_SAMPLERS
from ..protocol.identity import rank_and_world_size
from ..protocol.pinpoint import Dataset

SAMPLING_SECONDS = 5.0
QUIET_ROUNDS = 3  # in a row with no new sample, after which a random sampler is taken to have none
_READ_OFF = ("torch.utils.data", *WRAP_SAMPLERS)


@dataclass
class Draws:
    keys: Sequence[Any]  # each once
    batch_size: int
    is_shuffled: bool = False  # another pass may put other samples together
    own_batches: list[list[Any]] | None = None  # where the job's sampler makes them
    has_more: bool = False  # the sampler was still bringing new ones
    gives_lists: bool = False  # the dataset is asked for a whole batch at once
    is_split: bool = False  # the other ranks check the rest
    is_one_ranks: bool = False  # the other ranks draw other samples

    @property
    def batches(self) -> range:
        """The numbers of those that this rank checks."""
        rank, world_size = rank_and_world_size() if self.is_split else (0, 1)
        own = self.own_batches
        count = math.ceil(len(self.keys) / self.batch_size) if own is None else len(own)
        return range(rank or 0, count, world_size or 1)

    def batch(self, number: int) -> list[Any]:
        if self.own_batches is not None:
            return self.own_batches[number]
        return list(self.keys[number * self.batch_size : (number + 1) * self.batch_size])

    def covers(self, other: Draws) -> bool:
        if (self.batch_size < other.batch_size and not other.own_batches) or (
            other.is_shuffled and not self.is_shuffled
        ):
            return False
        return self.keys == other.keys or set(self.keys).issuperset(other.keys)


class OwnLoader(data.DataLoader[Any]):
    """Stands for batches that the job makes by itself, so that they are scanned as a loader's."""

    name = ""
    draws: Draws | None = None  # None for a stream
    limits: Sequence[str] = ()  # for the report

    def set_name(self, sources: Sequence[Any], others: Sequence[OwnLoader], kind: str = "") -> None:
        """Name it by the job's variables, such as "X, Y", or else by its `kind` and its line."""
        stack = job_stack()
        job, frame = JobObjects.of(stack, []), next(filter(is_user, stack))
        names: list[Any] = [job.name_of(each) for each in sources]
        self.name = ", ".join(names) if all(names) else kind or "the slices"
        is_unclear = not (all(names) or kind) or self.name in [each.name for each in others]
        vars(self.dataset)["stands_for"] = Dataset(self.name)
        if is_unclear:
            self.name += f" at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

    def has_the_rows_of(self, other: Any) -> bool:
        """Whether both draw the same rows of one tensor, as for a text and its shifted targets."""
        if self.draws is None or not isinstance(other, OwnLoader) or other.draws is None:
            return False
        ours, theirs = (vars(each.dataset)["tensors"][0] for each in (self, other))
        return ours is theirs and self.draws.keys == other.draws.keys

    @property
    def has_given_all(self) -> bool:
        """Whether a job that has finished has had every sample that it could have drawn."""
        raise NotImplementedError

    def is_harmless(self, sample: int, has_finished: bool) -> bool:
        """Whether the job's own steps have shown that this sample cannot make it fail."""
        raise NotImplementedError


def draws_of(loader: Any, seconds: float = SAMPLING_SECONDS) -> Draws:
    """Find what a loader of a map-style dataset draws, running its sampler for about `seconds`."""
    if isinstance(loader, OwnLoader) and loader.draws:
        return loader.draws
    chain = _samplers(loader)
    world_size = rank_and_world_size()[1] or 1
    # Only a distributed sampler shows that the other ranks hold this same dataset.
    counts = [getattr(s, name, 0) for s in chain for name in ("num_replicas", "num_processes")]
    is_distributed = world_size > 1 and world_size in counts
    is_batched = loader.batch_sampler is not None
    # One that only wraps another, as to skip the batches before a resume, may have no size.
    batchers = (each for each in chain if isinstance(each, data.BatchSampler))
    sizes = filter(None, (getattr(each, "batch_size", None) for each in batchers))
    batch_size = next(sizes, None) if is_batched else 1
    if batch_size and all(type(each).__module__.startswith(_READ_OFF) for each in chain):
        drawn = (
            _read_off(chain, batch_size, is_distributed) if is_batched or len(chain) == 1 else None
        )
        if drawn is not None:
            drawn.is_split = is_distributed
            return drawn
    drawn = fetcher.run(functools.partial(_sampled, loader, seconds))
    drawn.is_one_ranks = is_distributed
    return drawn


def _samplers(loader: Any) -> list[Any]:
    """The one that the loader asks, and each that lies beneath it."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(chain) < 8:
        inner = (getattr(chain[-1], name, None) for name in ("batch_sampler", "sampler"))
        found = next((each for each in inner if each is not None), None)
        if found is None:
            break
        chain.append(found)
    return chain


def _read_off(chain: list[Any], batch_size: int, is_distributed: bool) -> Draws | None:
    sampler = chain[-1]
    if isinstance(sampler, data.SequentialSampler):
        count = len(sampler)
        drops = not is_distributed and any(getattr(each, "drop_last", False) for each in chain)
        return Draws(range(count - count % batch_size if drops else count), batch_size)
    if isinstance(sampler, data.RandomSampler):
        return Draws(range(len(sampler.data_source)), batch_size, is_shuffled=True)
    if type(sampler) is data.DistributedSampler:
        return Draws(range(len(sampler.dataset)), batch_size, sampler.shuffle)  # type: ignore[arg-type]
    if isinstance(sampler, data.SubsetRandomSampler):
        return Draws(sorted(set(map(_key, sampler.indices))), batch_size, is_shuffled=True)
    if isinstance(sampler, data.WeightedRandomSampler):
        return Draws(sampler.weights.nonzero()[:, 0].tolist(), batch_size, is_shuffled=True)
    return None


def _sampled(loader: Any, seconds: float) -> Draws:
    sampler, size = torch_compat.loader_sampler(loader), size_of(loader.dataset)
    first, gives_lists = _one_round(sampler, size)
    keys = dict.fromkeys(key for batch in first for key in batch)
    in_first, quiet, is_shuffled = len(keys), 0, False
    deadline = time.monotonic() + seconds
    for rounds in itertools.count(1):
        again, known = _one_round(sampler, size)[0], len(keys)
        is_shuffled |= again != first
        keys.update(dict.fromkeys(key for batch in again for key in batch))
        quiet = quiet + 1 if len(keys) == known else 0
        # A sampler that draws a few at a time needs a long quiet run to show that it has no more.
        is_settled = not is_shuffled or quiet >= QUIET_ROUNDS + 20 * (len(keys) > in_first)
        if is_settled or len(keys) == size or (rounds > 1 and time.monotonic() > deadline):
            break
    batch_size = max(map(len, first), default=1)
    seen: set[Any] = set()
    batches = [each for each in first if not seen.issuperset(each) and not seen.update(each)]  # type: ignore[func-returns-value]
    # What later rounds brought goes in batches no larger than the job's smallest.
    later, least = list(keys)[in_first:], min(map(len, first), default=1)
    batches += [later[at : at + least] for at in range(0, len(later), least)]
    has_more = not (is_settled or len(keys) == size or len(keys) == in_first)
    gives_lists &= loader.batch_sampler is None
    return Draws(list(keys), batch_size, is_shuffled, batches, has_more, gives_lists)


def _one_round(sampler: Any, size: int | None) -> tuple[list[list[Any]], bool]:
    """The batches of one pass, and whether they came as lists. An endless pass is cut."""
    batches, gives_lists, left = [], False, max(size or 0, size_of(sampler) or 0, 1000)
    for drawn in sampler:
        gives_lists = isinstance(drawn, list) or getattr(drawn, "ndim", 0) == 1
        batches.append(list(map(_key, drawn)) if gives_lists else [_key(drawn)])
        left -= 1 if size_of(sampler) else len(batches[-1])
        if left <= 0:
            break
    return [batch for batch in batches if batch], gives_lists


def _key(key: Any) -> Any:
    """With plain numbers for tensors, which are never equal as keys."""
    if type(key) is tuple:
        return tuple(map(_key, key))
    with contextlib.suppress(AttributeError, TypeError):
        return key if isinstance(key, bool) else key.__index__()
    return key
