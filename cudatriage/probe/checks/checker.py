"""Tests a call against its op's rule, and hands each violation to the policy in force."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Optional, Protocol

import torch
from torch import Tensor

from .. import torch_compat
from ..context.stack import LiveFrames, job_stack
from ..hooks.events import Topic
from ..tensors import Arguments, is_plain, map_arguments, tensors_in
from ..thread_state import state
from ..torch_compat import Op
from .op_rules import ArgumentNames, Check
from .requirement import Requirement
from .violation import Call, CallSite, Violation


class Policy(Protocol):
    """What is done about a violation. Each session chooses its own."""

    def investigates(self, requirement: Requirement) -> bool:
        """Whether it will need the whole call site, which is slow to read."""

    def handle(self, violation: Violation) -> Tensor | None:
        """Raise, or give a tensor to use in place of the bad one, or None to let it through."""


# None leaves a bad call to torch.
ChoosePolicy = Callable[[Call, LiveFrames], Optional[Policy]]
# Gives what a call requires, from its positional and its keyword arguments.
CallRule = Callable[[tuple[Any, ...], dict[str, Any]], list[Requirement]]


@dataclass
class Enforcement:
    """How calls are checked at present."""

    policy_for: ChoosePolicy
    read_site: Callable[[LiveFrames, Requirement, Any, bool], CallSite]
    note: Callable[[str], None]
    # While this is set, a call on a device is only handed to it, and nothing waits for a verdict.
    defer: Callable[[Call, list[Requirement]], None] | None = None


class CheckScope(Protocol):
    def enforcement_for(self, *, on_device: bool) -> Enforcement | None:
        """None where such a call is not to be checked now."""


# Every checked call, good or bad.
call_checked: Topic[tuple[Call, list[Requirement]]] = Topic()


class OpRules:
    """All that one overload needs of its arguments."""

    def __init__(self, op: Op, check: Check) -> None:
        self.op, self.host_checks_too = op, check.host_checks_too
        self.name = check.public or torch_compat.schema(op).name.partition("::")[2]
        self._rules, self._argument_names = [check.rule], ArgumentNames(torch_compat.schema(op))

    def add(self, check: Check) -> None:
        self._rules.append(check.rule)
        self.host_checks_too &= check.host_checks_too

    def requirements(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Requirement]:
        named = self._argument_names.bind(args, kwargs)
        return [requirement for rule in self._rules for requirement in rule(named)]


class OpChecker:
    """Applies one overload's rules to its calls."""

    def __init__(self, rules: OpRules, scope: CheckScope) -> None:
        self.rules, self.name, self._scope = rules, rules.name, scope
        # One of torch's ops hands checked values to its inner ops; a custom op can do anything.
        self.covers_inner_ops = rules.op.namespace == "aten"

    def lets_host_go_first(self) -> bool:
        # Whoever hears of every call also replaces bad values, which must be done beforehand.
        if self.rules.host_checks_too and not call_checked.has_subscribers:
            return True
        enforcement = self._scope.enforcement_for(on_device=False)
        return enforcement is None or enforcement.defer is not None

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if state.ours:
            if state.fetching:
                self._spare_device(args, kwargs)
            return None
        tensors = list(tensors_in(args, kwargs))
        on_device = not all(map(_is_on_host, tensors))
        enforcement = self._scope.enforcement_for(on_device=on_device)
        if not enforcement or (on_device and is_capturing()) or not all(map(is_plain, tensors)):
            return None
        call = Call(self.name, args, kwargs, self.rules.op)
        check_call(call, self.rules.requirements, enforcement, on_device)
        return call.args, call.kwargs

    def _spare_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise for a bad call in a fetch of ours, lest a dataset on the device kill it."""
        tensors = list(tensors_in(args, kwargs))
        if all(map(_is_on_host, tensors)) or not all(map(is_plain, tensors)):
            return
        state.fetching = False  # a rule's own ops come through here too
        try:
            failed = broken(self.rules.requirements(args, kwargs))
        finally:
            state.fetching = True
        for need in failed:
            raise IndexError(f"{need.argument} is out of range: {self.name} needs {need.needs}")


def check_call(call: Call, rule: CallRule, enforcement: Enforcement, on_device: bool) -> None:
    """Apply `rule` to the call, and hand each violation to the policy in force.

    The policy may raise, or have a stand-in put among the call's arguments.
    """
    state.ours = True
    try:
        # The job's dispatch modes, and our tracer, are not to see the check's own ops.
        with torch_compat.without_dispatch_modes():
            for requirement in _failures(call, rule, enforcement, on_device):
                _enforce(call, requirement, enforcement)
    finally:
        state.ours = False


def _failures(
    call: Call, rule: CallRule, enforcement: Enforcement, on_device: bool
) -> list[Requirement]:
    try:
        requirements = rule(call.args, call.kwargs)
        if on_device and enforcement.defer is not None:
            enforcement.defer(call, requirements)
            return []
        failed = broken(requirements)
        call_checked.publish((call, requirements))
        return failed
    except Exception as error:
        enforcement.note(f"The check of {call.name} failed, so the op ran unchecked: {error!r}")
        return []


def _enforce(call: Call, requirement: Requirement, enforcement: Enforcement) -> None:
    stack = job_stack()
    policy = enforcement.policy_for(call, stack)
    if policy is None:
        return
    whole = policy.investigates(requirement)
    site = enforcement.read_site(stack, requirement, next(iter(call.args), None), whole)
    site.user_frame = call.user_frame or site.user_frame
    stand_in = policy.handle(Violation(call, requirement, site))
    if stand_in is not None:
        _replace(call, requirement.tensor, stand_in)


_is_on_host = operator.attrgetter("is_cpu")


def broken(requirements: list[Requirement]) -> list[Requirement]:
    """The requirements that have a bad element, found with at most one read from the device."""
    suspects, flags = [], []
    for requirement in requirements:
        each = requirement.without_repeats()
        if not (each.is_plain_range and each.tensor.is_cpu and each.has_good_ends()):
            suspects.append(requirement)
            flags.append(each.bad.any())
    remote = [position for position, flag in enumerate(flags) if not flag.is_cpu]
    if len(remote) > 1:
        device = flags[remote[0]].device
        read = torch.stack([flags[position].to(device) for position in remote]).cpu()
        for position, flag in zip(remote, read):
            flags[position] = flag
    return [requirement for requirement, flag in zip(suspects, flags) if flag]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Reading any value back would break that."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _replace(call: Call, old: Tensor, new: Tensor) -> None:
    state.stand_ins += 1
    call.args, call.kwargs = map_arguments(
        lambda value: new if value is old else value, call.args, call.kwargs
    )
