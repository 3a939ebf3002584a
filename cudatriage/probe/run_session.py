"""The probe's work under `cudatriage run`: writing down what it finds, and tracing when asked."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from . import torch_compat
from .audit import Auditor
from .call_site import read_call_site
from .checks.checker import Policy, call_checked
from .checks.op_rules import BACKWARD_CHECKS
from .checks.requirement import Requirement
from .checks.violation import Call
from .context.stack import LiveFrames, job_stack, may_catch_index_error
from .data import fetcher
from .findings import FindingWriter, is_on_device
from .hooks import events
from .hooks.file_reads import hook_opens
from .installation import Update, installation
from .investigation import Investigation
from .notes import Notes
from .policies import ReplacePolicy
from .protocol.records import Record, Suspect
from .protocol.settings import Settings
from .provenance.op_log import OpLog, OpSite
from .provenance.tracer import Tracer
from .provenance.training import gradients_of
from .provenance.value_path import trace_back
from .sources.sample_reads import note_opened
from .tensors import FINITE, NAN, first_true, is_dense, non_finite, worst
from .thread_state import run_apart

MOST_SUSPECTS = 300


class RunSession:
    def __init__(
        self, settings: Settings, emit: Callable[[Record], None], on_step: Callable[[int], None]
    ) -> None:
        self._settings, self._emit, self._on_step = settings, emit, on_step
        self._history, self._note = installation.history, Notes(emit)
        self._findings = FindingWriter(settings.run_dir, self._history, emit, self._note)
        self._suspects = 0
        self._last_suspect: tuple[object, ...] = ()
        self._tracer: Tracer | None = None
        self._trace_from = 0 if settings.keep_going else settings.trace_from
        self.auditor = Auditor(self._history, emit, self._note) if settings.keep_going else None
        self.explain = self._findings.explain

    def start(self, host_is_device: bool, seems_on_device: Callable[[Tensor], bool | None]) -> None:
        self._findings.seems_on_device = seems_on_device
        self._findings.ends_the_job = self._settings.supervised
        fetcher.process.is_expendable = self._settings.keep_going
        hook_opens()
        events.file_opened.subscribe(note_opened)
        if self.auditor is not None:
            self._findings.recording.surveys = False
            self._replace = ReplacePolicy(self.auditor, self._findings.recording)
            call_checked.subscribe(self.auditor.count)
            installation.batch_added.subscribe(self.auditor.batch_delivered)
            installation.weights_updating.subscribe(self.auditor.protect)
            for check in BACKWARD_CHECKS:
                installation.add_check(check)
        installation.weights_updating.subscribe(self._before_update)
        installation.weights_updated.subscribe(self._after_update)
        installation.uses_window = self._trace_from is None and self._settings.first_trace
        installation.start_run(self._policy_for, self._note, host_is_device)
        if installation.uses_window:
            installation.window.set_up(is_thorough=True, may_compile=self._settings.keep_compile)
        self._trace_if_due()

    def _policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        if self.auditor is None:
            return self._findings.policy_for(call, stack)
        # A stand-in would keep an error about host tensors from its handler.
        is_handled = not is_on_device(
            call, self._findings.seems_on_device
        ) and may_catch_index_error(stack)
        return None if is_handled else self._replace

    def _trace_if_due(self) -> None:
        training = self._history.training
        if self._tracer or self._trace_from is None or training.steps < self._trace_from:
            return
        self._tracer = Tracer(lambda: training.steps, self._note)
        self._tracer.on_stop = self._history.drop_log
        self._history.log = self._tracer.log
        if self._settings.after_native_crash:
            self._tracer.on_non_finite = self._suspect_output
        for batch in self._history.batches.recent:
            self._tracer.tag(batch)
        installation.batch_added.subscribe(self._tracer.tag)
        self._tracer.start()

    def _before_update(self, weights: list[Tensor]) -> None:
        is_traced = self._tracer is not None or installation.window.is_whole
        if not is_traced or self._history.training.non_finite_since is not None:
            return
        # The update will copy every weight into the log, pushing out the ops that matter.
        self._history.path_into_weights = None
        gradients = filter(is_dense, gradients_of(weights))
        spoiled = next((gradient for gradient in gradients if worst(gradient) != FINITE), None)
        if spoiled is not None:
            self._trace_into_weights(spoiled)

    def _after_update(self, update: Update) -> None:
        if update.newly_non_finite is not None:
            is_traced = self._tracer is not None or installation.window.is_whole
            if self._history.path_into_weights is None and is_traced:
                self._trace_into_weights(update.newly_non_finite.detach())
            self._suspect(None, "weights", update.newly_non_finite)
        if update.is_new_step:
            steps = self._history.training.steps
            if self.auditor is not None:
                self.auditor.step_done(is_last=steps == self._settings.max_steps)
            self._trace_if_due()
            self._on_step(steps)

    def _trace_into_weights(self, tensor: Tensor) -> None:
        """Now, because the ops that explain it will have left the log by the time of the crash."""

        def remember(log: OpLog) -> None:
            index = first_true(non_finite(tensor))
            self._history.path_into_weights = trace_back(log, tensor, index)

        if self._history.log is not None:
            run_apart(
                functools.partial(remember, self._history.log), "trace the weights", self._note
            )

    def _suspect_output(self, tensor: Tensor, site: OpSite) -> None:
        """Native code can die at any moment, so each new line's bad output is written at once."""
        skipped_by_scaler = site.backward and self._history.training.uses_scaler
        level = worst(tensor)
        is_mask = level != NAN and not bool(tensor.isposinf().any())
        key = site.step, site.file, site.line, level
        if not skipped_by_scaler and not is_mask and key != self._last_suspect:
            self._last_suspect = key
            self._suspects += 1
            if self._suspects <= MOST_SUSPECTS:
                self._suspect(site.op, "output", tensor)

    def _suspect(self, op: str | None, argument: str, tensor: Tensor) -> None:
        with torch_compat.without_dispatch_modes():
            need = Requirement(argument, tensor, non_finite(tensor), "finite values", "segfault")
        site = read_call_site(self._history, self._note, job_stack(), need)
        work = Investigation(op, need, site, self._history, self._note)
        work.run()
        if self._history.log is not None:
            work.find_source()
        self._emit(Suspect(**vars(work.finding())))
