"""Many jobs and restarts in one folder, and folders that are old, torn or empty."""

import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from cudatriage import TriageError, triage
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.probe.protocol.records import (
    ChecksStarted,
    Exited,
    Finding,
    TorchImported,
    Uncaught,
)
from cudatriage.probe.protocol.settings import Settings
from cudatriage.probe.startup.recorder import Recorder
from cudatriage.runner.folder import RunFolder
from tests.rerun.jobs import LOSS_ASSERT

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def folder(tmp_path):
    return RunFolder.at(tmp_path / "shared").path


def process(folder, value=None, error=None, **variables):
    """Leaves the records of a process that had these variables, through the probe's own writer."""
    with mock.patch.dict(os.environ, {name: str(text) for name, text in variables.items()}):
        recorder = Recorder(Settings(str(folder), launch="env"))
        recorder.emit(TorchImported(device="cuda"))
        recorder.emit(ChecksStarted())
        if value is not None:
            pinpoint = Pinpoint("cross_entropy", "target", value=value, limit=5)
            recorder.emit(Finding("class-target", pinpoint))
        if error is not None:
            recorder.emit(Uncaught(error, error))
        recorder.emit(Exited())


def states(report):
    return [(rank.rank, rank.state) for rank in report.ranks]


def test_array_tasks_do_not_mix_and_each_can_be_read(folder):
    for job, value in ((11, 6), (12, 7), (13, None)):
        process(folder, value, SLURM_JOB_ID=job, CUDATRIAGE_JOB="the-submitter")
    report = triage(folder)
    assert report.pinpoint.value == 7
    assert "holds 3 runs, and this report is of job slurm-12. 1 started after" in report.warnings[0]
    assert triage(folder / "records/slurm-11").pinpoint.value == 6
    assert triage(folder / "records/slurm-13").events == ()


@pytest.mark.parametrize("count", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "UNTOLD"])
def test_restarts_do_not_mix(folder, count):
    job = {"SLURM_JOB_ID": 5, "TORCHELASTIC_RUN_ID": "r", "WORLD_SIZE": 3}
    for rank in range(3):
        process(folder, 6 if rank == 0 else None, RANK=rank, **job)
    for rank in range(2):
        process(folder, 7 if rank == 1 else None, RANK=rank, **job, **{count: 1})
    report = triage(folder)
    assert report.pinpoint.value == 7
    assert states(report) == [(1, "root"), (0, "finished"), (2, "silent")]


def test_a_second_run_in_one_allocation_is_not_the_first(folder):
    process(folder, 6, SLURM_JOB_ID=5)
    process(folder, 7, SLURM_JOB_ID=5)
    assert triage(folder).pinpoint.value == 7


def test_an_error_of_its_own_outranks_an_earlier_lost_peer(folder):
    job = {"WORLD_SIZE": 2, "MASTER_PORT": 1}
    process(folder, error="RuntimeError: Connection closed by peer", RANK=0, **job)
    process(folder, error="KeyError: 'label'", RANK=1, **job)
    report = triage(folder)
    assert (states(report), report.events) == ([(1, "root"), (0, "after-effect")], ())
    assert report.verdict.endswith("KeyError: 'label'")


def test_a_log_in_the_folder_is_read_with_its_own_job_only(folder):
    for job in (11, 12):
        process(folder, error="RuntimeError: it died", SLURM_JOB_ID=job)
    (folder / "slurm-11.out").write_text(LOSS_ASSERT)
    assert triage(folder).events == ()
    assert triage(folder / "records/slurm-11").events[0].file == "Loss.cu"


def test_an_empty_folder_never_reads_as_healthy(folder):
    assert triage(folder).verdict.startswith("No process was probed")


def test_format_1_is_still_read():
    report = triage(FORMAT_1)
    found = report.pinpoint
    assert (found.rank, found.index, found.value, found.site.line) == (1, (2,), 7, 13)
    assert states(report) == [(1, "root"), (0, "after-effect")]
    assert (report.attempts[0].steps, report.notes) == (2, ())


@pytest.mark.parametrize(("marker", "words"), [('{"format": 2}', "upgrade"), ("{", "damaged")])
def test_a_newer_or_damaged_folder_is_refused(folder, marker, words):
    (folder / "cudatriage.json").write_text(marker)
    with pytest.raises(TriageError, match=words):
        triage(folder)


def test_a_record_torn_anywhere_is_skipped_with_a_note(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    path = next(path for path in folder.rglob("*.jsonl") if b'"finding"' in path.read_bytes())
    whole, chance = path.read_bytes(), random.Random(0)
    finding_ends = whole.index(b"\n", whole.index(b'"finding"'))
    for _ in range(40):
        cut = chance.randrange(1, len(whole))
        if b"\n" not in whole[cut - 1 : cut + 1]:
            path.write_bytes(whole[:cut] + chance.choice([b"", b"\0" * 9]))
            report = triage(folder)
            assert f"Skipped 1 torn record, in {path.name}." in report.notes
            assert (report.pinpoint is not None) == (cut > finding_ends)
