"""What the fork server does once, so that no fork has to."""

import dataclasses
import functools
import importlib

# Each job imports its own copy of the probe, and a third of that is compiling the methods of its
# dataclasses. Their text is the same in ours, which is imported below, so the code can be kept.
compiled = functools.cache(lambda text: compile(text, "<string>", "exec"))
dataclasses.exec = lambda text, *namespaces: exec(compiled(text), *namespaces)

from cudatriage import cli, triage, views  # noqa: E402
from cudatriage.diagnosis import signature_files  # noqa: E402
from cudatriage.diagnosis.causes.engine import example_engine  # noqa: E402
from tests.support import ROOT  # noqa: E402

for name in cli.COMMANDS:
    importlib.import_module(f"cudatriage.cli.{name}")
for name in ("run", "scan", "watch"):
    importlib.import_module(f"cudatriage.probe.sessions.{name}_session")
importlib.import_module("tests.probe.jobs")

# These compile the templates of the page that each command saves, and those of the cause rules.
views.render(triage(ROOT / "sample_logs/synthetic-class-target.log"), "html")
for rule in signature_files.load().rules:
    if "run" in rule.sources:
        example_engine(rule, rule.match, signature_files.load()).ranked()
