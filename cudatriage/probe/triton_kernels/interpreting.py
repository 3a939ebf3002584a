"""Runs one launch in Triton's interpreter, with our checks.

The interpreter rewrites `triton.language` in place, and does not wholly put it back. So this module
is used only where nothing will be compiled again: under the CPU fallback, or in a forked copy.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

from .. import torch_compat
from ..replacing import replace_method
from ..thread_state import state
from . import interpreter_repairs
from .access_checks import AccessChecks, CutShort, LaneTrail, Outcome, interpreter, np, tl
from .arguments import KernelLaunch, Pointer, rebuilt

_TYPE_NAMES = {
    "bool": "int1",
    "float8_e4m3fn": "float8e4nv",
    "float8_e4m3fnuz": "float8e4b8",
    "float8_e5m2": "float8e5",
    "float8_e5m2fnuz": "float8e5b16",
}
_SCALAR_TYPES = ("uint64", "uint32", "int64", "float64")  # that an annotation can ask for


class CheckedInterpreter:
    """There is one in a process, as Triton has one builder."""

    def __init__(self) -> None:
        self._builder, self._lock = interpreter.interpreter_builder, threading.RLock()
        self._prepared: set[int] | None = None  # during a launch, the modules that it has entered
        self._interpreted = functools.cache(interpreter.InterpretedFunction)
        interpreter_repairs.repair(self._builder)
        self._checks = AccessChecks(self._builder)
        triton: Any = importlib.import_module("triton")
        replace_method(triton.JITFunction, "__call__", self._call_helper)

    def run(self, launch: KernelLaunch, filler: int | None = None) -> Outcome:
        """Run the launch on its own tensors. Raises whatever keeps the interpreter from that."""
        with self._lock, np.errstate(all="ignore"), torch_compat.without_dispatch_modes():
            outcome, was_ours = self._checks.begin(launch.name, filler), state.ours
            self._builder.options = dataclasses.replace(
                self._builder.options,
                debug=launch.asserts,
                sanitize_overflow=launch.asserts_overflow,
            )
            self._prepared, state.ours = set(), True
            try:
                self._execute(launch)
                outcome.ended = True
            except CutShort:
                pass
            except Exception:
                if outcome.first is None:  # after a fault, the kernel works on missing values
                    raise
            finally:
                self._prepared, state.ours = None, was_ours
            return outcome

    def _execute(self, launch: KernelLaunch) -> None:
        parameters = inspect.signature(launch.function).parameters
        arguments = {
            name: _kernel_value(value, str(parameters[name].annotation))
            for name, value in launch.arguments.items()
        }
        interpreter_repairs.replace_libdevice(launch.function.__globals__)
        function = self._interpreted(launch.function).rewrite()
        interpreter.GridExecutor(function, list(parameters), launch.grid)(**arguments)

    def _call_helper(
        self, refuse: Callable[..., Any], helper: Any, /, *args: Any, **options: Any
    ) -> Any:
        """Run a `@triton.jit` function that a kernel calls, such as `tl.sum`."""
        if self._prepared is None:
            return refuse(helper, *args, **options)
        function, names = self._interpreted(helper.fn), helper.fn.__globals__
        has_language = any(value is tl or value is tl.core for value in names.values())
        if id(names) in self._prepared or not has_language:
            return function.rewrite()(*args, **options)
        self._prepared.add(id(names))
        interpreter_repairs.replace_libdevice(names)
        return function(*args, **options)  # which first prepares its module's `tl`, slowly


@functools.cache
def checked_interpreter() -> CheckedInterpreter:
    return CheckedInterpreter()


def _kernel_value(value: Any, annotation: str) -> Any:
    """An argument as a compiled kernel would see it. The interpreter leaves a float as it is."""
    if "constexpr" in annotation:
        return value
    if isinstance(value, tuple):
        return rebuilt(value, [_kernel_value(item, "") for item in value])
    if isinstance(value, Pointer):
        element = value.dtype
        if isinstance(element, str):
            element = getattr(tl, _TYPE_NAMES.get(element, element))
        kind = tl.pointer_type(element)
        handle = interpreter.TensorHandle(np.array([value.address], np.uint64), kind)
        handle.trail = LaneTrail((value,), {})
        return tl.tensor(handle, kind)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return value
    name = "float32" if isinstance(value, float) else "int32"
    if name == "int32" and not -(2**31) <= value < 2**31:
        name = "int64" if value < 2**63 else "uint64"
    annotation = annotation.replace("fp64", "float64")
    name = next((each for each in _SCALAR_TYPES if annotation.endswith(each)), name)
    kind = getattr(tl, name)
    return tl.tensor(interpreter.TensorHandle(np.array([value]).astype(name), kind), kind)
