"""Runs unedited CUDA code on the CPU, by patching the places where torch is asked for CUDA.

Patches, unlike a TorchFunctionMode, reach every thread and cost nothing on the ops in between.
"""

from __future__ import annotations

from typing import Callable

from . import amp, factories, loading, moves, optimizers, parallel, patching, runtime, streams
from .limits import explain
from .placement import is_on_device

__all__ = ["explain", "install", "is_on_device"]


def install(note_change: Callable[[str], None]) -> None:
    """Map CUDA to the CPU for the rest of the process.

    `note_change` gets one sentence for each kind of change, when the job first relies on it.
    """
    patching.report_changes_to(note_change)
    for part in (moves, factories, runtime, streams, amp, optimizers, loading, parallel):
        part.install()
