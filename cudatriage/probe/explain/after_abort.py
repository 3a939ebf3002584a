"""Reads the copies of arguments that an aborted process left. It runs in the job's own Python."""

from __future__ import annotations

import dataclasses
import json
import mmap
import sys
from collections.abc import Iterator

from ..history.recent_arguments import TOTAL_BYTES, RecentArguments
from ..protocol.records import ANSWER_PREFIX, Caution, Note, Record, record_line
from .lookup import JobHistory
from .post_mortem import NOT_IN_THE_COPIES, first_bad, investigate_slot


def main(*descriptors: str) -> None:
    """Prints the records that each process would have written."""
    for descriptor in descriptors:
        copies = RecentArguments(mmap.mmap(int(descriptor), TOTAL_BYTES))
        lines = [] if copies.was_read else [record_line(each).decode() for each in _records(copies)]
        sys.stdout.write(f"\n{ANSWER_PREFIX}{json.dumps([int(descriptor), lines])}\n")


def _records(copies: RecentArguments) -> Iterator[Record]:
    slots = list(copies.landed())
    bad, notes = first_bad(slots), list[str]()
    if bad is None:
        yield Caution(NOT_IN_THE_COPIES)
    else:
        finding = investigate_slot(bad, JobHistory(), [], notes.append).finding()
        # This process has none of the job's batches, so it has not looked in them.
        facts = dataclasses.replace(finding.facts, in_no_batch=False)
        yield dataclasses.replace(finding, facts=facts)
    yield from map(Note, notes)
    if samples := slots and (bad or slots[-1]).last_samples:
        yield Caution(
            "The process was aborted, so no sample could be named. The batch that it had loaded "
            f"last by then held samples {', '.join(map(str, samples))}."
        )
