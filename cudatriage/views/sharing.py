"""Preparing a report for other people: redacted, and cut down until it fits."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import Report
from cudatriage.views import summary
from cudatriage.views.redact import redact
from cudatriage.views.strings import clip, map_text, printable

# The longest text and the longest list of each draft.
LIMITS = ((4000, 200), (1500, 100), (600, 50), (300, 20), (150, 8), (80, 2))
NOT_REDACTED = "Not redacted: this may hold tokens, keys and user names."
CUT = "Shortened to fit, at the places marked. The JSON report has everything."
CUT_TO_VERDICT = "Everything but the verdict was cut to fit. The JSON report has it all."


@dataclass(frozen=True)
class Draft:
    """A report with its texts cut to length. Views cut its lists, to keep their totals true."""

    report: Report
    rows: int
    footnotes: tuple[str, ...]


class Drafts:
    """Ever shorter drafts of one report."""

    def __init__(self, report: Report, redacted: bool) -> None:
        # A colour code can split a secret, and a cut can hide one from its pattern: so this order.
        report = map_text(_with_few_sources(report), printable)
        self._report, self._account = redact(report) if redacted else (report, NOT_REDACTED)

    def __iter__(self) -> Iterator[Draft]:
        for length, rows in LIMITS:
            footnotes = (self._account,) if rows == LIMITS[0][1] else (self._account, CUT)
            yield Draft(_clipped(self._report, length), rows, footnotes)
        bare = Report(verdict=clip(summary.headline(self._report), 500))
        yield Draft(bare, 1, (self._account, CUT_TO_VERDICT))

    def first_to_fit(self, render: Callable[[Draft], str], size: int) -> str:
        """The fullest rendering under `size` bytes, and so under as many characters."""
        return next(text for text in map(render, self) if len(text.encode()) < size)


def _with_few_sources(report: Report) -> Report:
    """A scan can list a million samples. Those that no draft shows need only be counted."""
    if report.audit is None:
        return report
    most, blank = LIMITS[0][1], BadSample(None)
    loaders = tuple(
        dataclasses.replace(each, bad=each.bad[:most] + (blank,) * (len(each.bad) - most))
        for each in report.audit.loaders
    )
    return dataclasses.replace(report, audit=dataclasses.replace(report.audit, loaders=loaders))


def _clipped(report: Report, length: int) -> Report:
    return map_text(report, lambda text: clip(text, length))


def is_web_link(reference: str) -> bool:
    return bool(re.fullmatch(r"https?://[^\s<>\"`\\]+", reference))


def folded_log(lines: tuple[str, ...], most: int) -> str:
    """The excerpt, less its middle where it is too long."""
    if len(lines) > most:
        head = most // 2
        lines = (*lines[:head], f"[{len(lines) - most:,} lines cut]", *lines[head - most :])
    return "\n".join(lines)
