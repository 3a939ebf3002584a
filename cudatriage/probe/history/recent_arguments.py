"""Copies of the latest checked arguments, made with no wait, and judged only after a crash.

A copy to the host is queued just ahead of the op's kernel. If that kernel asserts, its copy has
landed and no later one ever will:

    slot      embedding   cross_entropy   embedding   cross_entropy
    holds     good ids    a label of 7    the mark    the mark

A slot that still has its mark is passed over, or older bytes would blame an innocent op.

Each slot has a header that describes it, so another process can read the copies after an abort.
"""

from __future__ import annotations

import itertools
import math
import mmap
import pickle
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..tensors import dtype_name, size_in_bytes, unravel, whole_storage
from .batches import Batch
from .op_log import Geometry, OpSite
from .pinned_memory import has_landed, queue_copy

SLOTS = 512  # more checked ops than the host can queue ahead of the device
SLOT_BYTES, HEADER_BYTES = 2**16, 2**12
_HEADERS_AT = SLOTS * SLOT_BYTES
_WAS_READ_AT = _HEADERS_AT + SLOTS * HEADER_BYTES
TOTAL_BYTES = _WAS_READ_AT + mmap.PAGESIZE
MOST_SAMPLES = 32


class Summary(NamedTuple):
    """What is kept of a tensor that is too large to copy, or whose rule is more than a range."""

    bad_count: int
    first: tuple[int, ...]  # the index of the first bad element
    value: float


class Slot(NamedTuple):
    """One checked argument, as it is read back."""

    need: Requirement  # its tensor is the copy, or is empty where there is a summary
    shape: tuple[int, ...]
    summary: Summary | None
    is_total: bool
    site: OpSite
    last_batch: int  # the serial of the latest one when the op was called
    last_samples: list[int]  # the first few in that batch


class RecentArguments:
    def __init__(self, memory: mmap.mmap) -> None:
        """`memory` has TOTAL_BYTES, and is either new or another process's."""
        self.devices: set[torch.device] = set()
        self._memory, self._bytes = memory, torch.frombuffer(memory, dtype=torch.uint8)
        self._modules: list[Any] = [None] * SLOTS
        self._serials = itertools.count()
        self._lock = threading.Lock()

    @property
    def was_read(self) -> bool:
        return bool(self._memory[_WAS_READ_AT])

    def mark_as_read(self) -> None:
        self._memory[_WAS_READ_AT] = 1

    def add(self, need: Requirement, site: OpSite, latest: Batch | None) -> None:
        shape, need = tuple(need.tensor.shape), need.without_repeats()
        tensor = need.tensor.detach()
        if not tensor.numel():
            return
        is_summary = not need.is_plain_range or size_in_bytes(tensor) > SLOT_BYTES
        # A view's whole storage is what can be matched to a batch, and needs no kernel to copy.
        is_whole = not is_summary and tensor.untyped_storage().nbytes() <= SLOT_BYTES
        copied = _summary(need) if is_summary else whole_storage(tensor) if is_whole else tensor
        size, view = size_in_bytes(copied), (tensor.stride(), tensor.storage_offset())
        about = (
            (size, is_summary, need.total is not None, shape),
            (dtype_name(tensor.dtype), tuple(tensor.shape), view if is_whole else None),
            (need.argument, need.needs[:500], need.family),
            (need.low, need.high, need.limit, need.ignored),
            (site.op, site.file, site.line, site.step, False, site.library),
            (latest.serial, (latest.indices or [])[:MOST_SAMPLES]) if latest else (-1, []),
        )
        with self._lock:
            serial = next(self._serials)
            number = serial % SLOTS
            start, header = number * SLOT_BYTES, _HEADERS_AT + number * HEADER_BYTES
            self._memory[header] = 0  # first, since a dead device makes the copy raise
            queue_copy(self._memory, start, copied)
            text = pickle.dumps((serial, *about))
            if len(text) < HEADER_BYTES:
                self._memory[header + 1 : header + 1 + len(text)] = text
                self._memory[header], self._modules[number] = 1, site.module
            self.devices.add(tensor.device)

    def landed(self) -> Iterator[Slot]:
        """The slots that the device did fill, oldest first."""
        places = range(_HEADERS_AT, _WAS_READ_AT, HEADER_BYTES)
        headers = (self._memory[at : at + HEADER_BYTES] for at in places)
        for serial, *about in sorted(pickle.loads(each[1:]) for each in headers if each[0]):
            number, size = serial % SLOTS, about[0][0]
            if has_landed(self._memory, number * SLOT_BYTES, size):
                yield self._slot(number, *about)

    def _slot(self, number: int, *about: Any) -> Slot:
        kind, (dtype, own_shape, view), names, bounds, place, batch = about
        size, is_summary, is_total, shape = kind
        content = self._bytes[number * SLOT_BYTES :][:size].clone()
        dtype, summary = getattr(torch, dtype), None
        if is_summary:
            count, position, value = content.view(torch.float64).tolist()
            repeats = math.prod(shape) // math.prod(own_shape)
            summary = Summary(int(count) * repeats, unravel(int(position), own_shape), value)
            tensor = content.new_empty(0, dtype=dtype)
        elif view:
            tensor = Geometry(dtype, own_shape, *view).view(content.view(dtype)).expand(shape)
        else:
            tensor = content.view(dtype).view(own_shape).expand(shape)
        need = Requirement(names[0], tensor, None, *names[1:], *bounds)
        site = OpSite(*place, self._modules[number])  # type: ignore[call-arg]
        return Slot(need, shape, summary, is_total, site, *batch)


def _summary(need: Requirement) -> Tensor:
    bad = need.bad.reshape(-1)
    position = bad.view(torch.uint8).argmax()
    value = need.tensor.detach().take(position) if need.total is None else need.total
    return torch.stack([each.double() for each in (bad.sum(), position, value)])
