"""A requirement that was found to be broken by running a kernel, and that has no known range."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..context.stack import is_user_file
from ..protocol.kernel_fault import KernelFault
from ..protocol.pinpoint import Frame, Pinpoint
from .requirement import Requirement


class KernelRequirement(Requirement):
    """`tensor` holds the integers that led to `fault`. Where none did, it is a mere placeholder."""

    fault: KernelFault
    bad_values: frozenset[int]
    is_counted: bool  # the launch ran to its end, so `bad` marks every such integer

    @classmethod
    def of(
        cls,
        fault: KernelFault,
        argument: str,
        tensor: Tensor | None,
        bad: Tensor | None,
        ended: bool,
    ) -> KernelRequirement:
        is_assert = fault.access == "assert"
        family = "other-assert" if is_assert else "illegal-access"
        needs = "its assert to hold" if is_assert else f"an address inside {fault.argument}"
        # In a launch that ended, the bad lanes were left out, so the job can go on from there.
        stand_in = 0 if ended else None
        if tensor is None or bad is None:
            one = torch.ones((), dtype=torch.int64, device="cpu")
            need, values = cls(argument, one, one.bool(), needs, family, total=one), []
        else:
            need = cls(argument, tensor, bad, needs, family, stand_in=stand_in)
            values = tensor[bad].tolist()
        vars(need).update(fault=fault, bad_values=frozenset(values), is_counted=ended)
        return need

    def complete(self, found: Pinpoint) -> Pinpoint:
        """Add the fault to a pinpoint, and take out what was not really measured."""
        unknown: dict[str, Any] = {} if self.is_counted else {"bad_count": None}
        if self.total is not None:
            unknown.update(dict.fromkeys(("argument", "variable", "shape", "dtype", "value")))
        fault = self.fault
        line = Frame(fault.file, fault.line, fault.name, fault.code, is_user_file(fault.file))
        return dataclasses.replace(found, kernel=fault, library_site=line, **unknown)

    def rejects(self, value: float) -> bool:
        return value in self.bad_values
