"""Reads the files that the probe writes, even while it is still writing them.

In a folder that several jobs share, it also sorts the processes by job and by each start of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from cudatriage.facts.run_facts import Process
from cudatriage.migrations import upgraded_audit
from cudatriage.probe.protocol import records
from cudatriage.probe.protocol.identity import host
from cudatriage.probe.protocol.settings import Settings

MAX_DUMP = 200_000
OWN_THREAD = re.compile(r"^Thread .*\n.*_cudatriage_probe.* in _keep_watch\n(?:  .*\n)*\n", re.M)

STALE_SECONDS = 60  # a process writes its heartbeat every five


class Records:
    """The processes recorded under some `records` folders. Each `refresh` reads what is new."""

    def __init__(self, folders: Iterable[Path], prefix: str = "") -> None:
        self._folders = list(folders)
        self._prefix = prefix
        self._offsets: dict[str, int] = {}
        self._processes: dict[str, Process] = {}  # by file name, which a spare file shares
        self._torn: list[str] = []

    @classmethod
    def of(cls, settings: Settings) -> Records:
        """Those of one attempt."""
        homes = [
            Path(home, records.RECORDS_FOLDER)
            for home in (settings.run_dir, settings.spare_dir)
            if home
        ]
        return cls(homes, f"{settings.key}-")

    @property
    def processes(self) -> list[Process]:
        return sorted(self._processes.values(), key=lambda process: process.started)

    def refresh(self, *, final: bool = False) -> None:
        """With `final`, a last line that has no end yet counts too, and the heartbeats are read."""
        for path in self._files():
            with contextlib.suppress(OSError):
                self._read(path, final)
                if final and os.path.basename(path) in self._processes:
                    _read_heartbeat(self._processes[os.path.basename(path)], path)

    def add(self, process: Process, lines: Iterable[str]) -> None:
        """Write and take in records that another process has made for one that has died."""
        name = next(name for name, each in self._processes.items() if each is process)
        path = next(path for path in reversed(self._offsets) if os.path.basename(path) == name)
        for line in map(json.loads, lines):
            line |= {"rank": process.rank, "world_size": process.world_size}
            if "pinpoint" in line["fields"]:
                line["fields"]["pinpoint"]["rank"] = process.rank
            self._take(name, msgspec.convert(line, records.Envelope))
            with contextlib.suppress(OSError), open(path, "ab") as out:
                out.write(b"\n" + json.dumps(line).encode() + b"\n")
                self._offsets[path] = out.tell()

    def notes(self) -> list[str]:
        if not self._torn:
            return []
        count = len(self._torn)
        what = "1 torn record, in" if count == 1 else f"{count} torn records, the first in"
        return [f"Skipped {what} {self._torn[0]}."]

    def _files(self) -> Iterator[str]:
        for folder in self._folders:
            for parent, _, names in os.walk(folder):
                for name in names:
                    if name.endswith(records.RECORDS_SUFFIX) and name.startswith(self._prefix):
                        yield from filter(os.path.isfile, [os.path.join(parent, name)])

    def _read(self, path: str, final: bool) -> None:
        name, offset = os.path.basename(path), self._offsets.get(path, 0)
        with open(path, "rb") as lines:
            lines.seek(offset)
            for line in lines:
                if not line.endswith(b"\n") and not final:
                    break
                offset += len(line)
                try:
                    if line.strip():
                        self._take(name, msgspec.convert(json.loads(line), records.Envelope))
                except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError):
                    self._torn.append(name)
        self._offsets[path] = offset

    def _take(self, name: str, line: records.Envelope) -> None:
        if line.kind not in records.RECORD_TYPES:  # from a later version
            return
        if line.kind == "audit" and "groups" in line.fields:
            for fields in upgraded_audit(line.fields):
                self._take(name, dataclasses.replace(line, fields=fields))
            return
        record = msgspec.convert(line.fields, records.RECORD_TYPES[line.kind])
        if isinstance(record, records.Identity) and name not in self._processes:
            self._processes[name] = Process(record, line.time, line.time, record.device)
        process = self._processes[name]
        process.last_seen = max(process.last_seen, line.time)
        if line.rank is not None:
            process.rank, process.world_size = line.rank, line.world_size
        if type(record) in (records.Finding, records.Uncaught, records.Halt):
            process.failed_at = process.failed_at or line.time
        _apply(process, record)


def _apply(process: Process, record: records.Record) -> None:
    match record:
        case records.Finding():
            _apply_finding(process, record)
        case records.Uncaught():
            process.exception = record
            if record.stopped_op:
                process.died_of_host_finding()
        case records.Halt():
            process.halt = process.halt or record
        case records.Note():
            lists = {
                records.Note: process.notes,
                records.Caution: process.warnings,
                records.NoWeights: process.warnings,
                records.Change: process.changes,
                records.Resumed: process.resumed,
                records.LeftOut: process.left_out,
            }
            lists[type(record)].append(record.text)
            process.dropped_weights |= isinstance(record, records.NoWeights)
            process.used_made_up_gpu |= isinstance(record, records.Change) and record.by_fallback
        case records.ScanIncrement():
            process.scans.append(record)
        case records.AuditIncrement():
            process.audits.append(record)
        case records.ScanFinding():
            process.scan_findings.append(record)
        case records.ChecksStarted():
            process.checking = True
        case records.DeviceState():
            process.device_started = process.device_started or record.started
        case records.Usage():
            _apply_usage(process, record)


def _apply_usage(process: Process, record: records.Usage) -> None:
    process.exited |= isinstance(record, records.Exited)
    process.environment |= record.environment
    process.device_bytes = max(process.device_bytes, record.device_bytes)
    if isinstance(record, records.TorchImported):
        process.device, process.variables = record.device, record.variables
        process.is_old = record.small_probe


def _apply_finding(process: Process, record: records.Finding) -> None:
    match record:
        case records.Suspect():
            process.suspect = record
        case records.HostFinding():
            process.host_finding = record
        case records.SurveyedFinding():
            process.fatal = record if record.facts.fatal else process.fatal
            process.finding = record
        case _:
            process.finding = process.finding or record
            process.fatal = process.fatal or (record if record.facts.fatal else None)


def _read_heartbeat(process: Process, records_path: str) -> None:
    with open(
        records_path.removesuffix(records.RECORDS_SUFFIX) + records.HEARTBEAT_SUFFIX, "rb"
    ) as heartbeat:
        with contextlib.suppress(ValueError):
            process.steps, seen = map(int, heartbeat.readline(100).split())
            process.last_seen = max(process.last_seen, seen)
        dump = heartbeat.read(MAX_DUMP).decode(errors="replace")
        if dump.strip():
            process.crash_dump = OWN_THREAD.sub("", dump)
            process.failed_at = process.failed_at or os.fstat(heartbeat.fileno()).st_mtime


def reasons_unprobed(folder: Path, launch: str = "*") -> list[str]:
    """Why the probe could not start, as told by Pythons that it did reach."""
    reasons = set()
    for path in folder.glob(f"{launch}{records.UNPROBED_SUFFIX}"):
        with contextlib.suppress(OSError):
            reasons.add(path.read_text(encoding="utf-8", errors="replace")[:300])
    missed = "That process had blocking launches, but no checks, CPU fallback or file journal."
    return [f"{reason}. {missed}" for reason in sorted(reasons)]


@dataclass(frozen=True)
class JobStart:
    job: str
    requeue: int
    restart: int
    only: bool  # the job has had no other
    attempts: tuple[tuple[Process, ...], ...]

    @property
    def started(self) -> float:
        return self.attempts[0][0].started

    @property
    def title(self) -> str:
        counts = (("requeue", self.requeue), ("restart", self.restart))
        return ", ".join([f"job {self.job}", *(f"{name} {n}" for name, n in counts if n)])

    def owns_log(self, name: str) -> bool:
        """Whether a log is named for this job's number, as in slurm-4711.out."""
        number = re.match(r"(?:slurm|pbs|lsf)-(\d+)", self.job)
        return self.only and number is not None and number[1] in re.findall(r"\d+", name)


def job_starts(processes: Sequence[Process]) -> list[JobStart]:
    """`processes` are in order of their start."""
    jobs: dict[tuple[str, int], list[Process]] = defaultdict(list)
    further: dict[str, list[Process]] = defaultdict(list)
    for process in (process for process in processes if process.is_worker):
        identity = process.identity
        if identity.attempt == 1:
            jobs[identity.job, identity.requeue].append(process)
        else:
            further[identity.launch].append(process)
    starts = {key: _split_at_restarts(members) for key, members in jobs.items()}
    totals: dict[str, int] = defaultdict(int)
    for (job, _), groups in starts.items():
        totals[job] += len(groups)
    return [
        JobStart(job, requeue, restart, totals[job] == 1, (tuple(group), *_later(group, further)))
        for (job, requeue), groups in starts.items()
        for restart, group in enumerate(groups)
    ]


def _split_at_restarts(processes: Iterable[Process]) -> list[list[Process]]:
    """A job has restarted when a rank, or a lone process, starts its program again.

    torchrun's own count would not do: each node keeps its own, and a node that only follows the
    others into a restart does not count it.
    """
    groups: list[list[Process]] = [[]]
    seen: set[tuple[object, ...]] = set()
    homes: dict[str | None, tuple[int | None, list[Process]]] = {}
    for process in processes:
        identity = process.identity
        parent_rank, group = homes.get(identity.parent, (None, groups[-1]))
        if process.rank is None:  # Ray's workers are all alike, and come and go
            leads = identity.parent not in homes and not re.search(r"\bray-", identity.job)
        else:
            leads = process.rank != parent_rank
        if leads:
            role = (process.rank, process.world_size, identity.program)
            if role in seen:
                groups.append([])
                seen.clear()
            seen.add(role)
            group = groups[-1]
        group.append(process)
        homes[identity.name] = (process.rank, group)
    return groups


def _later(first: list[Process], further: dict[str, list[Process]]) -> list[tuple[Process, ...]]:
    """The further attempts that the same `run` made."""
    attempts: dict[int, list[Process]] = defaultdict(list)
    for process in further.get(first[0].identity.launch, ()):
        attempts[process.identity.attempt].append(process)
    return [tuple(attempts[number]) for number in sorted(attempts)]


def mark_running(processes: Iterable[Process]) -> None:
    """By its heartbeat, or for a process on this host by looking."""
    now, here = time.time(), host()
    for process in processes:
        if not (process.exited or process.crash_dump) and now - process.last_seen < STALE_SECONDS:
            process.running = process.identity.host != here or _exists(process)


def _exists(process: Process) -> bool:
    with contextlib.suppress(psutil.Error, ValueError):
        found = psutil.Process(process.identity.pid)
        return found.status() != psutil.STATUS_ZOMBIE and found.create_time() <= process.started + 2
    return False
