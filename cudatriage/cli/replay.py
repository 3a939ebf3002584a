"""`cudatriage replay`."""

import sys
from pathlib import Path

import click

from cudatriage.api.replay_saved import replay_capsule, replay_run
from cudatriage.cli.job_command import device_option, resume_option, say
from cudatriage.cli.output import Output, output_options
from cudatriage.diagnosis import signature_files
from cudatriage.errors import TriageError
from cudatriage.probe.protocol.settings import Settings


@click.command("replay")
@click.argument("saved", type=click.Path(path_type=Path), metavar="CAPSULE|RUN_DIR")
@click.argument("job", nargs=-1, metavar="[-- COMMAND...]")
@device_option
@click.option(
    "--python",
    default=sys.executable,
    metavar="PATH",
    help="An interpreter that has torch, if cudatriage's own has none.",
)
@resume_option
@output_options
def command(
    saved: Path,
    job: tuple[str, ...],
    device: str,
    python: str,
    resume: bool,
    output: Output,
    signature_dirs: tuple[Path, ...],
) -> int:
    """Rerun a failing op from its capsule, or the step that made a NaN from its run folder.

    A capsule needs none of the job's code or data. For a run folder, the job's command is started
    again in this directory, and what it writes is undone.

    \b
    Examples:
      cudatriage replay .cudatriage/*/capsule-*.pt
      cudatriage replay capsule-3fa2c1.pt --python ~/envs/train/bin/python
      cudatriage replay .cudatriage/2026-03-02T110412
    """
    output.check([saved, *map(Path, job)])
    database = signature_files.load(signature_dirs)
    if not saved.is_dir():
        if job or resume:
            raise TriageError("replay takes one capsule, with no command and no --resume")
        output.deliver(replay_capsule(saved, device, python, database))
        return 1
    report = replay_run(saved, job, Settings("", device=device, resume=resume), database, say)
    output.deliver(report, to_stderr=True)
    return 1 if report.pinpoint else 2
