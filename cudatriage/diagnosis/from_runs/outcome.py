"""How an attempt and each of its ranks ended, and what to try where it met no crash."""

import signal
from collections.abc import Callable, Iterable

from cudatriage.diagnosis.from_runs.crashes import Crash, fallbacks_fault
from cudatriage.facts.run_facts import AttemptResult, Ending, Process, first_to_fail
from cudatriage.probe.protocol.records import Halt
from cudatriage.report import Attempt, NextStep, Rank
from cudatriage.wording import counted

SIGKILL_STATUS = 137
NO_CRASH_SO_FAR = ", with no crash so far"
GPU_UNUSED = "It saw a GPU but never started it, and the checks stand aside for host tensors there."


def unique(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def halt_of(attempt: AttemptResult) -> Halt | None:
    return next((process.halt for process in attempt.processes if process.halt), None)


def attempt_row(attempt: AttemptResult, failure: Crash | None) -> Attempt:
    word, sentence = outcome(attempt, failure)
    ending = attempt.ending
    place = "cpu" if attempt.device == "cpu" else "device"
    return Attempt(
        kind="trace" if attempt.conditions.traced else place,
        device="cpu" if attempt.gpu_unused and failure is None else attempt.device,
        changes=changes(attempt),
        outcome=word,
        detail=sentence,
        exit_status=ending.status if ending else None,
        processes_probed=len(attempt.workers),
        seconds=ending.seconds if ending else _seconds_recorded(attempt),
        steps=attempt.steps if any(process.checking for process in attempt.workers) else None,
        seed=attempt.conditions.seed,
    )


def _seconds_recorded(attempt: AttemptResult) -> float | None:
    if not attempt.processes:
        return None
    first = min(process.started for process in attempt.processes)
    return round(max(process.last_seen for process in attempt.processes) - first, 2)


def changes(attempt: AttemptResult) -> tuple[str, ...]:
    conditions, made = attempt.conditions, []
    if conditions.blocking and attempt.device != "cpu" and not attempt.gpu_unused:
        made.append("Kernel launches were blocking.")
    if conditions.seed is not None and attempt.workers:
        made.append(f"Randomness that the job left open was pinned to seed {conditions.seed}.")
    if conditions.traced:
        made.append("Ops were traced around the failing step.")
    if conditions.mode == "scan" and not attempt.is_old:
        made.append("Each loader was cut to a few batches.")
    made += [text for process in attempt.workers for text in process.resumed]
    if (conditions.keep_going or conditions.mode == "scan") and not attempt.is_old:
        made.append("Bad values were replaced by harmless ones.")
    return unique([*made, *(change for process in attempt.workers for change in process.changes)])


def outcome(
    attempt: AttemptResult, failure: Crash | None, crash_free: bool = True
) -> tuple[str, str]:
    """Returns a word and a sentence for its end. Only with `crash_free` may they deny a crash."""
    if failure is not None:
        return "pinpoint" if failure.finding else "crash", failure.report.verdict
    fault = fallbacks_fault(attempt)
    if fault is not None:
        return "fallback-limit", f"The CPU fallback, not your code, ended this run. {fault}"
    crash_free &= attempt.conditions.mode != "scan"  # a scan replaces bad values, and goes on
    word, sentence = (
        _cut_short(attempt, crash_free)
        or _error_end(attempt, crash_free)
        or _own_end(attempt, crash_free)
    )
    return word, f"{sentence.rstrip('.')}. {GPU_UNUSED}" if _stood_aside(attempt) else sentence


def _stood_aside(attempt: AttemptResult) -> bool:
    """Whether an unused GPU left all ops unchecked. A scan says for itself what it checked."""
    is_checking = any(process.checking for process in attempt.workers)
    return attempt.gpu_unused and is_checking and attempt.conditions.mode != "scan"


def _cut_short(attempt: AttemptResult, crash_free: bool) -> tuple[str, str] | None:
    ending, halt, so_far = attempt.ending, halt_of(attempt), NO_CRASH_SO_FAR if crash_free else ""
    reason = (ending and ending.stopped_for) or (halt and halt.reason)
    if reason == "stall" and halt is not None:
        return reason, f"A thread sat in {halt.place} for {halt.seconds:g} s, so the job was ended."
    if reason == "max-steps":
        return (
            reason,
            f"The job was stopped at its limit of {counted(attempt.steps, 'step')}{so_far}.",
        )
    if reason == "scanned":
        return reason, f"The scan ended the job{_after(attempt)}."
    if reason == "timeout":
        return reason, f"The job was stopped at its time limit{_after(attempt)}{so_far}."
    if reason == "memory":
        return reason, f"The job was stopped{_after(attempt)}, as it was running out of memory."
    if reason == "no-gpu":
        return reason, "The job was stopped because it sees no GPU, and --device cuda asks for one."
    if reason == "too-old":
        return reason, "The job was stopped as it imported torch, being too old to scan."
    culprit = first_to_fail(attempt.processes)
    if ending and ending.outside_signal and ending.status and (not culprit or culprit.lost_a_peer):
        return "signal", f"The job was stopped by {ending.outside_signal}{_after(attempt)}."
    return None


def _error_end(attempt: AttemptResult, crash_free: bool) -> tuple[str, str] | None:
    ending, culprit = attempt.ending, first_to_fail(attempt.processes)
    if culprit is not None and culprit.exception is not None:
        error = culprit.exception.headline
        if culprit.died_of_device_assert:
            return "error", f"The job died of a device-side assert that no check caught: {error}"
        denial = " that is no device assert" if crash_free else ""
        return "error", f"The job failed with an error{denial}: {error}"
    if ending is not None and ending.status != 0:
        denial = ", with no device assert" if crash_free else ""
        return "error", f"The job {_exit_in_words(ending)}{_after(attempt)}{denial}."
    return None


def _own_end(attempt: AttemptResult, crash_free: bool) -> tuple[str, str]:
    ending, so_far = attempt.ending, NO_CRASH_SO_FAR if crash_free else ""
    if any(process.running for process in attempt.processes):
        return "running", f"The job is still running{_after(attempt)}{so_far}."
    if ending is None and not all(p.exited for p in attempt.workers if p.identity.parent is None):
        return "killed", f"The job was killed{_after(attempt)}, with no error of its own."
    how = f"ended on {ending.outside_signal}" if ending and ending.outside_signal else "finished"
    was_checked = any(process.checking for process in attempt.workers) and not attempt.gpu_unused
    denial = ", and no check failed" if was_checked and crash_free else ""
    if denial and any(process.resumed for process in attempt.workers):
        denial += " from its checkpoint on"
    caught = [process.host_finding for process in attempt.workers if process.host_finding]
    if denial and any(finding.facts.device_unsure for finding in caught):
        denial = ", but it caught a bad index that would be fatal on a GPU"
    return "finished", f"The job {how}{_after(attempt)}{denial}."


def _exit_in_words(ending: Ending) -> str:
    if ending.status == SIGKILL_STATUS:
        return "was killed by SIGKILL, which often means a lack of memory"
    if ending.status - 128 in set(signal.Signals):
        return f"was ended by {signal.Signals(ending.status - 128).name}"
    return f"exited with status {ending.status}"


def _after(attempt: AttemptResult) -> str:
    return f" after {counted(attempt.steps, 'step')}" if attempt.steps else ""


RESUME = "If the crash comes late, try `cudatriage scan`, or resume from the last checkpoint."
# By outcome: the advice, and the options to rerun with.
ADVICE = {
    "stall": ("Blocking launches can cause such a hang. Try without them.", "--no-blocking"),
    "fallback-limit": ("Rerun on a machine with a GPU.", "--device cuda"),
    "memory": ("Use a smaller batch, or rerun on a machine with a GPU.", "--device cuda"),
    "no-gpu": ("Check the driver and CUDA_VISIBLE_DEVICES, or use the CPU.", "--device cpu"),
    "timeout": (RESUME, None),
    "max-steps": (RESUME, None),
    "scanned": (RESUME, None),
    "too-old": ("A rerun works on an older job too.", None),
    "signal": (RESUME, None),
    "running": ("Read this folder again later.", None),
    "killed": ("Ask the scheduler why: a time limit or a lack of memory is usual.", None),
    "error": ("Fix that error, which the job's own output shows, and run again.", None),
    "finished": (
        "If this job has crashed before, give that run's log, to learn what differed.",
        "--log CRASH.log",
    ),
}


def advice(attempt: AttemptResult, outcome: str, rerun_with: Callable[[str], str]) -> NextStep:
    culprit = first_to_fail(attempt.processes)
    if outcome == "stall" and not attempt.conditions.blocking:
        return NextStep("Launches were not blocking, so the hang is the job's own: see the stacks.")
    if outcome == "error" and culprit and culprit.lost_a_peer and attempt.has_unseen_ranks:
        return NextStep(
            "This rank only lost touch with another, which did not report here. Give every node "
            "the same --run-dir, then read that folder with `cudatriage DIR`."
        )
    if outcome == "error" and any(process.used_made_up_gpu for process in attempt.workers):
        return NextStep(
            "The job's own output shows the error. It ran on the CPU with a made-up GPU, which may "
            "be the cause. If it does not fail in this way without cudatriage, rerun it on a GPU.",
            rerun_with("--device cuda"),
        )
    if _stood_aside(attempt) and outcome in ("error", "finished", "max-steps", "timeout"):
        lead = "The job's own output shows the error. " if outcome == "error" else ""
        return NextStep(
            f"{lead}If the job was meant to use the GPU, check the driver and "
            "CUDA_VISIBLE_DEVICES. To have its ops checked without the GPU, rerun it on the CPU.",
            rerun_with("--device cpu"),
        )
    text, options = ADVICE[outcome]
    if text == RESUME and attempt.is_old:
        text = "If the crash comes late, have the job resume from its last checkpoint."
    return NextStep(text, rerun_with(options) if options else None)


ORDER = ("root", "failed", "after-effect", "running", "finished", "silent")
MAX_WORLD_SIZE = 1 << 17  # a stray WORLD_SIZE must not fill the memory


def rank_table(attempt: AttemptResult, root: Process | None) -> tuple[Rank, ...]:
    """Tells what became of each rank. A job of one process has none."""
    world_size = attempt.world_size
    if world_size < 2:
        return ()
    representatives: dict[int, Process] = {}
    # A rank's loader workers and helpers share its number: the one that failed speaks for it.
    for process in sorted(attempt.workers, key=lambda p: (p is not root, p.failed_at is None)):
        if process.rank is not None and process.world_size == world_size:
            representatives.setdefault(process.rank, process)
    by_time = sorted(
        representatives.items(), key=lambda item: (item[1].failed_at or float("inf"), item[0])
    )
    ranks = [_rank_row(rank, process, root) for rank, process in by_time]
    absent = "it runs on another node, or never reported" if attempt.ending else "it never reported"
    for rank in range(min(world_size, MAX_WORLD_SIZE)):
        if rank not in representatives:
            ranks.append(Rank(rank, "silent", detail=absent))
    return tuple(sorted(ranks, key=lambda rank: ORDER.index(rank.state)))


def _rank_row(rank: int, process: Process, root: Process | None) -> Rank:
    host, error = process.identity.host, _error(process)
    if process is root:
        return Rank(rank, "root", host, error)
    if error is not None:
        aborted = not process.finding and "Aborted" in process.crash_dump.partition("\n")[0]
        follows = root is not None and not process.finding and (process.lost_a_peer or aborted)
        return Rank(rank, "after-effect" if follows else "failed", host, error)
    progress = f"after {counted(process.steps, 'step')}"
    if process.running:
        return Rank(rank, "running", host, f"last seen {progress}")
    if process.exited or process.halt:
        return Rank(rank, "finished", host, f"ended {progress}")
    if root is not None:
        return Rank(rank, "after-effect", host, f"was ended {progress}, with no error of its own")
    return Rank(rank, "failed", host, f"was killed {progress}, with no error of its own")


def _error(process: Process) -> str | None:
    if process.finding is not None:
        return process.finding.message.partition("\n")[0] or process.finding.family
    if process.exception is not None:
        return process.exception.headline
    if process.halt is not None and process.halt.reason == "stall":
        return f"stalled in {process.halt.place}"
    return process.crash_dump.strip().partition("\n")[0] or None
