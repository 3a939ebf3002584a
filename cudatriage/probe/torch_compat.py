"""Every private name of torch's that the probe uses, so that a new torch needs one file checked.

A name that this torch lacks is None: the module must load even in a torch that is too old to probe.
The old-torch checks load it too, so it keeps to Python 3.7.
"""

from __future__ import annotations

import importlib
import sys
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, Callable

import torch


def _find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
        return attrgetter(path)(found) if path else found
    except (ImportError, AttributeError):
        return None


def _patch_point(owner: str, attribute: str) -> tuple[Any, str]:
    return _find(owner), attribute


VERSION = tuple(map(int, torch.__version__.split(".")[:2]))

# The dispatcher.
native_nn = _find("torch._C:_nn")
Op = Any  # torch._ops.OpOverload
OpOverload = _find("torch._ops:OpOverload")
OPS_MODULE = "torch._ops"
MODE_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")  # around each dispatch mode
DispatchKey = _find("torch._C:DispatchKey")
DispatchKeySet = _find("torch._C:DispatchKeySet")
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
schema = attrgetter("_schema")
call_at_key = attrgetter("_op_dk")
redispatcher = attrgetter("_handle.redispatch_boxed")
key_set_id = _find("torch._C:DispatchKeySet.raw_repr") or repr
destroy_library = _find("torch.library:Library._destroy")
all_op_names = _find("torch._C:_dispatch_get_all_op_names")
has_any_kernel = _find("torch._C:_dispatch_has_kernel")
has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
has_computed_kernel = _find("torch._C:_dispatch_has_computed_kernel_for_dispatch_key")
keys_after = _find("torch._C:_dispatch_keyset_full_after")
keys_of = _find("torch._C:_dispatch_keys")
resolve_key = _find("torch._ops:resolve_key")
without_keys = _find("torch._C:_ExcludeDispatchKeyGuard")
runs_as_meta = _find("torch._C:_meta_in_tls_dispatch_include")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
without_dispatch_modes = _find("torch._C:_DisableTorchDispatch")
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
modes_lifted = _find("torch.utils._python_dispatch:_disable_current_modes")
without_torch_function = _find("torch._C:DisableTorchFunction")
top_function_mode = _find("torch.overrides:_get_current_function_mode")
without_top_function_mode = _find("torch.overrides:_pop_mode_temporarily")

# Tensors, modules and autograd.
storage_id = attrgetter("_cdata")
storage_of = methodcaller("untyped_storage" if VERSION >= (2, 0) else "storage")
write_count = attrgetter("_version")
node_number = attrgetter("_sequence_nr")
module_children = attrgetter("_modules")
module_parameters = attrgetter("_parameters")
module_buffers = attrgetter("_buffers")
is_functorch_wrapper = _find("torch._C:_functorch.is_functorch_wrapped_tensor")
is_functional = _find("torch:_is_functional_tensor")
foreach_norm = _find("torch:_foreach_norm")
current_node = _find("torch._C:_current_autograd_node")
view_base = attrgetter("_base")
next_node_number = _find("torch._C:_autograd._get_sequence_nr")
backward_pass_id = _find("torch._C:_current_graph_task_id")  # -1 outside backward
Generator = _find("torch._C:Generator")  # the CPU fallback replaces torch.Generator

# Compilers.
_eval_frame = _find("torch._C:_dynamo.eval_frame")
set_eval_frame = _find("torch._C:_dynamo.eval_frame.set_eval_frame")
GRAPH_MAKER = "torch._dynamo.output_graph"
HigherOrderOperator = _find("torch._ops:HigherOrderOperator")
NEED_DYNAMO = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")
jit_tracing_state = _find("torch._C:_get_tracing_state")
jit_schemas = _find("torch._C:_jit_get_schemas_for_operator")

# Devices.
custom_backend_name = _find("torch._C:_get_privateuse1_backend_name")
count_gpus_by_nvml = _find("torch.cuda:_device_count_nvml")
DeviceContext = _find("torch.utils._device:DeviceContext")
device_constructors = _find("torch.utils._device:_device_constructors")
real_device = _find("torch._C:_TensorBase.device.__get__")

# Loaders, processes and files.
LoaderIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter")
default_collate = _find("torch.utils.data.dataloader:default_collate")  # public from torch 1.11
loader_parts = attrgetter("_dataset", "_collate_fn", "_auto_collation")
loader_sampler = attrgetter("_index_sampler")  # of a loader, or of its iterator
NEXT_INDEX, RESET_LOADER = (LoaderIterator, "_next_index"), (LoaderIterator, "_reset")
SET_DEFAULT_GROUP = _patch_point("torch.distributed.distributed_c10d:", "_update_default_pg")
RUN_SPAWNED_RANK = _patch_point("torch.multiprocessing.spawn:", "_wrap")
OPEN_SAVED_FILE = _patch_point("torch.serialization:_open_zipfile_writer_file", "__init__")

# What the CPU fallback patches.
LazyTensor = _find("torch.nn.parameter:UninitializedTensorMixin") or _find(
    "torch.nn.parameter:UninitializedParameter"  # in torch 1.8
)
STORAGE_CLASSES = [
    _find(f"torch.storage:{name}") for name in ("_StorageBase", "TypedStorage", "_TypedStorage")
]
BatchNorm = _find("torch.nn.modules.batchnorm:_BatchNorm")
PARSE_TO = _patch_point("torch._C:_nn", "_parse_to")
ALLOW_PLAIN_ATTENTION = _patch_point("torch._C:", "_set_sdp_use_math")
CAST_INPUTS = _patch_point("torch.amp.autocast_mode:", "_cast")
OLD_CAST_INPUTS = _patch_point("torch.cuda.amp.autocast_mode:", "_cast")
UNSCALE_GRADIENTS = _patch_point("torch:", "_amp_foreach_non_finite_check_and_unscale_")
UPDATE_SCALE = _patch_point("torch:", "_amp_update_scale_")
PREPARE_SYNC_BATCH_NORM = _patch_point(
    "torch.nn.parallel:DistributedDataParallel", "_passing_sync_batchnorm_handle"
)
CUDA_DEVICE_SWITCHES = ("_exchange_device", "_maybe_exchange_device")  # behind torch.cuda.device
CUDA_MEMORY_TOOLS = ("_record_memory_history", "_dump_snapshot", "_set_allocator_settings")


def list_beside(original: Any, replacement: Any) -> None:
    """Enter a replacement in the tables in which torch lists the function that it replaces.

    TorchScript knows a native function by its identity, and would try to compile ours. A lazy
    module's parameters refuse every method that is not on their list.
    """
    builtins = _find("torch.jit._builtins:")
    op_name = builtins._find_builtin(original)
    if op_name is not None:
        builtins._register_builtin(replacement, op_name)
    if LazyTensor is not None and original in LazyTensor._allowed_methods:
        LazyTensor._allowed_methods.append(replacement)


def dynamo_on() -> Any:
    """A context in which TORCH_COMPILE_DISABLE has no effect."""
    return _find("torch._dynamo.config:").patch(disable=False)


# Dynamo reads a call of this very function as True, and so does not trace what follows it.
is_compiling = _find("torch.compiler:is_compiling") or _find("torch._utils:is_compiling")


def has_compiled() -> bool:
    """Whether torch.compile has been called. It does not import the compiler."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    backends = (
        getattr(frames, "most_recent_backend", None),
        *getattr(frames, "cached_backends", {}).values(),
    )
    return any(map(callable, backends))


def backend_name(graph_maker: Any) -> str | None:
    return getattr(graph_maker.compiler_fn, "_compiler_name", None)


def inductor_wraps(op: str, family: str) -> bool:
    """Whether Inductor's kernel may count a negative index from the end, where torch's asserts."""
    if family == "index-select":
        return op != "embedding" or VERSION < (2, 13)
    return op == "index_copy" or VERSION < (2, 6)


def is_composite(op: Any) -> bool:
    """Whether the op is only a sequence of others."""
    return bool(has_any_kernel(op.name()) and has_kernel(op.name(), "CompositeImplicitAutograd"))


def default_overload_name(op: Any) -> str:
    return str(getattr(op, "_opoverload", op))


def finished_work(tensors: list[torch.Tensor]) -> Any:
    """What a collective op returns, for one that has nothing left to do."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return _find("torch._C:_distributed_c10d._create_work_from_future")(future).boxed()


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, such as a weight under FSDP2. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def fetch_in_progress(stack: list[FrameType]) -> tuple[Any, Any, Any] | None:
    """Inside a DataLoader: its dataset, the batch's keys and the key being fetched, if known."""
    frames = [f for f in stack if f.f_globals.get("__name__") == "torch.utils.data._utils.fetch"]
    names = {name: value for frame in frames for name, value in frame.f_locals.items()}
    if "self" not in names:
        return None
    fetcher, keys = names["self"], names.get("possibly_batched_index")
    if hasattr(fetcher, "dataset_iter"):
        return fetcher.dataset, None, None
    if not fetcher.auto_collation:
        return fetcher.dataset, [keys], keys
    return fetcher.dataset, keys, None if "data" in names else names.get("idx")


def loader_tasks(iterator: Any) -> tuple[int, Any]:
    """The number of the next task that a loader will give a worker, and those it waits for."""
    return getattr(iterator, "_send_idx", 0), getattr(iterator, "_task_info", ())


def loader_workers(iterator: Any) -> int:
    return int(iterator._num_workers)


def stream_fetcher(iterator: Any) -> Any:
    """What reads and collates an IterableDataset, where that happens in this process."""
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    return fetcher if hasattr(fetcher, "dataset_iter") else None


def stream_base_class(name: str) -> Any:
    """The base class that the compiler of torch 2.2 to 2.5 demands of a stream or an event."""
    return getattr(getattr(torch, "_streambase", None), f"_{name}Base", None)


def hide_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have torch.compile leave this function's frames alone."""
    # torch._disable_dynamo would import all of Dynamo, taking seconds in every loader worker.
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        strategy = _eval_frame._FrameExecStrategy(skip, skip)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(function.__code__)
    return function


def module_parts(module: Any) -> dict[str, Any]:
    """A module's children, weights and buffers by name. One that is being built may have none."""
    own = vars(module)
    return {**own.get("_parameters", {}), **own.get("_buffers", {}), **own.get("_modules", {})}
