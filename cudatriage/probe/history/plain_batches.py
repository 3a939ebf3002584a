"""Follows batches of text or of plain numbers into the tensors that the step makes of them.

Where a loader yields `[{"prompt": "what is 9 minus 4", "answer": 5}, ...]`, no op leads from the
batch to a tensor. So each tensor that comes in from Python is compared with the samples:

    torch.tensor(ids)        a row whose tokens spell one sample's prompt is that sample's
    torch.tensor(answers)    one that equals a column of a batch has a row for each sample

Any other such tensor, a generated completion say, may belong to any sample.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..context.job_objects import JobObjects
from ..context.stack import job_stack
from ..explain.batch_layout import Sample, is_distinctive
from ..libraries.adapters import ask
from ..protocol.debug_log import tolerated
from ..tensors import Path, equal
from .batches import Batch
from .op_log import Geometry, Version

SHORTEST_TEXT = 8  # characters; a shorter one may turn up in any row by chance


class PlainBatches:
    def __init__(self) -> None:
        self.is_in_use = False  # the job makes its tensors from such batches
        self._texts: list[tuple[Sample, list[str]]] = []
        self._columns: list[tuple[Tensor, list[Sample]]] = []
        self._previous: Version | None = None

    def add(self, batch: Batch, data: Any) -> None:
        """The samples are fetched again, since a collate function may have sorted them."""
        has_prose = any(isinstance(each, str) and " " in each for _, each in _parts(data))
        self.is_in_use |= not batch.fields
        if batch.is_stream or not batch.indices or (batch.fields and not has_prose):
            return
        samples = [Sample(batch, index) for index in batch.indices]
        with tolerated("read the text of a batch"):  # the job's own code
            rows = batch.in_fetcher(lambda: [dict(_parts(batch.sample(s.index))) for s in samples])
            self._texts += [(each, _texts(list(row.values()))) for each, row in zip(samples, rows)]
            for path in rows[0]:
                with contextlib.suppress(KeyError, TypeError, ValueError):  # text, or ragged
                    column = [row[path] for row in rows]
                    values = torch.tensor(column, dtype=torch.float64, device="cpu")
                    self._columns += [(values, samples)] if is_distinctive(values) else []

    def tensor_entered(self, tensor: Tensor, version: Version) -> None:
        if not (self._texts and tensor.dim() and tensor.numel()):
            return
        with tolerated("tell whose values a new tensor holds"):
            if owners := self._owners(tensor, version):
                version.rows, self.is_in_use = (Geometry.of(tensor), owners), True
        version.from_batch |= self.is_in_use
        self._previous = version

    def _owners(self, tensor: Tensor, version: Version) -> list[Sample | None]:
        """The sample of each row, or the one of the whole tensor. Empty where none is known."""
        alike = [samples for values, samples in self._columns if equal(values, tensor)]
        if len({tuple(each.index for each in samples) for samples in alike}) == 1:
            return list(alike[-1])
        before = self._previous
        if before and before.rows and before.entered == version.entered and tensor.dim() == 2:
            geometry, owners = before.rows
            if geometry.shape == tensor.shape and tensor.max() <= 1:  # their attention mask
                return owners
        job = JobObjects.of(job_stack(), [])
        rows = ask(lambda each: each.row_texts(job, tensor)) or []
        owners = [self._holder(*_texts(row)) for row in rows]
        return owners if any(owners) else []

    def _holder(self, row: str) -> Sample | None:
        """The one sample that has a text which is in the row, and in no other sample."""
        found = {text for _, texts in self._texts for text in texts if text in row}
        holders = [
            {s.index: s for s, texts in self._texts if any(text in each for each in texts)}
            for text in found
            if len(text) >= SHORTEST_TEXT
        ]
        sole = {index: s for each in holders if len(each) == 1 for index, s in each.items()}
        return sole.popitem()[1] if len(sole) == 1 else None


def _parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The strings, numbers and lists of numbers in nested containers."""
    is_list = isinstance(value, (list, tuple))
    if isinstance(value, (str, int, float)) or (is_list and set(map(type, value)) <= {int, float}):
        yield path, value
    elif is_list or isinstance(value, Mapping):
        for key, child in enumerate(value) if is_list else value.items():
            yield from _parts(child, (*path, key))


def _texts(value: Any) -> list[str]:
    """Its strings without spaces or case, which a tokenizer may not give back."""
    return ["".join(each.split()).casefold() for _, each in _parts(value) if isinstance(each, str)]
