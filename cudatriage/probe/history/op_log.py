"""The one log of the job's ops, and of the values that they read and wrote, within a memory budget.

It answers two questions. The first is "which op wrote this element?". For that, memory is followed
by storage, and each write starts a new Version of its storage. Records own the bytes: dropping a
record frees them, while its Versions, which are small, live on and still give a coarse answer.

The second is "which ops would make this tensor from another batch?". That batch may have another
shape, so views count too. Each tensor that no weight has touched gets a Maker. After

    labels = batch.cuda()
    tail = labels[:, 1:]
    labels -= 1

the Maker of `tail` is the slice, and its Version was written by `sub_`. `scan/cutting.py` follows
both links back to the batch.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .. import torch_compat
from ..tensors import Index, Path
from ..torch_compat import Op
from .batches import Batch, Field

MOST_RECORDS = 50_000
SMALL_RECORD_BYTES = 2**16
SMALL_CONSTANT_BYTES = 2**12
# Dead storages are forgotten often: their remains lie between large blocks, and fragment the heap.
FEWEST_SWEPT = 32
MOST_MAKERS = 4096  # on one storage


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

    def __getstate__(self) -> dict[str, Any]:
        """A saved site does not bring the job's model along."""
        return {**vars(self), "module": None}


class Contents:
    """The bytes of one Version: the job's own storage until that is overwritten, then a copy."""

    def __init__(self, log: OpLog, storage: Any, charged: bool) -> None:
        is_kept = storage is not None and (not charged or storage.nbytes() <= log.largest)
        self.log = log
        self.storage: Any = storage if is_kept else None
        self.cost = storage.nbytes() if charged and is_kept else 0
        log.held += self.cost

    def freeze(self) -> None:
        """Copy the bytes, which are about to be overwritten, or give them up if they are many."""
        size = math.inf if self.storage is None else self.storage.nbytes()
        is_kept = size <= min(self.log.budget // 4, self.log.largest)
        self.storage = self.storage.clone() if is_kept else None
        cost = int(size) if is_kept else 0
        self.log.held += cost - self.cost
        self.cost = cost

    def __del__(self) -> None:
        self.log.held -= self.cost


class Lineage(NamedTuple):
    """What a tensor was computed from."""

    batch: Batch | None = None  # the latest of them
    fields: frozenset[Path] = frozenset()  # those that had any part in it
    # The fields whose own values it holds, even if weights chose them, each with its owner.
    carried: frozenset[tuple[Any, Path]] = frozenset()
    is_opaque: bool = False  # it depends on weights, on chance or on two batches


OPAQUE = Lineage(is_opaque=True)


@dataclass(eq=False)
class Maker:
    """What made one tensor: a logged op, a loader, or something that the log did not see."""

    geometry: Geometry
    record: weakref.ref[LoggedOp] | None = None
    position: int = 0  # among that op's outputs
    delivered: Lineage | None = None  # for a batch's field and its views: fields may share memory


@dataclass(eq=False)
class Version:
    """The state of one storage between two writes."""

    writer: weakref.ref[LoggedOp] | None = None  # None where no logged op wrote it
    contents: weakref.ref[Contents] | None = None
    weight: bool = False
    from_batch: bool = False
    through_weights: bool = False
    non_finite_at: OpSite | None = None  # where some non-finite element in it first appeared
    entered: OpSite | None = None  # where it came from Python or NumPy
    rows: tuple[Geometry, list[Any]] | None = None  # then, the sample of each row, where known
    numpy_fault: OpSite | None = None  # the one NumPy line that can have made it non-finite
    node: int | None = None  # the autograd node that wrote it, in backward
    deliveries: list[tuple[Batch, Field, Geometry]] = field(default_factory=list)
    lineage: Lineage = Lineage()  # noqa: RUF009
    makers: dict[int, Maker] = field(default_factory=dict)  # by tensor; all versions share it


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
    maker: Maker | None = None  # None for a tensor that came through the weights

    @property
    def lineage(self) -> Lineage:
        is_unchanged = self.maker is not None and self.version.writer is None
        return (is_unchanged and self.maker and self.maker.delivered) or self.version.lineage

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
    returned: list[Ref] = field(default_factory=list)  # those it is the Maker of, with no bytes
    number: int | None = None  # what it returned, for an op such as `item`


class OpLog:
    def __init__(
        self, budget: int, largest: float = math.inf, *, only_constants: bool = False
    ) -> None:
        """With `only_constants` it keeps no bytes that came from a batch or from the weights."""
        self.budget, self.largest, self.only_constants = budget, largest, only_constants
        self.held = 0
        self._delivered: weakref.WeakKeyDictionary[Batch, tuple[int, dict[Path, Geometry]]]
        self._delivered = weakref.WeakKeyDictionary()
        self._no_bytes = Contents(self, None, charged=False)
        self.serial = 0  # of the latest record
        self._large: collections.deque[LoggedOp] = collections.deque()
        self._small: collections.deque[LoggedOp] = collections.deque()
        self._weightless: collections.deque[LoggedOp] = collections.deque(maxlen=MOST_RECORDS)
        # The weak reference stops a new storage from taking the address of a dead one.
        self._current: dict[int, tuple[StorageWeakRef, Version]] = {}
        self._sweep_at = FEWEST_SWEPT

    def version(self, tensor: Tensor) -> Version:
        entry = self._current.get(torch_compat.storage_id(tensor.untyped_storage()))
        return entry[1] if entry else self.renew(tensor, Version())

    def renew(self, tensor: Tensor, version: Version) -> Version:
        storage = tensor.untyped_storage()
        self._current[torch_compat.storage_id(storage)] = StorageWeakRef(storage), version
        if len(self._current) > self._sweep_at:
            self._current = {key: e for key, e in self._current.items() if not e[0].expired()}
            self._sweep_at = FEWEST_SWEPT + len(self._current) * 5 // 4
        return version

    def ref(self, tensor: Tensor, *, with_bytes: bool = True) -> Ref:
        version, geometry = self.version(tensor), Geometry.of(tensor)
        maker = None if version.through_weights else _maker(version.makers, tensor, geometry)
        is_constant = version.lineage.batch is None and not version.lineage.is_opaque
        if not with_bytes or (self.only_constants and not is_constant):
            return Ref(version, self._no_bytes, geometry, maker)
        contents = version.contents() if version.contents else None
        if contents is None:
            # The job keeps its weights alive whether we hold them or not.
            contents = Contents(self, tensor.untyped_storage(), charged=not version.weight)
            version.contents = weakref.ref(contents)
        return Ref(version, contents, geometry, maker)

    def add_batch(self, batch: Batch, owner: Any) -> None:
        """Mark a batch's tensors as the place where a path ends. `owner` labels what they carry."""
        fresh: dict[int, Version] = {}
        shapes: dict[Path, Geometry] = {}
        for each in batch.fields:
            tensor = each.delivered()
            if tensor is None:
                continue
            key = torch_compat.storage_id(tensor.untyped_storage())
            if key not in fresh:
                makers = self.version(tensor).makers
                fresh[key] = self.renew(tensor, Version(from_batch=True, makers=makers))
            version, whole = fresh[key], fresh[key].lineage
            own = Lineage(batch, frozenset([each.path]), frozenset([(owner, each.path)]))
            version.lineage = Lineage(batch, whole.fields | own.fields, whole.carried | own.carried)
            shapes[each.path] = geometry = Geometry.of(tensor)
            version.deliveries.append((batch, each, geometry))
            set_maker(version.makers, tensor, Maker(geometry, delivered=own))
        self._delivered[batch] = self.serial, shapes

    def has_batch(self, batch: Batch) -> bool:
        return batch in self._delivered

    def delivery(self, batch: Batch) -> tuple[int, list[Ref]]:
        """The serial number at which a batch came, and its tensors then, without their bytes."""
        serial, shapes = self._delivered[batch]
        makers = (
            Maker(geometry, delivered=Lineage(batch, frozenset([path])))
            for path, geometry in shapes.items()
        )
        return serial, [Ref(Version(), self._no_bytes, each.geometry, each) for each in makers]

    def add(self, record: LoggedOp, *, is_weightless: bool) -> None:
        record.serial = self.serial = self.serial + 1
        kept = list(filter(None, record.outputs)) or [ref for _, ref in refs_in(record.arguments)]
        size = sum(ref.contents.cost for ref in kept)
        (self._large if size > SMALL_RECORD_BYTES else self._small).append(record)
        if is_weightless:
            self._weightless.append(record)
        # Activations go first: the ops on labels and indices are small and matter most.
        while self.held > self.budget and (self._large or self._small):
            self._release((self._large or self._small).popleft())
        for records in (self._large, self._small):
            if len(records) > MOST_RECORDS:
                self._release(records.popleft())

    def _release(self, record: LoggedOp) -> None:
        """Free a record's bytes. One that needs no weights stays, as a recipe may yet need it."""

        def released(ref: Ref) -> Ref:
            is_small = 0 < ref.contents.cost <= SMALL_CONSTANT_BYTES and not ref.lineage.batch
            return ref if is_small else dataclasses.replace(ref, contents=self._no_bytes)

        record.arguments = {name: map_refs(released, v) for name, v in record.arguments.items()}
        record.outputs, record.complete = map_refs(released, record.outputs), False

    def weightless_since(self, serial: int) -> list[LoggedOp]:
        """The later records that no weight had a part in, oldest first."""
        later = itertools.takewhile(lambda each: each.serial > serial, reversed(self._weightless))
        return list(later)[::-1]

    def forget(self, until: int) -> None:
        """Drop the records up to this serial number."""
        for records in (self._large, self._small, self._weightless):
            while records and records[0].serial <= until:
                records.popleft()

    def clear(self) -> None:
        self.forget(self.serial)


def _maker(makers: dict[int, Maker], tensor: Tensor, geometry: Geometry) -> Maker:
    """Find a tensor's Maker. An alias that no op made, such as `x.data`, shares that of `x`."""
    maker = makers.get(id(tensor))
    if maker is None or maker.geometry != geometry:
        alike = (each for each in makers.values() if each.geometry == geometry)
        maker = next(alike, None) or Maker(geometry)
        set_maker(makers, tensor, maker)
    return maker


def set_maker(makers: dict[int, Maker], tensor: Tensor, maker: Maker) -> None:
    if len(makers) >= MOST_MAKERS:
        makers.clear()
    makers[id(tensor)] = maker


def refs_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Ref]]:
    return ((name, item) for name, item in items_in(arguments) if isinstance(item, Ref))


def items_in(arguments: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each logged argument with its name, and each item of one that is a list."""
    for name, value in arguments.items():
        for item in value if isinstance(value, list) else (value,):
            yield name, item


def map_refs(change: Callable[[Ref], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [map_refs(change, item) for item in value]
    return change(value) if isinstance(value, Ref) else value
