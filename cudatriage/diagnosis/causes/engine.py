"""Chooses the rules that apply to a failure, finds their clues, and ranks them."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from cudatriage import shell
from cudatriage.diagnosis.causes.cause_facts import CauseFacts
from cudatriage.diagnosis.causes.unmeasured import OF_A_LOG
from cudatriage.diagnosis.database import CauseRule, Clue, Database, Signature, SignatureCause
from cudatriage.facts.log_facts import LogFacts, Sighting, find, shorten
from cudatriage.probe.protocol.pinpoint import Frame
from cudatriage.report import Cause

_HEAD_START = 1.1  # what each of the first two places is worth, in clue weights
_CALL_FOLDERS = 5  # enough to reach the name of a library from its deepest files
_TORCH_FILE = re.compile(r"(?:^|[/\\])torch[/\\]")
_FROM_A_LOG = ("family", *OF_A_LOG)
TELLING_WEIGHT = 3  # below this, the clues are only hints


class RankedCause(NamedTuple):
    cause: Cause
    weight: int  # of its evidence
    score: int  # of all its clues, with those that only order the causes
    rule: str | None  # the name of the [[cause]] that gave it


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

    def ranked(self, signature: Signature | None = None) -> list[RankedCause]:
        """Likeliest first. Of the rules for one cause id, the first that applies stands."""
        usual = {cause.id: cause for cause in signature.causes} if signature else {}
        found: dict[str, RankedCause] = {}
        leading = []
        for rule in self.database.rules:
            in_scope = self.source in rule.sources and self.facts.family in rule.families
            has_place = not (rule.rewords and signature) or rule.id in usual
            if in_scope and has_place and rule.id not in found:
                inherited = usual[rule.id].clues if rule.id in usual else ()
                if ranked := self._apply(rule, inherited):
                    found[rule.id] = ranked
                    leading += [] if rule.rewords and signature else [ranked]
        listed = (
            [found.get(c.id) or self._with_clues(c) for c in signature.causes] if signature else []
        )
        ruled_out = self._ruled_out()
        causes = leading + [c for c in listed if c not in leading and c.cause.id not in ruled_out]
        order = sorted(enumerate(causes), key=lambda c: _HEAD_START * min(c[0], 2) - c[1].score)
        return [cause for _, cause in order]

    def _ruled_out(self) -> set[str]:
        return {
            cause
            for clue in self.database.clues.values()
            for cause, families in clue.rules_out.items()
            if self.facts.family in families and self._evidence(clue)
        }

    def _apply(self, rule: CauseRule, inherited: tuple[str, ...]) -> RankedCause | None:
        try:
            if not all(self._evidence(self.database.clues[name]) for name in rule.needs):
                return None
            if rule.when and not self._holds(rule.when):
                return None
            summary, check, fix = map(self._fill, (rule.summary, rule.check, rule.fix))
            if summary is None or fix is None:
                return None
            clues = tuple(dict.fromkeys(rule.clues + inherited))
            worded = SignatureCause(rule.id, summary, check or "", fix, clues)
            return self._with_clues(worded)._replace(rule=rule.name)
        except Exception as error:  # a team's rule must not cost the report of a long run
            self.problems.append(f"The cause rule {rule.name} failed and was skipped: {error}")
            return None

    # Jinja is imported late, as it would add a quarter to the time of a short log.

    def _holds(self, condition: str) -> bool:
        from cudatriage.diagnosis.causes.expressions import holds

        return holds(condition, self._measured)

    def _fill(self, text: str) -> str | None:
        if "{{" not in text and "{%" not in text:
            return text
        from cudatriage.diagnosis.causes.expressions import fill

        return fill(text, self._names)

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
        return RankedCause(judged, weight, score, None)

    def _evidence(self, clue: Clue) -> str | None:
        if clue.when:
            return self._fill(clue.says) if self._holds(clue.when) else None
        quote = self._quote(clue)
        return quote and (f"{clue.says}: {quote}" if "`" in quote else f"{clue.says}: `{quote}`")

    def _quote(self, clue: Clue) -> str | None:
        if clue.fact:
            words: str | None = getattr(self.facts, clue.fact.replace("-", "_"))
            return words
        if clue.where == "log":
            sightings = (log.sightings.get(clue.phrase_id) for log in self.logs)
            return next((sighting.text for sighting in sightings if sighting), None)
        texts = [self.error_text] if clue.where == "error" else self._frame_texts(clue.where)
        return next((shorten(text, 200) for text in texts if find(clue.pattern, text)), None)

    def _frame_texts(self, where: str) -> Iterator[str]:
        """Deepest first. For words, the folders above a user's file are left out, being any name.

        For calls they stay, since a library is often run from a clone of its repository.
        """
        with_source = where == "frames" and self.trust_source
        if self.last_code and not self.frames and self.trust_source:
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

    @functools.cached_property
    def _names(self) -> dict[str, Any]:
        """What a text can use: the facts that have a value, two functions, and the terms."""
        from cudatriage.diagnosis.causes.expressions import evaluate

        facts = dataclasses.asdict(self.facts)
        names = {name: value for name, value in facts.items() if value is not None}
        names["mentions"], names["known"] = self.facts.mentions, names
        names["clue"] = lambda name: self._evidence(self.database.clues[name])
        for term, expression in self.database.terms.items():
            try:
                if (value := evaluate(expression, names)) is not None:
                    names[term] = value
            except Exception as error:
                self.problems.append(f"The term {term} failed and was skipped: {error}")
        return names

    @functools.cached_property
    def _measured(self) -> dict[str, Any]:
        """What a condition can use. `known` holds the facts as a text sees them."""
        from cudatriage.diagnosis.causes.expressions import UNMEASURED, decide

        names = {
            name: value for name, value in self._names.items() if name not in self.database.terms
        }
        unmeasured = self.facts.unmeasured
        if self.source == "log":  # which shows nothing of the tensor, and only part of the run
            unmeasured = tuple(
                name for name in vars(self.facts) if name not in _FROM_A_LOG or name not in names
            )
        names |= dict.fromkeys(unmeasured, UNMEASURED)
        for term, expression in self.database.terms.items():
            with contextlib.suppress(Exception):  # `_names` has told of it
                if (value := decide(expression, names)) is not None:
                    names[term] = value
        return names


def check_rule(rule: CauseRule, database: Database) -> Iterator[str]:
    """Describes what goes wrong with a rule's two examples."""
    for example, wanted in ((rule.match, True), (rule.match | rule.near_miss, False)):
        given = {"family": rule.families[0], **example}
        code = given.pop("code", None)  # stands for the error's text, the traceback and the log
        sightings = {
            clue.phrase_id: Sighting(code)
            for clue in database.clues.values()
            if code and any(word in code for word in clue.words) and find(clue.pattern, code)
        }
        facts = msgspec.convert(given, CauseFacts)
        engine = CauseEngine(
            database,
            rule.sources[0],
            facts,
            code or "",
            (),
            code,
            [LogFacts("example", sightings=sightings)],
        )
        if any(ranked.rule == rule.name for ranked in engine.ranked()) != wanted:
            yield f"{rule.name} {'misses its match' if wanted else 'applies to its near miss'}"
        yield from engine.problems
