"""Publishes each batch that a DataLoader delivers, with the indices that it was made from."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

from torch.utils.data import default_collate

from .. import torch_compat
from ..context.stack import is_user
from ..thread_state import state
from .events import Delivery, Epoch, LoadFailure, batch_delivered, batch_failed, pass_ended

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
    def forgetting_reset(self: Any, *args: Any, **kwargs: Any) -> None:
        _epochs.pop(self, None)
        reset(self, *args, **kwargs)

    @functools.wraps(next_batch)
    def remembering_next(self: Any) -> Any:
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


def _finished_task(iterator: Any, epoch: Epoch) -> Any:
    """The indices of the one task that the loader no longer waits for. Workers run ahead of it."""
    in_flight, waiting = epoch.in_flight, torch_compat.loader_tasks(iterator)[1]
    if len(in_flight) == 1 and not waiting:
        return in_flight.popitem()[1]
    finished = [in_flight.pop(task) for task in list(in_flight) if task not in waiting]
    return finished[0] if len(finished) == 1 else None


def _keep_samples(iterator: Any, epoch: Epoch) -> None:
    """A stream's samples cannot be fetched again, and only they show how a batch was collated."""
    fetcher = torch_compat.stream_fetcher(iterator)
    if fetcher is None or not fetcher.auto_collation or fetcher.collate_fn is default_collate:
        return
    collate = fetcher.collate_fn

    def keep_and_collate(samples: list[Any]) -> Any:
        # Collate functions sort their argument and pop keys from its items.
        epoch.collated = [dict(each) if type(each) is dict else each for each in samples]
        return collate(samples)

    fetcher.collate_fn = keep_and_collate
