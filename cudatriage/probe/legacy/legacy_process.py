"""Starts the old-torch checks in a process that has imported an old torch."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import torch_compat
from ..protocol import records
from ..protocol.versions import OLDEST_CHECKED_TORCH
from ..replacing import Function, replace_method
from ..startup import device
from ..startup.probed_process import ProbedProcess


class LegacyProcess(ProbedProcess):
    is_old_torch = True

    def _find_gpu(self) -> str | None:
        """An old torch starts the driver to count its GPUs, so another process asks."""
        if getattr(torch.version, "hip", None):
            return "cuda" if os.path.exists("/dev/kfd") else None
        return "cuda" if torch.version.cuda and device.driver_has_gpu() else None

    def _patch_torch(self) -> None:
        settings, recorder = self._settings, self._recorder
        if settings.mode == "scan":  # to go on would be to train the whole model for nothing
            self._halt(records.Halt("too-old"))
        with recorder.surviving("ranks"):
            self._follow_ranks()
        # Each check waits for the GPU, which `watch` promises not to do.
        is_wanted = not settings.is_hands_off or settings.device == "cpu"
        if is_wanted and torch_compat.VERSION >= OLDEST_CHECKED_TORCH:
            with recorder.surviving("its checks"):
                self._start_checks()
        self._hide_gpus()

    def _start_checks(self) -> None:
        """Wrap the ops. The modules for that are imported late, as they need torch 1.7."""
        from .describing import Describer, RecentBatches, StepCount
        from .wrapped_ops import WrappedOps

        if self._falls_back:
            with self._recorder.surviving("the CPU fallback"):
                self._fall_back()
        if hasattr(torch, "compile"):
            replace_method(torch, "compile", self._compile_with_breaks)
        steps, batches = StepCount(self._on_step), RecentBatches()
        steps.install()
        with self._recorder.surviving("the batch's samples"):
            batches.install()
        describer = Describer(steps, batches)
        WrappedOps(describer, self._emit, self._seems_on_device if self.on_cpu else None).install()

        def explain_subscript(error: BaseException) -> None:
            finding = describer.subscript(error)
            if finding is not None:
                self._emit(finding)

        # The index may be a plain number, so this counts only as the account of a GPU's fault.
        if self._settings.attempt > 1:
            self._investigate = explain_subscript
        self._recorder.emit(records.ChecksStarted())

    def _compile_with_breaks(self, _compile: Function, *args: Any, **options: Any) -> Any:
        """The compiler cannot see through a wrapped op, which is an error for one whole graph."""
        if options.pop("fullgraph", False):
            self._note_change("torch.compile was allowed to break its graph.")
        return _compile(*args, **options)
