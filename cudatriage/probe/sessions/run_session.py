"""The probe's work under `cudatriage run`: writing down what it finds, and tracing when asked."""

from __future__ import annotations

from torch import Tensor

from .. import torch_compat
from ..checks.checker import Policy, call_checked
from ..checks.op_rules import BACKWARD_CHECKS
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.stack import LiveFrames, job_stack
from ..data import fetcher
from ..explain.call_site import read_call_site
from ..explain.investigation import Investigation
from ..history.batches import Batch
from ..history.op_log import OpSite
from ..history.tracer import Tracer
from ..installation import installation
from ..protocol.records import Suspect
from ..tensors import NAN, non_finite, worst
from .audit import Auditor
from .policies import FindingWriter, may_be_handled
from .session import JobProcess, Session, Update

MOST_SUSPECTS = 300


class RunSession(Session):
    def __init__(self, process: JobProcess) -> None:
        super().__init__(process)
        settings, self._history = process.settings, installation.history
        self._findings = FindingWriter(self, self._history)
        self._suspects = 0
        self._last_suspect: tuple[object, ...] = ()
        self._trace_from = 0 if settings.keep_going else settings.trace_from
        self.tracing = "thorough" if self._trace_from is None and settings.first_trace else "off"
        self.may_compile = settings.keep_compile
        self.auditor: Auditor | None = None
        if settings.keep_going:
            self.auditor = Auditor(self._history, self._findings.recording, process.emit, self.note)

    def start(self) -> None:
        if self.auditor is not None:
            fetcher.process.is_expendable, self._findings.recording.takes_census = True, False
            call_checked.subscribe(self.auditor.count)
            for check in BACKWARD_CHECKS:
                installation.add_check(check)
        installation.attach(self, self._findings.steps)
        self._trace_if_due()

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        if self.auditor is None:
            return self._findings.policy_for(call, stack)
        return None if may_be_handled(call, stack, self.process) else self.auditor

    def explain(self, error: BaseException) -> None:
        self._findings.explain(error)

    def batch_added(self, batch: Batch) -> None:
        if self.auditor is not None:
            self.auditor.batch_delivered(batch)

    def _trace_if_due(self) -> None:
        if self._trace_from is not None and self._history.training.steps >= self._trace_from:
            self._trace_from = None
            self._trace_began(installation.window.trace_all())

    def _trace_began(self, tracer: Tracer) -> None:
        if self.process.settings.after_native_crash:
            tracer.on_non_finite = self._suspect_output

    def before_update(self, weights: list[Tensor]) -> None:
        if self.auditor is not None:
            self.auditor.protect(weights)
        if installation.window.is_whole and self._history.training.non_finite_since is None:
            self._history.trace_gradients(weights, self.note)

    def after_update(self, update: Update) -> None:
        if update.newly_non_finite is not None:
            if self._history.path_into_weights is None and installation.window.is_whole:
                self._history.trace_into_weights(update.newly_non_finite.detach(), self.note)
            self._suspect(None, "weights", update.newly_non_finite)
        if update.is_new_step:
            if self.auditor is not None:
                self.auditor.step_done(is_last=update.steps == self.process.settings.max_steps)
            self._trace_if_due()
            self.process.on_step(update.steps)

    def _suspect_output(self, tensor: Tensor, site: OpSite) -> None:
        """Write down each new line's non-finite output at once: native code can die any moment."""
        skipped_by_scaler = site.backward and self._history.training.uses_scaler
        level = worst(tensor)
        is_mask = level != NAN and not bool(tensor.isposinf().any())
        key = site.step, site.file, site.line, level
        if not skipped_by_scaler and not is_mask and key != self._last_suspect:
            self._last_suspect = key
            self._suspects += 1
            if self._suspects <= MOST_SUSPECTS:
                self._suspect(site.op, "output", tensor)

    def _investigate_tensor(
        self, op: str | None, argument: str, tensor: Tensor, family: str = "other-assert"
    ) -> Investigation:
        """Look into a non-finite tensor that no op has refused."""
        with torch_compat.without_dispatch_modes():
            need = Requirement(argument, tensor, non_finite(tensor), "finite values", family)
        site = read_call_site(self._history, self.note, job_stack(), need)
        work = Investigation(op, need, site, self._history, self.note)
        work.run()
        return work

    def _suspect(self, op: str | None, argument: str, tensor: Tensor) -> None:
        work = self._investigate_tensor(op, argument, tensor, "segfault")
        if self._history.log is not None:
            work.find_source()
        self.process.emit(Suspect(**vars(work.finding())))
