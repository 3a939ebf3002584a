"""Which line of NumPy code made the NaN that an array brings into torch.

NumPy reports each 0/0 or overflow as it happens. Say that line 40 turns an observation into a
tensor at every step, and that this time it holds a NaN. If just one line has reported a fault since
line 40 last ran, and never did before, that line made it. Otherwise nothing is claimed.
"""

from __future__ import annotations

import linecache
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any, Optional

from .op_log import OpSite

Line = tuple[Optional[str], int]


class NumpyFaults:
    def __init__(self, site_of: Callable[[str], OpSite]) -> None:
        self._site_of = site_of
        self._faults: dict[Line, OpSite] = {}  # in the order first heard
        self._known_at: dict[Line, int] = {}  # how many there were when a line last made a tensor

    def listen(self) -> None:
        """Only to what NumPy would warn of: a job may have its own handling."""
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
        """Called each time that `entry` makes a tensor."""
        line = entry.file, entry.line
        new = list(self._faults.values())[self._known_at.get(line, 0) :]
        self._known_at[line] = len(self._faults)
        return new[0] if len(new) == 1 else None


def _op_at(frame: FrameType) -> str:
    code = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("#")[0]
    found = {"div" if op == "/" else op for op in re.findall(r"/|\b(?:log|sqrt|exp)(?=\()", code)}
    return str(found.pop()) if len(found) == 1 else "NumPy"
