"""Starts the probe: inside a job, by environment variables, or one part of it by itself."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cudatriage.probe.protocol.records import ANSWER_PREFIX
from cudatriage.probe.protocol.settings import NO_UPLOADS, STARTUP_VARIABLE, VARIABLE, Settings
from cudatriage.runner.folder import PROBE_SOURCE

USERS_BASH_ENV = "CUDATRIAGE_BASH_ENV"
BLOCKING = {"CUDA_LAUNCH_BLOCKING": "1", "HIP_LAUNCH_BLOCKING": "1", "AMD_SERIALIZE_KERNEL": "3"}
# TORCHDYNAMO_DISABLE would also rename the keys of a compiled model's state dict.
EAGER = {"TORCH_COMPILE_DISABLE": "1"}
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


def probe_variables(
    settings: Settings, startup: Path | None, inherited: Mapping[str, str]
) -> dict[str, str]:
    """What to add to the `inherited` environment. With no `startup` folder there is no probe."""
    if settings.is_hands_off:
        found = _reach_every_python(startup, inherited) if startup else None
        return {VARIABLE: settings.to_json(), **found} if found else {}
    variables = {"PYTHONUNBUFFERED": "1"}
    for switches, wanted in ((BLOCKING, settings.blocking), (EAGER, not settings.keep_compile)):
        variables |= switches if wanted else {name: "" for name in switches if name in inherited}
    if settings.seed is not None and inherited.get("PYTHONHASHSEED", "random") in ("", "random"):
        variables["PYTHONHASHSEED"] = str(settings.seed)
    if settings.supervised and (settings.disposable or settings.device == "cpu"):
        variables |= NO_UPLOADS
    if startup is not None:
        variables |= {VARIABLE: settings.to_json(), **_reach_every_python(startup, inherited)}
    return variables


def _reach_every_python(startup: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    earlier = inherited.get(STARTUP_VARIABLE)  # from an `env` that this replaces
    search_path = inherited["PYTHONPATH"].split(os.pathsep) if inherited.get("PYTHONPATH") else []
    variables = {
        STARTUP_VARIABLE: str(startup),
        "PYTHONPATH": os.pathsep.join([str(startup), *(p for p in search_path if p != earlier)]),
        "BASH_ENV": _bash_env(str(startup)),
    }
    if inherited.get("BASH_ENV") not in (None, "", earlier and _bash_env(earlier)):
        variables[USERS_BASH_ENV] = inherited["BASH_ENV"]
    return variables


def _bash_env(startup: str) -> str:
    """Bash expands this value as if it stood in double quotes."""
    return re.sub(r"[$`\\]", r"\\\g<0>", startup) + "/bash_env.sh"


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
