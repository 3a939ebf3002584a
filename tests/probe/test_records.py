"""The cell of a data file that a bad element came from, and the preparing line that made it."""

import textwrap

import pytest
import torch

from tests.probe.jobs import probe

# 120 rows. Row 57 is on line 59, and `minutes` holds every small number too.
PLANS = """
import csv, json, os, random, numpy as np
os.chdir(os.path.dirname(__file__))
random.seed(0); np.random.seed(0)
CODES = {"basic": 0, "plus": 1, "pro": 2}
def write(odd_plan="pro", odd_tier=2, path="plans.csv"):
    with open(path, "w", newline="") as out:
        rows = csv.writer(out)
        rows.writerow(["user_id", "minutes", "spend", "plan", "tier"])
        for n in range(120):
            plan, tier = (odd_plan, odd_tier) if n == 57 else (list(CODES)[n % 3], n % 3 + 1)
            rows.writerow([f"u{n}", n % 11, "" if n % 17 == 3 else n * 1.5, plan, tier])
def train(dataset, **options):
    for x, y in DataLoader(dataset, 8, **options):
        F.cross_entropy(torch.zeros(len(y), 3), y)
def pairs(table, labels):
    features = torch.tensor(table[["minutes"]].to_numpy(), dtype=torch.float32)
    return TensorDataset(features, torch.tensor(np.asarray(labels)).long())
"""


def run(tmp_path, script, **settings):
    return probe(tmp_path, PLANS + textwrap.dedent(script), **settings)


def record_of(job):
    source = job.pinpoint.source
    return source.files[0].rpartition("/")[2], source.line, source.column, source.cell


def origin_of(job):
    origin = job.pinpoint.origin
    return origin and (origin.line == job.line("made"), origin.op)


SCRIPTS = {
    "a typo, through a map and a shuffle": (
        """
        import pandas as pd
        write(odd_plan="Pro")
        table = pd.read_csv("plans.csv")
        table["label"] = table.plan.map(CODES)  # made
        table = table.sample(frac=1)
        train(pairs(table, table.label))
        """,
        ("plans.csv", 59, "plan", "Pro"),
        "map",
    ),
    "filters, in a helper that has returned": (
        """
        import pandas as pd
        def load(path, rng):
            table = pd.read_csv(path).dropna().query("minutes != 7").reset_index(drop=True)
            return table.iloc[rng.permutation(len(table))]
        def main():
            rng = np.random.default_rng(3)
            table = load("plans.csv", rng)
            net = nn.Linear(1, table.tier.nunique())
            labels = table.tier.values - 1  # made
            train(pairs(table, labels), shuffle=True)
        write(odd_tier=0)
        main()
        """,
        ("plans.csv", 59, "tier", "0"),
        "sub",
    ),
    "an encoder and a stratified split": (
        """
        import pandas as pd
        from sklearn.model_selection import train_test_split
        from sklearn.preprocessing import LabelEncoder
        write(odd_plan="ultra")
        with open("plans.csv", "a") as out: out.write("u120,1,1.0,ultra,1\\n")
        table = pd.read_csv("plans.csv")
        y = LabelEncoder().fit_transform(table.plan)  # made
        left, _, y_left, _ = train_test_split(table, y, test_size=0.5, stratify=y, random_state=1)
        print("u57" in set(left.user_id), file=open("has_57", "w"), flush=True)
        train(pairs(left, y_left))
        """,
        lambda folder: (
            "plans.csv",
            59 if "T" in (folder / "has_57").read_text() else 122,
            "plan",
            "ultra",
        ),
        "fit_transform",
    ),
    "an empty cell": (
        """
        import pandas as pd
        write(odd_tier="")
        table = pd.read_csv("plans.csv")
        train(pairs(table, table.tier - 1))
        """,
        ("plans.csv", 59, "tier", ""),
        None,
    ),
    "the csv module, in a dataset that is split at random": (
        """
        class Plans(Dataset):
            def __init__(self, path):
                self.rows = []
                with open(path, newline="") as file:
                    for row in csv.DictReader(file):
                        if row["spend"]:
                            label = CODES.get(row["plan"], -1)  # made
                            self.rows.append((float(row["minutes"]) - 2, label))
            def __len__(self): return len(self.rows)
            def __getitem__(self, i): return self.rows[i]
        write(odd_plan="plus ")
        nn.Linear(9, 9)
        for part in torch.utils.data.random_split(Plans("plans.csv"), [0.5, 0.5]): train(part)
        """,
        ("plans.csv", 59, "plan", "plus "),
        "get",
    ),
    "loadtxt, with comments": (
        """
        rows = [[n % 11, 7 if n == 57 else n % 3] for n in range(120)]
        np.savetxt("plans.txt", rows, "%d", header="minutes\\nand label")
        data = np.loadtxt("plans.txt")
        np.random.shuffle(data)
        x = (data[:, :1] - data[:, :1].mean()) / data[:, :1].std()
        train(TensorDataset(torch.tensor(x), torch.tensor(data[:, 1].astype(int))))
        """,
        ("plans.txt", 60, "2", "7"),
        None,
    ),
    "quoted line breaks and blank lines": (
        """
        import pandas as pd
        rows = [f'"a, ""b""\\n{n}",{n % 11},{5 if n == 20 else n % 3}\\n\\n' for n in range(40)]
        with open("notes.csv", "w") as out: out.writelines(["note,minutes,y\\n", *rows])
        table = pd.read_csv("notes.csv").sort_values("minutes")
        train(pairs(table, table.y))
        """,
        ("notes.csv", 63, "y", "5"),
        None,
    ),
    "a label that is looked up in a second file": (
        """
        import pandas as pd
        write()
        with open("codes.csv", "w") as out: out.write("plan,code\\nbasic,0\\nplus,4\\npro,2\\n")
        def load():
            codes = pd.read_csv("codes.csv")
            table = pd.read_csv("plans.csv").merge(codes)
            return DataLoader(pairs(table, table.code)).dataset
        train(load())
        """,
        ("codes.csv", 3, "code", "4"),
        None,
    ),
    "JSON lines, packed into blocks": (
        """
        with open("docs.jsonl", "w") as out:
            for n in range(40):
                ids = [9 if (n, k) == (23, 2) else (n + k) % 3 for k in range(3 + n % 4)]
                print(json.dumps({"id": 9, "ids": ids}), file=out)
        docs = [json.loads(line)["ids"] for line in open("docs.jsonl")]
        random.shuffle(docs)
        flat = sum(docs, [])
        blocks = [torch.tensor(flat[at : at + 4]) for at in range(0, len(flat) - 3, 4)]
        for ids in DataLoader(blocks, 4): F.one_hot(ids, 3)
        """,
        ("docs.jsonl", 24, "ids", "9"),
        None,
    ),
    "windows": (
        """
        import pandas as pd
        write(odd_tier=6)
        tiers = torch.tensor(pd.read_csv("plans.csv").tier.values)
        class Windows(Dataset):
            def __len__(self): return len(tiers) - 5
            def __getitem__(self, i): return tiers[i : i + 5]
        for ids in DataLoader(Windows(), 4, shuffle=True): F.one_hot(ids, 4)
        """,
        ("plans.csv", 59, "tier", "6"),
        None,
    ),
    "a Hugging Face dataset, from its cache": (
        """
        import datasets
        write(odd_plan="Pro")
        raw = datasets.load_dataset("csv", data_files="plans.csv", cache_dir="cache")
        raw = raw.filter(lambda row: row["spend"] is not None).shuffle(seed=1)
        coded = raw.map(lambda row: {"y": CODES.get(row["plan"], -1)})  # made
        for batch in DataLoader(coded["train"].with_format("torch", ["y"]), 8):
            F.one_hot(batch["y"], 3)
        """,
        ("plans.csv", 59, "plan", "Pro"),
        "map",
    ),
    "batches sliced by hand": (
        """
        import pandas as pd
        write(odd_plan="Pro")
        table = pd.read_csv("plans.csv").sample(frac=1, random_state=0)
        y = torch.tensor(pd.Index(list(CODES)).get_indexer(table.plan))  # made
        for at in range(0, 120, 20): F.one_hot(y[at : at + 20], 3)
        """,
        ("plans.csv", 59, "plan", "Pro"),
        "get_indexer",
    ),
    "a stream": (
        """
        class Plans(torch.utils.data.IterableDataset):
            def __iter__(self):
                for row in csv.DictReader(open("plans.csv")):
                    label = int(row["tier"]) - 1  # made
                    yield float(row["minutes"]), label
        write(odd_tier=0)
        train(Plans())
        """,
        ("plans.csv", 59, "tier", "0"),
        "sub",
    ),
    "an array file": (
        """
        np.save("y.npy", [8 if n == 57 else n % 3 for n in range(120)])
        y = np.load("y.npy")[::-1].copy()
        train(TensorDataset(torch.zeros(120), torch.from_numpy(y)))
        """,
        ("y.npy", None, "1", "8"),
        None,
    ),
    "a dataset that fills itself in a method, read by a loop over files": (
        """
        os.mkdir("labels")
        for n in range(30):
            np.savetxt(f"labels/{n}.txt", [[0, 5, 1], [5 if n == 21 else 2, 5, 5]], "%d")
        class Boxes(Dataset):
            def __init__(self):
                self.boxes = []
                self.read()
            def read(self):
                for name in sorted(os.listdir("labels")):
                    self.boxes.append(np.loadtxt(f"labels/{name}", int))
            def __len__(self): return 30
            def __getitem__(self, i): return self.boxes[i]
        for boxes in DataLoader(Boxes(), 4): F.one_hot(boxes[..., 0], 3)
        """,
        ("21.txt", 2, "1", "5"),
        None,
    ),
    "a dataset that a model keeps": (
        """
        class Net(nn.Module):
            def setup(self):
                y = np.loadtxt("y.txt")
                self.data = TensorDataset(torch.zeros(9), torch.tensor(y).long())
        np.savetxt("y.txt", [0, 1, 2, 0, 1, 8, 0, 1, 2], "%d")
        net = Net()
        net.setup()
        train(net.data)
        """,
        ("y.txt", 6, "1", "8"),
        None,
    ),
    "annotations in one JSON file": (
        """
        rows = [{"image_id": n, "category_id": 0 if n == 9 else 1 + n % 3} for n in range(20)]
        with open("coco.json", "w") as out: json.dump({"annotations": rows}, out, indent=1)
        rows = json.load(open("coco.json"))["annotations"]
        labels = {row["image_id"]: row["category_id"] - 1 for row in rows}  # made
        train([(0.0, label) for label in labels.values()])
        """,
        ("coco.json", 41, "category_id", "0"),
        "sub",
    ),
    "parquet": (
        """
        import pandas as pd
        write(odd_tier=9)
        pd.read_csv("plans.csv").to_parquet("plans.parquet")
        table = pd.read_parquet("plans.parquet").dropna()
        train(pairs(table, table.tier.replace(3, 0)))
        """,
        ("plans.parquet", None, "tier", "9"),
        None,
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_cell_and_the_line_that_made_the_value(tmp_path, name):
    script, record, op = SCRIPTS[name]
    job = run(tmp_path, script)
    assert record_of(job) == (record(tmp_path) if callable(record) else record)
    assert origin_of(job) == (op and (True, op))
    source = job.pinpoint.source
    assert source.file_holds_value is (op is None)
    assert source.was_missing is (job.pinpoint.value == -(2**63) or None)


def test_one_of_many_equal_cells_is_told_from_the_rest(tmp_path):
    script = """
        import pandas as pd
        write()
        table = pd.read_csv("plans.csv").dropna().sample(frac=1, random_state=4)
        print(*table.index, file=open("order", "w"), flush=True)
        train(pairs(table, table.tier))
    """
    found = run(tmp_path, script).pinpoint
    row = int((tmp_path / "order").read_text().split()[found.sample])
    assert (found.source.row, found.source.line, found.source.cell_count) == (row, row + 2, 40)
    assert found.source.ids == {"user_id": f"u{row}"}


@pytest.mark.parametrize(
    "labels",
    [
        # 'Pro' sorts first, and so moves every 'pro' up to 3, but it is no sample's 3 itself.
        "np.unique(table.plan, return_inverse=True)[1]",
        "pd.factorize(table.plan[::-1])[0][::-1].copy()",
        "np.sort(table.tier)",
        "np.where(np.arange(120) == 9, 3, 0)",
        "table.tier.sample(frac=1, random_state=int.from_bytes(os.urandom(3), 'big'))",
    ],
)
def test_a_cell_that_only_moves_or_renumbers_others_is_never_named(tmp_path, labels):
    script = f"""
        import pandas as pd
        write(odd_plan="Pro")
        table = pd.read_csv("plans.csv")
        train(pairs(table, {labels}))
    """
    found = run(tmp_path, script).pinpoint
    assert found.source is None or found.source.row in (None, found.sample)


MOSAIC = """
from PIL import Image
for n in range(12):
    Image.new("L", (2, 2), n).save(f"tile{{n}}.png")
    with open(f"tile{{n}}.txt", "w") as out: out.write(f"0 7\\n{{7 if n == 9 else 1}} 7\\n")
in_memory = [[0, 7 if n == 9 else 1] for n in range(12)]
class Mosaics(Dataset):
    def __len__(self): return 8
    def __getitem__(self, i):
        tiles = [i, *random.sample(range(12), 3)]
        pixels = np.stack([np.asarray(Image.open(f"tile{{n}}.png")) for n in tiles])
        labels = np.concatenate([{labels} for n in tiles])
        return pixels, torch.tensor(labels).long()
for _ in range(9):
    for x, y in DataLoader(Mosaics(), 2): F.one_hot(y, 3)
"""


def test_a_mosaic_names_the_annotation_line_and_no_other_file(tmp_path):
    job = run(tmp_path, MOSAIC.format(labels='np.loadtxt(f"tile{n}.txt")[:, 0]'))
    assert record_of(job) == ("tile9.txt", 2, "1", "7")
    assert len(job.pinpoint.source.files) == 1


def test_a_mosaic_whose_labels_are_in_no_file_names_none(tmp_path):
    assert run(tmp_path, MOSAIC.format(labels="in_memory[n]")).pinpoint.sample_path is None


def test_the_input_to_sound_arithmetic_is_named(tmp_path):
    script = """
        for n in range(8):
            with open(f"box{n}.txt", "w") as out: out.write(f".3 .6\\n{1.3 if n == 5 else .1} .5")
        class Boxes(Dataset):
            def __len__(self): return 8
            def __getitem__(self, i): return torch.tensor(np.loadtxt(f"box{i}.txt")).float()
        for boxes in DataLoader(Boxes(), 4):
            cells = (boxes * 8).long()  # made
            F.one_hot(cells[..., 0], 8)
    """
    job = run(tmp_path, script)
    assert record_of(job) == ("box5.txt", 2, "1", "1.3")
    assert (origin_of(job), job.pinpoint.source.file_holds_value) == ((True, "mul"), False)


def test_a_missing_feature_is_named_though_it_spoils_its_whole_column(tmp_path):
    script = """
        rows = [f"{n},{'' if n == 30 else n / 2}\\n" for n in range(50)]
        with open("x.csv", "w") as out: out.writelines(rows)
        x = np.genfromtxt("x.csv", delimiter=",")
        x = torch.tensor((x - x.mean(0)) / x.std(0))
        for (rows,) in DataLoader(TensorDataset(x), 8):
            F.binary_cross_entropy(rows.sigmoid(), torch.zeros_like(rows))
    """
    assert record_of(run(tmp_path, script)) == ("x.csv", 31, "2", "")


@pytest.mark.parametrize(
    ("batch", "loop", "ids"),
    [
        ('{"target": y, "keys": names}', 'for batch in batches(): use(batch["target"])', "keys"),
        ("y, np.array(names)", "for masks, cases in batches(): use(masks)", "cases"),
    ],
)
def test_a_generators_batch_gives_its_case_id(tmp_path, batch, loop, ids):
    script = f"""
        classes = ["liver", "kidney", "spleen"]
        def batches():
            for at in range(0, 12, 3):
                y = np.array([[0, 1, 4 if n == 7 else 2] for n in range(at, at + 3)], "uint8")
                names = [f"case_{{n}}" for n in range(at, at + 3)]
                yield {batch}
        def use(y): F.one_hot(torch.from_numpy(y).long(), 3)
        {loop}
    """
    assert run(tmp_path, script).pinpoint.source.ids == {ids: "case_7"}


def test_nothing_that_the_preparing_code_saves_is_made_from_changed_cells(tmp_path):
    script = """
        import pandas as pd
        def encode(table):
            y = torch.tensor(table.tier.values - 1)
            try:
                torch.save(y, "cache.pt")
            except Exception:
                pass
            return y
        write(odd_tier=0)
        table = pd.read_csv("plans.csv")
        train(pairs(table, encode(table)))
    """
    assert record_of(run(tmp_path, script))[1] == 59
    assert torch.load(tmp_path / "cache.pt")[57] == -1


def test_slow_preparation_is_given_up(tmp_path):
    script = """
        from cudatriage.probe.data import record_search
        record_search.CPU_SECONDS, job = 0.05, os.getpid()
        def slowly(values):
            while os.getpid() != job: pass
            return values
        np.savetxt("y.txt", [0, 1, 7, 2])
        y = slowly(np.loadtxt("y.txt"))
        train(TensorDataset(torch.zeros(4), torch.tensor(y).long()))
    """
    source = run(tmp_path, script).pinpoint.source
    assert (source.timed_out, source.files, source.cell) == (True, (), None)


def test_opening_a_table_copies_no_model_and_keeps_nothing_alive(tmp_path):
    script = """
        import weakref
        class Generator(nn.Linear):  # a GAN's, which is no source of random numbers
            def __deepcopy__(self, memo): os._exit(1)
        def main():
            net, held = Generator(2, 2), [torch.zeros(9)]
            loop = {}; loop["self"] = loop
            references = weakref.ref(net), weakref.ref(held[0])
            open("plans.csv").close()
            del net, held
            assert [each() for each in references] == [None, None]
        write()
        main()
        F.one_hot(torch.tensor([9]), 3)
    """
    assert run(tmp_path, script).pinpoint.value == 9


def test_no_server_hears_from_the_preparing_code_a_second_time(tmp_path):
    script = """
        import ctypes, socket, pandas as pd
        server = socket.socket(socket.AF_UNIX)
        server.bind("database")
        server.listen()
        def store(table):  # in native code, as a database's driver would
            libc = ctypes.CDLL(None)
            libc.connect(libc.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0), b"\\1\\0database", 11)
            return torch.tensor(table.tier.values - 1)
        write(odd_tier=0)
        table = pd.read_csv("plans.csv")
        data = pairs(table, store(table))
        try:
            train(data)
        finally:
            server.accept()
            server.setblocking(False)
            try:
                open("heard", "w").write(str(server.accept()))
            except BlockingIOError:
                pass
    """
    assert record_of(run(tmp_path, script))[1] == 59
    assert (tmp_path / "heard").read_text() == ""
