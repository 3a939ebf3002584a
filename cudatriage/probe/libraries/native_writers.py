"""Tells the file journal of what libraries write in native code, which Python does not announce."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from ..files.journal import Action
from ..replacing import Function, replace_function, replace_method

# The module, the function or class, and the position and name of the argument that is the path.
OVERWRITERS = (
    ("safetensors", "serialize_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f"),
    ("torch.export", "save", 1, "f"),
    ("pandas", "DataFrame.to_parquet", 1, "path"),
    ("pandas", "DataFrame.to_feather", 1, "path"),
    ("pyarrow.parquet.core", "ParquetWriter.__init__", 1, "where"),
    ("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink"),
    ("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink"),
    ("pyarrow.feather", "write_feather", 1, "dest"),
    ("pyarrow.csv", "write_csv", 1, "output_file"),
    ("polars", "DataFrame.write_parquet", 1, "file"),
    ("polars", "DataFrame.write_csv", 1, "file"),
    ("SimpleITK", "WriteImage", 1, "fileName"),
    ("soundfile", "write", 0, "file"),
)


class NativeWriters:
    def __init__(self, announce: Callable[[object, Action], None]) -> None:
        self._announce = announce

    def covers(self) -> list[tuple[str, Callable[[Any], Any]]]:
        """What to do to each module once it is imported."""
        return [
            *((each[0], functools.partial(self._cover, *each[1:])) for each in OVERWRITERS),
            ("torch", self._cover_torch_save),
            ("h5py", lambda h5py: replace_method(h5py.File, "__init__", self._open_hdf5)),
            ("lmdb", self._cover_lmdb),
        ]

    def _cover(self, name: str, position: int, parameter: str, module: Any) -> None:
        owner, _, function = name.rpartition(".")
        around = functools.partial(self._overwrite, position, parameter)
        replace_method(getattr(module, owner) if owner else module, function, around)

    def _cover_torch_save(self, torch: Any) -> None:
        from .. import torch_compat

        replace_method(*torch_compat.OPEN_SAVED_FILE, functools.partial(self._overwrite, 1, "name"))

    def _overwrite(self, at: int, name: str, _write: Function, *args: Any, **options: Any) -> Any:
        with self._writing(args[at] if len(args) > at else options.get(name), Action.OVERWRITE):
            return _write(*args, **options)

    @contextlib.contextmanager
    def _writing(self, path: object, action: Action) -> Iterator[None]:
        """Announce a write, and again afterwards, in case the file was taken for closed."""
        self._announce(path, action)
        try:
            yield
        finally:
            self._announce(path, Action.STAMP)

    def _open_hdf5(self, _open: Function, file: Any, *args: Any, **options: Any) -> None:
        given = {**dict(zip(("name", "mode"), args)), **options}
        path = None if given.get("mode") in (None, "r") else given.get("name")
        with self._writing(path, Action.OVERWRITE if given.get("mode") == "w" else Action.EDIT):
            _open(file, *args, **options)

    def _cover_lmdb(self, lmdb: Any) -> None:
        def open_database(_open: Function, path: Any, *args: Any, **options: Any) -> Any:
            is_folder = options.get("subdir", True)
            data = os.path.join(os.fsdecode(path), "data.mdb") if is_folder else path
            with self._writing(None if options.get("readonly") else data, Action.EDIT):
                return _open(path, *args, **options)

        replace_function(lmdb, "open", open_database)
