"""Which conditions in a loop are taken to come out otherwise at a later step."""

import runpy
import sys
from ast import If

import pytest

from cudatriage.probe.context.job_objects import FrameCopy
from cudatriage.probe.explain.limit.scopes import own_nodes, running_scope
from cudatriage.probe.scan.changing_conditions import may_change

JOB = """\
import numpy as np, torch
from torch import nn
model, labels, strength, history, teacher = nn.Linear(2, 2), torch.arange(3), 0.0, [], None
optimizer, classes = torch.optim.SGD(model.parameters(), 0.1), int(labels.max()) + 1
class Meter:
    def __init__(self): self.mean, self.width, self.is_low = 1.0, 1 / 3, False
    def add(self, number):
        self.mean = (self.mean + number) / 2
        if number < 0.01: self.is_low = True
meter = Meter()
def confidence(): return model(torch.ones(2)).softmax(0).max()
def is_first_rank(): return not torch.distributed.is_initialized()
for n, x in enumerate([torch.ones(2)]):
    out = model(x).sum()
    meter.add(out.item()); history.append(out.item())
    teacher = model if False else teacher
    kind = "two" if classes == 2 else "many"
    if n == 500: late = 1
    if {}: pass
    look()
"""
CHANGING = [
    "confidence() > 0.9",
    "out < 0.1",
    "(x > 5).any()",
    "meter.mean < 0.1",
    "meter.is_low",
    "np.mean(history[-9:]) < 0.1",
    "optimizer.param_groups[0]['lr'] < 0.01",
    "model.weight.norm() > 10",
    "False and late is not None",
]
STEADY = [
    "classes > 5",
    "strength > 0",
    "kind == 'two'",
    "meter.width > 1",
    "x.dim() == 4 or len(x) > 8",
    "teacher is not None",
    "not model.training",
    "isinstance(model, nn.DataParallel)",
    "not is_first_rank()",
]


@pytest.mark.parametrize("condition", [*CHANGING, *STEADY])
def test_a_condition_changes_only_if_training_reaches_it(tmp_path, condition):
    job, answers = tmp_path / "job.py", []
    job.write_text(JOB.format(condition))

    def look():
        frame = sys._getframe(1)
        names = dict(frame.f_globals)
        scope = running_scope([FrameCopy(frame.f_code, frame.f_lasti, 20, names, names)])
        last = max((n for n in own_nodes(scope.owner) if type(n) is If), key=lambda n: n.lineno)
        answers.append(may_change(last.test, scope.moved_to(None), since=13))

    runpy.run_path(str(job), {"look": look})
    assert answers == [condition in CHANGING]
