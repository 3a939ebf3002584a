"""Makes a truncation visible to the recorder even in a batch that is too short to be cut.

torch skips `ids[:, :512]` altogether where the rows are shorter than that.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import torch_compat
from ..thread_state import in_loader, state


class EverySliceMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and not (state.ours or in_loader()):
            args = (_truncated(*args), args[1])
        return func(*args, **(kwargs or {}))


def without_slice_mode() -> contextlib.AbstractContextManager[Any]:
    """Even when idle, the mode slows every call into torch. Under another mode, it must stay."""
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
