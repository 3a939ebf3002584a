"""Brings what an earlier release stored up to today's form, as it is read.

Each function takes plain data, as parsed from the file, and only adds to it or drops what no
longer means anything. The one exception lies in `probe/files/undo.py`, which must read the
earliest run folders' kept files from inside a job too.
"""

from typing import Any

_RETIRED_CLUES = ("other-device", "randperm-bug", "sentinel-frames")


def upgraded_report(report: dict[str, Any]) -> dict[str, Any]:
    """The earliest audits list only sample numbers. Today each has a loader and a row."""
    audit = report.get("audit")
    if not isinstance(audit, dict) or not isinstance(audit.get("samples"), list):
        return report
    loaders = audit.get("loaders") or []
    if not loaders and audit["samples"]:
        loaders = [{"name": "", "samples": audit["samples"]}]
    if isinstance(loaders, list):
        loaders = [_with_rows(each) if isinstance(each, dict) else each for each in loaders]
    return report | {"audit": audit | {"loaders": loaders}}


def _with_rows(loader: dict[str, Any]) -> dict[str, Any]:
    if loader.get("bad") or not isinstance(loader.get("samples"), list):
        return loader
    return loader | {"bad": [{"sample": index} for index in loader["samples"]]}


def current_clues(names: tuple[str, ...], defined: dict[str, Any]) -> tuple[str, ...]:
    """A team's signature file may name a built-in clue that has since been removed."""
    return tuple(name for name in names if name in defined or name not in _RETIRED_CLUES)
