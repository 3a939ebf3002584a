"""Finds the job's own option or variable that sets an op's limit, so that advice can name it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from torch import nn

from ..checks.requirement import Requirement
from ..protocol.records import JobSettings
from .job_objects import JobObjects, is_a

TOKEN_TABLE = re.compile(r"(?i)word|wte|shared|vocab|tok(?!en_type)")
_CLASS_COUNT = re.compile(r"(?i)(?:n|nb|num)?_?(?:classes|labels|categories)|nc|class_?num")
_VOCABULARY_SIZE = re.compile(r"(?i)vocab_?size|(?:n|num)_?(?:tokens|vocab)")
_LENGTH = r"(?:\w+[-_])?max[-_](?:\w+[-_])?len(?:gth)?|seq[-_]len(?:gth)?|block[-_]size"
_LENGTH_OPTION = re.compile(rf"(?<!\S)(--(?:{_LENGTH}))[= ](\d+)")


def add_own_settings(settings: JobSettings, job: JobObjects, need: Requirement) -> None:
    limit = need.limit
    at_the_limit = [(name, shown) for name, shown, value in _numbers(job) if value == limit]

    def only(pattern: re.Pattern[str]) -> str | None:
        names = {shown for name, shown in at_the_limit if pattern.fullmatch(name)}
        options = {name for name in names if name.startswith("-")} or names
        return options.pop() if len(options) == 1 else None

    settings.class_setting, settings.vocabulary_setting = only(_CLASS_COUNT), only(_VOCABULARY_SIZE)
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


def _numbers(job: JobObjects) -> Iterator[tuple[str, str, int]]:
    """The user's whole-number variables and parsed options: the name, as typed, and the value."""
    typed = {word.partition("=")[0] for word in sys.argv if word.startswith("-")}
    options = {option.lstrip("-").replace("-", "_"): option for option in typed}
    for name, value in job.variables.items():
        if type(value) is int:
            yield name, name, value
        for key, item in vars(value).items() if is_a(value, "Namespace") else ():
            if type(item) is int:
                yield key, options.get(key, f"{name}.{key}"), item
