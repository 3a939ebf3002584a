"""Reads the cause of a range error from the census, the limit's setting and the raw record.

Each reading is a function that gives a cause or None. They are tried in the order of `_READINGS`,
from those that follow one value to where it was made, to those that weigh all the values.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence

from cudatriage.diagnosis.causes.cause_facts import short_place
from cudatriage.diagnosis.causes.library_habits import habits_of
from cudatriage.diagnosis.causes.terms import Terms
from cudatriage.diagnosis.fixes import changes
from cudatriage.diagnosis.fixes.changes import Mismatch
from cudatriage.probe.protocol.census import FileDifference
from cudatriage.probe.protocol.pinpoint import NAN_AS_INTEGER, Frame, Pinpoint
from cudatriage.report import Cause, CauseId, ProposedChange

_BLURRING_OPS = ("upsample", "grid_sampler", "avg_pool")
_IMAGE_MODES = {"L": "greyscale", "P": "palette", "RGB": "colour", "RGBA": "colour", "1": "1-bit"}
_MAKE_BUCKETS = ("bucketize", "searchsorted")
_GIVE_A_DEFAULT = ("get", "find", "get_indexer")
_WRITE_A_CONSTANT = ("full", "full_like", "fill", "masked_fill", "index_put", "scalar_tensor")
_MAKES_A_BLANK = re.compile(r"\b(?:new_)?(?:ones|zeros)(?:_like)?\(")
_MOST_LISTED = 3
_RAISE_THE_LIMIT = ("set-limit", "size-by-largest", "recount")


def read_cause(pin: Pinpoint, terms: Terms) -> Cause | None:
    """The cause that the measurements show, or None to leave the failure to the cause rules."""
    if terms.family == "bce-input":
        return _past_an_activation(terms) if terms.activation else _raw_scores(pin, terms)
    if not isinstance(pin.value, int) or not pin.limit:
        return None
    found = Mismatch(pin, terms, pin.value, pin.limit)
    readings = [_missing_value] if terms.family == "non-finite" else _READINGS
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


# Where one value was made


def _missing_value(found: Mismatch) -> Cause | None:
    source, origin = found.source, found.pin.origin
    is_from_data = found.terms.origin_in or found.terms.arrived or source.cell is not None
    if not (source.was_missing or (found.value in NAN_AS_INTEGER and is_from_data)):
        return None
    summary = f"{found.value} is what a missing value becomes when it is cast to an integer."
    if source.cell and origin is not None and not source.file_holds_value:
        fix = (
            f"{_record(found)} has {source.cell!r}, of which the {origin.op} at "
            f"{short_place(origin)} makes nothing. Correct that cell, or give it a number there."
        )
    elif source.cell is not None:
        fix = f"{_record(found)} has no value. Fill it in, or drop such rows before the cast."
    else:
        fix = f"Find the empty or unmapped entry behind {found.terms.which_sample}, and repair it."
    return _for_a_person("bad-data", summary, fix, "what the bad record should hold")


def _too_long(found: Mismatch) -> Cause | None:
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
        return _choice(
            "sequence-too-long", summary, [shorter, *([longer] if found.setting else [])]
        )
    longer = ProposedChange(longer.kind, longer.text, longer.value)  # one long input is no stray
    return _choice("sequence-too-long", summary, [longer, shorter], offers_both=True)


def _shifted_by_the_job(found: Mismatch) -> Cause | None:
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
        return _choice("label-range", summary, [dropping, changes.raise_limit(found)])
    # With no census, the batches that were delivered lately show whether the top class occurs.
    has_no_room = dropping.objections or (not terms.origin_in and terms.seen_max == found.limit)
    if has_no_room:
        top = max(found.values[-1] - amount, found.limit)
        fix = (
            f"If 0 means unlabelled, pass ignore_index={found.value}. If it is a class, remove the "
            f"subtraction at {at} and use {top + 1} classes."
        )
        summary = f"The labels run from 0 to {top}: more values than there are classes."
        return _for_a_person("label-range", summary, fix, "whether 0 is a class", [dropping])
    fix = f"Your labels already start at 0: remove the subtraction at {at}."
    if not found.shows_every_class:
        fix += f" If 0 means unlabelled, pass ignore_index={found.value} instead."
    summary = "Labels that already start at 0 are shifted down."
    return Cause("label-range", summary, fix=fix, changes=(dropping,))


def _interpolated(found: Mismatch) -> Cause | None:
    origin = found.pin.origin
    resizes = found.terms.origin_in and origin and origin.op in ("resize", "interpolate", "zoom")
    if origin is None or not (resizes or origin.op.startswith(_BLURRING_OPS)):
        return None
    mode = "" if resizes else " (mode='nearest')"
    text = f"Resize labels with nearest-neighbour interpolation{mode} at {found.terms.origin_at}"
    change = ProposedChange("nearest", text, site=Frame(origin.file, origin.line, code=origin.code))
    return _choice("bad-data", "Interpolation invents values between the labels.", [change])


def _fractions_cast(found: Mismatch) -> Cause | None:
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
    return _for_a_person(_cause_id(found), summary, fix, "what those numbers stand for")


def _written_by_the_job(found: Mismatch) -> Cause | None:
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
    return _for_a_person("index-logic", summary, fix, f"what {found.value} stands for")


def _past_the_last_boundary(found: Mismatch) -> Cause | None:
    """Boundaries make one bucket more than their number."""
    terms = found.terms
    if terms.origin_op not in _MAKE_BUCKETS or found.bad_values != [found.limit] or terms.origin_in:
        return None
    summary = (
        f"The {terms.origin_op} at {terms.origin_at} gives {found.value} for an input past its "
        "last boundary."
    )
    fix = (
        f"If such inputs are valid, give them a bucket: {_lowered(changes.raise_limit(found).text)}"
        f". If not, correct {_bad_records(found)}."
    )
    return _for_a_person("index-logic", summary, fix, "whether such inputs are valid")


def _bad_input(found: Mismatch) -> Cause | None:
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
    fix = f"Correct the annotation in {_bad_records(found)}{given}. A clamp would only hide it."
    if found.bad_values == [found.limit]:
        fix += " If an input on the very edge is allowed, handle just that case in the code."
    return _for_a_person("bad-data", summary, fix, "what the bad records should hold")


def _missing_from_a_mapping(found: Mismatch) -> Cause | None:
    """A lookup gave its default, so the name may be a class that the mapping lacks."""
    terms = found.terms
    if not (terms.is_given_label and terms.origin_op in _GIVE_A_DEFAULT and found.value < 0):
        return None
    ignoring = changes.ignore(found)
    summary = f"The lookup at {terms.origin_at} gives {found.value} for a name that it lacks."
    fix = (
        f"Look at the name in {_bad_records(found)}. If it is a class, add it to the mapping and "
        f"to the model, or correct its spelling. If it means no label: {_lowered(ignoring.text)}."
    )
    return _for_a_person("label-range", summary, fix, "whether that name is a class", [ignoring])


def _labels_added_up(found: Mismatch) -> Cause | None:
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
    fix = f"{otherwise} If {found.value} is a class of its own: {_lowered(raising.text)}."
    question = f"whether {found.value} is a class"
    return _for_a_person("label-range", summary, fix, question, [raising])


def _wrapped_around(found: Mismatch) -> Cause | None:
    """Values that a narrow integer cannot hold come out at its negative end."""
    low, high = found.values[0], found.values[-1]
    for bits in (8, 16):
        half = 2 ** (bits - 1)
        starts_at_the_end = -half <= low < -half + half // 16
        if starts_at_the_end and high < half < found.limit and _are_given(found):
            summary = (
                f"The values run from {low} to {high}, as they would if those from {half} on had "
                f"overflowed int{bits}."
            )
            fix = f"Look for int{bits} where the data is stored or read, and use a wider type."
            return _for_a_person("bad-data", summary, fix, "where the values are narrowed")
    return None


def _added_token(found: Mismatch) -> Cause | None:
    terms = found.terms
    if found.value < 0 or not (
        found.lacks_added_tokens or (_are_tokens(found) and terms.is_resizable_for_it)
    ):
        return None
    change = changes.raise_limit if found.lacks_added_tokens else changes.resize_embeddings
    summary = (
        f"{terms.which_token} lies just past the {found.limit} that the model knows: it was added "
        "later."
    )
    return _choice("vocab-mismatch", summary, [change(found)])


# What all the values show


def _differing_files(found: Mismatch) -> Cause | None:
    difference = next((each for split in found.splits for each in split.differences), None)
    if difference is None or difference.trait == "folder" or not _are_given(found):
        return None
    bad, good = _trait(difference, difference.bad), _trait(difference, difference.good[0])
    summary = (
        f"Every bad file is {bad}, and the {difference.good_files} good ones compared are {good}."
    )
    fix = (
        f"Export {_bad_records(found)} again like the others, as {good}. More classes would only "
        "learn the damage."
    )
    return _for_a_person("bad-data", summary, fix, "what the bad files should hold")


def _trait(difference: FileDifference, value: str) -> str:
    if difference.trait == "suffix":
        return f"a {value} file"
    return f"{_IMAGE_MODES.get(value, 'another')} (mode {value})".replace("another ", "in ")


def _blurred(found: Mismatch) -> Cause | None:
    terms = found.terms
    is_mask = terms.is_given_label and (terms.dimensions or 0) >= 3 and found.values[-1] <= 255
    bad = found.bad_values
    is_a_run = found.census is not None and bad[-1] - bad[0] < 2 * len(bad) and bad[-1] < 250
    if not is_mask or (terms.distinct_bad or 0) <= 4 or is_a_run:
        return None
    summary = "The mask holds many stray values, as interpolation or JPEG leaves them."
    fix = "Store masks as PNG, resize them with nearest-neighbour, and map colours to class ids."
    return _for_a_person("bad-data", summary, fix, "what the bad masks should hold")


def _foreground_of_255(found: Mismatch) -> Cause | None:
    terms = found.terms
    if not terms.is_given_label or found.value != 255 or found.limit > 2:
        return None
    if terms.beside_max == 0 and 1 in found.valid_values:
        summary = "Some masks store their foreground as 255, and the others as 1."
        fix = (
            f"Load each mask as `mask > 0` in {terms.dataset}. Ignoring 255 would throw that "
            "foreground away."
        )
        return Cause("label-range", summary, fix=fix)
    if 1 in found.valid_values or (terms.distinct or 0) > 2:
        return None
    fix = f"Divide it by 255 in {terms.dataset}."
    fix += "" if found.is_whole else " If 255 means void, pass ignore_index=255."
    return Cause("label-range", "The mask stores its foreground as 255, not 1.", fix=fix)


def _void(found: Mismatch) -> Cause | None:
    terms, value = found.terms, found.value
    unsigned = terms.unsigned_markers.get(value)
    is_written = any(
        each.value == value for each in (found.census and found.census.constants) or ()
    )
    is_jobs_own = found.is_padding or (is_written and not terms.arrived)
    is_marker = terms.is_marker or unsigned or is_jobs_own
    if not terms.is_given_label or not is_marker or (value == 255 and 254 in found.values):
        return None
    ignoring = changes.ignore(found)
    if ignoring.objections:
        return None
    # A stray `- 1` gives -1 too, and ignoring that would drop class 0 unseen.
    is_from_a_library = terms.arrived and habits_of(terms.library).builds_its_loss
    is_placed = terms.origin_op or terms.stored or is_from_a_library or found.is_whole
    if value == -1 and not is_placed:
        return None
    summary = (
        f"{value} usually marks what to ignore, and this {terms.loss_class or terms.op} does not"
    )
    if found.is_padding:
        summary = f"The batch is padded with {value}, which no sample holds, and the loss does not"
    elif unsigned:
        summary = f"{value} is what {unsigned[0]} becomes in {unsigned[1]}, and the loss does not"
    return _choice("label-range", f"{summary} ignore it.", [ignoring, changes.raise_limit(found)])


def _renumbered_void(found: Mismatch) -> Cause | None:
    """The mask's file holds 255, and the dataset has given that the next free number."""
    first = found.census.first_bad if found.census else ()
    is_stored = any(each.largest_stored == 255 and 255 not in each.values for each in first)
    if not is_stored or not found.terms.is_label or found.bad_values != [found.limit]:
        return None
    ignoring, raising = changes.ignore(found), changes.raise_limit(found)
    summary = f"The mask files store 255, which the op never gets: it gets {found.value} instead."
    fix = (
        f"If 255 marks void or borders: {_lowered(ignoring.text)}, and leave it out of any other "
        f"loss too. If it is a class: {_lowered(raising.text)}."
    )
    return _for_a_person("label-range", summary, fix, "whether 255 is a class", [ignoring, raising])


def _one_output(found: Mismatch) -> Cause | None:
    """A second output would end the crash, and leave any sigmoid or threshold in place."""
    if found.limit != 1 or found.terms.family != "class-target" or found.bad_values != [1]:
        return None
    raising = changes.raise_limit(found)
    summary = f"The model has one output, but {found.terms.op} needs one for each of two classes."
    fix = (
        "To keep one score, use BCEWithLogitsLoss with float labels of the output's shape. To keep "
        f"this loss: {_lowered(raising.text)}, and predict with argmax. Either way, take any "
        "sigmoid out of what the loss is given."
    )
    return _for_a_person("label-range", summary, fix, "whether one score is meant", [raising])


def _named_from_elsewhere(found: Mismatch) -> Cause | None:
    """transformers takes the number of classes from `id2label`, whatever its keys are."""
    if not found.is_sized_by_names or found.values[0] <= 0 or found.distinct != found.limit:
        return None
    summary = f"The {found.limit} labels run from {found.values[0]} to {found.values[-1]}."
    fix = (
        f"Number the classes from 0 to {found.limit - 1} in label2id, in id2label and in the "
        "labels of every split."
    )
    options = ProposedChange("renumber", fix[:-1]), changes.add_shift(found, -found.values[0])
    return Cause("label-range", summary, fix=fix, changes=options)


def _counted_from_elsewhere(found: Mismatch) -> Cause | None:
    """The values are as many as the classes, but start at 1, say, or at -1 or 2015."""
    low, high = found.values[0], found.values[-1]
    room = found.limit - max(found.extra, 0)
    is_usual = low in (1, -1, -2)
    if found.census is None or not _are_given(found) or not low or _follow_other_labels(found):
        return None
    if not is_usual and found.distinct != high - low + 1:
        return None
    if _are_tokens(found) or high - low + 1 != (found.limit if low > 0 else room):
        return None
    shifting, raising = changes.add_shift(found, -low), changes.raise_limit(found)
    if found.distinct != high - low + 1 and (found.reserved or low < 0):
        return None
    if found.terms.is_label and low >= found.limit and not raising.objections:
        empty = f"It would add {low} classes that no label has."
        raising = dataclasses.replace(raising, objections=(*raising.objections, empty))
    what = "labels" if found.terms.is_label else "ids"
    summary = f"The {what} count from {low} to {high}, not from 0."
    if 0 in found.reserved and low > 0:
        summary = f"The {what} run from 1 to {high}, beside a 0 {found.reserved[0]}."
    options = [shifting, raising] if found.terms.is_label else [raising, shifting]
    return _choice(_cause_id(found), summary, options)


def _follow_other_labels(found: Mismatch) -> bool:
    """Whether earlier steps passed on data that was not counted, as where classes come in turns."""
    return bool(found.pin.step) and not found.valid_values


def _damaged_records(found: Mismatch) -> Cause | None:
    if not _are_given(found) or not (found.are_strays or _is_one_cell(found)):
        return None
    count = found.bad_records or 1
    summary = (
        f"Only {count} {'record holds' if count == 1 else 'records hold'} a value outside 0 to "
        f"{found.limit - 1}, and the rest of the data fits."
    )
    fix = f"Correct or drop {_bad_records(found)}.{found.terms.how_to_list if count > 1 else ''}"
    if found.terms.origin_in == "dataset":
        fix += f" If that data is as meant, correct the code at {found.terms.origin_at} instead."
    rejected = [changes.raise_limit(found)]
    return _for_a_person("bad-data", summary, fix, "what the bad records should hold", rejected)


def _is_one_cell(found: Mismatch) -> bool:
    is_label = found.terms.is_label and found.value != found.limit
    return found.census is None and is_label and found.source.cell_count == 1


def _meant_for_another_layer(found: Mismatch) -> Cause | None:
    """Another head or table has just the size that the values need, so they may be mixed up.

    A larger limit would end the crash all the same, and train the wrong layer.
    """
    terms, needed = found.terms, found.values[-1] + 1
    # A few of a head's last classes may never occur.
    most = needed + needed // 5 if terms.is_label else needed
    fitting = ((size, name) for name, size in terms.larger_layers or () if needed <= size <= most)
    size, name = min(fitting, default=(0, None))
    if name is None or not _are_given(found) or found.values[0] < 0 or needed <= found.limit + 1:
        return None
    if not found.shows_every_class or _are_tokens(found):
        return None
    raising = changes.raise_limit(found)
    what, unit = ("labels", "outputs") if terms.is_label else ("ids", "rows")
    summary = f"The {what} need {needed} {unit} and meet only {found.limit}. `{name}` has {size}."
    check = (
        f"give the loss the whole output of `{name}`, with the classes in its second dimension"
        if terms.is_label
        else "the two tables' ids or sizes are swapped"
    )
    fix = f"If they are meant for `{name}`, {check}. If not: {_lowered(raising.text)}."
    question = f"whether the {what} are meant for `{name}`"
    return _for_a_person(_cause_id(found), summary, fix, question, [raising])


def _one_for_each_sample(found: Mismatch) -> Cause | None:
    """Labels that never repeat are the rows' own numbers."""
    census = found.census
    if not (census and found.terms.is_given_label and census.distinct == census.read):
        return None
    if census.read <= 2 * max(found.limit, _MOST_LISTED) or found.terms.dimensions != 1:
        return None
    summary = f"Each of the {census.read:,} samples has a label of its own, as row numbers would."
    raising = changes.raise_limit(found)
    fix = (
        f"Check that {found.terms.dataset} gives the label, and not an index or an id. If each "
        f"sample is a class: {_lowered(raising.text)}."
    )
    return _for_a_person("label-range", summary, fix, "whether those are the labels", [raising])


def _splits_differ(found: Mismatch) -> Cause | None:
    """The limit fits other data exactly, so this split may have been numbered by itself."""
    census, setting = found.census, found.setting
    if census is None or not _are_given(found) or _are_tokens(found) or found.values[0] < 0:
        return None
    fitting = (s for s in census.splits if not s.bad_samples and s.max == found.limit - 1)
    # A smaller split that fits only lacks some classes. A larger one is what the job trained on.
    other = next((split for split in fitting if split.read >= census.read), None)
    is_a_count = setting and setting.counts == "distinct"
    has_counted_other = setting is not None and is_a_count and setting.value == found.limit
    # A split that numbers its own values has no gaps. It may keep 0 for padding.
    is_dense = (census.distinct or 0) >= (census.max or 0)
    if not is_dense or (other is None and not has_counted_other):
        return None
    own, theirs = census.name or "This split", (other and other.name) or "the data that was counted"
    high, limit = found.values[-1], found.limit
    summary = f"{own} has ids up to {high}, but the limit of {limit} fits only {theirs}."
    fix = (
        "Build one numbering from the values of all splits, encode every split with it, and take "
        "the size from it. If each split numbers its own values, the same id means different "
        "things in each, and a larger size alone would hide that."
    )
    raising = changes.raise_limit(found)
    objection = "The splits may give one id different meanings."
    rejected = ProposedChange(raising.kind, raising.text, raising.value, objections=(objection,))
    return _for_a_person(_cause_id(found), summary, fix, "how each split is numbered", [rejected])


def _gaps(found: Mismatch) -> Cause | None:
    """The limit is the number of different values, but they are not consecutive."""
    room, high = found.limit - max(found.extra, 0), found.values[-1]
    if not _are_given(found) or _are_tokens(found) or found.distinct != room:
        return None
    if _follow_other_labels(found):
        return None
    what = "labels" if found.terms.is_label else "ids"
    summary = f"There are just {room} different {what}, but they have gaps and go up to {high}."
    if found.values[0] < 0:
        summary = f"There are just {room} different {what}, but they start at {found.values[0]}."
    text = f"Renumber the {what} as 0 to {room - 1}, consecutively, with one mapping for all splits"
    options = [ProposedChange("renumber", text, room), changes.raise_limit(found)]
    options += [changes.add_shift(found, -1)] if found.values[0] == 1 else []
    return _choice(_cause_id(found), summary, options, offers_both=True)


def _too_few(found: Mismatch) -> Cause | None:
    terms, high = found.terms, found.values[-1]
    if not _are_given(found) or found.value < 0:
        return None
    raising = changes.raise_limit(found)
    if _are_tokens(found):
        return _foreign_token(found, raising)
    room = found.limit - max(found.extra, 0)
    summary = (
        f"The labels go up to {high}, which takes {high + 1} classes, but there are {room}."
        if terms.is_label
        else f"The ids go up to {high}, which takes {high + 1} rows, but {terms.table} has {room}."
    )
    if raising.objections:
        fix = f"Look at {_bad_records(found)}, and find out what {found.value} means there."
        if terms.is_label and terms.ignored is not None and found.bad_values == [found.value]:
            fix += (
                f" If it marks what has no label, pass ignore_index={found.value}. If it is a "
                f"class, give it the number {room} and add one class."
            )
        fix += "" if found.census else terms.how_to_list
        return _for_a_person(_cause_id(found), summary, fix, "what the bad values mean", [raising])
    if terms.is_label and found.are_few:
        fix = (
            f"Only {_bad_records(found)} has the label {found.value}. If that is a mistake, "
            f"correct it there. If it is a real class: {_lowered(raising.text)}."
        )
        question = f"whether {found.value} is a real class"
        return _for_a_person("label-range", summary, fix, question, [raising])
    if found.has_trained_head:
        fix = (
            f"The checkpoint was trained on {found.limit} classes. To train it on yours: "
            f"{_lowered(raising.text)}. To use it as it is, map your labels to its own."
        )
        return _for_a_person("label-range", summary, fix, "whose classes are meant", [raising])
    lacks_background = terms.is_detector and high == found.limit
    if terms.is_label and found.census is None and not (terms.class_count or lacks_background):
        may_count_from_1 = found.values[0] > 0 and high == found.limit and not found.reserved
        fix = (
            "Only this batch was seen, so first count the labels in all of the data."
            f"{f' If they run from 1 to {high}, subtract 1.' if may_count_from_1 else ''} If "
            f"{found.value} is rare, correct those records. If it is a real class: "
            f"{_lowered(raising.text)}."
        )
        return _for_a_person("label-range", summary, fix, "which labels the data has", [raising])
    background = ", counting the background" if terms.is_detector else ""
    return Cause(
        _cause_id(found),
        summary,
        fix=f"{raising.text}{background}.{_how_much_was_read(found)}",
        changes=(raising,),
    )


def _foreign_token(found: Mismatch, raising: ProposedChange) -> Cause:
    terms = found.terms
    summary = f"{terms.which_token} lies past the {found.limit} that the model knows."
    stored = f"The value is stored in {terms.row}. " if terms.row and terms.sample is None else ""
    if found.setting is None and (terms.resizable or terms.tokenizer_size):
        fix = (
            f"{stored}Encode the data with the model's own tokenizer. {raising.text} only if it "
            "is to be trained on new tokens."
        )
        return _for_a_person("vocab-mismatch", summary, fix, "which tokenizer is meant", [raising])
    fix = (
        f"{stored}If the data's vocabulary has such ids: {_lowered(raising.text)}. If not, encode "
        "the data again with the vocabulary that the model was sized for."
    )
    return Cause("vocab-mismatch", summary, fix=fix, changes=(raising,))


_READINGS: Sequence[Callable[[Mismatch], Cause | None]] = (
    _missing_value,
    _too_long,
    _shifted_by_the_job,
    _interpolated,
    _fractions_cast,
    _written_by_the_job,
    _past_the_last_boundary,
    _bad_input,
    _missing_from_a_mapping,
    _labels_added_up,
    _wrapped_around,
    _added_token,
    _differing_files,
    _blurred,
    _foreground_of_255,
    _void,
    _renumbered_void,
    _one_output,
    _named_from_elsewhere,
    _counted_from_elsewhere,
    _damaged_records,
    _meant_for_another_layer,
    _one_for_each_sample,
    _splits_differ,
    _gaps,
    _too_few,
)


def _are_tokens(found: Mismatch) -> bool:
    terms = found.terms
    return terms.is_unknown_token or (
        terms.is_index and terms.arrived and bool(terms.named_like_tokens)
    )


def _are_given(found: Mismatch) -> bool:
    """Whether the values are labels or ids from the data, and not an index that code computes."""
    terms = found.terms
    if terms.is_computed and terms.family != "class-target":
        return False
    looks_up = terms.is_index and terms.arrived and terms.indexes_table
    return bool(terms.is_label or terms.is_embedding or _are_tokens(found) or looks_up)


def _cause_id(found: Mismatch) -> CauseId:
    return "label-range" if found.terms.is_label else "vocab-mismatch"


def _choice(
    cause: CauseId, summary: str, options: list[ProposedChange], offers_both: bool = False
) -> Cause | None:
    """Lead with the first change that nothing speaks against, and warn of one that tempts."""
    sound = [each for each in options if not each.objections]
    if not sound:
        return None
    fix = sound[0].text + (f", or {_lowered(sound[1].text)}." if offers_both and sound[1:] else ".")
    for shift in (each for each in options if each.kind == "add-shift" and each.objections):
        fix += f" A shift would not do: {_lowered(shift.objections[0])}"
    rejected = [each for each in options if each.objections]
    return Cause(cause, summary, fix=fix, changes=(*sound, *rejected))


def _for_a_person(
    cause: CauseId, summary: str, fix: str, question: str, options: Sequence[ProposedChange] = ()
) -> Cause:
    return Cause(cause, summary, fix=fix, changes=tuple(options), open_question=question)


def _lowered(text: str) -> str:
    return text[:1].lower() + text[1:]


def _record(found: Mismatch) -> str:
    source = found.source
    place = f"Line {source.line}" if source.line is not None else f"Row {source.row}"
    return f"{place} of {source.files[0]}" + (f", in {source.column}," if source.column else "")


def _bad_records(found: Mismatch) -> str:
    """Name the proved record, or else the first few bad samples."""
    first = found.census.first_bad if found.census else ()
    if found.source.line is not None and found.source.cell is not None:
        others = (found.bad_records or 1) - 1
        return f"{found.terms.row}{f' and {others} more' if others > 0 else ''}"
    if len(first) < 2:
        is_known = found.terms.row or found.terms.sample is not None
        return found.terms.which_sample if is_known else "the data of this batch"
    named = [each.file or f"sample {each.sample}" for each in first[:_MOST_LISTED]]
    more = (found.bad_records or len(first)) - len(named)
    return ", ".join(named[:-1]) + (
        f", {named[-1]} and {more} more" if more > 0 else f" and {named[-1]}"
    )


def _how_much_was_read(found: Mismatch) -> str:
    census = found.census
    if found.is_whole:
        return ""
    if census is None:
        return " Only this batch was seen, so a larger value may follow."
    read = sum(split.read for split in found.splits)
    return (
        f" Only {read:,} samples were read, so a larger value may follow.{found.terms.how_to_list}"
    )
