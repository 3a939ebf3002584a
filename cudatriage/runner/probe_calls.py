"""Runs a part of the probe by itself, under a Python that has torch."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cudatriage.probe.protocol.records import ANSWER_PREFIX
from cudatriage.probe.protocol.settings import VARIABLE
from cudatriage.runner.folder import PROBE_SOURCE

# Loads the probe by path, and keeps the working folder, which may be a stranger's, off sys.path.
_LOADER = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util
folder, module, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location("_cudatriage_replay", folder + "/__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(spec.name + "." + module).main(*arguments)
"""


def call_probe(
    python: str,
    module: str,
    arguments: Iterable[str],
    variables: Mapping[str, str],
    seconds: float,
    descriptors: Sequence[int] = (),
) -> subprocess.CompletedProcess[str]:
    """Call that module's `main`. Raises OSError or TimeoutExpired."""
    # In a shell where `cudatriage env` is on, the call would be recorded as one of its jobs.
    inherited = {name: value for name, value in os.environ.items() if name != VARIABLE}
    return subprocess.run(
        [
            shutil.which(python) or python,
            "-B",
            "-c",
            _LOADER,
            str(PROBE_SOURCE),
            module,
            *arguments,
        ],
        env={**inherited, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=seconds,
        pass_fds=descriptors,
    )


def answers_in(output: str) -> list[Any]:
    lines = (line for line in output.splitlines() if line.startswith(ANSWER_PREFIX))
    return [json.loads(line.removeprefix(ANSWER_PREFIX)) for line in lines]
