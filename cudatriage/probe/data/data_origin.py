"""Runs a dataset's or a collate function's code again, to see where a delivered value came from."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from ..context.job_objects import attributes
from ..explain import batch_layout
from ..explain.batch_layout import Arrival
from ..libraries.adapter import Read
from ..libraries.adapters import ONLY_MOVE_VALUES
from ..protocol.debug_log import tolerated
from .contents import Wanted
from .datasets import unwrap
from .sample_reads import Trail
from .statement_walk import StatementLog, walk_back

MOST_FETCHES = 40
MOST_SECONDS = 5.0
LIKE_ENOUGH = 0.1  # below this, it is another part of the sample that happens to hold the value
_NOT_FOLLOWED = {"torch", "builtins", "functools", *ONLY_MOVE_VALUES}


@dataclass
class DataOrigin:
    added_by: Literal["dataset", "collate"] | None = None
    trail: Trail = field(default_factory=Trail)
    reads: list[Read] | None = None  # of a fetch that gave the value
    is_random: bool = False


def data_origin(arrival: Arrival, rejects: Callable[[float], bool]) -> DataOrigin:
    batch, values = arrival.batch, arrival.field.values()
    if values is None or not batch.indices or (batch.is_stream and not batch.samples):
        return DataOrigin()
    whole = Wanted(arrival.value, values)
    if arrival.sample is None:
        return _in_collate(arrival, whole, rejects)
    index = arrival.sample.index
    own = values[batch_layout.rows(batch, arrival.field, values) == batch.indices.index(index)]
    wanted = Wanted(arrival.value, own) if own.numel() else whole
    deadline = time.monotonic() + MOST_SECONDS
    for fetches in range(MOST_FETCHES):
        log = StatementLog(_packages(unwrap(batch.dataset, index)[0]))
        sample = log.run(functools.partial(batch.sample, index))
        if _holds(wanted, sample):
            trail = walk_back(log.calls, wanted, rejects)
            return DataOrigin("dataset", trail, log.reads, is_random=fetches > 0)
        if time.monotonic() > deadline:
            break
    return _in_collate(arrival, whole, rejects)


def _holds(wanted: Wanted, value: Any) -> bool:
    return wanted.likeness(value) >= (LIKE_ENOUGH if isinstance(wanted.value, int) else 1e-12)


def _in_collate(arrival: Arrival, wanted: Wanted, rejects: Callable[[float], bool]) -> DataOrigin:
    batch, collate = arrival.batch, arrival.batch.collate
    samples = copy.deepcopy([batch.sample(index) for index in batch.indices or ()])
    if collate is None:
        return DataOrigin()
    likeness = wanted.likeness(samples)
    # Another field of the samples may hold the value by chance, as tokens do beside padded tags.
    was_absent = not likeness or _is_in_no_sample_alone(arrival, wanted, samples)
    if likeness >= LIKE_ENOUGH and not was_absent:
        return DataOrigin()
    log = StatementLog(_packages(collate, *attributes(collate).values()))
    if not _holds(wanted, log.run(functools.partial(collate, samples))):
        return DataOrigin()
    trail = walk_back(log.calls, wanted, rejects)
    # A collate function that tokenizes makes every id, yet the text is what holds the token.
    is_its_own = trail.origin is not None or (was_absent and arrival.sample is None)
    return DataOrigin("collate", Trail(trail.origin)) if is_its_own else DataOrigin()


def _is_in_no_sample_alone(arrival: Arrival, wanted: Wanted, samples: list[Any]) -> bool:
    """Whether the field lacks the value whenever one sample is collated by itself."""
    with tolerated("collate a sample alone"):  # such as a function that needs pairs
        alone = (batch_layout.alone(arrival.batch, each) for each in samples)
        fields = (each.get(arrival.field.path) for each in alone)
        return all(each is not None and not wanted.likeness(each) for each in fields)
    return False


def _packages(*owners: Any) -> set[str]:
    modules = (getattr(each, "__module__", None) for each in owners if each is not None)
    return {name.partition(".")[0] for name in modules if isinstance(name, str)} - _NOT_FOLLOWED
