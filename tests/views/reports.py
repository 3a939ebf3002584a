"""Made-up reports of each kind that the views draw."""

import dataclasses
import math
import types
import typing

from cudatriage.probe.protocol.census import Census, CensusSample, CensusValue
from cudatriage.probe.protocol.pinpoint import (
    Bin,
    Dataset,
    Frame,
    LimitSetting,
    Link,
    Picture,
    Pinpoint,
    Series,
)
from cudatriage.report import (
    Attempt,
    Audit,
    AuditGroup,
    Cause,
    Event,
    Fix,
    Launch,
    NextStep,
    ProposedChange,
    Rank,
    Report,
    Traceback,
    TriedChange,
)

TORCH = "/opt/env/lib/python3.11/site-packages/torch"
LOSS_LINE = Frame("train.py", 29, "main", "loss = criterion(model(inputs), labels)")
BACKWARD = Frame("/srv/birds/train.py", 61, "fit", "loss.backward()", bystander=True)
SUBTRACTION = Link("train.py", 25, "sub", "labels = labels - 1", before=0, after=-1)
SQUARE_ROOT = Link("boxes.py", 14, "sqrt", "side = area.sqrt()", before=-3.5, after="nan", step=118)
MACHINE = {"torch": "2.4.1", "cuda": "12.4", "driver": "550.54", "gpu": "NVIDIA A10"}
CLIMBING_LOSS = Series(
    "loss",
    (
        *((step, 2.3 * math.exp(-step / 50) + 0.05 * (step * 7 % 5)) for step in range(100)),
        *((step, 0.5 * 1.6 ** (step - 100)) for step in range(100, 118)),
        (118, "inf"),
        (119, "nan"),
    ),
    diverged_at=104,
)

LOG = Report(
    inputs=("crash.log",),
    verdict="A class label is outside the range that the loss accepts.",
    next_step=NextStep("Rerun to find the label.", "cudatriage run -- python train.py"),
    events=(
        Event(
            "class-target",
            signature="class-target",
            title="Class target out of range",
            meaning="Each label must be at least 0 and below the number of classes.",
            ops=("cross_entropy", "nll_loss"),
            file="Loss.cu",
            line=250,
            condition="t >= 0 && t < n_classes",
            kernel="nll_loss_forward_reduce_cuda_kernel_2d",
            count=4096,
            launches=(Launch((0, 0, 0), ((3, 3), (8, 20))), Launch((1, 0, 0), ((0, 40),))),
            causes=(
                Cause(
                    "label-range",
                    "The last layer has fewer outputs than the data has classes.",
                    ("The job died before its first step.",),
                    "print(labels.min(), labels.max(), logits.shape[1])",
                    "Give the last layer one output for each class.",
                ),
                Cause("bad-data", "A few samples are mislabelled.", fix="Correct those samples."),
            ),
            wont_help=("A smaller batch only moves the crash.",),
            references=("https://example.org/cross-entropy",),
        ),
        Event("other-cuda-error", "after-effect", title="cuBLAS failure", message="status 13"),
    ),
    traceback=Traceback(
        BACKWARD,
        misleading=True,
        reason="Kernels run asynchronously, so backward() only reported an earlier failure.",
        frames=(
            Frame("/srv/birds/train.py", 90, "<module>", "fit(model, loader)"),
            BACKWARD,
            Frame(f"{TORCH}/_tensor.py", 521, "backward", "run(self)", False, True),
            Frame(f"{TORCH}/autograd/graph.py", 768, "run", "return engine()", False, True),
        ),
        exception="RuntimeError: CUDA error: device-side assert triggered",
    ),
    environment={"torch": "2.4.1"},
    excerpt=("epoch 1", "Loss.cu:250: Assertion `t >= 0 && t < n_classes` failed.", "[4,095 more]"),
)

PINPOINT = Report(
    source="run",
    command=("python", "train.py", "--data", "my birds"),
    verdict="A label is -1, but cross_entropy needs 0 to 99.",
    next_step=NextStep("Your labels already start at 0: remove the subtraction."),
    events=(Event("class-target", causes=(Cause("label-range", "Labels were shifted."),)),),
    traceback=Traceback(LOSS_LINE, misleading=False, frames=(LOSS_LINE,)),
    pinpoint=Pinpoint(
        op="cross_entropy",
        argument="target",
        variable="labels",
        shape=(4,),
        dtype="int64",
        index=(3,),
        value=-1,
        bad_count=1,
        limit=100,
        valid_min=0,
        valid_max=99,
        site=LOSS_LINE,
        step=39,
        sample=0,
        batch=(17, 4, 61, 0),
        dataset=Dataset("Birds", "data.py", 12),
        origin=SUBTRACTION,
        chain=(SUBTRACTION,),
        picture=Picture("labels", ((16, 3, 60, -1),), bad=((0, 3),)),
        histogram=(Bin(-1, -1, 1, True), Bin(0, 49, 2), Bin(50, 99, 1)),
        capsule="runs/1/capsule.pt",
    ),
    attempts=(Attempt("cpu", "cpu", ("CUDA calls ran on the CPU",), "pinpointed", seconds=3.2),),
    environment=MACHINE,
    variables={"CUDA_VISIBLE_DEVICES": "0"},
    run_dir="runs/1",
)

RAISING = ProposedChange("set-limit", "Raise species from 5 to 7", 7)
SHIFTING = ProposedChange("add-shift", "Subtract 1", -1, objections=("0 would become -1.",))

TOO_FEW = dataclasses.replace(
    PINPOINT,
    verdict="A label is 5, but cross_entropy needs 0 to 4.",
    next_step=NextStep(f"{RAISING.text}.", gives_fix=True),
    events=(Event("class-target", causes=(Cause("label-range", "There are 7 classes."),)),),
    pinpoint=dataclasses.replace(
        PINPOINT.pinpoint,
        value=5,
        limit=5,
        valid_max=4,
        origin=None,
        chain=(),
        census=Census(
            read=210,
            size=210,
            values=tuple(CensusValue(value, 30, 30, value > 4) for value in range(7)),
            distinct=7,
        ),
        limit_origin=(
            Frame("train.py", 13, code="self.head = nn.Linear(width, outputs)"),
            Frame("train.py", 22, code="model = Net(config.species)"),
            Frame("birds.yaml", 6, code="species: 5"),
        ),
        limit_setting=LimitSetting("key", 5, "species", "birds.yaml", 6),
    ),
)

HELD = dataclasses.replace(
    TOO_FEW,
    next_step=NextStep("Apply the patch:", "git apply runs/1/fix.patch", gives_fix=True),
    fix=Fix(
        "held",
        f"This change was tried, and held: {RAISING.text}.",
        "--- a/birds.yaml\n+++ b/birds.yaml\n@@ -5,2 +5,2 @@\n"
        " login: otter-lamp\n-species: 5\n+species: 7\n",
        changes=(
            TriedChange(SHIFTING, False, "It was not tried. 0 would become -1."),
            TriedChange(RAISING, True, "A scan of all 210 samples was then clean."),
        ),
        effects=("7 classes, each with 30 samples; none is dropped.",),
        consequences=("An older checkpoint no longer fits.",),
    ),
)

GREY_FILE = Cause(
    "bad-data",
    "One mask is greyscale.",
    fix="Export it again.",
    changes=(RAISING,),
    open_question="what that file should hold",
)
DAMAGED_MASK = dataclasses.replace(
    TOO_FEW,
    next_step=NextStep(GREY_FILE.fix, gives_fix=True),
    events=(Event("class-target", causes=(GREY_FILE,)),),
    pinpoint=dataclasses.replace(
        TOO_FEW.pinpoint,
        census=Census(
            read=10,
            size=10,
            values=(CensusValue(0, 10, 2500), CensusValue(38, 1, 60, True)),
            distinct=2,
            bad_samples=1,
            first_bad=(CensusSample(4, (0, 38), "masks/plot-14.png"),),
        ),
    ),
    fix=Fix(
        "declined",
        f"No change was made, as only you can tell {GREY_FILE.open_question}.",
        changes=(TriedChange(RAISING, False, f"It depends on {GREY_FILE.open_question}."),),
    ),
)

NAN_HUNT = dataclasses.replace(
    PINPOINT,
    verdict="A probability is NaN, but binary_cross_entropy needs 0 to 1.",
    next_step=NextStep("Sample 124 has a box of negative area: repair or drop it."),
    events=(Event("bce-input"),),
    pinpoint=Pinpoint(
        op="binary_cross_entropy",
        argument="input",
        shape=(8, 24, 32),
        dtype="float16",
        index=(2, 5, 7),
        value="nan",
        bad_count=12,
        valid_min=0,
        requirement="0 to 1",
        site=Frame("train.py", 44, "main", "loss = bce(scores, masks)"),
        module="head.score",
        step=120,
        global_step=5120,
        sample=124,
        sample_path="images/0124.png",
        origin=SQUARE_ROOT,
        chain=(SQUARE_ROOT, Link("model.py", 31, "sigmoid", "return x.sigmoid()", "nan", "nan")),
        history=(CLIMBING_LOSS, Series("lr", tuple((s, s * 1e-4) for s in range(120)))),
        picture=Picture(
            "input[2, 0:24, 0:32]",
            tuple(
                tuple("nan" if 5 <= r < 8 and 7 <= c < 11 else r * c / 713 for c in range(32))
                for r in range(24)
            ),
            bad=tuple((r, c) for r in range(5, 8) for c in range(7, 11)),
        ),
        histogram=(
            *(Bin(i / 4, i / 4 + 0.25, 2400 >> i) for i in range(4)),
            Bin("nan", "nan", 12, True),
        ),
    ),
)

EIGHT_RANKS = dataclasses.replace(
    LOG,
    events=(dataclasses.replace(LOG.events[0], ranks=(5,)), *LOG.events[1:]),
    ranks=(
        Rank(5, "root", "node-b", "Class target out of range"),
        *(Rank(n, "after-effect", "node-a", "NCCL timed out") for n in (0, 1, 2, 3)),
        *(Rank(n, "after-effect", "node-b", "NCCL timed out") for n in (4, 6)),
        Rank(7, "silent"),
    ),
    metrics=(CLIMBING_LOSS,),
    warnings=("The archive of rank 7 is cut short.",),
)

AUDIT = dataclasses.replace(
    PINPOINT,
    audit=Audit(
        samples=(0, 7, 8, 9),
        summary="4 of 300 samples are bad.",
        dataset_size=300,
        violations=6,
        unattributed=2,
        groups=(AuditGroup(LOSS_LINE, "cross_entropy", 255, 6, (0, 7, 8, 9), ("masks/7.png",)),),
        histogram=(Bin(0, 99, 294), Bin(255, 255, 6, True)),
        complete=False,
    ),
    warnings=("Do not use the weights of this run.",),
)

INFERRED = dataclasses.replace(
    NAN_HUNT,
    verdict="The job died in native code.",
    events=(Event("segfault"),),
    pinpoint=dataclasses.replace(NAN_HUNT.pinpoint, inferred=True),
)

NO_CRASH = Report(verdict="No crash was found in this log.", next_step=NextStep("Check stderr."))

EXAMPLES = {
    "log": LOG,
    "pinpoint": PINPOINT,
    "too-few": TOO_FEW,
    "held": HELD,
    "damaged-mask": DAMAGED_MASK,
    "nan-hunt": NAN_HUNT,
    "eight-ranks": EIGHT_RANKS,
    "audit": AUDIT,
    "inferred": INFERRED,
    "no-crash": NO_CRASH,
    "blank": Report(),
}


_DATA_FIELDS = "files entries loaded_from path paths sample_path quoted_data".split()


def filled(text, items=2, number=1, kind=Report):
    """A report with `text` in every string, `number` in every number, and no field left out."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind).items()
        own = dict.fromkeys(_DATA_FIELDS, f"{text}~")  # or every sentence would quote the data
        if kind is CensusSample:
            own["file"] = own["path"]
        return kind(**{n: filled(own.get(n, text), items, number, part) for n, part in fields})
    if origin in (types.UnionType, typing.Union):
        return filled(text, items, number, parts[0])
    if origin is tuple:
        return (filled(text, items, number, parts[0]),) * (items if parts[-1] is ... else 2)
    if origin is dict:
        return {f"CUDA_{i}": text for i in range(items)} | {text: text}
    if origin is typing.Literal:
        return parts[0]
    return {str: text, int: number, float: 1.5, bool: True}[kind]


def with_and_without_pinpoint(report):
    """A pinpoint hides what a log alone would show."""
    return report, dataclasses.replace(report, pinpoint=None)
