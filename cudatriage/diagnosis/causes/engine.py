"""Chooses the rules that apply to a failure, finds their clues, and ranks them.

Each rule applies, does not apply, or is undecided because it needs a fact that was not measured.
Those that apply are put in order by what each `overrides`, and the first for each cause id stands.

Take a loss's input of 1.5. The rule for raw scores applies. `bce-input-from-the-data` overrides it,
and asks whether the loader delivered that value. If so, it applies and goes first. If nobody could
tell, it is undecided: the other rule then leads, and its fix says that it is not certain.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec
import regex

from cudatriage import shell
from cudatriage.diagnosis.causes.cause_facts import OF_A_LOG, CauseFacts, NotMeasured, in_words
from cudatriage.diagnosis.causes.terms import Terms
from cudatriage.diagnosis.database import CauseRule, Clue, Database, Job, Signature, SignatureCause
from cudatriage.facts.log_facts import LogFacts, Sighting, find, shorten
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.report import Cause

_HEAD_START = 1.1  # what each of the first two places is worth, in clue weights
_CALL_FOLDERS = 5  # enough to reach the name of a library from its deepest files
_TORCH_FILE = re.compile(r"(?:^|[/\\])torch[/\\]")
_SETTLING_SCORE = 2  # below this, no clue tells the usual causes apart
TELLING_WEIGHT = 3  # below this, the clues are only hints


class RankedCause(NamedTuple):
    cause: Cause
    weight: int  # of its evidence
    score: int  # of all its clues, with those that only order the causes
    rule: CauseRule | None = None  # None for a signature's own cause
    missing: tuple[str, ...] = ()  # the unmeasured facts that could have put another rule first


@dataclass
class CauseEngine:
    """Judges one failure. The texts are where the clues that are patterns are looked for."""

    database: Database
    source: Literal["log", "run"]
    facts: CauseFacts
    error_text: str = ""
    frames: Sequence[Frame] = ()
    last_code: str | None = None  # of a traceback that has lost its frames
    logs: Sequence[LogFacts] = ()
    problems: list[str] = field(default_factory=list)  # rules that failed, and were passed over
    trust_source: bool = True  # False where the traceback's lines are those of a bystander
    read: Callable[[Terms], Cause | None] = lambda terms: None  # a cause from the measurements

    def ranked(self, signature: Signature | None = None) -> list[RankedCause]:
        """Returns one cause for each id, likeliest first, from the rules and the signature."""
        by_id: dict[str, RankedCause] = {}
        for each in self.applying(signature):
            by_id.setdefault(each.cause.id, each)
        leading = [c for c in by_id.values() if not (signature and c.rule and c.rule.rewords)]
        usual = signature.causes if signature else ()
        listed: list[RankedCause] = []
        settling: list[RankedCause] = []
        for cause in usual:
            worded = by_id.get(cause.id) or self._with_clues(cause)
            (settling if cause.settles else listed).append(worded)
        ruled_out = self._ruled_out()
        causes = leading + [c for c in listed if c not in leading and c.cause.id not in ruled_out]
        order = sorted(enumerate(causes), key=lambda c: _HEAD_START * min(c[0], 2) - c[1].score)
        is_open = not leading and all(cause.score < _SETTLING_SCORE for cause in causes)
        return [*(settling if is_open else ()), *(_with_doubt(cause) for _, cause in order)]

    @functools.cached_property
    def job(self) -> Job:
        """The sort of job that failed."""
        shown = (part for log in self.logs[:1] for part in (log.first_lines, log.last_lines))
        return self.database.job_of(self._stack, "\n".join(shown))

    def applying(self, signature: Signature | None = None) -> list[RankedCause]:
        """Returns the cause of every rule that applies, each ahead of those that it overrides."""
        usual = {cause.id: cause.clues for cause in signature.causes} if signature else {}
        found: dict[str, RankedCause] = {}
        undecided: list[tuple[CauseRule, str]] = []
        for rule in self.database.rules:
            in_scope = self.source in rule.sources and self.facts.family in rule.families
            if not in_scope or (rule.rewords and signature and rule.id not in usual):
                continue
            try:
                if ranked := self._apply(rule, usual.get(rule.id, ())):
                    found[rule.name] = ranked
            except NotMeasured as error:
                undecided.append((rule, error.fact))
            except Exception as error:  # a team's rule must not cost the report of a long run
                self.problems.append(f"The cause rule {rule.name} failed and was skipped: {error}")
        rules = [rule for rule in self.database.rules if rule.name in found]
        rules.sort(key=lambda rule: (rule.rewords, -found[rule.name].score, rule.name))
        return [
            found[rule.name]._replace(missing=_missing_for(rule, undecided))
            for rule in _overriding_first(rules)
        ]

    def _ruled_out(self) -> set[str]:
        return {
            cause
            for clue in self.database.clues.values()
            for cause, families in clue.rules_out.items()
            if self.facts.family in families and self._evidence(clue)
        }

    def _apply(self, rule: CauseRule, inherited: tuple[str, ...]) -> RankedCause | None:
        if rule.is_reading:
            return self._reading(rule)
        if not all(self._evidence(self.database.clues[name]) for name in rule.needs):
            return None
        if rule.when and not self._value(rule):
            return None
        summary, check, fix = map(self._fill, (rule.summary, rule.check, rule.fix))
        if summary is None or fix is None:
            return None
        clues = tuple(dict.fromkeys(rule.clues + inherited))
        worded = SignatureCause(rule.id, summary, check or "", fix, clues)
        return self._with_clues(worded)._replace(rule=rule)

    def _reading(self, rule: CauseRule) -> RankedCause | None:
        read = self.facts.reading or self.read(self._terms.known)
        if read is None:
            return None
        ranked = self._with_clues(
            SignatureCause(read.id, read.summary, "", read.fix or "", rule.clues)
        )
        shown = ranked.cause
        quoted = tuple(dict.fromkeys(read.quoted_data + shown.quoted_data))
        cause = dataclasses.replace(
            read, evidence=shown.evidence, restating=shown.restating, quoted_data=quoted
        )
        return ranked._replace(cause=cause, rule=rule)

    def _value(self, holder: CauseRule | Clue) -> Any:
        terms = self._terms.known if holder.unmeasured_is_absent else self._terms
        return self._evaluate(holder.when or "", terms)

    # Jinja is imported late, as it would add a quarter to the time of a short log.

    def _evaluate(self, expression: str, terms: Terms) -> Any:
        if expression in OF_A_LOG:
            return getattr(terms, expression)
        from cudatriage.diagnosis.causes.expressions import evaluate

        return evaluate(expression, terms, **self._for_templates)

    def _fill(self, text: str) -> str | None:
        if "{{" not in text and "{%" not in text:
            return text
        from cudatriage.diagnosis.causes.expressions import fill

        return fill(text, self._terms.known, **self._for_templates)

    @property
    def _for_templates(self) -> dict[str, object]:
        return {"clue": self._clue_holds, "named": self._named, "switch": self.job.switches}

    def _named(self, *names: str) -> str | None:
        """Returns what the first of these clues to hold has in its pattern's groups."""
        matches = (self._match(self.database.clues[name]) for name in names)
        return next((part for found in matches if found for part in found.groups() if part), None)

    def _clue_holds(self, name: str) -> str | None:
        return self._evidence(self.database.clues[name])

    @functools.cached_property
    def _terms(self) -> Terms:
        facts = dataclasses.asdict(self.facts)
        if self.source == "log":  # which shows nothing of the tensor, and only part of the run
            shown = ("family", "unmeasured", *(name for name in OF_A_LOG if facts[name]))
            facts = facts | {"unmeasured": tuple(name for name in facts if name not in shown)}
        team_terms: dict[str, Callable[[Terms], Any]] = {
            name: functools.partial(self._evaluate, expression)
            for name, expression in self.database.terms.items()
        }
        return Terms(**facts, team_terms=team_terms)

    def _with_clues(self, cause: SignatureCause) -> RankedCause:
        clues = sorted((self.database.clues[name] for name in cause.clues), key=lambda c: -c.weight)
        holding = [(clue, text) for clue in clues if (text := self._evidence(clue))]
        found = [(clue, text) for clue, text in holding if not clue.orders_only]
        evidence = tuple(text for _, text in found)
        restating = tuple(at for at, (clue, _) in enumerate(found) if clue.restates)
        facts, said = self.facts, " ".join((cause.summary, cause.fix, *evidence))
        private = (facts.sample_path, facts.row, facts.token, facts.unshared_class)
        quoted = tuple(piece for piece in private if piece and piece in said)
        judged = Cause(
            cause.id,
            cause.summary,
            evidence,
            shell.from_posix(cause.check) if cause.check else None,
            cause.fix,
            False,
            restating,
            quoted,
        )
        weight, score = (sum(clue.weight for clue, _ in some) for some in (found, holding))
        return RankedCause(judged, weight, score)

    def _evidence(self, clue: Clue) -> str | None:
        """Returns the sentence that shows the clue, or None unless it is known to hold."""
        if clue.jobs:
            return clue.says if {self.job.id, self.job.kind} & set(clue.jobs) else None
        try:
            found = self._value(clue) if clue.when else self._quote(clue)
            if found and clue.when and not clue.quotes:
                return self._fill(clue.says)
        except NotMeasured:
            return None
        if not found:
            return None
        return f"{clue.says}: {found}" if "`" in str(found) else f"{clue.says}: `{found}`"

    def _quote(self, clue: Clue) -> str | None:
        if clue.where == "log":
            sightings = (log.sightings.get(clue.phrase_id) for log in self.logs)
            return next((sighting.text for sighting in sightings if sighting), None)
        if (found := self._match(clue)) is None:
            return None
        text = found.string
        if clue.where in ("stack", "last-lines"):
            text = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
        return shorten(text, 200)

    def _match(self, clue: Clue) -> regex.Match[str] | None:
        matches = (find(clue.pattern, text) for text in self._texts(clue))
        return next(filter(None, matches), None)

    def _texts(self, clue: Clue) -> Iterable[str]:
        if clue.where == "log":
            return [seen.text for log in self.logs if (seen := log.sightings.get(clue.phrase_id))]
        if clue.where == "last-lines":
            return [log.last_lines for log in self.logs[:1]]
        if clue.where == "stack":
            return [self._stack]
        return [self.error_text] if clue.where == "error" else self._frame_texts(clue.where)

    @functools.cached_property
    def _stack(self) -> str:
        """The whole traceback, outermost first, with a line for each frame and its source."""
        return "\n".join(reversed(list(self._frame_texts("stack"))))

    def _frame_texts(self, where: str) -> Iterator[str]:
        """Yields a text for each frame, deepest first.

        For words, the folders above a user's file are left out, as they can have any name. For
        calls they stay, since a library is often run from a clone of its repository.
        """
        with_source = where == "stack" or (where == "frames" and self.trust_source)
        if self.last_code and not self.frames and (self.trust_source or with_source):
            yield self.last_code
        frames = list(reversed(self.frames))
        if where == "last-call":
            frames = [frame for frame in frames if not _TORCH_FILE.search(frame.file)][:1]
        for frame in frames:
            parts = frame.file.replace("\\", "/").rpartition("-packages/")[2].split("/")
            kept = _CALL_FOLDERS if where != "frames" else 0 if frame.user else 3
            place = f"{'/'.join(parts[-1 - kept :])}:{frame.line}"
            place += f" in {frame.function}" if frame.function else ""
            yield f"{place}: {frame.code}" if frame.code and with_source else place


def _overriding_first(rules: list[CauseRule]) -> Iterator[CauseRule]:
    """Yields the rules in their given order, except that none precedes one that overrides it."""
    left = list(rules)
    while left:
        first = next(r for r in left if not any(r.name in other.overrides for other in left))
        left.remove(first)
        yield first


def _missing_for(rule: CauseRule, undecided: list[tuple[CauseRule, str]]) -> tuple[str, ...]:
    return tuple(sorted({fact for other, fact in undecided if rule.name in other.overrides}))


def _with_doubt(ranked: RankedCause) -> RankedCause:
    """Adds to the fix what was not measured, unless the rule's own words allow for that."""
    if not ranked.missing or (ranked.rule and ranked.rule.tentative):
        return ranked
    missing = in_words(ranked.missing)
    fix = f"{ranked.cause.fix} This is not certain, as the run did not measure {missing}."
    return ranked._replace(cause=dataclasses.replace(ranked.cause, fix=fix))


def check_rule(rule: CauseRule, database: Database) -> Iterator[str]:
    """Describes what goes wrong with a rule's two examples, and with its precedence in them."""
    for example, wanted in ((rule.match, True), (rule.match | rule.near_miss, False)):
        engine = example_engine(rule, example, database)
        if any(ranked.rule is rule for ranked in engine.ranked()) != wanted:
            yield f"{rule.name} {'misses its match' if wanted else 'applies to its near miss'}"
        yield from engine.problems
    for ranked in example_engine(rule, rule.match, database).applying():
        other = ranked.rule or rule
        # A rule that rewords keeps the place of its cause, so it competes only for that cause.
        compete = other.id == rule.id or not (other.rewords or rule.rewords)
        is_settled = other is rule or other.name in rule.overrides or rule.name in other.overrides
        if compete and not is_settled:
            yield f"{other.name} also fits the match of {rule.name}; say which overrides the other"


def example_engine(rule: CauseRule, example: dict[str, Any], database: Database) -> CauseEngine:
    """Makes an engine for the failure that a rule's `match` or `near_miss` describes."""
    given = {"family": rule.families[0], **example}
    code = given.pop("code", None)  # stands for the error's text, the traceback and the log
    sightings = {
        clue.phrase_id: Sighting(code)
        for clue in database.clues.values()
        if code and any(word in code for word in clue.words) and find(clue.pattern, code)
    }
    facts = msgspec.convert(given, CauseFacts)
    log = LogFacts("example", sightings=sightings, last_lines=code or "")
    return CauseEngine(database, rule.sources[0], facts, code or "", (), code, [log])
