"""The queries, settings and streams of `torch.cuda` and `torch.accelerator`, for a made-up GPU.

Work on the CPU is done when its call returns, so no stream or event ever waits.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import linecache
import os
import re
import sys
import time
import types
from typing import Any

import torch

from .. import torch_compat
from ..replacing import Around, Function
from .patching import called_by_torch, note, replace, stand_in_class, vary_by_reader, wrap

_AVAILABLE = "torch.cuda reported a GPU that is not there, with made-up properties."
_IN_ORDER = "CUDA streams and events did nothing: all work ran in program order."
_GPU_COUNT = "CUDATRIAGE_FALLBACK_GPUS"
_MEMORY = 80 * 2**30
_PROPERTIES = types.SimpleNamespace(
    name="CPU fallback",
    gcnArchName="CPU fallback",
    major=8,  # the first generation with bf16 and TF32, which frameworks check for
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=1,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
)
_DO_NOTHING = """
    empty_cache empty_host_cache init ipc_collect manual_seed manual_seed_all
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached
    reset_peak_memory_stats seed seed_all set_per_process_memory_fraction set_rng_state
    set_rng_state_all set_sync_debug_mode synchronize
"""
_ZERO = """
    clock_rate device_memory_used get_sync_debug_mode max_memory_allocated max_memory_cached
    max_memory_reserved memory_allocated memory_cached memory_reserved memory_usage power_draw
    temperature utilization
"""
_CONSTANTS = {
    **dict.fromkeys([*_DO_NOTHING.split(), *torch_compat.CUDA_MEMORY_TOOLS]),
    **dict.fromkeys(_ZERO.split(), 0),
    "can_device_access_peer": False,
    "get_device_name": _PROPERTIES.name,
    "get_device_properties": _PROPERTIES,
    "get_memory_info": (_MEMORY, _MEMORY),
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "is_tf32_supported": True,
    "list_gpu_processes": "",
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_summary": "",
}
_current = types.SimpleNamespace(index=0)


def _constant(value: Any) -> Function:
    return lambda *args, **kwargs: value


class FakeEvent:
    query = _constant(True)
    wait = synchronize = _constant(None)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        note(_IN_ORDER)
        self._seconds = 0.0

    def record(self, stream: FakeStream | None = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: FakeEvent) -> float:
        return (end_event._seconds - self._seconds) * 1000


class FakeStream(contextlib.nullcontext):  # type: ignore[type-arg]
    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cuda", 0)
    query, is_capturing = _constant(True), _constant(False)
    wait_event = wait_stream = synchronize = _constant(None)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        note(_IN_ORDER)
        super().__init__(self)

    def record_event(self, event: FakeEvent | None = None) -> FakeEvent:
        event = event or FakeEvent()
        event.record()
        return event


def install() -> None:
    for name, value in _CONSTANTS.items():
        _answer(name, _constant(value))
    _answer("memory_stats", lambda *_, **__: collections.defaultdict(int))
    _answer("memory_snapshot", lambda *_, **__: [])
    _answer("initial_seed", torch.initial_seed)
    _answer("get_rng_state", _rng_state)
    _answer("get_rng_state_all", lambda: [_rng_state() for _ in range(_device_count())])
    for name in ("current_device", "current_device_index", "current_device_idx"):
        _answer(name, lambda: _current.index)
    for name in ("set_device", "set_device_index", "set_device_idx"):
        _answer(name, _set_device)
    replace(torch.cuda, "get_device_capability", _constant((_PROPERTIES.major, _PROPERTIES.minor)))
    for name in torch_compat.CUDA_DEVICE_SWITCHES:
        replace(torch.cuda, name, _exchange_device)
    if torch_compat.VERSION < (2, 0):  # which has no such switches, and calls the driver
        replace(torch.cuda.device, "__enter__", _constant(None))
        replace(torch.cuda.device, "__exit__", _constant(False))
    wrap(torch.cuda.device, "__init__", _select_device)
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(_device_count()))  # type: ignore[assignment]
    # Attention backends that only CUDA has may be asked for alone: keep one that always works.
    wrap(*torch_compat.ALLOW_PLAIN_ATTENTION, lambda allow, enabled: allow(True))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace(torch.cuda.nvtx, name, _constant(0))
    for name in ("start", "stop"):
        replace(torch.cuda.profiler, name, _constant(None))
    _claim_a_gpu()
    _make_up_streams()


def _answer(name: str, function: Function) -> None:
    """Replace `name` in each of the modules that have it."""
    replace(torch.cuda, name, function, also=[torch.cuda.memory, torch.cuda.random])
    if not hasattr(torch.cuda, name):
        replace(torch.cuda.memory, name, function)
    if hasattr(torch, "accelerator"):
        memory = sys.modules.get("torch.accelerator.memory")
        replace(torch.accelerator, name, function, also=[memory])


def _claim_a_gpu() -> None:
    """Everyone but torch is told of a GPU; torch would go on to call the driver."""
    accelerator = getattr(torch, "accelerator", None)
    for module in (torch.cuda, accelerator):
        wrap(module, "is_available", _answer_by_caller(False, lambda: True))
        wrap(module, "device_count", _answer_by_caller(0, _device_count))
    wrap(accelerator, "current_accelerator", _answer_by_caller(None, lambda: torch.device("cuda")))
    wrap(
        torch.backends.cuda,
        "is_built",
        _answer_by_caller(torch.backends.cuda.is_built(), lambda: True),
    )
    wrap(torch.backends.cudnn.m, "version", _answer_by_caller(None, lambda: 90000))  # type: ignore[attr-defined]
    # Child processes may find CUDA_VISIBLE_DEVICES set to hide every GPU.
    os.environ.setdefault(_GPU_COUNT, str(_device_count()))
    # Told of a GPU, transformers would otherwise download CUDA kernels for its layers.
    os.environ["USE_HUB_KERNELS"] = "NO"
    if hasattr(accelerator, "device_index"):
        torch.accelerator.device_index = contextlib.nullcontext  # type: ignore[misc, assignment]


def _make_up_streams() -> None:
    for name, stand_in in (("Event", FakeEvent), ("Stream", FakeStream)):
        base = torch_compat.stream_base_class(name)
        setattr(torch.cuda, name, type(name, (stand_in, base), {}) if base else stand_in)
    _answer("current_stream", torch.cuda.Stream)
    _answer("default_stream", torch.cuda.Stream)
    _answer("set_stream", lambda stream: None)
    _answer("stream", lambda stream: contextlib.nullcontext())


def pass_for_a_cuda_build() -> None:
    """Give a CPU build a CUDA version, which TF32 needs, and let it take `torch.device(0)`."""
    if torch.version.cuda is not None or torch.version.hip is not None:
        return
    real = torch.device

    def build(*args: Any, **kwargs: Any) -> torch.device:
        is_number = len(args) == 1 and isinstance(args[0], int)
        return real("cuda", *args) if is_number else real(*args, **kwargs)

    lenient = stand_in_class(real, "torch.device", build)
    vary_by_reader(torch.version, "cuda", lambda frame: "12.1")
    vary_by_reader(
        torch,
        "device",
        lambda frame: (
            lenient if _may_pass_a_number(frame.f_code.co_filename, frame.f_lineno) else None
        ),
    )


@functools.lru_cache(maxsize=None)
def _may_pass_a_number(filename: str, line: int) -> bool:
    """Only such lines get the stand-in: annotations and `type(x) is` need the real class."""
    return bool(re.search(r"torch\.device\(\w", linecache.getline(filename, line)))


def _answer_by_caller(to_torch: Any, to_others: Function) -> Around:
    def query(*args: Any, **kwargs: Any) -> Any:
        if called_by_torch():
            return to_torch
        note(_AVAILABLE)
        return to_others()

    return query


def _device_count() -> int:
    """As many as the job was given, and one for each local rank."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    counts = (os.environ.get(name, "") for name in (_GPU_COUNT, "LOCAL_WORLD_SIZE"))
    return max([visible.count(",") + 1, *(int(count) for count in counts if count.isdecimal())])


def _set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index
    _exchange_device(-1 if index is None else index)


def _select_device(original: Function, context: Any, device: Any) -> None:
    """`torch.cuda.device(x.device)` is given the CPU, and -1 makes it do nothing."""
    original(context, -1 if str(device) == "cpu" else device)


def _exchange_device(index: int) -> int:
    previous: int = _current.index
    if index >= 0:
        _current.index = index
    return previous


def _rng_state(device: Any = None) -> torch.Tensor:
    """Shaped like CUDA's seed and offset, so that a checkpoint that holds it loads on a GPU."""
    return torch.zeros(16, dtype=torch.uint8, device="cpu")
