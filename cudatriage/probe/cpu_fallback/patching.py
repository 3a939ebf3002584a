"""What every patch needs: replacing a name, knowing who called, and noting a change."""

from __future__ import annotations

import enum
import functools
import os
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any, Callable

import torch

from .. import torch_compat
from ..context.stack import is_user_file
from ..replacing import Around, Function, replace_method

_TORCH_AND_PROBE = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
# It counts GPUs only to decide how many ranks to start.
_TORCHRUN = os.path.join(os.path.dirname(torch.__file__), "distributed", "run.py")
_listeners: list[Callable[[str], None]] = []


def report_changes_to(listener: Callable[[str], None]) -> None:
    _listeners.append(listener)


@functools.lru_cache(maxsize=None)
def note(change: str) -> None:
    """Report a change; the cache makes that happen once."""
    for listener in _listeners:
        listener(change)


class Caller(enum.Enum):
    TORCH = enum.auto()  # and the probe: both must know that there is no GPU
    LIBRARY = enum.auto()
    USER = enum.auto()


@functools.lru_cache(maxsize=None)
def author_of(filename: str) -> Caller:
    if filename.startswith(_TORCH_AND_PROBE) and filename != _TORCHRUN:
        return Caller.TORCH
    return Caller.USER if is_user_file(filename) else Caller.LIBRARY


def called_by_torch() -> bool:
    """Whether torch made the call that the asking function, given to `wrap`, is serving."""
    return author_of(sys._getframe(3).f_code.co_filename) is Caller.TORCH


def wrap(owner: Any, name: str, around: Around, also: Iterable[Any] = ()) -> None:
    """Have each call of `owner.name` go to `around(original, ...)`, where this torch has it.

    `also` lists other namespaces that may hold the same function under the same name.
    """
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return
    wrapper = replace_method(owner, name, around)
    # Pickle finds a function by these two names.
    if isinstance(owner, type):
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__name__}.{name}"
    else:
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    torch_compat.list_beside(original, wrapper)
    for namespace in also:
        if getattr(namespace, name, None) is original:
            setattr(namespace, name, wrapper)


def replace(owner: Any, name: str, function: Function, also: Iterable[Any] = ()) -> None:
    """Like `wrap`, for a stand-in that has no use for the original."""
    wrap(owner, name, lambda _, *args, **kwargs: function(*args, **kwargs), also)


def vary_by_reader(module: ModuleType, name: str, substitute: Callable[[FrameType], Any]) -> None:
    """Give code outside torch `substitute(its frame)` for `module.name`, unless that is None."""
    real = vars(module).pop(name)
    next_hook = vars(module).get("__getattr__")

    def hook(attribute: str) -> Any:
        if attribute == name:
            reader = sys._getframe(1)
            is_torch = author_of(reader.f_code.co_filename) is Caller.TORCH
            return real if is_torch else substitute(reader) or real
        if next_hook is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {attribute!r}")
        return next_hook(attribute)

    vars(module)["__getattr__"] = hook


def stand_in_class(real: type, name: str, build: Function, **attributes: Any) -> type:
    """A class that makes its instances with `build`, for types that cannot be subclassed."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return build(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __getattr__(cls, attribute: str) -> Any:
            return getattr(real, attribute)

    module, _, short_name = name.rpartition(".")
    return StandIn(short_name, (), {"__module__": module, **attributes})
