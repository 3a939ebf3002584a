"""A launch's arguments, in the form that the interpreter is given."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..tensors import dtype_name


@dataclass(eq=False)
class Pointer:
    """A tensor argument. A kernel may reach all of its storage, as views and strides need."""

    name: str
    dtype: Any  # torch's name for it, or Triton's own type
    address: int
    start: int  # of the storage
    end: int
    tensor: Tensor | None  # on the host; None where the values were not saved

    @classmethod
    def to(cls, name: str, tensor: Tensor, dtype: Any = None) -> Pointer:
        storage = tensor.untyped_storage()
        start, dtype = storage.data_ptr(), dtype or tensor.dtype
        address = start + int(tensor.storage_offset()) * tensor.element_size()
        dtype = dtype_name(dtype) if str(dtype).startswith("torch.") else dtype
        return cls(name, dtype, address, start, start + storage.nbytes(), tensor)


@dataclass
class KernelLaunch:
    """One call of `kernel[grid](...)`, after `autotune` and `heuristics` have had their say."""

    function: Callable[..., Any]
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # with a Pointer for each tensor
    pointers: list[Pointer]
    asserts: bool  # a GPU leaves `tl.device_assert` out, unless the kernel is built to debug
    asserts_overflow: bool

    @classmethod
    def of(
        cls,
        kernel: Any,
        grid: Any,
        args: tuple[Any, ...],
        options: dict[str, Any],
        point_to: Callable[[str, Tensor, Any], Pointer] = Pointer.to,
    ) -> KernelLaunch:
        signature, pointers = inspect.signature(kernel.fn), []
        bound = signature.bind(
            *args, **{k: options[k] for k in signature.parameters if k in options}
        )
        bound.apply_defaults()

        def convert(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                items = (convert(f"{name}[{at}]", item) for at, item in enumerate(value))
                return rebuilt(value, list(items))
            is_reinterpreted = type(value).__name__ == "TensorWrapper"
            if not (is_reinterpreted or isinstance(value, Tensor)):
                return value
            pointers.append(point_to(name, value.base if is_reinterpreted else value, value.dtype))
            return pointers[-1]

        sizes = tuple(map(int, grid(dict(bound.arguments)) if callable(grid) else grid))
        arguments = {name: convert(name, value) for name, value in bound.arguments.items()}
        # Under TRITON_INTERPRET, a kernel keeps the options of `jit` in a dictionary.
        built_to_debug = getattr(kernel, "kwargs", vars(kernel)).get("debug")
        debug = options.get("debug", built_to_debug) or os.environ.get("TRITON_DEBUG") == "1"
        overflow = bool(debug and options.get("sanitize_overflow", True))
        return cls(kernel.fn, sizes, arguments, pointers, bool(debug), overflow)

    @property
    def name(self) -> str:
        return self.function.__name__


def rebuilt(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of these items, which is a named one if `like` is."""
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)
