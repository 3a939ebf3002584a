"""`cudatriage env`: switch the probe on for a job that something else launches."""

import json
import os
from pathlib import Path

import click

from cudatriage import shell, views
from cudatriage.api.run_job import launched
from cudatriage.cli.job_command import job_options
from cudatriage.diagnosis.from_runs.run_report import UNUSABLE_WEIGHTS
from cudatriage.errors import TriageError
from cudatriage.probe.files import undo
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.attempt_files import touched_files
from cudatriage.runner.folder import RunFolder
from cudatriage.runner.probe_start import probe_variables


@click.command("env")
@click.option(
    "--run-dir",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A folder that every process of the job can write to, at the same path.",
)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["shell", "json", "env-file"]),
    default="shell",
    help="shell is for eval, json for Ray's runtime_env, and env-file for containers.",
)
@job_options
@click.option("--watch", is_flag=True, help="Leave the job as it is, as `cudatriage watch` does.")
@click.option(
    "--restore",
    is_flag=True,
    help="Instead, undo what a job in DIR did to your files.",
)
def command(run_dir: Path, format_name: str, settings: Settings, restore: bool, watch: bool) -> int:
    """Print the variables that probe every Python process which inherits them.

    \b
    Example:
      eval "$(cudatriage env --run-dir /shared/triage)"
      sbatch train.sbatch
      cudatriage /shared/triage
    """
    if restore:
        return _restore(run_dir)
    if watch:
        if settings != Settings("", device=settings.device):
            raise TriageError("--watch changes nothing in the job, so it takes only --device")
        settings = Settings.for_watching(settings.device)
    try:
        folder = RunFolder.at(run_dir)
        startup = folder.install_probe()
    except OSError as error:
        raise TriageError(f"cannot write {run_dir}: {error.strerror}") from None
    # This shell's PYTHONPATH and BASH_ENV mean nothing in a container or on a Ray worker.
    inherited = os.environ if format_name == "shell" else {}
    variables = probe_variables(launched(settings, folder), startup, inherited)
    if settings.keep_going:
        click.echo(f"cudatriage: {UNUSABLE_WEIGHTS}", err=True)
    click.echo(os.fsencode(_formatted(variables, format_name)))
    return 0


def _formatted(variables: dict[str, str], format_name: str) -> str:
    if format_name == "json":
        return json.dumps(variables, indent=1)
    if format_name == "shell":
        return "\n".join(shell.set_variable(name, text) for name, text in variables.items())
    if any("\n" in text for text in variables.values()):
        raise TriageError("an env file cannot hold a path with a line break: rename the folder")
    return "\n".join(f"{name}={text}" for name, text in variables.items())


def _restore(run_dir: Path) -> int:
    folder = RunFolder.holding(run_dir)
    if folder is None:
        raise TriageError(f"{run_dir} is not a run folder")
    out_of_place = {
        change.path for change in touched_files(folder.path) if change.outcome != "undone"
    }
    for journal in undo.journals_in(str(folder.path)):
        undo.undo(journal, force=True)
    left = {c.path: c for c in touched_files(folder.path) if c.outcome != "undone"}
    for path in sorted(out_of_place):
        click.echo(f"{'left' if path in left else 'restored'} {views.printable(path)}")
    for change in (change for change in left.values() if change.other_version):
        raise TriageError(f"cannot put {change.other_version} back at {change.path}")
    if not out_of_place:
        click.echo("No file is out of place.")
    return 0
