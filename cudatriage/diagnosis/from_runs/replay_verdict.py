"""Judges the replay of a bad step, and adds what it found to the first run's finding."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cudatriage.facts.run_facts import Process
from cudatriage.probe.protocol.late_nan import Replay
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.probe.protocol.records import Finding

_OF_THE_SAMPLE = ("sample", "sample_path", "underlying_sample", "batch", "dataset", "source")
_WHY_UNKNOWN = {
    "indirect": "the job makes its own tensors or keeps them for later steps, and this NaN could "
    "not be tied to one sample",
    "no-batch": "no tensor from a loader has a part in it",
    "no-control": "no earlier batch passed on the same weights",
    "other-step": "it came at a step that the first run passed",
}


def judged(
    crash: Finding | None, processes: Sequence[Process]
) -> tuple[Finding | None, Replay | None]:
    """Gives the fullest finding, and the outcome. That is None if the step was never reached."""
    failures = [(p.finding, p.finding.pinpoint.replay) for p in processes if p.finding]
    # A NaN reaches all ranks on one step, and only one of them can trace it.
    failures.sort(key=lambda pair: not _is_traced(pair[0].pinpoint))
    found, replay = next(iter(failures), (None, None))
    if found is None or replay is None:
        passes = [p.halt.replay for p in processes if p.halt and p.halt.replay]
        replay = min(passes, key=lambda each: each.is_exact, default=None)
        if replay is not None and replay.is_exact:
            replay = dataclasses.replace(replay, verdict="not-repeated")
        return crash and _with(crash, replay=replay), replay
    if not is_same_failure(replay):
        return crash and _with(crash, replay=replay), replay
    replay = _with_verdict(replay, found, crash)
    if replay.verdict == "divergence":
        found = _with(found, **dict.fromkeys(_OF_THE_SAMPLE))
        if outlier := crash and crash.pinpoint.bad_step and crash.pinpoint.bad_step.outlier:
            replay = dataclasses.replace(replay, verdict="data", began_at=outlier.step)
            found = _with(found, sample=outlier.sample)
    if replay.failed_step != replay.step and replay.failed_in != "update":
        found = _undated(found)
    # The replay's own history counts other steps.
    whole = _merged(crash, found) if crash else _with(found, history=(), bad_step=None)
    return _with(whole, replay=replay), replay


def is_same_failure(replay: Replay) -> bool:
    """Whether what failed in the replay can stand for what failed in the first run."""
    if replay.failed_step is None:
        return False
    if replay.failed_in == "update":  # which shows only in the step after it
        return replay.step - 1 <= replay.failed_step <= replay.step
    return replay.failed_step == replay.step or replay.weights != "own"


def _with_verdict(replay: Replay, found: Finding, crash: Finding | None) -> Replay:
    pin = found.pinpoint
    if replay.failed_in == "update":
        return replay
    is_in_data = pin.arrived_bad or found.facts.origin_in is not None
    is_weightless = is_in_data or found.facts.origin_through_weights is False
    is_on_time = replay.failed_step == replay.step
    has_climbed = crash and _had_climbed(crash.pinpoint) and replay.weights != "own"
    # A batch that once passed fails on these weights, unless the job had kept it for later.
    has_spread = not is_on_time and replay.is_direct
    if not is_weightless and (has_climbed or has_spread):
        return dataclasses.replace(replay, verdict="divergence")
    suspects = crash.pinpoint.bad_step.samples if crash and crash.pinpoint.bad_step else ()
    why: Any = None
    if not (is_in_data or found.facts.origin_from_batch):
        why = "no-batch" if replay.is_direct else "indirect"
    elif not replay.is_direct and pin.sample is None:
        why = "indirect"
    elif not is_on_time and (replay.is_direct or pin.sample not in suspects):
        why = "other-step"
    # Generated data passes through Python, where the trace loses sight of the weights' part in it.
    elif not (replay.steps_passed or is_in_data or (is_weightless and replay.is_direct)):
        why = "no-control"
    return dataclasses.replace(replay, verdict=None if why else "data", why_unknown=why)


def _undated(found: Finding) -> Finding:
    """The first run passed the step on which the replay failed."""
    pin = found.pinpoint
    chain = tuple(dataclasses.replace(link, step=None) for link in pin.chain)
    origin = pin.origin and dataclasses.replace(pin.origin, step=None)
    return _with(found, origin=origin, chain=chain, step=pin.replay and pin.replay.step)


def _had_climbed(pin: Pinpoint) -> bool:
    starts = (each.diverged_at for each in pin.history if each.name == "loss")
    return any(at is not None and pin.bad_step and at < pin.bad_step.step for at in starts)


def _is_traced(pin: Pinpoint) -> bool:
    return bool(pin.origin or pin.arrived_bad)


def _merged(crash: Finding, found: Finding) -> Finding:
    """The crash is the first run's. The way there is the replay's."""
    pin, replay = found.pinpoint, found.pinpoint.replay
    way = {name: getattr(pin, name) for name in (*_OF_THE_SAMPLE, "origin", "chain", "arrived_bad")}
    has_poisoned = replay is not None and replay.failed_in != "op"
    facts = dataclasses.replace(
        found.facts,
        bad_weight=crash.facts.bad_weight,
        poisoned_at=pin.step if has_poisoned else crash.facts.poisoned_at,
        followed_weights=crash.facts.followed_weights,
        from_copy=crash.facts.from_copy,
    )
    return dataclasses.replace(_with(crash, **way, rank=pin.rank), facts=facts)


def _with(finding: Finding, **changes: object) -> Finding:
    pinpoint = dataclasses.replace(finding.pinpoint, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(finding, pinpoint=pinpoint)


def in_words(replay: Replay | None) -> str:
    """One sentence for what the replay showed."""
    if replay is None:
        return "The job ended before it had been given the saved step, so the replay shows nothing."
    step = f"Step {replay.step}"
    weights = {
        "kept": "its own weights",
        "earlier": "weights from a few steps before it",
        "own": "the weights that the job starts with",
    }[replay.weights]
    if replay.began_at is not None:
        return f"A huge value in the batch of step {replay.began_at} threw the weights off."
    if replay.verdict == "data":
        passed = (
            f", on which the {replay.steps_passed} before it pass" if replay.steps_passed else ""
        )
        return f"It comes with one batch. {step} fails again with {weights}{passed}."
    if replay.verdict == "divergence":
        if replay.failed_step == replay.step or not replay.is_direct:
            return (
                f"Training diverged. {step} fails again, on weights that had made the loss climb."
            )
        return f"Training diverged. With step {replay.step}'s weights, earlier batches fail too."
    if replay.verdict == "not-repeated":
        return (
            f"{step} passes with its own weights, batch and random state. Suspect the GPU, or "
            "state that is not replayed: buffers, frozen weights or the step's number."
        )
    if is_same_failure(replay):
        if replay.failed_in == "update":
            return f"The update of step {replay.failed_step} ruins the weights again."
        why = f": {_WHY_UNKNOWN[replay.why_unknown]}" if replay.why_unknown else ""
        return f"The NaN comes again with {weights}. Whether the data is at fault is unknown{why}."
    if replay.failed_in is not None:
        return f"With {weights} the job fails at another step, so the cause is still unknown."
    if replay.carried_at and replay.weights == "kept":
        return (
            f"{step} passes, but {replay.carried_at} uses a value that changes with each step, and "
            "the replay starts it afresh. Check what that value had become."
        )
    data = "its batch" if replay.is_direct else "the data that the job had made or kept for it"
    missing = data if replay.weights == "kept" else "the weights that it had"
    return f"{step} passes, but the replay could not restore {missing}, so the cause is unknown."
