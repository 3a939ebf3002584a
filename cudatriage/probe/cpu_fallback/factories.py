"""Everything that makes a tensor, a generator or an optimizer, and can be asked for a GPU."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from .. import torch_compat
from ..replacing import Function
from .moves import PINNED
from .patching import note, stand_in_class, wrap
from .placement import DEVICE, HOST, fake_device_storages, finish_move_to_device, is_gpu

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
        note(PINNED)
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
        note(PINNED)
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
