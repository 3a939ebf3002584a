"""Keeps what explains a late NaN, and saves the bad step so that `replay` can repeat it.

A healthy step only adds its batch and its random state to a short queue. The step is saved as soon
as a gradient is seen to be non-finite, or else at the crash:

    step           27    28    29    30    31
    largest_grad   0.4   0.3   0.5   nan   an op asserts
    saved          27    28    29    30    and the weights that step 30 used, if they are still good

A loss that is not finite saves nothing, as jobs live through those. Nor does a gradient that
GradScaler skips.
"""

from __future__ import annotations

import atexit
import collections
import dataclasses
import math
from collections.abc import Callable

from torch import Tensor

from ..capsule import saved_step
from ..capsule.saved_step import Moment, RandomStates
from ..explain.lookup import JobHistory
from ..explain.outliers import outlier_in
from ..history.batches import REMEMBERED_BATCHES, Batch
from ..history.step_readings import SLOTS, HostWeights, largest_magnitude
from ..history.training import GradientReading
from ..protocol.debug_log import tolerated
from ..protocol.identity import rank_and_world_size
from ..protocol.late_nan import CONTROL_STEPS, BadStep, Jump, Outlier
from ..protocol.pinpoint import Series
from ..protocol.records import Caution, Finding
from ..thread_state import run_apart, unobserved
from .session import JobProcess, Listener

JUMP = 20  # times the largest reading so far
FEWEST_BEFORE_JUMP, MOST_AFTER_JUMP = 5, 30  # steps
MOST_SAVES = 3  # a job whose optimizer passes over NaN gradients would go on writing its weights
MOST_SAMPLES = 256
MOST_REPLAYED = 64  # steps
CAST_NAN = 2**31 - 1  # a NaN that is cast to an integer may come out as large as this


class StepKeeper(Listener):
    def __init__(
        self, process: JobProcess, history: JobHistory, note: Callable[[str], None]
    ) -> None:
        self._process, self._training, self._note = process, history.training, note
        settings = process.settings
        is_wanted = settings.run_dir and not settings.disposable and settings.trace_from is None
        self._saves_left = MOST_SAVES if is_wanted else 0
        self._moments: collections.deque[Moment] = collections.deque(maxlen=REMEMBERED_BATCHES)
        self._unread: collections.deque[GradientReading] = collections.deque(maxlen=SLOTS)
        self._random = RandomStates()
        self._bad: GradientReading | None = None  # the first, unless the job has recovered
        self._frozen: list[Moment] | None = None  # as they were then
        self._lead_up: tuple[tuple[Series, ...], BadStep] | None = None  # likewise
        self._recovered_at = 0  # the step
        self._read_ahead: int | None = None  # how many batches the job fetches before it needs them
        self._path: str | None = None  # of the saved step
        self._host_weights: HostWeights | None = None
        self._keeps_on_host, self._has_told = bool(settings.weights_bytes), False
        atexit.register(self._exiting)

    def batch_added(self, batch: Batch) -> None:
        self._moments.append(Moment(self._training.steps, self._random.current(), batch))

    def before_update(self, weights: list[Tensor]) -> None:
        training = self._training
        if self._read_ahead is None:
            passes = sum(each.name == "loss" for each in training.readings.recent)
            self._read_ahead = max(0, len(_of_last_loader(list(self._moments))) - max(1, passes))
        latest = training.latest_gradient
        if latest is None:
            return
        self._unread.append(latest)
        # A job that has read a NaN loss for itself is not healthy, so this may wait.
        if self._bad is None and latest.reading.read() is None and training.has_bad_loss():
            float(latest.largest)
        self._read_gradients(may_touch_device=True)

    def step_counted(self) -> None:
        """With no loader, the random state is all that a step's data can be drawn from again."""
        steps = self._training.steps
        if not self._moments or self._moments[-1].batch is None:
            self._moments.append(Moment(steps, self._random.current(), None))
        if self._keeps_on_host and self._bad is None:
            self._keeps_on_host = False  # for good, if anything below raises
            self._keeps_on_host = self._copy_weights(steps)

    def _copy_weights(self, step: int) -> bool:
        weights = [each for group in self._training.weights() for each in group]
        if not weights or weights[0].is_cpu:
            return False
        if self._host_weights is None or not self._host_weights.fits(weights):
            needed = 2 * sum(each.nbytes for each in weights) * saved_step.local_ranks()
            if needed > self._process.settings.weights_bytes:
                text = f"--keep-weights needs {needed / 2**30:.1f} GB, over a tenth of free memory."
                self._process.emit(Caution(f"{text} No weights were kept."))
                return False
            self._host_weights = HostWeights(weights, self._training.readings)
        self._host_weights.copy(step, weights)
        return True

    def _read_gradients(self, *, may_touch_device: bool) -> None:
        while self._unread and (value := self._unread[0].reading.read()) is not None:
            gradient = self._unread.popleft()
            if self._bad is None and not math.isfinite(value):
                self._bad, self._frozen = gradient, list(self._moments)
                self._lead_up = self._describe(gradient.reading.step)
                is_current = may_touch_device and gradient is self._training.latest_gradient
                self._save(gradient.reading.step, has_its_weights=is_current)
            elif self._bad and 0 <= value < math.inf and gradient.owner == self._bad.owner:
                self._bad, self._frozen, self._recovered_at = None, None, gradient.reading.step
                self._discard()

    def _save(self, step: int, *, has_its_weights: bool) -> None:
        if not self._saves_left:
            return
        self._saves_left -= 1
        settings, weights_step = self._process.settings, None
        path = saved_step.new_path(settings.run_dir, settings.key)
        with tolerated("save the weights"):
            weights_step = self._save_weights(path, step, has_its_weights)
        moments = self._moments_of(max(self._first_to_replay(step), self._recovered_at), step)
        saved_step.save_step(path, step, rank_and_world_size()[0], moments, weights_step)
        self._path = path

    def _first_to_replay(self, step: int) -> int:
        """A job that takes several steps on each batch starts from the batch before the bad one."""
        steps = {each.step for each in self._frozen or list(self._moments)}
        starts = sorted(at for at in steps if 0 <= step - at <= MOST_REPLAYED)
        early = (at for at in starts[:-1] if at <= step - CONTROL_STEPS)
        return max(early, default=min(starts, default=step))

    def _save_weights(self, path: str, step: int, are_current: bool) -> int | None:
        """Gives the step that used the weights, if any were saved."""
        groups = self._training.weights()
        flat = [each for group in groups for each in group]
        kept = self._host_weights and self._host_weights.latest_good()
        if not (are_current and flat and math.isfinite(largest_magnitude(flat))):
            if not kept or kept.step > step:
                return None
            step, tensors = kept.step, iter(kept.tensors)
            groups = [[next(tensors).clone() for _ in group] for group in groups]
        return step if saved_step.save_weights(path, groups) else None

    def _discard(self) -> None:
        path, self._path = self._path, None
        if path is not None:
            saved_step.remove(path)

    def _moments_of(self, first: int, last: int) -> list[Moment]:
        """Those of these steps, and before them any batches that had been read ahead."""
        moments = [each for each in self._frozen or list(self._moments) if each.step <= last]
        if len(moments) == REMEMBERED_BATCHES:  # the oldest step may have lost some
            first = min(max(first, moments[0].step + 1), last)
        earlier = [each for each in moments if each.step < first]
        left, wanted = _of_last_loader(earlier), moments[len(earlier) :]
        for _ in range(min(self._read_ahead or 0, len(left))):
            wanted.insert(0, left.pop())
        while left and wanted and _is_repeat(left[-1].batch, wanted[0].batch):
            wanted.insert(0, left.pop())
        return wanted

    def _batches_of(self, step: int) -> list[Batch]:
        moments = self._frozen or list(self._moments)
        if not moments or (moments[0].step >= step and len(moments) == REMEMBERED_BATCHES):
            return []
        # A job that fetches several batches at once may use them over several steps.
        fetched_at = (each.step for each in moments if self._read_ahead and each.step <= step)
        own = self._moments_of(max(fetched_at, default=step), step)
        return list(filter(None, (each.batch for each in _of_last_loader(own))))

    def _samples_of(self, step: int) -> tuple[int, ...]:
        batches = self._batches_of(step)
        samples = tuple(dict.fromkeys(index for each in batches for index in each.indices or ()))
        return samples if len(samples) <= MOST_SAMPLES else ()

    def _outlier_at(self, step: int) -> Outlier | None:
        suspects = self._batches_of(step)
        recent = filter(None, (each.batch for each in self._frozen or list(self._moments)))
        alike = (each for each in recent if suspects and each.dataset is suspects[0].dataset)
        with unobserved():
            return outlier_in(suspects, [each for each in alike if each not in suspects], step)

    def complete(self, finding: Finding) -> Finding:
        """Add the history and the first bad step to a finding about a NaN, and save that step."""
        completed = [finding]
        run_apart(lambda: completed.append(self._complete(finding)), "date the NaN", self._note)
        return completed[-1]

    def _complete(self, finding: Finding) -> Finding:
        pin, facts, is_alive = finding.pinpoint, finding.facts, not finding.facts.from_copy
        if self._process.settings.replay_of:  # whose steps are not the job's own
            return finding
        self._read_gradients(may_touch_device=False)
        may_be_cast = self._bad and isinstance(pin.value, int) and abs(pin.value) >= CAST_NAN
        if pin.step is None or not (isinstance(pin.value, str) or may_be_cast):
            return finding
        if self._bad is not None and self._bad.reading.step >= pin.step:
            self._bad = None
            self._discard()
        self._has_told, step = True, pin.step
        if pin.origin or pin.arrived_bad:
            self._discard()
        elif self._path is None and self._bad is None and not self._is_beyond_replay(finding):
            self._save(pin.step, has_its_weights=is_alive)
        if self._bad is not None and not (pin.origin or pin.arrived_bad):
            pin = dataclasses.replace(pin, batch=None, source=None)  # any batch would have failed
        if self._bad is not None and facts.bad_weight and facts.poisoned_at is None:
            facts = dataclasses.replace(facts, poisoned_at=self._bad.reading.step)
        history, bad_step = (self._bad and self._lead_up) or self._describe(step)
        bad_step = dataclasses.replace(bad_step, can_replay=self._path is not None)
        pin = dataclasses.replace(pin, history=history, bad_step=bad_step)
        return dataclasses.replace(finding, pinpoint=pin, facts=facts)

    def _is_beyond_replay(self, finding: Finding) -> bool:
        """Whether the NaN is in what a replay starts afresh: a schedule, or running statistics."""
        rates = (each.points[-1][1] for each in self._training.history() if each.name == "lr")
        return isinstance(next(rates, 0), str) or "running_" in (finding.facts.bad_weight or "")

    def _describe(self, latest: int) -> tuple[tuple[Series, ...], BadStep]:
        """The history so far, and its first bad step. A job may go on for long after that."""
        history = self._training.history()
        step, seen_in = self._training.first_non_finite() or (latest, "op")
        jump = self._jump(history, step)
        began = jump.step if jump else step
        # It can have thrown the weights off only if its own gradient was finite.
        has_updated = jump or (self._bad and self._bad.reading.step > began)
        outlier = self._outlier_at(began) if has_updated else None
        return history, BadStep(step, seen_in, self._samples_of(step), jump, outlier=outlier)

    def _jump(self, history: tuple[Series, ...], bad_step: int) -> Jump | None:
        """One huge sample looks like divergence a few steps later, and only this tells of it."""
        jumps = []
        for series in (each for each in history if each.name != "lr"):
            points = [(at, abs(y)) for at, y in series.points if not isinstance(y, str)]
            for count, (step, value) in enumerate(points):
                if count >= FEWEST_BEFORE_JUMP and 0 < bad_step - step <= MOST_AFTER_JUMP:
                    before = max(earlier for _, earlier in points[:count])
                    has_lasted = all(later > before for _, later in points[count:])
                    if has_lasted and value > JUMP * before > 0:
                        jumps.append(Jump(step, series.name, before, value, self._samples_of(step)))
        return min(jumps, key=lambda jump: jump.step, default=None)

    def _exiting(self) -> None:
        if self._bad is not None and self._path is not None and not self._has_told:
            self._process.emit(
                Caution(
                    f"The gradients have not been finite since step {self._bad.reading.step}. "
                    "`cudatriage replay`, given this run's folder, finds out why."
                )
            )


def _is_repeat(batch: Batch | None, later: Batch | None) -> bool:
    """GRPO loads its prompts again for each step, but generates only as they first come."""
    return bool(batch and later and not batch.fields and batch.indices == later.indices)


def _of_last_loader(moments: list[Moment]) -> list[Moment]:
    """Leaves out the batches of an evaluation that came in between."""
    last = moments[-1].batch if moments else None
    return [each for each in moments if each.batch and last and each.batch.dataset is last.dataset]
