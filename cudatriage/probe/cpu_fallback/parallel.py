"""Several GPUs: NCCL becomes gloo, and DataParallel runs its module once."""

from __future__ import annotations

import inspect
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import torch_compat
from ..replacing import Function
from .patching import called_by_torch, note, replace, wrap

_GLOO = "Collectives ran on gloo instead of NCCL."
_ONE_REPLICA = "DataParallel ran one replica on the whole batch."
_LOCAL_NORM = "SyncBatchNorm used each rank's own statistics."
_GPU_ARGUMENTS = ("device_id", "device_ids", "output_device", "pg_options")


def install() -> None:
    wrap(torch.nn.DataParallel, "__init__", _data_parallel)
    replace(torch.nn.parallel, "data_parallel", _call_once)
    if not dist.is_available():
        return
    c10d = [dist.distributed_c10d]
    for name in ("init_process_group", "new_group", "barrier"):
        wrap(dist, name, _on_gloo, also=c10d)
    if hasattr(dist.ReduceOp, "AVG"):
        wrap(dist, "all_reduce", _with_average, also=c10d)
    for name in ("all_gather_into_tensor", "all_gather_single"):
        replace(dist, name, _gather_into, also=c10d)
    wrap(dist, "destroy_process_group", _once_idle, also=c10d)
    wrap(dist, "is_nccl_available", lambda real: real() or not called_by_torch())
    wrap(DistributedDataParallel, "__init__", _on_gloo)
    if hasattr(dist, "DeviceMesh"):
        wrap(dist.DeviceMesh, "__init__", _mesh)
    replace(*torch_compat.PREPARE_SYNC_BATCH_NORM, lambda ddp, module: None)
    replace(torch.nn.SyncBatchNorm, "forward", _batch_norm)


def _data_parallel(original: Function, *args: Any, **kwargs: Any) -> None:
    note(_ONE_REPLICA)
    original(*args, **kwargs)  # which, finding no GPU, leaves the module as it is


def _call_once(
    module: torch.nn.Module,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: dict[str, Any] | None = None,
) -> Any:
    note(_ONE_REPLICA)
    return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **(module_kwargs or {}))


def _on_gloo(original: Function, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    for name in _GPU_ARGUMENTS:
        bound.arguments.pop(name, None)
    backend, starts_the_job = (
        bound.arguments.get("backend"),
        original.__name__ == "init_process_group",
    )
    if "nccl" in str(backend).lower() or (starts_the_job and backend is None):
        note(_GLOO)
        bound.arguments["backend"] = "gloo"
    return original(*bound.args, **bound.kwargs)


def _once_idle(original: Function, *args: Any, **kwargs: Any) -> Any:
    """torch 2.1 deadlocks if it ends a gloo group whose thread is waiting for the GIL."""
    time.sleep(0.25)  # that thread only has to free the last collective's tensors
    return original(*args, **kwargs)


def _mesh(original: Function, mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    original(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _with_average(
    original: Function, tensor: Any, op: Any = None, group: Any = None, async_op: bool = False
) -> Any:
    """An `all_reduce` that takes ReduceOp.AVG, which older gloo lacks."""
    if op is not None and op != dist.ReduceOp.AVG:
        return original(tensor, op, group, async_op)
    work = original(tensor, dist.ReduceOp.SUM, group, async_op)
    if op is not None and dist.get_rank(group) >= 0:
        if work is not None:
            work.wait()
        tensor.detach().div_(dist.get_world_size(group))
    return work


def _gather_into(
    output_tensor: torch.Tensor,
    input_tensor: torch.Tensor,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    """Gloo's own, where it has one, refuses gradients and some of the shapes that NCCL takes."""
    if dist.get_rank(group) < 0:
        return None
    rows = output_tensor.data.view(dist.get_world_size(group), input_tensor.numel())
    return dist.all_gather(list(rows), input_tensor.data.reshape(-1), group, async_op)


def _batch_norm(module: Any, input: torch.Tensor) -> torch.Tensor:
    note(_LOCAL_NORM)
    output: torch.Tensor = torch_compat.BatchNorm.forward(module, input)
    return output
