"""The readings that weigh all the values against the limit."""

import dataclasses

from cudatriage.diagnosis.causes.library_habits import habits_of
from cudatriage.diagnosis.fixes import changes
from cudatriage.diagnosis.fixes.cause_texts import (
    are_given,
    are_tokens,
    bad_records,
    cause_id,
    choice,
    for_a_person,
    how_much_was_read,
    lowered,
)
from cudatriage.diagnosis.fixes.mismatch import Mismatch
from cudatriage.probe.protocol.census import FileDifference, Split
from cudatriage.report import Cause, ProposedChange

_IMAGE_MODES = {"L": "greyscale", "P": "palette", "RGB": "colour", "RGBA": "colour", "1": "1-bit"}
_FEWEST_SAMPLES = 7  # below which labels may all differ by chance


def differing_files(found: Mismatch) -> Cause | None:
    difference = next((each for split in found.splits for each in split.differences), None)
    if difference is None or difference.trait == "folder" or not are_given(found):
        return None
    bad, good = _trait(difference, difference.bad), _trait(difference, difference.good[0])
    summary = (
        f"Every bad file is {bad}, and the {difference.good_files} good ones compared are {good}."
    )
    fix = (
        f"Export {bad_records(found)} again like the others, as {good}. More classes would only "
        "learn the damage."
    )
    return for_a_person("bad-data", summary, fix, "what the bad files should hold")


def _trait(difference: FileDifference, value: str) -> str:
    if difference.trait == "suffix":
        return f"a {value} file"
    return f"{_IMAGE_MODES.get(value, 'another')} (mode {value})".replace("another ", "in ")


def blurred(found: Mismatch) -> Cause | None:
    terms = found.terms
    is_mask = terms.is_given_label and (terms.dimensions or 0) >= 3 and found.values[-1] <= 255
    bad = found.bad_values
    is_a_run = found.census is not None and bad[-1] - bad[0] < 2 * len(bad) and bad[-1] < 250
    if not is_mask or (terms.distinct_bad or 0) <= 4 or is_a_run:
        return None
    summary = "The mask holds many stray values, as interpolation or JPEG leaves them."
    fix = "Store masks as PNG, resize them with nearest-neighbour, and map colours to class ids."
    return for_a_person("bad-data", summary, fix, "what the bad masks should hold")


def foreground_of_255(found: Mismatch) -> Cause | None:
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


def void(found: Mismatch) -> Cause | None:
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
    if ignoring.objections and found.is_padding and terms.ignored is not None:
        summary = f"The batch is padded with {value}, but the loss ignores {terms.ignored}."
        fix = (
            f"Your samples hold {terms.ignored} too. If that is a real class, pass "
            f"ignore_index={value}. If it means no label, pad with {terms.ignored}."
        )
        question = f"whether {terms.ignored} is a class"
        return for_a_person("label-range", summary, fix, question, [ignoring])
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
    return choice("label-range", f"{summary} ignore it.", [ignoring, changes.raise_limit(found)])


def renumbered_void(found: Mismatch) -> Cause | None:
    """The mask's file holds 255, and the dataset has given that the next free number."""
    first = found.census.first_bad if found.census else ()
    is_stored = any(each.largest_stored == 255 and 255 not in each.values for each in first)
    if not is_stored or not found.terms.is_label or found.bad_values != [found.limit]:
        return None
    ignoring, raising = changes.ignore(found), changes.raise_limit(found)
    summary = f"The mask files store 255, which the op never gets: it gets {found.value} instead."
    fix = (
        f"If 255 marks void or borders: {lowered(ignoring.text)}, and leave it out of any other "
        f"loss too. If it is a class: {lowered(raising.text)}."
    )
    return for_a_person("label-range", summary, fix, "whether 255 is a class", [ignoring, raising])


def one_output(found: Mismatch) -> Cause | None:
    """A second output would end the crash, and leave any sigmoid or threshold in place."""
    if found.limit != 1 or found.terms.family != "class-target" or found.bad_values != [1]:
        return None
    raising = changes.raise_limit(found)
    summary = f"The model has one output, but {found.terms.op} needs one for each of two classes."
    fix = (
        "To keep one score, use BCEWithLogitsLoss with float labels of the output's shape. To keep "
        f"this loss: {lowered(raising.text)}, and predict with argmax. Either way, take any "
        "sigmoid out of what the loss is given."
    )
    return for_a_person("label-range", summary, fix, "whether one score is meant", [raising])


def named_from_elsewhere(found: Mismatch) -> Cause | None:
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


def lengths_as_positions(found: Mismatch) -> Cause | None:
    terms = found.terms
    is_delivered = terms.is_index and terms.arrived and not are_given(found)
    if not is_delivered or found.bad_values != [found.limit] or found.values[0] < 1:
        return None
    if not (terms.mentions("len", "length") or (found.bad_records and not found.are_few)):
        return None
    summary = f"The indices run from {found.values[0]} to {found.limit}, as lengths would."
    fix = (
        "If they are lengths, or count from 1, subtract 1 where you index with them. One more row "
        "would end the crash, and pick the element after each one that is meant."
    )
    return Cause("index-logic", summary, fix=fix)


def counted_from_elsewhere(found: Mismatch) -> Cause | None:
    """The values are as many as the classes, but start at 1, say, or at -1 or 2015."""
    low, high = found.values[0], found.values[-1]
    room = found.limit - max(found.extra, 0)
    is_usual = low in (1, -1, -2)
    if found.census is None or not are_given(found) or not low or _follow_other_labels(found):
        return None
    if not is_usual and found.distinct != high - low + 1:
        return None
    if are_tokens(found) or high - low + 1 != (found.limit if low > 0 else room):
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
    return choice(cause_id(found), summary, options)


def _follow_other_labels(found: Mismatch) -> bool:
    """Whether earlier steps passed on data that was not counted, as where classes come in turns."""
    return bool(found.pin.step) and not found.valid_values


def damaged_records(found: Mismatch) -> Cause | None:
    if not are_given(found) or not (found.are_strays or _is_one_cell(found)):
        return None
    if found.bad_records == 0:  # so the collate function or the step made the value
        return None
    count = found.bad_records or 1
    summary = (
        f"Only {count} {'record holds' if count == 1 else 'records hold'} a value outside 0 to "
        f"{found.limit - 1}, and the rest of the data fits."
    )
    fix = f"Correct or drop {bad_records(found)}.{found.terms.how_to_list if count > 1 else ''}"
    if found.terms.origin_in == "dataset":
        fix += f" If that data is as meant, correct the code at {found.terms.origin_at} instead."
    rejected = [changes.raise_limit(found)]
    return for_a_person("bad-data", summary, fix, "what the bad records should hold", rejected)


def _is_one_cell(found: Mismatch) -> bool:
    is_label = found.terms.is_label and found.value != found.limit
    return found.census is None and is_label and found.source.cell_count == 1


def meant_for_another_layer(found: Mismatch) -> Cause | None:
    """Another head or table has just the size that the values need, so they may be mixed up.

    A larger limit would end the crash all the same, and train the wrong layer.
    """
    terms, needed = found.terms, found.values[-1] + 1
    # A few of the last classes or rows may never occur.
    most = needed + needed // (5 if terms.is_label else 20)
    fitting = ((size, name) for name, size in terms.larger_layers or () if needed <= size <= most)
    size, name = min(fitting, default=(0, None))
    if name is None or not are_given(found) or found.values[0] < 0:
        return None
    if needed <= found.limit + 1 and not (terms.is_label and size == found.distinct == needed):
        return None
    if not found.shows_every_class or are_tokens(found):
        return None
    raising = changes.raise_limit(found)
    what, unit = ("labels", "outputs") if terms.is_label else ("ids", "rows")
    summary = f"The {what} need {needed} {unit} and meet only {found.limit}. `{name}` has {size}."
    check = (
        f"give the loss the whole output of `{name}`, with the classes in its second dimension"
        if terms.is_label
        else "the two tables' ids or sizes are swapped"
    )
    fix = f"If they are meant for `{name}`, {check}. If not: {lowered(raising.text)}."
    question = f"whether the {what} are meant for `{name}`"
    return for_a_person(cause_id(found), summary, fix, question, [raising])


def one_for_each_sample(found: Mismatch) -> Cause | None:
    """Labels that never repeat are the rows' own numbers."""
    census = found.census
    if not (census and found.terms.is_given_label and census.distinct == census.read):
        return None
    if census.read < max(2 * found.limit + 1, _FEWEST_SAMPLES) or found.terms.dimensions != 1:
        return None
    summary = f"Each of the {census.read:,} samples has a label of its own, as row numbers would."
    raising = changes.raise_limit(found)
    fix = (
        f"Check that {found.terms.dataset} gives the label, and not an index or an id. If each "
        f"sample is a class: {lowered(raising.text)}."
    )
    return for_a_person("label-range", summary, fix, "whether those are the labels", [raising])


def parts_differ(found: Mismatch) -> Cause | None:
    """Some of the labels count from 1, and the rest from 0. One more class would blend them."""
    census, limit = found.census, found.limit
    if census is None or not found.terms.is_given_label or found.bad_values != [limit]:
        return None
    if census.mixes_numberings and census.first_bad:
        own = f"the part of the data that holds sample {census.first_bad[0].sample}"
        theirs = "the rest"
    elif census.min == 1 and census.distinct == limit and (other := _fitting_split(found)):
        own, theirs = census.name or "this split", other.name or "another split"
    else:
        return None
    raising = changes.raise_limit(found)
    summary = f"The labels run from 1 to {limit} in {own}, and from 0 to {limit - 1} in {theirs}."
    fix = (
        f"If both have the same {limit} classes, subtract 1 from the labels only in {own}. If "
        f"each number already means the same in both: {lowered(raising.text)}."
    )
    return for_a_person("label-range", summary, fix, "how each part is numbered", [raising])


def other_classes(found: Mismatch) -> Cause | None:
    """A split shares no class with the one that fits, as in re-identification."""
    census, other = found.census, _fitting_split(found)
    if census is None or other is None or not found.terms.is_given_label:
        return None
    if (census.min or 0) < found.limit or (census.distinct or 0) < 2:
        return None
    own, theirs = census.name or "this split", other.name or "another split"
    raising = changes.raise_limit(found)
    summary = f"The labels of {own}, {census.min} to {census.max}, were not seen in {theirs}."
    fix = (
        f"If {own} is meant to hold unseen classes, leave this loss out there, and compare "
        "features instead. If it was split off from data that is sorted by class, shuffle before "
        f"you split. To train on these classes too: {lowered(raising.text)}."
    )
    return for_a_person("label-range", summary, fix, "whether these classes are trained", [raising])


def _fitting_split(found: Mismatch) -> Split | None:
    """Another split, whose values run from 0 to the last that the op takes."""
    fits = (0, found.limit - 1)
    return next((each for each in found.splits[1:] if (each.min, each.max) == fits), None)


def splits_differ(found: Mismatch) -> Cause | None:
    """The limit fits other data exactly, so this split may have been numbered by itself."""
    census, setting = found.census, found.setting
    if census is None or not are_given(found) or are_tokens(found) or found.values[0] < 0:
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
    return for_a_person(cause_id(found), summary, fix, "how each split is numbered", [rejected])


def gaps(found: Mismatch) -> Cause | None:
    """The limit is the number of different values, but they are not consecutive."""
    room, high = found.limit - max(found.extra, 0), found.values[-1]
    if not are_given(found) or are_tokens(found) or found.distinct != room:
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
    return choice(cause_id(found), summary, options, offers_both=True)


def too_few(found: Mismatch) -> Cause | None:
    terms, high = found.terms, found.values[-1]
    if not are_given(found) or found.value < 0:
        return None
    raising = changes.raise_limit(found)
    if are_tokens(found):
        return _foreign_token(found, raising)
    room = found.limit - max(found.extra, 0)
    summary = (
        f"The labels go up to {high}, which takes {high + 1} classes, but there are {room}."
        if terms.is_label
        else f"The ids go up to {high}, which takes {high + 1} rows, but {terms.table} has {room}."
    )
    if raising.objections:
        fix = f"Look at {bad_records(found)}, and find out what {found.value} means there."
        if terms.is_label and terms.ignored is not None and found.bad_values == [found.value]:
            fix += (
                f" If it marks what has no label, pass ignore_index={found.value}. If it is a "
                f"class, give it the number {room} and add one class."
            )
        fix += "" if found.census else terms.how_to_list
        return for_a_person(cause_id(found), summary, fix, "what the bad values mean", [raising])
    if terms.is_label and found.are_few:
        fix = (
            f"Only {bad_records(found)} has the label {found.value}. If that is a mistake, "
            f"correct it there. If it is a real class: {lowered(raising.text)}."
        )
        question = f"whether {found.value} is a real class"
        return for_a_person("label-range", summary, fix, question, [raising])
    if found.has_trained_head:
        fix = (
            f"The checkpoint was trained on {found.limit} classes. To train it on yours: "
            f"{lowered(raising.text)}. To use it as it is, map your labels to its own."
        )
        return for_a_person("label-range", summary, fix, "whose classes are meant", [raising])
    lacks_background = terms.is_detector and high == found.limit
    if terms.is_label and found.census is None and not (terms.class_count or lacks_background):
        may_count_from_1 = found.values[0] > 0 and high == found.limit and not found.reserved
        fix = (
            "Only this batch was seen, so first count the labels in all of the data."
            f"{f' If they run from 1 to {high}, subtract 1.' if may_count_from_1 else ''} If "
            f"{found.value} is rare, correct those records. If it is a real class: "
            f"{lowered(raising.text)}."
        )
        return for_a_person("label-range", summary, fix, "which labels the data has", [raising])
    background = ", counting the background" if terms.is_detector else ""
    return Cause(
        cause_id(found),
        summary,
        fix=f"{raising.text}{background}.{how_much_was_read(found)}",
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
        return for_a_person("vocab-mismatch", summary, fix, "which tokenizer is meant", [raising])
    fix = (
        f"{stored}If the data's vocabulary has such ids: {lowered(raising.text)}. If not, encode "
        "the data again with the vocabulary that the model was sized for."
    )
    return Cause("vocab-mismatch", summary, fix=fix, changes=(raising,))
