"""Finds the line of the job's code behind an op, a gradient or a NaN that NumPy made."""

from __future__ import annotations

import linecache
import re
import sys
import threading
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Optional

from torch import Tensor

from .. import torch_compat
from ..context.stack import is_compiled, is_library_file, is_user_file, walk
from .op_log import OpSite

Line = tuple[Optional[str], int]
_KEY = "cudatriage_site"


def site_here(op: str, step: int) -> OpSite:
    """Find the user's line that is running. Every traced op asks, so it reads the stack once."""
    stack, module, library = [], None, None
    for frame in walk(sys._getframe(1)):
        stack.append(frame)
        code = frame.f_code
        if module is None and code.co_name == "forward":
            module = frame.f_locals.get("self")
        if is_user_file(code.co_filename):
            if is_compiled(stack):
                break
            return OpSite(op, code.co_filename, frame.f_lineno, step, False, library, module)
        if library is None and is_library_file(code.co_filename):
            library = code.co_filename, frame.f_lineno, code.co_name
    return OpSite(op, None, 0, step)


class _Unlabelled(NamedTuple):
    outputs: list[Tensor]
    number: int  # of the op's node, if it has one: any other is an earlier op's
    site: OpSite


class ForwardSites:
    """Labels each autograd node with the line that made it, so that a gradient has a line too.

    A node's number cannot stand for it: each thread counts from 0, and on a GPU checkpointing and
    DataParallel make nodes on threads of their own. So the line is kept in the node itself. An
    op's outputs get their node only once it has returned, and are labelled as the thread's next op
    begins.
    """

    def __init__(self) -> None:
        self._latest: dict[int, _Unlabelled] = {}  # by thread

    def add(self, outputs: list[Tensor], site: OpSite) -> None:
        number = torch_compat.next_node_number() - 1
        self._latest[threading.get_ident()] = _Unlabelled(outputs, number, site)

    def label_nodes(self) -> None:
        self._label(threading.get_ident())

    def of(self, node: Any) -> OpSite | None:
        if _KEY not in node.metadata:  # it may be the last that another thread made
            for thread in list(self._latest):
                self._label(thread)
        site: OpSite | None = node.metadata.get(_KEY)
        return site

    def _label(self, thread: int) -> None:
        latest = self._latest.pop(thread, None)
        if latest is None:
            return
        for output in (each for each in latest.outputs if each.requires_grad):
            # A write in place to a view gives its base a new node.
            base = torch_compat.view_base(output)
            nodes: tuple[Any, Any] = output.grad_fn, None if base is None else base.grad_fn
            for node in nodes:
                if node is not None and torch_compat.node_number(node)() >= latest.number:
                    node.metadata.setdefault(_KEY, latest.site)


class NumpyFaults:
    """Tells which line of NumPy code made the NaN that an array brings into torch.

    NumPy reports each 0/0 or overflow as it happens. Say that line 40 turns an observation into a
    tensor at every step, and that this time it holds a NaN. If just one line has reported a fault
    since line 40 last ran, and never did before, that line made it. Otherwise nothing is claimed.
    """

    def __init__(self, site_of: Callable[[str], OpSite]) -> None:
        self._site_of = site_of
        self._faults: dict[Line, OpSite] = {}  # in the order first heard
        self._known_at: dict[Line, int] = {}  # how many there were when a line last made a tensor

    def listen(self) -> None:
        """Hear the faults that NumPy would warn of, unless the job has a handler of its own."""
        numpy: Any = sys.modules.get("numpy")
        if numpy is not None and numpy.geterrcall() is None:
            warned = [kind for kind, action in numpy.geterr().items() if action == "warn"]
            numpy.seterrcall(self._heard)
            numpy.seterr(**dict.fromkeys(warned, "call"))

    def stop(self) -> None:
        numpy: Any = sys.modules.get("numpy")
        if numpy is not None and numpy.geterrcall() == self._heard:
            called = [kind for kind, action in numpy.geterr().items() if action == "call"]
            numpy.seterr(**dict.fromkeys(called, "warn"))
            numpy.seterrcall(None)

    def _heard(self, fault: str, flags: int) -> None:
        site = self._site_of(_op_at(sys._getframe(1)))
        self._faults.setdefault((site.file, site.line), site)
        warnings.warn(f"{fault} encountered in NumPy", RuntimeWarning, stacklevel=2)

    def behind(self, entry: OpSite) -> OpSite | None:
        """Give the one new fault since `entry` last made a tensor. Call it each time it does."""
        line = entry.file, entry.line
        new = list(self._faults.values())[self._known_at.get(line, 0) :]
        self._known_at[line] = len(self._faults)
        return new[0] if len(new) == 1 else None


def _op_at(frame: FrameType) -> str:
    code = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
    found = {"div" if op == "/" else op for op in re.findall(r"/|\b(?:log|sqrt|exp)(?=\()", code)}
    return str(found.pop()) if len(found) == 1 else "NumPy"
