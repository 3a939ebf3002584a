"""The scan of one loader: its recordings, the pass over its data, and its trials."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ..field_ranges import field_kind, field_name, is_integer, notable_values
from ..libraries.pyg_graphs import own_edges
from ..protocol.pinpoint import SampleSource
from ..protocol.records import Record, ScanFinding, ScanIncrement
from ..protocol.scan_results import BadSample, FieldCheck
from ..provenance.datasets import fetch, size_of, unwrap
from ..sources import row_search
from ..sources.sample_reads import id_columns
from . import data_pass
from .batch_check import BatchChecker, BatchVerdict, Span, described
from .example import investigate_example, with_totals
from .extremes import Extremes
from .learning import learn
from .progress import ProgressBar
from .recipe import LITERAL, LearnedCheck, Recipe, fields_read
from .step_recorder import Recording
from .trials import Trial, Trials

RECORDINGS = 3
STREAM_BATCHES = 10_000  # unless --max-batches says otherwise: a stream may have no end
MOST_EXAMPLES = 8
MOST_STREAM_SEARCHES = 10
REPORT_SECONDS = 1.0


class LoaderScan:
    def __init__(
        self, number: int, loader: Any, emit: Callable[[Record], None], note: Callable[[str], None]
    ) -> None:
        self.loader, self.recordings = loader, list[Recording]()
        self.batch_size = getattr(loader.batch_sampler, "batch_size", None) or 1
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_scanned = self.was_cut = False
        self.recipe = Recipe([], LITERAL)
        self.tried: list[Recording] = []
        self.trials: Trials | None = None
        name = type(unwrap(loader.dataset, None)[0]).__name__
        self.status = ScanIncrement(number, name, size=size_of(loader.dataset))
        self._emit, self._note = emit, note
        self._extremes, self._bad = Extremes(), collections.Counter[Any]()
        self._histograms: dict[int, collections.Counter[Span]] = {}
        self._examples: dict[int, tuple[list[int], list[Any]]] = {}
        self._flagged: set[int] = set()
        self._searches = 0

    @property
    def used(self) -> list[Recording]:
        return [recording for recording in self.recordings if recording.is_used]

    def scan(self, most_batches: int | None, like: LoaderScan | None = None) -> None:
        """`like` lends its recipe to a loader that the job has not used."""
        self.is_scanned, recordings = True, (like or self).used
        self.recipe, left_out = learn(recordings) if recordings else (self.recipe, [])
        collate = self.loader.collate_fn if self.loader.batch_sampler is not None else None
        dataset = self.loader.dataset
        checker = BatchChecker(dataset, collate, self.batch_size, self.recipe, self.is_stream)
        self._describe(recordings, left_out)
        share = None if self.is_stream else data_pass.Share(self.loader, self.batch_size)
        try:
            self._pass(checker, share, most_batches)
            self._explain(checker)
            if share is not None and like is None:
                self.trials = Trials(checker, share, self._flagged)
                self.trials.waiting += self._confirmations(recordings)
                self.trials.choose(self._unusual(recordings, left_out))
        finally:
            self.status.running = False
            self.status.histograms = {
                str(check): [(*span, count) for span, count in spans.items()]
                for check, spans in self._histograms.items()
            }
            self.report()

    def report(self) -> None:
        self._emit(self.status)
        self.status = dataclasses.replace(self.status, bad=[], histograms={})

    def _describe(self, recordings: list[Recording], left_out: list[LearnedCheck]) -> None:
        status, checks = self.status, self.recipe.checks
        status.checks = [_field_check(check, recordings, exact=True) for check in checks]
        with contextlib.suppress(Exception):  # the job's own code
            if not self.is_stream and own_edges(fetch(self.loader.dataset, 0)):
                edges = FieldCheck(('batch["edge_index"]',), "a graph", None, "its own nodes")
                status.checks.append(edges)
        status.checks += [
            _field_check(c, recordings, exact=False) for c in left_out if c.need.limit
        ]
        reached = set(map(field_kind, fields_read(*self.recipe.checks)))
        kinds = dict.fromkeys(field_kind(path) for each in recordings for path in each.fields)
        status.unchecked_fields = [field_name(kind) for kind in kinds if kind not in reached]

    def _pass(self, checker: BatchChecker, share: data_pass.Share | None, most: int | None) -> None:
        status, skipped = self.status, 0
        if share is None:
            verdicts, most = self._stream(checker), most or STREAM_BATCHES
        else:
            verdicts = data_pass.over_dataset(self.loader, checker, share)
            status.size, status.is_share = share.size, share.is_split
        total = len(share.batches) * self.batch_size if share else status.size
        bar, reported_at = ProgressBar(status.name or status.dataset, total), 0.0
        for batch, verdict in zip(share.batches if share else itertools.count(), verdicts):
            if most is not None and status.checked >= most * self.batch_size:
                status.limits.append(f"The pass stopped after {most:,} batches: see --max-batches.")
                break
            self._add(batch, verdict)
            skipped += verdict.skipped
            bar.show(self.status.checked, sum(self._bad.values()))
            if time.monotonic() - reported_at > REPORT_SECONDS:
                reported_at = time.monotonic()
                self.report()
                status = self.status
        else:
            status.size = status.size if share or status.limits else status.checked
        bar.show(status.checked, sum(self._bad.values()), is_last=True)
        if skipped:
            status.limits.append(f"Some checks could not be applied to {skipped:,} samples.")

    def _stream(self, checker: BatchChecker) -> Iterator[BatchVerdict]:
        dataset = self.loader.dataset
        has_positions = self.loader.num_workers < 2 and not hasattr(dataset, "__next__")
        if hasattr(dataset, "__next__"):
            self.status.limits.append(
                "The stream cannot start again, so its start was not checked."
            )
        try:
            for verdict in data_pass.over_stream(self.loader, checker):
                start = self.status.checked
                verdict.bad = [self._in_stream(row, verdict, has_positions) for row in verdict.bad]
                verdict.examples = {
                    check: ([start + index for index in indices], samples)
                    for check, (indices, samples) in verdict.examples.items()
                }
                yield verdict
        except Exception as error:  # a generator that has raised is over
            self.status.limits.append("The stream raised an error, and could be read no further.")
            yield BatchVerdict(0, [BadSample(None, error=described(error))])

    def _in_stream(self, row: BadSample, verdict: BatchVerdict, has_positions: bool) -> BadSample:
        indices, samples = verdict.examples.get(-1 if row.check is None else row.check, ([], []))
        source = None
        if indices == [row.sample] and self._searches < MOST_STREAM_SEARCHES:
            self._searches += 1
            fingerprint = row_search.Fingerprint.of(samples[0], None, float(row.value or 0))
            if line := fingerprint and row_search.in_files(fingerprint, self.loader.dataset):
                source = SampleSource(
                    (line.table,), line=line.row + 1, ids=id_columns(line.content)
                )
        position = None if row.sample is None else self.status.checked + row.sample
        return dataclasses.replace(row, sample=position if has_positions else None, source=source)

    def _add(self, batch: int, verdict: BatchVerdict) -> None:
        self.status.checked += verdict.count
        self.status.bad += verdict.bad
        self._bad.update(row.check for row in verdict.bad)
        self._flagged.update(row.sample for row in verdict.bad if row.sample is not None)
        self._extremes.add(batch, verdict)
        self._examples = verdict.examples | self._examples
        for check, spans in verdict.histograms.items():
            known = self._histograms.setdefault(check, collections.Counter())
            known.update({s: n for s, n in spans.items() if s in known or len(known) < 200})

    def _explain(self, checker: BatchChecker) -> None:
        self.report()
        status = self.status
        for check in [c for c, _ in self._bad.most_common() if c in self._examples][:MOST_EXAMPLES]:
            work = None
            with contextlib.suppress(Exception):  # the job's own code
                work = investigate_example(checker, check, *self._examples[check], self._note)
            if work is not None:
                counts = status.checked, status.size or 0, self._bad[check]
                spans = self._histograms.get(check, collections.Counter())
                finding = with_totals(work.finding(), self._extremes, check, spans, counts)
                self._emit(ScanFinding(status.loader, check, finding))

    def _confirmations(self, recordings: list[Recording]) -> list[Trial]:
        """For the checks that a real step makes too, and that none has been seen to fail."""
        failed = {c.key for r in recordings for c in r.checks if c.need.bad.any()}
        return [
            Trial(
                self._examples[at][0][0],
                self._examples[at][1][0],
                None,
                at,
                not fields_read(check),
            )
            for at, check in enumerate(self.recipe.checks)
            if at in self._examples and len(self._examples[at][0]) == 1
            if check.need.low is not None and check.key not in failed
        ][:MOST_EXAMPLES]

    def judge_trials(self) -> None:
        """Once the job has had its chance to fail on them."""
        for recording in self.tried:
            check = recording.trial.confirms
            if check is None or recording.failed:
                continue
            if self.recipe.checks[check].key[:-1] in recording.reached:
                self.status.refuted.append(check)
                op = self.recipe.checks[check].op
                self.status.limits.append(
                    f"{self._bad[check]:,} samples fail the replay of {op}, "
                    f"but sample {recording.trial.index} passed the real step. None is listed."
                )
        if self.trials and any(trial.unusual for trial in self.trials.waiting):
            self.status.limits.append("Its unusual samples could not be tried on a real step.")
        if self.trials and any(trial.confirms is not None for trial in self.trials.waiting):
            self.status.limits.append("What the replay found was not all confirmed on a real step.")
        if self.is_scanned:
            self.report()

    def _unusual(self, recordings: list[Recording], left_out: list[LearnedCheck]) -> Iterator[Any]:
        """Of the fields that no recipe follows all the way."""
        lost = {field_kind(path) for each in left_out if each.need.limit for path in each.fields}
        followed = set(map(field_kind, fields_read(*self.recipe.checks))) - lost
        measured = {field_kind(path) for each in self.recipe.checks for path in each.fields} - lost
        passed = [r for r in recordings if not r.failed]
        for kind in self._extremes.values.keys() - followed:
            tensors = [t for r in passed for p, t in r.fields.items() if field_kind(p) == kind]
            tensors = [tensor for tensor in tensors if is_integer(tensor) and tensor.numel()]
            usual = set[int]().union(*map(notable_values, tensors))
            width = max((tensor.size(-1) for tensor in tensors if tensor.dim() > 1), default=0)
            unusual = self._extremes.beyond(kind, usual, width)
            yield from (each for each in unusual if not (each.is_width and kind in measured))


def _field_check(check: LearnedCheck, recordings: list[Recording], exact: bool) -> FieldCheck:
    read = fields_read(check) if exact else check.fields
    fields = tuple(sorted({field_name(field_kind(path)) for path in read or check.fields}))
    limits = {each.need.limit for r in recordings for each in r.checks if each.key == check.key}
    needs = "values that fit its batch" if len(limits) > 1 else check.need.needs
    return FieldCheck(fields, check.op, check.site.user_frame, needs, exact, exact and not read)
