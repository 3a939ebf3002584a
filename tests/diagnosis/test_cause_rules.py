"""A team's own cause rules, on a pinpoint and on a log."""

import json
import re

import pytest

from cudatriage import TriageError
from cudatriage.api.read_logs import read_logs
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.causes.terms import FACT_NAMES, TERM_NAMES
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.probe.protocol.records import Finding
from tests.logs.crashes import CRASH, assertion
from tests.support import ROOT, cudatriage, run_script

MANUAL = (ROOT / "docs/causes.md").read_text(encoding="utf-8")
TEAM = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]


def team(tmp_path, text=TEAM):
    (tmp_path / "team").mkdir()
    (tmp_path / "team/rules.toml").write_text(text)
    return tmp_path / "team"


def report_on(value, folder):
    pinpoint = Pinpoint("cross_entropy", "target", index=(1,), value=value, limit=5)
    return explain(Finding("class-target", pinpoint), signature_files.load([folder]))


def test_a_teams_rule_leads_a_real_pinpoint(tmp_path):
    source = """
        import torch
        labels = torch.tensor([0, 99]).cuda()
        torch.nn.functional.cross_entropy(torch.zeros(2, 5).cuda(), labels)
    """
    _, report = run_script(tmp_path, source, "--trace", "never", "--signatures", team(tmp_path))
    first = report["events"][0]["causes"][0]
    assert first["summary"].startswith("labels[1] is 99, which our annotation tool writes")
    assert report["next_step"]["text"] == "Export the dataset again with --reviewed-only."


def test_another_value_gets_the_built_in_advice(tmp_path):
    assert "find out what 98 means" in report_on(98, team(tmp_path)).next_step.text


def test_a_rule_for_logs_goes_before_the_signatures_own_causes(tmp_path):
    text = TEAM.replace('when = "value == 99"', 'sources = ["log"]\nwhen = "first_epoch"')
    (tmp_path / "job.log").write_text(CRASH)
    database = signature_files.load([team(tmp_path, text.replace('"value", "delivered"', ""))])
    causes = read_logs([tmp_path / "job.log"], database).events[0].causes
    assert [cause.id for cause in causes] == ["bad-data", "label-range", "vocab-mismatch"]
    assert "--reviewed-only" in causes[0].fix


def test_a_rule_that_would_print_an_unknown_fact_does_not_apply(tmp_path):
    folder = team(tmp_path, TEAM.replace("{{ element }}", "{{ sample_path }}"))
    assert "find out what 99 means" in report_on(99, folder).next_step.text


@pytest.mark.parametrize("when", ["value / 0", "names.__class__.__mro__[1]"])
def test_a_rule_that_fails_or_leaves_the_sandbox_costs_only_itself(tmp_path, when):
    report = report_on(99, team(tmp_path, TEAM.replace("value == 99", when)))
    assert "find out what 99 means" in report.next_step.text
    assert "unreviewed-frame failed and was skipped" in report.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "printed"),
    [
        ("", "", "0 signatures, 1 cause rules, 2 examples, 0 failed"),
        ("value == 99", "value >= 98", "unreviewed-frame applies to its near miss"),
        ("value == 99", "value == 7", "unreviewed-frame misses its match"),
    ],
)
def test_check_tries_both_examples(tmp_path, old, new, printed):
    done = cudatriage("signatures", "check", team(tmp_path, TEAM.replace(old, new)))
    assert (printed in done.stdout, done.returncode) == (True, int(bool(old)))


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("value == 99", "valeu == 99", "no fact or term 'valeu'"),
        ("value == 99", "value ==", "not valid"),
        ("{{ element }}", "{{ elemnt }}", "no fact or term 'elemnt'"),
        ("{ value = 98 }", "{ valeu = 98 }", "there is no fact 'valeu'"),
        (
            'clues = ["value", "delivered"]',
            'overrides = ["no-such-rule"]',
            "no rule 'no-such-rule'",
        ),
        (
            'clues = ["value", "delivered"]',
            'overrides = ["unreviewed-frame"]',
            "override each other",
        ),
        ('["class-target"]', '["labels"]', "families: Invalid enum value"),
    ],
)
def test_a_broken_rule_is_refused_with_its_line(tmp_path, good, bad, complaint):
    line = TEAM[: TEAM.index(good)].count("\n") + 1
    with pytest.raises(TriageError, match=rf"rules\.toml:{line}: .*{complaint}"):
        signature_files.load([team(tmp_path, TEAM.replace(good, bad))])


def test_the_built_in_rules_pass_the_checks_that_a_teams_must():
    loaded = signature_files.load([signature_files.BUILT_IN])
    assert loaded.rules == signature_files.load().rules


def test_the_manual_names_only_facts_and_terms_that_exist():
    rows = [row for row in MANUAL.partition("## Facts")[2].splitlines() if row.startswith("|")]
    named = set(re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in rows)))
    assert "value" in named and named <= FACT_NAMES | TERM_NAMES


def test_a_teams_term_takes_the_place_of_a_built_in_one_in_the_built_in_rules(tmp_path):
    folder = team(tmp_path, 'format = 1\n[terms]\nis_marker = "is_marker or value == 98"')
    assert "98 usually marks what to ignore" in report_on(98, folder).events[0].causes[0].summary


def test_a_stored_signature_file_of_format_1_opens_whole():
    log = "pruned 9 points\n" + assertion(condition="radius > 0", kernel="splat.cu:57: kernel")
    folder = ROOT / "tests/fixtures/signatures-format-1"
    done = cudatriage("--format", "json", "--signatures", folder, stdin=log)
    (cause,) = json.loads(done.stdout)["events"][0]["causes"]
    assert cause["fix"] == "Apply {{ the pruning mask }} to the radii too."
    assert "pruned 9 points" in cause["evidence"][0]


def test_a_file_of_format_1_may_still_name_all_that_was_ever_built_in():
    """Whatever is removed must be listed as retired in migrations.py."""
    database = signature_files.load([ROOT / "tests/fixtures/signatures-format-1-names"])
    assert {"value", "torch-1-8"} <= set(database.rules[0].clues) <= database.clues.keys()
