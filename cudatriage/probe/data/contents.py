"""The numbers and texts inside any Python value, and how much one value is like another."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..context.job_objects import attributes, is_a
from ..tensors import is_dense, on_host

MOST_ITEMS = 20_000
MOST_ELEMENTS = 2**26
NUMBER = re.compile(r"-?(?:\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|nan|NaN|inf)")
_FOR_NAN = 1e308  # NaN would not equal itself
_STORES = ("Dataset", "Module", "DataFrame", "memmap", "PreTrainedTokenizerBase", "IOBase")


def parts_of(value: Any, depth: int = 4) -> Iterator[Any]:
    """The arrays, numbers and texts in nested containers. A list of numbers is one part."""
    if isinstance(value, (str, numbers.Number, Tensor)) or is_a(value, "ndarray", "Image", "bool"):
        yield value
    elif isinstance(value, (list, tuple)) and value and all(map(_is_number, value[:MOST_ITEMS])):
        yield from value if isinstance(value, tuple) else [value]
    elif depth and not is_a(value, *_STORES):
        for item in itertools.islice(_items(value), MOST_ITEMS):
            yield from parts_of(item, depth - 1)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real)


def _items(value: Any) -> Any:
    if is_a(value, "Series", "BaseData"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (list, tuple)):
        return value
    return () if callable(value) else attributes(value).values()


def arrays_in(value: Any) -> list[Tensor]:
    """As float64 copies. A text that spells a number counts, as a cell of a CSV file does."""
    return [array for part in parts_of(value) if (array := as_array(part)) is not None]


def as_array(part: Any) -> Tensor | None:
    """One of `parts_of` as a float64 copy, or None if it holds no numbers."""
    if isinstance(part, str):
        part = float(part) if NUMBER.fullmatch(part.strip()) else None
    elif is_a(part, "ndarray", "Image"):
        array = sys.modules["numpy"].asarray(part)
        is_numeric = array.dtype.kind in "biuf" and array.size <= MOST_ELEMENTS
        part = array.astype("float64") if is_numeric else None
    if isinstance(part, Tensor):
        is_usable = is_dense(part) and not part.is_complex() and part.numel() <= MOST_ELEMENTS
        return on_host(part).to(torch.float64, copy=True) if is_usable else None
    if part is None or isinstance(part, complex):
        return None
    return torch.tensor(part, dtype=torch.float64, device="cpu")


def comparable(array: Tensor) -> Tensor:
    """In float64, and with NaN as a number that equals itself."""
    return array.double().nan_to_num(_FOR_NAN, math.inf, -math.inf)


def snapshot(value: Any, depth: int = 3) -> Any:
    """A copy that later changes in place leave alone. What is large or strange is not copied."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.numel() <= MOST_ELEMENTS else value
    if type(value).__name__ == "ndarray":
        return value.copy() if value.size <= MOST_ELEMENTS else value
    if not depth or not isinstance(value, (list, tuple, Mapping)) or len(value) > MOST_ITEMS:
        return value
    if type(value) in (list, tuple):
        items = [snapshot(item, depth - 1) for item in value]
        return items if type(value) is list else tuple(items)
    if isinstance(value, dict) or is_a(value, "UserDict"):
        twin: Any = copy.copy(value)
        twin.update({key: snapshot(item, depth - 1) for key, item in twin.items()})
        return twin
    return value


class Wanted:
    """A bad value, and the values that stood beside it in its sample.

    An image holds 255 just as its mask does. But the mask of 0, 1 and 255 is wholly like a wanted
    0, 1 and 255, and the image, with its 256 shades, is 3/256 like it.
    """

    def __init__(self, value: float, beside: Tensor) -> None:
        self.value = value
        self._is_whole = isinstance(value, int)
        self._kinds = self._comparable(on_host(beside).double()).unique()

    def _comparable(self, array: Tensor) -> Tensor:
        return comparable(array.trunc() if self._is_whole else array.float().double())

    def places(self, array: Tensor) -> Tensor:
        """Marks the elements that are the value."""
        key = torch.tensor(self.value, dtype=torch.float64, device="cpu")
        return self._comparable(array) == self._comparable(key)

    def similarity(self, array: Tensor) -> float:
        """The share of their distinct values that the two have in common."""
        kinds = self._comparable(array).unique()
        shared = int(torch.isin(kinds, self._kinds).sum())
        return shared / (len(kinds) + len(self._kinds) - shared)

    def likeness(self, value: Any) -> float:
        """The similarity of its best array that holds the value, or 0 if none does."""
        holders = (array for array in arrays_in(value) if self.places(array).any())
        return max(map(self.similarity, holders), default=0.0)
