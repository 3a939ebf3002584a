"""What a dataset shows of itself and of one sample, and how to refer to one that the job holds."""

from __future__ import annotations

import bisect
import dataclasses
import inspect
import re
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from ..context.job_objects import JobObjects, attributes
from ..libraries.adapters import ask
from ..protocol.pinpoint import Dataset, Pinpoint
from ..protocol.records import Measurements

_STRAY_FOLDER = re.compile(r"\.\w+|__MACOSX|__pycache__|lost\+found|@eaDir")


class LoaderParts:
    """Refers to a loader's dataset and collate function without keeping them alive.

    A list takes no weak reference, so one is held until `let_go` is called.
    """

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


def with_sample(pinpoint: Pinpoint, dataset: Any, index: int | None) -> Pinpoint:
    """Adds what is known of a dataset and, where it is known, one sample of it."""
    if dataset is None:  # the job has dropped it
        return dataclasses.replace(pinpoint, sample=index)
    inner, inner_index = unwrap(dataset, index)
    return dataclasses.replace(
        pinpoint,
        dataset=_definition(inner),
        sample=index,
        underlying_sample=inner_index if isinstance(dataset, Subset) else None,
    )


def add_class_facts(facts: Measurements, dataset: Any, job: JobObjects) -> None:
    inner = unwrap(dataset, None)[0]
    if inner is None:
        return
    if names := _class_names(inner):
        facts.class_count = len(names)
        facts.stray_class = next(filter(_STRAY_FOLDER.fullmatch, names), None)
        for other in map(_class_names, job.instances("Dataset")):
            # A class that only follows all of the other split's moves no label.
            if other and set(other) < set(names) and other != names[: len(other)]:
                facts.unshared_class = min(set(names) - set(other))
                facts.other_class_count = len(other)


def _class_names(dataset: Any) -> list[str]:
    own = getattr(unwrap(dataset, None)[0], "__dict__", {})
    # timm keeps them one step down, on the dataset's reader.
    holders = (own, *(getattr(value, "__dict__", {}) for value in own.values()))
    lists = (each.get(key) for each in holders for key in ("classes", "class_to_idx"))
    names = next((each for each in lists if isinstance(each, (list, tuple, dict))), ())
    return list(names) if all(isinstance(name, str) for name in names) else []


def loader_name(dataset: Any, job: JobObjects, loader: Any = None) -> str | None:
    """What the job calls this dataset's loader. Where two share it, `loader` decides."""

    def loads(value: Any) -> bool:
        inner = value if isinstance(value, DataLoader) else attributes(value).get("loader")
        if not isinstance(inner, DataLoader) or inner.dataset is not dataset:
            return False
        return loader is None or inner.batch_sampler is loader.batch_sampler

    names = (name for name, value in job.variables.items() if loads(value))
    return ask(lambda each: each.loader_name(job)) or next(names, None) or job.name_of(dataset)


def size_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def unwrap(dataset: Any, index: int | None) -> tuple[Any, int | None]:
    """The dataset beneath any Subset or ConcatDataset, and the sample's index there."""
    # Judged by the method, as a subclass with its own __getitem__ may index differently.
    getter = getattr(type(dataset), "__getitem__", None)
    if getter is Subset.__getitem__:
        return unwrap(dataset.dataset, None if index is None else int(dataset.indices[index]))
    if getter is ConcatDataset.__getitem__ and index is not None:
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return unwrap(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _definition(dataset: Any) -> Dataset:
    if isinstance(own := attributes(dataset).get("stands_for"), Dataset):  # one of a scan's making
        return own
    method = "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__"
    code = getattr(inspect.unwrap(getattr(type(dataset), method)), "__code__", None)
    name = type(dataset).__name__
    return Dataset(name, code.co_filename, code.co_firstlineno) if code else Dataset(name)
