import pytest

from tests.probe.jobs import probe, trace, traced


def origin_of(job):
    origin = job.pinpoint.origin
    return origin and (origin.line, origin.op, origin.before, origin.after)


LABELS = """
labels = torch.tensor([1, 2, 3, 1, 2, 0, 3, 2])
for (y,) in DataLoader(TensorDataset(labels), 4):
    {}  # origin
    y = torch.stack([y, y]).t().contiguous()
    F.cross_entropy(torch.zeros(8, 4), y.view(-1))
"""


@pytest.mark.parametrize(
    ("statement", "op", "before", "after", "sample"),
    [
        ("y = y - 1", "sub", 0, -1, 5),
        ("y -= 1", "sub", 0, -1, 5),
        ("y[1:] += 1", "add", 3, 4, 2),
        ("y = y.masked_fill(y == 0, -5)", "masked_fill", 0, -5, 5),
        ("y[y == 0] = 255", "index_put", None, 255, None),
        ("y = (y / 3 * 4).long()", "mul", 1.0, 4.0, 2),
        ("y = (y.to(torch.uint8) - 1).long()", "sub", 0, 255, 5),
        ("y = F.pad(y[1:], (0, 1), value=-1)", "constant_pad_nd", None, -1, None),
    ],
)
def test_where_a_label_went_bad(tmp_path, statement, op, before, after, sample):
    job = traced(tmp_path, LABELS.format(statement))
    assert origin_of(job) == (job.line("origin"), op, before, after)
    assert job.pinpoint.sample == sample


@pytest.mark.parametrize("copy", ["pass", "y = y * 1"])
def test_a_write_through_numpy_blames_nothing(tmp_path, copy):
    job = traced(tmp_path, LABELS.format(f"{copy}; y.numpy()[:] = y.numpy()[::-1] - 1"))
    assert (job.pinpoint.origin, job.pinpoint.sample, job.pinpoint.arrived_bad) == (None,) * 3


def test_a_value_that_arrived_bad_has_no_origin_though_it_changed(tmp_path):
    source = """
        for (y,) in DataLoader(TensorDataset(torch.tensor([1, 2, 255])), 3):
            F.one_hot(y - 1, 4)
    """
    found = traced(tmp_path, source).pinpoint
    assert (found.value, found.origin, found.sample, found.arrived_bad) == (254, None, 2, True)


def test_positions_past_the_table(tmp_path):
    source = """
        positions = torch.arange(10)  # origin
        F.embedding(positions[None].expand(2, -1), torch.zeros(8, 2))
    """
    job = trace(tmp_path, source)
    assert origin_of(job) == (job.line("origin"), "arange", None, 8)
    assert job.cause.id == "sequence-too-long"


TRAINING = """
x = torch.rand(64, 6) + 1
{prepare}
model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), foreach={foreach})
for step, (features,) in enumerate(DataLoader(TensorDataset(x), 4)):
    {transform}  # origin
    scores = model(features)
    {loss}
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach={foreach})
    optimizer.step()
torch.bernoulli(model(x).sigmoid())
"""
BCE = "loss = F.binary_cross_entropy(scores.sigmoid(), torch.ones(4, 1))"


def training(prepare, transform, loss=BCE, foreach=False):
    return TRAINING.format(prepare=prepare, transform=transform, loss=loss, foreach=foreach)


@pytest.mark.parametrize(("op", "value", "after"), [("sqrt", -4.0, "nan"), ("log", 0.0, "-inf")])
def test_an_undefined_op_on_one_samples_data(tmp_path, op, value, after):
    job = traced(tmp_path, training(f"x[13, 2] = {value}", f"features = features.{op}()"))
    assert origin_of(job) == (job.line("origin"), op, value, after)
    assert (job.pinpoint.sample, job.cause.id) == (13, "bad-data")
    assert job.pinpoint.chain[0] == job.pinpoint.origin and job.pinpoint.chain[-1].after == "nan"


def test_a_nan_in_the_data(tmp_path):
    job = trace(tmp_path, training("x[13, 2] = torch.nan", "features = features * 2"))
    assert (job.pinpoint.origin, job.pinpoint.sample, job.cause.id) == (None, 13, "bad-data")


@pytest.mark.parametrize("foreach", [False, True])
def test_a_nan_that_sat_in_the_weights(tmp_path, foreach):
    source = training(
        "x[13, 2] = -4", "features = features.sqrt()", "loss = scores.mean()", foreach
    )
    job = trace(tmp_path, source)
    assert origin_of(job) == (job.line("origin"), "sqrt", -4.0, "nan")
    assert (job.pinpoint.step, job.pinpoint.origin.step, job.pinpoint.sample) == (16, 3, 13)
    assert "--keep-going" not in job.cause.fix


def test_a_nan_born_in_backward_gets_its_forward_line(tmp_path):
    transform = "features = (features * model[1].weight[:6]).sqrt()"
    job = trace(tmp_path, training("x[13, 2] = 0", transform))
    assert origin_of(job)[:2] == (job.line("origin"), "sqrt") and job.pinpoint.origin.backward
    assert job.pinpoint.sample == 13


def test_a_nan_kept_by_running_statistics(tmp_path):
    source = """
        x = torch.rand(32, 3)
        x[13, 1] = -1
        model = nn.BatchNorm1d(3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for (rows,) in DataLoader(TensorDataset(x), 4):
            model(rows.log())  # origin
            optimizer.step()
        torch.bernoulli(model.eval()(x).sigmoid())
    """
    job = trace(tmp_path, source)
    assert (origin_of(job), job.pinpoint.sample) == ((job.line("origin"), "log", -1.0, "nan"), 13)


def test_an_overflow_in_half_precision(tmp_path):
    job = traced(tmp_path, training("x[13, 2] = 20", "features = features.half().exp().float()"))
    assert origin_of(job) == (job.line("origin"), "exp", 20.0, "inf")
    assert "float16" in job.cause.summary


ATTENTION = """
scores = torch.randn(3, 3)
{}
scores = scores + torch.full((3, 3), -torch.inf).triu({})
weights = scores.softmax(-1)  # softmax
torch.multinomial(weights, 1)
"""


def test_a_mask_is_not_blamed_for_an_overflow_beside_it(tmp_path):
    job = traced(tmp_path, ATTENTION.format("scores[1, 1:2].fill_(99).exp_()  # origin", 1))
    assert origin_of(job) == (job.line("origin"), "exp", 99.0, "inf")


def test_a_fully_masked_row_goes_bad_at_the_softmax(tmp_path):
    job = traced(tmp_path, ATTENTION.format("", 0))
    assert origin_of(job) == (job.line("softmax"), "softmax", "-inf", "nan")
    assert "masked" in job.cause.summary


def test_an_overflow_that_the_scaler_skipped_is_not_blamed(tmp_path):
    source = """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
        for offset in (1, 1, -5):
            with torch.autocast("cpu", dtype=torch.float16):
                out = model(torch.ones(1, 2)).float().tanh()
            root = (out + offset).sqrt()  # origin
            scaler.scale(F.binary_cross_entropy(root.sigmoid(), torch.ones(1, 1))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    """
    job = trace(tmp_path, source)
    assert origin_of(job)[:2] == (job.line("origin"), "sqrt") and job.pinpoint.step == 0


def test_nan_cast_to_an_index(tmp_path):
    source = """
        cell = (torch.zeros(2) / torch.tensor([1.0, 0.0])).long()  # origin
        torch.zeros(5)[cell]
    """
    job = traced(tmp_path, source)
    assert origin_of(job) == (job.line("origin"), "div", 0.0, "nan")
    assert job.cause.id == "non-finite"


def test_over_budget_the_origin_is_coarse_and_memory_stays_bounded(tmp_path):
    source = """
        from cudatriage.probe.installation import installation
        x = torch.full((500_000,), -1.0).sqrt()  # origin
        for _ in range(40):
            x = x * 2
            log = installation.history.log
            assert log is None or log.held <= 10 * 2**20
        torch.bernoulli(x)
    """
    job = traced(tmp_path, source, env={"CUDATRIAGE_TRACE_MB": "10"})
    assert origin_of(job) == (job.line("origin"), "sqrt", None, None)


@pytest.mark.parametrize(("budget", "sample"), [("12", 13), ("1", None)])
def test_a_nan_in_weights_that_outgrow_the_budget(tmp_path, budget, sample):
    source = """
        x = torch.rand(32, 500)
        x[13, 2] = -1
        model = nn.Linear(500, 1000)
        optimizer = torch.optim.Adam(model.parameters())
        for (rows,) in DataLoader(TensorDataset(x), 4):
            optimizer.zero_grad()
            model(rows.sqrt()).sum().backward()  # origin
            optimizer.step()
        torch.bernoulli(model(x).sigmoid())
    """
    job = trace(tmp_path, source, env={"CUDATRIAGE_TRACE_MB": budget})
    assert origin_of(job)[:2] == (job.line("origin"), "sqrt") and job.pinpoint.sample == sample


def test_other_threads_are_traced(tmp_path):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        def shift(y):
            return y - 1  # origin
        F.one_hot(ThreadPoolExecutor().submit(shift, torch.tensor([0])).result(), 2)
    """
    job = traced(tmp_path, source)
    assert origin_of(job) == (job.line("origin"), "sub", 0, -1)


def test_tracing_leaves_results_and_random_numbers_alone(tmp_path):
    source = training("", "features = F.dropout(features)")
    source += "open(__file__ + '.out', 'a').write(f'{loss.item()} {torch.rand(1).item()}\\n')"
    probe(tmp_path, source)
    probe(tmp_path, source, trace_from=2)
    plain, traced = (tmp_path / "train.py.out").read_text().splitlines()
    assert plain == traced


def test_before_a_native_crash_the_last_bad_tensor_is_on_record(tmp_path):
    source = """
        mask = torch.full((2,), -torch.inf)
        sizes = torch.tensor([4.0, -9.0]).sqrt()  # origin
        boxes = sizes * 2  # last
        masked = mask + 1
    """
    job = probe(tmp_path, source, trace_from=0, after_native_crash=True)
    found = job.all("suspect")[-1]["pinpoint"]
    assert (found["value"], found["site"]["line"]) == ("nan", job.line("last"))
    assert found["origin"]["line"] == job.line("origin")
