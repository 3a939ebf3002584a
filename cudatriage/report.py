"""The public result. Views see nothing else, and what is not known is None, never a guess.

The pinpoint and its parts are defined beside the probe that fills them in.
"""

from __future__ import annotations

import importlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import msgspec

from cudatriage.errors import TriageError
from cudatriage.migrations import upgraded_report
from cudatriage.probe.protocol.pinpoint import (
    Bin,
    Family,
    FileChange,
    Frame,
    Number,
    Pinpoint,
    Series,
    as_number,
)
from cudatriage.probe.protocol.scan_results import BadSample, FieldCheck
from cudatriage.version import VERSION

SCHEMA_VERSION = 1

CauseId = Literal[
    "label-range",
    "vocab-mismatch",
    "sequence-too-long",
    "non-finite",
    "missing-activation",
    "bad-data",
    "index-logic",
    "environment",
    "resources",
]
ChangeKind = Literal[
    "set-limit",
    "size-by-largest",
    "recount",
    "add-shift",
    "drop-shift",
    "ignore-value",
    "truncate",
    "nearest",
    "resize-embeddings",
    "use-logits",
    "renumber",
]
Role = Literal["root", "other", "after-effect"]


@dataclass(frozen=True)
class ProposedChange:
    """One change to the job that would end the crash. Its `text` is written from the rest."""

    kind: ChangeKind
    text: str
    value: int | None = None  # the new setting, the shift, the length or the value to ignore
    site: Frame | None = None  # the line to change, where that is not the limit's setting
    objections: tuple[str, ...] = ()  # why it was rejected; empty for one that may be used
    target: str | None = None  # the option, the keyword or the field of a sample that it acts on


@dataclass(frozen=True)
class Cause:
    id: CauseId
    summary: str
    evidence: tuple[str, ...] = ()  # empty: common for this failure, but nothing here shows it
    check: str | None = None  # Python or shell, ready to paste
    fix: str | None = None
    in_verdict: bool = False  # the verdict gives the summary already
    restating: tuple[int, ...] = ()  # which of `evidence` only repeat the pinpoint or the verdict
    quoted_data: tuple[str, ...] = ()  # what its texts quote of the user's data, such as a file
    changes: tuple[ProposedChange, ...] = ()  # all that were weighed, the best first
    open_question: str | None = None  # what only a person can tell, such as "whether 0 is a class"


@dataclass(frozen=True)
class Launch:
    """The threads of one block that printed an assertion."""

    block: tuple[int, ...]
    threads: tuple[tuple[int, int], ...]  # inclusive runs of thread x


@dataclass(frozen=True)
class Event:
    """One distinct failure, however often it was printed."""

    family: Family
    role: Role = "root"
    signature: str | None = None
    title: str = ""
    meaning: str | None = None  # the condition in plain words
    ops: tuple[str, ...] = ()  # public functions that reach this kernel
    file: str | None = None
    line: int | None = None
    condition: str | None = None
    kernel: str | None = None
    message: str | None = None  # the error's own text, where it is no assertion
    count: int = 1
    ranks: tuple[int, ...] = ()
    launches: tuple[Launch, ...] = ()
    launches_complete: bool = True  # False where `launches` is a sample of a larger flood
    position: str | None = None  # what block and thread prove about the element, in words
    causes: tuple[Cause, ...] = ()
    wont_help: tuple[str, ...] = ()
    references: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traceback:
    user_frame: Frame | None = None
    misleading: bool | None = None
    reason: str | None = None  # why it can or cannot be trusted
    frames: tuple[Frame, ...] = ()  # outermost first
    exception: str | None = None


@dataclass(frozen=True)
class Attempt:
    """One run of the user's command."""

    kind: str  # "device", "cpu", "trace" or "replay"
    device: str | None = None
    changes: tuple[str, ...] = ()
    outcome: str = ""
    detail: str | None = None
    exit_status: int | None = None
    processes_probed: int = 0
    seconds: float | None = None
    steps: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class AuditGroup:
    """The violations that share a line and a value."""

    site: Frame | None
    op: str
    value: Number | None
    count: int  # bad elements
    samples: tuple[int, ...] = ()  # the first 50 that each process met
    paths: tuple[str, ...] = ()
    dataset: str | None = None  # which one the samples index, such as "ImageFolder of 300"
    cause: Cause | None = None  # from `scan`


@dataclass(frozen=True)
class AuditLoader:
    """What was checked of one loader, and what was found."""

    name: str
    dataset: str | None = None
    samples: tuple[int, ...] = ()
    size: int | None = None
    checked: int | None = None
    checks: tuple[FieldCheck, ...] = ()
    unchecked_fields: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    bad: tuple[BadSample, ...] = ()


@dataclass(frozen=True)
class Audit:
    """Everything that a `scan` or a `--keep-going` run met."""

    samples: tuple[int, ...] = ()
    summary: str = ""
    dataset_size: int | None = None
    violations: int = 0  # bad elements
    unattributed: int = 0  # bad elements that no one sample could be proved to hold
    groups: tuple[AuditGroup, ...] = ()
    histogram: tuple[Bin, ...] = ()
    complete: bool = True  # False where the run stopped early, or a scan left something out
    loaders: tuple[AuditLoader, ...] = ()
    left_out: tuple[str, ...] = ()  # what a scan did not check of all that the job would use
    real_weights: bool = True  # False where a scan made them up, and so ran no real step


@dataclass(frozen=True)
class Rank:
    """What became of one rank. Those that failed are listed first, earliest first."""

    rank: int
    state: Literal["root", "failed", "after-effect", "running", "finished", "silent"]
    host: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class NextStep:
    text: str
    command: str | None = None  # quoted for a shell, or Python to paste
    gives_fix: bool = False  # the text holds the first cause's fix


@dataclass(frozen=True)
class TriedChange:
    """One change that `fix` considered."""

    change: ProposedChange
    kept: bool
    why: str
    patch: str | None = None  # of this change alone, if it was tried
    command: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Fix:
    """What came of `cudatriage fix`. Only one that held has a patch or a command."""

    outcome: Literal["held", "failed", "declined"]
    summary: str
    patch: str | None = None  # a unified diff, for `git apply` in the working folder
    command: tuple[str, ...] | None = None  # the one to use from now on, if it differs
    changes: tuple[TriedChange, ...] = ()
    effects: tuple[str, ...] = ()  # what the ops get under the change, in numbers
    consequences: tuple[str, ...] = ()  # what else the user must see to
    next_cause: Cause | None = None  # of a further fault, which could not be mended
    applied: bool = False


@dataclass(frozen=True)
class Report:
    schema_version: int = SCHEMA_VERSION
    tool_version: str = VERSION
    source: Literal["log", "run", "replay", "guard", "scan", "watch"] = "log"
    inputs: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    verdict: str = ""  # the answer, in one sentence
    next_step: NextStep | None = None
    events: tuple[Event, ...] = ()
    traceback: Traceback = Traceback()
    pinpoint: Pinpoint | None = None
    attempts: tuple[Attempt, ...] = ()
    audit: Audit | None = None
    metrics: tuple[Series, ...] = ()
    ranks: tuple[Rank, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)  # "torch", "cuda", "gpu"...
    variables: dict[str, str] = field(default_factory=dict)  # the job's environment variables
    warnings: tuple[str, ...] = ()  # limits on this answer that the user must see
    notes: tuple[str, ...] = ()
    excerpt: tuple[str, ...] = ()  # the log around the crash, floods folded
    run_dir: str | None = None
    files: tuple[FileChange, ...] = ()  # what the attempts touched
    fix: Fix | None = None

    def to_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = json.loads(self.to_json())
        return plain

    def to_json(self) -> str:
        plain = msgspec.to_builtins(self)
        try:  # json is slow at indenting
            return msgspec.json.format(json.dumps(plain, allow_nan=False), indent=1) + "\n"
        except msgspec.DecodeError:  # at the lone surrogate of a file name that is not UTF-8
            return json.dumps(plain, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        """Read a saved report. Raises TriageError if it is damaged or from a newer format."""
        try:
            data = json.loads(text, parse_float=_finite_or_named, parse_constant=_finite_or_named)
        except (ValueError, RecursionError) as error:
            raise TriageError(f"the report is not valid JSON: {error}") from None
        version = data.get("schema_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise TriageError("this JSON is not a cudatriage report: it has no schema_version")
        if version > SCHEMA_VERSION:
            raise TriageError(
                f"the report has format {version} and this cudatriage reads up to "
                f"{SCHEMA_VERSION}: upgrade cudatriage"
            )
        return from_plain(cls, upgraded_report(data))

    def _repr_html_(self) -> str:
        # Notebooks ask the object itself, so the view is looked up when they do.
        return str(importlib.import_module("cudatriage.views").render_inline(self))


def _finite_or_named(text: str) -> Number:
    return as_number(float(text))


T = TypeVar("T")


def from_plain(kind: type[T], data: object) -> T:
    """Build one of the dataclasses from parsed JSON, checking types and skipping unknown fields."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise TriageError(f"damaged data: {error}") from None
