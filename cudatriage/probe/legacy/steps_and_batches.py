"""Follows a training loop on an old torch: counts its steps, and keeps its last few batches."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, dataloader

from .. import torch_compat
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Dataset, Pinpoint
from ..replacing import Function, replace_method
from ..tensors import equal, leaves
from ..thread_state import state

KEPT_BATCHES = 4
_IS_COUNTED = "cudatriage_counts"  # functools.wraps passes this on to torch's own wrappers


class StepCount:
    """Counts optimizer steps, in a torch that has no hook for them."""

    def __init__(self, on_step: Callable[[int], None]) -> None:
        self.completed = 0
        self._on_step = on_step
        self._is_stepping = False
        self._updated: set[int] = set()  # the weights that the latest step has reached

    def install(self) -> None:
        replace_method(Optimizer, "__init__", self._cover_class)

    def _cover_class(self, _init: Function, *args: Any, **options: Any) -> None:
        """Wrap `step` on the class, as a scheduler needs `optimizer.step` to be a method."""
        kind = type(args[0])
        if not hasattr(kind.step, _IS_COUNTED):
            setattr(replace_method(kind, "step", self._step), _IS_COUNTED, True)
        _init(*args, **options)

    def _step(self, _update: Function, *args: Any, **options: Any) -> Any:
        if self._is_stepping:  # one optimizer inside another
            return _update(*args, **options)
        self._is_stepping = True
        try:
            result = _update(*args, **options)
        finally:
            self._is_stepping = False
        groups = getattr(args[0], "param_groups", ())
        weights = {id(weight) for group in groups for weight in group["params"]}
        if self._updated and self._updated.isdisjoint(weights):
            self._updated |= weights  # a GAN's second optimizer joins the step of its first
        else:
            self._updated = weights
            self.completed += 1
            self._on_step(self.completed)
        return result


class KeptBatch(NamedTuple):
    dataset: type
    indices: tuple[int, ...] | None
    has_sample_rows: bool  # torch's own collate function made it
    fields: list[tuple[Tensor, int]]  # each with its count of writes when it was delivered

    def holds(self, values: Tensor) -> list[Tensor]:
        """Its fields that were delivered with these values."""
        intact = (field for field, n in self.fields if torch_compat.write_count(field) == n)
        return [field for field in intact if _have_same_values(field, values)]


class RecentBatches:
    """Tells which batch a failing call was working on.

    The latest need not be it: a prefetcher reads ahead, and a job may have two loaders. So a batch
    is named only where the job holds values that this batch had and no other.
    """

    def __init__(self) -> None:
        self._kept: collections.deque[KeptBatch] = collections.deque(maxlen=KEPT_BATCHES)
        # For each loader, the indices of the tasks that it has handed out, by their number.
        self._tasks: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        replace_method(*torch_compat.NEXT_INDEX, self._note_indices)
        replace_method(torch_compat.LoaderIterator, "__next__", self._deliver)
        if hasattr(*torch_compat.RESET_LOADER):
            replace_method(*torch_compat.RESET_LOADER, self._start_afresh)

    def _note_indices(self, next_index: Function, loader: Any) -> Any:
        indices = next_index(loader)
        self._tasks.setdefault(loader, {})[torch_compat.loader_tasks(loader)[0]] = indices
        return indices

    def _start_afresh(self, reset: Function, loader: Any, *args: Any, **options: Any) -> None:
        self._tasks.pop(loader, None)
        reset(loader, *args, **options)

    def _deliver(self, next_batch: Function, loader: Any) -> Any:
        was_loading, state.loading = state.loading, True
        try:
            data = next_batch(loader)
        except StopIteration:
            self._kept.clear()  # the loop's variables outlast the loop
            raise
        finally:
            state.loading = was_loading
            tasks, awaited = self._tasks.get(loader, {}), torch_compat.loader_tasks(loader)[1]
            done = [tasks.pop(number) for number in list(tasks) if number not in awaited]
        with tolerated("keep a batch"):  # the job's own kinds of batch can raise anything
            self._keep(loader, done[0] if len(done) == 1 else None, data)
        return data

    def _keep(self, loader: Any, keys: Any, data: Any) -> None:
        dataset, collate, is_batched = torch_compat.loader_parts(loader)
        indices = None
        if not isinstance(dataset, IterableDataset):
            with contextlib.suppress(TypeError):  # a sampler's keys need not be numbers
                indices = tuple(map(operator.index, keys if is_batched else [keys]))
        # To hold on to a tensor on the GPU would cost the job memory there.
        fields = [(t, torch_compat.write_count(t)) for _, t in leaves(data) if not t.is_cuda]
        is_stacked = is_batched and collate is vars(dataloader)["default_collate"]
        self._kept.append(KeptBatch(type(dataset), indices, is_stacked, fields))

    def add_samples(self, found: Pinpoint, values: Tensor | None, held: list[Any]) -> Pinpoint:
        """`values` is the bad tensor, and `held` the variables of the job's frames."""
        own = self._only_holder(values) if values is not None else None
        plain = [value for value in held if isinstance(value, (Tensor, Mapping, list, tuple))]
        holders = (self._only_holder(t) for value in plain for _, t in leaves(value, depth=2))
        batches = [own] if own else list({id(b): b for b in holders if b}.values())
        if len(batches) != 1 or batches[0].indices is None:
            return found
        indices = batches[0].indices
        found = dataclasses.replace(found, batch=indices, dataset=_definition(batches[0].dataset))
        if own is None or values is None:
            return found
        sample = indices[0] if len(indices) == 1 else None
        if own.has_sample_rows and all(len(field) == len(indices) for field in own.holds(values)):
            position = 0
            for at, size in zip(found.index or (), values.shape):
                position = position * size + at
            sample = indices[position * len(indices) // values.numel()]
        return dataclasses.replace(found, arrived_bad=True, sample=sample)

    def _only_holder(self, values: Tensor) -> KeptBatch | None:
        holders = [batch for batch in list(self._kept) if batch.holds(values)]
        return holders[0] if len(holders) == 1 else None


def _definition(kind: type) -> Dataset:
    code = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    return Dataset(kind.__name__, code and code.co_filename, code and code.co_firstlineno)


def _have_same_values(field: Tensor, values: Tensor) -> bool:
    """Whether they hold the same numbers in the same order, whatever the dtype or the shape."""
    with tolerated("compare a batch's values"):  # such as a tensor that has no data
        if field.numel() == values.numel() > 0:
            return equal(field.reshape(-1), values.reshape(-1).double())
    return False
