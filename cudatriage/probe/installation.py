"""The one installation in a process, shared by `cudatriage run` and every `guard()`.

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
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.optim import Optimizer

from .call_site import read_call_site
from .checks.checker import ChoosePolicy, Enforcement, OpChecker, OpRules, Policy, is_capturing
from .checks.op_rules import CHECKS, Check
from .checks.requirement import Requirement
from .checks.violation import Call, Violation
from .context.stack import LiveFrames, in_dataset_code
from .hooks import events
from .hooks.events import Topic
from .hooks.file_reads import hook_memmaps
from .hooks.loaders import hook_loaders
from .hooks.ops import intercept, keep_results_under_modes, overloads, remove_kernels, switch
from .hooks.steps import hook_steps
from .investigation import Investigation, investigate
from .libraries.dispatched_batches import follow_dispatched_batches
from .policies import RaisePolicy
from .provenance.batches import Batch
from .provenance.lookup import JobHistory
from .thread_state import in_loader, state
from .watching.trace_window import TraceWindow

RETURNING_GUARD_SECONDS = 10.0


class Update(NamedTuple):
    """What one optimizer's step did."""

    is_new_step: bool = False  # False for one that joins a step, as a GAN's second optimizer does
    newly_non_finite: Tensor | None = None


class Installation:
    def __init__(self) -> None:
        self.history = JobHistory()
        # Published once the history has taken in the hooks' events.
        self.batch_added: Topic[Batch] = Topic()
        self.weights_updating: Topic[list[Tensor]] = Topic()
        self.weights_updated: Topic[Update] = Topic()
        self._run_policy: ChoosePolicy | None = None
        self._guard_policy = RaisePolicy(self._investigate_for_guard, host_errors=True)
        self._note: Callable[[str], None] = lambda text: None
        self._host_is_device = False
        self._defer: Callable[[Call, list[Requirement]], None] | None = None
        self.uses_window = True
        self.window = TraceWindow(self.history, lambda text: self._note(text))
        self._awaiting_backward: Optimizer | None = None
        self._guards: list[str | None] = []  # the capsule folder of each open guard
        self._enforcement: Enforcement | None = None  # None while nobody wants checks
        self._checkers: dict[Any, OpChecker] = {}
        self._hooked = self._has_kernels = self._is_returning = False
        self._closed_at = -math.inf
        self._lock = threading.RLock()

    def start_run(
        self,
        policy: ChoosePolicy,
        note: Callable[[str], None],
        host_is_device: bool,
        defer: Callable[[Call, list[Requirement]], None] | None = None,
    ) -> None:
        """With `defer`, a call outside a window or a guard is handed to that, and not judged."""
        with self._lock:
            self._defer, self.window.on_change = defer, self._enforce
            self.history.training.saw_start = True
            self._run_policy, self._note, self._host_is_device = policy, note, host_is_device
            self._enforce()

    def open_guard(self, capsules: str | None) -> None:
        with self._lock:
            if not self._guards and not self._run_policy:
                self.window.set_up(is_thorough=False, may_compile=True)
                self._is_returning = time.monotonic() - self._closed_at < RETURNING_GUARD_SECONDS
            self._guards.append(capsules)
            self._enforce()

    def close_guard(self, capsules: str | None) -> None:
        with self._lock:
            self._guards.remove(capsules)
            if self._guards or self._run_policy:
                self._enforce()
            else:
                self.window.close()
                self._enforcement, self.history, switch.is_on = None, JobHistory(), False
                self.window = TraceWindow(self.history, self._note)
                # A guard around each step would otherwise put the kernels back each time.
                self._has_kernels = self._is_returning or not remove_kernels()
                self._closed_at = time.monotonic()

    def _enforce(self) -> None:
        self.hook()
        read_site = functools.partial(read_call_site, self.history, self._note)
        defer = None if self._guards or self.window.is_open else self._defer
        self._enforcement = Enforcement(self._policy_for, read_site, self._note, defer)
        switch.is_on = True

    def _policy_for(self, call: Call, stack: LiveFrames) -> Policy | None:
        if state.policy is not None:
            return cast(Policy, state.policy)
        if not self._guards and call.on_host and in_dataset_code(stack):
            return None
        policy = self._run_policy(call, stack) if self._run_policy else None
        return policy or (self._guard_policy if self._guards else None)

    def enforcement_for(self, *, on_device: bool) -> Enforcement | None:
        wanted = (
            on_device or self._guards or state.policy or (self._host_is_device and not in_loader())
        )
        return self._enforcement if wanted else None

    def _investigate_for_guard(self, violation: Violation) -> Investigation:
        capsules = next(filter(None, self._guards[::-1]), None)
        # Steps taken before the guard opened were not counted.
        violation.site.step = violation.site.step or None
        return investigate(violation, self.history, self._note, capsules).find_source()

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
                events.step_starting.subscribe(self._step_starting)
                events.step_finished.subscribe(self._after_step)
                events.backward_finished.subscribe(self._backward_finished)
                events.pass_ended.subscribe(functools.partial(self._observe, self._end_pass))
                events.backward_starting.subscribe(functools.partial(self._observe, self._add_loss))
                events.batch_delivered.subscribe(functools.partial(self._observe, self._add_batch))
                events.file_mapped.subscribe(lambda file: self.history.add_mapped_file(file))
                follow_dispatched_batches(functools.partial(self._observe, self._add_sent_batch))
                hook_memmaps()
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

    def _step_starting(self, start: events.StepStart) -> None:
        if self.history.training.tests_weights or self.window.is_open:
            self._observe(self._before_step, start)

    def _before_step(self, start: events.StepStart) -> None:
        self.history.training.track(start.optimizer)
        if start.has_closure:
            self._awaiting_backward = start.optimizer
        else:
            self._before_update(start.optimizer)

    def _backward_finished(self, _: None) -> None:
        if self._awaiting_backward is not None or self.window.is_open:
            self._observe(self._after_backward, None)

    def _after_backward(self, _: None) -> None:
        optimizer, self._awaiting_backward = self._awaiting_backward, None
        if optimizer is None:
            self.window.resume()
        else:
            self._before_update(optimizer)

    def _before_update(self, optimizer: Optimizer) -> None:
        self.window.pause()
        training = self.history.training
        if not training.tests_weights:
            return
        training.test_gradients(optimizer)
        self.weights_updating.publish(training.watched_by(optimizer))

    def _after_step(self, optimizer: Optimizer) -> None:
        self._awaiting_backward = None
        self.weights_updated.publish(self._observe(self._update_by, optimizer) or Update())
        if self.window.is_open:
            self._observe(self._end_step, None)

    def _update_by(self, optimizer: Optimizer) -> Update:
        training = self.history.training
        is_new_step = training.count_step(optimizer)
        if not training.tests_weights:
            return Update(is_new_step)
        return Update(is_new_step, self._newly_non_finite(optimizer))

    def _newly_non_finite(self, optimizer: Optimizer) -> Tensor | None:
        is_traced = self.history.log is not None and (self.window.is_whole or not self.uses_window)
        try:
            return self.history.training.newly_non_finite(optimizer, always=is_traced)
        except Exception as error:  # the step still counts
            self._note(f"Could not test the weights: {error!r}")
            return None

    def _end_step(self, _: None) -> None:
        self.window.step_finished()

    def _add_loss(self, loss: events.Loss) -> None:
        self.window.backward_starting()
        self.history.training.add_loss(loss)

    def _add_batch(self, delivery: events.Delivery) -> None:
        batch = self.history.batches.add(delivery)
        if self.uses_window:
            self.window.batch_added(batch)
        self.batch_added.publish(batch)

    def _add_sent_batch(self, data: Any) -> None:
        if self.uses_window:
            self.window.batch_added(self.history.batches.add_sent(data))

    def _end_pass(self, _: events.Epoch) -> None:
        if self.uses_window:
            self.window.pass_ended()

    def _observe(self, work: Callable[[Any], Any], event: Any) -> Any:
        """Bookkeeping must never be the reason that a job fails."""
        if self._enforcement is None or state.ours or is_capturing():
            return None
        state.ours = True
        try:
            return work(event)
        except Exception as error:
            self._note(f"Could not follow the job in {work.__name__}: {error!r}")
            return None
        finally:
            state.ours = False


installation = Installation()
