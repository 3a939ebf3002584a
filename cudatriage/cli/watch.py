"""`cudatriage watch`: run the real job, so that its first crash explains itself."""

import dataclasses

import click

from cudatriage.api.run_job import Request
from cudatriage.cli.job_command import NO_INTERSPERSED, job_command, run_and_report
from cudatriage.cli.output import Output
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.process_tree import memory_room
from cudatriage.runner.supervisor import Limits


@click.command("watch", context_settings=NO_INTERSPERSED)
@click.option("--device", type=click.Choice(["cpu"]), help="Map the job's CUDA calls to the CPU.")
@click.option(
    "--keep-weights",
    is_flag=True,
    help="Copy a GPU's weights to the host after each update, for `replay`. It slows the job.",
)
@job_command
def command(request: Request, output: Output, device: str | None, keep_weights: bool) -> int:
    """Run COMMAND as it would run alone, and explain its crash with no rerun.

    \b
    Example:
      cudatriage watch -- torchrun --nproc-per-node 8 train.py
    """
    settings = Settings.for_watching(device or "auto")
    if keep_weights:
        settings = dataclasses.replace(settings, weights_bytes=memory_room().free // 10)
    request = dataclasses.replace(request, settings=settings, limits=Limits(hands_off=True))
    return run_and_report(request, output)
