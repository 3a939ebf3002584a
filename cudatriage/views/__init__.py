"""A Report as terminal text, JSON, Markdown or HTML.

The two formats for sharing load on first use, which keeps a short answer quick.
"""

from typing import TextIO

from cudatriage.errors import TriageError
from cudatriage.report import Report
from cudatriage.views.strings import printable
from cudatriage.views.terminal import Terminal, write
from cudatriage.views.text import render_text

__all__ = ["printable", "render", "render_inline", "show"]


def render(report: Report, format: str, redact: bool = True) -> str:
    """Give "text", "json", "csv", "patch", "markdown" or "html". The last two are redacted."""
    if format == "text":
        return render_text(report, Terminal())
    if format == "json":
        return report.to_json()
    if format == "patch":  # `git apply` refuses the comment, so no older patch passes for this one
        return (report.fix and report.fix.patch) or "# There is no patch. The report says why.\n"
    if format == "csv":
        from cudatriage.views.spreadsheet import render_csv

        return render_csv(report)
    if format == "markdown":
        from cudatriage.views.markdown import render_markdown

        return render_markdown(report, redact)
    if format == "html":
        from cudatriage.views.html import render_page

        return render_page(report, redact)
    raise TriageError(f"unknown format {format!r}: use text, json, csv, markdown or html")


def render_inline(report: Report) -> str:
    """A redacted HTML fragment for a notebook, with no script and no effect on its host page."""
    from cudatriage.views.html import render_fragment

    return render_fragment(report)


def show(report: Report, format: str, redact: bool, stream: TextIO) -> None:
    """Print the report in the colours, width and encoding that `stream` can take."""
    if format == "text":
        write(render_text(report, Terminal.behind(stream)), stream)
    else:
        write(render(report, format, redact), stream)
