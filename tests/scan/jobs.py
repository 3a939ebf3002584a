"""Runs `cudatriage scan` on a script."""

import json
import sys
import textwrap

from tests.probe.jobs import PRELUDE
from tests.support import cudatriage, write_script


def scan(folder, source, *options, launcher=(sys.executable,), env=None, fresh=False):
    write_script(folder, PRELUDE + textwrap.dedent(source))
    arguments = ("scan", "-o", "report.json", *options, "--", *launcher, "train.py")
    done = cudatriage(*arguments, cwd=folder, env=env, fresh=fresh)
    report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    assert [text for text in report["warnings"] if "scan failed" in text] == [], done.stderr
    return done, report


def listed(report):
    return [loader["samples"] for loader in report["audit"]["loaders"]]
