"""What a probed process writes down, and the names of the files that it writes to.

`KEY-NAME.jsonl` holds one record a line. `KEY-NAME.pulse` starts with the heartbeat, a line that
is rewritten in place, and faulthandler adds the stacks below it if native code kills the process.
Released run folders hold these names, so add fields, with defaults, and rename none.
"""

from __future__ import annotations

import dataclasses
import json
import time
from dataclasses import dataclass, field
from typing import Any, Union

from .identity import rank_and_world_size
from .late_nan import Replay
from .literal import Literal
from .pinpoint import Family, Frame, Number, Pinpoint, SampleSource
from .scan_results import BadSample, FieldCheck
from .settings import FORMAT, Conditions

RECORDS_FOLDER, RECORDS_SUFFIX, HEARTBEAT_SUFFIX = "records", ".jsonl", ".pulse"
UNPROBED_SUFFIX = ".unprobed"  # written by sitecustomize.py, where the probe cannot be imported
HEARTBEAT = b"%12d %12d\n"  # the steps completed, and the time
CAPSULE_PREFIX = "capsule-"
ANSWER_PREFIX = "cudatriage-answer "  # starts each line that the probe, run alone, answers with

StopReason = Literal[
    "finding", "max-steps", "timeout", "stall", "memory", "no-gpu", "scanned", "too-old"
]


@dataclass(frozen=True)
class Identity:
    """A process's first record."""

    job: str
    launch: str
    attempt: int
    host: str
    pid: int
    name: str
    format: int = FORMAT
    requeue: int = 0
    parent: str | None = None  # the name of the nearest probed ancestor
    program: str = ""
    launcher: bool = False
    command: tuple[str, ...] = ()
    conditions: Conditions = field(default_factory=Conditions)
    device: str | None = None  # a forked child has its parent's


@dataclass(frozen=True)
class Usage:
    environment: dict[str, str] = field(default_factory=dict)  # versions, and the GPU's name
    device_bytes: int = 0


@dataclass(frozen=True)
class TorchImported(Usage):
    device: str = "cpu"
    variables: dict[str, str] = field(default_factory=dict)
    small_probe: bool = False  # its Python or its torch is too old for the whole probe


class Exited(Usage):
    """The process is ending of its own accord."""


@dataclass(frozen=True)
class ChecksStarted:
    """From here on, "no finding" means that no op broke its rule."""


@dataclass(frozen=True)
class DeviceState:
    """Whether the process has started the GPU that it sees. Until then its ops are not checked."""

    started: bool


@dataclass(frozen=True)
class GroupJoined:
    """Written for the rank that every record carries."""


@dataclass(frozen=True)
class Note:
    text: str


class Resumed(Note):
    """`--resume` found a checkpoint, and the job's framework was given it."""


class Caution(Note):
    """A limit on the answer, which the user must see."""


class NoWeights(Caution):
    """From here on, a scan's model has made-up weights."""


class LeftOut(Note):
    """Something that a scan did not check, and that belongs to no one loader."""


@dataclass(frozen=True)
class Change(Note):
    """One way in which the job ran differently from a plain run."""

    by_fallback: bool = False  # the job relied on the made-up GPU


@dataclass(frozen=True)
class Uncaught:
    headline: str
    text: str  # the traceback
    fallback: str | None = None  # why this is the CPU fallback's doing, where it is
    stopped_op: bool = False  # it is, or wraps, our own DeviceAssertError


@dataclass(frozen=True)
class Halt:
    """The probe's own reason to go no further."""

    reason: StopReason
    place: str | None = None
    seconds: float | None = None
    stacks: str | None = None
    replay: Replay | None = None  # for a saved step that the job has been through unharmed


@dataclass
class JobSettings:
    """What the job's own objects say. A setting is named only where its value is the op's limit."""

    class_setting: str | None = None  # such as "--num-classes"
    library: str | None = None  # the package that called the op, where the user's code did not
    resizable: bool = False  # the model has resize_token_embeddings
    # The name and size of each of the model's last layers, or of its tables, that exceed the limit.
    larger_layers: tuple[tuple[str, int], ...] = ()
    larger_tables: tuple[int, ...] = ()  # the rows of the model's tables that exceed the limit
    padding_row: int | None = None  # the running table's padding_idx
    generation_pad: int | None = None  # pad_token_id, inside generate
    is_decoder_input: bool = False  # the tensor was passed as decoder_input_ids
    predicts_tokens: bool = False  # the model has a table of tokens with `limit` rows
    tokenizer_size: int | None = None
    is_added_token: bool | None = None  # the tokenizer lists the value among its added tokens
    resize_on: str | None = None  # the expression for the model, where that is not `model`
    frozen_tables: tuple[str, ...] = ()  # the modules in which an adapter would not train new rows
    length_setting: str | None = None  # such as "max_length in DPOConfig"
    is_detector: bool = False  # the model keeps class 0 for the background
    loss_class: str | None = None  # a library's loss that is running, such as "DiceLoss"
    loss_can_ignore: bool = False  # that loss takes an ignore_index


@dataclass
class Measurements(JobSettings):
    """What tells one cause from another. docs/causes.md explains each to those who write rules."""

    # The tensor. Only its finite elements count.
    min: float | None = None
    max: float | None = None
    distinct: int | None = None
    bad_max: float | None = None
    distinct_bad: int | None = None
    consecutive: bool = False  # the bad element continues a run such as 45, 46, 47, 48
    total: bool = False  # the sum is at fault, and no one element is
    ignored: int | None = None  # the op's ignore_index
    # The model.
    classes: tuple[str, ...] = ()  # of the running modules, outermost first
    indexes_table: bool = False  # what is indexed is a tensor that a module keeps
    activation: str | None = None  # such as "Sigmoid", where one follows the last layer
    bad_weight: str | None = None  # the name of one that holds NaN
    poisoned_at: int | None = None  # the step whose update made a weight non-finite
    followed_weights: bool = False  # every update since the job began was tested
    in_no_batch: bool = False  # the loaders' recent batches were searched, and none holds the value
    # The batch's field that held the value, and that field over the recent batches.
    field: tuple[str | int, ...] = ()
    arrived_value: Number | None = None
    seen_max: Number | None = None
    # That field over the dataset, less what the op ignores.
    surveyed: int | None = None  # the samples read
    dataset_size: int | None = None
    bad_samples: int | None = None
    all_min: int | None = None
    all_max: int | None = None
    all_valid_max: int | None = None
    all_has_zero: bool | None = None
    beside_max: int | None = None  # the largest other value in the samples that hold this one
    # The dataset's own list of classes, and its code.
    class_count: int | None = None
    stray_class: str | None = None  # a folder that a tool made, such as .ipynb_checkpoints
    unshared_class: str | None = None  # one that another split lacks, so their numbers differ
    other_class_count: int | None = None  # of that split
    graph_nodes: int | None = None  # in the one graph that has the bad edge
    graph_node: int | None = None  # the edge's end, as that graph numbers it
    longest: int | None = None  # the length of the sample that is too long
    stored: bool = False  # the data itself was seen to hold the value
    origin_in: str | None = None  # "dataset" or "collate", for an origin in data code
    entered_as: str | None = None  # the element of an array that brought a NaN in from NumPy
    entered_at: str | None = None
    looked_up_at: str | None = None  # the line where the batch's values pick it from a table
    table_entry: int | None = None
    # The trace.
    traced: bool = False
    overflow: bool = False  # the origin's result was too large, as opposed to undefined
    masked: bool = False  # the origin made NaN of a mask's -inf
    origin_dtype: str | None = None
    origin_through_weights: bool | None = None
    origin_from_batch: bool | None = None  # a loader's tensors had a part in it
    coarse: bool = False  # part of the path was judged by whole tensors
    unseen_write: bool = False  # NumPy, say, wrote the value
    device_unsure: bool = False  # on the CPU, its tensors may or may not stand for the GPU's
    fatal: bool = False  # it ended even a --keep-going run
    from_copy: bool = False  # `watch` found it in its copies, after the device had died
    small_probe: bool = False  # the job is too old for a trace or a scan
    raised: str | None = None  # the job's own exception, where that stopped the op


@dataclass(frozen=True)
class Finding:
    """A violation, with all that its investigation found."""

    family: Family
    pinpoint: Pinpoint
    message: str = ""
    frames: tuple[Frame, ...] = ()  # outermost first
    facts: Measurements = field(default_factory=Measurements)
    trace_from: int | None = None  # the step to trace from; None where tracing adds nothing
    unfinished: bool = False  # the process is still reading its data, and will write this again


class HostFinding(Finding):
    """One about host tensors. torch would raise too, so it counts only if the job dies of it."""


class SurveyedFinding(Finding):
    """The process's finding again, with what its data went on to show."""


class Suspect(Finding):
    """A non-finite tensor that broke no rule. It matters if native code then kills the process."""


@dataclass
class AuditIncrement:
    """The bad samples that `--keep-going` or `scan` has met in one loader since its last record.

    `bad`, `repeats` and `histograms` add to that record, and the other fields replace its own.
    """

    loader: int  # in the order first used
    dataset: str
    name: str | None = None
    size: int | None = None
    checks: list[FieldCheck] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what was not checked, or why it stopped
    bad: list[BadSample] = field(default_factory=list)
    repeats: list[BadSample] = field(default_factory=list)  # counts for samples that have a row
    # For each check: the low, high, badness and count of each bin.
    histograms: dict[str, list[tuple[int, int, bool, int]]] = field(default_factory=dict)


@dataclass
class ScanIncrement(AuditIncrement):
    """The same, with how far `scan` has got."""

    checked: int = 0
    is_share: bool = False  # other ranks check the rest
    same_rows_as: int | None = None  # an earlier loader, where the job slices one tensor twice
    unchecked_fields: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)  # remarks on how it was checked
    refuted: list[int] = field(default_factory=list)  # checks of which no row is to be listed
    cleared: list[int] = field(default_factory=list)  # rows, counted over all of `bad`, likewise
    running: bool = True
    sources: dict[str, SampleSource] = field(default_factory=dict)  # found later, by row number


@dataclass(frozen=True)
class ScanFinding:
    """The first bad element that one check met, investigated."""

    loader: int | None  # None for one on a real step that no loader's data led to
    check: int
    finding: Finding


@dataclass(frozen=True)
class ReplayAnswer:
    """Printed before the op is launched, which may kill the process, and again after."""

    error: str | None = None
    finding: dict[str, Any] | None = None  # as the capsule holds it, so not yet to be trusted
    element: Pinpoint | None = None  # what the check finds now
    device: str = ""
    torch: str = ""
    launched: bool = False
    launch_error: str | None = None


Record = Union[
    Identity,
    Usage,
    ChecksStarted,
    DeviceState,
    GroupJoined,
    Note,
    Uncaught,
    Halt,
    Finding,
    AuditIncrement,
    ScanFinding,
]
RECORD_TYPES: dict[str, type[Record]] = {
    "start": Identity,
    "torch": TorchImported,
    "usage": Usage,
    "exit": Exited,
    "checking": ChecksStarted,
    "device": DeviceState,
    "group": GroupJoined,
    "note": Note,
    "warning": Caution,
    "resumed": Resumed,
    "no-weights": NoWeights,
    "left-out": LeftOut,
    "change": Change,
    "exception": Uncaught,
    "halt": Halt,
    "finding": Finding,
    "host-finding": HostFinding,
    "surveyed-finding": SurveyedFinding,
    "suspect": Suspect,
    "audit": AuditIncrement,
    "scan": ScanIncrement,
    "scan-finding": ScanFinding,
}
_KINDS = {record_type: kind for kind, record_type in RECORD_TYPES.items()}


@dataclass(frozen=True)
class Envelope:
    """One line of a records file."""

    kind: str
    time: float
    rank: int | None
    world_size: int | None
    fields: dict[str, Any]


def to_json(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value), default=str)


def record_line(record: Record) -> bytes:
    rank, world_size = rank_and_world_size()
    envelope = Envelope(_KINDS[type(record)], time.time(), rank, world_size, _plain(record))
    return json.dumps(vars(envelope), default=_plain).encode() + b"\n"


def _plain(value: Any) -> Any:
    """One level of a dataclass. `asdict` copies every leaf, which is slow for a long list."""
    if not dataclasses.is_dataclass(value):
        return str(value)
    return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
