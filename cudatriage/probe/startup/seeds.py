"""Pins the randomness that a job leaves open, so that a second attempt meets the same failure.

Each generator is seeded as its module is imported, so a job that seeds itself does so later
and wins.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

from ..protocol.identity import SCHEDULERS, rank_and_world_size
from ..protocol.settings import Settings
from ..replacing import Function, replace_method
from .recorder import file_name

CHILD_NUMBER_VARIABLE = "CUDATRIAGE_CHILD"


@functools.lru_cache(maxsize=None)
def _start_numbers(settings: Settings) -> str:
    """How many Pythons the job started before this one, and for a spawned child, which it is.

    Each takes the next free number in the run folder, so another attempt numbers them alike.
    """
    if os.environ.get(CHILD_NUMBER_VARIABLE):
        return os.environ[CHILD_NUMBER_VARIABLE]
    parts = [os.environ.get(name, "") for name in (*SCHEDULERS, "LOCAL_RANK")]
    scope = file_name("-".join([settings.key, str(rank_and_world_size()[0]), *parts]))
    folder = os.path.join(settings.run_dir, "probe", "started", scope)
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        for number in itertools.count(len(os.listdir(folder))):
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.path.join(folder, str(number)))
                return str(number)
    return "0"


def process_seed(settings: Settings) -> int:
    """The seed for a lone process, and another for each script, rank, array task and child."""
    seed, marks = settings.seed or 0, _start_numbers(settings).split()
    marks = marks[1:] if marks[0] == "0" else marks
    rank = rank_and_world_size()[0] or os.environ.get("LOCAL_RANK") or 0
    marks += os.environ.get("SLURM_ARRAY_TASK_ID", "").split()
    if "RAY_JOB_ID" in os.environ:
        marks.append(str(os.getpid()))  # Ray's workers have no order, but must not draw alike
    if "multiprocessing.process" in sys.modules:
        marks += sys.modules["multiprocessing.process"].current_process()._identity
    for mark in marks:
        seed = seed * 1_000_003 + int(mark) * 65_537
    return (seed + int(rank)) % 2**32


def pin_random(settings: Settings, random: Any) -> None:
    random.seed(process_seed(settings))


def pin_torch(settings: Settings, torch: Any) -> None:
    torch.manual_seed(process_seed(settings))


def pin_numpy(settings: Settings, numpy_random: Any) -> None:
    import random

    numpy_random.seed(process_seed(settings))
    streams: dict[int, random.Random] = {}

    def entropy(bits: int) -> int:
        """What `default_rng()` draws on. A forked child must not repeat its parent."""
        own = process_seed(settings)
        return streams.setdefault(os.getpid(), random.Random(f"numpy {own}")).getrandbits(bits)

    numpy_random.bit_generator.randbits = entropy


def number_children(settings: Settings, process_module: Any) -> None:
    """Tell each spawned child which one it is. It imports `random` before Python would tell it."""
    own = os.environ.get(CHILD_NUMBER_VARIABLE, "")

    def start_numbered(start: Function, process: Any) -> Any:
        os.environ[CHILD_NUMBER_VARIABLE] = " ".join(
            [_start_numbers(settings), *map(str, process._identity)]
        )
        try:
            return start(process)
        finally:
            os.environ[CHILD_NUMBER_VARIABLE] = own

    replace_method(process_module.BaseProcess, "start", start_numbered)


PINS: dict[str, Callable[[Settings, Any], None]] = {
    "random": pin_random,
    "numpy.random": pin_numpy,
    "torch": pin_torch,
    "multiprocessing.process": number_children,
}
