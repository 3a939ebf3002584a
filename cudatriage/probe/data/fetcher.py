"""The one way in which the job's dataset and collate function are run again.

Data code has side effects: it opens files on first use, moves their positions, counts its calls,
and may even remove what it has read. So it runs in a forked copy of the process, which shares
nothing with the job and is thrown away:

    label = fetcher.run(lambda: fetcher.fetch(dataset, 7)[1])

Only the result comes back. Where no copy can do the work, as on Windows or for a dataset that
lives on the GPU, this process does it, but only once the job has no further use for it.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import signal
import socket
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from torch import Tensor

from ..protocol import debug_log
from ..tensors import is_dense
from ..thread_state import ANALYSIS_SECONDS, run_apart, state
from . import isolation

T = TypeVar("T")
MOST_SECONDS = ANALYSIS_SECONDS / 2
WAITING_FACTOR = 6  # of seconds on the clock to seconds of work, for a busy machine or slow disk


class CannotFetch(Exception):
    """The job's data code could not be run again, or died."""


@dataclass
class ProcessUse:
    """What the session knows of this process."""

    is_expendable: bool = False  # nothing that it does from now on is kept
    writes_are_undone: bool = False  # so data code may write, and use the network
    was_spared: bool = False  # some work was declined, for want of a copy


process = ProcessUse()


def fetch(dataset: Any, index: Any) -> Any:
    """One sample. Call it only from within `run` or `stream`."""
    return fetch_all(dataset, [index])[0]


def fetch_all(dataset: Any, indices: list[Any]) -> list[Any]:
    """By the method that a batching loader would use."""
    if not state.fetching:
        raise CannotFetch("a sample was asked for outside the fetcher")
    if dataset is None:
        raise CannotFetch("the job has dropped its dataset")
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(indices) if at_once else [dataset[index] for index in indices]


def run(work: Callable[[], T], *, needs_this_process: bool = False) -> T:
    """Give what `work` returns, which must be fit to pickle. Raises CannotFetch if it fails."""
    (result,) = stream(lambda: [work()], needs_this_process, MOST_SECONDS)
    return result


def stream(
    work: Callable[[], Iterable[T]], needs_this_process: bool = False, seconds: float | None = None
) -> Generator[T, None, None]:
    """Give each item as `work` makes it, waiting at most `seconds` for the first."""
    if state.fetching:
        yield from work()
        return
    copy = None if needs_this_process else _in_copy(work, seconds, process.writes_are_undone)
    yield from _in_this_process(work) if copy is None else copy


def stream_sealed(work: Callable[[], Iterable[T]], cpu_seconds: float) -> Iterator[T]:
    """Like `stream`, for work that runs the job's code on changed data.

    It runs only in a copy that the kernel keeps from writing, which is killed when its time is up.
    """

    def sealed() -> Iterator[T]:
        if not isolation.seal():
            raise CannotFetch("this system cannot keep a process from writing")
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.setitimer(signal.ITIMER_REAL, cpu_seconds * WAITING_FACTOR)
        yield from work()

    if (copy := _in_copy(sealed, None, may_write=False)) is None:
        raise CannotFetch("no copy of the process can be made")
    yield from copy


def _in_copy(
    work: Callable[[], Iterable[T]], seconds: float | None, may_write: bool
) -> Iterator[T] | None:
    """Start a copy, which lasts until its items have been read. None where there can be none."""

    def items(child: int) -> Iterator[T]:
        try:
            with ours:
                yield from _received(ours, seconds)
        finally:
            _end(child)

    ours, theirs = socket.socketpair()
    with theirs:
        child = _fork()
        if child == 0:
            _serve(work, theirs, may_write)
    if child is None:
        ours.close()
    return None if child is None else items(child)


def can_fork() -> bool:
    child = _fork()
    if child == 0:
        os._exit(0)
    if child is not None:
        _end(child)
    return child is not None


def _fork() -> int | None:
    try:
        with warnings.catch_warnings():
            # They are of other threads, which a loader's own workers have too.
            warnings.simplefilter("ignore")
            return os.fork()
    except (AttributeError, OSError, RuntimeError):  # Python 3.12.1 refuses while it exits
        return None


def _serve(
    work: Callable[[], Iterable[Any]], connection: socket.socket, may_write: bool
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        isolation.detach_from_job(connection.fileno(), may_write)
        state.fetching = True
        if not may_write:
            debug_log.send_to(lambda line: connection.sendall(_pickled(("debug", line))))
            isolation.refuse_changes(on_every_thread=True)
        for item in work():
            connection.sendall(_pickled(("item", item)))
        connection.sendall(_pickled(("end", None)))
    except BaseException as error:
        debug_log.record("run the data code", error)
        connection.sendall(_pickled(("error", _raised(error))))
    finally:
        os._exit(0)


def _received(connection: socket.socket, seconds: float | None) -> Iterator[Any]:
    connection.settimeout(seconds)
    with connection.makefile("rb") as messages:
        while True:
            try:
                kind, content = pickle.load(messages)
            except (EOFError, pickle.UnpicklingError):
                raise CannotFetch("the process that ran the data code died") from None
            except socket.timeout:
                raise CannotFetch(f"the data code gave nothing in {seconds:g} s") from None
            if kind == "error":
                raise CannotFetch(content)
            if kind == "end":
                return
            if kind == "debug":
                debug_log.write(content)
                continue
            connection.settimeout(None)
            yield content


def _end(child: int) -> None:
    """With any workers that it has started."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # the job reaps its children itself
        os.waitpid(child, 0)


def _in_this_process(work: Callable[[], Iterable[T]]) -> Iterator[T]:
    if not process.is_expendable:
        process.was_spared = True
        raise CannotFetch("no copy of the process can run it, and the job is still using this one")
    if process.writes_are_undone:
        yield from _while_fetching(work)
        return
    items: list[T] = []
    failures: list[str] = []

    def guarded() -> None:
        isolation.refuse_changes(on_every_thread=False)
        items.extend(_while_fetching(work))

    run_apart(guarded, "run the data code", failures.append)
    if failures:
        raise CannotFetch(failures[0])
    yield from items


def _while_fetching(work: Callable[[], Iterable[T]]) -> Iterator[T]:
    state.fetching = True
    try:
        yield from work()
    except Exception as error:
        raise CannotFetch(_raised(error)) from error
    finally:
        state.fetching = False


def _raised(error: BaseException) -> str:
    """Without its message, which may quote the user's data."""
    return (
        str(error)
        if isinstance(error, CannotFetch)
        else f"the data code raised {type(error).__name__}"
    )


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A row that is a view of the whole dataset would bring all of that along."""
        is_view = type(value) is Tensor and is_dense(value)
        if is_view and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(message: Any) -> bytes:
    out = io.BytesIO()
    _Pickler(out, pickle.HIGHEST_PROTOCOL).dump(message)
    return out.getvalue()
