"""What a rerun would cost after a late crash, and the quicker ways to the answer."""

from cudatriage import shell
from cudatriage.facts.log_facts import LogFacts
from cudatriage.report import Event, NextStep

LATE_SECONDS, LATE_STEP = 600, 2000
_IN_THE_DATA = ("label-range", "vocab-mismatch", "sequence-too-long", "bad-data")


def quicker_step(log: LogFacts, event: Event, command: tuple[str, ...]) -> NextStep | None:
    """None where the crash came early, or no way is quicker than a plain rerun."""
    step, seconds = log.progress and log.progress.step, log.seconds_run or 0
    if seconds < LATE_SECONDS and (seconds or (step or 0) < LATE_STEP):
        return None
    time = f"{seconds / 3600:.1f} hours" if seconds >= 5400 else f"{seconds // 60} minutes"
    reached = [f"at step {step:,}"] * bool(step) + [f"after at least {time}"] * bool(seconds)
    cost = f"The job died {', '.join(reached)}, and a plain rerun would take as long again."
    resume = (
        f"start from a checkpoint such as {log.checkpoint}. `cudatriage run --resume` does that "
        "for a Hugging Face Trainer or Lightning job. For another, add its own option."
    )
    if any(cause.id in _IN_THE_DATA for cause in event.causes[:2]):
        otherwise = f" If that finds nothing, {resume}" if log.checkpoint else ""
        text = f"{cost} Check all of the data first, without training.{otherwise}"
        return NextStep(text, shell.join(("cudatriage", "scan", "--", *command)))
    if log.checkpoint is None:
        return None
    text = f"{cost} To save time, {resume}"
    return NextStep(text, shell.join(("cudatriage", "run", "--resume", "--", *command)))
