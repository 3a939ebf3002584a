"""The probe's work under `replay RUN_DIR`: the job's first steps are those that led to its NaN.

The job's own loader is asked for the saved samples, so its data code and its batch classes are as
they were. Each batch then gets back its saved tensors, which a random transform would change, and
the random state that followed it. The kept weights are put in before each step, so that every step
tries the same ones. All of it is traced, up to the first op, gradient or update that goes bad.

Such a step is only as it was in a job that is *direct*: one whose steps each compute on the tensors
of a batch of their own. A job that generates its data, or keeps it for later steps, does that anew
here, with other weights and perhaps on other steps. So less follows from its replay.
"""

from __future__ import annotations

import dataclasses
import os
import weakref
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from .. import torch_compat
from ..capsule.saved_step import (
    SavedMoment,
    load_steps,
    load_weights,
    loader_kind,
    restore_random_state,
)
from ..explain.carried_state import CarriedState
from ..history.batches import Batch
from ..history.plain_batches import PlainBatches
from ..history.tracer import Tracer
from ..history.training import first_bad_gradient, weights_of
from ..hooks import events
from ..protocol.identity import rank_and_world_size
from ..protocol.late_nan import Replay
from ..protocol.pinpoint import Pinpoint
from ..protocol.records import Finding, Halt, Record
from ..replacing import Function, replace_method
from ..tensors import leaves
from ..thread_state import state, unobserved
from .run_session import RunSession
from .session import JobProcess, Update

# Taken after the bad one: its batch may only have been read ahead, or may be kept for a later step.
SPARE_STEPS, SPARE_IF_INDIRECT = 1, 16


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
        self._now: int | None = None  # the first run's number for the step that is under way
        self._steps_taken = 0  # since the first saved batch
        self._used: set[Batch] = set()  # of those behind each loss, the latest
        self._plain, self._data = PlainBatches(), None
        self._carried = CarriedState()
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
        events.backward_starting.subscribe(self._note_loss)
        super().start()

    def _trace_began(self, tracer: Tracer) -> None:
        tracer.on_entry = self._plain.tensor_entered

    def _note_loss(self, loss: events.Loss) -> None:
        log = self._history.log
        if self._given and log and (batch := log.version(loss.value).lineage.batch):
            self._used.add(batch)
        if self._given and log:
            self._carried.add_loss(log, loss.value, self._history.training.steps)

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
            tensors, self._data = dict(leaves(delivery.data)), delivery.data
            moment.is_whole &= tensors.keys() == moment.fields.keys()
            for path in tensors.keys() & moment.fields.keys():
                tensors[path].data = moment.fields[path].to(tensors[path].device)

    def batch_added(self, batch: Batch) -> None:
        moment, self._delivering = self._delivering, None
        if moment is None:
            return
        if batch.is_stream:  # whose own next samples have been overwritten
            is_replaced = len(moment.fields) == len(batch.fields) > 0
            batch.indices, batch.samples = moment.indices if is_replaced else None, None
        self._plain.add(batch, self._data)
        self._give(moment)

    def _give(self, moment: SavedMoment) -> None:
        self._given.append(moment)
        self._now = moment.step
        restore_random_state(moment.random)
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
        with unobserved():
            for kept, (weights,) in zip(self._kept, matches) if self._has_weights else ():
                for weight, value in zip(weights, kept):
                    weight.data.copy_(value)

    def before_update(self, weights: list[Tensor]) -> None:
        latest = self._history.training.latest_gradient
        if latest and latest.reading.is_bad and (bad := first_bad_gradient(weights)) is not None:
            self._fail("gradient", bad)

    def after_update(self, update: Update) -> None:
        if update.newly_non_finite is not None:
            self._fail("update", update.newly_non_finite.detach())
        if not update.is_new_step:
            return
        if self._given or not self._moments:
            self._put_in_weights()
        if self._now is not None:
            self._now, self._steps_taken = self._now + 1, self._steps_taken + 1
        waiting = self._moments[len(self._given) :]
        spare = SPARE_STEPS if self._is_direct() else SPARE_IF_INDIRECT
        if waiting and waiting[0].loader is None:
            self._give(waiting[0])
        elif not waiting and self._now is not None and self._now > self._step + spare:
            self._write(Halt("max-steps", replay=self._outcome()))
            self.process.halt()
        self.process.on_step(update.steps)

    def _fail(self, where: Literal["gradient", "update"], tensor: Tensor) -> None:
        self._failed_in, name = where, "gradient" if where == "gradient" else "weight"
        work = self._investigate_tensor("the optimizer", name, tensor)
        self._findings.recording.write_in_stages(work)
        self.process.halt()

    def _outcome(self) -> Replay:
        is_late = self._with_weights is not None and self._with_weights.weights_step != self._step
        weights: Any = "own" if not self._has_weights else "earlier" if is_late else "kept"
        own = [each for each in self._given if each.step == self._step]
        is_direct = self._is_direct()
        is_whole = is_direct and bool(own) and all(each.is_whole for each in own)
        passed = self._passed_before(self._step)
        site = self._carried.site
        carried_at = f"{os.path.basename(site.file or 'job')}:{site.line}" if site else None
        is_exact = is_whole and weights == "kept" and site is None
        return Replay(
            self._step, weights, is_exact, passed, is_direct=is_direct, carried_at=carried_at
        )

    def _passed_before(self, step: int) -> int:
        """How many earlier steps had a batch of their own, and have passed."""
        return min(len({each.step for each in self._given if each.step < step}), self._steps_taken)

    def _is_direct(self) -> bool:
        """One step may have no new batch, like the last of a pass where the job reads ahead."""
        steps = {each.step for each in self._moments if each.loader}
        if not steps:
            return True
        has_gaps = len(steps) < self._step - min(steps)
        return not (self._plain.is_in_use or has_gaps or len(self._used) < self._steps_taken - 1)

    def _emit(self, record: Record) -> None:
        if isinstance(record, Finding):
            record = dataclasses.replace(record, pinpoint=self._dated(record.pinpoint))
        self._write(record)

    def _dated(self, pin: Pinpoint) -> Pinpoint:
        """Gives the failure, and each op that led to it, the step that the first run counted."""
        step, moments = self._now, self._moments
        if step is None and moments and moments[0].loader is None:
            step = moments[0].step - 1
        elif step is not None and step > self._step:
            is_saved = any(pin.sample in (each.indices or ()) for each in self._given)
            step = self._step if is_saved and not self._is_direct() else None
        passed = self._passed_before(self._given[-1].step) if self._given else 0
        replay = dataclasses.replace(
            self._outcome(), steps_passed=passed, failed_step=step, failed_in=self._failed_in
        )
        now = (pin.step or 0) - (self._failed_in == "update")

        def moved(link: Any) -> Any:
            at = None if step is None or link.step is None else link.step + step - now
            return dataclasses.replace(link, step=at)

        origin, chain = pin.origin and moved(pin.origin), tuple(map(moved, pin.chain))
        return dataclasses.replace(pin, step=step, origin=origin, chain=chain, replay=replay)


def _shapes(weights: list[Tensor]) -> list[Any]:
    return [weight.shape for weight in weights]
