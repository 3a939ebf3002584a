"""What the launcher asks of the probe. It travels as JSON in one environment variable."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass

VARIABLE = "CUDATRIAGE_PROBE"
STARTUP_VARIABLE = "CUDATRIAGE_STARTUP"  # the folder that must lead PYTHONPATH
COPIES_SOCKET = "copies"  # in the spare folder: where `watch` takes in each process's copies
FORMAT = 1  # of the run folder and its records
NO_UPLOADS = {"WANDB_MODE": "disabled", "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1"}


@dataclass(frozen=True)
class Conditions:
    """How an attempt differs from a plain run of the command."""

    seed: int | None = None
    blocking: bool = True
    eager: bool = True
    traced: bool = False
    keep_going: bool = False
    mode: str = "run"
    resume: bool = False


@dataclass(frozen=True)
class Settings:
    run_dir: str
    attempt: int = 1
    device: str = "auto"
    keep_going: bool = False
    trace_from: int | None = None  # trace ops once this many optimizer steps are complete
    after_native_crash: bool = False  # this trace follows a segfault
    launch: str = ""  # names one call of `run` or `env`
    supervised: bool = False  # `run` is watching, and will end the job when a record asks
    spare_dir: str | None = None  # takes the records if the run folder's disk fills up
    seed: int | None = None
    max_steps: int | None = None
    stall: float | None = None
    blocking: bool = True
    keep_compile: bool = False
    mode: str = "run"  # or "scan", "watch" or "replay"
    max_batches: int | None = None  # of each loader, under `scan`
    max_idle: float = 60.0  # seconds for which `scan` lets a job show nothing new
    weights: str = "auto"  # or "real" or "none", under `scan`
    resume: bool = False
    first_trace: bool = True  # trace the likeliest steps in the first attempt
    # For a trial of a fix: the path of each edited copy, by the real path of its original.
    edited_files: dict[str, str] | None = dataclasses.field(default=None, hash=False)
    weights_bytes: int = 0  # the host memory that copies of the weights may take, on this machine
    replay_of: str | None = None  # starts the paths of the saved steps

    @property
    def key(self) -> str:
        """Starts the name of every file that belongs to this attempt."""
        return f"{self.launch}-{self.attempt}"

    @property
    def disposable(self) -> bool:
        """Whether the files that this attempt writes are worthless on any device."""
        is_trial = self.edited_files is not None
        return self.keep_going or self.mode in ("scan", "replay") or self.attempt > 1 or is_trial

    @property
    def is_hands_off(self) -> bool:
        """Whether the job is to stay as it would be alone, as under `watch`."""
        return self.mode == "watch"

    @property
    def stops_at_finding(self) -> bool:
        """Whether a supervisor will end the job once it has a finding."""
        return self.supervised and not self.is_hands_off

    @property
    def conditions(self) -> Conditions:
        traced = self.trace_from is not None
        return Conditions(
            self.seed,
            self.blocking,
            not self.keep_compile,
            traced,
            self.keep_going,
            self.mode,
            self.resume,
        )

    def to_json(self) -> str:
        """Only what differs from the defaults, as people read and paste this."""
        chosen = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        }
        return json.dumps(chosen, separators=(",", ":"))

    @classmethod
    def for_watching(cls, device: str) -> Settings:
        return cls("", device=device, blocking=False, keep_compile=True, mode="watch")

    @classmethod
    def inherited(cls) -> Settings | None:
        """The settings in this process's environment, if it has any that can be read."""
        try:
            return cls(**json.loads(os.environ[VARIABLE]))
        except (KeyError, TypeError, ValueError):
            return None
