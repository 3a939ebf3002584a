"""What `tensor.is_cuda` and `tensor.device` answer once the job uses the "device".

Code that branches on them mostly has a CPU path, so torch and libraries hear the truth. Code
that insists on CUDA (an assert, or an `if` that raises) would only die of the truth.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import torch_compat
from ..context.stack import nodes_around
from .patching import Caller, author_of, note
from .placement import DEVICE, HOST, seems_on_device

_TOLD_ON_GPU = "Checks that a tensor is on the GPU were told that it is."


def install() -> None:
    torch.Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    torch.Tensor.device = property(_device)  # type: ignore[assignment]


def _is_cuda(tensor: torch.Tensor) -> bool:
    frame = sys._getframe(1)
    filename = frame.f_code.co_filename
    if _insists_on_cuda(filename, frame.f_lineno):
        note(_TOLD_ON_GPU)
        return True
    return author_of(filename) is Caller.USER and seems_on_device(tensor)


def _device(tensor: torch.Tensor) -> Any:
    device = torch_compat.real_device(tensor)
    frame = sys._getframe(1)
    filename = frame.f_code.co_filename
    author = author_of(filename)
    if author is Caller.TORCH or device != HOST:
        return device
    if _insists_on_cuda(filename, frame.f_lineno):
        note(_TOLD_ON_GPU)
        return torch.device("cuda", torch.cuda.current_device())
    return DEVICE if author is Caller.USER and seems_on_device(tensor) else device


@functools.cache
def _insists_on_cuda(filename: str, line: int) -> bool:
    for node in nodes_around(filename, line) if "cuda" in linecache.getline(filename, line) else ():
        is_assert = isinstance(node, ast.Assert)
        refuses = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
        if (is_assert or refuses) and line in _cuda_tests(node.test, wanted=is_assert):
            return True
    return False


def _cuda_tests(test: ast.expr, wanted: bool) -> Iterator[int]:
    """The lines on which "it is on CUDA" helps `test` to come out as `wanted`."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        yield from _cuda_tests(test.operand, not wanted)
    elif isinstance(test, ast.BoolOp):
        for value in test.values:
            yield from _cuda_tests(value, wanted)
    elif "cuda" in ast.unparse(test):
        negated = isinstance(test, ast.Compare) and (
            isinstance(test.ops[0], (ast.NotEq, ast.NotIn, ast.IsNot))
            != (ast.unparse(test.comparators[0]) == "False")
        )
        if wanted != negated:
            yield from range(test.lineno, (test.end_lineno or test.lineno) + 1)
