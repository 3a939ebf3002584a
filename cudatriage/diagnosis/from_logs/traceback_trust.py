"""Picks the traceback that belongs to the root failure, and judges whether to believe it."""

import dataclasses
import enum
import itertools
import re
from collections.abc import Sequence

from cudatriage.diagnosis.from_logs.failures import Failure, first_rank
from cudatriage.facts.log_facts import LogFacts, PrintedStack, find
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.report import Traceback

_LAUNCHER = re.compile(
    r"distributed[/\\](?:run\.py|launch|elastic[/\\]agent)|accelerate[/\\]commands|deepspeed[/\\]launcher"
    r"|bin[/\\](?:torchrun|accelerate|deepspeed)$"
)
# Calls that wait for the GPU, and so report whatever failed before them.
_WAITS = re.compile(
    r"\.(?:item|tolist|cpu|cuda|numpy|nonzero|unique|any|all)\(|synchronize|emptyCache|empty_cache"
    r"|\.to\((?!(?:dtype=)?torch\.(?!device)\w+\))"
    r"|\btorch\.(?:\w*[Tt]ensor|equal|where|nonzero|unique|bincount|masked_select|save|allclose)\("
    r"|_tensor_str|manual_seed|\.copy_\(|\.wait\(|barrier\("
)
# These wait only if they are given a tensor, or one of booleans.
_MAY_WAIT = re.compile(
    r"(?<![\w.])(?:print|float|int|bool)\(|^(?:if|elif|while|assert) "
    r"|\[[^\]]*(?:mask|keep|[<>~]|[!=]=)[^\]]*\]"
)
_CALL_OR_INDEX = re.compile(r"(?<![\w.])(?!(?:print|float|int|bool)\()[\w.]+[(\[]")
_ONLY_WAITS = re.compile(r"synchronize|\.item\(\)")  # whatever frames may be missing below
_BACKWARD = re.compile(r"backward\b|allow_unreachable")
_OP_NAME = (
    "(?:nll_loss|cross_entropy|embedding|index_|gather|scatter|one_hot|multinomial|bernoulli)"
)
_ASSERTING_OP = rf"{_OP_NAME}\w*\(|^\w*{_OP_NAME}\w*$"  # a call, or a frame's function
_CAN_ASSERT = _ASSERTING_OP + r"""|\w\[[^\]'"]*[A-Za-z]"""
# These fail in the forward pass if at all, so a backward() frame disproves blocking launches.
_TRIPPED_IN_FORWARD = ("class-target", "bce-input", "bce-target", "probability")
# Where Triton and Inductor start a kernel: their own files, or the wrappers that they generate.
_KERNEL_LAUNCHER = re.compile(
    r"triton/(?:runtime|backends|compiler)/|torch/_inductor/|torchinductor_|inductor_cache/"
    r"|^<string> launcher$"
)
_LOADS_KERNEL = re.compile(r"_init_handles|load_(?:binary|kernel)")
_CUT_FAILURE = re.compile(r"(?:CUDA|HIP|cuda runtime) error|Assertion[ `]")
_LATE = "CUDA reports a kernel's failure at some later call"
_Judgement = tuple[bool | None, str]  # whether the traceback misleads, and why


class _Fit(enum.IntEnum):
    """How closely a stack belongs to the root failure, best first."""

    OWN = enum.auto()
    RELATED = enum.auto()
    CUT_OFF = enum.auto()
    NO_FRAMES = enum.auto()
    UNRELATED = enum.auto()
    LAUNCHER = enum.auto()


def is_launchers(stack: PrintedStack) -> bool:
    return any(_LAUNCHER.search(frame.file) for frame in stack.frames) and not any(
        frame.user for frame in stack.frames
    )


def is_ordinary(stack: PrintedStack) -> bool:
    """Whether it is a whole traceback of an error that has nothing to do with the GPU."""
    whole = bool(stack.exception and stack.frames)
    return whole and not _names_a_failure(stack) and not is_launchers(stack)


def _names_a_failure(stack: PrintedStack) -> bool:
    return bool(stack.failures or _CUT_FAILURE.search(stack.exception or ""))


def choose_stack(logs: Sequence[LogFacts], failures: Sequence[Failure]) -> PrintedStack | None:
    """The root's own traceback, or failing that the nearest thing to it."""
    if not failures:
        return next((s for log in logs for s in reversed(log.stacks) if is_ordinary(s)), None)
    first, rank = failures[0].printings[0], first_rank(failures)
    ranked = []
    for number, log in enumerate(logs):
        for stack in log.stacks:
            if (fit := _fit(stack, failures)) is not None:
                elsewhere = number != first.log, rank not in (None, stack.rank)
                too_early = fit >= _Fit.CUT_OFF and stack.position < first.first.position
                ranked.append(((fit, elsewhere, too_early, number, stack.position), stack))
    return min(ranked, key=lambda entry: entry[0])[1] if ranked else None


def _fit(stack: PrintedStack, failures: Sequence[Failure]) -> _Fit | None:
    root = failures[0]
    if stack.style == "dump":
        return _Fit.OWN if root.raised == "natively" else _Fit.CUT_OFF
    if stack.style == "thread":
        return _Fit.CUT_OFF if any(frame.user for frame in stack.frames) else None
    if is_launchers(stack):
        return _Fit.LAUNCHER
    if stack.exception is None:
        return _Fit.CUT_OFF
    held = [f for f in failures if f.signature and f.signature.id in stack.failures]
    if not _names_a_failure(stack) or (held and all(_is_unrelated(f, root) for f in held)):
        return _Fit.UNRELATED if stack.frames else None
    if not stack.frames:
        return _Fit.NO_FRAMES
    if not held or any(failure is root or _reports(failure, root) for failure in held):
        return _Fit.OWN
    return _Fit.RELATED


def _reports(failure: Failure, root: Failure) -> bool:
    """An assertion has no traceback of its own: Python meets it as one of these errors."""
    follows = failure.role == "after-effect" and failure.priority in ("vague", "secondary")
    return follows and root.raised == "later"


def _is_unrelated(failure: Failure, root: Failure) -> bool:
    return failure.role == "other" and failure.family != root.family


def describe(
    stack: PrintedStack | None, logs: Sequence[LogFacts], failures: Sequence[Failure], blocked: bool
) -> Traceback:
    if stack is None:
        return Traceback()
    blocked = blocked or any(log.variables.get("CUDA_LAUNCH_BLOCKING") == "1" for log in logs)
    blocking = (blocked or None) if stack.blocking is None else stack.blocking
    misleading, reason = _judge(stack, failures[0], blocking) if failures else (False, None)
    frames = list(stack.frames)
    deepest = next((at for at in reversed(range(len(frames))) if frames[at].user), None)
    if misleading and frames:
        start = len(frames) - 1 if deepest is None else deepest
        frames[start:] = [dataclasses.replace(frame, bystander=True) for frame in frames[start:]]
    user_frame = _frame_from_related_stack(stack, logs) if deepest is None else frames[deepest]
    return Traceback(user_frame, misleading, reason, tuple(frames), stack.exception)


def _frame_from_related_stack(stack: PrintedStack, logs: Sequence[LogFacts]) -> Frame | None:
    """For a stack with none of the user's code, since it starts at a `try` or in a worker.

    The frames above it are in the exception chained to it, or in the same error raised again.
    """
    stacks = [other for log in logs for other in log.stacks]
    chained = [b for a, b in itertools.pairwise(stacks) if a is stack and b.chained]
    alike = [other for other in stacks if other.failures & stack.failures]
    frames = (frame for other in chained + alike for frame in reversed(other.frames))
    return next((frame for frame in frames if frame.user), None)


def _judge(stack: PrintedStack, root: Failure, blocking: bool | None) -> _Judgement:
    if is_launchers(stack):
        return True, "This is the launcher's traceback, which only reports that a worker died."
    if is_ordinary(stack) and root.priority == "collective":
        return None, "A process raised this error of its own, which may be why others waited."
    if is_ordinary(stack):
        return True, "This traceback is of a different error, which may only follow from the crash."
    if root.raised == "elsewhere" and not stack.frames:
        return None, "The log has the error, but no traceback of it."
    if root.raised == "elsewhere":
        return True, "This is where the process noticed. The fault was in another one."
    if root.raised == "natively":
        if stack.style == "dump":
            return False, "This is the thread that was running when the process died."
        return None, "The log does not say whether this is the thread that died."
    if stack.style == "dump" and root.raised == "later" and not blocking:
        return True, f"This is only where the process was when it was aborted: {_LATE}."
    if root.raised == "at-op" or _is_cpu_form(stack, root):
        if stack.exception is None:
            return None, "The traceback is cut off, so it may belong to another error."
        return False, "This error is raised on the host, by the call that the traceback ends in."
    return _judge_late(stack, root, blocking)


def _is_cpu_form(stack: PrintedStack, root: Failure) -> bool:
    """The same job run again on the CPU, and pasted beside the GPU's assertion."""
    return root.is_assert and (stack.exception or "").startswith("IndexError")


def _judge_late(stack: PrintedStack, root: Failure, blocking: bool | None) -> _Judgement:
    """For an error that the GPU raised, which Python may meet at any later call."""
    function = (stack.frames[-1].function if stack.frames else None) or ""
    ending = stack.last_code or function
    if _BACKWARD.search(f"{ending} {function}"):
        ran_forward = root.assertion and root.family in _TRIPPED_IN_FORWARD
        if (blocking and not ran_forward) or (root.assertion and "backward" in root.text):
            return False, "The kernel that failed belongs to the backward pass."
        return True, f"The traceback ends in backward(), which only noticed the failure: {_LATE}."
    if stack.exception is None and not _ONLY_WAITS.search(ending):
        return None, "The traceback is cut off before its last frame."
    guilty = root.signature.guilty if root.signature else None
    if _waits(ending, blocking) and not (blocking and find(guilty or _ASSERTING_OP, ending)):
        return True, f"The traceback ends in a call that waits for the GPU: {_LATE}."
    if blocking:
        return (
            False,
            "Launches appear to have been blocking, so the traceback ends at the guilty op.",
        )
    # Triton's and the driver's errors never say whether launches were blocking, as PyTorch's do.
    if blocking is None and _ends_in_kernel_launcher(stack) and _may_be_compiled(root):
        return None, (
            "The traceback ends where a compiled kernel is launched. That is the guilty one if "
            "launches were blocking, which the log does not say."
        )
    # Of a call on several lines, old Pythons show only the last. The library's function tells too.
    in_library = stack.frames and not stack.frames[-1].user
    if find(guilty, ending) or (in_library and find(guilty, f"{function}(")):
        return False, "The traceback ends in an op that runs the kernel that failed."
    return _judge_other_op(stack.last_code, root, blocking)


def _ends_in_kernel_launcher(stack: PrintedStack) -> bool:
    if not stack.frames:
        return False
    last = stack.frames[-1]
    place = f"{last.file} {last.function}".replace("\\", "/")
    return bool(_KERNEL_LAUNCHER.search(place)) and not _LOADS_KERNEL.search(f"{place} {last.code}")


def _may_be_compiled(root: Failure) -> bool:
    """Triton's assertions name a Python file or none, and those of C++ kernels their source."""
    if root.assertion is None or root.family == "compiled-index":
        return True
    return root.signature is None and (root.assertion.file or ".py").endswith((".py", "unknown"))


def _waits(code: str, blocking: bool | None) -> bool:
    if _WAITS.search(code):
        return True
    # A blocking launch in the same line would have failed before the wait began.
    return bool(_MAY_WAIT.search(code)) and not (blocking and _CALL_OR_INDEX.search(code))


def _judge_other_op(code: str | None, root: Failure, blocking: bool | None) -> _Judgement:
    known_kernel = root.assertion and root.signature and root.signature.guilty
    if code and (known_kernel or (root.is_assert and not find(_CAN_ASSERT, code))):
        return (
            True,
            f"The traceback ends in an op that does not run the kernel that failed: {_LATE}.",
        )
    if code and blocking is False and root.priority != "secondary":
        return True, f"Launches were not blocking, and {_LATE}."
    return None, f"The log does not show whether the last op is at fault: {_LATE}."
