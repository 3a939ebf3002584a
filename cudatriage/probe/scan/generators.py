"""Turns a generator of the job's own, or an object with `__next__`, into a stream for a scan.

    for words, tags in batches(sentences):
        loss = cross_entropy(model(words), tags)

Python's trace function shows what each `yield` gives. A generator cannot be started again, so the
scan keeps a copy of each batch that it has given, and a forked copy of the process reads the rest.
"""

from __future__ import annotations

import gc
import inspect
import os
import signal
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from ..context.stack import is_user, is_user_file, job_stack
from ..data.fetcher import CannotFetch
from ..protocol.debug_log import tolerated
from ..tensors import leaves, on_host
from ..thread_state import in_loader, state, unobserved
from .draws import OwnLoader
from .hand_slices import is_in_module

MOST_GENERATORS = 12
MOST_KEPT_BYTES = 1 << 28
PATIENCE = 30  # seconds for a batch, which never comes in a copy if a thread of the job's makes it
_NUMBERING = "Its samples are numbered in the order in which it gave them."


class Generated(IterableDataset[Any]):
    """The batches of one pass of the job's, each as a list of its tensors."""

    def __init__(self, live: Any, first: list[Tensor]) -> None:
        self.live = live  # None once it has ended
        self.given: list[list[Tensor]] = []
        self.has_rows = len({each.shape[:1] for each in first}) == 1 and first[0].dim() > 0
        self.is_on_host = all(each.is_cpu for each in first)
        self.kept_bytes, self._process = 0, os.getpid()

    def keep(self, batch: list[Tensor]) -> None:
        self.kept_bytes += sum(each.nbytes for each in batch)
        if self.kept_bytes <= MOST_KEPT_BYTES:
            self.given.append([on_host(each).clone() for each in batch])

    def samples(self, batch: list[Tensor]) -> list[Any]:
        return [list(row) for row in zip(*batch)] if self.has_rows else [batch]

    def __iter__(self) -> Iterator[list[Any]]:
        """From within the fetcher: give the samples of each batch, from the first on."""
        yield from map(self.samples, self.given)
        if self.kept_bytes > MOST_KEPT_BYTES or getattr(self.live, "gi_running", False):
            raise CannotFetch("the job's generator could not be read ahead")
        is_copy = os.getpid() != self._process
        if is_copy:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        while self.live is not None:
            if is_copy:
                signal.alarm(PATIENCE)
            try:
                batch = _tensors(next(self.live))
            except StopIteration:
                return
            if batch:
                yield self.samples(batch)


class _Stream(OwnLoader):
    dataset: Generated

    def __init__(self, dataset: Generated, first: list[Tensor]) -> None:
        super().__init__(dataset, len(first[0]) if dataset.has_rows else None)
        self.limits = [_NUMBERING]
        self.steps: list[tuple[int, Any]] = []  # the end of each batch, with its Recording if any

    @property
    def has_given_all(self) -> bool:
        return self.dataset.live is None

    def is_harmless(self, sample: int, has_finished: bool) -> bool:
        """Whether the job got that sample's batch, did not fail on it, and went on."""
        own, *later = [each for end, each in self.steps if end > sample] or [None]
        has_gone_on = has_finished or any(each.is_used for each in later)
        return own is not None and not own.failed and has_gone_on


class Generators:
    def __init__(
        self,
        turn: Callable[[], int],
        is_from_batch: Callable[[Tensor], bool],
        deliver: Callable[[OwnLoader, Any], Any],
    ) -> None:
        """`deliver` takes each batch and gives its Recording. It gets None at the end of a pass."""
        self.streams: list[_Stream] = []
        self._turn, self._is_from_batch, self._deliver = turn, is_from_batch, deliver
        self._sees_beginnings = False
        self._places: set[Any] = set()  # each loop is followed for one pass
        self._running: dict[
            Any, _Followed
        ] = {}  # by a generator's frame, or an iterator's identity

    def trace(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        """The trace function. It is called as any function starts, or a generator goes on."""
        code = frame.f_code
        if not _gives_items(code) or state.ours or in_loader():
            return None
        is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        iterator = None if is_generator else frame.f_locals.get(code.co_varnames[0])
        key = frame if is_generator else id(iterator)
        if key not in self._running:
            is_start = (
                frame.f_lineno == code.co_firstlineno if is_generator else self._sees_beginnings
            )
            if not (is_start and self._is_new_loop(code)):
                return None
            self._running[key] = _Followed(iterator)
        turn = self._turn()

        def on_return(frame: types.FrameType, event: str, item: Any) -> Any:
            if event == "return" and not state.fetching:  # a frame keeps its trace function
                with tolerated("follow a generator"), unobserved():
                    this = self._running.pop(key, None)
                    # What a generator makes with the model is no stored data.
                    batch = _tensors(item) if turn == self._turn() else []
                    if this and self._takes(this, frame, batch):
                        self._running[key] = this
            return on_return

        frame.f_trace_lines = False
        return on_return

    def note_start(self) -> None:
        """Hear that tracing begins. An iterator that is in use by then has no known positions."""
        self._sees_beginnings = self._turn() == 0

    def _is_new_loop(self, code: types.CodeType) -> bool:
        """Whether this is the outermost generator of a loop that has not been followed yet."""
        stack = job_stack()
        callers = [each for each in stack if is_user(each)][1:]
        place = code, *((each.f_code, each.f_lineno) for each in callers)
        if place in self._places or len(self.streams) >= MOST_GENERATORS:
            return False
        self._places.add(place)
        return not is_in_module(stack) and not any(_gives_items(each.f_code) for each in callers)

    def _takes(self, this: _Followed, frame: types.FrameType, batch: list[Tensor]) -> bool:
        """Take in one item, and say whether the next is wanted too."""
        is_batch = bool(batch) and not any(map(self._is_from_batch, batch))
        if this.stream is None and (not is_batch or this.turn == self._turn()):
            return False  # such as one of the samples that the job joins into a batch itself
        if this.turn is None:
            this.turn, this.first = self._turn(), [on_host(each).clone() for each in batch]
            return True
        if this.stream is None:
            dataset = Generated(_generator_of(frame) if this.live is None else this.live, batch)
            name = frame.f_code.co_name + "()" if this.live is None else type(this.live).__name__
            this.stream = _Stream(dataset, this.first)
            this.stream.set_name([dataset.live], self.streams, name)
            self.streams.append(this.stream)
            self._add(this.stream, this.first, None)
        if is_batch:
            self._add(this.stream, batch, self._deliver(this.stream, batch))
        else:
            this.stream.dataset.live = None
            self._deliver(this.stream, None)
        return is_batch

    @staticmethod
    def _add(stream: _Stream, batch: list[Tensor], recording: Any) -> None:
        dataset, start = stream.dataset, stream.steps[-1][0] if stream.steps else 0
        dataset.keep(batch)
        if dataset.kept_bytes <= MOST_KEPT_BYTES:
            stream.steps.append((start + (len(batch[0]) if dataset.has_rows else 1), recording))


class _Followed:
    """What is known of one pass. It gets a stream at its second batch."""

    def __init__(self, live: Any) -> None:
        self.live = live  # an iterator. A generator is looked for later, which is slow.
        self.turn: int | None = None  # at its first batch
        self.first: list[Tensor] = []
        self.stream: _Stream | None = None


def _gives_items(code: types.CodeType) -> bool:
    is_generator = code.co_flags & inspect.CO_GENERATOR
    is_next = code.co_name == "__next__" and code.co_argcount
    return bool(is_generator or is_next) and is_user_file(code.co_filename)


def _tensors(item: Any) -> list[Tensor]:
    return [tensor for _, tensor in leaves(item)]


def _generator_of(frame: types.FrameType) -> Any:
    generators = (each for each in gc.get_objects() if type(each) is types.GeneratorType)
    return next(each for each in generators if each.gi_frame is frame)
