"""Runs unedited CUDA code on the CPU, by patching the places where torch is asked for CUDA.

Patches, unlike a TorchFunctionMode, reach every thread and cost nothing on the ops in between.
"""

from __future__ import annotations

from typing import Callable

from . import moves, parallel, patching, runtime
from .limits import explain
from .placement import fake_device_storages, is_on_device

__all__ = ["explain", "install", "is_on_device"]

_NO_AMP = "Autocast and GradScaler were off, so an fp16 overflow will not come back."


def install(note_change: Callable[[str], None], is_old_torch: bool = False) -> None:
    """Map CUDA to the CPU for the rest of the process.

    `note_change` gets one sentence for each kind of change, when the job first relies on it.
    With `is_old_torch`, mixed precision switches itself off, and `is_cuda` stays false.
    """
    patching.report_changes_to(note_change)
    for part in (moves, runtime, parallel):
        part.install()
    if is_old_torch:
        fake_device_storages.on_first_use.append(lambda: patching.note(_NO_AMP))
        return
    from . import amp, attention, device_attributes  # which need Python 3.9 and torch 2.1

    amp.install()
    attention.install()
    runtime.pass_for_a_cuda_build()
    fake_device_storages.on_first_use.append(device_attributes.install)
