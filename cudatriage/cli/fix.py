"""`cudatriage fix`: hand over a change that was tried and held."""

import contextlib

import click

from cudatriage.api.fix_job import fixed
from cudatriage.api.run_job import Request, rerun
from cudatriage.cli.job_command import NO_INTERSPERSED, say
from cudatriage.cli.output import Output
from cudatriage.cli.run import run_options
from cudatriage.errors import TriageError
from cudatriage.probe.protocol.settings import Settings


@click.command("fix", context_settings=NO_INTERSPERSED)
@click.option("--apply", is_flag=True, help="Write a fix that held to your files.")
@run_options
def command(request: Request, output: Output, apply: bool) -> int:
    """Rerun COMMAND, work out a change that mends its crash, and try it on copies of your files.

    \b
    Examples:
      cudatriage fix -o fix.patch -- python train.py --config leaves.yaml
      cudatriage fix --apply -- python train.py
    """
    if request.settings.keep_going:
        raise TriageError("fix stops at each fault to mend it, so leave out --keep-going")
    if Settings.inherited() is not None:
        raise TriageError("fix cannot start its trials inside another cudatriage run")
    *_, (report, status) = rerun(request, say)
    if report.events:
        prefers_files = apply or any(path.suffix.lower() == ".patch" for path in output.files)
        report = fixed(request, report, apply=apply, prefers_files=prefers_files, say=say)
    with contextlib.suppress(OSError):  # a lost standard error must not hide the status
        output.deliver(report, to_stderr=True)
    if report.fix is None:
        return int(status != 0)
    is_unapplied = apply and report.fix.patch and not report.fix.applied
    return int(report.fix.outcome != "held" or bool(is_unapplied))
