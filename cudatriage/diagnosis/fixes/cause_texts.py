"""What the readings share: the kind of the values, and the pieces of a cause's text."""

from collections.abc import Sequence

from cudatriage.diagnosis.fixes.mismatch import Mismatch
from cudatriage.report import Cause, CauseId, ProposedChange

_MOST_LISTED = 3


def are_tokens(found: Mismatch) -> bool:
    terms = found.terms
    return terms.is_unknown_token or (
        terms.is_index and terms.arrived and bool(terms.named_like_tokens)
    )


def are_given(found: Mismatch) -> bool:
    """Whether the values are labels or ids from the data, and not an index that code computes."""
    terms = found.terms
    if terms.is_computed and terms.family != "class-target":
        return False
    looks_up = terms.is_index and terms.arrived and terms.indexes_table
    return bool(terms.is_label or terms.is_embedding or are_tokens(found) or looks_up)


def cause_id(found: Mismatch) -> CauseId:
    return "label-range" if found.terms.is_label else "vocab-mismatch"


def choice(
    cause: CauseId, summary: str, options: list[ProposedChange], offers_both: bool = False
) -> Cause | None:
    """Lead with the first change that nothing speaks against, and warn of one that tempts."""
    sound = [each for each in options if not each.objections]
    if not sound:
        return None
    fix = sound[0].text + (f", or {lowered(sound[1].text)}." if offers_both and sound[1:] else ".")
    for shift in (each for each in options if each.kind == "add-shift" and each.objections):
        fix += f" A shift would not do: {lowered(shift.objections[0])}"
    rejected = [each for each in options if each.objections]
    return Cause(cause, summary, fix=fix, changes=(*sound, *rejected))


def for_a_person(
    cause: CauseId, summary: str, fix: str, question: str, options: Sequence[ProposedChange] = ()
) -> Cause:
    return Cause(cause, summary, fix=fix, changes=tuple(options), open_question=question)


def lowered(text: str) -> str:
    return text[:1].lower() + text[1:]


def record(found: Mismatch) -> str:
    source = found.source
    place = f"Line {source.line}" if source.line is not None else f"Row {source.row}"
    return f"{place} of {source.files[0]}" + (f", in {source.column}," if source.column else "")


def bad_records(found: Mismatch) -> str:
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


def how_much_was_read(found: Mismatch) -> str:
    census = found.census
    if found.is_whole:
        return ""
    if census is None:
        return " Only this batch was seen, so a larger value may follow."
    read = sum(split.read for split in found.splits)
    return (
        f" Only {read:,} samples were read, so a larger value may follow.{found.terms.how_to_list}"
    )
