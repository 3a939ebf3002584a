"""Judges the trial of a change, and says in numbers what the change did."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cudatriage.diagnosis.fixes.spoiled_training import CheckCensus, counted_checks, harms
from cudatriage.diagnosis.from_runs.scan_report import has_checked
from cudatriage.probe.protocol.pinpoint import Frame, Pinpoint
from cudatriage.report import ProposedChange, Report


class TrialVerdict(NamedTuple):
    # "unproven": nothing failed, but the trial did not show the step that failed to pass.
    result: Literal["held", "rejected", "next-fault", "unproven"]
    why: str


def judge_scan(change: ProposedChange, before: Pinpoint, trial: Report) -> TrialVerdict:
    """Judge a scan of the job under the change. `before` is the fault that it was to mend."""
    if failure := _failure(change, before, trial):
        return failure
    audit, attempt = trial.audit, trial.attempts[0]
    assert audit is not None
    if attempt.outcome not in ("finished", "scanned"):
        return TrialVerdict(
            "rejected", f"The job then did not finish. {attempt.detail or ''}".strip()
        )
    # With no loader to cut short, a scan is the whole job.
    if not audit.loaders and not audit.left_out and attempt.processes_probed:
        if not audit.real_weights:
            return TrialVerdict("unproven", "The job then ran to its end, without its weights.")
        return TrialVerdict("held", "The whole job then ran to its end, with every op checked.")
    if audit.left_out or not has_checked(audit):
        left_out = audit.left_out[0] if audit.left_out else "data that no loader delivers"
        return TrialVerdict("rejected", f"Nothing failed, but the scan left out {left_out}.")
    counted = counted_checks(audit.loaders)
    if harm := next(iter([*harms(counted), *_side_effects(change, before, trial)]), None):
        return TrialVerdict("rejected", f"It ends the crash, but would spoil training. {harm}")
    if change.kind in ("add-shift", "drop-shift") and not _is_compared(before, trial):
        why = "Nothing failed, but the labels could not be counted both before and after."
        return TrialVerdict("rejected", why)
    samples = sum(loader.checked or 0 for loader in audit.loaders)
    checks = (check for loader in audit.loaders for check in loader.checks)
    is_covered = any(check.exact and _is_at(check.op, check.site, before) for check in checks)
    why = f"A scan of all {samples:,} samples was then clean."
    return TrialVerdict("held" if is_covered and audit.real_weights else "unproven", why)


def judge_run(change: ProposedChange, before: Pinpoint, trial: Report, why: str) -> TrialVerdict:
    """Judge a run past the step that failed, which follows a clean scan that `why` tells of."""
    if failure := _failure(change, before, trial):
        return failure
    attempt = trial.attempts[0]
    if attempt.outcome not in ("finished", "max-steps") or not attempt.processes_probed:
        return TrialVerdict(
            "rejected",
            f"The job then did not get past the step that failed. {attempt.detail or ''}".strip(),
        )
    return TrialVerdict("held", f"{why} The step that had failed passed.")


def _failure(change: ProposedChange, before: Pinpoint, trial: Report) -> TrialVerdict | None:
    after = trial.pinpoint
    if after is None:
        is_bad = trial.events or (trial.audit and trial.audit.groups)
        return TrialVerdict("rejected", f"The job then failed. {trial.verdict}") if is_bad else None
    if _is_at(after.op, after.site, before):
        if (after.value, after.limit) == (before.value, before.limit):
            return TrialVerdict("rejected", "The job failed just as before.")
        if before.census and before.census.is_whole and after.limit != before.limit:
            highest = max(split.max or 0 for split in (before.census, *before.census.splits))
            if (
                isinstance(after.value, int)
                and after.value > highest
                and not _is_new_split(before, after)
            ):
                return TrialVerdict(
                    "rejected", f"The bad value moved with the limit, to {after.value}."
                )
    return TrialVerdict(
        "next-fault", f"That fault was gone, and another lay behind it. {trial.events[0].title}"
    )


def _is_new_split(before: Pinpoint, after: Pinpoint) -> bool:
    """Whether the second fault is in data that the first census did not read."""
    return bool(before.census and after.census and before.census.size != after.census.size)


def _is_at(op: str | None, site: Frame | None, fault: Pinpoint) -> bool:
    """An edit may add a line or take one away, so lines are compared by their place roughly."""
    if site is None or fault.site is None or site.file != fault.site.file:
        return False
    is_same_line = site.code == fault.site.code or site.line == fault.site.line
    return is_same_line and (op == fault.op or {op, fault.op} == {"index_put", "__setitem__"})


def _at_the_fault(before: Pinpoint, trial: Report) -> list[CheckCensus]:
    counted = counted_checks(trial.audit.loaders if trial.audit else ())
    return [each for each in counted if _is_at(each.check.op, each.check.site, before)]


def keeps_values(change: ProposedChange) -> bool:
    """Whether the op should get as many different indices under the change as it did before."""
    return change.kind not in ("truncate", "nearest", "use-logits")


def _is_compared(before: Pinpoint, trial: Report) -> bool:
    """Whether the values at the failing op were counted in full, both before and in the trial."""
    return bool(before.census and before.census.is_whole and _at_the_fault(before, trial))


def _side_effects(change: ProposedChange, before: Pinpoint, trial: Report) -> Iterator[str]:
    """Compare the values under the change with those before it."""
    old, now = before.census, _at_the_fault(before, trial)
    loaders = trial.audit.loaders if trial.audit else ()
    if change.kind == "add-shift" and len({each.dataset for each in loaders if each.checks}) > 1:
        yield "Another split has a dataset class of its own, which the shift would not reach."
    if change.kind == "drop-shift":
        fields = {field for each in now for field in each.check.fields}
        alike = (
            each for each in counted_checks(loaders) if not now or fields & set(each.check.fields)
        )
        for shift in (shift for each in alike for shift in each.census.shifts or ()):
            if shift.amount == change.value:
                yield f"Line {shift.line} would still shift the same labels."
    if old is None or old.size is None or not now:
        return
    same_data = [each.census for each in now if each.census.size == old.size]
    if not same_data:
        yield f"The data had {old.size:,} samples, and no longer does."
    if not (old.is_whole and keeps_values(change)):
        return
    # The census counts no padding.
    kept = (old.distinct or 0) - (change.kind == "ignore-value" and old.bad_samples > 0)
    # Of very many values, a scan keeps only the ends, so those are compared instead.
    span = None if change.kind == "ignore-value" else (old.max or 0) - (old.min or 0)
    for new in same_data:
        new_span = (new.max or 0) - (new.min or 0)
        if new.distinct == kept or (
            None in (new.distinct, old.distinct) and span in (None, new_span)
        ):
            return
    if same_data:
        yield "The op then gets other values than the change alone explains."


def effect(change: ProposedChange, before: Pinpoint, trial: Report) -> str | None:
    """Say what the op gets under the change, such as "7 classes, each with 30 samples"."""
    now = _at_the_fault(before, trial)
    if not now:
        return None
    largest = max(now, key=lambda each: each.census.read)
    census, limit = largest.census, largest.limit
    is_labels = before.op != "embedding" and before.argument in ("target", "tensor")
    counts = {each.samples for each in census.values if 0 <= each.value < limit}
    what = "classes" if is_labels else "different values"
    text = f"{census.distinct:,} {what}" if census.distinct else f"Many {what}"
    if is_labels and None not in counts and census.distinct == len(largest.values):
        fewest, most = min(filter(None, counts)), max(filter(None, counts))
        text += (
            f", each with {most:,} samples"
            if fewest == most
            else f", with {fewest:,} to {most:,} samples each"
        )
    text += f", from {census.min} to {census.max} for a limit of {limit:,}"
    text += f", in {largest.loader.name}" if len(now) > 1 else ""
    spare = limit - len({value for each in now for value in each.values if value >= 0})
    if is_labels and spare and largest.is_saturated:
        text += f"; no label reaches {spare:,} of the outputs"
    if change.kind == "ignore-value":
        ignored = sum(each.elements for each in census.values if each.value == change.value)
        return f"{text}; {ignored:,} elements of {change.value} are left out of the loss."
    if before.census and any(each.census.size == before.census.size is not None for each in now):
        text += "; no sample is dropped"
    return f"{text}."


def consequence(change: ProposedChange) -> str | None:
    """What else the user must see to, which no trial shows."""
    if change.kind in ("set-limit", "size-by-largest", "recount", "resize-embeddings"):
        return "A checkpoint from before this change no longer fits the layer that has grown."
    if change.kind in ("add-shift", "drop-shift"):
        return "Each class has a new number. Adapt any code that turns a prediction into a name."
    if change.kind == "ignore-value":
        return f"Your metrics still get {change.value}. Leave it out of them too."
    if change.kind == "truncate":
        return "Each long sample loses its end."
    if change.kind == "use-logits":
        return "The outputs are logits, so a threshold of 0.5 on them must become 0."
    return None
