"""Running the real command from tests."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests import forked

ROOT = Path(__file__).parent.parent
TOOL = [sys.executable, "-m", "cudatriage"]
FRESH = "CUDATRIAGE_FRESH_TESTS"  # with this variable set, no command or script is forked


def environment(**extra):
    """The test's environment, with this Python's `python` and `torchrun` first on PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", "CUDATRIAGE_DEBUG": "1", **extra}


def cudatriage(*arguments, cwd=None, stdin="", env=None, timeout=300, fresh=False):
    """Run the command. It is forked (see forked.py), unless `fresh`."""
    words = [*map(str, arguments)]
    main = forked.tool if not fresh and len(stdin) < forked.MOST_INPUT else None
    return _run(main, [*TOOL, *words], cwd, stdin, env or {}, timeout)


def run_alone(script, *arguments, env=None, fresh=False):
    """Run a script in its folder, without the command. It is forked as the command's jobs are."""
    command = [sys.executable, str(script), *arguments]
    main = forked.python if not fresh and forked.is_torch_job(command) else None
    return _run(main, command, script.parent, "", env or {}, 300)


def _run(main, command, cwd, stdin, env, timeout):
    if main and not os.environ.get(FRESH) and forked.can_honour(env):
        return forked.run(main, command, cwd, stdin, environment(**env), timeout)
    return subprocess.run(
        command,
        cwd=cwd,
        input=stdin,
        env=environment(**env),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )


def write_script(folder, source, name="train.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def run_script(folder, source, *options, python=sys.executable, env=None, fresh=False):
    """`cudatriage run` on a script: the finished process and its JSON report."""
    write_script(folder, source)
    arguments = ("run", "-o", "report.json", *options, "--", python, "train.py")
    done = cudatriage(*arguments, cwd=folder, env=env, fresh=fresh)
    assert (folder / "report.json").exists(), done.stderr
    return done, json.loads((folder / "report.json").read_text(encoding="utf-8"))
