"""A scan lists exactly the samples that the job's own step would fail on."""

import pytest

from tests.scan.jobs import listed, scan

# Each case has a loader of its own. Only samples 21 and 42 hold a 9, and they are bad or not.
CHAINS = """
    import numpy as np
    def data(ragged):
        rows = [torch.arange(n, n + (4 + n % 5 if ragged else 6)) % 4 + 1 for n in range(45)]
        rows[21][0] = rows[42][2] = 9
        return rows
    def pad(rows):
        ids = nn.utils.rnn.pad_sequence(rows, True)
        return {{"ids": ids, "keep": (ids != 0) & (ids != 9)}}
    def remap(ids):
        ids = ids.clone()
        ids[:, 1:][ids[:, 1:] == 9] = 1
        return ids
    head = nn.Linear(2, 5)
    for use, ragged in [{cases}]:
        for batch in DataLoader(data(ragged), 4, shuffle=True, drop_last=True, collate_fn=pad):
            ids, keep = batch["ids"].cuda(), batch["keep"].cuda()
            B, T = ids.shape
            y = use()
            F.cross_entropy(head(torch.ones(y.numel(), 2)), y.reshape(-1)).backward()
"""
CASES = {
    "ids": [21, 42],
    "(ids - 1).clamp(min=0).float().long()": [21, 42],
    "ids[:, 1:]": [42],
    "ids[:, 1:T].contiguous().view(B * (T - 1))": [42],
    "ids[:, :2]": [21],
    "ids.flip(0).t()": [21, 42],
    "ids.masked_fill(~keep, -100)": [],
    "ids[keep]": [],
    "remap(ids)": [21],
    "torch.tensor([0, 1, 2, 3, 4, 0, 0, 0, 0, 2])[ids]": [],
    "torch.from_numpy(np.array(ids.cpu().tolist()))": [21, 42],
}


@pytest.mark.parametrize("ragged", [False, True])
def test_the_list_is_exact_through_each_chain(tmp_path, ragged):
    cases = ", ".join(f"(lambda: {use}, {ragged})" for use in CASES)
    done, report = scan(tmp_path, CHAINS.format(cases=cases))
    assert dict(zip(CASES, listed(report), strict=True)) == CASES
    assert done.returncode == 1
    through_numpy = report["audit"]["loaders"][-1]
    assert [row["inferred"] for row in through_numpy["bad"]].count(True) == 1
    assert 'batch["ids"]' in through_numpy["unchecked_fields"]


KINDS = """
    table, net = nn.Embedding(8, 2), nn.Linear(3, 1)
    stored = torch.arange(8)[None]
    pad = lambda rows: nn.utils.rnn.pad_sequence(rows, True)
    lengths = [torch.ones(11 if n == 30 else 3 + n // 4 % 4).long() for n in range(40)]
    for ids in DataLoader(lengths, 4, collate_fn=pad): table(torch.arange(ids.size(1))) + table(ids)
    for ids in DataLoader(list(lengths), 4, collate_fn=pad):
        table(ids) + table(stored[:, : ids.size(1)])
    for ids in DataLoader(list(lengths), 4, collate_fn=pad):
        ids = ids[:, :8]
        table(torch.arange(ids.size(1))) + table(ids)

    loader = DataLoader(list(lengths), 4, collate_fn=pad)
    for ids in (batch for epoch in range(2) for batch in loader):
        ids = ids[:, -8:] if ids.size(1) > 8 else ids
        table(torch.arange(ids.size(1))) + table(ids)

    x, y = torch.rand(40, 3), torch.rand(40, 1)
    x[33, 1], x[34, 0], y[35] = torch.nan, torch.inf, 255
    for a, b in DataLoader(TensorDataset(x, y), 4): F.binary_cross_entropy(net(a).sigmoid(), b)
    for a, b in DataLoader(TensorDataset(x, y), 4): net(a.nan_to_num(0, 0, 0))
    for a, b in DataLoader(TensorDataset(x, y), 4): (net.bias - a)[a.isfinite()].sum()
    for a, b in DataLoader(TensorDataset(x, y), 4):
        net((b - 200).abs().neg().add(200).log().expand(4, 3))

    groups = [torch.tensor([0, 2 if n < 12 else n]) for n in range(40)]
    for g in DataLoader(groups, 4):
        torch.zeros(int(g.max()) + 1).scatter_add(0, g.flatten(), net.bias.expand(8))
"""


def test_lengths_floats_and_sizes_that_follow_the_data(tmp_path):
    assert listed(scan(tmp_path, KINDS)[1]) == [[30], [30], [], [], [33, 34, 35], [], [], [], []]


def test_a_graph_is_listed_wherever_it_falls_in_its_batch(tmp_path):
    source = """
        from torch_geometric.data import Data
        from torch_geometric.loader import DataLoader
        from torch_geometric.nn import GCNConv
        ring = lambda n: torch.stack([torch.arange(n), torch.arange(1, n + 1) % n])
        graph = lambda n: Data(torch.ones(3 + n % 4, 2), ring(3 + n % 4) + (n in (17, 23)))
        graphs = list(map(graph, range(30)))
        conv = GCNConv(2, 2)
        for batch in DataLoader(graphs, 4): conv(batch.x, batch.edge_index)
    """
    _, report = scan(tmp_path, source)
    assert listed(report) == [[17, 23]]
    assert "has 4 nodes" in report["events"][0]["causes"][0]["summary"]


def test_a_field_that_only_gives_a_length_is_not_taken_for_checked(tmp_path):
    source = """
        table = nn.Embedding(8, 2)
        rows = [torch.tensor([1, 2, 9 if n == 33 else 3]) for n in range(60)]
        for ids in DataLoader(rows, 4):
            ids = ids.cuda()
            table(torch.arange(ids.size(1))) + table(torch.tensor(ids.tolist()))
    """
    done, report = scan(tmp_path, source)
    loader = report["audit"]["loaders"][0]
    assert (loader["samples"], loader["unchecked_fields"]) == ([33], ["batch"])
    assert loader["checks"][0]["sizes_only"] and "the batch's size" in done.stderr + done.stdout


PLACEHOLDERS = """
    ids = torch.ones(40, 11).long()
    ids[:, :2] = 4
    ids[[17, 30], 5], ids[25, 0] = 4, 1  # a placeholder too many, and one too few
    table, project = nn.Embedding(5, 8), nn.Linear(6, 8)  # 8 is also a batch's image patches
    for text, image in DataLoader(TensorDataset(ids, torch.rand(40, 2, 6)), 4):
        places, features = (text.cuda() == 4)[..., None].expand(-1, -1, 8), project(image)
        if {is_strict} and places.sum() != features.numel(): raise ValueError("no match")
        table(text).masked_scatter(places, features).sum().backward()
"""


@pytest.mark.parametrize(("is_strict", "bad"), [(False, [17, 30]), (True, [17, 25, 30])])
def test_placeholders_must_agree_with_the_image_as_far_as_the_job_says(tmp_path, is_strict, bad):
    assert listed(scan(tmp_path, PLACEHOLDERS.format(is_strict=is_strict))[1]) == [bad]


ROWS = """
class Rows(Dataset):
    def __len__(self):
        return 900
    def __getitem__(self, i):
        return {ids}

table = nn.Embedding(10, 2)
for ids in DataLoader(Rows(), {size}):
    table({used}).sum().backward()
"""


@pytest.mark.parametrize(
    ("ids", "size", "used", "bad"),
    [
        # Each sample decides its own values, so many batches are checked as one.
        ("torch.tensor([1, 11, 12] if i in (450, 899) else [1, 2, 3])", 2, "ids - 1", [450, 899]),
        # Samples of different lengths do not stack, which the job never asks of them.
        ("torch.full((2 + i % 3,), 10 * (i == 701))", 1, "ids", [701]),
        # Only within the job's own batch do the ids lie close together.
        ("torch.tensor([i, i + (50 if i == 700 else 1)])", 2, "ids - ids.min()", [700]),
    ],
)
def test_joining_batches_changes_no_verdict(tmp_path, ids, size, used, bad):
    _, report = scan(tmp_path, ROWS.format(ids=ids, size=size, used=used))
    (loader,) = report["audit"]["loaders"]
    assert ([row["sample"] for row in loader["bad"]], loader["checked"]) == (bad, 900)
    if used == "ids - 1":
        assert [(row["value"], row["count"]) for row in loader["bad"]] == [(10, 2)] * 2


def test_joining_batches_still_counts_each_of_many_classes(tmp_path):
    source = "for y in DataLoader([n % 300 for n in range(6000)], 20): F.one_hot(y, 300)"
    (check,) = scan(tmp_path, source)[1]["audit"]["loaders"][0]["checks"]
    assert (check["census"]["distinct"], check["census"]["values"][0]["samples"]) == (300, 20)


def test_a_kind_that_a_real_step_has_met_gets_no_trial(tmp_path):
    source = """
    for y in DataLoader([9 * (n % 4 == 1) for n in range(80)], 4):
        print("step", y.tolist())
        F.one_hot(y, 3)
    """
    done, report = scan(tmp_path, source)
    assert listed(report) == [list(range(1, 80, 4))]
    assert set(done.stdout.splitlines()) == {"step [0, 9, 0, 0]"}
