"""Each edit is minimal, keeps the rest of the file, and gives a patch that git applies."""

import subprocess

import pytest

from cudatriage.errors import TriageError
from cudatriage.patches.edited_job import CannotEdit, EditedJob
from cudatriage.patches.writers import Edit, written
from cudatriage.probe.protocol.pinpoint import Frame, LimitSetting, Pinpoint
from cudatriage.report import ProposedChange


def edited(folder, text, kind, value=None, line=1, target=None, name="train.py", setting=None):
    path = folder / name
    path.write_bytes(text.encode())
    site = Frame(str(path), line)
    setting = setting and LimitSetting(file=str(path), line=line, **setting)
    pin = Pinpoint(
        op="cross_entropy", limit=4, site=site, limit_origin=(site,), limit_setting=setting
    )
    change = ProposedChange(kind, "", value, site, target=target)
    return written(Edit(EditedJob(("python", name)), change, pin, (site,), False))


def count(start, end, counted, counts="distinct"):
    setting = {"kind": "count", "value": 4, "span": (start, end), "counts": counts}
    return {"setting": setting | {"counted": counted}}


# The text before, the change, and the text after.
CASES = [
    ("y -= 1\nz = 2\n", ("drop-shift", -1), {}, "z = 2\n"),
    ("f(y - 1)\ng(y - 1, n - 1)", ("drop-shift", -1), {}, "f(y)\ng(y, n - 1)"),
    ("if a:\n    y = y - 1\n", ("drop-shift", -1), {"line": 2}, "if a:\n    pass\n"),
    ("é = f(y - 1, n - 2)  # ü", ("drop-shift", -1), {}, "é = f(y, n - 2)  # ü"),
    ("F.nll_loss(a, (y))", ("ignore-value", 9), {}, "F.nll_loss(a, (y), ignore_index=9)"),
    (
        "F.cross_entropy(\n    a,\n    y,  # mask\n)",
        ("ignore-value", 9),
        {},
        "F.cross_entropy(\n    a,\n    y, ignore_index=9,  # mask\n)",
    ),
    (
        "a = nn.NLLLoss()\nb = nn.NLLLoss(ignore_index=0)\nb(x, y)\n",
        ("ignore-value", 9),
        {"line": 3},
        "a = nn.NLLLoss()\nb = nn.NLLLoss(ignore_index=9)\nb(x, y)\n",
    ),
    (
        "F.interpolate(m, 4, mode='bilinear', align_corners=True)",
        ("nearest",),
        {},
        'F.interpolate(m, 4, mode="nearest", align_corners=None)',
    ),
    ("m.resize(s, Image.BICUBIC)", ("nearest",), {}, "m.resize(s, Image.NEAREST)"),
    ("cv2.resize(m, s)", ("nearest",), {}, "cv2.resize(m, s, interpolation=cv2.INTER_NEAREST)"),
    ("tokenizer(t)", ("truncate", 8), {}, "tokenizer(t, truncation=True, max_length=8)"),
    ("n = df.a.nunique()", ("size-by-largest", 9), count(4, 18, "df.a"), "n = int(df.a.max()) + 1"),
    (
        "n = 2 * max(a)",
        ("size-by-largest", 9),
        count(8, 14, "a", "largest"),
        "n = 2 * (max(a) + 1)",
    ),
    (
        "t = E(2 * len(a), len(b))",
        ("recount", 5),
        count(0, 0, "a"),
        "t = E(2 * (len(a) + 1), len(b))",
    ),
    ("t = E(k.vocab_size)", ("recount", 5), count(6, 18, "k.vocab_size"), "t = E(len(k))"),
    ("m = load(p).cuda()", ("set-limit", 5), {"target": "k"}, "m = load(p, k=5).cuda()"),
    (
        "m = load(p)\r\nt.add_tokens(n)  # two\r\ngo()\r\n",
        ("resize-embeddings", 11),
        {"target": "model"},
        "m = load(p)\r\nt.add_tokens(n)  # two\r\nm.resize_token_embeddings(len(t))\r\ngo()\r\n",
    ),
    (
        "m = load(p)\nt.add_tokens(n)\nm.resize_token_embeddings(t.vocab_size)",
        ("resize-embeddings", 11),
        {"target": "model"},
        "m = load(p)\nt.add_tokens(n)\nm.resize_token_embeddings(len(t))",
    ),
    (
        "\ufeffkinds: 4 # é\r\nrate: 1",
        ("set-limit", 12),
        {"name": "my job.yaml", "setting": {"kind": "key", "value": 4, "span": (7, 8)}},
        "\ufeffkinds: 12 # é\r\nrate: 1",
    ),
]


@pytest.mark.parametrize(("before", "change", "more", "expected"), CASES)
def test_git_applies_the_patch_and_nothing_else_changes(
    tmp_path, monkeypatch, before, change, more, expected
):
    monkeypatch.chdir(tmp_path)
    patch = edited(tmp_path, before, *change, **more).patch()
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.encode(), check=True)
    assert (tmp_path / more.get("name", "train.py")).read_bytes() == expected.encode()


@pytest.mark.parametrize(
    ("text", "change", "more"),
    [
        ("f(y - 1)\nsave(out.argmax(1) + 1)", ("drop-shift", -1), {}),
        ("f(y - 1, x - 1)", ("drop-shift", -1), {}),
        ("loss(a, b)\nx = nn.NLLLoss()\nz = nn.NLLLoss()", ("ignore-value", 9), {}),
        ("c(a, b)\nc = nn.BCELoss()\nd = nn.Sigmoid()", ("use-logits",), {}),
        ("n = sorted(set(a))", ("size-by-largest", 9), count(4, 18, "a")),
        ("k = 5", ("set-limit", 9), {"setting": {"kind": "constant", "value": 4, "span": (4, 5)}}),
        ("ids = tok(' '.join(texts)).input_ids", ("truncate", 8), {}),
        ("ids = tok(text).input_ids", ("truncate", 8), {"target": "max_length"}),
    ],
)
def test_an_edit_that_would_be_a_guess_is_refused(tmp_path, text, change, more):
    with pytest.raises(CannotEdit):
        edited(tmp_path, text, *change, **more)


def test_a_file_that_changed_meanwhile_is_not_overwritten(tmp_path):
    job = edited(tmp_path, "f(y - 1)", "drop-shift", -1)
    (tmp_path / "train.py").write_text("f(y - 1)  # mine")
    with pytest.raises(TriageError, match="changed while"):
        job.apply()
    assert (tmp_path / "train.py").read_text() == "f(y - 1)  # mine"
