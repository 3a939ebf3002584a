"""TRL: its trainers tokenize and truncate by themselves, as their config says."""

from __future__ import annotations

from typing import Any

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects
from ..protocol.records import JobSettings


def add_settings(settings: JobSettings, job: JobObjects, need: Requirement) -> None:
    for trainer in job.instances("Trainer"):
        config: Any = getattr(trainer, "args", None)  # Lightning's has none
        if any(kind.__module__.startswith("trl.") for kind in type(config).__mro__):
            names = (name for name in ("max_length", "max_seq_length") if hasattr(config, name))
            settings.length_setting = f"{next(names)} in {type(config).__name__}"
