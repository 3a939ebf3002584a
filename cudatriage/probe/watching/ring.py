"""Copies of the latest checked arguments, made with no wait, and judged only after a crash.

A copy to the host is queued just ahead of the op's kernel. If that kernel asserts, its copy has
landed and no later one ever will:

    slot      embedding   cross_entropy   embedding   cross_entropy
    holds     good ids    a label of 7    the mark    the mark

Each slot is marked before its copy is queued, so reading stops at the first mark. Without that,
an older slot's bytes would blame an innocent op.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import mmap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..provenance.op_log import Geometry, OpSite
from ..tensors import size_in_bytes, whole_storage

SLOTS = 512  # more checked ops than the host can queue ahead of the device
SLOT_BYTES = 2**16
_MARK = b"\xa5\x5a\xc3\x3c\x96\x69\xe1\x1e"
_PORTABLE = 1  # cudaHostRegister's flag for memory that every device can copy to


class Summary(NamedTuple):
    """Of a tensor that is too large to copy, or whose rule is more than a range."""

    bad_count: int
    position: int  # of the first bad element, flattened
    value: float


class Slot(NamedTuple):
    need: Requirement  # with the host's copy, or an empty tensor of that dtype, as its tensor
    geometry: Geometry  # of the tensor within the copy
    site: OpSite
    last_batch: int  # the serial of the latest one when the op was called
    start: int
    size: int
    is_summary: bool
    is_total: bool


class Ring:
    def __init__(self) -> None:
        self.entries: collections.deque[Slot] = collections.deque(maxlen=SLOTS)
        # Our own memory: CUDA does not promise that what it allocated outlives an assert.
        self._memory = mmap.mmap(-1, SLOTS * SLOT_BYTES, access=mmap.ACCESS_COPY)
        self._bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._count = 0
        self._is_pinned = False

    def add(self, need: Requirement, site: OpSite, last_batch: int) -> None:
        tensor = need.tensor.detach()
        if not tensor.numel():
            return
        if tensor.is_cuda and not self._is_pinned:
            self._pin()
        is_summary = not need.is_plain_range or size_in_bytes(tensor) > SLOT_BYTES
        # A view's whole storage is what can be matched to a batch, and needs no kernel to copy.
        is_whole = not is_summary and tensor.untyped_storage().nbytes() <= SLOT_BYTES
        copied = _summary(need) if is_summary else whole_storage(tensor) if is_whole else tensor
        start, size = self._count % SLOTS * SLOT_BYTES, size_in_bytes(copied)
        self._count += 1
        for at, mark in _marks(start, size):
            self._memory[at : at + len(mark)] = mark
        slot = self._bytes[start : start + size].view(copied.dtype).view(copied.shape)
        slot.copy_(copied, non_blocking=True)
        kept = torch.empty(0, dtype=tensor.dtype, device="cpu") if is_summary else slot
        entry = Slot(
            on_copy(need, kept),
            Geometry.of(tensor) if is_whole else _dense(tensor),
            site,
            last_batch,
            start,
            size,
            is_summary,
            need.total is not None,
        )
        self.entries.append(entry)

    def _pin(self) -> None:
        """A copy to memory that is not pinned would wait for the device."""
        address, size = self._bytes.data_ptr(), len(self._memory)
        with contextlib.suppress(AttributeError, OSError):  # a forked worker needs none of it
            self._memory.madvise(mmap.MADV_DONTFORK)
        torch.cuda.check_error(int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)))
        self._is_pinned = True

    def landed(self) -> Iterator[Slot]:
        """Oldest first, up to the first copy that the device never made."""
        for entry in list(self.entries):
            marks = _marks(entry.start, entry.size)
            if any(self._memory[at : at + len(mark)] == mark for at, mark in marks):
                return
            yield entry

    def summary_in(self, entry: Slot) -> Summary:
        count, position, value = (
            self._bytes[entry.start : entry.start + 24].view(torch.float64).tolist()
        )
        return Summary(int(count), int(position), value)


def _dense(tensor: Tensor) -> Geometry:
    shape = tuple(tensor.shape)
    return Geometry(
        tensor.dtype, shape, tuple(math.prod(shape[d + 1 :]) for d in range(len(shape))), 0
    )


def on_copy(need: Requirement, tensor: Tensor) -> Requirement:
    """The same range, for another tensor. It holds on to nothing on the device."""
    copy: Any = dataclasses.replace(need, tensor=tensor, bad=tensor, total=None)
    del copy.bad
    return copy  # type: ignore[no-any-return]


def _marks(start: int, size: int) -> list[tuple[int, bytes]]:
    """At both ends, since a copy may be cut short."""
    last = [(start + size - len(_MARK), _MARK)] if size >= 2 * len(_MARK) else []
    return [(start, _MARK[:size]), *last]


def _summary(need: Requirement) -> Tensor:
    bad = need.bad.reshape(-1)
    position = bad.view(torch.uint8).argmax()
    value = need.tensor.detach().take(position) if need.total is None else need.total
    return torch.stack([each.double() for each in (bad.sum(), position, value)])
