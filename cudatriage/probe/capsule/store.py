"""Writes and reads capsules. One from a stranger is data: nothing in it is ever run."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .. import torch_compat
from ..checks.graph_check import rules_by_op
from ..checks.requirement import Requirement
from ..checks.violation import Call, Violation
from ..history.batches import Batch
from ..protocol.records import CAPSULE_PREFIX, Finding, to_json
from ..tensors import (
    dtype_name,
    first_true,
    is_dense,
    map_arguments,
    on_host,
    size_in_bytes,
    tensors_in,
)

FORMAT_VERSION = 1
MOST_BYTES = 64 * 2**20
LARGEST_WEIGHT_BYTES = 2**20
MOST_INLINE_ELEMENTS = 64

_TEMPLATE = """\
import torch

# {message}
device = "cuda" if torch.cuda.is_available() else "cpu"
{lines}
print(torch.ops.{op}({arguments}))
"""


class CapsuleError(Exception):
    """The message is for the user."""


@dataclass
class Capsule:
    call: Call
    finding: dict[str, Any]


def save_capsule(
    folder: str, violation: Violation, finding: Finding, batch: Batch | None
) -> tuple[str, str]:
    """Write the capsule and its repro script, and give their paths."""
    call, requirement = violation.call, violation.requirement
    if call.op is None:
        raise CapsuleError(f"{call.name} is no torch op, so it could not be replayed")
    if size_in_bytes(requirement.tensor) > MOST_BYTES:
        raise CapsuleError(f"the bad tensor alone is over the cap of {MOST_BYTES >> 20} MB")
    free = MOST_BYTES - size_in_bytes(requirement.tensor)

    def fits(tensor: Tensor) -> bool:
        nonlocal free
        has_room = size_in_bytes(tensor) <= free
        free -= size_in_bytes(tensor) if has_room else 0
        return has_room

    def encode(value: Any) -> Any:
        if not isinstance(value, Tensor):  # generators and the like have no bearing on an assert
            return value if isinstance(value, (bool, int, float, str)) else None
        if value is requirement.tensor:
            return _copy(value)
        # Only indices, masks and the checked tensor decide whether an op asserts.
        is_weight = value.is_floating_point() and size_in_bytes(value) > LARGEST_WEIGHT_BYTES
        is_kept = is_dense(value) and not is_weight and fits(value)
        return _copy(value) if is_kept else _outline(value)

    args, kwargs = map_arguments(encode, call.args, call.kwargs)
    fields = {
        ".".join(map(str, field.path)): _copy(values)
        for field, values in (batch.kept() if batch else ())
        if fits(values)
    }
    content = {
        "format": FORMAT_VERSION,
        "op": call.op.name(),
        "args": list(args),
        "kwargs": kwargs,
        "batch": fields,
        "finding": to_json(finding),
    }
    os.makedirs(folder, exist_ok=True)
    stem = os.path.join(os.path.abspath(folder), f"{CAPSULE_PREFIX}{os.urandom(3).hex()}")
    capsule = write_whole(f"{stem}.pt", lambda out: torch.save(content, out))
    script = repro_script(call, requirement, finding.message, os.path.basename(f"{stem}.pt"))
    return capsule, write_whole(f"{stem}-repro.py", lambda out: out.write(script.encode()))


def _copy(tensor: Tensor) -> Tensor:
    # A view would take its whole storage along, which may be the dataset.
    return on_host(tensor).clone(memory_format=torch.contiguous_format)


def _outline(tensor: Tensor) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "dtype": dtype_name(tensor.dtype),
        "sparse": tensor.is_sparse,
    }


def write_whole(path: str, fill: Callable[[BinaryIO], object]) -> str:
    """Write a file and give its path. No half of it is ever left under that name."""
    try:
        with open(f"{path}.part", "wb") as out:
            fill(out)
        os.replace(f"{path}.part", path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(f"{path}.part")
    return path


def load_capsule(path: str, device: str) -> Capsule:
    content = _read(path)
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int:
        raise CapsuleError("it is a PyTorch file, but no cudatriage capsule")
    if version > FORMAT_VERSION:
        raise CapsuleError(
            f"it has format {version} and this cudatriage reads up to {FORMAT_VERSION}: upgrade it"
        )
    known = {op.name(): op for op in rules_by_op()}
    name = content.get("op")
    if not isinstance(name, str) or name not in known:
        raise CapsuleError(f"its op, {name!r:.80}, is none that cudatriage checks in this torch")
    try:
        args, kwargs = map_arguments(
            lambda value: _decode(value, device), tuple(content["args"]), dict(content["kwargs"])
        )
        return Capsule(Call(name, args, kwargs, known[name]), dict(json.loads(content["finding"])))
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise CapsuleError(f"it is damaged ({error!r:.100})") from None


def _read(path: str) -> Any:
    try:
        # Looking first rules out torch's older, unsafe formats, and archives that blow up.
        with open(path, "rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            intact = is_zip and size <= 2 * MOST_BYTES and archive.testzip() is None
        if intact:
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:
        raise CapsuleError("it is damaged, or is no capsule") from None
    raise CapsuleError("it is damaged, or is larger than any capsule")


def _decode(value: Any, device: str) -> Any:
    if isinstance(value, Tensor):
        if not is_dense(value) or size_in_bytes(value) > MOST_BYTES:
            raise ValueError("a tensor is not as capsules store them")
        return value.to(device)
    if not isinstance(value, dict):
        return value
    dtype = vars(torch).get(value["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {value['dtype']}")
    if value["sparse"]:
        return torch.zeros(value["shape"], dtype=dtype, layout=torch.sparse_coo, device=device)
    if not dtype.is_floating_point and math.prod(value["shape"]) > 2**31:
        raise ValueError("an index is too large to check")
    # One element stands for them all, so that a huge table takes no memory.
    return torch.full((), 0.5, device=device).to(dtype).expand(value["shape"])


def full_size(call: Call) -> int:
    return sum(size_in_bytes(tensor) for tensor in tensors_in(call.args, call.kwargs))


def repro_script(call: Call, requirement: Requirement, message: str, capsule: str) -> str:
    """A script of a few lines that trips the same assert with nothing but torch."""
    names = [parameter.name for parameter in torch_compat.schema(call.op).arguments]
    given = [
        (name, value, f'["args"][{k}]') for k, (name, value) in enumerate(zip(names, call.args))
    ]
    given += [(name, value, f'["kwargs"]["{name}"]') for name, value in call.kwargs.items()]
    writer = _Writer(requirement, capsule)
    arguments = [
        (f"{name}=" if name in call.kwargs else "") + writer.expression(name, value, place)
        for name, value, place in given
    ]
    return _TEMPLATE.format(
        message=re.sub(r"[^ -~]", "?", message),
        lines="\n".join(writer.lines),
        op=call.op,
        arguments=", ".join(arguments),
    )


class _Writer:
    def __init__(self, requirement: Requirement, capsule: str) -> None:
        self.lines: list[str] = []
        self._requirement, self._capsule = requirement, capsule

    def expression(self, name: str, value: Any, place: str) -> str:
        if isinstance(value, (list, tuple)):
            items = [self.expression(f"{name}{k}", v, f"{place}[{k}]") for k, v in enumerate(value)]
            return f"[{', '.join(items)}]"
        if not isinstance(value, Tensor):
            return _literal(value) if isinstance(value, (bool, int, float, str)) else "None"
        name = "input" if name == "self" else name
        self._define(name, value, place)
        return name

    def _define(self, name: str, tensor: Tensor, place: str) -> None:
        need = self._requirement
        is_checked = tensor is need.tensor
        options = f"dtype={tensor.dtype}, device=device"
        zeros = f"{name} = torch.zeros({list(tensor.shape)}, {options})"
        if tensor.is_sparse:
            self.lines.append(f"{zeros}.to_sparse()")
        elif (tensor.is_floating_point() and not is_checked) or not tensor.numel():
            self.lines.append(zeros)
        elif tensor.numel() <= MOST_INLINE_ELEMENTS:
            self.lines.append(f"{name} = torch.tensor({_literal(tensor.tolist())}, {options})")
        elif is_checked and need.total is None and need.rejects(_first_bad(need)[1]):
            index, value = _first_bad(need)
            self.lines += [zeros, f"{name}[{', '.join(map(str, index))}] = {_literal(value)}"]
        else:
            load = f"torch.load({self._capsule!r}, weights_only=True)"
            self.lines.append(f"{name} = {load}{place}.to(device)")


def _first_bad(need: Requirement) -> tuple[tuple[int, ...], Any]:
    index = first_true(need.bad)
    return index, on_host(need.tensor)[index].item()


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return ascii(value)
    return re.sub(r"\b(nan|inf)\b", r"torch.\1", repr(value))
