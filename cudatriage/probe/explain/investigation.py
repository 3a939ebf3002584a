"""Finds all that can be said of a bad tensor. It needs no live frame, so it can run later."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

from ..capsule.store import save_capsule
from ..checks.requirement import Requirement
from ..checks.violation import CallSite, KernelRequirement, Violation
from ..data import datasets
from ..data.census_taking import as_census, take_census
from ..data.datasets import LoaderParts
from ..data.source_search import SourceSearch
from ..data.value_tally import ValueTally
from ..history.batches import Batch, as_numbers
from ..hooks.events import Epoch
from ..libraries.adapters import ask
from ..protocol.census import Census
from ..protocol.debug_log import tolerated
from ..protocol.pinpoint import Family
from ..protocol.records import Finding, Measurements
from ..tensors import Index, dtype_name, first_true, number, on_host
from ..thread_state import run_apart
from . import batch_layout, value_summary
from .activations import last_activation
from .census_plan import CensusPlan, plan_census
from .limit.limit_path import follow_limit
from .lookup import JobHistory, add_provenance
from .value_path import ValuePath


def investigate(
    violation: Violation, history: JobHistory, note: Callable[[str], None], capsules: str | None
) -> Investigation:
    """All but the source. `capsules` names a folder to save the bad call in."""
    call, site = violation.call, violation.site
    code = (site.user_frame and site.user_frame.code) or ""
    op = "__setitem__" if call.name == "index_put" and "index_put" not in code else call.name
    work = Investigation(op, violation.requirement, site, history, note)
    work.run(next(iter(call.args), None))
    if capsules is not None and call.op is not None:
        run_apart(functools.partial(work.save, violation, capsules), "save the capsule", note)
    return work


class Investigation:
    """Builds a finding in stages. One that fails is noted, and the others stand."""

    def __init__(
        self,
        op: str | None,
        need: Requirement,
        site: CallSite,
        history: JobHistory,
        note: Callable[[str], None],
    ) -> None:
        self._need, self._site, self._history, self._note = need, site, history, note
        self._path = ValuePath()
        self._trace_from: int | None = None
        self._batch: Batch | None = None
        self._plan: CensusPlan | None = None
        self.facts = Measurements(
            library=site.library,
            ignored=need.ignored,
            classes=site.module_classes,
            indexes_table=site.indexes_table,
        )
        self._pinpoint = need.pinpoint(
            op,
            variable=site.variable,
            shape=site.shape or tuple(need.tensor.shape),
            dtype=dtype_name(need.tensor.dtype),
            site=site.user_frame,
            library_site=site.library_frame,
            module=site.module,
            step=site.step,
            global_step=site.global_step,
        )

    def run(self, operand: Any = None) -> None:
        """Find what must be read before the job goes on. `operand` is the op's first argument."""
        run_apart(self._element, "find the element", self._note)
        run_apart(self._provenance, "find the sample", self._note)
        if self._need.limit is not None:
            run_apart(self._limit, "follow the limit", self._note)
            run_apart(self._settings, "read the job's settings", self._note)
            run_apart(functools.partial(self._plan_census, operand), "plan the census", self._note)
        batch_layout.forget()

    def find_source(self) -> Investigation:
        """Find the file and row. This has the job's data code run again, which can be slow."""
        run_apart(self._source, "find the source", self._note)
        batch_layout.forget()
        return self

    def blame_loading(self, dataset: Any, indices: list[int], sample: int | None) -> None:
        """The op ran inside a loader, while it was making a batch of these samples."""
        found = dataclasses.replace(self._pinpoint, batch=tuple(indices))
        self._pinpoint = datasets.with_sample(found, dataset, sample)
        self._batch, self._trace_from = (
            Batch(-1, LoaderParts(dataset, None), indices, Epoch(), []),
            None,
        )
        datasets.add_class_facts(self.facts, dataset, self._site.objects)

    def place_element(self, shape: Index, index: Index | None, bad_count: int | None) -> None:
        """Only the first bad element was kept of this tensor, so nothing is said of the rest."""
        self._pinpoint = dataclasses.replace(
            self._pinpoint,
            shape=shape,
            index=index,
            bad_count=bad_count,
            picture=None,
            histogram=(),
        )
        self.facts.min = self.facts.max = self.facts.distinct = self.facts.distinct_bad = None

    def set_sample(self, sample: int) -> None:
        """For a batch that was made of this one sample."""
        if self._batch is not None:
            self._pinpoint = datasets.with_sample(self._pinpoint, self._batch.dataset, sample)

    def take_census(self) -> None:
        """Count the argument's values over all the data. This runs the job's data code again."""

        def count() -> None:
            found, plan = self._pinpoint, self._plan
            if plan is not None and isinstance(found.value, (int, float)):
                with tolerated("take the census"):
                    tallies = take_census(plan, int(found.value), found.sample, self._site.objects)
                    if tallies:
                        self.set_census(as_census(tallies, plan.constants, plan.shifts), tallies[0])

        run_apart(count, "take the census", self._note)

    def set_census(self, census: Census, tally: ValueTally) -> None:
        """Add a census, and the facts that follow from the `tally` of its own split."""
        facts, self._pinpoint = self.facts, dataclasses.replace(self._pinpoint, census=census)
        facts.surveyed, facts.dataset_size = census.read, census.size
        facts.all_min, facts.all_max, facts.all_valid_max = census.min, census.max, census.max_valid
        facts.bad_samples, facts.all_has_zero = census.bad_samples, 0 in tally.values
        facts.beside_max = tally.beside.get(int(float(self._pinpoint.value or 0)))

    def _plan_census(self, operand: Any) -> None:
        need, site, op = self._need, self._site, self._pinpoint.op or ""
        if self._plan is None and need.total is None and site.fetch is None:
            with tolerated("plan the census"):
                history, arrival = self._history, self._path.arrival
                self._plan = plan_census(op, need, operand, site, history, self._batch, arrival)

    def save(self, violation: Violation, folder: str) -> None:
        capsule, repro = save_capsule(folder, violation, self.finding(), self._batch)
        self._pinpoint = dataclasses.replace(self._pinpoint, capsule=capsule, repro=repro)

    def finding(self) -> Finding:
        need, found = self._need, self._pinpoint
        found = need.complete(found) if isinstance(need, KernelRequirement) else found
        facts, family = dataclasses.replace(self.facts), cast(Family, need.family)
        return Finding(
            family, found, need.describe(found), self._site.frames, facts, self._trace_from
        )

    def _element(self) -> None:
        need, found, training = self._need, self._pinpoint, self._history.training
        if need.total is not None:
            self._pinpoint = dataclasses.replace(found, value=number(need.total.item()))
            self.facts.total = True
            return
        values, bad = (on_host(each).reshape(found.shape or ()) for each in (need.tensor, need.bad))
        index = first_true(bad)
        self._pinpoint = found = dataclasses.replace(
            found, index=index, value=number(values[index].item()), bad_count=int(bad.sum())
        )
        self._pinpoint = dataclasses.replace(
            found,
            histogram=tuple(value_summary.histogram(values, bad)),
            picture=value_summary.picture(found.variable or need.argument, values, bad, index),
            history=training.history() if values.is_floating_point() else (),
        )
        value_summary.measure(self.facts, values, bad, index)
        if values.is_floating_point():
            self.facts.activation = last_activation(need.tensor)
            training.test_all_weights()
            self.facts.poisoned_at = training.non_finite_since
            self.facts.followed_weights = training.followed_weights
        if isinstance(found.value, str):
            self.facts.bad_weight = self._site.non_finite_weight

    def _provenance(self) -> None:
        training, history = self._history.training, self._history
        if self._site.fetch is not None:  # its batch has not been delivered yet
            dataset, keys, key = self._site.fetch
            if indices := as_numbers(keys):
                self.blame_loading(dataset, indices, next(iter(as_numbers([key]) or ()), None))
            return
        if self._need.total is None and (
            not history.log_with_values or history.traced_since is not None
        ):
            # A NaN that no optimizer step put in the model may be as old as the job.
            is_old = self.facts.bad_weight and training.non_finite_since is None
            self._trace_from = 0 if is_old else max(0, training.first_trouble() - 1)
        self._pinpoint, self._batch, self._path = add_provenance(
            self._pinpoint, self.facts, self._need, self._history, self._site
        )
        is_settled = self._pinpoint.arrived_bad or self._pinpoint.origin
        if (is_settled and not self.facts.coarse) or self._pinpoint.sample is not None:
            self._trace_from = None

    def _limit(self) -> None:
        if self._site.limit_start is not None:
            links, setting = follow_limit(self._site.limit_start, self._history.log)
            self._pinpoint = dataclasses.replace(
                self._pinpoint, limit_origin=links, limit_setting=setting
            )

    def _settings(self) -> None:
        ask(lambda each: each.add_settings(self.facts, self._site.objects, self._need))

    def _source(self) -> None:
        files = list(self._history.mapped_files.values())[::-1]
        job = self._site.objects
        search = SourceSearch(
            self._pinpoint, self.facts, self._need, job, self._batch, self._path, files
        )
        self._pinpoint, self.facts = search.run(self._note), search.facts
        if search.source.file_holds_value or self.facts.longest:
            self._trace_from = None
