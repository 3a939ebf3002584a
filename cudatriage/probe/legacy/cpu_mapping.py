"""Maps the common ways of asking for CUDA to the CPU.

The job is told that there is a GPU, and torch itself that there is none. So DataParallel, pinned
memory, autocast and GradScaler switch themselves off, as they do on any machine without one.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import traceback
import types
import weakref
from typing import Any, Callable

import torch
from torch import Tensor

from ..replacing import Function, replace_method
from .torch_replacing import replace_op

_FACTORIES = """
    tensor as_tensor asarray zeros ones empty full rand randn randint randperm normal arange range
    linspace logspace eye zeros_like ones_like empty_like full_like rand_like randn_like
    randint_like empty_strided scalar_tensor sparse_coo_tensor tril_indices triu_indices
    hann_window hamming_window bartlett_window blackman_window kaiser_window
""".split()
_TENSOR_FACTORIES = "new new_tensor new_zeros new_ones new_empty new_full".split()
_TENSOR_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()
_NAME, _BYTES = "a made-up GPU", 80 << 30
_ANSWERS: dict[str, object] = {
    "set_device synchronize empty_cache init set_rng_state set_rng_state_all": None,
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": None,
    "current_device memory_allocated max_memory_allocated": 0,
    "memory_reserved max_memory_reserved memory_cached max_memory_cached": 0,
    "get_device_name": _NAME,
    "get_device_capability": (8, 0),
    "get_device_properties": types.SimpleNamespace(
        name=_NAME, total_memory=_BYTES, major=8, minor=0
    ),
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
}
_NEEDS_A_GPU = re.compile(
    r"(?i)not compiled with (CUDA|GPU)|no NVIDIA driver|no CUDA.* (is|are) (available|detected)"
    r"|dummy base class|ATen_cuda|attribute '_cuda_|'CUDA' backend|libcud\w+\.so|CUDA_HOME"
    r"|not (implemented|supported) (for 'Half'|on (the )?CPU)|be (an? |on (an? |the )?)?(CUDA|GPU)"
    r"|support for cuda|Device type CUDA is not supported|CUDA not enabled"
)


def explain_limit(error: BaseException) -> str | None:
    """Why `error` is the mapping's doing, or None where it is not."""
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    is_from_cuda = any(re.match(r"torch\.cuda\b(?!\.amp)", str(name)) for name in modules)
    if not is_from_cuda and not _NEEDS_A_GPU.search(str(error)):
        return None
    return (
        "The job needs more of CUDA than is mapped for an old torch, so this "
        f"{type(error).__name__} says nothing about your code."
    )


def _names_cuda(value: object) -> bool:
    return isinstance(value, (str, torch.device)) and str(value).startswith("cuda")


def _is_gpu(device: object) -> bool:
    return type(device) is int or _names_cuda(device)


_PROBE = __name__.rsplit(".", 2)[0]


def _called_by_torch() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__package__")).startswith(_PROBE):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


class CpuMapping:
    def __init__(self, note_change: Callable[[str], None]) -> None:
        self._note_change = note_change
        self._placed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        visible = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        self._gpus = max(1, len(visible), int(ranks) if ranks.isdecimal() else 1)

    @property
    def is_in_use(self) -> bool:
        return bool(self._placed)

    def seems_on_device(self, tensor: Tensor) -> bool:
        """The results of ops are not followed, but one with a gradient comes from the model."""
        return id(tensor) in self._placed or bool(self._placed and tensor.grad_fn is not None)

    def install(self) -> None:
        replace_op(Tensor, "cuda", lambda _, tensor, *args, **options: self._moved(tensor, tensor))
        replace_op(Tensor, "cpu", self._to_host)
        replace_op(Tensor, "to", self._to)
        replace_op(Tensor, "type", self._type)
        replace_op(Tensor, "pin_memory", lambda _, tensor, *args, **options: tensor)
        for owner, names in ((torch, _FACTORIES), (Tensor, _TENSOR_FACTORIES)):
            for name in names:
                replace_op(owner, name, self._make)
        for kind in _TENSOR_TYPES:
            setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
        replace_op(torch, "set_default_tensor_type", lambda choose, t: choose(_host_type(t)))
        for module in (torch, torch.jit):
            replace_op(module, "load", _load)
        self._make_up_a_gpu()
        if torch.distributed.is_available():
            replace_op(torch.distributed, "init_process_group", self._use_gloo)
            replace_method(torch.nn.parallel.DistributedDataParallel, "__init__", _without_devices)

    def _make_up_a_gpu(self) -> None:
        for names, answer in _ANSWERS.items():
            for name in names.split():
                replace_op(torch.cuda, name, functools.partial(_answer, answer))
        replace_op(torch.cuda, "is_available", lambda _: bool(self._count_gpus()))
        replace_op(torch.cuda, "device_count", lambda _: self._count_gpus())
        replace_method(torch.cuda.device, "__enter__", functools.partial(_answer, None))
        replace_method(torch.cuda.device, "__exit__", functools.partial(_answer, False))

    def _count_gpus(self) -> int:
        if _called_by_torch():
            return 0
        self._note_change("The job was told that there is a GPU.")
        return self._gpus

    def _place(self, tensor: Tensor) -> Tensor:
        self._note_change("Tensors meant for the GPU stayed on the CPU, and autocast was off.")
        self._placed[id(tensor)] = tensor
        return tensor

    def _moved(self, source: Tensor, result: Tensor) -> Tensor:
        """A real move copies, so a later `labels -= 1` must not reach the dataset."""
        is_there = self.seems_on_device(source) or _called_by_torch()  # which is moving a module
        return self._place(result.clone() if result is source and not is_there else result)

    def _to_host(self, _cpu: Function, tensor: Tensor, *args: Any, **options: Any) -> Any:
        result = _cpu(tensor, *args, **options)
        return result.clone() if id(result) in self._placed and not _called_by_torch() else result

    def _to(self, _to: Function, source: Tensor, *args: Any, **options: Any) -> Any:
        if args and _is_gpu(args[0]):
            return self._moved(source, _to(source, "cpu", *args[1:], **options))
        if _is_gpu(options.get("device")):
            return self._moved(source, _to(source, *args, **{**options, "device": "cpu"}))
        return _to(source, *args, **options)

    def _type(self, _type: Function, tensor: Tensor, *args: Any, **options: Any) -> Any:
        return _type(tensor, *map(_host_type, args), **options)

    def _make(self, _factory: Function, *args: Any, **options: Any) -> Any:
        if not _is_gpu(options.get("device")):
            return _factory(*args, **options)
        made = _factory(*args, **{**options, "device": "cpu"})
        return self._moved(made, made) if args and made is args[0] else self._place(made)

    def _use_gloo(self, _init: Function, backend: Any = None, *args: Any, **options: Any) -> Any:
        if backend is None or "nccl" in str(backend).lower():
            self._note_change("gloo stood in for NCCL.")
            backend = "gloo"
        return _init(backend, *args, **options)


def _answer(answer: object, *args: object, **options: object) -> object:
    return answer


def _host_type(kind: object) -> object:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


def _load(_load: Function, f: object, map_location: object = None, *args: Any, **more: Any) -> Any:
    return _load(f, "cpu", *args, **more)


def _without_devices(_init: Function, wrapper: object, *args: Any, **options: Any) -> None:
    """DistributedDataParallel takes the module, and then the two that name devices."""
    devices = ("device_ids", "output_device")
    others = {name: value for name, value in options.items() if name not in devices}
    _init(wrapper, *(None if at in (1, 2) else each for at, each in enumerate(args)), **others)
