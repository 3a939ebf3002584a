"""Remembers where each weight was built, and which config files the job read.

A limit is usually the size of a weight, and by the time of the crash the calls that built it have
long returned. So as a module registers a weight, the stack is copied.
"""

from __future__ import annotations

import collections
import os
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_hooks

from .. import torch_compat
from ..context.job_objects import StackCopy, copy_stack, revived
from ..context.stack import PROBE_FOLDER, is_user_file, walk
from ..hooks.events import file_opened
from ..hooks.file_reads import hook_opens
from ..protocol.debug_log import tolerated
from ..thread_state import in_loader

MOST_REPEATS = 4  # of one stack and shape that keep their values: a deep model repeats its blocks
MOST_ITEMS = 64  # of a container that is copied
MOST_CONFIG_FILES = 200
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py")


class Construction(NamedTuple):
    shape: tuple[int, ...]
    stack: StackCopy


class Constructions:
    def __init__(self) -> None:
        self.config_files: dict[str, None] = {}  # in the order first opened
        self._built: dict[int, tuple[weakref.ref[Module], dict[str, Construction]]] = {}
        self._repeats: collections.Counter[object] = collections.Counter()
        self._is_listening = False

    def listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            module_hooks.register_module_parameter_registration_hook(self._registered)
            module_hooks.register_module_buffer_registration_hook(self._registered)
            hook_opens()
            file_opened.subscribe(self._opened)

    def _opened(self, path: str) -> None:
        is_wanted = path.endswith(CONFIG_SUFFIXES) and len(self.config_files) < MOST_CONFIG_FILES
        if is_wanted and not in_loader() and is_user_file(path):
            self.config_files[os.path.abspath(path)] = None

    def _registered(self, module: Module, name: str, weight: Tensor | None) -> None:
        if weight is None or torch_compat.is_compiling():
            return
        with tolerated("note where a weight was built"):
            key = id(module)
            if key not in self._built:
                self._built[key] = weakref.ref(module, lambda _: self._built.pop(key, None)), {}
            own, is_lazy = self._built[key][1], "Uninitialized" in type(weight).__name__
            # Loading or tying a weight registers it again, with the size that it already had.
            if is_lazy or name == "bias" or (name in own and own[name].shape == weight.shape):
                return
            frames = walk(sys._getframe(1))
            stack = [
                each for each in frames if not each.f_code.co_filename.startswith(PROBE_FOLDER)
            ]
            while stack and stack[0].f_globals is vars(module_hooks):
                del stack[0]
            place = weight.shape, *((id(each.f_code), each.f_lasti) for each in stack)
            self._repeats[hash(place)] += 1
            most = MOST_ITEMS if self._repeats[hash(place)] <= MOST_REPEATS else 0
            own[name] = Construction(tuple(weight.shape), copy_stack(stack, most))

    def weights(self) -> Iterator[tuple[Tensor, Construction]]:
        """Each living weight that still has the shape that it was built with."""
        for reference, own in list(self._built.values()):
            for name, built in list(own.items()):
                weight = getattr(reference(), name, None)
                if isinstance(weight, Tensor) and weight.shape == built.shape:
                    yield weight, built

    def building(self, module: Module) -> StackCopy | None:
        """A stack from inside this module's own `__init__`."""
        for part in module.modules():
            for built in self._built.get(id(part), (None, {}))[1].values():
                for depth, frame in enumerate(built.stack):
                    is_its = revived(frame.names.get("self")) is module
                    if is_its and frame.code.co_name == "__init__":
                        return built.stack[depth:]
        return None


constructions = Constructions()
