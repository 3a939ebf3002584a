"""The probe's work under `watch`: nothing waits, and nothing changes, until the job crashes."""

from __future__ import annotations

import atexit
import re
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.checker import Policy
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.stack import LiveFrames, failed_stack
from ..data import fetcher
from ..findings import FindingWriter
from ..installation import installation
from ..notes import Notes
from ..protocol.records import Caution, Record
from ..protocol.settings import Settings
from ..provenance.tracer import site_here
from ..startup.device import is_dead
from ..thread_state import run_apart
from .post_mortem import NOT_IN_THE_RING, about_last_batches, first_bad, investigate_slot
from .ring import RING_BYTES, Ring
from .ring_memory import allocate

# Their kernels read outside a tensor and go on, so the job would not have died there.
_NEVER_ASSERT = ("ctc_loss", "multilabel_margin_loss")
_FROM_A_KERNEL = re.compile(
    r"device-side assert|(?:CUDA|HIP|cuDNN) error|CUBLAS_|index out of bounds"
)
_COMPILED = "The job uses torch.compile, and the ops in compiled code were not checked."


class WatchSession:
    def __init__(
        self, settings: Settings, emit: Callable[[Record], None], on_step: Callable[[int], None]
    ) -> None:
        self._emit, self._on_step, self._note = emit, on_step, Notes(emit)
        self._history = installation.history
        self.findings = FindingWriter(settings.run_dir or None, self._history, emit, self._note)
        self._ring: Ring | None = None
        self._supervisors_folder, self._lock = settings.spare_dir, threading.Lock()
        self._is_off = self._has_looked = False

    def start(self, host_is_device: bool, seems_on_device: Callable[[Tensor], bool | None]) -> None:
        self.findings.seems_on_device = seems_on_device
        self._history.training.tests_weights = False
        installation.weights_updated.subscribe(
            lambda _: self._on_step(self._history.training.steps)
        )
        installation.start_run(self._policy_for, self._note, host_is_device, self._copy_to_ring)
        installation.window.set_up(is_thorough=False, may_compile=True)
        atexit.register(self._exiting)

    def _policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        return None if call.name in _NEVER_ASSERT else self.findings.policy_for(call, stack)

    def _copy_to_ring(self, call: Call, needs: list[Requirement]) -> None:
        if self._is_off or call.name in _NEVER_ASSERT:
            return
        try:
            site = site_here(call.name, self._history.training.steps)
            recent = self._history.batches.recent
            for need in needs:
                ring = self._ring or self._make_ring(_device_of(call))
                ring.add(need, site, recent[-1] if recent else None)
                installation.window.tripwire.add_limit(need.limit)
        except Exception as error:
            # On a dead device our copy fails first. The op itself is about to tell the job.
            if not _FROM_A_KERNEL.search(str(error)) or not is_dead([_device_of(call)]):
                self._is_off = True
                self._emit(
                    Caution(f"Copying ops' arguments failed, and was switched off: {error!r}")
                )

    def _make_ring(self, device: torch.device) -> Ring:
        """DataParallel's threads all reach their first checked op together."""
        with self._lock:
            self._ring = self._ring or Ring(allocate(RING_BYTES, device, self._supervisors_folder))
            return self._ring

    def explain(self, error: BaseException, is_over: bool = True) -> None:
        """An error has ended the job, or a notebook's cell."""
        causes = (error, error.__cause__, error.__context__)
        self.findings.explain(error, is_over)
        if any(_FROM_A_KERNEL.search(str(each)) for each in causes):
            self._look_back(failed_stack(error))

    def _exiting(self) -> None:
        """A launcher such as Hydra catches the error, and exits by itself."""
        fetcher.process.is_expendable = True
        if self._ring is not None and not self._has_looked and is_dead(self._ring.devices):
            self._look_back([])

    def _look_back(self, stack: LiveFrames) -> None:
        def look() -> None:
            ring, history = self._ring, self._history
            if slot := ring and first_bad(ring.landed()):
                work = investigate_slot(slot, history, stack, self._note)
                self.findings.recording.write_in_stages(work)
            else:
                why = _COMPILED if torch_compat.has_compiled() else NOT_IN_THE_RING
                self._emit(Caution(why + about_last_batches(history, installation.window.alarms)))
            if ring is not None:
                ring.mark_as_read()

        if self.findings.recording.investigates_next and not self._has_looked:
            self._has_looked = True
            run_apart(look, "read the copies of recent ops' arguments", self._note)


def _device_of(call: Call) -> torch.device:
    return next(tensor.device for tensor in call.tensors if not tensor.is_cpu)
