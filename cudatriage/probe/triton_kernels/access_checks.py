"""Checks each load, store, atomic and assert of an interpreted kernel, before it happens.

The interpreter holds each value of a kernel as a NumPy array in a handle, and computes through the
`create_*` methods of one builder. We wrap those, so that each handle gets a trail:

    row = tl.load(ids_ptr + token)        row came from element 22 of ids_ptr
    row * width + columns                 so did each lane of this
    table_ptr + row * width + columns     and of this, which may point only into table_ptr
    tl.load(that, mask=columns < width)   every lane that is on lies outside: ids_ptr[22] did it

An integer is blamed only if every lane that it made is bad. A row that starts inside the table and
runs off its end shows a missing mask, and says nothing against the row's number.

Bad lanes are switched off and the launch goes on, so that all the bad integers are counted.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..context.stack import source_line, walk
from ..protocol.pinpoint import Access, KernelFault
from ..tensors import whole_storage
from .arguments import Pointer

np: Any = importlib.import_module("numpy")
tl: Any = importlib.import_module("triton.language")
interpreter: Any = importlib.import_module("triton.runtime.interpreter")

SECONDS_TO_COUNT, MOST_COUNTED = 5.0, 10_000  # after the first fault
MOST_SOURCES = 8
_LANE_BY_LANE = re.compile(
    r"create_(add|sub|mul|[su]div|[su]rem|shl|[la]shr|m(in|ax)[su]i|icmp\w+|and|x?or|iabs"
    r"|int_cast|bitcast|addptr)"
)
_MOVES_LANES = re.compile(r"create_((un)?splat|broadcast|expand_dims|reshape|trans)")
_THROUGH_A_BLOCK = re.compile(r"create_(tensor_pointer|descriptor)_\w+")
_CAN_WRAP = {"create_add": np.add, "create_sub": np.subtract, "create_mul": np.multiply}
# What each of these does, and the positions of its pointers and its mask.
_ACCESSES: dict[str, tuple[Access, int, int | None]] = {
    "create_masked_load": ("load", 0, 1),
    "create_masked_store": ("store", 0, 2),
    "create_atomic_rmw": ("atomic", 1, 3),
    "create_atomic_cas": ("atomic", 0, None),
}


class CutShort(BaseException):
    """Ends a launch. The interpreter would wrap an ordinary exception in its own."""


@dataclass(eq=False)
class _Source:
    """One load of integers from `pointer`, or one 32-bit operation that wrapped at `line`."""

    pointer: Pointer | None = None
    line: int | None = None


class LaneTrail(NamedTuple):
    """Where a handle's lanes came from.

    For a load, `lanes` has the address that each was read from. For an overflow it has the value
    that each should have had. A lane that has no part in the source has 0.
    """

    pointers: tuple[Pointer, ...]  # what it may point into; empty if unknown, or for a number
    lanes: dict[_Source, Any]


_NO_TRAIL = LaneTrail((), {})


@dataclass
class Outcome:
    """A launch's first fault, and its repeats at the same line."""

    first: KernelFault | None = None
    source: str | None = None  # the argument whose integers led to it
    by_element: dict[int, KernelFault] = field(default_factory=dict)  # in that one's storage
    ended: bool = False


class AccessChecks:
    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self.begin("")
        for name in dir(builder):
            if wrapper := self._wrapper_for(name):
                setattr(builder, name, functools.partial(wrapper, name, getattr(builder, name)))

    def _wrapper_for(self, name: str) -> Callable[..., Any] | None:
        if _LANE_BY_LANE.fullmatch(name):
            return self._compute
        if _MOVES_LANES.fullmatch(name):
            return self._move
        if _THROUGH_A_BLOCK.fullmatch(name):
            return self._use_block
        if name in _ACCESSES:
            return self._access
        if name == "create_select":
            return self._select
        return self._assert if name == "create_assert" else None

    def begin(self, kernel: str, filler: int | None = None) -> Outcome:
        """Start on a launch. With a `filler`, some values were not saved: see `_made_up`."""
        self._kernel, self._filler, self._outcome = kernel, filler, Outcome()
        self._block, self._stop_at = _NO_TRAIL, float("inf")
        return self._outcome

    def _compute(self, name: str, create: Callable[..., Any], *args: Any) -> Any:
        result, (pointers, lanes) = create(*args), _NO_TRAIL
        for each in args:
            trail = _trail(each)
            pointers, lanes = pointers or trail.pointers, {**lanes, **trail.lanes}
        if name in _CAN_WRAP and result.data.dtype == np.int32:
            exact = _CAN_WRAP[name](args[0].data, args[1].data, dtype=np.int64)
            if (wrapped := exact != result.data).any():
                lanes[_Source(line=_kernel_place()[1])] = np.where(wrapped, exact, 0)
        if pointers or lanes:
            result.trail = LaneTrail(pointers, lanes if len(lanes) <= MOST_SOURCES else {})
        return result

    def _move(self, name: str, create: Callable[..., Any], *args: Any) -> Any:
        result = create(*args)
        for moved in (each for each in args if _trail(each) is not _NO_TRAIL):
            lanes = {}
            for source, values in moved.trail.lanes.items():
                twin = interpreter.TensorHandle(np.broadcast_to(values, moved.data.shape), tl.int64)
                lanes[source] = create(*(twin if each is moved else each for each in args)).data
            result.trail = LaneTrail(moved.trail.pointers, lanes)
        return result

    def _select(self, name: str, create: Callable[..., Any], test: Any, yes: Any, no: Any) -> Any:
        result, left, right = create(test, yes, no), _trail(yes), _trail(no)
        both = tuple(dict.fromkeys(left.pointers + right.pointers))
        lanes = {
            source: np.where(test.data, left.lanes.get(source, 0), right.lanes.get(source, 0))
            for source in {**left.lanes, **right.lanes}
        }
        result.trail = LaneTrail(both if left.pointers and right.pointers else (), lanes)
        return result

    def _use_block(self, name: str, create: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A block pointer or a descriptor works out its addresses by itself, from its base."""
        outer, self._block = self._block, LaneTrail(_trail(args[0].base).pointers, {})
        try:
            return create(*args, **options)
        finally:
            self._block = outer

    def _access(self, name: str, create: Callable[..., Any], *given: Any, **options: Any) -> Any:
        (access, pointers_at, mask_at), args = _ACCESSES[name], list(given)
        handle = args[pointers_at]
        trail, addresses = getattr(handle, "trail", self._block), handle.data.astype(np.int64)
        if time.monotonic() > self._stop_at or (self._filler is not None and not trail.pointers):
            raise CutShort
        if not trail.pointers:  # made from an integer, so nothing is known of its bounds
            return create(*args, **options)
        width = max(1, handle.get_element_ty().primitive_bitwidth // 8)
        is_on = np.broadcast_to(True if mask_at is None else args[mask_at].data, addresses.shape)
        bad = is_on.astype(bool)
        for pointer in trail.pointers:
            bad &= (addresses < pointer.start) | (addresses > pointer.end - width)
        if bad.any():
            self._bad_access(access, trail, addresses, width, is_on.astype(bool), bad)
        is_saved = all(pointer.tensor is not None for pointer in trail.pointers)
        usable = is_on.astype(bool) & ~bad & is_saved
        if bad.any() or not is_saved:
            if mask_at is None:
                raise CutShort
            args[mask_at] = interpreter.TensorHandle(usable, tl.int1)
        result = create(*args, **options)
        if access == "load" and not is_saved:
            result.data = np.where(is_on, self._made_up(result), result.data)
        elif access == "load" and result.dtype.is_int() and len(trail.pointers) == 1:
            result.trail = LaneTrail(
                (), {_Source(trail.pointers[0]): np.where(usable, addresses, 0)}
            )
        return result

    def _made_up(self, loaded: Any) -> Any:
        """Values for memory that was not saved. A fault counts only if no filler changes it."""
        data, filler = loaded.data, self._filler or 0
        if data.dtype.kind != "f":
            return np.full_like(data, filler)
        return np.random.default_rng(filler).random(data.shape).astype(data.dtype) * filler

    def _bad_access(
        self, access: Access, trail: LaneTrail, addresses: Any, width: int, is_on: Any, bad: Any
    ) -> None:
        lane = int(bad.argmax())
        pointer = min(
            trail.pointers, key=lambda each: abs(each.address - int(addresses.flat[lane]))
        )
        size, lanes = (pointer.end - pointer.address) // width, _flat(trail, bad.shape)
        # Where the exact value is outside too, 64 bits would not have helped.
        wrapped = [s.line for s, exact in lanes.items() if s.line and 0 < exact[lane] < size]
        fault = self._fault(access, argument=pointer.name, size=size)
        offsets = (addresses.ravel() - pointer.address) // width

        def fault_at(lane: int) -> KernelFault:
            line = next(iter(wrapped), None)
            return dataclasses.replace(fault, offset=int(offsets[lane]), overflow_line=line)

        self._record(fault_at, lanes, is_on.ravel(), bad.ravel(), size)

    def _assert(self, name: str, create: Callable[..., Any], test: Any, message: str) -> None:
        bad = ~test.data.astype(bool)
        if bad.any():
            fault = self._fault("assert", assertion=str(message) or None)
            lanes = _flat(_trail(test), bad.shape)
            self._record(lambda lane: fault, lanes, np.ones(bad.size, bool), bad.ravel(), 0)

    def _fault(self, access: Access, **details: Any) -> KernelFault:
        (file, line), program = _kernel_place(), tuple(self._builder.grid_idx)
        code = source_line(file, line)
        return KernelFault(self._kernel, file, line, program, access, code, **details)

    def _record(
        self,
        fault_at: Callable[[int], KernelFault],
        lanes: dict[_Source, Any],
        is_on: Any,
        bad: Any,
        size: int,
    ) -> None:
        outcome, fault = self._outcome, fault_at(int(bad.argmax()))
        blamed = _blame(lanes, is_on, bad, size)
        if outcome.first is None:
            outcome.first, outcome.source = fault, blamed and blamed[0].name
            self._stop_at = time.monotonic() + SECONDS_TO_COUNT
        if blamed and (blamed[0].name, fault.line) == (outcome.source, outcome.first.line):
            for element, lane in blamed[1].items():
                outcome.by_element.setdefault(element, fault_at(lane))
        if outcome.source is None or len(outcome.by_element) > MOST_COUNTED:
            raise CutShort


def _trail(value: Any) -> LaneTrail:
    return getattr(value, "trail", _NO_TRAIL)


def _flat(trail: LaneTrail, shape: tuple[int, ...]) -> dict[_Source, Any]:
    return {source: np.broadcast_to(each, shape).ravel() for source, each in trail.lanes.items()}


def _kernel_place() -> tuple[str, int]:
    """The line that the kernel, or a helper of its own, is running."""
    for frame in walk(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        is_machinery = module.startswith(("triton.language", "triton.runtime", f"{__package__}."))
        if not is_machinery or module.endswith(".self_test"):
            break
    return frame.f_code.co_filename, frame.f_lineno


def _blame(
    lanes: dict[_Source, Any], is_on: Any, bad: Any, size: int
) -> tuple[Pointer, dict[int, int]] | None:
    """The one argument that is behind the first bad lane, and a lane for each guilty element.

    Of several, as in `table + rows * width + columns`, it is the one whose value could not be an
    offset at all, or else the only one whose value is the largest in its tensor.
    """
    first, suspects = int(bad.argmax()), []
    for source, addresses in lanes.items():
        pointer = source.pointer
        if pointer is None or pointer.tensor is None or pointer.tensor.is_floating_point():
            continue
        guilty = bad & (addresses != 0) & ~np.isin(addresses, addresses[is_on & ~bad])
        if guilty[first]:
            elements = (addresses - pointer.start) // pointer.tensor.element_size()
            value = int(whole_storage(pointer.tensor)[int(elements[first])])
            is_wild = value < 0 or 0 < size <= value
            is_largest = pointer.tensor.numel() > 1 and value == pointer.tensor.numpy().max()
            found = {int(elements[lane]): int(lane) for lane in np.flatnonzero(guilty)[::-1]}
            suspects.append((2 if is_wild else int(is_largest), pointer, found))
    top = max((rank for rank, _, _ in suspects), default=0)
    best = [(pointer, found) for rank, pointer, found in suspects if rank == top]
    # One element may have been loaded twice.
    return best[0] if best and all(each == best[0] for each in best) else None
