"""The adapter for the libraries that keep tables: h5py, NumPy, pandas and the like."""

from __future__ import annotations

import builtins
import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from ..context.job_objects import is_a
from ..hooks.events import file_opened
from ..replacing import Function, after_import, replace_function, replace_method
from .adapter import Adapter, Read, TextForm

MOST_CELLS = 1_000_000


class Tables(Adapter):
    def install(self, on_batch: Callable[[Any], None]) -> None:
        def publish_file(read: Function, path: Any, *args: Any, **options: Any) -> Any:
            if isinstance(path, (str, os.PathLike)):
                file_opened.publish(os.fspath(path))
            return read(path, *args, **options)

        # It opens its file in native code.
        after_import("pandas", lambda pandas: replace_method(pandas, "read_parquet", publish_file))

    def contents(self, value: Any) -> list[Any] | None:
        return [each.to_numpy() for _, each in value.items()] if is_a(value, "DataFrame") else None

    def arrays(self, value: Any) -> list[Any] | None:
        if not is_a(value, "DataFrame", "Series"):
            return None
        columns = [each for _, each in value.items()] if value.ndim == 2 else [value]
        return [
            each.astype("float64").to_numpy() if each.dtype.kind in "iuf" else each.to_numpy()
            for each in columns
        ]

    def table_as_text(self, path: str, data: bytes) -> TextForm | None:
        if path.endswith(".npy"):
            return _array_as_text(data)
        return _frame_as_text(data) if path.endswith(".parquet") else None

    def prepare_replay(self) -> None:
        if sources := sys.modules.get("numpy.lib._datasource"):
            replace_function(sources, "open", _open_text)
        if pandas := sys.modules.get("pandas"):
            replace_method(pandas, "read_parquet", _read_through_open)
        if selection := sys.modules.get("sklearn.model_selection"):
            for splitter in (selection.StratifiedShuffleSplit, selection.StratifiedKFold):
                _keep_first_splits(splitter)


def _open_text(real: Function, path: str, mode: str = "r", **options: Any) -> Any:
    """`loadtxt` holds on to the `open` that there was when NumPy was imported."""
    is_packed = path.endswith((".gz", ".bz2", ".xz"))
    return (real if is_packed else builtins.open)(path, mode, **options)


def _read_through_open(read: Function, path: Any, *args: Any, **options: Any) -> Any:
    if isinstance(path, (str, os.PathLike)) and os.path.isfile(path):
        with open(path, "rb") as file:
            path = io.BytesIO(file.read())
    return read(path, *args, **options)


def _keep_first_splits(splitter: type) -> None:
    """A stratified split deals every row anew if one label changes, so the first deal is kept."""
    deals: dict[Any, list[Any]] = {}
    numpy = sys.modules["numpy"]

    def split(real: Function, own: Any, *args: Any, **options: Any) -> Any:
        rows = args[0] if args else options["X"]
        key = repr(own), len(rows), numpy.random.get_state()[1].tobytes()
        if key not in deals:
            deals[key] = [list(real(own, *args, **options)), numpy.random.get_state()]
        numpy.random.set_state(deals[key][1])
        return iter(deals[key][0])

    replace_method(splitter, "split", split)


def _array_as_text(data: bytes) -> TextForm | None:
    numpy = sys.modules["numpy"]
    array = numpy.load(io.BytesIO(data))
    if array.dtype.kind not in "iuf" or not array.ndim or not 0 < array.size <= MOST_CELLS:
        return None

    def encode(text: str) -> bytes:
        cells, out = text.replace("\n", ",").split(","), io.BytesIO()
        numpy.save(out, numpy.array(cells, array.dtype).reshape(array.shape))
        return out.getvalue()

    rows = array.reshape(len(array), -1).tolist()
    return TextForm("\n".join(",".join(map(str, row)) for row in rows), ".csv", encode)


def _frame_as_text(data: bytes) -> TextForm:
    pandas = sys.modules["pandas"]
    frame = pandas.read_parquet(io.BytesIO(data))

    def encode(text: str) -> bytes:
        rows = pandas.DataFrame(map(json.loads, text.splitlines()), index=frame.index)
        return bytes(rows.astype(frame.dtypes).to_parquet())

    text = frame.to_json(orient="records", lines=True, date_format="iso", double_precision=15)
    return TextForm(text, ".jsonl", encode)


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
