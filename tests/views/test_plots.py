from dataclasses import replace

from cudatriage import views
from cudatriage.probe.protocol.pinpoint import Bin, Picture, Series
from cudatriage.report import Audit, Report
from cudatriage.views.plots import Window, bars, curves
from tests.views import reports


def test_a_curve_shows_its_spike_and_breaks_at_its_nan():
    points = ((0, 1.0), (1, 50.0), (2, "nan"), (3, 1.0), (4, 1.0))
    (curve,) = curves(Report(metrics=(Series("loss", points),)))
    assert (curve.path, curve.non_finite) == ("M0,100 25,0h0M75,100 100,100h0", [50.0])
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
    assert "step 0: 0.5; 1: 0.5" in views.render(report, "html")


def test_a_cell_is_labelled_with_its_place_in_the_tensor():
    window = Window(Picture("mask", ((1, 2), (3, 99)), bad=((1, 1),), offset=(10, 20)))
    marked = [cell for row in window.cells() for cell in row if cell.bad]
    assert [(cell.position, cell.value) for cell in marked] == [("11,21", "99")]


def test_merged_bars_keep_their_counts_and_keep_bad_values_apart():
    bins = [Bin(-1, -1, 2, True), *(Bin(n, n, 1) for n in range(80)), Bin("nan", "nan", 3, True)]
    drawn, omitted = bars(bins)
    assert [(bar.label, bar.amount) for bar in drawn if bar.bad] == [("-1", 2), ("NaN", 3)]
    assert [(bar.label, bar.amount) for bar in drawn[1:3]] == [("0 to 9", 10), ("10 to 19", 10)]
    assert (sum(bar.amount for bar in drawn), omitted) == (85, 0)
