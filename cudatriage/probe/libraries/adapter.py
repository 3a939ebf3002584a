"""The questions that a library's adapter can answer. By default it answers none."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..checks.checker import CheckScope
from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects, attributes
from ..protocol.pinpoint import Pinpoint, SampleSource
from ..protocol.records import JobSettings
from ..protocol.scan_results import FieldCheck

TOKEN_TABLE = re.compile(r"(?i)word|wte|shared|vocab|tok(?!en_type)")
MOST_LAYERS = 32
_LENGTH = r"(?:\w+[-_])?max[-_](?:\w+[-_])?len(?:gth)?|seq[-_]len(?:gth)?|block[-_]size"
_LENGTH_OPTION = re.compile(rf"(?<!\S)(--(?:{_LENGTH}))[= ](\d+)")


class Read(NamedTuple):
    """One read of stored data."""

    file: str | None
    entry: str | None = None  # where in it, or in a table in memory


class TextForm(NamedTuple):
    """A binary table written out as text, so that its cells can be changed."""

    text: str
    suffix: str  # of a file that would hold such text
    encode: Callable[[str], bytes]  # back to the table's own format


class SampleCheck(NamedTuple):
    """What a library needs of one sample by itself, and how a scan lists that check."""

    need: Requirement
    listed_as: FieldCheck


class Adapter:
    def install(self, on_batch: Callable[[Any], None]) -> None:
        """Call `on_batch` with each batch that the library gives the job past any DataLoader."""

    def add_rules(self, scope: CheckScope) -> None:
        """Check the calls of the library's own kernels, which are no torch ops."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        """Fill in the settings that advice can name."""

    def global_step(self, trainer: Any) -> int | None:
        """The count of steps that this object keeps across a resume, if it is a trainer."""

    def loader_name(self, job: JobObjects) -> str | None:
        """The name of the loader that the library's running loop is reading."""

    def later_loaders(self, job: JobObjects) -> list[tuple[str, Any]] | None:
        """Build, with their names, the loaders that the running loop is going to need."""

    def end_training(self, job: JobObjects) -> bool | None:
        """Ask the running loop to end as early stopping would. True if there was one."""

    def row_texts(self, job: JobObjects, tensor: Tensor) -> list[str] | None:
        """The text that each row of a tensor spells, if it may hold tokens."""

    def sample_check(self, sample: Any) -> SampleCheck | None:
        """A check that only a single sample can be given, as a batch would hide the fault."""

    def source(self, found: SampleSource, dataset: Any, pinpoint: Pinpoint) -> SampleSource | None:
        """A better source than `found`, for a dataset that keeps its labels in its own way."""

    def plain_row(self, dataset: Any, row: int) -> Any:
        """One row of a table, with all its columns and no formatting."""

    def largest_pixel(self, path: str) -> int | None:
        """The largest value that an image of one channel stores."""

    def contents(self, value: Any) -> list[Any] | None:
        """What to compare, to tell whether two such objects hold the same data."""

    def arrays(self, value: Any) -> list[Any] | None:
        """The values in one of the library's tables, as NumPy arrays."""

    def table_as_text(self, path: str, data: bytes) -> TextForm | None:
        """The text form of a file in one of the library's formats."""

    def prepare_replay(self) -> None:
        """In a forked copy, ready the library to prepare the same data again from changed files."""


class AnyJob(Adapter):
    """What advice needs to know of a job's own tables and command line, whatever its libraries."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        limit = need.limit
        settings.length_setting = _length_option(need)
        tables = [
            (name.rpartition(".")[2], table.num_embeddings)
            for model in job.instances("Module")
            for name, table in model.named_modules()
            if isinstance(table, nn.Embedding)
        ]
        settings.predicts_tokens = any(TOKEN_TABLE.search(name) for name, n in tables if n == limit)
        larger = sorted({rows for _, rows in tables if rows > (limit or 0)})
        settings.larger_tables = tuple(larger[:MOST_LAYERS])
        settings.larger_layers = _larger_layers(job, need)
        if job.modules and isinstance(job.modules[-1], nn.Embedding):
            settings.padding_row = job.modules[-1].padding_idx


def _larger_layers(job: JobObjects, need: Requirement) -> tuple[tuple[str, int], ...]:
    """For labels, the layers whose output no other takes in. For ids, the other tables."""
    names: dict[nn.Module, str] = {}
    for model in job.instances("Module"):
        for name, layer in model.named_modules():
            names[layer] = names.get(layer) or name or job.name_of(layer) or ""
    sizes = {layer: attributes(layer) for layer in names}
    taken_in = {own.get(key) for own in sizes.values() for key in ("in_features", "in_channels")}
    is_label = need.family == "class-target"
    keys = ("out_features", "out_channels") if is_label else ("num_embeddings",)
    found = (
        (names[layer], size)
        for layer, own in sizes.items()
        for size in map(own.get, keys)
        if isinstance(size, int) and size > (need.limit or 0) and names[layer]
        if not (is_label and size in taken_in)
    )
    return tuple(itertools.islice(found, MOST_LAYERS))


def _length_option(need: Requirement) -> str | None:
    """The one that allows more than the limit. One that this input exceeds does not cut it."""
    least = max([(need.limit or 0) + 1, *need.tensor.shape[-1:]])
    typed = _LENGTH_OPTION.findall(" ".join(sys.argv))
    options = {option for option, value in typed if int(value) >= least}
    return options.pop() if len(options) == 1 else None


def is_from(value: Any, *packages: str) -> bool:
    """Whether the value's class, or a base of it, belongs to one of these packages."""
    return any(kind.__module__.partition(".")[0] in packages for kind in type(value).__mro__)
