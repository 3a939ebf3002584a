"""Keeps ops out of compiled code and CUDA graphs, where no check can see them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import torch_compat
from ..hooks.every_op import ops_unseen
from ..replacing import Function, replace_method


def run_eagerly(note_change: Callable[[str], None]) -> None:
    """Keep the job out of compiled code and graphs, where TORCH_COMPILE_DISABLE is not enough."""

    def compile_nothing(compile_model: Function, *args: Any, **options: Any) -> Any:
        if sys._getframe(2).f_globals.get("__name__", "").startswith(torch_compat.NEED_DYNAMO):
            return _with_dynamo_on(compile_model, *args, **options)
        note_change("torch.compile ran eagerly.")
        # A demand for one whole graph is an error when no graph is made.
        return compile_model(*args, **{**options, "fullgraph": False})

    def graph_nothing(_: Function, callables: Any, *args: Any, **options: Any) -> Any:
        note_change("make_graphed_callables made no CUDA graph.")
        return callables

    replace_method(torch, "compile", compile_nothing)
    for module in (torch.cuda, torch.cuda.graphs):
        replace_method(module, "make_graphed_callables", graph_nothing)


def _with_dynamo_on(compile_model: Function, *args: Any, **options: Any) -> Any:
    """torch.cond and flex_attention have Dynamo find the tensors that their functions close over.

    Without it those get no gradient. It makes no kernels for them, so the checks still see all.
    """
    with torch_compat.dynamo_on():
        compiled = compile_model(*args, **options)

    def run(*arguments: Any, **keywords: Any) -> Any:
        with torch_compat.dynamo_on(), ops_unseen():
            return compiled(*arguments, **keywords)

    return run


def warn_of_own_graphs(warn: Callable[[str], None]) -> None:
    """A graph that the job captures by hand cannot be switched off, so say what that hides."""

    def capture_and_warn(capture_begin: Function, *args: Any, **options: Any) -> Any:
        warn("The job captured a CUDA graph of its own. The ops that it replays are not checked.")
        return capture_begin(*args, **options)

    replace_method(torch.cuda.CUDAGraph, "capture_begin", capture_and_warn)
