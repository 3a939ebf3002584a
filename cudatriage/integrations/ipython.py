"""`%load_ext cudatriage`: a bad op ends its cell, and no longer the kernel."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.display import display

import cudatriage
from cudatriage import views
from cudatriage.integrations.caught import device_is_dead, report_of, stopped_op
from cudatriage.probe.device_assert import hide_probe_frames

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

_TOO_LATE = (
    "cudatriage: a kernel has already failed on this process's GPU, and nothing can revive it. "
    "Restart the notebook's kernel, put `%load_ext cudatriage` in the first cell, and run again."
)
_UNCHECKED = (
    "cudatriage: the GPU failed in code that has no check, such as a compiled or custom kernel, "
    "and nothing can revive it. Restart the notebook's kernel and start with "
    "`%env CUDA_LAUNCH_BLOCKING=1` and `%env TORCH_COMPILE_DISABLE=1` to get the exact line."
)
_loaded = contextlib.ExitStack()


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Check every op from now on, and show a report under each cell that one stops."""
    if importlib.util.find_spec("torch") is None:
        raise UsageError("cudatriage needs PyTorch, which is not installed in this kernel")
    if device_is_dead():
        raise UsageError(_TOO_LATE)
    _loaded.enter_context(cudatriage.guard())
    shell.events.register("post_run_cell", _after_cell)
    _loaded.callback(shell.events.unregister, "post_run_cell", _after_cell)
    _shorten_tracebacks(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Stop checking."""
    _loaded.close()


def _shorten_tracebacks(shell: Any) -> None:
    # IPython's own hook, set_custom_exc, has one slot, which the user may have filled.
    show = shell.showtraceback

    def show_shortened(*args: Any, **kwargs: Any) -> None:
        if (error := stopped_op(sys.exception())) is not None:
            hide_probe_frames(error)
        show(*args, **kwargs)

    shell.showtraceback = show_shortened
    _loaded.callback(setattr, shell, "showtraceback", show)


def _after_cell(result: ExecutionResult | None) -> None:
    failure = result.error_in_exec if result else None
    if failure is None:
        return
    error = stopped_op(failure)
    if error is not None:
        report = report_of(error)
        forms = {"text/plain": views.render(report, "text"), "text/html": report._repr_html_()}
        display(forms, raw=True)
    elif isinstance(failure, RuntimeError) and device_is_dead():
        print(_UNCHECKED, file=sys.stderr)
