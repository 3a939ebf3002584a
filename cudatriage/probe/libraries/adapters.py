"""Asks each adapter for the settings that advice can name."""

from __future__ import annotations

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects
from ..context.settings_in_use import add_own_settings
from ..protocol.debug_log import tolerated
from ..protocol.records import JobSettings
from . import (
    peft_models,
    segmentation_losses,
    sentence_models,
    transformers_models,
    trl_trainers,
    ultralytics_labels,
    vision_models,
)

# A later one knows better: sentence-transformers wraps transformers, for example.
_ADAPTERS = (
    transformers_models,
    peft_models,
    trl_trainers,
    sentence_models,
    vision_models,
    ultralytics_labels,
    segmentation_losses,
)


def add_settings(settings: JobSettings, job: JobObjects, need: Requirement) -> None:
    add_own_settings(settings, job, need)
    for adapter in _ADAPTERS:
        # A library's insides change, and cost only its facts.
        with tolerated("read a library's settings"):
            adapter.add_settings(settings, job, need)
