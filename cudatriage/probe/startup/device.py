"""What the job would run on, found without starting CUDA.

Starting it would break a later fork, and fix the devices before a script has had the chance to
set CUDA_VISIBLE_DEVICES.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from typing import Any, Iterable

import torch

from .. import torch_compat

LIBRARIES = ("numpy", "transformers", "accelerate", "lightning", "deepspeed")
_ASK_DRIVER = """
import ctypes, os
driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
count = ctypes.c_int()
raise SystemExit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count)
"""


def accelerator() -> str | None:
    """The type of the GPU that this process sees. Apple's is left out: it runs no CUDA code."""
    if _sees_cuda():
        return "cuda"
    for name in (torch_compat.custom_backend_name(), "xpu"):
        backend = getattr(torch, name, None)
        if backend is not None and backend.is_available():
            return str(name)
    return None


def _sees_cuda() -> bool:
    if not torch.backends.cuda.is_built():
        return False
    if torch.version.hip:
        return os.path.exists("/dev/kfd") and torch.cuda.device_count() > 0
    if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-"):
        return True
    count = torch_compat.count_gpus_by_nvml()
    return bool(count > 0 or (count < 0 and driver_has_gpu()))  # torch has no NVML on Windows


def driver_has_gpu() -> bool:
    """Whether the driver sees a GPU. Another process asks, since asking starts the driver."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_DRIVER]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    return done.returncode == 0


def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda or "none in this build",
        "rocm": torch.version.hip,
        "platform": f"{platform.system()} {platform.machine()}",
    }
    for name in LIBRARIES:
        found[name] = getattr(sys.modules.get(name), "__version__", None)
    return {name: str(version) for name, version in found.items() if version}


def is_dead(used: Iterable[Any] = ()) -> bool:
    """Whether a kernel has failed on one of the devices that were `used`, or else the current one.

    It asks no other, since asking a device starts it.
    """
    for name in ("cuda", torch_compat.custom_backend_name()):
        backend: Any = getattr(torch, name, None)
        try:
            if hasattr(backend, "is_initialized") and backend.is_initialized():
                for each in [each for each in list(used) if each.type == name] or [None]:
                    backend.synchronize(each)
        except RuntimeError:
            return True
    return False
