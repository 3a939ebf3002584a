"""Tells a run folder from logs, and reads either."""

from collections.abc import Sequence
from pathlib import Path

from cudatriage.api.read_logs import gather, read_logs, report_on, text_source
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.database import Database
from cudatriage.errors import TriageError
from cudatriage.report import Report


def triage(log: str | Path) -> Report:
    """Diagnose a crash. A `str` is the log's text; a `Path` is a file or a folder."""
    database = signature_files.load()
    if isinstance(log, str):
        return report_on(gather([text_source(log)], database), database)
    if not isinstance(log, Path):
        raise TypeError(f"triage() takes a str of log text or a Path, not {type(log).__name__}")
    return read_if_run_folder([log], database) or read_logs([log], database)


def read_if_run_folder(paths: Sequence[Path], database: Database) -> Report | None:
    for folder in filter(Path.is_dir, paths):
        # Imported late, as a plain log has no need of it.
        from cudatriage.runner.folder import DEFAULT_PARENT, RunFolder

        # A `.cudatriage` folder, or a copy under any name. Its runs are named for their times.
        entries = list(folder.glob("[!.]*"))
        if folder.absolute().name == DEFAULT_PARENT or all(map(RunFolder.holding, entries)):
            folder = max(filter(RunFolder.holding, entries), default=folder)
        if RunFolder.holding(folder) is not None:
            if len(paths) > 1:
                raise TriageError(f"{folder} is a run folder, so it must be the only input")
            from cudatriage.api.read_folder import read_run_folder

            return read_run_folder(folder, database)
    return None
