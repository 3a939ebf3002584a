"""`cudatriage watch`: run the real job, so that its first crash explains itself."""

import dataclasses
from pathlib import Path

import click

from cudatriage.api.run_job import Request
from cudatriage.cli.job_command import (
    NO_INTERSPERSED,
    check_job,
    job_argument,
    run_and_report,
    run_dir_option,
)
from cudatriage.cli.output import Output, output_options
from cudatriage.diagnosis import signature_files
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
@run_dir_option
@output_options
@job_argument
def command(
    job: tuple[str, ...],
    device: str | None,
    keep_weights: bool,
    run_dir: Path | None,
    output: Output,
    signature_dirs: tuple[Path, ...],
) -> int:
    """Run COMMAND as it would run alone, and explain its crash with no rerun.

    \b
    Example:
      cudatriage watch -- torchrun --nproc-per-node 8 train.py
    """
    check_job(job, output)
    settings, database = (
        Settings.for_watching(device or "auto"),
        signature_files.load(signature_dirs),
    )
    if keep_weights:
        settings = dataclasses.replace(settings, weights_bytes=memory_room().free // 10)
    request = Request(job, settings, Limits(hands_off=True), database, run_dir=run_dir)
    return run_and_report(request, output)
