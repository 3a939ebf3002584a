"""Every bad sample, one a row, as CSV."""

import csv
import io
import re
from collections.abc import Iterator

from cudatriage.probe.protocol.pinpoint import SampleSource
from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import AuditLoader, Report
from cudatriage.views import phrases
from cudatriage.views.strings import printable

# Scripts may read these by position, so a new one goes at the end.
HEADINGS = """
    loader sample value elements op where file line row ids inferred error
    file_row column cell other_files
""".split()
# Where a formula would start, also for a spreadsheet that splits at semicolons, and `007`.
_NOT_READ_AS_TEXT = re.compile(r'(?:^|(?<=;))(?=[ "]*[=+@-])|^(?=[\d.,/:eE+-]*\d$)')


def render_csv(report: Report) -> str:
    text = io.StringIO()
    rows = (_row(loader, row) for loader in _loaders(report) for row in loader.bad)
    csv.writer(text).writerows([HEADINGS, *([_as_text(cell) for cell in row] for row in rows)])
    return "\ufeff" + text.getvalue()  # without this mark, Excel does not read it as UTF-8


def _loaders(report: Report) -> Iterator[AuditLoader]:
    found = report.pinpoint
    if report.audit:
        yield from report.audit.loaders
    elif found:
        row = BadSample(found.sample, None, found.value, found.bad_count or 0, source=found.source)
        yield AuditLoader((found.source and found.source.loader) or "", bad=(row,))


def _row(loader: AuditLoader, row: BadSample) -> list[object]:
    check = None if row.check is None else loader.checks[row.check]
    source = row.source or SampleSource()
    return [
        *(loader.name, row.sample, row.value, row.count or None),
        *((check.op, phrases.place(check.site)) if check else (None, None)),
        *(next(iter(source.files), None), source.line, " ".join(source.entries)),
        " ".join(f"{name}={value}" for name, value in source.ids.items()),
        *("yes" if row.inferred else None, row.error),
        *(source.row, source.column, source.cell, " ".join(source.files[1:])),
    ]


def _as_text(cell: object) -> object:
    """A spreadsheet would run a file that is named `=cmd()`, unless an apostrophe leads it."""
    if not isinstance(cell, str):
        return cell
    # A space at either end stays, as it may be the very typo that the row is listed for.
    return _NOT_READ_AS_TEXT.sub("'", re.sub(r"[\n\t]", " ", printable(cell)))
