"""accelerate's dispatching loader, which loads on the first rank and sends to the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..replacing import Function, replace_method
from ..startup.imports import after_import


def follow_dispatched_batches(on_batch: Callable[[Any], None]) -> None:
    """Tell of each batch that this process gets from another, and so from no DataLoader.

    The loader has just waited for the device, to receive the description of the next batch.
    """

    def iterate(_iterate: Function, loader: Any) -> Iterator[Any]:
        for batch in _iterate(loader):
            if loader.state.process_index != 0:
                on_batch(batch)
            yield batch

    def cover(module: Any) -> None:
        if hasattr(module, "DataLoaderDispatcher"):
            replace_method(module.DataLoaderDispatcher, "__iter__", iterate)

    after_import("accelerate.data_loader", cover)
