"""Holds each watched process's copies of recent arguments, and has them read if it is aborted.

NCCL's watchdog aborts a process within a tenth of a second of a device's fault, which is often
too soon for the process to read them itself.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cudatriage.facts.run_facts import Process
from cudatriage.probe.protocol.records import RECORD_TYPES, Caution, Finding, record_line
from cudatriage.probe.protocol.settings import COPIES_SOCKET
from cudatriage.runner.probe_start import answers_in, call_probe
from cudatriage.runner.record_reader import Records

READING_SECONDS = 120
UNREAD = "A process was aborted, and its copies of recent ops' arguments could not be read."


class _Held(NamedTuple):
    descriptor: int
    python: str
    torch: str  # the package's folder


class ArgumentCopies:
    def __init__(self, folder: str | None) -> None:
        """The probe sends its memory to a socket in `folder`. With none, nothing is held."""
        self._copies: dict[int, _Held] = {}  # by the process's id
        self._socket: socket.socket | None = None
        if folder and sys.platform == "linux":
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            with contextlib.suppress(OSError):
                self._socket.bind(os.path.join(folder, COPIES_SOCKET))

    def receive(self) -> None:
        with contextlib.suppress(OSError):  # none is waiting
            while self._socket is not None:
                message, (descriptor,), _, _ = socket.recv_fds(self._socket, 1 << 14, 1)
                about = json.loads(message)
                self._free(about["pid"])
                self._copies[about["pid"]] = _Held(descriptor, about["python"], about["torch"])

    def free_finished(self, processes: list[Process]) -> None:
        for process in processes:
            if process.exited:
                self._free(process.identity.pid)

    def _free(self, pid: int) -> None:
        if held := self._copies.pop(pid, None):
            os.close(held.descriptor)

    def read_and_close(self, records: Records, has_asserted: bool) -> None:
        """Add what each aborted process's copies show to its records."""
        self.receive()
        self.free_finished(records.processes)
        is_explained = any(process.finding for process in records.processes)
        died = {
            self._copies[process.identity.pid].descriptor: process
            for process in records.processes
            if process.identity.pid in self._copies and (has_asserted or process.crash_dump)
        }
        if died and not is_explained:
            self._add_records(records, died)
        for pid in list(self._copies):
            self._free(pid)
        if self._socket is not None:
            self._socket.close()

    def _add_records(self, records: Records, died: dict[int, Process]) -> None:
        """Where one rank holds the bad value, nothing is said of those that only went with it."""
        answers = dict(_read([each for each in self._copies.values() if each.descriptor in died]))
        guilty = [key for key, lines in answers.items() if any(map(_is_finding, lines))]
        unread = [record_line(Caution(UNREAD)).decode()]
        for descriptor in guilty or died:
            records.add(died[descriptor], answers.get(descriptor, unread))


def _is_finding(line: str) -> bool:
    return RECORD_TYPES[json.loads(line)["kind"]] is Finding


def _read(held: list[_Held]) -> Iterator[tuple[int, list[str]]]:
    descriptors = [each.descriptor for each in held]
    variables = {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": os.path.dirname(held[0].torch)}
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = call_probe(
            held[0].python,
            "explain.post_mortem",
            map(str, descriptors),
            variables,
            READING_SECONDS,
            descriptors,
        )
        yield from answers_in(done.stdout)
