"""Tells the user what the attempts did to their files."""

import dataclasses
import os
from collections.abc import Sequence

from cudatriage import shell
from cudatriage.probe.protocol.pinpoint import FileChange
from cudatriage.report import Report

MOST_LISTED = 1000
MOST_NAMED = 3


def with_files(report: Report, touched: Sequence[FileChange], run_dir: str) -> Report:
    def having(outcome: str) -> list[FileChange]:
        return [change for change in touched if change.outcome == outcome]

    restore = f"cudatriage env --run-dir {shell.join([run_dir])} --restore"
    displaced = [change for change in having("kept") if change.other_version]
    warnings, notes = [], []
    if displaced:
        warnings.append(
            f"The job replaced or removed {_named(displaced)}. The earlier versions are in "
            f"{_folder(displaced)}. To undo all that it wrote, once it has ended: {restore}"
        )
    elif kept := having("kept"):
        notes.append(f"The job wrote {_named(kept)}. That stays as it is.")
    if undone := having("undone"):
        aside = f" What it wrote is in {_folder(undone)}." if _folder(undone) else ""
        notes.append(f"The rerun's changes to {_named(undone)} were undone.{aside}")
    if foreign := having("left-alone"):
        text = f"Another process may have changed {_named(foreign)}, so that was left alone."
        if any(change.other_version for change in foreign):
            text += f" The versions from before the rerun are in {_folder(foreign)}."
            text += f" To put them back: {restore}"
        warnings.append(text)
    if stuck := having("not-undone"):
        text = f"The changes to {_named(stuck)} could not be undone."
        if len(report.attempts) > 1:
            text += " The job ran more than once, so they may be there more than once."
        warnings.append(text)
    listed = sorted(touched, key=lambda change: change.outcome == "undone")[:MOST_LISTED]
    return dataclasses.replace(
        report,
        files=tuple(listed),
        warnings=(*report.warnings, *warnings),
        notes=(*report.notes, *notes),
    )


def _named(changes: Sequence[FileChange]) -> str:
    changes = sorted(changes, key=lambda change: not change.other_version)  # files before folders
    names = list(dict.fromkeys(os.path.basename(change.path) for change in changes))[:MOST_NAMED]
    left = len({change.path for change in changes}) - len(names)
    return ", ".join(names) + (f" and {left:,} more" if left > 0 else "")


def _folder(changes: Sequence[FileChange]) -> str:
    folders = [os.path.dirname(c.other_version) for c in changes if c.other_version]
    return os.path.commonpath(folders) if folders else ""
