"""`fix`: work out a change for a pinpointed fault, try it, and hand over what held."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from cudatriage import shell
from cudatriage.api.read_folder import save_report
from cudatriage.api.run_job import Request, rerun
from cudatriage.diagnosis.fixes import trial_verdicts
from cudatriage.diagnosis.fixes.trial_verdicts import TrialVerdict
from cudatriage.errors import TriageError
from cudatriage.patches.edited_job import CannotEdit, EditedJob
from cudatriage.patches.writers import Edit, written
from cudatriage.probe.protocol.pinpoint import Pinpoint
from cudatriage.report import Cause, Fix, NextStep, ProposedChange, Report, TriedChange
from cudatriage.runner.planning import STEPS_PAST_FAILURE, UNASKED_SECONDS
from cudatriage.runner.supervisor import BRIEF_GRACE

MOST_FAULTS = 3


class Interrupted(Exception):
    """The user ended a trial."""


class Fixer:
    """Mends one fault after another, each in a trial of the job with all the edits so far."""

    def __init__(
        self, request: Request, crash: Report, prefers_files: bool, say: Callable[[str], None]
    ) -> None:
        self._request, self._crash = request, crash
        self._prefers_files, self._say = prefers_files, say
        self.job = EditedJob.of(crash)
        self._tried: list[TriedChange] = []
        self._mended: list[tuple[ProposedChange, Pinpoint]] = []
        self._latest = crash  # the report that shows the fault in hand, or the clean scan

    def fix(self) -> Fix:
        try:
            for _ in range(MOST_FAULTS):
                if result := self._mend():
                    return result
            return self._ending("failed", f"More than {MOST_FAULTS} faults lie behind one another.")
        except Interrupted:
            return self._ending("failed", "The trial was interrupted.")

    def _mend(self) -> Fix | None:
        """Try the changes for the fault in hand. None means that one led to a further fault."""
        fault = self._latest
        if self._lacks_census(fault):
            self._say("Scanning the data, as a part of it cannot show whether a change is right.")
            scan = self._trial(self.job, "scan", None)
            fault = scan if scan.pinpoint and scan.pinpoint.census else fault
        cause, pin = next(iter(fault.events[0].causes), None), fault.pinpoint
        if pin is None or cause is None or not cause.changes or cause.open_question:
            self._tried += [_untried(change, cause) for change in (cause.changes if cause else ())]
            return self._ending("declined", _why_declined(cause), cause)
        self._tried += [_untried(change, cause) for change in cause.changes if change.objections]
        was_tried = False
        # A shift comes last, as code that reads the raw labels by itself would not follow it.
        sound = [each for each in cause.changes if not each.objections]
        for change in sorted(sound, key=lambda each: each.kind == "add-shift"):
            try:
                job = written(
                    Edit(self.job, change, pin, fault.traceback.frames, self._prefers_files)
                )
            except CannotEdit as error:
                self._tried.append(TriedChange(change, False, f"It was not tried. {error}"))
                continue
            was_tried, (verdict, trial) = True, self._try(job, change, pin)
            is_kept = verdict.result != "rejected"
            command = job.command if job.command != self.job.command else None
            self._tried.append(
                TriedChange(change, is_kept, verdict.why, job.patch(self.job), command)
            )
            if is_kept:
                self.job, self._latest = job, trial
                self._mended.append((change, pin))
                return self._held() if verdict.result == "held" else None
        if was_tried:
            return self._ending("failed", "No change that was tried held.", cause)
        return self._ending("declined", "No change could be written down safely.", cause)

    @staticmethod
    def _lacks_census(fault: Report) -> bool:
        """Whether a scan must first count the values, to choose a change or to compare with."""
        pin, cause = fault.pinpoint, next(iter(fault.events[0].causes), None)
        if not (pin and pin.dataset and cause and cause.changes) or fault.source == "scan":
            return False
        if cause.open_question:
            return pin.census is None
        is_compared = any(map(trial_verdicts.keeps_values, cause.changes))
        return is_compared and not (pin.census and pin.census.is_whole)

    def _try(
        self, job: EditedJob, change: ProposedChange, pin: Pinpoint
    ) -> tuple[TrialVerdict, Report]:
        """Scan the edited job, and train up to the crash only if the scan cannot show that step."""
        self._say(f"Trying a change, on copies of your files: {change.text}.")
        self._say("The trial skips most steps, so the job's own metrics mean nothing.")
        scan = self._trial(job, "scan", None)
        verdict = trial_verdicts.judge_scan(change, pin, scan)
        if verdict.result != "unproven":
            return verdict, scan
        if (self._crash.attempts[0].seconds or 0) >= UNASKED_SECONDS:
            why = (
                f"{verdict.why} But only training up to the crash again could show that it passes."
            )
            return TrialVerdict("rejected", why), scan
        steps = max(each.step or 0 for each in (pin, self._crash.pinpoint or pin))
        run = self._trial(job, "run", steps + STEPS_PAST_FAILURE)
        verdict = trial_verdicts.judge_run(change, pin, run, verdict.why)
        return verdict, scan if verdict.result == "held" else run

    def _trial(self, job: EditedJob, mode: str, max_steps: int | None) -> Report:
        folder = Path(tempfile.mkdtemp(prefix=f"trial-{mode}-", dir=self._crash.run_dir))
        settings = dataclasses.replace(
            self._request.settings,
            mode=mode,
            max_steps=max_steps,
            seed=self._crash.attempts[0].seed,
            edited_files=job.write_copies(folder),
        )
        limits = dataclasses.replace(self._request.limits, grace=BRIEF_GRACE)
        request = Request(job.command, settings, limits, self._request.database, "never", folder)
        *_, (report, _) = rerun(request, self._say)
        if report.attempts[0].outcome == "signal":
            raise Interrupted
        return report

    def _held(self) -> Fix:
        effects = (trial_verdicts.effect(*each, self._latest) for each in self._mended)
        consequences = (trial_verdicts.consequence(change) for change, _ in self._mended)
        done = "; then ".join(change.text for change, _ in self._mended)
        return Fix(
            "held",
            f"This change was tried, and held: {done}.",
            self.job.patch(),
            self.job.command if self.job.command != self._request.command else None,
            tuple(self._tried),
            tuple(dict.fromkeys(filter(None, effects))),
            tuple(dict.fromkeys(filter(None, consequences))),
        )

    def _ending(
        self, outcome: Literal["failed", "declined"], why: str, cause: Cause | None = None
    ) -> Fix:
        """Nothing is handed over, not even a change that got past an earlier fault."""
        tried = tuple(dataclasses.replace(each, kept=False) for each in self._tried)
        return Fix(outcome, why, changes=tried, next_cause=cause if self._mended else None)


def _untried(change: ProposedChange, cause: Cause | None) -> TriedChange:
    why = " ".join(change.objections) or f"It depends on {cause and cause.open_question}."
    return TriedChange(change, False, f"It was not tried. {why}")


def _why_declined(cause: Cause | None) -> str:
    if cause is not None and cause.open_question:
        return f"No change was made, as only you can tell {cause.open_question}."
    return "No change was made, as this fault has no fix that can be checked."


def fixed(
    request: Request, crash: Report, *, apply: bool, prefers_files: bool, say: Callable[[str], None]
) -> Report:
    """The report of a crash, with the result of fixing it. Only `apply` writes the user's files."""
    fixer = Fixer(request, crash, prefers_files, say)
    if crash.run_dir is None:
        fix = Fix("failed", "No change was tried, as there is no run folder to try it in.")
    else:
        fix = fixer.fix()
    warnings = crash.warnings
    if apply and fix.patch:
        try:
            fixer.job.apply()
            fix = dataclasses.replace(fix, applied=True)
        except (OSError, TriageError) as error:
            warnings = (f"The patch was not applied: {error}.", *warnings)
    report = dataclasses.replace(
        crash, fix=fix, warnings=warnings, next_step=_next_step(crash, fix)
    )
    if crash.run_dir is None:
        return report
    if fix.patch:
        Path(crash.run_dir, "fix.patch").write_bytes(fix.patch.encode())
    return save_report(report, Path(crash.run_dir))


def _next_step(crash: Report, fix: Fix) -> NextStep | None:
    if fix.outcome == "failed" and fix.next_cause is None:
        return NextStep("No change is vouched for. Start from why each one was not kept.")
    if fix.outcome != "held":
        cause = fix.next_cause or next(iter(crash.events[0].causes), None)
        return NextStep(cause.fix, gives_fix=True) if cause and cause.fix else crash.next_step
    job = shell.join(fix.command or crash.command)
    if fix.patch is None or fix.applied:
        start = "The patch is applied. " if fix.applied else ""
        return NextStep(
            f"{start}Start the job{' with this command' if fix.command else ''}:", job, True
        )
    patch = str(Path(crash.run_dir or "", "fix.patch"))
    then = ", then start the job with the new command" if fix.command else ""
    is_outside = "\n--- a/../" in f"\n{fix.patch}"  # git applies nothing above the working folder
    command = ["git", "apply", *(["--unsafe-paths"] if is_outside else []), patch]
    return NextStep(f"Apply the patch{then}:", shell.join(command), True)
