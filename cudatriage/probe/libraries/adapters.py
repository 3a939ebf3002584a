"""Puts a question to each library's adapter."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ..protocol.debug_log import tolerated
from .adapter import Adapter, AnyJob
from .hugging_face import Accelerate, Datasets, Peft, SentenceTransformers, Transformers, Trl
from .liger_losses import Liger
from .lightning_trainer import Lightning
from .pyg_graphs import Geometric
from .table_libraries import Tables
from .vision_libraries import Pillow, SegmentationLosses, Ultralytics, VisionModels

T = TypeVar("T")

# A later one may overwrite an earlier one's settings: sentence-transformers wraps transformers.
_ADAPTERS = (
    AnyJob(),
    Transformers(),
    Peft(),
    Trl(),
    SentenceTransformers(),
    Accelerate(),
    Datasets(),
    Lightning(),
    VisionModels(),
    Pillow(),
    Ultralytics(),
    SegmentationLosses(),
    Geometric(),
    Liger(),
    Tables(),
)
# Packages whose code only moves values about. PyG's collate renumbers nodes on purpose.
ONLY_MOVE_VALUES = frozenset({"datasets", "torch_geometric"})
# Packages whose samplers only wrap torch's, and hand on what those draw.
WRAP_SAMPLERS = ("accelerate.", "lightning.", "pytorch_lightning.")
# Lightning's method that stores `__init__`'s arguments, and the attribute that then holds them.
ARGUMENT_STORES = {"save_hyperparameters": "hparams"}
# transformers takes the first of these from the length of the second.
LENGTH_SETTINGS = {"num_labels": "id2label"}


def ask(question: Callable[[Adapter], T | None]) -> T | None:
    """The first answer that an adapter gives, as in `ask(lambda each: each.loader_name(job))`."""
    for adapter in _ADAPTERS:
        with tolerated(
            "ask a library's adapter"
        ):  # its insides change, which costs only its answer
            if (answer := question(adapter)) is not None:
                return answer
    return None
