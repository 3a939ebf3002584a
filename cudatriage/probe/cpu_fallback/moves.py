"""Moves between host and "device", pinning, loading, and the `torch.cuda.FloatTensor` types."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_compat
from ..replacing import Function
from .patching import note, replace, stand_in_class, wrap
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
_LOADED = "Checkpoints meant for the GPU were loaded on the CPU."
_AHEAD_OF_CUDA = 19  # torch tries its loaders from the lowest number, and CUDA's is 20
_TYPE_NAMES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()


def install() -> None:
    wrap(torch.Tensor, "to", _to)
    wrap(torch.Tensor, "cpu", _cpu)
    wrap(torch.Tensor, "type", _type)
    wrap(torch.Tensor, "type_as", _type_as)
    wrap(torch.Tensor, "cuda", _cuda)
    replace(torch.Tensor, "pin_memory", _pin_memory)
    replace(torch.Tensor, "record_stream", lambda tensor, stream: None)
    wrap(*torch_compat.PARSE_TO, _parse_to)
    wrap(torch, "set_default_tensor_type", lambda choose, kind: choose(_host_type(kind) or kind))
    for name in _TYPE_NAMES:
        setattr(torch.cuda, f"{name}Tensor", _cuda_type(f"{name}Tensor"))
    torch.serialization.register_package(_AHEAD_OF_CUDA, lambda storage: None, _restore)
    for storage_class in torch_compat.STORAGE_CLASSES:
        replace(storage_class, "cuda", _keep)  # as in map_location=lambda s, _: s.cuda()
    wrap(torch.jit, "load", _load_script)


def _to(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    target = kwargs.get("device", args[0] if args else None)
    to_gpu = is_gpu(target)
    if to_gpu:
        args, kwargs = _to_host(args, kwargs)
    result = original(tensor, *args, **kwargs)
    if to_gpu or (isinstance(target, torch.Tensor) and seems_on_device(target)):
        return finish_move_to_device(tensor, result)
    # Only the word is a sure move: a torch.device("cpu") may be another tensor's `.device`.
    if type(target) is str and target == "cpu":
        return _finish_move_to_host(tensor, result)
    return result


def _to_host(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "device" in kwargs:
        return args, {**kwargs, "device": HOST}
    return (HOST, *args[1:]), kwargs


def _finish_move_to_host(source: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    if converted is source and source in fake_device_storages:
        converted = copy(source)
    brought_to_host[id(converted)] = converted
    return converted


def _cpu(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return _finish_move_to_host(tensor, original(tensor, *args, **kwargs))


def _cuda(
    original: Function,
    tensor: torch.Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> torch.Tensor:
    return tensor.to(DEVICE, memory_format=memory_format)


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    note(PINNED)
    return copy(tensor)


def _parse_to(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Module.to reads its arguments with this, and hands the device on to Tensor.to."""
    if not is_gpu(kwargs.get("device", args[0] if args else None)):
        return original(*args, **kwargs)
    args, kwargs = _to_host(args, kwargs)
    return (DEVICE, *original(*args, **kwargs)[1:])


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


def _type(original: Function, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    host_type = _host_type(dtype)
    if host_type is None:
        return original(tensor, dtype, *args, **kwargs)
    return finish_move_to_device(tensor, original(tensor, host_type, *args, **kwargs))


def _type_as(original: Function, tensor: torch.Tensor, other: torch.Tensor) -> Any:
    result = original(tensor, other)
    return finish_move_to_device(tensor, result) if other in fake_device_storages else result


def _restore(storage: Any, location: str) -> Any:
    return _keep(storage) if is_gpu(location) else None


def _keep(storage: Any, *args: Any, **kwargs: Any) -> Any:
    note(_LOADED)
    return storage


def _load_script(load: Function, f: Any, map_location: Any = None, *args: Any, **more: Any) -> Any:
    if is_gpu(map_location):
        note(_LOADED)
    to_host = map_location is None or is_gpu(map_location)
    return load(f, "cpu" if to_host else map_location, *args, **more)
