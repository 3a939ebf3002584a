"""Labels each autograd node with the line that made it, so that a gradient has a line too.

A node's number cannot stand for it: each thread counts from 0, and on a GPU checkpointing and
DataParallel make nodes on threads of their own. So the line is kept in the node itself. An op's
outputs get their node only once it has returned, and are labelled as the thread's next op begins.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

from torch import Tensor

from .. import torch_compat
from .op_log import OpSite

_KEY = "cudatriage_site"


class _Unlabelled(NamedTuple):
    outputs: list[Tensor]
    number: int  # of the op's node, if it has one: any other is an earlier op's
    site: OpSite


class ForwardSites:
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
