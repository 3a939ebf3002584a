"""The values, the limit and the raw record, in every view and in what is shared."""

import csv
from dataclasses import replace

import pytest
import torch

from cudatriage import views
from cudatriage.probe.explain import value_summary
from cudatriage.probe.protocol.census import Census, CensusValue, FileDifference, Split
from cudatriage.probe.protocol.pinpoint import Frame, LimitSetting, SampleSource
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.report import Audit, AuditLoader, Cause, Event, NextStep, Report
from cudatriage.views.plots import Window, census_bars
from tests.views import reports

SHARED = ["html", "markdown"]
CELL = SampleSource(("wards.csv",), line=59, row=57, column="ward", cell="Icu ", cell_count=1)


def changed(**facts):
    return replace(reports.TOO_FEW, pinpoint=replace(reports.TOO_FEW.pinpoint, **facts))


def words(report, format="text"):
    return " ".join(views.render(report, format).split())


def counts(samples, limit=5, kind=Census, **more):
    values = tuple(CensusValue(value, n, n, value >= limit) for value, n in samples.items())
    total, bad = sum(samples.values()), sum(each.samples for each in values if each.bad)
    known = {"read": total, "size": total, "distinct": len(samples), "bad_samples": bad}
    return kind(values=values, min=min(samples), max=max(samples), **known | more)


def test_both_ends_of_the_mismatch_are_shown():
    assert views.render(reports.TOO_FEW, "text").splitlines()[5:8] == [
        "  values  0 to 6, with 30 samples each   (all 210 samples read)",
        "  limit   train.py:13   self.head = nn.Linear(width, outputs)",
        "          birds.yaml:6   species: 5",
    ]
    for format in SHARED:
        page = views.render(reports.TOO_FEW, format)
        assert "0 to 6, with 30 samples each" in page and "Net(config.species)" in page


@pytest.mark.parametrize(
    ("census", "expected"),
    [
        (counts({0: 9, 1: 9, 2: 9, 255: 9}), "0 to 2; bad: 255 in 9 samples (all 36"),
        (counts({0: 4, 7: 1}, size=9000), "(only 5 of 9,000 samples read)"),
        (counts({0: 4, 7: 1}, size=None), "(only 5 samples of the stream read)"),
        (counts({0: 1, 900: 2}, distinct=400), "400 different ones, from 0 to 900; bad in 2"),
        (
            counts({0: 2, 7: 1}, differences=(FileDifference("image-mode", "L", ("P",), 1, 2),)),
            "image mode L in 1 bad file, but P in the 2 good ones compared",
        ),
    ],
)
def test_what_is_said_of_the_values(census, expected):
    assert expected in words(changed(census=census))


def test_only_a_split_that_differs_gets_a_line():
    alike = counts({4: 1, 5: 3}, kind=Split, name="holdout")
    unlike = counts({0: 1, 4: 2}, kind=Split, name="valid")
    text = words(changed(census=counts({4: 2, 5: 1}, name="train", splits=(alike, unlike))))
    assert "values train 4; bad: 5 in 1 sample (all 3 samples read) valid 0, 4 (all 3" in text
    assert "holdout" not in text


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (LimitSetting("option", 5, "--kinds", typed=True), "--kinds 5 on the command line"),
        (LimitSetting("option", 5, "--kinds"), "(--kinds was not given, so it is 5)"),
        (LimitSetting("constant", 5, overwrites="--kinds"), "(overwrites --kinds)"),
        (LimitSetting("count", 4, counts="largest"), "(the largest is 4)"),
    ],
)
def test_what_is_said_of_the_setting(setting, expected):
    assert expected in words(changed(limit_setting=setting))


@pytest.mark.parametrize("holds_value", [True, None])
def test_a_known_record_takes_the_place_of_the_dataset(holds_value):
    text = words(changed(arrived_bad=True, source=replace(CELL, file_holds_value=holds_value)))
    assert "wards.csv:59" in text and "column ward: 'Icu ' (the only such cell)" in text
    assert "already bad" not in text
    assert ("a line that was not found" in text) == (not holds_value)


def test_the_csv_keeps_its_columns_and_gains_the_cell_as_text():
    source = replace(CELL, files=("wards.csv", "a.png"), cell=" =SUM(A1)")
    headings, row = csv.reader(views.render(changed(source=source), "csv")[1:].splitlines())
    documented = "loader sample value elements op where file line row ids inferred error"
    assert headings == [*documented.split(), "file_row", "column", "cell", "other_files"]
    assert row[12:] == ["57", "ward", "' =SUM(A1)", "a.png"]


@pytest.mark.parametrize("format", SHARED)
def test_no_cell_file_folder_or_secret_is_shared(format):
    fix = "Line 59 of wards.csv has 'Icu '."
    cause = Cause("bad-data", "A typo.", fix=fix, quoted_data=("'Icu '", "wards.csv"))
    census = replace(
        reports.DAMAGED_MASK.pinpoint.census,
        differences=(FileDifference("folder", "clinic-east", ("clinic-west",), 1, 9),),
    )
    line = Frame("/home/quill/run.json", 1, code='{"kinds": 5, "db_password": "heron-desk"}')
    report = replace(
        changed(source=CELL, census=census, limit_origin=(line,)),
        events=(Event("class-target", causes=(cause,)),),
        next_step=NextStep(fix, gives_fix=True),
    )
    private = ["Icu", "wards.csv", "plot-14", "clinic-east", "clinic-west", "heron", "quill"]
    assert [each for each in private if each not in views.render(report, format, False)] == []
    assert [each for each in private if each in views.render(report, format)] == []
    assert "column ward" in views.render(report, format)


@pytest.mark.parametrize("format", SHARED)
def test_a_scan_that_only_warns_shows_the_values_that_it_warns_of(format):
    check = FieldCheck(("y",), "cross_entropy", limit=200, census=counts({0: 31, 1: 47}))
    audit = Audit(loaders=(AuditLoader("train", checks=(check,)),))
    report = Report(source="scan", audit=audit, warnings=("No label reaches 198 classes.",))
    text = views.render(report, format)
    assert "reaches 198 classes" in text and "for a limit of 200 (all 78 samples read)" in text


def test_census_bars_never_merge_across_the_limit_or_over_values_that_are_not_listed():
    drawn, _, unit = census_bars(counts(dict.fromkeys(range(90), 2), limit=61), 61)
    assert (unit, sum(bar.amount for bar in drawn)) == ("elements", 180)
    assert next(bar for bar in drawn if bar.is_past_limit).label == "61 to 62"
    ends = dict.fromkeys([*range(50), *range(950, 1000)], 1)
    drawn, _, _ = census_bars(counts(ends, limit=2000, distinct=1000), 2000)
    assert [bar.label for bar in drawn[7:9]] == ["7", "992"]


def test_a_census_that_could_not_count_its_values_claims_no_gap_between_its_ends():
    ends = dict.fromkeys([*range(50), *range(950, 1000)], 2)
    census = replace(counts(ends, limit=999), distinct=None)
    assert "many different ones, from 0 to 999" in words(changed(census=census))
    assert all("to" not in bar.label for bar in census_bars(census, 999)[0])


def test_a_large_mask_is_drawn_whole_and_keeps_a_single_bad_pixel():
    masks = torch.zeros(2, 301, 500, dtype=torch.long)
    masks[1, :, 250:], masks[1, 3, 5], masks[1, 300, 499] = 2, 38, 75
    picture = value_summary.picture("masks", masks, masks > 2, (1, 3, 5))
    assert (picture.caption, picture.stride, picture.bad) == ("masks[1]", 8, ((0, 0), (37, 62)))
    regions = Window(picture).regions()
    assert [each.value for each in regions] == ["0", "2", "38", "75"]
    assert len({each.colour for each in regions}) == 4
    assert "75 (bad)" in views.render(changed(picture=picture), "html")


def test_an_image_is_drawn_only_without_redaction():
    images = torch.arange(1600.0).view(1, 1, 40, 40) % 256
    picture = value_summary.picture("target", images, images > 1, (0, 0, 0, 2))
    report = changed(picture=picture, limit=None, valid_min=0, value=2.0)
    assert 'class="ct-heat"' in views.render(report, "html", redact=False)
    page = views.render(report, "html")
    assert 'class="ct-heat"' not in page and "could show your data" in page


@pytest.mark.parametrize("format", SHARED)
@pytest.mark.parametrize("last", [299, None])
def test_rows_that_are_cut_from_a_long_list_do_not_pass_for_unnumbered_ones(format, last):
    bad = tuple(map(BadSample, [*range(299), last]))
    loader = AuditLoader("train", samples=tuple(range(299)), checked=900, bad=bad)
    text = views.render(Report(source="scan", audit=Audit(loaders=(loader,))), format)
    assert ("those with no number" in text) == (last is None)
    assert "And 100 more" in text
