"""The terms that cause rules share: named conclusions and phrases, worked out from the facts.

Every public property here can be used by name in a rule. Reading a fact that was not measured
raises `NotMeasured`, so a term never mistakes one for "no". Where a term's meaning allows for not
knowing, it reads the fact from `self.known`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from cudatriage.diagnosis.causes.cause_facts import CauseFacts, NotMeasured
from cudatriage.diagnosis.causes.library_habits import habits_of
from cudatriage.migrations import RETIRED_FACTS

_INDEX_FAMILIES = ("index-select", "gather-scatter", "tensor-index")
_FILLING_OPS = ("masked_fill", "index_put", "where", "full", "full_like", "fill", "constant_pad_nd")
_DRAWING_OPS = ("randint", "random", "randperm", "arange", "argmax", "multinomial")
_MOST_ADDED_TOKENS = 128  # people add a handful, and ids further out are another tokenizer's


@dataclass
class Terms(CauseFacts):
    """The facts of one failure, with the built-in terms and those that a team has defined."""

    team_terms: Mapping[str, Callable[["Terms"], Any]] = field(default_factory=dict)

    def __getattribute__(self, name: str) -> Any:
        state = super().__getattribute__("__dict__")
        if name in state.get("team_terms", ()):
            # Inside its own definition, a term's name means the built-in one, so none can loop.
            others = {key: term for key, term in state["team_terms"].items() if key != name}
            return state["team_terms"][name](self._but(team_terms=others))
        if name in state.get("unmeasured", ()) or name in RETIRED_FACTS:
            raise NotMeasured(name)
        return super().__getattribute__(name)

    @property
    def known(self) -> Self:
        """The same facts and terms, with all that was not measured taken to be absent."""
        return self._but(unmeasured=())

    def _but(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    # What kind of index it is

    @property
    def is_embedding(self) -> bool:
        return self.family == "index-select" and self.op.startswith("embedding")

    @property
    def is_index(self) -> bool:
        return self.family in _INDEX_FAMILIES and not self.is_embedding

    @property
    def named_like_labels(self) -> bool:
        words = ("label", "target", "y", "class", "cls", "category", "gt", "seg", "loss", "action")
        return self.op == "one_hot" or bool(self.mentions(*words))

    @property
    def named_like_a_graph(self) -> str | None:
        return self.mentions("edge", "node", "graph", "neighbor", "neighbour")

    @property
    def named_like_tokens(self) -> str | None:
        return self.mentions("token", "word", "wte", "vocab", "lm")

    @property
    def position_name(self) -> str | None:
        """The name around the op that suggests positions, as `pos_emb` does."""
        words = ("position", "positional", "pos", "wpe", "rotary", "rope", "cache")
        return None if self.mentions("type") else self.mentions(*words)

    @property
    def is_label(self) -> bool:
        indexes_by_label = self.is_index and self.named_like_labels and not self.named_like_a_graph
        return self.family == "class-target" or indexes_by_label

    @property
    def is_unknown_token(self) -> bool:
        """A loss's classes are tokens only in a language model, though a tagger names them too."""
        if self.family != "class-target":
            return self.is_embedding and bool(self.named_like_tokens)
        is_past_the_end = _at_least(self.value, self.limit)
        return is_past_the_end and bool(self.mentions("lm", "vocab") or self.predicts_tokens)

    @property
    def runs_past_the_end(self) -> bool:
        return self._is_the_limit and self.consecutive

    @property
    def is_position(self) -> bool:
        """Whether the index is a position. A name is not enough, as "pos" may mean positive."""
        if not _at_least(self.value, 0):
            return False
        if not (self.position_name or self.is_embedding or self.indexes_table):
            return False
        known = self.known
        if known.origin_op == "arange":
            return True
        if not self.position_name:
            return self.runs_past_the_end and not known.arrived
        # A step of decoding has one position, and a library may make the positions itself.
        is_made_by_the_model = known.distinct == 1 or habits_of(known.library).makes_positions
        return self.runs_past_the_end or (is_made_by_the_model and not self.arrived)

    # How the value came about

    unsigned_markers: ClassVar[dict[int, tuple[int, str]]] = {
        65535: (-1, "uint16"),
        65436: (-100, "uint16"),
        4294967295: (-1, "uint32"),
        4294967196: (-100, "uint32"),
    }

    @property
    def is_marker(self) -> bool:
        return self.value in (255, -1, -100)

    @property
    def marker_was_written(self) -> bool:
        return self.is_marker and self.origin_op in _FILLING_OPS

    @property
    def drawn_as_ids(self) -> bool:
        return self.origin_op in _DRAWING_OPS

    @property
    def bound_was_inclusive(self) -> bool:
        return self.family != "class-target" and self._is_the_limit and self.bad_max == self.limit

    @property
    def is_computed(self) -> bool:
        """Whether arithmetic made the index. Labels and ids that data code makes are the data's."""
        if not self.origin_op or self.marker_was_written:
            return False
        if self.origin_in and (self.is_label or self.is_embedding):
            return False
        return not self.drawn_as_ids or self.bound_was_inclusive

    @property
    def is_shifted_label(self) -> bool:
        if not self.is_label or self.origin_op not in ("add", "sub") or self.origin_library:
            return False
        before = self.origin_before
        if not isinstance(before, int | float):
            return False
        had_1_taken_off = self.origin_op == "sub" and before in (0, self.ignored)
        return had_1_taken_off or before < 0 or not self.origin_in

    @property
    def is_given_label(self) -> bool:
        """Whether it is a label from the data, and neither a token nor a computed index."""
        if not self.is_label or self.known.is_unknown_token:
            return False
        return self.family == "class-target" or not self.known.is_computed

    @property
    def is_resizable_for_it(self) -> bool:
        """Whether the token was added to the tokenizer, and the model can grow a row for it."""
        if not self.resizable or self.needed is None or self.limit is None:
            return False
        if self.known.tokenizer_size:
            return not _at_least(self.value, self.tokenizer_size) and bool(self.is_added_token)
        return self.needed - self.limit <= _MOST_ADDED_TOKENS

    @property
    def _is_the_limit(self) -> bool:
        return self.value is not None and self.value == self.limit

    # Words and numbers for the texts

    remedies: ClassVar[dict[str, str]] = {
        "sqrt": "Keep its argument above 0, as in sqrt(x.clamp(min=1e-12))",
        "rsqrt": "Keep its argument above 0, as in rsqrt(x.clamp(min=1e-12))",
        "log": "Keep its argument above 0 (after a softmax or a sigmoid, use their log forms)",
        "div": "Keep the divisor away from 0, and handle the empty case",
        "pow": "Keep the base above 0 where the exponent is fractional or negative",
        "acos": "Keep its argument strictly between -1 and 1",
        "asin": "Keep its argument strictly between -1 and 1",
        "std": "Give it at least two different values",
        "var": "Give it at least two values",
        "mean": "Handle the case where nothing is selected",
    }

    @property
    def needed(self) -> int | None:
        """The size that would hold every value that is known, leaving out the usual markers."""
        if self.value is None:
            return None
        known = self.known
        largest = max(known.bad_max or self.value, 0)
        if known.all_max and known.all_max not in (255, *self.unsigned_markers):
            largest = max(largest, known.all_max)
        if known.class_count and self.is_label:
            largest = max(largest, known.class_count - 1)
        return int(largest + 1)

    @property
    def valid_range(self) -> str:
        """What the op needs, less the negative indices that it would silently wrap."""
        return f"0 to {self.limit - 1}" if self.limit else self.requirement

    @property
    def table(self) -> str:
        return self.module if self.is_embedding and self.module else "the table"

    @property
    def which_sample(self) -> str:
        row, path = self.row, self.sample_path
        if row and (self.is_copy or self.sample is None):
            return row
        if self.sample is None:
            return "a sample"
        place = row if row and (not path or path in row) else path
        return f"sample {self.sample} ({place})" if place else f"sample {self.sample}"

    @property
    def which_token(self) -> str | None:
        if self.value is None:
            return None
        return f"Token {self.value} ({self.token})" if self.token else f"Token {self.value}"

    @property
    def origin_name(self) -> str | None:
        return "the cast" if self.origin_op == "to" else self.origin_op

    @property
    def how_to_list(self) -> str:
        """An audit ends at NaN weights, so it cannot list the samples that cause them."""
        if self.audited or self.small_probe or self.bad_weight or self.poisoned_at is not None:
            return ""
        return " `cudatriage scan` lists every such sample."


FACT_NAMES = frozenset(each.name for each in dataclasses.fields(CauseFacts))
TERM_NAMES = frozenset(name for name in vars(Terms) if not name.startswith("_")) - {"known"}


def _at_least(value: float | None, bound: float | None) -> bool:
    return value is not None and bound is not None and value >= bound
