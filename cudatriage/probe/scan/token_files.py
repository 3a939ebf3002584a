"""Scans a token file that the job maps into memory and slices by itself, as nanoGPT does."""

from __future__ import annotations

import collections
import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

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


class TokenFiles:
    def __init__(self, emit: Callable[[Record], None], note: Callable[[str], None]) -> None:
        self.scanned: dict[MappedFile, TokenUse] = {}
        self._emit, self._note = emit, note
        self._searches = collections.Counter[Any]()

    def holding(self, op: str, need: Requirement, files: list[MappedFile]) -> MappedFile | None:
        """The file, not yet scanned, that a checked tensor was read from."""
        start = on_host(need.tensor).flatten()[:COMPARED]
        # Positions count up, and any large file holds such a run by chance.
        if len(start.unique()) < COMPARED // 2 or bool((start.diff() >= 0).all()):
            return None
        for file in files:
            self._searches[file, op] += 1
            is_worth_it = file not in self.scanned and self._searches[file, op] <= MOST_SEARCHES
            if is_worth_it and in_mapped_files(start, (0,), [file]):
                return file
        return None

    def scan(self, number: int, file: MappedFile, use: TokenUse, limits: list[str]) -> None:
        self.scanned[file] = use
        numpy: Any = sys.modules["numpy"]
        check = FieldCheck(("each token",), use.op, use.site.user_frame, use.need.needs)
        status = ScanIncrement(number, "token file", os.path.basename(file.path), file.size)
        status.checks, status.limits = [check], limits
        bar, found, largest = ProgressBar(status.name or "", file.size), list[int](), 0
        try:
            for start in range(0, file.size, CHUNK):
                size = numpy.dtype(file.dtype).itemsize
                count = min(CHUNK, file.size - start)
                chunk = numpy.fromfile(
                    file.path, file.dtype, count, offset=file.start + start * size
                )
                bad = (chunk < use.need.low) | (chunk > use.need.high)
                places = numpy.flatnonzero(bad & (chunk != use.need.ignored))
                for at in places[: MOST_LISTED - len(found)].tolist():
                    byte = file.start + (start + at) * size
                    source = SampleSource((file.path,), True, None, start + at, byte)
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
        path = first.source.files[0] if first.source else None
        pinpoint = dataclasses.replace(finding.pinpoint, source=first.source, sample_path=path)
        self._emit(ScanFinding(number, 0, dataclasses.replace(finding, pinpoint=pinpoint)))
