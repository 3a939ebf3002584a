"""Has transformers and safetensors load, generate and save while a scan has dropped the weights."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Protocol

import torch
from torch import Tensor

from ..context.stack import LiveFrames, package_of
from ..replacing import Function, after_import, replace_method

LOAD_ON_ONE_THREAD = "HF_DEACTIVATE_ASYNC_LOAD"  # only that one treats hollow tensors as hollow
MOST_NEW_TOKENS = 2  # the second shows a step that uses the cache
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class DroppableWeights(Protocol):
    are_dropped: bool

    def drop(self, why: str) -> None: ...

    def stand_in_for(self, shape: Any, dtype: torch.dtype) -> Tensor | None: ...

    def is_saved_hollow(self, tensor: Tensor) -> bool: ...

    def leave_out(self, text: str) -> None: ...


def cover(weights: DroppableWeights) -> None:
    """Step in at these functions, each of which is left as it is while the weights are real."""

    def replace_in(module: Any, path: str, around: Function, always: bool = False) -> None:
        def choose(original: Function, *args: Any, **options: Any) -> Any:
            if always or weights.are_dropped:
                return around(weights, original, *args, **options)
            return original(*args, **options)

        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, module)
        if hasattr(owner, name):
            replace_method(owner, name, choose)

    def step_in(module: str, path: str, around: Function, always: bool = False) -> None:
        after_import(module, lambda loaded: replace_in(loaded, path, around, always))

    models = "transformers.modeling_utils"
    step_in(models, "safe_open", _open_checkpoint)
    step_in(models, "load_state_dict", _load_checkpoint)
    step_in(models, "caching_allocator_warmup", lambda *_, **__: None)
    step_in(models, "get_hf_quantizer", _without_quantizer, always=True)
    step_in("transformers.generation.utils", "GenerationMixin._get_stopping_criteria", _stop_soon)
    step_in("safetensors.torch", "save_file", _save_real_tensors)


def would_be_cached(stack: LiveFrames) -> bool:
    """Whether this runs in `Dataset.map`, whose cache outlives the scan and would hold zeros."""
    return any(f.f_code.co_name == "_map_single" and package_of(f) == "datasets" for f in stack)


class _Checkpoint:
    """An open safetensors file, whose large float tensors are never read."""

    def __init__(self, file: Any, weights: DroppableWeights) -> None:
        self._file, self._weights = file, weights

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _Checkpoint:
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def keys(self) -> list[str]:
        """A quantised weight is left out, so that the model makes one of the usual shape."""
        names = self._file.keys()
        is_plain = [self._file.get_slice(name).get_dtype() in _FLOATS for name in names]
        return [name for name, plain in zip(names, is_plain) if plain or name[-6:] != "weight"]

    def _stand_in(self, name: str) -> Tensor | None:
        stored = self._file.get_slice(name)
        dtype = _FLOATS.get(stored.get_dtype())
        return self._weights.stand_in_for(stored.get_shape(), dtype) if dtype else None

    def get_tensor(self, name: str) -> Any:
        stand_in = self._stand_in(name)
        return self._file.get_tensor(name) if stand_in is None else stand_in

    def get_slice(self, name: str) -> Any:
        stored, stand_in = self._file.get_slice(name), self._stand_in(name)
        return stored if stand_in is None else _HollowSlice(stored, stand_in)


class _HollowSlice:
    def __init__(self, stored: Any, stand_in: Tensor) -> None:
        self._stand_in = stand_in
        self.get_shape, self.get_dtype = stored.get_shape, stored.get_dtype

    def __getitem__(self, part: Any) -> Tensor:
        return self._stand_in[part]


def _open_checkpoint(weights: DroppableWeights, open_file: Function, *args: Any, **how: Any) -> Any:
    return _Checkpoint(open_file(*args, **how), weights)


def _load_checkpoint(weights: DroppableWeights, load: Function, *args: Any, **options: Any) -> Any:
    """A `.bin` file is mapped, and would be read as soon as a tensor changed its dtype."""
    tensors = load(*args, **options)
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and not tensor.is_meta:
            stand_in = weights.stand_in_for(tensor.shape, tensor.dtype)
            tensors[name] = tensor if stand_in is None else stand_in
    return tensors


def _without_quantizer(
    weights: DroppableWeights, find: Function, config: Any, asked: Any, *args: Any, **options: Any
) -> Any:
    """Quantising needs a GPU's kernels, and changes no shape that the data meets."""
    parts = (config, config.get_text_config(decoder=True))
    if asked is not None or any(getattr(each, "quantization_config", None) for each in parts):
        weights.drop("the job quantises them")
        asked = None
        for each in parts:
            vars(each).pop("quantization_config", None)
    return find(config, asked, *args, **options)


def _stop_soon(weights: DroppableWeights, criteria_for: Function, *args: Any, **how: Any) -> Any:
    new_tokens = itertools.count(1)

    def has_enough(ids: Tensor, scores: Any, **more: Any) -> Tensor:
        weights.leave_out("the tokens that generate makes, which depend on the weights")
        return torch.full((len(ids),), next(new_tokens) >= MOST_NEW_TOKENS, device="cpu")

    criteria = criteria_for(*args, **how)
    criteria.append(has_enough)
    return criteria


def _save_real_tensors(
    weights: DroppableWeights, save: Function, tensors: dict[str, Tensor], *args: Any, **how: Any
) -> Any:
    real = {name: each for name, each in tensors.items() if not weights.is_saved_hollow(each)}
    return save(real, *args, **how)
