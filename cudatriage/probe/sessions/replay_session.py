"""The probe's work under `replay RUN_DIR`: the job's first steps are those that led to its NaN.

The job's own loader is asked for the saved samples, so its data code and its batch classes are as
they were. Each batch then gets back its saved tensors, which a random transform would change, and
the random state that followed it. The kept weights are put in before each step, so that every step
tries the same ones. All of it is traced, up to the first op, gradient or update that goes bad.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from .. import torch_compat
from ..capsule.saved_step import SavedMoment, load_steps, load_weights, loader_kind
from ..checks.requirement import Requirement
from ..context.stack import job_stack
from ..explain.call_site import read_call_site
from ..explain.investigation import Investigation
from ..history import random_state
from ..history.batches import Batch
from ..history.training import gradients_of, weights_of
from ..hooks import events
from ..protocol.identity import rank_and_world_size
from ..protocol.late_nan import Replay
from ..protocol.pinpoint import Pinpoint
from ..protocol.records import Finding, Halt, Record
from ..replacing import Function, replace_method
from ..tensors import FINITE, is_dense, leaves, non_finite, worst
from ..thread_state import state
from .run_session import RunSession
from .session import JobProcess, Update

SPARE_UPDATES = 2  # after the last saved batch, which may only have been read ahead


class ReplaySession(RunSession):
    def __init__(self, process: JobProcess) -> None:
        self._write = process.emit
        super().__init__(dataclasses.replace(process, emit=self._emit))
        self._saved = load_steps(process.settings.replay_of or "")
        self._step = self._saved[0].step
        # Under DDP all ranks have the same weights, and only one may have saved them.
        kept = (each for each in self._saved if each.weights_step is not None)
        self._with_weights = next((each for each in kept if each.step == self._step), None)
        self._kept = load_weights(self._with_weights) if self._with_weights else []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._has_weights = False
        self._given: list[SavedMoment] = []
        self._queued: weakref.WeakKeyDictionary[Any, list[SavedMoment]]  # by a loader's iterator
        self._queued = weakref.WeakKeyDictionary()
        self._delivering: SavedMoment | None = None
        self._updates_left = SPARE_UPDATES
        self._failed_in: Literal["op", "gradient", "update"] = "op"

    @property
    def _moments(self) -> list[SavedMoment]:
        """This rank's. Its number may be known only once the job has joined its group."""
        rank = rank_and_world_size()[0] or 0
        return next((each.moments for each in self._saved if (each.rank or 0) == rank), [])

    def start(self) -> None:
        # Both come before the installation's own hooks, which are to see what the job is given.
        replace_method(*torch_compat.NEXT_INDEX, self._next_index)
        events.batch_delivered.subscribe(self._deliver)
        replace_method(Optimizer, "__init__", self._make_optimizer)
        super().start()

    def _make_optimizer(self, make: Function, optimizer: Any, *args: Any, **options: Any) -> None:
        make(optimizer, *args, **options)
        self._optimizers.append(weakref.ref(optimizer))

    def _waiting_for(self, iterator: Any) -> list[SavedMoment]:
        kind = loader_kind(torch_compat.loader_parts(iterator)[0])
        given = set(map(id, self._given))
        return [each for each in self._moments if each.loader == kind and id(each) not in given]

    def _next_index(self, next_index: Function, iterator: Any) -> Any:
        dataset, _, is_batched = torch_compat.loader_parts(iterator)
        if iterator not in self._queued:
            is_ours = state.ours or state.fetching or isinstance(dataset, IterableDataset)
            self._queued[iterator] = [] if is_ours else self._waiting_for(iterator)
        indices = self._queued[iterator].pop(0).indices if self._queued[iterator] else None
        if not indices:
            return next_index(iterator)
        return list(indices) if is_batched else indices[0]

    def _deliver(self, delivery: events.Delivery) -> None:
        is_ours = state.ours or state.fetching
        waiting = [] if is_ours else self._waiting_for(delivery.iterator)
        self._delivering = moment = next(iter(waiting), None)
        if moment is not None:
            tensors = dict(leaves(delivery.data))
            moment.is_whole &= tensors.keys() == moment.fields.keys()
            for path in tensors.keys() & moment.fields.keys():
                tensors[path].data = moment.fields[path].to(tensors[path].device)

    def batch_added(self, batch: Batch) -> None:
        moment, self._delivering = self._delivering, None
        if moment is None:
            return
        if batch.is_stream:  # whose own next samples have been overwritten
            is_replaced = len(moment.fields) == len(batch.fields)
            batch.indices, batch.samples = moment.indices if is_replaced else None, None
        self._give(moment)

    def _give(self, moment: SavedMoment) -> None:
        self._given.append(moment)
        random_state.restore(moment.random)
        if not self._has_weights:
            self._put_in_weights()

    def _put_in_weights(self) -> None:
        """Optimizers are told apart by their weights' shapes, so twins get none."""
        alive = filter(None, (reference() for reference in self._optimizers))
        groups = {tuple(map(id, weights)): weights for weights in map(weights_of, alive)}
        matches = [
            [weights for weights in groups.values() if _shapes(weights) == _shapes(kept)]
            for kept in self._kept
        ]
        self._has_weights = bool(matches) and all(len(found) == 1 for found in matches)
        was_ours, state.ours = state.ours, True
        try:
            for kept, (weights,) in zip(self._kept, matches) if self._has_weights else ():
                for weight, value in zip(weights, kept):
                    weight.data.copy_(value)
        finally:
            state.ours = was_ours

    def before_update(self, weights: list[Tensor]) -> None:
        latest = self._history.training.latest_gradient
        if latest is not None and latest.reading.is_bad:
            gradients = filter(is_dense, gradients_of(weights))
            self._fail("gradient", next(each for each in gradients if worst(each) != FINITE))

    def after_update(self, update: Update) -> None:
        if update.newly_non_finite is not None:
            self._fail("update", update.newly_non_finite.detach())
        if not update.is_new_step:
            return
        if self._given or not self._moments:
            self._put_in_weights()
        waiting = self._moments[len(self._given) :]
        if waiting and waiting[0].loader is None:
            self._give(waiting[0])
        elif self._given and not waiting:
            self._updates_left -= 1
            if not self._updates_left:
                self._write(Halt("max-steps", replay=self._outcome()))
                self.process.halt()
        self.process.on_step(self._history.training.steps)

    def _fail(self, where: Literal["gradient", "update"], tensor: Tensor) -> None:
        self._failed_in, name = where, "gradient" if where == "gradient" else "weight"
        with torch_compat.without_dispatch_modes():
            need = Requirement(name, tensor, non_finite(tensor), "finite values")
        site = read_call_site(self._history, self.note, job_stack(), need)
        work = Investigation("the optimizer", need, site, self._history, self.note)
        work.run()
        self._findings.recording.write_in_stages(work)
        self.process.halt()

    def _outcome(self) -> Replay:
        is_late = self._with_weights is not None and self._with_weights.weights_step != self._step
        weights: Any = "own" if not self._has_weights else "earlier" if is_late else "kept"
        own = [each for each in self._given if each.step == self._step] or self._given[-1:]
        is_exact = weights == "kept" and bool(own) and all(each.is_whole for each in own)
        passed = len({each.step for each in self._given if each.step < self._step})
        return Replay(self._step, weights, is_exact, passed)

    def _emit(self, record: Record) -> None:
        if isinstance(record, Finding):
            record = dataclasses.replace(record, pinpoint=self._dated(record.pinpoint))
        self._write(record)

    def _dated(self, pin: Pinpoint) -> Pinpoint:
        """Gives the failure, and each op that led to it, the step that the first run counted."""
        outcome, moments = self._outcome(), self._moments
        if self._given and self._updates_left == SPARE_UPDATES:
            step: int | None = self._given[-1].step
        elif moments and not self._given:
            step = moments[0].step - 1 if moments[0].loader is None else None
        else:  # the last step of a pass gets no new batch, if the job reads ahead
            is_saved = any(pin.sample in (each.indices or ()) for each in self._given)
            step = self._step if is_saved and moments[-1].step < self._step else None
        passed = {each.step for each in self._given if step is not None and each.step < step}
        replay = dataclasses.replace(
            outcome, steps_passed=len(passed), failed_step=step, failed_in=self._failed_in
        )
        now = (pin.step or 0) - (self._failed_in == "update")

        def moved(link: Any) -> Any:
            at = None if step is None or link.step is None else link.step + step - now
            return dataclasses.replace(link, step=at)

        origin, chain = pin.origin and moved(pin.origin), tuple(map(moved, pin.chain))
        return dataclasses.replace(pin, step=step, origin=origin, chain=chain, replay=replay)


def _shapes(weights: list[Tensor]) -> list[Any]:
    return [weight.shape for weight in weights]
