"""Adapters for Pillow, torchvision, timm, ultralytics, MONAI and segmentation_models_pytorch."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from typing import Any

from torch.nn import Linear, Module

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects, is_a
from ..protocol.pinpoint import Pinpoint, SampleSource
from ..protocol.records import JobSettings
from .adapter import Adapter, is_from

_COUNT_ARGUMENTS = {"monai": "out_channels", "segmentation_models_pytorch": "classes"}


class VisionModels(Adapter):
    """torchvision and timm build a model with `num_classes`, and detectors count a background."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        settings.is_detector = any(is_a(each, "GeneralizedRCNN", "SSD") for each in job.modules)
        sized = (_is_sized(each, need) for each in job.instances("Module"))
        if settings.class_setting is None and (settings.is_detector or any(sized)):
            settings.class_setting = "the model's num_classes"


def _is_sized(model: Module, need: Requirement) -> bool:
    if type(model).__module__.partition(".")[0] not in ("timm", "torchvision"):
        return False
    heads = [each for each in model.modules() if isinstance(each, Linear)]
    return getattr(model, "num_classes", heads[-1].out_features if heads else None) == need.limit


class Pillow(Adapter):
    def largest_pixel(self, path: str) -> int | None:
        images = sys.modules.get("PIL.Image")
        if images is None or not path.lower().endswith((".png", ".gif", ".bmp", ".tif", ".tiff")):
            return None
        with images.open(path) as image:
            return int(image.getextrema()[1]) if image.mode in ("L", "P") else None


class Ultralytics(Adapter):
    """Its classes are set in the data YAML, and its labels are cached from .txt files."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        for trainer in job.instances("BaseTrainer"):
            if is_from(trainer, "ultralytics") and trainer.data["nc"] == need.limit:
                settings.class_setting = f"the number of `names` in {trainer.args.data}"

    def source(self, found: SampleSource, dataset: Any, pinpoint: Pinpoint) -> SampleSource | None:
        """A mosaic joins four images, so the label file is the one whose classes hold the value."""
        if not is_a(dataset, "YOLODataset"):
            return None
        own = None if pinpoint.sample is None else dataset.labels[pinpoint.sample]["im_file"]
        holders = [row["im_file"] for row in dataset.labels if (row["cls"] == pinpoint.value).any()]
        images = [own] if own in holders else holders if len(holders) == 1 else []
        labels = sys.modules["ultralytics.data.utils"].img2label_paths(images)
        return dataclasses.replace(
            found, files=(*labels, *images), file_holds_value=bool(labels) or None, entries=()
        )


class SegmentationLosses(Adapter):
    """In MONAI and segmentation_models_pytorch the op is in a loss, which the user only sets up."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        for module in job.modules:
            package, _, inner = type(module).__module__.partition(".")
            if package in _COUNT_ARGUMENTS and inner.startswith("losses"):
                settings.loss_class = type(module).__name__
                parameters = inspect.signature(type(module)).parameters
                settings.loss_can_ignore = "ignore_index" in parameters
                break
        for module in job.instances("Module") if settings.loss_class else ():
            package, _, inner = type(module).__module__.partition(".")
            is_network = package in _COUNT_ARGUMENTS and not inner.startswith("losses")
            if is_network and not settings.class_setting:
                settings.class_setting = f"the network's {_COUNT_ARGUMENTS[package]}"
