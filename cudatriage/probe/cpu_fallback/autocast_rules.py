"""The casts that CUDA's autocast makes and the CPU's leaves out.

Without them `exp`, `pow` or `sum` would stay in fp16 and overflow where no GPU does. The groups
follow ATen's autocast_mode.h.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import torch_compat
from ..replacing import Function
from ..tensors import map_arguments, tensors_in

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
    low_precision = functools.partial(torch.get_autocast_dtype, "cpu")
    _enabled = functools.partial(torch.is_autocast_enabled, "cpu")
else:
    low_precision = functools.partial(torch.get_autocast_cpu_dtype)
    _enabled = functools.partial(torch.is_autocast_cpu_enabled)


def in_force() -> bool:
    """Whether this thread is inside an autocast that stands for CUDA's."""
    return bool(_libraries) and _enabled()


@functools.cache
def install() -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    known = set(torch_compat.all_op_names())
    has_kernel = torch_compat.has_kernel
    for names, choose_dtype in (
        (_LOW_PRECISION, lambda _: low_precision()),
        (_FLOAT32, lambda _: torch.float32),
        (_WIDEST, _widest),
    ):
        for name in names.split():
            op = f"aten::{name}"
            if op in known and has_kernel(op, "AutocastCUDA") and not has_kernel(op, _KEY):
                library.impl(name, _kernel(name, choose_dtype), _KEY)


def castable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CASTABLE


def _widest(arguments: Any) -> torch.dtype:
    dtypes = {value.dtype for value in tensors_in(arguments, {}) if castable(value)}
    return torch.float32 if torch.float32 in dtypes else low_precision()


def _kernel(name: str, choose_dtype: Function) -> Function:
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    autocast = torch_compat.DispatchKeySet(torch_compat.DispatchKey.AutocastCPU)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = choose_dtype(args)
        with torch_compat.without_keys(autocast):
            args, kwargs = map_arguments(lambda x: x.to(dtype) if castable(x) else x, args, kwargs)
            return op(*args, **kwargs)

    return kernel
