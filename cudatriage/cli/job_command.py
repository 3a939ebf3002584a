"""What the commands for a job share: their options, starting the job, and giving its report."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from cudatriage import views
from cudatriage.api.run_job import Request, join, rerun
from cudatriage.cli.output import Output, output_options
from cudatriage.diagnosis import signature_files
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.attempt_files import spare_files
from cudatriage.runner.command import check_command
from cudatriage.runner.supervisor import Limits

NO_INTERSPERSED = {"allow_interspersed_args": False}
job_argument = click.argument("job", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
run_dir_option = click.option(
    "--run-dir",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where to keep the records and the report. Default: .cudatriage/TIME.",
)

device_option = click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "cpu"]),
    default="auto",
    help="Where the job runs. auto: on the GPU if the job sees one, else on the CPU.",
)
resume_option = click.option(
    "--resume", is_flag=True, help="Start a Trainer or Lightning job from its newest checkpoint."
)


def positive(text: str) -> float:
    """An option's type. click's own range would let "nan" through."""
    number = float(text)
    if not 0 < number < math.inf:
        raise ValueError(f"{text} is not a number above 0")
    return number


def job_options(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the options that `run` and `env` share; the command receives them as `settings`."""

    @device_option
    @click.option(
        "--stall",
        type=positive,
        metavar="S",
        help="End the job once a thread has sat in DataParallel or a collective for S seconds.",
    )
    @click.option(
        "--max-steps", type=click.IntRange(1), metavar="N", help="Stop after N optimizer steps."
    )
    @click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        metavar="N",
        help="Seed for the randomness that the job leaves open. Default: a new one, recorded.",
    )
    @click.option("--no-blocking", is_flag=True, help="Leave kernel launches asynchronous.")
    @click.option("--keep-compile", is_flag=True, help="Leave torch.compile and CUDA graphs on.")
    @click.option(
        "--keep-going",
        is_flag=True,
        help="List every bad sample, not just the first. The weights are then not to be used.",
    )
    @functools.wraps(command)
    def with_settings(no_blocking: bool, **rest: Any) -> int:
        names = ("device", "stall", "max_steps", "seed", "keep_compile", "keep_going")
        chosen = {name: rest.pop(name) for name in names}
        return command(settings=Settings("", blocking=not no_blocking, **chosen), **rest)

    return with_settings


def job_command(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the job and the options that every such command has, as `request` and `output`."""

    @run_dir_option
    @output_options
    @job_argument
    @functools.wraps(command)
    def with_request(
        job: tuple[str, ...], run_dir: Path | None, signature_dirs: tuple[Path, ...], **rest: Any
    ) -> int:
        check_job(job, rest["output"])
        database = signature_files.load(signature_dirs)
        return command(Request(job, Settings(""), Limits(), database, run_dir=run_dir), **rest)

    return with_request


def check_job(job: tuple[str, ...], output: Output) -> None:
    _open_standard_streams()
    check_command(job)
    output.check(Path(word.rpartition("=")[2]) for word in job)


def run_and_report(request: Request, output: Output) -> int:
    outer = Settings.inherited()
    if outer is not None and outer.supervised:
        say(f"Joining the run in {outer.run_dir}, whose options apply.")
        report, status = join(request.command, outer, request.database)
        spare_files(outer, output.files)
        if failure := output.save(report):
            raise failure
        return status
    for report, status in rerun(request, say):  # noqa: B007
        failure = output.save(report)
    with contextlib.suppress(OSError):  # a lost standard error must not hide the job's status
        output.show(report, to_stderr=True)
    if failure:
        raise failure
    return status


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        click.echo(f"cudatriage: {views.printable(text)}", err=True)


def _open_standard_streams() -> None:
    """Opens any that is closed, or the next file that we open would get the job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
