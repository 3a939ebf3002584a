"""Spots a thread that sits in DataParallel or a collective, which blocking launches can hang."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

DEFAULT_SECONDS = 300.0
PLACES = {
    "torch/nn/parallel/distributed.py": "DistributedDataParallel",
    "torch/nn/parallel/": "DataParallel",
    "torch/cuda/nccl.py": "a collective",
    "torch/distributed/distributed_c10d.py": "a collective",
    "torch/distributed/fsdp/": "a collective",
}
BACKWARD = ("torch/autograd/__init__.py", "torch/autograd/graph.py")
# Waiting for other ranks to start is no hang of ours, and has a time-out of its own.
RENDEZVOUS = ("init_process_group", "_new_process_group_helper", "_store_based_barrier")


class StallWatch:
    """Looks for a stall. It counts looks, not seconds, so that time spent suspended is none."""

    def __init__(self, seconds: float, interval: float) -> None:
        self._limit = seconds / interval
        self._looks: dict[tuple[int, int, int], int] = {}

    def stalled_in(self, distributed: bool) -> str | None:
        """Call once each interval. Names the place once one call has lasted too long."""
        earlier, self._looks = self._looks, {}
        for thread, innermost in sys._current_frames().items():
            frame = _outside_threading(innermost)
            place = _place(frame, distributed)
            if place is None:
                continue
            # A new call can reuse the last one's address, and holding its frame would keep its
            # tensors alive. So mark it, with a flag that only a debugger reads.
            key = (thread, id(frame), frame.f_lasti)
            self._looks[key] = 0 if frame.f_trace_lines else earlier.get(key, -1) + 1
            frame.f_trace_lines = False
            if self._looks[key] >= self._limit:
                return place
        return None


def _outside_threading(frame: FrameType) -> FrameType:
    while frame.f_code.co_filename == threading.__file__ and frame.f_back:
        frame = frame.f_back
    return frame


def _place(frame: FrameType, distributed: bool) -> str | None:
    path = frame.f_code.co_filename.replace("\\", "/")
    if frame.f_code.co_name in RENDEZVOUS:
        return None
    if distributed and path.endswith(BACKWARD):
        return "a backward pass, where gradients are exchanged"
    return next((place for part, place in PLACES.items() if part in path), None)


def other_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frame))}"
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
    )
