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
from cudatriage.probe.protocol.records import Caution, record_line
from cudatriage.probe.protocol.settings import RING_SOCKET
from cudatriage.runner.probe_calls import answers_in, call_probe
from cudatriage.runner.record_reader import Records

READING_SECONDS = 120
UNREAD = "A process was aborted, and its copies of recent ops' arguments could not be read."


class _Ring(NamedTuple):
    descriptor: int
    python: str
    torch: str  # the package's folder


class Rings:
    def __init__(self, folder: str | None) -> None:
        """The probe sends each ring to a socket in `folder`. With none, nothing is held."""
        self._rings: dict[int, _Ring] = {}  # by the process's id
        self._socket: socket.socket | None = None
        if folder and sys.platform == "linux":
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            with contextlib.suppress(OSError):
                self._socket.bind(os.path.join(folder, RING_SOCKET))

    def receive(self) -> None:
        with contextlib.suppress(OSError):  # none is waiting
            while self._socket is not None:
                message, (descriptor,), _, _ = socket.recv_fds(self._socket, 1 << 14, 1)
                about = json.loads(message)
                self._free(about["pid"])
                self._rings[about["pid"]] = _Ring(descriptor, about["python"], about["torch"])

    def free_finished(self, processes: list[Process]) -> None:
        for process in processes:
            if process.exited:
                self._free(process.identity.pid)

    def _free(self, pid: int) -> None:
        if ring := self._rings.pop(pid, None):
            os.close(ring.descriptor)

    def read_and_close(self, records: Records, has_asserted: bool) -> None:
        """Add what each aborted process's ring shows to its records."""
        self.receive()
        self.free_finished(records.processes)
        died = {
            self._rings[process.identity.pid].descriptor: process
            for process in records.processes
            if process.identity.pid in self._rings
            and not process.finding
            and (has_asserted or process.crash_dump)
        }
        rings = [ring for ring in self._rings.values() if ring.descriptor in died]
        answers = dict(_read(rings) if rings else ())
        for descriptor, process in died.items():
            records.add(process, answers.get(descriptor, [record_line(Caution(UNREAD)).decode()]))
        for pid in list(self._rings):
            self._free(pid)
        if self._socket is not None:
            self._socket.close()


def _read(rings: list[_Ring]) -> Iterator[tuple[int, list[str]]]:
    descriptors = [ring.descriptor for ring in rings]
    variables = {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONPATH": os.path.dirname(rings[0].torch)}
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = call_probe(
            rings[0].python,
            "watching.after_abort",
            map(str, descriptors),
            variables,
            READING_SECONDS,
            descriptors,
        )
        yield from answers_in(done.stdout)
