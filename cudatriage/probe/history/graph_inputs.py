"""Copies of the integers that the latest compiled graphs were called with, made with no wait.

As in recent_arguments.py, a copy is marked before it is queued, and one that still has its mark
after a crash was never reached.
"""

from __future__ import annotations

import collections
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..hooks.graphs import Graph, GraphCall, GraphNode, Outline
from ..tensors import is_dense, whole_storage
from .op_log import Geometry, OpSite
from .pinned_memory import allocate
from .recent_arguments import marks

MOST_CALLS = 256
LARGEST_BYTES, RING_BYTES = 2**21, 2**25
_ALIGNMENT = 16


@dataclass
class KeptCall:
    graph: Graph
    # A number, or a shape, or for an integer tensor its flat copy and how it lies in that.
    kept: list[Any]
    caller: OpSite  # the user's line that called the compiled code
    last_batch: int  # the serial of the latest one then
    tables: dict[GraphNode, weakref.ref[Tensor]]  # the inputs that a lookup may read
    places: list[tuple[int, int]]  # the start and size of each copy, as if the ring had no end

    def inputs(self) -> list[Any]:
        """Fresh copies, as the graph may write to its inputs."""
        return [
            each.geometry.view(each.flat.clone()) if isinstance(each, _Copy) else each
            for each in self.kept
        ]


@dataclass
class _Copy:
    flat: Tensor
    geometry: Geometry


class GraphInputs:
    def __init__(self) -> None:
        self.devices: set[torch.device] = set()
        self._calls: collections.deque[KeptCall] = collections.deque(maxlen=MOST_CALLS)
        self._memory: Any = None
        self._end = 0
        self._lock = threading.Lock()

    def add(self, call: GraphCall, caller: OpSite, last_batch: int, *, waits: bool) -> KeptCall:
        kept = KeptCall(call.graph, [], caller, last_batch, {}, [])
        for node, value in zip(call.graph.inputs, call.args):
            if node in call.graph.tables and isinstance(value, Tensor):
                kept.tables[node] = weakref.ref(value)
            if not isinstance(value, Tensor):
                kept.kept.append(value if isinstance(value, int) else None)
            elif node.has_integers and is_dense(value) and 0 < value.nbytes <= LARGEST_BYTES:
                kept.kept.append(self._copy(value, kept.places, waits))
            else:
                kept.kept.append(value.shape if isinstance(node.result, Outline) else None)
        self._calls.append(kept)
        return kept

    def _copy(self, tensor: Tensor, places: list[tuple[int, int]], waits: bool) -> _Copy:
        # A view's whole storage is what can be matched to a batch.
        if tensor.untyped_storage().nbytes() > LARGEST_BYTES:
            tensor = tensor.clone()
        flat, geometry = whole_storage(tensor), Geometry.of(tensor)
        if waits or flat.is_cpu:
            return _Copy(flat.to("cpu", copy=True), geometry)
        with self._lock:
            if self._memory is None:
                self._memory = allocate(RING_BYTES, flat.device, None)
            if self._end % RING_BYTES + flat.nbytes > RING_BYTES:
                self._end += -self._end % RING_BYTES
            places.append((self._end, flat.nbytes))
            start = self._end % RING_BYTES
            self._end += flat.nbytes + -flat.nbytes % _ALIGNMENT
        for at, mark in marks(start, flat.nbytes):
            self._memory[at : at + len(mark)] = mark
        slot = torch.frombuffer(self._memory, dtype=flat.dtype, count=len(flat), offset=start)
        self.devices.add(flat.device)
        return _Copy(slot.copy_(flat, non_blocking=True), geometry)

    def landed(self) -> list[KeptCall]:
        """The calls whose copies can all be read, oldest first."""
        return [call for call in list(self._calls) if all(map(self._has_landed, call.places))]

    def _has_landed(self, place: tuple[int, int]) -> bool:
        start, size = place
        return self._end - start <= RING_BYTES and all(
            self._memory[at : at + len(mark)] != mark
            for at, mark in marks(start % RING_BYTES, size)
        )
