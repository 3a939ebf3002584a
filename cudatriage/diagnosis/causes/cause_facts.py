"""The facts that a cause rule can test and print. docs/causes.md lists them for rule writers.

A fact that was not measured differs from one that was found absent. `poisoned_at` is None both
where every update left the weights finite and where nobody looked, as under `watch`. Only the first
may be taken for "no", so the second is named in `unmeasured`.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from cudatriage.probe.protocol.pinpoint import (
    Frame,
    Link,
    Number,
    Pinpoint,
    SampleSource,
    format_number,
)
from cudatriage.probe.protocol.records import Finding, JobSettings, Measurements
from cudatriage.report import Cause

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

OF_A_LOG = """
    diverged overflowed first_steps first_epoch late peer_raised first_dead_test
""".split()
_OF_THE_WAY = "origin_through_weights origin_from_batch overflow masked origin_dtype".split()
_OF_THE_ORIGIN = """
    origin_op origin_library origin_before origin_after origin_effect origin_backward
    entered_as entered_at looked_up_at table_entry
""".split()
_OF_THE_CLASSES = "class_count stray_class unshared_class other_class_count".split()
_OF_THE_TENSOR = "min max distinct distinct_bad bad_max consecutive".split()
_OF_THE_DATASET = """
    surveyed dataset_size bad_samples all_min all_max all_valid_max all_has_zero beside_max
""".split()
_OF_THE_JOB = [field.name for field in dataclasses.fields(JobSettings)]
# These are only ever found, and never shown to be absent.
_ONLY_IF_FOUND = """
    sample sample_path row token added_by step learning_rate loss_climb outlier
    seen_max surveyed dataset_size bad_samples all_min all_max all_valid_max
    all_has_zero longest graph_nodes graph_node tokenizer_size is_added_token
""".split()
_IN_WORDS = {
    "where the value was made": (*_OF_THE_ORIGIN, "origin_in", "added_by"),
    "how the value was made": _OF_THE_WAY,
    "whether the data holds the value": ("arrived", "stored"),
    "the rest of the dataset": _OF_THE_DATASET,
    "the dataset's list of classes": _OF_THE_CLASSES,
    "the rest of the tensor": _OF_THE_TENSOR,
    "the model's settings": _OF_THE_JOB,
    "the state of the weights": ("poisoned_at", "bad_weight"),
}


@dataclass
class CauseFacts(Measurements):
    """What is absent or not known is None. A log gives only `family` and the last group."""

    unmeasured: tuple[str, ...] = ()  # the names of those of which nobody can tell
    family: str = "other-assert"
    op: str = ""
    name: str = "the tensor"
    element: str = "the element"  # such as "labels[3]"
    value: int | float | None = None  # where it is finite
    shown_value: str = ""
    limit: int | None = None
    valid_min: Number | None = None
    valid_max: Number | None = None
    requirement: str = "another value"
    dimensions: int | None = None
    module: str | None = None
    step: int | None = None
    names: tuple[str, ...] = ()  # around the op, nearest first: see `mentions`
    audited: bool = False  # this run lists every bad sample already

    kernel_at: str | None = None  # the line of a Triton kernel, such as "ops.py:17"
    kernel_pointer: str | None = None  # the argument that it overran; None for an assert
    overflow_line: int | None = None

    arrived: bool = False  # the loader delivered the value already bad
    sample: int | None = None
    sample_path: str | None = None
    row: str | None = None  # the user's own name for the row, or its line or offset in the file
    is_copy: bool = False  # so `sample` is not the row's number in the user's data
    token: str | None = None
    added_by: str | None = None
    dataset: str = "the dataset"  # where to look for a value that came from it

    origin_op: str | None = None
    origin_at: str = "its origin"  # such as "train.py:25"
    origin_library: str | None = None  # the package that the origin lies in
    origin_before: Number | None = None
    origin_after: Number | None = None
    origin_effect: str | None = None
    origin_backward: bool = False

    loss_climb: str | None = None  # from what to what the loss rose before it overflowed
    learning_rate: Number | None = None
    outlier: str | None = None  # the huge value on which the loss first leapt, in a sentence

    reading: Cause | None = None  # only in a rule's example, where it stands for the measurements

    # Each of these holds the words that show it.
    diverged: str | None = None
    overflowed: str | None = None
    first_steps: str | None = None
    first_epoch: str | None = None
    late: str | None = None
    peer_raised: str | None = None
    first_dead_test: str | None = None  # where pytest lists more than one that the GPU failed

    def mentions(self, *words: str) -> str | None:
        """The first of `names` that holds one of these words: "pos" is in pos_emb, not in pose."""
        for name in self.names:
            found = {word.lower() for word in _WORDS.findall(name)}
            if any(word in found or f"{word}s" in found for word in words):
                return name
        return None


def short_place(where: Frame | Link) -> str:
    return f"{PureWindowsPath(where.file).name}:{where.line}"  # it splits on both slashes


def facts_of(finding: Finding, audited: bool) -> CauseFacts:
    pin, origin = finding.pinpoint, finding.pinpoint.origin
    name = pin.variable or pin.argument or "the tensor"
    # A cast to an integer hides a NaN, so the whole chain counts.
    non_finite = any(isinstance(v, str) for v in (pin.value, *(link.after for link in pin.chain)))
    facts = CauseFacts(
        **vars(finding.facts),
        family="non-finite" if non_finite else finding.family,
        op=pin.op or "",
        name=name,
        element=name + (str(list(pin.index)) if pin.index else ""),
        value=None if isinstance(pin.value, str) else pin.value,
        shown_value="unknown" if pin.value is None else format_number(pin.value),
        limit=pin.limit,
        valid_min=pin.valid_min,
        valid_max=pin.valid_max,
        requirement=pin.requirement or CauseFacts.requirement,
        dimensions=len(pin.shape or ()),
        module=pin.module,
        step=pin.step,
        names=_names(finding),
        audited=audited,
        arrived=pin.arrived_bad is True,
        sample=pin.sample,
        sample_path=pin.sample_path,
        dataset=_dataset(pin),
        loss_climb=_loss_climb(pin),
        outlier=_outlier(pin),
        learning_rate=next((s.points[-1][1] for s in pin.history if s.name == "lr"), None),
    )
    if kernel := pin.kernel:
        facts.kernel_at = short_place(Frame(kernel.file, kernel.line))
        facts.kernel_pointer, facts.overflow_line = kernel.argument, kernel.overflow_line
    if source := pin.source:
        facts.row, facts.is_copy = _row(source), source.is_copy
        facts.token, facts.added_by = source.token, source.added_by
    if pin.limit_setting is not None and pin.limit_setting.value == pin.limit:
        facts.class_setting = pin.limit_setting.name
    if origin is not None:
        facts.origin_op, facts.origin_at = origin.op, short_place(origin)
        facts.origin_before, facts.origin_after = origin.before, origin.after
        facts.origin_effect, facts.origin_backward = origin.effect, origin.backward
    if origin is not None and (inner := origin.library_site):
        facts.origin_library = re.split(r"[/\\]", re.split(r"-packages.", inner.file)[-1])[0]
        facts.origin_at = short_place(inner) + (f" (in {origin.module})" if origin.module else "")
    facts.unmeasured = unmeasured_in(finding, vars(facts))
    return facts


def _row(source: SampleSource) -> str | None:
    if source.files and source.line is not None:
        return f"line {source.line} of {source.files[0]}"
    if source.files and source.offset is not None:
        return f"element {source.offset} of {source.files[0]}"
    return next(iter(source.entries), None)


def _names(finding: Finding) -> tuple[str, ...]:
    pin, measured = finding.pinpoint, finding.facts
    names = [
        pin.variable,
        *map(str, measured.field),
        (pin.module or "").rpartition(".")[2],
        *reversed(measured.classes[-2:]),
        *(frame.function for frame in reversed(finding.frames[-4:])),
        pin.site.code if pin.site and finding.frames[-1:] == (pin.site,) else None,
    ]
    return tuple(filter(None, names))


def _dataset(pin: Pinpoint) -> str:
    dataset = pin.dataset
    if dataset is None or dataset.name in ("list", "Dataset"):
        return CauseFacts.dataset
    if not (dataset.is_users and dataset.file and dataset.line):
        return f"the data given to {dataset.name}"
    return f"{dataset.name} ({short_place(Frame(dataset.file, dataset.line))})"


def _loss_climb(pin: Pinpoint) -> str | None:
    """A loss that goes straight from normal to NaN has diverged, but did not climb."""
    loss = next((series for series in pin.history if series.name == "loss"), None)
    finite = {step: y for step, y in loss.points if not isinstance(y, str)} if loss else {}
    if loss is None or loss.diverged_at not in finite:
        return None
    ends = min(finite, key=finite.__getitem__), max(finite, key=finite.__getitem__)
    return "from {} to {}".format(*(f"{format_number(finite[at])} at step {at}" for at in ends))


def _outlier(pin: Pinpoint) -> str | None:
    found = pin.bad_step and pin.bad_step.outlier
    if not found:
        return None
    holder = "The batch" if found.sample is None else f"Sample {found.sample}"
    return (
        f"{holder} brought {found.value:.3g} in {found.field} at step {found.step}, where other "
        f"batches stay within {found.usual:.3g}."
    )


class NotMeasured(Exception):
    """Raised on reading a fact that was not measured, so that nothing is concluded from it."""

    def __init__(self, fact: str) -> None:
        super().__init__(fact)
        self.fact = fact


def in_words(facts: Sequence[str]) -> str:
    """Names the most telling of these facts, to finish the sentence "The run did not measure"."""
    phrases = (words for words, group in _IN_WORDS.items() if not set(group).isdisjoint(facts))
    return next(phrases, f"`{facts[0]}`")


def unmeasured_in(finding: Finding, facts: dict[str, object]) -> tuple[str, ...]:
    """Names those of `facts` that nobody looked for. One that has a value was measured."""
    blank = {
        name for name, value in facts.items() if value is None or value is False or value == ()
    }
    return tuple(name for name in dict.fromkeys(_not_looked_for(finding, facts)) if name in blank)


def _not_looked_for(finding: Finding, facts: dict[str, object]) -> Iterator[str]:
    pin, measured = finding.pinpoint, finding.facts
    yield from OF_A_LOG
    yield from (name for name in _ONLY_IF_FOUND if facts[name] is None)
    yield "stored"
    if measured.surveyed != measured.dataset_size:
        yield "all_has_zero"
    if measured.surveyed is None:
        yield "beside_max"
    if pin.arrived_bad is None and pin.origin is None and not measured.in_no_batch:
        yield "arrived"
    if pin.origin is None:
        yield from () if pin.arrived_bad else (*_OF_THE_ORIGIN, *_OF_THE_WAY)
        yield from () if measured.stored else ("origin_in",)
    elif measured.origin_dtype is None and not measured.origin_in:  # judged by whole tensors
        yield from _OF_THE_WAY
    if measured.poisoned_at is None and not measured.followed_weights:
        yield "poisoned_at"
    if measured.bad_weight is None and (measured.small_probe or measured.from_copy):
        yield "bad_weight"
    if (pin.dataset is None and pin.origin is None) or measured.small_probe:
        yield from _OF_THE_CLASSES
    if measured.distinct is None and not measured.total:
        yield from _OF_THE_TENSOR
    if measured.small_probe:
        yield from _OF_THE_JOB
