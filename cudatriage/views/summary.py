"""The answer that every view leads with: verdict, where, what, when and the next step."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from cudatriage.probe.protocol.pinpoint import Frame, Pinpoint, SampleSource, Series, format_number
from cudatriage.report import Audit, Cause, Event, NextStep, Report
from cudatriage.views import data_facts, phrases
from cudatriage.views.phrases import (
    Aside,
    Code,
    Entry,
    Phrase,
    Place,
    code,
    entries,
    phrase,
)
from cudatriage.wording import counted, listed

MOST_NAMED_EVENTS = 3


def headline(report: Report) -> str:
    """The first sentence of every view: the outcome of `fix`, or else the verdict."""
    return report.fix.summary if report.fix else verdict(report)


def verdict(report: Report) -> str:
    if report.verdict:
        return report.verdict
    return phrases.event_name(report.events[0]) if report.events else "No crash was found."


def next_step(report: Report) -> NextStep | None:
    fix = next((cause.fix for cause in causes(report)), None)
    return report.next_step or (NextStep(fix, gives_fix=True) if fix else None)


def leading_cause(report: Report) -> Cause | None:
    """The likeliest cause, less what the verdict and the next step say already."""
    cause, step = next(iter(causes(report)), None), next_step(report)
    if cause is None or (cause.fix and step and not step.gives_fix and step.text != cause.fix):
        return cause
    return None if cause.in_verdict else dataclasses.replace(cause, fix=None)


def fresh_evidence(cause: Cause) -> list[str]:
    """What speaks for a cause, less what only repeats the pinpoint or the verdict."""
    return [text for at, text in enumerate(cause.evidence) if at not in cause.restating]


def causes(report: Report) -> tuple[Cause, ...]:
    return report.events[0].causes if report.events else ()


def cause_to_mend(report: Report) -> Cause | None:
    """The cause that the next step is about, which is a later one if `fix` got past the first."""
    return (report.fix and report.fix.next_cause) or next(iter(causes(report)), None)


class StepHeading(NamedTuple):
    title: str
    standing: Literal["held", "open", "untried"]  # only a change that held may look like success


def step_heading(report: Report) -> StepHeading:
    cause, step = cause_to_mend(report), next_step(report)
    if held(report):
        return StepHeading("Next step", "held")
    if cause and cause.open_question and step and step.gives_fix:
        return StepHeading("For you to decide", "open")
    if report.fix:
        return StepHeading("Left to you", "open")
    return StepHeading("Next step", "untried")


def cautions(report: Report) -> tuple[str, ...]:
    """What limits the answer, and so must be read with it."""
    if report.pinpoint and report.pinpoint.inferred:
        has_value = report.pinpoint.value is not None
        return (phrases.INFERRED if has_value else phrases.ONLY_THE_LINE, *report.warnings)
    return report.warnings


def metrics(report: Report) -> tuple[Series, ...]:
    """The probe's own readings come before those that the job printed."""
    probed = report.pinpoint.history if report.pinpoint else ()
    names = {series.name for series in probed}
    printed = (series for series in report.metrics if series.name not in names)
    return tuple(series for series in (*probed, *printed) if series.points)


def site(report: Report) -> Frame | None:
    return (report.pinpoint and report.pinpoint.site) or report.traceback.user_frame


def bystander(report: Report) -> str | None:
    """Why the line of `site` is not the guilty one, where it is not."""
    if not report.traceback.misleading or (report.pinpoint and report.pinpoint.site):
        return None
    return report.traceback.reason or "The error only surfaced there: the fault came earlier."


def facts(report: Report) -> list[Entry]:
    frame, doubt = site(report), bystander(report)
    mark = Aside("(only a bystander)") if doubt else None
    where = phrase(phrases.place(frame), code(frame.code), mark) if frame else ()
    return entries({"where": where, "trace": doubt}) + observations(report)


def observations(report: Report) -> list[Entry]:
    """The facts that follow the line of code."""
    found, audit = report.pinpoint, report.audit
    own = (
        _pinpoint_facts(found) if found else _event_facts(report.events[0]) if report.events else []
    )
    further = {
        "loss": _divergence(metrics(report)),
        **(_before_the_nan(found) if found else {}),
        "ranks": _rank_order(report),
        "also": _named([each for each in report.events[1:] if each.role != "after-effect"]),
        "then": _after_effects(report),
        "audit": _audit(audit) if audit and report.source != "scan" else None,
    }
    return own + entries(further)


def _pinpoint_facts(pinpoint: Pinpoint) -> list[Entry]:
    source = pinpoint.source or SampleSource()
    return entries(
        {
            "inside": library_line(pinpoint.library_site),
            "module": code(pinpoint.module),
            "what": phrase(code(element(pinpoint)), _tensor(pinpoint)),
            "when": _when(pinpoint, source),
            "file": data_facts.files(source),
            "cell": phrase(*data_facts.cell(source), data_facts.cells_like_it(source)),
            "row": data_facts.row(source),
            "text": data_facts.text(source),
            "origin": origin(pinpoint),
            "values": data_facts.values(pinpoint.census),
            "limit": data_facts.limit(pinpoint),
        }
    )


def library_line(frame: Frame | None) -> Phrase:
    return phrase(phrases.library_place(frame), code(frame.code)) if frame else ()


def element(pinpoint: Pinpoint) -> str | None:
    """Such as "labels[3] = -1"."""
    name = pinpoint.variable or pinpoint.argument or "tensor"
    if pinpoint.value is None:
        return pinpoint.variable or pinpoint.argument
    index = phrases.bracketed(pinpoint.index) if pinpoint.index else ""
    return f"{name}{index} = {format_number(pinpoint.value)}"


def _tensor(pinpoint: Pinpoint) -> Aside | None:
    shape, bad = pinpoint.shape, pinpoint.bad_count
    kind = phrase(pinpoint.dtype, None if shape is None else f"shape {phrases.bracketed(shape)}")
    share = None
    if bad:
        total = math.prod(shape) if shape else 0
        of_total = f" of {total:,}" if bad <= total < 2**64 else ""
        share = f"{bad:,}{of_total} {'is' if bad == 1 else 'are'} bad"
    text = "; ".join(phrase(", ".join(kind), share))
    return Aside(f"({text})") if text else None


def _when(pinpoint: Pinpoint, source: SampleSource) -> Phrase:
    step, overall = pinpoint.step, pinpoint.global_step
    parts = []
    if step is not None and overall not in (None, step):
        parts.append(f"step {step} of this run (global step {overall})")
    elif step is not None or overall is not None:
        parts.append(f"step {overall if step is None else step}")
    if pinpoint.rank is not None:
        parts.append(f"rank {pinpoint.rank}")
    loader = f" of {source.loader}" if source.loader else ""
    if pinpoint.sample is not None:
        beneath = pinpoint.underlying_sample
        subset = "" if beneath is None else f" (sample {beneath} beneath the Subset)"
        parts.append(f"{'' if loader else 'dataset '}sample {pinpoint.sample}{loader}{subset}")
    elif pinpoint.batch:
        parts.append(f"in the batch of samples {listed(pinpoint.batch, 16)}{loader}")
    elif loader:
        parts.append(f"in a batch{loader}")
    return phrase(
        ", ".join([*parts, *data_facts.moment(source)]),
        None if source.files else Place(pinpoint.sample_path or ""),
        Aside("(a reordered copy: that is not the row's number in your data)")
        if source.is_copy
        else None,
        Aside("(only in some fetches: a transform is random)") if source.is_random else None,
    )


def origin(pinpoint: Pinpoint) -> Phrase:
    if link := pinpoint.origin:
        inner, did = link.library_site, Aside(phrases.change(link, pinpoint.step))
        module = None if link.module is None else Aside(f"in `{link.module}`")
        if inner is None:
            return phrase(phrases.place(link), Code(link.code or link.op), did, module)
        caller = () if inner.file == link.file else (Aside("called from"), phrases.place(link))
        return phrase(*library_line(inner), did, module, *caller)
    source = pinpoint.source or SampleSource()
    if source.file_holds_value:  # so no line made it bad
        return ()
    cut_short = Aside("(the search ran out of time)") if source.timed_out else None
    if source.cell is None:
        return phrase(*_delivery(pinpoint), cut_short) if pinpoint.arrived_bad else ()
    return phrase("It was made from that cell, by a line that was not found.", cut_short)


def _delivery(pinpoint: Pinpoint) -> Phrase:
    """Where the trail of a value ends that has neither an origin nor a record."""
    added_by, dataset = pinpoint.source and pinpoint.source.added_by, pinpoint.dataset
    if added_by == "collate":
        return ("The collate function added it: no sample holds it.",)
    if dataset is None:
        return ("The loader delivered it already bad.",)
    where = phrases.place(dataset) if dataset.is_users else None
    if added_by == "dataset":
        return phrase(where, Aside(f"`{dataset.name}` returned it already bad"))
    return phrase(where, Aside(f"the loader of `{dataset.name}` delivered it already bad"))


def _event_facts(event: Event) -> list[Entry]:
    what = phrase(*failure(event), _printed(event))
    return entries({"what": what, "means": event.meaning, "element": event.position})


def failure(event: Event) -> Phrase:
    """The assertion, or the error's own words."""
    return phrase(phrases.place(event), code(event.condition or event.message))


def _printed(event: Event) -> Aside | None:
    times = f"{event.count:,} times" if event.count > 1 else None
    where = f"on {phrases.numbered('rank', event.ranks)}" if event.ranks else None
    if not (event.condition or times or where):
        return None
    return Aside(
        f"({' '.join(phrase('assertion failed' if event.condition else 'seen', times, where))})"
    )


def _before_the_nan(pinpoint: Pinpoint) -> dict[str, str]:
    def place(step: int, samples: tuple[int, ...]) -> str:
        among = f", among samples {listed(samples, 16)}" if samples else ""
        return f"at step {step}{among if pinpoint.sample is None else ''}"

    bad, names, found = pinpoint.bad_step, {"largest_grad": "gradient"}, {}
    if bad and (jump := bad.jump):
        rise = f"from at most {jump.before:.3g} to {jump.after:.3g}"
        text = f"the {names.get(jump.name, jump.name)} rose {rise} {place(jump.step, jump.samples)}"
        found["jump"] = text
    if bad and bad.seen_in != "op":
        name = names.get(bad.seen_in, bad.seen_in)
        found["first"] = f"the {name} was not finite {place(bad.step, bad.samples)}"
    return found


def _divergence(histories: tuple[Series, ...]) -> Phrase:
    loss = next((series for series in histories if series.name == "loss"), None)
    if loss is None or loss.diverged_at is None:
        return ()
    before = [value for step, value in loss.points if step < loss.diverged_at]
    last_step, last = loss.points[-1]
    start = f"was {format_number(before[-1])}, then " if before else ""
    if last_step == loss.diverged_at:
        return (f"{start}{format_number(last)} at {loss.axis} {last_step}",)
    end = f"was {format_number(last)} at {loss.axis} {last_step}"
    return (f"{start}diverged at {loss.axis} {loss.diverged_at}, and {end}",)


RANK_STATES = {
    "root": "failed first",
    "failed": "failed too",
    "after-effect": "stopped as a result",
    "running": "still running",
    "finished": "finished",
    "silent": "never reported",
}


def _rank_order(report: Report) -> Phrase:
    if len(report.ranks) < 2:
        return ()
    parts = []
    for state, words in RANK_STATES.items():
        if group := [rank for rank in report.ranks if rank.state == state]:
            host = f" on {group[0].host}" if state == "root" and group[0].host else ""
            who = phrases.numbered("rank", [rank.rank for rank in group])
            parts.append(f"{who}{host} {words}")
    return ("; ".join(parts),)


def _named(events: list[Event]) -> Phrase:
    names = list(dict.fromkeys(phrases.event_name(event).rstrip(".") for event in events))
    left = len(names) - MOST_NAMED_EVENTS
    return phrase("; ".join(names[:MOST_NAMED_EVENTS]) + (f"; {left:,} more" if left > 0 else ""))


def _after_effects(report: Report) -> Phrase:
    # "device-side assert triggered" follows every assertion, and adds nothing to one.
    later = [event for event in report.events[1:] if event.family != "assert-unknown"]
    names = _named([event for event in later if event.role == "after-effect"])
    return (*names, Aside("(only after-effects)")) if names else ()


def _audit(audit: Audit) -> Phrase:
    total = f" of {audit.dataset_size:,}" if audit.dataset_size else ""
    text = audit.summary or (
        f"{counted(audit.violations, 'bad element')} in {len(audit.samples):,}{total} samples."
    )
    return phrase(text, None if audit.complete else Aside("(incomplete: there may be more)"))


# What came of `fix`


def held(report: Report) -> bool:
    return report.fix is not None and report.fix.outcome == "held"


def trials(report: Report, most: int) -> list[Entry]:
    """The evidence for what `fix` did, and why each other change was not kept."""
    if (fix := report.fix) is None:
        return []
    groups: dict[str, list[str | Phrase]] = {
        "trial": [each.why for each in fix.changes if each.kept],
        "effect": list(fix.effects),
        "not kept": list(_not_kept(report)),
        "beware": list(fix.consequences),
        "next fault": [fix.next_cause.summary] if fix.next_cause else [],
    }
    return entries({k: phrases.first([*dict.fromkeys(rows)], most) for k, rows in groups.items()})


def _not_kept(report: Report) -> Iterator[Phrase]:
    """A change that only waits for the user's answer is in the next step already."""
    cause = cause_to_mend(report)
    waiting = cause.changes if cause and cause.open_question else ()
    for each in report.fix.changes if report.fix else ():
        if not each.kept and (each.change.objections or each.change not in waiting):
            yield f"{each.change.text}.", Aside(each.why)


def diff_lines(patch: str | None, most: int) -> list[tuple[str, str]]:
    """Each line of a diff, after its kind: "added", "removed", "heading" or "context"."""
    lines = phrases.first((patch or "").splitlines(), most)
    return [(_kind_of_line(line), line) for line in lines]


def _kind_of_line(line: str) -> str:
    if line.startswith(("--- a/", "+++ b/", "@@")):
        return "heading"
    return {"+": "added", "-": "removed"}.get(line[:1], "context")
