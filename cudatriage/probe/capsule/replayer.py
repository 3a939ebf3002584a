"""Replays a capsule, in a process of its own. It answers in JSON lines on standard output.

The check runs first and its answer is written at once, because the op that follows is meant
to fail and may take the process with it.
"""

from __future__ import annotations

import dataclasses

import torch

from .. import torch_compat
from ..checks.checker import broken
from ..checks.graph_check import rules_by_op
from ..checks.violation import Call
from ..protocol.pinpoint import Pinpoint
from ..protocol.records import ANSWER_PREFIX, ReplayAnswer, to_json
from ..tensors import first_true, number
from .store import CapsuleError, full_size, load_capsule

LARGEST_LAUNCH_BYTES = 4 * 2**30


def main(path: str, device: str) -> None:
    try:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        elif device == "cuda" and not torch.cuda.is_available():
            raise CapsuleError("this torch sees no GPU: use --device cpu")
        capsule = load_capsule(path, device)
        element = _bad_element(capsule.call)
    except CapsuleError as error:
        _say(ReplayAnswer(error=str(error)))
        return
    answer = ReplayAnswer(None, capsule.finding, element, device, str(torch.__version__))
    _say(answer)
    if full_size(capsule.call) <= LARGEST_LAUNCH_BYTES:
        _say(dataclasses.replace(answer, launched=True, launch_error=_launch(capsule.call, device)))


def _say(answer: ReplayAnswer) -> None:
    print(f"\n{ANSWER_PREFIX}{to_json(answer)}", flush=True)


def _bad_element(call: Call) -> Pinpoint:
    try:
        failed = broken(rules_by_op()[call.op].requirements(call.args, call.kwargs))
    except Exception as error:
        raise CapsuleError(f"its arguments do not fit its op ({error!r:.100})") from None
    if not failed:
        raise CapsuleError("its arguments break no rule of its op, so it is damaged")
    need = failed[0]
    if need.total is not None:
        return Pinpoint(value=number(need.total.item()), limit=need.limit)
    value = need.tensor[first_true(need.bad)].item()
    return Pinpoint(value=number(value), bad_count=int(need.bad.sum()), limit=need.limit)


def _launch(call: Call, device: str) -> str | None:
    """The error that torch itself gives, unchecked."""
    first = call.args[0]
    assert call.op is not None
    # An op that works in place cannot write to the one element that stands for a large tensor.
    args = (
        (first.contiguous(), *call.args[1:])
        if torch_compat.schema(call.op).is_mutable
        else call.args
    )
    try:
        call.op(*args, **call.kwargs)
        if device == "cuda":
            torch.cuda.synchronize()
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None
