"""The manual's examples run, its commands and options exist, and its links work.

This is what keeps a program that follows the manual working. The examples on saved reports are
run in views/test_manual.py, and those on signatures and cause rules in diagnosis/.
"""

import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest

from cudatriage.cli import cli
from tests.support import ROOT, cudatriage, environment, write_script

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The commands that need no job or log of the reader's own, each with the output shown under it.
RUNNABLE = re.compile(
    r"```sh\n(cudatriage .*(?:examples/|sample_logs/|capsule-).*)\n```\n(?:```\n((?s:.*?))```)?"
)
# A command starts a line or a piece of code, or follows `$(` or a pipe.
COMMAND = re.compile(r"(?:^|\$\(|\| )cudatriage ([^|>)#\n]+)", re.MULTILINE)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def expanded(word, folder):
    """What a shell makes of the word."""
    return sorted(folder.glob(word)) if "*" in word else [word]


@pytest.mark.parametrize(
    "pages",
    [
        ("README.md", "docs/pinpoint.md"),  # the second replays the capsule of the first
        ("docs/logs.md",),
        ("docs/scan.md",),
        ("docs/watch.md",),
    ],
    ids=" ".join,
)
def test_commands_print_what_the_page_shows(tmp_path, pages):
    for folder in ("examples", "sample_logs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for page in pages:
        examples = RUNNABLE.findall(text_of(page))
        assert examples, page
        for command, shown in examples:
            words = [each for word in shlex.split(command) for each in expanded(word, tmp_path)]
            done = cudatriage(*words[1:], cwd=tmp_path, env={"COLUMNS": "100"})
            printed = done.stdout + done.stderr
            assert done.returncode == int(" fix " not in command), printed
            if not shown:
                assert "is -1, but cross_entropy needs 0 to 9" in printed
            assert set(shown.splitlines()) - {*printed.splitlines(), "  ..."} == set()


def run_python(folder, source):
    command = [sys.executable, write_script(folder, source)]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_python_page_runs_from_top_to_bottom(tmp_path):
    examples = "\n".join(blocks("docs/python.md", "python"))
    # An example whose guard let the op through would otherwise skip its own asserts.
    examples = re.sub(
        r"^(except .*\n(?:    .*\n)+)", r"\1else:\n    assert 0\n", examples, flags=re.M
    )
    assert "0 to 9" in run_python(tmp_path, examples)


def test_the_ray_example_hands_over_the_variables(tmp_path):
    """Ray itself is slow to start, so it is left to the tests in cluster/."""
    (example,) = blocks("docs/clusters.md", "python")
    write_script(tmp_path, "def init(runtime_env): print(runtime_env['env_vars'])", "ray.py")
    printed = run_python(tmp_path, example.replace("/shared", tmp_path.as_posix()))
    assert f"'PYTHONPATH': '{tmp_path / 'triage'}" in printed


def subcommand(name):
    return cli.get_command(click.Context(cli), name)


def commands_on(page):
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    code = [*blocks(page, "sh"), *re.findall(r"`([^`]+)`", prose)]
    return [shlex.split(words) for words in COMMAND.findall("\n".join(code))]


def test_every_command_in_the_manual_is_accepted():
    commands = [words for page in PAGES for words in commands_on(page)]
    assert len(commands) > 20
    for words in commands:
        name, *arguments = words if subcommand(words[0]) else ["read", *words]
        subcommand(name).make_context(name, arguments)  # raises on an unknown option or choice


@pytest.mark.parametrize("name", ["read", "run", "fix", "scan", "watch", "env", "replay"])
def test_the_reference_has_each_option_of_a_command_and_no_other(name):
    page = text_of("docs/reference/commands.md")
    shared, _, table = page.partition("## Options")[2].partition("\n| Option |")
    rows = re.findall(r"^\| (`--.*?) \| (.*?) \|", table, re.MULTILINE)
    listed = [options for options, users in rows if name in users.split(", ")]
    if name != "env":  # it prints no report
        listed.append(shared)
    real = {option for each in subcommand(name).params for option in each.opts if "--" in option}
    assert set(re.findall(r"--[\w-]+", " ".join(listed))) == real


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    """Each link to a file of the project, as the file and the anchor in it."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text_of(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for linked, anchor in links(page):
        assert linked.exists()
        assert not anchor or anchor in anchors(linked), linked


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {linked for linked, _ in links(readme)}
