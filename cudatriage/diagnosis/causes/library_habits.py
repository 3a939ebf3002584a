"""What a library's models do with the job's values, for advice on an op that the library called."""

from typing import NamedTuple


class LibraryHabits(NamedTuple):
    class_count_argument: str | None = None  # by which a model is loaded with more classes
    new_head_argument: str | None = None  # which must be True too, if a checkpoint has others
    builds_its_loss: bool = False  # on the labels as they came, with an ignore_index of its own
    makes_positions: bool = False


_HABITS = {
    "transformers": LibraryHabits(
        "num_labels", "ignore_mismatched_sizes", builds_its_loss=True, makes_positions=True
    )
}


def habits_of(library: str | None) -> LibraryHabits:
    return _HABITS.get(library or "", LibraryHabits())
