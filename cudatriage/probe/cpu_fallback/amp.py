"""Mixed precision: CUDA's autocast becomes the CPU's, and GradScaler stays live.

CUDA's own casts are added. Without them `exp`, `pow` or `sum` would stay in fp16 and overflow where
no GPU does. Their groups follow ATen's autocast_mode.h.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import torch_compat
from ..replacing import Function
from ..tensors import map_arguments, tensors_in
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
_LOW_PRECISION = """
    _convolution addmv addr chain_matmul convolution einsum gru_cell linalg_multi_dot lstm_cell mv
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin cosh cosine_similarity cumprod
    cumsum dist erfinv exp expm1 frobenius_norm.dim group_norm layer_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp
    native_layer_norm norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh softmax.int softplus
    sum sum.dim_IntList tan upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_KEY = "AutocastCPU"
_libraries: list[torch.library.Library] = []  # kernels last only as long as their Library

# The functions without a device argument are the only ones in torch 2.1, and deprecated later.
if hasattr(torch, "get_autocast_dtype"):
    _low_precision = functools.partial(torch.get_autocast_dtype, "cpu")
    _enabled = functools.partial(torch.is_autocast_enabled, "cpu")
else:
    _low_precision = functools.partial(torch.get_autocast_cpu_dtype)
    _enabled = functools.partial(torch.is_autocast_cpu_enabled)


def install() -> None:
    wrap(torch.autocast, "__init__", _autocast)
    if hasattr(torch, "get_autocast_dtype"):
        for name in _DTYPE_SETTINGS:
            wrap(torch, name, _autocast_setting)
        wrap(*torch_compat.CAST_INPUTS, _cast_inputs)
    else:
        wrap(torch, "is_autocast_enabled", lambda real: real() or _in_force())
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
    _add_cuda_casts()
    if dtype is torch.float16 and not _CPU_HAS_AMP:
        note(_NO_FP16)
        return torch.bfloat16, True
    return dtype, True


def _autocast_setting(original: Function, device_type: str = "cuda", *args: Any) -> Any:
    """While a mapped autocast is on, questions about CUDA's are questions about the CPU's."""
    if device_type == "cuda" and _in_force():
        device_type = "cpu"
    return original(device_type, *args)


def _gpu_dtype(original: Function) -> Any:
    if _in_force():
        return _low_precision()
    return torch.get_autocast_dtype("cuda") if hasattr(torch, "get_autocast_dtype") else original()


def _cast_inputs(original: Function, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """torch calls this for `custom_fwd(cast_inputs=...)`."""
    return original(value, "cpu" if device_type == "cuda" else device_type, dtype)


def _old_cast_inputs(original: Function, value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if _is_castable(value) else original(value, dtype)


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


def _in_force() -> bool:
    """Whether this thread is inside an autocast that stands for CUDA's."""
    return bool(_libraries) and _enabled()


@functools.cache
def _add_cuda_casts() -> None:
    """Make the casts that CUDA's autocast makes and the CPU's leaves out."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    known = set(torch_compat.all_op_names())
    has_kernel = torch_compat.has_kernel
    for names, choose_dtype in (
        (_LOW_PRECISION, lambda _: _low_precision()),
        (_FLOAT32, lambda _: torch.float32),
        (_WIDEST, _widest),
    ):
        for name in names.split():
            op = f"aten::{name}"
            if op in known and has_kernel(op, "AutocastCUDA") and not has_kernel(op, _KEY):
                library.impl(name, _kernel(name, choose_dtype), _KEY)


def _is_castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CASTABLE


def _widest(arguments: Any) -> torch.dtype:
    dtypes = {value.dtype for value in tensors_in(arguments, {}) if _is_castable(value)}
    return torch.float32 if torch.float32 in dtypes else _low_precision()


def _kernel(name: str, choose_dtype: Function) -> Function:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    autocast = torch_compat.DispatchKeySet(torch_compat.DispatchKey.AutocastCPU)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose_dtype(args)
        with torch_compat.without_keys(autocast):
            args, kwargs = map_arguments(
                lambda x: x.to(dtype) if _is_castable(x) else x, args, kwargs
            )
            return op(*args, **kwargs)

    return kernel
