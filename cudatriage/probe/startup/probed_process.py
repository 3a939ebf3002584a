"""A process that has imported torch: picks its device, starts the checks, follows it to its end."""

from __future__ import annotations

import atexit
import functools
import importlib
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from .. import torch_compat
from ..device_assert import hide_probe_frames, stopped_op
from ..files.interception import unwatched
from ..files.journal import UNDO_WANTED
from ..libraries import uploads
from ..protocol import identity, records
from ..protocol.debug_log import tolerated
from ..protocol.identity import process_group
from ..protocol.settings import Settings
from ..replacing import Function, after_import, replace_method
from . import device, stalls
from .file_hooks import FileHooks
from .recorder import Recorder

if TYPE_CHECKING:
    from ..sessions.session import Session

BEAT_SECONDS = 5.0
CLOSED_FILES_SECONDS = 0.2
SUPERVISOR_PATIENCE = 30.0  # how long a halted process waits to be ended with the rest
MAX_TRACEBACK = 50_000
SHOWN_VARIABLES = ("CUDA_", "HIP_", "NCCL_", "TORCH_", "PYTORCH_", "CUBLAS_", "OMP_NUM_THREADS")


class ProbedProcess:
    is_old_torch = False  # or an old Python: either gets the old-torch checks

    def __init__(self, settings: Settings, recorder: Recorder, files: FileHooks | None) -> None:
        """There are no `files` under `watch`, which leaves the job as it would be alone."""
        self._settings = settings
        self._recorder = recorder
        self._files = files
        self._failed = False
        self._steps = 0
        self._raised_finding = False  # so any further step means it was swallowed
        self._explain: Callable[[BaseException], str | None] = lambda error: None
        self._seems_on_device: Callable[[Any], bool | None] = lambda tensor: False
        self._investigate: Callable[[BaseException], None] = lambda error: None
        self._device_started = False
        self.on_cpu = True

    def _find_gpu(self) -> str | None:
        return device.accelerator()

    def _pick_device(self) -> None:
        settings, recorder = self._settings, self._recorder
        gpu = None
        with recorder.surviving("a look for GPUs"):
            gpu = None if settings.device == "cpu" else self._find_gpu()
        # A helper from which a job hides its GPU is still no stand-in for one.
        gpu = gpu or os.environ.get(identity.GPU_VARIABLE)
        if gpu and identity.program() not in identity.LAUNCHERS:
            os.environ[identity.GPU_VARIABLE] = gpu
        self.on_cpu = gpu is None
        recorder.device = gpu or "cpu"
        variables = {k: v for k, v in os.environ.items() if k.startswith(SHOWN_VARIABLES)}
        versions = self._usage().environment
        recorder.emit(
            records.TorchImported(versions, 0, recorder.device, variables, self.is_old_torch)
        )
        if self.on_cpu and settings.device == "cuda" and settings.supervised:
            self._halt(records.Halt("no-gpu"))

    def start(self) -> None:
        settings, recorder = self._settings, self._recorder
        self._pick_device()
        atexit.register(self._exiting)
        if self.on_cpu and not (settings.disposable or self._settings.is_hands_off):
            uploads.switch_off(recorder, stores_too=False)
        if self._files and not settings.supervised:
            with recorder.surviving("undoing its writes"):
                self._undo_if_last(self._files)
        with recorder.surviving("stacks of native crashes"):
            recorder.catch_native_crashes()
        with recorder.surviving("its watchdog"):
            threading.Thread(target=self._keep_watch, name="cudatriage", daemon=True).start()
        self._patch_torch()

    @property
    def _falls_back(self) -> bool:
        may_fall_back = self._settings.device == "auto" and not self._settings.is_hands_off
        return self.on_cpu and (self._settings.device == "cpu" or may_fall_back)

    def _patch_torch(self) -> None:
        from ..libraries import resume  # both late, as Python 3.7 cannot read them
        from . import eager

        settings, recorder = self._settings, self._recorder
        if self._falls_back:
            with recorder.surviving("the CPU fallback"):
                self._fall_back()
        with recorder.surviving("eager mode"):
            if not settings.keep_compile:
                eager.run_eagerly(self._note_change)
            if not self.on_cpu:
                eager.warn_of_own_graphs(self._warn)
        if settings.resume:
            with recorder.surviving("--resume"):
                resume.from_newest_checkpoint(lambda text: recorder.emit(records.Resumed(text)))
        with recorder.surviving("ranks"):
            self._follow_ranks()
        with recorder.surviving("its checks"):
            session = self._session()
            session.start()
            self._investigate = session.explain
            recorder.emit(records.ChecksStarted())
        if self._falls_back or not (self.on_cpu or settings.is_hands_off):
            after_import("triton", self._cover_triton)

    def _cover_triton(self, triton: Any) -> None:
        with self._recorder.surviving("its checks of Triton kernels"):
            from ..triton_kernels.launches import DeviceLaunches, HostLaunches

            if self._falls_back:
                HostLaunches(self._note_fallback_change).install(triton)
            else:
                DeviceLaunches(self._warn).install(triton)

    def _session(self) -> Session:
        """Make the session for the command. It is imported late, as it needs a recent torch."""
        from ..sessions.session import JobProcess

        mode = self._settings.mode
        module = importlib.import_module(f"..sessions.{mode}_session", __package__)
        kind: type[Session] = getattr(module, f"{mode.capitalize()}Session")
        halt = functools.partial(self._halt, records.Halt("scanned"))
        return kind(
            JobProcess(
                self._settings, self._emit, self.on_cpu, self._seems_on_device, self._on_step, halt
            )
        )

    def _fall_back(self) -> None:
        from .. import cpu_fallback

        cpu_fallback.install(self._note_fallback_change, self.is_old_torch)
        self._seems_on_device = cpu_fallback.is_on_device
        self._explain = cpu_fallback.explain
        self._hide_gpus()

    def _hide_gpus(self) -> None:
        if self._settings.device == "cpu" and identity.program() not in identity.LAUNCHERS:
            # What the fallback misses must not find a GPU. Windows would delete an empty value.
            os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    def _undo_if_last(self, files: FileHooks) -> None:
        """With no supervisor, the last process to exit undoes the job's writes, if any one failed.

        One on a GPU never signs out, so then nobody is the last.
        """
        journal, name = files.journal, self._recorder.name
        journal.sign_in(name)

        def sign_out() -> None:
            from ..files.undo import undo

            files.note_finished()
            with unwatched():
                if self._failed or self._settings.keep_going:
                    journal.mark(UNDO_WANTED)
                is_forked = self._recorder.name != name
                if not is_forked and journal.sign_out(name) and journal.is_marked(UNDO_WANTED):
                    undo(journal)

        if self.on_cpu or self._settings.keep_going:
            atexit.register(sign_out)

    def _follow_ranks(self) -> None:
        if torch.distributed.is_available() and hasattr(*torch_compat.SET_DEFAULT_GROUP):
            replace_method(*torch_compat.SET_DEFAULT_GROUP, self._set_group)
        replace_method(*torch_compat.RUN_SPAWNED_RANK, self._run_spawned_rank)

    def _set_group(self, update: Function, group: Any) -> None:
        """Record the rank once the group exists, as mp.spawn and others set no variable for it."""
        update(group)
        if group is not None:
            self._recorder.emit(records.GroupJoined())

    def _run_spawned_rank(self, run_rank: Function, function: Function, *args: Any) -> None:
        """Record each rank's error. mp.spawn catches them, and passes only the first one on."""

        def record_errors(*arguments: Any) -> None:
            try:
                function(*arguments)
            except BaseException as error:
                if not isinstance(error, SystemExit):
                    self.uncaught(error)
                raise

        run_rank(record_errors, *args)
        self._exiting()  # a forked rank runs no exit handlers

    def _note_change(self, text: str) -> None:
        self._recorder.say_once(records.Change(text))

    def _note_fallback_change(self, text: str) -> None:
        self._recorder.say_once(records.Change(text, by_fallback=True))

    def _warn(self, text: str) -> None:
        self._recorder.say_once(records.Caution(text))

    def _emit(self, record: records.Record) -> None:
        if type(record) is records.Finding:
            self._recorder.emit(self._usage())
            self._raised_finding |= record.facts.fatal or not self._settings.keep_going
        self._failed |= type(record) is records.Finding
        self._recorder.emit(record)

    def _on_step(self, completed: int) -> None:
        self._steps = completed
        self._note_device_state()
        if not self._recorder.is_open:
            self._recorder.open()
        if not self._settings.is_hands_off:  # the watchdog's beat is then enough
            self._recorder.beat(completed)
        if self._raised_finding and self._settings.stops_at_finding:
            self._halt(records.Halt("finding"))
        limit = self._settings.max_steps
        if limit is not None and completed >= limit:
            self._halt(records.Halt("max-steps"))

    def uncaught(self, error: BaseException) -> None:
        self._failed = True
        self._note_device_state(is_ending=True)
        with self._recorder.surviving("a look at the job's error"):
            self._investigate(error)
        with tolerated("record the job's error"):
            ours = stopped_op(error)
            if ours:
                hide_probe_frames(ours)
            lines = traceback.format_exception(type(error), error, error.__traceback__)
            message = str(error).strip().partition("\n")[0][:500]
            headline, fallback = ": ".join(filter(None, [type(error).__name__, message])), None
            with self._recorder.surviving("the fallback's view of the error"):
                fallback = self._explain(error)
            self._recorder.emit(
                records.Uncaught(headline, "".join(lines)[-MAX_TRACEBACK:], fallback, bool(ours))
            )

    def _usage(self) -> records.Usage:
        environment, device_bytes = {}, 0
        with tolerated("read the device's name and memory"):  # the device may be dead by now
            environment = device.versions()
            if self.on_cpu:
                environment["gpu"] = "none in use"
            elif torch.cuda.is_initialized():
                environment["gpu"] = torch.cuda.get_device_name()
                device_bytes = torch.cuda.max_memory_allocated()
        return records.Usage(environment, device_bytes)

    def _note_device_state(self, is_ending: bool = False) -> None:
        """A start is written as soon as it is seen, since the process may be killed later."""
        if self.on_cpu or self._device_started:
            return
        with tolerated("tell whether the device has started"):  # a backend that cannot tell
            backend = getattr(torch, self._recorder.device or "")
            self._device_started = bool(backend.is_initialized())
            if self._device_started or is_ending:
                self._recorder.emit(records.DeviceState(self._device_started))

    def _exiting(self) -> None:
        if self._recorder.is_open:
            self._note_device_state(is_ending=True)
            self._recorder.beat(self._steps)
            self._recorder.emit(records.Exited(**vars(self._usage())))

    def _note_finished_files(self) -> None:
        if self._files is not None:
            self._files.note_finished()

    def _keep_watch(self) -> None:
        settings = self._settings
        seconds = settings.stall
        if seconds is None and settings.supervised and settings.blocking and not self.on_cpu:
            seconds = stalls.DEFAULT_SECONDS
        interval = min(BEAT_SECONDS, seconds / 4) if seconds else BEAT_SECONDS
        ticks = math.ceil(interval / CLOSED_FILES_SECONDS)
        watch = stalls.StallWatch(seconds, interval) if seconds else None
        while True:
            for _ in range(ticks):
                time.sleep(interval / ticks)
                self._note_finished_files()
                self._note_device_state()
            self._recorder.beat(self._steps)
            place = watch and watch.stalled_in(distributed=process_group() is not None)
            if place:
                self._halt(records.Halt("stall", place, seconds, stalls.other_stacks()))

    def _halt(self, halt: records.Halt) -> NoReturn:
        """Go no further.

        Under `run` the process waits to be ended with the rest of the job. If it exited by
        itself, a wrapper script would take that for success or failure and act on it.
        """
        for stream in (sys.stdout, sys.stderr):
            with tolerated("flush the job's output"):
                stream.flush()
        self._failed = True
        self._note_finished_files()
        self._note_device_state(is_ending=True)
        on_main_thread = threading.current_thread() is threading.main_thread()
        if self._settings.supervised and on_main_thread:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._recorder.emit(halt)
        if self._settings.supervised:
            time.sleep(SUPERVISOR_PATIENCE)
        elif halt.reason == "max-steps":
            raise SystemExit(0)
        os._exit(1)
