"""Decides whether one more attempt is worth making, and whether it may start unasked."""

import contextlib
import dataclasses
import os
import select
import stat
import sys
from dataclasses import dataclass

from cudatriage.facts.run_facts import AttemptResult, OpenCrash
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.process_tree import memory_room

UNASKED_SECONDS = 300
MOST_SECONDS = 1800
STEPS_PAST_FAILURE = 2  # ranks can be a step apart
OPTIONS_FOR = {"trace": "--trace always", "CPU": "--device cpu"}


@dataclass(frozen=True)
class AttemptPlan:
    """A further attempt. With an `obstacle`, the user gets its command instead."""

    kind: str
    purpose: str
    settings: Settings
    obstacle: str | None = None
    seconds: float | None = None  # its time limit, unless the user asked for it

    @property
    def options(self) -> str:
        on_cpu = " --device cpu" if self.kind == "trace" and self.settings.device == "cpu" else ""
        return f"{OPTIONS_FOR[self.kind]}{on_cpu} --seed {self.settings.seed}"


def plan_next_attempt(
    attempt: AttemptResult,
    crash: OpenCrash | None,
    last: Settings,
    trace: str,
    input_used_up: bool = False,
) -> AttemptPlan | None:
    """`attempt` is the latest, `last` its settings, and `trace` the option of that name."""
    if crash is None or last.keep_going or attempt.conditions.traced:
        return None
    following = dataclasses.replace(
        last, attempt=last.attempt + 1, max_steps=crash.step + STEPS_PAST_FAILURE
    )
    took = attempt.ending.seconds if attempt.ending else 0
    no_input = "the job read piped input, which cannot be given again" if input_used_up else None
    if crash.device_fault:
        obstacle = no_input or _obstacle(attempt, crash, asked=False) or _too_big(attempt)
        if last.device == "cuda":
            obstacle = "--device cuda keeps the job on the GPU"
        settings = dataclasses.replace(following, device="cpu")
        return AttemptPlan(
            "CPU", "find the bad element", settings, obstacle, min(60 + 30 * took, MOST_SECONDS)
        )
    if crash.trace_from is None or trace == "never":
        return None
    asked = trace == "always"
    obstacle = _obstacle(attempt, crash, asked) or (
        None if asked or attempt.on_gpu else _too_big(attempt)
    )
    obstacle = obstacle or (None if asked else no_input)
    seconds = None if asked else min(30 + 6 * took, MOST_SECONDS)
    settings = dataclasses.replace(
        following, trace_from=crash.trace_from, after_native_crash=not crash.caught
    )
    return AttemptPlan("trace", "find where the value came from", settings, obstacle, seconds)


def _obstacle(attempt: AttemptResult, crash: OpenCrash, asked: bool) -> str | None:
    ending = attempt.ending
    if ending is None or ending.outside_signal:
        return "the job was sent a signal"
    if ending.stopped_for in ("memory", "timeout"):
        return f"the job ran out of {'time' if ending.stopped_for == 'timeout' else 'memory'}"
    if crash.out_of_memory:
        return "the job ran out of memory"
    if attempt.has_unseen_ranks:
        return "the job has ranks on other nodes, which would not start again in step with these"
    if ending.seconds >= UNASKED_SECONDS and not asked:
        return (
            f"the last one took {ending.seconds / 60:,.0f} minutes (have the job resume from its "
            "last checkpoint to get there sooner)"
        )
    return None


def _too_big(attempt: AttemptResult) -> str | None:
    host_bytes = attempt.ending.peak_bytes if attempt.ending else 0
    needed, free = host_bytes + sum(p.device_bytes for p in attempt.processes), memory_room().free
    if needed <= free / 2:
        return None
    return f"the job needs {needed / 2**30:.1f} GB, over half of the {free / 2**30:.1f} GB free"


class JobInput:
    """Tells whether a second attempt can be given the standard input that the first one had.

    Make one before the first attempt. Nothing here reads any of the input.
    """

    def __init__(self) -> None:
        self._pipe = _pipe_state()
        self._position = None
        with contextlib.suppress(OSError):
            self._position = os.lseek(0, 0, os.SEEK_CUR)

    def rewind(self) -> None:
        if self._position is not None:
            os.lseek(0, self._position, os.SEEK_SET)

    def was_used_up(self) -> bool:
        """A pipe that is kept full looks the same however much was read, so that counts too."""
        now = _pipe_state()
        return now is not None and (now != self._pipe or (now[0] > 0 and not now[1]))


def _pipe_state() -> tuple[int, bool] | None:
    """The bytes that are waiting, and whether the writer has gone."""
    if sys.platform == "win32" or not stat.S_ISFIFO(os.fstat(0).st_mode):
        return None
    import fcntl
    import termios

    poll = select.poll()
    poll.register(0, select.POLLHUP)
    waiting = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
    return waiting, bool(poll.poll(0))
