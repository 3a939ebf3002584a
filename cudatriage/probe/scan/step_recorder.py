"""Records, during the job's real steps, every op that needs no weights."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import torch_compat
from ..checks.checker import is_capturing
from ..checks.requirement import Requirement
from ..checks.violation import CallSite
from ..context.stack import LiveFrames, job_stack
from ..history.field_ranges import is_integer
from ..history.op_traits import traits
from ..history.tracer import site_here
from ..hooks.every_op import EveryOpMode
from ..hooks.ops import tensors_in
from ..tensors import Path, is_dense, leaves, on_host
from ..thread_state import state
from ..torch_compat import Op
from .recipe import (
    ALL_SIZES,
    MOST_SIZES,
    Fields,
    LearnedCheck,
    Memory,
    Node,
    Size,
    Step,
    finite,
    steps_behind,
)
from .slices import EverySliceMode

LARGEST_CONSTANT = 2**22  # elements
MOST_CHECKS = 2000  # in one step
MOST_IN_USE = 64  # batches; Trainer reads a whole accumulation window ahead
_TAKES_SIZES = re.compile(
    r"(?:unsafe_)?view|reshape|expand|slice|narrow|arange|repeat|(?:new_)?(?:zeros|ones|full|empty)"
)
_SPREADS_A_NAN = re.compile(r"addmm|b?mm|matmul|linear|conv.*|.*_norm.*|.*(?:lstm|gru|rnn).*")
_PASSES_A_NAN_ON = re.compile(r"add|sub|mul|div|cat|.*_loss|.*cross_entropy.*")
_HANDLES_A_NAN = ("isnan", "nan_to_num", "isfinite", "nansum", "nanmean")
# Their rules are more than a range.
_NOT_A_RANGE = ("ctc_loss", "multilabel_margin_loss", "multinomial")


@dataclass(eq=False)
class Recording:
    """What one batch met on its way through the job's step."""

    owner: Any  # the loader's scan
    fields: Fields
    trial: Any = None  # set where we chose the batch
    checks: list[LearnedCheck] = field(default_factory=list)
    sizes: dict[int, Size] = field(default_factory=dict)
    reached: set[Any] = field(default_factory=set)  # the places of the checks that it met
    is_kept: bool = True  # False for a trial, and for a batch of which nothing more is learned
    is_used: bool = False  # it has reached the weights or a check
    is_done_with: bool = False  # the job's own loop has gone past it
    handles_nan: bool = False
    failed: bool = False

    def forget(self) -> None:
        """Let go of its copies, once nothing more is to be learned from them."""
        self.fields, self.checks, self.is_kept = {}, [], False


class StepRecorder:
    def __init__(
        self,
        read_site: Callable[[LiveFrames, Requirement, Any, bool], CallSite],
        on_failure: Callable[[Exception], None],
        on_capture: Callable[[], None],
    ) -> None:
        self._on_capture = on_capture
        self._read_site, self._on_failure = read_site, on_failure
        self.latest: Recording | None = None  # of a pass that is still going on
        self._nodes: Any = WeakIdKeyDictionary()
        self._serials = itertools.count()
        self._studied: collections.deque[Recording] = collections.deque(maxlen=MOST_IN_USE)
        self._is_on = False

    def follow(self, data: Any, owner: Any, is_kept: bool, trial: Any = None) -> Recording:
        if not self._is_on:
            self._is_on = True
            for mode in (
                EveryOpMode(self.run, self._is_wanted),
                EverySliceMode(),
            ):
                contextlib.ExitStack().enter_context(mode)  # until the process ends
        tensors = dict(leaves(data))
        copies = {path: on_host(t).clone() for path, t in tensors.items()} if is_kept else {}
        self.latest = recording = Recording(owner, copies, trial, is_kept=is_kept)
        self._studied.append(recording)
        for path, tensor in tensors.items():
            memory = Memory(recording, frozenset([path]), carried=frozenset([(recording, path)]))
            self._nodes[tensor] = node = Node(memory, path)
            _note_sizes(node, tensor)
        return recording

    def _is_wanted(self) -> bool:
        """Recording reads values back, which would break the capture of a CUDA graph."""
        if is_capturing():
            self._on_capture()
            return False
        return bool(torch_compat.backward_pass_id() == -1)

    def batch_in_use(self, stack: LiveFrames) -> Recording | None:
        """The one whose tensors the innermost frame holds. The last delivered may be read-ahead."""
        for frame in stack:
            values = (v for v in frame.f_locals.values() if not isinstance(v, torch.nn.Module))
            nodes = (self._nodes.get(tensor) for value in values for _, tensor in leaves(value, 3))
            held = {node.memory.batch for node in nodes if node} - {None}
            if len(held) == 1:
                return held.pop()  # type: ignore[no-any-return]
        return None

    def carried_by(self, tensor: Tensor) -> frozenset[tuple[Recording, Path]]:
        node = self._nodes.get(tensor)
        return node.memory.carried if node else frozenset()

    def node_of(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            is_weight = isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad
            if is_weight or not is_dense(tensor) or tensor.numel() > LARGEST_CONSTANT:
                self._nodes[tensor] = Node(Memory(is_opaque=True))
            else:
                self._nodes[tensor] = Node(Memory(), constant=on_host(tensor).clone())
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in(args, kwargs))
        nodes, step = list[Node](), None
        with self._guarded():
            nodes = [self.node_of(tensor) for tensor in tensors]
            batches = {node.memory.batch for node in nodes} - {None}
            batch = next(iter(batches)) if len(batches) == 1 else None
            is_opaque = any(node.memory.is_opaque for node in nodes)
            if is_opaque:
                self._meets_weights(op, tensors, nodes)
            is_opaque |= len(batches) > 1 or traits(op).random or not traits(op).rerunnable
            step = None if is_opaque else self._step(op, args, kwargs, nodes, batch)
        result = op(*args, **kwargs)
        with self._guarded():
            self._add_outputs(op, step, dict(zip(tensors, nodes)), result)
        return result

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """The recorder's own ops are not recorded, and its own errors never reach the job."""
        state.ours = True
        try:
            with torch_compat.without_torch_function():
                yield
        except Exception as error:
            self._on_failure(error)
        finally:
            state.ours = False

    def _step(self, op: Op, args: Any, kwargs: Any, nodes: list[Node], batch: Any) -> Step:
        name, sizes = traits(op).name, list[Size]()
        if batch and (name in _HANDLES_A_NAN or (name in ("ne", "eq") and args[0] is args[1])):
            batch.handles_nan = True
        sized_by = _TAKES_SIZES.fullmatch(name) and (batch or self._batch_that_sized(args))
        level = ALL_SIZES if name in ("slice", "narrow") and batch else MOST_SIZES

        def kept(value: Any, is_size: bool) -> Any:
            if isinstance(value, (list, tuple)):
                return [kept(item, is_size) for item in value]
            if is_size and sized_by and type(value) is int and value in sized_by.sizes:
                sizes.append(sized_by.sizes[value]._replace(level=level))
                return sizes[-1]
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return self._nodes[value] if isinstance(value, Tensor) else value

        names = traits(op).parameters
        kept_args = [kept(v, n not in ("dim", "fill_value", "step")) for n, v in zip(names, args)]
        kept_kwargs = {n: kept(v, False) for n, v in kwargs.items() if n != "pin_memory"}
        nodes += [size.node for size in sizes]
        site = site_here(name, 0)
        return Step(next(self._serials), op, kept_args, kept_kwargs, steps_behind(*nodes), site)

    def _batch_that_sized(self, args: Any) -> Recording | None:
        """Searching the job's frames is slow, and needless where no number is a batch's size."""
        numbers = {item for item in _flattened(args) if type(item) is int}
        is_possible = any(not numbers.isdisjoint(each.sizes) for each in self._studied)
        return self.batch_in_use(job_stack()) if is_possible else None

    def _add_outputs(
        self, op: Op, step: Step | None, given: dict[Tensor, Node], result: Any
    ) -> None:
        inputs = [*given.values(), *(size.node for size in _sizes_in(step))]
        batch = next(filter(None, (node.memory.batch for node in inputs)), None)
        fields = frozenset[Any]().union(*(node.memory.fields for node in inputs))
        if step and batch and type(result) is int and len(given) == 1:
            for offset in (0, 1):
                batch.sizes[result + offset] = Size(result + offset, inputs[0], None, offset)
        for position, output in enumerate(
            result if isinstance(result, (list, tuple)) else [result]
        ):
            if not isinstance(output, Tensor):
                continue
            shared = next((n.memory for t, n in given.items() if _share_memory(t, output)), None)
            if shared and shared.batch is None and batch and not traits(op).written:
                shared = None  # a stored table, cut to the batch's length
            memory = shared or Memory()
            if shared is None or traits(op).written:
                memory.batch, memory.fields = batch, fields
                memory.is_opaque |= step is None or not is_dense(output)
                memory.carried = _carried(output, given)
                memory.last_write = step if shared else None
            if not any(output is tensor for tensor in given):
                self._nodes[output] = node = Node(memory, step=step, position=position)
                if step is None and not memory.is_opaque:  # a view of the batch, chosen by weights
                    node.memory = Memory(batch, fields, carried=memory.carried, is_opaque=True)
                _note_sizes(node, output)

    def _meets_weights(self, op: Op, tensors: list[Tensor], nodes: list[Node]) -> None:
        name = traits(op).name
        for tensor, node in zip(tensors, nodes):
            batch = node.memory.batch
            if batch is None or node.memory.is_opaque:
                continue
            batch.is_used = True
            sources = (batch.fields.get(path) for path in node.memory.fields)
            has_floats = any(each is not None and each.is_floating_point() for each in sources)
            is_soft = not _SPREADS_A_NAN.fullmatch(name)
            matters = not is_soft or _PASSES_A_NAN_ON.fullmatch(name)
            is_wanted = has_floats and tensor.is_floating_point() and matters
            if is_wanted and (check := self.add_check(name, finite(tensor, is_soft), tensor)):
                check.is_soft = is_soft

    def add_check(self, op: str, need: Requirement, operand: Any) -> LearnedCheck | None:
        stack, node = job_stack(), self.node_of(need.tensor)
        batch = node.memory.batch or self.batch_in_use(stack) or self.latest
        is_from_batch = node.memory.batch is not None
        if batch is None or len(batch.checks) > MOST_CHECKS or not is_dense(need.tensor):
            return None
        for source, path in node.memory.carried if node.memory.is_opaque else ():
            source.owner.note_unreplayed(path, op, need)
        batch.is_used |= is_from_batch
        place = site_here(op, 0)
        where = (place.file, place.line, place.library, op, need.argument)
        batch.reached.add(where)
        if not batch.is_kept:
            return None
        key = (*where, sum(check.key[:-1] == where for check in batch.checks))
        if key not in batch.owner.sites:
            batch.owner.sites[key] = self._read_site(stack, need, operand, True)
        values = on_host(need.tensor).clone()
        kept = dataclasses.replace(need, tensor=values, bad=on_host(need.bad))
        check = LearnedCheck(next(self._serials), key, op, kept, batch.owner.sites[key])
        check.fields, check.carried = (
            node.memory.fields,
            frozenset(p for _, p in node.memory.carried),
        )
        check.is_from_python = not is_from_batch and not node.memory.is_opaque
        is_range = need.total is None and need.family != "size-mismatch" and op not in _NOT_A_RANGE
        if is_from_batch and is_range and not node.memory.is_opaque:
            check.node, check.limit = node, self._limit_size(batch, need.limit, operand)
            check.needs = steps_behind(node, *([check.limit.node] if check.limit else []))
        batch.checks.append(check)
        return check

    def _limit_size(self, batch: Recording, limit: int | None, operand: Any) -> Size | None:
        """A graph's node count follows the batch. A table's size does not, whatever it equals."""
        size = batch.sizes.get(limit or 0)
        node = self._nodes.get(operand) if isinstance(operand, Tensor) else None
        is_fixed = node is None or node.memory.batch is None
        is_only_near = size is not None and size.offset and size.dims is not None
        return None if is_fixed or is_only_near or limit == batch.owner.batch_size else size


def _carried(output: Tensor, given: dict[Tensor, Node]) -> frozenset[tuple[Recording, Path]]:
    """`labels[best]` holds labels, even if the model chose `best`. `x * weights` holds no x."""
    is_model_made = output.is_floating_point() and any(
        tensor.is_floating_point() and node.memory.is_opaque and not node.memory.carried
        for tensor, node in given.items()
    )
    alike = (n for t, n in given.items() if t.dtype is not torch.bool or output.dtype is torch.bool)
    sources = [] if is_model_made else list(alike) or list(given.values())
    return frozenset[Any]().union(*(node.memory.carried for node in sources))


def _flattened(args: Any) -> Iterator[Any]:
    for value in args:
        is_group = isinstance(value, (list, tuple)) and not isinstance(value, Size)
        yield from value if is_group else [value]


def _sizes_in(step: Step | None) -> list[Size]:
    return [item for item in _flattened(step.args if step else ()) if isinstance(item, Size)]


def _share_memory(left: Tensor, right: Tensor) -> bool:
    if not is_dense(left) or not is_dense(right):
        return left is right
    ids = (torch_compat.storage_id(each.untyped_storage()) for each in (left, right))
    return len(set(ids)) == 1


def _note_sizes(node: Node, tensor: Tensor) -> None:
    """The latest integer tensor of a size stands for it, so that a truncation is allowed for."""
    batch, shape = node.memory.batch, tensor.shape
    if batch is None or node.memory.is_opaque or tensor.is_nested:
        return
    exact = {size: Size(size, node, (dim,)) for dim, size in enumerate(shape) if size > 1}
    lengths = [each for each in exact.values() if each.literal != batch.owner.batch_size]
    near = [Size(s.literal + step, node, s.dims, step) for s in lengths for step in (-1, 1)]
    if len(shape) > 1:
        near.append(Size(math.prod(shape[:2]), node, (0, 1)))
    for size in (*exact.values(), *near):
        known = batch.sizes.get(size.literal)
        is_better = size in exact.values() and (is_integer(tensor) or not known or known.offset)
        if size.literal > 1 and (known is None or is_better):
            batch.sizes[size.literal] = size
