"""`cudatriage read`: explain a crash from its log."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from cudatriage.api.read_any import read_if_run_folder
from cudatriage.api.read_logs import gather, log_files, report_on
from cudatriage.cli import INTERRUPTED
from cudatriage.cli.output import Output, output_options
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.database import Database
from cudatriage.diagnosis.from_logs.log_report import CAPTURE
from cudatriage.errors import TriageError
from cudatriage.logs.input.live import Echo, Interrupt, Pump
from cudatriage.logs.input.sources import Source, open_log
from cudatriage.logs.input.unpack import BLOCK
from cudatriage.report import Report
from cudatriage.views import printable

STDIN = "-"
_STDIN_NAME = "standard input"
_CUT_SHORT = "Reading was interrupted, so this report covers only the first part of the log."


@click.command("read")
@click.argument(
    "names", metavar="[LOG|DIR|-]...", nargs=-1, type=click.Path(allow_dash=True, readable=False)
)
@click.option(
    "--tee",
    is_flag=True,
    help="Pass the log through, with the assert flood folded. The report goes to standard error.",
)
@output_options
def command(
    names: tuple[str, ...], tee: bool, output: Output, signature_dirs: Sequence[Path]
) -> int:
    """Explain a crash from its log. This is the default command.

    Several inputs are read as one job, such as a file for each rank. A saved JSON report or a run
    folder is shown again. With no input, standard input is read.

    Exit status: 0 no crash found, 1 crash found, 2 the log could not be read.
    """
    if not names and (sys.stdin is None or sys.stdin.isatty()):
        raise TriageError("name a log file or folder, or pipe a log in (see --help)")
    paths = [Path(name) for name in names if name != STDIN]
    reader = _Inputs(use_stdin=STDIN in names or not names, tee=tee)
    try:
        with reader.interrupt.caught():
            reader.start()
            output.check(paths)
            database = signature_files.load(signature_dirs)
            report = read_if_run_folder(paths, database) or _read(reader, paths, output, database)
        output.deliver(report, to_stderr=tee)
    except Exception as error:
        reader.wait_for_job(f"no report will be made ({printable(str(error))})")
        raise
    reader.wait_for_job("that was the report so far")
    found = report.events or (report.audit and report.audit.groups)
    return 1 if found else INTERRUPTED if reader.interrupt.happened else 0


def _read(reader: _Inputs, paths: list[Path], output: Output, database: Database) -> Report:
    files = log_files(paths)
    output.check(files)
    with contextlib.closing(reader.progress):
        found = gather(reader.sources(files), database)
    report = report_on(found, database)
    if reader.interrupt.happened:
        return dataclasses.replace(report, warnings=(_CUT_SHORT, *report.warnings))
    if isinstance(found, list) and all(log.empty and not log.warnings for log in found):
        where = report.inputs[0] if len(report.inputs) == 1 else "every input"
        raise TriageError(f"{where} is empty. To capture a job's errors: {CAPTURE}")
    return report


class _Inputs:
    """Opens the inputs so that they can be echoed, interrupted and watched."""

    def __init__(self, use_stdin: bool, tee: bool) -> None:
        self.interrupt = Interrupt(grace=1.0 if tee else 0.0)
        self.progress = _ProgressLine(shown=not tee and sys.stderr.isatty())
        self._use_stdin = use_stdin
        self._echo = Echo(1) if tee else None
        self._pump: Pump | None = None

    def start(self) -> None:
        """Drain a pipe from the moment that Ctrl-C is safe, before anything can go wrong."""
        if self._use_stdin and not stat.S_ISREG(os.fstat(0).st_mode):
            self._pump = Pump(0, self._echo)

    def sources(self, files: list[Path]) -> Iterator[Source]:
        if not self._use_stdin:
            self.progress.total = sum(file.stat().st_size for file in files)
        elif self._pump:
            yield Source(_STDIN_NAME, self.progress.count(self._pump.chunks(self.interrupt)))
        else:
            yield Source(_STDIN_NAME, self._watch(iter(lambda: os.read(0, BLOCK), b"")))
        for source in map(open_log, files):
            yield source._replace(chunks=self._watch(source.chunks))

    def _watch(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in self.progress.count(chunks):
            if self.interrupt.happened:
                break
            if self._echo:
                self._echo.write(chunk)
            yield chunk
        if self._echo:
            self._echo.flush()

    def wait_for_job(self, state: str) -> None:
        """Passes the output on to its end, as leaving first would kill the job with SIGPIPE."""
        if self._echo and self._pump and self._pump.release():
            with contextlib.suppress(OSError):
                click.echo(f"cudatriage: {state}; passing output on until the job ends", err=True)
            self._pump.wait()


class _ProgressLine:
    """One line on the terminal, once a read has lasted a second."""

    def __init__(self, shown: bool) -> None:
        self.total = 0
        self._read = 0
        self._next = time.monotonic() + 1 if shown else float("inf")
        self._width = 0

    def count(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._read += len(chunk)
            if time.monotonic() >= self._next:
                self._next = time.monotonic() + 0.2
                whole = f" of {self.total / 1e6:,.0f}" if self.total >= self._read else ""
                line = f"Reading: {self._read / 1e6:,.0f}{whole} MB"
                self._width = len(line)
                click.echo(f"\r{line}", nl=False, err=True)
            yield chunk

    def close(self) -> None:
        if self._width:
            click.echo(f"\r{' ' * self._width}\r", nl=False, err=True)
