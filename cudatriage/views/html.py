"""The report as one offline page, or as a fragment of a notebook."""

import base64
import contextlib
import functools
import hashlib
import itertools
from pathlib import Path

import jinja2

from cudatriage.report import Report
from cudatriage.version import VERSION
from cudatriage.views import data_facts, markdown, phrases, plots, summary
from cudatriage.views.sections import sections
from cudatriage.views.sharing import Draft, Drafts, is_web_link

MAX_SIZE = 300_000
TEMPLATES = Path(__file__).with_name("templates")


def render_page(report: Report, redact: bool) -> str:
    drafts = Drafts(report, redact)
    issue = drafts.first_to_fit(markdown.markdown_of, markdown.MAX_SIZE)

    def page(draft: Draft) -> str:
        # The button copies what `-o issue.md` writes, unless this draft is shorter than that.
        shortest = min(issue, markdown.markdown_of(draft), key=len)
        return _fill("page.html", draft, shortest)

    return drafts.first_to_fit(page, MAX_SIZE)


def render_fragment(report: Report) -> str:
    fragment = functools.partial(_fill, "fragment.html")
    return Drafts(report, redacted=True).first_to_fit(fragment, MAX_SIZE)


def _fill(template: str, draft: Draft, issue: str = "") -> str:
    details = sections(draft.report, draft.rows)
    context = {"report": draft.report, "most": draft.rows, "footer": draft.footer, "issue": issue}
    return (
        _environment(is_cached=template == "page.html")
        .get_template(template)
        .render(context, sections=details)
    )


class _TemplateCache(jinja2.FileSystemBytecodeCache):
    """Keeps compiled templates in the user's own temporary folder, if that can be written."""

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)


@functools.cache
def _environment(is_cached: bool) -> jinja2.Environment:
    """Compiling takes most of a page's time. Only a notebook's fragment must write no file."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    with contextlib.suppress(OSError, RuntimeError):  # there is no folder, or no safe one
        pattern = f"cudatriage-{VERSION}-%s.cache"
        environment.bytecode_cache = _TemplateCache(pattern=pattern) if is_cached else None
    script = _asset("copy.js")
    environment.globals.update(
        phrases=phrases,
        summary=summary,
        data_facts=data_facts,
        plots=plots,
        style=_asset("report.css") + _asset("plots.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    environment.filters.update(
        thousands="{:,}".format,
        runs=lambda frames: [list(run) for _, run in itertools.groupby(frames, lambda f: f.user)],
    )
    environment.tests.update(
        web_link=is_web_link,
        place=lambda part: isinstance(part, phrases.Place),
        code=lambda part: isinstance(part, phrases.Code),
        aside=lambda part: isinstance(part, phrases.Aside),
    )
    return environment


def _asset(name: str) -> str:
    return (TEMPLATES / name).read_text(encoding="utf-8")
