"""Replaces torch's own functions, and keeps up the tables in which torch lists them."""

from __future__ import annotations

import torch

from .. import torch_compat
from ..replacing import Around, replace_function, replace_method


def replace_op(module: object, name: str, around: Around) -> None:
    """Does nothing where this torch has no such function. `module` may be torch.Tensor."""
    original = getattr(module, name, None)
    if original is None:
        return
    if module is torch.Tensor:
        method = replace_method(torch.Tensor, name, around)
        if original in (torch_compat.lazy_tensor_methods or ()):
            torch_compat.lazy_tensor_methods.append(method)
        return
    # TorchScript knows a native function by its address, and would try to compile ours.
    op_name = torch_compat.find_jit_builtin(original)
    replacement = replace_function(module, name, around)
    if op_name is not None:
        torch_compat.register_jit_builtin(replacement, op_name)
