"""Copies of the integers that the latest compiled graphs were called with, made with no wait."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..hooks.graphs import Graph, GraphCall, GraphNode, Outline
from ..tensors import is_dense, whole_storage
from .op_log import Geometry, OpSite
from .pinned_memory import CopyRing, QueuedCopy

MOST_CALLS = 256
LARGEST_BYTES, RING_BYTES = 2**21, 2**25


@dataclass
class KeptCall:
    graph: Graph
    # A number, or a shape, or for an integer tensor its flat copy and how it lies in that.
    kept: list[Any]
    caller: OpSite  # the user's line that called the compiled code
    last_batch: int  # the serial of the latest one then
    tables: dict[GraphNode, weakref.ref[Tensor]]  # the inputs that a lookup may read
    queued: list[QueuedCopy]  # those of its copies that were not waited for

    def inputs(self) -> list[Any]:
        """Fresh copies, as the graph may write to its inputs."""
        return [
            each.geometry.view(each.flat.clone()) if isinstance(each, _Copy) else each
            for each in self.kept
        ]


class _Copy(NamedTuple):
    flat: Tensor
    geometry: Geometry


class GraphInputs:
    def __init__(self) -> None:
        self.ring = CopyRing(RING_BYTES)
        self._calls: collections.deque[KeptCall] = collections.deque(maxlen=MOST_CALLS)

    def add(self, call: GraphCall, caller: OpSite, last_batch: int, *, waits: bool) -> KeptCall:
        kept = KeptCall(call.graph, [None] * len(call.args), caller, last_batch, {}, [])
        for position, node in call.graph.telling:
            value = call.args[position]
            if not isinstance(value, Tensor):
                kept.kept[position] = value if isinstance(value, int) else None
                continue
            if node in call.graph.tables:
                kept.tables[node] = weakref.ref(value)
            if node.has_integers and is_dense(value) and 0 < value.nbytes <= LARGEST_BYTES:
                kept.kept[position] = self._copy(value, kept.queued, waits)
            elif isinstance(node.result, Outline):
                kept.kept[position] = value.shape
        self._calls.append(kept)
        return kept

    def _copy(self, tensor: Tensor, queued: list[QueuedCopy], waits: bool) -> _Copy:
        # A view's whole storage is what can be matched to a batch.
        if tensor.untyped_storage().nbytes() > LARGEST_BYTES:
            tensor = tensor.clone()
        flat, geometry = whole_storage(tensor), Geometry.of(tensor)
        if waits or flat.is_cpu:
            return _Copy(flat.to("cpu", copy=True), geometry)
        queued.append(self.ring.add(flat))
        return _Copy(queued[-1].tensor, geometry)

    def landed(self) -> list[KeptCall]:
        """The calls whose copies can all be read, oldest first."""
        return [call for call in list(self._calls) if all(map(self.ring.holds, call.queued))]
