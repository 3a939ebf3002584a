"""Remembers the batches that loaders delivered, each with the indices that it was made from."""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from .. import torch_compat
from ..hooks.events import Delivery, Epoch
from ..tensors import Path, leaves
from .datasets import fetch

REMEMBERED_BATCHES = 64  # Trainer reads a whole accumulation window ahead
COPIED_BYTES_PER_BATCH = 2**20
BORROWED_BATCHES = 2  # larger tensors are not copied, and are let go after this many batches
_size = operator.itemgetter(0)


class Field:
    """One tensor of a batch, as it was on delivery."""

    def __init__(self, path: Path, tensor: Tensor, copy: bool) -> None:
        self.path = path
        self.delivered = weakref.ref(tensor)
        self.borrowed = not copy
        kept = tensor.detach() if tensor.requires_grad or not copy else tensor
        self._values: Tensor | None = kept.clone() if copy else kept
        self._version = 0 if copy else _version(kept)

    def values(self) -> Tensor | None:
        """None once a borrowed tensor has been changed or let go."""
        kept = self._values
        is_changed = self.borrowed and kept is not None and _version(kept) != self._version
        return None if is_changed else kept

    def release(self) -> None:
        self._values = None


@dataclass(eq=False)
class Batch:
    serial: int
    dataset: Any
    indices: list[int] | None  # for a stream, the positions in it; None where they are not known
    collate: Callable[[Any], Any] | None  # None where the loader does no batching
    epoch: Epoch
    fields: list[Field]
    samples: list[Any] | None = None  # as they were collated, where they cannot be fetched again

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def sample(self, index: int) -> Any:
        """Fetched again. Raises LookupError for a stream whose samples were not kept."""
        if not self.is_stream:
            return fetch(self.dataset, index)
        return (self.samples or [])[(self.indices or []).index(index)]

    def kept(self) -> list[tuple[Field, Tensor]]:
        """The fields whose values are still as they were delivered."""
        return [(each, values) for each in self.fields if (values := each.values()) is not None]


class Batches:
    def __init__(self) -> None:
        self.recent: collections.deque[Batch] = collections.deque(maxlen=REMEMBERED_BATCHES)
        self._serials = itertools.count()

    def add(self, delivery: Delivery) -> Batch:
        allowance = COPIED_BYTES_PER_BATCH
        fields = []
        sized = [(tensor.nbytes, path, tensor) for path, tensor in leaves(delivery.data)]
        for size, path, tensor in sorted(sized, key=_size):
            allowance -= size
            fields.append(Field(path, tensor, copy=allowance >= 0))
        dataset, collate, batched = torch_compat.loader_parts(delivery.iterator)
        keys = delivery.indices if batched else [delivery.indices]
        collate = collate if batched else None
        batch = Batch(next(self._serials), dataset, None, collate, delivery.epoch, fields)
        if not batch.is_stream:
            batch.indices = as_numbers(keys)
        elif keys and torch_compat.loader_workers(delivery.iterator) < 2:
            _number_stream(batch, len(keys))
        self._release(BORROWED_BATCHES, only_borrowed=True)
        self._release(REMEMBERED_BATCHES, only_borrowed=False)  # a trace may still refer to it
        self.recent.append(batch)
        return batch

    def _release(self, age: int, *, only_borrowed: bool) -> None:
        for old in self.recent[-age].fields if len(self.recent) >= age else ():
            if old.borrowed or not only_borrowed:
                old.release()
                self.recent[-age].samples = None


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
