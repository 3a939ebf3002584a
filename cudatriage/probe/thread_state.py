"""What each thread is in the middle of, so that the probe never checks or traces itself."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from . import torch_compat
from .protocol import debug_log

ANALYSIS_SECONDS = 120


class _State(threading.local):
    checked = False  # inside an op whose arguments have passed
    ours = False  # running the probe's own tensor code
    loading = False  # inside a DataLoader
    fetching = False  # inside the fetcher, where the job's data code may be run
    open_steps = 0  # optimizer steps begun since the last outermost one ended
    stand_ins = 0  # how often a bad argument has been replaced
    policy: object = None  # for every check on this thread, in place of the installation's own


state = _State()


def in_loader() -> bool:
    return state.loading or get_worker_info() is not None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own ops from the checks, the tracer and the job's modes."""
    was_ours, state.ours = state.ours, True
    try:
        with torch_compat.without_dispatch_modes():
            yield
    finally:
        state.ours = was_ours


def run_apart(work: Callable[[], None], purpose: str, note: Callable[[str], None]) -> None:
    """Run `work` to its end, or for ANALYSIS_SECONDS, on a thread of its own.

    Inside a kernel, dispatch keys are masked and the job's autocast and modes still apply.
    A new thread has none of that, and can be abandoned if the job's dataset hangs.
    """

    def main() -> None:
        state.ours = True
        try:
            # Fetching a sample or running an op again must not change what the job draws next.
            with contextlib.ExitStack() as on_exit:
                on_exit.callback(keep_random_state())
                work()
        except Exception as error:
            debug_log.record(purpose, error)
            note(f"Could not {purpose}: {error!r}")

    thread = threading.Thread(target=main, name="cudatriage", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12.1 refuses while it exits, when no kernel is running anyway
        before = dict(vars(state))
        main()
        vars(state).clear()
        vars(state).update(before)
        return
    thread.join(ANALYSIS_SECONDS)
    if thread.is_alive():
        note(f"Could not {purpose} within {ANALYSIS_SECONDS} s.")


def keep_random_state() -> Callable[[], None]:
    """Take the state of torch's, Python's and NumPy's generators. Gives what puts it back."""
    states: list[Any] = [
        (torch.set_rng_state, torch.get_rng_state()),
        (random.setstate, random.getstate()),
    ]
    if "numpy.random" in sys.modules:
        numpy_random = sys.modules["numpy.random"]
        states.append((numpy_random.set_state, numpy_random.get_state()))

    def put_back() -> None:
        for set_state, taken in states:
            set_state(taken)

    return put_back
