"""Replaces a function or a method with one of ours, which is handed the original.

def counting_save(save, *args, **options):
    saves.append(args)
    return save(*args, **options)

replace_method(torch, "save", counting_save)
"""

from __future__ import annotations

import functools
from typing import Any, Callable

Function = Callable[..., Any]
Around = Function  # is given the original, and then the call's arguments


class NativeReplacement:
    """Unlike a Python function, and like a native one, it is no method of a class that holds it."""

    def __init__(self, original: Function, around: Around, module: str, name: str) -> None:
        self.__wrapped__, self._around = original, around
        self.__module__, self.__doc__ = module, original.__doc__
        self.__name__ = self.__qualname__ = name

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._around(self.__wrapped__, *args, **options)

    def __reduce__(self) -> str:
        """By name, so that a pickled model also loads without the probe."""
        return self.__name__


def replace_function(module: Any, name: str, around: Around) -> NativeReplacement:
    """Replace a module's native function, so that the job cannot tell the two apart."""
    replacement = NativeReplacement(getattr(module, name), around, module.__name__, name)
    setattr(module, name, replacement)
    return replacement


def replace_method(owner: Any, name: str, around: Around) -> Function:
    """Replace a class's method, or a module's function, with a Python function."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **options: Any) -> Any:
        return around(original, *args, **options)

    setattr(owner, name, method)
    return method
