"""Runs one launch in Triton's interpreter, with our checks.

The interpreter rewrites `triton.language` in place, and does not wholly put it back. So this module
is used only where nothing will be compiled again: under the CPU fallback, or in a forked copy.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import re
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import torch_compat
from ..replacing import replace_method
from ..thread_state import state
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
_ON_FLOATS = re.compile(
    r"create_(f(add|sub|mul|div|rem|neg|ma|cmp\w+)|m(in|ax)(imum|num)f|clampf|dot"
    r"|[su]i_to_fp|fp_(to_\w+|ext|trunc))"
)
_TORCH_NAMES = {"rint": "round", "nearbyint": "round", "finite": "isfinite", "divide": "div"}


class CheckedInterpreter:
    """There is one in a process, as Triton has one builder."""

    def __init__(self) -> None:
        self._builder, self._lock = interpreter.interpreter_builder, threading.RLock()
        self._helpers: dict[Any, Any] | None = None  # during a launch, those that it has called
        repair(self._builder)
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
    names = {"range": kernel_range, **function.__globals__}
    names.update((name, cell.cell_contents) for name, cell in cells)
    replace_libdevice(names)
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


def repair(builder: Any) -> None:
    """Make the interpreter compute what a GPU would, where by itself it does not."""
    for name in filter(_ON_FLOATS.fullmatch, dir(builder)):
        setattr(builder, name, functools.partial(_without_bfloat16, name, getattr(builder, name)))
    for name in filter(re.compile("create_[if]cmp").match, dir(builder)):
        setattr(builder, name, functools.partial(_compare, getattr(builder, name)))
    builder.get_bf16 = lambda value: _narrow(builder.get_fp32(value))
    builder.create_assume = lambda condition: None  # a hint, which no GPU tests
    replace_method(interpreter, "_patch_lang_tensor", _with_loop_bounds)
    replace_method(interpreter, "_patch_lang_core", _with_kernel_range)
    replace_method(interpreter.ReduceOps, "apply", _reduce_without_bfloat16)
    replace_method(interpreter.ScanOps, "apply", _reduce_without_bfloat16)
    for name, member in list(vars(tl.tensor).items()):
        if hasattr(member, "fn"):  # such as `x.sum()`, which only the compiler knows to bind
            setattr(tl.tensor, name, functools.partialmethod(functools.partial(member)))
    for name in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        replace_libdevice(vars(importlib.import_module(name)))


def _with_loop_bounds(patch: Callable[..., Any], tensor: Any, *args: Any) -> None:
    """An older Triton reads a loop's bound in a way that NumPy 2.4 refuses."""
    patch(tensor, *args)
    tensor.__index__ = lambda value: int(value.handle.data.item())


def _with_kernel_range(patch: Callable[..., Any], language: Any, *args: Any) -> None:
    patch(language, *args)
    language.range = kernel_range


def kernel_range(
    arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any
) -> Iterator[Any]:
    """Count in tensors that are as wide as the bounds. The interpreter counts in Python's ints."""
    bounds = [0, arg1] if arg2 is None else [arg1, arg2]
    bounds.append(1 if step is None else step)
    is_wide = any(isinstance(each, tl.tensor) and each.dtype.int_bitwidth > 32 for each in bounds)
    counted = range(*bounds)
    is_wide |= max(abs(counted.start), abs(counted.stop)) >= 2**31
    kind, held_as = (tl.int64, np.int64) if is_wide else (tl.int32, np.int32)
    for value in counted:
        yield tl.tensor(interpreter.TensorHandle(np.array([value], held_as), kind), kind)


def _compare(create: Callable[..., Any], left: Any, right: Any) -> Any:
    """The interpreter gives a comparison its operands' type, which is then refused as a mask."""
    return interpreter.TensorHandle(create(left, right).data, tl.int1)


def _is_bfloat16(value: Any) -> bool:
    """Whether it is a handle of that type, or the type itself."""
    kind = value.dtype if isinstance(value, interpreter.TensorHandle) else value
    return isinstance(kind, tl.dtype) and bool(kind.scalar.is_bf16())


def _widen(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    if isinstance(value, tl.dtype):
        return tl.float32
    return interpreter.TensorHandle(
        (value.data.astype(np.uint32) << 16).view(np.float32), tl.float32
    )


def _narrow(handle: Any) -> Any:
    """Round fp32 to the nearest bf16, and a tie to the even one."""
    bits = handle.data.view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _without_bfloat16(name: str, create: Callable[..., Any], *args: Any) -> Any:
    """Compute in fp32. The interpreter holds bf16 as 16-bit integers, and would add those."""
    if not any(map(_is_bfloat16, args)):
        return create(*args)
    wide = list(map(_widen, args))
    is_cast = isinstance(args[1 % len(args)], tl.dtype)
    result = wide[0] if is_cast and wide[0].dtype == wide[1].scalar else create(*wide)
    gives = args[1] if is_cast else args[2] if name == "create_dot" else args[0]
    return _narrow(result) if _is_bfloat16(gives) and result.data.dtype == np.float32 else result


def _reduce_without_bfloat16(apply: Callable[..., Any], operation: Any, value: Any) -> Any:
    if not (isinstance(value, tl.tensor) and _is_bfloat16(value.dtype)):
        return apply(operation, value)
    return apply(operation, value.to(tl.float32)).to(tl.bfloat16)


def replace_libdevice(names: dict[str, Any]) -> None:
    """Put torch's functions in place of libdevice's, which in the interpreter return None."""
    for name, value in list(names.items()):
        if inspect.isfunction(value) and (value.__module__ or "").endswith(".libdevice"):
            names[name] = functools.partial(_compute_with_torch, value.__name__)


def _compute_with_torch(name: str, *args: Any) -> Any:
    plain = re.sub(r"^fast_(\w+)f$|^(\w+)_r[nzdu]$|^(finite)f$", r"\1\2\3", name)
    function = getattr(torch, _TORCH_NAMES.get(plain, plain), None)
    if function is None:
        raise NotImplementedError(f"libdevice.{name}")
    operands = [
        tl.core.to_tensor(each, _semantic=interpreter.interpreter_semantic) for each in args
    ]
    values = [torch.from_numpy(np.array(_widen(each.handle).data)) for each in operands]
    result, widest = function(*values), max(operands, key=lambda each: len(each.shape))
    if plain == "round":  # libdevice rounds a half away from zero
        result = (values[0] + values[0].sign() / 2).trunc()
    dtype = tl.int1 if result.dtype is torch.bool else getattr(tl, str(result.dtype)[6:])
    kind = tl.block_type(dtype, list(result.shape)) if widest.shape else dtype
    return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), kind)
