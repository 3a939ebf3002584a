"""Runs a script under the probe in a process of its own, without paying to import torch again."""

import json
import multiprocessing
import os
import runpy
import sys
import traceback
from dataclasses import dataclass

from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.from_runs.audit_totals import audit_totals
from cudatriage.diagnosis.from_runs.finding_report import explain
from cudatriage.probe.protocol.records import AuditIncrement, Finding, record_line
from cudatriage.report import from_plain
from tests.fork_server import server
from tests.support import write_script

PRELUDE = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
torch.manual_seed(0)
"""


@dataclass
class Job:
    script: object
    records: list

    def all(self, kind):
        return [line["fields"] for line in self.records if line["kind"] == kind]

    @property
    def finding(self):
        assert self.all("finding"), self.records
        return from_plain(Finding, (self.all("surveyed-finding") or self.all("finding"))[0])

    @property
    def pinpoint(self):
        return self.finding.pinpoint

    @property
    def cause(self):
        return explain(self.finding, signature_files.load()).events[0].causes[0]

    @property
    def audit(self):
        return audit_totals([from_plain(AuditIncrement, each) for each in self.all("audit")])

    def line(self, marker):
        """The number of the script's line that ends in `# marker`."""
        lines = self.script.read_text().splitlines()
        return next(n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))


def probe(folder, source, *, env=None, expect_note=None, raises=False, **settings):
    script = write_script(folder, source)
    script.write_text(PRELUDE + script.read_text())
    job = probe_file(script, env, **settings)
    assert bool(job.all("exception")) == raises, job.all("exception")
    assert [note["text"].partition(":")[0] for note in job.all("note")] == [expect_note] * bool(
        expect_note
    ), job.all("note")
    return job


def trace(folder, source, **settings):
    """An attempt with no tracing, then a traced one from the step that it names."""
    start = probe(folder, source, first_trace=False).finding.trace_from
    assert start is not None
    return probe(folder, source, trace_from=start, **settings)


def traced(folder, source, **settings):
    """One attempt, traced from its start."""
    return probe(folder, source, trace_from=0, **settings)


def probe_file(script, env=None, python=sys.executable, **settings):
    records = script.with_suffix(".jsonl")
    records.write_text("")
    server(python).call(_child, script, records, env or {}, settings)
    return Job(script, [json.loads(line) for line in records.read_text().splitlines()])


def _child(script, records, env, settings):
    from cudatriage.probe.device_assert import DeviceAssertError
    from cudatriage.probe.protocol import debug_log
    from cudatriage.probe.protocol.records import Uncaught
    from cudatriage.probe.protocol.settings import Settings
    from cudatriage.probe.sessions.run_session import RunSession
    from cudatriage.probe.sessions.session import JobProcess

    def emit(record):
        with records.open("ab") as out:
            out.write(record_line(record))

    os.environ.update(env)
    sys.argv = [str(script)]
    multiprocessing.set_start_method("fork")
    debug_log.write_to(str(script.parent))
    process = JobProcess(Settings(str(script.parent), **settings), emit, True, lambda tensor: True)
    session = RunSession(process)
    session.start()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except DeviceAssertError:
        pass
    except Exception as error:
        session.explain(error)
        emit(Uncaught(repr(error), traceback.format_exc()))
    if session.auditor:
        session.auditor.flush()
