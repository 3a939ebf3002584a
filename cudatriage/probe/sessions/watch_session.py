"""The probe's work under `watch`: nothing waits, and nothing changes, until the job crashes."""

from __future__ import annotations

import atexit
import re
import threading

import torch

from ..checks.checker import Policy
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.stack import LiveFrames, failed_stack
from ..data import fetcher
from ..explain.post_mortem import NOT_IN_THE_COPIES, about_last_batches, first_bad, investigate_slot
from ..history.op_sites import site_here
from ..history.pinned_memory import allocate
from ..history.recent_arguments import TOTAL_BYTES, RecentArguments
from ..installation import installation
from ..protocol.records import Caution
from ..startup.device import is_dead
from ..thread_state import run_apart
from .policies import FindingWriter
from .session import JobProcess, Session

# Their kernels read outside a tensor and go on, so the job would not have died there.
_NEVER_ASSERT = ("ctc_loss", "multilabel_margin_loss")
_FROM_A_KERNEL = re.compile(
    r"device-side assert|(?:CUDA|HIP|cuDNN) error|CUBLAS_|index out of bounds"
)


class WatchSession(Session):
    tracing, may_compile, tests_weights, defers = "light", True, False, True

    def __init__(self, process: JobProcess) -> None:
        super().__init__(process)
        self._history = installation.history
        self.findings = FindingWriter(self, self._history)
        self._copies: RecentArguments | None = None
        self._lock = threading.Lock()
        self._is_off = self._has_looked = False

    def start(self) -> None:
        installation.attach(self, self.findings.steps)
        atexit.register(self._exiting)

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        return None if call.name in _NEVER_ASSERT else self.findings.policy_for(call, stack)

    def defer(self, call: Call, needs: list[Requirement]) -> None:
        if self._is_off or call.name in _NEVER_ASSERT:
            return
        try:
            site = site_here(call.name, self._history.training.steps)
            recent = self._history.batches.recent
            for need in needs:
                copies = self._copies or self._make_copies(_device_of(call))
                copies.add(need, site, recent[-1] if recent else None)
                installation.window.new_values.add_limit(need.limit)
        except Exception as error:
            # On a dead device our copy fails first. The op itself is about to tell the job.
            if not _FROM_A_KERNEL.search(str(error)) or not is_dead([_device_of(call)]):
                self._is_off = True
                self.process.emit(
                    Caution(f"Copying ops' arguments failed, and was switched off: {error!r}")
                )

    def _make_copies(self, device: torch.device) -> RecentArguments:
        """DataParallel's threads all reach their first checked op together."""
        with self._lock:
            self._copies = self._copies or RecentArguments(
                allocate(TOTAL_BYTES, device, self.process.settings.spare_dir)
            )
            return self._copies

    def explain(self, error: BaseException, is_over: bool = True) -> None:
        """An error has ended the job, or a notebook's cell."""
        causes = (error, error.__cause__, error.__context__)
        self.findings.explain(error, is_over)
        if any(_FROM_A_KERNEL.search(str(each)) for each in causes):
            self._look_back(failed_stack(error))

    def _exiting(self) -> None:
        """A launcher such as Hydra catches the error, and exits by itself."""
        fetcher.process.is_expendable = True
        used = installation.compiled.inputs.ring.devices | (
            self._copies.devices if self._copies else set()
        )
        if used and not self._has_looked and is_dead(used):
            self._look_back([])

    def _look_back(self, stack: LiveFrames) -> None:
        def look() -> None:
            copies, history = self._copies, self._history
            slot = copies and first_bad(copies.landed())
            # An op that compiled code hands back to torch has a copy too, but no line.
            work = None if slot and slot.site.file else installation.compiled.look_back(stack)
            work = work or (investigate_slot(slot, history, stack, self.note) if slot else None)
            if work is not None:
                self.findings.recording.write_in_stages(work)
            else:
                why = NOT_IN_THE_COPIES + installation.compiled.about_unchecked()
                self.process.emit(
                    Caution(why + about_last_batches(history, installation.window.alarms))
                )
            if copies is not None:
                copies.mark_as_read()

        if self.findings.recording.investigates_next and not self._has_looked:
            self._has_looked = True
            run_apart(look, "read the copies of recent ops' arguments", self.note)


def _device_of(call: Call) -> torch.device:
    return next(tensor.device for tensor in call.tensors if not tensor.is_cpu)
