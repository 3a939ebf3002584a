"""The readings that follow one bad value to where it was made."""

import re

from cudatriage.diagnosis.causes.cause_facts import short_place
from cudatriage.diagnosis.fixes import changes
from cudatriage.diagnosis.fixes.cause_texts import (
    are_given,
    are_tokens,
    bad_records,
    cause_id,
    choice,
    for_a_person,
    lowered,
    record,
)
from cudatriage.diagnosis.fixes.mismatch import Mismatch
from cudatriage.probe.protocol.pinpoint import NAN_AS_INTEGER, Frame
from cudatriage.report import Cause, ProposedChange

_BLURRING_OPS = ("upsample", "grid_sampler", "avg_pool")
_MAKE_BUCKETS = ("bucketize", "searchsorted")
_GIVE_A_DEFAULT = ("get", "find", "get_indexer")
_WRITE_A_CONSTANT = ("full", "full_like", "fill", "masked_fill", "index_put", "scalar_tensor")
_MAKES_A_BLANK = re.compile(r"\b(?:new_)?(?:ones|zeros)(?:_like)?\(")


def missing_value(found: Mismatch) -> Cause | None:
    source, origin = found.source, found.pin.origin
    is_from_data = found.terms.origin_in or found.terms.arrived or source.cell is not None
    if not (source.was_missing or (found.value in NAN_AS_INTEGER and is_from_data)):
        return None
    summary = f"{found.value} is what a missing value becomes when it is cast to an integer."
    if source.cell and origin is not None and not source.file_holds_value:
        fix = (
            f"{record(found)} has {source.cell!r}, of which the {origin.op} at "
            f"{short_place(origin)} makes nothing. Correct that cell, or give it a number there."
        )
    elif source.cell is not None:
        fix = f"{record(found)} has no value. Fill it in, or drop such rows before the cast."
    else:
        fix = f"Find the empty or unmapped entry behind {found.terms.which_sample}, and repair it."
    return for_a_person("bad-data", summary, fix, "what the bad record should hold")


def too_long(found: Mismatch) -> Cause | None:
    if not found.terms.is_position:
        return None
    length = (found.pin.shape or (0,))[-1]
    if 1 < length <= found.limit and found.terms.max == length and not found.terms.library:
        built = found.pin.limit_origin[:1]
        summary = f"The input has only {length} positions, but they count from 1 to {length}."
        fix = (
            f"Give {found.terms.table} one row more than the input has positions"
            f"{f', at {short_place(built[0])}' if built else ''}, or count them from 0."
        )
        return Cause("index-logic", summary, fix=fix)
    longer, shorter = changes.raise_limit(found), changes.truncate(found)
    summary = (
        f"The sequence reaches {found.values[-1] + 1} positions, but {found.terms.table} holds "
        f"{found.limit}."
    )
    if first := found.first_position:
        summary = (
            f"This model numbers positions from {first}, so the {found.limit} rows of "
            f"{found.terms.table} take only {found.limit - first} tokens."
        )
    if found.setting is None or found.terms.length_setting:
        return choice("sequence-too-long", summary, [shorter, *([longer] if found.setting else [])])
    longer = ProposedChange(longer.kind, longer.text, longer.value)  # one long input is no stray
    return choice("sequence-too-long", summary, [longer, shorter], offers_both=True)


def shifted_by_the_job(found: Mismatch) -> Cause | None:
    origin, terms = found.pin.origin, found.terms
    if origin is None or not terms.is_shifted_label or not isinstance(origin.before, int | float):
        return None
    at, amount = short_place(origin), found.value - int(origin.before)
    if origin.before == terms.ignored:
        summary = f"The ignored label {origin.before} is shifted along with the real ones."
        fix = f"At {at}, shift only the labels that are not {origin.before}."
        return Cause("label-range", summary, fix=fix)
    dropping = changes.drop_shift(found, origin, amount)
    if origin.before != 0 or amount > 0:
        summary = f"A valid label is shifted out of the {found.limit} classes."
        return choice("label-range", summary, [dropping, changes.raise_limit(found)])
    # With no census, the batches that were delivered lately show whether the top class occurs.
    has_no_room = dropping.objections or (not terms.origin_in and terms.seen_max == found.limit)
    if has_no_room:
        top = max(found.values[-1] - amount, found.limit)
        fix = (
            f"If 0 means unlabelled, pass ignore_index={found.value}. If it is a class, remove the "
            f"subtraction at {at} and use {top + 1} classes."
        )
        summary = f"The labels run from 0 to {top}: more values than there are classes."
        return for_a_person("label-range", summary, fix, "whether 0 is a class", [dropping])
    fix = f"Your labels already start at 0: remove the subtraction at {at}."
    if not found.shows_every_class:
        fix += f" If 0 means unlabelled, pass ignore_index={found.value} instead."
    summary = "Labels that already start at 0 are shifted down."
    return Cause("label-range", summary, fix=fix, changes=(dropping,))


def interpolated(found: Mismatch) -> Cause | None:
    origin = found.pin.origin
    resizes = found.terms.origin_in and origin and origin.op in ("resize", "interpolate", "zoom")
    if origin is None or not (resizes or origin.op.startswith(_BLURRING_OPS)):
        return None
    mode = "" if resizes else " (mode='nearest')"
    text = f"Resize labels with nearest-neighbour interpolation{mode} at {found.terms.origin_at}"
    change = ProposedChange("nearest", text, site=Frame(origin.file, origin.line, code=origin.code))
    return choice("bad-data", "Interpolation invents values between the labels.", [change])


def fractions_cast(found: Mismatch) -> Cause | None:
    """The data holds measurements, of which a cast has kept the whole part."""
    terms, given = found.terms, found.terms.arrived_value
    if not (terms.arrived and isinstance(given, float)) or given.is_integer() or found.are_few:
        return None
    what = "labels" if terms.is_label else "ids"
    summary = f"The data holds fractions such as {given:.4g}, which are cut to whole {what}."
    fix = (
        "If they are amounts to predict, keep them as floats and use a loss such as MSELoss. If "
        "they are classes, leave them out of any scaling or resizing."
        if terms.is_label
        else "If they are ids, leave them out of any scaling. If not, this is the wrong field."
    )
    return for_a_person(cause_id(found), summary, fix, "what those numbers stand for")


def written_by_the_job(found: Mismatch) -> Cause | None:
    """The step itself writes the table's size as an id, as for "no class" in guided diffusion."""
    terms, origin = found.terms, found.pin.origin
    if origin is None or not terms.is_embedding or terms.origin_library or terms.origin_in:
        return None
    is_on_a_blank = origin.op in ("add", "mul") and _MAKES_A_BLANK.search(origin.code or "")
    is_constant = is_on_a_blank or origin.op in _WRITE_A_CONSTANT
    if not is_constant or found.bad_values != [found.limit] or terms.is_resizable_for_it:
        return None
    built = found.pin.limit_origin[:1]
    summary = f"The code at {terms.origin_at} writes {found.value} itself, just past the table."
    fix = (
        f"If {found.value} stands for no class, a mask or padding, give {terms.table} "
        f"{found.limit + 1} rows{f' at {short_place(built[0])}' if built else ''}, and go on "
        f"writing {found.value}. Write {found.limit - 1} only if that row is meant: it may be a "
        "real id."
    )
    return for_a_person("index-logic", summary, fix, f"what {found.value} stands for")


def past_the_last_boundary(found: Mismatch) -> Cause | None:
    """Boundaries make one bucket more than their number."""
    terms = found.terms
    if terms.origin_op not in _MAKE_BUCKETS or found.bad_values != [found.limit] or terms.origin_in:
        return None
    summary = (
        f"The {terms.origin_op} at {terms.origin_at} gives {found.value} for an input past its "
        "last boundary."
    )
    fix = (
        f"If such inputs are valid, give them a bucket: {lowered(changes.raise_limit(found).text)}"
        f". If not, correct {bad_records(found)}."
    )
    return for_a_person("index-logic", summary, fix, "whether such inputs are valid")


def column_too_large(found: Mismatch) -> Cause | None:
    """Offsets give each column its own part of one table, and only the last can run out of it."""
    terms, origin = found.terms, found.pin.origin
    is_added = origin is not None and origin.op == "add" and "offset" in (origin.code or "").lower()
    if not (is_added and terms.is_embedding and found.value > 0) or terms.is_position:
        return None
    summary = f"After the offsets at {terms.origin_at}, a column's ids run past its share of rows."
    fix = (
        "Size each column by its largest id plus 1, over all splits, and make the offsets and the "
        "table from those sizes. A larger table alone may leave two columns sharing a row."
    )
    return Cause("vocab-mismatch", summary, fix=fix)


def rows_as_labels(found: Mismatch) -> Cause | None:
    """In a contrastive loss, the label of a row is the column that holds its match."""
    terms = found.terms
    if terms.family != "class-target" or terms.origin_op != "arange" or terms.origin_in:
        return None
    summary = (
        f"The labels that {terms.origin_at} counts off reach {found.values[-1]}, but the scores "
        f"have only {found.limit} columns."
    )
    fix = "Give each row's match a column, and number the labels by those columns."
    return Cause("index-logic", summary, fix=fix)


def bad_input(found: Mismatch) -> Cause | None:
    """Arithmetic that suits nearly all of the data is sound, and the rest of the data is not."""
    census, origin, terms = found.census, found.pin.origin, found.terms
    if not terms.is_computed or census is None or origin is None or found.pin.sample is None:
        return None
    if not census.bad_samples or census.bad_samples * 10 > census.read:
        return None
    summary = (
        f"The arithmetic at {terms.origin_at} gives a valid index for all but "
        f"{census.bad_samples} of {census.read} samples, so the fault is in its input."
    )
    given = "" if origin.before is None else f", where it is given {origin.before}"
    fix = f"Correct the annotation in {bad_records(found)}{given}. A clamp would only hide it."
    if found.bad_values == [found.limit]:
        fix += " If an input on the very edge is allowed, handle just that case in the code."
    return for_a_person("bad-data", summary, fix, "what the bad records should hold")


def missing_from_a_mapping(found: Mismatch) -> Cause | None:
    """A lookup gave its default, so the name may be a class that the mapping lacks."""
    terms = found.terms
    if terms.origin_op not in _GIVE_A_DEFAULT or found.value >= 0:
        return None
    summary = f"The lookup at {terms.origin_at} gives {found.value} for a name that it lacks."
    if terms.is_embedding and terms.origin_in:
        fix = (
            f"Give unknown names an id of their own there: use {found.limit} in place of "
            f"{found.value}, and give {terms.table} {found.limit + 1} rows."
        )
        return Cause("vocab-mismatch", summary, fix=fix)
    if not terms.is_given_label:
        return None
    ignoring = changes.ignore(found)
    fix = (
        f"Look at the name in {bad_records(found)}. If it is a class, add it to the mapping and "
        f"to the model, or correct its spelling. If it means no label: {lowered(ignoring.text)}."
    )
    return for_a_person("label-range", summary, fix, "whether that name is a class", [ignoring])


def labels_added_up(found: Mismatch) -> Cause | None:
    """Where two classes overlap, or a row marks several, their sum is a number nobody meant."""
    terms, origin = found.terms, found.pin.origin
    if origin is None or not terms.is_label or terms.is_shifted_label:
        return None
    is_mask = (terms.dimensions or 0) >= 3
    if origin.op not in (("add", "sum") if is_mask else ("sum", "count_nonzero")):
        return None
    raising = changes.raise_limit(found)
    summary = f"The {origin.op} at {terms.origin_at} makes the label {found.value} out of others."
    otherwise = (
        "If masks overlap there, give each pixel one class, as with maximum."
        if is_mask
        else "If a row marks several classes, give the rows to BCEWithLogitsLoss as floats."
    )
    fix = f"{otherwise} If {found.value} is a class of its own: {lowered(raising.text)}."
    question = f"whether {found.value} is a class"
    return for_a_person("label-range", summary, fix, question, [raising])


def wrapped_around(found: Mismatch) -> Cause | None:
    """Values that a narrow integer cannot hold come out at its negative end."""
    low, high = found.values[0], found.values[-1]
    for bits in (8, 16):
        half = 2 ** (bits - 1)
        starts_at_the_end = -half <= low < -half + half // 16
        if starts_at_the_end and high < half < found.limit and are_given(found):
            summary = (
                f"The values run from {low} to {high}, as they would if those from {half} on had "
                f"overflowed int{bits}."
            )
            fix = f"Look for int{bits} where the data is stored or read, and use a wider type."
            return for_a_person("bad-data", summary, fix, "where the values are narrowed")
    return None


def added_token(found: Mismatch) -> Cause | None:
    terms = found.terms
    if found.value < 0 or not (
        found.lacks_added_tokens or (are_tokens(found) and terms.is_resizable_for_it)
    ):
        return None
    change = changes.raise_limit if found.lacks_added_tokens else changes.resize_embeddings
    summary = (
        f"{terms.which_token} lies just past the {found.limit} that the model knows: it was added "
        "later."
    )
    return choice("vocab-mismatch", summary, [change(found)])
