"""`--resume`: gives Trainer or Lightning the crashed run's checkpoint, where the job names none.

That is the newest one from before this run. It is not used if its training had finished, since
nothing would be left to run, and it goes to one call only, so that no fold starts from another's.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..protocol.debug_log import tolerated
from ..replacing import Function, after_import, replace_method


def from_newest_checkpoint(say: Callable[[str], None]) -> None:
    resumer = _Resumer(say)
    after_import(
        "transformers.trainer", lambda m: replace_method(m.Trainer, "train", resumer.train)
    )
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(
            f"{package}.trainer.trainer", lambda m: replace_method(m.Trainer, "fit", resumer.fit)
        )


class _Resumer:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._began = say, time.time()
        self._searched: set[str] = set()

    def _newest_first(self, patterns: Iterable[str]) -> list[str]:
        new = set(patterns) - self._searched
        self._searched |= new
        files = (file for pattern in new for file in glob.glob(pattern, recursive=True))
        older = (file for file in files if os.path.getmtime(file) < self._began)
        return sorted(older, key=os.path.getmtime, reverse=True)

    def train(
        self,
        train: Function,
        trainer: Any,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **more: Any,
    ) -> Any:
        chosen = resume_from_checkpoint or self._for_trainer(trainer.args.output_dir)
        if chosen:
            self._say(
                f"Trainer resumed from {'its last checkpoint' if chosen is True else chosen}."
            )
        return train(trainer, chosen, *args, **more)

    def _for_trainer(self, output_dir: str) -> str | None:
        # Trainer writes its state last, so a folder without it was cut short.
        pattern = f"{glob.escape(output_dir)}/checkpoint-[0-9]*/trainer_state.json"
        for file in self._newest_first([pattern]):
            with contextlib.suppress(ValueError), open(file, "rb") as text:
                state = json.load(text)
                is_finished = 0 < state.get("max_steps", 0) <= state.get("global_step", 0)
                return None if is_finished else os.path.dirname(file)
        return None

    def fit(self, fit: Function, trainer: Any, *args: Any, **options: Any) -> Any:
        # Two frames up, past the replacement, is whoever made the call.
        is_tuning = ".tuner." in sys._getframe(2).f_globals.get("__name__", "")
        own = args[4] if len(args) > 4 else options.get("ckpt_path") or trainer.ckpt_path
        if not own and not is_tuning and len(args) <= 4:
            model = args[0] if args else options["model"]
            own = options["ckpt_path"] = self._for_lightning(trainer, model)
        if own and not is_tuning:
            self._say(f"Lightning resumed from {own}.")
        return fit(trainer, *args, **options)

    def _for_lightning(self, trainer: Any, model: Any) -> str | None:
        shapes = _shapes(model.state_dict())
        for file in self._newest_first(f"{home}/**/*.ckpt" for home in _folders(trainer)):
            if os.path.isdir(file):  # in shards
                return file
            with tolerated("read a checkpoint"):  # it was cut short, or needs another job's code
                saved = torch.load(file, "cpu", weights_only=False, mmap=True)
                if "optimizer_states" in saved and shapes in ({}, _shapes(saved["state_dict"])):
                    return None if _has_finished(saved, trainer) else file
        return None


def _folders(trainer: Any) -> list[str]:
    """Patterns for where it saves its checkpoints."""
    named = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    if any(named):
        return [glob.escape(str(folder)) for folder in named if folder]
    if trainer.logger is None:
        return [f"{glob.escape(trainer.default_root_dir)}/checkpoints"]
    home = trainer.logger.save_dir or trainer.default_root_dir
    return [f"{glob.escape(os.path.join(home, str(trainer.logger.name)))}/*/checkpoints"]


def _shapes(weights: dict[str, Any]) -> dict[str, Any]:
    is_lazy = any(map(torch.nn.parameter.is_lazy, weights.values()))
    return {} if is_lazy else {name: getattr(w, "shape", None) for name, w in weights.items()}


def _has_finished(saved: dict[str, Any], trainer: Any) -> bool:
    epochs = saved["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    return bool(
        0 < trainer.max_steps <= saved["global_step"] or 0 < (trainer.max_epochs or 0) <= epochs
    )
