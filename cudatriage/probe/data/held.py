"""Refers to a loader's dataset and collate function without keeping them alive."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset, Subset


class LoaderParts:
    """A list takes no weak reference, so one is held until `let_go` is called."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any] | None) -> None:
        self.kind, self.is_stream = type(dataset), isinstance(dataset, IterableDataset)
        self.fetches_whole_batches = _fetches_whole_batches(dataset)
        self._held: dict[str, Any] = {}
        self._dataset = self._reference("dataset", dataset)
        self._collate = None if collate is None else self._reference("collate", collate)

    @property
    def dataset(self) -> Any:
        """None once the job has dropped it."""
        return self._dataset()

    @property
    def collate(self) -> Callable[[Any], Any] | None:
        """None where the loader does no batching."""
        return None if self._collate is None else self._collate() or _dropped

    def let_go(self) -> None:
        self._held.clear()

    def let_go_if_dropped(self) -> None:
        """Of a list that nobody else holds: the dictionary and the call's argument make two."""
        if "dataset" in self._held and sys.getrefcount(self._held["dataset"]) <= 2:
            self.let_go()

    def _reference(self, name: str, value: Any) -> Callable[[], Any]:
        try:
            return weakref.WeakMethod(value) if inspect.ismethod(value) else weakref.ref(value)
        except TypeError:
            held = self._held
            held[name] = value
            return lambda: held.get(name)


def _dropped(samples: Any) -> Any:
    raise ReferenceError("the job has dropped this collate function")


def _fetches_whole_batches(dataset: Any) -> bool:
    """Such a `__getitems__` may give the samples in an order of its own."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return hasattr(type(dataset), "__getitems__")
