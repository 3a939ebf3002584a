"""What a failed check yields."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..context.job_objects import JobObjects
from ..context.stack import is_user_file
from ..protocol.pinpoint import Frame, KernelFault, Pinpoint
from ..tensors import tensors_in
from ..torch_compat import Op
from .requirement import Requirement, element_name


@dataclass
class Call:
    """One checked call: of a torch op, of a node in a compiled graph, or of any other kernel."""

    name: str  # as users know it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    op: Op | None = None  # only a call of a torch op can be saved in a capsule and replayed
    user_frame: Frame | None = None  # where the stack cannot show it, as in a compiled graph

    @property
    def tensors(self) -> list[Tensor]:
        return list(tensors_in(self.args, self.kwargs))

    @property
    def on_host(self) -> bool:
        return all(tensor.is_cpu for tensor in self.tensors)


@dataclass
class CallSite:
    """All that only the live frames could tell, in a form that outlasts them."""

    user_frame: Frame | None
    step: int | None
    frames: tuple[Frame, ...] = ()  # outermost first
    global_step: int | None = None
    variable: str | None = None
    shape: tuple[int, ...] | None = None  # the tensor's, before torch.nn flattened it
    module: str | None = None
    module_classes: tuple[str, ...] = ()
    indexes_table: bool = False
    non_finite_weight: str | None = None
    library_frame: Frame | None = None
    library: str | None = None  # the package of that frame
    objects: JobObjects = field(default_factory=JobObjects)
    limit_start: Any = None  # where explain/limit/ is to start from
    batch: int | None = None  # the serial number of the one whose values the frames held
    fetch: tuple[Any, Any, Any] | None = None  # for an op inside a loader: dataset, keys and key


@dataclass(frozen=True)
class Violation:
    call: Call
    requirement: Requirement
    site: CallSite


class KernelRequirement(Requirement):
    """A requirement that was found to be broken by running a kernel, and has no known range.

    `tensor` holds the integers that led to `fault`. Where none did, it is a mere placeholder.
    """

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

    def describe(self, found: Pinpoint) -> str:
        return self.fault.describe(element_name(found), found.value)

    def rejects(self, value: float) -> bool:
        return value in self.bad_values
