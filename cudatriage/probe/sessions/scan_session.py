"""Steers the job under `cudatriage scan`: cuts each loader short, and scans it meanwhile."""

from __future__ import annotations

import atexit
import contextlib
import dis
import functools
import gc
import inspect
import itertools
import os
import sys
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from .. import cpu_fallback, torch_compat
from ..checks.checker import Policy, call_checked, is_capturing
from ..checks.op_rules import BACKWARD_CHECKS
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.job_objects import JobObjects
from ..context.stack import LiveFrames, describe, failed_stack, is_user, job_stack
from ..data import fetcher
from ..data.datasets import loader_name, size_of
from ..explain.call_site import read_call_site
from ..history.field_ranges import field_kind, is_integer
from ..hooks import events, loaders
from ..hooks.events import MappedFile
from ..installation import installation
from ..libraries.adapters import ask
from ..protocol.identity import rank_and_world_size
from ..protocol.records import Caution, Halt, LeftOut
from ..protocol.scan_results import BadSample
from ..scan import data_state
from ..scan.batch_check import described
from ..scan.collected import CutPass
from ..scan.draws import Draws, OwnLoader, draws_of
from ..scan.indexing import without_indexing_mode
from ..scan.late_code import CodeOfPass, LateCode, Unreached
from ..scan.loader_scan import RECORDINGS, LoaderScan
from ..scan.no_weights import USE_REAL, Weights
from ..scan.own_batches import OwnBatches
from ..scan.random_ends import RandomEnds
from ..scan.real_steps import RealStepPolicy
from ..scan.recordings import MOST_IN_USE, BatchFollower, Recording
from ..scan.token_files import TokenFiles, Tokens, TokenUse
from ..scan.trials import Trial
from ..tensors import Path
from ..thread_state import state
from .policies import may_be_handled
from .session import JobProcess, Session, Update

NEW_LOADERS = 12  # after so many, a further one is no reason to give the job more time
MOST_BUILT, MOST_LOOKS = 32, 3  # loaders that are held for a later scan
MOST_UNUSED_BATCHES = 200  # as in a loop that only adds up a mean
MOST_FAILED_BATCHES = 100
LATE_CODE_SECONDS = 10.0  # of further real steps in all, to reach data code that waits for them
IDLE_EVENTS = 8  # steps or batches, so that a few slow ones do not count as idle
NOT_USED_YET = "The job had not used this yet, so it was checked as {} is. That may not apply."


@dataclass(eq=False)
class _Pass:
    """One pass of the job's own over a loader."""

    scan: LoaderScan
    first_step: int
    recordings: list[Recording] = field(default_factory=list)  # the latest few
    given: int = 0
    tried: int = 0  # further batches, of our choosing
    is_over: bool = False
    has_ended: bool = False  # and was not just left
    can_be_cut: bool = False
    has_stepped: bool = False  # the job has used a batch, and come back for another
    code: CodeOfPass = field(default_factory=CodeOfPass)
    waited_at: float | None = None  # when it was last let go on for the sake of late code

    @property
    def needs_its_code_followed(self) -> bool:
        """That slows Python down, so it is done only up to the first step, and while waiting."""
        return self.can_be_cut and not self.is_over and bool(self.waited_at or not self.has_stepped)


class ScanSession(Session):
    def __init__(self, process: JobProcess) -> None:
        super().__init__(process)
        self._history, emit = installation.history, process.emit
        self._read_site = functools.partial(read_call_site, self._history, self.note)
        on_capture = functools.cache(lambda: emit(LeftOut("the ops in the job's CUDA graph")))
        self._follower = BatchFollower(
            installation.window, self._read_site, self._failed, on_capture
        )
        self._weights = Weights(emit, installation.checker_of, self._known_datasets)
        self._follower.is_steered = self._weights.steers
        self._policy = RealStepPolicy(self._follower, self._weights, self._history, emit, self.note)
        self._token_files = TokenFiles(emit, self.note)
        self._own_batches = OwnBatches(self._follower, self._yielded, self._catch_up_or_stop)
        self._numbers = itertools.count()
        self._scans: list[LoaderScan] = []
        self._built: list[Any] = []  # the loaders that the job has not used yet
        self._promised: list[tuple[str, Any]] | None = None  # those that a trainer is going to use
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._recent: dict[LoaderScan, _Pass] = {}  # the latest pass of each that may need work
        self._last_cut: tuple[LoaderScan, CutPass] | None = None
        self._failures: set[str] = set()
        self._late_code, self._late_seconds = LateCode(self._fields_carried, self._failed), 0.0
        self._idle_since, self._idle_events = time.monotonic(), 0
        self._is_over = self._is_winding_up = False

    def start(self) -> None:
        fetcher.process.is_expendable = fetcher.process.writes_are_undone = True
        installation.attach(self)
        for check in BACKWARD_CHECKS:
            installation.add_check(check)
        events.batch_delivered.subscribe(self._note_loaded)
        call_checked.subscribe(self._checked)
        loaders.steer_loaders(self)
        self._own_batches.install()
        ends = RandomEnds(lambda: self._follower.latest is not None)
        ends.cover_python()
        self._follower.indexing.on_draw = functools.partial(ends.draw, 1)
        atexit.register(self._scan_what_is_left)
        settings = self.process.settings
        # The trial of a fix must show a real step to pass, and its job has run here before.
        may_drop = settings.weights != "real" and settings.edited_files is None
        if may_drop and self.process.host_is_device:
            self._weights.watch(settings.weights)

    def _known_datasets(self) -> list[Any]:
        built = (loader.dataset for loader in self._built)
        return [*built, *(scan.parts.dataset for scan in self._scans)]

    def explain(self, error: BaseException) -> None:
        """Scan what is left, now that an error has ended the job."""
        self._is_over |= isinstance(error, KeyboardInterrupt)
        stack = failed_stack(error)
        recording = None if self._is_over else self._follower.batch_in_use(stack)
        trial = recording.trial if recording else None
        if recording is not None:
            recording.failed = True
        if recording and trial and trial.unusual and self._weights.may_explain(stack):
            recording.owner.leave_out(f"sample {trial.index} of {{}}, whose step raised {USE_REAL}")
        elif recording and trial and trial.unusual:
            recording.owner.add_rows([BadSample(trial.index, error=described(error))])
        self._scan_what_is_left(JobObjects.of(stack, []))
        if self.process.host_is_device and cpu_fallback.explain(error):
            self._leave_out_past(stack)
        if trial and not trial.last_batch:  # the error is our doing, and no fault in the scan
            self.process.emit(Halt("scanned"))

    def _leave_out_past(self, stack: LiveFrames) -> None:
        """Say where code that needs a GPU stopped the job, and which fields had met no check."""
        frame = describe(next(filter(is_user, stack), stack[0]))
        text = f"every check after {os.path.basename(frame.file)}:{frame.line}, which needs a GPU"
        fields = [name for scan in self._scans for name in scan.coverage.unchecked_fields]
        unchecked = f", so none of {', '.join(dict.fromkeys(fields))}" if fields else ""
        self.process.emit(LeftOut(text + unchecked))

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        return None if may_be_handled(call, stack, self.process) else self._policy

    def loader_built(self, loader: Any) -> None:
        self._built = [*self._built[1 - MOST_BUILT :], loader]
        self._own_batches.has_loader = True
        self._late_code.note_calls(job_stack())

    def pass_begun(self, batches: Any, loader: Any) -> None:
        if self._is_over:
            return
        if not isinstance(loader, OwnLoader):
            self._own_batches.loader_used()
        if batches in self._passes:
            self._passes.pop(batches).is_over = True
        self._catch_up()
        with self._working():
            scan = self._scan_of(loader)
            self._passes[batches] = self._recent[scan] = _Pass(scan, self._history.training.steps)
            weakref.finalize(batches, self._dropped, self._passes[batches])
            # A framework builds a loader of its own in place of the one that it was given.
            self._built = [each for each in self._built if not _is_twin(each, loader)]

    def _scan_of(self, loader: Any) -> LoaderScan:
        """Start a loader's scan, or reuse one with the same data, collating and draws."""
        digest = data_state.digest(loader, self._note_copied)
        draws = None if isinstance(loader.dataset, IterableDataset) else draws_of(loader)
        lines = [(frame.f_code, frame.f_lineno) for frame in filter(is_user, job_stack())]
        held = data_state.holdings(loader.dataset)
        alike = [
            each
            for each in self._scans
            if each.parts.dataset is loader.dataset or (held and each.first_use == (lines, held))
        ]
        if ask(lambda each: each.contents(loader.dataset)):  # so a copy of it can be recognised
            alike += self._scans
        for scan in alike:
            if digest in scan.states and (scan.draws is draws or _covers(scan.draws, draws)):
                scan.hold(loader)
                return scan
        scan = LoaderScan(
            next(self._numbers), loader, draws, self._history, self.process.emit, self.note
        )
        job = JobObjects.of(job_stack(), [])
        if isinstance(loader, OwnLoader):
            twins = (each for each in self._scans if loader.has_the_rows_of(each.loader))
            scan.status.same_rows_as = next((each.status.loader for each in twins), None)
        scan.states.add(digest)
        scan.first_use = lines, held
        scan.is_made_up = self._weights.may_have_made(loader.dataset)
        name = scan.status.name or loader_name(loader.dataset, job, loader)
        earlier = sum(each.loader is loader for each in alike)
        scan.status.name = f"{name or 'a loader'}, filling {earlier + 1}" if earlier else name
        for each in self._scans[-NEW_LOADERS:]:
            each.parts.let_go_if_dropped()
        self._scans.append(scan)
        if len(self._scans) <= NEW_LOADERS and not earlier:
            self._idle_since, self._idle_events = time.monotonic(), 0
        if self._promised is None:
            self._promised = ask(lambda each: each.later_loaders(job))
            self._built += [later for _, later in self._promised or ()]
        return scan

    def _note_copied(self, tensor: Tensor) -> None:
        for scan, path in self._follower.lineage(tensor).carried if is_integer(tensor) else ():
            scan.coverage.copied.add(field_kind(path))

    def next_batch(self, batches: Any, caller: FrameType) -> Any:
        """Give the job a trial's batch or the loader's own, or end the pass early."""
        this = self._passes.get(batches)
        if this is None:
            return loaders.load(batches)
        this.can_be_cut = _can_be_cut(batches, this.scan, caller)
        this.has_stepped = any(each.is_used for each in this.recordings)
        try:
            return self._next_of(this, batches, caller)
        finally:
            self._follow_code()

    def _follow_code(self) -> None:
        passes = (each for each in self._recent.values() if each.needs_its_code_followed)
        self._late_code.follow(each.code for each in passes)

    def _next_of(self, this: _Pass, batches: Any, caller: FrameType) -> Any:
        scan = this.scan
        self._weights.step_ends()
        for recording in this.recordings if is_user(caller) and not _calls_next(caller) else ():
            recording.is_done_with = not caller.f_code.co_flags & inspect.CO_GENERATOR
        self._catch_up()
        # Ranks must take the same number of steps, so only a lone process makes trials.
        is_alone = (rank_and_world_size()[1] or 1) == 1
        if is_alone and (trial := scan.next_trial()):
            with self._working():
                trial.recording = Recording(scan, None, trial)
                trial.recording.failed = True  # unless its batch can be made
                data = trial.trials.batch_of(trial)
                if data is not None:
                    trial.recording = self._follow(this, data, trial)
                    this.tried += 1
                    return data
        self._stop_if_idle()
        is_due = self._has_had_enough(this, is_alone) and this.can_be_cut
        if is_due and not self._waits_for_late_code(this, is_alone):
            scan.was_cut = True
            cut = CutPass(this.given + this.tried, scan.batch_size, scan.status.size)
            self._last_cut = scan, cut
            if not scan.learned:
                self._scan(scan)
            self._end(this)
            raise StopIteration
        try:
            data = _first_that_loads(batches, scan)
        except StopIteration:
            self._end(this)
            raise
        this.given += 1
        with self._working(is_pass=False):
            self._follow(this, data, None)
        if is_alone:  # ranks must all have their weights, or all lack them
            self._weights.step_begins()
        return data

    def _yielded(self, loader: OwnLoader, data: Any) -> Recording | None:
        """Follow a batch that a generator is giving to the job. None ends its pass."""
        if loader not in self._passes:
            self.pass_begun(loader, loader)
        if (this := self._passes.get(loader)) is None:
            return None
        if data is None:
            self._end(this)
            return None
        this.given += 1
        return self._follow(this, data, None)

    def _catch_up_or_stop(self) -> None:
        self._catch_up()
        self._stop_if_idle()

    def _follow(self, this: _Pass, data: Any, trial: Trial | None) -> Recording:
        recording = self._follower.follow(data, this.scan, trial)
        this.scan.add_recording(recording)
        this.recordings = [*this.recordings[1 - MOST_IN_USE :], recording]
        return recording

    def _has_had_enough(self, this: _Pass, is_alone: bool) -> bool:
        """Whether a pass can be cut. Every rank gives the same answer, whatever its data."""
        used = sum(each.is_used for each in this.recordings)
        if this.given >= MOST_UNUSED_BATCHES and not used:
            return True
        if not is_alone:
            return used >= RECORDINGS
        if this.recordings and this.recordings[-1].trial and not this.recordings[-1].failed:
            return False  # the batch after a trial shows that the job has gone past it
        return bool(this.scan.shown) and not this.scan.new_steps and this.given > 1

    def _waits_for_late_code(self, this: _Pass, is_alone: bool) -> bool:
        """Whether to let the loop go on. Once there is no time for that, the code is left out."""
        waiting: list[Unreached] = []
        with self._working(is_pass=False):
            waiting = self._late_code.waiting(this.code, job_stack(), this.scan.coverage)
        now = time.monotonic()
        self._late_seconds, this.waited_at = self._late_seconds + now - (this.waited_at or now), now
        may_wait = is_alone and self._late_seconds < LATE_CODE_SECONDS
        if may_wait and any(each.is_in_the_loop for each in waiting):
            return True
        self._late_code.give_up(waiting)
        return False

    def _fields_carried(self, tensor: Tensor) -> set[Path]:
        return {field_kind(path) for _, path in self._follower.lineage(tensor).carried}

    def _end(self, this: _Pass) -> None:
        """End a pass. What it did to the dataset, such as fill a cache, counts as no refilling."""
        this.is_over = this.has_ended = True
        self._follower.latest = None
        with self._working(is_pass=False):
            if this.scan.loader is not None and this.scan.draws is not None:
                this.scan.states.add(data_state.digest(this.scan.loader))
        self._catch_up()
        this.scan.report()

    def _dropped(self, this: _Pass) -> None:
        this.is_over = True
        self._follow_code()
        if self._follower.latest in this.recordings:
            self._follower.latest = None
        is_current = self._recent.get(this.scan) is this
        if is_current and not (this.scan.new_steps or any(r.is_used for r in this.recordings)):
            this.scan.let_go()

    def _catch_up(self, is_last: bool = False) -> None:
        """Scan each loader whose steps have shown enough, or all that they are going to."""
        for scan, this in list(self._recent.items()):
            with self._working(is_pass=False):
                scan.take_in_steps()
            # One look at a first batch is usually followed by a real pass, which teaches more.
            was_a_look = scan.new_steps == 1 and not (this.has_ended or is_last)
            if was_a_look and len(self._recent) <= MOST_LOOKS:
                continue
            has_error = scan.has_failing_batch and not scan.learned
            if scan.has_seen_enough or (this.is_over and (scan.new_steps or has_error)):
                self._scan(scan)
            if this.is_over:
                scan.let_go()
                # A framework that reads ahead has yet to use the last batches.
                is_spent = all(each.is_used or each.is_done_with for each in this.recordings)
                if is_spent or scan.loader is None:
                    self._recent.pop(scan, None)

    def _note_loaded(self, delivery: events.Delivery) -> None:
        this = self._passes.get(delivery.iterator)
        if this is not None and this.scan.draws is not None and not this.scan.loaded:
            is_list = torch_compat.loader_parts(delivery.iterator)[2] or this.scan.draws.gives_lists
            keys = delivery.indices if is_list else [delivery.indices]
            this.scan.loaded = [] if delivery.indices is None else list(keys)[:2]

    def _checked(self, checked: tuple[Call, list[Requirement]]) -> None:
        call, needs = checked
        self._late_code.note_calls(stack := job_stack())
        needs = [need for need in needs if not self._weights.voids(call, need, stack)]
        operand = next(iter(call.args), None)
        files: list[Tokens] = [*self._history.mapped_files.values(), *self._own_batches.token_rows]
        for need in needs if torch_compat.backward_pass_id() == -1 else ():
            if call.name.startswith("masked_scatter"):
                self._follower.add_agreement(need, call.args[0], call.args[2])
                continue
            self._follower.add_check(call.name, need, operand)
            self._check_against_the_cut(call.name, need)
            is_loose = files and need.limit and not self._follower.lineage(need.tensor).batch
            if is_loose and (file := self._token_files.holding(call.name, need, files[::-1])):
                use = TokenUse(call.name, need, self._read_site(job_stack(), need, operand, True))
                with self._working():
                    self._token_files.scan(next(self._numbers), file, use, [])

    def _check_against_the_cut(self, op: str, need: Requirement) -> None:
        if self._last_cut is None or self._follower.latest is not None:
            return
        (scan, cut), lineage = self._last_cut, self._follower.lineage
        with self._working(is_pass=False):
            is_data = lineage(need.tensor).carried
            if not is_data and cut.would_outgrow(need, lambda each: bool(lineage(each).batch)):
                scan.leave_out(f"an index of {op} that grows with what is collected from {{}}")
                scan.report()

    def after_update(self, update: Update) -> None:
        if is_capturing():
            return
        self.process.on_step(self._history.training.steps)
        latest = self._follower.latest
        this = self._recent.get(latest.owner) if latest else None
        if latest and this and not any(each.is_used for each in this.recordings):
            self._stepped_unseen(this, latest)
        self._catch_up_between_passes()
        self._stop_if_idle()

    def _stepped_unseen(self, this: _Pass, latest: Recording) -> None:
        """Leave a loader out, if the job trains on its batches and no logged op meets one."""
        if this.given > RECORDINGS and self._history.training.steps >= this.first_step + RECORDINGS:
            for recording in this.recordings:
                recording.is_used = True
            this.scan.leave_out(
                "{}, whose batches reach the model in a way that cannot be followed"
            )

    def _catch_up_between_passes(self) -> None:
        """Catch up only if no pass is running, as a batch's work may go on after its step."""
        if all(this.is_over for this in self._recent.values()):
            self._catch_up()

    def _scan(
        self, scan: LoaderScan, like: LoaderScan | None = None, job: JobObjects | None = None
    ) -> None:
        if not self._is_over:
            with self._working():
                scan.scan(
                    self.process.settings.max_batches, job or JobObjects.of(job_stack(), []), like
                )

    @contextlib.contextmanager
    def _working(self, is_pass: bool = True) -> Iterator[None]:
        """Do the scan's own work, unseen by the checks. Its time does not count as idle."""
        began = time.monotonic()
        try:
            with contextlib.ExitStack() as stack:
                for context in (_as_loader, torch.no_grad, torch_compat.without_dispatch_modes):
                    stack.enter_context(context())
                if is_pass:
                    stack.enter_context(without_indexing_mode())
                    stack.callback(sys.settrace, sys.gettrace())
                    sys.settrace(None)
                    # Or each collection would visit all of torch's objects, and copy their pages.
                    gc.freeze()
                    stack.callback(gc.unfreeze)
                yield
        except KeyboardInterrupt:
            self._is_over = True
            raise
        except Exception as error:
            self._failed(error)
        self._idle_since = min(self._idle_since + time.monotonic() - began, time.monotonic())

    def _failed(self, error: Exception) -> None:
        if type(error).__name__ not in self._failures:
            self._failures.add(type(error).__name__)
            self.process.emit(Caution(f"A part of the scan failed, so it covers less: {error!r}"))
            self.process.emit(LeftOut("whatever the part of it that failed would have checked"))

    def _stop_if_idle(self) -> None:
        self._idle_events += 1
        is_idle = time.monotonic() - self._idle_since > self.process.settings.max_idle
        has_stepped = self._history.training.steps or any(scan.shown for scan in self._scans)
        is_learning = any(scan.new_steps and not scan.learned for scan in self._recent)
        if is_idle and has_stepped and not is_learning and self._idle_events > IDLE_EVENTS:
            job = JobObjects.of(job_stack(), [])
            if self._is_winding_up or not ask(lambda each: each.end_training(job)):
                self._scan_what_is_left(job)
                self.process.halt()
            self.process.emit(LeftOut("the job's later epochs, which it skipped (see --max-idle)"))
            self._is_winding_up = True
            self._idle_since, self._idle_events = time.monotonic(), 0

    def _scan_what_is_left(self, stopped: JobObjects | None = None) -> None:
        """Finish every scan, and scan the loaders that the job might have gone on to use."""
        if self._is_over:
            return
        self._recent = {scan: _Pass(scan, 0, is_over=True) for scan in self._scans}
        self._catch_up(is_last=True)
        model = next((scan for scan in self._scans if scan.shown), None)
        if model is not None and (stopped or any(scan.was_cut for scan in self._scans)):
            for loader in self._built:
                with self._working():
                    self._scan_unused(loader, model, stopped)
        known = {
            f: use for f, use in self._token_files.scanned.items() if isinstance(f, MappedFile)
        }
        for file in list(self._history.mapped_files.values()) if not self._is_over else ():
            like = next((other for other in known if other.dtype == file.dtype), None)
            if like is not None and file not in self._token_files.scanned:
                with self._working():
                    limits = [NOT_USED_YET.format(os.path.basename(like.path))]
                    self._token_files.scan(next(self._numbers), file, known[like], limits)
        for scan in self._scans if not self._is_over else ():
            if stopped is None:
                scan.note_whole_job_ran(self.process.settings.edited_files is not None)
            scan.judge_trials(has_finished=stopped is None)
        for place in self._late_code.missed():
            self.process.emit(LeftOut(f"the data that {place} uses, which only later steps reach"))
        self._is_over = True

    def _scan_unused(self, loader: Any, model: LoaderScan, stopped: JobObjects | None) -> None:
        """Scan an unused loader like `model`. It is listed only if the job was due to use it."""
        known = len(self._scans)
        promised = next((name for name, each in self._promised or () if each is loader), None)
        scan = self._scan_of(loader)
        if len(self._scans) == known:
            return
        named = (stopped or JobObjects(dict(vars(sys.modules["__main__"])))).name_of(loader)
        scan.status.name = promised or named
        scan.status.limits.append(NOT_USED_YET.format(model.status.name or "the first loader"))
        scan.is_listed = bool(stopped or promised)
        self._scan(scan, model, stopped)


@contextlib.contextmanager
def _as_loader() -> Iterator[None]:
    """Hide the ops inside from the checks and from the tracer."""
    before, (state.ours, state.loading) = (state.ours, state.loading), (True, True)
    try:
        yield
    finally:
        state.ours, state.loading = before


def _covers(known: Draws | None, draws: Draws | None) -> bool:
    return known is not None and draws is not None and known.covers(draws)


def _is_twin(built: Any, used: Any) -> bool:
    """Whether it is that loader, or the one that a framework made that loader from."""
    if built is used or built.dataset is not used.dataset:
        return built is used
    is_ordinary = type(built.sampler) in (RandomSampler, SequentialSampler)
    return built.collate_fn is used.collate_fn and is_ordinary and _samples(built) == _samples(used)


def _samples(loader: Any) -> int | None:
    with contextlib.suppress(TypeError):  # a stream
        return size_of(loader.sampler)
    return None


def _first_that_loads(batches: Any, scan: LoaderScan) -> Any:
    """Give the next batch that loads. The pass lists a sample that raises."""
    for _ in range(MOST_FAILED_BATCHES):
        try:
            return loaders.load(batches)
        except StopIteration:
            raise
        except Exception:
            scan.has_failing_batch = True
    return loaders.load(batches)


def _can_be_cut(batches: Any, scan: LoaderScan, caller: FrameType) -> bool:
    """Whether the job expects an end: not if it calls `next`, or its sampler has none."""
    if scan.draws is not None and size_of(torch_compat.loader_sampler(batches)) is None:
        return False
    return not (is_user(caller) and _calls_next(caller))


def _calls_next(caller: FrameType) -> bool:
    return "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]]
