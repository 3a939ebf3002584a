"""The adapter for Lightning's Trainer."""

from __future__ import annotations

from typing import Any

from ..context.job_objects import JobObjects, is_a
from .adapter import Adapter, is_from

_STAGES = {"train": "training", "sanity_check": "validation", "validate": "validation"}


class Lightning(Adapter):
    def global_step(self, trainer: Any) -> int | None:
        return int(trainer.global_step) if _is_trainer(trainer) else None

    def loader_name(self, job: JobObjects) -> str | None:
        owners: list[Any] = [scope.names.get("self") for scope in job.scopes]
        for stage in (each.state.stage for each in owners if _is_trainer(each)):
            if stage is not None:
                return f"Lightning's {_STAGES.get(stage.value, stage.value)} loader"
        return None

    def later_loaders(self, job: JobObjects) -> list[tuple[str, Any]] | None:
        """Have validation come early, since callbacks need its metrics at a cut epoch's end."""
        for trainer in filter(_is_trainer, job.instances("Trainer")):
            trainer.val_check_interval = trainer.val_check_batch = 1
        return None

    def end_training(self, job: JobObjects) -> bool | None:
        for trainer in filter(_is_trainer, job.instances("Trainer")):
            trainer.should_stop = True
            return True
        return None


def _is_trainer(value: Any) -> bool:
    return is_a(value, "Trainer") and is_from(value, "lightning", "pytorch_lightning")
