"""One supervised run of the user's command, from its settings to what it showed."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cudatriage.facts.run_facts import AttemptResult, Ending
from cudatriage.probe.protocol import identity
from cudatriage.probe.protocol.settings import Settings
from cudatriage.runner.argument_copies import ArgumentCopies
from cudatriage.runner.attempt_files import prepare_files, refusals, settle_files
from cudatriage.runner.cleanup import CleanupProcess
from cudatriage.runner.folder import RunFolder
from cudatriage.runner.probe_start import probe_variables
from cudatriage.runner.record_reader import Records, reasons_unprobed
from cudatriage.runner.relay import SavedOutput
from cudatriage.runner.signals import Signals
from cudatriage.runner.supervisor import Limits, Supervisor


@dataclass(frozen=True)
class RunContext:
    """What all the attempts of one `run` share."""

    command: Sequence[str]
    folder: RunFolder
    startup: Path | None  # None where the probe could be written nowhere
    signals: Signals
    cleanup: CleanupProcess
    crash_logs: Sequence[Path]


def run_attempt(
    context: RunContext, settings: Settings, limits: Limits
) -> tuple[AttemptResult, SavedOutput]:
    """Runs the command once. The result has yet to be given the facts in the output."""
    records = Records.of(settings)
    output = SavedOutput(context.folder.output / f"{settings.key}.log")
    environment = {**os.environ, **probe_variables(settings, context.startup, os.environ)}
    for stale in identity.PASSED_DOWN:
        environment.pop(stale, None)

    context.cleanup.expect(settings)
    is_journalled = not settings.is_hands_off
    listener = (
        prepare_files(settings, context.command, context.crash_logs) if is_journalled else None
    )
    copies = ArgumentCopies(None if is_journalled else settings.spare_dir)
    supervisor = Supervisor(limits, records, output, context.signals, context.cleanup, copies)
    with listener or contextlib.nullcontext():
        ending = supervisor.run(context.command, environment, listener)
    records.refresh(final=True)
    copies.read_and_close(records, output.asserted_at is not None)
    processes = tuple(records.processes)
    if is_journalled:
        settle_files(settings, processes, ending)
    context.cleanup.expect(None)

    context.folder.save_ending(settings.key, ending)
    output.close()
    notes = (*records.notes(), *_about_output(output))
    unprobed = reasons_unprobed(context.folder.records, settings.launch)
    warnings = (*unprobed, *_about_leftovers(ending, limits), *_about_refusals(refusals(settings)))
    result = AttemptResult(processes, settings.conditions, ending, notes=notes, warnings=warnings)
    return result, output


def _about_output(output: SavedOutput) -> list[str]:
    notes = []
    if output.error is not None:
        notes.append(f"The job's output could not all be saved: {output.error.strerror}.")
    if output.dropped:
        notes.append(
            f"The middle {output.dropped / 2**20:,.0f} MB of the job's output was not saved, so "
            "counts taken from it may be low."
        )
    return notes


def _about_leftovers(ending: Ending, limits: Limits) -> list[str]:
    if not ending.leftovers or ending.outside_signal or ending.status != 0:
        return []
    names = ", ".join(ending.leftovers)
    if limits.hands_off:
        return [f"The command left processes running, which this report does not cover: {names}."]
    return [
        f"The command left processes running, and they were ended: {names}. "
        "If one of them starts the job, add `wait` to its script or use `cudatriage env`."
    ]


def _about_refusals(refused: dict[str, str]) -> list[str]:
    paths = {reason: path for path, reason in reversed(refused.items())}
    return [
        f"The job was not allowed to change {path}, which could not be kept safe: {reason}."
        for reason, path in paths.items()
    ]
