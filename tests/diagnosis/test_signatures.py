import ast
import json
import re

import pytest
import regex

from cudatriage import TriageError, triage
from cudatriage.api.read_logs import read_logs
from cudatriage.diagnosis import signature_files
from cudatriage.facts import log_facts
from tests.logs.crashes import CRASH, assertion
from tests.support import ROOT, cudatriage

DATABASE = signature_files.load()
# The example in the manual is the one under test.
TEAM = re.search(r"```toml\n(.*?)```", (ROOT / "docs/signatures.md").read_text(), re.DOTALL)[1]
SPLAT = assertion(condition="radius > 0", kernel="splat.cu:57: splat_kernel")


def team_folder(tmp_path, text=TEAM):
    (tmp_path / "team.toml").write_text(text)
    return tmp_path


def test_every_built_in_example_holds():
    done = cudatriage("signatures", "check")
    assert done.returncode == 0, done.stdout
    assert done.stdout.startswith(f"{len(DATABASE.signatures)} signatures, ")


@pytest.mark.parametrize("signature", DATABASE.signatures, ids=lambda signature: signature.id)
def test_every_listed_condition_is_matched_as_a_kernel_would_print_it(signature):
    file = signature.files[0].replace("*", "x").removesuffix(".x") if signature.files else "any"
    for condition in signature.conditions:
        (event,) = triage(assertion(condition=condition, kernel=f"{file}.cu:1: kernel")).events
        assert (event.signature, event.condition) == (signature.id, condition)


def test_every_pattern_compiles_and_every_clue_is_used():
    used = {name for s in DATABASE.signatures for cause in s.causes for name in cause.clues}
    used |= {name for rule in DATABASE.rules for name in rule.clues + rule.needs}
    used |= {clue.id for clue in DATABASE.clues.values() if clue.rules_out}
    used |= {name for rule in DATABASE.rules for name in re.findall(r"clue\('(.*?)'", rule.when)}
    assert used == set(DATABASE.clues)
    patterns = [p for s in DATABASE.signatures for p in (s.message, s.location, s.guilty)]
    for pattern in filter(None, patterns + [clue.pattern for clue in DATABASE.clues.values()]):
        regex.compile(pattern)


def test_every_check_is_python_or_a_known_command_and_no_fix_clamps():
    commands = re.compile(
        r"(?:[A-Z_0-9]+=\S+ )*(?:YOUR_|python|torchrun|nvidia-smi|d\w+ -|free|compute-|cudatriage)"
    )
    for cause in (cause for signature in DATABASE.signatures for cause in signature.causes):
        assert commands.match(cause.check) or ast.parse(cause.check).body
        assert "clamp" not in cause.fix.lower()


def test_an_unknown_assertion_is_collapsed_and_called_unknown():
    (event,) = triage(SPLAT * 3).events
    assert (event.family, event.signature, event.count, event.causes) == (
        "other-assert",
        None,
        3,
        (),
    )


def test_list_and_show():
    listed = cudatriage("signatures", "list").stdout.splitlines()
    assert [line.split()[0] for line in listed] == [s.id for s in DATABASE.signatures]
    shown = cudatriage("signatures", "show", "bce-input").stdout
    assert "input_val >= zero" in shown and "Cause 2 (missing-activation)" in shown
    typo = cudatriage("signatures", "show", "bce-inptu")
    assert typo.returncode == 2 and "did you mean bce-input?" in typo.stderr


def test_a_teams_signature_explains_its_kernel(tmp_path):
    folder = team_folder(tmp_path)
    assert (
        cudatriage("signatures", "check", folder).stdout == "1 signatures, 2 examples, 0 failed\n"
    )
    done = cudatriage("--format", "json", "--signatures", folder, stdin=f"pruned 9 points\n{SPLAT}")
    (event,) = json.loads(done.stdout)["events"]
    assert event["signature"] == "splat-radius"
    assert "pruned 9 points" in event["causes"][0]["evidence"][0]


def test_check_reports_an_example_that_does_not_hold(tmp_path):
    done = cudatriage(
        "signatures",
        "check",
        team_folder(tmp_path, TEAM.replace('["radius > 0"]', '["depth > 0"]')),
    )
    assert done.returncode == 1
    assert "splat-radius does not match" in done.stdout and "matches the near miss" in done.stdout


def test_a_team_can_replace_a_built_in_signature(tmp_path):
    text = """format = 1
        [[signature]]
        id = "class-target"
        like = "class-target"
        title = "Ask the data team"
        conditions = ["t >= 0 && t < n_classes"]
        matches = ["a"]
        near_misses = ["b"]"""
    (tmp_path / "job.log").write_text(CRASH)
    root = read_logs(
        [tmp_path / "job.log"], signature_files.load([team_folder(tmp_path, text)])
    ).events[0]
    assert (root.title, root.causes[0].id) == ("Ask the data team", "label-range")


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("format = 2", "format = 3", "upgrade cudatriage"),
        ('family = "other-assert"', "family = other", "Invalid value"),
        ('family = "other-assert"', 'family = "splat"', "family: Invalid enum value 'splat'"),
        ('family = "other-assert"', 'famly = "other-assert"', "unknown field `famly`"),
        ('family = "other-assert"', 'like = "nothing"', "no signature 'nothing'"),
        (
            'conditions = ["radius > 0"]',
            'conditions = "radius > 0"',
            "conditions: Expected `array`",
        ),
        ('conditions = ["radius > 0"]', 'condition_pattern = "radius ("', "not a valid pattern"),
        ('files = ["splat.cu"]', 'kernels = { "splat(" = "true" }', "not a valid pattern"),
        ('clues = ["pruned", "diverged"]', 'clues = ["omen"]', "no clue 'omen'"),
        ("weight = 3", 'weight = "3"', "weight: Expected `int`"),
    ],
)
def test_a_broken_file_is_refused_with_its_name_and_line(tmp_path, good, bad, complaint):
    line = TEAM.splitlines().index(good) + 1
    with pytest.raises(TriageError, match=rf"team\.toml:{line}: .*{complaint}"):
        signature_files.load([team_folder(tmp_path, TEAM.replace(good, bad))])


@pytest.mark.parametrize("key", ["id", "title", "conditions", "matches", "fix", "words"])
def test_a_missing_key_is_named(tmp_path, key):
    text = re.sub(rf"(?m)^({key}|files) = .*$", "", TEAM)
    with pytest.raises(TriageError, match=rf"team\.toml:\d+: .*{key}"):
        signature_files.load([team_folder(tmp_path, text)])


def test_a_pattern_that_would_hang_is_stopped(monkeypatch):
    monkeypatch.setattr(log_facts, "PATTERN_TIMEOUT", 0.05)
    with pytest.raises(TriageError, match="too slow"):
        log_facts.find(r"^(a|aa)+$", "a" * 90 + "b")
