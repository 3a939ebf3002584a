"""Loading a sample again leaves the job, its files and its memory as they were."""

import os

import pytest

from cudatriage.probe.history.field_ranges import field_name
from cudatriage.probe.protocol import debug_log
from tests.probe.jobs import PRELUDE, probe
from tests.support import run_alone, write_script

CAUGHT = """
import cudatriage
def caught(loader):
    try:
        with cudatriage.guard():
            for y in loader: F.one_hot(y, 3)
    except cudatriage.DeviceAssertError as error:
        return error.pinpoint
"""


def printed(folder, source):
    done = run_alone(write_script(folder, PRELUDE + CAUGHT + source))
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_no_counter_position_or_open_file_is_changed(tmp_path):
    (tmp_path / "labels").write_bytes(bytes([1] * 6 + [7] + [1] * 9))
    source = """
import multiprocessing, os
class Rows(Dataset):
    def __init__(self):
        self.file, self.calls = open("labels", "rb", buffering=0), 0
        self.shared, self.tensor = multiprocessing.Value("i"), torch.zeros(1).share_memory_()
    def __len__(self): return 16
    def __getitem__(self, i):
        self.calls += 1; self.shared.value += 1; self.tensor += 1
        print("loading", i)
        open("labels").close()
        self.file.seek(i)
        return self.file.read(1)[0]
rows = Rows()
descriptors = len(os.listdir("/proc/self/fd"))
found = caught(DataLoader(rows, 4, collate_fn=torch.tensor))
print(found["sample"], found["sample_path"], rows.calls, rows.shared.value, int(rows.tensor))
print(rows.file.tell(), len(os.listdir("/proc/self/fd")) - descriptors)
"""
    assert printed(tmp_path, source)[8:] == ["6 labels 8 8 8", "8 0"]


@pytest.mark.parametrize("remove", ["os.remove(path)", "os.system(f'rm {path}')"])
def test_a_dataset_that_uses_up_its_files_loses_none_to_us(tmp_path, remove):
    (tmp_path / "spool").mkdir()
    for number in range(20):
        (tmp_path / f"spool/{number:02}").write_text("7" if number == 6 else "1")
    source = f"""
import os
class Spool(Dataset):
    def __len__(self): return 20
    def __getitem__(self, _):
        path = "spool/" + min(os.listdir("spool"))
        label = int(open(path).read())
        {remove}
        return label
found = caught(DataLoader(Spool(), 4))
print(found["sample"], found["sample_path"])
"""
    assert printed(tmp_path, source) == ["6 None"]
    assert len(os.listdir(tmp_path / "spool")) == 12


def test_with_no_fork_samples_are_loaded_again_only_once_the_job_is_over(tmp_path):
    rows = """
import os
del os.fork
class Rows(Dataset):
    calls = 0
    def __len__(self): return 8
    def __getitem__(self, i):
        Rows.calls += 1
        open(__file__).close()
        return i - 1
"""
    source = rows + "print(caught(DataLoader(Rows(), 2))['sample'], Rows.calls)"
    assert printed(tmp_path, source) == ["0 2"]
    job = probe(tmp_path, rows + "for y in DataLoader(Rows(), 2): F.one_hot(y, 9)", supervised=True)
    assert (job.pinpoint.origin.op, job.finding.facts.surveyed) == ("sub", 8)


def test_no_dataset_is_kept_alive(tmp_path):
    source = """
import gc, weakref
class Rows(Dataset):
    def __len__(self): return 8
    def __getitem__(self, i): return 1
    def collate(self, rows): return torch.tensor(rows)
cudatriage.watch()
gc.disable()
for _ in range(3):
    rows = Rows()
    alive = weakref.ref(rows)
    for y in DataLoader(rows, 2, collate_fn=rows.collate): F.one_hot(y, 3)
    del rows
    print(alive() is not None)
"""
    assert printed(tmp_path, source) == ["False"] * 3


def test_an_error_in_the_data_code_is_logged_and_one_in_the_probe_is_marked(tmp_path):
    source = """
        class Once(Dataset):
            left = [0, 1, 2, 9]
            def __len__(self): return 4
            def __getitem__(self, i): return self.left.pop(0)
        for y in DataLoader(Once(), 4): F.cross_entropy(torch.zeros(4, 3), y)
    """
    assert probe(tmp_path, source).pinpoint.sample == 3
    assert "IndexError: pop from empty list" in (tmp_path / debug_log.FILE_NAME).read_text()
    lines = []
    debug_log.send_to(lines.append)
    with debug_log.tolerated("name a field"):
        field_name(None)
    assert [line.split()[0] for line in lines] == ["UNEXPECTED"]
