"""Owns the tracer, and turns it on for the steps that a crash is likeliest in, or for all of them.

The likeliest are the job's first steps, each whose batch holds a new value, and the start of each
pass over a loader. A window lasts for two batches, since a framework may read one ahead. One is
enough where each batch of the pass so far was followed by exactly one step. Batches with no work
between them count as one, as when Trainer fetches all that it will accumulate.

A background thread may be any number of batches ahead. Its window lasts until the job has caught
up, which is judged by the number of backward passes.
"""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn.modules.module import register_module_forward_pre_hook

from .. import torch_compat
from ..explain.lookup import JobHistory
from ..hooks.graphs import hook_compile
from ..thread_state import in_loader, state
from .batches import Batch, Field
from .field_ranges import FieldRange, field_kind
from .tracer import Kept, Tracer

BATCHES = 2
FEWEST_PREFETCHED, MOST_PREFETCHED = 8, 64
MOST_OPS = 50_000  # a job that only generates has neither batches nor steps to end a window
FREE_ALARMS = 8
MOST_FIELDS = 256
MOST_LIMITS = 16


class Alarm(NamedTuple):
    batch: Batch
    field: Field
    value: float | None  # None where the width is what is new


class Backoff:
    """Allows about 8 + 2 log2(n) alarms in n chances, since a counter is new in every batch."""

    def __init__(self) -> None:
        self._alarms = collections.Counter[Any]()

    def allows(self, key: Any, chances: int) -> bool:
        is_allowed = self._alarms[key] < FREE_ALARMS + 2 * math.log2(chances + 1)
        self._alarms[key] += is_allowed
        return is_allowed


class NewValueDetector:
    """Tells a batch that is unlike all before it, from each field's ends and width so far.

    Labels of 0 to 9 raise an alarm on the first batch or two, and then never again, until a 10
    comes. A false alarm costs only a slower step. Labels that are sorted by class look like a
    counter, so it backs off. It still raises one as they reach the limit of some op, such as a
    loss's 1,000 classes.
    """

    def __init__(self) -> None:
        self._known: dict[Any, FieldRange] = {}
        self._edges_reached = collections.Counter[Any]()
        self._backoff = Backoff()
        self._limits: set[int] = set()

    def add_limit(self, limit: int | None) -> None:
        if limit and len(self._limits) < MOST_LIMITS:
            self._limits.add(limit)

    def look_at(self, batch: Batch) -> Alarm | None:
        alarm = None
        for each, values in batch.kept():
            key = batch.parts.kind, field_kind(each.path)
            has_room = key in self._known or len(self._known) < MOST_FIELDS
            if has_room and values.is_cpu and values.numel():
                known = self._known.get(key) or self._known.setdefault(key, FieldRange())
                news = known.add(values)
                if news and (
                    self._reaches_an_edge(key) or self._backoff.allows(key, known.batches)
                ):
                    alarm = Alarm(batch, each, news[0])
        return alarm

    def _reaches_an_edge(self, key: Any) -> bool:
        """Whether it is the first to get to 0, a marker, or within a shift of 1 of a limit."""
        known = self._known[key]
        low = min((low for low, _ in known.ranges.values()), default=math.inf)
        high = max((high for _, high in known.ranges.values()), default=0)
        edges = [limit + shift for limit in self._limits for shift in (-1, 0, 1)]
        reached = sum(size >= edge for size in (high, known.width) for edge in edges)
        reached += len(known.markers) + (low <= 0) + (low < 0)
        before, self._edges_reached[key] = self._edges_reached[key], reached
        return reached > before


class TraceWindow:
    def __init__(self, history: JobHistory, note: Callable[[str], None]) -> None:
        self.is_open = False
        self._has_seen_compile = False  # an old torch shows that only once compiled code has run
        self.on_change: Callable[[], None] = lambda: None
        self.alarms: collections.deque[Alarm] = collections.deque(maxlen=3)
        self._history, self._note = history, note
        self.new_values, self._backoff = NewValueDetector(), Backoff()
        self._tracer: Tracer | None = None
        self._module_hook: Any = None
        self._epoch: Any = None
        self._opens_windows = False
        self._is_armed = False  # to open at the next call of a module
        self._takes_turns = False  # each batch of this pass was followed by exactly one step
        self._steps = 0  # completed when the latest batch came
        self._is_thorough = self._may_compile = self._is_whole = self._has_opened = False
        self._batches_left = self._steps_left = self._passes = 0
        self._is_prefetched = self._has_gone_backward = False
        self._delivered = self._backward_passes = 0  # in this pass
        self.lock = threading.RLock()

    def set_up(self, *, is_thorough: bool, may_compile: bool) -> None:
        """Turn windows on. Only thorough ones keep large tensors, or open with no loader."""
        self._opens_windows = True
        self._is_thorough, self._may_compile = is_thorough, may_compile
        if may_compile:
            hook_compile()
        if is_thorough:
            self._is_armed = True
            self._hook_modules()

    def trace_all(self, kept: Kept = "all") -> Tracer:
        """Trace every op for the rest of the process. It is for a session that has no windows."""
        tracer, self._is_whole = self._new_tracer(kept), True
        tracer.start()
        return tracer

    @property
    def is_whole(self) -> bool:
        """Whether backward and the optimizer are traced too."""
        return self._tracer is not None and self._is_whole

    def batch_added(self, batch: Batch) -> None:
        with self.lock:
            if self._opens_windows:
                self._open_or_close_for(batch)
            if self._tracer is not None and not self._tracer.log.only_constants:
                self._tracer.tag(batch)

    def _open_or_close_for(self, batch: Batch) -> None:
        self._is_prefetched = not _is_main_thread()
        if self.is_open:
            self._batches_left -= self._has_used_a_batch()
            if self._batches_left <= 0 or self._must_stand_aside():
                self.close()
        self._has_gone_backward = False
        alarm, is_new_pass = self.new_values.look_at(batch), batch.epoch is not self._epoch
        self._epoch, self._passes = batch.epoch, self._passes + is_new_pass
        if is_new_pass:
            self._delivered = self._backward_passes = 0
        self._delivered += 1
        steps = self._history.training.steps
        self._takes_turns = is_new_pass or (self._takes_turns and steps == self._steps + 1)
        self._steps = steps
        if alarm is not None:
            self.alarms.append(alarm)
        if alarm or (is_new_pass and self._backoff.allows("start", self._passes)):
            self.open(batches=self._batches_until_used(is_new_pass))

    def _has_used_a_batch(self) -> bool:
        """Whether the job has worked on a batch since the last delivery.

        Those of a background thread are counted at each backward pass instead.
        """
        if self._is_prefetched and self._backward_passes:
            return False
        if self._tracer is None:
            return self._has_gone_backward or not self._backward_passes
        has_computed, self._tracer.has_computed = self._tracer.has_computed, False
        return has_computed

    def _batches_until_used(self, is_new_pass: bool) -> int:
        if self._is_prefetched:
            waiting = self._delivered - self._backward_passes
            return BATCHES + min(max(waiting, FEWEST_PREFETCHED), MOST_PREFETCHED)
        return 1 if self._takes_turns and not is_new_pass else BATCHES

    def backward_starting(self) -> None:
        self._backward_passes, self._has_gone_backward = self._backward_passes + 1, True
        if self.is_open:
            with self.lock:
                self._batches_left -= self._is_prefetched
                self.pause()

    def pass_ended(self) -> None:
        """Trace what follows an epoch, such as sampling, which may never have run before."""
        if self._is_thorough and self._backoff.allows("end", self._passes):
            self._is_armed = True
            self._hook_modules()

    def step_finished(self) -> None:
        with self.lock:
            if self.is_open:
                self._steps_left -= 1
                self.close() if min(self._steps_left, self._batches_left) <= 0 else self.resume()

    def open(self, *, batches: int = BATCHES) -> None:
        """Open a window. The checks come on at once, and the tracer waits for the main thread."""
        with self.lock:
            self._batches_left = max(batches, self._batches_left) if self.is_open else batches
            # A batch's work may go on after its step, with a metric or a second optimizer.
            self._steps_left = max(BATCHES, self._batches_left)
            self.is_open, self._is_armed = True, not _is_main_thread()
            if self._is_armed:
                self._hook_modules()
            else:
                self._trace()
            self.on_change()

    def _trace(self) -> None:
        if self._tracer is None and not self._must_stand_aside():
            self._start_tracer()
        if self._tracer is not None:
            is_first = self._is_thorough and not self._has_opened
            self._is_whole = self._tracer.finds_non_finite = is_first or self.is_whole
        self._has_opened, self._is_armed = True, False
        self.resume()

    def _start_tracer(self) -> None:
        self._new_tracer("all" if self._is_thorough else "small").most_ops = MOST_OPS
        self._is_whole = False
        self._history.traced_since = self._history.training.steps if self._has_opened else -1
        self._hook_modules()

    def _new_tracer(self, kept: Kept) -> Tracer:
        history = self._history
        self._tracer = tracer = Tracer(lambda: history.training.steps, self._note, kept)
        history.log, tracer.on_stop = tracer.log, history.drop_log
        for batch in history.batches.recent if kept != "constants" else ():  # a scan tags its own
            tracer.tag(batch)
        return tracer

    def close(self) -> None:
        with self.lock:
            if self._tracer is not None:
                if not _is_main_thread():  # which will do it at its next module or step
                    self._batches_left = 0
                    return
                self._tracer.active = False
                self._history.drop_log()
                if not self._tracer.pause():
                    return
            self._is_armed &= self._tracer is not None or not self.is_open  # no trace is owed now
            if self._module_hook is not None and not self._is_armed:
                self._module_hook = self._module_hook.remove()
            self._tracer = None
            self.is_open = self._is_whole = False
            self.on_change()

    def pause(self) -> None:
        """Leave out backward and the optimizer, which make no index and are most of the ops."""
        if self._tracer is not None and not self._is_whole:
            self._tracer.pause()

    def resume(self) -> None:
        if not _is_main_thread() or torch_compat.backward_pass_id() != -1:
            return
        if self._is_armed and self.is_open:
            self._trace()
        elif self._tracer is not None:
            self._tracer.resume() if self._tracer.active else self.close()

    def compile_called(self) -> None:
        if self._may_compile:
            self._has_seen_compile = True
            self.close()

    def _must_stand_aside(self) -> bool:
        """Whether the job has a compiled model, which would run eagerly under a tracer."""
        return self._may_compile and (self._has_seen_compile or torch_compat.has_compiled())

    def _hook_modules(self) -> None:
        if self._module_hook is None and not self._must_stand_aside():
            self._module_hook = register_module_forward_pre_hook(self._module_called)

    def _module_called(self, module: Any, inputs: Any) -> None:
        if state.ours or in_loader() or torch_compat.backward_pass_id() != -1:
            return
        if not _is_main_thread():
            return
        is_over = self._tracer is not None and not (self._tracer.active and self._batches_left > 0)
        if is_over or self._must_stand_aside():
            self._is_armed &= not self._must_stand_aside()
            self.close()
        elif self._is_armed:
            self.open()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
