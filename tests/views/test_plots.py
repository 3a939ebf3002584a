from dataclasses import replace

from cudatriage import views
from cudatriage.probe.protocol.pinpoint import Bin, Picture, Series
from cudatriage.report import Audit, Report
from cudatriage.views.plots.curve import curves
from cudatriage.views.plots.tensor_plots import Window, bars
from tests.views import reports


def test_a_long_history_keeps_its_spike_and_its_nan():
    points = [(step, 1.0) for step in range(50_000)]
    points[12_345], points[25_000] = (12_345, 50.0), (25_000, "nan")
    (curve,) = curves(Report(metrics=(Series("loss", tuple(points)),)))
    assert "24.69,0 " in curve.path
    assert curve.non_finite == [50.0]
    assert len(curve.path) < 4000
    assert curve.crash is None


def test_a_curve_marks_divergence_and_crash_at_their_steps():
    loss = curves(reports.NAN_HUNT)[0]
    assert (loss.divergence.at, loss.divergence.label) == (86.67, "diverged at 104")
    assert (loss.crash.at, loss.crash.label) == (100, "crash at 120")
    assert curves(reports.EIGHT_RANKS)[0].crash.label == "crash"


def test_no_crash_is_marked_on_a_run_that_kept_going():
    assert curves(replace(reports.NAN_HUNT, audit=Audit()))[0].crash is None


def test_a_metric_that_never_changes_is_named_but_not_drawn():
    report = Report(metrics=(Series("lr", ((0, 0.5), (1, 0.5))), reports.CLIMBING_LOSS))
    assert [curve.title for curve in curves(report)] == ["Loss"]
    assert "Not drawn: lr (last 0.5)." in views.render(report, "html")


def test_a_large_picture_is_cropped_around_its_bad_element():
    values = tuple(tuple(1000 * r + c for c in range(200)) for r in range(200))
    window = Window.on(Picture("mask", values, bad=((150, 199),), offset=(10, 20)))
    marked = [cell for row in window.cells() for cell in row if cell.bad]
    assert [(cell.index, cell.value) for cell in marked] == [("160,219", "150199")]
    assert window.cropped


def test_merged_bars_keep_their_counts_and_keep_bad_values_apart():
    bins = [Bin(-1, -1, 2, True), *(Bin(n, n, 1) for n in range(80)), Bin("nan", "nan", 3, True)]
    drawn, omitted = bars(bins)
    assert [(bar.label, bar.count) for bar in drawn if bar.bad] == [("-1", 2), ("NaN", 3)]
    assert [(bar.label, bar.count) for bar in drawn[1:3]] == [("0 to 9", 10), ("10 to 19", 10)]
    assert (sum(bar.count for bar in drawn), omitted) == (85, 0)
