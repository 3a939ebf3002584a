"""Scans the tokens from which a job cuts windows, in a mapped file or a tensor, as nanoGPT does."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..data.row_search import in_mapped_files
from ..explain.investigation import Investigation
from ..explain.lookup import JobHistory
from ..hooks.events import MappedFile
from ..protocol.pinpoint import SampleSource
from ..protocol.records import Record, ScanFinding, ScanIncrement
from ..protocol.scan_results import BadSample, FieldCheck
from ..tensors import on_host
from .progress import ProgressBar

CHUNK = 2**24  # elements
COMPARED = 12
MOST_SEARCHES = 3  # of one file for one check
MOST_LISTED = 100_000


class TokenUse(NamedTuple):
    op: str
    need: Requirement
    site: CallSite


@dataclasses.dataclass(eq=False)
class TokenTensor:
    """One long row of tokens in memory."""

    name: str
    tokens: Tensor

    @property
    def size(self) -> int:
        return len(self.tokens)

    def holds(self, run: Tensor) -> bool:
        places = (self.tokens[: self.size - len(run) + 1] == int(run[0])).nonzero()[:, 0]
        for offset, token in enumerate(run.tolist()):
            places = places[self.tokens[places + offset] == token]
        return bool(len(places))


Tokens = Union[MappedFile, TokenTensor]


class TokenFiles:
    def __init__(self, emit: Callable[[Record], None], note: Callable[[str], None]) -> None:
        self.scanned: dict[Tokens, TokenUse] = {}
        self._emit, self._note = emit, note
        self._searches = collections.Counter[Any]()

    def holding(self, op: str, need: Requirement, files: list[Tokens]) -> Tokens | None:
        """The file that a checked tensor was read from, unless it has passed so low a limit."""
        start = on_host(need.tensor).flatten()[:COMPARED]
        # Positions count up, and any large file holds such a run by chance.
        if len(start.unique()) < COMPARED // 2 or bool((start.diff() >= 0).all()):
            return None
        for file in files:
            self._searches[file, op] += 1
            known = self.scanned.get(file)
            is_new = known is None or (need.limit or 0) < (known.need.limit or 0)
            if is_new and self._searches[file, op] <= MOST_SEARCHES and _holds(file, start):
                return file
        return None

    def scan(self, number: int, file: Tokens, use: TokenUse, limits: list[str]) -> None:
        self.scanned[file] = use
        name = file.name if isinstance(file, TokenTensor) else os.path.basename(file.path)
        check = FieldCheck(("each token",), use.op, use.site.user_frame, use.need.needs)
        status = ScanIncrement(number, "token file", name, file.size)
        status.checks, status.limits = [check], limits
        bar, found, largest = ProgressBar(name, file.size), list[int](), 0
        try:
            for start in range(0, file.size, CHUNK):
                count = min(CHUNK, file.size - start)
                chunk = _chunk(file, start, count)
                bad = (chunk < use.need.low) | (chunk > use.need.high)
                bad = torch.as_tensor(bad & (chunk != use.need.ignored), device="cpu")
                for at in bad.nonzero()[: MOST_LISTED - len(found), 0].tolist():
                    source = _source(file, start + at)
                    status.bad.append(BadSample(start + at, 0, int(chunk[at]), 1, source=source))
                    found.append(start + at)
                status.checked, largest = start + count, max(largest, int(chunk.max()))
                bar.show(status.checked, len(found))
            if len(found) == MOST_LISTED:
                limits.append(f"Only the first {MOST_LISTED:,} bad tokens are listed.")
            if found:
                self._explain(number, use, status.bad[0], largest)
        finally:
            bar.show(status.checked, len(found), is_last=True)
            self._emit(dataclasses.replace(status, running=False))

    def _explain(self, number: int, use: TokenUse, first: BadSample, largest: int) -> None:
        token, was = torch.tensor([first.value], device="cpu"), use.need
        need = Requirement.index(was.argument, token, was.limit or 0, was.family)
        site = dataclasses.replace(use.site, step=None, shape=None, variable=None)
        work = Investigation(use.op, need, site, JobHistory(), self._note)
        work.run()
        work.facts.all_max = largest
        finding = work.finding()
        path = first.source.files[0] if first.source and first.source.files else None
        pinpoint = dataclasses.replace(finding.pinpoint, source=first.source, sample_path=path)
        self._emit(ScanFinding(number, 0, dataclasses.replace(finding, pinpoint=pinpoint)))


def _holds(file: Tokens, run: Tensor) -> bool:
    if isinstance(file, TokenTensor):
        return file.holds(run)
    return in_mapped_files(run, (0,), [file]) is not None


def _chunk(file: Tokens, start: int, count: int) -> Any:
    """A tensor or, as torch has few ops for unsigned types, an array."""
    if isinstance(file, TokenTensor):
        return on_host(file.tokens[start : start + count]).long()
    return sys.modules["numpy"].fromfile(file.path, file.dtype, count, offset=_byte(file, start))


def _source(file: Tokens, position: int) -> SampleSource:
    if isinstance(file, TokenTensor):
        return SampleSource(entries=(f"{file.name}[{position}]",))
    return SampleSource((file.path,), True, None, position, _byte(file, position))


def _byte(file: MappedFile, position: int) -> int:
    return file.start + position * int(sys.modules["numpy"].dtype(file.dtype).itemsize)
