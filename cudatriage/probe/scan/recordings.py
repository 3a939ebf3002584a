"""Notes, during the job's real steps, each check that a batch meets and how it gets there."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.stack import LiveFrames, job_stack
from ..explain.batch_layout import batches_held
from ..history.batches import Batch, Field
from ..history.field_ranges import field_kind
from ..history.op_log import OPAQUE, Lineage, Ref, Version
from ..history.op_sites import site_here
from ..history.op_traits import traits
from ..history.trace_window import TraceWindow
from ..history.tracer import Tracer
from ..hooks.events import Epoch
from ..tensors import Path, is_dense, leaves, on_host, tensors_in
from ..torch_compat import Op
from .cutting import Cutter, is_replayable
from .hollow import made_up_values
from .indexing import IndexingMode
from .recipe import Argument, Fields, Supply, finite

MOST_CHECKS = 2000  # in one step
MOST_IN_USE = 64  # batches; Trainer reads a whole accumulation window ahead
LONGEST_WORD, DEEPEST_WORD = 40, 3
_SPREADS_A_NAN = re.compile(r"addmm|b?mm|matmul|linear|conv.*|.*_norm.*|.*(?:lstm|gru|rnn).*")
_PASSES_A_NAN_ON = re.compile(r"add|sub|mul|div|cat|.*_loss|.*cross_entropy.*")
_HANDLES_A_NAN = ("isnan", "nan_to_num", "isfinite", "nansum", "nanmean")


@dataclass(eq=False)
class MetCheck:
    """One check that a real step made."""

    key: tuple[Any, ...]  # its place, and how often the step had been there; the same in each step
    op: str
    need: Requirement  # as it was in that step
    site: CallSite
    argument: Argument | None  # None where it cannot be replayed
    fields: frozenset[Path]  # those that have any part in it
    carried: frozenset[Path]  # those whose own values it holds
    is_replayable: bool  # in principle, even if no recipe could be cut for it
    is_soft: bool  # the job may pass all the same, as where a NaN is masked further on
    is_from_python: bool  # no logged op leads to it from a batch or from weights
    earlier_writes: frozenset[int]  # then, the ops of earlier steps that do

    @property
    def signature(self) -> tuple[Any, ...]:
        """Tells a check that the scan knows from a new one: its place, and the fields it gets."""
        place = None if self.need.low is None else self.key[:-1]
        return place, frozenset(map(field_kind, self.fields if self.argument else self.carried))

    @property
    def reads(self) -> frozenset[Path]:
        """The fields whose values a replay of it reads."""
        return self.argument.reads if self.argument else frozenset()


class Recording(Batch):
    """A batch, with what it met on its way through the job's step."""

    cutter: Cutter  # once the tracer knows of it
    _serials = itertools.count()

    def __init__(self, owner: Any, data: Any, trial: Any = None) -> None:
        """`owner` is the loader's scan. A `trial` is a batch that we chose, and teaches nothing."""
        tensors = dict(leaves(data))
        fields = [Field(path, tensor, copy=False) for path, tensor in tensors.items()]
        super().__init__(next(self._serials), owner.parts, None, Epoch(), fields)
        for each in fields:
            each.release()
        self.owner, self.trial = owner, trial
        owner.is_made_up |= any(each in made_up_values for each in tensors.values())
        self.copies: Fields = {} if trial else {p: on_host(t).clone() for p, t in tensors.items()}
        self.words = {word for _, word in words_in(data)}
        self.checks: list[MetCheck] = []
        self.reached: set[Any] = set()  # the places of the checks that it met
        self.ops_behind_checks: set[tuple[str | None, int, str]] = set()  # of ranges, and their own
        self.is_kept = trial is None  # its copies and checks are there to learn from
        self.is_used = False  # it has reached the weights or a check
        self.searched_for: weakref.WeakSet[Version] = weakref.WeakSet()  # on the job's stack
        self.is_done_with = False  # the job's own loop has gone past it
        self.handles_nan = self.failed = False

    def forget(self) -> None:
        """Let go of its copies, once nothing more is to be learned from them."""
        self.copies, self.checks, self.is_kept = {}, [], False


class BatchFollower:
    """Has the tracer follow each batch, and cuts a recipe from its log at each check."""

    def __init__(
        self,
        window: TraceWindow,
        read_site: Callable[[LiveFrames, Requirement, Any, bool], CallSite],
        on_failure: Callable[[Exception], None],
        on_capture: Callable[[], None],
    ) -> None:
        self._window, self._read_site = window, read_site
        self._on_failure, self._on_capture = on_failure, on_capture
        self._tracer: Tracer | None = None  # until the first batch
        self.indexing = IndexingMode()
        self.is_steered: Callable[[LiveFrames], bool] = lambda stack: False  # by a made-up value
        self.latest: Recording | None = None  # of a pass that is still going on

    def follow(self, data: Any, owner: Any, trial: Any = None) -> Recording:
        tracer = self._tracer or self._start()
        self.latest = recording = Recording(owner, data, trial)
        tracer.tag(recording, owner)
        recording.cutter = Cutter(tracer.log, recording, owner.batch_size)
        return recording

    def _start(self) -> Tracer:
        self._tracer = tracer = self._window.trace_all("constants")
        tracer.on_op, tracer.on_capture = self._before_op, self._on_capture
        tracer.on_stop = lambda: self._on_failure(RuntimeError("the tracing stopped"))
        self.indexing.start()
        return tracer

    def lineage(self, tensor: Tensor) -> Any:
        """The tensor's Lineage, whose batch is a Recording."""
        if self._tracer is None or not is_dense(tensor):
            return Lineage() if is_dense(tensor) else OPAQUE
        return self._tracer.ref(tensor, with_bytes=False).lineage

    def was_computed(self, tensor: Tensor) -> bool:
        """Whether an op made this tensor from a batch, so that no dataset or model holds it."""
        ref = self._ref_of(tensor)
        return bool(ref and ref.version.writer and ref.lineage.batch)

    def batch_in_use(self, stack: LiveFrames, *, or_latest: bool = False) -> Recording | None:
        """The one batch that a frame holds, or with `or_latest`, the latest of several."""
        held: list[set[Any]] = []
        for batches in batches_held(stack, lambda each: self.lineage(each).batch, in_objects=True):
            held.append(batches)
            if len(batches) == 1:
                return held[-1].pop()  # type: ignore[no-any-return]
        return self.latest if or_latest and held and self.latest in held[0] else None

    def _before_op(self, op: Op, given: dict[str, Any]) -> None:
        try:
            is_update = traits(op).per_tensor and traits(op).written  # an optimizer's
            if torch_compat.backward_pass_id() == -1 and not is_update:
                self._look_at(traits(op).name, list(tensors_in((), given)))
        except Exception as error:
            self._on_failure(error)

    def _look_at(self, op: str, tensors: list[Tensor]) -> None:
        """Note which batch is in use, and require finite floats of it where it meets weights."""
        lineages = list(map(self.lineage, tensors))
        meets_weights = any(each.is_opaque for each in lineages)
        compares_itself = op in ("ne", "eq") and len(tensors) == 2 and tensors[0] is tensors[1]
        for tensor, (batch, fields, _, is_opaque) in zip(tensors, lineages):
            if is_opaque:
                continue
            if batch is None:
                if meets_weights:
                    self._note_use_of_sizes(tensor)
            elif not meets_weights:
                batch.handles_nan |= op in _HANDLES_A_NAN or compares_itself
            else:
                batch.is_used = True
                sources = (batch.copies.get(path) for path in fields)
                has_floats = any(each is not None and each.is_floating_point() for each in sources)
                is_soft = not _SPREADS_A_NAN.fullmatch(op)
                matters = not is_soft or _PASSES_A_NAN_ON.fullmatch(op)
                is_input = has_floats and tensor.is_floating_point() and matters
                if is_input and tensor not in made_up_values and not self.is_steered(job_stack()):
                    self.add_check(op, finite(tensor, is_soft), tensor, is_soft)

    def _note_use_of_sizes(self, tensor: Tensor) -> None:
        """A batch is in use too where the weights meet a tensor that only has its size."""
        assert self._tracer is not None
        ref = self._tracer.ref(tensor, with_bytes=False)
        if ref.version.writer and self.latest and not self.latest.is_used:
            if ref.version in self.latest.searched_for:  # as each layer gets the same positions
                return
            self.latest.searched_for.add(ref.version)
            batch = self.batch_in_use(job_stack(), or_latest=True)
            if batch and not batch.is_used:
                batch.is_used = bool(batch.cutter.sources(ref).fields)

    def add_agreement(self, need: Requirement, operand: Tensor, source: Tensor) -> None:
        """Add the check of `masked_scatter`, which compares a mask with a `source` of values."""
        batch, fields = self.lineage(source)[:2]
        copies = batch.copies if batch else {}
        sizes = {p: copies[p].numel() for p in fields if p in copies and copies[p].numel()}
        if not sizes:
            return self.add_check("masked_scatter", need, operand)
        path = max(sizes, key=lambda each: (copies[each].is_floating_point(), sizes[each]))
        mask, ratio = need.tensor, Fraction(source.numel(), sizes[path])
        is_repeated = mask.dim() > 1 and bool((mask == mask[..., :1]).all())
        places = math.prod(torch.broadcast_shapes(operand.shape, mask.shape))
        counted = mask[..., 0] if is_repeated else mask
        most = Supply(path, ratio, places // counted.numel(), is_repeated)
        for supply in (most, dataclasses.replace(most, is_least=True)):
            own = supply.applied_to(mask, copies)
            if not (supply.is_least and own.bad):
                self.add_check("masked_scatter", own, operand, supply.is_least, supply)

    def add_check(
        self,
        op: str,
        need: Requirement,
        operand: Any,
        is_soft: bool = False,
        supply: Supply | None = None,
    ) -> None:
        """Add a check to the batch in use. `operand` is the op's first argument."""
        if self._tracer is None or not is_dense(need.tensor):
            return
        stack, ref = job_stack(), self._tracer.ref(need.tensor)
        lineage: Any = ref.lineage
        in_use = lineage.batch or self.batch_in_use(stack, or_latest=True)
        batch = in_use or self.latest
        if batch is None or len(batch.checks) > MOST_CHECKS:
            return
        fields = batch.cutter.sources(ref).fields if in_use else lineage.fields
        batch.is_used |= bool(fields) and bool(in_use)
        for owner, path in lineage.carried if lineage.is_opaque else ():
            owner.note_unreplayed(path, op, need)
        place = site_here(op, 0)
        where = (place.file, place.line, place.library, op, need.argument)
        batch.reached.add(where)
        if batch.trial and not batch.trial.last_batch and lineage.carried and not lineage.is_opaque:
            batch.owner.note_trials_check(where, op, need)
        if not batch.is_kept:
            return
        if need.low is not None:
            batch.ops_behind_checks.update([(*where[:2], "check"), *batch.cutter.ops_behind(ref)])
        key = (*where, sum(check.key[:-1] == where for check in batch.checks))
        if key not in batch.owner.sites:
            batch.owner.sites[key] = self._read_site(stack, need, operand, True)
        argument = batch.cutter.cut(ref, op, need, self._ref_of(operand)) if in_use else None
        if supply and in_use and (mask := batch.cutter.cut_any(ref, need)):
            argument = dataclasses.replace(mask, supply=supply)
        is_from_python = not fields and not lineage.is_opaque
        check = MetCheck(
            key=key,
            op=op,
            need=_kept(need, batch.copies.values()),
            site=batch.owner.sites[key],
            argument=argument and dataclasses.replace(argument, allows_a_mask=is_soft),
            fields=fields,
            carried=frozenset(path for _, path in lineage.carried),
            is_replayable=is_replayable(ref, op, need),
            is_soft=is_soft,
            is_from_python=is_from_python,
            earlier_writes=batch.cutter.earlier_writes(ref) if is_from_python else frozenset(),
        )
        batch.checks.append(check)

    def _ref_of(self, value: Any) -> Ref | None:
        is_logged = isinstance(value, Tensor) and is_dense(value)
        return self._tracer.ref(value, with_bytes=False) if self._tracer and is_logged else None


def words_in(data: Any) -> Iterator[tuple[Path, str]]:
    """The short texts in a sample or a batch, such as a task's name, which a step may branch on."""
    waiting: list[tuple[Path, Any]] = [((), data)]
    for path, value in waiting:
        if type(value) is str and len(value) <= LONGEST_WORD:
            yield field_kind(path), value
        elif isinstance(value, Mapping) and len(path) < DEEPEST_WORD:
            waiting += (((*path, str(key)), item) for key, item in value.items())
        elif isinstance(value, (list, tuple)) and len(path) < DEEPEST_WORD:
            is_numbers = type(value) is list and len(value) > 8 and type(value[0]) in (int, float)
            waiting += (((*path, at), item) for at, item in enumerate(() if is_numbers else value))


def _kept(need: Requirement, fields: Iterable[Tensor]) -> Requirement:
    """Copy a requirement to the host. A field's copy serves where it is equal, as for a mask."""
    tensor = on_host(need.tensor)
    alike = (each for each in fields if each.dtype is tensor.dtype and each.equal(tensor))
    copy = next(alike, None)
    bad = None if need.is_plain_range else on_host(need.bad)
    return need.marking(bad, tensor=tensor.clone() if copy is None else copy)
