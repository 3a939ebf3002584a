"""The scan of one loader's data: what its real steps have shown, and the passes over all of it.

A pass follows the first three steps. Every later step is compared with what is known, and one that
does something new with its batch, such as use another field, leads to another pass.
"""

from __future__ import annotations

import collections
import dataclasses
import time
import weakref
from collections.abc import Callable
from typing import Any

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.job_objects import JobObjects
from ..data.datasets import LoaderParts, size_of, unwrap
from ..data.record_search import scan_records
from ..data.value_tally import ValueTally
from ..explain.lookup import JobHistory
from ..protocol.census import Census, Split
from ..protocol.debug_log import tolerated
from ..protocol.records import Record, ScanFinding, ScanIncrement
from ..protocol.scan_results import BadSample, FieldCheck
from ..tensors import Path
from . import data_state
from .batch_check import BatchVerdict
from .data_pass import DataPass
from .draws import Draws, OwnLoader
from .example import censuses, investigate_example
from .field_coverage import Coverage, field_check, unusual_values
from .learning import Learned, learn
from .no_weights import USE_REAL
from .progress import ProgressBar
from .reading import checker_for
from .recipe import Fields
from .recordings import MOST_IN_USE, Recording
from .trials import Trial, Trials

RECORDINGS = 3
MOST_PASSES = 6
MOST_EXAMPLES = 8
MOST_WAITING_BYTES = 1 << 28  # of copies of the batches that the job has yet to use
REPORT_SECONDS, RARE_STEP_SECONDS = 1.0, 5.0


class LoaderScan:
    def __init__(
        self,
        number: int,
        loader: Any,
        draws: Draws | None,
        history: JobHistory,
        emit: Callable[[Record], None],
        note: Callable[[str], None],
    ) -> None:
        """A stream has no `draws`."""
        self.draws = draws
        self.batch_size: int = draws.batch_size if draws else loader.batch_size or 1
        self.states: set[int] = set()  # the digests that this same data has had
        self.first_use: Any = None  # the user's lines, and what its dataset held
        self.sites: dict[Any, CallSite] = {}
        self.coverage = Coverage()
        self.was_cut = False
        self.is_listed = True  # False where the job may never draw any of it
        self.is_made_up = False  # its data may come from a model that has no weights
        self.has_failing_batch = False  # one raised as it was loaded, and the job was spared it
        self.loaded: list[Any] = []  # the keys of a batch that did not
        self.first_fields: Fields | None = None
        self.learned: list[Learned] = []  # one for each pass
        self.shown: list[Recording] = []  # the real steps behind the latest pass
        name = type(unwrap(loader.dataset, None)[0]).__name__
        size = len(draws.keys) if draws else size_of(loader.dataset)
        self.status = ScanIncrement(number, name, size=size, running=False)
        self.status.is_share = bool(draws and (draws.is_split or draws.is_one_ranks))
        self._own = loader if isinstance(loader, OwnLoader) else None
        if self._own is not None:
            # No such loop is cut, but its steps may never meet a sample that the pass leaves out.
            self.was_cut, self.first_fields = True, {}
            self.status.name, self.status.limits = self._own.name, list(self._own.limits)
        self._history, self._emit, self._note = history, emit, note
        self.hold(loader)
        self._given: collections.deque[Recording] = collections.deque(maxlen=MOST_IN_USE)
        self._unexplained: list[Recording] = []  # used ones, from which a pass is yet to follow
        self._usual: list[Recording] = []  # some that came after those, and showed nothing new
        self._first_shown: list[Recording] = []
        self._new_since = 0.0
        self._now_and_then: set[Any] = set()  # the places of checks that some good batches miss
        self._tried: list[Recording] = []  # each trial, and each batch after one
        self._trials: list[Trials] = []
        self._numbers: dict[Any, int] = {}  # of each check in `status.checks`
        self._rows: set[Any] = set()
        self._samples: list[int | None] = []  # of each row
        self._left_out: list[str] = []

    def hold(self, loader: Any) -> None:
        self._held, self._loader = loader, weakref.ref(loader)
        self.parts = LoaderParts(loader.dataset, None)

    def let_go(self) -> None:
        """Let go of the job's loader and variables, once nothing more is to be done with them."""
        self._held = None
        for site in self.sites.values():
            site.objects = JobObjects(modules=site.objects.modules)
        for trials in self._trials:
            if not trials.waiting or self._loader() is None:
                trials.let_go()

    @property
    def loader(self) -> Any:
        """The job's loader, or None once the job has dropped it."""
        return self._loader()

    @property
    def new_steps(self) -> int:
        """How many steps have shown something that no pass has checked yet."""
        return len(self._unexplained)

    def note_unreplayed(self, path: Path, op: str, need: Requirement) -> None:
        if need.family != "other-assert" or need.low is not None:
            self.coverage.note_unreplayed(path, op, need)

    def note_trials_check(self, place: Any, op: str, need: Requirement) -> None:
        """Leave out a check that a trial has met, unless a pass has made it with the same limit."""
        known = (c for each in self.learned for c in (*each.every_check, *each.left_out))
        limits = {
            need.limit if check.argument and check.argument.limit else check.need.limit
            for check in known
            if check.key[:-1] == place
        }
        if need.limit and need.limit not in limits:
            self.leave_out(f"a check by {op} that only some samples of {{}} get")

    def add_recording(self, recording: Recording) -> None:
        if recording.trial or (self._tried and self._tried[-1].trial):
            self._tried.append(recording)
        if recording.trial is None:
            self._given.append(recording)
            if self.first_fields is None and self.draws is None:
                self.first_fields = recording.copies
            sizes = [sum(t.nbytes for t in each.copies.values()) for each in self._given]
            for at, each in enumerate(list(self._given)[:-RECORDINGS]):
                if sum(sizes[at:]) > MOST_WAITING_BYTES:
                    each.forget()

    def take_in_steps(self) -> None:
        """Compare each batch that the job has used since the last call with what is known."""
        for recording in [each for each in self._given if each.is_used]:
            self._given.remove(recording)
            if recording.is_kept and not self._explains(recording):
                self._new_since = self._new_since if self._unexplained else time.monotonic()
                self._unexplained.append(recording)
            elif recording.is_kept and 0 < len(self._unexplained) < RECORDINGS - len(self._usual):
                self._usual.append(recording)
            else:
                recording.forget()

    @property
    def has_seen_enough(self) -> bool:
        """Whether a pass is due. What only some steps do is waited for, so as to see it again."""
        is_overdue = bool(self._usual) and time.monotonic() > self._new_since + RARE_STEP_SECONDS
        return len(self._unexplained) >= RECORDINGS or is_overdue

    def _explains(self, recording: Recording) -> bool:
        known = set[Any]().union(*(each.signatures for each in self.learned))
        signatures = {check.signature for check in recording.checks}
        if not self.learned or not known.issuperset(signatures):
            return False
        fitting = [each for each in self.learned if each.signatures & signatures] or self.learned
        for each in fitting:
            self._now_and_then |= each.missed_by(recording)
        return any(each.explains(recording) for each in fitting)

    def next_trial(self) -> Trial | None:
        taken = (trials.take(self.was_cut) for trials in self._trials)
        return next(filter(None, taken), None)

    def scan(
        self, most_batches: int | None, job: JobObjects, like: LoaderScan | None = None
    ) -> None:
        """Make a pass over all the data. `like` lends its recipe to a loader not yet used."""
        # One step alone cannot tell a constant from a value that came through Python.
        own = self._unexplained + (self._usual if len(self._unexplained) == 1 else [])
        self.shown, self._unexplained, self._usual = like.shown if like else own, [], []
        learned, loader = learn(self.shown), self.loader
        self.learned.append(learned)
        self.coverage.add(learned, self.shown)
        for recording in {*self.shown, *self._first_shown}:
            self._now_and_then |= learned.missed_by(recording)
        self._first_shown = self._first_shown or self.shown[:1]
        if self.is_made_up:
            self.leave_out(f"{{}}, whose data may come from the model's output {USE_REAL}")
            return self.report()
        if loader is None or len(self.learned) > MOST_PASSES:
            del self.learned[MOST_PASSES:-1]
            if self.was_cut:
                self._left_out.append("what later steps do with {}, which differs from the first")
            return self.report()
        checker = checker_for(loader, self.draws, learned, self.batch_size)
        checker.reads_words = any(each.words for each in self.shown)
        numbers = [
            self._number(each.key, each.signature, field_check(each, self.shown, True))
            for each in learned.checks
        ]
        for each in (check for check in learned.left_out if check.need.limit):
            self._number(each.key, None, field_check(each, self.shown, exact=False))
        rows: dict[int, BadSample] = {}
        done = DataPass(loader, checker, self.draws, self._listener(numbers, rows))
        self.status.running = True
        try:
            self.report()
            done.learn_layout(self.shown[0].copies if self.shown else {})
            done.run(most_batches, self.loaded, self.first_fields)
            self._finish_pass(done, loader, numbers)
            counted = self._add_censuses(done, numbers, list(rows.values()))
            if self.is_listed:
                self._explain(done, numbers, rows, job, counted)
            elif rows:
                self.leave_out(
                    f"{{}}, which the job built but did not get to use, and of which {len(rows):,} "
                    "would fail the first loader's checks"
                )
            if like is None:
                self._trials.append(Trials(done, rows, self.shown, self._now_and_then))
                if self.draws is not None and self._own is None:
                    self._trials[-1].add_last_batch(loader, self.shown)
                if self.draws is not None:
                    self._trials[-1].choose(unusual_values(learned, self.shown, done.extremes))
        finally:
            self.status.running = False
            self.report()

    def _number(self, key: Any, signature: Any, check: FieldCheck) -> int:
        """The place of a check in the report, which is the same in every pass."""
        identity = key, signature, check.requirement
        if identity not in self._numbers:
            self._numbers[identity] = len(self.status.checks)
            self.status.checks.append(check)
        return self._numbers[identity]

    def _listener(
        self, numbers: list[int], rows: dict[int, BadSample]
    ) -> Callable[[DataPass, BatchVerdict], None]:
        """Takes in a pass's verdicts. `rows` gets its new bad samples, as the pass gave them."""
        self._bar = ProgressBar(self.status.name or self.status.dataset, self.status.size)
        reported_at = time.monotonic()

        def take(done: DataPass, verdict: BatchVerdict) -> None:
            nonlocal reported_at
            if verdict.sample_check and len(numbers) == done.checker.sample_check:
                numbers.append(self._number(None, None, verdict.sample_check))
            self.status.checked = max(self.status.checked, done.checked)
            has_positions = self._has_positions(done)
            for row in verdict.bad:
                number = None if row.check is None else numbers[row.check]
                identity = row.sample, number, row.error, row.value if row.sample is None else None
                if identity not in self._rows or (row.sample is None and verdict.count):
                    self._rows.add(identity)
                    rows[len(self._samples)] = row
                    sample = row.sample if has_positions else None
                    if (sample, number) != (row.sample, row.check):
                        row = dataclasses.replace(row, sample=sample, check=number)
                    self.add_rows([row])
            self._bar.show(done.checked, len(rows))
            if time.monotonic() - reported_at > REPORT_SECONDS:
                reported_at = time.monotonic()
                self.report()

        return take

    def _has_positions(self, done: DataPass) -> bool:
        """Whether samples have numbers. A stream's need one worker, and the same start again."""
        return self.draws is not None or (
            self.loader.num_workers < 2 and not done.started_elsewhere
        )

    def add_rows(self, rows: list[BadSample]) -> None:
        if self.is_listed:
            self.status.bad += rows
        self._samples += (row.sample for row in rows)

    def _finish_pass(self, done: DataPass, loader: Any, numbers: list[int]) -> None:
        self._bar.show(done.checked, len(self._samples), is_last=True)
        self._left_out += done.left_out
        self.status.limits += done.remarks
        if self.draws is None and not done.left_out:
            self.status.size = done.checked
        if done.started_elsewhere and data_state.digest(loader) not in self.states:
            self._left_out.append(
                "the stream of {} as the job reads it, which changes as it is read"
            )
        self.status.histograms = {str(numbers[n]): c.histogram() for n, c in done.counts.items()}
        self.report()

    def _add_censuses(
        self, done: DataPass, numbers: list[int], rows: list[BadSample]
    ) -> dict[int, tuple[Census, ValueTally]]:
        """Give each check of an index its census, and return those by the check's position."""
        counted, checks = {}, self.status.checks
        shown = next((each.copies for each in self.shown if not each.failed), {})
        about = Split(self.status.name, size=self.status.size)
        with tolerated("sum up the values of a pass"):
            if self._history.log is not None:
                self._history.constants.read(self._history.log)
            constants = self._history.constants
            for at, census, tally in censuses(done, rows, shown, constants, about, self._note):
                checks[numbers[at]] = dataclasses.replace(checks[numbers[at]], census=census)
                counted[at] = census, tally
        return counted

    def _explain(
        self,
        done: DataPass,
        numbers: list[int],
        rows: dict[int, BadSample],
        job: JobObjects,
        counted: dict[int, tuple[Census, ValueTally]],
    ) -> None:
        """Investigate one example of each kind of bad sample, the commonest first."""
        counts = collections.Counter(row.check for row in rows.values())
        kinds = sorted((k for k in done.examples if counts[k[0]]), key=lambda k: -counts[k[0]])
        firsts = list({kind[0]: kind for kind in reversed(kinds)}.values())[::-1]
        for kind in list(dict.fromkeys([*firsts, *kinds]))[:MOST_EXAMPLES]:
            check, work = kind[0], None
            with tolerated("load a sample again"):  # the job's own code
                work = investigate_example(
                    done.checker, check, done.examples[kind], job, self._note
                )
            if work is not None:
                if check in counted:
                    census, tally = counted[check]
                    found = work.finding().pinpoint
                    if beside := [int(each.high) for each in found.histogram if not each.bad]:
                        tally.beside[int(float(found.value or 0))] = max(beside)
                    work.set_census(census, tally)
                finding = work.finding()
                self._emit(ScanFinding(self.status.loader, numbers[check], finding))
                if kind in firsts and self._has_positions(done):
                    own = {n: row for n, row in rows.items() if row.check == check}
                    sources = scan_records(done.checker.dataset, own, finding, job)
                    self.status.sources.update((str(n), each) for n, each in sources.items())

    def report(self) -> None:
        status = self.status
        status.unchecked_fields = self.coverage.unchecked_fields
        name = status.name or f"loader {status.loader + 1}"
        status.left_out = [each.format(name) for each in dict.fromkeys(self._gaps())]
        self._emit(status)
        self.status = dataclasses.replace(status, bad=[], sources={}, histograms={})

    def _gaps(self) -> list[str]:
        """Name what was left out. A batch that the job was given was checked by its own step."""
        if self.status.running and not self._left_out:
            return ["the rest of {}, as the scan was stopped"]
        if not self.was_cut and not self.status.checked:
            return self._left_out
        if self._unexplained or not self.learned:
            return [*self._left_out, "{}, which the job ended too soon to scan"]
        return [*self._left_out, *(self.coverage.left_out() if self.was_cut else ())]

    def leave_out(self, text: str) -> None:
        """Note something that was not checked. `text` has a {} for the loader's name."""
        self._left_out.append(text)

    def note_whole_job_ran(self, is_trial_of_a_fix: bool) -> None:
        """Drop the gaps of a loop that was not cut, if its real steps have checked everything.

        A fix needs only to have got the job to its end.
        """
        own = self._own
        if own is not None and (is_trial_of_a_fix or (own.has_given_all and not self._tried)):
            self.was_cut, self._left_out = False, []

    def judge_trials(self, has_finished: bool) -> None:
        """Clear the rows whose trials passed, once the job has had its chance to fail on them."""

        def reached_later(recording: Recording, place: Any) -> bool:
            return any(
                place in each.reached for each in self._tried[self._tried.index(recording) :]
            )

        status = self.status
        cleared = {n for each in self._trials for n in each.cleared(reached_later)}
        unsure = cleared & {n for each in self._trials for n in each.undecided()}
        if unsure:
            self.leave_out(
                f"samples of {{}} that fail a check which only some steps make ({len(unsure):,})"
            )
        if (own := self._own) is not None:
            samples = ((n, each) for n, each in enumerate(self._samples) if each is not None)
            cleared.update(n for n, each in samples if own.is_harmless(each, has_finished))
        status.cleared = sorted(cleared)
        if cleared - unsure:
            status.limits.append(
                f"The replay refuses {len(cleared - unsure):,} more, which are not listed: the "
                "job's own steps skipped or passed them, or each of their kind that was tried."
            )
        waiting = [trial for each in self._trials for trial in each.waiting]
        if any(trial.unusual for trial in waiting):
            status.limits.append("Its unusual samples could not be tried on a real step.")
        if any(trial.kind and not trial.is_repeat for trial in waiting):
            status.limits.append("What the replay found was not all confirmed on a real step.")
        self.report()
