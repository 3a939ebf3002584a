"""The `cudatriage` command: finds the subcommand, and is the one home of expected errors."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING, NoReturn

import click

from cudatriage.errors import TriageError
from cudatriage.version import VERSION

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMMANDS = ("read", "run", "fix", "scan", "watch", "env", "replay", "signatures")
OWN_OPTIONS = ("-h", "--help", "--version")
INTERRUPTED = 130


class _Commands(click.Group):
    """Imports only the command that is used, and takes `read` where none is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        # Imports leave no garbage, and looking for it takes a seventh of a short run.
        gc.disable()
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        gc.freeze()
        gc.enable()
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        read = self.get_command(ctx, "read")
        if read is not None and incomplete.startswith("-"):
            return read.shell_complete(ctx, incomplete)
        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            args = ["--help"] if sys.stdin is None or sys.stdin.isatty() else ["read"]
        elif args and args[0] not in COMMANDS + OWN_OPTIONS:
            args = ["read", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="cudatriage")
def cli() -> None:
    """Find the tensor, line and sample behind "CUDA error: device-side assert triggered".

    \b
    Examples:
      cudatriage crash.log                     explain a crash log
      cudatriage crash.log -o report.html      and write a page to attach to an issue
      python -u train.py 2>&1 | cudatriage --tee
      cudatriage run -- python train.py        rerun it and find the exact element
      cudatriage fix -- python train.py        and try a change that mends it
      cudatriage scan -- python train.py       list every bad sample, without training
      cudatriage watch -- python train.py      leave it on, and the first crash explains itself
    """


def main() -> NoReturn:
    # `run` passes on the job's status, so its own failures need one that jobs rarely use.
    failure = 125 if sys.argv[1:2] in (["run"], ["fix"], ["scan"], ["watch"]) else 2
    try:
        sys.exit(cli.main(prog_name="cudatriage", standalone_mode=False))
    except TriageError as error:
        _fail(str(error), error.status or failure)
    except click.ClickException as error:
        _fail(f"{error.format_message()} (see --help)", failure)
    except click.Abort:
        sys.exit(INTERRUPTED)
    except OSError as error:
        _fail(str(error), failure)
    except Exception as error:
        if os.environ.get("CUDATRIAGE_DEBUG"):
            raise
        _fail(f"internal error: {error!r}. Set CUDATRIAGE_DEBUG=1 for a traceback.", failure)


def _fail(message: str, status: int) -> NoReturn:
    # Messages quote file names, which can hold line breaks and escape sequences.
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in message)
    with contextlib.suppress(OSError):
        click.echo(f"cudatriage: {line}", err=True)
    sys.exit(status)
