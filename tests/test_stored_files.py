"""What release 767351b wrote still opens, whole. Never regenerate these files."""

import json
import shutil

import pytest

from cudatriage import Report, triage, views
from tests.support import ROOT, cudatriage
from tests.views.test_json import leaves

STORED = ROOT / "tests/fixtures/release-767351b"


@pytest.mark.parametrize(("given", "saved"), [("scan.json",) * 2, ("run", "run/report.json")])
def test_every_field_of_a_report_is_kept(given, saved):
    stored, read = json.loads((STORED / saved).read_bytes()), triage(STORED / given).to_dict()
    read["run_dir"] = stored["run_dir"]  # the folder has moved
    assert dict(leaves(stored)).items() <= dict(leaves(json.loads(json.dumps(read)))).items()


def test_a_run_folder_is_read_from_its_records(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run", ignore=shutil.ignore_patterns("report.json"))
    report = triage(tmp_path / "run")
    found = report.pinpoint
    assert (found.value, found.sample, found.origin.op) == (-1, 58, "sub")
    assert "remove the subtraction" in report.next_step.text
    assert [(each.path, each.outcome) for each in report.files] == [
        ("/srv/job/scores.txt", "undone")
    ]


def test_a_capsule_replays():
    (capsule,) = (STORED / "run").glob("*.pt")
    found = json.loads(cudatriage("replay", capsule, "--format", "json").stdout)["pinpoint"]
    assert (found["op"], found["value"], found["limit"]) == ("cross_entropy", -1, 10)


def test_a_teams_rules_pass_their_check():
    done = cudatriage("signatures", "check", STORED / "team")
    assert "1 cause rules, 2 examples, 0 failed" in done.stdout


def test_an_audit_with_only_sample_numbers_fills_the_list():
    report = Report.from_json('{"schema_version": 1, "audit": {"samples": [4, 9]}}')
    assert [row.split(",")[1] for row in views.render(report, "csv").splitlines()[1:]] == ["4", "9"]
