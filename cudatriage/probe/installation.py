"""The one installation in a process, shared by a command's session and every `guard()`.

Its hooks go in once and stay, passing calls straight through while nobody wants them: taking
a patch away is not safe while other threads may be inside it. Only the kernels, which slow a small
op down even then, are removed after the last guard where that is safe.
"""

from __future__ import annotations

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer

from .checks.checker import Enforcement, OpChecker, OpRules, Policy, is_capturing
from .checks.op_rules import CHECKS, Check
from .checks.violation import Call
from .context.stack import LiveFrames, in_dataset_code
from .data.sample_reads import note_opened
from .explain.call_site import read_call_site
from .explain.lookup import JobHistory
from .history.constructions import constructions
from .history.trace_window import TraceWindow
from .hooks import events
from .hooks.file_reads import hook_memmaps
from .hooks.graphs import GraphCall, compile_called, graph_starting, hook_graphs
from .hooks.loaders import hook_loaders
from .hooks.ops import intercept, keep_results_under_modes, overloads, remove_kernels, switch
from .hooks.steps import hook_steps
from .libraries.adapters import ask
from .sessions.compiled_code import CompiledCode
from .sessions.session import Listener, Session, Update
from .thread_state import in_loader, state

RETURNING_GUARD_SECONDS = 10.0


class Installation:
    def __init__(self) -> None:
        self.history = JobHistory()
        self.window = TraceWindow(self.history, self.note)
        self.compiled = CompiledCode(self.history, self.note)
        self.guards: list[Session] = []  # the open ones, innermost last
        self._session: Session | None = None  # the command's, which lasts as long as the process
        self._listeners: tuple[Listener, ...] = ()
        self._awaiting_backward: Optimizer | None = None
        self._enforcement: Enforcement | None = None  # None while nobody wants checks
        self._checkers: dict[Any, OpChecker] = {}
        self._hooked = self._has_kernels = self._is_returning = False
        self._closed_at = -math.inf
        self._lock = threading.RLock()

    def attach(self, session: Session, *helpers: Listener) -> None:
        """Serve this session for the rest of the process."""
        with self._lock:
            self._listeners = (*helpers, session)
            self._session, self.window.on_change = session, self._enforce
            self.history.training.saw_start = True
            constructions.listen()
            events.file_opened.subscribe(note_opened)
            self._set_up(session)
            self._enforce()

    def open_guard(self, guard: Session) -> None:
        with self._lock:
            if not self.guards and not self._session:
                self._set_up(guard)
                self._is_returning = time.monotonic() - self._closed_at < RETURNING_GUARD_SECONDS
            self.guards.append(guard)
            self._enforce()

    def close_guard(self, guard: Session) -> None:
        with self._lock:
            self.guards.remove(guard)
            if self.guards or self._session:
                self._enforce()
            else:
                self.window.close()
                self._enforcement, self.history, switch.is_on = None, JobHistory(), False
                self.window = TraceWindow(self.history, self.note)
                self.compiled = CompiledCode(self.history, self.note)
                # A guard around each step would otherwise put the kernels back each time.
                self._has_kernels = self._is_returning or not remove_kernels()
                self._closed_at = time.monotonic()

    def note(self, text: str) -> None:
        if self._session is not None:
            self._session.note(text)

    def _set_up(self, session: Session) -> None:
        self.history.training.tests_weights = session.tests_weights
        self.history.training.readings.outlast_device = session.defers
        if session.tracing != "off":
            is_thorough = session.tracing == "thorough"
            self.window.set_up(is_thorough=is_thorough, may_compile=session.may_compile)

    def _enforce(self) -> None:
        self.hook()
        read_site = functools.partial(read_call_site, self.history, self.note)
        session = None if self.guards or self.window.is_open else self._session
        defer = session.defer if session and session.defers else None
        self._enforcement = Enforcement(self._policy_for, read_site, self.note, defer)
        switch.is_on = True

    def _policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        if state.policy is not None:
            return cast(Policy, state.policy)
        if not self.guards and call.on_host and in_dataset_code(stack):
            return None
        sessions = filter(None, (self._session, *self.guards[-1:]))
        return next(filter(None, (each.policy_for(call, stack) for each in sessions)), None)

    def enforcement_for(self, *, on_device: bool) -> Enforcement | None:
        if on_device or self.guards or state.policy:
            return self._enforcement
        checks_host = self._session is not None and self._session.process.host_is_device
        return self._enforcement if checks_host and not in_loader() else None

    def hook(self) -> None:
        with self._lock:
            if not self._has_kernels:
                self._has_kernels = True
                for op, checker in self._checkers.items():
                    intercept(op, checker)
                keep_results_under_modes()
            if not self._hooked:
                self._hooked = True
                for check in CHECKS:
                    self.add_check(check)
                events.step_starting.subscribe(functools.partial(self._observe, self._before_step))
                events.step_finished.subscribe(self._after_step)
                events.backward_finished.subscribe(self._backward_finished)
                events.pass_ended.subscribe(lambda _: self._observe(self.window.pass_ended))
                events.backward_starting.subscribe(functools.partial(self._observe, self._add_loss))
                events.batch_delivered.subscribe(functools.partial(self._observe, self._add_batch))
                events.file_mapped.subscribe(lambda file: self.history.add_mapped_file(file))
                on_batch = functools.partial(self._observe, self._add_sent_batch)
                ask(lambda each: each.install(on_batch))
                ask(lambda each: each.add_rules(self))
                hook_memmaps()
                graph_starting.subscribe(self._graph_starting)
                compile_called.subscribe(lambda _: self.window.compile_called())
                hook_graphs()
                hook_steps()
                hook_loaders()

    def add_check(self, check: Check) -> None:
        with self._lock:
            for op in (op for name in check.ops for op in overloads(name)):
                if op in self._checkers:
                    self._checkers[op].rules.add(check)
                else:
                    checker = OpChecker(OpRules(op, check), self)
                    intercept(op, checker)
                    self._checkers[op] = checker

    def _graph_starting(self, call: GraphCall) -> None:
        if stop := self._observe(self._look_at_graph, call):
            stop()

    def _look_at_graph(self, call: GraphCall) -> Callable[[], None] | None:
        enforcement = self.enforcement_for(on_device=call.on_device)
        return self.compiled.look_at(call, enforcement) if enforcement else None

    def checker_of(self, op: Any) -> OpChecker | None:
        return self._checkers.get(op)

    def _before_step(self, start: events.StepStart) -> None:
        if start.has_closure:
            self.history.training.track(start.optimizer)
            self._awaiting_backward = start.optimizer
        else:
            self._before_update(start.optimizer)

    def _backward_finished(self, _: None) -> None:
        if self._awaiting_backward is not None or self.window.is_open:
            self._observe(self._after_backward)

    def _after_backward(self) -> None:
        optimizer, self._awaiting_backward = self._awaiting_backward, None
        if optimizer is None:
            self.window.resume()
        else:
            self._before_update(optimizer)

    def _before_update(self, optimizer: Optimizer) -> None:
        self.window.pause()
        weights = self.history.training.before_update(optimizer)
        for listener in self._listeners:
            listener.before_update(weights)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._awaiting_backward = None
        update = self._observe(self._update_by, optimizer) or Update(self.history.training.steps)
        if self._session is not None:
            self._session.after_update(update)
        if self.window.is_open:
            self._observe(self.window.step_finished)

    def _update_by(self, optimizer: Optimizer) -> Update:
        training = self.history.training
        is_new_step = training.count_step(optimizer)
        for listener in self._listeners:
            listener.step_counted()
        spoiled = self._newly_non_finite(optimizer) if training.tests_weights else None
        return Update(training.steps, is_new_step, spoiled)

    def _newly_non_finite(self, optimizer: Optimizer) -> Tensor | None:
        is_traced = self.history.log_with_values is not None and self.window.is_whole
        try:
            return self.history.training.newly_non_finite(optimizer, always=is_traced)
        except Exception as error:  # the step still counts
            self.note(f"Could not test the weights: {error!r}")
            return None

    def _add_loss(self, loss: events.Loss) -> None:
        self.window.backward_starting()
        self.history.training.add_loss(loss)

    def _add_batch(self, delivery: events.Delivery) -> None:
        batch = self.history.batches.add(delivery)
        self.window.batch_added(batch)
        for listener in self._listeners:
            listener.batch_added(batch)

    def _add_sent_batch(self, data: Any) -> None:
        if self._session is None or self._session.tracing != "off":
            self.window.batch_added(self.history.batches.add_sent(data))

    def _observe(self, work: Callable[..., Any], *event: Any) -> Any:
        """Do some bookkeeping for an event. An error in it is noted, and never reaches the job."""
        if self._enforcement is None or state.ours or is_capturing():
            return None
        state.ours = True
        try:
            return work(*event)
        except Exception as error:
            if "device-side assert" not in str(error):  # the job's next op will tell it of that
                self.note(f"Could not follow the job in {work.__name__}: {error!r}")
            return None
        finally:
            state.ours = False


installation = Installation()
