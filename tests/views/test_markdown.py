"""The Markdown is judged by what a CommonMark parser with GitHub's tables makes of it."""

import re

import pytest
from hypothesis import given, settings, strategies as st
from markdown_it import MarkdownIt

from cudatriage import views
from cudatriage.report import Event, Report
from cudatriage.views.markdown import prose
from tests.views import reports

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
OUR_HTML = re.compile(r"</?(?:sub|details)>|<br>|<summary>[\w ]+</summary>")
PIECES = [
    *"`|\\*_ \n<>[]()#-~$&!",
    *("```", "`" * 300, "\n\n", "@team", "#12", "</details>", "<img src=x>", "![a](b)", "1. "),
    *("&#64;team", "https://example.org", "word", "__init__", ":smile:"),
]


def tokens(markdown):
    for token in PARSER.parse(markdown):
        yield token
        yield from token.children or ()


def blocks(markdown):
    return [token.type for token in PARSER.parse(markdown)]


def assert_inert(markdown):
    for token in tokens(markdown):
        assert token.type not in ("image", "link_open", "em_open", "s_open")
        if token.type == "text":
            assert not re.search(r"@|#\d|://|:smile:|\$", token.content)
        if token.type.startswith("html"):
            assert not re.search(r"[<>@]", OUR_HTML.sub("", token.content))


def test_the_answer_is_in_view_and_the_details_are_folded():
    answer, _, details = views.render(reports.LOG, "markdown").partition("<details>")
    assert answer.startswith(f"### {reports.LOG.verdict}\n")
    assert "`/srv/birds/train.py:61` `loss.backward()`" in answer
    assert "Give the last layer one output for each class." in answer
    assert "```text\ncudatriage run -- python train.py\n```" in answer
    assert re.findall("<summary>(.*)</summary>", details) == [
        *("Likely causes", "The failure", "Traceback", "Other errors", "Environment", "Log")
    ]
    assert "in fit  <- bystander" in details
    assert "**driver:** not in the log" in details


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("inferred", "> [!WARNING]\n> This pinpoint is inferred"),
        ("eight-ranks", "| 5 | failed first | `node-b` | Class target out of range |"),
        (
            "nan-hunt",
            "1. `boxes.py:14` `side = area.sqrt()` (sqrt: turned -3.5 into NaN at step 118)",
        ),
        ("audit", "| `255` | 6 | 0, 7-9 | `[redacted].png` |"),
        ("pinpoint", "`python train.py --data 'my birds'`"),
    ],
)
def test_what_is_said(name, expected):
    assert expected in views.render(reports.EXAMPLES[name], "markdown")


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), min_size=2, max_size=8).map("".join))
def test_no_text_changes_the_structure(text):
    hostile = reports.with_and_without_pinpoint(reports.filled(f"{text} x", items=1))
    plain = reports.with_and_without_pinpoint(reports.filled("x", items=1))
    for report, harmless in zip(hostile, plain, strict=True):
        markdown = views.render(report, "markdown", redact=False)
        assert_inert(markdown)
        assert blocks(markdown) == blocks(views.render(harmless, "markdown", redact=False))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([p for p in PIECES if len(p) < 30]), max_size=10).map("".join))
def test_prose_keeps_every_character(text):
    markdown = prose(text)
    assert_inert(markdown)
    read = "".join(t.content for t in tokens(markdown) if t.type in ("text", "code_inline"))
    assert re.sub(r"[\s`]", "", read) == re.sub(r"[\s`]", "", text)


def test_the_log_comes_back_out_of_its_fence_unchanged():
    log = ("```", "</details> @team", "~~~", "    ````")
    markdown = views.render(Report(excerpt=log), "markdown")
    assert [t.content for t in tokens(markdown) if t.type == "fence"] == ["\n".join(log) + "\n"]


def test_only_web_references_are_links_and_none_pings_a_thread():
    references = ("https://example.org/a", "javascript:alert(1)", "https://github.com/a/b/issues/1")
    report = Report(events=(Event("segfault", references=references),))
    links = [t for t in tokens(views.render(report, "markdown")) if t.type == "link_open"]
    assert [link.attrs["href"] for link in links] == ["https://example.org/a"]
