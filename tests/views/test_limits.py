"""Whatever a report holds, the shared formats fit and say what they cut."""

import tempfile
from dataclasses import replace

import pytest

from cudatriage import views
from cudatriage.report import Audit, Rank
from cudatriage.views import html
from tests.views import reports

LIMITS = {"html": 300_000, "markdown": 60_000}


@pytest.mark.parametrize("format", LIMITS)
@pytest.mark.parametrize(
    "filling",
    [
        {"text": '"<鳥🐦@' * 1000, "items": 1},
        {"text": "word " * 20, "items": 12},
        {"text": "x", "number": 10**4000},
    ],
    ids=["long-texts", "long-lists", "long-numbers"],
)
def test_any_report_fits_and_says_that_it_was_cut(format, filling):
    text = views.render(reports.filled(**filling), format)
    assert len(text.encode()) < LIMITS[format]
    assert "The JSON report has" in text


@pytest.mark.parametrize("number", [0, -1, 2**63])
@pytest.mark.parametrize("items", [0, 2])
def test_odd_values_are_still_drawn(number, items):
    for report in reports.with_and_without_pinpoint(reports.filled("", items, number)):
        for format in ("text", "markdown", "html"):
            assert "to fit" not in views.render(report, format)


@pytest.mark.parametrize("format", LIMITS)
def test_a_large_job_keeps_its_answer_its_totals_and_both_ends_of_its_log(format):
    report = replace(
        reports.PINPOINT,
        ranks=(Rank(9, "root"), *(Rank(n, "failed", detail=f"pid {n}") for n in range(10, 4105))),
        audit=Audit(samples=tuple(range(0, 40_000, 2)), violations=20_000),
        excerpt=tuple(f"line {n} {'.' * 200}" for n in range(1000)),
    )
    text = views.render(report, format)
    assert len(text.encode()) < LIMITS[format]
    for expected in ("labels[3] = -1", "ranks 10-4104", "20,000", "line 0 ", "line 999 "):
        assert expected in text
    assert "lines cut]" in text


def test_the_page_is_the_same_whether_or_not_its_templates_can_be_cached(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    pages = set()
    for folder in (tmp_path, tmp_path, tmp_path / "file"):
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        html._environment.cache_clear()
        pages.add(views.render(reports.NAN_HUNT, "html"))
    assert len(pages) == 1 and list(tmp_path.glob("*/cudatriage-*.cache"))
