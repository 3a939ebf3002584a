"""What was observed of a running job: each process's records, and how the job ended."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from cudatriage.facts.log_facts import LogFacts
from cudatriage.probe.protocol.records import (
    AuditIncrement,
    Finding,
    Halt,
    Identity,
    ScanFinding,
    ScanIncrement,
    StopReason,
    Suspect,
    Uncaught,
)
from cudatriage.probe.protocol.settings import Conditions

_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket Timeout|[Tt]imed? ?out|NCCL|[Gg]loo|"
    r"Dist(Backend|Network|Store)Error|SignalException|ChildFailedError|KeyboardInterrupt"
)


@dataclass
class Process:
    """All that one process has recorded so far."""

    identity: Identity
    started: float
    last_seen: float
    device: str | None = None  # None until it imports torch
    device_started: bool | None = None  # None on the CPU, or where it was killed before it said
    is_old: bool = False  # its Python or its torch is so old that it gets only the basic checks
    checking: bool = False
    rank: int | None = None
    world_size: int | None = None
    steps: int = 0
    finding: Finding | None = None
    fatal: Finding | None = None  # one that ends even a --keep-going run
    suspect: Suspect | None = None
    host_finding: Finding | None = None  # the latest, which the job may have handled
    used_made_up_gpu: bool = False
    exception: Uncaught | None = None
    crash_dump: str = ""
    halt: Halt | None = None
    failed_at: float | None = None
    exited: bool = False
    running: bool = False
    device_bytes: int = 0
    audits: list[AuditIncrement] = field(default_factory=list)
    scans: list[ScanIncrement] = field(default_factory=list)
    scan_findings: list[ScanFinding] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    dropped_weights: bool = False  # under `scan`
    resumed: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def is_worker(self) -> bool:
        """It runs the user's torch code, and is no launcher such as torchrun."""
        does_work = not self.identity.launcher or self.steps > 0 or self.finding is not None
        return self.device is not None and does_work

    def died_of_host_finding(self) -> None:
        self.finding = self.finding or self.host_finding

    @property
    def died_of_device_assert(self) -> bool:
        """Its error is CUDA's own, or wraps that."""
        return self.exception is not None and "device-side assert triggered" in self.exception.text

    @property
    def lost_a_peer(self) -> bool:
        """Its error only says that another process went away, or that it was told to go."""
        return self.exception is not None and bool(_LOST_PEER.search(self.exception.headline))


def first_to_fail(processes: Iterable[Process]) -> Process | None:
    """Returns the first that failed. Clocks differ, so one that only lost a peer comes last."""
    failed = [p for p in processes if p.is_worker and (p.finding or p.exception or p.crash_dump)]
    return min(failed, key=lambda p: (p.lost_a_peer, p.failed_at or 0.0), default=None)


@dataclass(frozen=True)
class Ending:
    """What the supervisor saw."""

    status: int  # 128+N for a signal
    seconds: float
    stopped_for: StopReason | None = None  # set where we ended the job
    outside_signal: str | None = None
    peak_bytes: int = 0
    leftovers: tuple[str, ...] = ()  # processes that outlived the command, and were ended


@dataclass(frozen=True)
class AttemptResult:
    """One attempt, or one start of a job that ran with no supervisor."""

    processes: tuple[Process, ...]
    conditions: Conditions
    ending: Ending | None = None
    output: tuple[LogFacts, ...] = ()  # what the job printed, and its first crash dump
    uncaught: LogFacts | None = None  # the traceback that the first process to fail recorded
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def workers(self) -> list[Process]:
        return [process for process in self.processes if process.is_worker]

    @property
    def device(self) -> str | None:
        devices = {process.device for process in self.workers}
        return next(iter(devices - {"cpu"} or devices), None)

    @property
    def on_gpu(self) -> bool:
        return self.device not in (None, "cpu")

    @property
    def is_old(self) -> bool:
        """Each process that runs the user's torch code got only the basic checks."""
        probed = self.workers or [p for p in self.processes if p.device is not None]
        return bool(probed) and all(process.is_old for process in probed)

    @property
    def gpu_unused(self) -> bool:
        """The job saw a GPU and never started it, so the checks stood aside for all of its ops."""
        if any(process.device_started or process.running for process in self.processes):
            return False
        return any(process.device_started is False for process in self.workers)

    @property
    def steps(self) -> int:
        return max((process.steps for process in self.processes), default=0)

    @property
    def has_unseen_ranks(self) -> bool:
        world_size = self.world_size
        ranks = {p.rank for p in self.workers if p.world_size == world_size}
        return world_size > max(len(ranks), 1)

    @property
    def world_size(self) -> int:
        return max((process.world_size or 1 for process in self.processes), default=1)

    @property
    def launches_blocked(self) -> bool:
        """As the processes on a GPU saw it, since a wrapper may have unset the variable."""
        on_gpu = [process for process in self.processes if process.device not in (None, "cpu")]
        return {process.variables.get("CUDA_LAUNCH_BLOCKING") for process in on_gpu} == {"1"}


@dataclass(frozen=True)
class OpenCrash:
    """What the diagnosis tells the planner of a crash that the latest attempt met."""

    step: int
    caught: bool  # a check stopped the op
    device_fault: bool  # the GPU tripped, and no check saw it coming
    trace_from: int | None  # the step from which a trace could add an origin or a sample
    out_of_memory: bool
