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
import types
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
_prepare_language = vars(interpreter)["_patch_lang"]  # for one function; it is slow


class CheckedInterpreter:
    """There is one in a process, as Triton has one builder."""

    def __init__(self) -> None:
        self._builder, self._lock = interpreter.interpreter_builder, threading.RLock()
        self._helpers: dict[Any, Any] | None = None  # during a launch, those that it has called
        interpreter_repairs.repair(self._builder)
        self._checks = AccessChecks(self._builder)
        triton: Any = importlib.import_module("triton")
        for kind in (triton.JITFunction, interpreter.InterpretedFunction):
            replace_method(kind, "__call__", self._call_helper)

    def run(self, launch: KernelLaunch, filler: int | None = None) -> Outcome:
        """Run the launch on its own tensors. Raises whatever keeps the interpreter from that."""
        with self._lock, np.errstate(all="ignore"), torch_compat.without_dispatch_modes():
            outcome, was_ours = self._checks.begin(launch.name, filler), state.ours
            self._builder.options = dataclasses.replace(
                self._builder.options,
                debug=launch.asserts,
                sanitize_overflow=launch.asserts_overflow,
            )
            self._helpers, state.ours = {}, True
            try:
                self._execute(launch)
                outcome.ended = True
            except CutShort:
                pass
            except Exception:
                if outcome.first is None:  # after a fault, the kernel works on missing values
                    raise
            finally:
                self._helpers, state.ours = None, was_ours
            return outcome

    def _execute(self, launch: KernelLaunch) -> None:
        parameters = inspect.signature(launch.function).parameters
        arguments = {
            name: _kernel_value(value, str(parameters[name].annotation))
            for name, value in launch.arguments.items()
        }
        function = _runnable(launch.function)
        interpreter.GridExecutor(function, list(parameters), launch.grid)(**arguments)

    def _call_helper(
        self, refuse: Callable[..., Any], helper: Any, /, *args: Any, **options: Any
    ) -> Any:
        """Run a `@triton.jit` function that a kernel calls, such as `tl.sum`."""
        if self._helpers is None:
            return refuse(helper, *args, **options)
        if helper.fn not in self._helpers:
            self._helpers[helper.fn] = _runnable(helper.fn)
            if any(value is tl or value is tl.core for value in helper.fn.__globals__.values()):
                _prepare_language(helper.fn)
        return self._helpers[helper.fn](*args, **options)


@functools.cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


def _runnable(function: Any) -> Any:
    """The interpreter's form of a kernel, with globals of its own so that the job's stay whole."""
    rewritten = _rewritten(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    names = {"range": interpreter_repairs.kernel_range, **function.__globals__}
    names.update((name, cell.cell_contents) for name, cell in cells)
    interpreter_repairs.replace_libdevice(names)
    copy = types.FunctionType(rewritten.__code__, names, None, rewritten.__defaults__)
    copy.__annotations__, copy.__kwdefaults__ = rewritten.__annotations__, rewritten.__kwdefaults__
    return copy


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
