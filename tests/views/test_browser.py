"""The page in real Chromium, found on PATH or named by CUDATRIAGE_CHROMIUM."""

import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from cudatriage import views
from cudatriage.report import Event
from tests.views import reports

NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM = os.environ.get("CUDATRIAGE_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), "")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--no-first-run",
]
PHONE, LAPTOP = {"width": 375, "height": 720}, {"width": 1280, "height": 720}
MARKUP = "\"'></title></style></textarea></svg></pre><img src=x onerror=alert(1)><script>alert(2)"

pytestmark = pytest.mark.skipif(
    not CHROMIUM, reason="no Chromium on PATH: install it, or set CUDATRIAGE_CHROMIUM"
)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def usual_page(browser):
    """A new page starts a new process, so the tests that need no options of their own share one."""
    return browser.new_page()


@pytest.fixture
def visit(browser, usual_page, tmp_path):
    """Opens a report from a file. A request, a dialog or a console message fails the test."""
    path, trouble, pages = tmp_path / "report.html", [], set()
    listeners = {
        "request": lambda sent: sent.url == path.as_uri() or trouble.append(sent.url),
        "dialog": lambda dialog: (trouble.append(dialog.message), dialog.dismiss()),
        "console": lambda message: trouble.append(message.text),
        "pageerror": lambda error: trouble.append(error),
    }

    def visit(report, **options):
        html = report if isinstance(report, str) else views.render(report, "html")
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(**options) if options else usual_page
        page.set_viewport_size(LAPTOP)
        for event, listener in () if page in pages else listeners.items():
            page.on(event, listener)
        pages.add(page)
        page.goto(path.as_uri())
        return page

    yield visit
    for page in pages:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        if page is not usual_page:
            page.close()
    assert trouble == []


def style(page, selector, name):
    return page.locator(selector).first.evaluate("(e, name) => getComputedStyle(e)[name]", name)


@pytest.mark.parametrize("name", reports.EXAMPLES)
def test_each_page_leads_with_its_answer_and_never_scrolls_sideways(visit, name):
    report = reports.EXAMPLES[name]
    page = visit(report)
    code = ".ct-diff" if report.fix and report.fix.patch else ".ct-site"
    for screen in (LAPTOP, PHONE):
        page.set_viewport_size(screen)
        assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]
        for part in page.locator(f"h1, .ct-caution, {code}, .ct-next").all():
            expect(part).to_be_in_viewport(ratio=0.5)
    headline = report.fix.summary if report.fix else report.verdict or "No crash was found."
    assert page.locator("h1").inner_text() == headline


def test_a_log_report_is_readable_with_scripts_off(visit):
    page = visit(reports.EIGHT_RANKS, java_script_enabled=False)
    assert "loss.backward()" in page.locator(".ct-site").inner_text()
    assert "bystander" in page.locator(".ct-site").inner_text()
    assert page.locator(".ct-ranks li").all_inner_texts() == list("50123467")
    assert page.locator(".ct-threads path").count() == 2
    expect(page.locator("#copy")).to_be_hidden()
    page.get_by_text("The log, with its floods folded").click()
    expect(page.locator(".ct-fold > pre")).to_contain_text("[4,095 more]", use_inner_text=True)


def test_the_bad_elements_are_the_ones_marked(visit):
    strip = visit(reports.PINPOINT).locator(".ct-strip .ct-bad text")
    assert strip.all_text_contents() == ["-1", "3"]
    mask = visit(reports.NAN_HUNT).locator(".ct-heat .ct-bad")
    box = mask.evaluate("e => { const b = e.getBBox(); return [b.x, b.y, b.width, b.height] }")
    assert box == [7, 5, 4, 3]


def test_the_limit_is_drawn_between_the_last_good_value_and_the_first_bad_one(visit):
    texts = visit(reports.TOO_FEW).locator(".ct-census :is(.ct-end, .ct-limit text)").all()
    downwards = sorted(texts, key=lambda text: text.bounding_box()["y"])
    assert [text.text_content() for text in downwards] == [*"01234", "limit 5", *"56"]


def test_the_origin_of_a_value_that_arrived_bad_is_the_dataset_not_the_first_op(visit):
    pinpoint = replace(reports.PINPOINT.pinpoint, origin=None, arrived_bad=True)
    page = visit(replace(reports.PINPOINT, pinpoint=pinpoint))
    expect(page.locator(".ct-origin")).to_contain_text("data.py:12 the loader of Birds")


@pytest.mark.parametrize("render", [lambda r: views.render(r, "html"), views.render_inline])
def test_markup_in_any_field_stays_text(visit, render):
    for report in reports.with_and_without_pinpoint(reports.filled(MARKUP)):
        page = visit(render(report))
        assert page.locator("h1").inner_text() == MARKUP
        assert page.locator("img, a, [onerror]").count() == 0
        assert not any("alert" in text for text in page.locator("script").all_text_contents())


def test_only_web_references_are_links(visit):
    references = ("javascript:alert(1)", "data:text/html,x", "//example.org", "https://example.org")
    page = visit(replace(reports.LOG, events=(Event("segfault", references=references),)))
    assert page.locator("a").all_inner_texts() == ["https://example.org"]


@pytest.mark.parametrize("clipboard_api", [True, False])
def test_the_button_copies_the_markdown(visit, clipboard_api):
    report = replace(reports.LOG, notes=(MARKUP, f"clipboard API: {clipboard_api}"))
    page = visit(report, permissions=["clipboard-read", "clipboard-write"])
    if not clipboard_api:
        page.evaluate("navigator.clipboard.writeText = undefined")
    page.locator("#copy").click()
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == views.render(report, "markdown")


def test_dark_on_a_dark_screen_but_light_and_unfolded_on_paper(visit):
    page = visit(reports.LOG, color_scheme="dark")
    assert style(page, "body", "backgroundColor") == "rgb(14, 17, 22)"
    expect(page.locator(".ct-fold > pre")).to_be_hidden()
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert style(page, "body", "backgroundColor") == "rgb(255, 255, 255)"
    expect(page.locator(".ct-fold > pre")).to_be_visible()
    expect(page.locator("#copy")).to_be_hidden()


def test_a_notebook_keeps_its_own_look(visit):
    page = visit("<!doctype html><h1>a</h1><pre>b</pre><div id='output'></div>")
    look = """() => [...document.querySelectorAll("html, body, body > h1, body > pre")]
        .map(e => getComputedStyle(e)).map(s => [s.font, s.color, s.margin, s.background])"""
    before = page.evaluate(look)
    page.evaluate("html => output.innerHTML = html", reports.NAN_HUNT._repr_html_() * 2)
    assert page.evaluate(look) == before
    assert style(page, "#output h1", "fontSize") == "20px"
    assert page.locator("#output [id], #output script").count() == 0
    selectors = """() => [...document.styleSheets[0].cssRules]
        .flatMap(rule => rule.selectorText ? [rule] : [...rule.cssRules])
        .flatMap(rule => rule.selectorText.replace(/\\(.*\\)/, "").split(", "))"""
    assert all(selector.startswith(".cudatriage") for selector in page.evaluate(selectors))
