"""Takes the census: one checked argument over the whole dataset, as its op would get it.

One batch cannot tell labels that count from 1 from a model with one class too few. Whether any
sample at all has a 0 can. So once the job has failed, the plan's recipe is run on each sample, in
the fetcher, until the data or the time runs out. The job's other loaders are then read likewise.

A recipe expects a batch, and the counts are by sample. `_Reader` finds out how to give it one
sample, by comparing that with what it makes of several together.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..context.job_objects import JobObjects, objects_in
from ..explain.census_plan import STORED, CensusPlan, Stored
from ..history.batches import Batch, as_numbers
from ..history.field_ranges import field_kind
from ..libraries.adapters import ask
from ..protocol.census import Census, JobConstant, Shift
from ..protocol.debug_log import tolerated
from ..scan.batch_check import BatchChecker
from ..scan.draws import draws_of
from ..scan.recipe import LITERAL, MOST_SIZES, Argument, Recipe
from ..tensors import on_host
from . import fetcher
from .datasets import LoaderParts, loader_name, size_of
from .value_tally import ValueTally, values_in

OWN_SECONDS, ALL_SECONDS = 2.5, 3.5  # for the split that failed, and for all of them
GRACE_SECONDS = 10.0  # after which data code that hangs is given up
SAMPLER_SECONDS, LARGEST_SAMPLED = 0.2, 200_000  # for a sampler that must be run to be known
MOST_SPLITS = 4
TRIED = 4  # samples, from which the way to read the rest is learned
CHUNK_ELEMENTS, CHUNK_SAMPLES, CHUNK_SECONDS = 2**20, 512, 0.1
# A dataset that has no loader yet may also be a stage in the making of another.
_NAMES_A_SPLIT = re.compile(r"(?i)(?<![a-z])(?:train|val|dev|eval|test|hel?d_?out|holdout)")


def take_census(
    plan: CensusPlan, value: int, sample: int | None, job: JobObjects
) -> list[ValueTally]:
    """Count the split that failed, and then the others. Empty unless the first shows `value`."""
    began, source = time.monotonic(), plan.source
    if isinstance(source, Stored):
        tally = _count_stored(plan.argument, source, began + OWN_SECONDS)
        return [tally] if value in tally.counts.bad else []
    if source.dataset is None or not source.indices:
        return []
    loader = _loader_of(source, plan.sampler)
    first = [*([] if sample is None else [sample]), *source.indices]
    batch_size = len(source.indices)

    # A limit that may follow the batch must be seen not to, which taking it literally would hide.
    methods = [each for each in _METHODS if each.level != LITERAL or not plan.argument.limit]

    def count_own(argument: Argument) -> tuple[ValueTally, _Method] | None:
        work = functools.partial(
            _count, loader, argument, methods, batch_size, first, began + OWN_SECONDS
        )
        return source.in_fetcher(work, OWN_SECONDS + GRACE_SECONDS)

    argument, counted = plan.argument, count_own(plan.argument)
    if counted is None and plan.fallback is not None:
        argument, counted = plan.fallback, count_own(plan.fallback)
    if counted is None:
        return []
    own, method = counted
    is_label = argument.rule is not None and argument.rule.family == "class-target"
    if value not in own.counts.bad and not (is_label and value == own.padding):
        return []
    own.name = loader_name(source.dataset, job, loader if plan.sampler is not None else None)
    if source.is_stream and sample not in own.bad:  # it did not begin again from its start
        own.size = None
    deadline = max(began + ALL_SECONDS, time.monotonic() + ALL_SECONDS - OWN_SECONDS)

    def count_others() -> list[ValueTally]:
        others, found = list(_other_loaders(loader, plan.earlier, job))[:MOST_SPLITS], []
        for at, (name, other) in enumerate(others):
            share = (deadline - time.monotonic()) / (len(others) - at)
            with tolerated("count another split"):
                until = time.monotonic() + share
                counted = _count(other, argument, [method], batch_size, [], until)
                if counted and counted[0].layout == own.layout:
                    counted[0].name = name
                    found.append(counted[0])
        return found

    with tolerated("count the job's other splits"):
        return [own, *source.in_fetcher(count_others, ALL_SECONDS + GRACE_SECONDS)]
    return [own]


def as_census(
    tallies: list[ValueTally],
    constants: tuple[JobConstant, ...] | None,
    shifts: tuple[Shift, ...] | None,
) -> Census:
    """Put together the census of the first of these splits."""
    own, *others = tallies
    if own.padding is not None:
        constants = (*(constants or ()), JobConstant(own.padding, "padding"))
    is_exact = not any(each.counts.binned for each in tallies)
    return Census(
        **vars(own.split()),
        splits=tuple(each.split() for each in others),
        distinct_in_all=len(own.values.union(*(t.values for t in others))) if is_exact else None,
        constants=constants,
        shifts=shifts,
    )


def _count_stored(argument: Argument, stored: Stored, deadline: float) -> ValueTally:
    assert argument.rule is not None
    recipe, rows = Recipe([argument], LITERAL), None
    if stored.rows is not None:
        rows = on_host(stored.rows)
        rows = rows.nonzero()[:, 0] if rows.dtype is torch.bool else rows.unique()
    tally = ValueTally(argument.rule, stored.name, len(stored.tensor if rows is None else rows))
    step = max(1, CHUNK_ELEMENTS // max(1, stored.tensor[0].numel()))
    for start in (step * each for each in _spread_out(math.ceil((tally.size or 0) / step))):
        keys: Any = range(start, min(start + step, len(stored.tensor)))
        chosen: Any = slice(start, start + step)
        if rows is not None:
            chosen = rows[chosen]
            keys = chosen.tolist()
        (need,) = recipe.run({STORED: on_host(stored.tensor[chosen])})
        if need is None or time.monotonic() > deadline:
            break
        tally.add_rows(keys, need.tensor.reshape(len(keys), -1))
    return tally


@dataclass(frozen=True)
class _Method:
    """How to get one sample's part of an argument."""

    level: int  # which of the recipe's numbers follow the batch
    fills_batch: bool  # with copies of the sample, as the recipe may need its full size
    is_one_place: bool  # the argument is of one place in the batch, as in `targets[k]`


_METHODS = [
    _Method(level, *how)
    for level in (MOST_SIZES, LITERAL)
    for how in ((False, False), (False, True), (True, True), (True, False))
]


class _Reader:
    """Makes the argument for samples of one loader. It is used within the fetcher."""

    def __init__(self, loader: Any, argument: Argument, method: _Method, batch_size: int) -> None:
        is_batched = loader.batch_sampler is not None
        collate = loader.collate_fn if is_batched else lambda samples: loader.collate_fn(samples[0])
        self._recipe, self.method = Recipe([argument], method.level), method
        self.checker = BatchChecker(loader.dataset, collate, batch_size, [], self._recipe)
        self.padding: int | None = None

    def argument(self, samples: list[Any]) -> Tensor:
        (need,) = self._recipe.run(self.checker.fields(samples))
        rule = self._recipe.arguments[0].rule
        if need is None or rule is None or need.limit != rule.limit:
            raise fetcher.CannotFetch("the recipe or its limit does not hold for these samples")
        return need.tensor

    def values(self, sample: Any) -> Counter[int]:
        copies = self.checker.batch_size if self.method.fills_batch else 1
        counts = values_in(self.argument([sample] * copies))
        if copies == 1 or self.method.is_one_place:
            return counts
        return Counter({value: math.ceil(count / copies) for value, count in counts.items()})

    def add_to(
        self, tally: ValueTally, chunk: list[tuple[int, Any]], row_length: int | None
    ) -> int:
        """Count these samples, all at once if each gives a row. Gives how many could not be."""
        keys, read = [key for key, _ in chunk], tally.read
        with tolerated("count several samples at once"):
            rows = self.argument([each for _, each in chunk]) if row_length and chunk else None
            if rows is not None and rows.numel() == len(chunk) * (row_length or 0):
                tally.add_rows(keys, rows.reshape(len(chunk), -1))
                return 0
        for key, sample in chunk:
            with tolerated("count a sample's values"):
                tally.add(key, self.values(sample))
        return len(chunk) - (tally.read - read)

    def is_sound(self, samples: list[Any]) -> bool:
        """Whether a batch of these samples gives what they give one by one, apart from padding."""
        with tolerated("try a way to count samples"):
            return self._agrees(samples)
        return False

    def _agrees(self, samples: list[Any]) -> bool:
        batch = list(itertools.islice(itertools.cycle(samples), self.checker.batch_size))
        together, each = values_in(self.argument(batch)), list(map(self.values, samples))
        if together != values_in(self.argument(batch)):
            return True  # the collate function draws at random, so nothing can be compared
        if self.method.is_one_place:
            return together in each
        if self.method.fills_batch:  # what only one place of the batch gets belongs to no sample
            filled = values_in(self.argument(batch[:1] * len(batch)))
            if any(count % len(batch) for count in filled.values()):
                return False
        apart = sum(itertools.islice(itertools.cycle(each), len(batch)), Counter[int]())
        added, is_padded = together - apart, sum(together.values()) > sum(apart.values())
        for value, count in added.most_common(1) if is_padded else ():
            self.padding = value if 2 * count > sum(added.values()) else None
        return bool(apart) and apart.keys() <= together.keys() and (is_padded or not added)

    def row_length(self, samples: list[Any]) -> int | None:
        """The elements of each sample, if a batch of any size has a row of that many for each."""
        if self.method.fills_batch or self.method.is_one_place or len(samples) < 2:
            return None
        with tolerated("read several samples at once"):
            rows = [self.argument([sample]).flatten() for sample in samples]
            lengths = set(map(len, rows))
            if len(lengths) == 1 and torch.equal(self.argument(samples).flatten(), torch.cat(rows)):
                return lengths.pop()
        return None


class _Samples:
    """Hands out a loader's samples with their indices, each once, in a spread-out order."""

    def __init__(self, loader: Any, first: list[int]) -> None:
        self._dataset, self.failed, self.is_over = loader.dataset, 0, False
        self.size: int | None = None
        self._keys: Iterator[int] | None = None
        if isinstance(self._dataset, IterableDataset):
            self._stream = enumerate(self._dataset)
            return
        keys, ahead = _drawn_keys(loader), dict.fromkeys(first)
        spread = (keys[at] for at in _spread_out(len(keys)))
        # The batch that failed may hold one class alone, so only its bad sample is tried first.
        start = [*first[:1], *itertools.islice(spread, TRIED), *ahead]
        listed = dict.fromkeys(start)
        self._keys = itertools.chain(listed, (key for key in spread if key not in listed))
        self.size = len(keys) + sum(key not in keys for key in ahead)

    def take(self, count: int) -> list[tuple[int, Any]]:
        """Up to `count` more. A sample that raises is left out."""
        if self._keys is None:
            taken = list(itertools.islice(self._stream, count))
            self.is_over = len(taken) < count
            return taken
        keys = list(itertools.islice(self._keys, count))
        self.is_over = len(keys) < count
        with tolerated("load samples for the census"):
            return list(zip(keys, fetcher.fetch_all(self._dataset, keys))) if keys else []
        taken = []
        for key in keys:
            with tolerated("load a sample for the census"):
                taken.append((key, fetcher.fetch(self._dataset, key)))
        self.failed += len(keys) - len(taken)
        return taken


def _count(
    loader: Any,
    argument: Argument,
    methods: list[_Method],
    batch_size: int,
    first: list[int],
    deadline: float,
) -> tuple[ValueTally, _Method] | None:
    """From within the fetcher: count a loader's samples, by the first method that proves sound."""
    assert argument.rule is not None
    samples = _Samples(loader, first)
    chunk = samples.take(TRIED)
    tried = [sample for _, sample in chunk]
    readers = (_Reader(loader, argument, method, batch_size) for method in methods)
    reader = next((each for each in readers if tried and each.is_sound(tried)), None)
    if reader is None:
        return None
    fields, row_length = reader.checker.fields(tried[:1]), reader.row_length(tried)
    tally = ValueTally(argument.rule, size=samples.size, padding=reader.padding)
    tally.layout = {(field_kind(path), each.dtype, each.dim()) for path, each in fields.items()}
    elements = sum(each.numel() for each in fields.values())
    most, count = max(1, min(CHUNK_SAMPLES, CHUNK_ELEMENTS // max(1, elements))), 1
    while True:
        began = time.monotonic()
        samples.failed += reader.add_to(tally, chunk, row_length)
        if samples.is_over or time.monotonic() > deadline:
            break
        chunk = samples.take(count)
        count = min(most, 2 * count) if time.monotonic() - began < CHUNK_SECONDS else count
    if samples.failed > tally.read / 10:  # what is left may be unlike the whole
        return None
    if samples.size is None:
        tally.size = tally.read + samples.failed if samples.is_over else None
    else:
        tally.compare_files(loader.dataset)
    return tally, reader.method


def _spread_out(size: int) -> Iterator[int]:
    """Every index once, in an order that covers a dataset sorted by class even if cut short."""
    stride = next(n for n in itertools.count(int(size * 0.618) or 1) if math.gcd(n, size or 1) == 1)
    return (step * stride % size for step in range(size))


def _drawn_keys(loader: Any) -> Sequence[int]:
    """The indices that the loader's sampler can draw. All, where that is too slow to find out."""
    everything = range(size_of(loader.dataset) or 0)
    with tolerated("find what a sampler draws"):
        drawn = draws_of(loader, SAMPLER_SECONDS) if len(everything) <= LARGEST_SAMPLED else None
        if drawn and not (drawn.has_more or drawn.is_one_ranks):
            return (
                drawn.keys
                if isinstance(drawn.keys, range)
                else as_numbers(drawn.keys) or everything
            )
    return everything


def _loader_of(batch: Batch, sampler: Any) -> Any:
    """A loader like the one that gave this batch, which the job may no longer hold."""
    if batch.collate is None:
        return DataLoader(batch.dataset, None, sampler=None if batch.is_stream else sampler)
    if batch.is_stream or sampler is None:
        return DataLoader(batch.dataset, collate_fn=batch.collate)
    return DataLoader(batch.dataset, batch_sampler=sampler, collate_fn=batch.collate)


def _other_loaders(
    own: Any, earlier: Sequence[LoaderParts], job: JobObjects
) -> Iterator[tuple[str, Any]]:
    """The job's other loaders by name, and then one for each dataset that has none yet."""
    named = [(job.name_of(each), each) for each in job.instances("DataLoader")]
    later: list[Any] = ask(lambda each: each.later_loaders(job)) or []
    known = [own]
    for name, loader in (*later, *named):
        with tolerated("look at another loader"):
            if any(_draws_alike(loader, each) for each in known):
                continue
            known.append(loader)
            yield name or job.name_of(loader.dataset) or type(loader.dataset).__name__, loader
    used = {id(each.dataset): each for each in earlier if each.dataset is not None}
    alike = (each for each in job.variables.values() if type(each) is type(own.dataset))
    for dataset in (*(each.dataset for each in used.values()), *job.instances("Dataset"), *alike):
        name, parts = job.name_of(dataset) or "", used.get(id(dataset))
        if not (parts or _NAMES_A_SPLIT.search(name)):
            continue
        if not any(_overlaps(dataset, each.dataset) for each in known):
            is_batched = parts.collate is not None if parts else own.batch_sampler is not None
            collate = parts.collate if parts else own.collate_fn
            known.append(DataLoader(dataset, 1 if is_batched else None, collate_fn=collate))
            yield name or type(dataset).__name__, known[-1]


def _draws_alike(left: Any, right: Any) -> bool:
    if left.dataset is not right.dataset:
        return False
    if isinstance(left.dataset, IterableDataset) or left.batch_sampler is right.batch_sampler:
        return True
    return set(_drawn_keys(left)) == set(_drawn_keys(right))


def _holds(outer: Any, inner: Any) -> bool:
    """Whether a dataset is the other, or is built on it as a Subset is."""
    return any(each is inner for each in objects_in(outer, 3, MOST_SPLITS * 8))


def _overlaps(dataset: Any, other: Any) -> bool:
    """Whether one holds the other, or is a trainer's copy of it with fewer columns."""
    is_table = ask(lambda each: each.contents(dataset)) is not None
    is_copy = is_table and size_of(dataset) == size_of(other)
    return is_copy or _holds(dataset, other) or _holds(other, dataset)
