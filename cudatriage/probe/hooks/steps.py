"""Publishes each optimizer step, and the loss of each backward pass."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import torch_compat
from ..context.stack import walk
from ..tensors import is_dense
from ..thread_state import state
from .events import (
    Loss,
    StepStart,
    backward_finished,
    backward_starting,
    step_finished,
    step_starting,
)


def hook_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _hook_backward()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    state.open_steps += 1
    has_closure = callable(kwargs.get("closure")) or any(map(callable, args[1:]))
    step_starting.publish(StepStart(optimizer, has_closure))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    # A step that raised is still counted as open, so only the stack can tell for certain.
    if state.open_steps > 1 and _is_inside_another_step(sys._getframe(1)):
        return
    state.open_steps = 0
    step_finished.publish(optimizer)


def _is_inside_another_step(wrapper: FrameType) -> bool:
    """Every `step` runs in the same wrapper, so a second such frame is an optimizer around it."""
    return any(frame.f_code is wrapper.f_code for frame in walk(wrapper.f_back))


def _hook_backward() -> None:
    backward: Callable[..., None] = torch.autograd.backward
    scaler = _scaler_class()
    scale: Callable[..., Any] = scaler.scale
    unscaled: dict[int, Tensor] = {}

    @functools.wraps(scale)
    def remembering_scale(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        unscaled.clear()
        if _is_loss(outputs) and scaled is not outputs:
            unscaled[id(scaled)] = outputs.detach()
        return scaled

    @functools.wraps(backward)
    def remembering_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if _is_loss(tensors) and not state.ours:
            original = unscaled.pop(id(tensors), None) if unscaled else None
            backward_starting.publish(
                Loss(tensors, False) if original is None else Loss(original, True)
            )
        backward(tensors, *args, **kwargs)
        if not state.ours:
            backward_finished.publish(None)

    scaler.scale = remembering_scale
    torch.autograd.backward = remembering_backward


@torch_compat.hide_from_dynamo
def _is_loss(value: Any) -> bool:
    if not isinstance(value, Tensor) or not is_dense(value):
        return False
    return value.numel() == 1 and value.is_floating_point()


def _scaler_class() -> Any:
    try:
        return importlib.import_module("torch.amp.grad_scaler").GradScaler
    except ImportError:  # before torch 2.3
        return importlib.import_module("torch.cuda.amp.grad_scaler").GradScaler
