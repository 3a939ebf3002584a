"""Steers the job under `cudatriage scan`: cuts each loader short, and scans it meanwhile."""

from __future__ import annotations

import atexit
import contextlib
import dis
import functools
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from .. import torch_compat
from ..call_site import read_call_site
from ..checks.checker import Policy, call_checked
from ..checks.op_rules import BACKWARD_CHECKS
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.job_objects import JobObjects
from ..context.stack import LiveFrames, failed_stack, is_user, job_stack, may_catch_index_error
from ..hooks import events
from ..hooks.file_reads import hook_opens
from ..installation import Update, installation
from ..libraries.transformers_models import build_eval_loaders
from ..notes import Notes
from ..protocol.rank import rank_and_world_size
from ..protocol.records import Caution, Halt, Record
from ..protocol.scan_results import BadSample
from ..protocol.settings import Settings
from ..provenance.datasets import size_of
from ..sources.loader_names import loader_name
from ..sources.sample_reads import note_opened
from ..thread_state import state
from .batch_check import described
from .loader_scan import RECORDINGS, LoaderScan
from .real_steps import RealStepPolicy
from .slices import without_slice_mode
from .step_recorder import StepRecorder
from .token_files import TokenFiles, TokenUse

MOST_LOADERS = 12
MOST_UNUSED_BATCHES = 200  # as in a loop that only adds up a mean
MOST_FAILED_BATCHES = 100
IDLE_SECONDS, IDLE_EVENTS = 8.0, 8  # with nothing new for both, the job has no more to show
NOT_USED_YET = "The job had not used this yet, so it was checked as {} is. That may not apply."


class ScanSession:
    def __init__(
        self,
        settings: Settings,
        emit: Callable[[Record], None],
        on_step: Callable[[int], None],
        halt: Callable[[], None],
    ) -> None:
        self._settings, self._emit, self._on_step, self._halt = settings, emit, on_step, halt
        self._history, self._note = installation.history, Notes(emit)
        self._read_site = functools.partial(read_call_site, self._history, self._note)
        self._recorder = StepRecorder(self._read_site)
        self._policy = RealStepPolicy(self._recorder, self._history, emit, self._note)
        self._token_files = TokenFiles(emit, self._note)
        self._numbers = itertools.count()
        self._scans: dict[Any, LoaderScan] = {}  # by dataset
        self._built: dict[Any, Any] = {}  # the loaders, used or not
        self._passes: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._ended: set[LoaderScan] = set()
        self._idle_since, self._idle_events = time.monotonic(), 0
        self._is_over = False

    def start(self, host_is_device: bool, seems_on_device: Callable[[Tensor], bool]) -> None:
        installation.uses_window = False
        installation.start_run(self._policy_for, self._note, host_is_device)
        for check in BACKWARD_CHECKS:
            installation.add_check(check)
        hook_opens()
        events.file_opened.subscribe(note_opened)
        events.batch_delivered.subscribe(self._note_batch_size)
        call_checked.subscribe(self._checked)
        installation.weights_updated.subscribe(self._stepped)
        self._hook_loaders()
        atexit.register(self._scan_what_is_left)

    def explain(self, error: BaseException) -> None:
        """An error has ended the job."""
        self._is_over |= isinstance(error, KeyboardInterrupt)
        stack = failed_stack(error)
        recording = None if self._is_over else self._recorder.batch_in_use(stack)
        trial = recording.trial if recording else None
        if recording is not None:
            recording.failed = True
        if recording and trial and trial.unusual:
            recording.owner.status.bad.append(BadSample(trial.index, error=described(error)))
        self._scan_what_is_left(JobObjects.of(stack, []))
        if trial:  # the error is our doing, and no fault in the scan
            self._emit(Halt("scanned"))

    def _policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        return None if call.on_host and may_catch_index_error(stack) else self._policy

    def _hook_loaders(self) -> None:
        iterator = torch_compat.LoaderIterator
        build, begin, next_batch = DataLoader.__init__, iterator.__init__, iterator.__next__
        reset = getattr(*torch_compat.RESET_LOADER)

        @functools.wraps(build)
        def noting_build(loader: Any, *args: Any, **kwargs: Any) -> None:
            build(loader, *args, **kwargs)
            if not state.ours and len(self._built) < MOST_LOADERS:
                self._built[_identity(loader.dataset)] = loader

        @functools.wraps(begin)
        def noting_begin(batches: Any, loader: Any) -> None:
            begin(batches, loader)
            if not state.ours:
                self._passes[batches] = [loader, 0]

        @functools.wraps(reset)
        def noting_reset(batches: Any, *args: Any, **kwargs: Any) -> None:
            reset(batches, *args, **kwargs)
            if batches in self._passes:
                self._passes[batches][1] = 0

        @functools.wraps(next_batch)
        def steering_next(batches: Any) -> Any:
            if batches not in self._passes or state.loading:
                return next_batch(batches)
            return self._next(batches, next_batch, sys._getframe(1))

        DataLoader.__init__ = noting_build  # type: ignore[method-assign, assignment]
        iterator.__init__, iterator.__next__ = noting_begin, steering_next
        setattr(*torch_compat.RESET_LOADER, noting_reset)

    def _next(self, batches: Any, next_batch: Callable[[Any], Any], caller: FrameType) -> Any:
        loader, given = self._passes[batches]
        scan = self._scan_of(loader)
        is_enough = len(scan.used) >= RECORDINGS or (given >= MOST_UNUSED_BATCHES and not scan.used)
        for each in list(self._scans.values()):
            if is_enough if each is scan else len(each.used) > 1:
                self._scan(each)
        # Ranks must take the same number of steps, so only a lone process makes trials.
        is_alone = (rank_and_world_size()[1] or 1) == 1
        if scan.trials and is_alone and (trial := scan.trials.take(scan.was_cut)):
            with self._working():
                data = scan.trials.batch_of(trial)
                scan.tried.append(self._recorder.follow(data, scan, is_kept=False, trial=trial))
                return data
        self._stop_if_idle()
        if scan.is_scanned and given > 1 and _can_be_cut(batches, scan, caller):
            scan.was_cut = True
            raise StopIteration
        try:
            data = _first_that_loads(functools.partial(next_batch, batches))
        except StopIteration:
            self._ended.add(scan)
            self._scan_ended()
            raise
        self._passes[batches][1] += 1
        is_kept = not scan.is_scanned and len(scan.recordings) < 2 * RECORDINGS
        with _as_loader():
            recording = self._recorder.follow(data, scan, is_kept)
        scan.recordings += [recording] * is_kept
        return data

    def _scan_of(self, loader: Any) -> LoaderScan:
        key = _identity(loader.dataset)
        if key not in self._scans:
            if len(self._scans) == MOST_LOADERS:
                self._emit(
                    Caution(
                        f"The job has more than {MOST_LOADERS} loaders. The rest were not scanned."
                    )
                )
                self._stop()
            self._scans[key] = LoaderScan(next(self._numbers), loader, self._emit, self._note)
            job = JobObjects.of(job_stack(), [])
            self._scans[key].status.name = loader_name(loader.dataset, job)
            self._idle_since, self._idle_events = time.monotonic(), 0
        return self._scans[key]

    def _note_batch_size(self, delivery: events.Delivery) -> None:
        """A batch sampler of the job's own need not tell it."""
        loader = self._passes.get(delivery.iterator, [None])[0]
        if loader is not None and loader.batch_sampler is not None and delivery.indices:
            scan = self._scan_of(loader)
            scan.batch_size = scan.batch_size if scan.recordings else len(delivery.indices)

    def _checked(self, checked: tuple[Call, list[Requirement]]) -> None:
        call, needs = checked
        operand, files = next(iter(call.args), None), list(self._history.mapped_files.values())
        for need in needs if torch_compat.backward_pass_id() == -1 else ():
            self._recorder.add_check(call.name, need, operand)
            is_loose = files and need.limit and not self._recorder.node_of(need.tensor).memory.batch
            if is_loose and (file := self._token_files.holding(call.name, need, files[::-1])):
                use = TokenUse(call.name, need, self._read_site(job_stack(), need, operand, True))
                with self._working():
                    self._token_files.scan(next(self._numbers), file, use, [])

    def _stepped(self, update: Update) -> None:
        self._on_step(self._history.training.steps)
        self._scan_ended()
        self._stop_if_idle()

    def _scan_ended(self) -> None:
        for scan in [scan for scan in self._ended if scan.used]:
            self._scan(scan)

    def _scan(self, scan: LoaderScan, like: LoaderScan | None = None) -> None:
        if not scan.is_scanned and not self._is_over:
            with self._working():
                scan.scan(self._settings.max_batches, like)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        try:
            without_recorder = torch_compat.without_dispatch_modes
            with _as_loader(), torch.no_grad(), without_recorder(), without_slice_mode():
                yield
        except KeyboardInterrupt:
            self._is_over = True
            raise
        except Exception as error:
            self._emit(Caution(f"A part of the scan failed, so it covers less: {error!r}"))
        self._idle_since, self._idle_events = time.monotonic(), 0

    def _stop_if_idle(self) -> None:
        self._idle_events += 1
        is_learning = any(s.used and not s.is_scanned for s in self._scans.values())
        is_idle = time.monotonic() - self._idle_since > IDLE_SECONDS and not is_learning
        has_stepped = self._history.training.steps or any(s.used for s in self._scans.values())
        if is_idle and has_stepped and self._idle_events > IDLE_EVENTS:
            self._stop()

    def _stop(self) -> None:
        self._scan_what_is_left(JobObjects.of(job_stack(), []))
        self._halt()

    def _scan_what_is_left(self, stopped: JobObjects | None = None) -> None:
        """A job that was `stopped` may have loaders that it would have gone on to use."""
        evaluated = build_eval_loaders(stopped) if stopped else []
        for scan in list(self._scans.values()):
            self._scan(scan)
        model = next((scan for scan in self._scans.values() if scan.used), None)
        for key, loader in list(self._built.items()) if stopped else ():
            if key not in self._scans and model is not None:
                self._scans[key] = scan = LoaderScan(
                    next(self._numbers), loader, self._emit, self._note
                )
                is_trainers = any(each.dataset is loader.dataset for each in evaluated)
                named = stopped.name_of(loader) if stopped else None
                scan.status.name = "Trainer's eval_dataset" if is_trainers else named
                scan.status.limits.append(
                    NOT_USED_YET.format(model.status.name or "the first loader")
                )
                self._scan(scan, like=model)
        known = dict(self._token_files.scanned)
        for file in list(self._history.mapped_files.values()) if not self._is_over else ():
            like = next((other for other in known if other.dtype == file.dtype), None)
            if like is not None and file not in self._token_files.scanned:
                with self._working():
                    limits = [NOT_USED_YET.format(os.path.basename(like.path))]
                    self._token_files.scan(next(self._numbers), file, known[like], limits)
        for scan in list(self._scans.values()) if not self._is_over else ():
            scan.judge_trials()
        self._is_over = True


@contextlib.contextmanager
def _as_loader() -> Iterator[None]:
    """Neither the checks nor the recorder are to see the ops inside."""
    before, (state.ours, state.loading) = (state.ours, state.loading), (True, True)
    try:
        yield
    finally:
        state.ours, state.loading = before


def _identity(dataset: Any) -> Any:
    """Trainer makes a new copy of its Hugging Face dataset for each evaluation."""
    return getattr(dataset, "_fingerprint", None) or id(dataset)


def _first_that_loads(next_batch: Callable[[], Any]) -> Any:
    """The pass lists a sample that raises, so the job is spared it."""
    for _ in range(MOST_FAILED_BATCHES):
        try:
            return next_batch()
        except StopIteration:
            raise
        except Exception:
            continue
    return next_batch()


def _can_be_cut(batches: Any, scan: LoaderScan, caller: FrameType) -> bool:
    """A job that calls `next` itself, or whose sampler has no end, may not expect one."""
    if not scan.is_stream and size_of(torch_compat.index_sampler(batches)) is None:
        return False
    return not (is_user(caller) and "CALL" in dis.opname[caller.f_code.co_code[caller.f_lasti]])
