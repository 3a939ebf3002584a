"""Tells the failures that come from having no GPU from the job's own."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator

_NO_DEVICE = (
    r"not compiled with (CUDA|GPU)|not linked with support for cuda|without ATen_cuda"
    r"|no NVIDIA driver|No CUDA GPUs are available|CUDA driver version is insufficient"
    r"|no CUDA-capable device|Device type CUDA is not supported|CUDA not enabled"
    r"|Cannot access accelerator device|instantiate dummy base class"
    r"|lib(cud\w+|c10_cuda|torch_cuda|nvidia-ml)\.so"
    r"|NVML Shared Library|CUDA_HOME|No CUDA runtime|has no attribute '_cuda_"
    r"|from the 'CUDA' backend|cuda:\d+ but \w+ cpu"
)
_CUDA_ONLY = (
    r"(must|should|expected( \w+){0,3}) (to )?be (an? |on (an? |the )?)?(CUDA|GPU)"
    r"|Expected a cuda device|\.is_cuda\b|not (implemented|supported|available) (on|for) (the )?CPU"
    r"|only (\w+ ){0,3}(on |with |for )?(CUDA|GPU)|But your machine only has|CPU only execution"
    r"|(needs|requires) an? (\w+[ -]){0,3}(GPU|CUDA|accelerator)"
    r"|from the 'CPU' backend|active drivers|cannot be accessed from Triton"
    r"|(No module named|from) '(flash_attn|xformers|apex|mamba_ssm|causal_conv1d|\w+_cuda)\b"
)
_ABOUT_DEVICES = r"assert .*(torch\.cuda\.|is_cuda|\.device(\.\w+)? *(==|!=|is |in ))"
_REASONS = (
    ("failed the test of its interpreter", "This version of Triton failed the probe's self-test"),
    ("Triton's interpreter could not run", "Triton's interpreter could not run one of the kernels"),
    (_NO_DEVICE, "The job reached CUDA by a route that the CPU fallback does not map"),
    (_CUDA_ONLY, "The job uses code that runs only on a GPU"),
    (
        r"not implemented for '(Half|BFloat16|Float8\w+)'",
        "This torch has no CPU kernel for an op in reduced precision",
    ),
    (
        r"gloo (does not|doesn't) support|ReduceOp\.\w+ with Gloo|no support for \w+ in Gloo",
        "The job uses a collective that gloo, standing in for NCCL, lacks",
    ),
)


def explain(error: BaseException) -> str | None:
    """A sentence that says why `error` is the fallback's doing, or None where it is not."""
    for cause in _chain(error):
        for pattern, reason in _REASONS:
            if re.search(pattern, _text(cause), re.IGNORECASE):
                return f"{reason}, so this {type(error).__name__} says nothing about your code."
    return None


def _text(error: BaseException) -> str:
    """The message; for a failed assert about devices, which may have none, what it meant."""
    frames = traceback.extract_tb(error.__traceback__)
    line = frames[-1].line if frames and isinstance(error, AssertionError) else None
    if line and re.match(_ABOUT_DEVICES, line):
        return "needs a GPU"
    return str(error)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
