"""Moves between host and "device", pinned memory, and the `torch.cuda.FloatTensor` types."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_compat
from . import device_attributes
from .patching import Function, note, replace, stand_in_class, wrap
from .placement import (
    DEVICE,
    HOST,
    brought_to_host,
    copy,
    fake_device_storages,
    finish_move_to_device,
    is_gpu,
    seems_on_device,
)

PINNED = "Pinned memory was ordinary memory."

_TYPE_NAMES = """
    BFloat16 Bool Byte Char Double Float Half Int Long Short
""".split()


def install() -> None:
    wrap(torch.Tensor, "to", _to)
    wrap(torch.Tensor, "cpu", _cpu)
    wrap(torch.Tensor, "type", _type)
    wrap(torch.Tensor, "type_as", _type_as)
    replace(torch.Tensor, "cuda", _cuda)
    replace(torch.Tensor, "pin_memory", _pin_memory)
    replace(torch.Tensor, "record_stream", lambda tensor, stream: None)
    wrap(*torch_compat.PARSE_TO, _parse_to)
    wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name in _TYPE_NAMES:
        setattr(torch.cuda, f"{name}Tensor", _cuda_type(f"{name}Tensor"))
    # A lazy module's parameters refuse every method that is not on this list.
    torch_compat.lazy_tensor_methods.extend([torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.cuda])
    fake_device_storages.on_first_use.append(device_attributes.install)


def _to(original: Function) -> Function:
    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        target = kwargs.get("device", args[0] if args else None)
        to_gpu = is_gpu(target)
        if to_gpu:
            args, kwargs = _to_host(args, kwargs)
        result = original(self, *args, **kwargs)
        if to_gpu or (isinstance(target, torch.Tensor) and seems_on_device(target)):
            return finish_move_to_device(self, result)
        # Only the word is a sure move: a torch.device("cpu") may be another tensor's `.device`.
        if type(target) is str and target == "cpu":
            return _finish_move_to_host(self, result)
        return result

    return to


def _to_host(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "device" in kwargs:
        return args, {**kwargs, "device": HOST}
    return (HOST, *args[1:]), kwargs


def _finish_move_to_host(source: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    if converted is source and source in fake_device_storages:
        converted = copy(source)
    brought_to_host[converted] = True
    return converted


def _cpu(original: Function) -> Function:
    return lambda self, *args, **kwargs: _finish_move_to_host(self, original(self, *args, **kwargs))


def _cuda(
    tensor: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    return tensor.to(DEVICE, memory_format=memory_format)


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    note(PINNED)
    return copy(tensor)


def _parse_to(original: Function) -> Function:
    """Module.to reads its arguments with this, and hands the device on to Tensor.to."""

    def parse_to(*args: Any, **kwargs: Any) -> Any:
        if not is_gpu(kwargs.get("device", args[0] if args else None)):
            return original(*args, **kwargs)
        args, kwargs = _to_host(args, kwargs)
        return (DEVICE, *original(*args, **kwargs)[1:])

    return parse_to


def _cuda_type(name: str) -> type:
    host_type = getattr(torch, name)

    def build(*args: Any, device: Any = None) -> torch.Tensor:
        return fake_device_storages.add(host_type(*args))

    return stand_in_class(host_type, f"torch.cuda.{name}", build, host_type=host_type, is_cuda=True)


def _host_type(tensor_type: Any) -> Any:
    """The CPU's twin of a CUDA tensor type, given as a class or by name; otherwise None."""
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        return tensor_type.replace(".cuda", "")
    return getattr(tensor_type, "host_type", None)


def _type(original: Function) -> Function:
    def type_(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        host_type = _host_type(dtype)
        if host_type is None:
            return original(self, dtype, *args, **kwargs)
        return finish_move_to_device(self, original(self, host_type, *args, **kwargs))

    return type_


def _type_as(original: Function) -> Function:
    def type_as(self: torch.Tensor, other: torch.Tensor) -> Any:
        result = original(self, other)
        return finish_move_to_device(self, result) if other in fake_device_storages else result

    return type_as


def _set_default_tensor_type(original: Function) -> Function:
    return lambda tensor_type: original(_host_type(tensor_type) or tensor_type)
