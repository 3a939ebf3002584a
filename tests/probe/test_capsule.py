import json
import os
import venv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from cudatriage import DeviceAssertError, guard
from cudatriage.probe.capsule import replayer, store
from tests.probe.jobs import probe
from tests.probe.op_cases import BAD, NAMES
from tests.support import ROOT, cudatriage, run_alone

FORMAT_1 = ROOT / "tests/probe/capsule-format-1.pt"


def pinpoint_of(folder, action):
    with pytest.raises(DeviceAssertError) as error, guard(capsules=folder):
        action()
    return error.value.pinpoint


@pytest.fixture
def found(tmp_path):
    def lookup():
        for (ids,) in DataLoader(TensorDataset(torch.arange(100_000)[4990:5010]), 4):
            F.embedding(ids, torch.zeros(5000, 1000))

    return pinpoint_of(tmp_path, lookup)


def test_a_capsule_holds_the_batch_but_no_large_weights(found):
    content = torch.load(found["capsule"], weights_only=True)
    assert content["batch"]["0"].tolist() == [4998, 4999, 5000, 5001]
    assert content["args"][0]["shape"] == [5000, 1000]
    assert os.path.getsize(found["capsule"]) < 30_000


def test_a_view_does_not_take_its_storage_along(tmp_path):
    found = pinpoint_of(tmp_path, lambda: F.one_hot(torch.arange(10**6)[3:6], 4))
    assert os.path.getsize(found["capsule"]) < 30_000


@pytest.mark.slow
def test_replay_gives_the_same_pinpoint_and_exits_1(found):
    done = cudatriage("replay", found["capsule"], "--format", "json")
    report = json.loads(done.stdout)
    same = ("op", "index", "value", "limit", "bad_count", "site", "sample", "capsule")
    assert done.returncode == 1
    assert [report["pinpoint"][name] for name in same] == [found[name] for name in same]
    assert "index out of range in self" in report["attempts"][0]["detail"]


def test_a_format_1_capsule_still_replays():
    report = json.loads(cudatriage("replay", FORMAT_1, "--format", "json").stdout)
    found = report["pinpoint"]
    assert (found["op"], found["index"], found["value"], found["limit"]) == (
        "cross_entropy",
        [2],
        10,
        10,
    )
    assert (found["site"]["file"], found["sample"]) == ("train.py", 6)


@pytest.mark.parametrize("expression", BAD)
def test_every_op_replays_and_has_a_repro(tmp_path, expression):
    found = pinpoint_of(tmp_path, lambda: eval(expression, NAMES))
    element = replayer._bad_element(store.load_capsule(found["capsule"], "cpu").call)
    assert (element.value, element.bad_count, element.limit) == (
        found["value"],
        found["bad_count"],
        found["limit"],
    )
    script = Path(found["repro"]).read_text()
    assert len(script.splitlines()) < 12
    assert pinpoint_of(None, lambda: exec(script, {}))["value"] == found["value"]


def test_the_repro_of_a_large_mask_stands_alone(tmp_path):
    masks = torch.zeros(2, 64, 64, dtype=torch.long)
    masks[1, 5, 9] = 255
    found = pinpoint_of(tmp_path, lambda: F.cross_entropy(torch.randn(2, 3, 64, 64), masks))
    os.remove(found["capsule"])
    done = run_alone(Path(found["repro"]))
    assert "Target 255 is out of bounds" in done.stderr


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": 99}, "format 99"),
        ({"format": None}, "no cudatriage capsule"),
        ({"op": "aten::from_file"}, "none that cudatriage checks"),
        ({"finding": "{"}, "damaged"),
        ({"args": [torch.zeros(1).expand(10**12)]}, "damaged"),
        ({"args": [{"shape": [1], "dtype": "load", "sparse": False}]}, "damaged"),
    ],
)
def test_a_tampered_capsule_is_refused(found, change, complaint):
    torch.save({**torch.load(found["capsule"]), **change}, found["capsule"])
    with pytest.raises(store.CapsuleError, match=complaint):
        store.load_capsule(found["capsule"], "cpu")


@pytest.mark.parametrize("zipped", [True, False])
def test_loading_runs_no_code(tmp_path, zipped):
    path, sign = tmp_path / "capsule.pt", tmp_path / "ran"
    torch.save({"format": 1, "op": Payload(str(sign))}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(store.CapsuleError):
        store.load_capsule(str(path), "cpu")
    assert not sign.exists()


@pytest.mark.slow
def test_bad_input_gets_one_line(found, tmp_path):
    cut = tmp_path / "cut.pt"
    cut.write_bytes(Path(found["capsule"]).read_bytes()[:900])
    venv.create(tmp_path / "bare")
    (tmp_path / "torch.py").write_text("raise SystemExit('imported from the working folder')")
    for arguments, complaint in [
        (["absent.pt"], "no such file"),
        ([cut], "damaged"),
        ([found["capsule"], "--python", tmp_path / "bare/bin/python"], "has no torch"),
        ([found["capsule"], "--python", "no-such-python"], "cannot start"),
    ]:
        done = cudatriage("replay", *arguments, cwd=tmp_path)
        assert done.returncode == 2 and complaint in done.stderr
        assert len(done.stderr.splitlines()) == 1


def test_a_full_disk_loses_the_capsule_and_not_the_finding(tmp_path):
    source = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        F.one_hot(torch.arange(100_000), 5)
    """
    job = probe(tmp_path, source, expect_note="Could not save the capsule")
    assert (job.pinpoint.value, job.pinpoint.capsule) == (5, None)
    assert not list(tmp_path.glob("capsule*"))
