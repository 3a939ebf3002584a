"""Reads what advice needs to know of the job's own tables and command line."""

from __future__ import annotations

import re
import sys

from torch import nn

from ..checks.requirement import Requirement
from ..protocol.records import JobSettings
from .job_objects import JobObjects

TOKEN_TABLE = re.compile(r"(?i)word|wte|shared|vocab|tok(?!en_type)")
_LENGTH = r"(?:\w+[-_])?max[-_](?:\w+[-_])?len(?:gth)?|seq[-_]len(?:gth)?|block[-_]size"
_LENGTH_OPTION = re.compile(rf"(?<!\S)(--(?:{_LENGTH}))[= ](\d+)")


def add_own_settings(settings: JobSettings, job: JobObjects, need: Requirement) -> None:
    limit = need.limit
    settings.length_setting = _length_option(need)
    settings.predicts_tokens = any(
        isinstance(table, nn.Embedding) and table.num_embeddings == limit
        for model in job.instances("Module")
        for name, table in model.named_modules()
        if TOKEN_TABLE.search(name.rpartition(".")[2])
    )
    if job.modules and isinstance(job.modules[-1], nn.Embedding):
        settings.padding_row = job.modules[-1].padding_idx


def _length_option(need: Requirement) -> str | None:
    """The one that allows more than the limit. One that this input exceeds does not cut it."""
    least = max([(need.limit or 0) + 1, *need.tensor.shape[-1:]])
    typed = _LENGTH_OPTION.findall(" ".join(sys.argv))
    options = {option for option, value in typed if int(value) >= least}
    return options.pop() if len(options) == 1 else None
