"""What the fork server does once, so that no fork has to."""

import importlib

from cudatriage import cli, triage, views
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.causes.engine import example_engine
from tests.support import ROOT

for name in cli.COMMANDS:
    importlib.import_module(f"cudatriage.cli.{name}")
for name in ("cudatriage.probe.sessions.run_session", "tests.probe.jobs"):
    importlib.import_module(name)

# These compile the templates of the page that each command saves, and those of the cause rules.
views.render(triage(ROOT / "sample_logs/synthetic-class-target.log"), "html")
for rule in signature_files.load().rules:
    if "run" in rule.sources:
        example_engine(rule, rule.match, signature_files.load()).ranked()
