"""Which devices mean the GPU, and which tensors the job believes to be there.

Only what was moved to the "device" or made on it is known, with its views. Following the
results of every op as well would cost more than the whole probe.
"""

from __future__ import annotations

import threading
import weakref
from numbers import Integral
from typing import Any, Callable

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import torch_compat
from .patching import note

HOST = torch.device("cpu")
# Equal to HOST, so torch runs on it; told apart by identity, so a move to it still copies.
DEVICE = torch.device("cpu")

_MOVED = "Tensors and modules meant for the GPU stayed on the CPU; each move still made a copy."
_FIRST_SWEEP = 256


def is_gpu(device: Any) -> bool:
    kind = type(device)
    if kind is type(HOST):
        return device is DEVICE or device.type == "cuda"
    if kind is str:
        return bool(device == "cuda" or device.startswith("cuda:"))
    # As numbers, NumPy's included, devices are GPUs.
    return kind is not bool and isinstance(device, Integral)


def _storage(tensor: torch.Tensor) -> Any:
    try:
        with torch_compat.without_torch_function():
            return torch_compat.storage_of(tensor)
    except RuntimeError:  # sparse, or wrapped by vmap
        return None


class StorageSet:
    """Some storages, each for as long as it lives. A tensor is in the set if its storage is."""

    def __init__(self) -> None:
        # A weak reference frees the data, yet keeps its address from going to another storage.
        self._by_address: dict[int, StorageWeakRef] = {}
        self._sweep_at = _FIRST_SWEEP
        self._sweeping = threading.Lock()
        self.in_use = False

    def __contains__(self, tensor: torch.Tensor) -> bool:
        if not self.in_use:
            return False
        storage = _storage(tensor)
        return storage is not None and torch_compat.storage_id(storage) in self._by_address

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        self.in_use, storage = True, _storage(tensor)
        if storage is not None:
            self._by_address[torch_compat.storage_id(storage)] = StorageWeakRef(storage)
            if len(self._by_address) > self._sweep_at:
                self._sweep()
        return tensor

    def _sweep(self) -> None:
        if not self._sweeping.acquire(blocking=False):
            return
        try:
            for address, reference in self._by_address.copy().items():
                if reference.expired():
                    del self._by_address[address]
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._by_address))
        finally:
            self._sweeping.release()


class FakeDeviceStorages(StorageSet):
    """The storages that stand for device memory."""

    def __init__(self) -> None:
        super().__init__()
        self.on_first_use: list[Callable[[], None]] = []

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.in_use:
            self.in_use = True
            note(_MOVED)
            for callback in self.on_first_use:
                callback()
        return super().add(tensor)


fake_device_storages = FakeDeviceStorages()
# The results of `.cpu()`, by their id.
brought_to_host: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def seems_on_device(tensor: torch.Tensor) -> bool:
    """Whether the tensor is known to be on the "device", or comes from weights that may be."""
    return tensor in fake_device_storages or (
        fake_device_storages.in_use and tensor.grad_fn is not None
    )


def is_on_device(tensor: torch.Tensor) -> bool | None:
    """Whether a GPU would hold the tensor. None for most results of ops, which are not followed."""
    if seems_on_device(tensor):
        return True
    return None if fake_device_storages.in_use and id(tensor) not in brought_to_host else False


def finish_move_to_device(source: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    """Finish a move to the "device": `converted` is `source` after any change of dtype."""
    # `x.clone().requires_grad_().to(device)` must stay a leaf, as it does when x is on a GPU.
    tracked = source.requires_grad and not isinstance(source, torch.nn.Parameter)
    if converted is source and not tracked and source not in fake_device_storages:
        converted = copy(source)
    return fake_device_storages.add(converted)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    # torch.jit.trace runs twice, and fails if only one of the runs copies.
    if torch_compat.jit_tracing_state() or isinstance(tensor, torch_compat.LazyTensor or ()):
        return tensor
    return tensor.to(HOST, copy=True)
