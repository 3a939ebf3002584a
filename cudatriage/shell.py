"""Writes commands as the user's shell reads them: a POSIX one, cmd or PowerShell."""

import contextlib
import functools
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from typing import Literal

Shell = Literal["posix", "cmd", "powershell"]
_ON_WINDOWS: dict[str, Shell] = {
    "cmd.exe": "cmd",
    "powershell.exe": "powershell",
    "pwsh.exe": "powershell",
    "bash.exe": "posix",
    "sh.exe": "posix",
}
_MEANS_SOMETHING_TO_CMD = re.compile(r'[&|<>^()%!"]')
_PLAIN_TO_POWERSHELL = re.compile(r"(?:--|(?!-))[\w=+:./\\-]*|-\w+", re.ASCII)
_EXAMPLE = re.compile(r"(?P<set>(?:[A-Z_0-9]+=\w+ )*)(?P<command>.*?)(?:  # (?P<remark>.*))?")


@functools.cache
def users_shell() -> Shell:
    """On Windows, the nearest one among the programs that started this one."""
    if sys.platform != "win32":
        return "posix"
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        names = (parent.name().lower() for parent in psutil.Process().parents())
        return next((_ON_WINDOWS[name] for name in names if name in _ON_WINDOWS), "cmd")
    return "cmd"


def join(words: Iterable[str]) -> str:
    """A line from which the program gets exactly these arguments."""
    return " ".join(map(_quote, words))


def _quote(word: str) -> str:
    if users_shell() == "posix":
        return shlex.quote(word)
    if users_shell() == "powershell":
        return word if word and _PLAIN_TO_POWERSHELL.fullmatch(word) else _single_quoted(word)
    if not _MEANS_SOMETHING_TO_CMD.search(word):
        return subprocess.list2cmdline([word])
    quoted = '"' + subprocess.list2cmdline([f" {word}"])[2:]  # the space makes it quote
    return _escaped_for_cmd(quoted) if re.search('[%!"]', word) else quoted


def _single_quoted(word: str) -> str:
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", word) + "'"


def _escaped_for_cmd(text: str) -> str:
    return _MEANS_SOMETHING_TO_CMD.sub(r"^\g<0>", text)


def set_variable(name: str, value: str) -> str:
    """A line that sets it for the rest of the shell's life."""
    if users_shell() == "posix":
        return f"export {name}={shlex.quote(value)};"
    if users_shell() == "powershell":
        return f"$env:{name} = {_single_quoted(value)};"
    return f"set {name}={_escaped_for_cmd(value)}"


def from_posix(example: str) -> str:
    """Translates a signature's check, where that is a command and not Python.

    On Windows, `A=1 YOUR_COMMAND` becomes `cmd /c "set A=1&& YOUR_COMMAND"`. Both of its shells
    take that, and the variable does not outlive the command.
    """
    parts = _EXAMPLE.fullmatch(example) if users_shell() != "posix" else None
    if parts is None or not (parts["set"] or "YOUR_COMMAND" in parts["command"]):
        return example
    settings = "".join(f"set {each}&& " for each in parts["set"].split())
    line = f'cmd /c "{settings}{parts["command"]}"' if settings else parts["command"]
    mark = "& rem" if users_shell() == "cmd" else "#"
    return f"{line}  {mark} {parts['remark']}" if parts["remark"] else line
