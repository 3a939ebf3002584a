"""All that puts a tensor on the "device" or takes it off: moves, factories, pinning and loading."""

from __future__ import annotations

import warnings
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

_PINNED = "Pinned memory was ordinary memory."
_LOADED = "Checkpoints meant for the GPU were loaded on the CPU."
_AHEAD_OF_CUDA = 19  # torch tries its loaders from the lowest number, and CUDA's is 20
_TYPE_NAMES = "BFloat16 Bool Byte Char Double Float Half Int Long Short".split()
_RANDOM = (
    "Random numbers meant for the GPU came from the CPU's generator, "
    "so the job may fail at another step than it did on the GPU."
)
_FACTORIES = {
    torch: """
        arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_permuted
        empty_strided eye from_file full full_like hamming_window hann_window kaiser_window
        linspace logspace normal ones ones_like rand rand_like randint randint_like randn
        randn_like randperm range scalar_tensor sparse_bsc_tensor sparse_bsr_tensor
        sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor tensor
        tril_indices triu_indices zeros zeros_like
    """,
    torch.fft: "fftfreq rfftfreq",
    getattr(torch, "nested", None): "as_nested_tensor nested_tensor",
    torch.Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}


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
    _cover_factories()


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
    note(_PINNED)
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


def _cover_factories() -> None:
    """Cover all that makes a tensor, a generator or an optimizer, and can be asked for a GPU."""
    if torch_compat.device_constructors is not None:
        # A default device applies to the functions in this cached set: fill it with the real ones.
        torch_compat.device_constructors()
    for owner, names in _FACTORIES.items():
        for name in names.split():
            wrap(owner, name, _factory)
    wrap(torch_compat.DeviceContext, "__init__", _default_device)
    wrap(torch_compat.DeviceContext, "__torch_function__", _under_default_device)
    wrap(torch.utils.data.DataLoader, "__iter__", _iterate_loader)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set as true but no accelerator")
    torch.Generator = stand_in_class(torch.Generator, "torch.Generator", _generator)  # type: ignore[misc, assignment]
    for optimizer in vars(torch.optim).values():
        if isinstance(optimizer, type) and optimizer.__base__ is not object:
            wrap(optimizer, "__init__", _without_gpu_options)


def _factory(original: Function, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("pin_memory"):
        note(_PINNED)
        kwargs["pin_memory"] = False
    on_gpu = "device" in kwargs and is_gpu(kwargs["device"])
    if on_gpu:
        kwargs["device"] = HOST
    # One call for both cases: torch.jit.trace compares the source lines of two runs.
    made = original(*args, **kwargs)
    if not on_gpu:
        return made
    if original.__name__.startswith(("rand", "normal")):
        note(_RANDOM)
    if original.__name__ in ("as_tensor", "asarray"):  # which may share their argument's memory
        return finish_move_to_device(made, made)
    return fake_device_storages.add(made)


def _default_device(original: Function, context: Any, device: Any) -> None:
    """Both `torch.set_default_device` and `with torch.device(...)` make such a context."""
    original(context, HOST if is_gpu(device) else device)
    if is_gpu(device):
        context.device = DEVICE


def _under_default_device(
    original: Function, context: Any, func: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    uses_default = context.device is DEVICE and (kwargs or {}).get("device") is None
    result = original(context, func, types, args, kwargs)
    if uses_default and func in torch_compat.device_constructors():
        fake_device_storages.add(result)
    return result


def _iterate_loader(original: Function, loader: Any) -> Any:
    if loader.pin_memory:
        note(_PINNED)
    return original(loader)


def _without_gpu_options(original: Function, *args: Any, **kwargs: Any) -> None:
    for option in filter(kwargs.get, ("capturable", "fused")):
        if option == "capturable" or not torch_compat.has_kernel("aten::_fused_adam_", "CPU"):
            note(f"The optimizer's {option}=True was turned off.")
            kwargs[option] = False
    original(*args, **kwargs)


def _generator(device: Any = "cpu") -> Any:
    if is_gpu(device):
        note(_RANDOM)
        device = HOST
    return torch_compat.Generator(device)
