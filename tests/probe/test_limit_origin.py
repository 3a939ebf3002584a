"""The limit is followed to the setting that decides it, past equal numbers and likely names."""

import textwrap

import pytest

from tests.probe.jobs import probe

TRAIN = """
for x, y in DataLoader(TensorDataset(torch.randn(10, 5), torch.arange(10) // 5 * 7), 5):
    F.cross_entropy(model(x), y).backward()
"""
YAML = "train:\n  classes: 5\nmodel:\n  width: 5\n  classes: 5\n"

# The source, and the setting's kind, name and value. Its line ends in "# it".
CASES = {
    "a constant beside an equal one with a likelier name": (
        """
        num_classes = 5
        OUT = 5  # it
        model = nn.Sequential(nn.Linear(num_classes, num_classes), nn.ReLU(), nn.Linear(5, OUT))
        """,
        ("constant", "OUT", 5),
    ),
    "a literal in the call": ("model = nn.Linear(5, 5)  # it", ("constant", "out_features", 5)),
    "constructors, keywords and an extra class": (
        """
        class Base(nn.Module):
            def __init__(self, width, kinds=9, **_):
                super().__init__()
                self.kinds = kinds
                self.head = nn.Linear(width, self.kinds + 1)
            def forward(self, x):
                return self.head(x).log_softmax(1)
        class Net(Base):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
        def build(name):
            kinds = 91 if name == "coco" else 20
            if name == "small":
                kinds = 4  # it
            return Net(5, kinds=kinds)
        model = build("small")
        """,
        ("constant", "kinds", 4),
    ),
    "a parameter's default": (
        """
        def build(outputs=5):  # it
            return nn.Linear(5, outputs)
        outputs = 5
        model = build()
        """,
        ("constant", "outputs", 5),
    ),
    "a dataclass": (
        """
        import dataclasses
        @dataclasses.dataclass
        class Config:
            width: int = 5
            kinds: int = 5  # it
        def main():
            config = Config(**dict(width=5))
            return nn.Linear(config.width, config.kinds)
        model = main()
        """,
        ("constant", "kinds", 5),
    ),
    "an option's default": (
        """
        import argparse
        def options():
            parser = argparse.ArgumentParser()
            parser.add_argument("--num-classes", type=int, default=5)
            parser.add_argument("-k", "--kinds", type=int, default=5)  # it
            return parser.parse_args()
        model = nn.Linear(5, options().kinds)
        """,
        ("option", "--kinds", 5),
    ),
    "a typed option": (
        """
        import argparse, sys
        sys.argv += ["-k", "5"]
        parser = argparse.ArgumentParser()
        parser.add_argument("-k", "--kinds", type=int, default=5)  # it
        args = parser.parse_args()
        model = nn.Linear(5, **{"out_features": args.kinds})
        """,
        ("option", "-k", 5),
    ),
    "an option that a helper overwrites": (
        """
        import argparse, sys
        sys.argv += ["--kinds", "5"]
        parser = argparse.ArgumentParser()
        parser.add_argument("--kinds", type=int)
        parser.add_argument("--data", default="organs")
        KNOWN = {
            "hearts": {"kinds": 5},
            "organs": {"kinds": 5},  # it
        }
        def adapt(options):
            options.kinds = KNOWN[options.data]["kinds"]
        args = parser.parse_args()
        adapt(args)
        model = nn.Linear(5, args.kinds)
        """,
        ("constant", "kinds", 5),
    ),
    "a list of names": (
        """
        class Names:
            ALL = ("a", "b", "c")  # it
        model = nn.Linear(5, len(Names.ALL))
        """,
        ("constant", "ALL", 3),
    ),
    "a count of distinct values": (
        """
        class Data:
            def __init__(self, labels):
                self.names = sorted(set(labels))  # it
            @property
            def count(self):
                return len(self.names)
        data = Data([0, 7, 7, 9])
        model = nn.Linear(5, data.count)
        """,
        ("count", "self.names", 3),
    ),
    "one of a list of sizes": (
        """
        sizes = [
            9,
            6,  # it
        ]
        heads = nn.ModuleList([nn.Linear(5, size) for size in sizes])
        model = heads[1]
        """,
        ("constant", "sizes", 6),
    ),
}


def setting_of(job):
    setting = job.pinpoint.limit_setting
    return setting and (setting.kind, setting.name, setting.value)


@pytest.mark.parametrize("name", CASES)
def test_the_limit_is_followed_to_its_setting(tmp_path, name):
    source, expected = CASES[name]
    job = probe(tmp_path, textwrap.dedent(source) + TRAIN)
    assert setting_of(job) == expected
    assert job.pinpoint.limit_origin[-1].line == job.line("it")
    assert (job.pinpoint.limit_setting.overwrites == "--kinds") == ("overwrites" in name)


FILES = {
    "job.yaml": (YAML, "import yaml; config = yaml.safe_load(open(path))", 5),
    "job.json": (
        '{"train": {"classes": 5},\n "model": {"fast": true,\n  "classes": 5}}',
        "import json; config = json.loads(open(path).read())",
        3,
    ),
    "job.toml": (
        "[train]\nclasses = 5\n[model]\nclasses = 5  # of plant\n",
        "import tomllib; config = tomllib.load(open(path, 'rb'))",
        4,
    ),
}


@pytest.mark.parametrize("file", FILES)
def test_a_key_is_found_with_its_line_and_columns(tmp_path, file):
    text, load, line = FILES[file]
    (tmp_path / file).write_text(text)
    source = f"""
import argparse
path = {str(tmp_path / file)!r}
{load}
args = argparse.Namespace()
for key, value in config["model"].items():
    setattr(args, key, value)
model = nn.Linear(5, args.classes)
"""
    setting = probe(tmp_path, source + TRAIN).pinpoint.limit_setting
    assert (setting.kind, setting.name, setting.line) == ("key", "model.classes", line)
    assert text.splitlines()[line - 1][slice(*setting.span)] == "5"


def test_an_argument_and_a_buffer_are_followed_from_inside_a_module(tmp_path):
    classes = """
    class Loss(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.count = count
        def forward(self, y):
            return F.one_hot(y, num_classes=self.count)
    class Places(nn.Module):
        def __init__(self, longest):
            super().__init__()
            table = torch.zeros(longest, 3)
            self.register_buffer("table", table.float())
        def forward(self, y):
            return self.table[y]
    count = longest = 4
    """
    for kind in ("Loss", "Places"):
        job = probe(
            tmp_path,
            f"""{classes}
    size = 4  # it
    part = {kind}(size)
    part(torch.tensor([1, 9]))
    """,
        )
        assert setting_of(job) == ("constant", "size", 4)
        assert job.pinpoint.limit_setting.line == job.line("it")


def test_a_size_taken_from_the_logits_leads_to_the_head(tmp_path):
    source = """
    kinds = 3  # it
    model = nn.Conv2d(3, kinds, 1)
    def dice(scores, target):
        _, count, _, _ = scores.shape
        return F.one_hot(target, count)
    for x, y in DataLoader(TensorDataset(torch.rand(2, 3, 4, 4), torch.full((2, 4, 4), 3)), 2):
        with torch.no_grad():
            dice(F.interpolate(model(x), size=4), y)
    """
    assert setting_of(probe(tmp_path, source)) == ("constant", "kinds", 3)


def test_a_step_that_was_not_traced_still_finds_the_head(tmp_path):
    source = "kinds = 5\nmodel = nn.Linear(5, kinds)" + TRAIN
    assert setting_of(probe(tmp_path, source, first_trace=False)) == ("constant", "kinds", 5)


def test_two_possible_settings_name_neither(tmp_path):
    source = """
import os
if os.getpid() % 2:
    kinds = 5
else:
    kinds = 5
model = nn.Linear(5, kinds)  # built
"""
    job = probe(tmp_path, source + TRAIN)
    assert job.pinpoint.limit_setting is None
    assert [link.line for link in job.pinpoint.limit_origin] == [job.line("built")]


def test_copying_the_stack_keeps_nothing_alive_and_leaves_locals_alone(tmp_path):
    source = """
import weakref
def main():
    state = {"big": torch.zeros(9)}
    alive = weakref.ref(state["big"])
    model = nn.Linear(5, 5)
    del state
    assert alive() is None
    return model
def by_locals(width):
    arguments = locals()
    nn.Linear(5, width)
    assert arguments == {"width": 3}
by_locals(3)
model = main()
"""
    assert probe(tmp_path, source + TRAIN).pinpoint.value == 7
