"""Holds a rerun against the log of the crash that it was meant to reproduce."""

import dataclasses
import re
from collections.abc import Callable

from cudatriage.diagnosis.causes.cause_facts import facts_of, short_place
from cudatriage.diagnosis.causes.expressions import evaluate
from cudatriage.diagnosis.database import Database, Signature
from cudatriage.diagnosis.from_logs.next_step import LATE_STEP
from cudatriage.diagnosis.from_runs.crashes import Crash
from cudatriage.diagnosis.from_runs.outcome import changes
from cudatriage.facts.log_facts import find
from cudatriage.facts.run_facts import AttemptResult
from cudatriage.report import Event, NextStep, Report

HOW_TO_RESUME = (
    "With --resume, a Hugging Face Trainer or Lightning job starts from its last checkpoint. "
    "Any other job needs its own option for that."
)
INDEXING = {"index-select", "gather-scatter", "tensor-index"}
# A log's family follows the kernel and a rerun's follows the public op, so these can be one crash.
COULD_BE = {
    "compiled-index": INDEXING | {"class-target"},
    "gather-scatter": INDEXING,
    "tensor-index": INDEXING,
}
NAMES_NO_KERNEL = ("assert-unknown", "illegal-access", "other-cuda-error", "collective-timeout")
_COMPILED = re.compile(r"(?i)inductor|_dynamo|torch_compile|cuda_?graph|graph\w*\.replay\(")
# By the option that undoes it: a change that a rerun makes, and the fault that it can hide.
_HIDES = {
    "--keep-compile": "had torch.compile and CUDA graphs off, which hides a fault of theirs",
    "--no-blocking": "had blocking launches, which hide a race between streams",
}


def lateness(original: Report) -> str | None:
    """Advice to give before the rerun, where the log shows a crash that took long to reach."""
    steps = [s.points[-1][0] for s in original.metrics if s.axis == "step" and s.points]
    if not original.events or max(steps, default=0) < LATE_STEP:
        return None
    return (
        f"The crash in the log came after step {max(steps):,}. If the cause may be in the data, "
        f"`cudatriage scan` is quicker. {HOW_TO_RESUME}"
    )


def not_resumed(own_option: str | None) -> str:
    way = (
        f"Its script has `{own_option}`: add that" if own_option else "Add its own option for that"
    )
    return (
        "--resume found no checkpoint of a Trainer or of Lightning, so the job began as it usually "
        f"does. {way} to the command."
    )


def compared(
    report: Report,
    original: Report,
    failure: Crash | None,
    attempt: AttemptResult,
    rerun_with: Callable[[str], str],
    database: Database,
) -> Report:
    """Adds to the report whether the crash of the `original` log came back."""
    if not original.events:
        warning = "The log given with --log shows no crash, so there was nothing to compare with."
        return dataclasses.replace(report, warnings=(*report.warnings, warning))
    if failure is None:
        return _not_reproduced(report, original, attempt, rerun_with)
    was, now = original.events[0].family, failure.family
    if was == now or now in COULD_BE.get(was, ()):
        return _same_kind(report, original, _same_kernel(original.events[0], failure, database))
    if was in NAMES_NO_KERNEL and now not in ("segfault", "out-of-memory"):
        note = f"The log's failure ({was}) names no kernel. This one ({now}) could have caused it."
        return dataclasses.replace(report, notes=(note, *report.notes))
    warning = (
        f"This is a different failure from the one in the log ({now}, not {was}), and it may be "
        f"the rerun's doing. {_differences(attempt, original, report)}"
    )
    return dataclasses.replace(report, warnings=(warning, *report.warnings))


def _same_kernel(was: Event, crash: Crash, database: Database) -> bool | None:
    """Whether the op runs the log's kernel, or None where the log does not say enough."""
    now = crash.report.events[0]
    if crash.finding is None:
        return (was.signature, was.file) == (now.signature, now.file) or None
    facts, signature = facts_of(crash.finding, audited=False), database.get(was.signature or "")
    if was.family != now.family or signature is None or facts.op.rstrip("_") not in _ops(signature):
        return None
    for pattern, condition in signature.kernels.items():
        if find(pattern, f"{was.file or ''}: {was.kernel or ''}"):
            return bool(evaluate(condition, facts))
    return None if signature.kernels else True


def _ops(signature: Signature) -> tuple[str, ...]:
    by_subscript = ("__getitem", "__setitem") if signature.family == "tensor-index" else ()
    return (*(op.rstrip("_") for op in signature.ops), *by_subscript)


def _same_kind(report: Report, original: Report, same_kernel: bool | None) -> Report:
    was, now = original.traceback.user_frame, report.traceback.user_frame
    family = original.events[0].family
    if (
        was
        and now
        and original.traceback.misleading is False
        and short_place(was) != short_place(now)
    ):
        warning = (
            f"The same kind of failure as in the log came back ({family}), but at "
            f"{short_place(now)} and not at {short_place(was)}. Unless the file has changed, it is "
            "a different one."
        )
        return dataclasses.replace(report, warnings=(warning, *report.warnings))
    if same_kernel is False:
        warning = (
            f"This failure is of the log's kind ({family}), but its op runs another kernel than "
            f"the log's, in {original.events[0].file}. The log's crash may still lie ahead."
        )
        return dataclasses.replace(report, warnings=(warning, *report.warnings))
    note = f"The same failure as in the log came back ({family})."
    if same_kernel is None:
        note = f"This failure is of the log's kind ({family}), and may or may not be the same one."
    return dataclasses.replace(report, notes=(note, *report.notes))


def _not_reproduced(
    report: Report, original: Report, attempt: AttemptResult, rerun_with: Callable[[str], str]
) -> Report:
    family = original.events[0].family
    verdict = f"The failure in the log ({family}) did not come back. {report.verdict}"
    if attempt.gpu_unused or not any(process.checking for process in attempt.workers):
        return dataclasses.replace(report, verdict=verdict)
    ran_to_end = report.attempts[0].outcome == "finished"
    return dataclasses.replace(
        report,
        verdict=verdict,
        next_step=_what_to_try(original, attempt, rerun_with) if ran_to_end else report.next_step,
        notes=(_differences(attempt, original, report), *report.notes),
    )


def _what_to_try(
    original: Report, attempt: AttemptResult, rerun_with: Callable[[str], str]
) -> NextStep:
    """Names the changes of ours that can hide such a crash, and puts the likeliest one back.

    What the attempt had put back already stays so, or two reruns would each advise the other.
    """
    family, conditions = original.events[0].family, attempt.conditions
    was_compiled = family == "compiled-index" or any(
        _COMPILED.search(f"{frame.file} {frame.code}") for frame in original.traceback.frames
    )
    if not attempt.on_gpu and not (family == "compiled-index" and conditions.eager):
        text = (
            "The CPU runs none of the GPU's kernels, rounds differently and draws other random "
            "numbers. Rerun on the GPU."
        )
        return NextStep(text, rerun_with("--device cuda"))
    is_on = {"--keep-compile": conditions.eager, "--no-blocking": conditions.blocking}
    suspects = ["--no-blocking", "--keep-compile"] if family in NAMES_NO_KERNEL else []
    suspects = ["--keep-compile", "--no-blocking"] if was_compiled else suspects
    put_back = [option for option, changed in is_on.items() if not changed]
    if suspects := [option for option in suspects if is_on[option]]:
        first, *others = suspects
        text = "The crash was in compiled code or a CUDA graph. " if was_compiled else ""
        text += f"The rerun {_HIDES[first]}. "
        text += "".join(f"It also {_HIDES[other]} (add {other} next). " for other in others)
        text += f"If the crash returns with {first}, that change hid it:"
        return NextStep(text, rerun_with(" ".join([*put_back, first])))
    text = (
        "The crash may depend on the order of the data or on the weights reached. Resume from the "
        "crashed run's last checkpoint, or try another seed."
    )
    seed = f"--seed {((conditions.seed or 0) + 1000) % 2**32}"
    return NextStep(text, rerun_with(" ".join([*put_back, seed])))


def _differences(attempt: AttemptResult, original: Report, report: Report) -> str:
    found = [*([] if attempt.on_gpu else ["It ran on the CPU."]), *changes(attempt)]
    for name, was in original.environment.items():
        now = report.environment.get(name)
        # A log may give only the start of a version: 2.1 fits 2.1.2, but not 2.13.
        if now is not None and not re.match(rf"{re.escape(was)}(?!\d)", now):
            found.append(f"It had {name} {now}, not {was}.")
    return f"What differed from the original run: {' '.join(found) or 'Only the checks.'}"
