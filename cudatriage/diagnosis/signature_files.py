"""Loads signature files, and refuses a broken one with its name and line."""

import functools
import graphlib
import json
import re
import tomllib
import typing
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import regex

from cudatriage.diagnosis.causes.cause_facts import CauseFacts
from cudatriage.diagnosis.causes.terms import FACT_NAMES, TERM_NAMES
from cudatriage.diagnosis.database import (
    CauseRule,
    Clue,
    Database,
    Job,
    JobKind,
    Signature,
    StrictTable,
)
from cudatriage.errors import TriageError
from cudatriage.migrations import RETIRED_FACTS, upgrade_signature_files

FORMAT = 2
_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the folder inside the package, a checkout beside it.
BUILT_IN = next(filter(Path.is_dir, [_PACKAGE / "signatures"]), _PACKAGE.parent / "signatures")
_INHERITED = ("family", "title", "meaning", "rerun", "ops", "guilty", "wont_help", "references")
_PATTERNS = ("condition_pattern", "location", "message", "guilty", "pattern", "stack", "log")
_SUBFOLDERS = ("kernels", "causes", "libraries")
_Table = dict[str, Any]
T = TypeVar("T")


class _Content(StrictTable, frozen=True):
    format: int
    terms: dict[str, str] = msgspec.field(default_factory=dict)
    job: tuple[Job, ...] = ()
    clue: tuple[Clue, ...] = ()
    cause: tuple[CauseRule, ...] = ()
    signature: tuple[_Table, ...] = ()  # each is checked once it has what it inherits


class _OwnCauses(msgspec.Struct):
    cause: tuple[_Table, ...] = ()


@dataclass
class _File:
    path: Path
    text: str
    tables: _Table

    @functools.cached_property
    def content(self) -> _Content:
        return self.convert(self.tables, _Content)

    def convert(self, table: _Table, kind: type[T], *start: str) -> T:
        """Checks one of this file's tables, and refuses it at the line that msgspec names."""
        try:
            return msgspec.convert(table, kind)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$")
        place: Any = table
        landmarks, key = [*start] or [_landmark(table)], ""
        for step in re.findall(r"\w+", path):  # such as .cause[2].families[0]
            place, key = (place[int(step)], key) if step.isdecimal() else (place[step], step)
            landmarks.append(_landmark(place) if isinstance(place, dict) else f"{key} =")
        landmarks += re.findall("unknown field `(.*)`", problem)
        raise self.refuse(f"{key}: {problem}" if key else problem, *landmarks)

    def check_names(
        self, what: str, names: Iterable[str], known: Container[str], *landmarks: str
    ) -> None:
        """Refuses the first name that refers to nothing, at its place after the landmarks."""
        for name in (name for name in names if name not in known):
            raise self.refuse(f"there is no {what} {name!r}", *landmarks, name)

    def refuse(self, problem: str, *landmarks: object) -> TriageError:
        """An error at the line reached by finding each landmark after the one before."""
        place = 0
        for landmark in landmarks:
            place = max(place, self.text.find(str(landmark), place))
        return TriageError(f"{self.path}:{self.text.count(chr(10), 0, place) + 1}: {problem}")


def load(folders: Sequence[Path] = ()) -> Database:
    """The built-in signatures, after those in `folders`, which may also replace them."""
    if not folders:
        return _built_in()
    files = [file for folder in folders for file in _read_folder(folder)]
    upgrade_signature_files([file.tables for file in files])
    for file in files:
        _check_patterns(file, file.tables)
    database = _extend(_built_in(), files)
    for file in files:
        _check_expressions(file, database)
    return database


@functools.cache
def _built_in() -> Database:
    return _extend(Database((), {}, (), {}), list(_read_folder(BUILT_IN)))


def ids_in(folder: Path) -> set[str]:
    """The ids of a folder's signatures, and the names of its cause rules."""
    tables = [file.tables for file in _read_folder(folder)]
    keys = (("signature", "id"), ("cause", "name"))
    return {each[key] for table in tables for kind, key in keys for each in table.get(kind, ())}


def _read_folder(folder: Path) -> Iterator[_File]:
    if not folder.is_dir():
        raise TriageError(f"cannot read signatures from {folder}: it is not a folder")
    found = (path for name in ("", *_SUBFOLDERS) for path in sorted((folder / name).glob("*")))
    paths = [path for path in found if path.suffix.lower() == ".toml" and path.name[0] != "."]
    if not paths:
        raise TriageError(f"there are no signature files (*.toml) in {folder}")
    return map(_read_file, paths)


def _read_file(path: Path) -> _File:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        file = _File(path, text, tomllib.loads(text))
    except OSError as error:
        raise TriageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TriageError(f"{path}:{line}: this is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        named = re.search(r"line (\d+)", str(error))
        line = int(named[1]) if named else len(text.splitlines())
        raise TriageError(f"{path}:{line}: {error}") from None
    version = file.tables.get("format")
    if version not in range(1, FORMAT + 1):
        newer = isinstance(version, int) and version > FORMAT
        advice = "upgrade cudatriage to read it" if newer else f"start it with format = {FORMAT}"
        raise file.refuse(f"this is not a signature file of format {FORMAT}: {advice}", "format")
    return file


def _extend(base: Database, files: list[_File]) -> Database:
    clues = base.clues | {clue.id: clue for file in files for clue in file.content.clue}
    known = {signature.id: signature for signature in base.signatures}
    added: dict[str, Signature] = {}
    entries = [(file, table) for file in files for table in file.content.signature]
    # Those that are like another come second, so that a parent may stand in a later file.
    for file, table in sorted(entries, key=lambda entry: "like" in entry[1]):
        signature = _signature(file, table, known, clues)
        if signature.id in added:
            raise file.refuse(f"the id {signature.id!r} is used twice", _landmark(table))
        known[signature.id] = added[signature.id] = signature
    ordered = [added[table["id"]] for _, table in entries]
    signatures = (*ordered, *(old for old in base.signatures if old.id not in added))
    terms = {name: text for file in files for name, text in file.content.terms.items()}
    jobs = _jobs(base.jobs, files)
    known_jobs = {*(job.id for job in jobs), *typing.get_args(JobKind)}
    for file, clue in [(each, clue) for each in files for clue in each.content.clue]:
        file.check_names("job", clue.jobs, known_jobs, f'id = "{clue.id}"', "jobs")
    return Database(signatures, clues, _rules(base.rules, files, clues), terms, jobs)


def _jobs(base: tuple[Job, ...], files: list[_File]) -> tuple[Job, ...]:
    """Returns the files' jobs, each with the switches that it inherits, then the rest of `base`."""
    entries = [(file, job) for file in files for job in file.content.job]
    known = {job.id: job for job in base} | {job.id: job for _, job in entries if not job.like}
    added: dict[str, Job] = {}
    for file, job in entries:
        file.check_names("job", filter(None, [job.like]), known, f'id = "{job.id}"', "like")
        inherited = known[job.like].switches if job.like else {}
        whole = msgspec.structs.replace(job, switches=inherited | job.switches)
        known[job.id] = added[job.id] = whole
    return (*added.values(), *(job for job in base if job.id not in added))


def _rules(
    base: tuple[CauseRule, ...], files: list[_File], clues: dict[str, Clue]
) -> tuple[CauseRule, ...]:
    """Returns the files' rules and those of `base` that they do not replace.

    Each new rule is made to override all of `base`, and all that the rules it names override.
    """
    added: dict[str, CauseRule] = {}
    homes: dict[str, _File] = {}
    for file, rule in [(each, rule) for each in files for rule in each.content.cause]:
        file.check_names("clue", rule.clues + rule.needs, clues, f'name = "{rule.name}"')
        if added.setdefault(rule.name, rule) is not rule:
            raise file.refuse(f"the name {rule.name!r} is used twice", f'name = "{rule.name}"')
        homes[rule.name] = file
    kept = {rule.name: rule for rule in base if rule.name not in added}
    below = {name: set(kept) for name in added}
    try:
        graph = {name: rule.overrides for name, rule in added.items()}
        lowest_first = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        circle = error.args[1]
        problem = f"these rules override each other: {', '.join(circle[1:])}"
        raise homes[circle[0]].refuse(problem, f'name = "{circle[0]}"', "overrides") from None
    for name in filter(added.__contains__, lowest_first):
        overridden = added[name].overrides
        homes[name].check_names("rule", overridden, added | kept, f'name = "{name}"', "overrides")
        for other in overridden:
            below[name] |= {other, *below.get(other, ())}
    below |= {name: kept.keys() & rule.overrides for name, rule in kept.items()}
    return tuple(
        msgspec.structs.replace(rule, overrides=tuple(sorted(below[name])))
        for name, rule in (added | kept).items()
    )


def _landmark(table: _Table) -> str:
    """Returns text by which to find the table in its file."""
    return next((f'{key} = "{table[key]}"' for key in ("name", "id") if key in table), "")


def _signature(
    file: _File, table: _Table, known: dict[str, Signature], clues: dict[str, Clue]
) -> Signature:
    here, whole = _landmark(table), dict(table)
    if "like" in table:
        if (parent := known.get(str(whole.pop("like")))) is None:
            raise file.refuse(f"there is no signature {table['like']!r} to be like", here, "like")
        usual = {str(cause.id): msgspec.structs.asdict(cause) for cause in parent.causes}
        own = file.convert(table, _OwnCauses)
        causes = [usual.get(str(cause.get("id")), {}) | cause for cause in own.cause]
        inherited = {key: getattr(parent, key) for key in _INHERITED}
        whole = inherited | whole | {"cause": causes or parent.causes}
    signature = file.convert(whole, Signature)
    for cause in signature.causes:
        file.check_names("clue", cause.clues, clues, here)
    return signature


def _check_expressions(file: _File, database: Database) -> None:
    """Refuses a misspelt fact or term, which would otherwise only ever be unknown."""
    texts = [(f"{name} =", name, f"{{{{ {text} }}}}") for name, text in file.content.terms.items()]
    conditional = (clue for clue in file.content.clue if clue.when)
    for table in map(msgspec.structs.asdict, (*file.content.cause, *conditional)):
        here = _landmark(table)
        texts.append((here, "when =", f"{{{{ {table.get('when') or 1} }}}}"))
        templates = () if table.get("quotes") else ("says", "summary", "check", "fix")
        texts += [(here, f"{key} =", table.get(key, "")) for key in templates]
        for key in ("match", "near_miss"):
            example = table.get(key, {})
            file.check_names("fact", example, {*FACT_NAMES, *RETIRED_FACTS, "code"}, here, key)
            file.convert(example, CauseFacts, here, f"{key} =")
    for here, key, text in texts:
        from cudatriage.diagnosis.causes.expressions import names_in

        try:
            unknown = names_in(text) - {*FACT_NAMES, *TERM_NAMES, *RETIRED_FACTS, *database.terms}
        except ValueError as error:
            raise file.refuse(f"this is not valid: {error}", here, key) from None
        if unknown := unknown - {"mentions", "clue", "named", "switch", "known"}:
            raise file.refuse(f"there is no fact or term {min(unknown)!r}", here, key)


def _check_patterns(file: _File, table: object, here: str = "") -> None:
    """Refuses a team's pattern that does not compile. Tests cover the built-in ones."""
    for item in table if isinstance(table, list) else ():
        _check_patterns(file, item, here)
    if not isinstance(table, dict):
        return
    here = _landmark(table) if "id" in table else here
    for key, value in table.items():
        _check_patterns(file, value, here)
        patterns = [value] if key in _PATTERNS and isinstance(value, str) else []
        try:
            for pattern in value if key == "kernels" and isinstance(value, dict) else patterns:
                regex.compile(pattern)
        except regex.error as error:
            raise file.refuse(f"{key} is not a valid pattern: {error}", here, f"{key} =") from None
