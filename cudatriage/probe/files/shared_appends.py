"""Takes one job's rows out of a file that another process has appended to as well.

Say that the file held `old`, the job appended `scan 1` and `scan 2`, and another job put `real`
between them. The file is left with `old` and `real`, and the other two rows are set aside.
"""

from __future__ import annotations

import os
from typing import NamedTuple


class Append(NamedTuple):
    offset: int  # the file's length just before; another writer may still have come first
    length: int
    start: str  # its first bytes, one character each


def is_shared(growth: int, appends: list[Append]) -> bool:
    return growth > sum(each.length for each in appends)


def take_out(path: str, original_size: int, appends: list[Append], aside: str) -> None:
    """The file is changed in place, since the other process may have it open."""
    with open(path, "r+b", buffering=0) as whole:
        whole.seek(original_size)
        tail = whole.readall()
        own, others = _parted(
            tail, [each._replace(offset=each.offset - original_size) for each in appends]
        )
        if not own:
            return
        with open(aside, "ab") as out:
            out.write(own)
        late = whole.readall()
        whole.seek(original_size)
        whole.write(others + late)
        os.ftruncate(whole.fileno(), original_size + len(others) + len(late))


def _parted(tail: bytes, appends: list[Append]) -> tuple[bytes, bytes]:
    """The job's bytes, and all the others."""
    lengths: dict[int, int] = {}
    for each in appends:
        start = each.start.encode("latin-1")
        at = tail.find(start, max(0, each.offset))
        while at in lengths:  # two ranks wrote the same row at once
            at = tail.find(start, at + lengths[at])
        if at >= 0 and each.length:
            lengths[at] = each.length
    own, others, end = [], [], 0
    for at, length in sorted(lengths.items()):
        if at >= end:
            others.append(tail[end:at])
            own.append(tail[at : at + length])
            end = at + length
    return b"".join(own), b"".join([*others, tail[end:]])
