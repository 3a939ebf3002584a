"""What came of `fix`, in every view and in what is shared."""

from dataclasses import replace

import pytest

from cudatriage import shell, views
from cudatriage.report import Cause, NextStep
from tests.views import reports

SHARED = ["html", "markdown"]


def held(**changes):
    return replace(reports.HELD, fix=replace(reports.HELD.fix, **changes))


@pytest.mark.parametrize("format", ["text", *SHARED])
def test_a_fix_reads_as_outcome_diff_evidence_and_then_the_crash(format):
    text = views.render(reports.HELD, format).rpartition("<main")[2].partition("<textarea")[0]
    order = ["and held", "+species: 7", "git apply", "none is dropped", "0 would become -1"]
    order += ["checkpoint", "A label is 5"]
    places = [text.index(each) for each in order]
    assert places == sorted(places)
    assert text.count("Raise species") == 1


def test_a_declined_fix_asks_its_question_once_and_does_not_look_like_success():
    assert views.render(reports.DAMAGED_MASK, "text").count("what that file should hold") == 1
    assert "**For you to decide:** Export" in views.render(reports.DAMAGED_MASK, "markdown")
    looks = {"held": reports.HELD, "open": reports.DAMAGED_MASK, "untried": reports.TOO_FEW}
    for look, report in looks.items():
        assert f'ct-next ct-{look}"' in views.render(report, "html")


def test_a_note_follows_the_fix():
    text = views.render(replace(reports.TOO_FEW, notes=("A file was undone.",)), "text")
    assert text.index("Raise species") < text.index("Note: A file was undone.")


@pytest.mark.parametrize("format", SHARED)
def test_a_further_fault_is_shown_without_its_data(format):
    later = Cause("bad-data", "One record is bad.", fix="Mend w9.png.", quoted_data=("w9.png",))
    report = held(outcome="declined", patch=None, next_cause=later)
    report = replace(report, next_step=NextStep(later.fix, gives_fix=True))
    assert "w9.png" in views.render(report, format, redact=False)
    text = views.render(report, format)
    assert "One record is bad." in text and "w9.png" not in text


@pytest.mark.parametrize("format", SHARED)
def test_a_shared_diff_has_no_context_and_no_secret(format):
    patch = reports.HELD.fix.patch.replace("species: 5", "species: 5  # api_key=heron-desk")
    for private in ("otter-lamp", "heron-desk"):
        assert private in views.render(held(patch=patch), format, redact=False)
        assert private not in views.render(held(patch=patch), format)
    assert "@@ line 6 @@" in views.render(held(patch=patch), format)


@pytest.mark.parametrize("format", SHARED)
def test_a_new_command_is_shared_without_its_secrets(format):
    command = ("python", "train.py", "--kinds", "7", "-p", "owl", "--password", "it's mine")
    step = NextStep("Start the job with this command:", shell.join(command), True)
    text = views.render(replace(held(patch=None, command=command), next_step=step), format)
    assert "--kinds 7" in text and " owl" not in text and "mine" not in text


def test_a_diff_stays_text():
    report = held(patch="+a = '\x1b]0;title\x07'\n+```\n+<img src=x>\n")
    assert "+a = '\\x1b]0;title\\x07'" in views.render(report, "text")
    assert "````diff\n+a" in views.render(report, "markdown", redact=False)
    assert "<img" not in views.render(report, "html")
