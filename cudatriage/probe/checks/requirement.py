"""What a check says about one argument."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

_FEW = 64  # elements, which Python compares sooner than an op starts


@dataclass
class Requirement:
    """One thing that an op needs of one tensor, and the elements that break it.

    Build `bad` with tensor ops alone (no `.item()`, no `if tensor:`). The probe then reads
    the verdict for the whole op back in one synchronisation.
    """

    argument: str
    """The parameter's public name."""
    tensor: Tensor
    bad: Tensor
    """A boolean mask shaped like `tensor`; one boolean if `total` is given."""
    needs: str
    """Ends the sentence "the op needs ...", as in "0 to 99"."""
    family: str = "other-assert"
    low: float | None = None
    high: float | None = None
    limit: int | None = None
    """For an index, the size that it must stay below."""
    ignored: int | None = None
    """A value outside the range that is allowed all the same."""
    stand_in: float | None = None
    """What `--keep-going` puts in place of a bad element. None ends the run."""
    total: Tensor | None = None
    """Where the tensor's sum is at fault and no one element is: that sum."""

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
        made = cls(
            argument, tensor, tensor, needs, family, low, limit - 1, limit, ignored, stand_in
        )
        del made.bad
        return made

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
        made = cls(argument, tensor, tensor, needs, family, low, high, stand_in=stand_in)
        del made.bad
        return made

    @property
    def is_plain_range(self) -> bool:
        """It is only a range, whose `bad` nobody has asked for yet."""
        return "bad" not in self.__dict__

    def _work_out_bad(self, name: str) -> Tensor:
        """A range's `bad` takes several ops, which a tensor with two good ends can be spared."""
        if name != "bad":
            raise AttributeError(name)
        if self.limit is None:
            good = self.tensor >= (self.low or 0)
            self.bad = ~(good if self.high is None else good & (self.tensor <= self.high))
            return self.bad
        wide = self.tensor.long()  # a narrow dtype would wrap the bounds that it is compared with
        inside = wide.clamp(self.low, self.high) if self.limit else wide + 1
        self.bad = inside != wide
        if self.ignored is not None:
            self.bad &= wide != self.ignored
        return self.bad

    if not TYPE_CHECKING:  # which would take this to allow any attribute
        __getattr__ = _work_out_bad

    def on(self, tensor: Tensor) -> Requirement:
        """The same range, for another tensor."""
        made = dataclasses.replace(self, tensor=tensor, bad=tensor, total=None)
        del made.bad
        return made

    def without_repeats(self) -> Requirement:
        """For a plain range, the same with each broadcast dimension cut to its first entry."""
        tensor = self.tensor
        if not self.is_plain_range or tensor.layout is not torch.strided or all(tensor.stride()):
            return self
        sizes = [n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride())]
        return self.on(tensor.as_strided(sizes, tensor.stride()))

    def has_good_ends(self) -> bool:
        """For a plain range on the host. False means that `bad` must decide."""
        count = self.tensor.numel()
        if count <= _FEW and self.limit is not None and self.tensor.dim() == 1:
            ends = self.tensor.tolist()
        else:
            ends = [end.item() for end in torch.aminmax(self.tensor)] if count else []
        low, high = self.low or 0, math.inf if self.high is None else self.high
        return not ends or (low <= min(ends) and max(ends) <= high)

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


# Receives the op's arguments as attributes, named as in its schema.
Rule = Callable[[Any], Iterable[Requirement]]
