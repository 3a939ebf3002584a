"""Lookups inside torch.compile, which are judged on the host from copies of their integers."""

import json
import textwrap

import pytest

from tests.probe.jobs import PRELUDE
from tests.simulator import SIMULATOR
from tests.support import cudatriage, run_alone, write_script

pytestmark = pytest.mark.slow  # each job imports the compiler

# Sample 77 has the id 6, which is not new. With `shift` 4 it is beyond the table.
JOB = """
device = {device!r}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.other, self.table = nn.Embedding(10, 3), nn.Embedding(10, 3)
    def forward(self, ids, shift):
        first = self.other(ids)
        moved = ids + shift  # origin
        {between}
        return (first + self.table(moved)).sum()  # site
ids = torch.arange(240).view(120, 2) * 5 % 7
ids[:, 1] %= 5
shifts = torch.tensor([0, 4]).repeat(120, 1)
{plant}
net = Net().to(device)
compiled = torch.compile(net, backend={backend!r}, {options})
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for rows, shift in DataLoader(TensorDataset(ids, shifts), 7):
    loss = compiled(rows.to(device, non_blocking=True), shift.to(device, non_blocking=True))
    optimizer.zero_grad(); loss.backward(); optimizer.step()
print(net.table.weight.cpu().tolist())
"""
PARTS = {"device": "cpu", "between": "pass", "backend": "eager", "options": ""}
NEW, ORDINARY = "ids[77, 1] = 8", "ids[77, 1] = 6"


def triage(folder, source, *words, env=None):
    write_script(folder, PRELUDE + textwrap.dedent(source))
    words = (*(words or ["watch"]), "-o", "out.json", "--", "python", "train.py")
    done = cudatriage(*words, cwd=folder, env=env or {})
    return done, json.loads((folder / "out.json").read_text())


def job(plant, **parts):
    return JOB.format(**PARTS | parts, plant=plant)


def assert_explained(report, value):
    found = report["pinpoint"]
    assert (found["value"], found["index"], found["limit"]) == (value, [0, 1], 10)
    assert (found["sample"], found["step"], found["module"]) == (77, 11, "table")
    assert found["site"]["code"].endswith("# site") and found["variable"] == "moved"
    assert found["origin"]["code"].endswith("# origin")
    assert (report["warnings"], report["notes"]) == ([], [])


@pytest.mark.parametrize(
    "parts", [{"options": "dynamic=True"}, {"between": "torch._dynamo.graph_break()"}]
)
def test_an_unusual_batch_is_judged_before_the_launch(tmp_path, parts):
    assert_explained(triage(tmp_path, job(NEW, **parts))[1], 12)


def test_an_ordinary_batch_is_judged_after_the_device_has_died(tmp_path):
    done, report = triage(tmp_path, job(ORDINARY, device="sim"), env=SIMULATOR)
    assert "device-side assert triggered" in done.stderr
    assert_explained(report, 10)


def test_run_judges_every_call_of_a_graph_that_it_keeps(tmp_path):
    source = job(ORDINARY, backend="aot_eager")
    assert_explained(triage(tmp_path, source, "run", "--keep-compile")[1], 10)


def test_an_index_that_is_made_from_floats_is_only_a_candidate(tmp_path):
    source = job("", device="sim", between="moved = (moved * 1.0).long()")
    source += "torch.sim.fail('a.py:1: f: Assertion `index out of bounds` failed.'); loss.item()"
    _, report = triage(tmp_path, source, env=SIMULATOR)
    assert "embedding at train.py:16, which needs 0 to 9" in " ".join(report["warnings"])


def test_a_healthy_job_ends_alike_and_reuses_its_kernels(tmp_path):
    source = job("", backend="inductor") + "print(torch._dynamo.utils.counters['inductor'])"
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    plain = run_alone(write_script(tmp_path, PRELUDE + source, "plain.py"), env=cache)
    done, report = triage(tmp_path, source, env=cache)
    weights, counts = done.stdout.splitlines()
    assert weights == plain.stdout.splitlines()[0] and report["pinpoint"] is None
    assert "fxgraph_cache_hit" in counts and "fxgraph_cache_miss" not in counts


def test_an_ordinary_step_never_waits(tmp_path):
    counting = "optimizer.step(); print(torch.sim.synchronisations)"
    source = job("", device="sim").replace("optimizer.step()", counting)
    waits = triage(tmp_path, source, env=SIMULATOR)[0].stdout.splitlines()
    assert waits[5] == waits[-2]


def test_a_step_that_is_compiled_whole_gets_the_same_graphs(tmp_path):
    source = """
        sizes = []
        def backend(graph, inputs):
            sizes.append(len(graph.graph.nodes))
            return graph.forward
        net = nn.Embedding(7, 2)
        optimizer = torch.optim.Adam(net.parameters())
        @torch.compile(backend=backend)
        def step(ids):
            loss = net(ids).square().sum()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        for ids in DataLoader(torch.arange(80) % 7, 4): step(ids)
        print(sizes, net.weight.tolist())
    """
    done, report = triage(tmp_path, source)
    assert done.stdout == run_alone(tmp_path / "train.py").stdout != ""
    assert (report["attempts"][0]["steps"], report["notes"]) == (20, [])


GUARDED = """
import cudatriage
from torch.utils.checkpoint import checkpoint
table, scores = torch.rand(5, 3), torch.rand(2, 5, 3, requires_grad=True)
def masked_in_place(ids):
    ids = ids.clone()
    ids[ids > 4] = 0
    return table[ids]
def masked_by_floats(ids):
    ids = ids.clone()
    ids.masked_fill_(table[:2] < 2, 0)
    return table[ids]
def unused(ids):
    table[ids]
    return table + ids.sum()
def loss(ids):
    return F.cross_entropy(scores, ids)
def one_hot(ids):
    return F.one_hot(ids, 6)
def positions(ids):
    return table[torch.arange(ids.numel(), device=ids.device)]
def checkpointed(ids):
    return checkpoint(lambda x: scores.gather(1, x[:, None]), ids, use_reentrant=False)
def nothing(graph, inputs):
    return lambda *args: graph(*(each * 0 if each.dtype is torch.int64 else each for each in args))
for function in (
    masked_in_place, masked_by_floats, unused, loss, one_hot, positions, checkpointed
):
    try:
        with cudatriage.guard():
            torch.compile(function, backend=nothing)(torch.tensor([[0, 1, 2], [3, 7, 4]]))
        print("passed")
    except cudatriage.DeviceAssertError as error:
        found = error.pinpoint
        print(found["op"], found["value"], found["index"], found["site"]["code"].split()[1][:5])
"""


def test_a_guard_stops_only_what_the_integers_prove(tmp_path):
    done = run_alone(write_script(tmp_path, PRELUDE + GUARDED))
    assert done.stdout.splitlines() == [
        *["passed"] * 3,
        "cross_entropy 7 [1, 1] F.cro",
        "one_hot 7 [1, 1] F.one",
        "__getitem__ 5 [5] table",
        "gather 7 [1, 0, 1] check",
    ], done.stderr
