"""Puts our functions in the place of others, once the job itself has imported their module.

A replacement is handed the original:

    def counting_save(save, *args, **options):
        saves.append(args)
        return save(*args, **options)

    after_import("torch", lambda torch: replace_method(torch, "save", counting_save))
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

Function = Callable[..., Any]
Around = Function  # is given the original, and then the call's arguments
ModuleAction = Callable[[Any], object]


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


class _Watcher:
    """A finder that lets the others find the module, and steps in when it is loaded."""

    def __init__(self) -> None:
        self.actions: dict[str, list[ModuleAction]] = {}
        self.hurried: set[str] = set()
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real loader until the module runs, and leaves no trace in it."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        self._spec.loader = module.__loader__ = self._real
        with contextlib.ExitStack() as afterwards:
            if self._spec.name in _watcher.hurried and gc.isenabled():
                gc.disable()
                afterwards.callback(_collect_garbage_again)
            self._real.exec_module(module)
            for action in _watcher.actions.pop(self._spec.name, ()):
                action(module)


_watcher = _Watcher()


def _collect_garbage_again() -> None:
    """Count all that was imported as old, or the next collections would each look through it."""
    if not gc.get_freeze_count():  # the job has frozen nothing of its own
        gc.freeze()
        gc.unfreeze()
    gc.enable()


def after_import(name: str, action: ModuleAction) -> None:
    """Call `action(module)` when `name` has been imported: now, if it already is."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    _watcher.actions.setdefault(name, []).append(action)


def hurry_imports(*names: str) -> None:
    """Look for no garbage while these are imported, which takes a sixth of torch's start-up."""
    _watcher.hurried.update(names)
    for name in names:
        after_import(name, lambda module: None)
