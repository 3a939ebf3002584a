"""The data behind a bad element: its file, its row, and the line of data code that made it."""

import os
import tempfile

import pytest

from tests.probe.jobs import probe, traced

SET_UP = """
import os, json, random, numpy as np
os.chdir(os.path.dirname(__file__))
"""
# Every image holds 255 too. Only sample 5's mask does.
MASKS = (
    SET_UP
    + """
from PIL import Image
rng = np.random.default_rng(0)
def mask_of(n):
    return (np.arange(256).reshape(16, 16) // 8 % 2 * (255 if n == 5 else 1)).astype("uint8")
for n in range(8):
    Image.fromarray(rng.permutation(256).reshape(16, 16).astype("uint8")).save(f"a{{n}}.png")
    Image.fromarray(mask_of(n)).save(f"b{{n}}.png")
{more}
class Pairs(Dataset):
    def __len__(self): return 8
    def load(self, path): return np.array(Image.open(path))
    def __getitem__(self, i):
        {body}
        return torch.tensor(np.array(image)).float(), torch.tensor(np.array(mask)).long()
loader = DataLoader(Pairs(), 4, num_workers={workers})
for _ in range(9):
    for x, y in loader: F.one_hot(y, 2)
"""
)
BOTH = 'image, mask = Image.open(f"a{i}.png"), Image.open(f"b{i}.png")'


def masks(tmp_path, *body, more="", workers=0):
    return probe(tmp_path, MASKS.format(body="\n        ".join(body), more=more, workers=workers))


@pytest.mark.parametrize(
    "body",
    [
        [BOTH],
        ['image, mask = self.load(f"a{i}.png"), Image.open(f"b{i}.png").copy()'],
        ["loop = {}; loop[0] = loop", "len(loop)", BOTH],
        ['image = self.load(f"a{i}.png")', 'mask = self.load(f"b{i}.png")'],
        ['image, mask = self.load(f"a{i}.png"), self.load(f"b{i}.png")', "mask = mask[2:, 2:]"],
        [
            'with open(f"b{i}.png", "rb") as f:',
            "    mask = Image.open(f).copy()",
            'image = self.load(f"a{i}.png")',
        ],
    ],
)
def test_the_file_that_holds_the_value_leads(tmp_path, body):
    found = masks(tmp_path, *body).pinpoint
    assert (found.source.files, found.source.file_holds_value) == (("b5.png", "a5.png"), True)
    assert (found.sample_path, found.source.loader, found.origin) == ("b5.png", "loader", None)


def test_a_random_crop_is_fetched_until_it_shows_the_value(tmp_path):
    crop = ["at = random.choice([0] * 5 + [9])", "mask = np.array(mask)[:, at : at + 4]"]
    seeded = "random.seed(1)"
    source = masks(tmp_path, BOTH, *crop, more=seeded, workers=1).pinpoint.source
    assert (source.files[0], source.file_holds_value) == ("b5.png", True)


@pytest.mark.parametrize(
    ("line", "op"),
    [
        (
            "mask = mask.point(lambda v: 9 * bool(v)).resize((21, 21), Image.BILINEAR)",
            "resize",
        ),
        ("mask = mask.rotate(30, fillcolor=255)", "rotate"),
    ],
)
def test_a_transform_that_makes_the_value_is_the_origin(tmp_path, line, op):
    job = masks(tmp_path, BOTH, line + "  # made")
    origin, source = job.pinpoint.origin, job.pinpoint.source
    assert (origin.line, origin.op) == (job.line("made"), op)
    assert (source.files[0], source.file_holds_value) == ("b0.png", None)


TABLE = (
    SET_UP
    + """
labels = [{bad} if n == 13 else n % 4 + 1 for n in range(20)]
with open("labels.csv", "w") as out: out.write("\\n".join(["y", *map(str, labels)]))
{more}
class Rows(Dataset):
    def __init__(self):
        with open("labels.csv") as table: self.cells = table.read().split()[1:]
        self.labels = list(map(int, self.cells))
    def __len__(self): return 20
    def __getitem__(self, i):
        {body}
for y in DataLoader(Rows(), 4): F.cross_entropy(torch.zeros(4, 5), y)
"""
)


def table(tmp_path, *body, bad=0, more="", **options):
    source = TABLE.format(body="\n        ".join(body), bad=bad, more=more)
    return probe(tmp_path, source, **options)


@pytest.mark.parametrize(
    ("body", "more"),
    [
        (["return self.labels[i] - 1  # made"], ""),
        (["y = int(self.cells[i])", "y -= 1  # made", "z = y", "return torch.tensor(z)"], ""),
        (["y = (int(self.cells[i])", "     - 1)", "return y"], "  # made: the first line"),
        (["return shift(self.labels[i])"], "shift = lambda y: y - 1  # made"),
        (["return shift(self.labels[i])"], "def shift(y):\n    return y - 1  # made"),
        (
            ["y = self.labels[i] - 1  # made", "for _ in range(9): spin()", "return y"],
            "def spin():\n    for n in range(900):\n        n += 1",
        ),
        (["return [y - 1 for y in self.labels[i : i + 1]][0]  # made"], ""),
    ],
)
def test_a_subtraction_in_data_code_is_the_origin(tmp_path, body, more):
    if more.startswith("  #"):
        body, more = [body[0] + "  # made", *body[1:]], ""
    job = table(tmp_path, *body, more=more)
    origin = job.pinpoint.origin
    assert (origin.line, origin.op, origin.before, origin.after) == (job.line("made"), "sub", 0, -1)
    assert job.cause.fix.startswith("Your labels already start at 0: remove the subtraction")
    assert job.pinpoint.source.loaded_from == ("labels.csv",)


@pytest.mark.parametrize(
    ("body", "bad"),
    [
        (["return self.labels[i]"], -1),
        (["j = i + 1", "return self.labels[j - 1]"], 14),
        (["y = int(self.cells[i])", "return torch.tensor([y]).reshape(-1)[0]"], -1),
        (["return self.labels[i] - 1"], 77),
    ],
)
def test_a_value_that_was_stored_bad_has_no_origin(tmp_path, body, bad):
    found = table(tmp_path, *body, bad=bad).pinpoint
    assert (found.sample, found.origin) == (13, None)
    assert found.source.entries[0] in ("self.labels[13]", "self.cells[13]")


@pytest.mark.parametrize(
    ("more", "body", "entry", "file"),
    [
        (
            "import pandas; df = pandas.read_csv('labels.csv').iloc[::-1]",
            "return df.iloc[i]['y']",
            "DataFrame row 13",
            "labels.csv",
        ),
        (
            "import h5py; f = h5py.File('t.h5', 'w'); f['g/y'] = labels",
            "return f['g/y'][i]",
            "/g/y[13]",
            "t.h5",
        ),
        (
            "np.save('t.npy', labels); stored = np.load('t.npy', mmap_mode='r')",
            "return stored[i : i + 1][0]",
            "elements [13:14]",
            "t.npy",
        ),
        (
            "for n, y in enumerate(labels): torch.save(y, f'{n}.pt')",
            "return torch.load(f'{i}.pt')",
            None,
            "13.pt",
        ),
    ],
)
def test_the_row_of_a_table_is_named(tmp_path, more, body, entry, file):
    source = table(tmp_path, body, bad=9, more=more).pinpoint.source
    assert source.entries == ((entry,) if entry else ())
    assert [name.rpartition("/")[2] for name in source.files] == ([file] if file else [])


@pytest.mark.parametrize(
    "line",
    [
        "ids = pad_sequence(rows, True, -1)  # made",
        "ids = pad_sequence(rows, True); ids[ids == 0] = -1  # made",
        "ids = torch.tensor([r.tolist() + [PAD] * (4 - len(r)) for r in rows])  # made",
    ],
)
def test_padding_is_the_collate_functions_doing(tmp_path, line):
    source = f"""
from torch.nn.utils.rnn import pad_sequence
PAD = -1
def collate(rows):
    {line.replace("; ", chr(10) + "    ")}
    return ids
for ids in DataLoader([torch.arange(1, n) for n in (5, 3)], 2, collate_fn=collate):
    nn.Embedding(9, 2)(ids)
"""
    job = probe(tmp_path, source)
    assert (job.pinpoint.origin.line, job.pinpoint.source.added_by) == (job.line("made"), "collate")
    assert job.pinpoint.sample is None and "collate function writes -1" in job.cause.summary


STREAM = (
    SET_UP
    + """
random.seed(0)
for shard in (0, 1):
    with open(f"part{{shard}}.jsonl", "w") as out:
        for n in range(30):
            ids = random.sample(range(2, 500), random.randint(6, 9) if {ragged} else 6)
            y = 7 if (shard, n) == (1, 11) else 1
            print(json.dumps(dict(id=f"r{{shard}}-{{n}}", ids=ids, y=y)), file=out)
class Lines(torch.utils.data.IterableDataset):
    def __init__(self): self.files = ["part0.jsonl", "part1.jsonl"]
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for file in self.files[worker.id :: worker.num_workers] if worker else self.files:
            rows = list(map(json.loads, open(file)))
            yield from ((torch.tensor(row["ids"]), row["y"]) for row in rows[:: {order}])
def pad(rows):
    return nn.utils.rnn.pad_sequence([x for x, _ in rows], True), torch.tensor([y for _, y in rows])
for x, y in DataLoader(Lines(), 4, num_workers={workers}, collate_fn=pad if {ragged} else None):
    F.one_hot(y, 3)
"""
)


@pytest.mark.parametrize(
    ("workers", "ragged", "order", "position"),
    [(0, False, 1, 41), (0, True, 1, 41), (1, False, -1, 48), (2, True, 1, None)],
)
def test_a_stream_gives_its_shard_and_line(tmp_path, workers, ragged, order, position):
    found = probe(tmp_path, STREAM.format(workers=workers, ragged=ragged, order=order)).pinpoint
    assert found.sample == position
    assert (found.sample_path, found.source.line) == ("part1.jsonl", 12)
    assert found.source.ids == {"id": "r1-11"}


@pytest.mark.parametrize(
    "use", ["F.embedding(rows, torch.eye(50))", "F.one_hot(rows.flatten(), 50)"]
)
@pytest.mark.parametrize("start", [690, 700, 685])
def test_a_mapped_file_gives_the_offset(tmp_path, use, start):
    source = f"""
tokens = np.random.default_rng(0).integers(50, size=1000).astype("uint16")
tokens[700] = 60
tokens.tofile("train.bin")
def batch():
    data = np.memmap("train.bin", "uint16", "r")
    rows = [data[i : i + 16].astype("int64") for i in (9, {start}, 80)]
    return torch.tensor(np.stack(rows))
rows = batch()
{use}
"""
    found = probe(tmp_path, SET_UP + source).pinpoint.source
    assert (found.files, found.offset, found.byte_offset) == (
        (str(tmp_path / "train.bin"),),
        700,
        1400,
    )


@pytest.mark.parametrize(
    "batch", ["y[at : at + 16]", "y[order[at : at + 16]]", "y[at : at + 16] + 1"]
)
def test_a_hand_sliced_batch_gives_the_row(tmp_path, batch):
    source = f"""
y, order = torch.randint(4, (160,)), torch.randperm(160)
y[77] = 5 - {batch.endswith("1")}
for at in range(0, 160, 16): F.one_hot(({batch}).clone(), 5)
"""
    assert traced(tmp_path, source).pinpoint.source.entries == ("y[77]",)


def test_the_sample_that_is_too_long_is_named(tmp_path):
    source = """
        rows = [torch.ones(11 if n == 6 else 3 + n % 3).long() for n in range(8)]
        for ids in DataLoader(rows, 4, collate_fn=lambda b: nn.utils.rnn.pad_sequence(b, True)):
            nn.Embedding(8, 2)(torch.arange(ids.shape[1]))
    """
    job = probe(tmp_path, source)
    assert (job.pinpoint.sample, job.finding.facts.longest) == (6, 11)


OBSERVATIONS = (
    SET_UP
    + """
def observe(day):
    {benign}
    return np.array([1, np.float32(day - 3) / np.float32(day - 3)], "float32")  # made
for day in range(5):
    state = observe(day)
    logits = nn.Linear(2, 3)(torch.from_numpy(state))  # entered
    torch.distributions.Categorical(logits=logits)
"""
)


@pytest.mark.parametrize(
    ("benign", "origin"),
    [
        ("pass", "made"),
        ("np.log(np.zeros(1))", "made"),
        ("np.log(np.ones(1) * day - 3) if day > 2 else 0", "entered"),
    ],
)
def test_a_nan_that_a_distribution_refuses_is_followed_into_numpy(tmp_path, benign, origin):
    job = probe(tmp_path, OBSERVATIONS.format(benign=benign), raises=True, trace_from=0)
    assert (job.finding.family, job.pinpoint.op) == ("probability", "Categorical")
    assert job.pinpoint.origin.line == job.line(origin)
    assert job.cause.summary.startswith("Element 1 of state is already NaN")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("where", ["dataset", "collate"])
def test_an_index_error_in_a_loader_gets_a_pinpoint(tmp_path, workers, where):
    source = f"""
def encode(y):
    return torch.zeros(len(y), 4).scatter_(1, y.view(-1, 1), 1)  # op
class Rows(Dataset):
    def __len__(self): return 12
    def __getitem__(self, i):
        y = torch.tensor([4 if i == 6 else i % 4])
        return encode(y) if "{where}" == "dataset" else y, i  # sample 4 holds a harmless 4
collate = (lambda rows: encode(torch.cat([y for y, _ in rows]))) if "{where}" == "collate" else None
for batch in DataLoader(Rows(), 4, num_workers={workers}, collate_fn=collate): pass
"""
    job = probe(tmp_path, source, raises=True)
    found = job.pinpoint
    assert (found.value, found.limit, found.sample, found.site.line) == (4, 4, 6, job.line("op"))


@pytest.mark.parametrize(
    "body", ["[][i]", "torch.distributions.Normal(0.0, -1.0)", "int('out of range')"]
)
def test_any_other_error_gets_none(tmp_path, body):
    source = f"""
class Rows(Dataset):
    def __len__(self): return 4
    def __getitem__(self, i): return {body}
list(DataLoader(Rows(), 2))
"""
    assert probe(tmp_path, source, raises=True).all("finding") == []


def test_the_finding_outlives_a_dataset_that_kills_the_process_when_read_again(tmp_path):
    body = [
        "if self.cells[i] == 'read': os._exit(1)",
        "self.cells[i] = 'read'",
        "return self.labels[i]",
    ]
    note = "The sample was not loaded again, so its file is not known"
    job = table(tmp_path, *body, bad=9, expect_note=note)
    assert (job.pinpoint.sample, job.finding.unfinished) == (13, False)


def test_an_error_that_the_job_handles_keeps_none_of_its_objects_alive(tmp_path):
    source = """
        import gc, weakref, cudatriage
        def step():
            net = nn.Embedding(3, 2)
            try:
                with cudatriage.guard(): net(torch.tensor([5]))
            except cudatriage.DeviceAssertError:
                return weakref.ref(net)
        net = step()
        gc.collect()
        print(net() is None, file=open(__file__ + ".out", "w"), flush=True)
    """
    assert probe(tmp_path, source).script.with_suffix(".py.out").read_text() == "True\n"


READERS = {
    "cv2": ("", 'image, mask = cv2.imread(f"a{i}.png", 0), cv2.imread(f"b{i}.png", 0)', "b5.png"),
    "nibabel": (
        'for n in range(8): nibabel.Nifti1Image(mask_of(n), np.eye(4)).to_filename(f"b{n}.nii")',
        'image, mask = self.load(f"a{i}.png"), nibabel.load(f"b{i}.nii").get_fdata()',
        "b5.nii",
    ),
}


@pytest.mark.parametrize("package", READERS)
def test_a_file_that_native_or_lazy_code_reads(tmp_path, package):
    pytest.importorskip(package)
    more, body, file = READERS[package]
    assert masks(tmp_path, body, more=f"import {package}\n{more}").pinpoint.sample_path == file


def test_a_coco_annotation_is_named_by_its_image_id(tmp_path):
    pytest.importorskip("pycocotools")
    source = """
        from pycocotools.coco import COCO
        coco = COCO()
        rows = [{"id": n, "image_id": 100 + n, "category_id": 3 * (n == 5)} for n in range(8)]
        coco.dataset = {"annotations": rows}
        coco.createIndex()
        class Boxes(Dataset):
            def __len__(self): return 8
            def __getitem__(self, i):
                return coco.loadAnns(coco.getAnnIds(100 + i))[0]["category_id"]
        for y in DataLoader(Boxes(), 4): F.one_hot(y, 3)
    """
    assert probe(tmp_path, source).pinpoint.source.entries == ("COCO annotations of image id 105",)


def test_a_few_numbers_do_not_identify_a_row_that_holds_very_many(tmp_path):
    source = """
    history = [[0], list(range(500))]
    rows = torch.tensor([[11, 12, 13, 14, 15], [21, 22, 23, 24, 77]])
    for (ids,) in DataLoader(TensorDataset(rows), 1):
        nn.Embedding(50, 2)(ids)
    """
    found = probe(tmp_path, source).pinpoint
    assert found.sample == 1 and not (found.source and found.source.entries)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a file system in memory")
def test_data_that_was_staged_in_shared_memory_has_its_file_named(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        source = f"""
        class Rows(Dataset):
            def __len__(self): return 4
            def __getitem__(self, i): return int(open(f"{staged}/{{i}}.txt").read())
        for i in range(4): print(9 * (i == 2), file=open(f"{staged}/{{i}}.txt", "w"), flush=True)
        for y in DataLoader(Rows(), 2): F.one_hot(y, 3)
        """
        assert probe(tmp_path, source).pinpoint.source.files == (f"{staged}/2.txt",)
