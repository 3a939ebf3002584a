"""Host memory that a device can copy to with no wait, and that can be read after it has died.

The place of each copy is marked before the copy is queued. One that still has its mark has not been
reached by the device, so the older bytes there are never taken for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import mmap
import os
import socket
import sys
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..protocol.settings import COPIES_SOCKET

_CLOSE_ON_EXEC = 1
_in_use: list[mmap.mmap] = []  # CUDA may copy to pinned memory at any time, so it is never freed
_PORTABLE = 1  # cudaHostRegister's flag for memory that every device can copy to
_MARK = b"\xa5\x5a\xc3\xfc\x96\x69\xe1\x1e"  # a huge number, as an integer and as a float
ALIGNMENT = 16


def queue_copy(memory: mmap.mmap, start: int, tensor: Tensor) -> Tensor:
    """Queue a copy of a tensor that is not empty, and give the host tensor that it will fill."""
    for at, mark in _marks(start, tensor.nbytes):
        memory[at : at + len(mark)] = mark
    slot = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    return slot.view(tensor.shape).copy_(tensor, non_blocking=True)


def has_landed(memory: mmap.mmap, start: int, size: int) -> bool:
    return all(memory[at : at + len(mark)] != mark for at, mark in _marks(start, size))


def _marks(start: int, size: int) -> list[tuple[int, bytes]]:
    """Where a copy's marks go: at both ends, since it may be cut short."""
    last = [(start + size - len(_MARK), _MARK)] if size >= 2 * len(_MARK) else []
    return [(start, _MARK[:size]), *last]


class QueuedCopy(NamedTuple):
    tensor: Tensor  # on the host
    position: int  # in bytes, as if the ring had no end


class CopyRing:
    """Copies of a device's tensors, of which the newest overwrite the oldest."""

    def __init__(self, size: int) -> None:
        self.devices: set[torch.device] = set()
        self._size, self._end = size, 0
        self._memory: Any = None
        self._lock = Lock()

    def add(self, tensor: Tensor) -> QueuedCopy:
        with self._lock:
            if self._memory is None:
                self._memory = allocate(self._size, tensor.device, None)
            if self._end % self._size + tensor.nbytes > self._size:
                self._end += -self._end % self._size
            position = self._end
            self._end += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        self.devices.add(tensor.device)
        return QueuedCopy(queue_copy(self._memory, position % self._size, tensor), position)

    def holds(self, copy: QueuedCopy) -> bool:
        """Whether the copy has landed, and has not been overwritten since."""
        is_recent = self._end - copy.position <= self._size
        start = copy.position % self._size
        return is_recent and has_landed(self._memory, start, copy.tensor.nbytes)


def allocate(size: int, device: torch.device, supervisors_folder: str | None) -> mmap.mmap:
    """Map and pin memory. CUDA does not promise that what it allocates outlives an assert."""
    # An old system lacks memory that can be shared, and a sandbox may refuse to pin it.
    if supervisors_folder and sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
            return _shared(size, device, os.path.join(supervisors_folder, COPIES_SOCKET))
    return _pinned(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), device)


def _shared(size: int, device: torch.device, address: str) -> mmap.mmap:
    """Share the memory with the supervisor, not by /dev/shm, whose room the loaders need."""
    create = ctypes.CDLL(None).memfd_create  # conda's builds of Python leave it out of `os`
    with open(create(b"cudatriage-arguments", _CLOSE_ON_EXEC), "r+b") as file:
        file.truncate(size)
        memory = _pinned(mmap.mmap(file.fileno(), size), device)
        about = {"pid": os.getpid(), "python": sys.executable, "torch": torch.__path__[0]}
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.settimeout(1.0)
            out.connect(address)
            socket.send_fds(out, [json.dumps(about).encode()], [file.fileno()])
    return memory


def _pinned(memory: mmap.mmap, device: torch.device) -> mmap.mmap:
    """Pin the memory, since a copy to any other would wait for the device.

    If CUDA refuses, its error stays pending on the calling thread, where the next launch would
    raise it. So a thread that is then thrown away does the asking.
    """
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "cudart"):
        return memory
    address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    answer: Future[int] = Future()

    def register() -> None:
        try:
            backend.set_device(device)  # or this thread would start a context on the first GPU
            answer.set_result(
                int(backend.cudart().cudaHostRegister(address, len(memory), _PORTABLE))
            )
        except Exception as error:
            answer.set_exception(error)

    Thread(target=register, name="cudatriage", daemon=True).start()
    if answer.result():
        raise RuntimeError(f"the driver would not pin memory (error {answer.result()})")
    _in_use.append(memory)
    with contextlib.suppress(AttributeError, OSError):  # a forked worker needs none of it
        memory.madvise(mmap.MADV_DONTFORK)
    return memory
