"""What the job calls the loader or the split that a batch came from."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader

from ..context.job_objects import JobObjects, attributes, is_a

_LIGHTNING = ("lightning", "pytorch_lightning")
_STAGES = {"train": "training", "sanity_check": "validation", "validate": "validation"}


TRAINERS_LOADER = "Trainer's train_dataset"


def loader_name(dataset: Any, job: JobObjects, loader: Any = None) -> str | None:
    """Two loaders may share the dataset, so `loader` decides where it is known."""
    if job.running("transformers", "evaluation_loop", "prediction_loop"):
        is_test = job.running("transformers", "predict")
        return "the dataset given to predict" if is_test else "Trainer's eval_dataset"
    if job.running("transformers", "_inner_training_loop", "training_step"):
        return TRAINERS_LOADER
    owners: list[Any] = [s.names.get("self") for s in job.scopes if s.package in _LIGHTNING]
    for trainer in owners:
        if is_a(trainer, "Trainer") and trainer.state.stage is not None:
            stage = trainer.state.stage.value
            return f"Lightning's {_STAGES.get(stage, stage)} loader"
    loaders = (name for name, value in job.variables.items() if _loads(value, dataset, loader))
    return next(loaders, None) or job.name_of(dataset)


def _loads(value: Any, dataset: Any, loader: Any) -> bool:
    inner = value if isinstance(value, DataLoader) else attributes(value).get("loader")
    if not isinstance(inner, DataLoader) or inner.dataset is not dataset:
        return False
    return loader is None or inner.batch_sampler is loader.batch_sampler
