"""Finds what a loss takes over from earlier steps, apart from the weights.

    hidden = 1.3 * hidden + x           # a tensor that the step before has made
    logits / (1 - step / 300)           # a number that differs in each step

A replay starts such values afresh, so a step that has one may pass there and yet have failed by
no fault of the GPU's.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..history.op_log import LoggedOp, OpLog, OpSite, items_in, refs_in

# In training these are only written, whatever the op's schema says.
_NOT_READ = ("running_mean", "running_var")


class CarriedState:
    def __init__(self) -> None:
        self.site: OpSite | None = None  # of an op that takes such a value
        self._step = -1
        self._numbers: dict[Any, set[float]] = {}  # that each argument had in that step
        self._took_over: set[Any] = set()  # the arguments that the step before that one had made

    def add_loss(self, log: OpLog, loss: Tensor, step: int) -> None:
        """Look at the way to a step's first loss."""
        if step == self._step:
            return
        numbers: dict[Any, set[float]] = {}
        took_over, changing = set(), []
        for record in _records_behind(log, loss, step):
            place = record.site.file, record.site.line, record.site.library, record.op
            for name, item in items_in(record.arguments):
                if type(item) is float:
                    numbers.setdefault((*place, name), set()).add(item)
                    if item not in self._numbers.get((*place, name), [item]):
                        changing.append(record.site)
            for name, ref in refs_in(record.arguments):
                writer = ref.version.writer and ref.version.writer()
                is_state = not ref.version.weight and name not in _NOT_READ
                if writer and is_state and writer.site.step == step - 1:
                    took_over.add((*place, name))
                    # What is made only once, such as a mask, is the same in the replay.
                    changing += [record.site] if (*place, name) in self._took_over else []
        self._step, self._numbers, self._took_over = step, numbers, took_over
        self.site = self.site or next(reversed(changing), None)


def _records_behind(log: OpLog, tensor: Tensor, step: int) -> list[LoggedOp]:
    """The ops of this step that led to the tensor, the nearest first."""
    versions, records = [log.version(tensor)], dict[LoggedOp, None]()
    for version in versions:
        record = version.writer and version.writer()
        if record and record.site.step == step and record not in records and not version.weight:
            records[record] = None
            versions += (ref.version for _, ref in refs_in(record.arguments))
    return list(records)
