"""Which sample each element of a traced tensor came from.

Every tensor gets a twin of the same shape that holds each element's owner: a sample's number,
NOBODY or MIXED. The twins start at the delivered batches and are carried forward op by op. For an
elementwise op that is easy: the output has its inputs' owner, or MIXED where they disagree.

Any other op is run again on made-up values, with some samples' elements set to NaN. An output that
turns NaN depends on one of those samples. Each bit of the samples' numbers takes two runs. With
four samples, and `x @ w` giving a row for each:

    NaN in samples          row 0   row 1   row 2   row 3   x.mean()   a constant
    0, 2  (bit 0 is 0)      NaN             NaN             NaN
    1, 3  (bit 0 is 1)              NaN             NaN     NaN
    0, 1  (bit 1 is 0)      NaN     NaN                     NaN
    2, 3  (bit 1 is 1)                      NaN     NaN     NaN

Row 2 turned NaN in one run of each pair, and those runs spell binary 10: it is sample 2's. The mean
turned NaN in both runs of a pair, so it is MIXED. The constant never did, so it is NOBODY's. What
cannot be settled is MIXED too, so a gap never gives a wrong sample.
"""

from __future__ import annotations

import functools
import time

import torch
from torch import Tensor

from .. import torch_compat
from ..history.op_log import LoggedOp, Ref, Version, refs_in
from ..history.op_traits import (
    can_rerun,
    chooses,
    data_inputs,
    overwritten,
    read_inputs,
    rerun,
    traits,
)
from ..tensors import Index, equal
from . import batch_layout
from .batch_layout import Sample

NOBODY, MIXED = -1, -2
MOST_SECONDS = 30  # through a large model the reruns add up, and the origin must not wait for them


class SampleAttribution:
    """`node` limits a backward op to the forward values that it saved: its incoming gradient
    depends on the whole batch, but a NaN that arose in the op is not that gradient's doing."""

    def __init__(self, node: int | None = None) -> None:
        self.samples: list[Sample] = []
        self._numbers: dict[tuple[int, int], int] = {}
        self._node = node
        self._storages: dict[Version, tuple[torch.dtype, Tensor]] = {}

    def sample(self, ref: Ref, index: Index) -> Sample | None:
        owner = int(self.of(ref)[index])
        return self.samples[owner] if owner >= 0 else None

    def of(self, ref: Ref) -> Tensor:
        """For each element: a position in `self.samples`, NOBODY or MIXED."""
        deadline = time.monotonic() + MOST_SECONDS
        for record in self._ancestors(ref):
            if time.monotonic() > deadline:
                break
            self._carry_through(record)
        return self._known(ref)

    def _follows(self, version: Version) -> bool:
        other_gradient = self._node is not None and version.node not in (None, self._node)
        return version.from_batch and not other_gradient

    def _ancestors(self, ref: Ref) -> list[LoggedOp]:
        found: set[LoggedOp] = set()
        pending = [ref.version]
        while pending:
            version = pending.pop()
            record = version.writer() if version.writer else None
            if record is not None and record not in found and self._follows(version):
                found.add(record)
                pending += [source.version for _, source in refs_in(record.arguments)]
        return sorted(found, key=lambda record: record.serial)

    def _known(self, ref: Ref) -> Tensor:
        if not self._follows(ref.version) or ref.lost:
            return _filled(ref.geometry.shape, MIXED if self._follows(ref.version) else NOBODY)
        return ref.geometry.view(self._storage(ref))

    def _storage(self, ref: Ref) -> Tensor:
        if (ref.version.deliveries or ref.version.rows) and ref.version not in self._storages:
            self._storages[ref.version] = ref.geometry.dtype, self._delivered(ref)
        dtype, owners = self._storages.get(ref.version, (None, None))
        if owners is not None and dtype == ref.geometry.dtype:
            return owners
        unknown = MIXED if self._follows(ref.version) else NOBODY
        return _filled(ref.storage_elements().shape, unknown)

    def _delivered(self, ref: Ref) -> Tensor:
        elements = ref.storage_elements()
        owners = _filled(elements.shape, MIXED)
        if ref.version.rows and ref.version.rows[0].dtype == ref.geometry.dtype:
            geometry, samples = ref.version.rows
            table = self._numbered(samples)
            geometry.view(owners).copy_(table.view(-1, *[1] * (len(geometry.shape) - 1)))
        for batch, field, geometry in ref.version.deliveries:
            if geometry.dtype != ref.geometry.dtype or not batch.indices:
                continue
            values, on_delivery = geometry.view(elements), field.values()
            if on_delivery is None or equal(on_delivery, values):
                table = self._numbered([*(Sample(batch, index) for index in batch.indices), None])
                # batch_layout.UNKNOWN is -1, which picks the last entry.
                geometry.view(owners).copy_(table[batch_layout.rows(batch, field, values).long()])
        return owners

    def _numbered(self, samples: list[Sample | None]) -> Tensor:
        numbers = [self._number(each) if each else MIXED for each in samples]
        return torch.tensor(numbers, dtype=torch.int32, device="cpu")

    def _number(self, sample: Sample) -> int:
        key = id(sample.batch.dataset), sample.index
        if key not in self._numbers:
            self._numbers[key] = len(self.samples)
            self.samples.append(sample)
        return self._numbers[key]

    def _carry_through(self, record: LoggedOp) -> None:
        try:
            results = self._output_owners(record)
        except Exception:  # the op does not take made-up values on the host
            results = []
        for position, output in enumerate(record.outputs):
            if output is None or output.lost:
                continue
            if output.version not in self._storages:
                self._storages[output.version] = output.geometry.dtype, self._before(record, output)
            result = results[position] if position < len(results) else None
            view = output.geometry.view(self._storage(output))
            if result is not None and _broadcasts(result, view):
                view.copy_(result)
            else:
                view.fill_(MIXED)

    def _before(self, record: LoggedOp, output: Ref) -> Tensor:
        """A write in place may cover only part of the storage."""
        shape = output.storage_elements().shape
        earlier = overwritten(record)
        if earlier is not None and earlier.storage_elements().shape == shape:
            return self._storage(earlier).clone()
        return _filled(shape, MIXED)

    def _output_owners(self, record: LoggedOp) -> list[Tensor | None]:
        data = data_inputs(record.op, record.arguments)
        read = read_inputs(record.op, record.arguments)
        choosers = [ref for name, ref in read if chooses(name, ref)]
        kind = traits(record.op)
        if not record.complete:
            return []
        if not any(self._follows(ref.version) for _, ref in read):
            return [_filled((), NOBODY)] * len(record.outputs)
        data_has_owners = any(self._follows(ref.version) for ref in data)
        if kind.elementwise:
            sources = data if data_has_owners else choosers
            return [functools.reduce(_merge, map(self._known, sources))] * len(record.outputs)
        if not data_has_owners:
            return [self._looked_up(record)]
        is_search = kind.name in ("bucketize", "isin")  # of each element, in a table
        if is_search and len(data) == 2 and not self._follows(data[1].version):
            return [self._known(data[0])]
        if kind.orders_by_value or kind.name in ("argmax", "argmin"):
            return _along_dim(record, self._known(data[0]))
        return _spread(record, {ref: self._known(ref) for ref in data}) if can_rerun(record) else []

    def _looked_up(self, record: LoggedOp) -> Tensor | None:
        """A row of a table belongs to the sample whose index chose it."""
        name, arguments, output = traits(record.op).name, record.arguments, record.outputs[0]
        dims = len(output.geometry.shape) if output else 0
        if name == "gather":
            return self._known(arguments["index"])
        if name == "index_select":
            after = dims - 1 - arguments["dim"] % dims
            return self._known(arguments["index"]).reshape(-1, *[1] * after)
        indices = [arguments["indices"]] if name == "embedding" else arguments.get("indices")
        if name not in ("embedding", "index") or not indices or not all(map(_is_index, indices)):
            return None
        owners = functools.reduce(_merge, map(self._known, indices))
        return owners.reshape(*owners.shape, *[1] * (dims - owners.dim()))


def _is_index(ref: Ref | None) -> bool:
    return ref is not None and ref.geometry.dtype in (torch.int64, torch.int32)


def _filled(shape: tuple[int, ...], owner: int) -> Tensor:
    return torch.full(shape, owner, dtype=torch.int32, device="cpu")


def _broadcasts(source: Tensor, target: Tensor) -> bool:
    sizes = zip(reversed(source.shape), reversed(target.shape))
    return source.dim() <= target.dim() and all(mine in (1, theirs) for mine, theirs in sizes)


def _merge(left: Tensor, right: Tensor) -> Tensor:
    both = torch.where((left == right) | (right == NOBODY), left, MIXED)
    return torch.where(left == NOBODY, right, both)


def _along_dim(record: LoggedOp, owners: Tensor) -> list[Tensor | None]:
    """An op such as max or sort may pick any element along its dimension, but no other."""
    name = traits(record.op).name
    dims = record.arguments.get("dim", -1 if name in ("sort", "topk") else None)
    if dims is None or dims == [] or name.startswith("unique") or not owners.numel():
        return []
    highest = owners.amax(dims, keepdim=True)
    lowest = torch.where(owners == NOBODY, highest, owners).amin(dims, keepdim=True)
    merged = torch.where((lowest == highest) & (owners.amin(dims, True) != MIXED), highest, MIXED)
    return [
        merged if ref is None or len(ref.geometry.shape) == merged.dim() else merged.squeeze(dims)
        for ref in record.outputs
    ]


def _spread(record: LoggedOp, owners: dict[Ref, Tensor]) -> list[Tensor | None]:
    present = torch.cat([each.unique() for each in owners.values()]).unique()
    present = present[present != NOBODY]
    if not len(present):
        return [_filled((), NOBODY)] * len(record.outputs)
    ranks = {ref: torch.searchsorted(present, each.contiguous()) for ref, each in owners.items()}
    generator = torch_compat.Generator()
    noise = {
        ref: torch.empty(each.shape, dtype=torch.float32, device="cpu").uniform_(
            0.25, 0.75, generator=generator
        )
        for ref, each in owners.items()
    }

    def reached(bit: int, value: int) -> list[Tensor]:
        tainted = {
            ref: noise[ref].masked_fill(
                (owners[ref] != NOBODY) & (ranks[ref] >> bit & 1 == value), torch.nan
            )
            for ref in owners
        }
        if traits(record.op).runs_on_host:
            return rerun(record, tainted, on_host=True)
        return _rerun_on_device(record, {r: t for r, t in tainted.items() if r.version.from_batch})

    bits = range(max(1, (len(present) - 1).bit_length()))
    runs = [
        [
            [out.isnan() if out.is_floating_point() else None for out in reached(bit, v)]
            for v in (0, 1)
        ]
        for bit in bits
    ]
    return [
        _decode([(zeros[k], ones[k]) for zeros, ones in runs], present)
        for k in range(len(record.outputs))
    ]


def _rerun_on_device(record: LoggedOp, tainted: dict[Ref, Tensor]) -> list[Tensor]:
    """For fused attention and cuDNN. Only floats are made up: a wrong integer could assert."""
    if not all(ref.geometry.dtype.is_floating_point for ref in tainted):
        return []
    moved = {ref: torch.empty_like(ref.tensor()).copy_(each) for ref, each in tainted.items()}
    return [output.cpu() for output in rerun(record, moved, on_host=False)]


def _decode(bits: list[tuple[Tensor | None, Tensor | None]], present: Tensor) -> Tensor | None:
    """One sample reaches an element through exactly one of the two runs for each bit."""
    pairs = [(zero, one) for zero, one in bits if zero is not None and one is not None]
    if not pairs:
        return None
    rank = functools.reduce(torch.add, [one.long() << bit for bit, (_, one) in enumerate(pairs)])
    single = functools.reduce(torch.logical_and, [zero ^ one for zero, one in pairs])
    touched = functools.reduce(torch.logical_or, [zero | one for zero, one in pairs])
    owner = present[rank.clamp(max=len(present) - 1)]
    return torch.where(single & (rank < len(present)), owner, MIXED).masked_fill(~touched, NOBODY)
