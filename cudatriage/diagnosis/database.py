"""What signature files hold, and how a signature is matched to an assertion."""

import fnmatch
import functools
import itertools
import re
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from cudatriage.facts.log_facts import Assertion, SearchPhrase, find
from cudatriage.probe.protocol.pinpoint import Family
from cudatriage.report import CauseId

# How well an error can stand as the root of a crash, best first.
RootPriority = Literal["primary", "vague", "secondary", "collective", "echo"]
# Where the error is raised: at the op, at any later CUDA call, in native code, or in a process
# other than the one at fault.
Raised = Literal["at-op", "later", "natively", "elsewhere"]
JobKind = Literal["training", "generation", "server", "app", "unknown"]
_SHORTEST_REMNANT, _SHORTEST_PART = 7, 15


class StrictTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One table of a signature file. docs/signatures.md and docs/causes.md explain the keys."""


class Clue(StrictTable, frozen=True):
    id: str
    says: str
    weight: int = 2
    pattern: str | None = None
    where: Literal["log", "frames", "calls", "last-call", "stack", "error", "last-lines"] = "log"
    words: tuple[str, ...] = ()
    anywhere: bool = False
    in_settings: bool = True  # whether a line that lists the job's settings can show it
    jobs: tuple[str, ...] = ()  # it holds for a job with one of these ids or kinds
    when: str | None = None  # an expression over the facts; `says` is then a template
    quotes: bool = False  # `says` is literal, and the value of `when` is quoted after it
    unmeasured_is_absent: bool = False  # `when` reads every fact as `known.FACT` would
    orders_only: bool = False  # it moves its causes up, but is too weak to be shown as evidence
    restates: bool = False  # it only repeats the pinpoint, so a short report leaves it out
    # The causes that cannot be at work where it holds, each with the families for which that is so.
    rules_out: dict[CauseId, tuple[Family, ...]] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        if [self.pattern, self.when, self.jobs or None].count(None) != 2:
            raise ValueError("a clue needs either a pattern or when, or else jobs")
        if self.pattern and self.where == "log" and not (self.words and all(self.words)):
            raise ValueError("a clue in the log needs words to find it by")

    @property
    def phrase_id(self) -> str:
        return f"clue:{self.id}"


class Job(StrictTable, frozen=True):
    """A sort of job: how to recognise it, and what its user can switch."""

    id: str
    kind: JobKind
    stack: str | None = None  # a pattern for the traceback
    log: str | None = None  # a pattern for the log's first lines and those around the crash
    like: str | None = None  # the job whose switches it has too
    switches: dict[str, str] = msgspec.field(default_factory=dict)  # a sentence for each


class SignatureCause(StrictTable, frozen=True):
    """A usual cause of one signature's failure. Its texts are literal."""

    id: CauseId
    summary: str
    check: str
    fix: str
    clues: tuple[str, ...] = ()
    settles: bool = False  # it says how to tell the others apart, and is shown only if no clue does


class CauseRule(StrictTable, frozen=True):
    """A cause that holds where `when` does. Its texts are templates over the facts."""

    name: str
    id: CauseId
    families: tuple[Family | Literal["non-finite"], ...]
    summary: str
    fix: str
    match: dict[str, Any]  # facts that it must apply to
    near_miss: dict[str, Any]  # a change to them, after which it must not
    when: str = ""
    check: str = ""
    clues: tuple[str, ...] = ()
    sources: tuple[Literal["log", "run"], ...] = ("run",)
    needs: tuple[str, ...] = ()  # clues that must all hold; only those in `clues` are evidence
    rewords: bool = False  # it takes the place of the signature's own cause, and goes no higher
    # The rules that it goes before. Once loaded, this holds all that those go before as well.
    overrides: tuple[str, ...] = ()
    is_reading: bool = False  # it stands for the cause that was read from the measurements
    rerun: bool = True  # False where its fix is a better next step than `cudatriage run`
    tentative: bool = False  # its words already say what is not known
    unmeasured_is_absent: bool = False  # `when` reads every fact as `known.FACT` would


class PositionRule(StrictTable, frozen=True):
    """For kernels whose element is exactly `per_block * block + per_thread * thread`."""

    location: str
    says: str
    per_block: int
    per_thread: int = 0


class Signature(StrictTable, frozen=True):
    id: str
    title: str
    meaning: str
    matches: tuple[str, ...]
    near_misses: tuple[str, ...]
    family: Family | None = None  # an echo takes the family of the root
    conditions: tuple[str, ...] = ()
    condition_pattern: str | None = None
    files: tuple[str, ...] = ()
    location: str | None = None
    message: str | None = None
    words: tuple[str, ...] = ()
    anywhere: bool = True
    standing: RootPriority = "primary"
    raised: Raised = "later"
    signal: str | None = None  # a job that this signal killed has this failure, printed or not
    # Where several kernels share the condition: a pattern for each, and when an op runs it.
    kernels: dict[str, str] = msgspec.field(default_factory=dict)
    rerun: bool = True  # whether `cudatriage run` can tell more than the log does
    ops: tuple[str, ...] = ()
    guilty: str | None = None
    causes: tuple[SignatureCause, ...] = msgspec.field(default=(), name="cause")
    positions: tuple[PositionRule, ...] = msgspec.field(default=(), name="position")
    wont_help: tuple[str, ...] = ()
    references: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (self.conditions or self.condition_pattern or self.message or self.files):
            raise ValueError(f"{self.id} needs conditions, a condition_pattern, a message or files")
        if self.message and not (self.words and all(self.words)):
            raise ValueError(f"{self.id} needs words to find its message by")
        if not (self.matches and self.near_misses):
            raise ValueError(f"{self.id} needs an example in both matches and near_misses")
        if self.standing != "echo" and not (self.family and self.causes):
            raise ValueError(f"{self.id} needs a family and at least one cause")

    def restore(self, condition: str) -> str:
        """The condition with any characters put back that Markdown or a line break cost it."""
        listed = [known for known in self.conditions if _essence(known) == _essence(condition)]
        if not listed or condition in listed:
            return condition
        same = [known for known in listed if _squeeze(known) == _squeeze(condition)]
        longer = [known for known in listed if len(_squeeze(known)) > len(_squeeze(condition))]
        return (same or longer or [condition])[0]


@dataclass(frozen=True)
class Database:
    signatures: tuple[Signature, ...]  # in the order in which they are tried
    clues: dict[str, Clue]
    rules: tuple[CauseRule, ...]  # their order means nothing
    terms: dict[str, str]  # the named expressions of a team's files
    jobs: tuple[Job, ...] = ()  # in the order in which they are tried

    def get(self, signature_id: str) -> Signature | None:
        return next((known for known in self.signatures if known.id == signature_id), None)

    def phrases(self) -> list[SearchPhrase]:
        """All that the log reader is to look for."""
        failures = [
            SearchPhrase(
                known.id, known.message, known.words, failure=True, anywhere=known.anywhere
            )
            for known in self.signatures
            if known.message
        ]
        return failures + [
            SearchPhrase(
                clue.phrase_id,
                clue.pattern,
                clue.words,
                failure=False,
                anywhere=clue.anywhere,
                in_settings=clue.in_settings,
            )
            for clue in self.clues.values()
            if clue.pattern and clue.where == "log"
        ]

    def job_of(self, stack: str, log: str) -> Job:
        """Returns the first job that the traceback shows, or else the first that the log does.

        The traceback goes first because one log can hold several programs, as that of a trainer
        which runs a model server does.
        """
        by_stack = (job for job in self.jobs if stack and find(job.stack, stack))
        by_log = (job for job in self.jobs if log and find(job.log, log))
        unknown = (job for job in self.jobs if job.id == "script")
        return next(itertools.chain(by_stack, by_log, unknown))

    def match(self, assertion: Assertion) -> Signature | None:
        candidates = [known for known in self.signatures if _fits_file(known, assertion.file)]
        if assertion.condition is None:
            return _by_remnant(candidates, assertion) or _by_location(candidates, assertion)
        essence = _essence(assertion.condition)
        for signature in candidates:
            listed = essence in map(_essence, signature.conditions)
            if listed or find(signature.condition_pattern, assertion.condition):
                return signature
        by_file = (each for each in candidates if assertion.file and _names_only_files(each))
        return _by_part(candidates, assertion, essence.strip(".…&")) or next(by_file, None)


def location_of(assertion: Assertion) -> str:
    return f"{assertion.file or ''}: {assertion.kernel or ''}"


def _names_only_files(signature: Signature) -> bool:
    has_text = signature.conditions or signature.condition_pattern or signature.message
    return bool(signature.files) and not has_text


def _fits_file(signature: Signature, file: str | None) -> bool:
    if not signature.files or file is None:
        return True
    return any(fnmatch.fnmatchcase(file, pattern) for pattern in signature.files)


def _by_remnant(candidates: list[Signature], assertion: Assertion) -> Signature | None:
    """Matches the start of a cut condition, if that can belong to no other family."""
    remnant = _essence(assertion.detail or "")
    if len(remnant) < _SHORTEST_REMNANT:
        return None
    fitting = [
        signature
        for signature in candidates
        if any(_essence(known).startswith(remnant) for known in signature.conditions)
        or find(signature.condition_pattern, assertion.detail or "")
    ]
    return _unambiguous(fitting)


def _by_part(candidates: list[Signature], assertion: Assertion, part: str) -> Signature | None:
    """Matches a condition that someone shortened. With a file, only its own signatures count."""
    fitting = [
        signature
        for signature in candidates
        if len(part) >= _SHORTEST_PART
        and any(part in _essence(known) for known in signature.conditions)
        and (assertion.file is None or find(signature.location, location_of(assertion)))
    ]
    return _unambiguous(fitting)


def _unambiguous(fitting: list[Signature]) -> Signature | None:
    return fitting[0] if len({signature.family for signature in fitting}) == 1 else None


def _by_location(candidates: list[Signature], assertion: Assertion) -> Signature | None:
    return next((s for s in candidates if find(s.location, location_of(assertion))), None)


def _squeeze(condition: str) -> str:
    return "".join(condition.split())


_MARKUP = re.compile(r"<\w+>|[\s*_`\"']|\\n")


@functools.lru_cache(maxsize=1024)
def _essence(condition: str) -> str:
    """Without what varies between builds (spacing, XPU's underscores) or is lost in pasting."""
    return _MARKUP.sub("", condition)
