"""Investigates one bad sample that a pass found, as if the job had met it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects
from ..data.held import LoaderParts
from ..explain.investigation import Investigation
from ..explain.lookup import JobHistory
from ..history.batches import Batch, Field, as_numbers
from ..history.field_ranges import ValueCounts
from ..history.tracer import Tracer
from ..hooks.events import Epoch
from ..libraries.adapters import ask
from ..protocol.records import Finding, Measurements
from .batch_check import BatchChecker, Example


def investigate_example(
    checker: BatchChecker,
    position: int,
    example: Example,
    job: JobObjects,
    note: Callable[[str], None],
) -> Investigation | None:
    """Investigate an example by running the recipe under a tracer, each op at its own line."""
    history, need = _traced(checker, position, example, note)
    if position < checker.sample_check:
        site, op = checker.checks[position].site, checker.checks[position].op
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
    indices = set(as_numbers(example.indices) or ())
    if len(indices) == 1:
        work.set_sample(indices.pop())
    return work.find_source()


def _traced(
    checker: BatchChecker, position: int, example: Example, note: Callable[[str], None]
) -> tuple[JobHistory, Requirement | None]:
    tracer = Tracer(lambda: 0, note)
    fields = {path: tensor.clone() for path, tensor in example.fields.items()}
    kept = [Field(path, tensor, copy=True) for path, tensor in fields.items()]
    parts = LoaderParts(checker.dataset, checker.collate)
    batch = Batch(0, parts, as_numbers(example.indices), Epoch(), kept, example.samples)
    history = JobHistory(log=tracer.log)
    history.batches.recent.append(batch)
    tracer.tag(batch)
    if position == checker.sample_check:
        return history, None

    return history, checker.recipe.run(fields, tracer.run)[position]


def with_totals(finding: Finding, counted: ValueCounts, counts: tuple[int, int, int]) -> Finding:
    """Adds what the whole pass showed. `counts` are the samples checked, in all, and bad."""
    facts: Measurements = dataclasses.replace(finding.facts)
    valid = counted.good.keys() - {facts.ignored}
    values = valid | counted.bad.keys()
    if not values or finding.pinpoint.limit is None:
        return finding
    facts.surveyed, facts.dataset_size, facts.bad_samples = counts
    facts.all_min, facts.all_max, facts.all_has_zero = min(values), max(values), 0 in values
    facts.all_valid_max = max(valid, default=None)
    beside = (each.high for each in finding.pinpoint.histogram if not each.bad)
    facts.beside_max = max((int(each) for each in beside), default=None)
    return dataclasses.replace(finding, facts=facts)
