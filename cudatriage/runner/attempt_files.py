"""Makes the user's files safe before an attempt, and decides what becomes of its writes after."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from cudatriage.errors import TriageError
from cudatriage.facts.run_facts import Ending, Process
from cudatriage.migrations import upgrade_journal
from cudatriage.probe.files import advance_copies, undo
from cudatriage.probe.files.journal import REDO_WANTED, UNDO_WANTED, Journal
from cudatriage.probe.protocol.pinpoint import FileChange
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner import file_listener


def prepare_files(
    settings: Settings, command: Sequence[str], crash_logs: Sequence[Path]
) -> file_listener.FileListener | None:
    """Gives the listener to start the job under. Where there can be none, it makes copies."""
    first, journal = _journal(settings, 1), _journal(settings, settings.attempt)
    if settings.disposable and (upload := upload_in(command)):
        raise TriageError(
            f"will not start the command: {upload}, and this run's results are not to be used. "
            "Give cudatriage the python command itself"
        )
    if settings.attempt > 1 and not first.is_marked(UNDO_WANTED):
        first.mark(REDO_WANTED)
        undo.undo(first)  # for as long as this attempt runs
    if file_listener.is_available():
        return file_listener.FileListener(journal, settings.spare_dir)
    targets = advance_copies.changes_by(command, os.getcwd(), os.environ).paths
    try:
        advance_copies.copy_targets(journal, targets)
    except OSError as error:
        settle_files(settings, (), None)
        raise TriageError(
            f"will not start the command: it changes {error.filename}, of which no copy can be "
            f"kept ({error.strerror}). Give cudatriage the python command itself"
        ) from None
    named = (word.rpartition("=")[2] for word in command[1:])
    places = [*map(str, crash_logs), os.curdir, *filter(os.path.exists, named)]
    advance_copies.copy_nearby(journal, places)
    return None


def upload_in(command: Sequence[str]) -> str | None:
    """Why the command's writes could not all be undone."""
    uploads = advance_copies.changes_by(command, os.getcwd(), os.environ).uploads
    return f"it uploads with {uploads[0]}, which cannot be undone" if uploads else None


def settle_files(settings: Settings, processes: Sequence[Process], ending: Ending | None) -> None:
    """A first attempt's writes stay if it ran on the GPU or finished. Any others are undone."""
    first, journal = _journal(settings, 1), _journal(settings, settings.attempt)
    on_gpu = any(process.is_worker and process.device != "cpu" for process in processes)
    finished = ending is not None and (ending.status, ending.stopped_for) == (0, None)
    finished = finished and not any(process.finding for process in processes)
    with contextlib.suppress(OSError):
        if (on_gpu or finished) and not settings.disposable:
            undo.drop_unneeded(journal)
        else:
            undo.undo(journal)
            undo.finish_undoing_beside(journal)
        if first.is_marked(REDO_WANTED):
            undo.redo(first)


def touched_files(run_dir: Path, launch: str = "") -> list[FileChange]:
    found: list[FileChange] = []
    for journal in reversed(undo.journals_in(str(run_dir))):
        upgrade_journal(journal)
        number = journal.key.partition("-")[2].partition("-")[0]
        if journal.key.startswith(launch):
            found += undo.changes(journal, int(number) if number.isdecimal() else 1)
    return sorted(found, key=lambda change: change.attempt)


def spare_files(settings: Settings, paths: Sequence[Path]) -> None:
    """Let these new files stay, even if the attempt is undone."""
    for path in paths:
        _journal(settings, settings.attempt).spare(os.path.realpath(path))


def refusals(settings: Settings) -> dict[str, str]:
    """The paths that the job was not allowed to change, each with the reason."""
    return dict(_journal(settings, settings.attempt).listed("refused"))


def _journal(settings: Settings, attempt: int) -> Journal:
    return Journal(settings.run_dir, f"{settings.launch}-{attempt}", settings.disposable)
