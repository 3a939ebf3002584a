"""The modes through which the tracer sees each of the job's ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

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


class EverySliceMode(TorchFunctionMode):
    """Makes a truncation an op, even in a batch that is too short to be cut.

    torch skips `ids[:, :512]` altogether where the rows are shorter than that.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and not (state.ours or in_loader()):
            args = (_truncated(*args), args[1])
        return func(*args, **(kwargs or {}))


def without_slice_mode() -> contextlib.AbstractContextManager[Any]:
    """Take the slice mode off, unless another lies over it. Even idle, it slows every call."""
    is_on_top = isinstance(torch_compat.top_function_mode(), EverySliceMode)
    return torch_compat.without_top_function_mode() if is_on_top else contextlib.nullcontext()


def _truncated(tensor: torch.Tensor, key: Any) -> torch.Tensor:
    parts = key if isinstance(key, tuple) else (key,)
    if len(parts) > tensor.dim() + 1 or not all(type(p) in (slice, int, type(...)) for p in parts):
        return tensor
    for at, part in enumerate(parts):
        dim = at - len(parts) if ... in parts[:at] else at
        is_prefix = type(part) is slice and not part.start and type(part.stop) is int
        if is_prefix and dim < tensor.dim() and part.stop > tensor.size(dim):
            tensor = torch.ops.aten.slice.Tensor(tensor, dim, 0, part.stop)
    return tensor
