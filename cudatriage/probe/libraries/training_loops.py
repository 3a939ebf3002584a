"""Trainer and Lightning: the loops that a scan can steer without stopping the job."""

from __future__ import annotations

from typing import Any

from ..context.job_objects import JobObjects
from ..protocol.debug_log import tolerated


def build_eval_loaders(job: JobObjects) -> list[Any]:
    """Trainer builds them only when an evaluation is due, which a scan may never reach."""
    loaders = []
    for trainer in (each for each in job.instances("Trainer") if hasattr(each, "eval_dataset")):
        with tolerated("build a trainer's evaluation loader"):
            is_due = trainer.args.eval_strategy != "no"
            sets = trainer.eval_dataset if is_due else {}
            for name in sets if isinstance(sets, dict) else [None]:
                loaders.append(trainer.get_eval_dataloader(name))
    return loaders


def end_training(job: JobObjects) -> bool:
    """Ask the loop to end as early stopping would, so that the job goes on to what follows it."""
    for trainer in job.instances("Trainer"):
        if job.running("transformers", "_inner_training_loop"):
            trainer.control.should_training_stop = True
            return True
        if hasattr(trainer, "should_stop"):
            trainer.should_stop = True
            return True
    return False
