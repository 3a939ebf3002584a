"""Puts a Python function in front of one op's kernel, on old and new torch alike.

torch runs an op by passing it down a fixed list of dispatch keys. Each key may have a kernel for
that op, which does its part and hands the call on. For `weight[ids]` on a GPU:

    Autograd        records the op for backward
    BackendSelect   has no kernel for most ops, so ours goes here: it calls the interceptor
    CUDA            launches the real kernel, once the interceptor calls `proceed`

A composite op such as `cross_entropy` never gets that far. At the Autograd key it turns into
`log_softmax` and `nll_loss`, which see a reshaped target. So it gets a second kernel of ours at
that key, which sees the tensors as the user passed them. `state.checked` then tells our kernel
on the inner `nll_loss` to let the call through.

On the host, torch itself raises an error for most bad indices. There a call may go ahead at once,
and be checked only if it fails. That costs a healthy job far less.

Because this lives in the dispatcher, it also covers other threads, backward, inference mode and
TorchScript, and it costs other ops nothing.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import torch_compat
from ..context.stack import walk
from ..device_assert import DeviceAssertError
from ..tensors import Arguments, tensors_in
from ..thread_state import state
from ..torch_compat import Op
from .every_op import ops_unseen

Kernel = Callable[..., Any]

_Key = torch_compat.DispatchKey
_BELOW = torch_compat.keys_after(_Key.BackendSelect)
_BACKENDS = ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")
_MIND_A_MODE = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")
_HAS_KEY_SETS = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
_HOST = torch_compat.DispatchKeySet(_Key.CPU)
_HARMLESS_KEYS = (_Key.AutogradCPU, _Key.ADInplaceOrView, _Key.BackendSelect)
# The key sets of a call on dense host tensors, with no subclass, transform or mode at work.
_PLAIN_HOST = frozenset(
    torch_compat.key_set_id(
        functools.reduce(operator.or_, map(torch_compat.DispatchKeySet, keys), _HOST)
    )
    for count in range(len(_HARMLESS_KEYS) + 1)
    for keys in itertools.combinations(_HARMLESS_KEYS, count)
)


class Interceptor(Protocol):
    covers_inner_ops: bool  # they go straight on to their kernels, once this op has passed

    def lets_host_go_first(self) -> bool:
        """Whether a call on the host need only be checked once torch has refused it."""

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Raise, or give the arguments to go on with, or None where they were not looked at."""


class _Switch:
    is_on = False


switch = _Switch()  # while it is off, a call goes straight on to its kernel

_libraries: dict[str, torch.library.Library] = {}  # a kernel lasts as long as its library


def overloads(name: str) -> list[Op]:
    """The dispatcher's ops for "namespace::name[.overload]". Empty where this torch has none."""
    namespace, _, rest = name.partition("::")
    base, _, wanted = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    names = [each for each in packet.overloads() if wanted in ("", each)] if packet else []
    return [
        op
        for op in (getattr(packet, each) for each in names)
        # Named dimensions only forward to the overloads that take numbers.
        if torch_compat.has_any_kernel(op.name()) and "dimname" not in op.name().lower()
    ]


def intercept(op: Op, interceptor: Interceptor) -> None:
    """From now on, have `interceptor` check each call of `op`."""
    register = functools.partial(_library(op.namespace).impl, op)
    if _has_kernel(op, "CompositeImplicitAutograd"):
        # Such an op falls apart at the autograd key, and the user's shapes are lost with it.
        decompose = functools.partial(torch_compat.call_at_key(op), _Key.CompositeImplicitAutograd)
        for backend in _BACKENDS:
            if _has_kernel(op, backend) or _has_kernel(op, f"Autograd{backend}"):
                continue
            if _HAS_KEY_SETS and backend == "CPU":
                kernel = _keyed_kernel(interceptor, op, lambda keys: decompose)
                register(kernel, "AutogradCPU", with_keyset=True)
            else:
                register(_kernel(interceptor, decompose), f"Autograd{backend}")
    if _HAS_KEY_SETS:
        redispatch = torch_compat.redispatcher(op)
        kernel = _keyed_kernel(
            interceptor, op, lambda keys: functools.partial(redispatch, keys & _BELOW)
        )
        register(kernel, "BackendSelect", with_keyset=True)
    else:
        register(_kernel(interceptor, functools.partial(_call_backend, op)), "BackendSelect")


def keep_results_under_modes() -> None:
    """Hide from our dispatch mode the ops that choose another algorithm when they see one.

    `svdvals` then works out the vectors too, in case a gradient is wanted, and rounds differently.
    """
    for op in (op for name in _MIND_A_MODE for op in overloads(f"aten::{name}.default")):
        decompose = functools.partial(torch_compat.call_at_key(op), _Key.CompositeImplicitAutograd)
        kernel = functools.partial(_unseen, decompose)
        for backend in _BACKENDS if _has_kernel(op, "CompositeImplicitAutograd") else ():
            _library(op.namespace).impl(op, kernel, f"Autograd{backend}")


def _library(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def _unseen(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    with ops_unseen():
        return kernel(*args, **kwargs)


def remove_kernels() -> bool:
    """Give every op its own speed back. False where that is not safe, so nothing was done.

    Removing a kernel while a thread is inside it would crash the process.
    """
    is_inside = any(frame.f_globals is globals() for frame in walk(sys._getframe(1)))
    if is_inside or len(sys._current_frames()) > 1 or torch_compat.destroy_library is None:
        return False
    while _libraries:
        torch_compat.destroy_library(_libraries.popitem()[1])
    return True


def _has_kernel(op: Op, key: str) -> bool:
    return bool(torch_compat.has_kernel(op.name(), key))


def _call_backend(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    keys = functools.reduce(operator.or_, map(torch_compat.keys_of, tensors_in(args, kwargs)))
    # The compiler's fake tensors claim a real device, and have no memory there.
    backend = _Key.Meta if torch_compat.runs_as_meta() else (keys & _BELOW).highestPriorityTypeId()
    key = torch_compat.resolve_key(op, backend)
    return torch_compat.call_at_key(op)(key, *args, **kwargs)


def _kernel(interceptor: Interceptor, proceed: Kernel) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if state.checked or not switch.is_on:
            return proceed(*args, **kwargs)
        return _check_and_proceed(interceptor, args, kwargs, proceed)

    return torch_compat.hide_from_dynamo(kernel)


def _keyed_kernel(interceptor: Interceptor, op: Op, next_kernel: Callable[[Any], Kernel]) -> Kernel:
    """The call's key set tells where its tensors are, sooner than the tensors could."""
    on_host = functools.partial(torch_compat.redispatcher(op), _HOST)

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_on_host = torch_compat.key_set_id(keys) in _PLAIN_HOST
        proceed = on_host if is_on_host else next_kernel(keys)
        if state.checked or not switch.is_on:
            return proceed(*args, **kwargs)
        if not (is_on_host and interceptor.lets_host_go_first()):
            return _check_and_proceed(interceptor, args, kwargs, proceed)
        state.checked = interceptor.covers_inner_ops
        try:
            return proceed(*args, **kwargs)
        except (IndexError, RuntimeError):
            state.checked = False
            _check_and_proceed(interceptor, args, kwargs, lambda *_, **__: None)
            raise
        finally:
            state.checked = False

    return torch_compat.hide_from_dynamo(kernel)


@torch_compat.hide_from_dynamo
def _check_and_proceed(
    interceptor: Interceptor, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Kernel
) -> Any:
    compiler = torch_compat.set_eval_frame(None)
    try:
        # Subclasses and modes had their turn before the dispatcher was entered.
        with torch_compat.without_torch_function():
            checked = interceptor.check(args, kwargs)
            if checked is not None:
                (args, kwargs), state.checked = checked, interceptor.covers_inner_ops
            return proceed(*args, **kwargs)
    except DeviceAssertError as error:
        raise error.with_traceback(None) from None  # our own frames would bury the user's
    finally:
        state.checked = False
        torch_compat.set_eval_frame(compiler)
