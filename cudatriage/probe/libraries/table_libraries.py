"""The adapter for the libraries that keep tables: h5py, NumPy, pandas and pycocotools."""

from __future__ import annotations

import os
from typing import Any

from ..context.job_objects import is_a
from .adapter import Adapter, Read


class Tables(Adapter):
    def contents(self, value: Any) -> list[Any] | None:
        return [each.to_numpy() for _, each in value.items()] if is_a(value, "DataFrame") else None


def _spelled(key: Any) -> str:
    if isinstance(key, tuple):
        return ", ".join(map(_spelled, key))
    if isinstance(key, slice):
        return f"{key.start or ''}:{key.stop or ''}"
    return str(key.__index__()) if hasattr(key, "__index__") else repr(key)


def _h5py(names: dict[str, Any]) -> Read | None:
    table = names["self"]
    if not is_a(table, "Dataset"):
        return None
    return Read(table.file.filename, f"{table.name}[{_spelled(names['args'])}]")


def _memmap(names: dict[str, Any]) -> Read | None:
    array = names["self"]
    if not is_a(array, "memmap") or not is_a(array.base, "mmap"):  # a part has offsets of its own
        return None
    return Read(os.fspath(array.filename), f"elements [{_spelled(names['index'])}]")


def _pandas(names: dict[str, Any]) -> Read | None:
    indexer, key = names["self"], names["key"]
    key = key[0] if isinstance(key, tuple) else key
    if not hasattr(key, "__index__"):  # a column's name, a slice or a mask
        return None
    key = key.__index__()
    if is_a(indexer, "_iLocIndexer", "_iAtIndexer"):
        key = indexer.obj.index[key]
    elif is_a(indexer, "DataFrame"):  # a column
        return None
    return Read(None, f"DataFrame row {_spelled(key)}")


def _coco(names: dict[str, Any]) -> Read:
    ids = names["imgIds"]
    (image,) = ids if isinstance(ids, (list, tuple)) else [ids]
    return Read(None, f"COCO annotations of image id {image}")


# What a call reads, given its arguments, by the package and name of the function.
TABLE_READERS = {
    ("h5py", "__getitem__"): _h5py,
    ("numpy", "__getitem__"): _memmap,
    ("pandas", "__getitem__"): _pandas,
    ("pycocotools", "getAnnIds"): _coco,
}
# Native functions that open their first argument unheard by Python: module, name and parameter.
NATIVE_READERS = (("cv2", "imread", "filename"),)
