import pytest

from tests.probe.jobs import probe

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2)
    def forward(self, ids, scale=None):
        return self.table(ids)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
    def forward(self, ids):
        return self.blocks[1](ids)
model, bad = Model(), torch.tensor([4])
"""


@pytest.mark.parametrize(
    "call",
    [
        "model(bad)",
        "nn.DataParallel(model)(bad)",
        "model.blocks[1](bad)",
        "torch.compiler.set_stance('force_eager'); torch.compile(model)(bad)",
    ],
)
def test_module_path_starts_at_the_model_and_leaves_wrappers_out(tmp_path, call):
    assert probe(tmp_path, MODEL + call).pinpoint.module == "blocks.1.table"


def test_a_loss_on_its_own_has_no_module(tmp_path):
    job = probe(tmp_path, "nn.NLLLoss()(torch.zeros(1, 2), torch.tensor([2]))")
    assert job.pinpoint.module is None


@pytest.mark.parametrize(
    ("name", "use"), [("ids", "{}"), ("batch['ids']", "{}.clone()"), ("holder.ids", "{}")]
)
def test_variable_is_the_name_in_the_statement(tmp_path, name, use):
    source = f"""
        import types
        alias = ids = torch.tensor([7])
        batch, holder = {{"ids": ids}}, types.SimpleNamespace(ids=ids)
        F.embedding(
            {use.format(name)}, torch.zeros(4, 2)
        )
    """
    assert probe(tmp_path, source).pinpoint.variable == name


STEPS = """
def sgd(): return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.1)
class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {{}})
        self.inner = inner
    def step(self): self.inner.step()
{}
torch.zeros(1)[torch.tensor([1])]
"""


@pytest.mark.parametrize(
    "loop",
    [
        "one = sgd()\nfor _ in range(6): one.step()",
        "g, d = sgd(), sgd()\nfor _ in range(6): d.step(); g.step()",
        "outer = Lookahead(sgd())\nfor _ in range(6): outer.step()",
        "w = [nn.Parameter(torch.zeros(1))]\n"
        "phases = [torch.optim.SGD(w, lr=1), torch.optim.Adam(w)]\n"
        "for phase in phases:\n  for _ in range(3): phase.step()",
    ],
    ids=["plain", "gan", "nested", "phases"],
)
def test_step_counts_training_steps(tmp_path, loop):
    assert probe(tmp_path, STEPS.format(loop)).pinpoint.step == 6


def test_global_step_is_the_jobs_own_count(tmp_path):
    pinpoint = probe(tmp_path, "global_step = 9000\ntorch.zeros(1)[torch.tensor([1])]").pinpoint
    assert (pinpoint.step, pinpoint.global_step) == (0, 9000)


def test_history_holds_unscaled_losses_and_the_learning_rate(tmp_path):
    source = """
        weight = nn.Parameter(torch.zeros(()))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.25), torch.amp.GradScaler("cpu")
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(weight + 3).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.bernoulli(torch.tensor([torch.nan]))
    """
    history = {series.name: series.points for series in probe(tmp_path, source).pinpoint.history}
    assert history == {
        "loss": ((0, 3.0), (1, 2.75)),
        "largest_grad": ((0, 1.0), (1, 1.0)),
        "lr": ((0, 0.25), (1, 0.25)),
    }


@pytest.mark.parametrize(
    "use", ["data[0]", "list(DataLoader(data))", "list(DataLoader(data, num_workers=1))"]
)
def test_a_dataset_may_handle_its_own_index_errors(tmp_path, use):
    source = f"""
        class Careful(Dataset):
            def __len__(self): return 2
            def __getitem__(self, i):
                try:
                    return torch.zeros(1)[torch.tensor([5])]
                except IndexError:
                    return torch.zeros(1)
        data = Careful()
        {use}
    """
    assert probe(tmp_path, source).records == []


def test_memory_does_not_grow_with_steps(tmp_path):
    source = """
        import gc
        model = nn.Embedding(5, 5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def objects_after(steps):
            for (ids,) in DataLoader(TensorDataset(torch.randint(5, (steps,)))):
                F.cross_entropy(model(ids), ids).backward()
                optimizer.step()
            gc.collect()
            return len(gc.get_objects())
        before = objects_after(1100)  # which fills the history of losses
        assert objects_after(600) - before < 50
    """
    assert probe(tmp_path, source).records == []


def test_steps_are_counted_once_after_a_step_has_raised_and_through_a_wrapper(tmp_path):
    source = """
        import contextlib
        class Wrapper(torch.optim.Optimizer):
            def step(self): inner.step()
        weights = [nn.Parameter(torch.ones(1))]
        inner, outer = torch.optim.SGD(weights, 0.1), Wrapper(weights, {})
        with contextlib.suppress(ZeroDivisionError):
            inner.step(lambda: 1 / 0)
        for _ in range(3):
            outer.step()
        F.one_hot(torch.tensor([3]), 3)
    """
    assert probe(tmp_path, source).pinpoint.step == 3
