"""What the fork server does once, so that no fork has to."""

import importlib

from cudatriage import triage, views
from tests.support import ROOT

for name in ("run", "scan", "watch", "replay"):
    importlib.import_module(f"cudatriage.cli.{name}")
for name in ("cudatriage.probe.sessions.run_session", "tests.probe.jobs"):
    importlib.import_module(name)

# This loads the signatures, and compiles the templates of the page that each command saves.
views.render(triage(ROOT / "sample_logs/synthetic-class-target.log"), "html")
