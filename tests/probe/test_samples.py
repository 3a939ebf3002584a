import json

import pytest

from tests.probe.jobs import probe, traced

# Sample 23 alone holds the bad label.
MASKS = """
masks = torch.randint(5, (40, 3, 4))
masks[23, 1, 2] = 9
data = TensorDataset(masks)
"""


@pytest.mark.parametrize(
    "loader",
    [
        "DataLoader(data, 6, shuffle=True)",
        "DataLoader(data, 6, shuffle=True, num_workers=2)",
        "DataLoader(data, 6, shuffle=True, num_workers=2, in_order=False)",
        "DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data, 2, 1, False))",
        "list(DataLoader(data, 6, shuffle=True))",
        "DataLoader(data, 1)",
    ],
)
def test_one_attempt_finds_a_sample_that_arrived_bad(tmp_path, loader):
    job = probe(tmp_path, MASKS + f"for (m,) in {loader}: F.one_hot(m.transpose(0, 2), 5)")
    assert (job.pinpoint.sample, job.pinpoint.arrived_bad) == (23, True)
    assert job.pinpoint.origin is None and job.finding.trace_from is None


def test_persistent_workers_after_an_abandoned_epoch(tmp_path):
    source = """
loader = DataLoader(data, 4, shuffle=True, num_workers=2, persistent_workers=True)
next(iter(loader))
for (m,) in loader: F.one_hot(m, 5)
"""
    assert probe(tmp_path, MASKS + source).pinpoint.sample == 23


def test_a_subset_of_a_folder_gives_index_file_and_getitem(tmp_path):
    source = """
        class Folder(Dataset):
            def __init__(self):
                self.samples = [(f"birds/{i}.jpg", 7 if i == 15 else i % 5) for i in range(20)]
            def __len__(self): return 20
            def __getitem__(self, i):  # getitem
                return torch.zeros(5), self.samples[i][1]
        for logits, y in DataLoader(Subset(Folder(), range(10, 20)), 4):
            F.cross_entropy(logits, y)
    """
    job = probe(tmp_path, source)
    found = job.pinpoint
    assert (found.sample, found.underlying_sample, found.sample_path) == (5, 15, "birds/15.jpg")
    assert (found.dataset.name, found.dataset.line) == ("Folder", job.line("getitem"))


# Samples 5 and 6 both hold a 9, so a value alone cannot tell them apart.
RAGGED = """
from torch.nn.utils.rnn import pad_sequence
data = [torch.arange(n) % 5 for n in (3, 4, 2, 5, 3, 2, 6, 4)]
data[5][1] = data[6][{second}] = 9
def by_length(batch): return sorted(batch, key=len, reverse=True)
for ids in DataLoader(data, 4, collate_fn=lambda batch: {collate}):
    for part in ids if isinstance(ids, list) else [ids]:
        F.one_hot(part, 5)
"""


@pytest.mark.parametrize(
    ("collate", "second", "sample"),
    [
        ("torch.cat(batch)", 3, 5),
        ("pad_sequence(batch, batch_first=True)", 0, 5),
        ("pad_sequence(batch)", 0, 6),
        ("list(batch)", 0, 5),
        ("pad_sequence(by_length(batch), batch_first=True)", 1, None),
        ("pad_sequence(by_length(batch), batch_first=True)", "0:0", 5),
    ],
)
def test_custom_collates(tmp_path, collate, second, sample):
    found = probe(tmp_path, RAGGED.format(collate=collate, second=second)).pinpoint
    assert (found.sample, found.batch) == (sample, (4, 5, 6, 7))


def test_padding_belongs_to_no_sample(tmp_path):
    source = RAGGED.format(collate="pad_sequence(batch, True, -1)", second=0)
    found = probe(tmp_path, source).pinpoint
    assert (found.value, found.sample, found.batch) == (-1, None, (0, 1, 2, 3))


def test_an_iterable_dataset_numbers_its_samples_by_position(tmp_path):
    source = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter(range(8))
        for y in DataLoader(Stream(), 4): F.one_hot(y, 6)
    """
    found = probe(tmp_path, source).pinpoint
    assert (found.sample, found.batch, found.dataset.name) == (6, (4, 5, 6, 7), "Stream")


@pytest.mark.parametrize(
    ("use", "sample"),
    [
        ("m.permute(2, 0, 1).contiguous().flatten()", 23),
        ("m[torch.randperm(len(m))]", 23),
        ("m[m > 0]", 23),
        ("torch.tensor([0, 0, 1, 1, 2, 0, 0, 0, 0, 7])[m]", 23),
        ("F.interpolate(m[:, None].float(), scale_factor=2).long()", 23),
        ("m.amax((1, 2))", 23),
        ("m.amax(0)", None),
        ("m.topk(2).values", 23),
        ("torch.eye(10)[m.flip(0)].argmax(-1)", 23),
        ("torch.bucketize(m, torch.arange(6))", 23),
        ("torch.maximum(m, m.roll(1, 0))", None),
        ("m.flatten().sort().values", None),
        ("torch.from_numpy(m.numpy()[::-1].copy())", None),
    ],
)
def test_the_trace_follows_a_sample_or_gives_the_batch(tmp_path, use, sample):
    source = MASKS + f"for (m,) in DataLoader(data, 6, shuffle=True): F.one_hot({use}, 5)"
    found = traced(tmp_path, source).pinpoint
    assert found.sample == sample
    assert 23 in found.batch and len(found.batch) <= 6


def test_a_finished_loop_leaves_no_batch_behind(tmp_path):
    source = MASKS + "for (m,) in DataLoader(data, 6): pass\nF.one_hot(torch.tensor([8]), 5)"
    assert probe(tmp_path, source).pinpoint.batch is None


# Each trial applies one random chain to the labels and to a tensor of their true owners.
CHAINS = """
import json, random
from cudatriage import DeviceAssertError

def random_move(rng, shape):
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    start, stride = rng.randrange(shape[dim]), rng.randint(1, 2)
    order = torch.tensor([rng.randrange(shape[dim]) for _ in range(shape[dim])])
    window = (slice(None),) * dim + (slice(start // 2, None, stride),)
    def overwrite(t):
        t = t.clone()
        t.narrow(dim, start, 1).copy_(t.narrow(dim, 0, 1).clone())
        return t
    return rng.choice([
        lambda t: t.transpose(dim, other), lambda t: t.contiguous(), lambda t: t.clone(),
        lambda t: t.flatten(min(dim, other), max(dim, other)), lambda t: t.unsqueeze(dim),
        lambda t: t.reshape(shape[::-1]), lambda t: t[window], lambda t: t.flip(dim),
        lambda t: t.roll(start, dim), lambda t: torch.cat([t[window], t], dim),
        lambda t: torch.stack([t.flip(dim), t], other), lambda t: t.index_select(dim, order),
        lambda t: t.repeat_interleave(2, dim), overwrite,
    ])

answers = []
for seed in range(TRIALS):
    rng = random.Random(seed)
    labels = torch.randint(5, (8, 4, 4))
    for _ in range(rng.randint(1, 4)):
        labels[rng.randrange(8), rng.randrange(4), rng.randrange(4)] = 9
    owners = torch.arange(8).view(8, 1, 1).expand(8, 4, 4)
    first, second = DataLoader(TensorDataset(labels, owners), 4, shuffle=True)
    values, truth = first if seed % 2 else map(torch.cat, zip(second, first))
    for _ in range(rng.randint(0, 5)):
        move = random_move(rng, tuple(values.shape))
        values, truth = move(values), move(truth)
    try:
        F.one_hot(values, 5)
    except DeviceAssertError as error:
        answers.append([error.pinpoint["sample"], int(truth[tuple(error.pinpoint["index"])])])
open(__file__ + ".json", "w").write(json.dumps(answers))
"""


@pytest.mark.parametrize("trials", [30, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("trace_from", "share_named"), [(None, 0.1), (0, 1.0)])
def test_no_chain_of_moves_gives_a_wrong_sample(tmp_path, trace_from, share_named, trials):
    probe(tmp_path, f"TRIALS = {trials}" + CHAINS, trace_from=trace_from)
    answers = json.loads((tmp_path / "train.py.json").read_text())
    named = [(sample, truth) for sample, truth in answers if sample is not None]
    assert [pair for pair in named if pair[0] != pair[1]] == []
    assert len(answers) > trials * 2 / 3 and len(named) >= share_named * len(answers)


FILES = """
    import numpy
    class Split(Dataset):
        def __init__(self):
            self.files = [f"{{n}}.png" for n in range(8)]
            self.labels = torch.tensor([0, 1, 2, 3, 4, 9, 0, 1])
            self.ids = {ids}
        def __len__(self):
            return len(self.ids)
        def __getitem__(self, index):
            return {item}
        {more}
    for y in DataLoader(Split(), 4):
        F.cross_entropy(torch.zeros(len(y), 5), y)
"""
BY_NAME = "self.labels[int(self.files[{}][0])]"


@pytest.mark.parametrize(
    ("ids", "item", "path"),
    [
        ("[3, 7, 5, 0]", BY_NAME.format("self.ids[index]"), "5.png"),
        ("numpy.array([3, 7, 5, 0, 1, 2, 4, 6])", BY_NAME.format("self.ids[index]"), "5.png"),
        ("[3, 7, 5, 0]", "self.labels[self.ids[index]]", "5.png"),
        ("numpy.array([3, 7, 5, 0, 1, 2, 4, 6])", "self.labels[self.ids[index]]", None),
        ("range(4)", BY_NAME.format("5 if self.files[index] == '2.png' else index"), None),
    ],
)
def test_only_a_file_that_was_really_read_is_named(tmp_path, ids, item, path):
    source = FILES.format(ids=ids, item=item, more="")
    found = probe(tmp_path, source).pinpoint
    assert (found.sample, found.sample_path) == (2, path)


def test_a_dataset_that_ignores_its_index_has_no_file_listed(tmp_path):
    source = """
        import itertools, os
        from cudatriage.probe.data import fetcher, sample_reads
        os.chdir(os.path.dirname(__file__))
        for n in range(4): open(f"{n}.bin", "w").close()
        class Rows(Dataset):
            def __init__(self, choose): self.choose = choose
            def __getitem__(self, i): return open(f"{self.choose(i)}.bin").read()
        turns = itertools.cycle(range(4))
        for choose, files in ((int, ("2.bin",)), (lambda i: next(turns), ())):
            work = lambda: sample_reads.source_to_list(Rows(choose), 2, "class-target")
            assert fetcher.run(work).files == files
    """
    assert probe(tmp_path, source).records == []


def test_a_dataset_that_sorts_its_batch_does_not_get_the_wrong_sample(tmp_path):
    more = "def __getitems__(self, rows): return sorted((self[row] for row in rows), reverse=True)"
    source = FILES.format(ids="[3, 7, 5, 0]", item="self.labels[self.ids[index]]", more=more)
    assert probe(tmp_path, source).pinpoint.sample == 2
