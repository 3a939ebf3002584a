"""What `run`, `scan` and `watch` share: starting the job, and delivering its report."""

import contextlib
import os
import sys
from pathlib import Path

import click

from cudatriage import views
from cudatriage.api.run_job import Request, join, rerun
from cudatriage.cli.output import Output
from cudatriage.errors import TriageError
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.attempt_files import spare_files
from cudatriage.runner.command import check_command

NO_INTERSPERSED = {"allow_interspersed_args": False}
job_argument = click.argument("job", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
run_dir_option = click.option(
    "--run-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where to keep the records and the report. Default: .cudatriage/TIME.",
)


def check_job(job: tuple[str, ...], output: Output, *inputs: Path) -> None:
    _open_standard_streams()
    check_command(job)
    output.check([*(Path(word.rpartition("=")[2]) for word in job), *inputs])


def run_and_report(request: Request, output: Output) -> int:
    outer = Settings.inherited()
    if outer is not None and outer.supervised:
        _say(f"Joining the run in {outer.run_dir}, whose options apply.")
        report, status = join(request.command, outer, request.database)
        spare_files(outer, output.files)
        output.save(report)
        return status
    for report, status in rerun(request, _say):  # noqa: B007
        with contextlib.suppress(TriageError):  # said once, below
            output.save(report)
    with contextlib.suppress(OSError):  # a lost standard error must not hide the job's status
        output.deliver(report, to_stderr=True)
    return status


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"cudatriage: {views.printable(text)}", err=True)


def _open_standard_streams() -> None:
    """A closed one would be taken by the next file that we open, and get the job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
