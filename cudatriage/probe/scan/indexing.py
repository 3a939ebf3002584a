"""The mode through which a scan sees the job's indexing as it was written."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_compat
from ..thread_state import in_loader, state

_SPLITS = (Tensor.split, torch.split, Tensor.chunk, torch.chunk)
# From under the CPU fallback's wrappers.
_DRAWS = [inspect.unwrap(getattr(torch, name)) for name in ("randint", "rand", "rand_like")]
_SELECTS = (Tensor.index_select, torch.index_select)


class IndexingMode(TorchFunctionMode):
    """Makes a truncation an op, and hands each `tensor[key]` to `on_index` while that is set.

    torch skips `ids[:, :512]` altogether where the rows are shorter than that.
    """

    def __init__(self) -> None:
        self.on_index: Callable[[Tensor, Any], Any] | None = None
        self.on_draw: Callable[..., Any] | None = None  # gets the function and its arguments

    @functools.cache  # noqa: B019  # there is one, which lasts as long as the process
    def start(self) -> None:
        contextlib.ExitStack().enter_context(self)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ and not (state.ours or in_loader()):
            return (self.on_index or indexed)(*args)
        if func in _DRAWS and self.on_draw is not None:
            return self.on_draw(func, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if self.on_index is None or state.ours or in_loader():
            return result
        if func in _SELECTS and len(args) == 3 and args[1] == 0:
            return self.on_index(args[0], args[2])
        is_split = func in _SPLITS and args and isinstance(result, tuple)
        return _Pieces(result, args[0]) if is_split and _are_rows(result, args[0]) else result


class _Pieces(tuple[Tensor, ...]):
    """What `split` gave. A loop over it slices each piece anew, so that the mode sees it then."""

    whole: Tensor

    def __new__(cls, pieces: tuple[Tensor, ...], whole: Tensor) -> _Pieces:
        made = super().__new__(cls, pieces)
        made.whole = whole
        return made

    def __iter__(self) -> Any:
        start = 0
        for piece in super().__iter__():
            yield self.whole[start : (start := start + len(piece))]

    def __reduce__(self) -> Any:
        return tuple, (self[:],)


def _are_rows(pieces: tuple[Tensor, ...], whole: Tensor) -> bool:
    """Whether stored data was split along its first dimension, into enough pieces for a loop."""
    return len(pieces) > 3 and not whole.requires_grad and pieces[0].shape[1:] == whole.shape[1:]


def without_indexing_mode() -> contextlib.AbstractContextManager[Any]:
    """Take the mode off, unless another lies over it. Even idle, it slows every call."""
    is_on_top = isinstance(torch_compat.top_function_mode(), IndexingMode)
    return torch_compat.without_top_function_mode() if is_on_top else contextlib.nullcontext()


def indexed(tensor: Tensor, key: Any) -> Any:
    """Give `tensor[key]`, with an op for each truncation even where it cuts nothing."""
    parts = key if isinstance(key, tuple) else (key,)
    if len(parts) > tensor.dim() + 1 or not all(type(p) in (slice, int, type(...)) for p in parts):
        return Tensor.__getitem__(tensor, key)
    for at, part in enumerate(parts):
        dim = at - len(parts) if ... in parts[:at] else at
        is_prefix = type(part) is slice and not part.start and type(part.stop) is int
        if is_prefix and dim < tensor.dim() and part.stop > tensor.size(dim):
            tensor = torch.ops.aten.slice.Tensor(tensor, dim, 0, part.stop)
    return Tensor.__getitem__(tensor, key)
