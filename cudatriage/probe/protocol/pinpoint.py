"""The parts of the public report that the probe fills in. `report.py` offers them to users."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Union

from .census import Census
from .code_owner import is_installed
from .late_nan import BadStep, Replay
from .literal import Literal

Family = Literal[
    "class-target",
    "bce-input",
    "bce-target",
    "index-select",
    "gather-scatter",
    "tensor-index",
    "probability",
    "size-mismatch",
    "compiled-index",
    "other-assert",
    "assert-unknown",
    "illegal-access",
    "segfault",
    "out-of-memory",
    "collective-timeout",
    "other-cuda-error",
]
# JSON has no spelling for these three, so they travel as text.
Number = Union[int, float, Literal["nan", "inf", "-inf"]]
NAN_AS_INTEGER = (-(2**63), -(2**31))  # what a cast makes of NaN
Access = Literal["load", "store", "atomic", "assert"]
_VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}


def as_number(value: float) -> Number:
    """A value as a report holds it."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"


@dataclass(frozen=True)
class Frame:
    """A place in source code."""

    file: str
    line: int
    function: str | None = None
    code: str | None = None
    user: bool = True  # outside installed packages and the standard library
    bystander: bool = False  # only where an asynchronous error surfaced


@dataclass(frozen=True)
class Series:
    """A sampled history of one metric, such as "loss", "grad_norm", "loss_scale" or "lr"."""

    name: str
    points: tuple[tuple[int, Number], ...]
    axis: str = "step"  # "step", or "reading" where the source numbers no steps
    diverged_at: int | None = None


@dataclass(frozen=True)
class Link:
    """One op on a bad value's path."""

    file: str
    line: int
    op: str
    code: str | None = None
    before: Number | None = None
    after: Number | None = None
    step: int | None = None
    backward: bool = False  # it was this line's gradient
    library_site: Frame | None = None  # where the op is, if `line` only calls into a library
    module: str | None = None

    @property
    def effect(self) -> str | None:
        """What the op did to the value, such as "turned 0 into -1"."""
        if self.after is None:
            return None
        after = format_number(self.after)
        if self.before in (None, self.after):
            return f"{'gave' if self.before is None else 'passed on'} {after}"
        return f"turned {format_number(self.before or 0)} into {after}"


@dataclass(frozen=True)
class Dataset:
    """The dataset's class, and where its `__getitem__` is."""

    name: str
    file: str | None = None
    line: int | None = None

    @property
    def is_users(self) -> bool:
        """Whether its source is a place for the user to look."""
        return self.file is not None and not is_installed(self.file)


@dataclass(frozen=True)
class SampleSource:
    """What to open, to see the data that a bad element came from."""

    files: tuple[str, ...] = ()  # read for this sample; the likeliest to hold the value is first
    file_holds_value: bool | None = None  # True where the first was seen to give the value
    line: int | None = None  # in the first file, counted from 1
    offset: int | None = None  # in the first file, in elements
    byte_offset: int | None = None
    entries: tuple[str, ...] = ()  # such as "self.labels[20]", or 'raw["train"][117]'
    ids: dict[str, str] = field(default_factory=dict)  # the row's id columns
    loaded_from: tuple[str, ...] = ()  # the files that the dataset read as it was built
    loader: str | None = None  # such as "val_loader"
    is_copy: bool = False  # the loader reads a reordered copy, so `sample` is not the user's row
    added_by: Literal["dataset", "collate"] | None = None  # which of the two first held the value
    is_random: bool = False  # only some fetches of the sample hold the value
    token: str | None = None
    excerpt: str | None = None
    input: int | None = None  # which of the inputs to `generate`
    generated: int | None = None  # how many tokens it had made
    # The cell of the first file that the element was proved to come from.
    row: int | None = None  # counted from 0, without a header, blank lines or comments
    column: str | None = None  # its name or key, or else its position counted from 1
    cell: str | None = None  # its text
    cell_count: int | None = None  # how many cells of the column hold that text
    was_missing: bool | None = None  # True for a missing value that was cast to an integer
    timed_out: bool = (
        False  # the search for the cell, or for the line that changed it, was cut short
    )


@dataclass(frozen=True)
class Picture:
    """A whole mask, scaled down, or a window around the first bad element. One row is a strip."""

    caption: str  # which slice this is, such as "target[2, 0:32, 0:32]"
    values: tuple[tuple[Number, ...], ...]
    bad: tuple[tuple[int, int], ...] = ()  # (row, column) within `values`
    offset: tuple[int, int] = (0, 0)  # of values[0][0] in the tensor's last two dimensions
    stride: int = 1  # a value stands for a square of this side: a bad element of it, or its first


@dataclass(frozen=True)
class Bin:
    """How many elements lie from `low` to `high`, both included."""

    low: Number
    high: Number
    count: int
    bad: bool = False


@dataclass(frozen=True)
class LimitSetting:
    """The far end of a limit's path. The limit is `value` plus whatever the path adds to it."""

    # A number or a list in the code, a command-line option, a key in a config file, a count of
    # data, or an argument that the job leaves at a library's default.
    kind: Literal["constant", "option", "key", "count", "default"]
    value: int
    name: str | None = None  # such as "num_classes", "--buckets" or "model.kinds"
    file: str | None = None
    line: int | None = None
    span: tuple[int, int] | None = None  # the columns of the number, or of the count, from 0
    is_list: bool = False  # `value` is the length of a list that is written out there
    typed: bool = False  # the option was on the command line
    overwrites: str | None = None  # an option that has no effect, as this setting replaces it
    counts: Literal["distinct", "largest", "items"] | None = None
    counted: str | None = None  # the expression for the data, such as "ratings.film"


@dataclass(frozen=True)
class KernelFault:
    """An access outside an argument's memory, or a `tl.device_assert` that does not hold."""

    name: str  # of the kernel that was launched; the line may be in a helper of it
    file: str
    line: int
    program_id: tuple[int, ...]
    access: Access
    code: str | None = None
    argument: str | None = None  # the parameter whose pointer was used
    offset: int | None = None  # from that pointer, in elements
    size: int | None = None  # the elements from that pointer to the end of its storage
    assertion: str | None = None  # the message of a failed assert
    overflow_line: int | None = None  # where a valid offset wrapped round in 32 bits

    def describe(self, element: str | None = None, value: object = None) -> str:
        """One sentence with no full stop. `element` and `value` are the integer that was used."""
        file = re.split(r"[/\\]", self.file)[-1]
        kernel = f"Triton kernel {self.name} ({file}:{self.line}, program {list(self.program_id)})"
        if self.access == "assert":
            what = f'fails its assert "{self.assertion}"' if self.assertion else "fails an assert"
        else:
            what = f"{_VERBS[self.access]} {self.argument} at offset {self.offset}"
            what += f", outside its {self.size} elements"
        if self.overflow_line is not None:
            what += f", after a 32-bit overflow on line {self.overflow_line}"
        return f"{kernel} {what}" + ("" if value is None else f", where {element} is {value}")


@dataclass(frozen=True)
class Pinpoint:
    """The exact element that would have tripped the kernel."""

    op: str | None = None
    argument: str | None = None
    variable: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    index: tuple[int, ...] | None = None
    value: Number | None = None
    bad_count: int | None = None
    limit: int | None = None
    valid_min: Number | None = None
    valid_max: Number | None = None
    requirement: str | None = None  # what the op needs, such as "0 to 99"
    site: Frame | None = None
    module: str | None = None
    step: int | None = None
    global_step: int | None = None
    rank: int | None = None
    host: str | None = None
    sample: int | None = None
    sample_path: str | None = None
    underlying_sample: int | None = None  # the index beneath a Subset
    batch: tuple[int, ...] | None = None  # dataset indices of the batch that holds it
    dataset: Dataset | None = None
    arrived_bad: bool | None = None  # True where the loader delivered this very value
    origin: Link | None = None
    chain: tuple[Link, ...] = ()  # from the origin to the crash
    history: tuple[Series, ...] = ()
    picture: Picture | None = None
    histogram: tuple[Bin, ...] = ()
    capsule: str | None = None
    repro: str | None = None  # a script that needs only torch
    inferred: bool = False
    source: SampleSource | None = None
    library_site: Frame | None = None
    census: Census | None = None
    limit_origin: tuple[Frame, ...] = ()  # from where the layer was built, back to its setting
    limit_setting: LimitSetting | None = None
    kernel: KernelFault | None = None  # `value` is then the integer that made the address
    bad_step: BadStep | None = None
    replay: Replay | None = None


@dataclass(frozen=True)
class FileChange:
    """One file or folder that an attempt touched, and what became of that."""

    path: str
    change: Literal["created", "changed", "appended", "removed"]
    outcome: Literal["kept", "undone", "left-alone", "not-undone"]
    attempt: int = 1
    other_version: str | None = None  # where the version that is not in place can be found


def format_number(value: Number) -> str:
    """Six digits, or as many as it takes: 1.0000001 is no probability, and must not read as 1."""
    if not isinstance(value, float):
        return "NaN" if value == "nan" else str(value)
    forms = (f"{value:.{digits}g}" for digits in (6, 9, 17))
    return next(form for form in forms if form != "1" or value == 1)
