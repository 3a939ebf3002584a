"""Turns failures into the report's events and ranks."""

import collections
from collections.abc import Iterable, Sequence

from cudatriage.diagnosis.database import Signature, location_of
from cudatriage.diagnosis.from_logs.failures import Failure, at_fault, first_rank
from cudatriage.facts.log_facts import Assertion, LogFacts, PrintedStack, find
from cudatriage.report import Cause, Event, Launch, Rank

MAX_LAUNCHES = 64
_POSITIONS_SHOWN = 8
_UNKNOWN_MEANING = "No signature covers this assertion. Its file and condition say what it checks."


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
    return [Launch(block, _runs(threads)) for block, threads in by_block.items()]


def _runs(numbers: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Sorted numbers as inclusive ranges."""
    runs: list[tuple[int, int]] = []
    for number in numbers:
        if runs and number == runs[-1][1] + 1:
            runs[-1] = runs[-1][0], number
        else:
            runs.append((number, number))
    return tuple(runs)


def _position(signature: Signature, assertion: Assertion) -> str | None:
    rule = next((r for r in signature.positions if find(r.location, location_of(assertion))), None)
    if rule is None or not assertion.threads:
        return None
    places = {rule.per_block * block[0] + rule.per_thread * x for block, x in assertion.threads}
    runs = [f"{low}" if low == high else f"{low} to {high}" for low, high in _runs(sorted(places))]
    listed = ", ".join(runs[:_POSITIONS_SHOWN])
    if len(runs) > _POSITIONS_SHOWN:
        listed += " and more"
    return f"{rule.says.replace('{}', listed)} Lines can be lost, so others may be bad too."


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
