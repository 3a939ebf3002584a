"""`cudatriage scan`: list every bad sample, without training."""

import dataclasses

import click

from cudatriage.api.run_job import Request
from cudatriage.cli.job_command import (
    NO_INTERSPERSED,
    job_command,
    run_and_report,
)
from cudatriage.cli.output import Output
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.supervisor import BRIEF_GRACE, Limits


@click.command("scan", context_settings=NO_INTERSPERSED)
@click.option(
    "--max-batches",
    type=click.IntRange(1),
    metavar="N",
    help="Check at most N batches of each loader. Default: all, unless a stream seems endless.",
)
@click.option(
    "--max-idle",
    type=click.FloatRange(0),
    default=Settings.max_idle,
    metavar="S",
    help=f"End a job that has shown nothing new for S seconds. Default: {Settings.max_idle:g}.",
)
@click.option(
    "--weights",
    type=click.Choice(["auto", "real", "none"]),
    default=Settings.weights,
    help="Whether a model on the CPU has its weights. Default: none if it is large or slow.",
)
@job_command
def command(
    request: Request, output: Output, max_batches: int | None, max_idle: float, weights: str
) -> int:
    """Run COMMAND for a few steps of each loader, then check all of its data without training.

    \b
    Example:
      cudatriage scan -o bad.csv -- python train.py
    """
    settings = Settings(
        "", mode="scan", max_batches=max_batches, max_idle=max_idle, weights=weights
    )
    request = dataclasses.replace(request, settings=settings, limits=Limits(grace=BRIEF_GRACE))
    return run_and_report(request, output)
