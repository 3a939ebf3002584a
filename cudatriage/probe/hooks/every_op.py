"""The mode through which the tracer sees each of the job's ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .. import torch_compat
from ..thread_state import in_loader, state


class EveryOpMode(torch_compat.DispatchMode):  # type: ignore[misc]
    """Hands each of the job's ops to `run`, while `is_wanted`."""

    supports_higher_order_operators = True

    def __init__(self, run: Callable[..., Any], is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        self._run, self._is_wanted = run, is_wanted

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        is_jobs = not (state.ours or in_loader()) and isinstance(func, torch_compat.OpOverload)
        if is_jobs and self._is_wanted():
            return self._run(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def ops_unseen() -> Iterator[None]:
    """Take the mode off for a while, as Dynamo needs. What is made meanwhile has no origin."""
    modes = torch_compat.dispatch_modes()
    with contextlib.ExitStack() as afterwards:
        if modes and isinstance(modes[-1], EveryOpMode):
            modes[-1].__exit__(None, None, None)
            afterwards.callback(modes[-1].__enter__)
        yield
