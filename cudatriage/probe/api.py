"""The probe's public names."""

from __future__ import annotations

import os
from typing import Any

from . import torch_compat
from .checks.op_rules import Check
from .checks.requirement import Requirement, Rule
from .device_assert import DeviceAssertError
from .hooks.ops import overloads
from .installation import installation
from .sessions.guard_session import Guard

__all__ = ["DeviceAssertError", "Requirement", "guard", "register_check"]


def guard(capsules: str | os.PathLike[str] | None = None) -> Guard:
    """Raise DeviceAssertError in place of launching a kernel that would assert.

    Use it as `with guard():` or `@guard()`. Guards nest, and while any is open the checks
    cover tensors on every device, in all of the process's threads.

    Nothing is written to disk, unless `capsules` names a folder to save bad calls in.
    """
    return Guard(None if capsules is None else os.fspath(capsules))


def register_check(op: Any, rule: Rule) -> None:
    """Check a custom op under `guard()` and `cudatriage run`, for the rest of the process.

    `op` is a name such as "mylib::lookup", or `torch.ops.mylib.lookup`. `rule` receives the
    call's arguments as attributes, named as in the op's schema, and yields Requirements:

        def lookup_rule(args):
            yield Requirement.index("ids", args.ids, limit=len(args.table))

        register_check("mylib::lookup", lookup_rule)
    """
    name = (
        op if isinstance(op, str) else torch_compat.default_overload_name(op).replace(".", "::", 1)
    )
    if "::" not in name or not overloads(name):
        raise ValueError(f"torch has no op {name!r}: define it first, and name it 'namespace::op'")
    installation.hook()
    installation.add_check(Check(rule, (name,)))
