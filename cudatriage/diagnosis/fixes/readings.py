"""Reads the cause of a range error from the census, the limit's setting and the raw record.

Each reading is a function that gives a cause or None. They are tried in the order of `_READINGS`,
from those that follow one value to where it was made, to those that weigh all the values.
"""

import dataclasses
from collections.abc import Callable, Sequence

from cudatriage.diagnosis.causes.terms import Terms
from cudatriage.diagnosis.fixes import census_readings, origin_readings
from cudatriage.diagnosis.fixes.mismatch import Mismatch
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.report import Cause, ProposedChange

_RAISE_THE_LIMIT = ("set-limit", "size-by-largest", "recount")


def read_cause(pin: Pinpoint, terms: Terms) -> Cause | None:
    """The cause that the measurements show, or None to leave the failure to the cause rules."""
    if terms.family == "bce-input":
        return _past_an_activation(terms) if terms.activation else _raw_scores(pin, terms)
    if not isinstance(pin.value, int) or not pin.limit:
        return None
    found = Mismatch(pin, terms, pin.value, pin.limit)
    readings = [origin_readings.missing_value] if terms.family == "non-finite" else _READINGS
    cause = next(filter(None, (reading(found) for reading in readings)), None)
    if cause is None:
        return None
    has_room = found.values[-1] < found.limit  # so a larger limit is not worth rejecting
    told = (each for each in cause.changes if not (has_room and each.kind in _RAISE_THE_LIMIT))
    quoted = _quoted_in(cause.fix or "", found)
    return dataclasses.replace(cause, changes=tuple(told), quoted_data=quoted)


def _quoted_in(fix: str, found: Mismatch) -> tuple[str, ...]:
    """The pieces of the user's data in the text, which a shared report leaves out."""
    source, bad = found.source, found.census.first_bad if found.census else ()
    pieces = (repr(source.cell), *source.files[:1], *(each.file for each in bad))
    return tuple(piece for piece in pieces if piece and piece in fix)


def _raw_scores(pin: Pinpoint, terms: Terms) -> Cause:
    text = (
        "Use binary_cross_entropy_with_logits (BCEWithLogitsLoss) if these are logits, or pass "
        f"torch.sigmoid({terms.name})"
    )
    is_raw = terms.origin_op in ("addmm", "mm", "bmm", "convolution", "linear")
    doubt = () if is_raw else ("The values were not seen to come straight from a layer.",)
    change = ProposedChange("use-logits", text, site=pin.site, objections=doubt)
    summary = "The loss is given raw scores, not probabilities."
    return Cause("missing-activation", summary, fix=f"{text}.", changes=(change,))


def _past_an_activation(terms: Terms) -> Cause:
    """A loss that takes logits would end this crash too, and put a sigmoid on top of the other."""
    name = terms.activation or ""
    if name in ("Sigmoid", "Softmax"):
        step = f"the {terms.origin_op} at {terms.origin_at}" if terms.origin_op else "a later step"
        summary = f"The {name.lower()} gave probabilities, and {step} took them out of 0 to 1."
        fix = (
            f"Do that step before the {name.lower()}, or make it an average. Another sigmoid, or "
            "BCEWithLogitsLoss on these values, would only hide it."
        )
    else:
        summary = f"The model ends in {name}, which gives no probabilities."
        fix = f"Replace that {name} with a sigmoid, or remove it and use BCEWithLogitsLoss."
    if name == "Tanh":
        fix += " If the targets run from -1 to 1 too, keep it and use MSELoss."
    return Cause("missing-activation", summary, fix=fix)


_READINGS: Sequence[Callable[[Mismatch], Cause | None]] = (
    origin_readings.missing_value,
    origin_readings.too_long,
    origin_readings.shifted_by_the_job,
    origin_readings.interpolated,
    origin_readings.fractions_cast,
    origin_readings.written_by_the_job,
    origin_readings.past_the_last_boundary,
    origin_readings.column_too_large,
    origin_readings.rows_as_labels,
    origin_readings.bad_input,
    origin_readings.missing_from_a_mapping,
    origin_readings.labels_added_up,
    origin_readings.wrapped_around,
    origin_readings.added_token,
    census_readings.differing_files,
    census_readings.blurred,
    census_readings.foreground_of_255,
    census_readings.void,
    census_readings.renumbered_void,
    census_readings.one_output,
    census_readings.named_from_elsewhere,
    census_readings.lengths_as_positions,
    census_readings.counted_from_elsewhere,
    census_readings.damaged_records,
    census_readings.meant_for_another_layer,
    census_readings.one_for_each_sample,
    census_readings.parts_differ,
    census_readings.other_classes,
    census_readings.splits_differ,
    census_readings.gaps,
    census_readings.too_few,
)
