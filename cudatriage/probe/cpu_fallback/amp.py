"""Mixed precision: CUDA's autocast becomes the CPU's, and GradScaler stays live."""

from __future__ import annotations

from typing import Any

import torch

from .. import torch_compat
from ..replacing import Function
from . import autocast_rules
from .patching import note, replace, wrap
from .placement import fake_device_storages, is_gpu

_CAST = "CUDA autocast ran as CPU autocast, with CUDA's casting rules added."
_NO_FP16 = (
    "fp16 autocast ran in bf16, as this torch has no fp16 kernels for the CPU: "
    "an fp16 overflow will not come back."
)
_SCALED = "GradScaler scaled the loss on the CPU."

# The CPU got its GradScaler kernels, and fp16 for its common ops, in torch 2.3.
_CPU_HAS_AMP = hasattr(torch.amp, "GradScaler")
_DTYPE_SETTINGS = ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")


def install() -> None:
    wrap(torch.autocast, "__init__", _autocast)
    if hasattr(torch, "get_autocast_dtype"):
        for name in _DTYPE_SETTINGS:
            wrap(torch, name, _autocast_setting)
        wrap(*torch_compat.CAST_INPUTS, _cast_inputs)
    else:
        wrap(torch, "is_autocast_enabled", lambda real: real() or autocast_rules.in_force())
        wrap(*torch_compat.OLD_CAST_INPUTS, _old_cast_inputs)
    wrap(torch, "get_autocast_gpu_dtype", _gpu_dtype)
    if _CPU_HAS_AMP:
        wrap(torch.amp.GradScaler, "__init__", _scaler)
    else:
        _enable_old_scaler()


def _autocast(
    original: Function,
    context: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    if is_gpu(device_type):
        device_type, dtype = "cpu", dtype or torch.get_autocast_gpu_dtype()
        dtype, enabled = _as_cuda_would(dtype, enabled)
    elif device_type == "cpu" and dtype is not None and fake_device_storages.in_use:
        # Most likely `device_type=x.device.type`, which would have been "cuda".
        dtype, enabled = _as_cuda_would(dtype, enabled)
    original(context, device_type, dtype, enabled, cache_enabled)


def _as_cuda_would(dtype: torch.dtype, enabled: bool) -> tuple[torch.dtype, bool]:
    if not enabled or dtype not in (torch.float16, torch.bfloat16):
        return (dtype if _CPU_HAS_AMP and dtype is torch.float16 else torch.bfloat16), False
    note(_CAST)
    autocast_rules.install()
    if dtype is torch.float16 and not _CPU_HAS_AMP:
        note(_NO_FP16)
        return torch.bfloat16, True
    return dtype, True


def _autocast_setting(original: Function, device_type: str = "cuda", *args: Any) -> Any:
    """While a mapped autocast is on, questions about CUDA's are questions about the CPU's."""
    if device_type == "cuda" and autocast_rules.in_force():
        device_type = "cpu"
    return original(device_type, *args)


def _gpu_dtype(original: Function) -> Any:
    if autocast_rules.in_force():
        return autocast_rules.low_precision()
    return torch.get_autocast_dtype("cuda") if hasattr(torch, "get_autocast_dtype") else original()


def _cast_inputs(original: Function, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """torch calls this for `custom_fwd(cast_inputs=...)`."""
    return original(value, "cpu" if device_type == "cuda" else device_type, dtype)


def _old_cast_inputs(original: Function, value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if autocast_rules.castable(value) else original(value, dtype)


def _scaler(original: Function, scaler: Any, device: Any = "cuda", *args: Any, **more: Any) -> None:
    original(scaler, "cpu" if is_gpu(device) else device, *args, **more)
    if is_gpu(device) and scaler.is_enabled():
        note(_SCALED)


def _enable_old_scaler() -> None:
    """Give the GradScaler of torch 2.1 and 2.2 the two kernels that it lacks on the CPU."""
    replace(torch.cuda.amp.grad_scaler, "amp_definitely_not_available", lambda: False)
    replace(*torch_compat.UNSCALE_GRADIENTS, _unscale)
    replace(*torch_compat.UPDATE_SCALE, _update_scale)


def _unscale(grads: list[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
    note(_SCALED)
    for grad in grads:
        if not grad.isfinite().all():
            found_inf.fill_(1)
        grad.mul_(inverse.item())


def _update_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> None:
    if found_inf.item():
        scale.mul_(backoff)
        good_steps.zero_()
    elif good_steps.add_(1).item() == interval:
        if (scale * growth).isfinite().all():
            scale.mul_(growth)
        good_steps.zero_()
