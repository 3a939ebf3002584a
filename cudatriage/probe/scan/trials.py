"""Gives chosen samples to the job's real step, where a replay alone proves too little.

The job may have a branch that the recorded steps never took, such as one that skips unlabelled
rows. So samples that the replay refused are tried, until one of each kind has failed. And where a
field reaches no check that can be replayed, its unusual samples are tried. A trial's batch is one
sample, repeated, so whatever fails in it is that sample's doing.

A pass that is cut never gets to its short last batch either. So that is tried too, where the job
indexes something as long as a batch: `x[torch.randperm(32)]` fails only there.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..data import fetcher
from ..data.datasets import size_of
from ..history.field_ranges import field_kind
from ..protocol.debug_log import tolerated
from ..protocol.scan_results import BadSample
from .batch_check import MOST_OF_A_KIND, BatchChecker, Kind, kind_of
from .data_pass import MOST_DRAWS, DataPass, Unusual
from .recordings import MetCheck, Recording, words_in

MOST_TRIALS = 12  # of unusual samples, and of kinds of bad ones
# Of a trial that missed its check: the second where other steps have been seen to miss it too.
REPEATS, MOST_REPEATS = 2, 9
_BY_ROW = ("tensor-index", "index-select", "gather-scatter")


@dataclass(eq=False)
class Trial:
    trials: Trials
    index: int
    unusual: Unusual | None
    kind: Kind | None = None  # for a sample that the pass found bad
    is_long: bool = False  # it may end the job with an error of shapes, whatever we replace
    last_batch: list[Any] | None = None  # its samples, for the trial of that batch
    is_repeat: bool = False
    recording: Any = None  # once it has been given


class Trials:
    """Those that follow from one pass."""

    def __init__(
        self,
        done: DataPass,
        rows: dict[int, BadSample],
        shown: list[Recording],
        now_and_then: set[Any],
    ) -> None:
        """`rows` are the pass's bad samples, by their number among all of the loader's rows.

        A kind that one of the `shown` steps has already brought to its op needs no trial.
        `now_and_then` has the places of the checks that only some steps make, and goes on growing.
        """
        self.needs_this_process = done.needs_this_process
        self._now_and_then = now_and_then
        self._pass: Any = done  # until all have been given
        self._settled = {row.sample for row in rows.values()}
        self._kinds: dict[Kind, dict[int, BadSample]] = collections.defaultdict(dict)
        checks = done.checker.checks
        self._places = [check.key[:-1] for check in checks]
        for number, row in rows.items():
            is_replayed = row.check is not None and row.check < len(checks)
            if is_replayed and checks[row.check or 0].need.low is not None:
                self._kinds[kind_of(row)][number] = row
        confirmed = set(_kinds_met(checks, shown))
        self._all = [
            Trial(self, index, None, kind, not checks[kind[0]].reads)
            for kind, alike in itertools.islice(self._kinds.items(), MOST_TRIALS)
            if kind not in confirmed
            for index in self._spread(alike.values())
        ]
        firsts = {each.kind: each for each in reversed(self._all) if not each.is_long}
        for first in firsts.values():
            count = MOST_REPEATS if self._place_of(first) in now_and_then else REPEATS
            self._all += (dataclasses.replace(first, is_repeat=True) for _ in range(count))
        # Those that may well pass go first, since a failure can end the job.
        self._all.sort(key=lambda each: not (each.kind and checks[each.kind[0]].is_soft))

    def _place_of(self, trial: Trial) -> Any:
        return trial.kind and self._places[trial.kind[0]]

    def _reached_kinds(self) -> set[Kind | None]:
        given = (each for each in self._all if each.recording)
        return {each.kind for each in given if self._place_of(each) in each.recording.reached}

    def _spread(self, rows: Iterable[BadSample]) -> list[int]:
        """Some of each value, with the two furthest apart first."""
        usable = [r for r in rows if r.sample is not None]
        if self._pass.draws is None:
            usable = [row for row in usable if row.sample in self._pass.suspects]
        usable.sort(key=lambda row: float(row.value or 0))
        ordered = [*usable[:1], *usable[1:][-1:], *usable[1:-1]]
        return [row.sample or 0 for row in ordered[:MOST_OF_A_KIND]]

    def choose(self, candidates: Iterable[Unusual]) -> None:
        chosen = list(itertools.islice(candidates, MOST_TRIALS))

        def first_holders() -> list[int | None]:
            found = []
            for unusual in chosen:
                found.append(next(self.holders(unusual), None))
                self._settled.add(found[-1])
            return found

        for unusual, index in zip(chosen, self._fetched(first_holders) if chosen else ()):
            if index is not None:
                self._settled.add(index)
                self._all.append(Trial(self, index, unusual, None, unusual.is_width))

    def add_last_batch(self, loader: Any, shown: list[Recording]) -> None:
        """Try the loader's short last batch, if a real step's limit may be its batch's size."""
        draws, size = self._pass.draws, self._pass.checker.batch_size
        drawn = size_of(loader.sampler) or 0
        is_short = drawn > size and drawn % size and (size_of(loader) or 0) * size > drawn
        checks = (check for each in shown for check in each.checks)
        limits = (c.need.limit for c in checks if c.need.family in _BY_ROW and c.op != "embedding")
        if is_short and draws.own_batches is None and any(n and n % size == 0 for n in limits):
            good = (key for key in reversed(draws.keys) if key not in self._settled)
            if keys := list(itertools.islice(good, drawn % size)):  # so only its size can fail
                self._all.append(Trial(self, keys[0], None, last_batch=keys))

    @property
    def waiting(self) -> list[Trial]:
        failed = {each.kind for each in self._all if each.recording and each.recording.failed}
        reached = self._reached_kinds()
        return [
            each
            for each in self._all
            if each.recording is None and (each.kind is None or each.kind not in failed)
            if not (each.is_repeat and each.kind in reached)
        ]

    def take(self, is_later_pass: bool) -> Trial | None:
        """A long row waits for the next epoch, by when the job has shown its other loaders."""
        waiting = self.waiting if self._pass else []
        return next((each for each in waiting if is_later_pass or not each.is_long), None)

    def let_go(self) -> None:
        """Of the job's dataset. No trial can be given after this."""
        self._pass = None

    def batch_of(self, trial: Trial) -> Any:
        """None where a random transform does not make the sample bad again."""
        checker = self._pass.checker

        def collated() -> Any:
            if trial.last_batch:
                return checker.collated(fetcher.fetch_all(checker.dataset, trial.last_batch))
            is_kept = self._pass.draws is None
            get = (
                self._pass.suspects.get if is_kept else lambda i: fetcher.fetch(checker.dataset, i)
            )
            for _ in range(MOST_DRAWS):
                samples = checker.filled([get(trial.index)])
                need = trial.kind and checker.requirements(samples)[1][trial.kind[0]]
                if not need or need.bad.any():
                    return checker.collated(samples)
            return None

        return self._fetched(collated)

    def _fetched(self, work: Any) -> Any:
        return fetcher.run(work, needs_this_process=self.needs_this_process)

    def cleared(self, reached_later: Any) -> Iterator[int]:
        """The numbers of the rows that the job's own step has shown to be harmless.

        `reached_later(recording, place)` tells whether a later batch got to that check.
        """
        for kind, rows in self._kinds.items():
            place = self._places[kind[0]]
            given = [each for each in self._all if each.kind == kind and each.recording]
            failed = [each for each in given if each.recording.failed]
            if failed and (place in self._now_and_then or failed[0].is_repeat):
                continue  # the earlier ones missed the check by chance
            passed = {
                each.index
                for each in given
                if not each.recording.failed
                if each.recording.is_done_with or reached_later(each.recording, place)
            }
            is_whole_kind = passed and passed == {
                each.index for each in self._all if each.kind == kind
            }
            yield from (n for n, row in rows.items() if is_whole_kind or row.sample in passed)

    def undecided(self) -> Iterator[int]:
        """The numbers of the rows whose trials may have missed their check by chance."""
        for kind, rows in self._kinds.items():
            if self._places[kind[0]] in self._now_and_then and kind not in self._reached_kinds():
                yield from rows

    def holders(self, unusual: Unusual) -> Iterator[int]:
        """From within the fetcher: the samples that have this value, and are not yet settled."""
        checker = self._pass.checker
        for batch in unusual.batches:
            for index in sorted(set(self._pass.keys(batch)) - self._settled):
                with tolerated("load a sample for a trial"):  # the pass has listed it
                    if _has(checker, fetcher.fetch(checker.dataset, index), unusual):
                        yield index


def _kinds_met(checks: list[MetCheck], shown: list[Recording]) -> Iterator[Kind]:
    """The kinds of bad index that real steps gave to these checks."""
    positions = {check.key: at for at, check in enumerate(checks)}
    for met in (check for each in shown if each.failed for check in each.checks):
        if met.key in positions and met.need.limit and met.need.total is None:
            for value in met.need.tensor[met.need.bad].unique().tolist():
                yield kind_of(BadSample(None, positions[met.key], value))


def _has(checker: BatchChecker, sample: Any, unusual: Unusual) -> bool:
    if isinstance(unusual.value, str):
        return (unusual.path, unusual.value) in words_in(sample)
    tensors = [
        t for path, t in checker.fields([sample]).items() if field_kind(path) == unusual.path
    ]
    if unusual.is_width:
        return any(tensor.shape[-1:] == (unusual.value,) for tensor in tensors)
    return any(bool((tensor == unusual.value).any()) for tensor in tensors)
