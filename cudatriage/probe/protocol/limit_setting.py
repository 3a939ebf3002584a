"""What a user would edit to change an op's limit."""

from __future__ import annotations

from dataclasses import dataclass

from .literal import Literal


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
