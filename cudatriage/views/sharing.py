"""Preparing a report for other people: redacted, and cut down until it fits."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import AuditLoader, Report
from cudatriage.views import summary
from cudatriage.views.redact import redact
from cudatriage.views.strings import clip, map_text, printable

# The longest text and the longest list of each draft.
LIMITS = ((4000, 200), (1500, 100), (600, 50), (300, 20), (150, 8), (80, 2))
NOT_REDACTED = "Not redacted: this may hold tokens, keys and user names."
CUT = "Shortened to fit, at the places marked. The JSON report has everything."
CUT_TO_VERDICT = "Everything but the verdict was cut to fit. The JSON report has it all."


class Draft(NamedTuple):
    """A report with its texts cut to length. Views cut its lists, to keep their totals true."""

    report: Report
    rows: int
    footer: str


class Drafts:
    """Ever shorter drafts of one report."""

    def __init__(self, report: Report, redacted: bool) -> None:
        # A colour code can split a secret, and a cut can hide one from its pattern: so this order.
        report = map_text(_with_few_sources(report), printable)
        self._report, self._account = redact(report) if redacted else (report, NOT_REDACTED)

    def __iter__(self) -> Iterator[Draft]:
        footer = f"Made by cudatriage {clip(self._report.tool_version, 40)}. {self._account}"
        for length, rows in LIMITS:
            clipped = map_text(self._report, functools.partial(clip, length=length))
            yield Draft(clipped, rows, footer if rows == LIMITS[0][1] else f"{footer} {CUT}")
        bare = Report(verdict=clip(summary.headline(self._report), 500))
        yield Draft(bare, 1, f"{footer} {CUT_TO_VERDICT}")

    def first_to_fit(self, render: Callable[[Draft], str], size: int) -> str:
        """The fullest rendering under `size` bytes, and so under as many characters."""
        return next(text for text in map(render, self) if len(text.encode()) < size)


def _with_few_sources(report: Report) -> Report:
    """Blanks the bad samples that no draft shows, as a scan can list a million."""

    def shortened(loader: AuditLoader) -> AuditLoader:
        shown, rest = loader.bad[: LIMITS[0][1]], loader.bad[LIMITS[0][1] :]
        numbered, unnumbered = BadSample(0), BadSample(None)
        blanks = (unnumbered if row.sample is None else numbered for row in rest)
        return dataclasses.replace(loader, bad=(*shown, *blanks))

    if report.audit is None:
        return report
    audit = dataclasses.replace(report.audit, loaders=tuple(map(shortened, report.audit.loaders)))
    return dataclasses.replace(report, audit=audit)


def is_web_link(reference: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s<>\"`\\]+", reference))
