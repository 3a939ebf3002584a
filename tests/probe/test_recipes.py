"""Recipes that are cut from the op log, and run on other batches."""

import pickle

import pytest
import torch

from cudatriage.probe.checks.requirement import Requirement
from cudatriage.probe.data.datasets import LoaderParts
from cudatriage.probe.history.batches import Batch, Field
from cudatriage.probe.history.field_ranges import ValueCounts
from cudatriage.probe.history.tracer import Tracer
from cudatriage.probe.hooks.events import Epoch
from cudatriage.probe.scan.cutting import Cutter
from cudatriage.probe.scan.recipe import ALL_SIZES, Recipe

TABLE, BUFFER = torch.arange(100).flip(0), torch.zeros(40, dtype=torch.long)
WEIGHT = torch.nn.Parameter(torch.ones(()))


def cut(step, budget=None):
    """The argument that `step` makes of a batch of 3 rows of 5."""
    ids = torch.arange(15).view(3, 5)
    batch = Batch(0, LoaderParts(None, None), None, Epoch(), [Field(("ids",), ids, copy=True)])
    tracer = Tracer(lambda: 0, pytest.fail)
    tracer.log.budget = budget or tracer.log.budget
    tracer.tag(batch)
    tracer.resume()
    try:
        made = step(ids)
    finally:
        tracer.pause()
    need = Requirement.index("target", made, 1000)
    return Cutter(tracer.log, batch, 3).cut(tracer.ref(made), "embedding", need, None)


def view_then_write(ids):
    labels = ids.clone()
    tail = labels[:, 1:]
    labels -= 1
    return tail


def through_a_buffer(ids):
    BUFFER[: ids.numel()] = ids.flatten()
    return BUFFER[: ids.numel()] + 1


STEPS = {
    "a view made before a write": view_then_write,
    "a buffer that is older than the batch": through_a_buffer,
    "a write to the batch itself": lambda ids: ids.add_(2).unsqueeze_(0),
    "a table": lambda ids: TABLE[ids],
    "positions": lambda ids: torch.arange(ids.size(1)),
    "an alias that no op makes": lambda ids: ids.data.view(ids.size(0) * ids.size(1)) * 2,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_saved_recipe_does_to_another_batch_what_the_step_would(name):
    recipe = pickle.loads(pickle.dumps(Recipe([cut(STEPS[name])], ALL_SIZES)))
    other = torch.arange(20, 48).view(4, 7)
    (need,) = recipe.run({("ids",): other})
    assert other.flatten().tolist() == list(range(20, 48))
    assert need.tensor.tolist() == STEPS[name](other).tolist()


@pytest.mark.parametrize(
    "step",
    [lambda ids: (ids * WEIGHT).long(), lambda ids: ids[torch.randperm(3)], lambda ids: TABLE + 1],
)
def test_there_is_no_recipe_through_weights_or_chance_or_without_the_batch(step):
    assert cut(step) is None


def test_a_recipe_outlives_the_values_that_the_log_had_to_drop():
    def step(ids):
        labels = ids.repeat(1, 4000) - 1
        for _ in range(20):
            torch.ones(50_000) * WEIGHT
        return labels

    (need,) = Recipe([cut(step, budget=2**20)], ALL_SIZES).run({("ids",): torch.ones(1, 1).long()})
    assert need.tensor.tolist() == [[0] * 4000]


def test_very_many_values_keep_exact_ends_and_a_whole_histogram():
    total = ValueCounts()
    for start in -300, 0, 700:
        total.update(
            ValueCounts.of(Requirement.index("ids", torch.arange(start, start + 500), 900))
        )
    bins = total.histogram()
    assert (min(total.bad), max(total.bad), total.good[0], max(total.good)) == (-300, 1199, 2, 899)
    assert [sum(count for *_, bad, count in bins if bad is each) for each in (False, True)] == [
        900,
        600,
    ]
