"""Matches what was printed to signatures, finds the root, and gives the events and the ranks."""

import collections
import dataclasses
import signal
import sys
import typing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudatriage.diagnosis.database import Database, Raised, RootPriority, Signature, location_of
from cudatriage.facts.log_facts import Assertion, LogFacts, PrintedStack, Printing, find
from cudatriage.probe.protocol.pinpoint import Family
from cudatriage.report import Cause, Event, Launch, Rank, Role
from cudatriage.wording import listed, runs

MAX_FAILURES = 64
_PRIORITIES: tuple[RootPriority, ...] = typing.get_args(RootPriority)
_NOT_ASSERTS = ("illegal-access", "segfault", "out-of-memory", "collective-timeout")

MAX_LAUNCHES = 64
_POSITIONS_SHOWN = 8
_UNKNOWN_MEANING = "No signature covers this assertion. Its file and condition say what it checks."


class RankPrinting(NamedTuple):
    """The first time that one rank printed a failure."""

    log: int  # index among the job's files
    rank: int | None
    first: Printing


@dataclass
class Failure:
    """One distinct assertion or error message, over all of a job's files."""

    signature: Signature | None
    assertion: Assertion | None = None
    message: str | None = None
    count: int = 0
    printings: list[RankPrinting] = field(default_factory=list)  # earliest first
    role: Role = "other"

    @property
    def family(self) -> Family:
        if self.signature and self.signature.family:
            return self.signature.family
        readable = self.assertion and self.assertion.condition is not None
        return "other-assert" if readable else "assert-unknown"

    @property
    def title(self) -> str:
        return self.signature.title if self.signature else "An unknown device assertion failed"

    @property
    def priority(self) -> RootPriority:
        return self.signature.standing if self.signature else "primary"

    @property
    def raised(self) -> Raised:
        if self.assertion and self.assertion.form == "host":
            return "at-op"
        return self.signature.raised if self.signature else "later"

    @property
    def is_assert(self) -> bool:
        """A device assertion, or the host's form of one."""
        return self.priority != "echo" and self.family not in (*_NOT_ASSERTS, "other-cuda-error")

    @property
    def ranks(self) -> set[int | None]:
        return {printing.rank for printing in self.printings}

    @property
    def text(self) -> str:
        """The failure's own words, for clues to search."""
        if not (found := self.assertion):
            return self.message or ""
        place = f"{found.file}:{found.line}: " if found.file else ""
        return f"{place}{found.kernel or ''} {found.condition or ''} {found.detail or ''}".strip()


def find_failures(
    logs: Sequence[LogFacts], database: Database, killed_by: signal.Signals | None
) -> list[Failure]:
    """The root first, then other failures, then after-effects. Empty where there is no crash."""
    joined: dict[object, Failure] = {}
    for number, log in enumerate(logs):
        for key, failure, printings in _in_one_log(log, database):
            known = joined.setdefault(key, failure)
            if known is not failure:
                _join(known, failure)
            known.printings += (RankPrinting(number, *item) for item in printings.items())
    for signature in database.signatures if killed_by else ():
        if killed_by and signature.signal == killed_by.name and signature.id not in joined:
            at_the_end = RankPrinting(len(logs) - 1, None, Printing(sys.maxsize))
            message = signal.strsignal(killed_by)
            joined[signature.id] = Failure(signature, None, message, 1, [at_the_end])
    failures = list(joined.values())
    for failure in failures:
        failure.printings = _in_order(failure.printings)
    if all(failure.priority == "echo" for failure in failures):
        return []
    firsts = _in_order([failure.printings[0] for failure in failures])
    places = {printing: place for place, printing in enumerate(firsts)}
    failures.sort(key=lambda failure: places[failure.printings[0]])
    root = _root(failures)
    for failure in failures:
        failure.role = _role(failure, root)
    return sorted(failures, key=lambda failure: typing.get_args(Role).index(failure.role))


def at_fault(failures: Sequence[Failure]) -> list[Failure]:
    """Those that mark a rank as failed in its own right, and not by following another.

    Assertions are printed past torchrun's rank prefix, so only the vague error may have the rank.
    """
    return [f for f in failures if f.role != "after-effect" or f.priority == "vague"]


def first_rank(failures: Sequence[Failure]) -> int | None:
    ranks = (p.rank for f in at_fault(failures) if f.role != "other" for p in f.printings)
    return next((rank for rank in ranks if rank is not None), None)


def _in_order(printings: list[RankPrinting]) -> list[RankPrinting]:
    """By the clock where all have a time, since buffering reorders lines; else as printed."""
    timed = all(printing.first.time for printing in printings)
    return sorted(printings, key=lambda p: (timed and p.first.time, p.log, p.first.position))


def _in_one_log(
    log: LogFacts, database: Database
) -> Iterator[tuple[object, Failure, dict[int | None, Printing]]]:
    for assertion in log.assertions:
        signature = database.match(assertion)
        if signature is None and assertion.form != "device":
            continue  # it may be any program's assert(), so it counts only if it is known
        if signature and assertion.condition:
            assertion = dataclasses.replace(
                assertion, condition=signature.restore(assertion.condition)
            )
        key = assertion.file, assertion.line, assertion.condition
        yield key, Failure(signature, assertion, count=assertion.count), assertion.printings
    for signature in database.signatures:
        if sighting := log.sightings.get(signature.id):
            failure = Failure(signature, message=sighting.text, count=sighting.count)
            yield signature.id, failure, sighting.printings


def _join(known: Failure, other: Failure) -> None:
    known.count += other.count
    if known.assertion:
        # Each file has its own launches, and those of the first are enough to show.
        known.assertion = dataclasses.replace(known.assertion, threads_complete=False)


def _root(failures: list[Failure]) -> Failure:
    """The earliest of those with the best priority, unless a later one explains or outlived it."""
    candidates = [f for f in failures if not any(_gives_way(f, other) for other in failures)]
    # A vague assert is as fatal as any primary failure, once nothing explains it.
    return min(candidates, key=lambda failure: max(1, _PRIORITIES.index(failure.priority)))


def _gives_way(failure: Failure, other: Failure) -> bool:
    if failure.priority == other.priority == "collective":
        return other.family == "collective-timeout" != failure.family
    if other is failure or other.priority != "primary":
        return False
    if failure.priority == "vague":
        return other.is_assert
    if failure.assertion or other.raised != "later":
        return False
    if other.assertion and failure.family == other.family:
        return True
    # A host error can be caught and survived. A process that went on to a device fault did so.
    same_process = bool(failure.ranks & other.ranks) or None in failure.ranks | other.ranks
    return failure.raised == "at-op" and same_process and _same_log(failure, other)


def _same_log(one: Failure, other: Failure) -> bool:
    return one.printings[0].log == other.printings[0].log


def _role(failure: Failure, root: Failure) -> Role:
    if failure is root:
        return "root"
    if failure.priority == "vague":
        return "after-effect" if root.is_assert else "other"
    return "other" if failure.priority == "primary" else "after-effect"


def build_event(failure: Failure, root: Failure, causes: tuple[Cause, ...]) -> Event:
    signature, assertion = failure.signature, failure.assertion
    explained = failure.role != "after-effect"
    launches = _launches(assertion) if assertion else []
    return Event(
        family=root.family if failure.priority == "echo" else failure.family,
        role=failure.role,
        signature=signature.id if signature else None,
        title=failure.title,
        meaning=signature.meaning if signature else _UNKNOWN_MEANING,
        ops=signature.ops if signature and explained else (),
        file=assertion.file if assertion else None,
        line=assertion.line if assertion else None,
        condition=assertion.condition if assertion else None,
        kernel=assertion.kernel if assertion else None,
        message=assertion.detail if assertion else failure.message,
        count=failure.count,
        ranks=tuple(sorted(rank for rank in failure.ranks if rank is not None)),
        launches=tuple(launches[:MAX_LAUNCHES]),
        launches_complete=not (assertion and launches)
        or (assertion.threads_complete and len(launches) <= MAX_LAUNCHES),
        position=_position(signature, assertion) if signature and assertion else None,
        causes=causes,
        wont_help=signature.wont_help if signature and explained else (),
        references=signature.references if signature and explained else (),
    )


def _launches(assertion: Assertion) -> list[Launch]:
    by_block = collections.defaultdict(list)
    for block, thread in sorted(assertion.threads):
        by_block[block].append(thread)
    return [Launch(block, tuple(runs(threads))) for block, threads in by_block.items()]


def _position(signature: Signature, assertion: Assertion) -> str | None:
    rule = next((r for r in signature.positions if find(r.location, location_of(assertion))), None)
    if rule is None or not assertion.threads:
        return None
    places = {rule.per_block * block[0] + rule.per_thread * x for block, x in assertion.threads}
    spans = [f"{low}" if low == high else f"{low} to {high}" for low, high in runs(places)]
    where = listed(spans, _POSITIONS_SHOWN)
    return f"{rule.says.replace('{}', where)} Lines can be lost, so others may be bad too."


def build_ranks(
    logs: Sequence[LogFacts], failures: Sequence[Failure], peer_error: PrintedStack | None
) -> tuple[Rank, ...]:
    """Failed ranks in order, from the one that the crash began on; then those that said nothing."""
    hosts = {rank: host for log in logs for rank, host in log.ranks.items()}
    ranks: dict[int, Rank] = {}
    if (
        failures
        and failures[0].priority == "collective"
        and peer_error
        and peer_error.rank is not None
    ):
        ranks[peer_error.rank] = Rank(
            peer_error.rank, "root", hosts.get(peer_error.rank), peer_error.exception
        )
    # Those that report a timeout are the ones left waiting.
    faults = [failure for failure in at_fault(failures) if failure.priority != "collective"]
    first = first_rank(faults)
    for place, failure in enumerate([*faults, *failures]):
        for _, rank, printing in failure.printings:
            if rank is not None and rank not in ranks:
                host = printing.host or hosts.get(rank)
                if place >= len(faults):
                    ranks[rank] = Rank(rank, "after-effect", host, failure.title)
                else:
                    ranks[rank] = Rank(
                        rank, "root" if rank == first else "failed", host, failure.title
                    )
    quiet = [Rank(rank, "silent", hosts[rank]) for rank in sorted(hosts.keys() - ranks.keys())]
    return (*ranks.values(), *quiet) if failures else ()
