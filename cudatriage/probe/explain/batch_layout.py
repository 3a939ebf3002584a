"""Places an element among the remembered batches with no tracing: its batch, and its sample there.

The batch is found by comparing values. As to the sample, only the default collate function is taken
on trust. Any other may sort, pad or concatenate, so its samples are fetched again and collated in
parts, and only what that proves is used.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import default_collate, default_convert

from ..context.stack import LiveFrames
from ..data.contents import comparable
from ..history.batches import Batch, Batches, Field
from ..tensors import Index, Path, equal, leaves, on_host, unravel, whole_storage

UNKNOWN = -1
Collated = dict[Path, Tensor]
DISTINCT_VALUES_FOR_PROOF = 3
ELEMENTS_FOR_PROOF = 16


def rows(batch: Batch, field: Field, values: Tensor) -> Tensor:
    """For each element of the field, a position in `batch.indices`, or UNKNOWN."""
    result = torch.full(values.shape, UNKNOWN, dtype=torch.int32, device="cpu")
    count = len(batch.indices or ())
    if count == 1:
        return result.fill_(0)
    is_default = batch.collate in (default_collate, default_convert)
    if count and is_default and not batch.parts.fetches_whole_batches:
        if batch.collate is default_collate and values.shape[:1] == (count,):
            order = torch.arange(count, dtype=torch.int32, device="cpu")
            result.copy_(order.view(-1, *[1] * (values.dim() - 1)))
        return result
    parts = _recollate(batch) if count else None
    if parts is not None:
        parts.mark(result, field.path, on_host(values))
    return result


@functools.lru_cache(maxsize=1)
def _recollate(batch: Batch) -> _Parts | None:
    try:
        return batch.in_fetcher(functools.partial(_collate_in_parts, batch))
    except Exception:  # it is the job's code, run outside the job's loader
        return None


def alone(batch: Batch, sample: Any) -> Collated:
    """The tensors of a batch that holds only this sample. Call it from within the fetcher."""
    data = batch.collate([copy.deepcopy(sample)]) if batch.collate else default_convert(sample)
    return {path: on_host(tensor) for path, tensor in leaves(data)}


def forget() -> None:
    _recollate.cache_clear()


def _collate_in_parts(batch: Batch) -> _Parts:
    samples = [batch.sample(index) for index in batch.indices or ()]
    function: Any = batch.collate

    def collate(start: int, stop: int) -> Collated:
        # Collate functions sort their argument and pop keys from its items.
        data = function(copy.deepcopy(samples[start:stop]))
        return {path: on_host(tensor) for path, tensor in leaves(data)}

    whole = collate(0, len(samples))
    keeps_order = all(
        _starts(whole.get(path), part)
        for stop in range(1, len(samples))
        for path, part in collate(0, stop).items()
        if part.dim()
    )
    return _Parts([collate(row, row + 1) for row in range(len(samples))], whole, keeps_order)


@dataclass
class _Parts:
    singles: list[Collated]  # each sample, collated alone
    whole: Collated
    keeps_order: bool  # each added sample only extends what the earlier ones made, in every field

    def mark(self, result: Tensor, path: Path, values: Tensor) -> None:
        pieces = [single[path] for single in self.singles if path in single]
        if len(pieces) == len(self.singles) and self._mark_by_position(result, path, values):
            return
        owners = self._equal_leaves(path, values)
        if len(owners) == 1:
            result.fill_(owners[0])
        elif len(pieces) == len(self.singles) and not any(isinstance(k, int) for k in path[1:]):
            _mark_by_value(result, pieces, values)

    def _mark_by_position(self, result: Tensor, path: Path, values: Tensor) -> bool:
        """The samples lie one after another along a dimension, in the order that they came."""
        pieces = [single[path] for single in self.singles]
        if path not in self.whole or not equal(self.whole[path], values):
            return False
        if any(piece.dim() != values.dim() for piece in pieces):
            return False
        dims = [d for d in range(values.dim()) if sum(p.size(d) for p in pieces) == values.size(d)]
        if len(dims) != 1 or not self.keeps_order:
            return False
        start = 0
        for row, piece in enumerate(pieces):
            slab = result.narrow(dims[0], start, piece.size(dims[0]))
            _corner(slab, piece).fill_(row)  # what lies outside the corner is padding
            start += piece.size(dims[0])
        return True

    def _equal_leaves(self, path: Path, values: Tensor) -> list[int]:
        """For batches that keep one tensor per sample, as detectors' lists of targets do."""
        if not any(isinstance(key, int) for key in path[-2:]):
            return []
        names = [key for key in path if isinstance(key, str)]
        return [
            row
            for row, single in enumerate(self.singles)
            if any(
                [key for key in other if isinstance(key, str)] == names and equal(leaf, values)
                for other, leaf in single.items()
            )
        ]


def _corner(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor[tuple(slice(size) for size in like.shape)]


def _starts(whole: Tensor | None, part: Tensor) -> bool:
    return whole is not None and whole.dim() == part.dim() and equal(_corner(whole, part), part)


def _mark_by_value(result: Tensor, pieces: list[Tensor], values: Tensor) -> None:
    """A value that only one sample holds, as often as the batch does, is that sample's.

    Two fetches can differ (random augmentation), so every sample must first be found again.
    """
    kinds, where, counts = comparable(values).unique(return_inverse=True, return_counts=True)
    holders = torch.zeros_like(counts)
    owner = torch.full_like(counts, UNKNOWN)
    for row, piece in enumerate(pieces):
        own, own_counts = comparable(piece).unique(return_counts=True)
        slots = torch.searchsorted(kinds, own).clamp(max=len(kinds) - 1)
        if not torch.equal(kinds[slots], own):
            return
        holders[slots] += 1
        owner[slots[counts[slots] == own_counts]] = row
    result.copy_(owner.masked_fill(holders != 1, UNKNOWN)[where])


def too_long(batch: Batch, limit: int) -> tuple[int, int] | None:
    """The longest sample and its length. None where all are too long, or several are as long.

    Each sample is collated alone, so that no other pads it.
    """
    lengths = {}
    for index in batch.indices or ():
        fields = alone(batch, batch.sample(index))
        masks = [int(t.sum(-1).max()) for path, t in fields.items() if "attention_mask" in path]
        rows = (t for t in fields.values() if t.dim() == 2 and not t.is_floating_point())
        lengths[index] = max(masks or [max(each.shape) for each in rows], default=0)
    longest = max(lengths.values(), default=0)
    holders = [index for index, length in lengths.items() if length == longest]
    some_fit = len(lengths) == 1 or min(lengths.values()) <= limit
    return (holders[0], longest) if longest > limit and len(holders) == 1 and some_fit else None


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
    return Sample(batch, batch.indices[row]) if batch.indices and row != UNKNOWN else None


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
    if not (same_memory or is_in_use or (copies and is_distinctive(copies[0][2]))):
        return None
    position = int(tensor.storage_offset()) + sum(i * s for i, s in zip(index, tensor.stride()))
    arrivals = []
    for batch, field, values in same_memory or copies:
        element = unravel(position, values.shape)
        sample = sample_at(batch, int(rows(batch, field, values)[element]))
        arrivals.append(Arrival(batch, field, values[element].item(), sample, element))
    answers = {(tuple(a.batch.indices or ()), a.sample and a.sample.index) for a in arrivals}
    return arrivals[-1] if len(answers) == 1 else None


def _is_delivered(field: Field, tensor: Tensor) -> bool:
    delivered = field.delivered()
    return delivered is not None and delivered.data_ptr() == tensor.untyped_storage().data_ptr()


def is_distinctive(values: Tensor) -> bool:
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
