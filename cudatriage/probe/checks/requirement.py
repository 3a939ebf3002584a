"""What a check says about one argument."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable

import torch
from torch import Tensor

from ..protocol import identity
from ..protocol.pinpoint import Pinpoint

_FEW = 64  # elements, which Python compares sooner than an op starts


@dataclass(frozen=True, init=False, eq=False)
class Requirement:
    """One thing that an op needs of one tensor, and the elements that break it.

    `bad` is a boolean mask shaped like `tensor`, or one boolean if `total` is given. Build it
    with tensor ops alone (no `.item()`, no `if tensor:`). The probe then reads the verdict for
    the whole op back in one synchronisation.

    Where `bad` is given as None, the requirement is a plain range, from `low` to `high`.
    """

    argument: str
    """The parameter's public name."""
    tensor: Tensor
    _mask: Tensor | None = field(init=False)
    needs: str
    """Ends the sentence "the op needs ...", as in "0 to 99"."""
    family: str
    low: float | None
    high: float | None
    limit: int | None
    """For an index, the size that it must stay below."""
    ignored: int | None
    """A value outside the range that is allowed all the same."""
    stand_in: float | None
    """What `--keep-going` puts in place of a bad element. None ends the run."""
    total: Tensor | None
    """Where the tensor's sum is at fault and no one element is: that sum."""

    def __init__(
        self,
        argument: str,
        tensor: Tensor,
        bad: Tensor | None,
        needs: str,
        family: str = "other-assert",
        low: float | None = None,
        high: float | None = None,
        limit: int | None = None,
        ignored: int | None = None,
        stand_in: float | None = None,
        total: Tensor | None = None,
    ) -> None:
        # Each checked call makes one, and a frozen class's own `__init__` is three times as slow.
        fields = self.__dict__
        fields["argument"], fields["tensor"], fields["_mask"] = argument, tensor, bad
        fields["needs"], fields["family"], fields["total"] = needs, family, total
        fields["low"], fields["high"], fields["limit"] = low, high, limit
        fields["ignored"], fields["stand_in"] = ignored, stand_in

    @classmethod
    def index(
        cls,
        argument: str,
        tensor: Tensor,
        limit: int,
        family: str = "other-assert",
        *,
        wraps: bool = False,
        ignored: int | None = None,
    ) -> Requirement:
        """`tensor` holds indices below `limit`. With `wraps`, negatives count from the end."""
        low = -limit if wraps else 0
        needs = f"{low} to {limit - 1}" if limit else "an empty index, as the dimension is empty"
        stand_in = 0 if limit else None
        return cls(argument, tensor, None, needs, family, low, limit - 1, limit, ignored, stand_in)

    @classmethod
    def between(
        cls,
        argument: str,
        tensor: Tensor,
        low: float,
        high: float | None = None,
        family: str = "other-assert",
    ) -> Requirement:
        """`tensor` lies from `low` to `high`, both included. NaN does not."""
        needs = f"{low} or more" if high is None else f"{low} to {high}"
        stand_in = low + 1 if high is None else (low + high) / 2
        return cls(argument, tensor, None, needs, family, low, high, stand_in=stand_in)

    @property
    def is_plain_range(self) -> bool:
        """Whether `low`, `high` and `ignored` say all that there is to say."""
        return self._mask is None

    @property
    def bad(self) -> Tensor:
        """The mask of bad elements. A plain range works it out each time, in several ops."""
        if self._mask is not None:
            return self._mask
        if self.limit is None:
            good = self.tensor >= (self.low or 0)
            return ~(good if self.high is None else good & (self.tensor <= self.high))
        wide = self.tensor.long()  # a narrow dtype would wrap the bounds that it is compared with
        outside = wide != (wide.clamp(self.low, self.high) if self.limit else wide + 1)
        return outside if self.ignored is None else outside & (wide != self.ignored)

    def marking(self, bad: Tensor | None, **changes: Any) -> Requirement:
        """A copy with this mask of bad elements, and with any other fields changed."""
        fields: dict[str, Any] = {"bad": bad, **changes}
        return dataclasses.replace(self, **fields)

    def on(self, tensor: Tensor) -> Requirement:
        """The same range, for another tensor."""
        return self.marking(None, tensor=tensor, total=None)

    def without_repeats(self) -> Requirement:
        """For a plain range, the same with each broadcast dimension cut to its first entry."""
        tensor = self.tensor
        if not self.is_plain_range or tensor.layout is not torch.strided or all(tensor.stride()):
            return self
        sizes = [n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride())]
        return self.on(tensor.as_strided(sizes, tensor.stride()))

    def has_good_ends(self) -> bool:
        """Whether the least and the greatest element are in range, which is quicker than `bad`.

        It is for a plain range on the host. False means that `bad` must decide.
        """
        count = self.tensor.numel()
        if count <= _FEW and self.limit is not None and self.tensor.dim() == 1:
            ends = self.tensor.tolist()
        else:
            ends = [end.item() for end in torch.aminmax(self.tensor)] if count else []
        low, high = self.low or 0, math.inf if self.high is None else self.high
        return not ends or (low <= min(ends) and max(ends) <= high)

    def pinpoint(self, op: str | None, **found: Any) -> Pinpoint:
        """Start a pinpoint with this requirement, this process and what else is `found`."""
        return Pinpoint(
            op=op,
            argument=self.argument,
            limit=self.limit,
            valid_min=self.low,
            valid_max=self.high,
            requirement=self.needs,
            rank=identity.rank_and_world_size()[0],
            host=identity.host(),
            **found,
        )

    def describe(self, found: Pinpoint) -> str:
        """The message of the error that is raised in place of the op."""
        verb = "is" if self.total is None else "adds up to"
        return f"{element_name(found)} {verb} {found.value}, but {found.op} needs {self.needs}"

    def rejects(self, value: float) -> bool:
        """Whether this value is bad by itself, as it may have been some ops earlier."""
        if not math.isfinite(value):
            return True
        if self.limit is not None:
            value = math.trunc(value)
        if value == self.ignored:
            return False
        return (self.low is not None and value < self.low) or (
            self.high is not None and value > self.high
        )


def element_name(found: Pinpoint) -> str:
    """Such as "labels[3]"."""
    return f"{found.variable or found.argument}{list(found.index) if found.index else ''}"


# Receives the op's arguments as attributes, named as in its schema.
Rule = Callable[[Any], Iterable[Requirement]]
