"""What a session does about a call of a compiled graph: keep its integers, and judge them.

They are judged before the launch wherever other ops are checked too. Under `watch` that is only
for an unusual batch, and the rest are judged after a crash.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from ..checks.checker import Enforcement, call_checked
from ..checks.graph_check import GraphCheck
from ..checks.violation import Call, Violation
from ..context.stack import LiveFrames, is_user, job_stack, walk
from ..explain.compiled_lookup import is_bad, site_of, trace_lookup
from ..explain.investigation import Investigation, investigate
from ..explain.lookup import JobHistory
from ..history.graph_inputs import GraphInputs, KeptCall
from ..history.op_log import OpLog, OpSite
from ..hooks.graphs import GraphCall
from ..thread_state import run_apart, state

MOST_JUDGED_LATE, MOST_LISTED = 32, 5


class CompiledCode:
    def __init__(self, history: JobHistory, note: Callable[[str], None]) -> None:
        self.inputs = GraphInputs()
        self._history, self._note = history, note
        self._is_off = False

    def look_at(self, call: GraphCall, enforcement: Enforcement) -> Callable[[], None] | None:
        """Gives what is to be done about a bad lookup, if there is one."""
        # An audit puts in stand-ins, which a compiled kernel would never see.
        if self._is_off or call_checked.has_subscribers:
            return None
        self._is_off = True  # for good, if anything below raises
        history, is_judged = self._history, enforcement.defer is None
        recent, step = history.batches.recent, history.training.steps
        last_batch = recent[-1].serial if recent else -1
        kept = self.inputs.add(call, _caller(step), last_batch, waits=is_judged)
        is_wrong = is_judged and is_bad(kept)
        self._is_off = False
        return (lambda: self._stop(call, kept, enforcement)) if is_wrong else None

    def _stop(self, call: GraphCall, kept: KeptCall, enforcement: Enforcement) -> None:
        history, stack = self._history, job_stack()
        found: list[tuple[Violation, OpLog]] = []
        run_apart(lambda: found.append(self._trace(kept, stack)), "trace a graph", self._note)
        for violation, log in found:
            policy = enforcement.policy_for(Call(violation.call.name, call.args, {}), stack)
            if policy is not None:
                before = history.log, history.traced_since
                history.log, history.traced_since = log, kept.caller.step
                state.ours = True
                try:
                    policy.handle(violation)
                finally:
                    state.ours = False
                    history.log, history.traced_since = before

    def _trace(self, kept: KeptCall, stack: LiveFrames) -> tuple[Violation, OpLog]:
        calls = self.inputs.landed()
        calls = calls[: next(n for n, each in enumerate(calls) if each is kept) + 1]
        return trace_lookup(calls, self._history.batches, stack, self._note)

    def look_back(self, stack: LiveFrames) -> Investigation | None:
        """After a crash, find a bad lookup among the last calls that the device reached."""
        kept = next(filter(is_bad, self.inputs.landed()[-MOST_JUDGED_LATE:]), None)
        if kept is None:
            return None
        violation, log = self._trace(kept, stack)
        history = self._history.as_of(kept.last_batch)
        history.log, history.traced_since = log, kept.caller.step
        work = investigate(violation, history, self._note, None)
        work.facts.from_copy = True
        return work

    def about_unchecked(self) -> str:
        """Names the lookups that could not be judged. It is for when `look_back` found nothing."""
        places: dict[str, None] = {}
        for kept in {
            each.graph: each for each in self.inputs.landed()[-MOST_JUDGED_LATE:]
        }.values():
            check = GraphCheck(kept.graph)
            check.run(kept.inputs())
            for node, op, needs in check.unchecked:
                site = site_of(node, kept, op)
                file, line = site.library[:2] if site.library else (site.file or "", site.line)
                places[f"{op} at {os.path.basename(file)}:{line}, which needs {needs}"] = None
        if not places:
            return ""
        return (
            " In compiled code, the value of an index that is made from floats or by chance is "
            f"unknown. The candidates: {'; '.join(list(places)[:MOST_LISTED])}. "
            "`cudatriage run` runs them eagerly, and finds it."
        )


def _caller(step: int) -> OpSite:
    frame = next(filter(is_user, walk(sys._getframe(1))), None)
    return OpSite("", frame and frame.f_code.co_filename, frame.f_lineno if frame else 0, step)
