"""The interface between the installation and whatever is using it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from ..checks.checker import Policy
from ..checks.requirement import Requirement
from ..checks.violation import Call
from ..context.stack import LiveFrames
from ..history.batches import Batch
from ..protocol.records import Note, Record
from ..protocol.settings import Settings

MOST_NOTES = 20


@dataclass(frozen=True)
class JobProcess:
    """What a session is told of the process that it runs in, and can ask of it."""

    settings: Settings
    emit: Callable[[Record], None]
    host_is_device: bool = False  # so ops on host tensors are checked too
    seems_on_device: Callable[[Tensor], bool | None] = lambda tensor: False
    on_step: Callable[[int], None] = lambda completed: None
    halt: Callable[[], None] = lambda: None


class Update(NamedTuple):
    """What one optimizer's step did."""

    steps: int  # completed so far
    is_new_step: bool = False  # False for one that joins a step, as a GAN's second optimizer does
    newly_non_finite: Tensor | None = None


class Listener:
    """Hears of the job's batches and updates. What it does is not traced, and may fail."""

    def batch_added(self, batch: Batch) -> None:
        """Hear of a batch, once the history has it."""

    def before_update(self, weights: list[Tensor]) -> None:
        """Hear that an optimizer is about to use these weights' gradients."""

    def step_counted(self) -> None:
        """Hear that it has done so."""


class Session(Listener):
    """One use of the checks. The installation reads these attributes and calls these methods."""

    # How the steps that are likeliest to crash are traced. Only "thorough" keeps large tensors.
    tracing: Literal["off", "light", "thorough"] = "off"
    may_compile = False  # torch.compile is left on, so tracing must make way for it
    tests_weights = True  # for NaN at each step, which waits for the device
    defers = False  # outside traced steps, calls on a device go to `defer` and are not judged

    def __init__(self, process: JobProcess) -> None:
        self.process = process
        self._notes: set[str] = set()

    def start(self) -> None:
        """Attach to the installation, and add any hooks of this session's own."""
        raise NotImplementedError

    def policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        """Choose what is done about a bad call. None leaves it to torch."""
        raise NotImplementedError

    def note(self, text: str) -> None:
        """Tell the user, once, of something that the probe could not do."""
        if text not in self._notes and len(self._notes) < MOST_NOTES:
            self._notes.add(text)
            self.process.emit(Note(text[:500]))

    def defer(self, call: Call, needs: list[Requirement]) -> None:
        """Take a call that is not to be judged now."""

    def after_update(self, update: Update) -> None:
        """Hear that an optimizer has stepped. This may end the job."""
        self.process.on_step(update.steps)

    def explain(self, error: BaseException) -> None:
        """Look into the error that has ended the job."""
