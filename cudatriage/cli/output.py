"""The options and delivery that `read`, `run` and `replay` share."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from cudatriage import views
from cudatriage.errors import TriageError
from cudatriage.files import write_atomically
from cudatriage.report import Report

FORMAT_BY_EXTENSION = {
    ".html": "html",
    ".json": "json",
    ".md": "markdown",
    ".txt": "text",
    ".csv": "csv",
    ".patch": "patch",
}


@dataclass(frozen=True)
class Output:
    format: str
    files: tuple[Path, ...]
    redact: bool

    def check(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse, before any work is done, what could not be written or must not be."""
        sources = list(inputs)
        for path in self.files:
            if path.suffix.lower() not in FORMAT_BY_EXTENSION:
                known = ", ".join(FORMAT_BY_EXTENSION)
                raise TriageError(f"cannot tell the format of {path}: end its name in {known}")
            if path.is_dir():
                raise TriageError(f"cannot write {path}: it is a folder")
            if not path.absolute().parent.is_dir():
                raise TriageError(f"cannot write {path}: there is no folder {path.parent}")
            if _is_input(path, sources):
                raise TriageError(f"will not write {path}: it is also an input")

    def save(self, report: Report) -> TriageError | None:
        """Write every `-o` file. Returns the error of any that failed, to be raised later."""
        failures = []
        for path in self.files:
            text = views.render(report, FORMAT_BY_EXTENSION[path.suffix.lower()], self.redact)
            try:
                write_atomically(path, text)
            except OSError as error:
                failures.append(f"cannot write {path}: {error.strerror}")
        return TriageError("; ".join(failures)) if failures else None

    def show(self, report: Report, *, to_stderr: bool = False) -> None:
        with contextlib.suppress(BrokenPipeError):
            views.show(report, self.format, self.redact, sys.stderr if to_stderr else sys.stdout)

    def deliver(self, report: Report, *, to_stderr: bool = False) -> None:
        """Save the files, and print the report even if that failed."""
        failure = self.save(report)
        self.show(report, to_stderr=to_stderr)
        if failure:
            raise failure


def _is_input(path: Path, inputs: list[Path]) -> bool:
    """Compares files, not names, and counts one that standard input is redirected from."""
    candidates: list[Path | int] = [*inputs, 0]
    for source in candidates:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.stat(source)):
                return True
    return False


signatures_option = click.option(
    "--signatures",
    "signature_dirs",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Also use the signature files in DIR.",
)


def output_options(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the shared options; the command receives `output` and `signature_dirs`."""

    @click.option(
        "--format",
        "format_name",
        type=click.Choice(["text", "json", "markdown"]),
        default="text",
        help="How to print the report.",
    )
    @click.option(
        "-o",
        "--output",
        "files",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Also write the report to FILE (.html, .json, .md, .txt, .csv or .patch). Repeatable.",
    )
    @signatures_option
    @click.option(
        "--no-redact", is_flag=True, help="Keep secrets and user names in HTML and Markdown."
    )
    @functools.wraps(command)
    def with_output(format_name: str, files: tuple[Path, ...], no_redact: bool, **rest: Any) -> int:
        return command(output=Output(format_name, files, not no_redact), **rest)

    return with_output
