"""A scan exits with 0 only where it has checked all that the job would use."""

import textwrap

import pytest

from tests.scan.jobs import listed, scan
from tests.support import write_script
from tests.watching.test_watch import NO_THREADS_AT_EXIT

TRAINING = """
import time
from torch.utils.data import *
net = nn.Linear(2, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def labels(size, **planted):
    made = torch.arange(size) % 3
    for at, value in planted.items():
        made[int(at[2:])] = value
    return made
def step(y):
    F.cross_entropy(net(torch.ones(len(y), 2)), y.cuda()).backward()
    optimizer.step()
def epoch(loader):
    for y in loader: step(y)
"""


def scanned(folder, source, *options):
    done, report = scan(folder, TRAINING + textwrap.dedent(source), *options)
    return done.returncode, report


FOUND = {
    "a loss that only some steps take, which the first trial misses": (
        """
        rows = TensorDataset(labels(400), labels(400, at350=7))
        for n, (y, other) in enumerate(DataLoader(rows, 4)):
            step(y)
            if n % 2 == 0 or n == 1: F.one_hot(other.cuda(), 3)
        """,
        [[350]],
    ),
    "a loss that first comes late, and then only now and then": (
        """
        rows, waiting = TensorDataset(labels(400), labels(400, at390=7)), iter(range(999))
        for y, other in DataLoader(rows, 4):
            step(y)
            if next(waiting) in range(20, 90, 6): F.one_hot(other.cuda(), 3)
        """,
        [[390]],
    ),
    "the targets of ctc_loss, joined and padded with its blank": (
        """
        def ctc(y, sizes): F.ctc_loss(torch.zeros(9, len(sizes), 4), y.cuda(), [9] * 4, sizes)
        rows = [torch.tensor([1, 4 if n == 70 else 2, 3][: 2 + n % 2]) for n in range(80)]
        join = lambda rows: (torch.cat(rows), list(map(len, rows)))
        for y, sizes in DataLoader(rows, 4, collate_fn=join): ctc(y, sizes)
        padded = nn.utils.rnn.pad_sequence(rows, True)
        for y in DataLoader(padded, 4): ctc(y, (y > 0).sum(1).tolist())
        """,
        [[70], [70]],
    ),
    "two samplers on one dataset": (
        """
        rows = labels(400, at350=7)
        for part in range(300), range(300, 400):
            epoch(DataLoader(rows, 4, sampler=SubsetRandomSampler(part)))
        """,
        [[], [350]],
    ),
    "two collate functions on one dataset": (
        """
        rows = [n % 2 + (n == 70) * 2 for n in range(90)]
        epoch(DataLoader(rows, 4))
        epoch(DataLoader(rows, 4, collate_fn=lambda batch: torch.tensor(batch) + 1))
        """,
        [[], [70]],
    ),
    "a first pass that only counts": (
        """
        loader = DataLoader(labels(2000, at1900=7), 4)
        total = sum(y.sum() for y in loader)
        epoch(loader)
        """,
        [[1900]],
    ),
    "a field, and then a shift, that later epochs use": (
        """
        loader = DataLoader(TensorDataset(labels(60) % 2, labels(60, at40=7)), 4)
        loader.dataset.tensors[0][50] = 2
        for n in range(6):
            for y, z in loader: step(z if n == 2 else y + 1 if n == 4 else y)
        """,
        [[40, 50]],
    ),
    "a tensor, a global and a file that change between epochs": (
        """
        import numpy
        class Rows(Dataset):
            def __len__(self): return 60
            def __getitem__(self, i):
                return rows[i] + numpy.load("extra.npy")[i] + (i == shifted) * 5
        rows, shifted = labels(60), None
        numpy.save("extra.npy", numpy.zeros(60, int))
        loader = DataLoader(Rows(), 4)
        epoch(loader); epoch(loader)
        rows[30] = 7; epoch(loader)
        rows[30], shifted = 0, 40; epoch(loader)
        shifted = None; epoch(loader)
        numpy.save("extra.npy", (numpy.arange(60) == 50) * 9); epoch(loader)
        """,
        [[], [30], [40], [50]],
    ),
    "the twentieth loader, after slow epochs": (
        """
        for n in range(20):
            epoch(DataLoader(labels(40, at30=7 * (n == 19)), 4)); time.sleep(0.05)
        """,
        [*[[]] * 19, [30]],
    ),
    "the end of a long stream": (
        """
        import _cudatriage_probe.scan.data_pass as data_pass
        data_pass.STREAM_BATCHES, data_pass.STREAM_SECONDS = 1000, 600  # it outlasts only the first
        class Stream(IterableDataset):
            def __iter__(self): return (7 if n == 1100 else 0 for n in range(1200))
        epoch(DataLoader(Stream(), 1))
        """,
        [[1100]],
    ),
    "a transform that goes wrong now and then": (
        """
        import random
        class Rows(Dataset):
            def __len__(self): return 60
            def __getitem__(self, i): return 7 if i == 33 and random.random() < 0.1 else 1
        epoch(DataLoader(Rows(), 4))
        """,
        [[33]],
    ),
    "only the kind that the loop does not skip": (
        """
        for y in DataLoader(labels(90, at20=-1, at50=7, at70=-1), 4):
            if y.min() >= 0: step(y)
        """,
        [[50]],
    ),
    "a dataset that is given a batch's indices at once": (
        """
        rows = labels(60, at41=7)
        epoch(DataLoader(rows, None, sampler=BatchSampler(SequentialSampler(rows), 4, False)))
        """,
        [[41]],
    ),
    "a file that each worker opens for itself": (
        """
        open("labels", "wb").write(bytes(7 if n % 50 == 3 else 1 for n in range(400)))
        class Lazy(Dataset):
            file = None
            def __len__(self): return 400
            def __getitem__(self, i):
                self.file = self.file or open("labels", "rb", buffering=0)
                self.file.seek(i); time.sleep(0.001)
                return self.file.read(1)[0]
        epoch(DataLoader(Lazy(), 16, num_workers=2))
        """,
        [list(range(3, 400, 50))],
    ),
    "a dataset that needs a thread of the job's": (
        """
        import os
        class Served(Dataset):
            def __len__(self): return 60
            def __getitem__(self, i):
                assert os.getpid() == first_process
                return 7 if i == 44 else 1
        first_process = os.getpid()
        epoch(DataLoader(Served(), 4))
        """,
        [[44]],
    ),
    "a field that is used from a late step": (
        """
        rows = [dict(y=y, extra=z) for y, z in zip(labels(400), labels(400, at7=5))]
        for n, batch in enumerate(DataLoader(rows, 4)):
            step(batch["extra"] if n > 20 else batch["y"])
        """,
        [[7]],
    ),
    "a loader that a late step builds": (
        """
        def load(): return DataLoader(labels(40, at30=7), 4)
        def validate(): epoch(load())
        for n, y in enumerate(DataLoader(labels(400), 4)):
            step(y)
            if n == 20: validate()
        """,
        [[], [30]],
    ),
    "a field that the model begins to use": (
        """
        class Model(nn.Module):
            calls = 0
            def forward(self, batch):
                self.calls += 1
                if self.calls > 20: step(batch["extra"])
                step(batch["y"])
        model = Model()
        rows = [dict(y=y, extra=z) for y, z in zip(labels(400), labels(400, at307=5))]
        for batch in DataLoader(rows, 4): model(batch)
        """,
        [[307]],
    ),
    "one dataset that is wrapped anew for each epoch": (
        """
        rows = labels(60, at41=7)
        for _ in range(3):
            for (y,) in DataLoader(TensorDataset(rows), 4): step(y)
        """,
        [[41]],
    ),
    "only the sample that fails, and not all that share its task": (
        """
        tasks = (torch.arange(90) >= 60).long()
        heads = nn.Linear(2, 3), nn.Linear(2, 2)
        rows = labels(90, at60=2).where(torch.arange(90) <= 60, 0)
        for y, task in DataLoader(TensorDataset(rows, tasks), 4):
            F.cross_entropy(heads[task[0]](torch.ones(len(y), 2)), y.cuda()).backward()
        """,
        [[60]],
    ),
}


@pytest.mark.parametrize("case", FOUND)
def test_the_bad_samples_are_listed(tmp_path, case):
    status, report = scanned(tmp_path, FOUND[case][0])
    assert (status, listed(report)) == (1, FOUND[case][1])


LEFT_OUT = {
    "the data that train.py:26 uses, which only later steps reach": """
        import _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS = 0.2
        for n, y in enumerate(DataLoader(labels(40_000), 4)):
            step(y)
            if n == 9000: epoch(DataLoader(labels(40), 4))
        """,
    "whatever the job does later, as it had not ended": """
        while True: epoch(DataLoader(labels(40), 4))
        """,
    "whatever the job does later, as it ended early": """
        epoch(DataLoader(labels(40), 4)); raise KeyError("test set")
        """,
    "other shuffles of loader, which can fail embedding": """
        positions = nn.Embedding(30, 2)
        rows = [torch.ones(20 if n in (100, 300) else 2) for n in range(400)]
        loader = DataLoader(rows, 4, shuffle=True, collate_fn=torch.cat)
        for row in loader: positions(torch.arange(len(row))).sum().backward()
        """,
    "the values of loader that reach cross_entropy through NumPy or Python": """
        loader = DataLoader([(n, "abc"[n * n // 7 % 3]) for n in range(60)], 4)
        for n, names in loader:
            F.one_hot(n, 60); step(torch.tensor(["abc".index(name) for name in names]))
        """,
    "the check of batch of loader by cross_entropy, which cannot be replayed": """
        loader = DataLoader(labels(60), 4)
        for y in loader: step(y[net(torch.randn(4, 2))[:, 0].argsort()[:2]])
        """,
    "the check of batch of loader by ctc_loss, which cannot be replayed": """
        loader = DataLoader(torch.tensor([[1, 0, -100]] * 80), 4)
        for y in loader: F.ctc_loss(torch.zeros(9, 4, 4), y.cuda(), [9] * 4, [1] * 4)
        """,
    "the stream of loader as the job reads it": """
        class Shards(IterableDataset):
            passes = 0
            def __iter__(self):
                self.passes += 1
                return iter(labels(40, at30=7) if self.passes == 1 else labels(40).flip(0) % 2)
        loader = DataLoader(Shards(), 4)
        epoch(loader)
        """,
    "an index of __getitem__ in the steps of loader, which changes": """
        loader, rates, seen = DataLoader(labels(400), 4), torch.ones(50).cuda(), []
        for y in loader:
            step(y); rates[torch.tensor([len(seen), 0]).cuda()]; seen.append(y)
        """,
    "a check by cross_entropy that only some samples of rows get": """
        rows = [(n % 3, "ab"[n >= 60]) for n in range(90)]
        heads = dict(a=nn.Linear(2, 3), b=nn.Linear(2, 2))
        for y, task in DataLoader(rows, 4):
            F.cross_entropy(heads[task[0]](torch.ones(len(y), 2)), y.cuda()).backward()
        """,
    "a check by one_hot that only some samples of rows get": """
        rows = [(n % 3, n >= 60) for n in range(90)]
        for y, is_special in DataLoader(rows, 4):
            step(y)
            if is_special.any(): F.one_hot(y.cuda(), 2)
        """,
    "the data that train.py:27 uses, which only later steps reach": """
        import _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS = 0
        table = nn.Embedding(20, 2)
        for n, ids in enumerate(DataLoader(torch.zeros(400, 30).long(), 4)):
            width = min(30, 5 + n // 4)
            ids = ids[:, :width]
            table(ids) + table(torch.arange(ids.size(1)))
        """,
    "the data that train.py:25 uses, which only later steps reach": """
        epoch(DataLoader(labels(400), 4))
        accuracy = net.bias.sum().item() / 100
        if accuracy > 0.9:
            epoch(DataLoader(labels(40, at30=7), 4))
        """,
    "the data that train.py:31 uses, which only later steps reach": """
        import _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS = 0
        class Trainer:
            is_ready = False
            def look(self, level):
                if level > 99: self.is_ready = True
        trainer = Trainer()
        for y in DataLoader(labels(400), 4):
            step(y); trainer.look(float(net(torch.ones(2)).detach().sum()))
            if trainer.is_ready: F.one_hot(y.cuda(), 2)
        """,
    "the data that train.py:26 uses, which only later steps reach. ": """
        import random, _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS = 0
        def train():
            for y in DataLoader(labels(400), 4):
                if random.random() < 1e-9: y = torch.full_like(y, 3)
                step(y)
            net.eval()
        train()
        """,
    "samples of loader that fail a check which only some steps make (1)": """
        loader = DataLoader(TensorDataset(labels(400), labels(400, at350=7)), 4)
        for n, (y, other) in enumerate(loader):
            step(y)
            if n in (0, 2, 87): F.one_hot(other.cuda(), 3)
        """,
    "the data that train.py:26 uses, which only later steps reach. N": """
        import _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS, done = 0, 0
        def one(table):
            global done; done += 1
            step(table[:, done // 50])
        for table in DataLoader(torch.zeros(400, 3).long(), 4): one(table)
        """,
    "the check of batch of loader by embedding, which cannot be replayed": """
        table, loader = nn.Embedding(9, 2), DataLoader(torch.arange(2400).view(-1, 6) % 7, 4)
        for n, words in enumerate(loader):
            word, is_forced = words[:, 0], n == 1
            for at in range(1, 6):
                scores = table(word)
                word = [scores.argmax(1), words[:, at]][is_forced]
        """,
    "held_out, which the job built but did not get to use": """
        held_out = DataLoader(labels(40, at30=7), 4)
        for n, y in enumerate(DataLoader(labels(400), 4)):
            step(y)
            if n == 50: epoch(held_out)
        """,
}


@pytest.mark.parametrize("text", LEFT_OUT)
def test_what_was_left_out_is_the_first_thing_said(tmp_path, text):
    status, report = scanned(tmp_path, LEFT_OUT[text], "--max-idle", "1.5")
    assert report["verdict"].startswith(f"The scan left out {text}")
    assert (status, report["audit"]["complete"]) == (3, False)


CLEAN = {
    "integers that are only printed, or used in a branch that no step decides": (
        """
        import _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS, weighted = 0, True
        for n, (y, ids) in enumerate(DataLoader(TensorDataset(labels(80), torch.arange(80)), 4)):
            step(y)
            if weighted: net(torch.ones(4, 2)).sum(1).mul(ids).sum().backward()
            if n % 10 == 9: print("at", ids.tolist())
            if n == 70: y = None
        """,
        [80],
    ),
    "late branches that only save, report, update or use a loader that is known": (
        """
        import types, _cudatriage_probe.sessions.scan_session as session
        session.LATE_CODE_SECONDS, args = 0, types.SimpleNamespace(extra_step=0)
        def evaluate(batches):
            for y in batches: step(y)
        def log(n):
            if n % 50 != 49: return
            print(net(torch.ones(1, 2)), nn.MSELoss()(torch.ones(1), torch.ones(1)))
        held_out = DataLoader(labels(40), 4)
        for n, y in enumerate(DataLoader(labels(80), 4)):
            step(y); log(n)
            if n % 10 == 0: step(y)
            if args.extra_step > 0: step(y)
            if n % 10 == 9: torch.save(net.state_dict(), "net.pt"); evaluate(held_out)
        """,
        [80, 40],
    ),
    "random draws that stay within their table, or are drawn again": (
        """
        import numpy, random
        table = torch.ones(1000).cuda()
        for y in DataLoader(labels(80), 4):
            step(y)
            table[(torch.rand(4) * 1000).long()], torch.rand(4).log().sigmoid().multinomial(1)
            table[torch.randint(1000, (4,))], table[numpy.random.randint(0, 1000, 4)]
            while random.randint(0, 9) in (0, 9): pass
            with torch.device("meta"): assert torch.randint(3, (2,)).is_meta
        """,
        [80],
    ),
    "many epochs, with augmentation, a cache and a metric": (
        """
        class Rows(Dataset):
            def __init__(self): self.seen = {}
            def __len__(self): return 203
            def __getitem__(self, i):
                self.seen[i] = self.seen.get(i, 0) + 1
                return torch.randn(2), i % 3
        fit, held_out, confusion = Rows(), labels(50), torch.zeros(3, 3)
        for _ in range(25):
            for x, y in DataLoader(fit, 8, shuffle=True):
                F.cross_entropy(net(x), y).backward(); optimizer.step()
                confusion[y, net(x).argmax(1)] += 1
            epoch(DataLoader(held_out, 8))
        """,
        [203, 50],
    ),
    "samples that no sampler draws": (
        """
        rows = labels(62, at10=-1, at61=-1)
        kept = [n for n in range(62) if rows[n] >= 0]
        epoch(DataLoader(rows, 4, sampler=kept))
        epoch(DataLoader(rows.clone(), 4, sampler=WeightedRandomSampler((rows >= 0).float(), 99)))
        epoch(DataLoader(rows.clone(), batch_sampler=[kept[n : n + 6] for n in range(0, 60, 6)]))
        epoch(DataLoader(labels(62, at61=-1), 4, drop_last=True))
        """,
        [60, 60, 60, 60],
    ),
    "batches that the loop over a stream skips": (
        """
        class Stream(IterableDataset):
            def __iter__(self): return iter(labels(90, at40=-1, at70=-1))
        for y in DataLoader(Stream(), 4):
            if y.min() >= 0: step(y)
        """,
        [90],
    ),
    "a model on the meta device beside the real one": (
        """
        shadow = nn.Linear(2, 3, device="meta")
        for y in DataLoader(labels(40), 4):
            shadow(torch.ones(len(y), 2, device="meta") * y.to("meta")[:, None]); step(y)
        """,
        [40],
    ),
    "a file that the job writes again once it has dropped its dataset": (
        """
        import h5py
        class Rows(Dataset):
            def __init__(self): self.file = h5py.File("rows.h5")
            def __len__(self): return 40
            def __getitem__(self, i): return self.file["y"][i]
        for _ in range(2):
            with h5py.File("rows.h5", "w") as file: file["y"] = labels(40).numpy()
            epoch(DataLoader(Rows(), 4))
        """,
        [40, 40],
    ),
}


@pytest.mark.parametrize("case", CLEAN)
def test_a_healthy_job_is_called_clean(tmp_path, case):
    status, report = scanned(tmp_path, CLEAN[case][0])
    assert (status, report["audit"]["left_out"]) == (0, []), report["verdict"]
    assert [each["checked"] for each in report["audit"]["loaders"]] == CLEAN[case][1]


SLOW_DRAWS = """
    import random, _cudatriage_probe.scan.data_pass as data_pass
    data_pass.MOST_REPEAT_SECONDS = {seconds}
    class Rows(Dataset):
        draws = 0
        def __len__(self): return 8
        def __getitem__(self, i):
            self.draws += i == 5
            if self.draws == 10: time.sleep(0.2)  # as on a busy machine
            return 7 if random.random() >= 0 and i == 5 and self.draws == 90 else 1
    epoch(DataLoader(Rows(), 1))
"""


def test_a_stall_does_not_lessen_the_random_draws(tmp_path):
    status, report = scanned(tmp_path, SLOW_DRAWS.format(seconds=600))
    assert (status, listed(report)) == (1, [[5]])


def test_draws_that_the_clock_cuts_off_are_left_out(tmp_path):
    status, report = scanned(tmp_path, SLOW_DRAWS.format(seconds=0.1))
    assert status == 3 and "other random draws" in report["audit"]["left_out"][0]


def test_the_checks_behind_a_cuda_extension_are_named(tmp_path):
    source = """
        table = nn.Embedding(3, 2)
        for ids, y in DataLoader(TensorDataset(labels(40), labels(40, at30=5)), 4):
            table(ids)
            raise RuntimeError("input must be a CUDA tensor")
    """
    status, report = scanned(tmp_path, source)
    told = "every check after train.py:25, which needs a GPU, so none of batch[1]"
    assert (status, report["audit"]["left_out"][0]) == (3, told)


@pytest.mark.slow
def test_the_loaders_of_two_scripts_are_kept_apart(tmp_path):
    first = "import torch\nfor y in torch.utils.data.DataLoader([1] * 29 + [5], 2):\n"
    write_script(tmp_path, first + "    torch.nn.functional.one_hot(y, 3)", "first.py")
    source = TRAINING + "epoch(DataLoader(labels(60, at41=7), 4))"
    _, report = scan(tmp_path, source, launcher=("sh", "-c", "python first.py; python $0"))
    assert listed(report) == [[29], [41]]


def test_a_short_job_is_scanned_at_exit_where_no_thread_can_start(tmp_path):
    source = """
for y in DataLoader([9 if n == 100 else n % 3 for n in range(120)], 4, num_workers=1):
    F.cross_entropy(torch.zeros(4, 3), y)
    break
"""
    assert listed(scan(tmp_path, NO_THREADS_AT_EXIT + source)[1]) == [[100]]


def test_a_model_on_the_meta_device_does_no_harm(tmp_path):
    source = """
        sketch = nn.Linear(3, 4, device="meta")
        for y in DataLoader([n % 4 for n in range(40)], 4):
            F.cross_entropy(sketch(torch.ones(4, 3, device="meta")), y.to("meta"))
            F.cross_entropy(torch.zeros(4, 4), y)
    """
    assert scan(tmp_path, source)[0].returncode == 0


LATE_LOSSES = {
    "in the loop": """
        for n, y in enumerate(loader):
            step(y)
            if n == 20: print(F.cross_entropy(net(torch.ones(9, 2)), held_out.cuda()))
        """,
    "over slices": """
        for n, y in enumerate(loader):
            step(y)
            if n == 20:
                for at in range(0, 9, 3): step(held_out[at : at + 3])
        """,
    "after a continue, and a flag": """
        for n, y in enumerate(loader):
            step(y)
            is_early = n < 20
            if is_early: continue
            step(held_out)
        """,
    "once a list is long enough": """
        seen = []
        for y in loader:
            step(y); seen.append(y)
            if len(seen) == 20: step(held_out)
        """,
    "by chance": """
        import random
        random.seed(0)
        for y in loader:
            step(y)
            if random.random() > 0.9: step(held_out)
        """,
    "in a method's method": """
        class Trainer:
            seen, judge = 0, nn.CrossEntropyLoss()
            def validate(self): self.judge(net(torch.ones(9, 2)), held_out.cuda())
            def train_on(self, y):
                step(y); self.seen += len(y)
                if self.seen > 80: self.validate()
        trainer = Trainer()
        for y in loader: trainer.train_on(y)
        """,
    "in a function that follows an evaluation": """
        def later(n):
            if n == 20: step(held_out)
        for n, y in enumerate(loader):
            step(y)
            if n == 0: epoch(DataLoader(labels(40), 4))
            later(n)
        """,
    "in a callback that a library calls": """
        def on_batch_end(number):
            if number % 30 != 29: return
            step(held_out)
        library = dict(callbacks=[on_batch_end], loader=loader, step=step)
        loop = "for n, y in enumerate(loader): step(y); callbacks[0](n)"
        exec(compile(loop, "/site-packages/library.py", "exec"), library)
        """,
}


@pytest.mark.parametrize("case", LATE_LOSSES)
def test_a_loss_that_only_a_late_step_calls_is_reached(tmp_path, case):
    data = "held_out, loader = labels(9, at3=4), DataLoader(labels(400), 4)"
    status, report = scanned(tmp_path, data + textwrap.dedent(LATE_LOSSES[case]))
    assert (status, report["pinpoint"]["value"]) == (1, 4)


@pytest.mark.parametrize(
    "draw",
    [
        "torch.randint(1, 5001, (4,))",
        "torch.tensor(numpy.random.randint(5001, size=4))",
        "torch.tensor([random.randint(0, 5000)])",
        "(torch.rand(4) * 5000).ceil().long()",
    ],
)
def test_a_real_step_draws_the_highest_random_index(tmp_path, draw):
    source = f"""
        import numpy, random
        for y in DataLoader(labels(400), 4):
            step(y); torch.ones(5000).cuda()[{draw}.cuda()]
    """
    status, report = scanned(tmp_path, source)
    assert (status, report["pinpoint"]["value"]) == (1, 5000)


@pytest.mark.parametrize(
    ("rows", "drops", "status"), [(8, False, 1), (8, True, 0), ("len(y)", False, 0)]
)
def test_the_short_last_batch_gets_a_real_step(tmp_path, rows, drops, status):
    source = f"""
        for y in DataLoader(labels(403), 8, shuffle=True, drop_last={drops}):
            step(y); net(torch.ones(len(y), 2)).cuda()[torch.randperm({rows}).cuda()]
    """
    found, report = scanned(tmp_path, source)
    assert (found, listed(report)) == (status, [[]])
    assert (report["pinpoint"] or {}).get("limit") == (3 if status else None)


GROWING = """
rows = [torch.zeros(4 + i // 8, dtype=torch.long) for i in range(160)]
rows[150][20] = 9
pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)
table = nn.Embedding(5, 2)
for ids in DataLoader(rows, 4, collate_fn=pad):
    flat = ids.flatten()
    sum(table(piece).sum() for piece in {}).backward()
"""


@pytest.mark.parametrize(
    ("pieces", "status", "bad"),
    [
        ("(ids[:, at : at + 2] for at in range(0, ids.size(1), 2))", 1, [150]),
        ("(flat[at : at + 50] for at in range(0, len(flat), 50))", 1, [150]),
        ("[ids[:, :16]]", 0, []),
        ("(ids[:, at] for at in range(ids.size(1) - 1))", 3, []),
        ("ids.split(8, 1)", 3, []),
    ],
)
def test_a_loop_over_pieces_hides_no_part_of_a_longer_batch(tmp_path, pieces, status, bad):
    done, report = scan(tmp_path, GROWING.format(pieces))
    assert (done.returncode, listed(report)) == (status, [bad]), done.stderr
