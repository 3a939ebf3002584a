"""From logs to a report: hands the signatures' phrases to the reader, and its facts back."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from cudatriage.diagnosis.database import Database, Signature
from cudatriage.diagnosis.from_logs.log_report import diagnose
from cudatriage.errors import TriageError
from cudatriage.facts.log_facts import LogFacts, Printing, SavedReport
from cudatriage.logs.input.sources import Source, find_logs, open_log
from cudatriage.logs.input.unpack import BLOCK
from cudatriage.logs.reader import LogReader
from cudatriage.report import Report

MAX_DETAILED_LOGS = 16  # beyond these, only a file that shows something new is kept whole
_MAX_KINDS = 64


def read_logs(paths: Sequence[Path], database: Database) -> Report:
    """Read files and folders of logs as one job."""
    return report_on(gather(map(open_log, log_files(paths)), database), database)


def log_files(paths: Sequence[Path]) -> list[Path]:
    """Each file once, however often or by whatever name it is given."""
    files: dict[Path, Path] = {}
    for file in (file for path in paths for file in find_logs(path)):
        files.setdefault(file.resolve(), file)
    return list(files.values())


def report_on(found: list[LogFacts] | SavedReport, database: Database) -> Report:
    return (
        Report.from_json(found.data)
        if isinstance(found, SavedReport)
        else diagnose(found, database)
    )


def gather(
    sources: Iterable[Source], database: Database, *, any_may_lead: bool = False
) -> list[LogFacts] | SavedReport:
    """Reads each source, and in less detail those that cannot lead the report.

    The file that failed first leads it. With `any_may_lead`, the caller knows of a failure that the
    files do not show.
    """
    reader = LogReader(database.phrases())
    logs: list[LogFacts] = []
    saved: list[SavedReport] = []
    seen: set[object] = set()
    earliest: dict[object, str] = {}
    has_progress = False
    for source in sources:
        found = reader.read(source)
        if isinstance(found, SavedReport):
            saved.append(found)
            continue
        log = found.facts
        kinds = {*log.sightings, *(assertion.condition for assertion in log.assertions)}
        is_detailed = len(logs) < MAX_DETAILED_LOGS or (
            not kinds <= seen and len(seen) < _MAX_KINDS
        )
        seen |= kinds if is_detailed else set()
        firsts = _printed_first(log, earliest)
        earliest |= firsts
        may_lead = any_may_lead or is_detailed or bool(firsts)
        if may_lead:
            found.add_surroundings()
        if may_lead or not has_progress:
            found.add_history()
            has_progress = has_progress or log.progress is not None
        logs.append(log if is_detailed else _outline(log))
    for report in saved:
        if logs or len(saved) > 1:
            raise TriageError(f"{report.name} is a saved report, so it must be the only input")
        return report
    return logs


def _printed_first(log: LogFacts, earliest: dict[object, str]) -> dict[object, str]:
    """What no file so far printed as early as this one did, and when. An unknown time is ""."""
    printed: list[tuple[object, dict[int | None, Printing]]] = [
        *(
            ((a.file, a.line, a.condition, a.kernel, a.detail, a.form), a.printings)
            for a in log.assertions
        ),
        *((name, sighting.printings) for name, sighting in log.sightings.items()),
    ]
    times = {key: min(first.time or "" for first in ranks.values()) for key, ranks in printed}
    return {key: time for key, time in times.items() if key not in earliest or time < earliest[key]}


def _outline(log: LogFacts) -> LogFacts:
    """Drops the metrics, threads and further stacks of yet another rank like the rest."""
    counted = [
        dataclasses.replace(a, threads=set(), threads_complete=False) for a in log.assertions
    ]
    stacks = sorted(log.stacks, key=lambda stack: (not stack.frames, not stack.failures))[:1]
    return dataclasses.replace(log, assertions=counted, stacks=stacks, metrics={})


def check_examples(signature: Signature, database: Database) -> Iterator[str]:
    """Reads each of a signature's examples as a log, and describes those that go wrong."""
    for example in signature.matches + signature.near_misses:
        logs = gather([text_source(example)], database)
        assert isinstance(logs, list)
        log = logs[0]
        found = {event.signature for event in diagnose([log], database).events} | {*log.sightings}
        if (signature.id in found) != (example in signature.matches):
            verb = "matches the near miss" if signature.id in found else "does not match"
            yield f"{signature.id} {verb}: {example.strip()}"


def text_source(text: str) -> Source:
    pieces = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    return Source("text", (piece.encode("utf-8", "replace") for piece in pieces))
