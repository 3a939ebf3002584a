"""Explains what a pass found: each check's census, and a bad sample as if the job had met it."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects
from ..data import fetcher
from ..data.census_taking import as_census
from ..data.datasets import LoaderParts
from ..data.value_tally import MOST_COMPARED, ValueTally
from ..explain.census_plan import reaches_batch, shifts_along
from ..explain.investigation import Investigation
from ..explain.lookup import JobHistory
from ..explain.value_path import whole_way
from ..history.batches import Batch, Field, as_numbers
from ..history.job_constants import JobConstants
from ..history.tracer import Tracer
from ..hooks.events import Epoch
from ..libraries.adapters import ask
from ..protocol.census import Census, Shift, Split
from ..protocol.debug_log import tolerated
from ..protocol.scan_results import BadSample
from ..tensors import unravel
from .batch_check import BatchChecker, Example
from .data_pass import DataPass
from .recipe import Fields


def investigate_example(
    checker: BatchChecker,
    position: int,
    example: Example,
    job: JobObjects,
    note: Callable[[str], None],
) -> Investigation | None:
    """Investigate an example by running the recipe under a tracer, each op at its own line."""
    history, needs = _traced(checker, example, note)
    need = None
    if position < checker.sample_check:
        check, need = checker.checks[position], needs[position]
        site, op = check.site, check.op
    elif own := ask(lambda each: each.sample_check((example.samples or [None])[0])):
        site, op, need = CallSite(None, None), own.listed_as.op, own.need
    if need is None or not need.bad.any():
        return None
    objects = site.objects
    if not objects.variables:  # they were let go after an earlier pass
        objects = dataclasses.replace(job, modules=objects.modules)
    site = dataclasses.replace(
        site, step=None, global_step=None, shape=None, batch=0, objects=objects
    )
    work = Investigation(op, need, site, history, note)
    work.run()
    blamed = example.indices if example.culprit is None else [example.indices[example.culprit]]
    indices = set(as_numbers(blamed) or ())
    if len(indices) == 1:
        work.set_sample(indices.pop())
    return work.find_source()


def _traced(
    checker: BatchChecker, example: Example, note: Callable[[str], None]
) -> tuple[JobHistory, list[Requirement | None]]:
    """Run the recipe on a batch under a tracer of its own."""
    tracer = Tracer(lambda: 0, note)
    fields = {path: tensor.clone() for path, tensor in example.fields.items()}
    kept = [Field(path, tensor, copy=True) for path, tensor in fields.items()]
    parts = LoaderParts(checker.dataset, checker.collate)
    batch = Batch(0, parts, as_numbers(example.indices), Epoch(), kept, example.samples)
    history = JobHistory(log=tracer.log)
    history.batches.recent.append(batch)
    tracer.tag(batch)
    return history, checker.recipe.run(fields, tracer.run)


def censuses(
    done: DataPass,
    rows: list[BadSample],
    shown: Fields,
    constants: JobConstants,
    about: Split,
    note: Callable[[str], None],
) -> Iterator[tuple[int, Census, ValueTally]]:
    """For each check of an index with a fixed limit: its position, and what the pass counted.

    `rows` are the pass's bad samples, `shown` is a real step's batch, and `about` names the loader.
    """
    history, needs = _traced(done.checker, Example([], shown, None), note)
    for position, (check, need) in enumerate(zip(done.checker.checks, needs)):
        argument = check.argument
        if position not in done.counts or not (argument and argument.rule) or argument.limit:
            continue
        tally = _tally(
            done, position, argument.rule, [row for row in rows if row.check == position]
        )
        tally.name, tally.size = about.name, about.size
        shifts = _shifts(history, need) if need and argument.reads else None
        yield position, as_census([tally], constants.of(argument.reads, ()), shifts), tally


def _shifts(history: JobHistory, need: Requirement) -> tuple[Shift, ...] | None:
    """Follow a few elements back until one comes from the batch: others may be the job's fill."""
    flat = need.tensor.flatten()
    starts = {int(flat.argmax()), int(flat.argmin()), 0, len(flat) // 2} if len(flat) else set()
    for start in sorted(starts):
        assert history.log is not None
        way = whole_way(history.log, need.tensor, unravel(start, need.tensor.shape))
        if reaches_batch(way):
            return shifts_along(way)
    return None


def _tally(done: DataPass, check: int, rule: Requirement, rows: list[BadSample]) -> ValueTally:
    counts = done.counts[check]
    tally = ValueTally(rule, read=done.checked, counts=counts)
    tally.numbering = done.numberings[check]
    if check not in done.has_long_rows:
        tally.samples = Counter({**counts.good, **counts.bad})
    numbered = {row.sample: row for row in rows if row.sample is not None}
    tally.bad_samples = len(numbered)
    tally.bad = {
        key: (int(row.value or 0),)
        for key, row in itertools.islice(numbered.items(), MOST_COMPARED)
    }
    if done.draws is None or not any(row.source and row.source.files for row in rows):
        return tally
    keys = done.draws.keys[:: max(1, len(done.draws.keys) // MOST_COMPARED)]
    tally.good = [key for key in keys if key not in numbered]

    def with_files() -> ValueTally:
        tally.compare_files(done.checker.dataset)
        return tally

    with tolerated("compare the bad samples' files"):
        return fetcher.run(with_files, needs_this_process=done.needs_this_process)
    return tally
