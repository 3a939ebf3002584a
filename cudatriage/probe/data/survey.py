"""Reads one field of every sample, once the job has failed, to test causes against all the data.

One batch cannot tell labels that count from 1 from a model with one class too few. Whether any
sample at all has a 0 can.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..explain import batch_layout
from ..history.batches import Batch
from ..history.field_ranges import field_kind
from ..protocol.pinpoint import Pinpoint
from ..protocol.records import Measurements
from ..tensors import Path
from .datasets import size_of
from .fetcher import CannotFetch

MOST_SECONDS = 2.5


def survey(
    facts: Measurements, pinpoint: Pinpoint, batch: Batch, rejects: Callable[[float], bool]
) -> Measurements:
    """Adds nothing where the samples, fetched one by one, do not show the delivered value."""
    if isinstance(pinpoint.value, int) and facts.arrived_value == pinpoint.value:
        return batch.in_fetcher(lambda: _with_survey(facts, pinpoint, batch, rejects))
    return facts


def _with_survey(
    facts: Measurements, pinpoint: Pinpoint, batch: Batch, rejects: Callable[[float], bool]
) -> Measurements:
    value, guilty = pinpoint.value, pinpoint.sample
    size, deadline = (
        None if batch.is_stream else size_of(batch.dataset),
        time.monotonic() + MOST_SECONDS,
    )
    if not size or not batch.indices:
        return facts
    found: set[float] = set()
    beside: set[float] = set()
    count = bad = 0
    for index in _spread_out(size, first=batch.indices[0] if guilty is None else guilty):
        values = _values(batch, index, facts.field) - {facts.ignored}
        found |= values
        beside |= values if value in values else set()
        count += 1
        bad += any(map(rejects, values))
        if time.monotonic() > deadline:
            break
    if value not in found:
        return facts
    facts.surveyed, facts.dataset_size, facts.bad_samples = count, size, bad
    facts.all_min, facts.all_max, facts.all_has_zero = int(min(found)), int(max(found)), 0 in found
    facts.all_valid_max = max((int(each) for each in found if not rejects(each)), default=None)
    facts.beside_max = max((int(each) for each in beside - {value}), default=None)
    return facts


def _spread_out(size: int, first: int) -> Iterator[int]:
    """Every index once, in an order that covers a dataset sorted by class even if cut short."""
    stride = next(n for n in range(int(size * 0.618) or 1, size + 1) if math.gcd(n, size) == 1)
    return ((first + step * stride) % size for step in range(size))


def _values(batch: Batch, index: int, path: Path) -> set[Any]:
    fields = batch_layout.alone(batch, batch.sample(index))
    tensor = fields.get(path, fields.get(field_kind(path)))
    if tensor is None:
        raise CannotFetch("a batch of one sample lacks this field")
    return set(tensor.to(torch.int64).unique().tolist())
