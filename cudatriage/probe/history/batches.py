"""Remembers the batches that loaders delivered, each with the indices that it was made from."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import default_collate

from .. import torch_compat
from ..data import fetcher
from ..data.datasets import LoaderParts
from ..hooks.events import Delivery, Epoch
from ..tensors import Path, leaves

REMEMBERED_BATCHES = 64  # Trainer reads a whole accumulation window ahead
REMEMBERED_SOURCES = 16  # datasets that a loader has read, held weakly
COPIED_BYTES_PER_BATCH = 2**20
BORROWED_BATCHES = 2  # larger tensors are not copied, and are let go after this many batches
T = TypeVar("T")
_size = operator.itemgetter(0)


class Field:
    """One tensor of a batch, as it was on delivery."""

    def __init__(self, path: Path, tensor: Tensor, copy: bool, to_host: bool = False) -> None:
        self.path = path
        self.delivered = weakref.ref(tensor)
        self.borrowed = not copy
        kept = tensor.detach() if tensor.requires_grad or not copy else tensor
        kept = kept.cpu() if to_host else kept
        self._values: Tensor | None = kept.clone() if copy else kept
        self._version = 0 if copy else _version(kept)

    def values(self) -> Tensor | None:
        """None once a borrowed tensor has been changed or let go."""
        kept = self._values
        is_changed = self.borrowed and kept is not None and _version(kept) != self._version
        return None if is_changed else kept

    def release(self) -> None:
        self._values = None

    def stop_borrowing(self) -> None:
        """A forked copy of the process cannot read memory that is pinned for the device."""
        if self.borrowed and (values := self.values()) is not None:
            self._values, self.borrowed = values.clone(), False


@dataclass(eq=False)
class Batch:
    serial: int
    parts: LoaderParts
    indices: list[int] | None  # for a stream, the positions in it; None where they are not known
    epoch: Epoch
    fields: list[Field]
    samples: list[Any] | None = None  # as they were collated, where they cannot be fetched again
    sampler: Callable[[], Any] = lambda: None  # gives what drew its indices, while the pass lasts

    @property
    def is_stream(self) -> bool:
        return self.parts.is_stream

    @property
    def dataset(self) -> Any:
        return self.parts.dataset

    @property
    def collate(self) -> Callable[[Any], Any] | None:
        return self.parts.collate

    def in_fetcher(self, work: Callable[[], T], seconds: float = fetcher.MOST_SECONDS) -> T:
        """Run `work`, which loads this batch's samples again, where that does the job no harm."""
        for each in self.fields:
            each.stop_borrowing()
        on_device = not all(values.is_cpu for _, values in self.kept())
        (result,) = fetcher.stream(lambda: [work()], on_device, seconds)
        return result

    def sample(self, index: int) -> Any:
        """From within `in_fetcher`. Raises LookupError for a stream whose samples were not kept."""
        if not self.is_stream:
            return fetcher.fetch(self.dataset, index)
        return (self.samples or [])[(self.indices or []).index(index)]

    def kept(self) -> list[tuple[Field, Tensor]]:
        """The fields whose values are still as they were delivered."""
        return [(each, values) for each in self.fields if (values := each.values()) is not None]


class Batches:
    def __init__(self) -> None:
        self.recent: collections.deque[Batch] = collections.deque(maxlen=REMEMBERED_BATCHES)
        self.sources: collections.deque[LoaderParts] = collections.deque(maxlen=REMEMBERED_SOURCES)
        self._serials = itertools.count()
        self._passes: dict[weakref.ref[Any], LoaderParts] = {}  # by iterator
        self._sent_parts, self._sent = LoaderParts(None, None), Epoch()

    def add(self, delivery: Delivery) -> Batch:
        allowance = COPIED_BYTES_PER_BATCH
        fields = []
        sized = [(tensor.nbytes, path, tensor) for path, tensor in leaves(delivery.data)]
        for size, path, tensor in sorted(sized, key=_size):
            allowance -= size
            fields.append(Field(path, tensor, copy=allowance >= 0))
        iterator = weakref.ref(delivery.iterator)
        parts = self._passes.get(iterator) or self._begin(delivery.iterator)
        keys = delivery.indices if parts.collate else [delivery.indices]
        batch = Batch(next(self._serials), parts, None, delivery.epoch, fields)
        batch.sampler = functools.partial(_sampler_of, iterator)
        if not batch.is_stream:
            batch.indices = as_numbers(keys)
        elif keys and torch_compat.loader_workers(delivery.iterator) < 2:
            _number_stream(batch, len(keys))
        self._release(BORROWED_BATCHES, only_borrowed=True)
        self._release(REMEMBERED_BATCHES, only_borrowed=False)  # a trace may still refer to it
        self.recent.append(batch)
        return batch

    def add_sent(self, data: Any) -> Batch:
        """One that another rank loaded. It is on the device, so its small tensors are fetched."""
        small = (each for each in leaves(data) if each[1].nbytes <= COPIED_BYTES_PER_BATCH)
        fields = [Field(path, tensor, copy=True, to_host=True) for path, tensor in small]
        self.recent.append(Batch(next(self._serials), self._sent_parts, None, self._sent, fields))
        return self.recent[-1]

    def _begin(self, iterator: Any) -> LoaderParts:
        for finished in [each for each in self._passes if each() is None]:
            self._passes.pop(finished).let_go()
        dataset, collate, is_batched = torch_compat.loader_parts(iterator)
        parts = LoaderParts(dataset, collate if is_batched else None)
        self._passes[weakref.ref(iterator)] = parts
        if all(each.dataset is not dataset for each in self.sources):
            self.sources.append(parts)
        return parts

    def _release(self, age: int, *, only_borrowed: bool) -> None:
        for old in self.recent[-age].fields if len(self.recent) >= age else ():
            if old.borrowed or not only_borrowed:
                old.release()
                self.recent[-age].samples = None


def _sampler_of(iterator: weakref.ref[Any]) -> Any:
    alive = iterator()
    return None if alive is None else torch_compat.loader_sampler(alive)


def _number_stream(batch: Batch, most: int) -> None:
    """Several workers each read a stream of their own, so only one gives a position."""
    epoch = batch.epoch
    batch.samples, epoch.collated = epoch.collated, None
    count = len(batch.samples) if batch.samples else most
    if batch.collate is default_collate and batch.kept():  # the last batch may be short
        count = len(batch.kept()[0][1])
    batch.indices = list(range(epoch.delivered, epoch.delivered + count))
    epoch.delivered += count


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(torch_compat.write_count(tensor))


def as_numbers(indices: Any) -> list[int] | None:
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return None
