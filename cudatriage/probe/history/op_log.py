"""The window of recent ops, and the values that they read and wrote, within a memory budget.

Memory is followed by storage, so views need no entries. Each write starts a new Version of its
storage. Records own the bytes: dropping a record frees them, while its Versions, which are
small, live on and still give a coarse answer.
"""

from __future__ import annotations

import collections
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .. import torch_compat
from ..tensors import Index
from ..torch_compat import Op
from .batches import Batch, Field

MOST_RECORDS = 50_000
SMALL_RECORD_BYTES = 2**16


@dataclass(frozen=True)
class OpSite:
    """An op at a line of the user's code."""

    op: str
    file: str | None
    line: int
    step: int
    backward: bool = False
    library: tuple[str, int, str] | None = None  # the file, line and function in a library
    module: Any = field(default=None, compare=False)  # the innermost one that was running


class Contents:
    """The bytes of one Version: the job's own storage until that is overwritten, then a copy."""

    def __init__(self, log: OpLog, storage: Any, charged: bool) -> None:
        is_kept = not charged or storage.nbytes() <= log.largest
        self.log = log
        self.storage: Any = storage if is_kept else None
        self.cost = storage.nbytes() if charged and is_kept else 0
        log.held += self.cost

    def freeze(self) -> None:
        size = math.inf if self.storage is None else self.storage.nbytes()
        is_kept = size <= min(self.log.budget // 4, self.log.largest)
        self.storage = self.storage.clone() if is_kept else None
        cost = int(size) if is_kept else 0
        self.log.held += cost - self.cost
        self.cost = cost

    def __del__(self) -> None:
        self.log.held -= self.cost


@dataclass(eq=False)
class Version:
    writer: weakref.ref[LoggedOp] | None = None  # None where no logged op wrote it
    contents: weakref.ref[Contents] | None = None
    weight: bool = False
    from_batch: bool = False
    through_weights: bool = False
    non_finite_at: OpSite | None = None  # where some non-finite element in it first appeared
    entered: OpSite | None = None  # where it came from Python or NumPy
    numpy_fault: OpSite | None = None  # the one NumPy line that can have made it non-finite
    node: int | None = None  # the autograd node that wrote it, in backward
    deliveries: list[tuple[Batch, Field, Geometry]] = field(default_factory=list)


@dataclass(frozen=True)
class Geometry:
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def position(self, index: Index) -> int:
        return self.offset + sum(i * step for i, step in zip(index, self.stride))

    def locate(self, position: int) -> Index | None:
        """The index of the element at a position in the storage, if the tensor has one there."""
        index, rest = [0] * len(self.shape), position - self.offset
        for dim in sorted(range(len(self.shape)), key=lambda d: -self.stride[d]):
            if self.stride[dim] and rest > 0:
                index[dim] = min(rest // self.stride[dim], self.shape[dim] - 1)
                rest -= index[dim] * self.stride[dim]
        return tuple(index) if rest == 0 and all(self.shape) else None

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride, self.offset)


@dataclass(frozen=True, eq=False)
class Ref:
    """A tensor as it was at one moment."""

    version: Version
    contents: Contents
    geometry: Geometry

    @property
    def lost(self) -> bool:
        storage = self.contents.storage
        return storage is None or (not storage.nbytes() and all(self.geometry.shape))

    def storage_elements(self) -> Tensor:
        storage = self.contents.storage
        return torch.empty(0, dtype=self.geometry.dtype, device=storage.device).set_(storage)

    def tensor(self) -> Tensor:
        return self.geometry.view(self.storage_elements())


@dataclass(eq=False)
class LoggedOp:
    op: Op
    arguments: dict[str, Any]  # by schema name, with a Ref for each tensor
    outputs: list[Ref | None]  # what was returned, then what was written in place
    site: OpSite
    complete: bool  # False where an argument could not be logged, such as a sparse tensor
    had_stand_in: bool = False  # the log holds the bad value, which would trip the kernel
    serial: int = 0


class OpLog:
    def __init__(self, budget: int, largest: float = math.inf) -> None:
        self.budget, self.largest = budget, largest
        self.held = 0
        self.serial = 0  # of the latest record
        self._large: collections.deque[LoggedOp] = collections.deque()
        self._small: collections.deque[LoggedOp] = collections.deque()
        # The weak reference stops a new storage from taking the address of a dead one.
        self._current: dict[int, tuple[StorageWeakRef, Version]] = {}
        self._sweep_at = 4096

    def version(self, tensor: Tensor) -> Version:
        entry = self._current.get(torch_compat.storage_id(tensor.untyped_storage()))
        return entry[1] if entry else self.renew(tensor, Version())

    def renew(self, tensor: Tensor, version: Version) -> Version:
        storage = tensor.untyped_storage()
        self._current[torch_compat.storage_id(storage)] = StorageWeakRef(storage), version
        if len(self._current) > self._sweep_at:
            self._current = {key: e for key, e in self._current.items() if not e[0].expired()}
            self._sweep_at = max(4096, 2 * len(self._current))
        return version

    def ref(self, tensor: Tensor) -> Ref:
        version = self.version(tensor)
        contents = version.contents() if version.contents else None
        if contents is None:
            # The job keeps its weights alive whether we hold them or not.
            contents = Contents(self, tensor.untyped_storage(), charged=not version.weight)
            version.contents = weakref.ref(contents)
        return Ref(version, contents, Geometry.of(tensor))

    def add(self, record: LoggedOp) -> None:
        record.serial = self.serial = self.serial + 1
        size = sum(output.contents.cost for output in record.outputs if output)
        (self._large if size > SMALL_RECORD_BYTES else self._small).append(record)
        # Activations go first: the ops on labels and indices are small and matter most.
        while self.held > self.budget and (self._large or self._small):
            (self._large or self._small).popleft()
        for records in (self._large, self._small):
            if len(records) > MOST_RECORDS:
                records.popleft()

    def forget(self, until: int) -> None:
        """Drop the records up to this serial number."""
        for records in (self._large, self._small):
            while records and records[0].serial <= until:
                records.popleft()

    def clear(self) -> None:
        self.forget(self.serial)
