"""Tells which of a failure's facts were not measured, as opposed to measured and found absent.

`poisoned_at` is None both where every update left the weights finite and where nobody looked, as
under `watch`. Only the first may be taken for "no".
"""

import dataclasses
from collections.abc import Iterator, Sequence

from cudatriage.probe.protocol.records import Finding, JobSettings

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
    sample sample_path row token added_by step learning_rate loss_climb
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
