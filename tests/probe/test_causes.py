import pytest

from tests.probe.jobs import probe, trace, traced

LOADED = "for ({name},) in DataLoader(TensorDataset({data}), 16):\n    {use}"
CLASSIFY = "F.cross_entropy(torch.zeros(len(y), {}, *y.shape[1:]), y)"


def loaded(data, use, name="y"):
    return LOADED.format(data=data, use=use, name=name)


def mask(*values):
    return f"torch.tensor({list(values)}).repeat(2, 4, 1)"


CASES = {
    "void in a mask": (
        loaded(mask(0, 1, 2, 255), CLASSIFY.format(3)),
        "label-range",
        "ignore_index=255",
    ),
    "binary mask": (loaded(mask(0, 255), CLASSIFY.format(2)), "label-range", "Divide it by 255"),
    "blurred mask": (
        loaded(mask(0, 31, 64, 90, 128, 200), CLASSIFY.format(3)),
        "bad-data",
        "nearest",
    ),
    "one-based": (
        loaded("torch.arange(32) % 5 + 1", CLASSIFY.format(5)),
        "label-range",
        "Subtract 1",
    ),
    "small head": (
        loaded("torch.arange(32) % 7", CLASSIFY.format(5)),
        "label-range",
        "from 5 to at least 7",
    ),
    "ignored label in a gather": (
        loaded(
            "torch.tensor([0, 1, 2, -100])",
            "torch.zeros(4, 3).gather(1, labels[:, None])",
            "labels",
        ),
        "label-range",
        "masked_fill",
    ),
    "token past a plain table": (
        loaded("torch.tensor([5, 9, 101])", "nn.Embedding(100, 2)(tokens)", "tokens"),
        "vocab-mismatch",
        "If the data's vocabulary has such ids: raise num_embeddings from 100 to at least 102",
    ),
    "token far past a library model's table": (
        "class Model(nn.Embedding):\n    def resize_token_embeddings(self): pass\n"
        + loaded("torch.tensor([5, 9, 9000])", "Model(100, 2)(tokens)", "tokens"),
        "vocab-mismatch",
        "If not, encode the data again with the vocabulary that the model was sized for",
    ),
    "unseen id": (
        loaded("torch.arange(32)", "nn.Embedding(20, 2)(users)", "users"),
        "vocab-mismatch",
        "Raise num_embeddings from 20 to at least 32",
    ),
    "negative padding": (
        loaded("torch.tensor([5, 9, -1])", "nn.Embedding(100, 2)(y)"),
        "index-logic",
        "replace it with a real row",
    ),
    "long sequence": ("nn.Embedding(16, 2)(torch.arange(20))", "sequence-too-long", "within 16"),
    "edge to no node": (
        loaded(
            "torch.tensor([0, 1, 7])",
            "torch.zeros(3).scatter_add(0, edges, torch.ones(3))",
            "edges",
        ),
        "bad-data",
        "cudatriage scan",
    ),
    "logits": (
        "F.binary_cross_entropy(torch.randn(9), torch.ones(9))",
        "missing-activation",
        "with_logits",
    ),
    "epsilon": (
        "F.binary_cross_entropy(torch.ones(2) + 1e-6, torch.ones(2))",
        "missing-activation",
        "clamp",
    ),
    "unscaled target": (
        loaded(mask(0.0, 255.0), "F.binary_cross_entropy(torch.rand_like(y), y)"),
        "label-range",
        "Divide it by 255",
    ),
    "logits as weights": ("torch.multinomial(torch.randn(9), 1)", "missing-activation", "softmax"),
    "bad checkpoint": (
        "model = nn.Linear(1, 1).apply(lambda m: m.bias.data.fill_(torch.nan))\n"
        "torch.bernoulli(model(torch.ones(1)))",
        "non-finite",
        "how it is loaded or initialised",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_numbers_choose_the_cause_and_word_the_fix(tmp_path, name):
    source, cause, advice = CASES[name]
    found = probe(tmp_path, source).cause
    assert found.id == cause and advice in found.fix and found.evidence


@pytest.mark.parametrize(
    ("indexed", "cause"), [("self.cos", "sequence-too-long"), ("x[:16].exp()", "index-logic")]
)
def test_counting_past_the_end_means_length_only_for_a_table(tmp_path, indexed, cause):
    source = f"""
        class Layer(nn.Module):
            def forward(self, x):
                return {indexed}[torch.arange(len(x))]
        layer = Layer()
        layer.cos = torch.zeros(16)
        layer(torch.zeros(20))
    """
    assert traced(tmp_path, source).cause.id == cause


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        ("nn.Embedding(10, 2)(torch.randint(1, 11, (99,)))", "index-logic"),
        ("F.binary_cross_entropy(torch.rand(9), torch.rand(9) * 2 - 1)", "label-range"),
        ("F.binary_cross_entropy(torch.rand(9), nn.Linear(2, 9)(torch.ones(2)))", "index-logic"),
    ],
)
def test_the_origin_tells_code_from_encoding(tmp_path, use, cause):
    assert traced(tmp_path, use).cause.id == cause


@pytest.mark.parametrize(("classes", "advice"), [(6, "Your labels already"), (5, "If 0 means")])
def test_removing_a_shift_is_advised_only_where_the_top_label_would_fit(tmp_path, classes, advice):
    data = "torch.tensor([5] * 16 + [1, 2, 0])"
    source = loaded(data, f"F.cross_entropy(torch.zeros(len(y), {classes}), y - 1)")
    assert traced(tmp_path, source).cause.fix.startswith(advice)


def test_pixels_where_fractions_belong(tmp_path):
    source = loaded("torch.tensor([0.2, 0.7, 310.0])", "torch.zeros(13)[(x * 13).long()]", "x")
    assert traced(tmp_path, source).cause.summary == "The data in sample 2 does not fit this op."


@pytest.mark.parametrize(
    ("model", "cause"),
    [("ImageNet", "label-range"), ("TokenTagger", "label-range"), ("CausalLM", "vocab-mismatch")],
)
def test_only_a_language_models_classes_are_a_vocabulary(tmp_path, model, cause):
    source = f"""
        class {model}(nn.Module):
            def forward(self, y):
                return F.cross_entropy(torch.zeros(2, 21_841), y)
        {model}()(torch.tensor([0, 21_841]))
    """
    assert probe(tmp_path, source).cause.id == cause


@pytest.mark.parametrize("attempt", [probe, trace])
def test_a_loss_that_climbed_means_the_learning_rate(tmp_path, attempt):
    source = """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
        for (x,) in DataLoader(TensorDataset(torch.randn(400, 4)), 8):
            out = model(x)
            torch.bernoulli(out.sigmoid())
            optimizer.zero_grad()
            (out - 1).square().mean().backward()
            optimizer.step()
    """
    job = attempt(tmp_path, source)
    assert job.cause.fix.startswith("Lower the learning rate from 2")
    assert "The loss rose" in job.cause.evidence[0] and job.pinpoint.sample is None
