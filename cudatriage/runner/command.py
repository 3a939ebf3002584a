"""What can be told of a command before it starts."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from cudatriage import shell
from cudatriage.errors import TriageError
from cudatriage.runner.supervisor import NOT_EXECUTABLE, NOT_FOUND

# Programs that hand the job to another machine or a container, and the words that make them do so.
HANDS_OVER = {
    "sbatch": (),
    "qsub": (),
    "bsub": (),
    "condor_submit": (),
    "kubectl": ("apply", "create", "run", "exec"),
    "ray": ("submit",),
    "sky": ("launch", "exec"),
    "docker": ("run", "exec", "compose"),
    "podman": ("run", "exec"),
}
_RESUME_OPTION = re.compile(
    r"""add_argument\([^)]*?['"](--(?:resume|load|checkpoint|ckpt)(?:[_-](?:from|path|checkpoint))*)['"]"""
    r"""|\b(\w+) == ['"]resume['"]"""
)


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise TriageError("no command to run: try `cudatriage run -- python train.py`")
    program, name = command[0], os.path.basename(command[0])
    words = HANDS_OVER.get(name)
    if words is not None and (not words or set(words) & set(command[1:3])):
        raise TriageError(
            f"{name} starts the job where `run` cannot follow it: give the job the variables from "
            "`cudatriage env --run-dir DIR`, then read the result with `cudatriage DIR`"
        )
    if shutil.which(program) is not None:
        return
    if os.path.isdir(program):
        raise TriageError(f"cannot run {program}: it is a folder", NOT_EXECUTABLE)
    if os.path.exists(program):
        interpreter = "python" if program.endswith(".py") else "bash"
        status = NOT_EXECUTABLE if os.path.dirname(program) else NOT_FOUND
        raise TriageError(f"cannot run {program} by itself: try `{interpreter} {program}`", status)
    hint = ": leave out the quotes around the command" if " " in program else ""
    raise TriageError(f"command not found: {program}{hint}", NOT_FOUND)


def rerun_line(command: Sequence[str]) -> Callable[[str], str]:
    """Gives the shell line that reruns `command` with some options."""
    line = shell.join(command) or "COMMAND"
    return lambda options: f"{f'cudatriage run {options}'.rstrip()} -- {line}"


def own_resume_option(command: Sequence[str]) -> str | None:
    """An option for resuming that the command's script defines, judged by its text."""
    for script in (word for word in command if word.endswith(".py")):
        with contextlib.suppress(OSError):
            if found := _RESUME_OPTION.search(Path(script).read_text("utf-8", "replace")):
                return found[1] or f"{found[2]}=resume"
    return None
