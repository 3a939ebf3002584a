"""What the hooks publish."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from .. import torch_compat

T = TypeVar("T")


class Topic(Generic[T]):
    """One kind of event. Its handlers run at once, on the job's thread."""

    def __init__(self) -> None:
        self._handlers: list[Callable[[T], object]] = []

    @property
    def has_subscribers(self) -> bool:
        return bool(self._handlers)

    def subscribe(self, handler: Callable[[T], object]) -> None:
        self._handlers.append(handler)

    @torch_compat.hide_from_dynamo  # or a step that is compiled whole would compile our handlers
    def publish(self, event: T) -> None:
        for handler in self._handlers:
            handler(event)


@dataclass(eq=False)
class Epoch:
    """One pass over one loader."""

    over: bool = False  # the user's own loop has run off its end
    in_flight: dict[int, Any] = field(default_factory=dict)  # indices by task number
    delivered: int = 0  # samples
    collated: list[Any] | None = None  # of a stream, the samples behind the latest batch


class Delivery(NamedTuple):
    iterator: Any
    epoch: Epoch
    indices: Any  # as the sampler gave them, or None
    data: Any


class LoadFailure(NamedTuple):
    iterator: Any
    indices: Any
    error: Exception


class MappedFile(NamedTuple):
    path: str
    dtype: str
    start: int  # in bytes
    size: int  # in elements


class Loss(NamedTuple):
    value: Tensor  # as it was before any GradScaler
    scaled: bool


class StepStart(NamedTuple):
    optimizer: Optimizer
    has_closure: bool  # so forward and backward are yet to run, as under Lightning


step_starting: Topic[StepStart] = Topic()
step_finished: Topic[Optimizer] = Topic()
backward_starting: Topic[Loss] = Topic()
backward_finished: Topic[None] = Topic()
pass_ended: Topic[Epoch] = Topic()
batch_delivered: Topic[Delivery] = Topic()
batch_failed: Topic[LoadFailure] = Topic()
file_opened: Topic[str] = Topic()
file_mapped: Topic[MappedFile] = Topic()
