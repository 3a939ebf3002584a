"""Steps in at each launch of a Triton kernel, and reports its fault as a checked op's would be.

Under the CPU fallback every launch is interpreted, on the job's own tensors. On a GPU the kernel
runs as usual, and a copy of the launch is interpreted only where there is a reason to.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..checks.checker import check_call, is_capturing
from ..checks.violation import Call, KernelRequirement
from ..data import fetcher
from ..installation import installation
from ..protocol.debug_log import tolerated
from ..replacing import Function, after_import, replace_method
from ..tensors import first_true, whole_storage
from ..thread_state import state, unobserved
from .arguments import KernelLaunch, Pointer

if TYPE_CHECKING:
    from .access_checks import Outcome

SAVED_BYTES = 2**20  # the largest storage of integers that is copied before a launch on a GPU
FAILED_SECONDS = 90.0  # to interpret the launch that failed
UNUSUAL_SECONDS, ALL_UNUSUAL_SECONDS = 10.0, 60.0  # for one launch of an unusual batch, and for all
_KERNEL_DIED = re.compile(r"illegal memory access|device-side assert|misaligned address")
_INTERPRETED = "Triton kernels ran in Triton's interpreter, each with its first autotune config."


class HostLaunches:
    """Interprets every launch, for the CPU fallback."""

    def __init__(self, note_change: Callable[[str], None]) -> None:
        self._note_change = note_change

    def install(self, triton: Any) -> None:
        replace_method(triton.JITFunction, "run", self._run)
        after_import("triton.runtime.interpreter", functools.partial(_cover_interpreted, triton))
        # With equal timings the first config wins. They must never reach the cache on disk.
        triton.runtime.Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune()
        setattr(triton.runtime.Autotuner, "_bench", lambda *_, **__: [0.0] * 3)  # noqa: B010
        triton.runtime.driver.set_active(_made_up_driver(triton))

    def _run(
        self, _: Function, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **options: Any
    ) -> Any:
        if warmup:
            return _made_up_binary()
        from . import self_test

        if reason := self_test.failure():
            raise RuntimeError(f"{reason}, so {kernel.fn.__name__} cannot run on the CPU.")
        from .interpreting import checked_interpreter

        self._note_change(_INTERPRETED)
        for hook in getattr(kernel, "pre_run_hooks", ()):
            hook(*args, **options)
        with unobserved():
            launch = KernelLaunch.of(kernel, grid, args, options)
        try:
            outcome = checked_interpreter().run(launch)
        except Exception as error:
            said = f"Triton's interpreter could not run {launch.name}: {error}"
            raise RuntimeError(said) from error
        if outcome.first is not None:
            _report(launch, outcome, Call(launch.name, args, options))
        return _made_up_binary()


def _cover_interpreted(triton: Any, interpreter: Any) -> None:
    """A job that sets TRITON_INTERPRET has kernels of another class. Launch those alike."""
    kind = interpreter.InterpretedFunction
    kind.run, kind.__getitem__ = triton.JITFunction.run, triton.JITFunction.__getitem__


def _made_up_driver(triton: Any) -> Any:
    """Answers what jobs ask before a launch, as the fallback's made-up GPU would."""
    properties = {
        "max_shared_mem": 166_912,
        "max_num_regs": 65_536,
        "multiprocessor_count": 108,
        "warpSize": 32,
    }
    return SimpleNamespace(
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 80, 32),
        get_benchmarker=lambda: None,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def _made_up_binary() -> Any:
    """What a launch returns. Some jobs size their grid by it."""
    metadata = SimpleNamespace(shared=1)
    return SimpleNamespace(n_regs=32, n_spills=0, metadata=metadata, _init_handles=lambda: None)


class DeviceLaunches:
    """Saves the integers of each launch on a GPU, to interpret it if it fails or is unusual.

    The job's own launch always goes ahead unchanged, and the interpreter runs in a forked copy.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._spent = warn, 0.0

    def install(self, triton: Any) -> None:
        replace_method(triton.JITFunction, "run", self._run)

    def _run(self, run: Function, kernel: Any, /, *args: Any, **options: Any) -> Any:
        launch = None
        if not (options.get("warmup") or state.ours or is_capturing()):
            with tolerated("save a Triton launch"), unobserved():
                launch = KernelLaunch.of(kernel, options["grid"], args, options, _saved_pointer)
        try:
            result = run(kernel, *args, **options)
        except RuntimeError as error:
            if launch is not None and _KERNEL_DIED.search(str(error)):
                self._explain(launch, Call(launch.name, args, options))
            raise
        if launch is not None and installation.window.is_open and installation.window.alarms:
            with tolerated("interpret an unusual Triton launch"), unobserved():
                self._look_at(launch)
        return result

    def _explain(self, launch: KernelLaunch, call: Call) -> None:
        outcome = self._interpret(launch, FAILED_SECONDS)
        if outcome is not None:
            _report(launch, outcome, call)
        else:
            self._warn(
                f"The launch of Triton kernel {launch.name} failed, and interpreting it showed no "
                "fault. Only its small integer tensors were saved: --device cpu checks it whole."
            )

    def _look_at(self, launch: KernelLaunch) -> None:
        """A small overrun does not crash a GPU. The job goes on, and the user is told."""
        if self._spent > ALL_UNUSUAL_SECONDS:
            return
        began = time.monotonic()
        outcome = self._interpret(launch, UNUSUAL_SECONDS)
        self._spent += time.monotonic() - began
        if outcome is not None:
            need = _requirement(launch, outcome)
            index = first_true(need.bad)
            value = None if need.total is not None else need.tensor[index].item()
            said = need.fault.describe(f"{need.argument}{list(index)}", value)
            self._warn(f"{said}. The GPU did not stop it.")
            self._spent = math.inf  # one warning is enough

    def _interpret(self, launch: KernelLaunch, seconds: float) -> Outcome | None:
        """The launch's fault, if it has one that the values which were not saved cannot explain."""
        found = None
        with tolerated("interpret a Triton launch"):
            (found,) = fetcher.stream_sealed(functools.partial(_certain_fault, launch), seconds)
        if isinstance(found, str):
            self._warn(f"{found}, so its kernels were not checked.")
            return None
        return found


def _saved_pointer(name: str, tensor: Tensor, dtype: Any) -> Pointer:
    if tensor.is_floating_point() or tensor.untyped_storage().nbytes() > SAVED_BYTES:
        return dataclasses.replace(Pointer.to(name, tensor, dtype), tensor=None)
    copy = whole_storage(tensor).to("cpu", copy=True)
    view = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return Pointer.to(name, view, dtype)


def _certain_fault(launch: KernelLaunch) -> Iterator[Outcome | str | None]:
    """Interpret the launch twice, with different values for all that was not saved."""
    from . import self_test

    if reason := self_test.failure():
        yield reason
        return
    from .interpreting import checked_interpreter

    saved = [whole_storage(each.tensor) for each in launch.pointers if each.tensor is not None]
    before = [each.numpy().copy() for each in saved]
    outcome = checked_interpreter().run(launch, filler=0)
    for storage, values in zip(saved, before):
        storage.numpy()[:] = values
    fault = outcome.first
    # An assert about floats can fail for any filler.
    is_sure = fault is not None and (fault.access != "assert" or outcome.source is not None)
    outcome.ended = False  # the job cannot go on from a launch that the GPU failed
    yield (
        outcome if is_sure and checked_interpreter().run(launch, filler=1).first == fault else None
    )


def _requirement(launch: KernelLaunch, outcome: Outcome) -> KernelRequirement:
    assert outcome.first is not None
    tensor = next((each.tensor for each in launch.pointers if each.name == outcome.source), None)
    if tensor is not None and outcome.source is not None:
        marks = torch.zeros(len(whole_storage(tensor)), dtype=torch.bool, device="cpu")
        marks[list(outcome.by_element)] = True
        bad = marks.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        if bad.any():  # the kernel may have read them from beyond the view that it was given
            steps = zip(first_true(bad), tensor.stride())
            element = int(tensor.storage_offset()) + sum(at * stride for at, stride in steps)
            fault = outcome.by_element[element]
            return KernelRequirement.of(fault, outcome.source, tensor, bad, outcome.ended)
    return KernelRequirement.of(outcome.first, outcome.first.argument or "", None, None, False)


def _report(launch: KernelLaunch, outcome: Outcome, call: Call) -> None:
    """Hand the fault to the policy in force, which raises unless the job is to go on."""
    enforcement = None if state.ours else installation.enforcement_for(on_device=True)
    with unobserved():
        need = _requirement(launch, outcome)
    if enforcement is not None:
        check_call(call, lambda *_: [need], enforcement, on_device=False)
    if not outcome.ended:
        raise RuntimeError(need.fault.describe())
