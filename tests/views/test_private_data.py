"""What is shared holds none of the user's data, and the private list holds all of it as text."""

import csv
import dataclasses

import pytest

from cudatriage import views
from cudatriage.probe.protocol.pinpoint import SampleSource
from cudatriage.probe.protocol.scan_results import BadSample
from cudatriage.report import Audit, AuditLoader, Report
from tests.rerun.jobs import SHIFTED_LABEL
from tests.scan.jobs import scan
from tests.support import run_script
from tests.views import reports

SHARED = ["html", "markdown"]


def test_a_real_scan_shares_no_cell_or_file_name(tmp_path):
    source = """
        import pandas
        frame = pandas.read_csv("visits.csv", dtype=str)
        class Visits(Dataset):
            def __len__(self): return len(frame)
            def __getitem__(self, at):
                row = frame.iloc[at]
                open(row.scan_file).close()
                return torch.ones(2), int(row.grade)
        net = nn.Linear(2, 3)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for x, y in DataLoader(Visits(), 4):
            F.cross_entropy(net(x), y).backward(); optimizer.step()
    """
    grades = {30: "7", 35: "moved to ward nine"}
    rows = [f"owl{n}pine.png,{grades.get(n, n % 3)}" for n in range(40)]
    (tmp_path / "visits.csv").write_text("\n".join(["scan_file,grade", *rows]))
    for n in range(40):
        (tmp_path / f"owl{n}pine.png").touch()
    _, report = scan(tmp_path, source, "-o", "a.html", "-o", "a.md", "-o", "a.csv")
    assert report["audit"]["samples"] == [30, 35]
    private = ["ward nine", "owl30pine"]
    assert [each for each in private if each in (tmp_path / "a.csv").read_text()] == private
    for name in ("a.html", "a.md"):
        assert [each for each in private if each in (tmp_path / name).read_text()] == []


@pytest.mark.parametrize("format", SHARED)
def test_id_columns_stay_private_and_the_rows_place_does_not(format):
    source = SampleSource(entries=('raw["train"][7]',), ids={"member_id": "member-3077"})
    loader = AuditLoader("train", samples=(7,), bad=(BadSample(7, source=source),))
    pinpoint = dataclasses.replace(reports.PINPOINT.pinpoint, source=source)
    report = dataclasses.replace(
        reports.PINPOINT, pinpoint=pinpoint, audit=Audit(loaders=(loader,))
    )
    text = views.render(report, format)
    assert "member-3077" in views.render(report, format, redact=False)
    assert "member-3077" not in text and "[7]" in text


@pytest.mark.parametrize("format", SHARED)
def test_an_option_that_does_not_say_what_it_takes_keeps_only_a_number_or_a_path(format):
    command = ("train.py", "--pw", "otter-lamp", "-p", "heron-desk", "-b", "64", "-d", "data/a")
    text = views.render(dataclasses.replace(reports.PINPOINT, command=command), format)
    assert "otter" not in text and "heron" not in text
    assert "-b 64 -d data/a" in text


@pytest.mark.parametrize(("cell", "written"), [("a;=3+3;.png", "a;'=3+3;.png"), ("007", "'007")])
def test_a_cell_stays_text_in_a_spreadsheet(cell, written):
    loader = AuditLoader("train", bad=(BadSample(1, source=SampleSource((cell,))),))
    text = views.render(Report(audit=Audit(loaders=(loader,))), "csv")
    assert next(csv.DictReader(text.splitlines()))["file"] == written


def test_keep_going_lists_its_samples_as_a_scan_does(tmp_path):
    run_script(tmp_path, SHIFTED_LABEL, "--keep-going", "-o", "bad.csv")
    (row,) = csv.DictReader((tmp_path / "bad.csv").read_text("utf-8-sig").splitlines())
    assert (row["sample"], row["value"], row["op"]) == ("13", "-1", "cross_entropy")
