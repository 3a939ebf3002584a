"""Makes each kind of change: its sentence, and what the census holds against it.

A change may lead only if nothing is held against it. Afterwards every value must be in range with
no negative index, no value may land on one that the job reserves, no class may be dropped, and no
table may grow to swallow a few strays.

Take labels 1, 2, 3 and 5, and a head of `num_classes + 1` = 5 outputs. Subtracting 1 ends the
crash, but the 5 then becomes 4, which is the extra class. So that change is rejected, with those
words, and raising `num_classes` to 6 is not.
"""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import PureWindowsPath

from cudatriage.diagnosis.causes.cause_facts import short_place
from cudatriage.diagnosis.causes.library_habits import habits_of
from cudatriage.diagnosis.fixes.mismatch import Mismatch
from cudatriage.probe.protocol.pinpoint import Frame, LimitSetting, Link
from cudatriage.report import ProposedChange

_GIVES_A_SIZE = re.compile(r"\b(?:Embedding|len|nunique)\(")
_MOST_SPARE_ROWS, _MOST_SPARE_CLASSES = 1000, 16  # for each that is used


def raise_limit(found: Mismatch) -> ProposedChange:
    """Make the limit large enough for the largest value."""
    terms, setting = found.terms, found.setting
    needed = max(found.values[-1] + 1, (terms.class_count or 0) if terms.is_label else 0)
    if terms.is_unknown_token:  # any of the tokenizer's ids may come, as in random masking
        needed = max(needed, terms.tokenizer_size or 0)
    # Classes that the code adds must stay beyond the real ones.
    new = needed - min(found.extra, 0) + found.cancelled
    is_by_largest = setting is not None and setting.counts in ("distinct", "largest")
    is_too_low = setting is not None and setting.counts == "largest" and found.limit > setting.value
    change = ProposedChange(
        "size-by-largest" if is_by_largest and not is_too_low else "set-limit",
        _raising(found, setting, new) if setting else _raising_unknown(found, needed),
        new,
    )
    if setting is not None and setting.kind == "count" and found.limit < needed <= setting.value:
        change = ProposedChange("set-limit", _keeping_the_count(found, setting), new)
    # Labels that are free to move had better do so, as one more class would stay empty.
    may_move = terms.is_given_label and not any(_against_shifting(found, -found.values[0]))
    lacks_first_rows = found.skips_first_ids and not may_move
    if found.lacks_added_tokens or lacks_first_rows or found.moves_with_its_setting:
        change = ProposedChange("recount", _recounting(found, needed), needed)
    takes_labels = setting is None and terms.is_given_label and not found.is_sized_by_names
    return dataclasses.replace(
        change,
        objections=tuple(_against_raising(found, needed)),
        target=habits_of(terms.library).class_count_argument if takes_labels else None,
    )


def _raising(found: Mismatch, setting: LimitSetting, new: int) -> str:
    place = _place(setting) or (found.pin.limit_origin and short_place(found.pin.limit_origin[-1]))
    name, at = setting.name or "the number", f" at {place}" if place else ""
    if setting.kind == "count":
        if setting.counts == "items" or (
            setting.counts == "largest" and found.limit > setting.value
        ):
            return (
                f"Add what `{setting.counted}`{at} lacks, so that it gives a size of at least {new}"
            )
        if setting.counts == "distinct":
            return f"Make the size{at} the largest id plus 1, or {new}, and not a count"
        return f"Take the size{at} from the largest value in `{setting.counted}` plus 1, or {new}"
    if setting.kind == "default":
        return f"Pass {name}={new}{at}, in place of the default of {setting.value}"
    if setting.is_list:
        return f"Add what is missing to {name}{at}, so that it lists at least {new}"
    void = f" ({setting.overwrites} has no effect, as that line overwrites it)"
    return (
        f"Raise {name} from {setting.value} to at least {new}"
        f"{'' if setting.typed else at}{void if setting.overwrites else ''}"
    )


def _recounting(found: Mismatch, needed: int) -> str:
    setting, lines = found.setting, found.pin.limit_origin
    built = [each for each in lines if _GIVES_A_SIZE.search(each.code or "")] or lines
    if setting and setting.counted and found.lacks_added_tokens:
        return (
            f"Use len({setting.counted.rpartition('.')[0]}) in place of {setting.counted} at "
            f"{_place(setting)}, which leaves out the tokens that were added"
        )
    at = f" at {short_place(built[0])}" if built else ""
    more = needed - found.limit
    return f"Add {more} to the size{at}, so that it is {needed}, the largest id plus 1"


def _keeping_the_count(found: Mismatch, setting: LimitSetting) -> str:
    """The count is large enough, and the job takes something from it on its way to the layer."""
    taken = setting.value - found.limit
    lines = (
        each for each in found.pin.limit_origin if re.search(rf"-=?\s*{taken}\b", each.code or "")
    )
    at = next((f" at {short_place(each)}" for each in lines), "")
    return f"Remove the subtraction of {taken}{at}, so that the size is {setting.value}"


def _raising_unknown(found: Mismatch, needed: int) -> str:
    terms, built = found.terms, found.pin.limit_origin[:1]
    habits = habits_of(terms.library)
    if found.is_sized_by_names:
        return f"Add the missing classes to id2label and label2id, so that each has {needed}"
    if found.has_trained_head and habits.new_head_argument:
        return (
            f"Load the model with {habits.class_count_argument}={needed} and "
            f"{habits.new_head_argument}=True, which puts an untrained last layer in place of the "
            "trained one"
        )
    if terms.class_setting and terms.is_label:
        return f"Raise {terms.class_setting} from {found.limit} to at least {needed}"
    if terms.is_unknown_token:
        return f"Give the model a vocab_size of at least {needed}"
    if (argument := habits.class_count_argument) and terms.is_label:
        return f"Load the model with a {argument} of at least {needed}"
    where = f", where {short_place(built[0])} builds it" if built else ""
    if terms.is_label:
        return f"Give the model and the loss at least {needed} classes{where}"
    return f"Give {terms.table} at least {needed} rows{where}"


def _place(setting: LimitSetting) -> str | None:
    if not setting.file or not setting.line:
        return None
    # Config files in different folders often share a name.
    parts = PureWindowsPath(setting.file).parts[-3:]
    is_grouped = setting.kind == "key" and any("conf" in part.lower() for part in parts[:-1])
    return f"{'/'.join(parts[-2:] if is_grouped else parts[-1:])}:{setting.line}"


def _against_raising(found: Mismatch, needed: int) -> Iterator[str]:
    if found.values[0] < 0:
        yield f"{found.values[0]} would still be negative."
    if found.are_strays:
        yield f"It would add {needed - found.limit} classes or rows for a few stray values."
    elif found.terms.is_given_label and _lie_far_out(found, needed):
        yield f"It would add {needed - found.limit} classes, and few of them are known to occur."
    elif found.distinct and needed > _MOST_SPARE_ROWS * max(found.distinct, found.limit):
        yield f"It would make {needed} rows for {found.distinct} values."
    written = (each.value for each in (found.census and found.census.constants) or ())
    if found.setting and found.limit in found.bad_values and found.limit in written:
        yield f"The job writes {found.limit} itself, and may write the new limit in the same way."


def _lie_far_out(found: Mismatch, needed: int) -> bool:
    """Whether most of the new classes would be empty. Gaps in the ids explain only some."""
    known = found.distinct or found.terms.distinct or 1
    has_gaps = known == found.limit - max(found.extra, 0)
    return needed > (_MOST_SPARE_CLASSES if has_gaps else 2) * max(known, found.limit)


def add_shift(found: Mismatch, amount: int) -> ProposedChange:
    """Move every value by the same amount, where the data is read."""
    verb = f"Subtract {-amount} from" if amount < 0 else f"Add {amount} to"
    what = "labels" if found.terms.is_label else "ids"
    text = f"{verb} the {what} in {found.terms.dataset}, and in every other split"
    against = list(_against_shifting(found, amount))
    field = str(found.terms.field[0]) if len(found.terms.field) == 1 else None
    return ProposedChange("add-shift", text, amount, objections=tuple(against), target=field)


def _against_shifting(found: Mismatch, amount: int) -> Iterator[str]:
    terms, census, rows = found.terms, found.census, found.values[-1] + 1
    yield from _against_moving(found, amount)
    for value in [value for value in found.values if value + amount in found.reserved][:1]:
        yield f"{value} would become {value + amount}, {found.reserved[value + amount]}."
    is_a_sequence = census and sum(each.elements for each in census.values) > census.read
    if terms.is_label and is_a_sequence and rows in (terms.larger_tables or ()):
        yield f"A table of {rows} rows takes such ids too, and would go on numbering them as now."
    if found.is_sized_by_names:
        yield "Each class would get another's name from id2label."
    if isinstance(seen := terms.seen_max, int) and seen + amount >= found.limit > seen:
        yield f"{seen}, of an earlier batch, would become {seen + amount}, which is out of range."
    if not found.shows_every_class:
        yield "Not all of the data was read, so it may hold a value that cannot move."
    if (terms.class_count or 0) > found.limit:
        yield f"The dataset lists {terms.class_count} classes."


def drop_shift(found: Mismatch, origin: Link, amount: int) -> ProposedChange:
    """Take out a line's `+ amount`."""
    text = f"Remove the {'subtraction' if amount < 0 else 'addition'} at {short_place(origin)}"
    site = Frame(origin.file, origin.line, code=origin.code)
    return ProposedChange("drop-shift", text, amount, site, tuple(_against_moving(found, -amount)))


def _against_moving(found: Mismatch, amount: int) -> Iterator[str]:
    for value in dict.fromkeys((found.values[0], found.values[-1])):
        if not 0 <= value + amount < found.limit:
            yield f"{value} would become {value + amount}, which is out of range."


def ignore(found: Mismatch) -> ProposedChange:
    """Leave the value out of the loss."""
    terms, value = found.terms, found.value
    if habits_of(terms.library).builds_its_loss and terms.ignored is not None:
        text = f"Drop the rows labelled {value} from {terms.dataset}"
        text += f", or map that label to {terms.ignored}"
        counted = found.census.values if found.census else ()
        if found.census and sum(each.elements for each in counted) > found.census.read:  # by token
            text = f"Map the label {value} to {terms.ignored} in {terms.dataset}"
    elif terms.loss_class and terms.loss_can_ignore:
        text = f"Pass ignore_index={value} to {terms.loss_class}"
    elif terms.loss_class:
        text = (
            f"{terms.loss_class} has no ignore_index. If {value} is a class, give it a number from "
            f"0 to {found.limit - 1} in {terms.dataset}. If it is void, set it to 0 and leave "
            "those pixels out with a masked loss"
        )
    elif terms.ignored is not None:
        text = f"Pass ignore_index={value} to the loss"
    else:
        text = (
            f"Set keep = {terms.name} != {value}, pass {terms.name}.masked_fill(~keep, 0), and "
            "multiply the result by keep"
        )
    return ProposedChange(
        "ignore-value", text, value, found.pin.site, tuple(_against_ignoring(found))
    )


def _against_ignoring(found: Mismatch) -> Iterator[str]:
    if others := [value for value in found.bad_values if value != found.value]:
        yield f"{others[0]} would still be out of range."
    is_a_class = found.distinct == found.limit - max(found.extra, 0) and not found.is_padding
    if found.shows_every_class and is_a_class:
        yield f"It would drop a class: the data has only {found.distinct} values in all."
    in_use = [each.value for split in found.splits for each in split.values]
    if found.terms.ignored in in_use:
        yield f"The data also holds {found.terms.ignored}, which would no longer be ignored."


def truncate(found: Mismatch) -> ProposedChange:
    """Keep each input within the table of positions."""
    terms, most = found.terms, found.limit - found.first_position
    if found.are_equally_long and not terms.length_setting:
        text = (
            f"Lower by {found.values[-1] + 1 - found.limit} the length that every sample is cut or "
            f"padded to, so that the model gets {most} positions"
        )
        return ProposedChange("truncate", text, most, target="max_length")
    is_generating = terms.mentions("generate") or (found.pin.shape or (0,))[-1] == 1
    text = (
        f"Set {terms.length_setting} to {most} or less"
        if terms.length_setting
        else f"Keep the input and the generated tokens together within {most} positions: shorten "
        "the input, or lower max_new_tokens"
        if is_generating
        else f"Keep each input within {most} positions: tokenize with truncation=True and "
        f"max_length={most}, less any tokens that you add afterwards"
        if terms.library
        else f"Cut each input to fit within {most} positions"
    )
    return ProposedChange("truncate", text, most, target=terms.length_setting)


def resize_embeddings(found: Mismatch) -> ProposedChange:
    """Give a trained model a row for each token that was added to its tokenizer."""
    terms = found.terms
    rows = max(found.values[-1] + 1, terms.tokenizer_size or 0)
    call = f"{terms.resize_on or 'model'}.resize_token_embeddings"
    text = f"Call {call}({terms.tokenizer_size or 'len(tokenizer)'}) after adding tokens"
    if terms.frozen_tables:
        text += (
            f", and before the adapter is added. Pass modules_to_save={list(terms.frozen_tables)} "
            "in its config, or the new rows stay frozen"
        )
    else:
        text += f", so that there are at least {rows} rows"
    # With an adapter, or inside a wrapper, the call alone is not the whole change.
    is_plain = not terms.frozen_tables and not terms.resize_on
    return ProposedChange("resize-embeddings", text, rows, target="model" if is_plain else None)
