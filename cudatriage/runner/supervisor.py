"""Runs the command once, watches it, and leaves no process behind."""

from __future__ import annotations

import errno
import functools
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudatriage.errors import TriageError
from cudatriage.facts.run_facts import Ending
from cudatriage.probe.protocol.records import StopReason
from cudatriage.runner.argument_copies import ArgumentCopies
from cudatriage.runner.cleanup import CleanupProcess
from cudatriage.runner.file_listener import FileListener
from cudatriage.runner.process_tree import Tree, adopt_orphans, memory_room
from cudatriage.runner.record_reader import Records
from cudatriage.runner.relay import Relay, SavedOutput
from cudatriage.runner.signals import Signals

TICK_SECONDS = 0.05
LOOK_SECONDS, HANDS_OFF_LOOK_SECONDS = 0.2, 2.0  # between two looks at the processes, at least
FASTEST_GROWTH = 16 << 30  # bytes a second, of a job's memory
# How long a job has to end by itself: time to print a traceback, or for all ranks to catch up.
PATIENCE: dict[StopReason, float] = {
    "finding": 5.0,
    "max-steps": 2.0,
    "scanned": 10.0,
    "stall": 0.5,
}
READING_SECONDS = 60.0  # for a process that has a finding to look at its data
BRIEF_GRACE = 5.0  # from TERM to KILL, where the job has nothing worth saving
WRITING_SECONDS = 300.0  # any wait grows by up to this while the job is writing hard
FORKING_SECONDS = 0.5  # for a shell's child to become the program that it runs
STARTING_SECONDS = 30.0  # for a Python in the background to import torch
NOT_EXECUTABLE, NOT_FOUND = 126, 127


@dataclass(frozen=True)
class Limits:
    timeout: float | None = None
    grace: float = 30.0  # from TERM to KILL: time to save a checkpoint
    max_memory: int | None = None  # bytes, for a job on the CPU
    keep_going: bool = False
    hands_off: bool = False  # under `watch`, no process is ended but by its own doing or a signal

    def within(self, seconds: float | None) -> Limits:
        """For a further attempt, which has nothing worth saving."""
        timeout = min(filter(None, (self.timeout, seconds)), default=None)
        return Limits(timeout, min(self.grace, BRIEF_GRACE), self.max_memory, self.keep_going)


def launch(
    command: Sequence[str], environment: Mapping[str, str] | None = None, relay: Relay | None = None
) -> subprocess.Popen[bytes]:
    streams = (relay.stdout, relay.stderr) if relay else (None, None)
    try:
        # Descriptors that we were given, as by `<(...)` or MPI, are meant for the job.
        return subprocess.Popen(
            command,
            executable=shutil.which(command[0]),  # Windows would look beside our own Python first
            env=environment,
            stdout=streams[0],
            stderr=streams[1],
            close_fds=False,
        )
    except FileNotFoundError:
        raise TriageError(
            f"cannot run {command[0]}: its interpreter is missing", NOT_FOUND
        ) from None
    except OSError as error:
        message = f"cannot run {command[0]}: {error.strerror}"
        if error.errno == errno.ENOEXEC:
            message += ": give it a #! line, or name its interpreter"
        raise TriageError(message, NOT_EXECUTABLE) from None


def exit_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


@dataclass
class Supervisor:
    _limits: Limits
    _records: Records
    _output: SavedOutput
    _signals: Signals
    _cleanup: CleanupProcess
    _copies: ArgumentCopies

    def __post_init__(self) -> None:
        self._tree = Tree()
        self._next_look = self._next_memory_check = self._next_background_look = 0.0
        self._peak, self._ended_at = 0, 0.0

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], listener: FileListener | None
    ) -> Ending:
        adopt_orphans()
        self._relay = Relay(self._output)
        self._began = time.monotonic()
        try:
            start = functools.partial(
                launch, command, {**environment, **self._relay.variables}, self._relay
            )
            self._job = listener.start(start) if listener else start()
        finally:
            self._relay.start()
        try:
            reason = self._watch()
            if reason is not None:
                self._wait(self._patience(reason), whole_tree=self._job.poll() is not None)
            stopped = self._is_running()
            leftovers = self._tree.names() if self._limits.hands_off else self._end(reason)
        finally:
            if self._limits.hands_off:
                self._cleanup.track(set())
            else:
                self._kill()
        seconds = time.monotonic() - self._began
        self._relay.drain(hand_over=self._limits.hands_off)
        return Ending(
            status=exit_status(self._job.wait()),
            seconds=round(seconds, 2),
            stopped_for=reason if stopped else None,
            outside_signal=self._signals.last.name if self._signals.last else None,
            peak_bytes=self._peak,
            leftovers=() if stopped else tuple(leftovers),
        )

    def _is_running(self) -> bool:
        """Whether the command runs, or a job that it has left in the background with `&`."""
        if self._job.poll() is None:
            return True
        self._look()
        if self._job.returncode != 0:
            return False
        self._ended_at = self._ended_at or time.monotonic()
        if self._tree.members and time.monotonic() < self._ended_at + FORKING_SECONDS:
            return True
        self._records.refresh()
        probed = {process.identity.pid for process in self._records.processes}
        return self._tree.has_background_job(probed, STARTING_SECONDS)

    def _watch(self) -> StopReason | None:
        """Waits until the command ends, or returns the reason to end it."""
        timeout = self._limits.timeout
        while self._job.poll() is None or self._follows_background_job():
            if timeout is not None and time.monotonic() - self._began > timeout:
                return "timeout"
            if self._tick():
                self._records.refresh()
                self._copies.free_finished(self._records.processes)
                self._pace()
            if self._limits.hands_off:
                continue
            if reason := self._recorded_reason() or self._lack_of_memory():
                return reason
        return None

    def _follows_background_job(self) -> bool:
        if time.monotonic() >= self._next_background_look:
            self._next_background_look = time.monotonic() + LOOK_SECONDS
            return self._is_running()
        return True

    def _tick(self) -> bool:
        """Wait a moment and pass signals on. True where it was time to look at the processes."""
        time.sleep(TICK_SECONDS)  # Popen.wait with a time-out would wake many times over
        self._job.poll()
        self._copies.receive()
        for number in self._signals.for_us_alone():
            self._pass_on(number)
        if self._signals.resized:
            self._signals.resized = False
            self._relay.resize()
        if time.monotonic() < self._next_look:
            return False
        self._look()
        return True

    def _look(self) -> None:
        self._looked_at = time.monotonic()
        self._tree.look((self._cleanup.pid, self._signals.cat_pid), self._job.pid)
        self._cleanup.track(self._tree.members)
        self._peak = max(self._peak, self._tree.memory())
        self._pace()

    def _pace(self) -> None:
        """Times the next look, so that looking takes a fiftieth of our time at most."""
        now = time.monotonic()
        least = HANDS_OFF_LOOK_SECONDS if self._limits.hands_off else LOOK_SECONDS
        self._next_look = now + min(max(least, 50 * (now - self._looked_at)), 10.0)

    def _pass_on(self, number: signal.Signals) -> None:
        if self._job.returncode is not None:
            self._tree.send(number)
        elif number == signal.SIGINT:  # a shell acts on it only once its child has had it too
            self._look()
            self._tree.send(number, own_group_only=True)
        else:
            self._job.send_signal(number)

    def _recorded_reason(self) -> StopReason | None:
        asserted_at = self._output.asserted_at or 0.0
        for process in self._records.processes:
            is_reading = process.finding is not None and process.finding.unfinished
            if is_reading and time.time() < (process.failed_at or 0.0) + READING_SECONDS:
                return None
            if process.scans and process.scans[-1].running and not process.exception:
                return None  # another rank has finished its share first
        for process in self._records.processes:
            if process.fatal or (process.finding and not self._limits.keep_going):
                return "finding"
            if process.halt:
                return process.halt.reason
            if process.device not in (None, "cpu") and process.started < asserted_at:
                return "finding"  # the device is dead, even if the job swallows every error
        return None

    def _patience(self, reason: StopReason) -> float:
        if all(process.halt for process in self._records.processes if process.is_worker):
            return 0.0
        return PATIENCE.get(reason, 0.0)

    def _lack_of_memory(self) -> StopReason | None:
        devices = {process.device for process in self._records.processes if process.is_worker}
        if devices != {"cpu"}:
            return None
        limit, now = self._limits.max_memory, time.monotonic()
        if limit is not None and self._peak > limit:
            return "memory"
        if now < self._next_memory_check:
            return None
        room = memory_room()
        self._next_memory_check = now + min((room.free - room.reserve) / FASTEST_GROWTH, 1.0)
        return "memory" if room.free < room.reserve < self._tree.memory() else None

    def _wait(self, seconds: float, *, whole_tree: bool) -> None:
        deadline = time.monotonic() + seconds
        latest = deadline + WRITING_SECONDS if seconds else deadline
        self._tree.is_writing()
        while self._job.poll() is None or (whole_tree and self._tree.alive()):
            if time.monotonic() >= deadline:
                if time.monotonic() >= latest or not self._tree.is_writing():
                    return
                deadline += BRIEF_GRACE
            self._tick()

    def _end(self, reason: StopReason | None) -> list[str]:
        """Ask what is left of the job to end. Returns the names of those that had to be asked."""
        self._look()
        if reason == "memory" or not self._tree.members:
            return []
        if self._job.returncode is not None and reason is None:
            # Helpers such as loader workers go by themselves. If the wrapper died of a signal
            # that the whole group had, the rest is saving a checkpoint and is best left to it.
            had_it = self._signals.shared or self._signals.last == signal.SIGINT
            self._wait(self._limits.grace if had_it else 0.5, whole_tree=True)
            self._look()
        names = self._tree.names()
        self._tree.terminate()
        worth_saving = reason in (None, "timeout")
        self._wait(self._limits.grace if worth_saving else BRIEF_GRACE, whole_tree=True)
        return names

    def _kill(self) -> None:
        self._job.kill()
        for _ in range(100):  # a process stuck in the driver may never go
            self._look()
            if not self._tree.members:
                return
            self._tree.kill()
            time.sleep(TICK_SECONDS)
