"""Turns the tensors that a job slices by hand into a DataLoader, which a scan can then read.

    for start in range(0, len(X), 32):
        rows = order[start : start + 32]
        loss = cross_entropy(model(X[rows]), Y[rows] - 1)

The first time round, the scan only notes that X and Y gave the same rows. The second time, the same
code asks X for other rows, so this is a loop over stored data. From then on a DataLoader over X and
Y makes the batch, and each indexing gets its own field of it. The samples are the rows that `order`
holds, and they keep their numbers in X, even through a shuffled copy such as `X[order]`.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_compat
from ..context.job_objects import JobObjects, is_a
from ..context.stack import LiveFrames, is_user, job_stack, package_of
from ..history.field_ranges import is_integer
from ..protocol.debug_log import tolerated
from ..tensors import is_dense, on_host
from ..thread_state import unobserved
from .draws import Draws, OwnLoader
from .indexing import indexed
from .token_files import TokenTensor

REMEMBERED = 64  # indexings
MOST_SINGLE_ROWS = 1000  # between two uses of the model
MOST_LOOPS = 12
QUIET_ROUNDS = 20  # of draws for each row, with none new, after which no other row is expected
_EVERY_ROW = "Every row was checked, though the job's loop may not draw them all."


class _Origin(NamedTuple):
    """The rows of a stored tensor that another tensor holds."""

    stored: Tensor
    rows: Tensor
    writes: tuple[int, int]  # to the two. One more, and they no longer match.


@dataclass(eq=False)
class _Indexing:
    """One time that the job took some rows of a stored tensor."""

    site: tuple[Any, ...]  # the instruction, and the tensor's identity
    stored: weakref.ref[Tensor]
    writes: int
    rows: Tensor
    turn: int
    source: weakref.ref[Tensor]  # what was indexed, which may be a shuffled copy
    is_batch: bool = True  # not where it gives one of several windows, or the rows of a batch


class _Loop(OwnLoader):
    """The loader of one loop. Its sampler gives the rows that the job has just asked for."""

    def __init__(self, members: list[_Indexing], keys: Tensor, is_in_order: bool) -> None:
        stored: list[Any] = [each.stored() for each in members]
        super().__init__(TensorDataset(*stored), batch_sampler=self._asked_for())
        self.fields = {each.site: (at, each.writes) for at, each in enumerate(members)}
        self.draws = Draws(keys.tolist(), len(members[0].rows), is_shuffled=not is_in_order)
        self.is_key = torch.zeros(len(stored[0]), dtype=torch.bool, device="cpu")
        self._is_drawn = self.is_key.clone().index_fill_(0, members[0].rows, True)
        self.is_key[keys] = True
        self._quiet = 0  # rows that were drawn since the last new one
        self._batches: Iterator[Any] | None = None
        self._rows, self._unasked = keys[:0], dict[int, Tensor]()

    def _asked_for(self) -> Iterator[list[int]]:
        while True:
            yield self._rows.tolist()

    def field(self, at: int, rows: Tensor) -> Tensor:
        """Give one tensor's part of the batch. The first to ask has the whole batch made."""
        with unobserved():
            is_new = at not in self._unasked or not rows.equal(self._rows)
            if is_new:
                self._quiet = self._quiet + len(rows) if self._is_drawn[rows].all() else 0
                self._is_drawn[rows], self._rows = True, rows
        if is_new:
            self._batches = iter(self) if self._batches is None else self._batches
            self._unasked = dict(enumerate(next(self._batches)))
        field = self._unasked.pop(at)
        if len(field) == len(rows):
            return field
        return field[:1].repeat_interleave(len(rows), 0)  # a trial's batch is one sample, repeated

    @property
    def has_given_all(self) -> bool:
        assert self.draws is not None
        return not self.draws.is_shuffled or bool(self._is_drawn[self.is_key].all())

    def is_harmless(self, sample: int, has_finished: bool) -> bool:
        """Whether the loop has shown all the rows that it draws, and this is not among them."""
        assert self.draws is not None
        is_over = has_finished and not self.draws.is_shuffled
        if self._is_drawn[sample]:
            return False
        return is_over or self._quiet >= QUIET_ROUNDS * int(self._is_drawn.count_nonzero())


class HandSlices:
    def __init__(self, turn: Callable[[], int], is_from_batch: Callable[[Tensor], bool]) -> None:
        """`turn` changes whenever the job has used its model."""
        self.loops: list[_Loop] = []
        self.token_rows: list[TokenTensor] = []
        self._turn, self._is_from_batch = turn, is_from_batch
        self._single_rows = 0, 0  # the turn, and how many were taken in it
        self._origins: Any = WeakIdKeyDictionary()
        self._recent: collections.deque[_Indexing] = collections.deque(maxlen=REMEMBERED)

    def index(self, tensor: Tensor, key: Any) -> Any:
        """Give `tensor[key]`, from a loop's loader if those rows are one of its batches."""
        first, *rest = key if type(key) is tuple and key else (key,)
        if type(first) is int and self._is_preparing():
            return indexed(tensor, key)
        taken = loop = None
        with tolerated("follow the job's slices"), unobserved():
            taken = self._noted(tensor, first, rest)
            loop = self._loop_of(taken, tensor, first) if taken else None
        if taken and loop is not None:
            field = loop.field(loop.fields[taken.site][0], taken.rows)
            is_one = not isinstance(first, (slice, list)) and not getattr(first, "ndim", 0)
            return indexed(field, (0 if is_one else slice(None), *rest))
        result = indexed(tensor, key)
        stored = taken.stored() if taken else None
        if taken and stored is not None and not rest and result.dim() == tensor.dim():
            self._origins[result] = _Origin(stored, taken.rows, (taken.writes, _writes(result)))
        return result

    def _is_preparing(self) -> bool:
        """Count a single row, and tell whether the job has taken too many for one batch."""
        turn, count = self._single_rows
        self._single_rows = self._turn(), count + 1 if turn == self._turn() else 0
        return self._single_rows[1] > MOST_SINGLE_ROWS

    def _noted(self, tensor: Tensor, first: Any, rest: list[Any]) -> _Indexing | None:
        """Describe an indexing, if it is the user's own and takes whole rows of stored data."""
        if type(tensor) is not Tensor or tensor.requires_grad or not tensor.dim():
            return None
        if not all(type(part) in (slice, int, type(...), type(None)) for part in rest):
            return None
        if not is_dense(tensor) or any(map(self._has_batch, (tensor, first))):
            return None
        stack = job_stack()
        caller = next((each for each in stack if package_of(each) != "torch"), None)
        if caller is None or not is_user(caller) or is_in_module(stack):
            return None
        if (asked := _row_numbers(first, len(tensor))) is None:
            return None
        stored, rows = self._in_stored(tensor, asked)
        site = caller.f_code, caller.f_lasti, id(stored)
        refs = weakref.ref(stored), weakref.ref(tensor)
        return _Indexing(site, refs[0], _writes(stored), rows, self._turn(), refs[1])

    def _has_batch(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._is_from_batch(value)

    def _in_stored(self, tensor: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The stored tensor that these rows first came from, and their numbers there."""
        origin = self._origins.get(tensor)
        if origin is None or origin.writes != (_writes(origin.stored), _writes(tensor)):
            return tensor, rows
        return origin.stored, origin.rows[rows]

    def _loop_of(self, taken: _Indexing, tensor: Tensor, key: Any) -> _Loop | None:
        for loop in self.loops:
            is_member = loop.fields.get(taken.site, (0, None))[1] == taken.writes
            if is_member and loop.is_key[taken.rows].all():
                return loop
        last = next((each for each in reversed(self._recent) if each.site == taken.site), None)
        pool = None if isinstance(key, slice) else self._pool_of(_row_numbers(key, len(tensor)))
        self._recent.append(taken)
        if last is None or last.stored() is not taken.stored():
            return None
        if not last.is_batch or last.turn == taken.turn:
            last.is_batch = taken.is_batch = False
            self._note_window(tensor, key)
        is_same_data = last.writes == taken.writes and not last.rows.equal(taken.rows)
        if not (taken.is_batch and is_same_data) or len(self.loops) >= MOST_LOOPS:
            return None
        every = torch.arange(len(tensor), device="cpu")
        keys = self._in_stored(tensor, every if pool is None else every[torch.isin(every, pool)])[1]
        if not torch.isin(last.rows, keys).all():  # the same code has gone on to another split
            return None
        is_in_order = isinstance(key, slice) and tensor is taken.stored()
        loop = _Loop(self._beside(last), keys.unique(), is_in_order)
        loop.set_name(loop.dataset.tensors, self.loops)  # type: ignore[attr-defined]
        loop.limits = [_EVERY_ROW] if pool is None else []
        self.loops.append(loop)
        return loop

    def _note_window(self, tensor: Tensor, key: Any) -> None:
        """Keep a row of tokens from which the job cuts several windows for one batch."""
        is_row = isinstance(key, slice) and tensor.dim() == 1 and is_integer(tensor)
        is_new = all(each.tokens is not tensor for each in self.token_rows)
        if is_row and is_new and len(self.token_rows) < MOST_LOOPS:
            name = JobObjects.of(job_stack(), []).name_of(tensor)
            self.token_rows.append(TokenTensor(name or "tokens", tensor))

    def _pool_of(self, asked: Any) -> Tensor | None:
        """The list of row numbers that the job has just cut these from, as from a permutation."""
        for each in itertools.islice(reversed(self._recent), 8):
            source, stored = each.source(), each.stored()
            if source is None or stored is None or stored.dim() != 1 or not is_integer(stored):
                continue
            if len(each.rows) == len(asked) > 1 and on_host(stored[each.rows]).long().equal(asked):
                pool = on_host(source).long()
                if not each.is_batch or len(pool.unique()) == len(pool):  # labels would repeat
                    each.is_batch = False
                    return pool
        return None

    def _beside(self, indexing: _Indexing) -> list[_Indexing]:
        """Those that took the same rows of an equally long tensor, which is still unchanged."""
        size = len(indexing.stored())  # type: ignore[arg-type]
        alike = {
            each.site: each
            for each in self._recent
            if each.is_batch and each.rows.equal(indexing.rows)
            if (stored := each.stored()) is not None
            if (len(stored), _writes(stored)) == (size, each.writes)
            if not any(
                each.site in loop.fields and loop.is_key[each.rows].all() for loop in self.loops
            )
        }
        return list({**alike, indexing.site: indexing}.values())


def is_in_module(stack: LiveFrames) -> bool:
    return any(frame.f_code.co_name == "_call_impl" for frame in stack)


def _row_numbers(key: Any, size: int) -> Tensor | None:
    """The rows that a key takes. None for a mask, for all rows or none, and for a bad key."""
    if type(key) is slice:
        span = range(size)[key]
        is_part = 0 < len(span) < size and span.step > 0
        return torch.arange(span.start, span.stop, span.step, device="cpu") if is_part else None
    is_numbers = type(key) is list and all(hasattr(each, "__index__") for each in key)
    if not (is_numbers or type(key) in (int, Tensor) or is_a(key, "ndarray", "integer")):
        return None
    rows = on_host(key) if type(key) is Tensor else torch.tensor(_plain(key), device="cpu")
    if rows.dtype not in (torch.int64, torch.int32) or rows.dim() > 1 or not rows.numel():
        return None
    is_in_range = -size <= rows.min() and rows.max() < size
    return rows.flatten().long() % size if is_in_range else None


def _plain(key: Any) -> Any:
    return key.tolist() if hasattr(key, "tolist") else key


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(torch_compat.write_count(tensor))
