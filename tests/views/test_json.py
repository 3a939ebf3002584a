"""The schema, the manual's list of fields and old saved reports, all held to the report's types."""

import dataclasses
import json
import re

import pytest
from jsonschema import Draft202012Validator

from cudatriage import triage, views
from cudatriage.report import Report
from tests.support import ROOT, cudatriage, run_script
from tests.views import reports, schema

SCHEMA = json.loads(schema.SAVED.read_text(encoding="utf-8"))
VALIDATOR = Draft202012Validator(SCHEMA)
MANUAL = (ROOT / "docs" / "reference" / "json.md").read_text(encoding="utf-8")
FORMAT_1 = ROOT / "tests" / "fixtures" / "report-format-1.json"


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key))
    else:
        yield path, value


def test_the_schema_follows_the_types():
    Draft202012Validator.check_schema(SCHEMA)
    assert schema.derive() == SCHEMA, "run: python -m tests.views.schema"


def names_in(text):
    return set(re.findall(r"`([a-z_-]+)`", text))


@pytest.mark.parametrize("record", ["Report", "Pinpoint"])
def test_the_manual_explains_every_field_of_the_main_records(record):
    assert set(SCHEMA["$defs"].get(record, SCHEMA)["properties"]) - names_in(MANUAL) == set()


@pytest.mark.parametrize(
    ("record", "field"),
    [("Event", "family"), ("Event", "role"), ("Cause", "id"), ("Rank", "state")],
)
def test_the_manual_lists_every_word_that_programs_match_on(record, field):
    checked_families = (ROOT / "docs" / "reference" / "checks.md").read_text(encoding="utf-8")
    words = SCHEMA["$defs"][record]["properties"][field]["enum"]
    assert set(words) - names_in(MANUAL + checked_families) == set()


def test_the_manual_names_no_field_that_is_gone():
    fields = {name for name in names_in(MANUAL.partition("## The CSV")[0]) if "_" in name}
    assert len(fields) > 10
    assert {name for name in fields if f'"{name}"' not in json.dumps(SCHEMA)} == set()


@pytest.mark.parametrize("report", [*reports.EXAMPLES.values(), reports.filled("x")])
def test_made_up_reports_are_valid(report):
    VALIDATOR.validate(json.loads(views.render(report, "json")))


@pytest.mark.parametrize(
    ("field", "wrong"), [("value", "NaN"), ("index", [1.5]), ("site", {"file": "a.py"})]
)
def test_a_wrong_field_is_invalid(field, wrong):
    data = reports.PINPOINT.to_dict()
    data["pinpoint"][field] = wrong
    assert not VALIDATOR.is_valid(data)


def test_the_reports_of_the_sample_logs_are_valid():
    logs = sorted((ROOT / "sample_logs").glob("*.log"))
    assert logs
    for log in logs:
        VALIDATOR.validate(triage(log).to_dict())


def test_a_real_rerun_is_valid_and_its_page_can_be_made_again(tmp_path):
    source = """
        import torch
        labels = torch.tensor([2, 0, 1]).cuda() - 1
        torch.nn.functional.cross_entropy(torch.zeros(3, 4).cuda(), labels)
    """
    _, data = run_script(tmp_path, source, "-o", "first.html", "--trace", "never")
    VALIDATOR.validate(data)
    cudatriage("report.json", "-o", "again.html", cwd=tmp_path)
    page = (tmp_path / "first.html").read_bytes()
    assert b"labels[1] = -1" in page
    assert (tmp_path / "again.html").read_bytes() == page


def test_a_stored_report_of_format_1_opens_whole():
    """Never regenerate this file: it stands for the reports that people have kept."""
    stored = json.loads(FORMAT_1.read_bytes())
    VALIDATOR.validate(stored)
    done = cudatriage(FORMAT_1, "--format", "json")
    assert done.returncode == 1
    assert dict(leaves(stored)).items() <= dict(leaves(json.loads(done.stdout))).items()
    report = Report.from_json(FORMAT_1.read_bytes())
    for format in ("text", "markdown", "html"):
        assert "input[2, 5, 7] = NaN" in views.render(report, format)


def test_a_saved_report_opens_again_at_any_size(tmp_path):
    report = dataclasses.replace(reports.PINPOINT, notes=("a long note " * 2_000_000,))
    (tmp_path / "report.json").write_text(report.to_json())
    assert triage(tmp_path / "report.json") == report
