"""Stands in for FlashAttention and xformers with torch's own attention, which computes the same.

transformers is simply given its default attention. A job that imports one of the packages itself
gets the functions below, whether or not the package is installed.
"""

from __future__ import annotations

import functools
import importlib.machinery
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..context.stack import is_user, walk
from ..replacing import Function, after_import
from .patching import note, wrap

_STOOD_IN = "torch's own attention stood in for FlashAttention or xformers."


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, scale: Any) -> Tensor:
    """Both packages order the dimensions as batch, position, head and feature."""
    note(_STOOD_IN)
    k, v = (each.repeat_interleave(q.size(2) // each.size(2), 2) for each in (k, v))
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    attended = scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    return attended.transpose(1, 2).contiguous()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    **options: Any,
) -> Tensor:
    for name, value in options.items():
        if name != "deterministic" and (isinstance(value, Tensor) or value):
            raise NotImplementedError(f"FlashAttention's {name} is not supported on the CPU")
    # The last query lines up with the last key.
    queries = torch.arange(k.size(1) - q.size(1), k.size(1))
    ahead = torch.arange(k.size(1)) - queries[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    allowed = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return _attend(q, k, v, allowed, dropout_p, softmax_scale)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **options: Any,
) -> Tensor:
    of_q, of_k = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    sequences = zip(q[None].split(of_q, 1), k[None].split(of_k, 1), v[None].split(of_k, 1))
    return torch.cat([flash_attn_func(*each, *args, **options)[0] for each in sequences])


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **options: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **options: Any) -> Tensor:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **options: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **options)


class LowerTriangularMask:
    """xformers' way to ask for causal attention."""


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    op: Any = None,
) -> Tensor:
    if type(attn_bias).__name__ == LowerTriangularMask.__name__:
        attn_bias = torch.ones(query.size(1), key.size(1), dtype=torch.bool).tril()
    elif attn_bias is not None and not isinstance(attn_bias, Tensor):
        raise NotImplementedError(f"{type(attn_bias).__name__} is not supported on the CPU")
    if query.dim() > 3:
        return _attend(query, key, value, attn_bias, p, scale)
    bias = attn_bias.unsqueeze(-3) if attn_bias is not None else None  # there is just one head
    return _attend(query[:, :, None], key[:, :, None], value[:, :, None], bias, p, scale)[:, :, 0]


_FLASH: list[Any] = [
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_qkvpacked_func,
    flash_attn_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
]
_MODULES: dict[str, list[Any]] = {
    "flash_attn": _FLASH,
    "flash_attn.flash_attn_interface": _FLASH,
    "xformers": [],
    "xformers.ops": [memory_efficient_attention, LowerTriangularMask],
}


class _MissingPackages:
    """The last finder to be asked. Libraries, which have a way of their own, find nothing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _MODULES:
            return None
        frames = (f for f in walk(sys._getframe(1)) if "importlib" not in f.f_code.co_filename)
        importer = next((f for f in frames if f.f_code.co_name != "find_spec"), None)
        if importer is None or not is_user(importer):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        """Leave that to Python."""

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update((each.__name__, each) for each in _MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(_MissingPackages())
    for name, parts in _MODULES.items():
        after_import(name, functools.partial(_replace_functions, parts))
    after_import("transformers.modeling_utils", _cover_transformers)


def _replace_functions(parts: list[Any], module: types.ModuleType) -> None:
    functions = (each for each in parts if isinstance(each, types.FunctionType))
    vars(module).update((each.__name__, each) for each in functions)


def _cover_transformers(module: Any) -> None:
    wrap(module.PreTrainedModel, "_check_and_adjust_attn_implementation", _default_attention)


def _default_attention(
    choose: Function, model: Any, attn_implementation: str | None, *args: Any, **options: Any
) -> Any:
    if "flash" in (attn_implementation or ""):
        note(_STOOD_IN)
        attn_implementation = None
    return choose(model, attn_implementation, *args, **options)
