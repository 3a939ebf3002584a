"""Publishes each batch that a DataLoader delivers, with the indices that it was made from.

A scan also steers the loaders from here: it cuts their passes short, and slips batches in.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from .. import torch_compat
from ..context.stack import is_user
from ..replacing import replace_method
from ..thread_state import in_loader, state
from .events import Delivery, Epoch, LoadFailure, batch_delivered, batch_failed, pass_ended

if TYPE_CHECKING:
    from typing import Protocol  # which Python 3.7 lacks

    class Steering(Protocol):
        def loader_built(self, loader: Any) -> None: ...

        def pass_begun(self, iterator: Any, loader: Any) -> None: ...

        def next_batch(self, iterator: Any, caller: FrameType) -> Any:
            """Give the job a batch, or raise StopIteration. `load` gives the loader's own."""


_steering: list[Steering] = []  # at most one
_epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()


def _epoch(iterator: Any) -> Epoch:
    epoch = _epochs.get(iterator)
    if epoch is None:
        epoch = _epochs[iterator] = Epoch()
        _keep_samples(iterator, epoch)
    return epoch


def hook_loaders() -> None:
    next_index, reset = getattr(*torch_compat.NEXT_INDEX), getattr(*torch_compat.RESET_LOADER)
    next_batch = torch_compat.LoaderIterator.__next__

    @functools.wraps(next_index)
    def remembering_next_index(self: Any) -> Any:
        indices = next_index(self)
        _epoch(self).in_flight[torch_compat.loader_tasks(self)[0]] = indices
        return indices

    @functools.wraps(reset)
    def forgetting_reset(self: Any, loader: Any, first_iter: bool = False) -> None:
        _epochs.pop(self, None)
        reset(self, loader, first_iter)
        if not first_iter:  # its workers persist, and so does the iterator
            _begin_pass(self, loader)

    @functools.wraps(next_batch)
    def remembering_next(self: Any) -> Any:
        if _steering and not state.loading:
            return _steering[0].next_batch(self, sys._getframe(1))
        was_loading, state.loading = state.loading, True
        epoch = _epoch(self)
        try:
            try:
                data = next_batch(self)
            except StopIteration:
                # A framework that reads ahead meets the end while the last batch is still unused.
                epoch.over = is_user(sys._getframe(1))
                pass_ended.publish(epoch)
                raise
            except Exception as error:
                batch_failed.publish(LoadFailure(self, _finished_task(self, epoch), error))
                raise
            batch_delivered.publish(Delivery(self, epoch, _finished_task(self, epoch), data))
            return data
        finally:
            state.loading = was_loading

    setattr(*torch_compat.NEXT_INDEX, remembering_next_index)
    setattr(*torch_compat.RESET_LOADER, forgetting_reset)
    torch_compat.LoaderIterator.__next__ = remembering_next


def steer_loaders(steering: Steering) -> None:
    """From now on, tell `steering` of the job's loaders, and let it choose their batches."""
    _steering[:] = [steering]

    def build(original: Any, loader: Any, *args: Any, **options: Any) -> None:
        original(loader, *args, **options)
        if not (state.ours or in_loader()):
            steering.loader_built(loader)

    def begin(original: Any, iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        _begin_pass(iterator, loader)

    replace_method(DataLoader, "__init__", build)
    replace_method(torch_compat.LoaderIterator, "__init__", begin)


def _begin_pass(iterator: Any, loader: Any) -> None:
    if _steering and not (state.ours or in_loader()):
        _steering[0].pass_begun(iterator, loader)


def load(iterator: Any) -> Any:
    """The loader's own next batch, for whatever is steering it."""
    state.loading = True
    try:
        return torch_compat.LoaderIterator.__next__(iterator)
    finally:
        state.loading = False


def _finished_task(iterator: Any, epoch: Epoch) -> Any:
    """The indices of the one task that the loader no longer waits for. Workers run ahead of it."""
    in_flight, waiting = epoch.in_flight, torch_compat.loader_tasks(iterator)[1]
    if len(in_flight) == 1 and not waiting:
        return in_flight.popitem()[1]
    finished = [in_flight.pop(task) for task in list(in_flight) if task not in waiting]
    return finished[0] if len(finished) == 1 else None


def _keep_samples(iterator: Any, epoch: Epoch) -> None:
    """Keep the samples of a stream's latest batch, which cannot be fetched again."""
    fetcher = torch_compat.stream_fetcher(iterator)
    if (
        fetcher is None
        or not fetcher.auto_collation
        or fetcher.collate_fn is torch_compat.default_collate
    ):
        return
    collate = fetcher.collate_fn

    def keep_and_collate(samples: list[Any]) -> Any:
        # Collate functions sort their argument and pop keys from its items.
        epoch.collated = [dict(each) if type(each) is dict else each for each in samples]
        return collate(samples)

    fetcher.collate_fn = keep_and_collate
