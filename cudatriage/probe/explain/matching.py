"""Finding a tensor among the remembered batches by its values, with no tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..context.stack import LiveFrames
from ..history.batches import Batch, Batches, Field
from ..tensors import Index, equal, leaves, on_host, unravel, whole_storage
from . import batch_layout

DISTINCT_VALUES_FOR_PROOF = 3
ELEMENTS_FOR_PROOF = 16


@dataclass(frozen=True)
class Sample:
    batch: Batch
    index: int  # in the dataset given to the loader


@dataclass(frozen=True)
class Arrival:
    """An element as a loader delivered it."""

    batch: Batch
    field: Field
    value: Any
    sample: Sample | None
    element: Index  # in the field


def sample_at(batch: Batch, row: int) -> Sample | None:
    return (
        Sample(batch, batch.indices[row]) if batch.indices and row != batch_layout.UNKNOWN else None
    )


def find_arrival(
    tensor: Tensor, index: Index, batches: Batches, in_use: int | None
) -> Arrival | None:
    """Where the memory behind `tensor` is an unchanged copy of exactly one delivered tensor.

    Whole storages are compared, so any view of that copy is placed exactly.
    """
    storage = whole_storage(tensor)
    copies = [
        (batch, field, values)
        for batch in list(batches.recent)
        for field, values in batch.kept()
        if values.numel() == storage.numel() and equal(values.reshape(-1), storage)
    ]
    same_memory = [copy for copy in copies if _is_delivered(copy[1], tensor)]
    # That a plain tensor equals the very batch in use is no chance.
    is_in_use = len(copies) == 1 and copies[0][0].serial == in_use and storage.numel() > 1
    if not (same_memory or is_in_use or (copies and _is_distinctive(copies[0][2]))):
        return None
    position = int(tensor.storage_offset()) + sum(i * s for i, s in zip(index, tensor.stride()))
    arrivals = []
    for batch, field, values in same_memory or copies:
        element = unravel(position, values.shape)
        sample = sample_at(batch, int(batch_layout.rows(batch, field, values)[element]))
        arrivals.append(Arrival(batch, field, values[element].item(), sample, element))
    answers = {(tuple(a.batch.indices or ()), a.sample and a.sample.index) for a in arrivals}
    return arrivals[-1] if len(answers) == 1 else None


def _is_delivered(field: Field, tensor: Tensor) -> bool:
    delivered = field.delivered()
    return delivered is not None and delivered.data_ptr() == tensor.untyped_storage().data_ptr()


def _is_distinctive(values: Tensor) -> bool:
    """Whether it is too varied to equal a batch by chance."""
    distinct = on_host(values).double().unique().numel()
    return distinct >= DISTINCT_VALUES_FOR_PROOF or (
        distinct > 1 and values.numel() >= ELEMENTS_FOR_PROOF
    )


def batches_held(
    stack: LiveFrames, batch_of: Callable[[Tensor], Batch | None], *, in_objects: bool = False
) -> Iterator[set[Batch]]:
    """For each frame that holds any, innermost first, the batches that its tensors came from.

    That shows which batch is in use: the last one delivered may have been read ahead.
    """
    for frame in stack:
        values = [each for each in frame.f_locals.values() if not isinstance(each, Module)]
        depths = (3 if in_objects else int(isinstance(v, (dict, list, tuple))) for v in values)
        tensors = (t for value, depth in zip(values, depths) for _, t in leaves(value, depth))
        if held := set(filter(None, map(batch_of, tensors))):
            yield held


def batch_in_use(stack: LiveFrames, batches: Batches) -> Batch | None:
    """The one batch whose values the innermost frame holds, judged with no tracing."""
    current = (batch for batch in list(batches.recent) if not batch.epoch.over)
    fields = [(batch, values) for batch in current for _, values in batch.kept()]

    def batch_of(tensor: Tensor) -> Batch | None:
        sources = {batch for batch, values in fields if equal(values, tensor)}
        return sources.pop() if len(sources) == 1 else None

    held = next(batches_held(stack if fields else [], batch_of), set())
    return held.pop() if len(held) == 1 else None
