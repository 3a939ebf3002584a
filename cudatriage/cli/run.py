"""`cudatriage run`: rerun a command with the probe."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cudatriage.api.read_logs import log_files, read_logs
from cudatriage.api.run_job import Request
from cudatriage.cli.job_command import (
    NO_INTERSPERSED,
    job_command,
    job_options,
    positive,
    resume_option,
    run_and_report,
)
from cudatriage.cli.output import Output
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.supervisor import Limits


def run_options(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the options of `run`. The command receives the request that they make, and `output`."""

    @job_options
    @click.option(
        "--log",
        type=click.Path(path_type=Path),
        metavar="CRASH.log",
        help="The log of the original crash, to tell whether the same failure came back.",
    )
    @click.option("--timeout", type=positive, metavar="S", help="End an attempt after S seconds.")
    @click.option(
        "--grace",
        type=positive,
        default=Limits.grace,
        show_default=True,
        metavar="S",
        help="Seconds between TERM and KILL, for the job to save a checkpoint.",
    )
    @click.option(
        "--max-memory",
        type=positive,
        metavar="GB",
        help="End a CPU attempt that takes more than this.",
    )
    @click.option(
        "--trace",
        type=click.Choice(["auto", "always", "never"]),
        default="auto",
        help="Run again to find where the bad value came from. auto: only if that is quick.",
    )
    @resume_option
    @job_command
    @functools.wraps(command)
    def with_request(
        request: Request,
        output: Output,
        settings: Settings,
        log: Path | None,
        timeout: float | None,
        grace: float,
        max_memory: float | None,
        trace: str,
        resume: bool,
        **rest: Any,
    ) -> int:
        logs = [log] if log else []
        output.check(logs)
        request = dataclasses.replace(
            request,
            settings=dataclasses.replace(settings, resume=resume, first_trace=trace != "never"),
            limits=Limits(timeout, grace, int(max_memory * 2**30) if max_memory else None),
            trace=trace,
            original=read_logs(logs, request.database) if log else None,
            crash_logs=log_files(logs),
        )
        return command(request, output, **rest)

    return with_request


@click.command("run", context_settings=NO_INTERSPERSED)
@run_options
def command(request: Request, output: Output) -> int:
    """Rerun COMMAND, unedited, and find the exact element that trips the assert.

    \b
    Examples:
      cudatriage run -- python train.py
      cudatriage run --log crash.log -o report.html -- torchrun --nproc-per-node 4 train.py
    """
    return run_and_report(request, output)
