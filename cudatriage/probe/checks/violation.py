"""What a failed check yields."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..context.job_objects import JobObjects
from ..protocol.pinpoint import Frame
from ..tensors import tensors_in
from ..torch_compat import Op
from .requirement import Requirement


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
