"""What is known of a NaN that came late in training, and of the replay of its step."""

from __future__ import annotations

from dataclasses import dataclass

from .literal import Literal

STEP_PREFIX, WEIGHTS_SUFFIX = "bad-step-", ".weights"  # of the files that a replay reads
CONTROL_STEPS = 4  # those before the bad one, which a replay tries on the same weights


@dataclass(frozen=True)
class Jump:
    """A step whose reading was still finite, but far above all before it, and which lasted."""

    step: int
    name: str  # "largest_grad" or "loss"
    before: float  # the largest of the earlier readings
    after: float
    samples: tuple[int, ...] = ()  # its batches are among these


@dataclass(frozen=True)
class Outlier:
    """A value far beyond all others of its field, in the batch on which the trouble began."""

    step: int
    field: str
    value: float
    usual: float  # the largest size in the other recent batches
    sample: int | None = None  # where just one holds such values


@dataclass(frozen=True)
class BadStep:
    """The first step that showed a NaN or an infinity from which the job did not recover."""

    step: int
    seen_in: Literal["loss", "largest_grad", "op"]
    samples: tuple[int, ...] = ()  # its batches are among these
    jump: Jump | None = None
    can_replay: bool = False  # the run folder holds what `replay` needs
    outlier: Outlier | None = None


@dataclass(frozen=True)
class Replay:
    """What came of giving the bad step to a fresh start of the job."""

    step: int  # the one that was to fail, as the first run counted it
    # "own" are those that the job starts with, and "earlier" are from a few steps before.
    weights: Literal["kept", "earlier", "own"] = "own"
    is_exact: bool = False  # the job was given all of that step's weights and batches
    steps_passed: int = 0  # of those before it
    failed_step: int | None = None
    failed_in: Literal["op", "gradient", "update"] | None = None
    verdict: Literal["data", "divergence", "not-repeated"] | None = None
    # Each step computes on its own batch's tensors, and not on data that it makes or has kept.
    is_direct: bool = True
    why_unknown: Literal["indirect", "no-batch", "no-control", "other-step"] | None = None
    # The line, as "train.py:12", of an op that takes a value which changes with each step.
    carried_at: str | None = None
    began_at: int | None = None  # the step of an outlier, where that set off the divergence
