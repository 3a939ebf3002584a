"""Looks for the batches that a job makes without a DataLoader, and decides when to look.

Looking slows Python down. So it begins once the job has an optimizer and no loader, or uses its
model before any loader. It ends at the first pass over a loader, unless it has found something.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from ..hooks import events
from ..replacing import Function, replace_method
from ..thread_state import in_loader, state
from .draws import OwnLoader
from .generators import Generators
from .hand_slices import HandSlices
from .recordings import BatchFollower


class OwnBatches:
    def __init__(
        self,
        follower: BatchFollower,
        deliver: Callable[[OwnLoader, Any], Any],
        catch_up: Callable[[], None],
    ) -> None:
        """`deliver` takes a generator's batches. `catch_up` is called once it is at rest again."""
        self.has_loader = False  # the job has built one
        self._follower, self._deliver, self._catch_up = follower, deliver, catch_up
        self._turn = 0  # counts the calls of modules and the backward passes
        self._is_on = self._is_over = self._is_behind = False
        self._slices = HandSlices(lambda: self._turn, self._is_from_batch)
        self.token_rows = self._slices.token_rows
        self._generators = Generators(lambda: self._turn, self._is_from_batch, self._yielded)

    def install(self) -> None:
        self._hook = register_module_forward_pre_hook(self._model_used)
        events.backward_starting.subscribe(self._model_used)
        replace_method(Optimizer, "__init__", self._build_optimizer)

    def _build_optimizer(self, build: Function, *args: Any, **options: Any) -> None:
        build(*args, **options)
        if not self.has_loader:
            self._start()

    def _model_used(self, *_: Any) -> None:
        if self._is_over or state.ours or in_loader():
            return
        self._turn += 1
        self._start()
        if self._is_behind:
            self._is_behind = False
            self._catch_up()

    def _start(self) -> None:
        if (
            self._is_on
            or self._is_over
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        self._is_on = True
        self._follower.indexing.on_index = self._slices.index
        self._follower.indexing.start()
        if sys.gettrace() is None:  # or else a debugger has it
            self._generators.note_start()
            sys.settrace(self._generators.trace)

    def loader_used(self) -> None:
        """Hear that the job has begun a pass over a DataLoader of its own."""
        if self._is_over or self._slices.loops or self._generators.streams:
            return
        self._is_over, self._follower.indexing.on_index = True, None
        self._hook.remove()
        if sys.gettrace() == self._generators.trace:
            sys.settrace(None)

    def _yielded(self, loader: OwnLoader, batch: Any) -> Any:
        self._is_behind = True
        return self._deliver(loader, batch)

    def _is_from_batch(self, tensor: Tensor) -> bool:
        return self._follower.lineage(tensor).batch is not None
