"""Explains a job's own error, where torch met on the host what would trip an assert on a GPU."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import Violation
from ..context.stack import LiveFrames, failed_stack
from ..data import fetcher
from ..data.contents import snapshot
from ..data.datasets import LoaderParts
from ..history.batches import as_numbers
from ..hooks import events
from ..protocol.pinpoint import Frame
from ..tensors import FINITE, first_true, non_finite, worst
from ..thread_state import state, unobserved
from .call_site import read_call_site
from .investigation import Investigation, investigate
from .lookup import JobHistory

MOST_TRIES = 5  # a random transform need not fail again at once
_BAD_INDEX = re.compile(r"out of (?:bounds|range)|Class values must be")


class JobErrors:
    def __init__(self, history: JobHistory, note: Callable[[str], None]) -> None:
        self._history, self._note = history, note
        self._failure: tuple[int, LoaderParts, Any] | None = None  # the error's id, and the keys
        events.batch_failed.subscribe(self._remember)

    def _remember(self, failure: events.LoadFailure) -> None:
        if _BAD_INDEX.search(str(failure.error)):
            dataset, collate, is_batched = torch_compat.loader_parts(failure.iterator)
            keys = failure.indices if is_batched else [failure.indices]
            self._failure = id(failure.error), LoaderParts(dataset, collate), keys

    def investigate(self, error: BaseException) -> Investigation | None:
        stack = failed_stack(error)
        if self._failure and self._failure[0] == id(error) and _BAD_INDEX.search(str(error)):
            work = self._load_again(*self._failure[1:], stack)
        else:
            work = self._refused_parameter(stack) if isinstance(error, ValueError) else None
        if work is not None:
            work.facts.raised = type(error).__name__
        return work

    def _refused_parameter(self, stack: LiveFrames) -> Investigation | None:
        """Explain a NaN that a distribution refused as it was made, before any kernel saw it."""
        if not stack or stack[0].f_globals.get("__name__") != "torch.distributions.distribution":
            return None
        names = stack[0].f_locals
        value, name = names.get("value"), names.get("param")
        if not isinstance(value, Tensor) or not isinstance(name, str):
            return None
        with torch_compat.without_dispatch_modes():
            if worst(value) == FINITE:
                return None
            need = Requirement(name, value, non_finite(value), "finite values", "probability")
        site = read_call_site(self._history, self._note, stack, need)
        work = Investigation(type(names["self"]).__name__, need, site, self._history, self._note)
        work.run()
        return work

    def _load_again(self, parts: LoaderParts, keys: Any, stack: LiveFrames) -> Investigation | None:
        """Loads the batch in this process with the checks on: a worker's tensors are gone."""
        dataset, collate, indices = parts.dataset, parts.collate, as_numbers(keys)
        if not indices:
            return None
        attempt = _LoadAttempt(dataset, collate, indices)
        for _ in range(MOST_TRIES):
            with contextlib.suppress(fetcher.CannotFetch):  # the check's frames must be alive
                fetcher.run(attempt.run, needs_this_process=True)
        if attempt.violation is None:
            return None
        site = attempt.violation.site
        outer = read_call_site(self._history, self._note, stack, attempt.violation.requirement)
        site.user_frame = site.user_frame or outer.user_frame
        site.frames = (*outer.frames[: _before_loader(outer.frames)], *site.frames)
        site.objects.variables = {**outer.objects.variables, **site.objects.variables}
        site.global_step, site.batch = outer.global_step, None
        work = investigate(attempt.violation, JobHistory(self._history.training), self._note, None)
        work.blame_loading(dataset, indices, attempt.sample)
        return work


def _before_loader(frames: tuple[Frame, ...]) -> int:
    """Where the frames of the job end, and those of its loader begin."""
    return next((n for n, frame in enumerate(frames) if frame.function == "__next__"), len(frames))


class _LoadAttempt:
    """Fetches and collates one batch, as the policy of every check that this meets."""

    def __init__(self, dataset: Any, collate: Any, indices: list[int]) -> None:
        self.violation: Violation | None = None
        self.sample: int | None = None
        self._dataset, self._collate, self._indices = dataset, collate, indices
        self._latest: Violation | None = None

    def investigates(self, requirement: Requirement) -> bool:
        return True

    def handle(self, violation: Violation) -> None:
        self._latest = violation  # the op goes ahead, as the dataset may handle its error

    def run(self) -> None:
        if self.violation is not None:
            return
        state.ours, state.policy = False, self
        try:
            self._load()
        finally:
            state.ours, state.policy = True, None

    def _load(self) -> None:
        samples: dict[int, Any] = {}
        for index in self._indices:
            self.sample, self._latest = index, None
            try:
                samples[index] = fetcher.fetch(self._dataset, index)
            except Exception as error:
                self.violation = self._behind(error)
                return
        self.violation = self._in_collate([samples[index] for index in self._indices])
        if self.violation is not None:
            # It is the first sample that fails by itself with the same value.
            alone = ((index, self._in_collate([each])) for index, each in samples.items())
            value = _bad_value(self.violation)
            self.sample = next((i for i, met in alone if met and _bad_value(met) == value), None)

    def _in_collate(self, samples: list[Any]) -> Violation | None:
        self._latest = None
        try:
            self._collate(list(map(snapshot, samples)))
        except Exception as error:
            return self._behind(error)
        return None

    def _behind(self, error: Exception) -> Violation | None:
        return self._latest if _BAD_INDEX.search(str(error)) else None


def _bad_value(violation: Violation) -> Any:
    need = violation.requirement
    with unobserved():
        return need.tensor[first_true(need.bad)].item()
